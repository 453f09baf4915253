//! Keyed state: segments of rows sorted by a hash, oldest first. Each batch adds a segment, a probe
//! reads only the rows that its hashes may name, and expiry drops whole segments.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::SchemaRef;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::directory;
use crate::chunked::{Chunked, Selection};
use crate::columns::{self, hashes, integers, keep, micros};
use crate::error::Result;
use crate::sorted::Sorted;
use crate::store::{DataFile, Layout, Objects, Reader, Rows, Shuffled, Transaction};
use crate::time::{Period, Span, Time};

const PART_ROWS: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Segment {
    /// In hash order.
    pub parts: Vec<Part>,
    /// The least and greatest of its batches' expiry times.
    pub expiries: Period,
    /// The processing time of its newest batch.
    pub arrived: Time,
    /// Rows with a lower hash have moved on to a merged segment.
    pub from: u64,
    /// While it is being merged: how many segments after it are its inputs.
    pub inputs: usize,
    /// While it is being merged: the rows of merge work that new rows have paid for.
    pub credit: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub file: DataFile,
    pub least: u64,
    pub greatest: u64,
}

/// How one index is laid out and merged. Column 0 of `schema` is the hash.
#[derive(Clone)]
pub struct Shape {
    pub folder: String,
    pub schema: SchemaRef,
    /// `Int64` columns that, with the hash, say which row this is: a later version replaces an
    /// earlier one. With none, every row stands.
    pub identity: Vec<usize>,
    /// The column that rows are scanned and expired by.
    pub time: Option<usize>,
    pub fan_in: usize,
    /// How long rows are kept. Segments that expire far apart do not merge.
    pub lifetime: Span,
    /// Whether merged segments are bit-packed.
    pub packed: bool,
    /// Whether the next runs are likely to read the rows of a segment that is written now.
    pub is_reread: bool,
}

impl Segment {
    pub fn rows(&self) -> u64 {
        self.parts.iter().map(|part| part.file.rows).sum()
    }
}

impl Shape {
    /// The rows of `payload`, which has every column but the hash, that `order` names.
    pub fn ordered(&self, order: Sorted, payload: Chunked) -> Shuffled {
        let rest = Selection { rows: payload, positions: order.positions.into() };
        Shuffled { schema: self.schema.clone(), leading: vec![Arc::new(UInt64Array::from(order.hashes))], rest }
    }

    /// `rows` without their hashes.
    pub(super) fn payload(&self, rows: &Chunked) -> Result<Chunked> {
        rows.project(&self.payload_columns())
    }

    pub(super) fn payload_columns(&self) -> Vec<usize> {
        (1..self.schema.fields().len()).collect()
    }

    /// Writes `rows`, which are led by their hashes, as a segment's parts.
    pub(super) fn write(&self, tx: &Transaction, rows: &Shuffled, packed: bool) -> Result<Vec<Part>> {
        let layout = Layout { page_rows: 1024, time: self.time, packed, is_reread: self.is_reread };
        let parts = rows.shares(PART_ROWS).into_par_iter().map(|rows| {
            let hashes = hashes(&rows.leading[0]);
            let (least, greatest, directory) = (hashes[0], hashes[hashes.len() - 1], directory::build(hashes));
            Ok(Part { file: tx.write(&self.folder, &Rows::Shuffled(rows), layout, &directory)?, least, greatest })
        });
        parts.collect()
    }

    /// The order of `rows`, which are oldest first, by hash, without the versions that later ones replace.
    pub fn latest_order(&self, rows: &Chunked) -> Result<Sorted> {
        self.latest_of(Sorted::of(rows.batches().iter().map(|rows| hashes(rows.column(0)))), &self.payload(rows)?)
    }

    /// `sorted` without the versions that later rows of `payload` replace.
    pub fn latest_of(&self, sorted: Sorted, payload: &Chunked) -> Result<Sorted> {
        if self.identity.is_empty() {
            return Ok(sorted);
        }
        let identity = self.identity.iter().map(|&column| payload.column(column - 1)).collect::<Result<Vec<_>>>()?;
        let identity: Vec<_> = identity.iter().map(integers).collect();
        let key = |&row: &u32| identity.iter().map(move |column| column[row as usize]);
        let (mut latest, mut start, mut versions) = (Sorted::default(), 0, Vec::new());
        for run in sorted.hashes.chunk_by(PartialEq::eq) {
            versions.clear();
            versions.extend(&sorted.positions[start..start + run.len()]);
            versions.sort_unstable_by(|a, b| key(a).cmp(key(b)).then(b.cmp(a)));
            versions.dedup_by(|a, b| key(a).eq(key(b)));
            latest.hashes.extend(&run[..versions.len()]);
            latest.positions.extend(&versions);
            start += run.len();
        }
        Ok(latest)
    }

    /// The newest version of each row in `batches`, which are oldest first. In hash order.
    pub fn latest(&self, batches: &[RecordBatch]) -> Result<RecordBatch> {
        let rows = Chunked::new(&self.schema, batches.to_vec());
        rows.take(&self.latest_order(&rows)?.positions)
    }
}

impl Index {
    /// Adds `rows`, which are led by their hashes and in that order. They are kept at least until `expires`.
    pub fn add(&mut self, tx: &Transaction, shape: &Shape, rows: &Shuffled, expires: Time) -> Result<()> {
        let added = rows.rest.len() as u64;
        if added > 0 {
            let parts = shape.write(tx, rows, false)?;
            self.segments.push(Segment {
                parts,
                expiries: Period::at(expires),
                arrived: tx.clock,
                from: 0,
                inputs: 0,
                credit: 0,
            });
            // As fast as rows arrive, and a little more, so that merges keep up.
            self.segments
                .iter_mut()
                .filter(|segment| segment.inputs > 0)
                .for_each(|merging| merging.credit += added + added / 8);
        }
        Ok(())
    }

    /// Adds rows that hold their hash in column 0.
    pub fn add_rows(&mut self, tx: &Transaction, shape: &Shape, rows: &RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let expires =
            shape.time.and_then(|time| columns::period_of(rows.column(time))).map_or(Time::MAX, |times| times.to);
        let (order, payload) = (Sorted::new(hashes(rows.column(0))), shape.payload(&Chunked::of(rows.clone()))?);
        self.add(tx, shape, &shape.ordered(order, payload), expires)
    }

    pub(super) fn parts(&self) -> Vec<(&Segment, &Part)> {
        self.segments.iter().flat_map(|segment| segment.parts.iter().map(move |part| (segment, part))).collect()
    }

    /// Every row whose time is in `period`, oldest first.
    pub fn scan(&self, objects: &Objects, shape: &Shape, period: Period) -> Result<Vec<RecordBatch>> {
        let parts = self.parts().into_par_iter().filter(|(_, part)| part.file.times.overlaps(period));
        let found = parts.map(|(segment, part)| {
            let reader = Reader::open(objects, &part.file)?;
            let batches = match shape.time {
                None => reader.rows(&shape.schema)?,
                Some(time) => {
                    let times = reader.rows(&Arc::new(shape.schema.project(&[time])?))?;
                    let inside =
                        times.iter().flat_map(|rows| micros(rows.column(0))).map(|&time| period.contains(Time(time)));
                    let inside: arrow::buffer::BooleanBuffer = inside.collect();
                    reader.rows_in(
                        &shape.schema,
                        &inside.set_slices().map(|(start, end)| start..end).collect::<Vec<_>>(),
                    )?
                }
            };
            batches.iter().map(|rows| unmoved(rows, segment)).collect()
        });
        Ok(found.collect::<Result<Vec<Vec<_>>>>()?.concat())
    }

    /// Drops the segments for which `expired(expiry time, arrival time)` holds, and says whether any did.
    pub fn expire(&mut self, expired: impl Fn(Time, Time) -> bool) -> bool {
        let before = self.segments.len();
        let (mut inputs, mut stays) = (0, true);
        self.segments.retain(|segment| {
            // The inputs of a merge share the fate of its output.
            (inputs, stays) = if inputs > 0 {
                (inputs - 1, stays)
            } else {
                (segment.inputs, !expired(segment.expiries.to, segment.arrived))
            };
            stays
        });
        self.segments.len() < before
    }

    pub fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.segments.iter().flat_map(|segment| &segment.parts).map(|part| &part.file)
    }

    /// Each file, with the least hash that it still answers for.
    pub fn live_files(&self) -> Vec<(DataFile, u64)> {
        self.parts().into_iter().map(|(segment, part)| (part.file.clone(), segment.from)).collect()
    }
}

pub(super) fn unmoved(rows: &RecordBatch, segment: &Segment) -> Result<RecordBatch> {
    let hashes = hashes(rows.column(0));
    if hashes.first().is_none_or(|&least| least >= segment.from) {
        Ok(rows.clone())
    } else {
        keep(rows, |row| hashes[row] >= segment.from)
    }
}
