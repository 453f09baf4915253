//! Turns rows into a data file: ordinary Parquet with, just before its footer, an optional
//! attachment and a checksum for every block. The commit holds the checksum of that tail, so any
//! range of the file can be verified on its own.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::columns::{period_of, row_count, value_bytes};
use crate::error::Result;
use crate::time::Period;

pub(super) const BLOCK: usize = 4096;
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

/// The file's entry and its content. `batches` share one schema and are not empty.
pub(super) fn encode(
    path: String,
    batches: &[RecordBatch],
    layout: Layout,
    attachment: &[u8],
) -> Result<(DataFile, Bytes)> {
    // A column with no NULLs in this file needs no definition levels.
    let has_nulls = |column: usize| batches.iter().any(|rows| rows.column(column).logical_null_count() > 0);
    let fields = batches[0]
        .schema_ref()
        .fields()
        .iter()
        .enumerate()
        .map(|(column, field)| field.as_ref().clone().with_nullable(has_nulls(column)));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));

    let mut properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_max_row_group_row_count(None)
        .set_data_page_row_count_limit(layout.page_rows)
        .set_write_batch_size(layout.page_rows.min(4096));
    let largest = batches.iter().max_by_key(|rows| rows.num_rows()).unwrap_or(&batches[0]);
    for (field, column) in schema.fields().iter().zip(largest.columns()) {
        properties = choose_encoding(properties, ColumnPath::from(field.name().as_str()), column, layout);
    }
    if let Some(time) = layout.time {
        properties = properties.set_column_statistics_enabled(
            ColumnPath::from(schema.field(time).name().as_str()),
            EnabledStatistics::Page,
        );
    }

    let rows = row_count(batches);
    let expected = value_bytes(largest) / largest.num_rows().max(1) * rows / if layout.packed { 2 } else { 1 }
        + attachment.len()
        + rows;
    let mut properties = properties.build();
    add_encoded_arrow_schema_to_metadata(
        &Schema::new(schema.fields().iter().map(as_read).collect::<Fields>()),
        &mut properties,
    );
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::with_capacity(expected + BLOCK), schema.clone(), options)?;
    for rows in batches {
        writer.write(&RecordBatch::try_new(schema.clone(), rows.columns().to_vec())?)?;
    }
    let mut content = writer.into_inner()?;

    // Parquet's offsets count from the start of the file, so its footer can move.
    let footer_length =
        content[content.len() - 8..][..4].iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
    let footer = content.split_off(content.len() - 8 - footer_length);
    content.extend_from_slice(attachment);
    let body = content.len();
    let checksums: Vec<u8> = content.chunks(BLOCK).flat_map(block_checksum).collect();
    content.extend(checksums);
    content.extend(footer);

    let times = layout
        .time
        .and_then(|time| batches.iter().filter_map(|rows| period_of(rows.column(time))).reduce(Period::hull));
    let (size, checksum) = (content.len() as u64, xxh3_64(&content[body..]));
    let file = DataFile {
        path,
        size,
        body: body as u64,
        checksum,
        rows: rows as u64,
        first: 0,
        times: times.unwrap_or(Period::ALL),
    };
    Ok((file, content.into()))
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
        DataType::Int64 if sample().any(|row| crate::columns::integers(column)[row].unsigned_abs() >> 60 > 0) => {
            properties
        }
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
