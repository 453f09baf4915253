//! Partial aggregates, in a layout of our own that stays readable whatever DataFusion's becomes: the
//! group's keys, its row count, then a column for each aggregate and a count of values for each sum.
//! DataFusion's accumulators do the arithmetic.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::kernels::numeric::neg;
use arrow::compute::{nullif, take};
use arrow::datatypes::DataType;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::{AggregateUDF, EmitTo, Expr, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use rayon::prelude::*;

use super::HEAD;
use crate::columns::{self, cast_exactly, hashes, integer_column, integers, mask, positional_schema};
use crate::error::Result;
use crate::hash::Hashes;
use crate::operator::Feeder;
use crate::operator::changes::Kind;
use crate::pipeline::{Fold, Window};
use crate::sorted::Sorted;

/// One column of a partial row.
struct Measure {
    /// The aggregate that it is for; `None` for the row count.
    aggregate: Option<usize>,
    fold: Fold,
    function: Arc<AggregateUDF>,
    argument: Option<usize>,
    kind: DataType,
}

pub struct Measures {
    all: Vec<Measure>,
    keys: usize,
}

fn accumulator(function: &Arc<AggregateUDF>, takes: &DataType) -> Result<Box<dyn GroupsAccumulator>> {
    let builder = AggregateExprBuilder::new(function.clone(), vec![Arc::new(Column::new("c0", 0))]);
    let call = builder.schema(positional_schema([takes.clone()])).alias(function.name()).build()?;
    Ok(if call.groups_accumulator_supported() {
        call.create_groups_accumulator()?
    } else {
        Box::new(GroupsAccumulatorAdapter::new(move || call.create_accumulator()))
    })
}

/// `function` of the `values` of each group, as type `kind`.
fn aggregate(
    function: &Arc<AggregateUDF>,
    values: &ArrayRef,
    ids: &[usize],
    groups: usize,
    kind: &DataType,
) -> Result<ArrayRef> {
    if groups == 0 {
        return Ok(new_null_array(kind, 0));
    }
    let mut accumulator = accumulator(function, values.data_type())?;
    accumulator.update_batch(std::slice::from_ref(values), ids, None, groups)?;
    cast_exactly(&accumulator.evaluate(EmitTo::All)?, kind)
}

impl Measures {
    pub fn new(window: &Window) -> Self {
        let count = |aggregate, argument| Measure {
            aggregate,
            fold: Fold::Count,
            function: count_udaf(),
            argument,
            kind: DataType::Int64,
        };
        let mut all = vec![count(None, None)];
        for (position, aggregate) in window.aggregates.iter().enumerate() {
            let function =
                if let Expr::AggregateFunction(call) = &aggregate.call { call.func.clone() } else { count_udaf() };
            all.push(Measure {
                aggregate: Some(position),
                fold: aggregate.fold,
                function,
                argument: aggregate.argument,
                kind: aggregate.kind.clone(),
            });
            all.extend((aggregate.fold == Fold::Sum).then(|| count(Some(position), aggregate.argument)));
        }
        Self { all, keys: window.keys }
    }

    pub fn types(&self) -> impl Iterator<Item = DataType> + '_ {
        self.all.iter().map(|measure| measure.kind.clone())
    }

    /// Each measure with its position in a row of the groups index.
    fn placed(&self) -> impl Iterator<Item = (usize, &Measure)> {
        (HEAD + self.keys..).zip(&self.all)
    }

    /// Where an aggregate's own value is in a row of the groups index.
    pub fn position_of(&self, aggregate: usize) -> usize {
        HEAD + self.keys + self.all.iter().take_while(|measure| measure.aggregate != Some(aggregate)).count()
    }

    /// The measures of one aggregate for rows that are each a group, the rest being NULL.
    pub fn of_single_values(&self, aggregate: usize, values: &ArrayRef, sign: i64) -> Result<Vec<ArrayRef>> {
        let measures = self.all.iter().map(|measure| match measure.fold {
            _ if measure.aggregate != Some(aggregate) => Ok(new_null_array(&measure.kind, values.len())),
            Fold::Sum if sign < 0 => Ok(neg(&cast_exactly(values, &measure.kind)?)?),
            Fold::Sum => cast_exactly(values, &measure.kind),
            _ => Ok(integer_column(vec![sign; values.len()])),
        });
        measures.collect()
    }

    /// What takes `groups` back out of a total. An extreme cannot be; see [`Self::stale`].
    pub fn negated(&self, groups: &RecordBatch) -> Result<RecordBatch> {
        let mut negated = groups.columns().to_vec();
        for (at, measure) in self.placed() {
            negated[at] = if matches!(measure.fold, Fold::Count | Fold::Sum) {
                neg(&negated[at])?
            } else {
                new_null_array(&measure.kind, groups.num_rows())
            };
        }
        columns::batch(groups.schema_ref(), negated)
    }

    /// One row for each group. An aggregate that cannot be merged keeps its last value.
    pub fn combine(&self, rows: &RecordBatch, groups: &Groups) -> Result<RecordBatch> {
        let firsts = UInt32Array::from(groups.firsts.clone());
        let combined = rows.columns().par_iter().enumerate().map(|(at, column)| {
            match at.checked_sub(HEAD + self.keys).map(|measure| &self.all[measure]) {
                Some(measure) if measure.fold != Fold::Whole => {
                    let function = if measure.fold == Fold::Extreme { measure.function.clone() } else { sum_udaf() };
                    aggregate(&function, column, &groups.ids, firsts.len(), &measure.kind)
                }
                _ => Ok(take(column, &firsts, None)?),
            }
        });
        columns::batch(rows.schema_ref(), combined.collect::<Result<_>>()?)
    }

    /// Which of `groups` must be recomputed from their rows. `ids` are the groups of `withdrawn`.
    pub fn stale(
        &self,
        groups: &RecordBatch,
        withdrawn: &RecordBatch,
        ids: &[usize],
        is_touched: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let has_whole = self.all.iter().any(|measure| measure.fold == Fold::Whole);
        let mut stale: Vec<_> = (0..groups.num_rows()).map(|group| has_whole && is_touched(group)).collect();
        for (at, _) in self.placed().filter(|(_, measure)| measure.fold == Fold::Extreme && !ids.is_empty()) {
            let (current, gone) =
                (Hashes::of(&groups.columns()[at..=at], 0)?, Hashes::of(&withdrawn.columns()[at..=at], 0)?);
            ids.iter().enumerate().for_each(|(row, &group)| {
                stale[group] |= withdrawn.column(at).is_valid(row) && gone.get(row) == current.get(group)
            });
        }
        Ok(stale)
    }

    /// The value of each aggregate.
    pub fn aggregates(&self, groups: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let own = self
            .placed()
            .filter(|(at, measure)| measure.aggregate.is_some_and(|aggregate| self.position_of(aggregate) == *at));
        let counts = |at: usize| {
            let (column, counts) = (groups.column(at), integers(groups.column(at)));
            (0..counts.len()).map(|group| if column.is_valid(group) { counts[group] } else { 0 }).collect::<Vec<_>>()
        };
        let values = own.map(|(at, measure)| match measure.fold {
            Fold::Count => Ok(integer_column(counts(at))),
            Fold::Sum => {
                let values = counts(at + 1);
                Ok(nullif(groups.column(at), &mask(values.len(), |group| values[group] == 0))?)
            }
            _ => Ok(groups.column(at).clone()),
        });
        values.collect()
    }
}

/// Rows that start with a 128-bit hash, numbered by it.
pub struct Groups {
    /// For each row.
    pub ids: Vec<usize>,
    /// For each group, its first row.
    pub firsts: Vec<u32>,
}

impl Groups {
    pub fn new(rows: &RecordBatch) -> Self {
        let (order, checks) = (Sorted::new(hashes(rows.column(0))), integers(rows.column(1)));
        let (mut groups, mut previous, mut same_hash) =
            (Self { ids: vec![0; rows.num_rows()], firsts: Vec::new() }, None, 0);
        for (hash, row) in order.hashes.into_iter().zip(order.positions) {
            if previous.replace(hash) != Some(hash) {
                same_hash = groups.firsts.len();
            }
            let known = (same_hash..groups.firsts.len())
                .find(|&group| checks[groups.firsts[group] as usize] == checks[row as usize]);
            groups.ids[row as usize] = known.unwrap_or(groups.firsts.len());
            groups.firsts.extend(known.is_none().then_some(row));
        }
        groups
    }
}

/// Numbers rows by their values, and counts each.
struct Counter {
    values: Box<dyn GroupValues>,
    ids: Vec<usize>,
    counts: Vec<i64>,
}

impl Counter {
    fn new(types: impl IntoIterator<Item = DataType>) -> Result<Self> {
        Ok(Self {
            values: new_group_values(positional_schema(types), &GroupOrdering::None)?,
            ids: Vec::new(),
            counts: Vec::new(),
        })
    }

    fn add(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.values.intern(columns, &mut self.ids)?;
        self.counts.resize(self.values.len(), 0);
        self.ids.iter().for_each(|&id| self.counts[id] += 1);
        Ok(())
    }

    /// The values, then their counts.
    fn finish(mut self) -> Result<Vec<ArrayRef>> {
        Ok([self.values.emit(EmitTo::All)?, vec![integer_column(self.counts)]].concat())
    }
}

/// One kind of change to a window's input, folded.
#[derive(Default)]
pub struct Folded {
    /// Partial rows, in which a group may recur.
    pub partials: Vec<Vec<ArrayRef>>,
    /// For a DISTINCT aggregate: the group's keys, a value, and how often it came.
    pub distinct: Vec<(usize, Vec<ArrayRef>)>,
    /// The rows themselves, if the window keeps them.
    pub rows: Vec<RecordBatch>,
}

struct Folding {
    groups: Counter,
    /// For each measure that is folded row by row.
    accumulators: Vec<Option<(usize, Box<dyn GroupsAccumulator>)>>,
    distinct: Vec<(usize, usize, Counter)>,
    rows: Vec<RecordBatch>,
}

pub fn fold(feeder: &Feeder<'_>, window: &Window, kind: Kind) -> Result<Folded> {
    let (input, measures) = (&feeder.view.inputs[0], Measures::new(window));
    let key_types = || input.types[..window.keys].iter().cloned();
    let is_folded = |measure: &Measure| {
        measure.fold != Fold::Whole && measure.aggregate.is_none_or(|aggregate| !window.aggregates[aggregate].distinct)
    };
    let start = || {
        let accumulators = measures.all.iter().map(|measure| {
            measure
                .argument
                .filter(|_| is_folded(measure))
                .map(|argument| Ok((argument, accumulator(&measure.function, &input.types[argument])?)))
                .transpose()
        });
        let distinct = window.aggregates.iter().enumerate().filter(|(_, aggregate)| aggregate.distinct);
        let distinct = distinct.filter_map(|(position, aggregate)| Some((position, aggregate.argument?)));
        let distinct = distinct.map(|(position, argument)| {
            Ok((position, argument, Counter::new(key_types().chain([input.types[argument].clone()]))?))
        });
        Ok(Folding {
            groups: Counter::new(key_types())?,
            accumulators: accumulators.collect::<Result<_>>()?,
            distinct: distinct.collect::<Result<_>>()?,
            rows: Vec::new(),
        })
    };
    let threads = feeder.fold(0, kind, start, |folding, rows| {
        let keys = &rows.columns()[..window.keys];
        folding.groups.add(keys)?;
        for (argument, accumulator) in folding.accumulators.iter_mut().flatten() {
            accumulator.update_batch(
                &rows.columns()[*argument..=*argument],
                &folding.groups.ids,
                None,
                folding.groups.counts.len(),
            )?;
        }
        for (_, argument, counter) in &mut folding.distinct {
            counter.add(&[keys, &rows.columns()[*argument..=*argument]].concat())?;
        }
        if window.keeps_rows(input.is_retractable()) {
            folding.rows.push(super::admitted::stored(feeder, window, &rows, kind)?);
        }
        Ok(())
    })?;

    let mut folded = Folded::default();
    for thread in threads.into_iter().filter(|thread| !thread.groups.counts.is_empty()) {
        let mut partial = thread.groups.finish()?;
        let rows = partial.remove(window.keys);
        for (measure, accumulator) in measures.all.iter().zip(thread.accumulators) {
            partial.push(match accumulator {
                Some((_, mut accumulator)) => cast_exactly(&accumulator.evaluate(EmitTo::All)?, &measure.kind)?,
                None if is_folded(measure) => rows.clone(),
                None => new_null_array(&measure.kind, rows.len()),
            });
        }
        folded.partials.push(partial);
        folded.rows.extend(thread.rows);
        for (aggregate, _, counter) in thread.distinct {
            folded.distinct.push((aggregate, counter.finish()?));
        }
    }
    Ok(folded)
}
