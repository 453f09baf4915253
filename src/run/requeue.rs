//! Offers quarantined rows again under the present settings. A row that is now valid leaves the
//! quarantine in the commit that takes it, so it is taken exactly once; the others stay as they are.

use std::collections::HashMap;
use std::time::Instant;

use arrow::array::{Array, AsArray, RecordBatch};

use super::{Run, Summary};
use crate::columns::{self, integer_column, integers};
use crate::error::{Error, Result};
use crate::ingest::Delivery;
use crate::ingest::convert::NOT_TEXT;
use crate::ingest::convert::number::AMBIGUOUS;
use crate::ingest::decode::{Records, decode_json};
use crate::state::schemas::SourceTables;
use crate::store::Reader;
use crate::time::Period;

impl Run<'_> {
    pub fn requeue(mut self, only: Option<&str>) -> Result<Summary> {
        (self.command, self.delivers) = ("requeue", false);
        self.conclude(|run| {
            let only = only.map(|name| run.pipeline.source_named(name)).transpose()?;
            for source in (0..run.pipeline.sources.len()).filter(|source| only.is_none_or(|only| only == *source)) {
                let mut from = Some(0);
                while let Some(first) = from {
                    from = run.requeue_batch(source, first)?;
                }
                let name = &run.pipeline.sources[source].name;
                let left = run.next.sources[name].totals.all_quarantined();
                run.summary.notices.extend(
                    (left > 0)
                        .then(|| format!("{name}: {left} rows are still not valid, and stay in {name}_quarantine")),
                );
            }
            Ok(())
        })
    }

    /// One commit's worth, from the quarantine's row `first` on. Gives where the next starts, if there is more.
    fn requeue_batch(&mut self, source: usize, first: u64) -> Result<Option<u64>> {
        let (tx, started, name) = (self.head.begin(self.clock), Instant::now(), &self.pipeline.sources[source].name);
        let shape = SourceTables::new(name, &self.next.sources[name]).quarantine;
        let mut deliveries: Vec<_> = self.pipeline.sources.iter().map(|_| Delivery::default()).collect();
        let (mut remaining, mut taken, mut bytes, mut next) = (HashMap::new(), Vec::new(), 0, None);
        for file in self.next.sources[name]
            .quarantine
            .files(&tx.objects, &[Period::ALL])?
            .iter()
            .filter(|file| file.first + file.rows > first)
        {
            if bytes > self.batch_bytes() {
                next = Some(file.first);
                break;
            }
            let (rows, before) = (
                columns::concat(&shape.schema, &Reader::open(&tx.objects, file)?.rows(&shape.schema)?)?,
                deliveries[source].read,
            );
            let offered = self.offer(source, &rows, tx.revision.0.cast_signed(), &mut deliveries[source])?;
            if deliveries[source].read > before {
                bytes += columns::value_bytes(&rows);
                let is_taken = |row: usize| offered.column(8).is_valid(row);
                remaining
                    .insert(file.path.clone(), shape.write(&tx, &[columns::keep(&offered, |row| !is_taken(row))?])?);
                taken.push(columns::keep(&offered, is_taken)?);
            }
        }
        if taken.is_empty() {
            return Ok(next);
        }
        let state = self.next.sources.entry(name.clone()).or_default();
        state.requeued.append(&tx, &shape, &taken)?;
        state.quarantine.edit(&tx, &shape.folder, Period::ALL, |file| {
            Ok(remaining.get(&file.path).cloned().unwrap_or_else(|| vec![file.clone()]))
        })?;
        let written = self.write_batch(tx, deliveries, next.is_none(), started.elapsed())?;
        self.commit_batch(written).map(|()| next)
    }

    /// Adds the quarantined `rows` that are now valid to `delivery`, and gives `rows` with those marked.
    fn offer(&self, source: usize, rows: &RecordBatch, revision: i64, delivery: &mut Delivery) -> Result<RecordBatch> {
        let [reasons, details, raws, files, records] =
            [0, 1, 2, 3, 7].map(|column| rows.column(column).as_string_view());
        let (numbers, judge, mut requeued) =
            (integers(rows.column(4)), self.judge(source), vec![None; rows.num_rows()]);
        let candidates: Vec<_> = (0..rows.num_rows())
            .filter(|&row| reasons.value(row) != "malformed" && !details.value(row).ends_with(NOT_TEXT))
            .collect();
        for of_file in candidates.chunk_by(|&row, &next| files.value(row) == files.value(next)) {
            let path = files.value(of_file[0]);
            let text: Vec<_> = of_file
                .iter()
                .map(|&row| if records.is_valid(row) { records.value(row) } else { raws.value(row) })
                .collect();
            let is_ambiguous = |&row: &usize| {
                records.is_valid(row) && (raws.value(row).contains(';') || details.value(row).ends_with(AMBIGUOUS))
            };
            let origin = if of_file.iter().any(is_ambiguous) { Records::FromSemicolons } else { Records::Anywhere };
            let decoded = decode_json(judge.source, &text.join("\n"), origin, &|_| None, &mut |decoded| {
                let mut piece = judge.judge(path, decoded)?;
                let mut rejected = std::mem::take(&mut piece.rejects).into_iter().map(|reject| reject.row).peekable();
                let valid: Vec<_> = (0..)
                    .zip(of_file)
                    .filter(|(at, _)| rejected.next_if_eq(at).is_none())
                    .map(|(_, &row)| row)
                    .collect();
                piece.read = valid.len();
                valid.iter().for_each(|&row| requeued[row] = Some(revision));
                delivery.requeued.extend(valid.iter().map(|&row| reasons.value(row).to_owned()));
                Ok(delivery.add(path, piece, |at| numbers[valid[at as usize]])?)
            });
            decoded.map_err(|stop| Error::Usage(format!("cannot offer the rows of {path} again: {stop}")))?;
        }
        columns::batch(rows.schema_ref(), [&rows.columns()[..8], &[integer_column(requeued)]].concat())
    }
}
