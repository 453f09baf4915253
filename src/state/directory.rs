//! Finds the rows of a hash-sorted file that may have given hashes, without decoding the file. It
//! never misses a row, wrongly offers one for about 1 probe in 8,000, and takes 2.5 bytes a row.
//!
//! The layout is the first row of each of `rows / 8 + 1` equal ranges of hashes, then the row count
//! (all `u32`), then the low 16 bits of each row's hash. Probes ascend, so it is read front to back.

use std::ops::Range;

use crate::error::Result;
use crate::sorted::Scale;
use crate::store::{DataFile, Reader};

const ROWS_PER_BUCKET: u64 = 8;
/// Buckets read at once: their entries stay in the processor's cache.
const WINDOW: usize = 8192;
/// Reading through a gap of fewer buckets is cheaper than another read.
const GAP: usize = 512;
/// Tags compared at once, which the compiler does with vector instructions.
const LANES: usize = 16;

fn bucket_count(rows: u64) -> u64 {
    rows / ROWS_PER_BUCKET + 1
}

/// The directory of `hashes`, which ascend and are not empty.
pub fn build(hashes: &[u64]) -> Vec<u8> {
    let buckets = bucket_count(hashes.len() as u64);
    let scale = Scale::new(hashes[0], hashes[hashes.len() - 1], buckets);
    let mut counts = vec![0u32; buckets as usize + 1];
    hashes.iter().for_each(|&hash| counts[scale.of(hash) as usize] += 1);
    let mut directory = Vec::with_capacity(counts.len() * 4 + (hashes.len() + LANES) * 2);
    let mut start = 0u32;
    for count in counts {
        directory.extend(start.to_le_bytes());
        start += count;
    }
    directory.extend(hashes.iter().flat_map(|&hash| (hash as u16).to_le_bytes()));
    directory.extend([0; LANES * 2]);
    directory
}

pub struct Directory<'a> {
    reader: &'a Reader,
    scale: Scale,
    starts_at: u64,
    tags_at: u64,
}

impl<'a> Directory<'a> {
    /// `least` and `greatest` are the file's first and last hash.
    pub fn new(reader: &'a Reader, file: &DataFile, least: u64, greatest: u64) -> Self {
        let tags_at = file.body - (file.rows + LANES as u64) * 2;
        let buckets = bucket_count(file.rows);
        Self { reader, scale: Scale::new(least, greatest, buckets), starts_at: tags_at - (buckets + 1) * 4, tags_at }
    }

    fn bucket(&self, hash: u64) -> usize {
        self.scale.of(hash) as usize
    }

    /// The first row of each bucket from `first` to one past `last`.
    fn starts(&self, first: usize, last: usize) -> Result<Vec<u32>> {
        let bytes = self.reader.bytes(self.starts_at + first as u64 * 4..self.starts_at + (last as u64 + 2) * 4)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// A range that holds every row with a hash from `from` to `to`.
    pub fn rows_between(&self, from: u64, to: u64) -> Result<Range<usize>> {
        let (first, last) = (self.bucket(from), self.bucket(to));
        Ok(self.starts(first, first)?[0] as usize..self.starts(last, last)?[1] as usize)
    }

    /// The rows that may have one of `hashes`, which ascend and lie within the file's.
    pub fn find(&self, mut hashes: &[u64]) -> Result<Vec<Range<usize>>> {
        let mut found = Vec::new();
        while let Some(&next) = hashes.first() {
            let first = self.bucket(next);
            let mut count = hashes.partition_point(|&hash| self.bucket(hash) < first + WINDOW);
            if count < WINDOW / GAP {
                count = 1 + hashes[..count]
                    .windows(2)
                    .take_while(|pair| self.bucket(pair[1]) - self.bucket(pair[0]) < GAP)
                    .count();
            }
            let (near, rest) = hashes.split_at(count);
            hashes = rest;

            let starts = self.starts(first, self.bucket(near[count - 1]))?;
            let (base, end) = (starts[0] as usize, starts[starts.len() - 1] as usize);
            let tags = self.reader.bytes(self.tags_at + base as u64 * 2..self.tags_at + (end + LANES) as u64 * 2)?;
            let tags = tags.as_chunks::<2>().0;
            let mut previous = None;
            for &hash in near {
                let bucket = self.bucket(hash) - first;
                let (start, end) = (starts[bucket] as usize - base, starts[bucket + 1] as usize - base);
                let tag = hash as u16;
                let glance = tags[start..start + LANES]
                    .iter()
                    .fold(false, |any, other| any | (u16::from_le_bytes(*other) == tag));
                if (glance || end - start > LANES) && previous.replace(hash) != Some(hash) {
                    found
                        .extend((start..end).filter(|&row| u16::from_le_bytes(tags[row]) == tag).map(|row| base + row));
                }
            }
        }
        // Only a false match can be out of order or found twice.
        found.sort();
        found.dedup();
        Ok(found.chunk_by(|row, next| row + 1 == *next).map(|run| run[0]..run[0] + run.len()).collect())
    }
}
