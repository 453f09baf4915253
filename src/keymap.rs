//! A map from rows' keys. It keeps hashed keys in their order, so that a window's rows, which come in
//! that order, go through it from front to back and not all over memory.

use arrow::array::RecordBatch;
use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::columns::{keys, row_count};

/// The two halves of a row's identity.
pub type Key = (i64, i64);

pub struct KeyMap<V> {
    table: HashTable<(Key, V)>,
    /// The table goes by a hash's low bits, so this many of the top ones are brought there.
    bits: u32,
}

fn place((high, low): Key, bits: u32) -> u64 {
    // Beside an event's number, the first half is the same for many rows.
    let hash =
        if low >> 48 == 0 { xxh3_64_with_seed(&low.to_le_bytes(), high.cast_unsigned()) } else { high.cast_unsigned() };
    hash.rotate_left(bits)
}

impl<V> KeyMap<V> {
    /// It can take more keys than `expected`, only not in order.
    pub fn new(expected: usize) -> Self {
        let table = HashTable::with_capacity(expected);
        Self { bits: table.capacity().next_power_of_two().ilog2(), table }
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    #[inline]
    pub fn get(&self, key: Key) -> Option<&V> {
        self.table.find(place(key, self.bits), |(other, _)| *other == key).map(|(_, value)| value)
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<V> {
        let found = self.table.find_entry(place(key, self.bits), |(other, _)| *other == key);
        found.ok().map(|entry| entry.remove().0.1)
    }
}

impl<V> Extend<(Key, V)> for KeyMap<V> {
    fn extend<I: IntoIterator<Item = (Key, V)>>(&mut self, entries: I) {
        let bits = self.bits;
        for (key, value) in entries {
            let entry = self.table.entry(place(key, bits), |(other, _)| *other == key, |(key, _)| place(*key, bits));
            entry.insert((key, value));
        }
    }
}

pub type KeySet = KeyMap<()>;

impl KeySet {
    /// The keys of `batches`, in which they start at column `key`.
    pub fn of(batches: &[RecordBatch], key: usize) -> Self {
        let mut set = Self::new(row_count(batches));
        batches.iter().for_each(|rows| set.extend(keys(rows, key).map(|key| (key, ()))));
        set
    }

    pub fn contains(&self, key: Key) -> bool {
        !self.is_empty() && self.get(key).is_some()
    }
}
