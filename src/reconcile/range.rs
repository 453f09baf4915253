//! Which rows of a view a reconcile compares, as periods of their due times. They never reach rows
//! that streaming can still change, or rows whose events retention has dropped.

use arrow::array::AsArray;
use datafusion::logical_expr::{ident, lit};

use super::{Attempt, Difference, Range};
use crate::columns::micros;
use crate::error::{Error, Result};
use crate::pipeline::View;
use crate::query::{Copies, Events, Tables};
use crate::run::whole_from;
use crate::sql;
use crate::state::ViewState;
use crate::state::schemas::System;
use crate::time::{Period, Revision, Span, Time};

/// More periods than this are joined across their narrowest gaps.
const MOST_PERIODS: usize = 16;

/// What a reconcile covered of one view.
#[derive(Default)]
pub struct Marker {
    /// Up to where, and as of which revision, if it covered all that was outstanding.
    pub reached: Option<(Time, Revision)>,
    covered: Vec<Period>,
}

impl Marker {
    pub fn update(self, state: &mut ViewState, view: &str, differences: &[Difference]) {
        let differences: Vec<_> = differences.iter().filter(|difference| difference.part == view).collect();
        let is_held = |difference: &Difference| {
            difference.status == "pending" || difference.status == "found" && state.pending.contains_key(&difference.id)
        };
        let held: Vec<_> = differences
            .iter()
            .filter(|difference| is_held(difference))
            .map(|difference| (difference.id.clone(), difference.due))
            .collect();
        state.pending.retain(|id, due| {
            !self.covered.iter().any(|period| period.contains(*due))
                && !differences.iter().any(|difference| difference.id == *id)
        });
        state.pending.extend(held);
        // A pending difference is sought again by its own due time, so it does not hold the marker.
        if differences.iter().all(|difference| difference.status != "found") {
            state.reconciled = self.reached.or(state.reconciled);
        }
    }
}

impl Attempt<'_> {
    /// The view and due time of each difference that is to be approved.
    pub(super) fn approved(&self) -> Result<Vec<(String, Time)>> {
        let Range::Approve(ids) = &self.options.range else { return Ok(Vec::new()) };
        let tables = self.tables()?;
        let each = ids.iter().map(|id| {
            let recorded = tables
                .journal(System::Reconciliations)?
                .filter(ident("id").eq(lit(id)))?
                .sort([ident("revision").sort(false, false)])?;
            let found = sql::collect(&tables.session, recorded.project(["_part", "due", "status"].map(ident))?)?;
            let text = |column: usize| found.column(column).as_string_view().iter().next().flatten();
            match text(0).zip(text(2)) {
                Some((view, "found" | "pending")) => Ok((view.to_owned(), Time(micros(found.column(1))[0]))),
                Some(_) => Err(Error::Usage(format!("difference {id} has been applied already"))),
                None => Err(Error::Usage(format!("there is no difference {id}; see system.reconciliations"))),
            }
        });
        each.collect()
    }

    /// The periods that the command asks for.
    pub(super) fn asked(
        &mut self,
        tables: &Tables,
        view: &View,
        approved: &[(String, Time)],
    ) -> Result<(Vec<Period>, Marker)> {
        let (state, whole) = (&self.corrected.views[&view.name], whole_from(self.pipeline, &self.corrected, view));
        let (starts, settled) = (state.starts.unwrap_or(Time::MIN), state.marks.settled);
        let chosen = self
            .options
            .view
            .as_deref()
            .map(|name| self.pipeline.view_named(name))
            .transpose()?
            .map(|at| &self.pipeline.views[at]);
        // A view is recomputed from its inputs, so they must be right first.
        if chosen.is_some_and(|chosen| {
            chosen.owner != view.owner && !self.pipeline.is_downstream(chosen, &|input| input.name == view.name)
        }) {
            return Ok(Default::default());
        }
        let mut reached = None;
        let asked: Vec<_> = match &self.options.range {
            Range::Approve(_) => {
                approved.iter().filter(|(name, _)| *name == view.name).map(|(_, due)| Period::at(*due)).collect()
            }
            Range::Between(from, to) => {
                let events = Period::until(from.unwrap_or(Time::MIN), to.unwrap_or(Time::MAX));
                let results = view.join().map(|join| join.due_offsets(0).hull(join.due_offsets(1))).unwrap_or_default();
                events.map(|events| results.spread(events)).into_iter().collect()
            }
            Range::All => Period::until(starts, settled).into_iter().collect(),
            Range::Pending => {
                let (from, revision) = state.reconciled.unwrap_or((starts, Revision(0)));
                let newly_final = Period::until(from.max(starts), settled);
                let outstanding: Vec<_> =
                    newly_final.into_iter().chain(self.refused_since(tables, view, revision)?).collect();
                reached = (!outstanding.is_empty()).then_some((settled, self.corrected.revision));
                outstanding.into_iter().chain(state.pending.values().copied().map(Period::at)).collect()
            }
        };
        if asked.iter().any(|period| period.from.max(starts) < whole.min(settled) && period.to >= starts) {
            let cut = format!("retention has dropped events that the rows of {} before {whole} need", view.owner);
            if !matches!(self.options.range, Range::Pending) {
                return Err(Error::Usage(format!("{cut}, so they cannot be recomputed; pass --from {whole}")));
            }
            self.report.notices.push(format!("{cut}, so those were not compared"));
        }
        if matches!(self.options.range, Range::All) && state.reconciled.is_none_or(|(from, _)| from < settled) {
            reached = Some((settled, self.corrected.revision));
        }
        let covered =
            if matches!(self.options.range, Range::Approve(_)) { Vec::new() } else { self.clip(view, asked.clone()) };
        Ok((asked, Marker { reached, covered }))
    }

    /// When the results are due that events refused after `revision` bear on.
    fn refused_since(&self, tables: &Tables, view: &View, revision: Revision) -> Result<Vec<Period>> {
        let mut periods = Vec::new();
        for origin in view.branches().filter(|branch| !branch.reads_view()).map(|branch| branch.from) {
            let name = self.pipeline.name_of(origin);
            let is_new = ident("_view").eq(lit(&view.owner)).and(ident("_revision").gt(lit(revision.0.cast_signed())));
            let refused = tables.events(name, Events::TooLate, &Copies::default(), &[Period::ALL])?.filter(is_new)?;
            let times =
                sql::collect(&tables.session, refused.project([ident(&self.corrected.sources[name].event_time)])?)?;
            periods.extend(
                micros(times.column(0))
                    .iter()
                    .map(|&time| view.reach(origin).unwrap_or_default().spread(Period::at(Time(time)))),
            );
        }
        Ok(periods)
    }

    /// The parts of `periods` that may be compared, as a few that do not overlap.
    pub(super) fn clip(&self, view: &View, periods: Vec<Period>) -> Vec<Period> {
        let state = &self.corrected.views[&view.name];
        let comparable = Period::until(
            whole_from(self.pipeline, &self.corrected, view).max(state.starts.unwrap_or(Time::MIN)),
            state.marks.settled,
        );
        coalesce(periods.into_iter().filter_map(|period| period.intersect(comparable?)).collect())
    }
}

pub fn coalesce(mut periods: Vec<Period>) -> Vec<Period> {
    periods.sort_unstable();
    let join_across = |periods: &mut Vec<Period>, gap: Span| {
        periods.dedup_by(|later, earlier| {
            (later.from <= earlier.to + gap).then(|| *earlier = earlier.hull(*later)).is_some()
        });
    };
    join_across(&mut periods, Span(1));
    let mut gaps: Vec<_> = periods.windows(2).map(|pair| pair[1].from - pair[0].to).collect();
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    if let Some(&gap) = gaps.get(MOST_PERIODS - 1) {
        join_across(&mut periods, gap);
    }
    periods
}
