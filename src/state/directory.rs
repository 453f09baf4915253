//! Finds the rows of a hash-sorted file that may have given hashes, without decoding the file. It
//! never misses a row, wrongly offers one for about 1 probe in 8,000, and takes 2.5 bytes a row.
//!
//! The layout is the first row of each of `rows / 8 + 1` equal ranges of hashes, then the row count
//! (all `u32`), then the low 16 bits of each row's hash. Probes ascend, so it is read front to back.

use std::ops::Range;

use crate::error::Result;
use crate::sorted::{Scale, slot_starts};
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
    let starts = slot_starts(hashes.iter().map(|&hash| scale.of(hash) as usize), buckets as usize + 1);
    let mut directory = Vec::with_capacity(starts.len() * 4 + (hashes.len() + LANES) * 2);
    directory.extend(starts.into_iter().flat_map(u32::to_le_bytes));
    directory.extend(hashes.iter().flat_map(|&hash| (hash as u16).to_le_bytes()));
    directory.extend([0; LANES * 2]);
    directory
}

/// A stored row, and a hash that was looked for, each by its position.
#[derive(Clone, Copy)]
pub struct Match {
    pub row: u32,
    pub probe: u32,
}

/// Some neighbouring buckets in memory. Rows count from the first one's start.
struct Window<'a> {
    scale: Scale,
    first: usize,
    starts: &'a [u32],
    tags: &'a [[u8; 2]],
}

impl Window<'_> {
    #[inline(always)]
    fn rows(&self, hash: u64) -> Range<usize> {
        let bucket = self.scale.of(hash) as usize - self.first;
        let end = self.starts[bucket + 1];
        self.starts[bucket] as usize..end as usize
    }

    /// The positions of those `hashes` that may have a row. It runs for every hash in every segment,
    /// so it is kept apart, where its values fit the registers, and has no branch to mispredict.
    #[inline(never)]
    fn likely<'a>(&self, hashes: &[u64], positions: &'a mut Vec<u32>) -> &'a [u32] {
        positions.resize(positions.len().max(hashes.len()), 0);
        let (positions, mut count) = (positions.as_mut_slice(), 0);
        for (at, &hash) in hashes.iter().enumerate() {
            let rows = self.rows(hash);
            let tags = &self.tags[rows.start..rows.start + LANES];
            let glance = tags.iter().fold(false, |any, tag| any | (u16::from_le_bytes(*tag) == hash as u16));
            positions[count] = at as u32;
            count += usize::from(glance | (rows.end > rows.start + LANES));
        }
        &positions[..count]
    }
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

    /// The rows that may have one of `hashes`, which ascend and lie within the file's. In order of row.
    pub fn find(&self, mut hashes: &[u64]) -> Result<Vec<Match>> {
        let (mut found, mut likely, all) = (Vec::new(), Vec::new(), hashes.len());
        while let Some(&next) = hashes.first() {
            let first = self.bucket(next);
            let mut count = hashes.partition_point(|&hash| self.bucket(hash) < first + WINDOW);
            if count < WINDOW / GAP {
                count = 1 + hashes[..count]
                    .windows(2)
                    .take_while(|pair| self.bucket(pair[1]) - self.bucket(pair[0]) < GAP)
                    .count();
            }
            let (passed, (near, rest)) = (all - hashes.len(), hashes.split_at(count));
            hashes = rest;

            let mut starts = self.starts(first, self.bucket(near[count - 1]))?;
            let (base, end) = (starts[0] as usize, starts[starts.len() - 1] as usize);
            let tags = self.reader.bytes(self.tags_at + base as u64 * 2..self.tags_at + (end + LANES) as u64 * 2)?;
            let tags = tags.as_chunks::<2>().0;
            starts.iter_mut().for_each(|start| *start -= base as u32);
            let window = Window { scale: self.scale, first, starts: &starts, tags };
            let mut previous = None;
            for &at in window.likely(near, &mut likely) {
                let hash = near[at as usize];
                if previous.replace(hash) != Some(hash) {
                    let alike = window.rows(hash).filter(|&row| u16::from_le_bytes(tags[row]) == hash as u16);
                    found.extend(alike.map(|row| Match { row: (base + row) as u32, probe: passed as u32 + at }));
                }
            }
        }
        // Only a false match can be out of order or found twice.
        found.sort_by_key(|found| found.row);
        Ok(found)
    }
}
