//! What a commit knows of a data file: enough to find it, skip it and check every byte of it.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use crate::columns::{self, TEXT, text_column};
use crate::error::Result;
use crate::time::Period;

/// An immutable file, as a commit names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    pub path: String,
    pub size: u64,
    /// The bytes before the block checksums.
    pub body: u64,
    /// Of everything after the body.
    pub checksum: u64,
    pub rows: u64,
    /// In a table, the number of its rows written before this file's.
    pub first: u64,
    pub times: Period,
}

impl DataFile {
    pub fn list_schema() -> SchemaRef {
        columns::schema([("entry", TEXT)])
    }

    /// Each file as a row of JSON.
    pub fn list(files: &[Self]) -> Result<RecordBatch> {
        let entries = text_column(files.iter().map(|file| serde_json::to_string(file).ok()));
        columns::batch(&Self::list_schema(), vec![entries])
    }

    /// `None` if `rows` are not such a list.
    pub fn listed_in(rows: &RecordBatch) -> Option<Vec<Self>> {
        let entries = cast(rows.column(0), &TEXT).ok()?;
        entries.as_string_view().iter().map(|entry| serde_json::from_str(entry?).ok()).collect()
    }
}
