//! COUNT and SUM of DISTINCT values. The state is how often each value occurs in each group, so an
//! aggregate changes only when a value first appears or its last row is withdrawn.

use arrow::array::{Array, ArrayRef, RecordBatch};

use super::partial::{Groups, Measures};
use super::{HEAD, head, stored_versions};
use crate::columns::{self, integer_column, integers, keep};
use crate::error::Result;
use crate::operator::Feeder;
use crate::pipeline::Window;
use crate::state::{Index, Shape};

/// An aggregate, with keys, values and how often each came.
type Counted = (usize, Vec<ArrayRef>);

/// Gives the partial rows for the values that appeared and vanished.
pub fn step(
    feeder: &Feeder<'_>,
    window: &Window,
    index: &mut Index,
    shape: &Shape,
    removed: &[Counted],
    added: &[Counted],
) -> Result<Vec<Vec<ArrayRef>>> {
    let (tx, time, measures) = (feeder.context.tx, feeder.view.inputs[0].time, Measures::new(window));
    let (mut partials, mut changed) = (Vec::new(), Vec::new());
    for aggregate in (0..window.aggregates.len()).filter(|&aggregate| window.aggregates[aggregate].distinct) {
        let signed = removed.iter().map(|counted| (-1, counted)).chain(added.iter().map(|counted| (1, counted)));
        let batches = signed.filter(|(_, (of, _))| *of == aggregate).map(|(sign, (_, counted))| {
            let counts = integer_column(
                integers(&counted[window.keys + 1]).iter().map(|count| sign * count).collect::<Vec<_>>(),
            );
            keep(&columns::unnamed([&counted[..=window.keys], &[counts]].concat())?, |row| {
                counted[window.keys].is_valid(row)
            })
        });
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let Some(schema) = batches.first().map(RecordBatch::schema) else { continue };
        let values = columns::concat(&schema, &batches)?;
        let head =
            head(&values.columns()[..=window.keys], values.column(time), tx.seed.wrapping_add(aggregate as u64))?;
        let deltas = columns::batch(&shape.schema, [&head, &values.columns()[window.keys + 1..]].concat())?;

        let stored = shape.latest(&stored_versions(&tx.objects, index, shape, std::slice::from_ref(&deltas))?)?;
        let rows = columns::concat(&shape.schema, &[deltas, stored])?;
        let groups = Groups::new(&rows);
        let (mut before, mut after) = (vec![0; groups.firsts.len()], vec![0; groups.firsts.len()]);
        for (row, (&group, count)) in groups.ids.iter().zip(integers(rows.column(HEAD))).enumerate() {
            after[group] += count;
            before[group] += if row < values.num_rows() { 0 } else { *count };
        }
        for (sign, from, to) in [(1, &before, &after), (-1, &after, &before)] {
            // In the order of the rows, the values are read from front to back.
            let mut crosses = vec![false; values.num_rows()];
            let crossing = (0..from.len()).filter(|&group| from[group] == 0 && to[group] > 0);
            crossing.for_each(|group| crosses[groups.firsts[group] as usize] = true);
            let crossing = keep(&values, |row| crosses[row])?;
            partials.push(
                [
                    &crossing.columns()[..window.keys],
                    &measures.of_single_values(aggregate, crossing.column(window.keys), sign)?,
                ]
                .concat(),
            );
        }
        // Where nothing is ever withdrawn, that a value has come is all that matters.
        let is_retractable = feeder.view.inputs[0].is_retractable();
        let news =
            (0..before.len()).filter(|&group| before[group] != after[group] && (before[group] == 0 || is_retractable));
        let (firsts, counts): (Vec<_>, Vec<_>) = news.map(|group| (groups.firsts[group], after[group])).unzip();
        let heads = columns::take(&rows.project(&Vec::from_iter(0..HEAD))?, firsts)?;
        changed.push(columns::batch(&shape.schema, [heads.columns(), &[integer_column(counts)]].concat())?);
    }
    index.add_rows(tx, shape, &columns::concat(&shape.schema, &changed)?)?;
    Ok(partials)
}
