//! Looks hashes up in an index. Only the segments, and the rows in them, that may have one are read.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use rayon::prelude::*;

use super::directory::{Directory, Match};
use super::index::{Index, Segment, Shape, unmoved};
use crate::chunked::Chunked;
use crate::columns::{compacted, integers, row_count};
use crate::error::Result;
use crate::sorted::picked;
use crate::store::{Objects, Reader};
use crate::time::{Span, Time};

/// Hashes to look for, in ascending order.
pub struct Probe<'a> {
    pub hashes: &'a [u64],
    /// A time for each hash, and what to add to it for the earliest of interest. Segments that end
    /// before that are not asked.
    pub times: Option<(&'a [i64], Span)>,
}

impl Probe<'_> {
    /// Of the hashes at `places`, those that may want a row as old as `time`.
    fn wanting(&self, time: Time, places: impl Iterator<Item = u32>) -> Vec<u32> {
        places.filter(|&at| self.times.is_none_or(|(times, by)| Time(times[at as usize]) + by <= time)).collect()
    }
}

/// The rows that `matches` name, as ranges that ascend.
fn ranges(matches: &[Match]) -> Vec<Range<usize>> {
    let runs = matches.chunk_by(|one, next| next.row - one.row <= 1);
    runs.map(|run| run[0].row as usize..run[run.len() - 1].row as usize + 1).collect()
}

impl Index {
    /// What `read` makes of each file's rows that may have one of the hashes, oldest file first.
    fn ask<T: Send>(
        &self,
        objects: &Objects,
        probe: &Probe<'_>,
        read: impl Fn(&Segment, &Reader, Vec<Match>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let latest = probe.times.and_then(|(times, by)| Some(Time(*times.iter().max()?) + by));
        let is_too_old_for_some = |segment: &Segment| latest > Some(segment.expiries.to);
        // Often few hashes want any old segment, so the rest are passed over once and not for each.
        let old = self.segments.iter().filter(|segment| is_too_old_for_some(segment));
        let newest_old = old.map(|segment| segment.expiries.to).max();
        let few = newest_old.map(|time| probe.wanting(time, 0..probe.hashes.len() as u32)).unwrap_or_default();

        // The newest have the most matches, so they go first and the cores finish together.
        let found = self.parts().into_par_iter().rev().with_max_len(1).map(|(segment, part)| {
            let start = probe.hashes.partition_point(|&hash| hash < part.least.max(segment.from));
            let end = probe.hashes.partition_point(|&hash| hash <= part.greatest).max(start);
            let timely = is_too_old_for_some(segment).then(|| {
                let [start, end] = [start, end].map(|bound| few.partition_point(|&at| (at as usize) < bound));
                probe.wanting(segment.expiries.to, few[start..end].iter().copied())
            });
            let hashes = timely.as_ref().map(|places| picked(probe.hashes, places));
            let hashes = hashes.as_deref().unwrap_or(&probe.hashes[start..end]);
            if hashes.is_empty() {
                return Ok(None);
            }
            let reader = Reader::open(objects, &part.file)?;
            let mut matches = Directory::new(&reader, &part.file, part.least, part.greatest).find(hashes)?;
            for Match { probe, .. } in &mut matches {
                *probe = timely.as_ref().map_or(start as u32 + *probe, |places| places[*probe as usize]);
            }
            read(segment, &reader, matches).map(Some)
        });
        Ok(found.collect::<Result<Vec<_>>>()?.into_iter().rev().flatten().collect())
    }

    /// Every row with one of the probe's hashes, and a few others, oldest first. Each batch is in hash order.
    pub fn probe(&self, objects: &Objects, schema: &SchemaRef, probe: &Probe<'_>) -> Result<Vec<RecordBatch>> {
        let found = self.ask(objects, probe, |segment, reader, matches| -> Result<Vec<_>> {
            reader.rows_in(schema, &ranges(&matches))?.iter().map(|rows| compacted(&unmoved(rows, segment)?)).collect()
        });
        Ok(found?.concat())
    }

    /// As [`Self::probe`], for an index whose second column has 64 more bits of each hash, as `checks` has
    /// of the probe's. Those tell the true matches, so the rows come without their hashes.
    pub fn match_up(
        &self,
        objects: &Objects,
        shape: &Shape,
        probe: &Probe<'_>,
        checks: &[i64],
    ) -> Result<(Chunked, Vec<Match>)> {
        let payload = Arc::new(shape.schema.project(&shape.payload_columns())?);
        let found = self.ask(objects, probe, |_, reader, mut matches| {
            let rows = reader.rows_in(&payload, &ranges(&matches))?;
            let stored = rows.iter().map(|rows| integers(rows.column(0))).collect::<Vec<_>>().concat();
            let (mut last, mut read) = (None, 0);
            matches.retain_mut(|found| {
                read += u32::from(last.replace(found.row) != Some(found.row));
                let first = found.probe as usize;
                let mut alike = (first..checks.len()).take_while(|&at| probe.hashes[at] == probe.hashes[first]);
                let finder = alike.find(|&at| checks[at] == stored[read as usize - 1]);
                finder.map(|at| *found = Match { row: read - 1, probe: at as u32 }).is_some()
            });
            Ok((rows.iter().map(compacted).collect::<Result<Vec<_>>>()?, matches))
        })?;
        let (mut all, mut before) = (Vec::new(), 0);
        let mut matches = Vec::with_capacity(found.iter().map(|(_, matches)| matches.len()).sum());
        for (rows, own) in found {
            matches.extend(own.into_iter().map(|found| Match { row: before + found.row, ..found }));
            before += row_count(&rows) as u32;
            all.extend(rows);
        }
        Ok((Chunked::new(&payload, all), matches))
    }
}
