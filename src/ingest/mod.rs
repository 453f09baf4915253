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
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

pub use delivery::Delivery;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use self::discover::LandingFile;
use self::feed::Feed;
use self::judge::Judge;
use self::ledger::Known;
use self::workers::{Queue, Slot};
use crate::disk;
use crate::error::Result;
use crate::pipeline::{Source, nearest};
use crate::time::Time;

/// The sizes of the files that are fetched ahead. A larger one is more than a batch.
const AHEAD_BYTES: Range<u64> = 256 << 10..256 << 20;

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
        let slots = feeds.map(Slot::new).collect();
        Self { source: Arc::new(source.clone()), slots, next: 0, findings: Findings::default() }
    }

    pub fn files_left(&self) -> usize {
        self.slots.len() - self.next
    }

    pub fn bytes_left(&self) -> u64 {
        self.slots[self.next..].iter().map(|slot| slot.lock().file.size).sum()
    }

    /// Moves what has been decoded of the next `files` files into a delivery.
    fn deliver(&mut self, files: usize) -> Result<Delivery> {
        let (mut delivery, first) = (Delivery::default(), self.next);
        for slot in &self.slots[self.next..][..files] {
            if !slot.emptied().deliver(&self.source, &mut delivery, &mut self.findings)? {
                break;
            }
            self.next += 1;
        }
        self.read_ahead(self.next - first);
        delivery.coalesce()?;
        Ok(delivery)
    }

    /// The files of a backlog are seldom in the system's cache, and the disk can fetch them while a batch computes.
    fn read_ahead(&self, files: usize) {
        let large = self.slots[self.next..].iter().take(files).filter_map(|slot| {
            let file = &slot.lock().file;
            Some((file.local_path().filter(|_| AHEAD_BYTES.contains(&file.size))?.to_owned(), file.size))
        });
        let large: Vec<_> = large.collect();
        if !large.is_empty() {
            let fetch = move || large.iter().for_each(|(path, size)| disk::read_ahead(path, *size));
            drop(std::thread::Builder::new().spawn(fetch));
        }
    }
}

/// Each source's next rows: about `budget` bytes of them in memory, from at most `files` files, in all.
pub fn take(intakes: &mut [Intake], budget: usize, mut files: usize, clock: Time, seed: u64) -> Result<Vec<Delivery>> {
    let shares = intakes.iter().map(|intake| {
        let share = files.min(intake.files_left());
        files -= share;
        share
    });
    let shares: Vec<_> = shares.collect();
    let queues = intakes.iter().zip(&shares).filter(|(_, share)| **share > 0).map(|(intake, &share)| {
        let judge = Judge { source: &intake.source, clock, seed };
        Queue::new(&intake.source, judge, &intake.slots[intake.next..][..share])
    });
    workers::decode(&queues.collect::<Vec<_>>(), budget);
    intakes.par_iter_mut().zip(shares).map(|(intake, share)| intake.deliver(share)).collect()
}
