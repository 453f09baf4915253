//! JSON records: one a line, in an array, or one after another. A line is never read on into the
//! next when the file has one record a line.

use std::borrow::Cow;

use hashbrown::HashMap;
use memchr::memchr;

use super::{Decoded, Sink, Stop, converter, locate};
use crate::columns::CHUNK_ROWS;
use crate::error::Result;
use crate::ingest::convert::{Converted, plain_name};
use crate::ingest::scan::{Cell, json};
use crate::pipeline::{Column, Source};

/// Room for a block's cells is made once this many records have shown their length.
const SAMPLE_RECORDS: usize = 32;

/// Says what is wrong with a record's text, whatever its syntax.
pub type Faulty<'a> = dyn Fn(&str) -> Option<&'static str> + 'a;

/// Judges by the start of a file.
pub fn is_one_a_line(bytes: &[u8]) -> bool {
    let start = json::next_record(bytes, 0);
    let line_end = memchr(b'\n', &bytes[start..]).map_or(bytes.len(), |end| start + end);
    let mut values = serde_json::Deserializer::from_slice(&bytes[start..]).into_iter::<serde::de::IgnoredAny>();
    let is_valid = values.next().is_some_and(|first| first.is_ok());
    let shares_or_spans_lines = is_valid
        && !bytes[(start + values.byte_offset()).min(line_end)..line_end].trim_ascii().is_empty()
        || start + values.byte_offset() > line_end;
    !(bytes[..start].contains(&b'[')
        || shares_or_spans_lines
        || bytes[start..line_end].trim_ascii() == b"{"
        || line_end == bytes.len() && memchr::memmem::find(bytes, b"}{").is_some())
}

/// Maps the names in records to columns of cells. Records mostly repeat the order of the one before.
struct Fields {
    /// The top-level names that declared columns want.
    wanted: Vec<String>,
    /// Each name met, and which of `wanted` it is.
    met: Vec<(String, Option<usize>)>,
    by_name: HashMap<String, usize>,
    next: usize,
}

impl Fields {
    #[inline]
    fn column(&mut self, name: &str) -> Option<usize> {
        if self.met.get(self.next).is_none_or(|(expected, _)| expected != name) {
            self.next = *self.by_name.entry_ref(name).or_insert_with(|| {
                let position = |same: &dyn Fn(&String) -> bool| self.wanted.iter().position(same);
                self.met.push((
                    name.to_owned(),
                    position(&|wanted| wanted == name)
                        .or_else(|| position(&|wanted| plain_name(wanted) == plain_name(name))),
                ));
                self.met.len() - 1
            });
        }
        self.next += 1;
        self.met[self.next - 1].1
    }
}

/// Where JSON records come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Records {
    OneALine,
    Anywhere,
    /// Rows of a file with semicolons between its fields, as the quarantine keeps them.
    FromSemicolons,
}

pub fn decode_json(
    source: &Source,
    text: &str,
    records: Records,
    faulty: &Faulty<'_>,
    sink: &mut Sink<'_>,
) -> Result<(), Stop> {
    let one_a_line = records == Records::OneALine;
    let outer_names = source
        .columns
        .iter()
        .flat_map(|column| [column.from.as_str(), column.from.split('.').next().unwrap_or_default()]);
    let mut wanted: Vec<_> = outer_names.map(str::to_owned).collect();
    wanted.sort();
    wanted.dedup();
    let mut cells: Vec<Vec<Cell<'_>>> = vec![Vec::new(); wanted.len()];
    let mut fields = Fields { wanted, met: Vec::new(), by_name: HashMap::new(), next: 0 };
    let bytes = text.as_bytes();
    let (mut extents, mut malformed, mut at, mut line_end) = (Vec::new(), Vec::new(), json::next_record(bytes, 0), 0);
    while at < bytes.len() {
        if at >= line_end {
            line_end = memchr(b'\n', &bytes[at..]).filter(|_| one_a_line).map_or(bytes.len(), |end| at + end);
        }
        let row = extents.len();
        fields.next = 0;
        let read = json::object(&text[..line_end], at, |name, cell| {
            let Some(column) = fields.column(name).map(|column| &mut cells[column]) else { return };
            if column.len() != row {
                // Of two with one name, the last wins; of two spellings, the declared one.
                if column.len() > row && !fields.wanted.iter().any(|wanted| wanted == name) {
                    return;
                }
                column.resize(row, Cell::Null);
            }
            column.push(cell);
        });
        let end = read.unwrap_or_else(|_| match bytes[at] {
            b'{' => json::record_end(&bytes[..line_end], at).unwrap_or(line_end),
            _ if one_a_line => line_end,
            _ => json::record_end(bytes, at).unwrap_or(line_end),
        });
        if let Some(fault) = read.err().or_else(|| faulty(&text[at..end])) {
            cells.iter_mut().for_each(|column| column.truncate(row));
            malformed.push((row, fault.to_owned()));
        }
        if row == SAMPLE_RECORDS {
            let expected = ((bytes.len() - end) / end.div_ceil(row) * 9 / 8).min(CHUNK_ROWS);
            cells.iter_mut().filter(|column| !column.is_empty()).for_each(|column| column.reserve_exact(expected));
        }
        extents.push(at..end);
        at = json::next_record(bytes, end);
    }

    let present = fields.wanted.into_iter().zip(cells).filter(|(_, column)| !column.is_empty());
    let (names, mut cells): (Vec<_>, Vec<_>) = present.unzip();
    cells.iter_mut().for_each(|column| column.resize(extents.len(), Cell::Null));
    let unclaimed =
        fields.met.into_iter().filter(|(_, column)| column.is_none()).map(|(name, _)| name).take(200).collect();
    let original = |row: usize| (text[extents[row].clone()].trim_end().to_owned(), None);
    sink(Decoded {
        rows: extents.len(),
        columns: convert_all(source, &names, &cells, records == Records::FromSemicolons)?,
        malformed,
        unclaimed,
        original: &original,
    })
}

/// The value at a dotted `path` inside a JSON object, if it is there.
fn descend<'a>(object: &'a str, path: &[String]) -> Option<Cell<'a>> {
    let mut found = None;
    json::object(object, 0, |name, cell| {
        found = if name == path[0] || plain_name(name) == path[0] { Some(cell) } else { found.take() }
    })
    .ok()?;
    match (found?, &path[1..]) {
        (cell, []) => Some(cell),
        (Cell::Literal(inner) | Cell::Text(Cow::Borrowed(inner)), rest) => descend(inner, rest),
        // An object that was written as a string.
        (Cell::Text(inner), rest) => {
            descend(&inner, rest).map(|cell| cell.text().map_or(Cell::Null, |text| Cell::Text(text.to_owned().into())))
        }
        (Cell::Null, _) => None,
    }
}

/// The declared columns, from the cells of a file's columns `names`.
pub fn convert_all(
    source: &Source,
    names: &[String],
    cells: &[Vec<Cell<'_>>],
    semicolons: bool,
) -> Result<Vec<Option<Converted>>> {
    let converted = source.columns.iter().map(|column| {
        let Some((at, path)) = locate(column, names) else { return Ok(None) };
        match path {
            None => converter(source, column, semicolons).cells(&cells[at], &column.kind).map(Some),
            Some(path) => convert_inner(source, column, cells[at].iter().map(Cell::text), path, semicolons),
        }
    });
    converted.collect()
}

/// A column that lies at a dotted `path` inside JSON `objects`; `None` if none of them has it.
pub fn convert_inner<'a>(
    source: &Source,
    column: &Column,
    objects: impl Iterator<Item = Option<&'a str>>,
    path: &str,
    semicolons: bool,
) -> Result<Option<Converted>> {
    let path: Vec<_> = path.split('.').map(plain_name).collect();
    let inner: Vec<_> = objects.map(|object| descend(object?, &path)).collect();
    if inner.iter().all(Option::is_none) {
        return Ok(None);
    }
    let cells: Vec<_> = inner.into_iter().map(Option::unwrap_or_default).collect();
    converter(source, column, semicolons).cells(&cells, &column.kind).map(Some)
}
