//! One batch's rows from one source, in order of arrival and labelled with where each came from.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;

use super::judge::{Piece, Reject};
use super::ledger::Entry;
use crate::columns::{self, CHUNK_ROWS, TEXT, integer_column, repeated_text};
use crate::error::Result;
use crate::hash::Hashes;
use crate::time::Time;

#[derive(Default)]
pub struct Delivery {
    /// The valid rows: the declared columns, `_file` and `_row`.
    pub rows: Vec<RecordBatch>,
    /// For each of them, its key's hash and its fingerprint; empty if the source has no key.
    pub ids: Vec<Hashes>,
    /// Each with its file.
    pub rejects: Vec<(String, Reject)>,
    /// The greatest event time of each partition.
    pub newest: BTreeMap<String, Time>,
    pub ledger: Vec<Entry>,
    pub read: i64,
    /// For each row that comes out of the quarantine, why it was there.
    pub requeued: Vec<String>,
    /// How many of the last of `rows` are small, and how many rows they hold.
    small: (usize, usize),
    /// The last file's name, repeated, which all its batches share.
    names: Option<ArrayRef>,
}

impl Delivery {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.rejects.is_empty() && self.ledger.is_empty()
    }

    /// `number` gives the number in its file of each of the piece's rows.
    pub fn add(&mut self, file: &str, piece: Piece, number: impl Fn(i64) -> i64) -> Result<()> {
        let (mut numbers, mut next) = (Vec::with_capacity(piece.valid.num_rows()), 0);
        for rejected in piece.rejects.iter().map(|reject| reject.row).chain([piece.read as i64]) {
            numbers.extend((std::mem::replace(&mut next, rejected + 1)..rejected).map(&number));
        }
        self.read += piece.read as i64;
        self.rejects.extend(
            piece.rejects.into_iter().map(|reject| (file.to_owned(), Reject { row: number(reject.row), ..reject })),
        );
        self.ids.push(piece.ids);
        for (partition, time) in piece.newest {
            self.newest.entry(partition).and_modify(|newest| *newest = time.max(*newest)).or_insert(time);
        }
        if numbers.is_empty() {
            return Ok(());
        }
        let schema = columns::extended(piece.valid.schema_ref(), [("_file", TEXT), ("_row", DataType::Int64)]);
        let is_reusable = |names: &ArrayRef| names.len() >= numbers.len() && names.as_string_view().value(0) == file;
        let names = self
            .names
            .take()
            .filter(is_reusable)
            .unwrap_or_else(|| repeated_text(file, numbers.len() + numbers.len() / 8));
        let origin = [self.names.insert(names).slice(0, numbers.len()), integer_column(numbers)];
        let rows = columns::batch(&schema, [piece.valid.columns(), &origin].concat())?;
        if rows.num_rows() >= CHUNK_ROWS / 16 || self.small.1 >= CHUNK_ROWS {
            self.coalesce()?;
        }
        if rows.num_rows() < CHUNK_ROWS / 16 {
            self.small = (self.small.0 + 1, self.small.1 + rows.num_rows());
        }
        self.rows.push(rows);
        Ok(())
    }

    /// Joins the small batches at the end, so that tiny files cost no more later on than one large one.
    pub fn coalesce(&mut self) -> Result<()> {
        if let (count @ 2.., _) = std::mem::take(&mut self.small) {
            let small = self.rows.split_off(self.rows.len() - count);
            self.rows.push(columns::compacted(&columns::concat(small[0].schema_ref(), &small)?)?);
        }
        Ok(())
    }
}
