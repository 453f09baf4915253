//! Finds the pairs between two sets of rows by walking both in hash order. Pairs leave a chunk at a
//! time, so a hot key needs no more memory than a cold one, and in the order of one side's rows, in
//! which they are several times quicker to gather and write.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use arrow::compute::filter_record_batch;
use rayon::prelude::*;

use super::keyed::Keyed;
use super::side::joined;
use crate::columns::{CHUNK_ROWS, micros, time_column};
use crate::error::Result;
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind, state_column, states};
use crate::pipeline::{Join, Offsets};
use crate::sorted::seek;
use crate::time::Time;

/// For each row, whether it has been in a pair.
pub struct Flags(Vec<AtomicBool>);

impl Flags {
    pub fn new(rows: &Keyed) -> Self {
        Self((0..rows.rows.len()).map(|_| false.into()).collect())
    }

    pub fn get(&self, row: usize) -> bool {
        self.0[row].load(Relaxed)
    }
}

/// For each row of one side, where the rows with its key and a time in bounds lie in the other's order.
struct Partners(Vec<[AtomicU32; 2]>);

impl Partners {
    fn find(own: &Keyed, other: &Keyed, toward: Offsets) -> Self {
        let found = Self((0..own.rows.len()).map(|_| Default::default()).collect());
        own.hashes.par_chunks(CHUNK_ROWS).enumerate().for_each(|(piece, hashes)| {
            let mut start = 0;
            for (at, &hash) in (piece * CHUNK_ROWS..).zip(hashes) {
                start = seek(&other.hashes, start, hash);
                if other.hashes.get(start) != Some(&hash) {
                    continue;
                }
                let end = hash.checked_add(1).map_or(other.hashes.len(), |next| seek(&other.hashes, start, next));
                let (check, time) = (own.checks[at], Time(own.times[at]));
                let with_key = between(&other.checks, start..end, check, check);
                let timely = between(&other.times, with_key, (time + toward.least).0, (time + toward.greatest).0);
                let [first, end] = &found.0[own.positions[at] as usize];
                first.store(timely.start as u32, Relaxed);
                end.store(timely.end as u32, Relaxed);
            }
        });
        found
    }

    fn of(&self, row: usize) -> Range<usize> {
        let [first, end] = self.0[row].each_ref().map(|bound| bound.load(Relaxed) as usize);
        first..end
    }
}

/// The part of `range`, in which `values` ascend, that has those from `least` to `greatest`.
#[inline]
fn between(values: &[i64], range: Range<usize>, least: i64, greatest: i64) -> Range<usize> {
    let start = range.start + values[range.clone()].partition_point(|&value| value < least);
    start..start + values[start..range.end].partition_point(|&value| value <= greatest)
}

pub struct Pairing<'a> {
    pub feeder: &'a Feeder<'a>,
    pub join: &'a Join,
    /// Where the pairs go, if more is wanted than the flags.
    pub output: Option<(&'a Changes, Kind)>,
}

type Sides<'a> = [(&'a Keyed, &'a Flags); 2];

impl Pairing<'_> {
    pub fn run(&self, sides: Sides<'_>) -> Result<()> {
        let leader = usize::from(sides[1].0.rows.len() < sides[0].0.rows.len());
        let (own, other) = (sides[leader].0, sides[1 - leader].0);
        let partners = Partners::find(own, other, Join::toward(self.join.matching, leader));
        let piece = own.rows.len().div_ceil(2 * rayon::current_num_threads()).clamp(1024, CHUNK_ROWS);
        // Rows of one batch are quicker to gather.
        let pieces = own.rows.ranges().flat_map(|batch| {
            let piece = batch.len().div_ceil(batch.len().div_ceil(piece).max(1)).max(1);
            batch.clone().step_by(piece).map(move |start| start..batch.end.min(start + piece))
        });
        pieces.collect::<Vec<_>>().into_par_iter().try_for_each(|rows| {
            let mut candidates = [Vec::new(), Vec::new()];
            for row in rows {
                for &partner in &other.positions[partners.of(row)] {
                    candidates[leader].push(row as u32);
                    candidates[1 - leader].push(partner);
                    if candidates[0].len() == CHUNK_ROWS {
                        self.finish(sides, std::mem::take(&mut candidates))?;
                    }
                }
            }
            self.finish(sides, candidates)
        })
    }

    /// Tests the rest of the condition on candidate pairs, and flags and emits those that pass.
    fn finish(&self, sides: Sides<'_>, candidates: [Vec<u32>; 2]) -> Result<()> {
        let gather = |side: usize| -> Result<_> {
            let (_, mut values, _) = sides[side].0.rows.take(&candidates[side])?.into_parts();
            let metadata = values.split_off(values.len() - 2);
            Ok((values, metadata[0].clone(), metadata[1].clone()))
        };
        let (left, right) = (gather(0)?, gather(1)?);
        let due = time_column(
            micros(&left.1).iter().zip(micros(&right.1)).map(|(left, right)| *left.max(right)).collect::<Vec<_>>(),
        );
        let state = state_column(states(&left.2).iter().zip(states(&right.2)).map(|(left, right)| *left.min(right)));
        let pairs = joined([&left.0, &right.0], due, state, self.feeder.context.tx.seed)?;

        let mut failures = Vec::new();
        let passing = self.join.condition.test(&pairs, left.0.len() + right.0.len() - 4, &mut failures)?;
        if let Some((_, kind)) = self.output {
            self.feeder.report(None, kind, failures);
        }
        for ((_, flags), rows) in sides.iter().zip(&candidates) {
            passing.values().set_indices().for_each(|pair| flags.0[rows[pair] as usize].store(true, Relaxed));
        }
        self.output.map_or(Ok(()), |(changes, kind)| {
            self.feeder.emit_pairs(changes, kind, &filter_record_batch(&pairs, &passing)?)
        })
    }
}
