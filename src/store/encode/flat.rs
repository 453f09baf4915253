//! The pages of integer, time and short text columns, which are nearly all that a store writes. The
//! library takes such values one at a time, at several times the cost; it still frames the pages, and
//! writes every other column.

use std::io::Write;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, ByteView, MAX_INLINE_VIEW_LEN, StringViewArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{cast, filter, is_not_null};
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use bytes::Bytes;
use hashbrown::HashMap;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::{Chunk, Layout, pack};
use crate::columns::{hull, is_constant, only_value};
use crate::error::Result;
use crate::time::{Period, Time};

/// Text that is on average no longer than this is taken for ids, on which a codec costs much and saves little.
const ID_BYTES: usize = 40;
const COPIED_BYTES: usize = 48;
const DICTIONARY_BYTES: usize = 1 << 20;
/// A dictionary is given up if nine in ten of this many first values differ.
const TRIAL_VALUES: usize = 1024;

/// A column's values, without its NULLs.
enum Values {
    Constant { value: i64, narrow: bool },
    Integers { all: ScalarBuffer<i64>, narrow: bool, packed: bool },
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
                plain_text(text, &[view], &mut found.page);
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

/// Copying a fixed length and then overwriting its end takes no call, and half the time.
fn plain_text(text: &StringViewArray, views: &[u128], page: &mut Vec<u8>) {
    let (mut at, buffers) = (page.len(), text.data_buffers());
    let end = at + views.iter().map(|&view| 4 + view as u32 as usize).sum::<usize>();
    page.resize(end + 4 + COPIED_BYTES, 0);
    let bytes = page.as_mut_slice();
    for &view in views {
        let (ByteView { length, buffer_index, offset, .. }, start) = (view.into(), at + 4);
        bytes[at..at + 16].copy_from_slice(&view.to_le_bytes());
        at = start + length as usize;
        if length > MAX_INLINE_VIEW_LEN {
            let onward = &buffers[buffer_index as usize][offset as usize..];
            match onward.first_chunk::<COPIED_BYTES>().filter(|_| length as usize <= COPIED_BYTES) {
                Some(ample) => bytes[start..start + COPIED_BYTES].copy_from_slice(ample),
                None => bytes[start..at].copy_from_slice(&onward[..length as usize]),
            }
        }
    }
    page.truncate(end);
}

impl Values {
    fn of(column: &ArrayRef, stored: Type, packed: bool, may_repeat: bool) -> Result<Option<Self>> {
        let (narrow, is_constant) = (stored == Type::INT32, only_value(column).is_some());
        let present = || -> Result<ArrayRef> {
            Ok(match column.null_count() {
                0 if is_constant => column.slice(0, 1),
                0 => column.clone(),
                _ => filter(column, &is_not_null(column)?)?,
            })
        };
        let all: ScalarBuffer<i64> = match column.data_type() {
            DataType::Utf8View => {
                let text = present()?.as_string_view().clone();
                let is_short = || text.total_buffer_bytes_used() <= ID_BYTES * text.len();
                let choices = may_repeat.then(|| Dictionary::of(&text)).flatten();
                return Ok(choices.map(Self::Choices).or_else(|| is_short().then(|| Self::Text(text.clone()))));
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
        Ok(Some(match is_constant {
            true => Self::Constant { value: all[0], narrow },
            false => Self::Integers { all, narrow, packed: packed && !is_hash },
        }))
    }

    fn encoding(&self) -> Encoding {
        match self {
            Self::Constant { .. } | Self::Integers { packed: true, .. } => Encoding::DELTA_BINARY_PACKED,
            Self::Integers { .. } | Self::Text(_) => Encoding::PLAIN,
            Self::Choices(_) => Encoding::RLE_DICTIONARY,
        }
    }

    /// About the most bytes that one takes.
    fn bytes_each(&self) -> usize {
        if let Self::Text(_) = self { ID_BYTES + 5 } else { 9 }
    }

    /// The least and greatest in `range`, where a reader has a use for them: of times and constants.
    fn bounds(&self, range: Range<usize>, is_timestamp: bool) -> Option<Period> {
        match self {
            Self::Constant { value, narrow: false } => Some(Period::at(Time(*value))),
            Self::Integers { all, .. } if is_timestamp => hull(&all[range]),
            _ => None,
        }
    }

    fn write(&self, range: Range<usize>, page: &mut Vec<u8>) {
        match self {
            Self::Constant { value, .. } => pack::constant(*value, range.len(), page),
            Self::Integers { all, narrow, packed: true } => pack::deltas(&all[range], *narrow, page),
            Self::Integers { all, narrow: true, .. } => {
                page.extend(all[range].iter().flat_map(|&value| (value as i32).to_le_bytes()));
            }
            Self::Integers { all, .. } => page.extend(all[range].iter().flat_map(|value| value.to_le_bytes())),
            Self::Text(text) => plain_text(text, &text.views()[range], page),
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

/// Writes one column of a file.
pub struct FlatWriter {
    leaf: ColumnDescPtr,
    layout: Layout,
    /// Whether each page's times are noted.
    is_time: bool,
    /// Once a large row group's text has not repeated, the later ones are not tried.
    may_repeat: bool,
}

impl FlatWriter {
    pub fn new(leaf: ColumnDescPtr, layout: Layout, is_time: bool) -> Self {
        Self { leaf, layout, is_time, may_repeat: true }
    }

    /// Writes one row group's `column`, unless it is of another kind.
    pub fn encode(&mut self, column: &ArrayRef, file: &mut TrackedWrite<impl Write + Send>) -> Result<Option<Chunk>> {
        let values = Values::of(column, self.leaf.physical_type(), self.layout.packed, self.may_repeat)?;
        self.may_repeat &= !matches!(&values, Some(Values::Text(text)) if text.len() > TRIAL_VALUES);
        values.map(|values| self.write(column, &values, file)).transpose()
    }

    fn write(&self, column: &ArrayRef, values: &Values, file: &mut TrackedWrite<impl Write + Send>) -> Result<Chunk> {
        let (length, encoding, is_nullable) = (column.len(), values.encoding(), self.leaf.max_def_level() > 0);
        // The store's reader finds these rows by arithmetic, so they need no more pages.
        let is_pickable = !is_nullable && matches!(values, Values::Integers { narrow: false, packed: false, .. });
        let page_rows = if is_pickable { length } else { self.layout.page_rows.min(length) };

        let start = file.bytes_written() as i64;
        let mut pages = SerializedPageWriter::new(file);
        let mut write = |page: Page| {
            let size = page.buffer().len();
            pages.write_page(CompressedPage::new(page, size))
        };
        let mut metadata = ColumnChunkMetaData::builder(self.leaf.clone()).set_data_page_offset(start);
        let mut encodings = vec![encoding, Encoding::RLE];
        if let Values::Choices(Dictionary { page, entries, .. }) = values {
            let (buf, num_values) = (Bytes::copy_from_slice(page), *entries);
            let written = write(Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false })?;
            let end = start + written.bytes_written.cast_signed();
            metadata = metadata.set_dictionary_page_offset(Some(start)).set_data_page_offset(end);
            encodings.push(Encoding::PLAIN);
        }

        let (mut offsets, mut bounds, mut next) = (OffsetIndexBuilder::new(), Vec::new(), 0);
        for first in (0..length).step_by(page_rows) {
            let (rows, mut page) =
                (first..length.min(first + page_rows), Vec::with_capacity(page_rows * values.bytes_each()));
            let present =
                next..next + if is_nullable { definition_levels(column, rows.clone(), &mut page) } else { rows.len() };
            next = present.end;
            values.write(present.clone(), &mut page);
            bounds.extend(values.bounds(present, matches!(column.data_type(), DataType::Timestamp(..))));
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

        let all = bounds.iter().copied().reduce(Period::hull);
        if let Some(Period { from, to }) = all {
            let nulls = Some(column.null_count() as u64);
            metadata = metadata.set_statistics(Statistics::int64(Some(from.0), Some(to.0), None, nulls, false));
        }
        let times = all.filter(|_| self.is_time && column.null_count() == 0).map(|all| {
            let mut index = ColumnIndexBuilder::new(Type::INT64);
            for page in bounds {
                index.append(false, page.from.0.to_le_bytes().into(), page.to.0.to_le_bytes().into(), 0);
            }
            index.build().map(|index| (index, all))
        });
        let size = file.bytes_written() as i64 - start;
        let metadata = metadata
            .set_encodings(encodings)
            .set_num_values(length as i64)
            .set_total_compressed_size(size)
            .set_total_uncompressed_size(size);
        Ok(Chunk { metadata: metadata.build()?, offsets: offsets.build(), times: times.transpose()? })
    }
}
