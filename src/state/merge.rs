//! Merges an index's segments a slice of the hash range at a time. New rows pay for the work, so no
//! run does much more than its share, and the index answers probes rightly between slices.

use rayon::prelude::*;

use super::directory::Directory;
use super::index::{Index, Part, Segment, Shape};
use super::worth_merging;
use crate::chunked::Chunked;
use crate::columns::hashes;
use crate::error::Result;
use crate::store::{Reader, Transaction};
use crate::time::Span;

/// Segments below this many rows count as alike, and a merge this small needs no paying for.
const TINY_ROWS: u64 = 4096;
const FREE_ROWS: u64 = 1 << 16;
const LEAST_SLICE: u64 = 1 << 19;
const GREATEST_SLICE: u64 = 3 << 19;

impl Index {
    /// Does the merge work that new rows have paid for.
    pub fn merge(&mut self, tx: &Transaction, shape: &Shape) -> Result<()> {
        self.start_merge(shape);
        for at in (0..self.segments.len()).rev() {
            let inputs = self.segments[at].inputs;
            if inputs > 0 {
                let (output, rest) = self.segments[at..].split_at_mut(1);
                if advance(tx, shape, &mut output[0], &mut rest[..inputs])? {
                    self.segments.drain(at + 1..=at + inputs);
                }
            }
        }
        Ok(())
    }

    fn start_merge(&mut self, shape: &Shape) {
        let mut busy = vec![false; self.segments.len()];
        for (at, segment) in self.segments.iter().enumerate().filter(|(_, segment)| segment.inputs > 0) {
            busy[at..=at + segment.inputs].fill(true);
        }
        let expiries = |run: &[Segment]| run.iter().fold(run[0].expiries, |all, segment| all.hull(segment.expiries));
        let sizes: Vec<_> = self.segments.iter().map(|segment| segment.rows().max(TINY_ROWS)).collect();
        let run = worth_merging(&sizes, shape.fan_in, |run| {
            let spread = expiries(&self.segments[run.clone()]);
            !busy[run].contains(&true) && spread.to - spread.from <= Span(shape.lifetime.0 / 4)
        });
        if let Some(run) = run {
            let inputs = &self.segments[run.clone()];
            let arrived = inputs.iter().map(|segment| segment.arrived).max().unwrap_or_default();
            let output = Segment {
                parts: Vec::new(),
                expiries: expiries(inputs),
                arrived,
                from: 0,
                inputs: inputs.len(),
                credit: FREE_ROWS,
            };
            self.segments.insert(run.start, output);
        }
    }
}

/// Moves slices while there is credit, and says whether the merge is complete.
fn advance(tx: &Transaction, shape: &Shape, output: &mut Segment, inputs: &mut [Segment]) -> Result<bool> {
    loop {
        let from = inputs[0].from;
        let remaining: u64 = inputs.iter().flat_map(|segment| &segment.parts).map(|part| rows_from(part, from)).sum();
        if output.credit < remaining.min(LEAST_SLICE) {
            return Ok(false);
        }
        if inputs.iter().flat_map(|segment| &segment.parts).any(|part| tx.has_written(&part.file)) {
            tx.flush()?;
        }
        let rows = output.credit.min(GREATEST_SLICE);
        output.credit -= rows;
        let to = if rows + rows / 4 >= remaining { u64::MAX } else { from + (u64::MAX - from) / remaining * rows };
        let middle = from + (to - from) / 2;
        let halves =
            if rows.min(remaining) > LEAST_SLICE { vec![(from, middle), (middle + 1, to)] } else { vec![(from, to)] };
        let parts = halves.into_par_iter().map(|(from, to)| merge_slice(tx, shape, inputs, from, to));
        output.parts.extend(parts.collect::<Result<Vec<_>>>()?.concat());
        if to == u64::MAX {
            (output.inputs, output.credit) = (0, 0);
            return Ok(true);
        }
        for input in inputs.iter_mut() {
            input.from = to + 1;
            input.parts.retain(|part| part.greatest > to);
        }
    }
}

/// About how many of a part's rows have a hash of at least `from`.
fn rows_from(part: &Part, from: u64) -> u64 {
    let share = (u128::from(part.greatest - part.least.max(from)) + 1) * u128::from(part.file.rows);
    (share / (u128::from(part.greatest - part.least) + 1)) as u64
}

fn merge_slice(tx: &Transaction, shape: &Shape, inputs: &[Segment], from: u64, to: u64) -> Result<Vec<Part>> {
    let parts: Vec<_> = inputs
        .iter()
        .flat_map(|segment| &segment.parts)
        .filter(|part| part.least <= to && part.greatest >= from)
        .collect();
    let read = parts.into_par_iter().map(|part| {
        let reader = Reader::open(&tx.objects, &part.file)?;
        let near = Directory::new(&reader, &part.file, part.least, part.greatest)
            .rows_between(from.max(part.least), to.min(part.greatest))?;
        let batches = reader.rows_in(&shape.schema, &[near])?;
        let inside = batches.iter().map(|rows| {
            let hashes = hashes(rows.column(0));
            let start = hashes.partition_point(|&hash| hash < from);
            rows.slice(start, hashes.partition_point(|&hash| hash <= to) - start)
        });
        Ok(inside.collect())
    });
    let rows = Chunked::new(&shape.schema, read.collect::<Result<Vec<Vec<_>>>>()?.concat());
    shape.write(tx, &shape.ordered(shape.latest_order(&rows)?, shape.payload(&rows)?), shape.packed)
}
