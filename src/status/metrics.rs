//! A status as metrics, under Prometheus's conventions: base units, and `_total` for counters. A label
//! value stays text whatever it holds.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::{SourceStatus, Status, ViewStatus};
use crate::time::{Span, Time};

/// One sample.
#[derive(Debug)]
#[non_exhaustive]
pub struct Metric {
    /// Starts with `latecomer_`.
    pub name: String,
    /// What it measures.
    pub help: &'static str,
    /// By name.
    pub labels: Vec<(&'static str, String)>,
    /// Now.
    pub value: f64,
}

impl Metric {
    pub(crate) fn label_text(&self) -> String {
        let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        self.labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect::<Vec<_>>().join(",")
    }
}

struct Samples {
    all: Vec<Metric>,
    clock: Time,
}

impl Samples {
    fn add(&mut self, name: &str, help: &'static str, labels: &[(&'static str, &str)], value: impl Into<Option<f64>>) {
        let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        self.all.extend(value.into().map(|value| Metric { name: format!("latecomer_{name}"), help, labels, value }));
    }

    fn watermark(&mut self, of: &str, labels: &[(&'static str, &str)], watermark: Option<Time>) {
        self.add(
            &format!("{of}_watermark_timestamp_seconds"),
            "The watermark, in Unix time.",
            labels,
            watermark.map(|time| Span(time.0).seconds()),
        );
        self.add(
            &format!("{of}_lag_seconds"),
            "The clock less the watermark.",
            labels,
            watermark.map(|time| (self.clock - time).seconds()),
        );
    }

    fn source(&mut self, source: &SourceStatus) {
        let (rows, own) = (&source.rows, ("source", source.name.as_str()));
        self.watermark("source", &[own], source.watermark);
        self.add(
            "source_stalled",
            "1 if the source's watermark will not move by itself.",
            &[own],
            f64::from(source.hold.stalled),
        );
        for (partition, watermark, idle) in &source.partitions {
            self.watermark("partition", &[own, ("partition", partition)], *watermark);
            self.add(
                "partition_idle",
                "1 if the partition no longer holds the watermark.",
                &[own, ("partition", partition)],
                f64::from(*idle),
            );
        }
        self.add("idle_changes_total", "Times that a partition went idle or woke.", &[own], rows.idle_changes as f64);
        self.add("rows_read_total", "Rows read from files.", &[own], rows.rows_read as f64);
        for ((timing, count), amount) in [("on_time", rows.on_time()), ("late", rows.late), ("too_late", rows.too_late)]
            .into_iter()
            .zip(rows.amounts)
        {
            self.add("rows_accepted_total", "Rows added to the event log.", &[own, ("timing", timing)], count as f64);
            self.add(
                "accepted_amount",
                "The sum of the source's amount_column.",
                &[own, ("timing", timing)],
                source.has_amounts.then_some(amount as f64 / 1e6),
            );
        }
        for (fate, count) in [("duplicate", rows.duplicates), ("conflict", rows.conflicts)] {
            self.add(
                &format!("rows_{fate}_total"),
                "Rows dropped because their key had come before.",
                &[own],
                count as f64,
            );
            self.add(
                &format!("{fate}_ratio"),
                "Their share of the rows read.",
                &[own],
                (rows.rows_read > 0).then(|| count as f64 / rows.rows_read as f64),
            );
        }
        for reason in ["malformed", "bad_value", "missing_value", "future_time", "too_old"] {
            self.add(
                "rows_quarantined",
                "Rows in the quarantine.",
                &[own, ("reason", reason)],
                rows.quarantined.get(reason).map_or(0.0, |count| *count as f64),
            );
        }
        for (quantile, share) in [("0.5", 0.5), ("0.95", 0.95), ("0.99", 0.99), ("1", 1.0)] {
            let delay = rows.delays.quantile(share).map(Span::seconds);
            self.add(
                "arrival_delay_seconds",
                "Ingestion time less event time, over all accepted rows.",
                &[own, ("quantile", quantile)],
                delay,
            );
        }
        self.add("failed_files", "Files that could not be read or followed.", &[own], source.failed_files.len() as f64);
    }

    fn view(&mut self, view: &ViewStatus) {
        let own = ("view", view.name.as_str());
        self.watermark("view", &[own], view.watermark);
        self.add("view_open_rows", "Current rows that are not FINAL.", &[own], view.open_rows as f64);
        self.add(
            "view_open_windows",
            "Windows that have such rows.",
            &[own],
            view.open_windows.map(|windows| windows as f64),
        );
        self.add("view_errors_total", "Rows that an expression failed on.", &[own], view.errors as f64);
        if let Some([pairs, unmatched]) = view.joined.map(|counts| counts.map(|count| count as f64)) {
            self.add("join_rows", "A join's current rows.", &[own, ("kind", "pair")], pairs);
            self.add("join_rows", "A join's current rows.", &[own, ("kind", "unmatched")], unmatched);
            self.add(
                "join_hit_ratio",
                "The share of a join's current rows that are pairs.",
                &[own],
                (pairs + unmatched > 0.0).then(|| pairs / (pairs + unmatched)),
            );
        }
        self.add(
            "reconciliations_pending",
            "Differences that wait for approval.",
            &[own],
            view.pending_reconciliations as f64,
        );
        for status in ["found", "pending", "applied", "approved"] {
            let count = view.differences.get(status).map_or(0.0, |count| *count as f64);
            self.add(
                "reconcile_differences_total",
                "Differences between batch and stream, each time one was recorded.",
                &[own, ("status", status)],
                count,
            );
        }
    }
}

impl Status {
    /// Every metric, by name.
    pub fn metrics(&self) -> Vec<Metric> {
        let mut samples = Samples { all: Vec::new(), clock: self.clock };
        samples.add("revision", "The newest commit.", &[], self.revision.0 as f64);
        samples.add(
            "last_commit_timestamp_seconds",
            "The processing time of the newest commit.",
            &[],
            Span(self.last_clock.0).seconds(),
        );
        samples.add(
            "commit_duration_seconds",
            "How long the last batch took.",
            &[],
            self.stage_seconds.iter().copied().reduce(|a, b| a + b),
        );
        for (stage, seconds) in ["read", "dedup", "views", "write"].into_iter().zip(&self.stage_seconds) {
            samples.add(
                "stage_duration_seconds",
                "How long each stage of the last batch took.",
                &[("stage", stage)],
                *seconds,
            );
        }
        self.sources.iter().for_each(|source| samples.source(source));
        self.views.iter().for_each(|view| samples.view(view));
        for sink in &self.sinks {
            let labels = [("sink", sink.name.as_str())];
            samples.add("sink_lag_revisions", "Revisions that the sink lacks.", &labels, sink.lag_revisions as f64);
            samples.add(
                "sink_lag_seconds",
                "The age of its newest revision, while it lacks any.",
                &labels,
                sink.lag_seconds,
            );
            samples.add("sink_failing", "1 if its last delivery failed.", &labels, f64::from(sink.error.is_some()));
            samples.add(
                "sink_rejected_revisions_total",
                "Revisions offered when it already had them.",
                &labels,
                sink.rejected_revisions as f64,
            );
        }
        for part in &self.state {
            let labels = [("owner", part.owner.as_str()), ("operator", part.operator)];
            samples.add("state_bytes", "The size of an operator's state files.", &labels, part.bytes as f64);
            samples.add("state_rows", "The rows in an operator's state files.", &labels, part.rows as f64);
        }
        samples.all.sort_by(|a, b| a.name.cmp(&b.name));
        samples.all
    }

    /// In Prometheus's text format.
    pub fn to_prometheus(&self) -> String {
        let mut text = String::new();
        for family in self.metrics().chunk_by(|a, b| a.name == b.name) {
            let (name, has_quantiles) =
                (&family[0].name, family[0].labels.iter().any(|(label, _)| *label == "quantile"));
            let kind = if name.ends_with("_total") {
                "counter"
            } else if has_quantiles {
                "summary"
            } else {
                "gauge"
            };
            let _ = writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", family[0].help);
            for metric in family {
                let labels =
                    if metric.labels.is_empty() { String::new() } else { format!("{{{}}}", metric.label_text()) };
                let _ = writeln!(text, "{name}{labels} {}", metric.value);
            }
        }
        text
    }

    /// As one JSON object: what holds each source and view, and every metric.
    pub fn to_json(&self) -> Value {
        let text = |time: Option<Time>| time.map(|time| time.to_string());
        let standing = |name: &str, watermark: Option<Time>, hold: &super::Hold| {
            json!({
                "name": name, "watermark": text(watermark), "lag_seconds": watermark.map(|time| (self.clock - time).seconds()),
                "held_by": {"source": hold.source, "partition": hold.partition, "since": text(hold.since), "stalled": hold.stalled, "advice": hold.advice},
            })
        };
        let sources = self.sources.iter().map(|source| {
            let mut standing = standing(&source.name, source.watermark, &source.hold);
            standing["failed_files"] = json!(source.failed_files);
            standing
        });
        let metrics = self.metrics().into_iter().map(|metric| {
            let labels: Map<_, _> =
                metric.labels.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
            json!({"name": metric.name, "labels": labels, "value": metric.value})
        });
        json!({
            "revision": self.revision,
            "clock": self.clock.to_string(),
            "sources": sources.collect::<Vec<_>>(),
            "views": self.views.iter().map(|view| standing(&view.name, view.watermark, &view.hold)).collect::<Vec<_>>(),
            "sinks": self.sinks,
            "metrics": metrics.collect::<Vec<_>>(),
        })
    }
}
