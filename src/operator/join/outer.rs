//! An outer side's rows that have no partner. They wait unseen until their deadline, are ON_TIME until
//! the allowed lateness has passed too, and are then FINAL. Each stage has its own timeline, so the
//! watermark reads only the rows that it passes.

use arrow::array::RecordBatch;
use hashbrown::HashSet;

use super::Paired;
use super::pairs::Flags;
use super::side::{Delta, Keyed, Layout};
use crate::chunked::Chunked;
use crate::columns::{self, keep, keys, micros};
use crate::error::Result;
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind, state, state_at, state_column, states};
use crate::state::{Marks, Timeline};
use crate::time::{Period, Time};

pub struct Outer<'a> {
    pub feeder: &'a Feeder<'a>,
    pub layout: &'a Layout,
    pub changes: &'a Changes,
}

/// What a batch did to a side's unmatched rows.
pub struct Transitions {
    /// Those that stopped being unmatched. It may also hold rows that were matched already, if they were not yet shown.
    matched: RecordBatch,
    /// Those that started, before their deadline.
    waiting: Vec<RecordBatch>,
    /// Those that started, after it.
    overdue: RecordBatch,
}

impl Outer<'_> {
    /// The rows that are at one of `stages` by `marks`. EARLY here means not yet shown.
    fn at_stage(&self, rows: &RecordBatch, marks: Marks, stages: &[i8]) -> Result<RecordBatch> {
        let deadlines = micros(rows.column(self.layout.width + 2));
        keep(rows, |row| stages.contains(&state_at(deadlines[row], marks)))
    }

    pub fn transitions(
        &self,
        delta: &Delta,
        kept: &Keyed,
        [before, after]: [&Paired; 2],
        has_kept_partner: impl Fn(&Keyed) -> Result<Flags>,
    ) -> Result<Transitions> {
        let (marks, due) = (self.feeder.marks, self.layout.width + 2);
        let deadlines = kept.rows.column(due)?;
        let deadlines = micros(&deadlines);
        let stage = |row: usize| state_at(deadlines[row], marks.before);
        let gained = |row: usize| after.kept.get(row) && !before.kept.get(row);
        let lost = |row: usize| before.kept.get(row) && !after.kept.get(row);
        // What was final before the batch is for reconcile to change.
        let is_doubtful =
            |row: usize| stage(row) != state::FINAL && (lost(row) || gained(row) && stage(row) == state::ON_TIME);
        let doubtful: Vec<_> = (0..deadlines.len()).filter(|&row| is_doubtful(row)).map(|row| row as u32).collect();
        let partnered = has_kept_partner(
            &self.layout.keyed(Chunked::of(kept.rows.take(&doubtful)?), self.feeder.context.tx.seed)?,
        )?;
        let mut steady = vec![false; deadlines.len()];
        doubtful.iter().enumerate().for_each(|(at, &row)| steady[row as usize] = partnered.get(at));

        let can_change = |row: usize| !steady[row] && stage(row) != state::FINAL;
        let matched = [
            delta.removed.rows.keep(|row| !before.delta.get(row))?,
            kept.rows.keep(|row| gained(row) && can_change(row))?,
        ];
        let unmatched = |is_overdue: bool| -> Result<Vec<RecordBatch>> {
            let keep_of = |rows: &Chunked, is_unmatched: &(dyn Fn(usize) -> bool + Sync)| {
                rows.map(|rows, start| {
                    let deadlines = micros(rows.column(due));
                    keep(rows, |row| {
                        (Time(deadlines[row]) < marks.after.closed) == is_overdue && is_unmatched(start + row)
                    })
                })
            };
            let new = keep_of(&delta.added.rows, &|row| !after.delta.get(row))?;
            Ok([new.batches(), keep_of(&kept.rows, &|row| lost(row) && can_change(row))?.batches()].concat())
        };
        Ok(Transitions {
            matched: columns::concat(&self.layout.schema, &[matched[0].batches(), matched[1].batches()].concat())?,
            waiting: unmatched(false)?,
            overdue: columns::concat(&self.layout.schema, &unmatched(true)?)?,
        })
    }

    fn emit(&self, kind: Kind, rows: &RecordBatch, marks: Marks) -> Result<()> {
        let (rows, width) = (self.at_stage(rows, marks, &[state::ON_TIME, state::FINAL])?, self.layout.width);
        let mut shown = rows.columns().to_vec();
        shown[width + 3] = state_column(
            micros(&shown[width + 2])
                .iter()
                .zip(states(&shown[width + 3]))
                .map(|(&deadline, &own)| state_at(deadline, marks).min(own)),
        );
        self.feeder.emit(
            self.changes,
            kind,
            self.layout.padded(&columns::unnamed(shown)?, self.feeder.context.tx.seed)?,
        )
    }

    pub fn step(&self, (waiting, overdue): (&mut Timeline, &mut Timeline), transitions: &Transitions) -> Result<()> {
        let matched = &transitions.matched;
        let (tx, marks, shape) = (self.feeder.context.tx, self.feeder.marks, &self.layout.timeline);
        self.emit(Kind::Removed, matched, marks.before)?;
        self.emit(Kind::Added, &transitions.overdue, marks.after)?;

        let deadlines = micros(matched.column(shape.time));
        // Of the rows that the watermark passes, those that this batch has dealt with already.
        let passed = |stage: i8| -> HashSet<_> {
            let is_passed = |due: i64| state_at(due, marks.before) == stage && state_at(due, marks.after) > stage;
            keys(matched, shape.key).zip(deadlines).filter(|(_, due)| is_passed(**due)).map(|(key, _)| key).collect()
        };
        let without = |rows: &RecordBatch, gone: &HashSet<_>| {
            let stays: Vec<_> = keys(rows, shape.key).map(|key| !gone.contains(&key)).collect();
            keep(rows, |row| stays[row])
        };
        let follow = |timeline: &mut Timeline, stage: i8, rows: &[RecordBatch]| {
            let removals = keep(&shape.removals_of(matched)?, |row| state_at(deadlines[row], marks.before) == stage)?;
            timeline.change(tx, shape, &[removals], rows)
        };

        if let Some(period) = Period::until(marks.before.settled, marks.after.settled) {
            let gone = passed(state::ON_TIME);
            overdue.read(&tx.objects, shape, period, |rows| {
                self.emit(Kind::Finalized, &without(&rows, &gone)?, marks.after)
            })?;
        }
        overdue.expire(marks.after.settled);
        follow(overdue, state::ON_TIME, &[self.at_stage(&transitions.overdue, marks.after, &[state::ON_TIME])?])?;
        if let Some(period) = Period::until(marks.before.closed, marks.after.closed) {
            let gone = passed(state::EARLY);
            waiting.read(&tx.objects, shape, period, |rows| {
                let rows = without(&rows, &gone)?;
                self.emit(Kind::Added, &rows, marks.after)?;
                overdue.change(tx, shape, &[], &[rows])
            })?;
        }
        waiting.expire(marks.after.closed);
        follow(waiting, state::EARLY, &transitions.waiting)
    }
}
