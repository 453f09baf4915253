//! The hash that stores keep: 128 bits of XXH3 over typed values, the same on every machine and in
//! every release. A row's hash is the sum of its columns', and NULL adds nothing, so a new nullable
//! column leaves it as it was.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

use crate::columns::display;
use crate::error::Result;

/// The hashes of some rows, in two halves.
#[derive(Clone, Default)]
pub struct Hashes {
    pub high: Vec<u64>,
    pub low: Vec<u64>,
}

impl Hashes {
    pub fn zeroed(rows: usize) -> Self {
        Self { high: vec![0; rows], low: vec![0; rows] }
    }

    /// Hashes rows of columns that are known by position.
    pub fn of(columns: &[ArrayRef], seed: u64) -> Result<Self> {
        let mut hashes = Self::zeroed(columns.first().map_or(0, Array::len));
        for (position, column) in columns.iter().enumerate() {
            hashes.add(column, xxh3_64_with_seed(&(position as u64).to_le_bytes(), seed))?;
        }
        Ok(hashes)
    }

    /// Adds a column that is known by name.
    pub fn add_named(&mut self, name: &str, column: &dyn Array, seed: u64) -> Result<()> {
        self.add(column, xxh3_64_with_seed(name.as_bytes(), seed))
    }

    fn add(&mut self, column: &dyn Array, seed: u64) -> Result<()> {
        let hash = |bytes: &[u8]| xxh3_128_with_seed(bytes, seed);
        match column.data_type() {
            DataType::Int64 => self.add_integers(column, column.as_primitive::<Int64Type>().values(), seed),
            DataType::Int32 => self.add_integers(column, column.as_primitive::<Int32Type>().values(), seed),
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                self.add_integers(column, column.as_primitive::<TimestampMicrosecondType>().values(), seed);
            }
            DataType::Boolean | DataType::Int8 | DataType::Int16 | DataType::Date32 | DataType::Timestamp(..) => {
                self.add(&cast(column, &DataType::Int64)?, seed)?;
            }
            DataType::Decimal128(..) => {
                let values = column.as_primitive::<Decimal128Type>().values();
                self.add_each(column, |row| hash(&values[row].to_le_bytes()));
            }
            DataType::Float16 | DataType::Float32 => self.add(&cast(column, &DataType::Float64)?, seed)?,
            DataType::Float64 => {
                let values = column.as_primitive::<Float64Type>().values();
                // Adding zero turns -0.0 into 0.0.
                self.add_each(column, |row| {
                    hash(&if values[row].is_nan() { f64::NAN } else { values[row] + 0.0 }.to_le_bytes())
                });
            }
            DataType::Utf8View => {
                let values = column.as_string_view();
                self.add_each(column, |row| hash(values.value(row).as_bytes()));
            }
            DataType::Utf8 | DataType::LargeUtf8 => self.add(&cast(column, &DataType::Utf8View)?, seed)?,
            DataType::Dictionary(_, values) => self.add(&cast(column, values)?, seed)?,
            DataType::Struct(fields) => {
                let mut inner = Self::zeroed(column.len());
                for (field, child) in fields.iter().zip(column.as_struct().columns()) {
                    inner.add_named(field.name(), child, seed)?;
                }
                self.add_each(column, |row| hash(&inner.get(row).to_le_bytes()));
            }
            DataType::List(_) => {
                let lists = column.as_list::<i32>();
                let (items, offsets) = (Self::of(std::slice::from_ref(lists.values()), seed)?, lists.value_offsets());
                let bytes = |row: usize| {
                    (offsets[row]..offsets[row + 1]).flat_map(|item| items.get(item as usize).to_le_bytes())
                };
                self.add_each(column, |row| hash(&bytes(row).collect::<Vec<_>>()));
            }
            DataType::Null => {}
            _ => self.add_each(column, |row| hash(display(column, row).unwrap_or_default().as_bytes())),
        }
        Ok(())
    }

    fn add_integers<T: Copy + Into<i64>>(&mut self, column: &dyn Array, values: &[T], seed: u64) {
        self.add_each(column, |row| xxh3_128_with_seed(&values[row].into().to_le_bytes(), seed));
    }

    #[inline]
    fn add_each(&mut self, column: &dyn Array, hash: impl Fn(usize) -> u128) {
        let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
        for (row, (high, low)) in self.high.iter_mut().zip(&mut self.low).enumerate() {
            if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                let hash = hash(row);
                *high = high.wrapping_add((hash >> 64) as u64);
                *low = low.wrapping_add(hash as u64);
            }
        }
    }

    pub fn get(&self, row: usize) -> u128 {
        u128::from(self.high[row]) << 64 | u128::from(self.low[row])
    }
}

/// A row's key as users see it.
pub fn result_key((high, low): (i64, i64)) -> String {
    format!("{high:016x}{low:016x}")
}

/// What a join's results know input rows by, from the two halves of their keys.
pub fn row_ids(key: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(arrow::compute::kernels::numeric::add_wrapping(&key[0], &key[1])?)
}

/// Hashes in ascending order, each with the position it had. Equal hashes keep their order.
#[derive(Default)]
pub struct Sorted {
    pub hashes: Vec<u64>,
    pub positions: Vec<u32>,
}

impl Sorted {
    /// Hashes are spread evenly, so two counting passes leave almost nothing to compare.
    pub fn new(unsorted: &[u64]) -> Self {
        let mut sorted = Self { hashes: vec![0; unsorted.len()], positions: vec![0; unsorted.len()] };
        let buckets = (unsorted.len() / 8192).clamp(1, 1024);
        let ends = distribute(unsorted, 0.., buckets, &mut sorted.hashes, &mut sorted.positions);
        let (mut hashes, mut positions, mut start) = (&mut sorted.hashes[..], &mut sorted.positions[..], 0);
        let mut pieces = Vec::with_capacity(buckets);
        for end in ends {
            let length = (end - std::mem::replace(&mut start, end)) as usize;
            pieces.extend(hashes.split_off_mut(..length).zip(positions.split_off_mut(..length)));
        }
        pieces.into_par_iter().for_each(|(hashes, positions)| sort_bucket(hashes, positions));
        sorted
    }
}

/// Deals `hashes` into equal ranges between their least and greatest, and gives where each range ends.
fn distribute(
    hashes: &[u64],
    positions: impl Iterator<Item = u32>,
    buckets: usize,
    to: &mut [u64],
    to_positions: &mut [u32],
) -> Vec<u32> {
    let (least, greatest) =
        hashes.iter().fold((u64::MAX, 0), |(least, greatest), &hash| (least.min(hash), greatest.max(hash)));
    let scale = Scale::new(least.min(greatest), greatest, buckets as u64);
    let mut next = vec![0u32; buckets];
    hashes.iter().for_each(|&hash| next[scale.of(hash) as usize] += 1);
    let mut total = 0;
    next.iter_mut().for_each(|count| total += std::mem::replace(count, total));
    for (&hash, position) in hashes.iter().zip(positions) {
        let slot = &mut next[scale.of(hash) as usize];
        (to[*slot as usize], to_positions[*slot as usize]) = (hash, position);
        *slot += 1;
    }
    next
}

fn sort_bucket(hashes: &mut [u64], positions: &mut [u32]) {
    let (from, from_positions) = (hashes.to_vec(), positions.to_vec());
    distribute(&from, from_positions.into_iter(), from.len().max(1) * 2, hashes, positions);
    let mut moves = 0;
    for next in 1..hashes.len() {
        let (hash, position, mut at) = (hashes[next], positions[next], next);
        while at > 0 && hashes[at - 1] > hash {
            (hashes[at], positions[at]) = (hashes[at - 1], positions[at - 1]);
            at -= 1;
        }
        (hashes[at], positions[at]) = (hash, position);
        moves += next - at;
        // Two hot keys in one range would make insertion quadratic.
        if moves > 8 * hashes.len() {
            let mut pairs: Vec<_> = hashes.iter().copied().zip(positions.iter().copied()).collect();
            pairs.sort_unstable();
            pairs.into_iter().enumerate().for_each(|(at, pair)| (hashes[at], positions[at]) = pair);
            return;
        }
    }
}

/// Maps a range of hashes evenly, and in order, onto `0..slots`.
#[derive(Clone, Copy)]
pub struct Scale {
    least: u64,
    factor: u64,
}

impl Scale {
    pub fn new(least: u64, greatest: u64, slots: u64) -> Self {
        let factor = (u128::from(slots) << 64) / (u128::from(greatest - least) + 1);
        Self { least, factor: u64::try_from(factor).unwrap_or(u64::MAX) }
    }

    #[inline]
    pub fn of(self, hash: u64) -> u64 {
        ((u128::from(hash - self.least) * u128::from(self.factor)) >> 64) as u64
    }
}

/// The first position at or after `from` whose hash is not below `hash`; quick when it is near.
#[inline]
pub fn seek(sorted: &[u64], from: usize, hash: u64) -> usize {
    let (mut start, mut step) = (from, 4);
    while start + step < sorted.len() && sorted[start + step] < hash {
        start += step;
        step *= 2;
    }
    start + sorted[start..sorted.len().min(start + step)].partition_point(|&other| other < hash)
}
