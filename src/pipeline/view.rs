//! A planned view: one operator, with row-by-row steps before and after it. Every row that passes
//! has its values, then a key, a due time and a state (see [`row_metadata`]).
//!
//! [`row_metadata`]: crate::state::schemas::row_metadata

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::Expr;

use super::frontier::{Frontier, Offsets, TimeColumn};
use super::{Condition, Steps};
use crate::time::{Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    Source(usize),
    View(usize),
}

/// One way that rows reach an operator. A UNION ALL has several.
#[derive(Clone, Debug)]
pub struct Branch {
    pub from: Origin,
    /// The origin's columns that the steps start from.
    pub columns: Vec<usize>,
    pub steps: Steps,
}

impl Branch {
    pub fn reads_view(&self) -> bool {
        matches!(self.from, Origin::View(_))
    }
}

pub struct Input {
    pub branches: Vec<Branch>,
    pub types: Vec<DataType>,
    /// The column that the operator goes by; for a view with no operator, the row's due time.
    pub time: usize,
    /// That time less the time at which the origin's row is due.
    pub offsets: Offsets,
}

impl Input {
    /// Whether a row may be withdrawn. Even a FINAL row of a view may be, by reconcile.
    pub fn is_retractable(&self) -> bool {
        self.branches.iter().any(Branch::reads_view)
    }

    /// The source and its column that `column` is, if that is so for every row.
    pub fn event_column(&self, column: usize) -> Option<(usize, usize)> {
        let [Branch { from: Origin::Source(source), columns, steps }] = self.branches.as_slice() else { return None };
        Some((*source, *columns.get(steps.origin(column).filter(|_| !steps.has_hop())?)?))
    }
}

#[derive(Debug)]
pub enum Operator {
    Map,
    Window(Window),
    Join(Join),
}

/// Groups by the first `keys` columns of its input, and gives them followed by the aggregates.
#[derive(Debug)]
pub struct Window {
    pub keys: usize,
    pub aggregates: Vec<Aggregate>,
    /// Whether a group's state is its last aggregate, and not a matter of the watermark. EXISTS needs it.
    pub inherits_state: bool,
}

impl Window {
    /// Whether some aggregate may have to be recomputed from its group's rows.
    pub fn keeps_rows(&self, retractable: bool) -> bool {
        self.aggregates
            .iter()
            .any(|aggregate| aggregate.fold == Fold::Whole || aggregate.fold == Fold::Extreme && retractable)
    }
}

#[derive(Debug)]
pub struct Aggregate {
    /// The call, over the input's columns.
    pub call: Expr,
    pub kind: DataType,
    pub fold: Fold,
    /// The input column that is folded; `None` counts rows.
    pub argument: Option<usize>,
    pub distinct: bool,
}

/// How an aggregate follows new rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Count,
    Sum,
    /// Like MIN: the aggregate of its own results. It is recomputed when the row that set it is withdrawn.
    Extreme,
    /// Recomputed from the group's rows whenever they change.
    Whole,
}

/// Gives the left input's columns followed by the right's.
#[derive(Debug)]
pub struct Join {
    pub keys: [Vec<usize>; 2],
    /// The bounds on right time less left time, as written.
    pub bounds: Offsets,
    /// The same with strictness worked in, so that both are inclusive.
    pub matching: Offsets,
    /// What reconcile matches on.
    pub reconciling: Offsets,
    /// The rest of the condition.
    pub condition: Condition,
    /// Whether each side's rows are kept when they have no partner.
    pub outer: [bool; 2],
}

impl Join {
    /// From a row's time to its deadline.
    pub fn wait(&self, side: usize) -> Span {
        [self.bounds.greatest, -self.bounds.least][side].max(Span::ZERO)
    }

    /// A partner's time less that of a row on `side`, given bounds on right less left.
    pub fn toward(bounds: Offsets, side: usize) -> Offsets {
        if side == 0 { bounds } else { bounds.reversed() }
    }

    /// Whether the partners of a row on `side` mostly come before it, as an order does before its payment.
    pub fn comes_last(&self, side: usize) -> bool {
        let partner = Self::toward(self.bounds, side);
        partner.greatest < -partner.least
    }

    /// The time at which a result is due, less the time of its row on `side`.
    pub fn due_offsets(&self, side: usize) -> Offsets {
        let partner = Self::toward(self.reconciling, side).greatest + self.wait(1 - side);
        Offsets::new(self.wait(side), self.wait(side).max(partner))
    }

    /// From a row's time to the last deadline among it and its possible partners.
    pub fn needed_for(&self, side: usize) -> Span {
        self.wait(side).max(Self::toward(self.bounds, side).greatest + self.wait(1 - side))
    }
}

pub struct View {
    pub name: String,
    /// The view whose SELECT this is, or is part of.
    pub owner: String,
    pub hidden: bool,
    pub lateness: Span,
    pub inputs: Vec<Input>,
    pub operator: Operator,
    pub finish: Steps,
    pub schema: SchemaRef,
    /// Its columns' names for people. A hidden view stores them by position.
    pub labels: Vec<String>,
    /// Gives the marks that the operator's due times are judged by.
    pub frontier: Arc<Frontier>,
    pub(super) times: Vec<Option<TimeColumn>>,
    /// Every source that it depends on, however indirectly.
    pub sources: BTreeSet<usize>,
}

impl View {
    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.inputs.iter().flat_map(|input| &input.branches)
    }

    pub fn join(&self) -> Option<&Join> {
        if let Operator::Join(join) = &self.operator { Some(join) } else { None }
    }

    /// Whether a result column is one of the operator's keys, which say what the row is about.
    pub fn is_key(&self, column: usize) -> bool {
        self.finish.origin(column).is_some_and(|origin| match &self.operator {
            Operator::Map => origin == 0,
            Operator::Window(window) => origin < window.keys,
            Operator::Join(join) => origin
                .checked_sub(self.inputs[0].types.len())
                .map_or(join.keys[0].contains(&origin), |right| join.keys[1].contains(&right)),
        })
    }

    /// How far the due times of two results that share an input row can lie apart.
    pub fn entanglement(&self) -> Span {
        let width = |offsets: Offsets| offsets.greatest - offsets.least;
        self.join().map_or(Span::ZERO, |join| width(join.due_offsets(0)).max(width(join.due_offsets(1))))
    }

    /// The time at which a row from `origin` that bears on a result is due, less the time at which the result is.
    pub fn depends_on(&self, origin: Origin) -> Offsets {
        self.reach(origin).unwrap_or_default().reversed().plus(Offsets::new(Span::ZERO, self.entanglement()))
    }

    /// The least of its sources' watermarks.
    pub fn watermark(&self, watermarks: &[Time]) -> Time {
        self.sources.iter().map(|&source| watermarks[source]).min().unwrap_or(Time::MIN)
    }

    /// The time at which a result is due, less the time at which a row from `origin` that feeds it is.
    pub fn reach(&self, origin: Origin) -> Option<Offsets> {
        let inputs = self
            .inputs
            .iter()
            .enumerate()
            .filter(|(_, input)| input.branches.iter().any(|branch| branch.from == origin));
        inputs
            .map(|(side, input)| input.offsets.plus(self.join().map(|join| join.due_offsets(side)).unwrap_or_default()))
            .reduce(Offsets::hull)
    }

    /// A row from `origin` that is due before this is refused, once the view is settled up to `settled`.
    pub fn refuses_before(&self, origin: Origin, settled: Time) -> Time {
        let inputs = self.inputs.iter().filter(|input| input.branches.iter().any(|branch| branch.from == origin));
        inputs.map(|input| settled - input.offsets.greatest).min().unwrap_or(Time::MAX)
    }
}
