//! Rows in the text form of COPY. Every value arrives as it is, but for the NUL character, which
//! PostgreSQL cannot hold: it becomes U+FFFD.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::columns::text_column;
use crate::error::Result;
use crate::json;

/// A decimal has no declared scale here, so a view that is rebuilt with more places is never rounded.
pub fn column_type(kind: &DataType) -> &'static str {
    match kind {
        DataType::Boolean => "boolean",
        DataType::Int8 | DataType::Int16 => "smallint",
        DataType::Int32 => "integer",
        DataType::Int64 => "bigint",
        DataType::Float32 => "real",
        DataType::Float64 => "double precision",
        DataType::Date32 => "date",
        DataType::Timestamp(..) => "timestamptz",
        DataType::Time32(_) | DataType::Time64(_) => "time",
        DataType::Duration(_) => "interval",
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => "bytea",
        kind if kind.is_decimal() => "numeric",
        kind if kind.is_nested() => "jsonb",
        _ => "text",
    }
}

pub fn encode(rows: &RecordBatch) -> Result<String> {
    let flat = |column: &ArrayRef| -> Result<ArrayRef> {
        if !column.data_type().is_nested() {
            return Ok(column.clone());
        }
        // Escaped backslashes are set aside first, so that only a real escape is replaced.
        let without_nul = |text: String| text.replace(r"\\", r"\u005c").replace(r"\u0000", r"\ufffd");
        Ok(text_column(json::values(column)?.into_iter().map(|text| text.map(without_nul))))
    };
    let (columns, options) = (rows.columns().iter().map(flat).collect::<Result<Vec<_>>>()?, FormatOptions::new());
    let formatters =
        columns.iter().map(|column| ArrayFormatter::try_new(column, &options)).collect::<Result<Vec<_>, _>>()?;
    let types: Vec<_> = columns.iter().map(|column| column_type(column.data_type())).collect();
    let mut text = String::new();
    for row in 0..rows.num_rows() {
        for (at, column) in columns.iter().enumerate() {
            let start = text.len();
            if column.is_null(row) {
                text += r"\N";
            } else {
                formatters[at].value(row).write(&mut text)?;
                if let Some(respelled) = respelled(types[at], &text[start..]) {
                    text.replace_range(start.., &respelled);
                }
            }
            text.push(if at + 1 == columns.len() { '\n' } else { '\t' });
        }
    }
    Ok(text)
}

/// `None` where Arrow's spelling of a value will do.
fn respelled(kind: &str, value: &str) -> Option<String> {
    match kind {
        "text" if value.bytes().any(|byte| byte == b'\\' || byte < b' ') => Some(
            value
                .replace('\\', r"\\")
                .replace('\t', r"\t")
                .replace('\n', r"\n")
                .replace('\r', r"\r")
                .replace('\0', "\u{fffd}"),
        ),
        "bytea" => Some(format!(r"\\x{value}")),
        // Arrow writes "-PT1.5S", and PostgreSQL wants the sign on the number.
        "interval" => value.strip_prefix("-PT").map(|seconds| format!("PT-{seconds}")),
        // ISO 8601 signs far years and has a year 0; PostgreSQL does neither.
        "date" | "timestamptz" if value.starts_with(['+', '-']) || value.starts_with("0000") => {
            let (year, rest) = value.split_at(value[1..].find('-')? + 1);
            let year: i32 = year.parse().ok()?;
            Some(if year > 0 { format!("{year}{rest}") } else { format!("{:04}{rest} BC", 1 - year) })
        }
        _ => None,
    }
}
