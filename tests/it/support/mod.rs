//! What the tests share.

pub mod faulty;
pub mod history;
pub mod model;
mod project;
pub mod servers;

use latecomer::arrow::array::RecordBatch;
use latecomer::arrow::util::display::{ArrayFormatter, FormatOptions};
use latecomer::{Clock, RunOptions, Time};
pub use project::{Project, cell};

/// 2026-03-01T00:00:00Z and so many minutes.
pub fn minute(minutes: i64) -> Time {
    Time((1_772_323_200 + minutes * 60) * 1_000_000)
}

pub fn at(minutes: i64) -> RunOptions {
    RunOptions { clock: Clock::Fixed(minute(minutes)), ..RunOptions::default() }
}

/// A run that also raises every watermark to its clock.
pub fn closing(minutes: i64) -> RunOptions {
    RunOptions { advance_to: vec![(None, None)], ..at(minutes) }
}

/// Each row as its cells between bars, sorted.
pub fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let (options, mut lines) = (FormatOptions::new().with_null("NULL"), Vec::new());
    for rows in batches {
        let columns: Vec<_> =
            rows.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        let line =
            |row| columns.iter().map(|column| cell(&column.value(row).to_string())).collect::<Vec<_>>().join(" | ");
        lines.extend((0..rows.num_rows()).map(line));
    }
    lines.sort();
    lines
}

/// The seeds of a property test: `count` of them, or the range in SEEDS, such as `100..200`.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("SEEDS") else { return 0..count };
    let (from, to) = range.split_once("..").unwrap();
    from.parse().unwrap()..to.parse().unwrap()
}
