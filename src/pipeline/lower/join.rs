//! Lowers a join: finds its keys and the two bounds between its times, however they are written.
//! NOT EXISTS is the unmatched rows of a left join, and EXISTS the distinct left rows of an inner one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::NullEquality;
use datafusion::functions_aggregate::min_max::max;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{self as logical, BinaryExpr, Expr, JoinType, Operator as Sign};

use super::relation::{Labelled, Relation};
use super::{Lowered, Lowering, converted, positional, refuse};
use crate::columns::time_type;
use crate::pipeline::frontier::{Frontier, Offsets, TimeColumn, is_utc};
use crate::pipeline::steps::Scope;
use crate::pipeline::{Join, Operator, Refusal};
use crate::sql::{at, interval_span};
use crate::time::Span;

const EXAMPLE: &str = "ON r.id = l.id AND r.time BETWEEN l.time AND l.time + INTERVAL '2 hours'";

/// A sum of columns, each with a sign, and a constant.
#[derive(Default)]
struct Linear {
    columns: BTreeMap<usize, i64>,
    constant: Span,
}

impl Linear {
    fn add(&mut self, expr: &Expr, sign: i64) -> Option<()> {
        match expr {
            Expr::Column(column) => *self.columns.entry(column.name[1..].parse().ok()?).or_default() += sign,
            Expr::Negative(inner) => self.add(inner, -sign)?,
            Expr::Cast(cast) => match cast.field.data_type() {
                kind @ DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _) if is_utc(kind) => {
                    self.add(&cast.expr, sign)?
                }
                DataType::Duration(TimeUnit::Microsecond | TimeUnit::Nanosecond) | DataType::Interval(_) => {
                    self.add(&cast.expr, sign)?
                }
                _ => return None,
            },
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Sign::Plus | Sign::Minus), right }) => {
                self.add(left, sign)?;
                self.add(right, if *op == Sign::Plus { sign } else { -sign })?;
            }
            other => self.constant = self.constant + Span(interval_span(other)?.0.checked_mul(sign)?),
        }
        Some(())
    }
}

/// A test of the form `right time - left time <sign> limit`.
struct Bound {
    /// The two columns, by position in the joined row.
    times: (usize, usize),
    sign: Sign,
    limit: Span,
}

impl Bound {
    fn of(test: &Expr, is_time: impl Fn(usize) -> bool, left_width: usize) -> Option<Self> {
        let Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Sign::Eq | Sign::Lt | Sign::LtEq | Sign::Gt | Sign::GtEq),
            right,
        }) = test
        else {
            return None;
        };
        let mut sum = Linear::default();
        sum.add(left, 1)?;
        sum.add(right, -1)?;
        let [(left, left_sign), (right, right_sign)] = sum.columns.into_iter().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (sign, limit) = match (left_sign, right_sign) {
            (-1, 1) => (*op, -sum.constant),
            (1, -1) => (op.swap()?, sum.constant),
            _ => return None,
        };
        (left < left_width && right >= left_width && is_time(left) && is_time(right)).then_some(Self {
            times: (left, right),
            sign,
            limit,
        })
    }
}

/// The tightest bounds between `times`: as written, and inclusive.
fn interval(bounds: &[Option<Bound>], times: (usize, usize)) -> Option<(Offsets, Offsets)> {
    let limits = |strict: Sign, loose: Sign, step: Span| {
        let relevant = bounds
            .iter()
            .flatten()
            .filter(move |bound| bound.times == times && [strict, loose, Sign::Eq].contains(&bound.sign));
        relevant.map(move |bound| (if bound.sign == strict { bound.limit + step } else { bound.limit }, bound.limit))
    };
    let (least, greatest) =
        (limits(Sign::Gt, Sign::GtEq, Span(1)).max()?, limits(Sign::Lt, Sign::LtEq, Span(-1)).min()?);
    Some((Offsets::new(least.1, greatest.1), Offsets::new(least.0, greatest.0)))
}

impl Lowering<'_> {
    pub(super) fn join(&mut self, join: &logical::Join) -> Lowered<Relation> {
        let outer = match join.join_type {
            _ if join.null_aware || join.null_equality == NullEquality::NullEqualsNull => {
                return Err(Refusal::new(
                    "join",
                    format!(
                        "NULL keys match nothing in a view; compare keys with =, or use [NOT] EXISTS, as in {EXAMPLE}"
                    ),
                ));
            }
            JoinType::Inner | JoinType::LeftSemi => [false, false],
            JoinType::Left | JoinType::LeftAnti => [true, false],
            JoinType::Right => [false, true],
            JoinType::Full => [true, true],
            _ => return Err(refuse::unsupported_subquery()),
        };
        let width = join.left.schema().fields().len();
        let mut relation = self.interval_join(join, outer)?;
        if !matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti) {
            return Ok(relation);
        }

        let columns = |count: usize| (0..count).map(|position| (at(position), String::new())).collect::<Vec<_>>();
        let side_id = relation.types.len() + if outer[0] { 5 } else { 4 };
        self.project(&mut relation, [columns(width), vec![(at(side_id), String::new())]].concat())?;
        relation.names = join.left.schema().fields().iter().map(|field| field.name().clone()).collect();
        relation.names.push("partner".into());
        let mut relation = match outer[0] {
            true => self.filter(relation, vec![(at(width).is_null(), String::new())])?,
            false => self.group(relation, columns(width + 1), vec![(max(at(width + 4)), String::new())], true)?,
        };
        self.project(&mut relation, columns(width))?;
        Ok(relation)
    }

    fn interval_join(&mut self, join: &logical::Join, outer: [bool; 2]) -> Lowered<Relation> {
        let mut sides = Vec::new();
        for plan in [&join.left, &join.right] {
            let side = self.relation(plan)?;
            sides.push(self.scanned(side));
        }
        let widths = [sides[0].types.len(), sides[1].types.len()];
        let joined = join.left.schema().join(join.right.schema())?;
        let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
        let tests = equalities.chain(join.filter.iter().flat_map(split_conjunction).cloned());
        let tests = tests.map(|test| positional(&test, &joined)).collect::<Lowered<Vec<_>>>()?;

        let all_times: Vec<_> = sides.iter().flat_map(|side| side.times.iter().zip(&side.types)).collect();
        let is_time = |column: usize| {
            all_times[column].0.is_some() && (is_utc(all_times[column].1) || *all_times[column].1 == DataType::Date32)
        };
        let mut found: Vec<_> = tests.iter().map(|(test, _)| Bound::of(test, is_time, widths[0])).collect();
        // A bound on window_end is one on window_start too.
        let first = found.iter().flatten().map(|bound| bound.times).next().unwrap_or_default();
        for bound in found.iter_mut().flatten() {
            let after = |column: usize, other: usize| all_times[column].0.as_ref()?.after(all_times[other].0.as_ref()?);
            if let Some((left, right)) = after(bound.times.0, first.0).zip(after(bound.times.1, first.1)) {
                (bound.times, bound.limit) = (first, bound.limit + left - right);
            }
        }
        let near = if matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti) { "exists" } else { "join" };
        let Some((times, (bounds, matching))) =
            found.iter().flatten().find_map(|bound| Some((bound.times, interval(&found, bound.times)?)))
        else {
            let lack = if found.iter().any(Option::is_some) {
                "only one time bound"
            } else {
                "no bounds between the event times of its two sides"
            };
            return Err(Refusal::new(
                near,
                format!(
                    "this join has {lack}, so its state would never end; bound it both ways, in days or shorter units, as in {EXAMPLE}"
                ),
            ));
        };
        if join.on.is_empty() {
            return Err(Refusal::new(
                near,
                format!(
                    "this join has no equality between its sides, so each row would meet every other; add a key, as in {EXAMPLE}"
                ),
            ));
        } else if matching.least > matching.greatest {
            return Err(Refusal::new(
                near,
                "this join's lower time bound is above its upper one, so nothing can match; swap them",
            ));
        }
        let reconciling = Offsets::new(matching.least, self.definition.reconcile_within.unwrap_or(matching.greatest));
        if reconciling.greatest < matching.greatest {
            return Err(Refusal::new(
                "reconcile_within",
                format!("reconcile_within must be at least the join's upper bound, {}", bounds.greatest),
            ));
        }

        // Keys and times that are not plain columns are computed into further columns of their side.
        let (mut keys, mut time) = ([Vec::new(), Vec::new()], [times.0, times.1 - widths[0]]);
        for (side, plan) in [&join.left, &join.right].into_iter().enumerate() {
            let mut values: Vec<Labelled> = (0..widths[side]).map(|position| (at(position), String::new())).collect();
            let mut column = |value: Labelled| {
                let position = values.iter().position(|(other, _)| *other == value.0).unwrap_or(values.len());
                values.extend((position == values.len()).then_some(value));
                position
            };
            for (left, right) in &join.on {
                keys[side].push(column(positional([left, right][side], plan.schema())?));
            }
            time[side] = column((converted(time[side], &sides[side].types[time[side]], &time_type()), String::new()));
            self.project(&mut sides[side], values)?;
        }

        let added = sides[0].types.len() - widths[0];
        let moved = |position: usize| if position < widths[0] { position } else { position + added };
        let further = tests
            .into_iter()
            .zip(&found)
            .skip(join.on.len())
            .filter(|(_, bound)| bound.as_ref().is_none_or(|bound| bound.times != times));
        let further =
            further.map(|((test, label), _)| Ok((renumbered(test, moved)?, label))).collect::<Lowered<_>>()?;
        let condition =
            self.condition(&Scope::new(&[sides[0].types.clone(), sides[1].types.clone()].concat())?, further)?;
        let operator = Join { keys, bounds, matching, reconciling, condition, outer };

        let held = [0, 1].map(|side| sides[side].times[time[side]].clone());
        let [Some(left), Some(right)] = &held else {
            return Err(Refusal::new(near, format!("join on the event times themselves, as in {EXAMPLE}")));
        };
        let frontier = Arc::new(Frontier::Least(vec![left.frontier(), right.frontier()]));
        let mut columns = Vec::new();
        for (side, held) in [left, right].into_iter().enumerate() {
            let mut released = TimeColumn::new(
                Frontier::Shifted(frontier.clone(), -operator.wait(side)),
                operator.due_offsets(side).reversed(),
            );
            released.padded = outer[1 - side] || held.padded && outer[side];
            let times = sides[side].times.iter().map(|time| time.as_ref().map(|time| time.through(held, &released)));
            columns.extend(sides[side].types.iter().cloned().zip(times));
        }
        let inputs = sides.into_iter().zip(time).map(|(side, time)| side.into_input(time)).collect();
        let mut relation = Relation::of_operator(inputs, Operator::Join(operator), frontier, columns);
        self.project(
            &mut relation,
            (0..widths[0] + widths[1]).map(|position| (at(moved(position)), String::new())).collect(),
        )?;
        Ok(relation)
    }
}

fn renumbered(expr: Expr, moved: impl Fn(usize) -> usize) -> Lowered<Expr> {
    use datafusion::common::tree_node::{Transformed, TreeNode};
    let position = |expr: &Expr| expr.try_as_col().and_then(|column| column.name[1..].parse().ok());
    Ok(expr
        .transform_up(|expr| {
            Ok(position(&expr).map_or(Transformed::no(expr), |position| Transformed::yes(at(moved(position)))))
        })?
        .data)
}
