//! Small Arrow helpers. Every schema made here has nullable fields and UTC microsecond times.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, StringViewArray,
    TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{self, CastOptions, FilterBuilder, can_cast_types, cast_with_options, filter_record_batch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef, TimeUnit, TimestampMicrosecondType, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use rayon::prelude::*;

use crate::chunked::Chunked;
use crate::error::Result;
use crate::time::{Period, Time};

pub const TEXT: DataType = DataType::Utf8View;

/// Rows that are handled at a time: few enough to stay in the processor's cache.
pub const CHUNK_ROWS: usize = 32_768;
/// Fewer rows are not worth waking another core for.
const SHARED_ROWS: usize = 4 * CHUNK_ROWS;

pub fn time_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

pub fn schema<N: Into<String>>(columns: impl IntoIterator<Item = (N, DataType)>) -> SchemaRef {
    Arc::new(Schema::new(columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect::<Vec<_>>()))
}

pub fn names_and_types(schema: &Schema) -> impl Iterator<Item = (String, DataType)> + '_ {
    schema.fields().iter().map(|field| (field.name().clone(), field.data_type().clone()))
}

/// `base` with further columns after its own.
pub fn extended<'a>(base: &Schema, more: impl IntoIterator<Item = (&'a str, DataType)>) -> SchemaRef {
    schema(names_and_types(base).chain(more.into_iter().map(|(name, kind)| (name.to_owned(), kind))))
}

/// The name by which expressions know the column at `position`.
pub fn positional(position: usize) -> String {
    format!("c{position}")
}

pub fn positional_schema(types: impl IntoIterator<Item = DataType>) -> SchemaRef {
    schema(types.into_iter().enumerate().map(|(position, kind)| (positional(position), kind)))
}

pub fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}

/// Rows from JSON objects whose times are microseconds.
pub fn from_json(schema: &SchemaRef, rows: &[serde_json::Value]) -> Result<Vec<RecordBatch>> {
    let mut decoder = arrow::json::ReaderBuilder::new(schema.clone()).build_decoder()?;
    decoder.serialize(rows)?;
    Ok(decoder.flush()?.into_iter().collect())
}

/// A batch whose columns are known by position only.
pub fn unnamed(columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    batch(&positional_schema(columns.iter().map(|column| column.data_type().clone())), columns)
}

/// The columns of `schema`, taken from `rows` by name; a value that is not there, or has no such type, is NULL.
pub fn conform(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = schema.fields().iter().map(|field| match rows.column_by_name(field.name()) {
        Some(column) if can_cast_types(column.data_type(), field.data_type()) => {
            Ok(compute::cast(column, field.data_type())?)
        }
        _ => Ok(new_null_array(field.data_type(), rows.num_rows())),
    });
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &options)?)
}

/// The columns of `schema`, taken from `rows` by position.
pub fn retyped(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    batch(
        schema,
        rows.columns()
            .iter()
            .zip(schema.fields())
            .map(|(column, field)| cast_exactly(column, field.data_type()))
            .collect::<Result<_>>()?,
    )
}

/// A cast that fails where Arrow's default gives NULL.
pub fn cast_exactly(column: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// `length` rows from `each` column's values. Many rows are made on all cores.
pub fn by_column(
    schema: &SchemaRef,
    length: usize,
    each: impl Fn(usize) -> Result<ArrayRef> + Sync + Send,
) -> Result<RecordBatch> {
    let all = 0..schema.fields().len();
    let all: Result<_> =
        if length < SHARED_ROWS { all.map(each).collect() } else { all.into_par_iter().map(each).collect() };
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        all?,
        &RecordBatchOptions::new().with_row_count(Some(length)),
    )?)
}

pub fn concat(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<RecordBatch> {
    if batches.is_empty() {
        return Ok(RecordBatch::new_empty(schema.clone()));
    }
    by_column(schema, row_count(batches), |at| {
        Ok(compute::concat(&batches.iter().map(|rows| rows.column(at).as_ref()).collect::<Vec<_>>())?)
    })
}

pub fn row_count(batches: &[RecordBatch]) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}

/// `rows` in as few pieces of at most `most` as there can be, of about one length.
pub fn even_pieces(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let length = rows.len().div_ceil(rows.len().div_ceil(most).max(1)).max(1);
    rows.clone().step_by(length).map(move |start| start..rows.end.min(start + length))
}

pub fn chunks(rows: &RecordBatch) -> impl Iterator<Item = RecordBatch> + '_ {
    (0..rows.num_rows()).step_by(CHUNK_ROWS).map(|start| rows.slice(start, CHUNK_ROWS.min(rows.num_rows() - start)))
}

pub fn mask(length: usize, test: impl FnMut(usize) -> bool) -> BooleanArray {
    BooleanArray::new(BooleanBuffer::collect_bool(length, test), None)
}

/// The rows whose position passes `test`.
pub fn keep(rows: &RecordBatch, test: impl FnMut(usize) -> bool) -> Result<RecordBatch> {
    let filter = FilterBuilder::new(&mask(rows.num_rows(), test)).optimize().build();
    by_column(rows.schema_ref(), filter.count(), |at| Ok(filter.filter(rows.column(at))?))
}

/// As [`keep`], but where the rows that pass lie in long runs, those are not copied.
pub fn keep_runs(rows: &RecordBatch, test: impl FnMut(usize) -> bool) -> Result<Vec<RecordBatch>> {
    const LEAST_MEAN_RUN: usize = 512;
    let mask = mask(rows.num_rows(), test);
    Ok(match mask.values().set_slices().nth(rows.num_rows() / LEAST_MEAN_RUN + 1) {
        None => mask.values().set_slices().map(|(start, end)| rows.slice(start, end - start)).collect(),
        Some(_) => vec![filter_record_batch(rows, &mask)?],
    })
}

pub fn take(rows: &RecordBatch, positions: impl Into<UInt32Array>) -> Result<RecordBatch> {
    let positions = positions.into();
    by_column(rows.schema_ref(), positions.len(), |at| Ok(compute::take(rows.column(at), &positions, None)?))
}

/// A copy of the few rows at `positions`, which count through all of `batches`. There is at least one batch.
pub fn pick(batches: &[RecordBatch], positions: &[usize]) -> Result<RecordBatch> {
    let positions: Vec<_> = positions.iter().map(|&position| position as u32).collect();
    compacted(&Chunked::new(batches[0].schema_ref(), batches.to_vec()).take(&positions)?)
}

/// The bytes of the one number or time that every row has, if there is such a value.
pub fn only_value(column: &ArrayRef) -> Option<Vec<u8>> {
    let (data, width) = (column.to_data(), column.data_type().primitive_width().filter(|_| column.null_count() == 0)?);
    let bytes = &data.buffers()[0][data.offset() * width..][..data.len() * width];
    repeats(bytes, width).then(|| bytes[..width].to_vec())
}

/// Whether there are values, and all are the same. It stops at the first that differs.
pub fn is_constant<T: PartialEq>(values: &[T]) -> bool {
    repeats(values, 1)
}

/// Whether `values` are their first `length`, over and over.
fn repeats<T: PartialEq>(values: &[T], length: usize) -> bool {
    values.get(length..).is_some_and(|later| *later == values[..later.len()])
}

/// Zeros to add to. The allocator's own may be untouched pages, which fault once when read and again when written.
pub fn counters<T: Clone + Default>(length: usize) -> Vec<T> {
    let mut counters = std::hint::black_box(Vec::with_capacity(length));
    counters.resize(length, T::default());
    counters
}

pub fn integers(column: &ArrayRef) -> &[i64] {
    column.as_primitive::<Int64Type>().values()
}

/// The keys of rows whose key starts at column `key`.
pub fn keys(rows: &RecordBatch, key: usize) -> impl Iterator<Item = (i64, i64)> + '_ {
    integers(rows.column(key)).iter().copied().zip(integers(rows.column(key + 1)).iter().copied())
}

pub fn hashes(column: &ArrayRef) -> &[u64] {
    column.as_primitive::<UInt64Type>().values()
}

pub fn micros(column: &ArrayRef) -> &[i64] {
    column.as_primitive::<TimestampMicrosecondType>().values()
}

/// The least and greatest of `times`.
pub fn hull(times: &[i64]) -> Option<Period> {
    let (from, to) = times.iter().fold((i64::MAX, i64::MIN), |(from, to), &time| (from.min(time), to.max(time)));
    (from <= to).then_some(Period { from: Time(from), to: Time(to) })
}

/// The least and greatest time of a column that has no NULLs.
pub fn period_of(column: &ArrayRef) -> Option<Period> {
    hull(micros(column))
}

pub fn integer_column(values: impl Into<Int64Array>) -> ArrayRef {
    Arc::new(values.into())
}

pub fn time_column(values: impl Into<TimestampMicrosecondArray>) -> ArrayRef {
    Arc::new(values.into().with_timezone("UTC"))
}

pub fn map_times(times: &ArrayRef, change: impl Fn(i64) -> i64) -> ArrayRef {
    time_column(times.as_primitive::<TimestampMicrosecondType>().unary::<_, TimestampMicrosecondType>(change))
}

pub fn text_column<S: AsRef<str>>(values: impl IntoIterator<Item = Option<S>>) -> ArrayRef {
    Arc::new(values.into_iter().collect::<StringViewArray>())
}

/// Text chosen by position from a few `choices`, without copying it for each row.
pub fn choice_column(choices: &[&str], picks: impl Iterator<Item = usize>) -> ArrayRef {
    let choices = StringViewArray::from_iter_values(choices);
    let picks = UInt32Array::from_iter_values(picks.map(|pick| pick as u32));
    compute::take(&choices, &picks, None).expect("string views can be taken")
}

pub fn repeated_text(text: &str, length: usize) -> ArrayRef {
    choice_column(&[text], std::iter::repeat_n(0, length))
}

/// One value as users read it; `None` for NULL.
pub fn display(column: &dyn Array, row: usize) -> Option<String> {
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new()).ok()?;
    column.is_valid(row).then(|| formatter.value(row).try_to_string().unwrap_or_else(|error| error.to_string()))
}

/// Named values of one row as a JSON object of strings.
pub fn display_row<'a>(columns: impl IntoIterator<Item = (&'a str, &'a ArrayRef)>, row: usize) -> String {
    let fields = columns.into_iter().map(|(name, column)| (name.to_owned(), display(column, row).into()));
    serde_json::Value::Object(fields.collect()).to_string()
}

/// Roughly the bytes that the rows' values take, not counting buffers shared with other rows.
pub fn value_bytes(rows: &RecordBatch) -> usize {
    let bytes = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) => text.len() * 16 + text.total_buffer_bytes_used(),
        None => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    rows.columns().iter().map(bytes).sum()
}

/// The same rows, holding no text of other rows in memory.
pub fn compacted(rows: &RecordBatch) -> Result<RecordBatch> {
    let compact = |column: &ArrayRef| {
        column.as_string_view_opt().map_or_else(|| column.clone(), |text| Arc::new(text.gc()) as ArrayRef)
    };
    batch(rows.schema_ref(), rows.columns().iter().map(compact).collect())
}
