//! Turns rows into a data file: ordinary Parquet with, just before its footer, an optional
//! attachment and a checksum for every block. The commit holds the checksum of that tail, so any
//! range of the file can be verified on its own.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::take_arrays;
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use bytes::Bytes;
use object_store::PutPayload;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::columns::{CHUNK_ROWS, batch, integers, period_of};
use crate::error::Result;
use crate::time::Period;

pub(super) const BLOCK: usize = 4096;
const PIECE_BYTES: usize = 64 * BLOCK;
/// The writer holds a whole row group in memory.
const GROUP_ROWS: usize = 1 << 17;
const SAMPLE_ROWS: usize = 512;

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

/// How a file will be read.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Small pages make single rows cheap to fetch; large ones are quicker to write and scan.
    pub page_rows: usize,
    /// The column, without NULLs, that files and pages are skipped by.
    pub time: Option<usize>,
    /// Whether integers are bit-packed, which is smaller but slower to skip through.
    pub packed: bool,
}

pub(super) fn block_checksum(block: &[u8]) -> [u8; 4] {
    (xxh3_64(block) as u32).to_le_bytes()
}

/// The rows of one file: at least one, in batches of one schema.
pub struct Rows<'a> {
    /// Encodings are chosen by it.
    sample: RecordBatch,
    has_nulls: Vec<bool>,
    batches: Box<dyn Iterator<Item = Result<RecordBatch>> + 'a>,
}

impl<'a> Rows<'a> {
    pub fn of(batches: &'a [RecordBatch]) -> Self {
        let sample = batches.iter().max_by_key(|rows| rows.num_rows()).unwrap_or(&batches[0]).clone();
        let has_nulls = |column: usize| batches.iter().any(|rows| rows.column(column).logical_null_count() > 0);
        let has_nulls = (0..sample.num_columns()).map(has_nulls).collect();
        Self { sample, has_nulls, batches: Box::new(batches.iter().cloned().map(Ok)) }
    }

    /// The rows of `columns` at `positions`, after a first column of `hashes` if there are any. They
    /// are gathered as they are written, so that they are never all in memory twice.
    pub fn gathered(
        schema: &'a SchemaRef,
        hashes: Option<&'a [u64]>,
        columns: &'a [ArrayRef],
        positions: &'a [u32],
    ) -> Result<Self> {
        let gather = move |start: usize| {
            let range = start..positions.len().min(start + CHUNK_ROWS);
            let first = hashes.map(|hashes| Arc::new(UInt64Array::from(hashes[range.clone()].to_vec())) as ArrayRef);
            let rest = take_arrays(columns, &UInt32Array::from(positions[range].to_vec()), None)?;
            batch(schema, first.into_iter().chain(rest).collect())
        };
        let has_nulls = columns.iter().map(|column| column.logical_null_count() > 0);
        let (sample, later) = (gather(0)?, (CHUNK_ROWS..positions.len()).step_by(CHUNK_ROWS).map(gather));
        Ok(Self {
            has_nulls: hashes.map(|_| false).into_iter().chain(has_nulls).collect(),
            batches: Box::new([Ok(sample.clone())].into_iter().chain(later)),
            sample,
        })
    }
}

/// A file in the making. Pieces of one size reuse each other's memory, which is dear when fresh.
#[derive(Default)]
struct Pieces(Vec<Vec<u8>>);

impl Pieces {
    fn extend(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.0.last_mut().filter(|last| last.len() < PIECE_BYTES) {
                Some(last) => {
                    last.extend(bytes.split_off(..bytes.len().min(PIECE_BYTES - last.len())).unwrap_or_default())
                }
                None => self.0.push(Vec::with_capacity(PIECE_BYTES)),
            }
        }
    }

    /// Takes the last `length` bytes.
    fn pop(&mut self, length: usize) -> Vec<u8> {
        let mut taken = Vec::new();
        while let Some(last) = self.0.last_mut().filter(|_| taken.len() < length) {
            taken.splice(..0, last.drain(last.len().saturating_sub(length - taken.len())..));
            self.0.pop_if(|last| last.is_empty());
        }
        taken
    }
}

impl io::Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The file's entry and its content.
pub(super) fn encode(
    path: String,
    rows: Rows<'_>,
    layout: Layout,
    attachment: &[u8],
) -> Result<(DataFile, PutPayload)> {
    // A column with no NULLs in this file needs no definition levels.
    let fields = rows.sample.schema_ref().fields().iter().zip(&rows.has_nulls);
    let fields = fields.map(|(field, &has_nulls)| field.as_ref().clone().with_nullable(has_nulls));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));

    let mut properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_max_row_group_row_count(Some(GROUP_ROWS))
        .set_data_page_row_count_limit(layout.page_rows)
        .set_write_batch_size(layout.page_rows.min(4096));
    for (field, column) in schema.fields().iter().zip(rows.sample.columns()) {
        properties = choose_encoding(properties, ColumnPath::from(field.name().as_str()), column, layout);
    }
    if let Some(time) = layout.time {
        properties = properties.set_column_statistics_enabled(
            ColumnPath::from(schema.field(time).name().as_str()),
            EnabledStatistics::Page,
        );
    }

    let mut properties = properties.build();
    add_encoded_arrow_schema_to_metadata(
        &Schema::new(schema.fields().iter().map(as_read).collect::<Fields>()),
        &mut properties,
    );
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Pieces::default(), schema.clone(), options)?;
    let (mut count, mut times) = (0, None);
    for rows in rows.batches {
        let rows = rows?;
        count += rows.num_rows() as u64;
        times = layout.time.and_then(|time| period_of(rows.column(time))).into_iter().chain(times).reduce(Period::hull);
        writer.write(&RecordBatch::try_new(schema.clone(), rows.columns().to_vec())?)?;
    }
    let mut content = writer.into_inner()?;

    // Parquet's offsets count from the start of the file, so its footer can move.
    let ending = content.pop(8);
    let footer = content.pop(ending[..4].iter().rfold(0, |length, &byte| length << 8 | usize::from(byte)));
    content.extend(attachment);
    let checksums = content.0.iter().flat_map(|piece| piece.chunks(BLOCK)).flat_map(block_checksum);
    let tail: Vec<u8> = checksums.chain(footer).chain(ending).collect();
    let body: u64 = content.0.iter().map(|piece| piece.len() as u64).sum();
    let (size, checksum) = (body + tail.len() as u64, xxh3_64(&tail));
    let file = DataFile { path, size, body, checksum, rows: count, first: 0, times: times.unwrap_or(Period::ALL) };
    Ok((file, content.0.into_iter().chain([tail]).map(Bytes::from).collect()))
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

/// Judges by a sample: a dictionary or a codec on random ids costs much and saves nothing.
fn choose_encoding(
    properties: WriterPropertiesBuilder,
    path: ColumnPath,
    column: &ArrayRef,
    layout: Layout,
) -> WriterPropertiesBuilder {
    let sample = || (0..column.len()).step_by(column.len() / SAMPLE_ROWS + 1).filter(|&row| column.is_valid(row));
    let pack = |properties: WriterPropertiesBuilder, path| {
        let is_constant = || {
            column.slice(0, column.len() / 2).to_data()
                == column.slice(column.len().div_ceil(2), column.len() / 2).to_data()
        };
        if layout.packed || is_constant() {
            properties.set_column_encoding(path, Encoding::DELTA_BINARY_PACKED)
        } else {
            properties
        }
    };
    match column.data_type() {
        DataType::Utf8View => {
            let values: Vec<_> = sample().map(|row| column.as_string_view().value(row)).collect();
            let distinct = values.iter().collect::<HashSet<_>>().len();
            let longer_than_ids = values.iter().map(|value| value.len()).sum::<usize>() > 40 * values.len();
            let properties = properties.set_column_dictionary_enabled(path.clone(), distinct * 10 <= values.len() * 9);
            if longer_than_ids { properties.set_column_compression(path, Compression::SNAPPY) } else { properties }
        }
        DataType::Int64 if sample().any(|row| integers(column)[row].unsigned_abs() >> 60 > 0) => properties,
        DataType::Timestamp(..) => {
            pack(properties.set_column_statistics_enabled(path.clone(), EnabledStatistics::Chunk), path)
        }
        DataType::Int8
        | DataType::Int16
        | DataType::Int32
        | DataType::Int64
        | DataType::UInt64
        | DataType::Date32
        | DataType::Decimal128(..=18, _) => pack(properties, path),
        DataType::Decimal128(..) => properties.set_column_compression(path, Compression::SNAPPY),
        _ => properties,
    }
}
