//! The hash that stores keep: 128 bits of XXH3 over typed values, the same on every machine and in
//! every release. A row's hash is the sum of its columns', and NULL adds nothing, so a new nullable
//! column leaves it as it was.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Decimal128Type, Float64Type, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

use crate::columns::{counters, display, is_constant};
use crate::error::Result;

/// The hashes of some rows, in two halves.
#[derive(Clone, Default)]
pub struct Hashes {
    pub high: Vec<u64>,
    pub low: Vec<u64>,
}

impl Hashes {
    pub fn zeroed(rows: usize) -> Self {
        Self { high: counters(rows), low: counters(rows) }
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

    fn add_integers<T: Copy + PartialEq + Into<i64>>(&mut self, column: &dyn Array, values: &[T], seed: u64) {
        let hash = |row: usize| xxh3_128_with_seed(&values[row].into().to_le_bytes(), seed);
        match is_constant(values).then(|| hash(0)) {
            Some(only) => self.add_each(column, |_| only),
            None => self.add_each(column, hash),
        }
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
