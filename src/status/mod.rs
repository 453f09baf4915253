//! How a store stands, and what holds it back. It comes from the newest commit and the small files of
//! open rows, so it costs the same however large the store is.

mod hold;
mod metrics;

use std::collections::BTreeMap;
use std::fmt;

pub use hold::Hold;
pub use metrics::Metric;
use serde::Serialize;

use crate::error::Result;
use crate::pipeline::{Pipeline, View};
use crate::sink::Receipt;
use crate::state::schemas::ViewTables;
use crate::state::{Snapshot, Tally};
use crate::store::{DataFile, Objects};
use crate::time::{Period, Revision, Span, Time};

/// A view with more open rows than this has them counted, but not their windows.
const MOST_ROWS_READ: u64 = 200_000;

/// How a store stands. It prints as `latecomer status` does.
#[derive(Debug)]
#[non_exhaustive]
pub struct Status {
    /// The newest commit.
    pub revision: Revision,
    /// The processing time that lags are measured from.
    pub clock: Time,
    /// In the pipeline's order.
    pub sources: Vec<SourceStatus>,
    /// In the pipeline's order.
    pub views: Vec<ViewStatus>,
    /// In the pipeline's order.
    pub sinks: Vec<SinkStatus>,
    /// What each operator keeps.
    pub state: Vec<StateSize>,
    last_clock: Time,
    stage_seconds: Vec<f64>,
}

/// How a source stands.
#[derive(Debug)]
#[non_exhaustive]
pub struct SourceStatus {
    /// The table's name.
    pub name: String,
    /// Its watermark, once it has one.
    pub watermark: Option<Time>,
    /// What holds it.
    pub hold: Hold,
    /// The fates of all its rows so far.
    pub rows: Tally,
    /// The files that could not be read or followed, with the reason.
    pub failed_files: BTreeMap<String, String>,
    partitions: Vec<(String, Option<Time>, bool)>,
    has_amounts: bool,
}

/// How a view stands.
#[derive(Debug)]
#[non_exhaustive]
pub struct ViewStatus {
    /// The view's name.
    pub name: String,
    /// The least of its sources' watermarks.
    pub watermark: Option<Time>,
    /// What holds that source.
    pub hold: Hold,
    /// Windows that start, and joined rows whose deadline is, before this are no longer early.
    pub closed_before: Option<Time>,
    /// Those before this are FINAL.
    pub final_before: Option<Time>,
    /// Its current rows that are not FINAL.
    pub open_rows: i64,
    /// The windows of those rows, for an aggregate that has few enough to read quickly.
    pub open_windows: Option<usize>,
    /// The differences that wait for approval.
    pub pending_reconciliations: usize,
    /// For its joins: the current pairs, and the current rows with no partner.
    joined: Option<[i64; 2]>,
    errors: u64,
    differences: BTreeMap<String, u64>,
}

/// How a sink stands.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct SinkStatus {
    /// The sink's name.
    pub name: String,
    /// The newest revision that it is known to have.
    pub revision: Revision,
    /// How many revisions it lacks.
    pub lag_revisions: u64,
    /// Zero if it lacks none; else the age of the newest revision that it has, if any.
    pub lag_seconds: Option<f64>,
    /// Revisions that were offered when it already had them.
    pub rejected_revisions: u64,
    /// Why the last delivery failed, if it did.
    pub error: Option<String>,
}

impl SinkStatus {
    fn of(objects: &Objects, snapshot: &Snapshot, name: &str, clock: Time) -> Result<Self> {
        let receipt = Receipt::read(objects, name)?.unwrap_or_default();
        let lag_revisions = snapshot.revision.0.saturating_sub(receipt.revision.0);
        let lag_seconds =
            if lag_revisions == 0 { Some(0.0) } else { receipt.clock.map(|then| (clock - then).seconds()) };
        Ok(Self {
            name: name.to_owned(),
            revision: receipt.revision,
            lag_revisions,
            lag_seconds,
            rejected_revisions: receipt.rejected,
            error: receipt.error,
        })
    }
}

/// The size of one operator's state.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct StateSize {
    /// The source or view.
    pub owner: String,
    /// Which part of its state.
    pub operator: &'static str,
    /// Its files.
    pub files: usize,
    /// Their rows, of which some may be expired or replaced.
    pub rows: u64,
    /// Their size.
    pub bytes: u64,
}

impl StateSize {
    fn new(owner: &str, operator: &'static str, files: &[&DataFile]) -> Option<Self> {
        let (rows, bytes) = (files.iter().map(|file| file.rows).sum(), files.iter().map(|file| file.size).sum());
        (!files.is_empty()).then(|| Self { owner: owner.to_owned(), operator, files: files.len(), rows, bytes })
    }
}

impl Status {
    pub(crate) fn of(objects: &Objects, snapshot: &Snapshot, clock: Time) -> Result<Self> {
        let pipeline = Pipeline::stored_in(snapshot)?;
        let (mut sources, mut state) = (Vec::new(), Vec::new());
        for source in &pipeline.sources {
            let stored = &snapshot.sources[&source.name];
            state.extend(StateSize::new(&source.name, "ids", &stored.ids.files().collect::<Vec<_>>()));
            let partitions = stored.partitions.iter().filter(|_| source.partition.is_some());
            sources.push(SourceStatus {
                name: source.name.clone(),
                watermark: stored.watermark,
                hold: Hold::of(source, stored, clock),
                rows: stored.totals.clone(),
                failed_files: stored.failed_files.clone(),
                partitions: partitions
                    .map(|(name, partition)| (name.clone(), partition.watermark, partition.idle))
                    .collect(),
                has_amounts: source.amount.is_some(),
            });
        }
        for view in &pipeline.views {
            state.extend(
                snapshot.views[&view.name]
                    .operator
                    .parts()
                    .iter()
                    .filter_map(|(part, files)| StateSize::new(&view.name, part, files)),
            );
        }
        let views = pipeline
            .views
            .iter()
            .filter(|view| !view.hidden)
            .map(|view| ViewStatus::of(objects, snapshot, &pipeline, view, &sources));
        let views = views.collect::<Result<_>>()?;
        Ok(Self {
            revision: snapshot.revision,
            clock,
            sources,
            views,
            sinks: pipeline
                .sinks
                .iter()
                .map(|sink| SinkStatus::of(objects, snapshot, &sink.name, clock))
                .collect::<Result<_>>()?,
            state,
            last_clock: snapshot.clock,
            stage_seconds: snapshot.stage_seconds.clone(),
        })
    }

    /// The sources, views and sinks that are further behind the clock than `most`, or have not started.
    pub fn lagging(&self, most: Span) -> Vec<&str> {
        let all = self
            .sources
            .iter()
            .map(|source| (&source.name, source.watermark))
            .chain(self.views.iter().map(|view| (&view.name, view.watermark)));
        all.filter(|(_, watermark)| watermark.is_none_or(|watermark| self.clock - watermark > most))
            .map(|(name, _)| name.as_str())
            .chain(
                self.sinks
                    .iter()
                    .filter(|sink| sink.lag_seconds.is_none_or(|lag| lag > most.seconds()))
                    .map(|sink| sink.name.as_str()),
            )
            .collect()
    }

    fn position(&self, watermark: Option<Time>) -> String {
        watermark.map_or("no watermark".into(), |watermark| {
            format!("watermark {watermark}, lag {}", (self.clock - watermark).rounded())
        })
    }
}

impl ViewStatus {
    fn of(
        objects: &Objects,
        snapshot: &Snapshot,
        pipeline: &Pipeline,
        view: &View,
        sources: &[SourceStatus],
    ) -> Result<Self> {
        let (stored, parts) = (&snapshot.views[&view.name], || {
            pipeline.views.iter().filter(|part| part.owner == view.name).map(|part| &snapshot.views[&part.name])
        });
        let slowest = view
            .sources
            .iter()
            .map(|&source| &sources[source])
            .min_by_key(|source| (source.watermark, !source.hold.stalled))
            .unwrap_or(&sources[0]);
        let mut windows = std::collections::BTreeSet::<i64>::new();
        let is_read = matches!(view.operator, crate::pipeline::Operator::Window(_))
            && stored.results.open.files().map(|file| file.rows).sum::<u64>() <= MOST_ROWS_READ;
        if is_read {
            let shape = ViewTables::new(&view.name, stored).open;
            stored.results.open.read(objects, &shape, Period::ALL, |rows| {
                windows.extend(crate::columns::micros(rows.column(shape.time)));
                Ok(())
            })?;
        }
        Ok(Self {
            name: view.name.clone(),
            watermark: slowest.watermark,
            hold: slowest.hold.clone(),
            closed_before: stored.marks.closed.known(),
            final_before: stored.marks.settled.known(),
            open_rows: stored.results.counts.open,
            open_windows: is_read.then_some(windows.len()),
            pending_reconciliations: parts().map(|part| part.pending.len()).sum(),
            joined: parts()
                .filter(|part| part.paired)
                .map(|part| [part.results.counts.pairs, part.results.counts.unmatched])
                .reduce(|a, b| [a[0] + b[0], a[1] + b[1]]),
            errors: stored.errors.appended,
            differences: snapshot.differences.get(&view.name).cloned().unwrap_or_default(),
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |name: &str| {
            let own = self.state.iter().filter(|part| part.owner.split('#').next() == Some(name));
            indicatif::DecimalBytes(own.map(|part| part.bytes).sum())
        };
        writeln!(
            out,
            "revision {}, committed {} ago",
            self.revision,
            (self.clock - self.last_clock).max(Span::ZERO).rounded()
        )?;
        for SourceStatus { name, watermark, hold, rows, failed_files, .. } in &self.sources {
            writeln!(out, "\nsource {name}: {}; {}", self.position(*watermark), hold.advice)?;
            let Tally { rows_read, accepted, late, too_late, duplicates, conflicts, .. } = rows;
            write!(
                out,
                "  {rows_read} rows read: {accepted} accepted ({late} late, {too_late} too late), {duplicates} duplicates, {conflicts} conflicts"
            )?;
            writeln!(out, ", {} quarantined; state {}", rows.all_quarantined(), bytes(name))?;
            failed_files.iter().try_for_each(|(path, cause)| writeln!(out, "  failed file {path:?} {cause}"))?;
        }
        for view in &self.views {
            let partition =
                view.hold.partition.as_ref().map(|partition| format!(", partition {partition:?}")).unwrap_or_default();
            let since = view.hold.since.map(|since| format!(" since {since}")).unwrap_or_default();
            writeln!(
                out,
                "\nview {}: {}; held by {}{partition}{since}; {}",
                view.name,
                self.position(view.watermark),
                view.hold.source,
                view.hold.advice
            )?;
            let windows = view.open_windows.map(|windows| format!(" in {windows} windows")).unwrap_or_default();
            let final_before =
                view.final_before.map_or("nothing is final yet".into(), |time| format!("final before {time}"));
            write!(
                out,
                "  {} open rows{windows}; {final_before}; {} pending reconciliations",
                view.open_rows, view.pending_reconciliations
            )?;
            writeln!(out, "; {} failed rows; state {}", view.errors, bytes(&view.name))?;
        }
        for SinkStatus { name, revision, lag_revisions, rejected_revisions, error, .. } in &self.sinks {
            writeln!(
                out,
                "\nsink {name}: at revision {revision}, {lag_revisions} behind; {rejected_revisions} rejected revisions"
            )?;
            error.iter().try_for_each(|error| writeln!(out, "  its last delivery failed: {error}"))?;
        }
        Ok(())
    }
}
