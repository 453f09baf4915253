//! Sorting and searching for values that are spread evenly, as hashes are. Other values come out
//! right too, only slower.

use rayon::prelude::*;

use crate::columns::counters;

/// Values that are sorted at a time, in the processor's cache.
const BUCKET_VALUES: usize = 8192;
const PIECE_VALUES: usize = 1 << 16;

/// Hashes in ascending order, each with the position it had. Equal hashes keep their order.
#[derive(Default)]
pub struct Sorted {
    pub hashes: Vec<u64>,
    pub positions: Vec<u32>,
}

impl Sorted {
    pub fn new(unsorted: &[u64]) -> Self {
        Self::of([unsorted])
    }

    /// Positions count through all the `pieces`. Two counting passes leave almost nothing to compare.
    pub fn of<'a>(pieces: impl IntoIterator<Item = &'a [u64]>) -> Self {
        let mut length = 0;
        let pieces = pieces.into_iter().flat_map(|piece| piece.chunks(PIECE_VALUES));
        let pieces: Vec<_> = pieces.map(|piece| (length as u32, (length += piece.len(), piece).1)).collect();
        let Some((least, greatest)) = (pieces.par_iter().map(|(_, piece)| extremes(piece)))
            .reduce_with(|one, other| (one.0.min(other.0), one.1.max(other.1)))
        else {
            return Self::default();
        };
        let buckets = (length / BUCKET_VALUES).clamp(1, 1024);
        let scale = Scale::new(least, greatest, buckets as u64);
        let dealt = pieces.par_iter().map(|&(first, piece)| {
            let mut dealt = Self::zeroed(piece.len());
            let ends = distribute(piece, first.., scale, buckets, &mut dealt.hashes, &mut dealt.positions);
            (dealt, ends)
        });
        let (dealt, mut sorted) = rayon::join(|| dealt.collect::<Vec<_>>(), || Self::zeroed(length));
        let shares = |bucket: usize| {
            let start = move |ends: &[u32]| bucket.checked_sub(1).map_or(0, |before| ends[before] as usize);
            dealt.iter().map(move |(piece, ends)| (piece, start(ends)..ends[bucket] as usize))
        };

        let (mut hashes, mut positions) = (&mut sorted.hashes[..], &mut sorted.positions[..]);
        let places = (0..buckets).filter_map(|bucket| {
            let length = shares(bucket).map(|(_, share)| share.len()).sum();
            Some((bucket, hashes.split_off_mut(..length)?, positions.split_off_mut(..length)?))
        });
        places.collect::<Vec<_>>().into_par_iter().for_each_init(Self::default, |from, (bucket, hashes, positions)| {
            from.hashes.clear();
            from.positions.clear();
            for (piece, share) in shares(bucket) {
                from.hashes.extend(&piece.hashes[share.clone()]);
                from.positions.extend(&piece.positions[share]);
            }
            sort_bucket(from, hashes, positions);
        });
        sorted
    }

    fn zeroed(length: usize) -> Self {
        Self { hashes: vec![0; length], positions: vec![0; length] }
    }

    /// Keeps the hashes whose position passes `test`.
    pub fn retain(&mut self, test: impl Fn(usize) -> bool) {
        let mut kept = 0;
        for at in 0..self.hashes.len() {
            (self.hashes[kept], self.positions[kept]) = (self.hashes[at], self.positions[at]);
            kept += usize::from(test(self.positions[at] as usize));
        }
        self.hashes.truncate(kept);
        self.positions.truncate(kept);
    }
}

/// Where each of `count` slots would start, were values with these `slots` put in order.
pub fn slot_starts(slots: impl Iterator<Item = usize>, count: usize) -> Vec<u32> {
    let (mut starts, mut total) = (counters::<u32>(count), 0);
    slots.for_each(|slot| starts[slot] += 1);
    starts.iter_mut().for_each(|count| total += std::mem::replace(count, total));
    starts
}

/// The positions of `keys`, which are all below `limit`, in their order. Equal keys keep theirs.
pub fn counted_order(keys: &[u32], limit: usize) -> Vec<u32> {
    let (mut next, mut order) = (slot_starts(keys.iter().map(|&key| key as usize), limit), vec![0; keys.len()]);
    for (position, &key) in (0..).zip(keys) {
        order[next[key as usize] as usize] = position;
        next[key as usize] += 1;
    }
    order
}

/// The `values` at `positions`.
pub fn picked<T: Copy>(values: &[T], positions: &[u32]) -> Vec<T> {
    positions.iter().map(|&row| values[row as usize]).collect()
}

fn extremes(hashes: &[u64]) -> (u64, u64) {
    hashes.iter().fold((u64::MAX, 0), |(least, greatest), &hash| (least.min(hash), greatest.max(hash)))
}

/// Deals `hashes` into the `slots` of `scale`, and gives where each slot ends.
fn distribute(
    hashes: &[u64],
    positions: impl Iterator<Item = u32>,
    scale: Scale,
    slots: usize,
    to: &mut [u64],
    to_positions: &mut [u32],
) -> Vec<u32> {
    let mut next = slot_starts(hashes.iter().map(|&hash| scale.of(hash) as usize), slots);
    for (&hash, position) in hashes.iter().zip(positions) {
        let slot = &mut next[scale.of(hash) as usize];
        (to[*slot as usize], to_positions[*slot as usize]) = (hash, position);
        *slot += 1;
    }
    next
}

fn sort_bucket(from: &Sorted, hashes: &mut [u64], positions: &mut [u32]) {
    if hashes.is_empty() {
        return;
    }
    let (least, greatest) = extremes(&from.hashes);
    let slots = (hashes.len() * 2).min(((greatest - least) as usize).saturating_add(1).saturating_mul(2));
    distribute(
        &from.hashes,
        from.positions.iter().copied(),
        Scale::new(least, greatest, slots as u64),
        slots,
        hashes,
        positions,
    );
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
