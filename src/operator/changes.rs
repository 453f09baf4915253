//! What travels between views. In one batch a key is removed at most once and added at most once;
//! both together are an update, and a removal repeats the row exactly as it was added.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int8Array, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Int8Type};

use crate::columns::{self, integer_column, keep, keys};
use crate::error::Result;
use crate::hash::Hashes;
use crate::keymap::KeyMap;
use crate::spool::Spool;
use crate::state::Marks;
use crate::time::Time;

/// A row's `result_state`, as stored.
pub mod state {
    pub const EARLY: i8 = 0;
    pub const ON_TIME: i8 = 1;
    pub const FINAL: i8 = 2;
    pub const NAMES: [&str; 3] = ["EARLY", "ON_TIME", "FINAL"];
}

/// The state that the watermark alone gives a row.
pub fn state_at(due: i64, marks: Marks) -> i8 {
    i8::from(Time(due) < marks.closed) + i8::from(Time(due) < marks.settled)
}

pub fn states(column: &ArrayRef) -> &[i8] {
    column.as_primitive::<Int8Type>().values()
}

pub fn state_column(states: impl IntoIterator<Item = i8>) -> ArrayRef {
    Arc::new(Int8Array::from_iter_values(states))
}

pub fn key_columns(hashes: Hashes) -> [ArrayRef; 2] {
    [hashes.high, hashes.low].map(|half| integer_column(half.into_iter().map(u64::cast_signed).collect::<Vec<_>>()))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Removed,
    Added,
    /// Rows that were ON_TIME and are now FINAL, with the same values. There can be a day's worth at
    /// once, and they need no pairing up with a removal.
    Finalized,
}

pub struct Changes([Spool; 3]);

impl Changes {
    pub fn new(room: usize) -> Self {
        Self([(); 3].map(|()| Spool::new(room)))
    }

    pub fn of(removed: Vec<RecordBatch>, added: Vec<RecordBatch>) -> Self {
        Self([removed, added, Vec::new()].map(Spool::of))
    }

    pub fn rows(&self, kind: Kind) -> &Spool {
        &self.0[kind as usize]
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|spool| spool.rows() == 0)
    }

    /// Adds changes to other keys.
    pub fn extend(&self, other: &Self) -> Result<()> {
        self.0
            .iter()
            .zip(&other.0)
            .try_for_each(|(ours, theirs)| theirs.batches()?.try_for_each(|rows| ours.push(rows?)))
    }
}

/// What became of an old row.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Deleted,
    Updated,
    Unchanged,
}

/// Old rows, to be met by the new rows with their keys.
pub struct Comparison {
    pub old: RecordBatch,
    pub fates: Vec<Fate>,
    key: usize,
    positions: KeyMap<u32>,
    /// Floats that differ by at most this share are the same.
    tolerance: f64,
}

impl Comparison {
    pub fn new(old: RecordBatch, key: usize, tolerance: f64) -> Self {
        let mut positions = KeyMap::new(old.num_rows());
        positions.extend(keys(&old, key).zip(0..));
        Self { fates: vec![Fate::Deleted; old.num_rows()], positions, old, key, tolerance }
    }

    /// For each of `new`, the old row with its key, and whether their values and states are the same.
    pub fn meet(&mut self, new: &RecordBatch) -> Result<Vec<Option<(u32, bool)>>> {
        let mut met: Vec<_> = keys(new, self.key).map(|key| self.positions.get(key).map(|&old| (old, true))).collect();
        let olds = columns::take(&self.old, met.iter().flatten().map(|(old, _)| *old).collect::<Vec<_>>())?;
        let news = keep(new, |row| met[row].is_some())?;
        for column in (0..self.key).chain([self.key + 3]) {
            let same = self.same_values(olds.column(column), news.column(column))?;
            met.iter_mut().flatten().zip(same).for_each(|((_, so_far), same)| *so_far &= same);
        }
        met.iter()
            .flatten()
            .for_each(|&(old, same)| self.fates[old as usize] = if same { Fate::Unchanged } else { Fate::Updated });
        Ok(met)
    }

    fn same_values(&self, old: &ArrayRef, new: &ArrayRef) -> Result<Vec<bool>> {
        let [old_hashes, new_hashes] = [old, new].map(|column| Hashes::of(std::slice::from_ref(column), 0));
        let mut same: Vec<_> = old_hashes?.low.into_iter().zip(new_hashes?.low).map(|(old, new)| old == new).collect();
        if old.data_type().is_floating() && self.tolerance > 0.0 {
            let (old, new) =
                (arrow::compute::cast(old, &DataType::Float64)?, arrow::compute::cast(new, &DataType::Float64)?);
            for (same, pair) in
                same.iter_mut().zip(old.as_primitive::<Float64Type>().iter().zip(new.as_primitive::<Float64Type>()))
            {
                *same |= matches!(pair, (Some(old), Some(new)) if (old - new).abs() <= self.tolerance * old.abs().min(new.abs()).max(1.0));
            }
        }
        Ok(same)
    }

    pub fn old_rows(&self, wanted: impl Fn(Fate) -> bool) -> Result<RecordBatch> {
        keep(&self.old, |row| wanted(self.fates[row]))
    }
}
