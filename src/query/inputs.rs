//! A view's inputs as batch plans: the event logs and other views' current rows, put through the
//! view's own steps. Rows get the same keys as they do in streaming.

use arrow::datatypes::DataType;
use datafusion::common::{JoinType, ScalarValue};
use datafusion::functions::string::expr_fn::concat_ws;
use datafusion::logical_expr::{Expr, cast, ident, lit};

use super::tables::{Plan, of};
use super::{Copies, Suspects, Tables};
use crate::columns::{TEXT, positional};
use crate::error::Result;
use crate::operator::changes::state;
use crate::pipeline::{Branch, Origin, Pipeline, View};
use crate::sql::{self, Function, at};
use crate::state::Snapshot;
use crate::state::schemas::{DUE, KEY, SEQUENCE, SIDES, STATE, SourceTables};
use crate::time::{Period, Time};

pub fn time_literal(time: Time) -> Expr {
    lit(ScalarValue::TimestampMicrosecond(Some(time.0), Some("UTC".into())))
}

/// Whether `time` is in one of `periods`.
pub fn within(time: Expr, periods: &[Period]) -> Expr {
    let each = periods.iter().map(|period| {
        let from = (period.from != Time::MIN).then(|| time.clone().gt_eq(time_literal(period.from)));
        let to = (period.to != Time::MAX).then(|| time.clone().lt_eq(time_literal(period.to)));
        from.into_iter().chain(to).reduce(Expr::and).unwrap_or(lit(true))
    });
    each.reduce(Expr::or).unwrap_or(lit(false))
}

/// Which of a source's events to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Events {
    /// The first with each key.
    Firsts,
    Copies,
    /// The firsts that some view refused.
    TooLate,
}

impl Tables {
    /// The events in `periods`: the columns of the log, by name.
    pub fn events(&self, source: &str, which: Events, copies: &Copies, periods: &[Period]) -> Result<Plan> {
        let state = &self.snapshot.sources[source];
        let tables = SourceTables::new(source, state);
        let plan = if which == Events::TooLate {
            self.scan(&state.too_late, &tables.too_late, periods)?
        } else {
            self.scan(&state.log, &tables.log, periods)?
        };
        let is_wanted = if which == Events::Copies { copies.test() } else { !copies.test() };
        self.up_to(plan.filter(within(ident(&state.event_time), periods).and(is_wanted))?, "_revision")
    }

    /// The rows that reach an operator by `branch`, from the origin's `rows`, with `more` after their metadata.
    pub fn through(&self, pipeline: &Pipeline, branch: &Branch, rows: Plan, more: Vec<Expr>) -> Result<Plan> {
        let metadata = match branch.from {
            Origin::Source(source) => {
                let source = &pipeline.sources[source];
                [lit(0i64), ident(SEQUENCE), ident(&source.columns[source.time].name), lit(state::FINAL)]
            }
            Origin::View(_) => [KEY[0], KEY[1], DUE, STATE].map(ident),
        };
        let values = branch.columns.iter().map(|&column| ident(pipeline.schema_of(branch.from).field(column).name()));
        branch.steps.plan(sql::project(rows, values.chain(metadata).chain(more))?, self.snapshot.seed)
    }

    /// `<view>_unmatched`. It is worked out from the view's own pairs, so no event is ever in both.
    pub(super) fn unmatched(&self, owner: &str) -> Result<Plan> {
        if let Some((last, text)) =
            self.snapshot.views[owner].dropped.clone().filter(|(_, text)| *text != self.snapshot.pipeline)
        {
            let snapshot = Snapshot { pipeline: text, ..Snapshot::clone(&self.snapshot) }.into();
            return Self { snapshot, as_of: Some(self.as_of.unwrap_or(last).min(last)), ..self.clone() }
                .unmatched(owner);
        }
        let pipeline = Pipeline::stored_in(&self.snapshot)?;
        let watermarks = self.watermarks()?;
        let watermarks: Vec<_> =
            pipeline.sources.iter().map(|source| watermarks.get(&source.name).copied().unwrap_or(Time::MIN)).collect();
        let mut parts = Vec::new();
        for view in pipeline.views.iter().filter(|view| view.owner == owner && view.join().is_some()) {
            for (side, input) in view.inputs.iter().enumerate() {
                for branch in &input.branches {
                    parts.push(self.unmatched_of(
                        &pipeline,
                        view,
                        side,
                        branch,
                        view.frontier.marks(&watermarks).closed,
                    )?);
                }
            }
        }
        let first = parts.pop().ok_or_else(|| {
            crate::error::Error::Usage(format!("{owner} has no join, so it has no {owner}_unmatched"))
        })?;
        parts.into_iter().try_fold(first, |all, part| Ok(all.union(part.build()?)?))
    }

    fn unmatched_of(
        &self,
        pipeline: &Pipeline,
        view: &View,
        side: usize,
        branch: &Branch,
        closed: Time,
    ) -> Result<Plan> {
        let (name, input) = (pipeline.name_of(branch.from), &view.inputs[side]);
        let null = |kind: DataType| cast(lit(ScalarValue::Null), kind);
        let (rows, more) = match branch.from {
            Origin::Source(_) => {
                let key: Vec<_> =
                    self.snapshot.sources[name].key.iter().map(|column| cast(ident(column), TEXT)).collect();
                let key = if key.is_empty() { null(TEXT) } else { cast(concat_ws(lit(","), key), TEXT) };
                (
                    self.events(
                        name,
                        Events::Firsts,
                        &Copies::find(self, name, Suspects::Within(&[Period::ALL]))?,
                        &[Period::ALL],
                    )?,
                    vec![key, ident("_file"), ident("_row")],
                )
            }
            Origin::View(_) => (
                self.view_rows(name, &[Period::ALL])?,
                vec![super::tables::result_key_column(), null(TEXT), null(DataType::Int64)],
            ),
        };
        let (key, wait) = (input.types.len(), view.join().map(|join| join.wait(side)).unwrap_or_default());
        let starts = self.snapshot.views[&view.name].starts.unwrap_or(Time::MIN);
        let overdue = self
            .through(pipeline, branch, rows, more)?
            .filter(within(at(input.time), Period::until(starts - wait, closed - wait).as_slice()))?
            .alias("event")?;
        let paired = self
            .view_rows(&view.name, &[Period::ALL])?
            .filter(ident(SIDES[1 - side]).is_not_null())?
            .project([ident(SIDES[side])])?
            .alias("pair")?;
        let column = |position: usize| of("event", &positional(position));
        let plan = paired.join_on(
            overdue.build()?,
            JoinType::RightAnti,
            [of("pair", SIDES[side]).eq(row_id(column(key), column(key + 1)))],
        )?;
        let shown = [
            (lit(name), "source"),
            (column(key + 4), "key"),
            (column(input.time), "time"),
            (column(key + 5), "_file"),
            (column(key + 6), "_row"),
        ];
        Ok(plan.project(shown.map(|(value, name)| value.alias(name)))?)
    }
}

/// What a join's results know an input row by, from the halves of its key.
pub fn row_id(high: Expr, low: Expr) -> Expr {
    Function::RowId.on(vec![high, low])
}
