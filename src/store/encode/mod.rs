//! Turns rows into a data file: ordinary Parquet with, just before its footer, an optional
//! attachment and a checksum for every block. The commit holds the checksum of that tail, so any
//! range of the file can be verified on its own. No more than a row group is in memory.

mod flat;
mod pack;
mod rows;

use std::io;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::arrow_writer::{ArrowWriterOptions, compute_leaves};
use parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;
pub use rows::Rows;
use xxhash_rust::xxh3::xxh3_64;

use super::DataFile;
use super::draft::Draft;
use crate::columns::period_of;
use crate::error::Result;
use crate::time::Period;

pub(super) const BLOCK: usize = 4096;
const PIECE_BYTES: usize = 64 * BLOCK;
/// Few enough that a column of them stays in the processor's cache while it is encoded.
const GROUP_ROWS: usize = 1 << 15;

/// How a file will be read.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Small pages make single rows cheap to fetch; large ones are quicker to write and scan.
    pub page_rows: usize,
    /// The column, without NULLs, that files and pages are skipped by.
    pub time: Option<usize>,
    /// Whether integers are bit-packed, which is smaller but slower to pick rows from.
    pub packed: bool,
}

pub(super) fn block_checksum(block: &[u8]) -> [u8; 4] {
    (xxh3_64(block) as u32).to_le_bytes()
}

/// Passes a file's body on in pieces, and notes each block's checksum.
struct Body<'a> {
    draft: &'a mut Draft,
    unsent: Vec<u8>,
    sent: u64,
    checksums: Vec<u8>,
    /// Set before the footer is written, which must not be sent in its place.
    is_held: bool,
}

impl Body<'_> {
    fn send(&mut self, length: usize) {
        self.checksums.extend(self.unsent[..length].chunks(BLOCK).flat_map(block_checksum));
        self.draft.extend(&self.unsent[..length]);
        self.unsent.drain(..length);
        self.sent += length as u64;
    }

    /// Sends the rest, with `attachment` and the checksums before the footer. Gives the tail.
    fn finish(&mut self, attachment: &[u8]) -> Vec<u8> {
        // Parquet's offsets count from the start of the file, so its footer can move.
        let length = &self.unsent[self.unsent.len() - 8..][..4];
        let length = 8 + length.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
        let footer = self.unsent.split_off(self.unsent.len() - length);
        self.is_held = false;
        attachment.chunks(PIECE_BYTES).for_each(|piece| self.extend(piece));
        self.send(self.unsent.len());
        let tail = [std::mem::take(&mut self.checksums), footer].concat();
        self.draft.extend(&tail);
        tail
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.unsent.extend(bytes);
        if self.unsent.len() >= PIECE_BYTES && !self.is_held {
            self.send(self.unsent.len() / PIECE_BYTES * PIECE_BYTES);
        }
    }
}

impl io::Write for Body<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes the file's content to `draft`, and gives its entry.
pub(super) fn encode(
    path: String,
    rows: &Rows<'_>,
    layout: Layout,
    attachment: &[u8],
    draft: &mut Draft,
) -> Result<DataFile> {
    let schema = Arc::new(rows.stored_schema());
    let options = ArrowWriterOptions::new().with_properties(properties(&schema, layout)).with_skip_arrow_metadata(true);
    let body = Body { draft, unsent: Vec::new(), sent: 0, checksums: Vec::new(), is_held: false };
    let (mut file, factory) =
        ArrowWriter::try_new_with_options(body, schema.clone(), options)?.into_serialized_writer()?;
    let (leaves, mut times) = (file.schema_descr().clone(), None);
    for (number, start) in (0..rows.len()).step_by(GROUP_ROWS).enumerate() {
        let (mut writers, mut group) = (factory.create_column_writers(number)?.into_iter(), file.next_row_group()?);
        for (at, column) in rows.columns(start..rows.len().min(start + GROUP_ROWS)).enumerate() {
            let (column, is_time) = (column?, layout.time == Some(at));
            if is_time {
                times = period_of(&column).into_iter().chain(times).reduce(Period::hull);
            }
            let leaf = leaves.columns().get(leaves.num_columns() - writers.len());
            if let Some(leaf) = leaf
                && let Some((bytes, chunk)) = flat::encode(&column, leaf, layout, is_time)?
            {
                group.append_column(&bytes, chunk)?;
                writers.next();
                continue;
            }
            for (leaf, mut writer) in compute_leaves(schema.field(at), &column)?.iter().zip(&mut writers) {
                writer.write(leaf)?;
                writer.close()?.append_to_row_group(&mut group)?;
            }
        }
        group.close()?;
    }
    file.inner_mut().is_held = true;
    let mut body = file.into_inner()?;
    let tail = body.finish(attachment);
    Ok(DataFile {
        path,
        size: body.sent + tail.len() as u64,
        body: body.sent,
        checksum: xxh3_64(&tail),
        rows: rows.len() as u64,
        first: 0,
        times: times.unwrap_or(Period::ALL),
    })
}

/// For the columns that [`flat`] leaves to the library.
fn properties(schema: &Schema, layout: Layout) -> WriterProperties {
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_data_page_row_count_limit(layout.page_rows)
        .set_write_batch_size(layout.page_rows);
    let mut properties = (schema.fields().iter())
        .filter(|field| matches!(field.data_type(), DataType::Utf8View | DataType::Decimal128(..)))
        .map(|field| ColumnPath::from(field.name().as_str()))
        .fold(properties, |properties, long| properties.set_column_compression(long, Compression::SNAPPY))
        .build();
    let as_read = Schema::new(schema.fields().iter().map(as_read).collect::<Fields>());
    add_encoded_arrow_schema_to_metadata(&as_read, &mut properties);
    properties
}

/// A field as readers are told to take it. Delta has no durations, so those are integers.
fn as_read(field: &FieldRef) -> FieldRef {
    Arc::new(field.as_ref().clone().with_data_type(match field.data_type() {
        DataType::Duration(_) => DataType::Int64,
        DataType::List(item) => DataType::List(as_read(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(as_read).collect()),
        other => other.clone(),
    }))
}
