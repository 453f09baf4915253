//! Cuts a file, from where it was left, into tasks that decode on any core. Each task says how far
//! the file is taken once it is, so a batch can end between any two.

mod columnar;
mod delimited;
mod records;
mod text;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

pub use columnar::{arrow_batches, parquet_metadata, typed_rows};
pub use delimited::Header;
pub use records::{Records, decode_json};
pub use text::decoded_text;

use super::convert::{Converted, Converter};
use super::discover::LandingFile;
use super::ledger::Position;
use crate::error::Error;
use crate::pipeline::{Column, Format, Source};

/// Rows with their declared types, before they are judged.
pub struct Decoded<'a> {
    pub rows: usize,
    /// For each declared column; `None` if no row here has it.
    pub columns: Vec<Option<Converted>>,
    /// By ascending row, with the cause.
    pub malformed: Vec<(usize, String)>,
    /// The names in the file that no column claimed.
    pub unclaimed: BTreeSet<String>,
    /// A row as it was written, and as a JSON object if that differs.
    pub original: &'a dyn Fn(usize) -> (String, Option<String>),
}

pub type Sink<'a> = dyn FnMut(Decoded<'_>) -> Result<(), Stop> + 'a;

type Decode = dyn FnOnce(&mut Sink<'_>) -> Result<(), Stop> + Send;

pub struct Task {
    pub decode: Box<Decode>,
    /// Its `rows` are left for the caller, who counts them.
    pub reaches: Position,
}

pub enum Next {
    Task(Task),
    /// A line that was taken without its line end has grown. It is quarantined if its first form was counted.
    GrownLine(Task),
    /// What remains is a last line that may still be being written.
    Wait,
    End,
}

/// Why a file is not read further.
#[derive(Debug)]
pub enum Stop {
    /// What was taken of it before is no longer how it starts.
    Rewritten,
    Undecodable(String),
    Io(io::Error),
}

impl std::fmt::Display for Stop {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Rewritten => out.write_str("it was rewritten"),
            Self::Undecodable(cause) => cause.fmt(out),
            Self::Io(cause) => cause.fmt(out),
        }
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        // A decompressor's complaints are I/O errors too, but have no system or bucket behind them.
        let from_outside =
            error.raw_os_error().is_some() || error.get_ref().is_some_and(|cause| cause.is::<object_store::Error>());
        if from_outside { Self::Io(error) } else { Self::Undecodable(error.to_string()) }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}

pub trait Tasks: Send {
    fn next(&mut self) -> Result<Next, Stop>;
}

/// The declared format, or else the one that the file's ending names.
pub fn format_of(path: &str, declared: Option<Format>) -> Result<Format, Stop> {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let ending = name.rsplit('.').find(|ending| !["gz", "gzip", "zst", "zstd", "snappy"].contains(ending));
    let unknown = || {
        Stop::Undecodable("its ending names no format; set format = 'parquet', 'arrow', 'json', 'csv' or 'tsv', or a location such as 'folder/*.csv'".into())
    };
    declared.or_else(|| ending?.parse().ok()).ok_or_else(unknown)
}

pub fn open(source: &Arc<Source>, file: &LandingFile, from: Position) -> Result<Box<dyn Tasks>, Stop> {
    match format_of(&file.path, source.spelling.format)? {
        format @ (Format::Parquet | Format::Arrow) if file.size > 0 => columnar::open(source, file, format, from),
        format => text::open(source, file, format, from),
    }
}

fn converter<'a>(source: &'a Source, column: &Column, semicolons: bool) -> Converter<'a> {
    Converter { spelling: &source.spelling, semicolons, required: column.required }
}

/// Where a column's value is among a file's top-level `names`: which one, and the path within it.
fn locate<'c>(column: &'c Column, names: &[String]) -> Option<(usize, Option<&'c str>)> {
    use super::convert::plain_name;
    let find = |wanted: &str| {
        names
            .iter()
            .position(|name| name == wanted)
            .or_else(|| names.iter().position(|name| plain_name(name) == plain_name(wanted)))
    };
    find(&column.from)
        .map(|at| (at, None))
        .or_else(|| column.from.split_once('.').and_then(|(outer, path)| Some((find(outer)?, Some(path)))))
}

fn unclaimed(source: &Source, names: &[String]) -> BTreeSet<String> {
    let claimed: Vec<_> = source.columns.iter().filter_map(|column| locate(column, names)).map(|(at, _)| at).collect();
    names.iter().enumerate().filter(|(at, _)| !claimed.contains(at)).map(|(_, name)| name.clone()).take(200).collect()
}
