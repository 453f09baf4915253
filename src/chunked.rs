//! Batches read as one long run of rows. Joining them would copy every row into fresh memory, which
//! costs more than most of what is done with them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{concat, interleave, take};
use arrow::datatypes::SchemaRef;
use rayon::prelude::*;

use crate::columns;
use crate::error::Result;
use crate::time::{Period, Time};

const GUIDE_ROWS: usize = 256;

#[derive(Clone)]
pub struct Chunked {
    /// At least one.
    batches: Arc<[RecordBatch]>,
    /// The position of each batch's first row, and then the number of rows.
    starts: Arc<[usize]>,
    /// The batch of every `GUIDE_ROWS`th row.
    guide: Arc<[u32]>,
    /// For each column that holds one number throughout, its longest piece.
    constants: Arc<[OnceLock<Option<ArrayRef>>]>,
}

/// Some of `rows`, in some order, not yet copied.
#[derive(Clone)]
pub struct Selection {
    pub rows: Chunked,
    pub positions: ScalarBuffer<u32>,
}

enum Places {
    /// The batch, and each row's place there.
    InOne(usize, UInt32Array),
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
        let constants = batches[0].columns().iter().map(|_| OnceLock::new()).collect();
        Self { batches: batches.into(), starts: starts.into(), guide: guide.into(), constants }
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

    /// The positions of each batch's rows.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.starts.windows(2).map(|bounds| bounds[0]..bounds[1])
    }

    pub fn len(&self) -> usize {
        self.starts[self.batches.len()]
    }

    pub fn project(&self, columns: &[usize]) -> Result<Self> {
        self.map(|rows| Ok(rows.project(columns)?))
    }

    /// What `change` makes of each batch.
    pub fn map(&self, change: impl Fn(&RecordBatch) -> Result<RecordBatch> + Sync + Send) -> Result<Self> {
        let changed = self.batches.par_iter().map(change).collect::<Result<Vec<_>>>()?;
        Ok(Self::new(&changed[0].schema(), changed))
    }

    fn pieces(&self, column: usize) -> impl Iterator<Item = &ArrayRef> {
        self.batches.iter().map(move |rows| rows.column(column))
    }

    /// One column of the rows in `range`. It is a copy only if they lie in several batches.
    pub fn slice(&self, column: usize, range: Range<usize>) -> Result<ArrayRef> {
        let pieces = self.pieces(column).zip(self.ranges());
        let pieces = pieces.filter(|(_, own)| own.start < range.end && range.start < own.end).map(|(piece, own)| {
            let (start, end) = (range.start.max(own.start), range.end.min(own.end));
            piece.slice(start - own.start, end - start)
        });
        Ok(match pieces.collect::<Vec<_>>().as_slice() {
            [] => self.batches[0].column(column).slice(0, 0),
            pieces => concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
        })
    }

    pub fn column(&self, column: usize) -> Result<ArrayRef> {
        self.slice(column, 0..self.len())
    }

    /// Any `length` rows of `column`, if they are all the same and can be had without a copy.
    fn constant(&self, column: usize, length: usize) -> Option<ArrayRef> {
        let longest = self.constants[column].get_or_init(|| {
            let mut values = self.pieces(column).map(columns::only_value);
            let first = values.next().flatten()?;
            let is_same = values.all(|value| value.as_ref() == Some(&first));
            self.pieces(column).max_by_key(|piece| piece.len()).filter(|_| is_same).cloned()
        });
        longest.as_ref().filter(|piece| piece.len() >= length).map(|piece| piece.slice(0, length))
    }

    fn batch_of(&self, position: usize) -> usize {
        let mut batch = self.guide[position / GUIDE_ROWS] as usize;
        while self.starts[batch + 1] <= position {
            batch += 1;
        }
        batch
    }

    fn places(&self, positions: &[u32]) -> Places {
        let batch = positions.first().map_or(0, |&first| self.batch_of(first as usize));
        let (start, length) = (self.starts[batch] as u32, self.batches[batch].num_rows() as u32);
        if positions.iter().all(|position| position.wrapping_sub(start) < length) {
            return Places::InOne(batch, UInt32Array::from_iter_values(positions.iter().map(|row| row - start)));
        }
        let place = |position: usize| {
            let batch = self.batch_of(position);
            (batch, position - self.starts[batch])
        };
        Places::InMany(positions.iter().map(|&position| place(position as usize)).collect())
    }

    /// Gives the rows at `positions` a column at a time. It is quick when they are few, or mostly ascend.
    pub fn picker(&self, positions: &[u32]) -> impl Fn(usize) -> Result<ArrayRef> + use<'_> {
        let (places, length) = (self.places(positions), positions.len());
        move |column| {
            let constant = (length >= GUIDE_ROWS).then(|| self.constant(column, length)).flatten();
            Ok(match (constant, &places) {
                (Some(constant), _) => constant,
                (None, Places::InOne(batch, rows)) => take(self.batches[*batch].column(column), rows, None)?,
                (None, Places::InMany(places)) => {
                    interleave(&self.pieces(column).map(AsRef::as_ref).collect::<Vec<_>>(), places)?
                }
            })
        }
    }

    /// Gives one column at any positions. It is joined first, which brings it into the processor's cache,
    /// so this is the quicker way to take most of it in no order.
    pub fn shuffler(&self, column: usize) -> impl Fn(ScalarBuffer<u32>) -> Result<ArrayRef> + use<'_> {
        let joined = std::cell::OnceCell::new();
        move |positions| {
            if let Some(constant) = self.constant(column, positions.len()) {
                return Ok(constant);
            }
            let whole = joined.get().cloned().map_or_else(|| self.column(column), Ok)?;
            Ok(take(joined.get_or_init(|| whole), &UInt32Array::new(positions, None), None)?)
        }
    }

    pub fn take(&self, positions: &[u32]) -> Result<RecordBatch> {
        columns::by_column(self.schema(), positions.len(), self.picker(positions))
    }
}

impl Selection {
    pub fn all(schema: &SchemaRef, batches: Vec<RecordBatch>) -> Self {
        let rows = Chunked::new(schema, batches);
        Self { positions: (0..rows.len() as u32).collect(), rows }
    }

    pub fn of(rows: RecordBatch) -> Self {
        Self::all(&rows.schema(), vec![rows])
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    /// The same rows of what `change` makes of each batch, which must keep its length.
    pub fn map(&self, change: impl Fn(&RecordBatch) -> Result<RecordBatch> + Sync + Send) -> Result<Self> {
        Ok(Self { rows: self.rows.map(change)?, positions: self.positions.clone() })
    }

    /// Each batch, and which of the positions lie in it. The positions must ascend.
    pub fn by_batch(&self) -> impl Iterator<Item = (usize, Range<usize>)> + '_ {
        let before = |bound: usize| self.positions.partition_point(|&row| (row as usize) < bound);
        self.rows.ranges().map(move |own| before(own.start)..before(own.end)).enumerate()
    }

    /// The selected values of a time column that has no NULLs. The positions must ascend.
    pub fn times(&self, column: usize) -> Vec<i64> {
        let mut times = Vec::with_capacity(self.len());
        for (batch, here) in self.by_batch() {
            let (piece, start) = (columns::micros(self.rows.batches[batch].column(column)), self.rows.starts[batch]);
            times.extend(self.positions[here].iter().map(|&row| piece[row as usize - start]));
        }
        times
    }

    /// Those whose time in `column` is in `period`. The positions must ascend.
    pub fn within(&self, column: usize, period: Period) -> Self {
        let times = self.times(column);
        if times.iter().all(|&time| period.contains(Time(time))) {
            return self.clone();
        }
        let inside = times.into_iter().zip(&self.positions).filter(|(time, _)| period.contains(Time(*time)));
        Self { rows: self.rows.clone(), positions: inside.map(|(_, &row)| row).collect() }
    }

    pub fn copied(&self) -> Result<RecordBatch> {
        self.rows.take(&self.positions)
    }
}
