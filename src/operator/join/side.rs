//! One side of a join, in memory and at rest. A stored row has no key columns: 128 bits of their hash
//! stand for them, and the row that finds it has the same values.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, SchemaRef};
use hashbrown::HashSet;

use crate::columns::{self, hashes, integer_column, integers, keep, keys, micros, positional_schema, time_column};
use crate::error::Result;
use crate::hash::{Hashes, Sorted, row_ids, seek};
use crate::operator::Feeder;
use crate::operator::changes::{Changes, Kind, key_columns, state, state_column};
use crate::pipeline::{Join, Offsets, View};
use crate::state::schemas::row_metadata;
use crate::state::{Index, Probe, STATE, Shape, TimelineShape, folder};
use crate::store::Transaction;
use crate::time::{Span, Time};

pub struct Layout {
    pub side: usize,
    /// The number of values in a row. Its metadata follow, and it is due at its deadline.
    pub width: usize,
    pub schema: SchemaRef,
    pub index: Shape,
    pub timeline: TimelineShape,
    keys: Vec<usize>,
    time: usize,
    /// The row's columns that the index holds, after the two halves of the hash.
    stored: Vec<usize>,
    retractable: bool,
    outer: bool,
    wait: Span,
    needed_for: Span,
    /// A partner's time less this side's.
    toward: Offsets,
    other_types: Vec<DataType>,
}

/// Rows, and the order by hash and time of those that can match.
#[derive(Clone)]
pub struct Keyed {
    pub rows: RecordBatch,
    pub order: Arc<Sorted>,
    /// In that order: the other half of each hash, and each time.
    pub checks: Arc<[i64]>,
    pub times: Arc<[i64]>,
}

pub struct Delta {
    pub removed: Keyed,
    pub added: Keyed,
}

impl Keyed {
    fn new(rows: RecordBatch, time: usize, mut order: Sorted, checks: &[i64]) -> Self {
        let (times, mut start) = (micros(rows.column(time)), 0);
        for run in order.hashes.chunk_by(PartialEq::eq) {
            if run.len() > 1 {
                order.positions[start..start + run.len()].sort_by_key(|&row| times[row as usize]);
            }
            start += run.len();
        }
        let ordered = |values: &[i64]| order.positions.iter().map(|&row| values[row as usize]).collect();
        Self { checks: ordered(checks), times: ordered(times), order: Arc::new(order), rows }
    }
}

impl Delta {
    /// A row with a NULL time has no deadline and no partner, so on an outer side it passes at once.
    pub fn read(feeder: &Feeder<'_>, layout: &Layout, changes: &Changes) -> Result<Self> {
        let read = |kind: Kind| {
            let rows = columns::concat(&layout.schema, &feeder.collect(layout.side, kind)?)?;
            let (times, mut timed) = (rows.column(layout.time), rows.clone());
            if times.null_count() > 0 {
                if layout.outer {
                    feeder.emit(
                        changes,
                        kind,
                        layout.padded(&keep(&rows, |row| times.is_null(row))?, feeder.context.tx.seed)?,
                    )?;
                }
                timed = keep(&rows, |row| times.is_valid(row))?;
            }
            let mut all = timed.columns().to_vec();
            all[layout.width + 2] = layout.deadlines(&all[layout.time]);
            layout.keyed(columns::batch(&layout.schema, all)?, feeder.context.tx.seed)
        };
        Ok(Self { removed: read(Kind::Removed)?, added: read(Kind::Added)? })
    }

    pub fn of(&self, kind: Kind) -> &Keyed {
        if kind == Kind::Removed { &self.removed } else { &self.added }
    }

    pub fn all(&self, layout: &Layout, seed: u64) -> Result<Cow<'_, Keyed>> {
        Ok(match self.removed.rows.num_rows() {
            0 => Cow::Borrowed(&self.added),
            _ => Cow::Owned(layout.keyed(
                columns::concat(&layout.schema, &[self.removed.rows.clone(), self.added.rows.clone()])?,
                seed,
            )?),
        })
    }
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

    fn deadlines(&self, times: &ArrayRef) -> ArrayRef {
        time_column(micros(times).iter().map(|&time| (Time(time) + self.wait).0).collect::<Vec<_>>())
    }

    pub fn keyed(&self, rows: RecordBatch, seed: u64) -> Result<Keyed> {
        let keys: Vec<_> = self.keys.iter().map(|&key| rows.column(key).clone()).collect();
        let Hashes { high, low } = Hashes::of(&keys, seed)?;
        let mut order = Sorted::new(&high);
        let nulls: Vec<_> =
            keys.iter().filter_map(Array::logical_nulls).filter(|nulls| nulls.null_count() > 0).collect();
        if !nulls.is_empty() {
            let can_match = |(_, row): &(u64, u32)| nulls.iter().all(|nulls| nulls.is_valid(*row as usize));
            (order.hashes, order.positions) = order.hashes.into_iter().zip(order.positions).filter(can_match).unzip();
        }
        Ok(Keyed::new(rows, self.time, order, &low.into_iter().map(u64::cast_signed).collect::<Vec<_>>()))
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
        let found = index.probe(
            &tx.objects,
            &self.index.schema,
            &Probe { hashes: &probes.order.hashes, earliest: Some(&earliest) },
        )?;
        let found = self.index.latest(&found)?;
        let (found_hashes, checks, mut at) = (hashes(found.column(0)), integers(found.column(1)), 0);
        let gone: HashSet<_> = keys(&removed.rows, self.width).collect();
        let tombstones = self.retractable.then(|| found.column(found.num_columns() - 1).as_boolean());
        let finders = keys(&found, 3).enumerate().map(|(row, key)| {
            at = seek(&probes.order.hashes, at, found_hashes[row]);
            let finder = (at..probes.checks.len())
                .take_while(|&at| probes.order.hashes[at] == found_hashes[row])
                .find(|&at| probes.checks[at] == checks[row]);
            finder
                .filter(|_| tombstones.is_none_or(|tombstones| !tombstones.value(row) && !gone.contains(&key)))
                .map(|at| probes.order.positions[at])
        });
        let finders: Vec<_> = finders.collect();
        let found = keep(&found, |row| finders[row].is_some())?;
        let finders: arrow::array::UInt32Array = finders.into_iter().flatten().collect();

        let columns = (0..self.width + 4).map(|column| {
            Ok(
                match (
                    self.stored.iter().position(|&stored| stored == column),
                    self.keys.iter().position(|&key| key == column),
                ) {
                    (Some(stored), _) => found.column(2 + stored).clone(),
                    (None, Some(key)) => take(probes.rows.column(other.keys[key]), &finders, None)?,
                    (None, None) if column == self.width + 2 => self.deadlines(found.column(2)),
                    (None, None) => state_column(std::iter::repeat_n(state::FINAL, found.num_rows())),
                },
            )
        });
        let order =
            Sorted { hashes: hashes(found.column(0)).to_vec(), positions: (0..found.num_rows() as u32).collect() };
        Ok(Keyed::new(
            columns::batch(&self.schema, columns.collect::<Result<_>>()?)?,
            self.time,
            order,
            integers(found.column(1)),
        ))
    }

    /// Adds the batch's rows to the index, removals first, and drops what no row can need any more.
    pub fn store(&self, feeder: &Feeder<'_>, index: &mut Index, delta: &Delta) -> Result<()> {
        let (tx, settled) = (feeder.context.tx, feeder.marks.after.settled);
        for (rows, is_removal) in [(&delta.removed, true), (&delta.added, false)] {
            let Some(newest) = rows
                .times
                .iter()
                .max()
                .map(|&newest| Time(newest))
                .filter(|newest| *newest + self.needed_for >= settled || is_removal)
            else {
                continue;
            };
            let mut checks = vec![0; rows.rows.num_rows()];
            rows.order.positions.iter().zip(rows.checks.iter()).for_each(|(&row, &check)| checks[row as usize] = check);
            let mut payload = vec![integer_column(checks)];
            payload.extend(self.stored.iter().map(|&column| rows.rows.column(column).clone()));
            payload.extend(
                self.retractable
                    .then(|| Arc::new(BooleanArray::from(vec![is_removal; rows.rows.num_rows()])) as ArrayRef),
            );
            index.add(tx, &self.index, &rows.order, &payload, newest)?;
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
