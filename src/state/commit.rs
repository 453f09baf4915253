//! The head of the log, and the step from it to the next revision. A commit is all or nothing, and
//! one that is reported as made is the newest link of one unbroken chain.

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use serde_json::json;

use super::schemas::System;
use super::table::read_catalog;
use super::{STATE, Snapshot, delta, vacuum};
use crate::error::{Error, Result};
use crate::store::{DataFile, Objects, Transaction, log};
use crate::time::{Clock, Revision, Time};

pub struct Head {
    pub objects: Objects,
    pub snapshot: Snapshot,
    /// The log as it was listed: each revision, and when it was written.
    pub(super) entries: Vec<(Revision, Time)>,
    server_checked: bool,
    /// Whether the Delta tables are known to show the snapshot.
    is_published: bool,
}

#[derive(Deserialize)]
struct Id {
    id: String,
}

impl Head {
    /// The newest commit, or an empty snapshot at revision 0.
    pub fn load(objects: &Objects) -> Result<Self> {
        loop {
            let entries = log::entries(objects)?;
            let snapshot = match entries.last() {
                None => Some(Snapshot { seed: uuid::Uuid::new_v4().as_u64_pair().1, ..Snapshot::default() }),
                // Vacuum may have taken it since the listing, in which case there is a newer one.
                Some(&(revision, _)) => log::read(objects, revision)?,
            };
            if let Some(snapshot) = snapshot {
                return Ok(Self {
                    objects: objects.clone(),
                    snapshot,
                    entries,
                    server_checked: objects.local_folder().is_some(),
                    is_published: false,
                });
            }
        }
    }

    /// As [`Self::load`], for commands that need a store to be there.
    pub fn load_existing(objects: &Objects) -> Result<Self> {
        let head = Self::load(objects)?;
        if head.entries.is_empty() {
            return Err(Error::Usage(format!(
                "there is no store at {}; check the path, or make one with `latecomer run`",
                objects.url
            )));
        }
        Ok(head)
    }

    /// Whether the store's commit `revision` has this `id`, or has left the log so that nobody can tell.
    pub fn may_have_made(objects: &Objects, revision: Revision, id: &str) -> Result<bool> {
        match log::read::<Id>(objects, revision)? {
            Some(found) => Ok(found.id == id),
            None => Ok(log::entries(objects)?.first().is_some_and(|(oldest, _)| revision < *oldest)),
        }
    }

    pub fn begin(&self, clock: Time) -> Transaction {
        Transaction::new(&self.objects, self.snapshot.revision.next(), clock, self.snapshot.seed)
    }

    /// Makes `next` the store's newest revision. `command` goes into `system.commits`.
    pub fn commit(&mut self, tx: Transaction, mut next: Snapshot, command: &str) -> Result<()> {
        let written_at = Clock::System.now();
        next.journal(System::Commits).record(
            json!({"revision": tx.revision, "command": command, "clock": tx.clock, "committed_at": written_at}),
        );
        for (table, journal) in &mut next.system {
            journal.spill(&tx, &table.shape())?;
            journal.table.tidy(&tx, &table.shape(), None)?;
        }
        self.make_ready()?;
        tx.flush()?;
        delta::prepare(&tx, &self.snapshot, &mut next)?;
        tx.flush()?;

        // Queries may still be reading table files, but only the next commit reads state.
        let (before, after) = changed_files(&self.objects, &self.snapshot, &next)?;
        let (mut unused, removed): (Vec<_>, _) =
            before.difference(&after).cloned().partition(|path| path.starts_with(STATE));
        (next.revision, next.id, next.removed) = (tx.revision, uuid::Uuid::new_v4().simple().to_string(), removed);
        (next.parent, next.clock) = (self.snapshot.id.clone(), tx.clock);
        // From here the commit may land whatever is reported, so its files must stay.
        let written = tx.take_written();
        let appended = log::append(&self.objects, tx.revision, &next);
        if let Err(Error::LostRace(_)) = appended {
            let _ = self.objects.delete(&written);
        }
        appended?;
        self.check_still_linked(&next)?;

        self.entries.push((tx.revision, written_at));
        (self.snapshot, self.is_published) = (next, false);
        delta::write_missing(&self.objects, &self.snapshot, true)?;
        self.is_published = true;

        // The commit stands whether or not these go; a later sweep finds what stays.
        unused.extend(written.into_iter().filter(|path| !after.contains(path)));
        let _ = self.objects.delete(&unused).and_then(|()| vacuum::after_commit(self));
        self.objects.trim_cache();
        Ok(())
    }

    /// What must come before a commit. Doing it again costs nothing.
    pub fn make_ready(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.server_checked, true) {
            log::check_conditional_writes(&self.objects)?;
        }
        self.catch_up()
    }

    /// Publishes what a crash after the newest commit left unpublished.
    pub fn catch_up(&mut self) -> Result<()> {
        if !self.is_published && delta::write_missing(&self.objects, &self.snapshot, false)? {
            // Delta readers' grace starts only now.
            self.entries.last_mut().into_iter().for_each(|(_, written)| *written = Clock::System.now());
        }
        self.is_published = true;
        Ok(())
    }

    /// A writer that slept past the log's retention can win a number that was freed. Entries are
    /// deleted oldest first, so then the commit that it built on is gone too.
    fn check_still_linked(&self, next: &Snapshot) -> Result<()> {
        let linked = match self.snapshot.revision {
            Revision(0) => log::entries(&self.objects)?.get(1).is_none_or(|(second, _)| *second == Revision(2)),
            base => log::read::<Id>(&self.objects, base)?.is_some_and(|found| found.id == self.snapshot.id),
        };
        if linked { Ok(()) } else { Err(Error::LostRace(next.revision)) }
    }

    /// A winner deletes state that a loser is still reading, so a loser may first meet a missing file.
    pub fn explain(&self, error: Error) -> Error {
        let overtaken = || {
            log::entries(&self.objects)
                .is_ok_and(|entries| entries.last().is_some_and(|(last, _)| *last > self.snapshot.revision))
        };
        match error {
            Error::Damaged { .. } | Error::Engine(_) | Error::Io { .. } if overtaken() => {
                Error::LostRace(self.snapshot.revision.next())
            }
            error => error,
        }
    }

    /// Every file that the snapshot needs.
    pub fn live_files(&self) -> Result<Vec<DataFile>> {
        let (files, catalogs) = self.snapshot.named();
        with_entries(&self.objects, files, catalogs)
    }
}

fn with_entries(objects: &Objects, files: Vec<&DataFile>, catalogs: Vec<&DataFile>) -> Result<Vec<DataFile>> {
    let mut all: Vec<_> = files.into_iter().cloned().collect();
    for catalog in catalogs {
        all.extend(read_catalog(objects, catalog)?);
        all.push(catalog.clone());
    }
    Ok(all)
}

/// The paths that each snapshot needs, leaving out the catalogs that they share.
fn changed_files(
    objects: &Objects,
    before: &Snapshot,
    after: &Snapshot,
) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
    let paths = |of: &Snapshot, other: &Snapshot| -> Result<BTreeSet<String>> {
        let shared: HashSet<_> = other.named().1.into_iter().map(|catalog| &catalog.path).collect();
        let (files, mut catalogs) = of.named();
        catalogs.retain(|catalog| !shared.contains(&catalog.path));
        Ok(with_entries(objects, files, catalogs)?.into_iter().map(|file| file.path).collect())
    };
    Ok((paths(before, after)?, paths(after, before)?))
}
