//! One file on its way in: from where the ledger left it to the entry that the next commit records.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use super::decode::{self, Next, Stop, Task, Tasks};
use super::discover::LandingFile;
use super::judge::{Piece, expected_names};
use super::ledger::{Entry, Known, Position, Status};
use super::{Delivery, Findings};
use crate::error::Result;
use crate::pipeline::Source;

thread_local! {
    static DECODING: Cell<bool> = const { Cell::new(false) };
}

/// The Parquet and Arrow readers panic on some damaged files. That is the file's fault, not the run's.
pub fn guarded<T>(decode: impl FnOnce() -> Result<T, Stop>) -> Result<T, Stop> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !DECODING.get() {
                report(panic)
            }
        }));
    });
    let was_decoding = DECODING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    DECODING.set(was_decoding);
    outcome.unwrap_or_else(|cause| {
        let cause = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref::<&str>().copied());
        Err(Stop::Undecodable(format!("its content is damaged ({})", cause.unwrap_or("the decoder gave up"))))
    })
}

enum Ending {
    Complete,
    Waiting,
    Stopped(Stop),
}

pub struct Feed {
    pub file: LandingFile,
    /// The file's version together with the settings that it is read by.
    attempt: u64,
    known: Option<Known>,
    /// How far deliveries have taken it.
    at: Position,
    tasks: Option<Box<dyn Tasks>>,
    issued: usize,
    done: BTreeMap<usize, Result<(Vec<Piece>, Position), Stop>>,
    ending: Option<Ending>,
    grew: bool,
    /// Over this run: rows read, rows valid, declared columns seen, and the file's other names.
    read: usize,
    valid: usize,
    seen: Vec<bool>,
    unclaimed: BTreeSet<String>,
}

impl Feed {
    /// `None` if there is nothing to do for the file. One that failed is tried again when it, or `settings`, change.
    pub fn new(file: LandingFile, known: Option<Known>, settings: u64) -> Option<Self> {
        let attempt = file.version ^ settings;
        let is_settled = known.is_some_and(|known| match known.status {
            Status::Taken | Status::Changed => known.version == file.version,
            Status::Failed => known.version == attempt,
            Status::Partial => false,
        });
        let at = known.map(|known| known.position).filter(|position| position.rows > 0).unwrap_or_default();
        let (done, unclaimed) = Default::default();
        (!is_settled).then_some(Self {
            file,
            attempt,
            known,
            at,
            tasks: None,
            issued: 0,
            done,
            ending: None,
            grew: false,
            read: 0,
            valid: 0,
            seen: Vec::new(),
            unclaimed,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// The next task and its number, which [`Self::complete`] takes back.
    pub fn pull(&mut self, source: &Arc<Source>) -> Option<(usize, Task)> {
        let next = guarded(|| match &mut self.tasks {
            Some(tasks) => tasks.next(),
            None => match decode::open(source, &self.file, self.at) {
                // With a key, reading it all again is safe: what was counted is now a duplicate.
                Err(Stop::Rewritten) if !source.key.is_empty() => {
                    let mut tasks = decode::open(source, &self.file, Position::default())?;
                    let next = tasks.next()?;
                    (self.at, self.tasks) = (Position::default(), Some(tasks));
                    Ok(next)
                }
                opened => self.tasks.insert(opened?).next(),
            },
        });
        self.grew |= matches!(next, Ok(Next::GrownLine(_)));
        self.ending = Some(match next {
            Ok(Next::Task(task) | Next::GrownLine(task)) => {
                self.issued += 1;
                return Some((self.issued, task));
            }
            Ok(Next::Wait) => Ending::Waiting,
            Ok(Next::End) => Ending::Complete,
            Err(stop) => Ending::Stopped(stop),
        });
        self.tasks = None;
        None
    }

    pub fn complete(&mut self, number: usize, outcome: Result<(Vec<Piece>, Position), Stop>) {
        if outcome.is_err() {
            self.ending.get_or_insert(Ending::Complete);
        }
        self.done.insert(number, outcome);
    }

    /// Moves what has been decoded into `delivery`, and says whether the file is finished with.
    pub fn deliver(&mut self, source: &Source, delivery: &mut Delivery, findings: &mut Findings) -> Result<bool> {
        let mut decoded = Vec::new();
        for outcome in std::mem::take(&mut self.done).into_values() {
            match outcome {
                Ok(done) => decoded.push(done),
                Err(stop) => {
                    self.ending = Some(Ending::Stopped(stop));
                    break;
                }
            }
        }
        // A file cut short is mostly one still being written, and is better taken whole once it is.
        if matches!(self.ending, Some(Ending::Stopped(_))) {
            decoded.clear();
        }
        let before = self.at;
        for (pieces, reached) in decoded {
            for mut piece in pieces {
                (self.read, self.valid) = (self.read + piece.read, self.valid + piece.valid.num_rows());
                self.seen.resize(piece.seen.len(), false);
                self.seen.iter_mut().zip(&piece.seen).for_each(|(seen, now)| *seen |= now);
                self.unclaimed.append(&mut piece.unclaimed);
                let first = self.at.rows + 1;
                self.at.rows += piece.read as i64;
                delivery.add(&self.file.path, piece, |row| first + row)?;
            }
            self.at = Position { rows: self.at.rows, ..reached };
        }

        let (status, detail) = self.report(source, findings);
        let known = Known {
            status,
            version: if status == Status::Failed { self.attempt } else { self.file.version },
            position: self.at,
        };
        let is_news = self.at != before
            || self.has_ended() && self.known != Some(known) && (status != Status::Partial || detail.is_some());
        if is_news {
            delivery.ledger.push(Entry {
                path: self.file.path.clone(),
                size: self.file.size,
                modified: self.file.modified,
                known,
                detail,
            });
            self.known = Some(known);
        }
        Ok(self.has_ended())
    }

    fn report(&self, source: &Source, findings: &mut Findings) -> (Status, Option<String>) {
        let path = &self.file.path;
        let (status, problem) = match &self.ending {
            None => return (Status::Partial, None),
            Some(Ending::Complete) => (Status::Taken, None),
            Some(Ending::Waiting) => {
                findings.notices.push(format!(
                    "{path}: its last line has no line end, and is taken once the file has been still for 2 seconds"
                ));
                (Status::Partial, None)
            }
            // It was deleted since it was listed.
            Some(Ending::Stopped(Stop::Io(cause))) if cause.kind() == std::io::ErrorKind::NotFound => {
                (Status::Partial, None)
            }
            Some(Ending::Stopped(Stop::Io(cause))) => {
                (Status::Partial, Some(format!("cannot be read: {cause}. The next run tries again")))
            }
            Some(Ending::Stopped(Stop::Undecodable(cause))) => (
                Status::Failed,
                Some(format!("cannot be decoded: {cause}. It is tried again when it or the table changes")),
            ),
            Some(Ending::Stopped(Stop::Rewritten)) => {
                let left = "was rewritten after it was taken, and is left: with no PRIMARY KEY its rows cannot be told from those counted. Put new rows in a new file";
                (Status::Changed, Some(left.to_owned()))
            }
        };
        findings.problems.extend(problem.iter().map(|problem| format!("{path} {problem}")));
        if self.grew {
            findings.problems.push(format!(
                "{path}: a line grew after it was taken; one of its two forms is in {}_quarantine",
                source.name
            ));
        } else if self.read > 0 && self.valid == 0 {
            findings
                .problems
                .push(format!("{path}: all {} new rows were quarantined; see {}_quarantine", self.read, source.name));
        }
        let had_names = self.seen.contains(&true) || !self.unclaimed.is_empty() || self.valid > 0;
        for (name, _) in
            expected_names(source).zip(&self.seen).filter(|(_, seen)| !**seen && self.read > 0 && had_names)
        {
            findings.lack(&name, path, &self.unclaimed);
        }
        (status, problem)
    }
}
