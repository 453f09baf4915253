//! One side of a join, and its rows at rest. A stored row has no key columns: 128 bits of their hash
//! stand for them, and the row that finds it has the same values.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, TimestampMicrosecondArray, UInt64Array, new_null_array,
};
use arrow::datatypes::{DataType, SchemaRef};
use hashbrown::HashSet;
use rayon::prelude::*;

use super::keyed::{Delta, Keyed, picked};
use crate::chunked::Chunked;
use crate::columns::{self, integer_column, integers, keys, micros, positional_schema, time_column};
use crate::error::Result;
use crate::hash::{Hashes, row_ids};
use crate::operator::Feeder;
use crate::operator::changes::{key_columns, state, state_column};
use crate::pipeline::{Join, Offsets, View};
use crate::sorted::{Sorted, seek};
use crate::state::schemas::row_metadata;
use crate::state::{Index, Probe, STATE, Shape, TimelineShape, folder};
use crate::store::{Rows, Transaction};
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
    retractable: bool,
    pub outer: bool,
    wait: Span,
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
            },
            timeline: TimelineShape {
                folder: folder(STATE, &view.name, &format!("{name}_unmatched")),
                schema: schema.clone(),
                time: width + 2,
                key: width,
                merged_bytes: 32 << 20,
                small_rows: 16_384,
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
            retractable,
        }
    }

    pub fn deadlines(&self, times: &ArrayRef) -> ArrayRef {
        time_column(micros(times).iter().map(|&time| (Time(time) + self.wait).0).collect::<Vec<_>>())
    }

    /// The stored rows that may pair with `probes`, of the `other` side, less those that the batch `removed`.
    pub fn fetch(
        &self,
        tx: &Transaction,
        index: &Index,
        other: &Self,
        probes: &Keyed,
        removed: &Keyed,
    ) -> Result<Keyed> {
        let earliest: Vec<_> = probes.times.iter().map(|&time| (Time(time) + other.toward.least).0).collect();
        let probe = Probe { hashes: &probes.hashes, earliest: Some(&earliest) };
        let found = Chunked::new(&self.index.schema, index.probe(&tx.objects, &self.index.schema, &probe)?);
        let mut latest = self.index.latest_order(&found)?;
        if self.retractable {
            let gone: HashSet<_> = removed.rows.batches().iter().flat_map(|rows| keys(rows, self.width)).collect();
            let stands = found.batches().iter().flat_map(|rows| {
                let tombstones = rows.column(rows.num_columns() - 1).as_boolean().values();
                keys(rows, 3).zip(tombstones).map(|(key, is_tombstone)| !is_tombstone && !gone.contains(&key))
            });
            let stands: Vec<_> = stands.collect();
            latest.retain(|row| stands[row]);
        }

        let (checks, mut at) = (found.column(1)?, 0);
        let (checks, mut wanted, mut finders) = (integers(&checks), Sorted::default(), Vec::new());
        for (hash, row) in latest.hashes.into_iter().zip(latest.positions) {
            at = seek(&probes.hashes, at, hash);
            let mut alike = (at..probes.hashes.len()).take_while(|&at| probes.hashes[at] == hash);
            if let Some(finder) = alike.find(|&at| probes.checks[at] == checks[row as usize]) {
                wanted.hashes.push(hash);
                wanted.positions.push(row);
                finders.push(u64::from(probes.positions[finder]));
            }
        }
        let (checks, times) = (picked(checks, &wanted.positions), picked(micros(&found.column(2)?), &wanted.positions));

        // In the order of the rows that found them, both sides of their pairs are read from front to back.
        let by_finder = Sorted::new(&finders);
        let finders: Vec<_> = by_finder.hashes.into_iter().map(|finder| finder as u32).collect();
        let (of_found, of_finder) =
            (found.picker(&picked(&wanted.positions, &by_finder.positions)), probes.rows.picker(&finders));
        (0..).zip(&by_finder.positions).for_each(|(row, &at)| wanted.positions[at as usize] = row);
        let own_times = time_column(picked(&times, &by_finder.positions));
        let columns = (0..self.width + 4).into_par_iter().map(|column| {
            let among = |columns: &[usize]| columns.iter().position(|&other| other == column);
            match (among(&self.stored), among(&self.keys)) {
                (Some(0), _) => Ok(own_times.clone()),
                (Some(stored), _) => of_found(2 + stored),
                (None, Some(key)) => of_finder(other.keys[key]),
                (None, None) if column == self.width + 2 => Ok(self.deadlines(&own_times)),
                (None, None) => Ok(state_column(std::iter::repeat_n(state::FINAL, finders.len()))),
            }
        });
        let rows = Chunked::of(columns::batch(&self.schema, columns.collect::<Result<_>>()?)?);
        Ok(Keyed::new(rows, wanted, checks, times))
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
            let rest = keyed.rows.map(|rows, _| {
                let tombstones = || Arc::new(BooleanArray::from(vec![is_removal; rows.num_rows()])) as ArrayRef;
                let values = self.stored[1..].iter().map(|&column| rows.column(column).clone());
                columns::unnamed(values.chain(self.retractable.then(tombstones)).collect())
            })?;
            index.add(tx, &self.index, &Rows::gathered(&self.index.schema, leading, rest, &keyed.positions), newest)?;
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
