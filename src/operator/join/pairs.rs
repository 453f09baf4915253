//! Finds the pairs between two sets of rows by walking both in hash order. Pairs leave a chunk at a
//! time, so a hot key needs no more memory than a cold one, and in the order of one side's rows, in
//! which they are several times quicker to gather and write.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use arrow::compute::filter_record_batch;
use rayon::prelude::*;

use super::keyed::Keyed;
use super::side::{Layout, joined};
use crate::columns::{CHUNK_ROWS, even_pieces, micros, time_column};
use crate::error::Result;
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind, state_column, states};
use crate::pipeline::{Join, Offsets};
use crate::sorted::{picked, seek};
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
                let end = match hash.checked_add(1) {
                    _ if other.hashes.get(start + 1) != Some(&hash) => start + 1,
                    Some(next) => seek(&other.hashes, start, next),
                    None => other.hashes.len(),
                };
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
    pub layouts: &'a [Layout; 2],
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
        let pieces = own.rows.ranges().flat_map(|batch| even_pieces(batch, piece));
        pieces.collect::<Vec<_>>().into_par_iter().try_for_each(|rows| {
            let (mut leading, mut places) = (Vec::new(), Vec::new());
            for row in rows {
                for place in partners.of(row) {
                    leading.push(row as u32);
                    places.push(place as u32);
                    if leading.len() == CHUNK_ROWS {
                        self.finish(sides, leader, std::mem::take(&mut leading), &std::mem::take(&mut places))?;
                    }
                }
            }
            self.finish(sides, leader, leading, &places)
        })
    }

    /// Tests the rest of the condition on candidate pairs, and flags and emits those that pass. They are
    /// the `leading` rows of the side `leader`, each with the row at one of `places` in the other's order.
    fn finish(&self, sides: Sides<'_>, leader: usize, leading: Vec<u32>, places: &[u32]) -> Result<()> {
        if leading.is_empty() {
            return Ok(());
        }
        let (own, other) = (sides[leader].0, sides[1 - leader].0);
        let mut candidates = [leading, picked(&other.positions, places)];
        let (_, led, _) = own.rows.take(&candidates[0])?.into_parts();
        // The other side's rows lie all over memory, so as little as can be is gathered from them.
        let partners =
            self.layouts[1 - leader].assembled(other.rows.picker(&candidates[1]), &self.layouts[leader], |column| {
                Ok(led[column].clone())
            })?;
        let mut both = [led, partners].map(|mut values| {
            let metadata = values.split_off(values.len() - 2);
            (values, metadata[0].clone(), metadata[1].clone())
        });
        both.swap(0, leader);
        candidates.swap(0, leader);
        let [left, right] = both;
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
