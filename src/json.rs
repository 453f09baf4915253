//! Arrow values as JSON, with nothing lost. Arrow's own encoder writes an infinity as null, a far
//! time as broken text, and refuses a map whose keys are numbers.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::Value;

use crate::error::Result;

#[derive(Debug)]
pub struct Lossless {
    /// Whether bytes are written as the text or the UUID that they hold, as a column of TEXT reads them.
    pub bytes_as_text: bool,
}

/// Each value as JSON.
pub fn values(array: &ArrayRef) -> Result<Vec<Option<String>>> {
    Ok(Lossless { bytes_as_text: true }.values(array)?)
}

impl Lossless {
    fn values(&self, array: &dyn Array) -> Result<Vec<Option<String>>, ArrowError> {
        let field = Arc::new(Field::new("", array.data_type().clone(), true));
        let options =
            EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Self { ..*self }));
        let mut encoder = make_encoder(&field, array, &options)?;
        let encoded = (0..array.len()).map(|row| {
            let mut json = Vec::new();
            (!encoder.is_null(row)).then(|| encoder.encode(row, &mut json)).and_then(|()| String::from_utf8(json).ok())
        });
        Ok(encoded.collect())
    }

    /// The JSON of each value, where Arrow's will not do.
    fn respelled(&self, array: &dyn Array) -> Result<Option<Vec<String>>, ArrowError> {
        let (rows, quoted) = (0..array.len(), |text: &str| Value::from(text).to_string());
        let plain = |row| ArrayFormatter::try_new(array, &FormatOptions::new())?.value(row).try_to_string();
        let shown = |row| plain(row).map(|text| quoted(&text));
        Ok(Some(match array.data_type() {
            DataType::Float32 | DataType::Float64 => {
                let wide = cast(array, &DataType::Float64)?;
                let numbers = wide.as_primitive::<Float64Type>().values();
                if numbers.iter().all(|number| number.is_finite()) {
                    return Ok(None);
                }
                let each = rows.map(|row| if numbers[row].is_finite() { plain(row) } else { shown(row) });
                each.collect::<Result<_, _>>()?
            }
            DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => {
                let numbers = cast(array, &DataType::Int64)?;
                let numbers = numbers.as_primitive::<Int64Type>().values();
                let ends = [rows.clone().min_by_key(|&row| numbers[row]), rows.clone().max_by_key(|&row| numbers[row])];
                if ends.into_iter().flatten().all(|row| array.is_valid(row) && shown(row).is_ok()) {
                    return Ok(None);
                }
                rows.map(|row| shown(row).unwrap_or_else(|_| numbers[row].to_string())).collect()
            }
            DataType::FixedSizeBinary(16) if self.bytes_as_text => {
                let id = |row| uuid::Uuid::from_slice(array.as_fixed_size_binary().value(row)).unwrap_or_default();
                rows.map(|row| quoted(&id(row).to_string())).collect()
            }
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView if self.bytes_as_text => {
                let bytes = cast(array, &DataType::BinaryView)?;
                let text = |row| std::str::from_utf8(bytes.as_binary_view().value(row)).ok();
                rows.map(|row| text(row).map_or_else(|| shown(row), |text| Ok(quoted(text))))
                    .collect::<Result<_, _>>()?
            }
            DataType::Map(..) => {
                let maps = array.as_map();
                let (keys, values) = (self.values(maps.keys())?, self.values(maps.values())?);
                let member = |at: i32| {
                    let [key, value] = [&keys, &values].map(|all| all[at as usize].as_deref().unwrap_or("null"));
                    format!("{}:{value}", if key.starts_with('"') { key.to_owned() } else { quoted(key) })
                };
                let members = |ends: &[i32]| (ends[0]..ends[1]).map(member).collect::<Vec<_>>().join(",");
                maps.value_offsets().windows(2).map(|ends| format!("{{{}}}", members(ends))).collect()
            }
            _ => return Ok(None),
        }))
    }
}

struct Ready(Vec<String>);

impl Encoder for Ready {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend(self.0[row].as_bytes());
    }
}

impl EncoderFactory for Lossless {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        Ok(self.respelled(array)?.map(|texts| NullableEncoder::new(Box::new(Ready(texts)), array.nulls().cloned())))
    }
}
