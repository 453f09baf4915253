//! Writes a query's rows to stdout. Times are RFC 3339 and decimals keep every digit.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_options;
use latecomer::{Query, Result};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::arguments::RowFormat;
use super::console::failed_to;

pub fn write(query: &Query<'_>, format: RowFormat) -> Result<()> {
    let (mut out, nothing) = (BufWriter::with_capacity(1 << 16, io::stdout()), RecordBatch::new_empty(query.schema()));
    match format {
        RowFormat::Table => {
            let mut batches = vec![nothing];
            query.run(|rows| {
                batches.push(rows);
                Ok(())
            })?;
            writeln!(out, "{}", pretty_format_batches_with_options(&batches, &FormatOptions::new().with_null("NULL"))?)
                .map_err(failed_to("write to stdout"))?;
        }
        RowFormat::Json => query.write_json(&mut out)?,
        RowFormat::Csv => {
            let mut writer = arrow::csv::Writer::new(&mut out);
            writer.write(&flattened(&nothing)?)?;
            query.run(|rows| Ok(writer.write(&flattened(&rows)?)?))?;
        }
        RowFormat::Parquet => {
            let mut writer = ArrowWriter::try_new(
                &mut out,
                query.schema(),
                Some(WriterProperties::builder().set_compression(Compression::SNAPPY).build()),
            )?;
            query.run(|rows| Ok(writer.write(&rows)?))?;
            writer.close()?;
        }
    }
    out.flush().map_err(failed_to("write to stdout"))
}

/// With lists and structs as text, since CSV has no other way to hold them.
fn flattened(rows: &RecordBatch) -> Result<RecordBatch> {
    let flat = |column: &ArrayRef| -> Result<ArrayRef> {
        if !column.data_type().is_nested() {
            return Ok(column.clone());
        }
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
        Ok(Arc::new(StringArray::from_iter_values((0..column.len()).map(|row| formatter.value(row).to_string()))))
    };
    let columns = rows
        .schema_ref()
        .fields()
        .iter()
        .zip(rows.columns())
        .map(|(field, column)| Ok((field.name(), flat(column)?, true)));
    Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?)
}
