//! The rows of one file. They are gathered as they are written, so they are never all in memory twice.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{Fields, Schema, SchemaRef};

use crate::chunked::Chunked;
use crate::error::Result;

#[derive(Clone)]
pub struct Rows<'a> {
    schema: SchemaRef,
    /// The first columns, which are in the file's order already.
    leading: Vec<ArrayRef>,
    rest: Chunked,
    /// Which rows of `rest`, if not all of them as they stand.
    positions: Option<&'a [u32]>,
}

impl<'a> Rows<'a> {
    /// There is at least one batch.
    pub fn of(batches: &[RecordBatch]) -> Self {
        let schema = batches[0].schema();
        Self { leading: Vec::new(), rest: Chunked::new(&schema, batches.to_vec()), positions: None, schema }
    }

    /// The columns `leading`, beside the rows of `rest` at `positions`.
    pub fn gathered(schema: &SchemaRef, leading: Vec<ArrayRef>, rest: Chunked, positions: &'a [u32]) -> Self {
        Self { schema: schema.clone(), leading, rest, positions: Some(positions) }
    }

    pub fn len(&self) -> usize {
        self.positions.map_or(self.rest.len(), <[u32]>::len)
    }

    pub fn leading(&self) -> &[ArrayRef] {
        &self.leading
    }

    /// Gathered rows in even shares of at most `most`.
    pub fn shares(&self, most: usize) -> Vec<Self> {
        let share = self.len().div_ceil(self.len().div_ceil(most).max(1)).max(1);
        let shares = self.positions.unwrap_or_default().chunks(share).enumerate().map(|(at, positions)| {
            let leading = self.leading.iter().map(|column| column.slice(at * share, positions.len())).collect();
            Self::gathered(&self.schema, leading, self.rest.clone(), positions)
        });
        shares.collect()
    }

    /// A column with no NULLs in this file needs no definition levels.
    pub(super) fn stored_schema(&self) -> Schema {
        let has_nulls = |column: &ArrayRef| column.logical_null_count() > 0;
        let fields = self.schema.fields().iter().enumerate().map(|(at, field)| {
            field.as_ref().clone().with_nullable(match at.checked_sub(self.leading.len()) {
                None => has_nulls(&self.leading[at]),
                Some(at) => self.rest.batches().iter().any(|rows| has_nulls(rows.column(at))),
            })
        });
        Schema::new(fields.collect::<Fields>())
    }

    /// Each column of the rows in `range`, made when it is asked for.
    pub(super) fn columns(&self, range: Range<usize>) -> impl Iterator<Item = Result<ArrayRef>> {
        let picker = self.positions.map(|positions| self.rest.picker(&positions[range.clone()]));
        (0..self.schema.fields().len()).map(move |at| match (at.checked_sub(self.leading.len()), &picker) {
            (None, _) => Ok(self.leading[at].slice(range.start, range.len())),
            (Some(at), Some(pick)) => pick(at),
            (Some(at), None) => self.rest.slice(at, range.clone()),
        })
    }
}
