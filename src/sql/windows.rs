//! `TUMBLE` and `HOP` in a FROM clause. Windows are `[start, end)`, aligned to the Unix epoch plus an
//! optional offset, and a row with a NULL time is in none.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, ScalarValue, UnnestOptions, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArguments, Statement, TableAlias, TableFactor, VisitMut, VisitorMut,
};
use serde::{Deserialize, Serialize};

use super::Function;
use crate::columns::{map_times, micros, time_column, time_type};
use crate::time::{Span, Time};

/// Each row is copied into every window that it is in.
const MAX_WINDOWS_PER_ROW: i64 = 3600;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Windows {
    pub slide: Span,
    pub size: Span,
    pub offset: Span,
}

impl Windows {
    fn last_start(self, time: i64) -> i64 {
        time.saturating_sub(time.saturating_sub(self.offset.0).rem_euclid(self.slide.0))
    }

    /// The starts of the windows that hold `time`.
    pub fn starts(self, time: i64) -> impl Iterator<Item = i64> {
        let earlier = move |start: &i64| start.checked_sub(self.slide.0);
        std::iter::successors(Some(self.last_start(time)), earlier).take_while(move |start| time - start < self.size.0)
    }

    /// The start of the first window that has not ended at `time`.
    pub fn first_open(self, time: Time) -> Time {
        time.known().map_or(time, |time| Time(self.last_start((time - self.size).0)) + self.slide)
    }

    pub fn most_per_row(self) -> usize {
        self.size.0.unsigned_abs().div_ceil(self.slide.0.unsigned_abs()) as usize
    }
}

/// A call that a window function expands to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WindowCall {
    /// The start of a time's one window.
    Start(Windows),
    /// A list of the starts of its windows.
    Starts(Windows),
    /// The end of the window with a given start.
    End(Windows),
}

impl WindowCall {
    pub fn on(self, time: Expr) -> Expr {
        Function::Window(self).on(vec![time])
    }

    pub(super) fn apply(self, times: &ArrayRef) -> Result<ArrayRef> {
        Ok(match self {
            Self::Start(windows) => {
                // Most rows are in the same window as the one before, which saves a division.
                let last = std::cell::Cell::new(windows.last_start(0));
                map_times(times, |time| {
                    if !(last.get()..last.get().saturating_add(windows.size.0)).contains(&time) {
                        last.set(windows.last_start(time));
                    }
                    last.get()
                })
            }
            Self::End(windows) => map_times(times, |start| start.saturating_add(windows.size.0)),
            Self::Starts(windows) => {
                let starts = || micros(times).iter().map(|&time| windows.starts(time));
                let values = time_column(starts().flatten().collect::<Vec<_>>());
                let offsets = OffsetBuffer::from_lengths(starts().map(Iterator::count));
                let item = Arc::new(Field::new_list_field(time_type(), true));
                Arc::new(ListArray::try_new(item, offsets, values, times.logical_nulls())?)
            }
        })
    }

    /// In words, if `expr` is one.
    pub fn describe(expr: &Expr) -> Option<String> {
        Some(match Self::of(expr)? {
            (Self::Start(windows), time) => {
                format!("the window of {} that {} is in", windows.size, time.human_display())
            }
            (Self::Starts(_), time) => format!("the windows that {} is in", time.human_display()),
            (Self::End(_), _) => "its end".into(),
        })
    }

    /// The call that `expr` is, with its argument.
    pub fn of(expr: &Expr) -> Option<(Self, &Expr)> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let Function::Window(window) = Function::of(&call.func)? else { return None };
        Some((*window, call.args.first()?))
    }
}

/// The length of a literal interval that has one.
pub fn interval_span(expr: &Expr) -> Option<Span> {
    let Expr::Literal(value, _) = expr else { return None };
    match value {
        ScalarValue::IntervalMonthDayNano(interval) => Span::from_interval((*interval)?),
        ScalarValue::DurationMicrosecond(micros) => micros.map(Span),
        ScalarValue::DurationNanosecond(nanos) => nanos.map(|nanos| Span(nanos / 1000)),
        _ => None,
    }
}

/// The name, in capitals, and the arguments of a call in a FROM clause, and its alias.
fn table_call(relation: &mut TableFactor) -> Option<(String, &mut Vec<FunctionArg>, Option<TableAlias>)> {
    let (name, arguments, alias) = match relation {
        TableFactor::Table { name, args: Some(arguments), alias, .. } => (name, &mut arguments.args, alias),
        TableFactor::TableFunction {
            expr: ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }),
            alias,
        } => (name, &mut list.args, alias),
        _ => return None,
    };
    Some((name.to_string().to_uppercase(), arguments, alias.clone()))
}

/// Turns a window function's table into a subquery. DataFusion looks tables up before it plans, and
/// would not take a bare name for one.
pub fn expose_tables(statement: &mut Statement) {
    struct Expose;
    impl VisitorMut for Expose {
        type Break = ();
        fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<()> {
            let call = table_call(relation).filter(|(name, ..)| ["TUMBLE", "HOP"].contains(&name.as_str()));
            for (position, argument) in call.into_iter().flat_map(|(_, arguments, _)| arguments).enumerate() {
                let table = match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(table)) if position == 0 => table,
                    FunctionArg::Named { name, arg: FunctionArgExpr::Expr(table), .. }
                        if name.value.eq_ignore_ascii_case("data") =>
                    {
                        table
                    }
                    _ => continue,
                };
                if matches!(table, ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_))
                    && let Ok(all) = super::tokens(&format!("SELECT * FROM {table}"))
                        .and_then(|tokens| super::parser(tokens).parse_query())
                {
                    *table = ast::Expr::Subquery(all);
                }
            }
            ControlFlow::Continue(())
        }
    }
    let _ = statement.visit(&mut Expose);
}

#[derive(Debug)]
pub struct WindowFunctions;

impl RelationPlanner for WindowFunctions {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (plan, alias) = match table_call(&mut relation) {
            Some((name, arguments, alias)) if name == "TUMBLE" || name == "HOP" => {
                (plan_windows(name == "HOP", arguments, context)?, alias)
            }
            Some((name, ..)) if name == "SESSION" || name == "CUMULATE" => {
                return plan_err!(
                    "{name} windows are not supported; use TUMBLE(t, time, size) or HOP(t, time, slide, size)"
                );
            }
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))))
    }
}

/// The arguments in the order of `names`, whether they were given by position or by name.
fn in_order<'a>(arguments: &'a [FunctionArg], names: &[&str]) -> Option<Vec<Option<&'a ast::Expr>>> {
    let mut ordered = vec![None; names.len()];
    for (position, argument) in arguments.iter().enumerate() {
        let (position, value) = match argument {
            FunctionArg::Unnamed(value) => (position, value),
            FunctionArg::Named { name, arg, .. } => {
                (names.iter().position(|known| name.value.eq_ignore_ascii_case(known))?, arg)
            }
            FunctionArg::ExprNamed { .. } => return None,
        };
        let FunctionArgExpr::Expr(value) = value else { return None };
        *ordered.get_mut(position)? = Some(value);
    }
    Some(ordered)
}

fn plan_windows(
    hops: bool,
    arguments: &[FunctionArg],
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let usage = || match hops {
        true => plan_datafusion_err!(
            "write HOP(table, time_column, INTERVAL '10 minutes', INTERVAL '1 hour'): the slide, then the size"
        ),
        false => plan_datafusion_err!("write TUMBLE(table, time_column, INTERVAL '1 hour')"),
    };
    let names: &[&str] =
        if hops { &["data", "timecol", "slide", "size", "offset"] } else { &["data", "timecol", "size", "offset"] };
    let arguments = in_order(arguments, names).ok_or_else(usage)?;
    let mut span = |position: usize| -> Result<Option<Span>> {
        let Some(argument) = arguments[position] else { return Ok(None) };
        let span = interval_span(&context.sql_to_expr(argument.clone(), &DFSchema::empty())?)
            .filter(|span| span.0.abs() <= Span::DAY.0 * 36_600);
        span.map(Some).ok_or_else(|| {
            plan_datafusion_err!(
                "{argument} is not a fixed INTERVAL; for months or years, GROUP BY date_trunc('month', time)"
            )
        })
    };
    let (slide, size) = (span(2)?.ok_or_else(usage)?, span(names.len() - 2)?.ok_or_else(usage)?);
    let windows = Windows { slide, size, offset: span(names.len() - 1)?.unwrap_or_default() };
    if slide.min(size) <= Span::ZERO {
        return plan_err!("a window's size and slide must be longer than zero");
    } else if size.0 / slide.0 > MAX_WINDOWS_PER_ROW {
        return plan_err!(
            "this HOP puts each row in {} windows, and the limit is {MAX_WINDOWS_PER_ROW}; use a longer slide",
            size.0 / slide.0
        );
    }

    let Some(ast::Expr::Subquery(table)) = arguments[0] else { return Err(usage()) };
    let input =
        context.plan(TableFactor::Derived { lateral: false, subquery: table.clone(), alias: None, sample: None })?;
    let time = match arguments[1].ok_or_else(usage)? {
        ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. })
            if name.to_string().eq_ignore_ascii_case("descriptor") =>
        {
            in_order(&list.args, &["column"]).and_then(|column| column[0]).ok_or_else(usage)?
        }
        other => other,
    };
    let time = context.sql_to_expr(time.clone(), input.schema())?;
    if !matches!(time.get_type(input.schema())?, DataType::Timestamp(..) | DataType::Date32) {
        return plan_err!("{time} is not a TIMESTAMP, so it cannot be put in windows");
    }
    expand(input, time, windows)
}

fn expand(input: LogicalPlan, time: Expr, windows: Windows) -> Result<LogicalPlan> {
    let time = time.cast_to(&time_type(), input.schema())?;
    let relation = input.schema().iter().find_map(|(relation, _)| relation.cloned());
    let kept =
        input.schema().columns().into_iter().filter(|column| !["window_start", "window_end"].contains(&column.name()));
    let kept: Vec<_> = kept.map(Expr::Column).collect();
    let start = Column::new_unqualified("__window_start");
    let tumbles = windows.slide == windows.size;
    let starts = if tumbles { WindowCall::Start(windows) } else { WindowCall::Starts(windows) }.on(time.clone());
    let mut plan = LogicalPlanBuilder::from(input)
        .filter(time.is_not_null())?
        .project([&kept[..], &[starts.alias(start.name())]].concat())?;
    if !tumbles {
        plan = plan.unnest_column_with_options(start.clone(), UnnestOptions::new().with_preserve_nulls(false))?;
    }
    let end = WindowCall::End(windows).on(Expr::Column(start.clone())).alias_qualified(relation.clone(), "window_end");
    plan.project([kept, vec![Expr::Column(start).alias_qualified(relation, "window_start"), end]].concat())?.build()
}
