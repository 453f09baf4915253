//! Batches read as one long run of rows. Joining them would copy every row into fresh memory, which
//! costs more than most of what is done with them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, interleave, take};
use arrow::datatypes::SchemaRef;
use rayon::prelude::*;

use crate::columns;
use crate::error::Result;

const GUIDE_ROWS: usize = 256;

#[derive(Clone)]
pub struct Chunked {
    /// At least one.
    batches: Arc<[RecordBatch]>,
    /// The position of each batch's first row, and then the number of rows.
    starts: Arc<[usize]>,
    /// The batch of every `GUIDE_ROWS`th row.
    guide: Arc<[u32]>,
}

enum Places {
    InOne(UInt32Array),
    /// Each row's batch, and its place there.
    InMany(Vec<(usize, usize)>),
}

impl Chunked {
    pub fn new(schema: &SchemaRef, mut batches: Vec<RecordBatch>) -> Self {
        batches.retain(|rows| rows.num_rows() > 0);
        if batches.is_empty() {
            batches.push(RecordBatch::new_empty(schema.clone()));
        }
        let (mut starts, mut guide, mut end) = (vec![0], Vec::new(), 0);
        for (at, rows) in (0..).zip(&batches) {
            end += rows.num_rows();
            starts.push(end);
            guide.resize(end.div_ceil(GUIDE_ROWS), at);
        }
        Self { batches: batches.into(), starts: starts.into(), guide: guide.into() }
    }

    pub fn of(rows: RecordBatch) -> Self {
        Self::new(&rows.schema(), vec![rows])
    }

    pub fn schema(&self) -> &SchemaRef {
        self.batches[0].schema_ref()
    }

    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    pub fn len(&self) -> usize {
        self.starts[self.batches.len()]
    }

    pub fn project(&self, columns: &[usize]) -> Result<Self> {
        self.map(|rows, _| Ok(rows.project(columns)?))
    }

    /// What `change` makes of each batch, given the position of its first row.
    pub fn map(&self, change: impl Fn(&RecordBatch, usize) -> Result<RecordBatch> + Sync) -> Result<Self> {
        let changed = self.batches.par_iter().zip(&self.starts[..]).map(|(rows, &start)| change(rows, start));
        let changed = changed.collect::<Result<Vec<_>>>()?;
        Ok(Self::new(&changed[0].schema(), changed))
    }

    /// One column of the rows in `range`.
    pub fn slice(&self, column: usize, range: Range<usize>) -> Result<ArrayRef> {
        let pieces = self.batches.iter().zip(self.starts.windows(2));
        let pieces = pieces.filter(|(_, own)| own[0] <= range.end && range.start <= own[1]).map(|(rows, own)| {
            let (start, end) = (range.start.max(own[0]), range.end.min(own[1]));
            rows.column(column).slice(start - own[0], end - start)
        });
        let pieces: Vec<_> = pieces.collect();
        Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    pub fn column(&self, column: usize) -> Result<ArrayRef> {
        self.slice(column, 0..self.len())
    }

    /// Gives the rows at `positions` a column at a time.
    pub fn picker(&self, positions: &[u32]) -> impl Fn(usize) -> Result<ArrayRef> + use<'_> {
        let place = |&position: &u32| {
            let mut batch = self.guide[position as usize / GUIDE_ROWS] as usize;
            while self.starts[batch + 1] <= position as usize {
                batch += 1;
            }
            (batch, position as usize - self.starts[batch])
        };
        let places = match self.batches.len() {
            1 => Places::InOne(positions.to_vec().into()),
            _ => Places::InMany(positions.iter().map(place).collect()),
        };
        move |column| {
            let pieces: Vec<&dyn Array> = self.batches.iter().map(|rows| rows.column(column).as_ref()).collect();
            Ok(match &places {
                Places::InOne(rows) => take(pieces[0], rows, None)?,
                Places::InMany(places) => interleave(&pieces, places)?,
            })
        }
    }

    pub fn take(&self, positions: &[u32]) -> Result<RecordBatch> {
        let columns = (0..self.schema().fields().len()).map(self.picker(positions));
        columns::batch(self.schema(), columns.collect::<Result<_>>()?)
    }
}
