//! Turns a view's changes into revisions. A key gets at most one version, and only if its values or
//! state changed; a row that is FINAL is written once, as both current row and history.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};

use super::Advance;
use super::changes::{Changes, Comparison, Fate, Kind, state, state_column, states};
use crate::chunked::Selection;
use crate::columns::{self, choice_column, integer_column, keep, keys, micros, value_bytes};
use crate::error::Result;
use crate::keymap::KeySet;
use crate::state::Results;
use crate::state::schemas::ViewTables;
use crate::store::{Reader, Transaction};
use crate::time::Time;

/// A version's `revision_reason`, as stored.
pub const REASONS: [&str; 5] = ["early", "on_time", "late", "final", "reconciled"];
const BUFFER_BYTES: usize = 128 << 20;

/// Why a view's rows are changing.
#[derive(Clone, Copy)]
pub enum Occasion {
    Batch(Advance),
    Reconcile,
}

/// Makes a view's rows into versions.
#[derive(Clone, Copy)]
pub struct Stamp<'a> {
    pub tx: &'a Transaction,
    pub tables: &'a ViewTables,
    pub occasion: Occasion,
}

impl Stamp<'_> {
    /// `rows` as versions of this revision. `promoted` says which have a higher state than before.
    pub fn on(self, rows: &RecordBatch, deleted: bool, promoted: impl Fn(usize) -> bool) -> Result<RecordBatch> {
        let (key, length) = (self.tables.open.key, rows.num_rows());
        let (due, states) = (micros(rows.column(key + 2)), states(rows.column(key + 3)));
        let reason = |row: usize| match self.occasion {
            Occasion::Reconcile => 4,
            Occasion::Batch(marks) => match states[row] {
                state::FINAL if !deleted && (promoted(row) || Time(due[row]) < marks.after.settled) => 3,
                state::EARLY => 0,
                _ if Time(due[row]) < marks.before.closed && !promoted(row) => 2,
                _ => 1,
            },
        };
        let stamps = [
            integer_column(vec![self.tx.revision.0.cast_signed(); length]),
            choice_column(&state::NAMES, states.iter().map(|&state| state as usize)),
            Arc::new(BooleanArray::from(vec![deleted; length])),
            state_column((0..length).map(reason)),
        ];
        columns::batch(
            &self.tables.finals.schema,
            [&rows.columns()[..self.tables.rows.fields().len()], &stamps].concat(),
        )
    }
}

/// Writes versions to a view's tables, in bounded memory.
pub struct Versions<'a> {
    stamp: Stamp<'a>,
    results: &'a mut Results,
    finals: Vec<RecordBatch>,
    open: Vec<RecordBatch>,
    history: Vec<RecordBatch>,
    /// Of open rows.
    removals: Vec<RecordBatch>,
    bytes: usize,
    written: usize,
}

impl<'a> Versions<'a> {
    pub fn new(stamp: Stamp<'a>, results: &'a mut Results) -> Self {
        let [finals, open, history, removals] = Default::default();
        Self { stamp, results, finals, open, history, removals, bytes: 0, written: 0 }
    }

    fn stamped(&mut self, rows: &RecordBatch, deleted: bool, promoted: impl Fn(usize) -> bool) -> Result<RecordBatch> {
        self.written += rows.num_rows();
        self.stamp.on(rows, deleted, promoted)
    }

    fn by_finality(&self, rows: &RecordBatch) -> Result<(RecordBatch, RecordBatch)> {
        let states = states(rows.column(self.stamp.tables.open.key + 3));
        Ok((keep(rows, |row| states[row] == state::FINAL)?, keep(rows, |row| states[row] != state::FINAL)?))
    }

    /// Makes new versions current.
    pub fn add(&mut self, rows: &RecordBatch, promoted: impl Fn(usize) -> bool) -> Result<()> {
        let versions = self.stamped(rows, false, promoted)?;
        let (_, open) = self.by_finality(&versions)?;
        self.history.push(open);
        self.carry(&versions)
    }

    /// Makes versions current that are in the history already, unless they are FINAL.
    pub fn carry(&mut self, versions: &RecordBatch) -> Result<()> {
        let (finals, open) = self.by_finality(versions)?;
        self.tally(versions, open.num_rows(), 1);
        self.finals.push(finals);
        self.open.push(open);
        self.count(versions)
    }

    /// Keeps the FINAL ones of `versions`, which are no longer current, in the history.
    pub fn retire(&mut self, versions: &RecordBatch) -> Result<()> {
        let (finals, _) = self.by_finality(versions)?;
        self.history.push(finals);
        self.count(versions)
    }

    pub fn delete(&mut self, rows: &RecordBatch) -> Result<()> {
        let versions = self.stamped(rows, true, |_| false)?;
        self.history.push(versions);
        self.count(rows)
    }

    /// Takes `rows` out of the current ones. It must come before any [`Self::add`].
    fn withdraw(&mut self, rows: &RecordBatch) -> Result<()> {
        let (finals, open) = self.by_finality(rows)?;
        self.tally(rows, open.num_rows(), -1);
        self.removals.push(self.stamp.tables.open.removals_of(&open)?);
        let (key, shape, tx) = (self.stamp.tables.open.key, &self.stamp.tables.finals, self.stamp.tx);
        let Some(period) = columns::period_of(finals.column(key + 2)) else { return Ok(()) };
        // Only a correction gets here. The files that held the rows are written again without them.
        tx.flush()?;
        let (withdrawn, retired) = (KeySet::of(&[finals], key), crate::spool::Spool::new(BUFFER_BYTES));
        let key_schema = Arc::new(shape.schema.project(&[key, key + 1])?);
        self.results.finals.edit(tx, &shape.folder, period, |file| {
            let reader = Reader::open(&tx.objects, file)?;
            if !reader.rows(&key_schema)?.iter().any(|rows| keys(rows, 0).any(|key| withdrawn.contains(key))) {
                return Ok(vec![file.clone()]);
            }
            let staying = reader.rows(&shape.schema)?.into_iter().map(|rows| {
                let goes: Vec<_> = keys(&rows, key).map(|key| withdrawn.contains(key)).collect();
                retired.push(columns::compacted(&keep(&rows, |row| goes[row])?)?)?;
                keep(&rows, |row| !goes[row])
            });
            shape.write(tx, &staying.collect::<Result<Vec<_>>>()?)
        })?;
        retired.batches()?.try_for_each(|versions| self.retire(&versions?))
    }

    /// Counts `rows`, of which `open` are not FINAL, into or out of the current ones.
    fn tally(&mut self, rows: &RecordBatch, open: usize, sign: i64) {
        let counts = &mut self.results.counts;
        counts.open += sign * open as i64;
        if let [left, right] = &rows.columns()[self.stamp.tables.open.key + 4..self.stamp.tables.rows.fields().len()] {
            let unmatched = left.null_count() + right.null_count();
            counts.unmatched += sign * unmatched as i64;
            counts.pairs += sign * (rows.num_rows() - unmatched) as i64;
        }
    }

    fn count(&mut self, rows: &RecordBatch) -> Result<()> {
        self.bytes += value_bytes(rows);
        if self.bytes > BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let [finals, open, history, removals] =
            [&mut self.finals, &mut self.open, &mut self.history, &mut self.removals].map(std::mem::take);
        let (tx, tables, results) = (self.stamp.tx, self.stamp.tables, &mut *self.results);
        let (finals, (history, open)) = rayon::join(
            || results.finals.append(tx, &tables.finals, &finals),
            || {
                rayon::join(
                    || results.history.append(tx, &tables.history, &history),
                    || {
                        results.open.change(
                            tx,
                            &tables.open,
                            &tables.open.removals(removals)?,
                            &Selection::all(&tables.open.schema, open),
                        )
                    },
                )
            },
        );
        self.bytes = 0;
        finals.and(history).and(open)
    }

    /// Gives the number of new versions.
    pub fn finish(mut self) -> Result<usize> {
        self.flush().map(|()| self.written)
    }

    /// Writes `changes`, and gives those that changed something.
    pub fn publish(&mut self, changes: Changes, room: usize) -> Result<Changes> {
        let key = self.stamp.tables.open.key;
        let removed = changes.rows(Kind::Removed).load()?;
        let changes = match removed.first() {
            None => {
                changes.rows(Kind::Added).batches()?.try_for_each(|rows| self.add(&rows?, |_| false))?;
                changes
            }
            Some(first) => {
                let (mut comparison, net) =
                    (Comparison::new(columns::concat(first.schema_ref(), &removed)?, key, 0.0), Changes::new(room));
                let mut promotions = Vec::new();
                for rows in changes.rows(Kind::Added).batches()? {
                    let rows = rows?;
                    let met = comparison.meet(&rows)?;
                    let (before, after) = (states(comparison.old.column(key + 3)), states(rows.column(key + 3)));
                    let is_change = |row: usize| met[row].is_none_or(|(_, same)| !same);
                    promotions.extend(
                        (0..met.len())
                            .filter(|&row| is_change(row))
                            .map(|row| met[row].is_some_and(|(old, _)| before[old as usize] < after[row])),
                    );
                    net.rows(Kind::Added).push(keep(&rows, is_change)?)?;
                }
                let replaced = comparison.old_rows(|fate| fate != Fate::Unchanged)?;
                self.withdraw(&replaced)?;
                self.delete(&comparison.old_rows(|fate| fate == Fate::Deleted)?)?;
                let mut promotions = promotions.as_slice();
                for rows in net.rows(Kind::Added).batches()? {
                    let rows = rows?;
                    let promoted = promotions.split_off(..rows.num_rows()).unwrap_or_default();
                    self.add(&rows, |row| promoted[row])?;
                }
                columns::chunks(&replaced).try_for_each(|rows| net.rows(Kind::Removed).push(rows))?;
                changes.rows(Kind::Finalized).batches()?.try_for_each(|rows| net.rows(Kind::Finalized).push(rows?))?;
                net
            }
        };
        for rows in changes.rows(Kind::Finalized).batches()? {
            let rows = rows?;
            self.tally(&rows, rows.num_rows(), -1);
            self.removals.push(self.stamp.tables.open.removals_of(&rows)?);
            self.add(&rows, |_| true)?;
        }
        Ok(changes)
    }
}
