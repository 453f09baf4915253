//! A set of hashes that may wrongly hold a few more, and is small enough to ask before a real one.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub struct Sieve(Vec<AtomicU64>);

impl Sieve {
    /// With a bit for each hash, in this many words of 64.
    pub fn new(words: usize) -> Self {
        Self((0..words.max(1)).map(|_| 0.into()).collect())
    }

    pub fn words(&self) -> usize {
        self.0.len()
    }

    /// Ascending hashes are in ascending words.
    #[inline]
    fn place(&self, hash: u64) -> (&AtomicU64, u64) {
        (&self.0[((u128::from(hash) * self.0.len() as u128) >> 64) as usize], 1 << (hash & 63))
    }

    pub fn add(&self, hash: u64) {
        let (word, bit) = self.place(hash);
        word.fetch_or(bit, Relaxed);
    }

    #[inline]
    pub fn may_hold(&self, hash: u64) -> bool {
        let (word, bit) = self.place(hash);
        word.load(Relaxed) & bit != 0
    }
}
