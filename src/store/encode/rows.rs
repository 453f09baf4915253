//! The rows of one file. They are gathered as they are written, so they are never all in memory twice.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{Fields, Schema, SchemaRef};

use crate::chunked::{Chunked, Selection};
use crate::columns::{CHUNK_ROWS, even_pieces};
use crate::error::Result;

pub enum Rows {
    All(Chunked),
    /// Rows that keep much of their order.
    Picked(Selection),
    Shuffled(Shuffled),
}

/// Rows in an order that has nothing to do with where they lie.
pub struct Shuffled {
    pub schema: SchemaRef,
    /// The first columns, which are in that order already.
    pub leading: Vec<ArrayRef>,
    pub rest: Selection,
}

impl Shuffled {
    /// Even shares of at most `most` rows.
    pub fn shares(&self, most: usize) -> Vec<Self> {
        let shares = even_pieces(0..self.rest.len(), most).map(|share| Self {
            schema: self.schema.clone(),
            leading: self.leading.iter().map(|column| column.slice(share.start, share.len())).collect(),
            rest: Selection {
                rows: self.rest.rows.clone(),
                positions: self.rest.positions.slice(share.start, share.len()),
            },
        });
        shares.collect()
    }
}

impl Rows {
    /// A batch with this many rows is a row group as it stands. Smaller ones are joined.
    pub const LEAST_GROUP: usize = CHUNK_ROWS / 4;

    /// There is at least one batch.
    pub fn of(batches: &[RecordBatch]) -> Self {
        Self::All(Chunked::new(batches[0].schema_ref(), batches.to_vec()))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::All(rows) => rows.len(),
            Self::Picked(rows) | Self::Shuffled(Shuffled { rest: rows, .. }) => rows.len(),
        }
    }

    /// A column with no NULLs in this file needs no definition levels.
    pub(super) fn stored_schema(&self) -> Schema {
        let (schema, leading, rest) = match self {
            Self::All(rows) | Self::Picked(Selection { rows, .. }) => (rows.schema(), &[][..], rows),
            Self::Shuffled(Shuffled { schema, leading, rest }) => (schema, &leading[..], &rest.rows),
        };
        let has_nulls = |column: &ArrayRef| column.logical_null_count() > 0;
        let fields = schema.fields().iter().enumerate().map(|(at, field)| {
            field.as_ref().clone().with_nullable(match at.checked_sub(leading.len()) {
                None => has_nulls(&leading[at]),
                Some(at) => rest.batches().iter().any(|rows| has_nulls(rows.column(at))),
            })
        });
        Schema::new(fields.collect::<Fields>())
    }

    /// The row groups, each small enough that a column of it stays in the processor's cache.
    pub(super) fn groups(&self) -> Vec<Range<usize>> {
        match self {
            Self::Picked(rows) | Self::Shuffled(Shuffled { rest: rows, .. }) => {
                even_pieces(0..rows.len(), CHUNK_ROWS).collect()
            }
            Self::All(rows) => {
                let mut groups: Vec<Range<usize>> = Vec::new();
                for batch in rows.ranges().flat_map(|batch| even_pieces(batch, CHUNK_ROWS)) {
                    match groups.last_mut().filter(|last| last.len() < Self::LEAST_GROUP) {
                        Some(last) => last.end = batch.end,
                        None => groups.push(batch),
                    }
                }
                groups
            }
        }
    }

    /// Gives `write` each column of each of `groups`, with the numbers of the group and the column.
    pub(super) fn each_chunk(
        &self,
        groups: &[Range<usize>],
        mut write: impl FnMut(usize, usize, ArrayRef) -> Result<()>,
    ) -> Result<()> {
        let groups = || groups.iter().cloned().enumerate();
        match self {
            Self::All(rows) => groups().try_for_each(|(group, range)| {
                (0..rows.schema().fields().len()).try_for_each(|at| write(group, at, rows.slice(at, range.clone())?))
            }),
            Self::Picked(Selection { rows, positions }) => groups().try_for_each(|(group, range)| {
                let pick = rows.picker(&positions[range]);
                (0..rows.schema().fields().len()).try_for_each(|at| write(group, at, pick(at)?))
            }),
            // Column by column, since only one fits the cache. Parquet lets a group's columns lie apart.
            Self::Shuffled(Shuffled { leading, rest, .. }) => {
                for (at, column) in leading.iter().enumerate() {
                    groups().try_for_each(|(group, range)| write(group, at, column.slice(range.start, range.len())))?;
                }
                (0..rest.rows.schema().fields().len()).try_for_each(|at| {
                    let shuffle = rest.rows.shuffler(at);
                    groups().try_for_each(|(group, range)| {
                        write(group, leading.len() + at, shuffle(rest.positions.slice(range.start, range.len()))?)
                    })
                })
            }
        }
    }
}
