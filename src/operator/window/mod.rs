//! Windowed aggregation. A batch is folded into a partial row for each group that it touches; only
//! those groups, and the ones whose window the watermark passes, are read, written and emitted.

mod admitted;
mod distinct;
mod partial;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::DataType::{Int64, UInt64};

use rayon::prelude::*;

use self::partial::{Groups, Measures};
use super::Feeder;
use super::changes::{Changes, Kind, state_at, state_column, states};
use crate::columns::{
    self, hashes, integer_column, integers, keep, micros, names_and_types, positional_schema, time_type,
};
use crate::error::Result;
use crate::hash::Hashes;
use crate::pipeline::{View, Window};
use crate::sorted::{Sorted, picked, seek};
use crate::state::{Index, Marks, OperatorState, Probe, STATE, Shape, folder};
use crate::store::Objects;
use crate::time::{Period, Span, Time};

/// Every row of a window's state starts with a 128-bit hash and its window's time.
const HEAD: usize = 3;

/// The shapes of the groups, the distinct values and the admitted rows.
pub fn shapes(view: &View, window: &Window) -> [Shape; 3] {
    let input = &view.inputs[0];
    let shape = |kind: &str, identity: Vec<usize>, rest: Vec<(String, _)>| Shape {
        folder: folder(STATE, &view.name, kind),
        schema: columns::schema(
            [("_hash".into(), UInt64), ("_check".into(), Int64), ("_window".into(), time_type())]
                .into_iter()
                .chain(rest),
        ),
        fan_in: 4,
        lifetime: (view.lateness - input.offsets.least).max(Span::HOUR),
        identity,
        time: Some(2),
        packed: false,
        is_reread: true,
    };
    let groups = positional_schema(input.types[..window.keys].iter().cloned().chain(Measures::new(window).types()));
    [
        shape("/groups", vec![1], names_and_types(&groups).collect()),
        shape("/distinct", vec![1], vec![("rows".into(), Int64)]),
        shape(
            "/admitted",
            if input.is_retractable() { vec![1, HEAD, HEAD + 1] } else { Vec::new() },
            admitted::columns(input, window),
        ),
    ]
}

/// The first columns of a state row: the hash of `identity`, and the window's time.
fn head(identity: &[ArrayRef], time: &ArrayRef, seed: u64) -> Result<Vec<ArrayRef>> {
    let Hashes { high, low } = Hashes::of(identity, seed)?;
    Ok(vec![
        Arc::new(UInt64Array::from(high)),
        integer_column(low.into_iter().map(u64::cast_signed).collect::<Vec<_>>()),
        time.clone(),
    ])
}

/// Every stored version of the rows that have the hashes of `wanted`, oldest first.
fn stored_versions(
    objects: &Objects,
    index: &Index,
    shape: &Shape,
    wanted: &[RecordBatch],
) -> Result<Vec<RecordBatch>> {
    let order = Sorted::of(wanted.iter().map(|rows| hashes(rows.column(0))));
    let windows = wanted.iter().map(|rows| micros(rows.column(2))).collect::<Vec<_>>().concat();
    let windows = picked(&windows, &order.positions);
    let found =
        index.probe(objects, &shape.schema, &Probe { hashes: &order.hashes, times: Some((&windows, Span::ZERO)) })?;
    let exact = found.into_par_iter().map(|rows| {
        let (found, mut at) = (hashes(rows.column(0)), 0);
        keep(&rows, |row| {
            at = seek(&order.hashes, at, found[row]);
            order.hashes.get(at) == Some(&found[row])
        })
    });
    exact.collect()
}

pub fn step(feeder: &Feeder<'_>, window: &Window, state: &mut OperatorState, changes: &Changes) -> Result<()> {
    let (tx, marks, input) = (feeder.context.tx, feeder.marks, &feeder.view.inputs[0]);
    let [shape, distinct_shape, admitted_shape] = shapes(feeder.view, window);
    let measures = Measures::new(window);
    let (removed, added) = (partial::fold(feeder, window, Kind::Removed)?, partial::fold(feeder, window, Kind::Added)?);
    let as_groups = |partials: Vec<Vec<ArrayRef>>| {
        let rows = partials.into_par_iter().map(|row| {
            columns::batch(&shape.schema, [head(&row[..window.keys], &row[input.time], tx.seed)?, row].concat())
        });
        rows.collect::<Result<Vec<_>>>()
    };
    let distinct =
        distinct::step(feeder, window, &mut state.distinct, &distinct_shape, &removed.distinct, &added.distinct)?;
    let withdrawn = columns::concat(&shape.schema, &as_groups(removed.partials)?)?;
    let mut touched = vec![measures.negated(&withdrawn)?];
    touched.extend(as_groups(added.partials.into_iter().chain(distinct).collect())?);
    let touched_rows = columns::row_count(&touched);

    let mut versions = stored_versions(&tx.objects, &state.groups, &shape, &touched)?;
    for passed in [
        Period::until(marks.before.closed, marks.after.closed),
        Period::until(marks.before.settled, marks.after.settled),
    ]
    .into_iter()
    .flatten()
    {
        versions.extend(state.groups.scan(&tx.objects, &shape, passed)?);
    }
    touched.push(shape.latest(&versions)?);
    let rows = columns::concat(&shape.schema, &touched)?;
    drop((versions, touched));
    let before = rows.slice(touched_rows, rows.num_rows() - touched_rows);
    let groups = Groups::new(&rows);
    let mut after = measures.combine(&rows, &groups)?;
    // A group's first row is one of the batch's, if it has any.
    let is_touched = |group: usize| (groups.firsts[group] as usize) < touched_rows;
    if window.keeps_rows(input.is_retractable()) {
        let stale = measures.stale(&after, &withdrawn, &groups.ids[..withdrawn.num_rows()], is_touched)?;
        after = admitted::step(
            feeder,
            window,
            &mut state.admitted,
            &admitted_shape,
            [removed.rows, added.rows].concat(),
            after,
            &stale,
        )?;
    }

    feeder.emit(changes, Kind::Removed, results(window, &measures, &before, marks.before)?)?;
    feeder.emit(changes, Kind::Added, results(window, &measures, &after, marks.after)?)?;
    let windows = micros(after.column(2));
    state.groups.add_rows(
        tx,
        &shape,
        &keep(&after, |group| is_touched(group) && Time(windows[group]) >= marks.after.settled)?,
    )?;
    for index in [&mut state.groups, &mut state.distinct, &mut state.admitted] {
        index.expire(|newest, _| newest < marks.after.settled);
    }
    Ok(())
}

/// The keys and aggregates of the groups that have rows, with their metadata.
fn results(window: &Window, measures: &Measures, groups: &RecordBatch, marks: Marks) -> Result<RecordBatch> {
    let rows = integers(groups.column(HEAD + window.keys));
    let groups = keep(groups, |group| rows[group] > 0)?;
    let aggregates = measures.aggregates(&groups)?;
    let state = match aggregates.last().filter(|_| window.inherits_state) {
        Some(inherited) => state_column(states(inherited).iter().copied()),
        None => state_column(micros(groups.column(2)).iter().map(|&due| state_at(due, marks))),
    };
    let key = integer_column(hashes(groups.column(0)).iter().map(|hash| hash.cast_signed()).collect::<Vec<_>>());
    columns::unnamed(
        [
            &groups.columns()[HEAD..HEAD + window.keys],
            &aggregates,
            &[key, groups.column(1).clone(), groups.column(2).clone(), state],
        ]
        .concat(),
    )
}
