//! `CREATE SINK`: where a view's revisions are delivered. No refusal repeats the URL, which may hold a password.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use tokio_postgres::config::{Config, SslMode};

use super::options::Options;
use super::text::table_name;
use super::{Pipeline, Refusal};

/// PostgreSQL cuts names short at 63 bytes.
const NAME_BYTES: usize = 63;
const FORM: &str = "write it as CREATE SINK name FROM view WITH (url = '${PG_URL}', table = 'name', mode = 'upsert')";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// The table holds the view's current rows.
    Upsert,
    /// The table holds every version, and is only inserted into.
    Append,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "upsert" => Ok(Self::Upsert),
            "append" => Ok(Self::Append),
            _ => Err("write 'upsert' or 'append'"),
        }
    }
}

/// How much of a server's certificate is checked, as libpq's `sslmode` has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Trust {
    #[default]
    Any,
    Issuer,
    IssuerAndName,
}

#[derive(Clone, Default)]
pub struct Server {
    pub config: Config,
    pub trust: Trust,
    /// Where the system's authorities are not the ones to trust.
    pub authorities: Option<PathBuf>,
}

pub struct Sink {
    pub name: String,
    pub view: String,
    pub server: Server,
    pub schema: Option<String>,
    pub table: String,
    pub mode: Mode,
}

impl Server {
    fn parse(url: &str, folder: &Path) -> Result<Self, String> {
        let wrong = || "write it like postgres://user:password@host:5432/database?sslmode=verify-full, with any @, / or ? in the password percent-encoded";
        let (address, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut server, mut mode, mut passed) = (Self::default(), None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match url::form_urlencoded::parse(pair.as_bytes()).next() {
                Some((name, value)) if name == "sslmode" => mode = Some(value.into_owned()),
                Some((name, value)) if name == "sslrootcert" && value == "system" => {
                    server.trust = Trust::IssuerAndName
                }
                Some((name, value)) if name == "sslrootcert" => {
                    (server.authorities, server.trust) = (Some(folder.join(&*value)), Trust::Issuer);
                }
                Some((name, _)) if name == "sslcert" || name == "sslkey" => {
                    return Err("client certificates (sslcert, sslkey) are not supported; use a password".into());
                }
                _ => passed.push(pair),
            }
        }
        // With a stray @ or /, part of the password would pass for the host, and so reach messages.
        let place = address.split_once("://").filter(|(scheme, _)| scheme.starts_with("postgres")).ok_or_else(wrong)?.1;
        if place.matches('@').count() > 1 || place.split_once('@').is_some_and(|(user, _)| user.contains('/')) {
            return Err(wrong().into());
        }
        server.config = format!("{address}?{}", passed.join("&")).parse().map_err(|_| wrong())?;
        let (mode, trust) = match mode.as_deref() {
            Some("disable") => (SslMode::Disable, Trust::Any),
            None | Some("allow" | "prefer") if server.trust == Trust::Any => (SslMode::Prefer, Trust::Any),
            None | Some("allow" | "prefer" | "require") => (SslMode::Require, server.trust),
            Some("verify-ca") => (SslMode::Require, Trust::Issuer),
            Some("verify-full") => (SslMode::Require, Trust::IssuerAndName),
            Some(_) => return Err("its sslmode must be disable, prefer, require, verify-ca or verify-full".into()),
        };
        server.config.ssl_mode(mode);
        Ok(Self { trust, ..server })
    }
}

impl Sink {
    pub(super) fn parse(parser: &mut Parser<'_>, pipeline: &Pipeline, folder: &Path) -> Result<Self, Refusal> {
        let mut clauses = || {
            parser.expect_keyword(Keyword::CREATE).ok()?;
            parser.advance_token();
            let name = table_name(&parser.parse_object_name(false).ok()?).ok()?;
            parser.expect_keyword(Keyword::FROM).ok()?;
            let view = table_name(&parser.parse_object_name(false).ok()?).ok()?;
            Some((name, view, parser.parse_options(Keyword::WITH).ok()?))
        };
        let (name, view, options) = clauses().ok_or_else(|| Refusal::new("", FORM))?;
        let refuse = |near: &str, message: String| Refusal::new(near, format!("sink {name}: {message}"));
        let columns =
            &pipeline.views[pipeline.view_named(&view).map_err(|error| refuse("from", error.to_string()))?].schema;
        let mut options = Options::new(&options)?;
        // A store keeps the pipeline with an empty URL.
        let server = options
            .read("url", |url| if url.is_empty() { Ok(Server::default()) } else { Server::parse(url, folder) })?;
        let table: String = options.parsed("table")?.unwrap_or_else(|| view.clone());
        let mode = options.parsed("mode")?.unwrap_or(Mode::Upsert);
        options.finish()?;
        let (schema, table) = table.split_once('.').map_or((None, &*table), |(schema, table)| (Some(schema), table));
        let longest = if mode == Mode::Append { format!("{table}_current") } else { table.to_owned() };
        let mut names = columns.fields().iter().map(|field| field.name().as_str()).chain(schema).chain([&*longest]);
        if let Some(long) = names.find(|name| name.len() > NAME_BYTES) {
            return Err(refuse(
                "",
                format!("the name {long} is longer than PostgreSQL's limit of {NAME_BYTES} bytes; shorten it"),
            ));
        } else if pipeline.sinks.iter().any(|other| other.name == name) {
            return Err(refuse("", "there is another sink of this name; choose another".into()));
        }
        let server = server.ok_or_else(|| refuse("with", format!("it has no url; {FORM}")))?;
        Ok(Self { name, view, server, schema: schema.map(str::to_owned), table: table.to_owned(), mode })
    }
}
