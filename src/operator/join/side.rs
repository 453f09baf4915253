//! One side of a join, and its rows at rest. A stored row has no key columns: 128 bits of their hash
//! stand for them, and the row that finds it has the same values.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, TimestampMicrosecondArray, UInt64Array, new_null_array,
};
use arrow::datatypes::{DataType, SchemaRef};
use hashbrown::HashMap;
use rayon::prelude::*;

use super::keyed::{Delta, Keyed};
use super::logged::Logged;
use crate::chunked::{Chunked, Selection};
use crate::columns::{self, integer_column, integers, keys, micros, positional_schema, time_column};
use crate::error::Result;
use crate::hash::{Hashes, row_ids};
use crate::keymap::KeySet;
use crate::operator::changes::{key_columns, state, state_column};
use crate::operator::{Context, Feeder};
use crate::pipeline::{Join, Offsets, View};
use crate::sorted::{Sorted, counted_order, picked};
use crate::state::schemas::row_metadata;
use crate::state::{Index, Match, Probe, STATE, Shape, TimelineShape, folder};
use crate::store::Shuffled;
use crate::time::{Span, Time};

pub struct Layout {
    pub side: usize,
    /// The number of values in a row. Its metadata follow, and it is due at its deadline.
    pub width: usize,
    pub schema: SchemaRef,
    pub index: Shape,
    pub timeline: TimelineShape,
    pub keys: Vec<usize>,
    pub time: usize,
    /// The row's columns that the index holds, after the two halves of the hash.
    stored: Vec<usize>,
    logged: Logged,
    retractable: bool,
    pub outer: bool,
    pub wait: Span,
    needed_for: Span,
    /// A partner's time less this side's.
    toward: Offsets,
    other_types: Vec<DataType>,
}

impl Layout {
    pub fn new(view: &View, join: &Join, side: usize) -> Self {
        let (input, name) = (&view.inputs[side], ["/left", "/right"][side]);
        let (width, retractable) = (input.types.len(), input.is_retractable());
        let schema = columns::extended(&positional_schema(input.types.iter().cloned()), row_metadata(false));
        let values = (0..width).filter(|column| *column != input.time && !join.keys[side].contains(column));
        let logged = Logged::among(input, values.clone().filter(|_| join.comes_last(side)));
        let values = values.filter(|column| !logged.columns.contains(column));
        let stored: Vec<_> =
            [input.time, width, width + 1].into_iter().chain(values).chain(retractable.then_some(width + 3)).collect();
        let stored_fields = stored
            .iter()
            .map(|&column| schema.field(column))
            .map(|field| (field.name().as_str(), field.data_type().clone()));
        let index = [("_hash", DataType::UInt64), ("_check", DataType::Int64)]
            .into_iter()
            .chain(stored_fields)
            .chain(retractable.then_some(("_removed", DataType::Boolean)));
        Self {
            index: Shape {
                folder: folder(STATE, &view.name, name),
                schema: columns::schema(index),
                identity: if retractable { vec![1, 3, 4] } else { Vec::new() },
                time: Some(2),
                fan_in: 16,
                lifetime: (view.lateness + join.needed_for(side)).max(Span::HOUR),
                packed: false,
                is_reread: !join.comes_last(side),
            },
            timeline: TimelineShape {
                folder: folder(STATE, &view.name, &format!("{name}_unmatched")),
                schema: schema.clone(),
                time: width + 2,
                key: width,
                merged_bytes: 32 << 20,
                small_rows: 16_384,
                // Most rows are read once, at their deadline.
                is_reread: false,
            },
            keys: join.keys[side].clone(),
            time: input.time,
            outer: join.outer[side],
            wait: join.wait(side),
            needed_for: join.needed_for(side),
            toward: Join::toward(join.matching, side),
            other_types: view.inputs[1 - side].types.clone(),
            side,
            width,
            schema,
            stored,
            logged,
            retractable,
        }
    }

    pub fn deadlines(&self, times: &ArrayRef) -> ArrayRef {
        time_column(micros(times).iter().map(|&time| (Time(time) + self.wait).0).collect::<Vec<_>>())
    }

    /// The stored rows that may pair with `probes`, of the `other` side, less those that this side's `delta` removed.
    pub fn fetch(
        &self,
        context: Context<'_>,
        index: &Index,
        other: &Self,
        probes: &Keyed,
        delta: &Delta,
    ) -> Result<Keyed> {
        let tx = context.tx;
        let probe = Probe { hashes: &probes.hashes, times: Some((&probes.times, other.toward.least)) };
        let (found, mut matches) = index.match_up(&tx.objects, &self.index, &probe, &probes.checks)?;
        if self.retractable {
            let stands = self.standing(&found, &matches, probes, delta)?;
            matches.retain(|found| stands[found.row as usize]);
        }
        if matches.is_empty() {
            return Keyed::of(Chunked::new(&self.schema, Vec::new()), self, tx.seed, Time::MIN);
        }
        let by_key = || {
            let finders: Vec<_> = matches.iter().map(|found| found.probe).collect();
            let order = counted_order(&finders, probes.hashes.len());
            let finders = picked(&finders, &order);
            (order, picked(&probes.hashes, &finders), picked(&probes.checks, &finders))
        };
        // In the order of the rows that found them, both sides of their pairs are read from front to back.
        let by_finder = || -> Result<_> {
            let finders: Vec<_> = matches.iter().map(|found| probes.positions[found.probe as usize]).collect();
            let order = counted_order(&finders, probes.rows.len());
            let own = Selection { rows: found, positions: order.iter().map(|&at| matches[at as usize].row).collect() };
            let finders = Selection { rows: probes.rows.clone(), positions: picked(&finders, &order).into() };
            let mut places = vec![0; order.len()];
            (0..).zip(order).for_each(|(place, at)| places[at as usize] = place);
            Ok((self.restored(context, &own, other, &finders)?, places))
        };
        let (restored, (order, hashes, checks)) = rayon::join(by_finder, by_key);
        let (rows, positions) = restored.map(|(rows, places)| (rows, picked(&places, &order)))?;
        let times = picked(micros(&rows.column(self.time)?), &positions);
        Ok(Keyed::new(rows, Sorted { hashes, positions }, checks, times))
    }

    /// For each of `found`, whether it is its row's newest version, and neither a tombstone nor just removed.
    fn standing(&self, found: &Chunked, matches: &[Match], probes: &Keyed, delta: &Delta) -> Result<Vec<bool>> {
        let mut sorted = Sorted::new(&Vec::from_iter(matches.iter().map(|found| probes.hashes[found.probe as usize])));
        sorted.positions.iter_mut().for_each(|at| *at = matches[*at as usize].row);
        let mut is_newest = vec![false; found.len()];
        self.index.latest_of(sorted, found)?.positions.iter().for_each(|&row| is_newest[row as usize] = true);
        let gone = KeySet::of(
            &[delta.removed.rows.project(&[self.width, self.width + 1])?.take(&delta.removed.positions)?],
            0,
        );
        let rows = found.batches().iter().flat_map(|rows| {
            let tombstones = rows.column(rows.num_columns() - 1).as_boolean().values();
            keys(rows, 2).zip(tombstones)
        });
        let stands = rows.zip(is_newest);
        Ok(stands.map(|((key, is_tombstone), is_newest)| is_newest && !is_tombstone && !gone.contains(key)).collect())
    }

    /// Whole rows, from what the index holds of them and the keys of their `finders` on the `other` side.
    /// There is a batch for each of the finders', so that a batch's pairs are all with one other.
    fn restored(&self, context: Context<'_>, own: &Selection, other: &Self, finders: &Selection) -> Result<Chunked> {
        let stored = (1..=self.stored.len()).into_par_iter().map(|at| own.rows.shuffler(at)(own.positions.clone()));
        let mut values = stored.collect::<Result<Vec<_>>>()?;
        values.extend(self.logged.read(context, integers(&values[2]))?);
        let values: HashMap<_, _> = self.stored.iter().chain(&self.logged.columns).zip(values).collect();
        let batches = finders.by_batch().collect::<Vec<_>>().into_par_iter().map(|(_, here)| {
            let of_finder = finders.rows.picker(&finders.positions[here.clone()]);
            let of_own = |column| Ok(values[&column].slice(here.start, here.len()));
            columns::batch(&self.schema, self.assembled(of_own, other, of_finder)?)
        });
        Ok(Chunked::new(&self.schema, batches.collect::<Result<_>>()?))
    }

    /// The columns of some rows. `own` is asked only for those that follow neither from the rest, nor from
    /// the columns of their `partners` on the `other` side.
    pub fn assembled(
        &self,
        own: impl Fn(usize) -> Result<ArrayRef>,
        other: &Self,
        partners: impl Fn(usize) -> Result<ArrayRef>,
    ) -> Result<Vec<ArrayRef>> {
        let times = own(self.time)?;
        let columns = (0..self.width + 4).map(|column| match self.keys.iter().position(|&key| key == column) {
            _ if column == self.time => Ok(times.clone()),
            Some(key) => partners(other.keys[key]),
            None if column == self.width + 2 => Ok(self.deadlines(&times)),
            None if column == self.width + 3 && !self.retractable => {
                Ok(state_column(std::iter::repeat_n(state::FINAL, times.len())))
            }
            None => own(column),
        });
        columns.collect()
    }

    /// Adds the batch's rows to the index, removals first, and drops what no row can need any more.
    pub fn store(&self, feeder: &Feeder<'_>, index: &mut Index, delta: &Delta) -> Result<()> {
        let (tx, settled) = (feeder.context.tx, feeder.marks.after.settled);
        for (keyed, is_removal) in [(&delta.removed, true), (&delta.added, false)] {
            let newest = keyed.times.iter().max().map(|&newest| Time(newest));
            let Some(newest) = newest.filter(|newest| *newest + self.needed_for >= settled || is_removal) else {
                continue;
            };
            let leading = vec![
                Arc::new(UInt64Array::new(keyed.hashes.clone(), None)) as ArrayRef,
                integer_column(Int64Array::new(keyed.checks.clone(), None)),
                time_column(TimestampMicrosecondArray::new(keyed.times.clone(), None)),
            ];
            let rest = keyed.rows.map(|rows| {
                let tombstones = || Arc::new(BooleanArray::from(vec![is_removal; rows.num_rows()])) as ArrayRef;
                let values = self.stored[1..].iter().map(|&column| rows.column(column).clone());
                columns::unnamed(values.chain(self.retractable.then(tombstones)).collect())
            })?;
            let rest = Selection { rows: rest, positions: keyed.positions.clone() };
            index.add(tx, &self.index, &Shuffled { schema: self.index.schema.clone(), leading, rest }, newest)?;
        }
        index.expire(|newest, _| newest + self.needed_for < settled);
        Ok(())
    }

    /// The join's results for `rows`, which have no partner.
    pub fn padded(&self, rows: &RecordBatch, seed: u64) -> Result<RecordBatch> {
        let nulls = |kind: &DataType| new_null_array(kind, rows.num_rows());
        let absent: Vec<_> = self.other_types.iter().chain([&DataType::Int64; 2]).map(nulls).collect();
        let mut sides = [&rows.columns()[..self.width + 2], &absent];
        sides.swap(0, self.side);
        joined(sides, rows.column(self.width + 2).clone(), rows.column(self.width + 3).clone(), seed)
    }
}

/// The join's results, from each side's values and key.
pub fn joined(sides: [&[ArrayRef]; 2], due: ArrayRef, state: ArrayRef, seed: u64) -> Result<RecordBatch> {
    let [(left, left_key), (right, right_key)] = sides.map(|side| side.split_at(side.len() - 2));
    let key = key_columns(Hashes::of(&[left_key, right_key].concat(), seed)?);
    columns::unnamed([left, right, &key, &[due, state, row_ids(left_key)?, row_ids(right_key)?]].concat())
}
