//! A commit's bounded share of housekeeping: it forgets ids and drops events that nothing can need any
//! more, and merges state and small files. It comes last, to reuse the batch's memory.

use rayon::prelude::*;

use super::Run;
use crate::error::Result;
use crate::operator;
use crate::pipeline::{Origin, Pipeline, View};
use crate::state::schemas::{SourceTables, ViewTables};
use crate::state::{Head, Snapshot};
use crate::store::Transaction;
use crate::time::{Period, Span, Time};

impl Run<'_> {
    pub(super) fn keep_up(&mut self, tx: &Transaction) -> Result<()> {
        let pipeline = self.pipeline;
        for (index, source) in pipeline.sources.iter().enumerate() {
            let (origin, span) = (Origin::Source(index), pipeline.acceptance(index));
            let watermark = self.next.sources[&source.name].watermark.unwrap_or(Time::MIN);
            let readers = || pipeline.readers(index).map(|(view, _)| (view, self.next.views[&view.name].marks.settled));
            let refused_before =
                readers().map(|(view, settled)| view.refuses_before(origin, settled)).min().unwrap_or(watermark - span);
            let needed_from = readers()
                .map(|(view, settled)| settled + view.depends_on(origin).least)
                .fold(refused_before, Time::min);

            let state = self.next.sources.entry(source.name.clone()).or_default();
            let forgot = state.ids.expire(|newest, arrived| match source.dedup_horizon {
                Some(horizon) => newest + horizon < watermark,
                None => newest < refused_before && arrived + span < tx.clock,
            });
            state.unchecked_from = state.unchecked_from.or(forgot.then_some(state.log.appended));

            if let Some(expired) =
                source.retention.and_then(|retention| Period::until(Time::MIN, needed_from.min(watermark - retention)))
            {
                let cut = std::sync::Mutex::new(state.cut);
                state.log.edit(tx, &SourceTables::new(&source.name, state).log.folder, expired, |file| {
                    let goes = expired.contains(file.times.to) && !tx.has_written(file);
                    cut.lock().into_iter().filter(|_| goes).for_each(|mut cut| *cut = cut.max(Some(file.times.to)));
                    Ok(if goes { Vec::new() } else { vec![file.clone()] })
                })?;
                state.cut = cut.into_inner().unwrap_or(state.cut);
            }
        }
        merge_indexes(tx, pipeline, &mut self.next)?;
        tidy(tx, pipeline, &mut self.next).map(drop)
    }
}

/// Does the merge work that new rows have paid for.
fn merge_indexes(tx: &Transaction, pipeline: &Pipeline, snapshot: &mut Snapshot) -> Result<()> {
    let of_sources = || {
        snapshot.sources.par_iter_mut().try_for_each(|(name, state)| {
            let Ok(source) = pipeline.source_named(name) else { return Ok(()) };
            let lifetime = pipeline.sources[source].dedup_horizon.unwrap_or(pipeline.acceptance(source));
            state.ids.merge(tx, &operator::dedup::shape(name, lifetime))?;
            state.ledger.merge(tx, &SourceTables::new(name, state).ledger)
        })
    };
    let of_views = || {
        snapshot.views.par_iter_mut().try_for_each(|(name, state)| {
            let view = pipeline.views.iter().find(|view| view.name == *name);
            view.map_or(Ok(()), |view| operator::merge(tx, view, &mut state.operator))
        })
    };
    let (sources, views) = rayon::join(of_sources, of_views);
    sources.and(views)
}

/// One step for each table. Says whether any had something to do.
fn tidy(tx: &Transaction, pipeline: &Pipeline, snapshot: &mut Snapshot) -> Result<bool> {
    let mut tables = Vec::new();
    for (name, source) in &mut snapshot.sources {
        let (shapes, retention) = (
            SourceTables::new(name, source),
            pipeline.sources.iter().find(|source| source.name == *name).and_then(|source| source.retention),
        );
        tables.push((&mut source.log, shapes.log, retention));
        tables.extend([
            (&mut source.too_late, shapes.too_late, None),
            (&mut source.conflicts, shapes.conflicts, None),
            (&mut source.quarantine, shapes.quarantine, None),
        ]);
    }
    for (name, view) in &mut snapshot.views {
        let shapes = ViewTables::new(name, view);
        tables.extend([
            (&mut view.results.finals, shapes.finals, None),
            (&mut view.results.history, shapes.history, None),
            (&mut view.errors, shapes.errors, None),
        ]);
    }
    tables
        .into_par_iter()
        .map(|(table, shape, retention)| table.tidy(tx, &shape, retention))
        .try_reduce(|| false, |one, other| Ok(one || other))
}

/// Merges small files until none is worth it.
pub fn tidy_fully(head: &mut Head, clock: Time) -> Result<()> {
    let pipeline = Pipeline::stored_in(&head.snapshot)?;
    loop {
        let (tx, mut next) = (head.begin(clock), head.snapshot.clone());
        if !tidy(&tx, &pipeline, &mut next)? {
            return Ok(());
        }
        head.commit(tx, next, "vacuum")?;
    }
}

/// The rows of `view` that are due from this time on can be recomputed: retention has cut nothing that they need.
pub fn whole_from(pipeline: &Pipeline, snapshot: &Snapshot, view: &View) -> Time {
    let each = view.branches().filter_map(|branch| {
        let name = pipeline.name_of(branch.from);
        let first_whole = if branch.reads_view() {
            snapshot.views.get(name)?.starts?
        } else {
            snapshot.sources.get(name)?.cut? + Span(1)
        };
        Some(first_whole - view.depends_on(branch.from).least)
    });
    each.max().unwrap_or(Time::MIN)
}
