//! `CREATE TABLE`: a source's columns, key, watermark and options, all checked against each other.

use std::path::Path;
use std::str::FromStr;

use arrow::datatypes::{DataType, Field, SchemaRef};
use chrono::format::{Item, StrftimeItems};
use chrono_tz::Tz;
use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef, BinaryOperator, DataType as SqlType, ExactNumberInfo};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::options::Options;
use super::text::{identifier, table_name};
use super::{Refusal, nearest};
use crate::columns::{self, TEXT, time_type};
use crate::sql::is_word;
use crate::state::schemas::is_reserved_in_source;
use crate::time::Span;

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    pub kind: DataType,
    /// NOT NULL, or part of the key, or the event time.
    pub required: bool,
    /// Its name in the files; dots lead into nested objects.
    pub from: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Parquet,
    Arrow,
    Json,
    Csv,
    Tsv,
}

impl FromStr for Format {
    type Err = String;
    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "parquet" | "parq" | "pq" => Ok(Self::Parquet),
            "arrow" | "arrows" | "feather" | "ipc" => Ok(Self::Arrow),
            "json" | "ndjson" | "jsonl" => Ok(Self::Json),
            "csv" => Ok(Self::Csv),
            "tsv" | "tab" => Ok(Self::Tsv),
            _ => Err(format!("'{name}' is not a format; use parquet, arrow, json, csv or tsv")),
        }
    }
}

/// How a source's files write their values.
#[derive(Clone, Debug, Default)]
pub struct Spelling {
    pub format: Option<Format>,
    pub time_zone: Option<Tz>,
    pub timestamp_format: Option<Vec<Item<'static>>>,
    pub decimal_separator: Option<u8>,
    pub null_values: Option<Vec<String>>,
    pub delimiter: Option<u8>,
    pub headerless: bool,
    pub encoding: Option<&'static encoding_rs::Encoding>,
}

#[derive(Clone, Debug)]
pub struct Source {
    pub name: String,
    pub columns: Vec<Column>,
    pub schema: SchemaRef,
    pub key: Vec<usize>,
    pub time: usize,
    /// How far behind its newest event a partition's watermark stays.
    pub bound: Span,
    pub location: String,
    pub lookback: Option<Span>,
    pub spelling: Spelling,
    pub partition: Option<usize>,
    /// `None` for never.
    pub idle_timeout: Option<Span>,
    pub ingestion_time: Option<usize>,
    pub amount: Option<usize>,
    pub max_future: Span,
    pub max_age: Option<Span>,
    pub dedup_horizon: Option<Span>,
    /// The columns outside the key that the fingerprint covers.
    pub fingerprinted: Vec<usize>,
    pub retention: Option<Span>,
}

#[derive(Default)]
struct Elements {
    columns: Vec<Column>,
    key: Vec<String>,
    watermark: Option<(String, Span)>,
}

impl Source {
    pub(super) fn parse(parser: &mut Parser<'_>, folder: &Path) -> Result<Self, Refusal> {
        parser.expect_keywords(&[Keyword::CREATE, Keyword::TABLE])?;
        let _ = parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
        let name = table_name(&parser.parse_object_name(false)?)?;
        let mut parse = || {
            let mut elements = Elements::default();
            parser.expect_token(&Token::LParen)?;
            while !parser.consume_token(&Token::RParen) {
                elements.parse_one(parser)?;
                if parser.peek_token_ref().token != Token::RParen {
                    parser.expect_token(&Token::Comma)?;
                }
            }
            Self::new(name.clone(), elements, Options::new(&parser.parse_options(Keyword::WITH)?)?, folder)
        };
        parse().map_err(|refusal| Refusal { message: format!("table {name}: {}", refusal.message), ..refusal })
    }

    fn new(
        name: String,
        Elements { mut columns, key, watermark }: Elements,
        mut options: Options,
        folder: &Path,
    ) -> Result<Self, Refusal> {
        let schema = columns::schema(columns.iter().map(|column| (&column.name, column.kind.clone())));
        let names = || schema.fields().iter().map(|field| field.name().as_str());
        let position = |name: &str| {
            let found = names().position(|known| known.to_lowercase() == name.trim().to_lowercase());
            found.ok_or_else(|| {
                format!("there is no column {name}; did you mean {}?", nearest(name, names()).unwrap_or_default())
            })
        };
        let typed = |name: &str, fits: fn(&DataType) -> bool, wanted: &str| {
            position(name).and_then(|at| {
                if fits(schema.field(at).data_type()) { Ok(at) } else { Err(format!("{name} must be {wanted}")) }
            })
        };
        let timestamp = |name: &str| typed(name, |kind| *kind == time_type(), "a TIMESTAMP");
        let (time, bound) = watermark.ok_or_else(|| {
            Refusal::new("", "it has no event time; add WATERMARK FOR time_column AS time_column - INTERVAL '5 minutes' after its columns")
        })?;
        let time = timestamp(&time).map_err(|cause| Refusal::new("watermark", cause))?;
        let key: Vec<_> = key
            .iter()
            .map(|name| position(name))
            .collect::<Result<_, _>>()
            .map_err(|cause| Refusal::new("primary", cause))?;
        key.iter().chain([&time]).for_each(|&column| columns[column].required = true);

        let location: Option<String> = options.parsed("location")?;
        let partition =
            options.read("partition_column", |name| typed(name, |kind| !kind.is_nested(), "a plain value"))?;
        let ingestion_time = options.read("ingestion_time", timestamp)?;
        let ignored: Vec<_> = options
            .read("fingerprint_ignore", |names| names.split(',').map(position).collect::<Result<_, _>>())?
            .unwrap_or_default();
        let outside = |column: &usize| {
            key.contains(column) || ignored.contains(column) || [partition, ingestion_time].contains(&Some(*column))
        };
        let unless = |word: &'static str| {
            move |text: &str| {
                if text.replace(' ', "").eq_ignore_ascii_case(word) { Ok(None) } else { text.parse().map(Some) }
            }
        };
        let source = Self {
            fingerprinted: (0..columns.len()).filter(|column| !outside(column)).collect(),
            idle_timeout: options.read("idle_timeout", unless("never"))?.unwrap_or(Some(Span::HOUR)),
            max_future: options.parsed("max_future")?.unwrap_or(Span::HOUR),
            max_age: options.parsed("max_age")?,
            dedup_horizon: options.parsed("dedup_horizon")?,
            retention: options.read("retention", unless("forever"))?.flatten(),
            lookback: options.parsed("lookback")?,
            amount: options.read("amount_column", |name| typed(name, DataType::is_numeric, "a number"))?,
            spelling: Spelling::read(&mut options)?,
            location: match &location {
                Some(location) if location.contains("://") || location.is_empty() => location.clone(),
                location => folder.join(location.as_deref().unwrap_or_default()).display().to_string(),
            },
            name,
            columns,
            schema: schema.clone(),
            key,
            time,
            bound,
            partition,
            ingestion_time,
        };
        options.finish()?;
        if source.key.is_empty() && source.dedup_horizon.is_some() {
            return Err(Refusal::new(
                "dedup_horizon",
                "with no PRIMARY KEY there are no ids for dedup_horizon to keep; add one, or remove the option",
            ));
        }
        location.map(|_| source).ok_or_else(|| {
            Refusal::new("with", "it has no location; add WITH (location = 'folder or s3://bucket/prefix')")
        })
    }
}

impl Spelling {
    fn read(options: &mut Options) -> Result<Self, Refusal> {
        let one_of = |allowed: fn(u8) -> bool, wanted: &'static str| {
            move |text: &str| match text.as_bytes() {
                b"\\t" | b"tab" if allowed(b'\t') => Ok(b'\t'),
                [byte] if allowed(*byte) => Ok(*byte),
                _ => Err(format!("'{text}' must be {wanted}")),
            }
        };
        let pattern = |text: &str| {
            let items = StrftimeItems::new(text).parse_to_owned().ok().filter(|_| text.contains('%'));
            items.ok_or_else(|| format!("'{text}' is not a strftime pattern; write it like '%d/%m/%Y %H:%M:%S'"))
        };
        Ok(Self {
            format: options.parsed("format")?,
            time_zone: options.read("time_zone", |name| {
                name.parse().map_err(|_| format!("'{name}' is not a time zone; write it like 'Europe/Berlin'"))
            })?,
            timestamp_format: options.read("timestamp_format", pattern)?,
            decimal_separator: options.read("decimal_separator", one_of(|byte| b".,".contains(&byte), "'.' or ','"))?,
            null_values: options.read("null_values", |words| {
                Ok::<_, String>(words.split(',').map(|word| word.trim().to_owned()).collect())
            })?,
            delimiter: options
                .read("delimiter", one_of(|byte| !b"\"\r\n".contains(&byte), "one character, such as ';' or '\\t'"))?,
            headerless: options.read("header", |text| text.to_lowercase().parse::<bool>())? == Some(false),
            encoding: options.read("encoding", |label| {
                encoding_rs::Encoding::for_label(label.as_bytes())
                    .ok_or_else(|| format!("'{label}' is not an encoding; write it like 'windows-1252'"))
            })?,
        })
    }
}

fn consume_word(parser: &mut Parser<'_>, word: &str) -> bool {
    let found = is_word(parser.peek_token_ref(), word);
    if found {
        parser.advance_token();
    }
    found
}

impl Elements {
    fn parse_one(&mut self, parser: &mut Parser<'_>) -> Result<(), Refusal> {
        if parser.parse_keyword(Keyword::CONSTRAINT) {
            parser.parse_identifier()?;
        }
        if is_word(parser.peek_nth_token_ref(1), "for") && consume_word(parser, "watermark") {
            parser.advance_token();
            return self.parse_watermark(parser);
        } else if parser.parse_keywords(&[Keyword::PRIMARY, Keyword::KEY]) {
            parser.expect_token(&Token::LParen)?;
            let key = parser.parse_comma_separated(Parser::parse_identifier)?;
            parser.expect_token(&Token::RParen)?;
            return self.set_key(parser, key.iter().map(identifier).collect());
        }

        let name = identifier(&parser.parse_identifier()?);
        let kind = arrow_type(&parser.parse_data_type()?)
            .map_err(|cause| Refusal::new(&name, format!("column {name}: {cause}")))?;
        if is_reserved_in_source(&name)
            || self.columns.iter().any(|other| other.name.to_lowercase() == name.to_lowercase())
        {
            return Err(Refusal::new(
                &name,
                format!(
                    "the column name {name} is taken; choose another, and add FROM '{name}' to read it from the files"
                ),
            ));
        }
        let mut column = Column { from: name.clone(), name, kind, required: false };
        loop {
            if parser.parse_keywords(&[Keyword::NOT, Keyword::NULL]) {
                column.required = true;
            } else if parser.parse_keywords(&[Keyword::PRIMARY, Keyword::KEY]) {
                self.set_key(parser, vec![column.name.clone()])?;
            } else if parser.parse_keyword(Keyword::FROM) {
                column.from = parser.parse_literal_string()?;
            } else if parser.parse_keyword(Keyword::COMMENT) {
                parser.parse_literal_string()?;
            } else if !parser.parse_keyword(Keyword::NULL) {
                self.columns.push(column);
                return Ok(());
            }
        }
    }

    fn set_key(&mut self, parser: &mut Parser<'_>, key: Vec<String>) -> Result<(), Refusal> {
        let _ = parser.parse_keywords(&[Keyword::NOT, Keyword::ENFORCED]);
        match std::mem::replace(&mut self.key, key).is_empty() {
            true => Ok(()),
            false => Err(Refusal::new(
                "primary",
                "it has two keys; for one key of several columns, write PRIMARY KEY (a, b) after the columns",
            )),
        }
    }

    fn parse_watermark(&mut self, parser: &mut Parser<'_>) -> Result<(), Refusal> {
        let name = identifier(&parser.parse_identifier()?);
        parser.expect_keyword(Keyword::AS)?;
        let is_time = |expr: &ast::Expr| matches!(expr, ast::Expr::Identifier(column) if identifier(column) == name);
        let bound = match parser.parse_expr()? {
            ast::Expr::BinaryOp { left, op: BinaryOperator::Minus, right } if is_time(&left) => {
                right.to_string().strip_prefix("INTERVAL ").and_then(|interval| interval.replace('\'', "").parse().ok())
            }
            other => is_time(&other).then_some(Span::ZERO),
        };
        let bound = bound.filter(|_| self.watermark.is_none());
        let bound = bound.ok_or_else(|| {
            Refusal::new(
                "watermark",
                format!("write one watermark, as WATERMARK FOR {name} AS {name} - INTERVAL '5 minutes'"),
            )
        })?;
        self.watermark = Some((name, bound));
        Ok(())
    }
}

fn arrow_type(kind: &SqlType) -> Result<DataType, String> {
    use SqlType as T;
    Ok(match kind {
        T::Text
        | T::String(_)
        | T::Varchar(_)
        | T::Char(_)
        | T::Character(_)
        | T::CharacterVarying(_)
        | T::Nvarchar(_)
        | T::Uuid
        | T::JSON
        | T::JSONB => TEXT,
        T::Boolean | T::Bool => DataType::Boolean,
        T::TinyInt(_) => DataType::Int8,
        T::SmallInt(_) | T::Int2(_) => DataType::Int16,
        T::Int(_) | T::Integer(_) | T::Int4(_) => DataType::Int32,
        T::BigInt(_) | T::Int8(_) | T::Int64 => DataType::Int64,
        T::Real | T::Float4 => DataType::Float32,
        T::Float(_) | T::Double(_) | T::DoublePrecision | T::Float8 | T::Float64 => DataType::Float64,
        T::Date => DataType::Date32,
        T::Timestamp(..) | T::Datetime(_) => time_type(),
        T::Custom(name, _) if name.to_string().eq_ignore_ascii_case("timestamp_ltz") => time_type(),
        T::Decimal(digits) | T::Numeric(digits) | T::Dec(digits) => match *digits {
            ExactNumberInfo::Precision(precision @ 1..=38) => DataType::Decimal128(precision as u8, 0),
            ExactNumberInfo::PrecisionAndScale(precision @ 1..=38, scale)
                if (0..=precision.cast_signed()).contains(&scale) =>
            {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            _ => return Err("give a DECIMAL up to 38 digits and a scale, as in DECIMAL(12, 2)".into()),
        },
        T::Array(
            ArrayElemTypeDef::AngleBracket(item)
            | ArrayElemTypeDef::SquareBracket(item, _)
            | ArrayElemTypeDef::Parenthesis(item),
        ) => DataType::new_list(arrow_type(item)?, true),
        T::Struct(fields, _) if !fields.is_empty() => {
            let field = |field: &ast::StructField| {
                let name = field.field_name.as_ref().ok_or("name each field, as in STRUCT<city TEXT, zip INT>")?;
                Ok(Field::new(identifier(name), arrow_type(&field.field_type)?, true))
            };
            DataType::Struct(fields.iter().map(field).collect::<Result<_, String>>()?)
        }
        other => {
            return Err(format!(
                "{other} is not supported; use TEXT, BOOLEAN, INT, BIGINT, DOUBLE, DECIMAL(p, s), DATE, TIMESTAMP, ARRAY<type> or STRUCT<name type>"
            ));
        }
    })
}
