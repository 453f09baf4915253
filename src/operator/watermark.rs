//! Partition and source watermarks. None ever goes back or passes the clock, and a source whose
//! partitions are all idle holds.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::pipeline::Source;
use crate::state::{Partition, SourceState};
use crate::time::Time;

/// Every commit lists them all.
const MAX_PARTITIONS: usize = 10_000;

/// A line of `system.watermark_history`.
pub struct Move {
    /// `None` for the source itself.
    pub partition: Option<String>,
    pub change: &'static str,
    pub watermark: Option<Time>,
}

/// Notes what a batch showed of its partitions. No watermark moves.
pub fn observe(source: &Source, state: &mut SourceState, newest: BTreeMap<String, Time>, clock: Time) -> Result<()> {
    // Partitions of an earlier partition_column would otherwise hold the watermark, perhaps for ever.
    let column = source.partition.map(|column| source.columns[column].name.clone());
    if std::mem::replace(&mut state.partition_column, column.clone()) != column {
        state.partitions.clear();
    }
    for (name, newest) in newest {
        let partition = state.partitions.entry(name).or_insert(Partition {
            newest,
            last_seen: clock,
            watermark: None,
            idle: false,
        });
        (partition.newest, partition.last_seen) = (partition.newest.max(newest), partition.last_seen.max(clock));
    }
    if state.partitions.len() > MAX_PARTITIONS {
        return Err(Error::Usage(format!(
            "table {}: its partition_column has more than the limit of {MAX_PARTITIONS} values; name the column that tells its ordered streams apart, or none",
            source.name
        )));
    }
    Ok(())
}

/// Moves the watermarks, at the end of a run.
pub fn advance(source: &Source, state: &mut SourceState, clock: Time, forced: Option<Time>) -> Vec<Move> {
    let mut moves = Vec::new();
    for (name, partition) in &mut state.partitions {
        let watermark = partition.watermark.max(Some(partition.newest.min(clock) - source.bound));
        let idle = source.idle_timeout.is_some_and(|timeout| clock - partition.last_seen > timeout);
        let changes = [
            (watermark != partition.watermark && source.partition.is_some(), "moved"),
            (idle != partition.idle, if idle { "idle" } else { "active" }),
        ];
        moves.extend(changes.into_iter().filter(|(happened, _)| *happened).map(|(_, change)| Move {
            partition: Some(name.clone()),
            change,
            watermark,
        }));
        (partition.watermark, partition.idle) = (watermark, idle);
    }
    let slowest = state
        .partitions
        .iter()
        .filter(|(_, partition)| !partition.idle)
        .min_by_key(|(_, partition)| partition.watermark);
    state.held_by = slowest.map(|(name, _)| name.clone());
    for (watermark, change) in
        [(slowest.and_then(|(_, partition)| partition.watermark), "moved"), (forced, "advance_to")]
    {
        if watermark > state.watermark {
            (state.watermark, state.moved_at) = (watermark, Some(clock));
            moves.push(Move { partition: None, change, watermark });
        }
    }
    moves
}
