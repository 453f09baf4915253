//! How far each landing file has been taken. The ledger is an index by path, so a run reads only the
//! entries of files that are still there.

use arrow::array::{AsArray, UInt64Array};
use hashbrown::HashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::discover::LandingFile;
use crate::columns::{self, hashes, integer_column, integers, text_column, time_column};
use crate::error::Result;
use crate::state::{Index, Probe, Shape};
use crate::store::{Objects, Transaction};
use crate::time::Time;

/// How much of a file has been taken.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub rows: i64,
    /// In decoded bytes of text, or rows of a typed file.
    pub offset: u64,
    /// Of the text before `offset`, or of the whole of a typed file.
    pub checksum: u64,
    /// The length of a last line that was taken without its line end.
    pub open_line: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Taken,
    /// There is more to read, or to try again, even if the file does not change.
    Partial,
    Failed,
    /// Rewritten, in a source with no key, and so left.
    Changed,
}

const STATUSES: [(Status, &str); 4] =
    [(Status::Taken, "taken"), (Status::Partial, "partial"), (Status::Failed, "failed"), (Status::Changed, "changed")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Known {
    pub status: Status,
    pub version: u64,
    pub position: Position,
}

pub struct Entry {
    pub path: String,
    pub size: u64,
    pub modified: Time,
    pub known: Known,
    pub detail: Option<String>,
}

fn path_hash(path: &str, seed: u64) -> (u64, i64) {
    let hash = xxh3_128_with_seed(path.as_bytes(), seed);
    ((hash >> 64) as u64, hash as i64)
}

/// What is known of each of `files`.
pub fn look_up(
    objects: &Objects,
    ledger: &Index,
    shape: &Shape,
    seed: u64,
    files: &[LandingFile],
) -> Result<Vec<Option<Known>>> {
    let ids: Vec<_> = files.iter().map(|file| path_hash(&file.path, seed)).collect();
    let mut wanted: Vec<_> = ids.iter().map(|(hash, _)| *hash).collect();
    wanted.sort_unstable();
    let names = ["_hash", "_check", "status", "_version", "rows", "_offset", "_checksum", "_open_line"];
    let schema = shape.schema.project(&names.map(|name| shape.schema.index_of(name).unwrap_or_default()))?;
    let mut known = HashMap::with_capacity(files.len());
    for rows in ledger.probe(objects, &schema.into(), &Probe { hashes: &wanted, times: None })? {
        let [check, version, count, offset, checksum, open_line] =
            [1, 3, 4, 5, 6, 7].map(|column| integers(rows.column(column)));
        for (row, (hash, status)) in hashes(rows.column(0)).iter().zip(rows.column(2).as_string_view()).enumerate() {
            let status =
                STATUSES.iter().find(|(_, name)| status == Some(name)).map_or(Status::Partial, |(status, _)| *status);
            let [version, offset, checksum, open_line] =
                [version, offset, checksum, open_line].map(|column| column[row].cast_unsigned());
            known.insert(
                (*hash, check[row]),
                Known { status, version, position: Position { rows: count[row], offset, checksum, open_line } },
            );
        }
    }
    Ok(ids.iter().map(|id| known.get(id).copied()).collect())
}

pub fn record(tx: &Transaction, ledger: &mut Index, shape: &Shape, entries: &[Entry]) -> Result<()> {
    let numbers = |number: &dyn Fn(&Entry) -> u64| {
        integer_column(entries.iter().map(|entry| number(entry).cast_signed()).collect::<Vec<_>>())
    };
    let columns = vec![
        std::sync::Arc::new(UInt64Array::from_iter_values(
            entries.iter().map(|entry| path_hash(&entry.path, tx.seed).0),
        )),
        numbers(&|entry| path_hash(&entry.path, tx.seed).1.cast_unsigned()),
        text_column(entries.iter().map(|entry| Some(&entry.path))),
        text_column(entries.iter().map(|entry| Some(STATUSES[entry.known.status as usize].1))),
        text_column(entries.iter().map(|entry| entry.detail.as_ref())),
        numbers(&|entry| entry.size),
        time_column(entries.iter().map(|entry| entry.modified.0).collect::<Vec<_>>()),
        numbers(&|entry| entry.known.position.rows.cast_unsigned()),
        numbers(&|_| tx.revision.0),
        numbers(&|entry| entry.known.version),
        numbers(&|entry| entry.known.position.offset),
        numbers(&|entry| entry.known.position.checksum),
        numbers(&|entry| entry.known.position.open_line),
    ];
    ledger.add_rows(tx, shape, &columns::batch(&shape.schema, columns)?)
}
