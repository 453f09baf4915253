//! The content of a commit: everything that is live in a store at one revision. These types are the
//! store format; see `docs/store-format.md` before changing one.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use super::delta::Published;
use super::schemas::System;
use super::{Index, Journal, Table, Tally, Timeline};
use crate::columns;
use crate::error::Result;
use crate::store::{DataFile, Objects};
use crate::time::{Period, Revision, Time};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub revision: Revision,
    /// Unique to this commit.
    pub id: String,
    /// The id of the commit before it.
    pub parent: String,
    /// Of every hash in the store.
    pub seed: u64,
    /// The pipeline's SQL, without comments or locations.
    pub pipeline: String,
    /// The last revision that changed FINAL rows or what a view means.
    pub rewritten: Revision,
    pub sources: BTreeMap<String, SourceState>,
    pub views: BTreeMap<String, ViewState>,
    pub system: BTreeMap<System, Journal>,
    /// The Delta tables, by folder.
    pub published: BTreeMap<String, Published>,
    /// The processing time of the command that made it.
    pub clock: Time,
    /// How long the last batch took to read, deduplicate, maintain views, and write.
    pub stage_seconds: Vec<f64>,
    /// How many differences reconcile has recorded, by view and status.
    pub differences: BTreeMap<String, BTreeMap<String, u64>>,
    /// The table files that this commit stopped naming.
    pub removed: Vec<String>,
}

/// Column names with their Arrow types, as Arrow spells them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns(Vec<(String, String)>);

impl Columns {
    pub fn of(schema: &Schema) -> Self {
        Self(columns::names_and_types(schema).map(|(name, kind)| (name, kind.to_string())).collect())
    }

    pub fn schema(&self) -> SchemaRef {
        columns::schema(self.0.iter().map(|(name, kind)| (name, kind.parse().unwrap_or(DataType::Null))))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    pub columns: Columns,
    pub key: Vec<String>,
    pub event_time: String,
    pub log: Table,
    pub too_late: Table,
    pub conflicts: Table,
    pub quarantine: Table,
    /// The rows that have left the quarantine, for queries of earlier revisions.
    pub requeued: Table,
    pub ids: Index,
    pub ledger: Index,
    /// A hash of the location that files were last taken from.
    pub location: Option<u64>,
    /// The files that the last attempt could not read or follow, with the reason.
    pub failed_files: BTreeMap<String, String>,
    pub partition_column: Option<String>,
    pub partitions: BTreeMap<String, Partition>,
    pub watermark: Option<Time>,
    /// The partition that holds the watermark, unless all are idle.
    pub held_by: Option<String>,
    /// The processing time at which the watermark last moved.
    pub moved_at: Option<Time>,
    /// The number of the first event that was accepted after an id had been forgotten.
    pub unchecked_from: Option<u64>,
    /// Retention has dropped events up to this time.
    pub cut: Option<Time>,
    /// The sum of all batches.
    pub totals: Tally,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    /// Its greatest valid event time.
    pub newest: Time,
    /// The clock of the last run that had a valid row from it.
    pub last_seen: Time,
    pub watermark: Option<Time>,
    pub idle: bool,
}

/// How far time has come for a view's operator.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    /// Rows due before this are no longer early.
    pub closed: Time,
    /// Rows due before this are final.
    pub settled: Time,
}

impl Default for Marks {
    fn default() -> Self {
        Self { closed: Time::MIN, settled: Time::MIN }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ViewState {
    pub columns: Columns,
    /// An operator inside another view's SELECT, which has no tables of its own for users.
    pub hidden: bool,
    /// Whether its rows also say which two rows they pair.
    pub paired: bool,
    pub marks: Marks,
    /// Once it has left the pipeline: the last revision that had it, and the pipeline then.
    pub dropped: Option<(Revision, String)>,
    /// It has no rows due before this: retention had cut their events when it was filled.
    pub starts: Option<Time>,
    pub results: Results,
    pub errors: Table,
    pub operator: OperatorState,
    /// Reconcile left no difference in rows due before this time, as of this revision.
    pub reconciled: Option<(Time, Revision)>,
    /// The differences that wait for approval, by id, with when their rows are due.
    pub pending: BTreeMap<String, Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// Current FINAL rows. Each is also its own entry in the revision history.
    pub finals: Table,
    /// Current rows that are not FINAL.
    pub open: Timeline,
    /// Every version that is not in `finals`.
    pub history: Table,
    pub counts: Counts,
}

/// Of a view's current rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub open: i64,
    pub pairs: i64,
    pub unmatched: i64,
}

impl Results {
    /// The size of the files that may hold current rows due in `periods`.
    pub fn current_bytes(&self, objects: &Objects, periods: &[Period]) -> Result<u64> {
        Ok(self.finals.bytes(objects, periods)? + self.open.files().map(|file| file.size).sum::<u64>())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatorState {
    /// A window's partial aggregates.
    pub groups: Index,
    /// How often each value of a window's DISTINCT aggregates occurs.
    pub distinct: Index,
    /// The rows of a window whose aggregates cannot be merged.
    pub admitted: Index,
    pub sides: [JoinSideState; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JoinSideState {
    pub rows: Index,
    /// Outer rows with no partner, before their deadline.
    pub waiting: Timeline,
    /// Outer rows with no partner, past their deadline but not yet final.
    pub overdue: Timeline,
}

impl OperatorState {
    /// The files of each part of the state, by the part's name.
    pub fn parts(&self) -> Vec<(&'static str, Vec<&DataFile>)> {
        let [left, right] = &self.sides;
        vec![
            ("groups", self.groups.files().collect()),
            ("distinct", self.distinct.files().collect()),
            ("admitted", self.admitted.files().collect()),
            ("left", left.rows.files().collect()),
            ("left_unmatched", left.waiting.files().chain(left.overdue.files()).collect()),
            ("right", right.rows.files().collect()),
            ("right_unmatched", right.waiting.files().chain(right.overdue.files()).collect()),
        ]
    }
}

impl Snapshot {
    pub fn journal(&mut self, table: System) -> &mut Journal {
        self.system.entry(table).or_default()
    }

    /// The data files that the commit names itself, and the catalogs, which name the rest.
    pub(super) fn named(&self) -> (Vec<&DataFile>, Vec<&DataFile>) {
        let mut tables: Vec<&Table> = self.system.values().map(|journal| &journal.table).collect();
        let (mut files, mut catalogs) = (Vec::new(), Vec::new());
        for source in self.sources.values() {
            tables.extend([&source.log, &source.too_late, &source.conflicts, &source.quarantine, &source.requeued]);
            files.extend(source.ids.files().chain(source.ledger.files()));
        }
        for view in self.views.values() {
            tables.extend([&view.results.finals, &view.results.history, &view.errors]);
            files.extend(view.results.open.files());
            files.extend(view.operator.parts().into_iter().flat_map(|(_, files)| files));
        }
        files.extend(self.published.values().flat_map(Published::files));
        for (recent, older) in tables.into_iter().map(Table::named) {
            files.extend(recent);
            catalogs.extend(older);
        }
        (files, catalogs)
    }
}
