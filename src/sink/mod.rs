//! Delivers committed revisions to PostgreSQL, after the run's last commit. A sink that fails is a
//! problem to report and never stops ingest: the next run delivers all that it still lacks.

mod connect;
mod copy;
mod postgres;
mod receipt;

use xxhash_rust::xxh3::xxh3_64;

pub use self::receipt::Receipt;
use crate::error::Result;
use crate::pipeline::Sink;
use crate::query::Tables;

/// How a delivery ended.
pub enum Outcome {
    UpToDate,
    Delivered,
    /// With what went wrong.
    Failed(String),
}

/// Brings `sink` up to the revision of `tables`.
pub fn deliver(tables: &Tables, sink: &Sink) -> Result<Outcome> {
    let (objects, snapshot, config) = (&tables.objects, &tables.snapshot, &sink.server.config);
    let place = (config.get_hosts(), config.get_ports(), config.get_dbname(), &sink.schema, &sink.table);
    let target = xxh3_64(format!("{:?}", (place, &sink.view, sink.mode)).as_bytes());
    let earlier = Receipt::read(objects, &sink.name)?.filter(|receipt| receipt.target == target);
    let mut receipt = earlier.unwrap_or(Receipt { target, ..Receipt::default() });
    if receipt.revision >= snapshot.revision && receipt.error.is_none() {
        return Ok(Outcome::UpToDate);
    }
    match postgres::deliver(tables, sink) {
        Ok(had) => {
            receipt.rejected += had.min(snapshot.revision).0.saturating_sub(receipt.revision.0);
            (receipt.revision, receipt.clock, receipt.error) = (snapshot.revision, Some(snapshot.clock), None);
        }
        Err(error) => receipt.error = Some(error.to_string()),
    }
    receipt.write(objects, &sink.name)?;
    Ok(receipt.error.map_or(Outcome::Delivered, Outcome::Failed))
}
