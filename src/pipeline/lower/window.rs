//! Lowers GROUP BY. One of its keys must be a time column, so that every group ends. Keys and
//! arguments are computed before the operator, where a row that fails is set aside alone.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{self as logical, Expr, ExprSchemable, when};

use super::refuse::ORDER_DEPENDENT;
use super::relation::{Labelled, Relation};
use super::{Lowered, Lowering, converted, positional};
use crate::columns::{positional_schema, time_type};
use crate::pipeline::frontier::{Frontier, Lineage, Offsets, TimeColumn};
use crate::pipeline::{Aggregate, Branch, Fold, Operator, Refusal, Window};
use crate::sql;
use crate::sql::at;
use crate::time::Span;

const NO_WINDOW: &str = "this aggregate has no event-time window, so its state would never end; \
    read FROM TUMBLE(table, event_time, INTERVAL '1 hour') and GROUP BY window_start, or GROUP BY date_trunc('hour', event_time)";

impl Lowering<'_> {
    pub(super) fn window(&mut self, aggregate: &logical::Aggregate) -> Lowered<Relation> {
        let input = self.relation(&aggregate.input)?;
        let lowered = |exprs: &[Expr]| {
            exprs.iter().map(|expr| positional(expr, aggregate.input.schema())).collect::<Lowered<Vec<_>>>()
        };
        self.group(input, lowered(&aggregate.group_expr)?, lowered(&aggregate.aggr_expr)?, false)
    }

    pub(super) fn group(
        &mut self,
        input: Relation,
        mut values: Vec<Labelled>,
        calls: Vec<Labelled>,
        inherits_state: bool,
    ) -> Lowered<Relation> {
        let mut input = self.scanned(input);
        let scope = input.scope()?;
        for (key, _) in &mut values {
            *key = with_one_zero(key.clone(), &scope.schema)?;
        }
        let mut lineage = Lineage::new(&self.pipeline.session, &scope, &input.times);
        let timed = values.iter().enumerate().filter_map(|(position, (key, _))| Some((position, lineage.of(key)?)));
        // Any would do; the narrowest closes its groups soonest.
        let narrowest = timed.min_by_key(|(_, time)| (time.padded, time.offsets.greatest - time.offsets.least));
        let (mut time, _) = narrowest.ok_or_else(|| Refusal::new("group", NO_WINDOW))?;
        let visible = values.len();
        if values[time].0.get_type(&scope.schema)? != time_type() {
            values.push((logical::cast(values[time].0.clone(), time_type()), values[time].1.clone()));
            time = visible;
        }
        let keys = values.len();

        let retractable = matches!(&input.body, super::Body::Scan(branches) if branches.iter().any(Branch::reads_view));
        let mut aggregates = Vec::new();
        for (call, label) in calls {
            let kind = call.get_type(&scope.schema)?;
            let Expr::AggregateFunction(mut call) = call else {
                return Err(Refusal::new("group", format!("{label} cannot be maintained")));
            };
            if let (true, [value]) =
                (call.params.distinct && call.params.order_by.is_empty(), &mut call.params.args[..])
            {
                *value = with_one_zero(value.clone(), &scope.schema)?;
            }
            aggregates.push(plan_aggregate(call, kind, retractable, &mut |value| {
                let position = values[keys..]
                    .iter()
                    .position(|(other, _)| *other == value)
                    .map_or(values.len(), |found| keys + found);
                values.extend((position == values.len()).then(|| (value, label.clone())));
                position
            })?);
        }
        self.project(&mut input, values)?;
        // DataFusion refuses some calls only when it runs them, so they run here on no rows, beside
        // a count, which keeps it from rewriting a lone DISTINCT.
        for aggregate in aggregates.iter().filter(|aggregate| aggregate.fold == Fold::Whole) {
            let nothing = sql::in_memory(positional_schema(input.types.iter().cloned()), Vec::new())?;
            sql::collect(
                &self.pipeline.session,
                nothing.aggregate(Vec::<Expr>::new(), [aggregate.call.clone(), count(logical::lit(1))])?,
            )?;
        }
        let input = self.filter(input, vec![(at(time).is_not_null(), String::new())])?;

        let held = input.times[time].clone().ok_or_else(|| Refusal::new("group", NO_WINDOW))?;
        let released = TimeColumn::new(Frontier::Shifted(held.frontier(), Span::ZERO), Offsets::default());
        let key_columns = input.types.iter().zip(&input.times).take(keys);
        let mut columns: Vec<_> = key_columns
            .map(|(kind, time)| (kind.clone(), time.as_ref().map(|time| time.through(&held, &released))))
            .collect();
        columns.extend(aggregates.iter().map(|aggregate| (aggregate.kind.clone(), None)));
        let operator = Operator::Window(Window { keys, aggregates, inherits_state });
        let mut relation = Relation::of_operator(vec![input.into_input(time)], operator, held.frontier(), columns);
        let shown = relation.types.iter().enumerate().filter(|(position, _)| !(visible..keys).contains(position));
        let shown = shown.map(|(position, kind)| (converted(position, kind, kind), String::new())).collect();
        self.project(&mut relation, shown)?;
        Ok(relation)
    }
}

/// Adding zero turns -0.0 into 0.0, which DataFusion would otherwise tell apart.
fn with_one_zero(value: Expr, schema: &DFSchema) -> Lowered<Expr> {
    let kind = value.get_type(schema)?;
    Ok(if kind.is_floating() { value + logical::lit(ScalarValue::new_zero(&kind)?) } else { value })
}

/// `column` gives the position of the input column that holds a value.
fn plan_aggregate(
    mut call: AggregateFunction,
    kind: DataType,
    retractable: bool,
    column: &mut impl FnMut(Expr) -> usize,
) -> Lowered<Aggregate> {
    let params = &mut call.params;
    let fold = match call.func.name() {
        _ if params.args.len() != 1 => Fold::Whole,
        "count" => Fold::Count,
        // Taking a float back out of a sum does not restore it.
        "sum" if kind.is_decimal() || kind.is_floating() && !retractable => Fold::Sum,
        "min" | "max" | "bool_and" | "bool_or" if !kind.is_nested() => Fold::Extreme,
        "bit_and" | "bit_or" if !retractable => Fold::Extreme,
        _ => Fold::Whole,
    };
    // Rows that tie are ordered by the value itself, so the order of arrival never shows.
    if let Some(value) = params.args.first().filter(|value| params.order_by.iter().all(|sort| sort.expr != **value))
        && ORDER_DEPENDENT.contains(&call.func.name())
    {
        params.order_by.push(value.clone().sort(true, false));
    }
    // An argument is not computed for a row that FILTER rejects, so it cannot fail there.
    let filter = params.filter.take();
    let filtered = |value: Expr| filter.as_ref().map_or(Ok(value.clone()), |filter| when(*filter.clone(), value).end());
    let counts_rows = fold == Fold::Count
        && filter.is_none()
        && !params.distinct
        && matches!(&params.args[0], Expr::Literal(value, _) if !value.is_null());
    let mut argument = None;
    for value in &mut params.args {
        if !(counts_rows || fold == Fold::Whole && matches!(value, Expr::Literal(..))) {
            let position = column(filtered(value.clone())?);
            (argument, *value) = (Some(position), at(position));
        }
    }
    if fold == Fold::Whole {
        for sort in &mut params.order_by {
            sort.expr = at(column(filtered(sort.expr.clone())?));
        }
        params.filter = filter.map(|filter| Box::new(at(column(*filter))));
    } else {
        params.order_by.clear();
    }
    let distinct = params.distinct && matches!(fold, Fold::Count | Fold::Sum);
    Ok(Aggregate { call: Expr::AggregateFunction(call), kind, fold, argument, distinct })
}
