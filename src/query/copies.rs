//! Finds the events whose key came earlier in the log: copies that got past the dedup horizon. It
//! reads the log itself, and trusts nothing in the dedup index.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{Expr, ExprFunctionExt, ident, lit};
use rayon::prelude::*;

use super::Tables;
use crate::columns::{self, hashes, integers};
use crate::error::Result;
use crate::hash::Hashes;
use crate::sieve::Sieve;
use crate::sorted::Sorted;
use crate::spool::{Partitioned, Spool};
use crate::sql::{self, Function, Half, at, row_hash};
use crate::state::schemas::{SEQUENCE, SourceTables};
use crate::store::{DataFile, Reader};
use crate::time::Period;

/// What sorting one event takes: its hashes and number, twice, and its place in the order.
const EVENT_BYTES: u64 = 64;

/// The numbers of a source's copies.
#[derive(Clone, Default)]
pub struct Copies {
    numbers: Arc<BTreeSet<i64>>,
    /// Whether they were sought only among some events.
    pub is_partial: bool,
}

/// The events among which copies are sought.
#[derive(Clone, Copy)]
pub enum Suspects<'a> {
    /// Nothing is taken on trust.
    All,
    /// Those in these periods, less the ones that came before any id was forgotten.
    Within(&'a [Period]),
}

/// Reads the keys in a source's log as two halves of a hash, each with its event's number.
struct Keys<'a> {
    tables: &'a Tables,
    /// The key's columns, then the number.
    schema: SchemaRef,
}

impl Keys<'_> {
    fn read(&self, files: &[DataFile], each: impl Fn(RecordBatch) -> Result<()> + Sync) -> Result<()> {
        let tables = self.tables;
        tables.progress.expect(files.iter().map(|file| file.size).sum());
        files.par_iter().try_for_each(|file| {
            tables.progress.advance(file.size);
            Reader::open_ranged(&tables.objects, file)?.rows(&self.schema)?.iter().try_for_each(|rows| {
                let (keys, numbers) = rows.columns().split_at(rows.num_columns() - 1);
                let Hashes { high, low } = Hashes::of(keys, !tables.snapshot.seed)?;
                let [high, low] = [high, low].map(|half| Arc::new(UInt64Array::from(half)) as ArrayRef);
                each(columns::unnamed(vec![high, low, numbers[0].clone()])?)
            })
        })
    }

    fn sieve(&self, files: &[DataFile]) -> Result<Sieve> {
        let sieve = Sieve::new((row_count(files) as usize / 2 + 1024).min(self.tables.resources.memory / 64));
        self.read(files, |ids| {
            hashes(ids.column(0)).iter().for_each(|&hash| sieve.add(hash));
            Ok(())
        })?;
        Ok(sieve)
    }
}

fn row_count(files: &[DataFile]) -> u64 {
    files.iter().map(|file| file.rows).sum()
}

/// The numbers of the events in `part` whose key one with a lower number has too.
fn repeats(part: Spool) -> Result<Vec<i64>> {
    let batches = part.load()?;
    let Some(first) = batches.first() else { return Ok(Vec::new()) };
    let ids = columns::concat(first.schema_ref(), &batches)?;
    drop((batches, part));
    let (order, checks, numbers) = (Sorted::new(hashes(ids.column(0))), hashes(ids.column(1)), integers(ids.column(2)));
    let (mut copies, mut positions) = (Vec::new(), order.positions.as_slice());
    for run in order.hashes.chunk_by(PartialEq::eq) {
        if let Some(rows @ [_, _, ..]) = positions.split_off(..run.len()) {
            let mut events: Vec<_> = rows.iter().map(|&row| (checks[row as usize], numbers[row as usize])).collect();
            events.sort_unstable();
            copies.extend(events.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| pair[1].1));
        }
    }
    Ok(copies)
}

impl Copies {
    /// At least the copies among `suspects`.
    pub fn find(tables: &Tables, name: &str, suspects: Suspects<'_>) -> Result<Self> {
        let source = &tables.snapshot.sources[name];
        let (unchecked, periods) = match suspects {
            Suspects::All => (Some(0), &[Period::ALL][..]),
            Suspects::Within(periods) => (source.unchecked_from, periods),
        };
        let Some(unchecked) = unchecked.filter(|first| *first < source.log.appended && !source.key.is_empty()) else {
            return Ok(Self::default());
        };
        if tables.resources.cluster.is_some() {
            return Self::find_on_cluster(tables, name);
        }
        let log = SourceTables::new(name, source).log.schema;
        let wanted = source.key.iter().map(String::as_str).chain([SEQUENCE]).map(|name| log.index_of(name));
        let keys = Keys { tables, schema: Arc::new(log.project(&wanted.collect::<Result<Vec<_>, _>>()?)?) };

        // A copy's first may be anywhere in the log, but only events that share a suspect's key need sorting.
        let files = source.log.files(&tables.objects, &[Period::ALL])?;
        let mut suspects = source.log.files(&tables.objects, periods)?;
        suspects.retain(|file| file.first + file.rows > unchecked);
        let (few, all) = (row_count(&suspects), row_count(&files));
        let sieve = (2 * few < all).then(|| keys.sieve(&suspects)).transpose()?;
        let sifted = sieve.as_ref().map_or(all, |sieve| all.min(few + all / 64 * few.div_ceil(sieve.words() as u64)));
        let parts = Partitioned::new(sifted * EVENT_BYTES, tables.resources.memory / 4 / rayon::current_num_threads());
        keys.read(&files, |ids| {
            let high = hashes(ids.column(0));
            let ids = columns::keep(&ids, |row| sieve.as_ref().is_none_or(|sieve| sieve.may_hold(high[row])))?;
            parts.push(&ids, hashes(ids.column(1)).iter().copied())
        })?;
        let found = parts.0.into_par_iter().with_max_len(1).map(repeats).collect::<Result<Vec<_>>>()?;
        Ok(Self { numbers: Arc::new(found.into_iter().flatten().collect()), is_partial: sieve.is_some() })
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    /// Whether a row of the log is a copy.
    pub fn test(&self) -> Expr {
        if self.numbers.is_empty() {
            lit(false)
        } else {
            Function::IsAmong(self.numbers.clone()).on(vec![ident(SEQUENCE)])
        }
    }

    /// As a plan, since a cluster is there for a log that is too large to read here.
    fn find_on_cluster(tables: &Tables, name: &str) -> Result<Self> {
        let source = &tables.snapshot.sources[name];
        let halves = [Half::High, Half::Low]
            .map(|half| row_hash(half, !tables.snapshot.seed, source.key.iter().map(ident).collect()));
        let log = tables.scan(&source.log, &SourceTables::new(name, source).log, &[Period::ALL])?;
        let rank = row_number().partition_by(vec![at(0), at(1)]).order_by(vec![at(2).sort(true, false)]).build()?;
        let ranked = sql::project(log, halves.into_iter().chain([ident(SEQUENCE)]))?.window([rank.alias("rank")])?;
        let copies = sql::collect(&tables.session, ranked.filter(ident("rank").gt(lit(1u64)))?.project([at(2)])?)?;
        Ok(Self { numbers: Arc::new(integers(copies.column(0)).iter().copied().collect()), is_partial: false })
    }
}
