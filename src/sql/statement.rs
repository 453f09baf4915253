//! Keeps a statement clear of the places where DataFusion 55 gives a wrong answer, or panics.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{
    DataType, Expr, Ident, JoinConstraint, JoinOperator, Select, Statement, TableAlias, TableFactor, TypedString,
    Value, ValueWithSpan, VisitMut, VisitorMut,
};

struct Guard {
    unnamed: usize,
}

impl VisitorMut for Guard {
    type Break = ();

    /// Of two projections that are spelled alike, with nothing between them, the optimizer drops one.
    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<()> {
        if let TableFactor::Derived { alias: alias @ None, .. } = relation {
            self.unnamed += 1;
            let name = Ident::new(format!("subquery_{}", self.unnamed));
            *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        ControlFlow::Continue(())
    }

    /// `1e6` would be a decimal of negative scale, on which the optimizer panics.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::Value(ValueWithSpan { value: Value::Number(text, _), .. }) = expr
            && let Some((digits, exponent)) = text.split_once(['e', 'E'])
            && let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""))
            && let Some(exponent) = exponent.parse::<usize>().ok().filter(|exponent| *exponent > fraction.len())
        {
            if exponent <= 38usize.saturating_sub(whole.len()) {
                *text = format!("{whole}{fraction:0<exponent$}.");
            } else {
                let value = Value::SingleQuotedString(text.clone()).into();
                let data_type = DataType::DoublePrecision;
                *expr = Expr::TypedString(TypedString { data_type, value, uses_odbc_syntax: false });
            }
        }
        ControlFlow::Continue(())
    }

    /// A USING column is always taken from the left side, even where that side has no row.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let shares_columns = select.from.iter().flat_map(|from| &from.joins).any(|join| match &join.join_operator {
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) | JoinOperator::FullOuter(on) => {
                matches!(on, JoinConstraint::Using(_) | JoinConstraint::Natural)
            }
            _ => false,
        });
        if shares_columns { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

pub fn guard(statement: &mut Statement) -> Result<()> {
    statement.visit(&mut Guard { unnamed: 0 }).continue_value().ok_or_else(|| {
        plan_datafusion_err!("USING and NATURAL are not supported in a RIGHT or FULL JOIN; write ON a.x = b.x, and select coalesce(a.x, b.x)")
    })
}
