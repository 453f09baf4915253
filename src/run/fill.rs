//! Fills a new or rebuilt view. All history is replayed through its operator, in bounded steps and
//! with nothing too late; only what then differs from its current rows becomes new versions.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::ident;

use super::views::{self, as_changes};
use super::{Run, whole_from};
use crate::columns::{self, integers, keep, value_bytes};
use crate::error::{Error, Result};
use crate::operator::changes::{Changes, Comparison, Fate};
use crate::operator::results::{Occasion, Stamp, Versions};
use crate::operator::{Advance, Context, Flow};
use crate::pipeline::{Origin, View};
use crate::query::{Copies, Events, Progress, Suspects, Tables};
use crate::spool::Partitioned;
use crate::state::schemas::{SourceTables, ViewTables};
use crate::state::{Columns, Results, ViewState};
use crate::store::{Reader, Transaction};
use crate::time::{Period, Time};

impl Run<'_> {
    pub(super) fn fill(
        &mut self,
        tx: &Transaction,
        view: &View,
        is_rebuild: bool,
        progress: &Arc<Progress>,
    ) -> Result<()> {
        // A hidden step may have listed errors under a new view before the view itself is filled.
        let stored = self.next.views.remove(&view.name).unwrap_or_default();
        let (earlier_errors, before) =
            (stored.errors.clone(), Some(stored).filter(|stored| stored.columns != Columns::default()));
        let marks = view.frontier.marks(&views::watermarks(self.pipeline, &self.next));
        let starts = whole_from(self.pipeline, &self.next, view);
        if starts > Time::MIN && (is_rebuild || before.is_some() || starts > marks.settled) {
            return Err(Error::Usage(format!(
                "view {}: retention has dropped events that its rows before {starts} need, so it cannot be recomputed whole; \
                 under a new name, and with no more lateness than the other views, it starts from there",
                view.owner
            )));
        }
        let columns = Columns::of(&view.schema);
        let mut state = ViewState {
            columns,
            hidden: view.hidden,
            paired: view.join().is_some(),
            starts: starts.known(),
            ..ViewState::default()
        };
        if view.sources.iter().all(|&source| self.next.sources[&self.pipeline.sources[source].name].log.appended == 0)
            && before.is_none()
        {
            self.next.views.insert(view.name.clone(), ViewState { marks, ..state });
            return Ok(());
        }
        tx.flush()?;
        let tables = Tables::new(&tx.objects, self.next.clone(), &self.resources, progress.clone())?;
        let context =
            Context { tx, pipeline: self.pipeline, committed: &tables.snapshot, room: self.batch_bytes() / 2 };
        let mut errors = Vec::new();
        let mut step = |flow: Flow, after, events: &[RecordBatch]| -> Result<()> {
            let outcome = views::maintain(context, view, &mut state, &flow, after, Time::MIN, None)?;
            errors.push(super::side_tables::errors(context, view, &outcome.set_aside, |_| events)?);
            crate::operator::merge(tx, view, &mut state.operator)?;
            tx.flush()
        };
        let mut origins: Vec<_> = view.branches().map(|branch| branch.from).collect();
        origins.sort();
        origins.dedup();
        for origin in origins {
            self.replay(&tables, origin, |changes, events| {
                step([(origin, changes)].into(), Default::default(), events)
            })?;
        }
        step(Flow::new(), marks, &[])?;

        let recomputed = std::mem::take(&mut state.results);
        let written = replace(context, &tables, &view.name, before.as_ref(), &mut state, &recomputed)?;
        state.errors = earlier_errors;
        self.next.views.insert(view.name.clone(), state);
        self.list_errors(tx, view, &errors)?;
        self.summary.count_versions(view, written);
        if let Some(starts) = starts.known().filter(|_| !view.hidden) {
            self.summary
                .notices
                .push(format!("{}: it starts at {starts}, since retention has dropped earlier events", view.name));
        }
        Ok(())
    }

    /// Gives `each` all of an origin's rows, a batch at a time; for a source, with the events as the log has them.
    fn replay(
        &self,
        tables: &Tables,
        origin: Origin,
        mut each: impl FnMut(Changes, &[RecordBatch]) -> Result<()>,
    ) -> Result<()> {
        let name = self.pipeline.name_of(origin);
        let (plan, schema) = match origin {
            Origin::Source(_) => {
                let events = tables.events(
                    name,
                    Events::Firsts,
                    &Copies::find(tables, name, Suspects::Within(&[Period::ALL]))?,
                    &[Period::ALL],
                )?;
                (events, SourceTables::new(name, &self.next.sources[name]).log.schema)
            }
            Origin::View(_) => {
                let schema = ViewTables::new(name, &self.next.views[name]).rows;
                (
                    tables
                        .view_rows(name, &[Period::ALL])?
                        .project(schema.fields().iter().map(|field| ident(field.name())))?,
                    schema,
                )
            }
        };
        let mut give = |rows: Vec<RecordBatch>| match origin {
            Origin::Source(source) => each(as_changes(&self.pipeline.sources[source], &rows)?, &rows),
            Origin::View(_) => each(Changes::of(Vec::new(), rows), &[]),
        };
        let (mut pending, mut bytes) = (Vec::new(), 0);
        tables.stream(plan, &schema, |rows| {
            bytes += value_bytes(&rows);
            pending.push(rows);
            if bytes < self.batch_bytes() / 2 { Ok(()) } else { give((std::mem::take(&mut pending), bytes = 0).0) }
        })?;
        give(pending)
    }
}

/// The old stored columns under their new names. A column was renamed if a new one of its type took its place.
fn renamed(old: &ViewTables, new: &ViewTables) -> SchemaRef {
    let (before, after) = (&old.finals.schema, &new.finals.schema);
    columns::schema(columns::names_and_types(before).enumerate().map(|(at, (name, kind))| {
        let successor = after.fields()[..new.open.key].get(at).filter(|field| {
            *field.data_type() == kind && before.index_of(field.name()).is_err() && after.index_of(&name).is_err()
        });
        (successor.map_or(name, |field| field.name().clone()), kind)
    }))
}

/// Gives `state` the rows of `recomputed`, keeping the version of each that was current `before`.
fn replace(
    context: Context<'_>,
    tables: &Tables,
    name: &str,
    before: Option<&ViewState>,
    state: &mut ViewState,
    recomputed: &Results,
) -> Result<usize> {
    let (tx, shapes) = (context.tx, ViewTables::new(name, state));
    let (key, schema) = (shapes.open.key, &shapes.finals.schema);
    let old_bytes = before.map_or(Ok(0), |before| before.results.current_bytes(&tx.objects, &[Period::ALL]))?;
    let bytes = 3 * old_bytes.max(recomputed.current_bytes(&tx.objects, &[Period::ALL])?);
    let (old, new) = (Partitioned::new(bytes, context.room), Partitioned::new(bytes, context.room));
    let deal = |parts: &Partitioned, rows: RecordBatch| {
        parts.push(&rows, integers(rows.column(key + 1)).iter().map(|low| low.cast_unsigned()))
    };
    let kept = [Period { from: state.starts.unwrap_or(Time::MIN), to: Time::MAX }];
    tables.stream(tables.current(recomputed, &shapes, &kept)?, schema, |rows| deal(&new, rows))?;
    if let Some(before) = before {
        let old_shapes = ViewTables::new(name, before);
        let current = tables.current(&before.results, &old_shapes, &[Period::ALL])?;
        let (old_schema, new_names) = (&old_shapes.finals.schema, renamed(&old_shapes, &shapes));
        let carried =
            |rows: &RecordBatch| columns::conform(&columns::batch(&new_names, rows.columns().to_vec())?, schema);
        tables.stream(current, old_schema, |rows| deal(&old, carried(&rows)?))?;
        state.results.history = before.results.history.clone();
        // A query reads every file as the newest columns, and must never meet one that will not cast.
        if before.columns != state.columns {
            state.results.history.edit(tx, &shapes.history.folder, Period::ALL, |file| {
                shapes.history.write(
                    tx,
                    &Reader::open(&tx.objects, file)?
                        .rows(old_schema)?
                        .iter()
                        .map(carried)
                        .collect::<Result<Vec<_>>>()?,
                )
            })?;
        }
    }

    let occasion = Occasion::Batch(Advance { before: Default::default(), after: state.marks });
    let mut versions = Versions::new(Stamp { tx, tables: &shapes, occasion }, &mut state.results);
    for (old, new) in old.0.into_iter().zip(new.0) {
        let mut comparison = Comparison::new(columns::concat(schema, &old.load()?)?, key, 0.0);
        for rows in new.batches()? {
            let rows = rows?;
            let met = comparison.meet(&rows)?;
            let is_same = |row: usize| met[row].is_some_and(|(_, same)| same);
            let stamps = columns::take(
                &comparison.old,
                met.iter().flatten().filter(|(_, same)| *same).map(|(old, _)| *old).collect::<Vec<_>>(),
            )?;
            let width = shapes.rows.fields().len();
            versions.carry(&columns::batch(
                schema,
                [&keep(&rows, is_same)?.columns()[..width], &stamps.columns()[width..]].concat(),
            )?)?;
            versions.add(&keep(&rows, |row| !is_same(row))?, |_| false)?;
        }
        versions.retire(&comparison.old_rows(|fate| fate != Fate::Unchanged)?)?;
        versions.delete(&comparison.old_rows(|fate| fate == Fate::Deleted)?)?;
    }
    versions.finish()
}
