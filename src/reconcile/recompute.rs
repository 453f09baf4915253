//! The independent check: a view's rows as DataFusion's own aggregates and joins give them, with no
//! lateness limit, set against its current rows. It uses no operator and no state. A join's sides,
//! and the two results, are dealt by hash into parts that fit in memory.

use std::collections::HashMap;

use arrow::array::{Array, RecordBatch};
use datafusion::common::{JoinType, ScalarValue};
use datafusion::functions::core::expr_fn::{greatest, least};
use datafusion::functions_aggregate::count::count;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder as Plan, ident, lit};
use hashbrown::HashSet;

use super::Reconciliation;
use super::range::coalesce;
use crate::columns::{self, integers, keep, micros, positional, positional_schema};
use crate::error::Result;
use crate::hash::{Hashes, row_ids};
use crate::operator::changes::{Comparison, Fate, state};
use crate::pipeline::{Join, Offsets, Operator, Origin, Pipeline, View, Window};
use crate::query::{Copies, Events, Tables, row_id, within};
use crate::spool::Partitioned;
use crate::sql::{self, Function, Half, at, row_hash};
use crate::state::schemas::{ViewTables, row_metadata};
use crate::time::{Period, Span, Time};

/// Floats are summed in another order here, and may round differently.
const FLOAT_TOLERANCE: f64 = 1e-9;
/// Rows in memory, for each byte of Parquet.
const EXPANSION: u64 = 3;

/// The rows of a view that differ.
#[derive(Clone, Default)]
pub struct Found {
    pub streamed: Vec<RecordBatch>,
    pub recomputed: Vec<RecordBatch>,
    /// The periods that were asked for. A join's rows may lie beyond them.
    pub periods: Vec<Period>,
    /// For each input, the ids of the rows or groups that too-late events, and that copies, feed.
    pub too_late: [HashSet<i64>; 2],
    pub copies: [HashSet<i64>; 2],
}

impl Found {
    pub fn extend(&mut self, other: Self) {
        self.streamed.extend(other.streamed);
        self.recomputed.extend(other.recomputed);
        self.periods.extend(other.periods);
        let theirs = other.too_late.into_iter().chain(other.copies);
        self.too_late.iter_mut().chain(&mut self.copies).zip(theirs).for_each(|(ours, theirs)| ours.extend(theirs));
    }
}

pub struct Recomputation<'a> {
    pub tables: &'a Tables,
    pub pipeline: &'a Pipeline,
    pub view: &'a View,
    pub copies: &'a HashMap<String, Copies>,
}

fn shifted(time: Expr, by: Span) -> Expr {
    Function::Shift(by).on(vec![time])
}

/// An unmatched row and the pair that replaces it are corrected together, wherever each is due.
pub fn widened(view: &View, asked: &[Period]) -> Vec<Period> {
    let around = Offsets::new(-view.entanglement(), view.entanglement());
    coalesce(asked.iter().map(|period| around.spread(*period)).collect())
}

/// When the rows of `origin` are due that bear on results due in `periods`.
pub fn feeding(view: &View, origin: Origin, periods: &[Period]) -> Vec<Period> {
    coalesce(periods.iter().map(|period| view.depends_on(origin).spread(*period)).collect())
}

impl Recomputation<'_> {
    fn seed(&self) -> u64 {
        self.tables.snapshot.seed
    }

    /// One input's rows, as far as they bear on `periods`. `None` if it has none of the kind.
    fn input(&self, side: usize, which: Events, periods: &[Period]) -> Result<Option<Plan>> {
        let mut all: Option<Plan> = None;
        for branch in
            self.view.inputs[side].branches.iter().filter(|branch| which == Events::Firsts || !branch.reads_view())
        {
            let (name, periods) = (self.pipeline.name_of(branch.from), feeding(self.view, branch.from, periods));
            let rows = match branch.from {
                Origin::View(_) => self.tables.view_rows(name, &periods)?,
                Origin::Source(_) if which == Events::TooLate => self
                    .tables
                    .events(name, which, &self.copies[name], &periods)?
                    .filter(ident("_view").eq(lit(&self.view.owner)))?,
                Origin::Source(_) => self.tables.events(name, which, &self.copies[name], &periods)?,
            };
            let rows = self.tables.through(self.pipeline, branch, rows, Vec::new())?;
            all = Some(if let Some(all) = all { all.union(rows.build()?)? } else { rows });
        }
        Ok(all)
    }

    /// About the bytes in memory of the inputs that bear on `periods`.
    fn input_bytes(&self, periods: &[Period]) -> Result<u64> {
        let (objects, snapshot) = (&self.tables.objects, &self.tables.snapshot);
        let each = self.view.branches().map(|branch| {
            let (name, periods) = (self.pipeline.name_of(branch.from), feeding(self.view, branch.from, periods));
            if branch.reads_view() {
                snapshot.views[name].results.current_bytes(objects, &periods)
            } else {
                snapshot.sources[name].log.bytes(objects, &periods)
            }
        });
        Ok(EXPANSION * each.sum::<Result<u64>>()?)
    }

    pub fn compare(&self, asked: &[Period]) -> Result<Found> {
        let (view, tables) = (self.view, self.tables);
        let state = &tables.snapshot.views[&view.name];
        let periods = widened(view, asked);
        let (schema, key) = (ViewTables::new(&view.name, state).rows, view.schema.fields().len());
        let streamed_bytes = EXPANSION * state.results.current_bytes(&tables.objects, &periods)?;
        let [streamed, recomputed] = [(); 2].map(|()| Partitioned::new(streamed_bytes, tables.resources.memory / 8));
        let deal = |parts: &Partitioned, rows: RecordBatch| {
            let due = micros(rows.column(key + 2));
            let is_pair =
                |row: usize| state.paired && rows.column(key + 4).is_valid(row) && rows.column(key + 5).is_valid(row);
            let rows = keep(&rows, |row| Time(due[row]) < state.marks.settled || is_pair(row))?;
            parts.push(&rows, integers(rows.column(key + 1)).iter().map(|low| low.cast_unsigned()))
        };
        let current =
            tables.view_rows(&view.name, &periods)?.project(schema.fields().iter().map(|field| ident(field.name())))?;
        tables.stream(current, &schema, |rows| deal(&streamed, rows))?;
        self.recompute(&periods, &mut |plan| {
            let results = view.finish.plan(plan, self.seed())?.filter(within(at(key + 2), &periods))?;
            tables.stream(results, &schema, |rows| deal(&recomputed, rows))
        })?;

        let mut found = Found { periods: asked.to_vec(), ..Found::default() };
        for (streamed, recomputed) in streamed.0.into_iter().zip(recomputed.0) {
            let mut comparison = Comparison::new(columns::concat(&schema, &streamed.load()?)?, key, FLOAT_TOLERANCE);
            for rows in recomputed.batches()? {
                let rows = rows?;
                let met = comparison.meet(&rows)?;
                found.recomputed.push(columns::compacted(&keep(&rows, |row| met[row].is_none_or(|(_, same)| !same))?)?);
            }
            found.streamed.push(columns::compacted(&comparison.old_rows(|fate| fate != Fate::Unchanged)?)?);
        }
        for side in (0..view.inputs.len())
            .filter(|_| columns::row_count(&found.streamed) + columns::row_count(&found.recomputed) > 0)
        {
            (found.too_late[side], found.copies[side]) =
                (self.fed_by(side, Events::TooLate, &periods)?, self.fed_by(side, Events::Copies, &periods)?);
        }
        Ok(found)
    }

    /// Gives `each` plans that together hold the operator's rows.
    fn recompute(&self, periods: &[Period], each: &mut dyn FnMut(Plan) -> Result<()>) -> Result<()> {
        let input = |side: usize| self.input(side, Events::Firsts, periods);
        match &self.view.operator {
            Operator::Map => input(0)?.map_or(Ok(()), each),
            Operator::Window(window) => input(0)?.map_or(Ok(()), |rows| each(self.aggregate(window, rows, periods)?)),
            // A cluster's join spills. DataFusion's here does not, so it is given a part at a time.
            Operator::Join(join) if self.tables.resources.cluster.is_some() => {
                input(0)?.zip(input(1)?).map_or(Ok(()), |(left, right)| each(self.join(join, left, right)?))
            }
            Operator::Join(join) => {
                let bytes = self.input_bytes(periods)?;
                let sides = [(); 2].map(|()| Partitioned::new(bytes, self.tables.resources.memory / 6));
                let schemas = [0, 1].map(|side| {
                    positional_schema(
                        self.view.inputs[side]
                            .types
                            .iter()
                            .cloned()
                            .chain(row_metadata(false).into_iter().map(|(_, kind)| kind)),
                    )
                });
                for side in 0..2 {
                    input(side)?.map_or(Ok(()), |plan| {
                        self.tables.stream(plan, &schemas[side], |rows| {
                            let keys: Vec<_> = join.keys[side].iter().map(|&key| rows.column(key).clone()).collect();
                            sides[side].push(&rows, Hashes::of(&keys, self.seed())?.low.into_iter())
                        })
                    })?;
                }
                let [left, right] = sides;
                left.0.into_iter().zip(right.0).try_for_each(|(left, right)| {
                    each(self.join(
                        join,
                        sql::in_memory(schemas[0].clone(), left.load()?)?,
                        sql::in_memory(schemas[1].clone(), right.load()?)?,
                    )?)
                })
            }
        }
    }

    fn aggregate(&self, window: &Window, rows: Plan, periods: &[Period]) -> Result<Plan> {
        let (keys, time) = (|| (0..window.keys).map(at), at(self.view.inputs[0].time));
        let names: Vec<_> = (0..window.aggregates.len()).map(|position| format!("aggregate_{position}")).collect();
        let calls = window.aggregates.iter().zip(&names).map(|(aggregate, name)| aggregate.call.clone().alias(name));
        let groups = rows.filter(within(time.clone(), periods))?.aggregate(keys(), calls)?;
        let metadata = [
            row_hash(Half::High, self.seed(), keys().collect()),
            row_hash(Half::Low, self.seed(), keys().collect()),
            time,
            lit(state::FINAL),
        ];
        sql::project(groups, keys().chain(names.iter().map(ident)).chain(metadata))
    }

    fn join(&self, join: &Join, left: Plan, right: Plan) -> Result<Plan> {
        // The condition knows the right side's values as following the left's, so the metadata go after both.
        let inputs = &self.view.inputs;
        let (widths, times) =
            ([inputs[0].types.len(), inputs[1].types.len()], [inputs[0].time, inputs[0].types.len() + inputs[1].time]);
        let metadata = |side: usize, column: usize| at(widths[0] + widths[1] + 4 * side + column);
        let renamed =
            |plan: Plan, side: usize| {
                let values = (0..widths[side]).map(|column| at(column).alias(positional(side * widths[0] + column)));
                plan.project(values.chain((0..4).map(|column| {
                    at(widths[side] + column).alias(positional(widths[0] + widths[1] + 4 * side + column))
                })))
            };
        let equalities =
            join.keys[0].iter().zip(&join.keys[1]).map(|(&left, &right)| at(left).eq(at(widths[0] + right)));
        let bounds = [
            at(times[1]).gt_eq(shifted(at(times[0]), join.reconciling.least)),
            at(times[1]).lt_eq(shifted(at(times[0]), join.reconciling.greatest)),
        ];
        let kind = [JoinType::Inner, JoinType::Left, JoinType::Right, JoinType::Full]
            [usize::from(join.outer[0]) + 2 * usize::from(join.outer[1])];
        let pairs = renamed(left, 0)?.join_on(
            renamed(right, 1)?.build()?,
            kind,
            equalities.chain(bounds).chain(join.condition.planned()),
        )?;

        let keys = || vec![metadata(0, 0), metadata(0, 1), metadata(1, 0), metadata(1, 1)];
        let deadlines = greatest([0, 1].map(|side| shifted(at(times[side]), join.wait(side))).into());
        let due = datafusion::functions::core::expr_fn::coalesce(vec![deadlines, metadata(0, 2), metadata(1, 2)]);
        let own = [
            row_hash(Half::High, self.seed(), keys()),
            row_hash(Half::Low, self.seed(), keys()),
            due,
            least(vec![metadata(0, 3), metadata(1, 3)]),
        ];
        sql::project(
            pairs,
            (0..widths[0] + widths[1])
                .map(at)
                .chain(own)
                .chain([0, 1].map(|side| row_id(metadata(side, 0), metadata(side, 1)))),
        )
    }

    /// The ids of the groups, or of the input rows, that one kind of event feeds.
    fn fed_by(&self, side: usize, which: Events, periods: &[Period]) -> Result<HashSet<i64>> {
        let Some(rows) = self.input(side, which, periods)? else { return Ok(HashSet::new()) };
        let (width, halves) = (self.view.inputs[side].types.len(), [Half::High, Half::Low]);
        let key = match &self.view.operator {
            Operator::Window(window) => {
                halves.map(|half| row_hash(half, self.seed(), (0..window.keys).map(at).collect()))
            }
            _ => [at(width), at(width + 1)],
        };
        let keys = sql::collect(&self.tables.session, sql::project(rows, key)?)?;
        Ok(integers(&row_ids(keys.columns())?).iter().copied().collect())
    }

    /// Notes the conflicts and copies among the events that bear on `periods`.
    pub fn describe_events(&self, periods: &[Period], report: &mut Reconciliation) -> Result<()> {
        for origin in self.view.branches().filter(|branch| !branch.reads_view()).map(|branch| branch.from) {
            let name = self.pipeline.name_of(origin);
            let source = &self.tables.snapshot.sources[name];
            let (periods, shape) =
                (feeding(self.view, origin, periods), crate::state::schemas::SourceTables::new(name, source).conflicts);
            let conflicts = || {
                Ok::<_, crate::error::Error>(
                    self.tables
                        .scan(&source.conflicts, &shape, &periods)?
                        .filter(within(ident(&source.event_time), &periods))?,
                )
            };
            let total = sql::collect(
                &self.tables.session,
                conflicts()?.aggregate(Vec::<Expr>::new(), [count(lit(ScalarValue::from(1)))])?,
            )?;
            let named = sql::collect(
                &self.tables.session,
                conflicts()?
                    .sort(["_revision", "_file", "_row"].map(|name| ident(name).sort(true, false)))?
                    .limit(0, Some(10))?
                    .project(source.key.iter().map(String::as_str).chain(["_file"]).map(ident))?,
            )?;
            let keys = (0..named.num_rows()).map(|row| {
                named.columns()[..source.key.len()]
                    .iter()
                    .filter_map(|key| columns::display(key, row))
                    .collect::<Vec<_>>()
                    .join(",")
            });
            report.note_events(name, integers(total.column(0))[0], keys.collect(), self.copies[name].len());
        }
        Ok(())
    }
}
