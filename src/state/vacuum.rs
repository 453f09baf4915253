//! Deletes what no commit needs. It is safe beside readers, which get a grace period, and beside
//! writers, whose files are for a revision that is not yet committed.

use std::collections::HashSet;

use serde::Deserialize;

use super::{Head, STATE, TABLES, delta};
use crate::error::Result;
use crate::store::{Transaction, log};
use crate::time::{Clock, Revision, Span, Time};

/// How long a query may go on reading files that newer commits have replaced.
pub const GRACE: Span = Span::HOUR;
/// Commits that stay however old they are, so that a slow writer can confirm its own.
const KEPT_COMMITS: usize = 8;
const COMMITS_PER_RUN: usize = 4;
/// Orphans come only from crashes, and finding them takes a listing of the whole store.
const SWEEP_EVERY: u64 = 1024;

/// What a vacuum deleted, or would.
#[derive(Debug, Default)]
pub struct Vacuumed {
    /// The files, by their path in the store.
    pub files: Vec<String>,
    /// Their size.
    pub bytes: u64,
}

#[derive(Default, Deserialize)]
struct Link {
    id: String,
    parent: String,
    removed: Vec<String>,
}

fn link(head: &Head, revision: Revision) -> Result<Link> {
    Ok(log::read(&head.objects, revision)?.unwrap_or_default())
}

/// How many commits took effect before `before`. One may have been published as late as the next was made.
fn settled_commits(head: &Head, before: Time) -> usize {
    let by_successor = head.entries.iter().skip(1).chain(head.entries.last());
    by_successor.take_while(|(_, written)| *written <= before).count()
}

fn old_commits(head: &Head, before: Time) -> usize {
    settled_commits(head, before).min(head.entries.len().saturating_sub(KEPT_COMMITS))
}

/// A run's share of the work.
pub(super) fn after_commit(head: &mut Head) -> Result<()> {
    if head.snapshot.revision.0.is_multiple_of(SWEEP_EVERY) {
        return sweep(head, GRACE, false).map(drop);
    }
    let old = old_commits(head, Clock::System.now() - GRACE).min(COMMITS_PER_RUN);
    for (revision, _) in head.entries.drain(..old).collect::<Vec<_>>() {
        let commit = link(head, revision)?;
        // The commit of a writer that overslept is no part of the chain, and what it removed is live.
        if !commit.removed.is_empty() && link(head, revision.next())?.parent == commit.id {
            head.objects.delete(&commit.removed)?;
        }
        head.objects.delete(&[log::path(revision)])?;
    }
    Ok(())
}

/// Deletes old commits, the files that they removed, and the files of commits that never happened.
pub fn sweep(head: &mut Head, grace: Span, dry_run: bool) -> Result<Vacuumed> {
    if !dry_run {
        head.catch_up()?;
    }
    let before = Clock::System.now() - grace;
    let mut needed: HashSet<String> = head.live_files()?.into_iter().map(|file| file.path).collect();
    for &(revision, _) in &head.entries[settled_commits(head, before)..] {
        needed.extend(link(head, revision)?.removed);
    }
    let old = old_commits(head, before);
    needed.extend(head.entries[old..].iter().map(|(revision, _)| log::path(*revision)));

    let mut vacuumed = Vacuumed::default();
    for folder in [STATE, TABLES, log::FOLDER] {
        let mut listed = head.objects.list(folder)?;
        listed.sort_unstable_by(|a, b| a.location.cmp(&b.location));
        for meta in listed {
            let path = meta.location.to_string();
            if Transaction::revision_of(&path).is_some_and(|revision| revision <= head.snapshot.revision)
                && !needed.contains(&path)
                && !meta.location.parts().any(|part| part.as_ref() == delta::FOLDER)
            {
                vacuumed.bytes += meta.size;
                vacuumed.files.push(path);
            }
        }
    }
    if !dry_run {
        let (commits, files): (Vec<_>, Vec<_>) =
            vacuumed.files.iter().cloned().partition(|path| path.starts_with(log::FOLDER));
        head.objects.delete(&files)?;
        // Strictly oldest first: writers rely on it.
        commits.chunks(1).try_for_each(|commit| head.objects.delete(commit))?;
        head.entries.drain(..old);
    }
    Ok(vacuumed)
}
