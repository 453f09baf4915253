//! Finds the events whose key came earlier in the log: copies that got past the dedup horizon. It
//! reads the log itself, and trusts nothing in the dedup index.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{Expr, ExprFunctionExt, ident, lit};
use rayon::prelude::*;

use super::Tables;
use crate::columns::{self, hashes, integers};
use crate::error::Result;
use crate::hash::{Hashes, Sorted};
use crate::spool::Partitioned;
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

/// A set of hashes that may wrongly hold a few more.
struct Sieve(Vec<AtomicU64>);

impl Sieve {
    fn place(&self, hash: u64) -> (&AtomicU64, u64) {
        (&self.0[(hash >> 6) as usize % self.0.len()], 1 << (hash & 63))
    }

    fn add(&self, hash: u64) {
        let (word, bit) = self.place(hash);
        word.fetch_or(bit, Relaxed);
    }

    fn may_hold(&self, hash: u64) -> bool {
        let (word, bit) = self.place(hash);
        word.load(Relaxed) & bit != 0
    }
}

impl Copies {
    /// At least the copies among the events in `periods`. Events that came before any id was
    /// forgotten are taken to be none; without `periods`, nothing is taken on trust.
    pub fn find(tables: &Tables, name: &str, periods: Option<&[Period]>) -> Result<Self> {
        let source = &tables.snapshot.sources[name];
        let unchecked = periods.map_or(Some(0), |_| source.unchecked_from).filter(|first| *first < source.log.appended);
        let Some(unchecked) = unchecked.filter(|_| !source.key.is_empty()) else { return Ok(Self::default()) };
        if tables.resources.cluster.is_some() {
            return Self::find_on_cluster(tables, name);
        }
        let log = SourceTables::new(name, source).log.schema;
        let wanted = source
            .key
            .iter()
            .map(String::as_str)
            .chain([SEQUENCE])
            .map(|name| log.index_of(name))
            .collect::<Result<Vec<_>, _>>()?;
        let (schema, files) = (Arc::new(log.project(&wanted)?), source.log.files(&tables.objects, &[Period::ALL])?);
        let read = |files: &[DataFile], each: &(dyn Fn(RecordBatch) -> Result<()> + Sync)| {
            tables.progress.expect(files.iter().map(|file| file.size).sum());
            files.par_iter().try_for_each(|file| {
                tables.progress.advance(file.size);
                Reader::open_ranged(&tables.objects, file)?.rows(&schema)?.iter().try_for_each(|rows| {
                    let (keys, numbers) = rows.columns().split_at(source.key.len());
                    let Hashes { high, low } = Hashes::of(keys, !tables.snapshot.seed)?;
                    let [high, low] = [high, low].map(|half| Arc::new(UInt64Array::from(half)) as ArrayRef);
                    each(columns::unnamed(vec![high, low, numbers[0].clone()])?)
                })
            })
        };

        // A copy's first may be anywhere in the log, but only events that share a suspect's key need sorting.
        let mut suspects = source.log.files(&tables.objects, periods.unwrap_or(&[Period::ALL]))?;
        suspects.retain(|file| file.first + file.rows > unchecked);
        let [few, all] = [&suspects, &files].map(|files| files.iter().map(|file| file.rows).sum::<u64>());
        let words = (few as usize / 2 + 1024).min(tables.resources.memory / 64);
        let sieve = (2 * few < all).then(|| Sieve((0..words).map(|_| 0.into()).collect()));
        if let Some(sieve) = &sieve {
            read(&suspects, &|ids| {
                hashes(ids.column(0)).iter().for_each(|&hash| sieve.add(hash));
                Ok(())
            })?;
        }
        let sifted = if sieve.is_some() { all.min(few + all / 64 * few.div_ceil(words as u64)) } else { all };
        let parts = Partitioned::new(sifted * EVENT_BYTES, tables.resources.memory / 4 / rayon::current_num_threads());
        read(&files, &|ids| {
            let high = hashes(ids.column(0));
            let ids = columns::keep(&ids, |row| sieve.as_ref().is_none_or(|sieve| sieve.may_hold(high[row])))?;
            parts.push(&ids, hashes(ids.column(1)).iter().copied())
        })?;

        let found = parts.0.into_par_iter().with_max_len(1).map(|part| {
            let batches = part.load()?;
            let Some(first) = batches.first() else { return Ok(Vec::new()) };
            let ids = columns::concat(first.schema_ref(), &batches)?;
            drop((batches, part));
            let (order, checks, numbers) =
                (Sorted::new(hashes(ids.column(0))), hashes(ids.column(1)), integers(ids.column(2)));
            let (mut copies, mut positions) = (Vec::new(), order.positions.as_slice());
            for run in order.hashes.chunk_by(PartialEq::eq) {
                if let Some(rows @ [_, _, ..]) = positions.split_off(..run.len()) {
                    let mut events: Vec<_> =
                        rows.iter().map(|&row| (checks[row as usize], numbers[row as usize])).collect();
                    events.sort_unstable();
                    copies.extend(events.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| pair[1].1));
                }
            }
            Ok(copies)
        });
        let numbers = Arc::new(found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect());
        Ok(Self { numbers, is_partial: sieve.is_some() })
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
