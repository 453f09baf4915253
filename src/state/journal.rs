//! A table that gains a few rows a commit. The newest ride in the commit itself, which saves a file
//! and its sync on most runs.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::{Table, TableShape};
use crate::error::Result;
use crate::store::Transaction;

const INLINE_ROWS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub table: Table,
    newest: Vec<serde_json::Value>,
}

impl Journal {
    /// `row` is an object with the table's column names; times are microseconds.
    pub fn record(&mut self, row: serde_json::Value) {
        self.newest.push(row);
    }

    /// The rows that are in no file yet.
    pub fn inline_rows(&self, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
        crate::columns::from_json(schema, &self.newest)
    }

    pub fn spill(&mut self, tx: &Transaction, shape: &TableShape) -> Result<()> {
        if self.newest.len() >= INLINE_ROWS {
            self.table.append(tx, shape, &self.inline_rows(&shape.schema)?)?;
            self.newest.clear();
        }
        Ok(())
    }
}
