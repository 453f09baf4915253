//! The first rows of a few files, as text by column, for `init` to guess a table from. Nested objects
//! are spread into columns with dotted names.

use std::io::Read;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::convert::is_null_word;
use super::convert::time::instant;
use super::decode::{Header, Stop, arrow_batches, decoded_text, format_of, parquet_metadata};
use super::discover::LandingFile;
use super::feed::guarded;
use super::scan::{Cell, csv, json};
use crate::columns::display;
use crate::pipeline::{Format, Spelling};

const ROWS: usize = 2000;
const TEXT_BYTES: u64 = 1 << 20;
const MOST_COLUMNS: usize = 1000;
const DEEPEST: usize = 4;

#[derive(Default)]
pub struct Sample {
    pub columns: Vec<Sampled>,
    pub rows: usize,
    pub has_semicolons: bool,
    pub is_headerless: bool,
}

pub struct Sampled {
    pub name: String,
    /// What a typed file says that it is.
    pub kind: Option<DataType>,
    /// The values that are not NULL, by row.
    pub values: Vec<(usize, String)>,
}

impl Sample {
    fn put(&mut self, name: &str, kind: Option<&DataType>, row: usize, value: Option<String>) {
        let known = self
            .columns
            .iter()
            .position(|column| super::convert::plain_name(&column.name) == super::convert::plain_name(name));
        if known.is_none() && self.columns.len() < MOST_COLUMNS && !name.is_empty() {
            self.columns.push(Sampled { name: name.to_owned(), kind: kind.cloned(), values: Vec::new() });
            return self.put(name, kind, row, value);
        }
        known.into_iter().for_each(|at| self.columns[at].values.extend(value.clone().map(|value| (row, value))));
    }

    pub fn add(&mut self, file: &LandingFile) -> Result<(), Stop> {
        let first = self.rows;
        guarded(|| match format_of(&file.path, None)? {
            format @ (Format::Parquet | Format::Arrow) => {
                let rows = if format == Format::Arrow {
                    arrow_batches(file)?.next()
                } else {
                    let (content, metadata) = parquet_metadata(file)?;
                    ParquetRecordBatchReaderBuilder::new_with_metadata(content, metadata)
                        .with_batch_size(ROWS)
                        .build()?
                        .next()
                };
                if let Some(rows) = rows.transpose()?.map(|rows| rows.slice(0, rows.num_rows().min(ROWS))) {
                    rows.schema_ref()
                        .fields()
                        .iter()
                        .zip(rows.columns())
                        .for_each(|(field, column)| self.add_array(field.name(), column));
                    self.rows += rows.num_rows();
                }
                Ok(())
            }
            format => {
                let mut bytes = Vec::new();
                decoded_text(file, &Spelling::default())?.0.take(TEXT_BYTES).read_to_end(&mut bytes)?;
                let text = String::from_utf8_lossy(&bytes);
                if format == Format::Json {
                    self.add_json(&text)
                } else {
                    self.add_delimited(&text, format)
                }
                Ok(())
            }
        })?;
        for (name, _) in file.path.rsplit('/').skip(1).filter_map(|folder| folder.split_once('=')) {
            (first..self.rows)
                .for_each(|row| self.put(name, None, row, super::judge::folder_value(&file.path, name).flatten()));
        }
        Ok(())
    }

    fn add_array(&mut self, name: &str, column: &ArrayRef) {
        match column.as_struct_opt() {
            Some(outer) => outer
                .fields()
                .iter()
                .zip(outer.columns())
                .for_each(|(field, inner)| self.add_array(&format!("{name}.{}", field.name()), inner)),
            None => (0..column.len())
                .for_each(|row| self.put(name, Some(column.data_type()), self.rows + row, display(column, row))),
        }
    }

    fn add_json(&mut self, text: &str) {
        let (bytes, last) = (text.as_bytes(), self.rows + ROWS);
        let mut at = json::next_record(bytes, 0);
        while let Some(end) = (at < bytes.len() && self.rows < last).then(|| json::record_end(bytes, at)).flatten() {
            if json::object(&text[at..end], 0, |_, _| {}).is_ok() {
                self.add_object("", &text[at..end], 1);
                self.rows += 1;
            }
            at = json::next_record(bytes, end);
        }
    }

    fn add_object(&mut self, prefix: &str, object: &str, depth: usize) {
        let _ = json::object(object, 0, |name, cell| match cell {
            Cell::Literal(inner) if inner.starts_with('{') && depth < DEEPEST => {
                self.add_object(&format!("{prefix}{name}."), inner, depth + 1)
            }
            cell => self.put(&format!("{prefix}{name}"), None, self.rows, cell.text().map(str::to_owned)),
        });
    }

    fn add_delimited(&mut self, text: &str, format: Format) {
        let filled = |header: &Header| {
            header.names.iter().filter(|name| name.starts_with(|letter: char| !letter.is_ascii_digit())).count()
        };
        let candidates = || Header::candidates(text, format, None).into_iter().rev();
        let has_time = |line: &Header| line.names.iter().any(|name| instant(name, &Spelling::default()).is_ok());
        let widest = candidates().max_by_key(|line| line.names.len());
        let header = match widest.filter(|line| has_time(line) && line.line_ends == 1) {
            Some(mut first) => {
                (first.names, first.line_ends) =
                    ((1..=first.names.len()).map(|number| format!("column_{number}")).collect(), 0);
                self.is_headerless = true;
                Some(first)
            }
            None => candidates().max_by_key(filled),
        };
        let Some(header) = header else { return };
        let (bytes, last) = (text.as_bytes(), self.rows + ROWS);
        let mut at = (0..header.line_ends).fold(0, |at, _| csv::next_record(bytes, csv::line_end(bytes, at)));
        self.has_semicolons |= header.delimiter == b';';
        header.names.iter().for_each(|name| self.put(name, None, 0, None));
        while at < bytes.len() && self.rows < last {
            let mut values = Vec::new();
            let end = csv::record(text, at, header.delimiter, |value, _| values.push(value.trim().to_owned()));
            if end.is_some() && values.len() >= header.names.len() {
                for (name, value) in header.names.iter().zip(values) {
                    self.put(
                        name,
                        None,
                        self.rows,
                        Some(value).filter(|value| !is_null_word(&Spelling::default(), value)),
                    );
                }
                self.rows += 1;
            }
            at = csv::next_record(bytes, end.unwrap_or_else(|| csv::line_end(bytes, at)));
        }
    }
}
