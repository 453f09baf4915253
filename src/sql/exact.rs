//! Rewrites a plan so that arithmetic never wraps, as DataFusion's does by default. Integer
//! operators become checked ones, a sum runs in a type too wide to overflow and is cast back, and an
//! average becomes a sum and a count, so that streaming and batch plans round alike.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Projection, Window, cast, ident,
};
use datafusion::optimizer::AnalyzerRule;

use super::Function;

#[derive(Debug)]
pub struct ExactArithmetic;

impl AnalyzerRule for ExactArithmetic {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
            let checked = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|expr| Ok(check_overflow(expr, &schema)))?.update_data(|expr| name.restore(expr)))
            })?;
            checked.transform_data(|plan| match plan {
                LogicalPlan::Aggregate(aggregate) => widen_aggregates(aggregate),
                LogicalPlan::Window(window) => widen_running_sums(window),
                other => Ok(Transformed::no(other)),
            })
        });
        rewritten.data()
    }

    fn name(&self) -> &str {
        "exact_arithmetic"
    }
}

fn check_overflow(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    // A result type is wide enough for any result, unless it was cut down to the widest there is.
    if matches!(expr, Expr::BinaryExpr(_)) && matches!(expr.get_type(schema), Ok(DataType::Decimal128(38, _))) {
        return Transformed::yes(Function::Fits.on(vec![expr]));
    }
    let (function, arguments) = match &expr {
        Expr::Negative(value) => (Function::Negative, vec![value]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus, right }) => (Function::Add, vec![left, right]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => (Function::Subtract, vec![left, right]),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => (Function::Multiply, vec![left, right]),
        _ => return Transformed::no(expr),
    };
    if arguments.iter().all(|argument| argument.get_type(schema).is_ok_and(|kind| kind.is_integer())) {
        Transformed::yes(function.on(arguments.into_iter().map(|argument| *argument.clone()).collect()))
    } else {
        Transformed::no(expr)
    }
}

/// `value` in a type whose sum cannot overflow, if its own can.
fn widened(value: &Expr, schema: &DFSchema) -> Result<Option<Expr>> {
    Ok(match value.get_type(schema)? {
        kind if kind.is_integer() => Some(cast(value.clone(), DataType::Decimal128(20, 0))),
        DataType::Duration(_) => Some(cast(cast(value.clone(), DataType::Int64), DataType::Decimal128(20, 0))),
        DataType::Decimal128(precision @ 29.., scale) => {
            Some(cast(value.clone(), DataType::Decimal256(precision, scale)))
        }
        _ => None,
    })
}

/// Projects `plan` back to `schema`, with `finished` as its last columns.
fn restore(plan: LogicalPlan, schema: &DFSchema, finished: Vec<Expr>) -> Result<Transformed<LogicalPlan>> {
    let passed = schema.fields().len() - finished.len();
    let mut columns: Vec<_> = schema.iter().take(passed).map(|column| Expr::Column(Column::from(column))).collect();
    for (expr, (relation, field)) in finished.into_iter().zip(schema.iter().skip(passed)) {
        let expr = match (expr.get_type(plan.schema())?, field.data_type()) {
            (DataType::Decimal128(..), DataType::Duration(_)) => cast(expr, DataType::Int64),
            _ => expr,
        };
        columns.push(expr.cast_to(field.data_type(), plan.schema())?.alias_qualified(relation.cloned(), field.name()));
    }
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(plan))?)))
}

fn widen_aggregates(aggregate: Aggregate) -> Result<Transformed<LogicalPlan>> {
    let input = aggregate.input.schema();
    // Users read these names in a view's errors table.
    let name = |position: usize, call: &Expr| format!("{}#{position}", call.human_display());
    let mut computed: Vec<Expr> = Vec::new();
    let mut compute = |expr: Expr| {
        let position = computed.iter().position(|other| *other == expr).unwrap_or(computed.len());
        let column = ident(name(position, &expr));
        computed.extend((position == computed.len()).then_some(expr));
        column
    };
    let (mut finished, mut changed) = (Vec::new(), false);
    for expr in aggregate.aggr_expr.iter().map(|expr| expr.clone().unalias_nested().data) {
        let replaced = match &expr {
            Expr::AggregateFunction(call) if call.params.args.len() == 1 => exact_aggregate(call, input, &mut compute)?,
            _ => None,
        };
        changed |= replaced.is_some();
        finished.push(replaced.unwrap_or_else(|| compute(expr)));
    }
    if !changed {
        return Ok(Transformed::no(LogicalPlan::Aggregate(aggregate)));
    }
    let named = computed.into_iter().enumerate().map(|(position, expr)| expr.clone().alias(name(position, &expr)));
    let plan = LogicalPlan::Aggregate(Aggregate::try_new(
        aggregate.input.clone(),
        aggregate.group_expr.clone(),
        named.collect(),
    )?);
    restore(plan, &aggregate.schema, finished)
}

fn exact_aggregate(
    call: &AggregateFunction,
    input: &DFSchema,
    compute: &mut impl FnMut(Expr) -> Expr,
) -> Result<Option<Expr>> {
    let over = |func, value: Expr| {
        let mut params = call.params.clone();
        params.args = vec![value];
        Expr::AggregateFunction(AggregateFunction { func, params })
    };
    let value = &call.params.args[0];
    Ok(match (call.func.name(), value.get_type(input)?) {
        ("sum", _) => widened(value, input)?.map(|value| compute(over(sum_udaf(), value))),
        ("avg", kind @ (DataType::Float64 | DataType::Decimal128(..) | DataType::Duration(_))) => {
            // DataFusion averages integers as floats, whose sum is not exact.
            let value = match value {
                Expr::Cast(inner) if kind == DataType::Float64 && inner.expr.get_type(input)?.is_integer() => {
                    &inner.expr
                }
                other => other,
            };
            let sum = compute(over(sum_udaf(), widened(value, input)?.unwrap_or_else(|| value.clone())));
            let count = compute(over(count_udaf(), value.clone()));
            Some(match kind {
                DataType::Decimal128(29.., _) => sum / cast(count, DataType::Decimal256(20, 0)),
                DataType::Decimal128(..) | DataType::Duration(_) => sum / cast(count, DataType::Decimal128(20, 0)),
                _ => cast(sum, DataType::Float64) / cast(count, DataType::Float64),
            })
        }
        _ => None,
    })
}

fn widen_running_sums(window: Window) -> Result<Transformed<LogicalPlan>> {
    let mut calls: Vec<_> = window.window_expr.iter().map(|expr| expr.clone().unalias_nested().data).collect();
    let mut changed = false;
    for call in &mut calls {
        if let Expr::WindowFunction(call) = call
            && call.fun.name() == "sum"
            && let [value] = call.params.args.as_mut_slice()
            && let Some(wide) = widened(value, window.input.schema())?
        {
            (*value, changed) = (wide, true);
        }
    }
    if !changed {
        return Ok(Transformed::no(LogicalPlan::Window(window)));
    }
    let names: Vec<_> = (0..calls.len()).map(|position| format!("__running_{position}")).collect();
    let plan = Window::try_new(
        calls.into_iter().zip(&names).map(|(call, name)| call.alias(name)).collect(),
        window.input.clone(),
    )?;
    restore(LogicalPlan::Window(plan), &window.schema, names.iter().map(ident).collect())
}
