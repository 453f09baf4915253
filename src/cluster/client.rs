//! The way to a scheduler. One that cannot be reached is an error before any work starts.

use std::sync::Arc;
use std::time::Duration;

use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_connection};
use datafusion::execution::{SessionState, SessionStateBuilder};

use super::MESSAGE_BYTES;
use super::codec::Codec;
use crate::error::{Error, Result};
use crate::query::Cluster;
use crate::store::block_on;

const CONNECT_WAIT: Duration = Duration::from_secs(5);
/// Tasks in a stage. Many small ones spread over any number of executors, and are cheap to run again.
const PARTITIONS: usize = 16;

#[derive(Debug)]
pub struct Client {
    url: String,
}

/// The host and port of a scheduler's URL, which may lack a scheme or a port.
pub(super) fn address(url: &str) -> Result<(String, u16)> {
    let parsed = url::Url::parse(&format!("df://{}", url.split_once("://").map_or(url, |(_, rest)| rest))).ok();
    let found = parsed.and_then(|url| Some((url.host_str()?.to_owned(), url.port().unwrap_or(50050))));
    found.ok_or_else(|| Error::Usage("write a scheduler's address like df://host:50050".into()))
}

impl Client {
    pub fn connect(url: &str) -> Result<Self> {
        let (host, port) = address(url)?;
        let url = format!("http://{host}:{port}");
        let connecting = async {
            tokio::time::timeout(CONNECT_WAIT, create_grpc_client_connection(url.clone(), &GrpcClientConfig::default()))
                .await
        };
        match block_on(connecting) {
            Ok(Ok(_)) => Ok(Self { url }),
            _ => Err(Error::io(format!("reach the scheduler at {host}:{port}"))(
                "check the address, or start one with `latecomer cluster scheduler`",
            )),
        }
    }
}

impl Cluster for Client {
    fn session(&self, local: SessionState) -> Result<SessionState> {
        let config = local
            .config()
            .clone()
            .with_target_partitions(PARTITIONS.max(local.config().target_partitions()))
            .upgrade_for_ballista()
            .with_ballista_grpc_client_max_message_size(MESSAGE_BYTES as usize)
            .with_ballista_logical_extension_codec(Arc::new(Codec::new()?));
        Ok(SessionStateBuilder::new_from_existing(local)
            .with_config(config)
            .build()
            .upgrade_for_ballista(self.url.clone())?)
    }
}
