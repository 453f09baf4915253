//! A join side's rows in memory, with the order by key in which they meet the other side's.

use arrow::array::Array;
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::is_not_null;
use rayon::prelude::*;

use super::side::Layout;
use crate::chunked::Chunked;
use crate::columns::{self, keep, micros};
use crate::error::Result;
use crate::hash::Hashes;
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind};
use crate::sorted::{Sorted, picked};
use crate::time::Time;

/// Rows, and the order by hash, check and time of those that can match.
#[derive(Clone)]
pub struct Keyed {
    pub rows: Chunked,
    pub positions: ScalarBuffer<u32>,
    /// In that order: the two halves of each hash, and each time.
    pub hashes: ScalarBuffer<u64>,
    pub checks: ScalarBuffer<i64>,
    pub times: ScalarBuffer<i64>,
}

pub struct Delta {
    pub removed: Keyed,
    pub added: Keyed,
    /// Rows before this are too late, and do not count.
    pub floor: Time,
}

impl Keyed {
    /// Rows before `floor` match nothing.
    pub fn of(rows: Chunked, layout: &Layout, seed: u64, floor: Time) -> Result<Self> {
        let keys = rows.project(&layout.keys)?;
        let hashes = keys.batches().par_iter().map(|keys| Hashes::of(keys.columns(), seed));
        let hashes = hashes.collect::<Result<Vec<_>>>()?;
        let mut order = Sorted::of(hashes.iter().map(|hashes| hashes.high.as_slice()));
        let mut checks = Vec::with_capacity(rows.len());
        hashes.into_iter().for_each(|hashes| checks.extend(hashes.low.into_iter().map(u64::cast_signed)));
        let times = rows.column(layout.time)?;
        let times = micros(&times);
        let mut can_match = BooleanBuffer::collect_bool(times.len(), |row| Time(times[row]) >= floor);
        for key in 0..layout.keys.len() {
            if keys.batches().iter().any(|keys| keys.column(key).logical_null_count() > 0) {
                can_match = &can_match & is_not_null(&keys.column(key)?)?.values();
            }
        }
        if can_match.count_set_bits() < times.len() {
            order.retain(|row| can_match.value(row));
        }
        let (checks, times) = rayon::join(|| picked(&checks, &order.positions), || picked(times, &order.positions));
        Ok(Self::new(rows, order, checks, times))
    }

    /// `checks` and `times` are in `order`.
    pub fn new(rows: Chunked, order: Sorted, mut checks: Vec<i64>, mut times: Vec<i64>) -> Self {
        let (Sorted { hashes, mut positions }, mut start, mut alike) = (order, 0, Vec::new());
        for run in hashes.chunk_by(PartialEq::eq) {
            if run.len() > 1 {
                alike.extend((start..start + run.len()).map(|at| (checks[at], times[at], positions[at])));
                alike.sort_unstable();
                (start..).zip(alike.drain(..)).for_each(|(at, row)| (checks[at], times[at], positions[at]) = row);
            }
            start += run.len();
        }
        Self { rows, positions: positions.into(), hashes: hashes.into(), checks: checks.into(), times: times.into() }
    }
}

impl Delta {
    /// A row with a NULL time has no deadline and no partner, so on an outer side it passes at once.
    pub fn read(feeder: &Feeder<'_>, layout: &Layout, changes: &Changes) -> Result<Self> {
        let (seed, floor) = (feeder.context.tx.seed, feeder.floor(layout.side));
        let read = |kind: Kind| {
            let rows = Chunked::new(&layout.schema, feeder.collect(layout.side, kind)?).map(|rows| {
                let (times, mut timed) = (rows.column(layout.time), rows.clone());
                if times.null_count() > 0 {
                    if layout.outer {
                        feeder.emit(changes, kind, layout.padded(&keep(rows, |row| times.is_null(row))?, seed)?)?;
                    }
                    timed = keep(rows, |row| times.is_valid(row))?;
                }
                let mut all = timed.columns().to_vec();
                all[layout.width + 2] = layout.deadlines(&all[layout.time]);
                columns::batch(&layout.schema, all)
            });
            Keyed::of(rows?, layout, seed, floor)
        };
        Ok(Self { removed: read(Kind::Removed)?, added: read(Kind::Added)?, floor })
    }

    pub fn of(&self, kind: Kind) -> &Keyed {
        if kind == Kind::Removed { &self.removed } else { &self.added }
    }

    pub fn all(&self, layout: &Layout, seed: u64) -> Result<Keyed> {
        if self.removed.rows.len() == 0 {
            return Ok(self.added.clone());
        }
        let both = [self.removed.rows.batches(), self.added.rows.batches()].concat();
        Keyed::of(Chunked::new(&layout.schema, both), layout, seed, self.floor)
    }
}
