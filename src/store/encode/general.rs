//! The columns that [`super::flat`] leaves to the library's own writers.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef, Schema};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowWriterOptions, compute_leaves};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{OnCloseRowGroup, SerializedRowGroupWriter, TrackedWrite};

use super::{Chunk, Layout};
use crate::error::Result;

/// Writes one row group's `column`, and gives a chunk for each of its leaves.
pub fn encode<W: Write + Send>(
    column: &ArrayRef,
    field: &FieldRef,
    layout: Layout,
    file: &mut TrackedWrite<W>,
) -> Result<Vec<Chunk>> {
    let is_long = matches!(field.data_type(), DataType::Utf8View | DataType::Decimal128(..));
    let properties = WriterProperties::builder()
        .set_compression(if is_long { Compression::SNAPPY } else { Compression::UNCOMPRESSED })
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_data_page_row_count_limit(layout.page_rows)
        .set_write_batch_size(layout.page_rows);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let (alone, factory) =
        ArrowWriter::try_new_with_options(io::sink(), Arc::new(Schema::new([field.clone()])), options)?
            .into_serialized_writer()?;

    let mut offsets = Vec::new();
    let keep_offsets: OnCloseRowGroup<'_, W> = Box::new(|_, _, _, _, found| {
        offsets = found;
        Ok(())
    });
    let leaves = Arc::new(alone.schema_descr().clone());
    let mut group = SerializedRowGroupWriter::new(leaves, alone.properties().clone(), file, 0, Some(keep_offsets));
    for (leaf, mut writer) in compute_leaves(field, column)?.iter().zip(factory.create_column_writers(0)?) {
        writer.write(leaf)?;
        writer.close()?.append_to_row_group(&mut group)?;
    }
    let written = group.close()?;
    let chunks = written.columns().iter().cloned().zip(offsets.into_iter().flatten());
    Ok(chunks.map(|(metadata, offsets)| Chunk { metadata, offsets, times: None }).collect())
}
