//! Counts of what became of rows. Tallies add up, so a source's totals are the sum of its batches.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::time::Span;

/// The type that a source's `amount_column` is summed in.
pub const AMOUNT_TYPE: DataType = DataType::Decimal128(38, 6);

/// The fates of some rows: `rows_read = accepted + duplicates + conflicts + quarantined`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Rows read from files. A requeued row is not read again.
    pub rows_read: i64,
    /// Rows added to the event log: `on_time + late + too_late`.
    pub accepted: i64,
    /// Exact copies, which were dropped.
    pub duplicates: i64,
    /// Rows with a known key and other values.
    pub conflicts: i64,
    /// Quarantined rows by reason. A requeued row counts as minus one.
    pub quarantined: BTreeMap<String, i64>,
    /// Accepted rows behind the source's watermark that no view refused.
    pub late: i64,
    /// Accepted rows that a view refused.
    pub too_late: i64,
    pub(crate) idle_changes: i64,
    /// Of on-time, late and too-late rows, in millionths.
    pub(crate) amounts: [i128; 3],
    pub(crate) delays: Delays,
    /// How long after their event time duplicates and conflicts were read.
    pub(crate) copy_delays: Delays,
}

impl Tally {
    /// Quarantined rows, whatever the reason.
    pub fn all_quarantined(&self) -> i64 {
        self.quarantined.values().sum()
    }

    /// Accepted rows that were neither late nor too late.
    pub fn on_time(&self) -> i64 {
        self.accepted - self.late - self.too_late
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.rows_read += other.rows_read;
        self.accepted += other.accepted;
        self.duplicates += other.duplicates;
        self.conflicts += other.conflicts;
        self.late += other.late;
        self.too_late += other.too_late;
        self.idle_changes += other.idle_changes;
        other
            .quarantined
            .iter()
            .for_each(|(reason, rows)| *self.quarantined.entry(reason.clone()).or_default() += rows);
        self.amounts.iter_mut().zip(other.amounts).for_each(|(sum, amount)| *sum = sum.saturating_add(amount));
        self.delays.add(&other.delays);
        self.copy_delays.add(&other.copy_delays);
    }
}

/// A histogram of arrival delays in milliseconds, with 16 buckets to each doubling.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delays {
    counts: BTreeMap<u16, i64>,
    pub max: Option<Span>,
}

impl Delays {
    const BUCKETS: usize = 1024;

    /// A row that is ahead of the clock has a delay of zero.
    pub fn of(delays: impl Iterator<Item = Span>) -> Self {
        let (mut counts, mut max) = ([0i64; Self::BUCKETS], -1);
        for delay in delays {
            let millis = delay.0.max(0).unsigned_abs() / 1000;
            let shift = (millis | 16).ilog2() - 4;
            counts[(u64::from(shift) * 16 + (millis >> shift)) as usize % Self::BUCKETS] += 1;
            max = max.max(delay.0.max(0));
        }
        Self { counts: (0..).zip(counts).filter(|(_, rows)| *rows > 0).collect(), max: (max >= 0).then_some(Span(max)) }
    }

    pub fn add(&mut self, other: &Self) {
        other.counts.iter().for_each(|(bucket, rows)| *self.counts.entry(*bucket).or_default() += rows);
        self.max = self.max.max(other.max);
    }

    /// Each bucket's upper end, with its rows.
    pub fn buckets(&self) -> impl Iterator<Item = (Span, i64)> + '_ {
        self.counts.iter().map(|(&bucket, &rows)| {
            let shift = (bucket / 16).saturating_sub(1);
            (Span((i64::from(bucket - shift * 16 + 1) << shift).saturating_mul(1000)), rows)
        })
    }

    /// Never below the true quantile, and at most a sixteenth, or a millisecond, above it.
    pub fn quantile(&self, share: f64) -> Option<Span> {
        let mut rest = (self.counts.values().sum::<i64>() as f64 * share).ceil() as i64;
        let bucket = self.buckets().find(|(_, rows)| {
            rest -= rows;
            rest <= 0
        });
        bucket.map(|(end, _)| end).min(self.max)
    }
}
