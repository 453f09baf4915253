//! Turns rows into a data file: ordinary Parquet with, just before its footer, an optional
//! attachment and a checksum for every block. The commit holds the checksum of that tail, so any
//! range of the file can be verified on its own. Pages go to the draft as they are made.

mod body;
mod flat;
mod footer;
mod general;
mod pack;
mod rows;

use std::io::Write;
use std::sync::Arc;

use arrow::datatypes::Schema;
pub(super) use body::{BLOCK, block_checksum};
use parquet::arrow::ArrowSchemaConverter;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::file::writer::TrackedWrite;
use parquet::schema::types::SchemaDescPtr;
pub use rows::{Rows, Shuffled};
use xxhash_rust::xxh3::xxh3_64;

use self::body::Body;
use self::flat::FlatWriter;
use self::footer::{ending, footer};
use super::DataFile;
use super::draft::Draft;
use crate::error::Result;
use crate::time::Period;

/// How a file will be read.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Small pages make single rows cheap to fetch; large ones are quicker to write and scan.
    pub page_rows: usize,
    /// The column, without NULLs, that files and pages are skipped by.
    pub time: Option<usize>,
    /// Whether integers are bit-packed, which is smaller but slower to pick rows from.
    pub packed: bool,
    /// Whether the next runs are likely to read it, so that it is worth a place in the system's cache.
    pub is_reread: bool,
}

/// One leaf column of one row group, as it was written.
struct Chunk {
    metadata: ColumnChunkMetaData,
    offsets: OffsetIndexMetaData,
    /// Of the layout's time column: each page's bounds, and the chunk's.
    times: Option<(ColumnIndexMetaData, Period)>,
}

/// A file that takes rows until it is finished.
pub struct Encoder {
    path: String,
    schema: Schema,
    leaves: SchemaDescPtr,
    layout: Layout,
    /// For each column that has a leaf.
    writers: Vec<Option<FlatWriter>>,
    file: TrackedWrite<Body>,
    /// Each row group's number of rows, and its chunks.
    groups: Vec<(usize, Vec<Chunk>)>,
}

impl Encoder {
    /// Only the columns in which `first` has NULLs may have any.
    pub(super) fn new(path: String, first: &Rows, layout: Layout, draft: Draft) -> Result<Self> {
        let schema = first.stored_schema();
        let leaves = Arc::new(ArrowSchemaConverter::new().convert(&schema)?);
        let mut writers: Vec<_> = schema.fields().iter().map(|_| None).collect();
        for leaf in 0..leaves.num_columns() {
            let at = leaves.get_column_root_idx(leaf);
            writers[at] = Some(FlatWriter::new(leaves.column(leaf), layout, layout.time == Some(at)));
        }
        let mut file = TrackedWrite::new(Body::new(draft));
        file.write_all(b"PAR1").map_err(ParquetError::from)?;
        let mut encoder = Self { path, schema, leaves, layout, writers, file, groups: Vec::new() };
        encoder.write(first).map(|()| encoder)
    }

    /// Whether `rows` have NULLs only where the file allows them.
    pub fn takes(&self, rows: &Rows) -> bool {
        let theirs = rows.stored_schema();
        self.schema
            .fields()
            .iter()
            .zip(theirs.fields())
            .all(|(ours, theirs)| ours.is_nullable() || !theirs.is_nullable())
    }

    pub fn bytes(&self) -> usize {
        self.file.bytes_written()
    }

    pub fn write(&mut self, rows: &Rows) -> Result<()> {
        let (groups, first) = (rows.groups(), self.groups.len());
        self.groups.extend(groups.iter().map(|group| (group.len(), Vec::new())));
        rows.each_chunk(&groups, |group, at, column| {
            let (chunks, file) = (&mut self.groups[first + group].1, &mut self.file);
            match self.writers[at].as_mut().map(|writer| writer.encode(&column, file)).transpose()?.flatten() {
                Some(chunk) => chunks.push(chunk),
                None => chunks.extend(general::encode(&column, &self.schema.fields()[at], self.layout, file)?),
            }
            Ok(())
        })
    }

    /// Gives the file's entry, and its whole content.
    pub(super) fn finish(self, attachment: &[u8]) -> Result<(DataFile, Draft)> {
        let chunks = self.groups.iter().flat_map(|(_, chunks)| chunks);
        let times = chunks.filter_map(|chunk| Some(chunk.times.as_ref()?.1)).reduce(Period::hull);
        let footer = footer(&self.schema, self.leaves, self.groups)?;
        let ending = ending(&footer, self.file.bytes_written())?;
        let (draft, body, tail) = self.file.into_inner()?.finish(&ending, attachment);
        let (size, checksum, rows) = (body + tail.len() as u64, xxh3_64(&tail), footer.file_metadata().num_rows());
        let (path, rows, times) = (self.path, rows.cast_unsigned(), times.unwrap_or(Period::ALL));
        Ok((DataFile { path, size, body, checksum, rows, first: 0, times }, draft))
    }
}
