//! Finds the pairs between two sets of rows by walking both in hash order. Pairs leave a chunk at a
//! time, so a hot key needs no more memory than a cold one.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::compute::filter_record_batch;
use rayon::prelude::*;

use super::side::{Keyed, joined};
use crate::columns::{CHUNK_ROWS, micros, time_column};
use crate::error::Result;
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind, state_column, states};
use crate::pipeline::Join;
use crate::sorted::seek;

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

pub struct Pairing<'a> {
    pub feeder: &'a Feeder<'a>,
    pub join: &'a Join,
    /// Where the pairs go, if more is wanted than the flags.
    pub output: Option<(&'a Changes, Kind)>,
}

type Sides<'a> = [(&'a Keyed, &'a Flags); 2];

impl Pairing<'_> {
    pub fn run(&self, sides: Sides<'_>) -> Result<()> {
        let length = if sides[1].0.times.is_empty() { 0 } else { sides[0].0.times.len() };
        let piece = length.div_ceil(2 * rayon::current_num_threads()).clamp(1024, 4 * CHUNK_ROWS);
        (0..length)
            .into_par_iter()
            .step_by(piece)
            .try_for_each(|start| self.walk(sides, start..length.min(start + piece)))
    }

    fn walk(&self, sides: Sides<'_>, range: Range<usize>) -> Result<()> {
        let [(left, _), (right, _)] = sides;
        let (mut lefts, mut rights, mut run) = (Vec::new(), Vec::new(), 0..0);
        for at in range {
            let (hash, time) = (left.hashes[at], left.times[at]);
            if run.is_empty() || right.hashes[run.start] != hash {
                let start = seek(&right.hashes, run.end, hash);
                let end = match right.hashes.get(start) == Some(&hash) {
                    true => hash.checked_add(1).map_or(right.times.len(), |next| seek(&right.hashes, start, next)),
                    false => start,
                };
                run = start..end;
            }
            let (earliest, latest) =
                (time.saturating_add(self.join.matching.least.0), time.saturating_add(self.join.matching.greatest.0));
            let first = run.start + right.times[run.clone()].partition_point(|&time| time < earliest);
            for partner in (first..run.end)
                .take_while(|&partner| right.times[partner] <= latest)
                .filter(|&partner| right.checks[partner] == left.checks[at])
            {
                lefts.push(left.positions[at]);
                rights.push(right.positions[partner]);
                if lefts.len() == CHUNK_ROWS {
                    self.finish(sides, [std::mem::take(&mut lefts), std::mem::take(&mut rights)])?;
                }
            }
        }
        self.finish(sides, [lefts, rights])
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
        self.output
            .map_or(Ok(()), |(changes, kind)| self.feeder.emit(changes, kind, filter_record_batch(&pairs, &passing)?))
    }
}
