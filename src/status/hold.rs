//! Why a source's watermark is where it is, and what to do about it.

use crate::pipeline::Source;
use crate::state::SourceState;
use crate::time::{Span, Time};

/// What holds a source's watermark.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hold {
    /// The source.
    pub source: String,
    /// Its slowest active partition, if it has partitions.
    pub partition: Option<String>,
    /// The processing time at which the watermark last moved.
    pub since: Option<Time>,
    /// Whether it will stay there until someone acts, or rows come again.
    pub stalled: bool,
    /// The situation in words, with what to do about it.
    pub advice: String,
}

impl Hold {
    pub(crate) fn of(source: &Source, state: &SourceState, clock: Time) -> Self {
        let give_up = format!("to close its windows without it, run with --advance-to {}=now", source.name);
        let last_seen = state.partitions.values().map(|partition| partition.last_seen).max();
        let slowest = state.held_by.as_ref().and_then(|name| state.partitions.get_key_value(name));
        let partition = slowest.map(|(name, _)| name.clone()).filter(|_| source.partition.is_some());
        let which = partition.as_ref().map_or("its feed".into(), |name| format!("partition {name:?}"));
        let patience = source.idle_timeout.unwrap_or(Span::HOUR);
        let (stalled, advice) = match (last_seen, slowest.map(|(_, partition)| partition)) {
            (None, _) if state.totals.accepted > 0 => {
                (true, format!("no row has had a value in its partition_column; correct that, or {give_up}"))
            }
            (None, _) => {
                (false, format!("no valid row has come yet; check its location and {}_quarantine", source.name))
            }
            (Some(last), _) if clock - last > patience => (
                true,
                format!(
                    "no row has come for {}; check the producer and that runs are scheduled, or {give_up}",
                    (clock - last).rounded()
                ),
            ),
            (_, Some(slowest)) if clock - slowest.last_seen > patience && source.idle_timeout.is_none() => (
                true,
                format!(
                    "{which} has been silent for {} and never goes idle; set idle_timeout, or {give_up}",
                    (clock - slowest.last_seen).rounded()
                ),
            ),
            (Some(last), Some(slowest)) if slowest.last_seen < last => {
                let until = source
                    .idle_timeout
                    .map(|timeout| format!(", and stops counting after {}", slowest.last_seen + timeout))
                    .unwrap_or_default();
                (false, format!("{which} has been silent since {}{until}; check its producer", slowest.last_seen))
            }
            (_, Some(slowest)) => (
                false,
                format!(
                    "{which} has events up to {}, less the bound of {}; it moves as newer ones come",
                    slowest.newest, source.bound
                ),
            ),
            (_, None) => (false, "a run is part way through its files; the watermark moves with its last batch".into()),
        };
        // An operator who advances a quiet source has dealt with it.
        let stalled = stalled && state.watermark.is_none_or(|watermark| clock - watermark > patience);
        Self { source: source.name.clone(), partition, since: state.moved_at, stalled, advice }
    }
}
