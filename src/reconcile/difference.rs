//! Differences as people read them and as `system.reconciliations` keeps them. An id is a hash of the
//! row's two forms, so it stays the same until either changes.

use std::collections::BTreeMap;
use std::fmt;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::kernels::numeric::{neg, sub};
use arrow::datatypes::DataType;
use serde::Serialize;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::ReconcileOptions;
use crate::columns::{self, CHUNK_ROWS, display};
use crate::error::Result;
use crate::hash::result_key;
use crate::pipeline::View;
use crate::state::schemas::System;
use crate::time::{Revision, Time};

/// A result row as it was streamed and as it was recomputed, where it is there.
pub struct Sides<'a> {
    pub streamed: Option<(&'a RecordBatch, usize)>,
    pub recomputed: Option<(&'a RecordBatch, usize)>,
}

impl Sides<'_> {
    pub fn streamed(&self, column: usize) -> Option<String> {
        self.streamed.and_then(|(rows, row)| display(rows.column(column), row))
    }

    /// Of a number column, exactly; a value that is not there counts as zero.
    pub fn change(&self, column: usize) -> Option<String> {
        let value = |side: Option<(&RecordBatch, usize)>| -> Option<ArrayRef> {
            let value = side
                .map(|(rows, row)| rows.column(column).slice(row, 1))
                .filter(|value| value.data_type().is_numeric() && value.null_count() == 0)?;
            if value.data_type().is_integer() {
                arrow::compute::cast(&value, &DataType::Decimal128(20, 0)).ok()
            } else {
                Some(value)
            }
        };
        let change = match (value(self.streamed), value(self.recomputed)) {
            (Some(old), Some(new)) => sub(&new, &old).ok()?,
            (Some(old), None) => neg(&old).ok()?,
            (None, new) => new?,
        };
        display(&change, 0)
    }
}

/// A result row that a batch recomputation gives otherwise than streaming did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// What `--approve` takes.
    pub id: String,
    /// The view.
    pub view: String,
    /// As in `<view>_revisions`.
    pub result_key: String,
    /// The columns that say which row it is.
    pub key: Map<String, Value>,
    /// Its other columns as they stand; `None` if there is no such row.
    pub streamed: Option<Map<String, Value>>,
    /// Its other columns as they should be; `None` if there should be no such row.
    pub recomputed: Option<Map<String, Value>>,
    /// Recomputed less streamed, for the numbers that differ.
    pub change: Map<String, Value>,
    /// Why they differ.
    pub cause: &'static str,
    /// `found`, `pending`, `applied` or `approved`.
    pub status: &'static str,
    /// The view, or the step of it, that has the row.
    #[serde(skip)]
    pub(super) part: String,
    #[serde(skip)]
    pub(super) due: Time,
}

impl Difference {
    pub(super) fn new(view: &View, key: (i64, i64), due: Time, sides: &Sides<'_>) -> Self {
        let named =
            |is_key: bool| view.labels.iter().enumerate().filter(move |(column, _)| view.is_key(*column) == is_key);
        let values = |(rows, row): (&RecordBatch, usize), is_key| {
            named(is_key).map(|(column, label)| (label.clone(), display(rows.column(column), row).into())).collect()
        };
        let (streamed, recomputed): (Option<Map<_, _>>, _) =
            (sides.streamed.map(|side| values(side, false)), sides.recomputed.map(|side| values(side, false)));
        let is_zero = |change: &String| change.parse() == Ok(0.0);
        let change = named(false).filter_map(|(column, label)| {
            Some((label.clone(), sides.change(column).filter(|change| !is_zero(change))?.into()))
        });
        Self {
            id: format!("{:012x}", xxh3_64(json!([view.name, key, streamed, recomputed]).to_string().as_bytes()) >> 16),
            view: view.owner.clone(),
            result_key: result_key(key),
            key: sides.recomputed.or(sides.streamed).map(|side| values(side, true)).unwrap_or_default(),
            change: change.collect(),
            part: view.name.clone(),
            cause: "",
            status: "",
            streamed,
            recomputed,
            due,
        }
    }

    /// Whether it has been corrected.
    pub fn is_applied(&self) -> bool {
        matches!(self.status, "applied" | "approved")
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = |values: &Map<String, Value>| {
            values
                .iter()
                .map(|(name, value)| format!("{name}={}", value.as_str().unwrap_or("NULL")))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let row = |values: &Option<Map<String, Value>>| values.as_ref().map_or("no row".into(), listed);
        writeln!(out, "{} {} {}: {}", self.id, self.status, self.part, listed(&self.key))?;
        writeln!(out, "  streamed:   {}\n  recomputed: {}", row(&self.streamed), row(&self.recomputed))?;
        if !self.change.is_empty() {
            writeln!(out, "  change:     {}", listed(&self.change))?;
        }
        writeln!(out, "  cause:      {}", self.cause)
    }
}

/// What a reconcile found and did. It prints as the closing summary, without the differences.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Reconciliation {
    /// By view, then by time.
    pub differences: Vec<Difference>,
    /// The commit that recorded them, if there was anything to record.
    pub revision: Option<Revision>,
    /// What an operator may want to know.
    pub notices: Vec<String>,
    /// For each source: its conflicts in the range, the first few of their keys, and its copies.
    events: BTreeMap<String, (i64, Vec<String>, usize)>,
}

impl Reconciliation {
    /// How many differences are not corrected. With any, the command's exit status is 3.
    pub fn left(&self) -> usize {
        self.differences.iter().filter(|difference| !difference.is_applied()).count()
    }

    pub(super) fn note_events(&mut self, source: &str, conflicts: i64, keys: Vec<String>, copies: usize) {
        let noted = self.events.entry(source.to_owned()).or_default();
        *noted = (conflicts, keys, copies).max(std::mem::take(noted));
    }

    pub(super) fn rows(&self, revision: Revision, clock: Time, options: &ReconcileOptions) -> Result<Vec<RecordBatch>> {
        let (schema, text) =
            (System::Reconciliations.shape().schema, |values: &Map<String, Value>| json!(values).to_string());
        let row = |difference: &Difference| {
            json!({
                "revision": revision, "clock": clock, "id": difference.id, "view": difference.view, "_part": difference.part, "due": difference.due,
                "result_key": difference.result_key, "key": text(&difference.key), "change": text(&difference.change),
                "streamed": difference.streamed.as_ref().map(text), "recomputed": difference.recomputed.as_ref().map(text),
                "cause": difference.cause, "status": difference.status, "decided_by": options.by, "note": options.note,
            })
        };
        let batches = self
            .differences
            .chunks(CHUNK_ROWS)
            .map(|chunk| columns::from_json(&schema, &chunk.iter().map(row).collect::<Vec<_>>()));
        Ok(batches.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl fmt::Display for Reconciliation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (source, (conflicts, keys, copies)) in &self.events {
            if *conflicts > 0 {
                let more = if *conflicts as usize > keys.len() { ", ..." } else { "" };
                writeln!(
                    out,
                    "{source}: {conflicts} conflicts in this range, where the first row stays counted: {}{more}; see {source}_conflicts",
                    keys.join(", ")
                )?;
            }
            if *copies > 0 {
                writeln!(
                    out,
                    "{source}: {copies} copies got past the dedup horizon into the event log, and are not counted here"
                )?;
            }
        }
        self.notices.iter().try_for_each(|notice| writeln!(out, "note: {notice}"))?;
        let count = |status: &str| self.differences.iter().filter(|difference| difference.status == status).count();
        let recorded = self.revision.map(|revision| format!(" in revision {revision}")).unwrap_or_default();
        match (self.differences.len(), count("found"), count("pending")) {
            (0, ..) => writeln!(out, "no differences"),
            (all, 0, 0) => writeln!(out, "{all} differences applied{recorded}"),
            (all, 0, pending) => {
                writeln!(out, "{} differences applied{recorded}; {pending} wait for --approve ID", all - pending)
            }
            (all, ..) => writeln!(out, "{all} differences recorded{recorded}; correct them with --apply"),
        }
    }
}
