//! Checks the rows that streaming can no longer change against a batch recomputation, and corrects
//! them. Views go in dependency order, each recomputed from its inputs as they then stand, and all
//! corrections land in one commit.

mod decide;
mod difference;
mod range;
mod recompute;

use std::collections::HashMap;
use std::sync::Arc;

pub use decide::Limit;
pub use difference::{Difference, Reconciliation};

use self::recompute::{Found, Recomputation};
use crate::error::{Error, Result};
use crate::operator::changes::Kind;
use crate::operator::results::Occasion;
use crate::operator::{Context, Flow};
use crate::pipeline::{Origin, Pipeline, View};
use crate::query::{Copies, Progress, Resources, Suspects, Tables};
use crate::run::{side_tables, views};
use crate::state::schemas::System;
use crate::state::{Head, Snapshot};
use crate::store::{Objects, Transaction};
use crate::time::{Clock, Period, Revision, Time};

/// How often a reconcile that lost a commit to a run starts again on top of it.
const ATTEMPTS: usize = 20;

/// Which rows to compare.
#[derive(Clone, Debug, Default)]
pub enum Range {
    /// What became final, or gained too-late events, since reconcile last left no difference.
    #[default]
    Pending,
    /// The rows of events from the first time up to, but without, the second.
    Between(Option<Time>, Option<Time>),
    /// Every row.
    All,
    /// Only these recorded differences, which are applied unless their rows have changed since.
    Approve(Vec<String>),
}

/// How to reconcile. The default compares what is new and changes no result.
#[derive(Clone, Debug, Default)]
pub struct ReconcileOptions {
    /// One view, with those that it reads and what their corrections change; else all.
    pub view: Option<String>,
    /// Which rows to compare.
    pub range: Range,
    /// Whether to commit the corrections.
    pub apply: bool,
    /// A difference larger than any of these waits for approval.
    pub limits: Vec<Limit>,
    /// Who decided, for `system.reconciliations`.
    pub by: Option<String>,
    /// Why, for `system.reconciliations`.
    pub note: Option<String>,
    /// The processing time.
    pub clock: Clock,
    /// Updated as files are read.
    pub progress: Arc<Progress>,
}

/// What a lost attempt found. Runs do not change final rows, so it holds until they are rewritten.
#[derive(Default)]
struct Memory {
    rewritten: Revision,
    copies: HashMap<String, Copies>,
    /// For each view: its differences, and up to where and as of which revision they were sought.
    found: HashMap<String, (Found, Time, Revision)>,
}

pub fn reconcile(objects: &Objects, options: &ReconcileOptions, resources: &Resources) -> Result<Reconciliation> {
    let (mut remembered, mut attempts) = (Memory::default(), 1);
    loop {
        let mut head = Head::load_existing(objects)?;
        if remembered.rewritten != head.snapshot.rewritten {
            remembered = Memory { rewritten: head.snapshot.rewritten, ..Memory::default() };
        }
        match attempt(&mut head, options, resources, &mut remembered).map_err(|error| head.explain(error)) {
            Err(Error::LostRace(_)) if attempts < ATTEMPTS => attempts += 1,
            outcome => return outcome,
        }
    }
}

struct Attempt<'a> {
    options: &'a ReconcileOptions,
    pipeline: &'a Pipeline,
    tx: &'a Transaction,
    resources: &'a Resources,
    committed: &'a Snapshot,
    /// The store with the corrections made so far.
    corrected: Snapshot,
    flow: Flow,
    report: Reconciliation,
}

fn attempt(
    head: &mut Head,
    options: &ReconcileOptions,
    resources: &Resources,
    remembered: &mut Memory,
) -> Result<Reconciliation> {
    let (pipeline, clock) = (Pipeline::stored_in(&head.snapshot)?, options.clock.now());
    options.view.iter().try_for_each(|name| pipeline.view_named(name).map(drop))?;
    options.limits.iter().try_for_each(|limit| limit.check(&pipeline))?;
    let mut tx = head.begin(clock);
    let mut attempt = Attempt {
        options,
        pipeline: &pipeline,
        tx: &tx,
        resources,
        committed: &head.snapshot,
        corrected: head.snapshot.clone(),
        flow: Flow::new(),
        report: Reconciliation::default(),
    };
    let approved = attempt.approved()?;
    let mut markers = Vec::new();
    for (index, view) in pipeline.views.iter().enumerate() {
        markers.push(attempt.view(index, view, &approved, remembered)?);
    }
    let Attempt { corrected, mut report, .. } = attempt;
    if let Range::Approve(ids) = &options.range
        && let Some(id) = ids.iter().find(|id| !report.differences.iter().any(|difference| difference.id == **id))
    {
        return Err(Error::Usage(format!(
            "the row of difference {id} has changed since it was found; run reconcile again, and approve what it finds now"
        )));
    }

    // Without --apply the corrections were made only so that views downstream could show theirs.
    let applies = options.applies();
    let mut next = if applies { corrected } else { head.snapshot.clone() };
    if !applies {
        tx = head.begin(clock);
    }
    for (view, marker) in pipeline.views.iter().zip(markers) {
        marker.update(next.views.entry(view.name.clone()).or_default(), &view.name, &report.differences);
    }
    let rows = report.rows(tx.revision, clock, options)?;
    next.journal(System::Reconciliations).table.append(&tx, &System::Reconciliations.shape(), &rows)?;
    report.differences.iter().for_each(|difference| {
        *next.differences.entry(difference.view.clone()).or_default().entry(difference.status.into()).or_default() += 1
    });
    if applies && report.differences.iter().any(Difference::is_applied) {
        next.rewritten = tx.revision;
    }
    if next != head.snapshot {
        report.revision = Some(tx.revision);
        head.commit(tx, next, "reconcile")?;
    }
    head.catch_up()?;
    Ok(report)
}

impl ReconcileOptions {
    fn applies(&self) -> bool {
        self.apply || matches!(self.range, Range::Approve(_))
    }
}

impl Attempt<'_> {
    fn tables(&self) -> Result<Tables> {
        self.tx.flush()?;
        Tables::new(&self.tx.objects, self.corrected.clone(), self.resources, self.options.progress.clone())
    }

    /// Follows the corrections of a view's inputs, then finds and makes its own.
    fn view(
        &mut self,
        index: usize,
        view: &View,
        approved: &[(String, Time)],
        remembered: &mut Memory,
    ) -> Result<range::Marker> {
        let context = Context {
            tx: self.tx,
            pipeline: self.pipeline,
            committed: self.committed,
            room: self.resources.memory / 12,
        };
        let state = self.corrected.views.entry(view.name.clone()).or_default();
        let (marks, floor) = (state.marks, state.results.open.floor.unwrap_or(Time::MIN));
        let followed = views::maintain(context, view, state, &self.flow, marks, floor, Some(Occasion::Reconcile))?;
        let errors = side_tables::errors(context, view, &followed.set_aside, |_| &[])?;
        self.report.notices.extend(side_tables::list_errors(
            self.tx,
            self.corrected.views.entry(view.owner.clone()).or_default(),
            view,
            &[errors],
        )?);

        let tables = self.tables()?;
        let (asked, mut marker) = self.asked(&tables, view, approved)?;
        let mut periods = self.clip(view, [asked, self.disturbed(view)?].concat());
        let mut found = Found::default();
        if let Some((earlier, settled, revision)) = remembered.found.remove(&view.name) {
            // Only a view over views can have missed something: rows that became final before a correction reached them.
            let since =
                Period::until(settled, marks.settled).filter(|_| view.branches().any(|branch| branch.reads_view()));
            periods = periods.into_iter().filter_map(|period| period.intersect(since?)).collect();
            marker.reached = marker.reached.map(|_| (settled, revision));
            found = earlier;
        }
        if !periods.is_empty() {
            for origin in view.branches().filter(|branch| !branch.reads_view()).map(|branch| branch.from) {
                let name = self.pipeline.name_of(origin);
                if remembered.copies.get(name).is_none_or(|copies| copies.is_partial) {
                    let read = recompute::feeding(view, origin, &recompute::widened(view, &periods));
                    let suspects =
                        if matches!(self.options.range, Range::All) { Suspects::All } else { Suspects::Within(&read) };
                    remembered.copies.insert(name.to_owned(), Copies::find(&tables, name, suspects)?);
                }
            }
            let recomputation =
                Recomputation { tables: &tables, pipeline: self.pipeline, view, copies: &remembered.copies };
            found.extend(recomputation.compare(&periods)?);
            recomputation.describe_events(&periods, &mut self.report)?;
        }
        let (settled, revision) = marker.reached.unwrap_or((marks.settled, self.corrected.revision));
        remembered.found.insert(view.name.clone(), (found.clone(), settled, revision));

        let is_asked_for = approved.iter().any(|(name, _)| *name == view.name);
        let (corrections, differences) = decide::decide(self.pipeline, view, found, self.options, is_asked_for)?;
        self.report.differences.extend(differences);
        if self.options.applies() || views::is_read_after(self.pipeline, index, Origin::View(index)) {
            let state = self.corrected.views.entry(view.name.clone()).or_default();
            followed.changes.extend(&views::publish(context, view, state, corrections, Occasion::Reconcile)?.0)?;
        }
        self.flow.insert(Origin::View(index), followed.changes);
        Ok(marker)
    }

    /// When the results that the corrections of `view`'s inputs bear on are due.
    fn disturbed(&self, view: &View) -> Result<Vec<Period>> {
        let mut periods = Vec::new();
        for (origin, changes) in view.branches().filter_map(|branch| self.flow.get_key_value(&branch.from)) {
            let (due, affects) =
                (self.pipeline.schema_of(*origin).fields().len() + 2, view.depends_on(*origin).reversed());
            for rows in changes.rows(Kind::Removed).batches()?.chain(changes.rows(Kind::Added).batches()?) {
                periods.extend(
                    crate::columns::micros(rows?.column(due))
                        .iter()
                        .map(|&time| affects.spread(Period::at(Time(time)))),
                );
            }
        }
        Ok(periods)
    }
}
