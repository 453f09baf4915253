//! Turns DataFusion's plan for a SELECT into views of one operator each, or says why it cannot be
//! maintained and how to write it instead.

mod join;
mod refuse;
mod relation;
mod window;

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Optimizer, OptimizerContext};

use self::relation::{Body, Labelled, Relation};
use super::frontier::{Frontier, Offsets, TimeColumn};
use super::steps::Step;
use super::{Origin, Pipeline, Refusal};
use crate::columns::{self, TEXT, time_type};
use crate::sql::{WindowCall, at};
use crate::state::schemas::is_reserved_in_view;
use crate::time::Span;

type Lowered<T> = Result<T, Refusal>;

pub struct Definition<'a> {
    pub name: &'a str,
    pub lateness: Span,
    pub reconcile_within: Option<Span>,
}

struct Lowering<'a> {
    pipeline: &'a mut Pipeline,
    definition: Definition<'a>,
}

/// Adds the views that maintain `plan`, and gives the columns of the last.
pub fn lower<'a>(pipeline: &'a mut Pipeline, definition: Definition<'a>, plan: LogicalPlan) -> Lowered<SchemaRef> {
    refuse::check(&plan)?;
    let names: Vec<_> = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
    if let Some((_, name)) =
        names.iter().enumerate().find(|(at, name)| is_reserved_in_view(name) || names[..*at].contains(name))
    {
        return Err(Refusal::new(name, format!("the column name {name} is taken; give it another with AS")));
    }
    // Only rules that keep the joins as they are written: their order and kind decide when rows are emitted.
    let optimizer = Optimizer::with_rules(vec![
        Arc::new(SimplifyExpressions::new()),
        Arc::new(ReplaceDistinctWithAggregate::new()),
        Arc::new(DecorrelatePredicateSubquery::new()),
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(PushDownFilter::new()),
        Arc::new(OptimizeProjections::new()),
    ]);
    let options = pipeline.session.config_options().clone();
    let plan = pipeline.session.analyzer().execute_and_check(plan, &options, |_, _| {})?;
    let plan = optimizer.optimize(plan, &OptimizerContext::new_with_config_options(options), |_, _| {})?;

    let first = pipeline.views.len();
    let mut lowering = Lowering { pipeline, definition };
    let mut relation = lowering.relation(&plan)?;
    let plain = relation.types.iter().zip(&names).enumerate().map(|(position, (kind, name))| {
        Ok((converted(position, kind, &storable(kind, name)?), format!("the type of {name}")))
    });
    let plain = plain.collect::<Lowered<Vec<_>>>()?;
    lowering.project(&mut relation, plain)?;
    let schema = columns::schema(names.into_iter().zip(relation.types.clone()));
    lowering.seal(relation, Some(schema.clone()));
    if lowering.definition.reconcile_within.is_some()
        && lowering.pipeline.views[first..].iter().all(|view| view.join().is_none())
    {
        return Err(Refusal::new(
            "reconcile_within",
            "reconcile_within widens a join, and this view has none; remove it",
        ));
    }
    Ok(schema)
}

/// The type that a result column is stored as: one that every Parquet reader takes as it is meant.
fn storable(kind: &DataType, name: &str) -> Lowered<DataType> {
    Ok(match kind {
        DataType::Timestamp(..) => time_type(),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Null => TEXT,
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 | DataType::UInt64 => DataType::Int64,
        DataType::Decimal128(precision, scale @ ..0) => {
            DataType::Decimal128(38.min(precision + scale.unsigned_abs()), 0)
        }
        DataType::Decimal256(_, scale) => DataType::Decimal128(38, (*scale).clamp(0, 38)),
        DataType::Dictionary(_, values) => storable(values, name)?,
        kind if is_unstorable(kind) => {
            return Err(Refusal::new(
                name,
                format!(
                    "column {name} is of type {kind}, which cannot be stored; select a number, as with date_part('epoch', ...)"
                ),
            ));
        }
        other => other.clone(),
    })
}

fn is_unstorable(kind: &DataType) -> bool {
    match kind {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => is_unstorable(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| is_unstorable(field.data_type())),
        other => matches!(other, DataType::Interval(_) | DataType::Union(..)),
    }
}

/// The column at `position`, of type `from`, as type `to`.
fn converted(position: usize, from: &DataType, to: &DataType) -> Expr {
    if from == to { at(position) } else { datafusion::logical_expr::cast(at(position), to.clone()) }
}

/// `expr` over the positions of `schema`'s columns, with how the user wrote it.
fn positional(expr: &Expr, schema: &DFSchema) -> Lowered<Labelled> {
    let expr = expr.clone().unalias_nested().data;
    let label = WindowCall::describe(&expr).unwrap_or_else(|| expr.human_display().to_string());
    let rewritten = expr.transform_up(|expr| match &expr {
        Expr::Column(column) => Ok(Transformed::yes(at(schema.index_of_column(column)?))),
        _ => Ok(Transformed::no(expr)),
    })?;
    refuse::check_subqueries(&rewritten.data)?;
    Ok((rewritten.data, label))
}

impl Lowering<'_> {
    fn relation(&mut self, plan: &LogicalPlan) -> Lowered<Relation> {
        let names = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
        Ok(Relation { names, ..self.node(plan)? })
    }

    fn node(&mut self, plan: &LogicalPlan) -> Lowered<Relation> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => self.relation(&alias.input),
            // A table has no order.
            LogicalPlan::Sort(sort) => self.relation(&sort.input),
            LogicalPlan::Aggregate(aggregate) => self.window(aggregate),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Filter(filter) => {
                let relation = self.relation(&filter.input)?;
                let tests = split_conjunction(&filter.predicate)
                    .into_iter()
                    .map(|test| positional(test, filter.input.schema()));
                self.filter(relation, tests.collect::<Lowered<_>>()?)
            }
            LogicalPlan::Projection(projection) => {
                let mut relation = self.relation(&projection.input)?;
                let values = projection.expr.iter().map(|value| positional(value, projection.input.schema()));
                self.project(&mut relation, values.collect::<Lowered<_>>()?)?;
                Ok(relation)
            }
            LogicalPlan::Unnest(unnest) => {
                let mut relation = self.relation(&unnest.input)?;
                let listed = unnest.list_type_columns.first().map(|(column, _)| *column);
                let hop = relation.hop.take().zip(listed).filter(|_| unnest.exec_columns[0].name() == "__window_start");
                let (windows, column) = hop.ok_or_else(|| {
                    Refusal::new(
                        "unnest",
                        "UNNEST cannot be maintained; keep the array in the view, and unnest it in a query",
                    )
                })?;
                relation.times[column] = relation.times[column].as_ref().map(|time| time.window_start(windows));
                relation.push(Step::Hop(column, windows));
                Ok(relation)
            }
            LogicalPlan::Union(union) => {
                let types: Vec<_> = union.schema.fields().iter().map(|field| field.data_type().clone()).collect();
                let parts = union.inputs.iter().map(|input| self.relation(input)).collect::<Lowered<Vec<_>>>()?;
                self.union(parts, types)
            }
            _ => Err(Refusal::new(
                "select",
                "every row of a view must come from a table; read a source or another view with FROM",
            )),
        }
    }

    fn scan(&self, scan: &TableScan) -> Lowered<Relation> {
        let name = scan.table_name.table();
        let (from, schema, times) = if let Ok(source) = self.pipeline.source_named(name) {
            let (declared, lateness) = (&self.pipeline.sources[source], self.definition.lateness);
            let mut times = vec![None; declared.columns.len()];
            times[declared.time] = Some(TimeColumn::new(Frontier::Source { source, lateness }, Offsets::default()));
            (Origin::Source(source), &declared.schema, times)
        } else {
            let view = self
                .pipeline
                .view_named(name)
                .map_err(|_| Refusal::new("from", "a view can read only the pipeline's own tables and views"))?;
            (Origin::View(view), &self.pipeline.views[view].schema, self.pipeline.views[view].times.clone())
        };
        Ok(Relation::scan(from, schema, &times, scan.projection.clone()))
    }

    fn union(&mut self, parts: Vec<Relation>, types: Vec<DataType>) -> Lowered<Relation> {
        let (mut branches, mut times) = (Vec::new(), vec![Vec::new(); types.len()]);
        for (tag, part) in (1..).zip(parts) {
            let mut part = self.scanned(part);
            let alike = part
                .types
                .iter()
                .zip(&types)
                .enumerate()
                .map(|(position, (from, to))| (converted(position, from, to), String::new()))
                .collect();
            self.project(&mut part, alike)?;
            part.push(Step::Tag(tag));
            times.iter_mut().zip(&part.times).for_each(|(all, time)| all.push(time.clone()));
            branches.extend(part.into_input(0).branches);
        }
        let times =
            times.into_iter().map(|all| TimeColumn::either(&all.into_iter().collect::<Option<Vec<_>>>()?)).collect();
        Ok(Relation { body: Body::Scan(branches), types, times, hop: None, names: Vec::new() })
    }
}

/// A hop's list of window starts is carried as the time itself, until the hop's own step.
fn without_hop(value: Expr, relation: &mut Relation) -> Expr {
    match WindowCall::of(&value) {
        Some((WindowCall::Starts(windows), time)) => {
            relation.hop = Some(windows);
            time.clone()
        }
        _ => value,
    }
}
