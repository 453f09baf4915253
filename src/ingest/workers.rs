//! Decodes files on all cores until a batch is full. The source that is furthest behind in event time
//! goes first, so that the rows that a join pairs mostly come in one batch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::feed::{Feed, guarded};
use super::judge::Judge;
use crate::columns::{micros, value_bytes};
use crate::pipeline::Source;

/// Further threads for a bucket, which mostly wait.
const DOWNLOADERS: usize = 8;
/// What a row costs beyond its values: its origin, hashes and place in the sort.
const ROW_BYTES: usize = 56;

pub struct Slot {
    feed: Mutex<Feed>,
    /// Of rows decoded and not yet delivered.
    bytes: AtomicUsize,
}

impl Slot {
    pub fn new(feed: Feed) -> Self {
        Self { feed: Mutex::new(feed), bytes: 0.into() }
    }

    pub fn lock(&self) -> MutexGuard<'_, Feed> {
        self.feed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The feed, for one who will take all its decoded rows.
    pub fn emptied(&self) -> MutexGuard<'_, Feed> {
        self.bytes.store(0, Relaxed);
        self.lock()
    }
}

/// One source's files. Workers share the first unfinished one. A worker that finds it busy reading
/// starts on a later file, whose rows wait for their turn, in this batch or the next.
pub struct Queue<'a> {
    source: &'a Arc<Source>,
    judge: Judge<'a>,
    slots: &'a [Slot],
    front: AtomicUsize,
    /// The time of a row that was lately decoded.
    reached: AtomicI64,
}

/// How far workers may run ahead of a queue's first file.
#[derive(Clone, Copy)]
struct Reach {
    files: usize,
    bytes: usize,
}

impl<'a> Queue<'a> {
    pub fn new(source: &'a Arc<Source>, judge: Judge<'a>, slots: &'a [Slot]) -> Self {
        Self { source, judge, slots, front: 0.into(), reached: i64::MIN.into() }
    }

    fn has_more(&self) -> bool {
        self.front.load(Relaxed) < self.slots.len()
    }

    fn claim(&self, reach: Reach) -> Option<(&'a Slot, MutexGuard<'a, Feed>)> {
        let front = self.front.load(Relaxed);
        let (first, later) = self.slots[front..].split_first()?;
        let later = &later[..later.len().min(reach.files)];
        let free = |slot: &'a Slot| slot.feed.try_lock().ok().filter(|feed| !feed.has_ended()).map(|feed| (slot, feed));
        let has_room = || later.iter().map(|slot| slot.bytes.load(Relaxed)).sum::<usize>() < reach.bytes;
        let (slot, feed) = (first.feed.try_lock().ok().map(|feed| (first, feed)))
            .or_else(|| later.iter().filter(|_| has_room()).find_map(free))
            .unwrap_or_else(|| (first, first.lock()));
        if feed.has_ended() {
            self.front.fetch_max(front + 1, Relaxed);
            return None;
        }
        Some((slot, feed))
    }

    /// Decodes one task, if there is one, and counts its rows into `held`.
    fn step(&self, reach: Reach, held: &AtomicUsize) {
        let Some((slot, mut feed)) = self.claim(reach) else { return };
        let Some((number, task)) = feed.pull(self.source) else { return };
        let (path, mut pieces) = (feed.file.path.clone(), Vec::new());
        drop(feed);
        let decoded = guarded(|| {
            (task.decode)(&mut |decoded| {
                let piece = self.judge.judge(&path, decoded)?;
                let rejected: usize = piece.rejects.iter().map(|reject| 2 * reject.raw.len() + 256).sum();
                let bytes = value_bytes(&piece.valid) + piece.read * ROW_BYTES + rejected;
                [&slot.bytes, held].iter().for_each(|count| _ = count.fetch_add(bytes, Relaxed));
                let times = micros(piece.valid.column(self.source.time));
                times.get(times.len() / 2).into_iter().for_each(|&time| self.reached.store(time, Relaxed));
                pieces.push(piece);
                Ok(())
            })
        });
        slot.lock().complete(number, decoded.map(|()| (pieces, task.reaches)));
    }
}

/// Decodes about `budget` bytes of rows, or all that `queues` have. No queue is empty.
pub fn decode(queues: &[Queue<'_>], budget: usize) {
    let downloaders = if queues.iter().any(|queue| queue.slots[0].lock().file.is_remote()) { DOWNLOADERS } else { 0 };
    let (threads, held) = (rayon::current_num_threads(), AtomicUsize::new(0));
    let reach = Reach { files: 2 * threads + downloaders, bytes: budget / 4 / queues.len().max(1) };
    let behind = || queues.iter().filter(|queue| queue.has_more()).min_by_key(|queue| queue.reached.load(Relaxed));
    let work = || {
        while let Some(queue) = behind().filter(|_| held.load(Relaxed) < budget) {
            queue.step(reach, &held);
        }
    };
    std::thread::scope(|waiting| {
        (0..downloaders).for_each(|_| drop(waiting.spawn(work)));
        rayon::scope(|cores| (0..threads).for_each(|_| cores.spawn(|_| work())));
    });
}
