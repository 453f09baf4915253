//! Opens a connection as libpq would, and gives up promptly on a server that does not answer.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::Client;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::error::{Error, Result};
use crate::pipeline::{Server, Trust};
use crate::store::block_on;

const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// How long a peer that has gone silent in mid-delivery is waited for.
const SILENCE: Duration = Duration::from_secs(60);
const CONNECT: &str = "connect to PostgreSQL";

/// For `map_err`: the driver keeps what the server said in its error's source.
pub fn failed_to(action: &str) -> impl Fn(tokio_postgres::Error) -> Error + '_ {
    move |error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::io(action)(cause.replace('\n', "; "))
    }
}

pub fn connect(server: &Server) -> Result<Client> {
    let mut config = server.config.clone();
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    if config.get_application_name().is_none() {
        config.application_name("latecomer");
    }
    config.keepalives_idle(SILENCE / 2).tcp_user_timeout(SILENCE);
    let (wait, tls) = (config.get_connect_timeout().copied().unwrap_or(CONNECT_WAIT), tls(server)?);
    block_on(async {
        let connected = tokio::time::timeout(wait, config.connect(MakeRustlsConnect::new(tls))).await;
        let (client, connection) =
            connected.map_err(|_| Error::io(CONNECT)("no answer"))?.map_err(failed_to(CONNECT))?;
        tokio::spawn(connection);
        Ok(client)
    })
}

fn tls(server: &Server) -> Result<ClientConfig> {
    let (provider, mut roots) = (aws_lc_rs::default_provider(), RootCertStore::empty());
    roots.add_parsable_certificates(match &server.authorities {
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(Error::io(format!("read the sslrootcert {}", file.display())))?,
        None if server.trust == Trust::Any => Vec::new(),
        None => rustls_native_certs::load_native_certs().certs,
    });
    let verifier = Verifier { trust: server.trust, roots, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::io(CONNECT))?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(builder.with_no_client_auth())
}

/// rustls's own checks, as far as the `sslmode` asks for them.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trust != Trust::Any {
            let own = ParsedCertificate::try_from(own)?;
            verify_server_cert_signed_by_trust_anchor(&own, &self.roots, chain, now, self.algorithms.all)?;
            if self.trust == Trust::IssuerAndName {
                verify_server_name(&own, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
