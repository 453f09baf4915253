//! Brings a view's inputs to its operator, on all cores, and takes its results away. Rows that are
//! too late, or that an expression fails on, are set aside here and nowhere else.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, PoisonError};

use arrow::array::{Array, RecordBatch};
use rayon::prelude::*;

use super::changes::{Changes, Kind, state, state_column};
use super::{Advance, Context, FinalPairs};
use crate::columns::{self, integers, keep_runs, micros};
use crate::error::Result;
use crate::pipeline::{Branch, Emit, Failure, Operator, Origin, View};
use crate::time::Time;

/// The changes of each origin in one batch: its declared columns, then their metadata.
pub type Flow = HashMap<Origin, Changes>;

#[derive(Default)]
pub struct SetAside {
    /// Each event's source, and its number in the log. One may be listed more than once.
    pub too_late: Vec<(usize, i64)>,
    /// With the input that the row came from, if it failed before the operator.
    pub failures: Vec<(Option<Origin>, Failure)>,
    /// The keys and values of rows that had failed before, and failed again on their way out.
    known: HashSet<(Option<Origin>, i64, String)>,
}

pub struct Feeder<'a> {
    pub context: Context<'a>,
    pub view: &'a View,
    pub marks: Advance,
    /// Where a join's pairs may go at once.
    pub final_pairs: Option<&'a FinalPairs<'a>>,
    inputs: &'a Flow,
    set_aside: Mutex<SetAside>,
}

impl<'a> Feeder<'a> {
    pub fn new(context: Context<'a>, view: &'a View, marks: Advance, inputs: &'a Flow) -> Self {
        Self { context, view, marks, final_pairs: None, inputs, set_aside: Mutex::default() }
    }

    pub fn finish(self) -> SetAside {
        let mut all = self.set_aside.into_inner().unwrap_or_else(PoisonError::into_inner);
        all.failures.retain(|(origin, failure)| !all.known.contains(&(*origin, failure.key, failure.values.clone())));
        all
    }

    /// Folds one kind of change to one input into an accumulator for each thread.
    pub fn fold<T: Send>(
        &self,
        input: usize,
        kind: Kind,
        start: impl Fn() -> Result<T> + Sync,
        add: impl Fn(&mut T, RecordBatch) -> Result<()> + Sync,
    ) -> Result<Vec<T>> {
        self.fold_above(input, kind, Time::MIN, start, add)
    }

    /// The caller passes over the rows before `floor` itself.
    fn fold_above<T: Send>(
        &self,
        input: usize,
        kind: Kind,
        floor: Time,
        start: impl Fn() -> Result<T> + Sync,
        add: impl Fn(&mut T, RecordBatch) -> Result<()> + Sync,
    ) -> Result<Vec<T>> {
        // To an operator that looks at states, a row that became final is one removed and one added.
        let sees_states = match &self.view.operator {
            Operator::Map => false,
            Operator::Window(window) => window.inherits_state,
            Operator::Join(_) => true,
        };
        let mut streams = Vec::new();
        for branch in &self.view.inputs[input].branches {
            for origin_kind in [kind].into_iter().chain(sees_states.then_some(Kind::Finalized)) {
                let rows =
                    self.inputs.get(&branch.from).map(|changes| changes.rows(origin_kind).batches()).transpose()?;
                streams.push(rows.into_iter().flatten().map(move |rows| (branch, origin_kind, rows)));
            }
        }
        let folded = streams.into_iter().flatten().par_bridge().try_fold(
            || None,
            |accumulator: Option<T>, (branch, origin_kind, rows)| -> Result<_> {
                let mut accumulator = accumulator.map_or_else(&start, Ok)?;
                let (rows, mut failures) =
                    (self.starting_columns(branch, &rows?, kind == Kind::Removed && origin_kind != kind)?, Vec::new());
                branch.steps.apply(rows, self.context.tx.seed, &mut failures, &mut |rows| {
                    self.admit(input, branch, rows, floor)?.into_iter().try_for_each(|rows| add(&mut accumulator, rows))
                })?;
                self.report(Some(branch.from), origin_kind, failures);
                Ok(Some(accumulator))
            },
        );
        folded.filter_map(Result::transpose).collect()
    }

    /// One kind of change to one input, whole. It may hold rows from before [`Self::floor`], which do not
    /// count: cutting a few out would copy the rest, or leave them in many small batches.
    pub fn collect(&self, input: usize, kind: Kind) -> Result<Vec<RecordBatch>> {
        let push = |all: &mut Vec<_>, rows| {
            all.push(rows);
            Ok(())
        };
        Ok(self.fold_above(input, kind, self.floor(input), || Ok(Vec::new()), push)?.concat())
    }

    /// Every row of an input that is before this is too late.
    pub fn floor(&self, input: usize) -> Time {
        self.view.inputs[input].branches.iter().map(|branch| self.earliest(input, branch)).min().unwrap_or(Time::MIN)
    }

    /// The results of rows before this were final before the batch. From a view those can only be
    /// corrections, and reconcile recomputes what they touch.
    fn earliest(&self, input: usize, branch: &Branch) -> Time {
        match (branch.from, &self.view.operator) {
            (Origin::View(_), Operator::Map) => Time::MIN,
            (Origin::View(_), Operator::Join(join)) => self.marks.before.settled - join.wait(input),
            _ => self.marks.before.settled,
        }
    }

    fn starting_columns(&self, branch: &Branch, rows: &RecordBatch, as_on_time: bool) -> Result<RecordBatch> {
        let key = self.context.pipeline.schema_of(branch.from).fields().len();
        let mut picked: Vec<_> =
            branch.columns.iter().copied().chain(key..key + 4).map(|column| rows.column(column).clone()).collect();
        if as_on_time {
            picked[branch.columns.len() + 3] = state_column(std::iter::repeat_n(state::ON_TIME, rows.num_rows()));
        }
        columns::unnamed(picked)
    }

    /// Without the rows that are too late, unless they are before `floor`.
    fn admit(&self, side: usize, branch: &Branch, rows: RecordBatch, floor: Time) -> Result<Vec<RecordBatch>> {
        let (input, earliest) = (&self.view.inputs[side], self.earliest(side, branch));
        let column = rows.column(input.time);
        let times = micros(column);
        if times.iter().fold(i64::MAX, |least, &time| least.min(time)) >= earliest.0 {
            return Ok(vec![rows]);
        }
        let is_refused = |row: usize| Time(times[row]) < earliest && column.is_valid(row);
        if let Origin::Source(source) = branch.from {
            let numbers = integers(rows.column(input.types.len() + 1));
            let refused: Vec<_> =
                (0..rows.num_rows()).filter(|&row| is_refused(row)).map(|row| (source, numbers[row])).collect();
            self.set_aside.lock().unwrap_or_else(PoisonError::into_inner).too_late.extend(refused);
        }
        if earliest == floor { Ok(vec![rows]) } else { keep_runs(&rows, |row| !is_refused(row)) }
    }

    /// A row is listed when it is added, unless only its state has changed.
    pub fn report(&self, origin: Option<Origin>, kind: Kind, failures: Vec<Failure>) {
        if failures.is_empty() {
            return;
        }
        let (mut set_aside, failures) =
            (self.set_aside.lock().unwrap_or_else(PoisonError::into_inner), failures.into_iter());
        match kind {
            Kind::Added => set_aside.failures.extend(failures.map(|failure| (origin, failure))),
            Kind::Removed => set_aside.known.extend(failures.map(|failure| (origin, failure.key, failure.values))),
            Kind::Finalized => {}
        }
    }

    /// Puts the operator's rows through the view's last steps.
    pub fn emit(&self, changes: &Changes, kind: Kind, rows: RecordBatch) -> Result<()> {
        self.finish_rows(kind, &rows, &mut |rows| changes.rows(kind).push(rows))
    }

    /// As [`Self::emit`], for a join's pairs.
    pub fn emit_pairs(&self, changes: &Changes, kind: Kind, pairs: &RecordBatch) -> Result<()> {
        self.finish_rows(kind, pairs, &mut |pairs| match self.final_pairs {
            Some(outlet) => outlet.push(pairs),
            None => changes.rows(kind).push(pairs),
        })
    }

    fn finish_rows(&self, kind: Kind, rows: &RecordBatch, emit: &mut Emit<'_>) -> Result<()> {
        let mut failures = Vec::new();
        columns::chunks(rows)
            .try_for_each(|rows| self.view.finish.apply(rows, self.context.tx.seed, &mut failures, emit))?;
        self.report(None, kind, failures);
        Ok(())
    }
}
