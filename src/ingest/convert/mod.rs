//! The one place where values get their declared types. A typed file's value takes a shortcut only
//! where that is exact, and otherwise goes through its text, so every format converts alike.

pub mod number;
pub mod time;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, ListArray, PrimitiveArray, StringViewBuilder, StructArray, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, FieldRef, Fields, Float32Type, Float64Type, Int8Type,
    Int16Type, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};

use self::number::Separator;
use super::scan::{Cell, json};
use crate::columns::{TEXT, cast_exactly, display, time_column};
use crate::error::Result;
use crate::pipeline::Spelling;

/// Always mean NULL, except in a TEXT column of a format that has its own way to say so.
const NULL_WORDS: [&str; 4] = ["", "NULL", "null", "\\N"];
/// Mean NULL in a column that is not TEXT and may be NULL.
const UNKNOWN_WORDS: [&str; 10] = ["null", "na", "n/a", "#n/a", "nan", "none", "nil", "nat", "<na>", "-"];

pub const NOT_TEXT: &str = "the bytes are not UTF-8 text";

/// A column with its declared type. A value that would not convert is NULL, and has a fault.
pub struct Converted {
    pub values: ArrayRef,
    /// By ascending row: the value, and what was expected.
    pub faults: Vec<(usize, String)>,
}

#[derive(Clone, Copy)]
pub struct Converter<'a> {
    pub spelling: &'a Spelling,
    /// Files with semicolons between fields often have points between thousands.
    pub semicolons: bool,
    pub required: bool,
}

/// The form in which names are compared: without case, outer space, or the difference between a space, `-` and `_`.
pub fn plain_name(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-', '\u{a0}'], "_")
}

pub fn is_null_word(spelling: &Spelling, text: &str) -> bool {
    spelling
        .null_values
        .as_ref()
        .map_or_else(|| NULL_WORDS.contains(&text), |words| text.is_empty() || words.iter().any(|word| word == text))
}

#[inline]
fn trimmed(text: &str) -> &str {
    match text.as_bytes() {
        [first, .., last] if first.is_ascii_graphic() && last.is_ascii_graphic() => text,
        _ => text.trim(),
    }
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    let among = |words: [&str; 7]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let (yes, no) =
        (among(["true", "t", "yes", "y", "on", "1", "1.0"]), among(["false", "f", "no", "n", "off", "0", "0.0"]));
    if yes || no { Ok(yes) } else { Err("is not true or false") }
}

impl Converter<'_> {
    fn means_null(&self, text: &str) -> bool {
        let unknown = !self.required
            && self.spelling.null_values.is_none()
            && UNKNOWN_WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
        unknown || is_null_word(self.spelling, text)
    }

    /// Each cell as `read` reads it, once trimmed.
    fn each<'c, T>(
        &self,
        cells: &'c [Cell<'_>],
        faults: &mut Vec<(usize, String)>,
        mut read: impl FnMut(&'c str, Separator) -> Result<T, &'static str>,
    ) -> impl Iterator<Item = Option<T>> {
        let written = self
            .spelling
            .decimal_separator
            .map_or(if self.semicolons { Separator::Unknown } else { Separator::LikelyPoint }, Separator::Declared);
        cells.iter().enumerate().map(move |(row, cell)| {
            let (text, separator) = match cell {
                Cell::Null => return None,
                Cell::Text(text) => (trimmed(text), written),
                Cell::Literal(text) => (*text, Separator::Declared(b'.')),
            };
            if self.spelling.null_values.is_some() && self.means_null(text) {
                return None;
            }
            let fault = |expected| {
                faults.extend(
                    (!self.means_null(text))
                        .then(|| (row, format!("'{}' {expected}", text.chars().take(80).collect::<String>()))),
                )
            };
            read(text, separator).map_err(fault).ok()
        })
    }

    fn primitive<T: ArrowPrimitiveType>(
        &self,
        cells: &[Cell<'_>],
        kind: &DataType,
        read: impl FnMut(&str, Separator) -> Result<T::Native, &'static str>,
    ) -> Converted {
        let (mut faults, mut missing) = (Vec::new(), Vec::new());
        let read = self.each(cells, &mut faults, read).enumerate();
        let values: Vec<_> =
            read.map(|(row, value)| value.unwrap_or_else(|| (missing.push(row), T::Native::default()).1)).collect();
        let mut missing = missing.into_iter().peekable();
        let nulls =
            missing.peek().is_some().then(|| (0..cells.len()).map(|row| missing.next_if_eq(&row).is_none()).collect());
        Converted {
            values: Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(kind.clone())),
            faults,
        }
    }

    fn integer<T: ArrowPrimitiveType<Native: TryFrom<i128>>>(&self, cells: &[Cell<'_>], kind: &DataType) -> Converted {
        self.primitive::<T>(cells, kind, |text, separator| {
            number::integer(text, separator)?.try_into().map_err(|_| number::TOO_LARGE)
        })
    }

    pub fn cells(&self, cells: &[Cell<'_>], kind: &DataType) -> Result<Converted> {
        Ok(match kind {
            DataType::Int8 => self.integer::<Int8Type>(cells, kind),
            DataType::Int16 => self.integer::<Int16Type>(cells, kind),
            DataType::Int32 => self.integer::<Int32Type>(cells, kind),
            DataType::Int64 => self.integer::<Int64Type>(cells, kind),
            DataType::Float32 => self.primitive::<Float32Type>(cells, kind, number::float),
            DataType::Float64 => self.primitive::<Float64Type>(cells, kind, number::float),
            DataType::Decimal128(precision, scale) => {
                let limit = 10u128.pow(u32::from(*precision));
                self.primitive::<Decimal128Type>(cells, kind, |text, separator| {
                    number::decimal(text, separator, *scale, limit)
                })
            }
            DataType::Timestamp(..) => {
                let mut instants = time::Instants::new(self.spelling);
                self.primitive::<TimestampMicrosecondType>(cells, kind, |text, _| instants.read(text))
            }
            DataType::Date32 => self.primitive::<Date32Type>(cells, kind, |text, _| time::date(text, self.spelling)),
            DataType::Boolean => {
                let mut faults = Vec::new();
                let values: BooleanArray = self.each(cells, &mut faults, |text, _| boolean(text)).collect();
                Converted { values: Arc::new(values), faults }
            }
            DataType::List(item) => self.list(cells, item)?,
            DataType::Struct(fields) => self.structure(cells, fields)?,
            _ => {
                let bytes: usize =
                    cells.iter().filter_map(Cell::text).map(str::len).filter(|length| *length > 12).sum();
                let mut values =
                    StringViewBuilder::with_capacity(cells.len()).with_fixed_block_size(bytes.clamp(1, 1 << 30) as u32);
                cells.iter().for_each(|cell| match cell {
                    Cell::Literal(nested) if nested.starts_with(['{', '[']) => {
                        values.append_value(json::compact(nested))
                    }
                    cell => values.append_option(cell.text()),
                });
                Converted { values: Arc::new(values.finish()), faults: Vec::new() }
            }
        })
    }

    fn list(&self, cells: &[Cell<'_>], item: &FieldRef) -> Result<Converted> {
        let (mut faults, mut items) = (Vec::new(), Vec::new());
        let lists = self.each(cells, &mut faults, |text, _| {
            let mut list = Vec::new();
            json::array(text, 0, |cell| list.push(cell))
                .ok()
                .filter(|end| *end == text.len())
                .map(|_| list)
                .ok_or("is not a JSON array")
        });
        let lengths: Vec<_> = lists.map(|list| list.map(|list| (list.len(), items.extend(list)).0)).collect();
        let offsets = OffsetBuffer::<i32>::from_lengths(lengths.iter().map(|length| length.unwrap_or(0)));
        let items = Self { required: false, ..*self }.cells(&items, item.data_type())?;
        faults.extend(
            items
                .faults
                .into_iter()
                .map(|(at, fault)| (offsets.partition_point(|start| *start as usize <= at) - 1, fault)),
        );
        faults.sort();
        let nulls: NullBuffer = lengths.iter().map(Option::is_some).collect();
        Ok(Converted {
            values: Arc::new(ListArray::try_new(item.clone(), offsets, items.values, Some(nulls))?),
            faults,
        })
    }

    fn structure(&self, cells: &[Cell<'_>], fields: &Fields) -> Result<Converted> {
        let names: Vec<_> = fields.iter().map(|field| plain_name(field.name())).collect();
        let mut faults = Vec::new();
        let objects = self.each(cells, &mut faults, |text, _| {
            let mut members = vec![Cell::Null; names.len()];
            let read = json::object(text, 0, |name, cell| {
                let name = plain_name(name);
                names.iter().position(|known| *known == name).into_iter().for_each(|at| members[at] = cell.clone());
            });
            read.ok().filter(|end| *end == text.len()).map(|_| members).ok_or("is not a JSON object")
        });
        let objects: Vec<_> = objects.collect();
        let mut children = Vec::new();
        for (at, field) in fields.iter().enumerate() {
            let members: Vec<_> = objects
                .iter()
                .map(|members| members.as_ref().map_or(Cell::Null, |members| members[at].clone()))
                .collect();
            let child = Self { required: false, ..*self }.cells(&members, field.data_type())?;
            faults.extend(child.faults.into_iter().map(|(row, fault)| (row, format!("{}: {fault}", field.name()))));
            children.push(child.values);
        }
        faults.sort();
        let nulls: NullBuffer = objects.iter().map(Option::is_some).collect();
        Ok(Converted { values: Arc::new(StructArray::try_new(fields.clone(), children, Some(nulls))?), faults })
    }

    /// A column of a typed file.
    pub fn array(&self, array: &ArrayRef, kind: &DataType) -> Result<Converted> {
        use DataType::{Binary, BinaryView, Dictionary, FixedSizeBinary, LargeBinary, LargeUtf8, Utf8, Utf8View};
        if let Some(values) = self.exactly(array, kind) {
            return Ok(Converted { values, faults: Vec::new() });
        }
        let mut unreadable = Vec::new();
        let texts: Vec<Option<String>> = match array.data_type() {
            Dictionary(_, values) => return self.array(&cast(array, values)?, kind),
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => {
                let text = cast(&cast(array, &BinaryView)?, &TEXT)?;
                let cells: Vec<_> = text
                    .as_string_view()
                    .iter()
                    .map(|text| text.map_or(Cell::Null, |text| Cell::Text(text.into())))
                    .collect();
                let mut converted = self.cells(&cells, kind)?;
                unreadable.extend((0..array.len()).filter(|&row| text.is_null(row) && array.is_valid(row)));
                converted.faults.extend(unreadable.into_iter().map(|row| (row, NOT_TEXT.into())));
                converted.faults.sort();
                return Ok(converted);
            }
            FixedSizeBinary(16) => array
                .as_fixed_size_binary()
                .iter()
                .map(|bytes| Some(uuid::Uuid::from_slice(bytes?).ok()?.to_string()))
                .collect(),
            nested if nested.is_nested() => crate::json::values(array)?,
            _ => (0..array.len()).map(|row| display(array, row)).collect(),
        };
        self.cells(
            &texts.iter().map(|text| text.as_deref().map_or(Cell::Null, Cell::Literal)).collect::<Vec<_>>(),
            kind,
        )
    }

    /// The conversions that Arrow does just as the text path would, if every value fits.
    fn exactly(&self, array: &ArrayRef, kind: &DataType) -> Option<ArrayRef> {
        use DataType::{Decimal128, Null, Timestamp, Utf8View};
        let values = match (array.data_type(), kind) {
            (Null, _) => new_null_array(kind, array.len()),
            (Timestamp(_, None), _) if self.spelling.time_zone.is_some() => return None,
            (Timestamp(TimeUnit::Nanosecond, _), Timestamp(..)) => time_column(
                array
                    .as_primitive::<TimestampNanosecondType>()
                    .unary::<_, TimestampMicrosecondType>(|nanos| nanos.div_euclid(1000)),
            ),
            (from, to) if from == to => array.clone(),
            // Arrow would look up UTC's offset for each value.
            (Timestamp(_, zone), Timestamp(..)) => {
                let micros = cast_exactly(array, &Timestamp(TimeUnit::Microsecond, zone.clone())).ok()?;
                time_column(micros.as_primitive::<TimestampMicrosecondType>().clone())
            }
            (from, Utf8View) if is_text(from) => cast_exactly(array, kind).ok()?,
            (from, to)
                if from.is_integer() && (to.is_integer() || *to == TEXT)
                    || (from.is_integer() || from.is_decimal()) && to.is_decimal() =>
            {
                cast_exactly(array, kind).ok()?
            }
            _ => return None,
        };
        match kind {
            Decimal128(precision, _) => {
                let (all, limit) =
                    (values.as_primitive::<Decimal128Type>().values(), 10u128.pow(u32::from(*precision)));
                all.iter().all(|value| value.unsigned_abs() < limit).then_some(values)
            }
            _ => Some(values),
        }
    }
}

fn is_text(kind: &DataType) -> bool {
    matches!(
        kind,
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary | DataType::BinaryView
    )
}
