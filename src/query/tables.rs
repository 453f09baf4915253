//! Plans for the tables of sources and views. A view's current rows never need its history ranked:
//! they are its FINAL files and its open rows.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::{Column, JoinType};
use datafusion::execution::context::SessionState;
use datafusion::functions_aggregate::min_max::max;
use datafusion::functions_window::row_number::row_number;
use datafusion::logical_expr::{Expr, ExprFunctionExt, LogicalPlanBuilder, ident, lit};

use super::Resources;
use super::files::{Files, Progress};
use super::inputs::{time_literal, within};
use crate::columns::{self, integers};
use crate::error::Result;
use crate::operator::results::REASONS;
use crate::sql::{self, Function};
use crate::state::schemas::{DUE, KEY, REASON, SourceTables, System, ViewTables};
use crate::state::{Results, Snapshot, Table, TableShape, TimelineShape, ViewState, schemas};
use crate::store::{DataFile, Objects};
use crate::time::{Period, Revision, Time};

pub type Plan = LogicalPlanBuilder;

#[derive(Clone)]
pub struct Tables {
    pub objects: Objects,
    pub snapshot: Arc<Snapshot>,
    pub as_of: Option<Revision>,
    pub resources: Resources,
    pub progress: Arc<Progress>,
    /// For the plans that building a table needs run.
    pub session: Arc<SessionState>,
}

pub(super) fn result_key_column() -> Expr {
    Function::ResultKey.on(KEY.map(ident).into())
}

fn is_after(revision: Revision) -> Expr {
    ident("revision").gt(lit(revision.0.cast_signed()))
}

pub(super) fn of(table: &str, column: &str) -> Expr {
    Expr::Column(Column::new(Some(datafusion::common::TableReference::bare(table)), column))
}

pub(super) fn all_columns(schema: &SchemaRef) -> impl Iterator<Item = Expr> + '_ {
    schema.fields().iter().map(|field| ident(field.name()))
}

/// The one row of each `keys` that has the highest `revision`.
pub(super) fn newest(plan: Plan, keys: &[&str]) -> Result<Plan> {
    let rank = row_number()
        .partition_by(keys.iter().copied().map(ident).collect())
        .order_by(vec![ident("revision").sort(false, false)])
        .build()?;
    Ok(plan.window([rank.alias("_rank")])?.filter(ident("_rank").eq(lit(1u64)))?)
}

impl Tables {
    pub fn new(objects: &Objects, snapshot: Snapshot, resources: &Resources, progress: Arc<Progress>) -> Result<Self> {
        let session = Arc::new(resources.session(resources.memory / 2)?);
        Ok(Self {
            objects: objects.clone(),
            snapshot: Arc::new(snapshot),
            as_of: None,
            resources: resources.clone(),
            progress,
            session,
        })
    }

    /// The files of `table` that may hold a time in `periods`; their rows are not filtered.
    pub fn scan(&self, table: &Table, shape: &TableShape, periods: &[Period]) -> Result<Plan> {
        let (objects, progress) = (self.objects.clone(), self.progress.clone());
        sql::scan(
            "stored",
            Arc::new(Files {
                objects,
                schema: shape.schema.clone(),
                table: table.clone(),
                time: shape.time,
                periods: periods.to_vec(),
                progress,
            }),
        )
    }

    pub(super) fn scan_files(&self, files: Vec<DataFile>, schema: SchemaRef, periods: &[Period]) -> Result<Plan> {
        let mut table = Table::default();
        table.adopt(files);
        self.scan(
            &table,
            &TableShape { folder: String::new(), time: schema.index_of(DUE).ok(), schema, is_reread: false },
            periods,
        )
    }

    /// The rows of `plan` that were there at the revision being read.
    pub(super) fn up_to(&self, plan: Plan, revision: &str) -> Result<Plan> {
        let Some(as_of) = self.as_of else { return Ok(plan) };
        Ok(plan.filter(ident(revision).lt_eq(lit(as_of.0.cast_signed())))?)
    }

    pub fn journal(&self, table: System) -> Result<Plan> {
        let (shape, journal) = (table.shape(), self.snapshot.system.get(&table).cloned().unwrap_or_default());
        let inline = sql::in_memory(shape.schema.clone(), journal.inline_rows(&shape.schema)?)?;
        self.up_to(self.scan(&journal.table, &shape, &[Period::ALL])?.union(inline.build()?)?, "revision")
    }

    pub(super) fn revision_at(&self, time: Time) -> Result<Option<Revision>> {
        let plan = self
            .journal(System::Commits)?
            .filter(ident("clock").lt_eq(time_literal(time)))?
            .aggregate(Vec::<Expr>::new(), [max(ident("revision"))])?;
        let found = sql::collect(&self.session, plan)?;
        Ok(found.column(0).is_valid(0).then(|| Revision(integers(found.column(0))[0].cast_unsigned())))
    }

    /// The current versions in `results` that are due in `periods`.
    pub fn current(&self, results: &Results, tables: &ViewTables, periods: &[Period]) -> Result<Plan> {
        let (rows, removals) = results.open.rows_and_removals();
        let unexpired = || ident(DUE).gt_eq(time_literal(results.open.floor.unwrap_or(Time::MIN)));
        let mut plan = self.scan(&results.finals, &tables.finals, periods)?;
        if !rows.is_empty() {
            let mut open =
                self.scan_files(rows, tables.open.stored_rows(), periods)?.filter(unexpired())?.alias("kept")?;
            if !removals.is_empty() {
                let removals = self
                    .scan_files(removals, tables.open.stored_removals()?, periods)?
                    .filter(unexpired())?
                    .alias("gone")?;
                let cancels = KEY.map(|key| of("gone", key).eq(of("kept", key))).into_iter().chain([of(
                    "gone",
                    TimelineShape::LAYER,
                )
                .gt(of("kept", TimelineShape::LAYER))]);
                open = removals.join_on(open.build()?, JoinType::RightAnti, cancels)?;
            }
            plan = plan.union(open.project(all_columns(&tables.finals.schema))?.build()?)?;
        }
        Ok(plan.filter(within(ident(DUE), periods))?)
    }

    /// Every version in the files that may hold one due in `periods`.
    pub fn versions(&self, view: &ViewState, tables: &ViewTables, periods: &[Period]) -> Result<Plan> {
        let history = self.scan(&view.results.history, &tables.history, periods)?;
        self.up_to(self.scan(&view.results.finals, &tables.finals, periods)?.union(history.build()?)?, "revision")
    }

    /// A view's versions that are current at the revision being read, and due in `periods`.
    pub fn view_rows(&self, name: &str, periods: &[Period]) -> Result<Plan> {
        let view = self.snapshot.views.get(name).cloned().unwrap_or_default();
        let tables = ViewTables::new(name, &view);
        if self.as_of.is_none() {
            return self.current(&view.results, &tables, periods);
        }
        Ok(newest(self.versions(&view, &tables, &[Period::ALL])?, &KEY)?
            .filter(!ident("deleted"))?
            .project(all_columns(&tables.finals.schema))?)
    }

    /// The rows of `<view>_revisions` that are newer than `revision`. Older files are not read.
    pub fn versions_after(&self, name: &str, revision: Revision) -> Result<Plan> {
        let mut view = self.snapshot.views[name].clone();
        for table in [&mut view.results.finals, &mut view.results.history] {
            *table = table.written_after(&self.objects, revision)?;
        }
        Ok(self.of_view(name, &view, "_revisions")?.filter(is_after(revision))?)
    }

    /// The rows of `<view>` that are newer than `revision`, with their `result_key`.
    pub fn current_after(&self, name: &str, revision: Revision) -> Result<Plan> {
        let view = &self.snapshot.views[name];
        let (finals, open) =
            (view.results.finals.written_after(&self.objects, revision)?, view.results.open.written_after(revision));
        let tables = ViewTables::new(name, view);
        let current = self.current(&Results { finals, open, ..Results::default() }, &tables, &[Period::ALL])?;
        Ok(current
            .filter(is_after(revision))?
            .project(all_columns(&tables.current).chain([result_key_column().alias("result_key")]))?)
    }

    /// The table `<view><ending>`.
    pub(super) fn of_view(&self, name: &str, view: &ViewState, ending: &str) -> Result<Plan> {
        let tables = ViewTables::new(name, view);
        let shown = || all_columns(&tables.current);
        Ok(match ending {
            "_revisions" => {
                let reason = Function::Choose(REASONS.map(str::to_owned).into()).on(vec![ident(REASON)]);
                self.versions(view, &tables, &[Period::ALL])?.project(shown().chain([
                    result_key_column().alias("result_key"),
                    ident("deleted"),
                    reason.alias("revision_reason"),
                ]))?
            }
            "_errors" => self.up_to(self.scan(&view.errors, &tables.errors, &[Period::ALL])?, "_revision")?,
            "_unmatched" => self.unmatched(name)?,
            _ => self.view_rows(name, &[Period::ALL])?.project(shown())?,
        })
    }

    /// The table `<source><ending>`.
    pub(super) fn of_source(&self, name: &str, ending: &str) -> Result<Plan> {
        let source = &self.snapshot.sources[name];
        let tables = SourceTables::new(name, source);
        let (table, shape) = match ending {
            "_too_late" => (&source.too_late, tables.too_late),
            "_conflicts" => (&source.conflicts, tables.conflicts),
            "_quarantine" => (&source.quarantine, tables.quarantine),
            _ => (&source.log, tables.log),
        };
        let mut plan = self.up_to(self.scan(table, &shape, &[Period::ALL])?, "_revision")?;
        if let Some(as_of) = self.as_of.filter(|_| ending == "_quarantine") {
            let requeued = self.up_to(self.scan(&source.requeued, &shape, &[Period::ALL])?, "_revision")?;
            plan = plan.union(requeued.filter(ident("_requeued").gt(lit(as_of.0.cast_signed())))?.build()?)?;
        }
        let names = shape.schema.fields().iter().map(|field| field.name());
        Ok(plan.project(names.filter(|name| schemas::shown(name)).map(ident))?)
    }

    /// Gives `each` a plan's rows, as `schema`.
    pub fn stream(
        &self,
        plan: Plan,
        schema: &SchemaRef,
        mut each: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        sql::stream(&self.session, &plan.build()?, |rows| each(columns::retyped(&rows, schema)?))
    }
}
