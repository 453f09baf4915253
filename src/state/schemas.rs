//! The columns and folder of every stored table. Writers and readers both take them from here.
//! Columns are found by name, so a file that is older than a column reads it as NULL.

use arrow::datatypes::DataType::{Boolean, Float64, Int8, Int64, UInt64};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use super::{AMOUNT_TYPE, Shape, SourceState, TABLES, TableShape, TimelineShape, ViewState, folder};
use crate::columns::{TEXT, extended, schema, time_type};
use crate::time::Span;

/// An event's number in its source's log, from 0.
pub const SEQUENCE: &str = "_sequence";
/// The two halves of a row's identity.
pub const KEY: [&str; 2] = ["_key_high", "_key_low"];
/// The time that decides when a row closes and becomes final.
pub const DUE: &str = "_due";
pub const STATE: &str = "_state";
pub const REASON: &str = "_reason";
/// In a join, the ids of the two rows; NULL for the side that has none.
pub const SIDES: [&str; 2] = ["_left", "_right"];

/// The columns that travel after a row's values, between views.
pub fn row_metadata(paired: bool) -> Vec<(&'static str, DataType)> {
    let sides = SIDES.into_iter().filter(|_| paired).map(|name| (name, Int64));
    [(KEY[0], Int64), (KEY[1], Int64), (DUE, time_type()), (STATE, Int8)].into_iter().chain(sides).collect()
}

/// Where a row came from.
fn origin() -> [(&'static str, DataType); 4] {
    [("_file", TEXT), ("_row", Int64), ("_revision", Int64), ("_ingested_at", time_type())]
}

fn shape(name: &str, kind: &str, schema: SchemaRef, time: &str) -> TableShape {
    TableShape { folder: folder(TABLES, name, kind), time: schema.index_of(time).ok(), schema, is_reread: false }
}

/// Whether users see this column of a source's table.
pub fn shown(column: &str) -> bool {
    ![SEQUENCE, "_record", "_requeued"].contains(&column)
}

/// The tables of one source.
pub struct SourceTables {
    pub log: TableShape,
    pub too_late: TableShape,
    pub conflicts: TableShape,
    pub quarantine: TableShape,
    pub ledger: Shape,
}

impl SourceTables {
    pub fn new(name: &str, source: &SourceState) -> Self {
        let events = extended(&source.columns.schema(), origin());
        let first = [
            ("_fingerprint", TEXT),
            ("_first_fingerprint", TEXT),
            ("_first_file", TEXT),
            ("_first_row", Int64),
            ("_first_revision", Int64),
        ];
        let quarantine = extended(&schema([("reason", TEXT), ("detail", TEXT), ("raw", TEXT)]), origin());
        let ledger = [
            ("_hash", UInt64),
            ("_check", Int64),
            ("path", TEXT),
            ("status", TEXT),
            ("detail", TEXT),
            ("size", Int64),
            ("modified", time_type()),
            ("rows", Int64),
            ("revision", Int64),
            ("_version", Int64),
            ("_offset", Int64),
            ("_checksum", Int64),
            ("_open_line", Int64),
        ];
        Self {
            // Each conflict looks up the row that came first.
            log: TableShape {
                is_reread: source.totals.conflicts > 0,
                ..shape(name, "", extended(&events, [(SEQUENCE, Int64)]), &source.event_time)
            },
            too_late: shape(
                name,
                "_too_late",
                extended(&events, [(SEQUENCE, Int64), ("_view", TEXT), ("_watermark", time_type())]),
                &source.event_time,
            ),
            conflicts: shape(name, "_conflicts", extended(&events, first), &source.event_time),
            quarantine: shape(
                name,
                "_quarantine",
                extended(&quarantine, [("_record", TEXT), ("_requeued", Int64)]),
                "_ingested_at",
            ),
            ledger: Shape {
                folder: folder(TABLES, name, "/_ledger"),
                schema: schema(ledger),
                identity: vec![1],
                time: None,
                fan_in: 4,
                lifetime: Span::ZERO,
                packed: true,
                is_reread: true,
            },
        }
    }
}

/// The tables of one view.
pub struct ViewTables {
    /// The view's own columns and their metadata, as rows travel between views.
    pub rows: SchemaRef,
    /// What users see of a current row.
    pub current: SchemaRef,
    pub finals: TableShape,
    pub history: TableShape,
    pub open: TimelineShape,
    pub errors: TableShape,
}

impl ViewTables {
    pub fn new(name: &str, view: &ViewState) -> Self {
        let values: SchemaRef = view.columns.schema();
        let rows = extended(&values, row_metadata(view.paired));
        let versions =
            extended(&rows, [("revision", Int64), ("result_state", TEXT), ("deleted", Boolean), (REASON, Int8)]);
        let errors = [
            ("cause", TEXT),
            ("expression", TEXT),
            ("input", TEXT),
            ("row", TEXT),
            ("_file", TEXT),
            ("_row", Int64),
            ("_revision", Int64),
        ];
        let key = values.fields().len();
        Self {
            current: extended(&values, [("revision", Int64), ("result_state", TEXT)]),
            finals: shape(name, "", versions.clone(), DUE),
            history: shape(name, "_revisions", versions.clone(), DUE),
            open: TimelineShape {
                folder: folder(TABLES, name, ""),
                schema: versions,
                time: key + 2,
                key,
                merged_bytes: 128 << 20,
                small_rows: 100_000,
                is_reread: true,
            },
            errors: shape(name, "_errors", schema(errors), ""),
            rows,
        }
    }
}

/// Whether a view's own column may not have this name.
pub fn is_reserved_in_view(name: &str) -> bool {
    let stored = ViewTables::new("", &ViewState { paired: true, ..ViewState::default() }).open.stored_rows();
    stored.index_of(name).is_ok() || ["result_key", "revision_reason"].contains(&name)
}

/// Whether a source's own column may not have this name.
pub fn is_reserved_in_source(name: &str) -> bool {
    let tables = SourceTables::new("", &SourceState::default());
    !shown(name)
        || [tables.log, tables.too_late, tables.conflicts]
            .iter()
            .any(|table| Schema::index_of(&table.schema, name).is_ok())
}

/// The stored tables under `system`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum System {
    Commits,
    Batches,
    WatermarkHistory,
    Reconciliations,
}

impl System {
    pub fn name(self) -> &'static str {
        ["commits", "batches", "watermark_history", "reconciliations"][self as usize]
    }

    pub fn shape(self) -> TableShape {
        let all =
            |kind: DataType, names: &'static str| names.split(' ').map(|name| (name, kind.clone())).collect::<Vec<_>>();
        let columns = match self {
            Self::Commits => vec![all(TEXT, "command"), all(time_type(), "clock committed_at")],
            Self::Batches => vec![
                all(TEXT, "source"),
                all(Int64, "rows_read accepted duplicates conflicts quarantined on_time late too_late"),
                all(AMOUNT_TYPE, "on_time_amount late_amount too_late_amount"),
                all(Float64, "delay_p50_seconds delay_p95_seconds delay_p99_seconds delay_max_seconds"),
                all(Float64, "read_seconds dedup_seconds views_seconds write_seconds"),
                all(Int64, "files requests bytes_read bytes_written"),
                all(time_type(), "watermark clock"),
            ],
            Self::WatermarkHistory => vec![all(TEXT, "source partition change"), all(time_type(), "watermark clock")],
            Self::Reconciliations => vec![
                all(TEXT, "id view result_key key streamed recomputed change cause status decided_by note _part"),
                all(time_type(), "due clock"),
            ],
        };
        shape(
            "_system",
            &format!("/{}", self.name()),
            schema([("revision", Int64)].into_iter().chain(columns.concat())),
            "clock",
        )
    }
}
