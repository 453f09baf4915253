//! An outer side's rows that have no partner. They wait unseen until their deadline, are ON_TIME until
//! the allowed lateness has passed too, and are then FINAL. Each stage has its own timeline, so the
//! watermark reads only the rows that it passes.

use arrow::array::RecordBatch;

use super::Paired;
use super::keyed::{Delta, Keyed};
use super::pairs::Flags;
use super::side::Layout;
use crate::chunked::{Chunked, Selection};
use crate::columns::{self, keep, keys, micros};
use crate::error::Result;
use crate::keymap::KeySet;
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
    /// Those that stopped being unmatched. Before their deadline it may also hold rows that were matched already.
    matched: ByDeadline,
    unmatched: ByDeadline,
}

struct ByDeadline {
    /// Most rows are before their deadline, so those are not copied.
    before: Selection,
    after: RecordBatch,
}

/// Some rows, the earliest deadline that counts, and which of them are meant.
type Chosen<'a> = (&'a Keyed, Time, &'a (dyn Fn(usize) -> bool + Sync));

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
        let doubted = Chunked::of(kept.rows.take(&doubtful)?);
        let doubted = Keyed::of(doubted, self.layout, self.feeder.context.tx.seed, Time::MIN)?;
        let partnered = has_kept_partner(&doubted)?;
        let mut steady = vec![false; deadlines.len()];
        doubtful.iter().enumerate().for_each(|(at, &row)| steady[row as usize] = partnered.get(at));

        let can_change = |row: usize| !steady[row] && stage(row) != state::FINAL;
        let floor = delta.floor + self.layout.wait;
        let matched: [Chosen<'_>; 2] = [
            (&delta.removed, floor, &|row| !before.delta.get(row)),
            (kept, Time::MIN, &|row| gained(row) && can_change(row)),
        ];
        let unmatched: [Chosen<'_>; 2] = [
            (&delta.added, floor, &|row| !after.delta.get(row)),
            (kept, Time::MIN, &|row| lost(row) && can_change(row)),
        ];
        Ok(Transitions {
            matched: self.by_deadline(matched, marks.before.closed)?,
            unmatched: self.by_deadline(unmatched, marks.after.closed)?,
        })
    }

    fn by_deadline(&self, chosen: [Chosen<'_>; 2], closed: Time) -> Result<ByDeadline> {
        let (mut among, mut before, mut after) = (Vec::new(), Vec::new(), Vec::new());
        for (keyed, floor, is_meant) in chosen {
            let (first, had, mut past) = (columns::row_count(&among), before.len(), Vec::new());
            before.reserve(keyed.rows.len());
            for (rows, own) in keyed.rows.batches().iter().zip(keyed.rows.ranges()) {
                for (row, &deadline) in own.zip(micros(rows.column(self.layout.width + 2))) {
                    // Without a branch, since which rows are meant cannot be predicted.
                    let (is_meant, is_past) = (is_meant(row) & (Time(deadline) >= floor), Time(deadline) < closed);
                    before.push((first + row) as u32);
                    before.truncate(before.len() - usize::from(!is_meant | is_past));
                    if is_past && is_meant {
                        past.push(row as u32);
                    }
                }
            }
            after.push(keyed.rows.take(&past)?);
            among.extend(keyed.rows.batches().iter().filter(|_| before.len() > had).cloned());
        }
        let before = Selection { rows: Chunked::new(&self.layout.schema, among), positions: before.into() };
        Ok(ByDeadline { before, after: columns::concat(&self.layout.schema, &after)? })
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

    pub fn step(
        &self,
        (waiting, overdue): (&mut Timeline, &mut Timeline),
        Transitions { matched, unmatched }: Transitions,
    ) -> Result<()> {
        let (tx, marks, shape) = (self.feeder.context.tx, self.feeder.marks, &self.layout.timeline);
        self.emit(Kind::Removed, &matched.after, marks.before)?;
        self.emit(Kind::Added, &unmatched.after, marks.after)?;
        let matched_early = matched.before.map(|rows| shape.removals_of(rows))?;
        drop(matched.before);
        let matched_late = shape.removals_of(&self.at_stage(&matched.after, marks.before, &[state::ON_TIME])?)?;
        let matched_late = Selection::of(matched_late);

        // Of the rows that the watermark passes, those that this batch has dealt with already.
        let passed = |removals: &Selection, period: Period| {
            removals.within(0, period).copied().map(|rows| KeySet::of(&[rows], 1))
        };
        let without = |rows: &RecordBatch, gone: &KeySet| {
            let stays: Vec<_> = keys(rows, shape.key).map(|key| !gone.contains(key)).collect();
            keep(rows, |row| stays[row])
        };

        if let Some(period) = Period::until(marks.before.settled, marks.after.settled) {
            let gone = passed(&matched_late, period)?;
            overdue.read(&tx.objects, shape, period, |rows| {
                self.emit(Kind::Finalized, &without(&rows, &gone)?, marks.after)
            })?;
        }
        overdue.expire(marks.after.settled);
        let unmatched_late = Selection::of(self.at_stage(&unmatched.after, marks.after, &[state::ON_TIME])?);
        overdue.change(tx, shape, &matched_late, &unmatched_late)?;
        let fall_due = |waiting: &Timeline, overdue: &mut Timeline| {
            let Some(period) = Period::until(marks.before.closed, marks.after.closed) else { return Ok(()) };
            let gone = passed(&matched_early, period)?;
            waiting.read(&tx.objects, shape, period, |rows| {
                let rows = without(&rows, &gone)?;
                self.emit(Kind::Added, &rows, marks.after)?;
                overdue.change(tx, shape, &shape.removals(Vec::new())?, &Selection::of(rows))
            })
        };
        let waited = waiting.clone();
        waiting.expire(marks.after.closed);
        let (fallen, changed) =
            rayon::join(|| fall_due(&waited, overdue), || waiting.change(tx, shape, &matched_early, &unmatched.before));
        fallen.and(changed)
    }
}
