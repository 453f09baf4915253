//! From landing files to typed rows, on all cores and in bounded batches. Every row of every file is
//! delivered exactly once, in path order, as valid or as quarantined.

pub mod convert;
pub mod decode;
mod delivery;
pub mod discover;
mod feed;
pub mod judge;
pub mod ledger;
pub mod sample;
pub mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use delivery::Delivery;
use xxhash_rust::xxh3::xxh3_64;

use self::discover::LandingFile;
use self::feed::{Feed, guarded};
use self::judge::Judge;
use self::ledger::Known;
use crate::columns::value_bytes;
use crate::error::Result;
use crate::pipeline::{Source, nearest};
use crate::time::Time;

/// Further threads for a bucket, which mostly wait.
const DOWNLOADERS: usize = 8;
/// What a row costs beyond its values: its origin, hashes and place in the sort.
const ROW_BYTES: usize = 56;

/// What the operator should hear of.
#[derive(Default)]
pub struct Findings {
    /// Things to look at: they make the exit status 3.
    pub problems: Vec<String>,
    pub notices: Vec<String>,
    /// For each declared column: how many files lacked it, and what to say of the first.
    lacking: BTreeMap<String, (usize, String)>,
}

impl Findings {
    fn lack(&mut self, column: &str, path: &str, others: &BTreeSet<String>) {
        let hint = || {
            nearest(column, others.iter().map(String::as_str))
                .filter(|name| !column.contains('.') || strsim::jaro(name, column) > 0.7)
                .map(|name| format!("; the nearest name there is '{name}'"))
                .unwrap_or_default()
        };
        self.lacking
            .entry(column.to_owned())
            .or_insert_with(|| (0, format!("{path} has the column {column}{}", hint())))
            .0 += 1;
    }

    /// The notices, with those about missing columns.
    pub fn all_notices(&self) -> impl Iterator<Item = String> + '_ {
        let more =
            |files: usize| if files > 1 { format!(" (and so for {} more files)", files - 1) } else { String::new() };
        self.notices
            .iter()
            .cloned()
            .chain(self.lacking.values().map(move |(files, first)| format!("no row of {first}{}", more(*files))))
    }
}

struct Slot {
    feed: Mutex<Feed>,
    /// Of rows decoded and not yet delivered.
    bytes: AtomicUsize,
}

impl Slot {
    fn lock(&self) -> MutexGuard<'_, Feed> {
        self.feed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The files that one run has to take from one source.
pub struct Intake {
    source: Arc<Source>,
    slots: Vec<Slot>,
    /// The first that is not finished with.
    next: usize,
    pub findings: Findings,
}

impl Intake {
    /// `known` is what the ledger says of each of `files`.
    pub fn new(source: &Source, files: Vec<LandingFile>, known: Vec<Option<Known>>) -> Self {
        let settings = xxh3_64(format!("{:?}{:?}", source.spelling, source.columns).as_bytes());
        let feeds = files.into_iter().zip(known).filter_map(|(file, known)| Feed::new(file, known, settings));
        let slots = feeds.map(|feed| Slot { feed: Mutex::new(feed), bytes: AtomicUsize::new(0) }).collect();
        Self { source: Arc::new(source.clone()), slots, next: 0, findings: Findings::default() }
    }

    pub fn files_left(&self) -> usize {
        self.slots.len() - self.next
    }

    pub fn bytes_left(&self) -> u64 {
        self.slots[self.next..].iter().map(|slot| slot.lock().file.size).sum()
    }

    /// The next rows: about `budget` bytes of them in memory, from at most `files` files.
    pub fn take(&mut self, budget: usize, files: usize, clock: Time, seed: u64) -> Result<Delivery> {
        let slots = &self.slots[self.next..][..files.min(self.files_left())];
        let downloaders = if slots.first().is_some_and(|slot| slot.lock().file.is_remote()) { DOWNLOADERS } else { 0 };
        let threads = rayon::current_num_threads();
        let work = Work {
            source: &self.source,
            judge: Judge { source: &self.source, clock, seed },
            slots,
            budget,
            reach: 2 * threads + downloaders,
            front: 0.into(),
            bytes: 0.into(),
        };
        std::thread::scope(|waiting| {
            (0..downloaders).for_each(|_| drop(waiting.spawn(|| work.run())));
            rayon::scope(|cores| (0..threads).for_each(|_| cores.spawn(|_| work.run())));
        });

        let mut delivery = Delivery::default();
        for slot in slots {
            slot.bytes.store(0, Relaxed);
            if !slot.lock().deliver(&self.source, &mut delivery, &mut self.findings)? {
                break;
            }
            self.next += 1;
        }
        delivery.coalesce()?;
        Ok(delivery)
    }
}

/// Workers share the first unfinished file. One that finds it busy reading starts on a later file,
/// whose rows wait for their turn, in this batch or the next.
struct Work<'a> {
    source: &'a Arc<Source>,
    judge: Judge<'a>,
    slots: &'a [Slot],
    budget: usize,
    /// How many files may be open at once.
    reach: usize,
    front: AtomicUsize,
    bytes: AtomicUsize,
}

impl<'a> Work<'a> {
    fn claim(&self) -> Option<(&'a Slot, MutexGuard<'a, Feed>)> {
        while self.bytes.load(Relaxed) < self.budget {
            let front = self.front.load(Relaxed);
            let (first, later) = self.slots[front..].split_first()?;
            let later = &later[..later.len().min(self.reach)];
            let free =
                |slot: &'a Slot| slot.feed.try_lock().ok().filter(|feed| !feed.has_ended()).map(|feed| (slot, feed));
            let has_room = || later.iter().map(|slot| slot.bytes.load(Relaxed)).sum::<usize>() < self.budget / 4;
            let (slot, feed) = first
                .feed
                .try_lock()
                .ok()
                .map(|feed| (first, feed))
                .or_else(|| later.iter().filter(|_| has_room()).find_map(free))
                .unwrap_or_else(|| (first, first.lock()));
            if !feed.has_ended() {
                return Some((slot, feed));
            }
            self.front.fetch_max(front + 1, Relaxed);
        }
        None
    }

    fn run(&self) {
        while let Some((slot, mut feed)) = self.claim() {
            let Some((number, task)) = feed.pull(self.source) else { continue };
            let (path, mut pieces) = (feed.file.path.clone(), Vec::new());
            drop(feed);
            let decoded = guarded(|| {
                (task.decode)(&mut |decoded| {
                    let piece = self.judge.judge(&path, decoded)?;
                    let rejected: usize = piece.rejects.iter().map(|reject| 2 * reject.raw.len() + 256).sum();
                    let bytes = value_bytes(&piece.valid) + piece.read * ROW_BYTES + rejected;
                    [&slot.bytes, &self.bytes].iter().for_each(|count| _ = count.fetch_add(bytes, Relaxed));
                    pieces.push(piece);
                    Ok(())
                })
            });
            slot.lock().complete(number, decoded.map(|()| (pieces, task.reaches)));
        }
    }
}
