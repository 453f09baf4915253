//! Aggregates that cannot be merged or taken back, such as a median, or MIN after a withdrawal.
//! Their arguments are kept for every row, and DataFusion recomputes the groups that need it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::DataType;
use hashbrown::HashMap;

use super::partial::Measures;
use super::{HEAD, head, stored_versions};
use crate::columns::{self, cast_exactly, hashes, integer_column, integers, keep, positional};
use crate::error::Result;
use crate::operator::Feeder;
use crate::operator::changes::Kind;
use crate::pipeline::{Fold, Input, Window};
use crate::sql;
use crate::state::schemas::KEY;
use crate::state::{Index, Shape};

/// Where the arguments start in a stored row.
const ARGUMENTS: usize = HEAD + 3;

/// A stored row's columns after its head.
pub fn columns(input: &Input, window: &Window) -> Vec<(String, DataType)> {
    let own = [(KEY[0], DataType::Int64), (KEY[1], DataType::Int64), ("_removed", DataType::Boolean)]
        .map(|(name, kind)| (name.to_owned(), kind));
    own.into_iter()
        .chain(
            input
                .types
                .iter()
                .enumerate()
                .skip(window.keys)
                .map(|(position, kind)| (positional(position), kind.clone())),
        )
        .collect()
}

/// Input rows as they are stored.
pub fn stored(feeder: &Feeder<'_>, window: &Window, rows: &RecordBatch, kind: Kind) -> Result<RecordBatch> {
    let (input, all) = (&feeder.view.inputs[0], rows.columns());
    let head = head(&all[..window.keys], &all[input.time], feeder.context.tx.seed)?;
    let removed: ArrayRef = Arc::new(BooleanArray::from(vec![kind == Kind::Removed; rows.num_rows()]));
    columns::unnamed([&head, &all[input.types.len()..][..2], &[removed], &all[window.keys..input.types.len()]].concat())
}

/// Stores the batch's `rows`, and gives `groups` with the `stale` ones recomputed.
pub fn step(
    feeder: &Feeder<'_>,
    window: &Window,
    index: &mut Index,
    shape: &Shape,
    rows: Vec<RecordBatch>,
    groups: RecordBatch,
    stale: &[bool],
) -> Result<RecordBatch> {
    let tx = feeder.context.tx;
    let new = columns::concat(&shape.schema, &rows)?;
    let ids = |rows: &RecordBatch| {
        hashes(rows.column(0)).iter().copied().zip(integers(rows.column(1)).iter().copied()).collect::<Vec<_>>()
    };
    let wanted: HashMap<_, _> =
        ids(&groups).into_iter().zip(0i64..).filter(|(_, group)| stale[*group as usize]).collect();
    let mut versions = stored_versions(&tx.objects, index, shape, &[keep(&groups, |group| stale[group])?])?;
    index.add_rows(tx, shape, &new)?;
    if wanted.is_empty() {
        return Ok(groups);
    }
    versions.push(new);
    if !shape.identity.is_empty() {
        versions = vec![shape.latest(&versions)?];
    }

    // The calls name the input's columns by position, so the arguments keep theirs, and the group takes the first key's.
    let members = versions.into_iter().map(|rows| {
        let (removed, group): (_, Vec<_>) =
            (rows.column(HEAD + 2).as_boolean(), ids(&rows).iter().map(|id| wanted.get(id).copied()).collect());
        let mut member = vec![Arc::new(NullArray::new(rows.num_rows())) as ArrayRef; window.keys];
        member[0] = integer_column(group.clone());
        keep(&columns::unnamed([&member, &rows.columns()[ARGUMENTS..]].concat())?, |row| {
            group[row].is_some() && !removed.value(row)
        })
    });
    let members = members.collect::<Result<Vec<_>>>()?;
    let recomputed: Vec<_> = (0..window.aggregates.len())
        .filter(|&at| matches!(window.aggregates[at].fold, Fold::Whole | Fold::Extreme))
        .collect();
    let calls = recomputed.iter().map(|&at| window.aggregates[at].call.clone().alias(format!("aggregate_{at}")));
    let plan = sql::in_memory(members[0].schema(), members)?.aggregate([sql::at(0)], calls)?;
    let results = sql::collect(&feeder.context.pipeline.session, plan)?;

    let mut picks: Vec<_> = (0..groups.num_rows()).map(|group| (0, group)).collect();
    integers(results.column(0)).iter().enumerate().for_each(|(row, &group)| picks[group as usize] = (1, row));
    let (measures, mut merged) = (Measures::new(window), groups.columns().to_vec());
    for (at, values) in
        recomputed.into_iter().map(|aggregate| measures.position_of(aggregate)).zip(&results.columns()[1..])
    {
        merged[at] = interleave(&[&merged[at], &cast_exactly(values, merged[at].data_type())?], &picks)?;
    }
    columns::batch(groups.schema_ref(), merged)
}
