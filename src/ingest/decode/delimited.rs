//! CSV and TSV. The header is the line, and the delimiter the one, that name the most declared
//! columns, so a title above it and the order of columns do not matter.

use super::records::{Faulty, convert_all};
use super::{Decoded, Sink, Stop, locate, unclaimed};
use crate::ingest::convert::{is_null_word, plain_name};
use crate::ingest::scan::{Cell, csv};
use crate::pipeline::{Format, Source};

/// Lines that may come before the header.
const MAX_TITLE_LINES: usize = 50;

pub struct Header {
    pub delimiter: u8,
    pub names: Vec<String>,
    /// How many runs of line ends come before the first row.
    pub line_ends: usize,
    /// Whether fields have space around them for looks, as the header's do.
    padded: bool,
}

impl Header {
    /// Each way that one of the first lines of `text` could be the header.
    pub fn candidates(text: &str, format: Format, declared: Option<u8>) -> Vec<Self> {
        let usual: &[u8] = if format == Format::Tsv { b"\t" } else { b",;\t|" };
        let (bytes, mut candidates) = (text.as_bytes(), Vec::new());
        let starts = std::iter::successors(Some(0), |&at| {
            Some(csv::next_record(bytes, csv::line_end(bytes, at))).filter(|next| *next < bytes.len())
        });
        for (line, at) in starts.take(MAX_TITLE_LINES).enumerate() {
            for &delimiter in declared.as_ref().map_or(usual, std::slice::from_ref) {
                let (mut names, mut padded) = (Vec::new(), true);
                let end = csv::record(text, at, delimiter, |name, quoted| {
                    padded &= names.is_empty() || quoted || name.starts_with(' ') || name.is_empty();
                    names.push(name.trim().to_owned());
                });
                let Some(end) = end else { continue };
                names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
                let line_ends = line + text[at..end].split(['\r', '\n']).filter(|part| !part.is_empty()).count();
                padded &= text[at..end].contains(&format!("{} ", char::from(delimiter)));
                candidates.push(Self { delimiter, names, line_ends, padded });
            }
        }
        candidates
    }

    pub fn find(source: &Source, text: &str, format: Format, path: &str) -> Result<Self, Stop> {
        let candidates = Self::candidates(text, format, source.spelling.delimiter);
        if source.spelling.headerless {
            let in_folder = |name: &str| crate::ingest::judge::folder_value(path, name).is_some();
            let names: Vec<_> =
                source.columns.iter().map(|column| column.from.clone()).filter(|name| !in_folder(name)).collect();
            let best = candidates.iter().min_by_key(|candidate| candidate.names.len().abs_diff(names.len()));
            return Ok(Self {
                delimiter: best.map_or(b',', |best| best.delimiter),
                names,
                line_ends: 0,
                padded: false,
            });
        }
        let matches =
            |header: &Self| source.columns.iter().filter(|column| locate(column, &header.names).is_some()).count();
        let best = candidates.into_iter().rev().max_by_key(matches).filter(|best| matches(best) > 0).ok_or_else(|| {
            let first: String = text.lines().next().unwrap_or_default().chars().take(200).collect();
            Stop::Undecodable(format!("no line at its top names a declared column (the first is {first:?}); check the names, or set header = 'false', delimiter or encoding"))
        })?;
        let twins = |name: &str| {
            best.names
                .iter()
                .filter(|other| {
                    *other == name
                        || plain_name(other) == plain_name(name) && !best.names.iter().any(|exact| exact == name)
                })
                .count()
        };
        match source.columns.iter().find(|column| twins(&column.from) > 1) {
            Some(column) => {
                Err(Stop::Undecodable(format!("its header names {} twice; rename or remove one", column.from)))
            }
            None => Ok(best),
        }
    }

    /// Semicolons between fields, or a comma before some number's cents, are signs that `1.250` may be thousands.
    fn may_group_with_points(&self, source: &Source, cells: &[Vec<Cell<'_>>]) -> bool {
        let numbers = source
            .columns
            .iter()
            .filter(|column| column.kind.is_numeric())
            .filter_map(|column| locate(column, &self.names));
        let has_cents =
            |text: &str| matches!(text.as_bytes(), [.., b',', b'0'..=b'9'] | [.., b',', b'0'..=b'9', b'0'..=b'9']);
        self.delimiter == b';'
            || self.delimiter != b',' && numbers.flat_map(|(at, _)| &cells[at]).filter_map(Cell::text).any(has_cents)
    }

    pub fn decode(&self, source: &Source, text: &str, faulty: &Faulty<'_>, sink: &mut Sink<'_>) -> Result<(), Stop> {
        let (bytes, width) = (text.as_bytes(), self.names.len());
        let mut wanted = vec![false; width];
        source.columns.iter().filter_map(|column| locate(column, &self.names)).for_each(|(at, _)| wanted[at] = true);
        let mut cells: Vec<Vec<Cell<'_>>> = vec![Vec::new(); width];
        let (mut extents, mut malformed, mut at) = (Vec::new(), Vec::new(), csv::next_record(bytes, 0));
        while at < bytes.len() {
            let (row, mut fields, mut filled, mut is_header) = (extents.len(), 0, 0, true);
            let end = csv::record(text, at, self.delimiter, |mut value, quoted| {
                if let (true, false, std::borrow::Cow::Borrowed(padded)) = (self.padded, quoted, &value) {
                    value = padded.trim().into();
                }
                is_header = is_header
                    && self.names.get(fields).is_none_or(|name| *name == value.trim_start_matches('\u{feff}').trim());
                filled = if value.trim_ascii().is_empty() { filled } else { fields + 1 };
                if wanted.get(fields) == Some(&true) {
                    let is_null = value.is_empty() || !quoted && is_null_word(&source.spelling, &value);
                    cells[fields].push(if is_null { Cell::Null } else { Cell::Text(value) });
                }
                fields += 1;
            });
            let fault = match end {
                None => Some("a quoted field is not closed, or has text after its closing quote; double the quotes inside a field".to_owned()),
                Some(_) if filled == 0 || is_header => None,
                Some(_) if fields < width || filled > width => Some(format!("the row has {fields} fields, and {width} were expected; quote values that hold the delimiter")),
                Some(end) => faulty(&text[at..end]).map(str::to_owned),
            };
            // A record that is wrong may have run on into the lines after it.
            let end = end.filter(|_| fault.is_none() || fields == width).unwrap_or_else(|| csv::line_end(bytes, at));
            let is_row = fault.is_some() || filled > 0 && !is_header;
            if fault.is_some() || !is_row {
                for (column, _) in cells.iter_mut().zip(&wanted).filter(|(_, wanted)| **wanted) {
                    column.truncate(row);
                    column.extend(is_row.then_some(Cell::Null));
                }
            }
            malformed.extend(fault.map(|fault| (row, fault)));
            extents.extend(is_row.then_some(at..end));
            at = csv::next_record(bytes, end);
        }

        let original = |row: usize| {
            let (raw, mut fields, mut names) = (&text[extents[row].clone()], serde_json::Map::new(), self.names.iter());
            csv::record(raw, 0, self.delimiter, |value, quoted| {
                let value = if self.padded && !quoted { value.trim() } else { &value };
                let value = (!(value.is_empty() || !quoted && is_null_word(&source.spelling, value))).then_some(value);
                fields.extend(names.next().map(|name| (name.clone(), value.into())));
            });
            (raw.to_owned(), Some(serde_json::Value::Object(fields).to_string()))
        };
        let columns = convert_all(source, &self.names, &cells, self.may_group_with_points(source, &cells))?;
        sink(Decoded {
            rows: extents.len(),
            columns,
            malformed,
            unclaimed: unclaimed(source, &self.names),
            original: &original,
        })
    }
}
