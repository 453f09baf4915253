//! Parquet's page index and footer, for chunks that are already written.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, encode_arrow_schema};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataBuilder, ParquetMetaDataWriter,
    RowGroupMetaData,
};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::properties::DEFAULT_CREATED_BY;
use parquet::file::writer::TrackedWrite;
use parquet::schema::types::SchemaDescPtr;

use super::Chunk;
use crate::error::Result;

/// Keeps what is written after the first `skipped` bytes.
struct After {
    skipped: usize,
    kept: Vec<u8>,
}

impl Write for After {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.skipped.min(bytes.len());
        self.skipped -= skipped;
        self.kept.extend(&bytes[skipped..]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The bytes that follow `pages` bytes of pages.
pub fn ending(footer: &ParquetMetaData, pages: usize) -> Result<Vec<u8>> {
    static FILLER: [u8; 1 << 14] = [0; 1 << 14];
    let mut after = After { skipped: pages, kept: Vec::new() };
    // The library takes the page index's offsets from its own count of bytes.
    let mut counted = TrackedWrite::new(&mut after);
    for start in (0..pages).step_by(FILLER.len()) {
        counted.write_all(&FILLER[..FILLER.len().min(pages - start)]).map_err(ParquetError::from)?;
    }
    ParquetMetaDataWriter::new_with_tracked(counted, footer).finish()?;
    Ok(after.kept)
}

/// `groups` are each row group's number of rows, and its chunks.
pub fn footer(schema: &Schema, leaves: SchemaDescPtr, groups: Vec<(usize, Vec<Chunk>)>) -> Result<ParquetMetaData> {
    let (mut written, mut offsets, mut times) = (Vec::new(), Vec::new(), Vec::new());
    for (rows, mut chunks) in groups {
        let bounds = chunks.iter_mut().map(|chunk| chunk.times.take().map(|(bounds, _)| bounds));
        times.push(bounds.map(|bounds| bounds.unwrap_or(ColumnIndexMetaData::NONE)).collect());
        let (columns, pages): (Vec<_>, _) = chunks.into_iter().map(|chunk| (chunk.metadata, chunk.offsets)).unzip();
        offsets.push(pages);
        let group = RowGroupMetaData::builder(leaves.clone())
            .set_num_rows(rows as i64)
            .set_total_byte_size(columns.iter().map(ColumnChunkMetaData::uncompressed_size).sum())
            .set_file_offset(columns.first().map_or(0, |first| first.byte_range().0.cast_signed()));
        written.push(group.set_column_metadata(columns).build()?);
    }
    let as_read = encode_arrow_schema(&Schema::new(schema.fields().iter().map(as_read).collect::<Fields>()));
    let (rows, notes) =
        (written.iter().map(RowGroupMetaData::num_rows).sum(), KeyValue::new(ARROW_SCHEMA_META_KEY.into(), as_read));
    let file = FileMetaData::new(1, rows, Some(DEFAULT_CREATED_BY.into()), Some(vec![notes]), leaves, None);
    let builder = ParquetMetaDataBuilder::new(file).set_row_groups(written);
    Ok(builder.set_offset_index(Some(offsets)).set_column_index(Some(times)).build())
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
