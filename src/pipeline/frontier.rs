//! What is known of a time column as it passes through SQL: how far time has come for it, given the
//! sources' watermarks, and how far it can lie from the time its row is due.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::context::SessionState;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};

use super::steps::{Scalar, Scope};
use crate::columns::{micros, time_column, time_type, unnamed};
use crate::sql::{WindowCall, Windows, at, interval_span};
use crate::state::Marks;
use crate::time::{Period, Span, Time};

/// Marks as a function of the sources' watermarks. No on-time row is still to come with a time
/// before `closed`, and no row at all before `settled`.
#[derive(Debug)]
pub enum Frontier {
    Source {
        source: usize,
        lateness: Span,
    },
    Shifted(Arc<Self>, Span),
    WindowStart(Arc<Self>, Windows),
    /// A function that never decreases, with the type it takes.
    Mapped(Arc<Self>, Box<Scalar>, DataType),
    Least(Vec<Arc<Self>>),
}

impl Frontier {
    pub fn marks(&self, watermarks: &[Time]) -> Marks {
        Marks { closed: self.mark(watermarks, false), settled: self.mark(watermarks, true) }
    }

    fn mark(&self, watermarks: &[Time], settled: bool) -> Time {
        match self {
            Self::Source { source, lateness } => watermarks[*source] - if settled { *lateness } else { Span::ZERO },
            Self::Shifted(of, by) => of.mark(watermarks, settled) + *by,
            Self::WindowStart(of, windows) => windows.first_open(of.mark(watermarks, settled)),
            Self::Least(all) => all.iter().map(|of| of.mark(watermarks, settled)).min().unwrap_or(Time::MIN),
            Self::Mapped(of, function, takes) => {
                let mapped = |time: Time| {
                    let argument = unnamed(vec![cast(&time_column(vec![time.0]), takes).ok()?]).ok()?;
                    let result = cast(&function.expression.attempt(&argument).ok()?.0, &time_type()).ok()?;
                    result.is_valid(0).then(|| Time(micros(&result)[0]))
                };
                of.mark(watermarks, settled).known().and_then(mapped).unwrap_or(Time::MIN)
            }
        }
    }
}

/// The least and greatest value of a difference between two times of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offsets {
    pub least: Span,
    pub greatest: Span,
}

impl Offsets {
    pub fn new(least: Span, greatest: Span) -> Self {
        Self { least, greatest }
    }

    pub fn plus(self, other: Self) -> Self {
        Self::new(self.least + other.least, self.greatest + other.greatest)
    }

    pub fn reversed(self) -> Self {
        Self::new(-self.greatest, -self.least)
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.least.min(other.least), self.greatest.max(other.greatest))
    }

    /// Where a time can be, if the one it is measured from is in `period`.
    pub fn spread(self, period: Period) -> Period {
        Period { from: period.from + self.least, to: period.to + self.greatest }
    }
}

#[derive(Clone, Debug)]
pub struct TimeColumn {
    /// Columns of one row that share this allocation differ by exactly their shifts.
    base: Arc<Frontier>,
    shift: Span,
    /// Its value less the row's due time.
    pub offsets: Offsets,
    /// Whether an outer join may have made it NULL.
    pub padded: bool,
}

impl TimeColumn {
    pub fn new(frontier: Frontier, offsets: Offsets) -> Self {
        Self { base: Arc::new(frontier), shift: Span::ZERO, offsets, padded: false }
    }

    pub fn frontier(&self) -> Arc<Frontier> {
        Arc::new(Frontier::Shifted(self.base.clone(), self.shift))
    }

    /// How much later it is than `other` in every row, if that is always the same.
    pub fn after(&self, other: &Self) -> Option<Span> {
        (Arc::ptr_eq(&self.base, &other.base) && self.padded == other.padded).then_some(self.shift - other.shift)
    }

    fn shifted(&self, by: Span) -> Self {
        Self { shift: self.shift + by, offsets: self.offsets.plus(Offsets::new(by, by)), ..self.clone() }
    }

    fn derived(&self, frontier: Frontier, change: Offsets) -> Self {
        Self { padded: self.padded, ..Self::new(frontier, self.offsets.plus(change)) }
    }

    pub fn window_start(&self, windows: Windows) -> Self {
        self.derived(Frontier::WindowStart(self.frontier(), windows), Offsets::new(-windows.size, Span::ZERO))
    }

    /// A column whose value is that of any one of `columns`.
    pub fn either(columns: &[Self]) -> Option<Self> {
        let offsets = columns.iter().map(|column| column.offsets).reduce(Offsets::hull)?;
        Some(Self {
            padded: columns.iter().any(|column| column.padded),
            ..Self::new(Frontier::Least(columns.iter().map(Self::frontier).collect()), offsets)
        })
    }

    /// This column after an operator that holds rows by their column `held`, which comes out as `released`.
    pub fn through(&self, held: &Self, released: &Self) -> Self {
        if Arc::ptr_eq(&self.base, &held.base) {
            return released.shifted(self.shift - held.shift);
        }
        let gap = self.offsets.plus(held.offsets.reversed());
        let frontier = Frontier::Least(vec![self.frontier(), released.shifted(gap.least).frontier()]);
        // A row whose held column is NULL passes at once, due when it was.
        let offsets = released.offsets.plus(gap);
        Self {
            padded: self.padded || released.padded,
            ..Self::new(frontier, if held.padded { offsets.hull(self.offsets) } else { offsets })
        }
    }
}

/// Works out which expressions over a row are time columns.
pub struct Lineage<'a> {
    session: &'a SessionState,
    scope: &'a Scope,
    known: HashMap<Expr, Option<TimeColumn>>,
}

impl<'a> Lineage<'a> {
    pub fn new(session: &'a SessionState, scope: &'a Scope, columns: &[Option<TimeColumn>]) -> Self {
        Self {
            session,
            scope,
            known: columns.iter().enumerate().map(|(position, column)| (at(position), column.clone())).collect(),
        }
    }

    pub fn of(&mut self, expr: &Expr) -> Option<TimeColumn> {
        if !self.known.contains_key(expr) {
            let found = self.work_out(expr);
            self.known.insert(expr.clone(), found);
        }
        self.known[expr].clone()
    }

    fn work_out(&mut self, expr: &Expr) -> Option<TimeColumn> {
        let back = |span: Span| Offsets::new(-span, Span::ZERO);
        let either_way = |span: Span| Offsets::new(-span, span);
        if let Some((call, time)) = WindowCall::of(expr) {
            return self.of(time).map(|time| match call {
                WindowCall::Start(windows) | WindowCall::Starts(windows) => time.window_start(windows),
                WindowCall::End(windows) => time.shifted(windows.size),
            });
        }
        match expr {
            Expr::Cast(cast) => match (cast.expr.get_type(&self.scope.schema).ok()?, cast.field.data_type()) {
                (
                    DataType::Timestamp(_, Some(_)),
                    DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _),
                ) => self.of(&cast.expr),
                (_, DataType::Timestamp(..) | DataType::Date32) => {
                    self.mapped(expr, &cast.expr, either_way(Span::DAY + Span::DAY))
                }
                _ => None,
            },
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
                let (time, interval) =
                    if interval_span(left).is_some() && *op == Operator::Plus { (right, left) } else { (left, right) };
                let by = interval_span(interval).map(|by| if *op == Operator::Plus { by } else { -by })?;
                match is_utc(&time.get_type(&self.scope.schema).ok()?) {
                    true => Some(self.of(time)?.shifted(by)),
                    false => None,
                }
            }
            Expr::ScalarFunction(call) => match (call.name(), call.args.as_slice()) {
                ("date_trunc", [Expr::Literal(unit, _), time]) => {
                    let days = |count: i64| Span(Span::DAY.0 * count) + Span::HOUR;
                    let longest = match unit.try_as_str()??.to_lowercase().as_str() {
                        "year" => days(366),
                        "quarter" => days(92),
                        "month" => days(31),
                        "week" => days(7),
                        "day" => days(1),
                        "hour" => Span::HOUR,
                        _ => Span::MINUTE,
                    };
                    self.mapped(expr, time, back(longest))
                }
                ("date_bin", [stride, time] | [stride, time, Expr::Literal(..)]) => {
                    let months = || match stride {
                        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) => {
                            Some(Span(Span::DAY.0.saturating_mul(31 * i64::from(interval.months))))
                        }
                        _ => None,
                    };
                    self.mapped(
                        expr,
                        time,
                        back(interval_span(stride).or_else(months).filter(|stride| *stride > Span::ZERO)?),
                    )
                }
                ("to_date", [time]) => self.mapped(expr, time, either_way(Span::DAY + Span::DAY)),
                ("coalesce" | "least" | "greatest", times) => self.any_of(times.iter()),
                _ => None,
            },
            Expr::Case(case) => {
                self.any_of(case.when_then_expr.iter().map(|(_, then)| &**then).chain(case.else_expr.as_deref()))
            }
            _ => None,
        }
    }

    fn any_of<'e>(&mut self, times: impl Iterator<Item = &'e Expr>) -> Option<TimeColumn> {
        TimeColumn::either(&times.map(|time| self.of(time)).collect::<Option<Vec<_>>>()?)
    }

    /// `expr` never decreases as its argument `time` grows.
    fn mapped(&mut self, expr: &Expr, time: &Expr, change: Offsets) -> Option<TimeColumn> {
        let (column, takes) = (self.of(time)?, time.get_type(&self.scope.schema).ok()?);
        let alone = expr
            .clone()
            .map_children(|child| Ok(if child == *time { Transformed::yes(at(0)) } else { Transformed::no(child) }))
            .ok()?
            .data;
        let function =
            Scope::new(std::slice::from_ref(&takes)).ok()?.compile(self.session, alone, String::new()).ok()?;
        Some(column.derived(Frontier::Mapped(column.frontier(), Box::new(function), takes), change))
    }
}

/// Whether adding a day to a value of this type always adds 24 hours.
pub fn is_utc(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, zone) if zone.as_deref().is_none_or(|zone| ["UTC", "+00:00"].contains(&zone)))
}
