//! What a run did, with the fate of every row that it read.

use std::fmt;

use crate::ingest::Findings;
use crate::pipeline::{Pipeline, View};
use crate::sink::Outcome;
use crate::state::{Snapshot, Tally};
use crate::status::Hold;
use crate::time::{Revision, Time};

/// Lines of one kind that a summary prints before it counts the rest.
const MOST_LINES: usize = 20;

/// What a run did. It prints as the closing summary of `latecomer run`.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The commits that it made; none if there was nothing to change.
    pub revisions: Vec<Revision>,
    /// In the pipeline's order.
    pub sources: Vec<SourceSummary>,
    /// Each view, with how many versions it emitted.
    pub views: Vec<(String, usize)>,
    /// Each sink that it brought up to date, with the revision that the sink now has.
    pub deliveries: Vec<(String, Revision)>,
    /// What an operator should look at. With any, the command's exit status is 3.
    pub problems: Vec<String>,
    /// What an operator may want to know.
    pub notices: Vec<String>,
}

/// What a run did with one source.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SourceSummary {
    /// The table's name.
    pub name: String,
    /// The fates of its rows.
    pub rows: Tally,
    /// After the run.
    pub watermark: Option<Time>,
    /// The first row that was quarantined: where, and why.
    pub first_quarantined: Option<String>,
}

impl Summary {
    pub(super) fn new(pipeline: &Pipeline) -> Self {
        let sources = pipeline
            .sources
            .iter()
            .map(|source| SourceSummary { name: source.name.clone(), ..SourceSummary::default() });
        let views = pipeline.views.iter().filter(|view| !view.hidden).map(|view| (view.name.clone(), 0));
        Self { sources: sources.collect(), views: views.collect(), ..Self::default() }
    }

    pub(super) fn count_versions(&mut self, view: &View, versions: usize) {
        self.views.iter_mut().filter(|(name, _)| *name == view.name).for_each(|(_, count)| *count += versions);
    }

    pub(super) fn add_findings(&mut self, pipeline: &Pipeline, findings: impl Iterator<Item = Findings>) {
        for (source, findings) in pipeline.sources.iter().zip(findings) {
            self.notices.extend(findings.all_notices().map(|notice| format!("{}: {notice}", source.name)));
            self.problems.extend(findings.problems.iter().map(|problem| format!("{}: {problem}", source.name)));
        }
    }

    pub(super) fn add_delivery(&mut self, sink: &str, outcome: Outcome, revision: Revision) {
        match outcome {
            Outcome::UpToDate => {}
            Outcome::Delivered => self.deliveries.push((sink.to_owned(), revision)),
            Outcome::Failed(cause) => self.problems.push(format!(
                "sink {sink}: {}. Nothing is lost: once that is put right, a run catches up",
                cause.trim_end_matches('.')
            )),
        }
    }

    pub(super) fn finish(&mut self, pipeline: &Pipeline, snapshot: &Snapshot, clock: Time) {
        for (source, summary) in pipeline.sources.iter().zip(&mut self.sources) {
            let Some(state) = snapshot.sources.get(&source.name) else { continue };
            summary.watermark = state.watermark;
            let hold = Hold::of(source, state, clock);
            self.notices.extend(hold.stalled.then(|| format!("{} has stalled: {}", source.name, hold.advice)));
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for SourceSummary { name, rows, watermark, first_quarantined } in &self.sources {
            let Tally { rows_read, accepted, duplicates, conflicts, late, too_late, .. } = rows;
            let watermark = watermark.map_or("no watermark yet".into(), |time| format!("watermark {time}"));
            let fates = format!(
                "{accepted} accepted ({late} late, {too_late} too late), {duplicates} duplicates, {conflicts} conflicts"
            );
            match rows.all_quarantined() {
                0 if *rows_read == 0 => writeln!(out, "{name}: no new rows; {watermark}")?,
                requeued @ ..0 => writeln!(out, "{name}: {} rows requeued: {fates}; {watermark}", -requeued)?,
                quarantined => {
                    writeln!(out, "{name}: {rows_read} rows read: {fates}, {quarantined} quarantined; {watermark}")?
                }
            }
            first_quarantined.iter().try_for_each(|first| writeln!(out, "  first quarantined: {first}"))?;
        }
        self.views
            .iter()
            .filter(|(_, versions)| *versions > 0)
            .try_for_each(|(name, versions)| writeln!(out, "{name}: {versions} new row versions"))?;
        self.deliveries.iter().try_for_each(|(sink, revision)| writeln!(out, "sink {sink}: at revision {revision}"))?;
        for (label, lines) in [("note", &self.notices), ("look", &self.problems)] {
            lines.iter().take(MOST_LINES).try_for_each(|line| writeln!(out, "{label}: {line}"))?;
            if lines.len() > MOST_LINES {
                writeln!(out, "{label}: and {} more; see system.files", lines.len() - MOST_LINES)?;
            }
        }
        match self.revisions.as_slice() {
            [] => writeln!(out, "nothing to commit"),
            [only] => writeln!(out, "committed revision {only}"),
            [first, .., last] => writeln!(out, "committed revisions {first} to {last}"),
        }
    }
}
