//! The pages of integer, time and short text columns, which are nearly all that a store writes. The
//! library takes such values one at a time, at several times the cost; it still frames the pages, and
//! writes every other column.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, ByteView, MAX_INLINE_VIEW_LEN, StringViewArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{cast, filter, is_not_null};
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use bytes::Bytes;
use hashbrown::HashMap;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::{Layout, pack};
use crate::columns::is_constant;
use crate::error::Result;

/// Text that is on average no longer than this is taken for ids, on which a codec costs much and saves little.
const ID_BYTES: usize = 40;
const COPIED_BYTES: usize = 48;
const DICTIONARY_BYTES: usize = 1 << 20;
/// A dictionary is given up if nine in ten of this many first values differ.
const TRIAL_VALUES: usize = 1024;

/// A column's values, without its NULLs.
enum Values {
    Integers { all: ScalarBuffer<i64>, narrow: bool, packed: bool, is_constant: bool },
    Text(StringViewArray),
    Choices(Dictionary),
}

#[derive(Default)]
struct Dictionary {
    page: Vec<u8>,
    entries: u32,
    picks: Vec<u32>,
}

impl Dictionary {
    fn of(text: &StringViewArray) -> Option<Self> {
        // A short value is all in its view. Equal long ones may have different views.
        let (mut short, mut long, mut last) = (HashMap::new(), HashMap::new(), None);
        let mut found = Self { picks: Vec::with_capacity(text.len()), ..Self::default() };
        let views = text.views();
        for (row, &view) in views[..if is_constant(views) { 1 } else { views.len() }].iter().enumerate() {
            let pick = match last {
                _ if view as u32 <= MAX_INLINE_VIEW_LEN => *short.entry(view).or_insert(found.entries),
                Some((last, pick)) if last == view => pick,
                _ => last.insert((view, *long.entry(text.value(row)).or_insert(found.entries))).1,
            };
            if pick == found.entries {
                plain_text(text, view, &mut found.page);
                found.entries += 1;
                let is_mostly_new = row >= TRIAL_VALUES && found.entries as usize * 10 > row * 9;
                if is_mostly_new || found.page.len() > DICTIONARY_BYTES {
                    return None;
                }
            }
            found.picks.push(pick);
        }
        found.picks.resize(views.len(), 0);
        (found.entries > 0 && found.entries as usize * 10 <= text.len() * 9).then_some(found)
    }
}

/// Copying a fixed length and cutting it back takes no call, and half the time.
#[inline(always)]
fn plain_text(text: &StringViewArray, view: u128, page: &mut Vec<u8>) {
    let ByteView { length, buffer_index, offset, .. } = view.into();
    let end = page.len() + 4 + length as usize;
    page.extend_from_slice(&view.to_le_bytes());
    if length > MAX_INLINE_VIEW_LEN {
        page.truncate(end - length as usize);
        let onward = &text.data_buffers()[buffer_index as usize][offset as usize..];
        match onward.first_chunk::<COPIED_BYTES>().filter(|_| length as usize <= COPIED_BYTES) {
            Some(ample) => page.extend_from_slice(ample),
            None => page.extend_from_slice(&onward[..length as usize]),
        }
    }
    page.truncate(end);
}

fn extremes(values: &[i64]) -> Option<(i64, i64)> {
    let first = *values.first()?;
    Some(values.iter().fold((first, first), |(least, greatest), &value| (least.min(value), greatest.max(value))))
}

impl Values {
    fn of(column: &ArrayRef, stored: Type, packed: bool) -> Result<Option<Self>> {
        let present = || -> Result<ArrayRef> {
            Ok(if column.null_count() > 0 { filter(column, &is_not_null(column)?)? } else { column.clone() })
        };
        let all: ScalarBuffer<i64> = match column.data_type() {
            DataType::Utf8View => {
                let text = present()?.as_string_view().clone();
                let is_short = || text.total_buffer_bytes_used() <= ID_BYTES * text.len();
                return Ok(Dictionary::of(&text)
                    .map(Self::Choices)
                    .or_else(|| is_short().then(|| Self::Text(text.clone()))));
            }
            DataType::Int64 | DataType::UInt64 | DataType::Timestamp(..) | DataType::Duration(_) => {
                let data = present()?.to_data();
                ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
            }
            DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Date32 => {
                cast(&present()?, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone()
            }
            DataType::Decimal128(..) if stored != Type::FIXED_LEN_BYTE_ARRAY => {
                present()?.as_primitive::<Decimal128Type>().values().iter().map(|&value| value as i64).collect()
            }
            _ => return Ok(None),
        };
        let is_hash =
            *column.data_type() == DataType::Int64 && all.iter().take(64).any(|value| value.unsigned_abs() >> 60 > 0);
        let is_constant = is_constant(&all);
        let (narrow, packed) = (stored == Type::INT32, packed && !is_hash || is_constant);
        Ok(Some(Self::Integers { all, narrow, packed, is_constant }))
    }

    fn encoding(&self) -> Encoding {
        match self {
            Self::Integers { packed: true, .. } => Encoding::DELTA_BINARY_PACKED,
            Self::Integers { .. } | Self::Text(_) => Encoding::PLAIN,
            Self::Choices(_) => Encoding::RLE_DICTIONARY,
        }
    }

    /// About the most bytes that one takes.
    fn bytes_each(&self) -> usize {
        if let Self::Text(_) = self { ID_BYTES + 5 } else { 9 }
    }

    /// The least and greatest in `range`, where a reader has a use for them: of times and constants.
    fn bounds(&self, range: Range<usize>, is_timestamp: bool) -> Option<(i64, i64)> {
        match self {
            Self::Integers { all, narrow: false, is_constant: true, .. } => Some((all[0], all[0])),
            Self::Integers { all, .. } if is_timestamp => extremes(&all[range]),
            _ => None,
        }
    }

    fn write(&self, range: Range<usize>, page: &mut Vec<u8>) {
        match self {
            Self::Integers { all, narrow, packed: true, .. } => pack::deltas(&all[range], *narrow, page),
            Self::Integers { all, narrow: true, .. } => {
                page.extend(all[range].iter().flat_map(|&value| (value as i32).to_le_bytes()));
            }
            Self::Integers { all, .. } => page.extend(all[range].iter().flat_map(|value| value.to_le_bytes())),
            Self::Text(text) => text.views()[range].iter().for_each(|&view| plain_text(text, view, page)),
            Self::Choices(dictionary) => {
                let width = pack::width_of(u64::from(dictionary.entries - 1));
                page.push(width as u8);
                pack::hybrid(&dictionary.picks[range], width, page);
            }
        }
    }
}

/// Writes which of `rows` have a value, and gives their number.
fn definition_levels(column: &ArrayRef, rows: Range<usize>, page: &mut Vec<u8>) -> usize {
    let nulls = column.nulls().map(|nulls| nulls.slice(rows.start, rows.len()));
    let levels = nulls.as_ref().map_or_else(|| vec![1; rows.len()], |nulls| nulls.iter().map(u32::from).collect());
    let mut packed = Vec::new();
    pack::hybrid(&levels, 1, &mut packed);
    page.extend((packed.len() as u32).to_le_bytes());
    page.extend(packed);
    rows.len() - nulls.map_or(0, |nulls| nulls.null_count())
}

/// One row group's `column`, or `None` if it is of another kind. `is_time` asks for each page's times.
pub fn encode(
    column: &ArrayRef,
    leaf: &ColumnDescPtr,
    layout: Layout,
    is_time: bool,
) -> Result<Option<(Bytes, ColumnCloseResult)>> {
    let Some(values) = Values::of(column, leaf.physical_type(), layout.packed)? else { return Ok(None) };
    let (length, encoding, is_nullable) = (column.len(), values.encoding(), leaf.max_def_level() > 0);
    // The store's reader finds these rows by arithmetic, so they need no more pages.
    let is_pickable = !is_nullable && matches!(values, Values::Integers { narrow: false, packed: false, .. });
    let page_rows = if is_pickable { length } else { layout.page_rows.min(length) };

    let mut chunk = TrackedWrite::new(Vec::with_capacity(length * values.bytes_each()));
    let mut pages = SerializedPageWriter::new(&mut chunk);
    let mut write = |page: Page| {
        let size = page.buffer().len();
        pages.write_page(CompressedPage::new(page, size))
    };
    let (mut metadata, mut encodings) = (ColumnChunkMetaData::builder(leaf.clone()), vec![encoding, Encoding::RLE]);
    if let Values::Choices(Dictionary { page, entries, .. }) = &values {
        let (buf, num_values) = (Bytes::copy_from_slice(page), *entries);
        let end = write(Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false })?;
        metadata = metadata.set_dictionary_page_offset(Some(0)).set_data_page_offset(end.bytes_written.cast_signed());
        encodings.push(Encoding::PLAIN);
    }

    let (mut offsets, mut times, mut next) = (OffsetIndexBuilder::new(), ColumnIndexBuilder::new(Type::INT64), 0);
    let (is_timestamp, mut bounds) = (matches!(column.data_type(), DataType::Timestamp(..)), Vec::new());
    for start in (0..length).step_by(page_rows) {
        let (rows, mut page) =
            (start..length.min(start + page_rows), Vec::with_capacity(page_rows * values.bytes_each()));
        let present =
            next..next + if is_nullable { definition_levels(column, rows.clone(), &mut page) } else { rows.len() };
        next = present.end;
        values.write(present.clone(), &mut page);
        if let Some((least, greatest)) = values.bounds(present, is_timestamp) {
            times.append(false, least.to_le_bytes().into(), greatest.to_le_bytes().into(), 0);
            bounds.extend([least, greatest]);
        }
        let written = write(Page::DataPage {
            buf: page.into(),
            num_values: rows.len() as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        offsets.append_row_count(rows.len() as i64);
        offsets.append_offset_and_size(written.offset.cast_signed(), written.compressed_size as i32);
    }
    if let Some((least, greatest)) = extremes(&bounds) {
        let nulls = Some(column.null_count() as u64);
        metadata = metadata.set_statistics(Statistics::int64(Some(least), Some(greatest), None, nulls, false));
    }

    let bytes = Bytes::from(chunk.into_inner()?);
    let metadata = metadata
        .set_encodings(encodings)
        .set_num_values(length as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(bytes.len() as i64);
    let closed = ColumnCloseResult {
        bytes_written: bytes.len() as u64,
        rows_written: length as u64,
        metadata: metadata.build()?,
        bloom_filter: None,
        column_index: (is_time && column.null_count() == 0).then(|| times.build()).transpose()?,
        offset_index: Some(offsets.build()),
    };
    Ok(Some((bytes, closed)))
}
