//! On any text the scanners end without a panic, and on valid text they agree with serde_json and the csv crate.

#[path = "../../../src/ingest/scan/mod.rs"]
mod scan;

use std::collections::BTreeMap;

use scan::{Cell, json};
use serde_json::{Map, Value};

/// Says whether `text` was valid.
pub fn check_json(text: &str) -> bool {
    let (bytes, mut at) = (text.as_bytes(), json::next_record(text.as_bytes(), 0));
    assert!(text.is_char_boundary(json::whole_records(bytes)));
    while at < bytes.len() {
        let end = json::object(text, at, |_, _| {}).ok().or_else(|| json::record_end(bytes, at)).unwrap_or(bytes.len());
        assert!(end > at && text.is_char_boundary(end));
        at = json::next_record(bytes, end);
    }
    let _ = json::array(text, 0, drop);
    let (Ok(expected), text) = (serde_json::from_str::<Map<_, _>>(text), text.trim()) else { return false };
    let mut cells = BTreeMap::new();
    assert_eq!(json::object(text, 0, |name, cell| drop(cells.insert(name.to_owned(), cell))), Ok(text.len()));
    assert_eq!(json::record_end(text.as_bytes(), 0), Some(text.len()));
    let value = |cell: Cell<'_>| match (&cell, cell.text()) {
        (Cell::Literal(literal), _) => serde_json::from_str(&json::compact(literal)).unwrap(),
        (_, text) => Value::from(text),
    };
    assert_eq!(cells.into_iter().map(|(name, cell)| (name, value(cell))).collect::<Map<_, _>>(), expected);
    true
}

fn records(text: &str) -> Vec<Option<Vec<String>>> {
    let (bytes, mut records) = (text.as_bytes(), Vec::new());
    let mut at = scan::csv::next_record(bytes, 0);
    while at < bytes.len() {
        let mut fields = Vec::new();
        let end = scan::csv::record(text, at, b',', |field, _| fields.push(field.into_owned()));
        records.push(end.map(|_| fields));
        at = scan::csv::next_record(bytes, end.unwrap_or_else(|| scan::csv::line_end(bytes, at)));
    }
    records
}

/// Whatever the csv crate reads in `text` it writes again, which makes valid text of any.
pub fn check_csv(text: &str) {
    records(text);
    assert!(text.is_char_boundary(scan::csv::whole_records(text.as_bytes(), b',')));
    let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
    let expected: Vec<Vec<_>> =
        reader.into_records().flatten().map(|record| record.iter().map(str::to_owned).collect()).collect();
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    expected.iter().for_each(|record| writer.write_record(record).unwrap());
    let valid = String::from_utf8(writer.into_inner().unwrap()).unwrap();
    assert_eq!(records(&valid), expected.into_iter().map(Some).collect::<Vec<_>>());
    assert_eq!(scan::csv::whole_records(valid.as_bytes(), b','), valid.len());
}
