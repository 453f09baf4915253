//! Keeps a statement clear of the places where DataFusion 55 gives a wrong answer.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{
    Ident, JoinConstraint, JoinOperator, Select, Statement, TableAlias, TableFactor, VisitMut, VisitorMut,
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
