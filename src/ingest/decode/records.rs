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

/// A name that records have.
struct Met<'a> {
    name: String,
    /// As it was first written, from its quote to its colon.
    label: &'a [u8],
    /// The label's first 16 bytes, and a mask of them.
    start: (u128, u128),
    /// Which of the wanted names it is, and whether in the very spelling.
    column: Option<(usize, bool)>,
}

impl<'a> Met<'a> {
    fn new(name: &str, label: &'a [u8], wanted: &[String]) -> Self {
        let word = |byte: fn(&u8) -> u8| u128::from_le_bytes(std::array::from_fn(|at| label.get(at).map_or(0, byte)));
        let alike = || wanted.iter().position(|wanted| plain_name(wanted) == plain_name(name)).map(|at| (at, false));
        let column = wanted.iter().position(|wanted| wanted == name).map(|at| (at, true)).or_else(alike);
        Self { name: name.to_owned(), label, start: (word(|byte| *byte), word(|_| u8::MAX)), column }
    }

    #[inline(always)]
    fn opens(&self, bytes: &[u8]) -> bool {
        bytes.first_chunk().is_some_and(|start| u128::from_le_bytes(*start) & self.start.1 == self.start.0)
            && (self.label.len() <= 16 || bytes.starts_with(self.label))
    }
}

/// Maps the names in records to columns of cells. Records mostly repeat the names of the one before.
struct Fields<'a> {
    text: &'a str,
    /// The top-level names that declared columns want.
    wanted: Vec<String>,
    met: Vec<Met<'a>>,
    by_name: HashMap<String, usize>,
    next: usize,
}

impl<'a> Fields<'a> {
    /// The name of the member at `at` in a record that ends by `end`, and the position after its colon.
    #[inline(always)]
    fn name(&mut self, at: usize, end: usize) -> Result<(&Met<'a>, usize), json::Fault> {
        // A label has a line end only where records may, so it cannot match past `end`.
        let after = match self.met.get(self.next).filter(|expected| expected.opens(&self.text.as_bytes()[at..])) {
            Some(expected) => at + expected.label.len(),
            None => self.meet(at, end)?,
        };
        self.next += 1;
        Ok((&self.met[self.next - 1], after))
    }

    #[inline(never)]
    fn meet(&mut self, at: usize, end: usize) -> Result<usize, json::Fault> {
        let (name, after) = json::name(&self.text[..end], at)?;
        self.next = *self.by_name.entry_ref(name.as_ref()).or_insert_with(|| {
            self.met.push(Met::new(&name, &self.text.as_bytes()[at..after], &self.wanted));
            self.met.len() - 1
        });
        Ok(after)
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
    let mut fields = Fields { text, wanted, met: Vec::new(), by_name: HashMap::new(), next: 0 };
    let bytes = text.as_bytes();
    let (mut extents, mut malformed, mut at, mut line_end) = (Vec::new(), Vec::new(), json::next_record(bytes, 0), 0);
    while at < bytes.len() {
        if at >= line_end {
            line_end = memchr(b'\n', &bytes[at..]).filter(|_| one_a_line).map_or(bytes.len(), |end| at + end);
        }
        let row = extents.len();
        fields.next = 0;
        let line = &text[..line_end];
        let read = json::members(line, at, *b"{}", |at| {
            let (met, at) = fields.name(at, line_end)?;
            let (cell, end) = json::value(line, at)?;
            let Some((column, is_declared)) = met.column else { return Ok(end) };
            let column = &mut cells[column];
            if column.len() != row {
                // Of two with one name, the last wins; of two spellings, the declared one.
                if column.len() > row && !is_declared {
                    return Ok(end);
                }
                column.resize(row, Cell::Null);
            }
            column.push(cell);
            Ok(end)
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
    let unclaimed = fields.met.into_iter().filter(|met| met.column.is_none()).map(|met| met.name).take(200).collect();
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
