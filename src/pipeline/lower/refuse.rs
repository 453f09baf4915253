//! Refuses SQL whose result would depend on when or in what order rows arrive, or on rows without
//! end. It looks at the plan as written, before constants such as `now()` are folded away.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, Volatility};

use super::Lowered;
use crate::pipeline::Refusal;

const UNITS: [&str; 10] =
    ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"];
pub const ORDER_DEPENDENT: [&str; 6] =
    ["array_agg", "string_agg", "first_value", "last_value", "nth_value", "any_value"];

pub fn check(plan: &LogicalPlan) -> Lowered<()> {
    let mut found = None;
    plan.apply_with_subqueries(|node| {
        found = found.take().or_else(|| of_node(node));
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                found = found.take().or_else(|| of_expression(expr));
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    found.map_or(Ok(()), Err)
}

fn of_node(node: &LogicalPlan) -> Option<Refusal> {
    let (near, message) = match node {
        LogicalPlan::Limit(_) => (
            "limit",
            "LIMIT cannot be maintained, since any new row may displace another; put ORDER BY and LIMIT in the query that reads the view",
        ),
        LogicalPlan::Window(_) => (
            "over",
            "OVER (...) cannot be maintained; aggregate with GROUP BY over TUMBLE or HOP, and use OVER in the query that reads the view",
        ),
        LogicalPlan::Distinct(Distinct::On(_)) => {
            ("distinct", "DISTINCT ON cannot be maintained; to drop copies, give the source a PRIMARY KEY")
        }
        LogicalPlan::RecursiveQuery(_) => {
            ("recursive", "a recursive query cannot be maintained; run it with `latecomer query`")
        }
        _ => return None,
    };
    Some(Refusal::new(near, message))
}

fn of_expression(expr: &Expr) -> Option<Refusal> {
    match expr {
        Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => Some(Refusal::new(
            call.name(),
            format!(
                "{}() would give other results on a replay; use the event time, limit old rows with the table's max_age, or call it in the query that reads the view",
                call.name()
            ),
        )),
        Expr::AggregateFunction(call)
            if ORDER_DEPENDENT.contains(&call.func.name()) && call.params.order_by.is_empty() =>
        {
            Some(Refusal::new(
                call.func.name(),
                format!(
                    "{0} depends on the order in which rows arrive; write {0}(... ORDER BY event_time, id), or use min or max",
                    call.func.name()
                ),
            ))
        }
        Expr::ScalarFunction(call) if call.name() == "date_trunc" => {
            let unit = call.args.first()?.as_literal()?.try_as_str()??.to_lowercase();
            let refusal = || {
                Refusal::new(call.name(), format!("date_trunc has no unit '{unit}'; use one of: {}", UNITS.join(", ")))
            };
            (!UNITS.contains(&unit.as_str())).then(refusal)
        }
        Expr::GroupingSet(_) => Some(Refusal::new(
            "group",
            "ROLLUP, CUBE and GROUPING SETS cannot be maintained; write one GROUP BY for each set, joined by UNION ALL",
        )),
        Expr::Placeholder(_) => {
            Some(Refusal::new("", "a view takes no parameters; write ${name} and pass --var name=VALUE"))
        }
        _ => None,
    }
}

/// By now every subquery that can be a join is one.
pub fn check_subqueries(expr: &Expr) -> Lowered<()> {
    match expr.exists(|expr| {
        Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_)))
    })? {
        true => Err(unsupported_subquery()),
        false => Ok(()),
    }
}

pub fn unsupported_subquery() -> Refusal {
    Refusal::new(
        "exists",
        "this subquery cannot be maintained; write it as a join with time bounds, or as WHERE ... AND [NOT] EXISTS (...) with such bounds",
    )
}
