//! Finds the events whose key came earlier in the log: copies that got past the dedup horizon. It
//! reads the log itself, and trusts nothing in the dedup index.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::UInt64Array;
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
use crate::store::Reader;
use crate::time::Period;

/// What sorting one event takes: its hashes and number, twice, and its place in the order.
const EVENT_BYTES: u64 = 64;

/// The numbers of a source's copies.
#[derive(Clone, Default)]
pub struct Copies(Arc<BTreeSet<i64>>);

impl Copies {
    /// Unless `thorough`, a source that has never forgotten an id is taken to have none.
    pub fn find(tables: &Tables, name: &str, thorough: bool) -> Result<Self> {
        let source = &tables.snapshot.sources[name];
        if source.key.is_empty() || !thorough && source.unchecked_from.is_none_or(|first| first == source.log.appended)
        {
            return Ok(Self::default());
        } else if tables.resources.cluster.is_some() {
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
        let parts = Partitioned::new(
            files.iter().map(|file| file.rows * EVENT_BYTES).sum(),
            tables.resources.memory / 4 / rayon::current_num_threads(),
        );
        tables.progress.expect(files.iter().map(|file| file.size).sum());
        files.par_iter().try_for_each(|file| {
            tables.progress.advance(file.size);
            Reader::open_ranged(&tables.objects, file)?.rows(&schema)?.iter().try_for_each(|rows| {
                let (keys, numbers) = rows.columns().split_at(source.key.len());
                let Hashes { high, low } = Hashes::of(keys, !tables.snapshot.seed)?;
                let ids = columns::unnamed(vec![
                    Arc::new(UInt64Array::from(high)),
                    Arc::new(UInt64Array::from(low)),
                    numbers[0].clone(),
                ])?;
                parts.push(&ids, hashes(ids.column(1)).iter().copied())
            })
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
        Ok(Self(Arc::new(found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether a row of the log is a copy.
    pub fn test(&self) -> Expr {
        if self.0.is_empty() { lit(false) } else { Function::IsAmong(self.0.clone()).on(vec![ident(SEQUENCE)]) }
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
        Ok(Self(Arc::new(integers(copies.column(0)).iter().copied().collect())))
    }
}
