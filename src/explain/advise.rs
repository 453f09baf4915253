//! What each choice of the three time settings would cost, judged by the arrival delays in the event
//! log. It recommends, and changes nothing.

use std::fmt::Write;

use arrow::util::pretty::pretty_format_batches;
use indicatif::DecimalBytes;

use super::{number, texts};
use crate::columns::{self, TEXT, text_column};
use crate::error::{Error, Result};
use crate::pipeline::Pipeline;
use crate::query::{Session, Tables};
use crate::sql::quoted;
use crate::time::Span;

const BOUNDS: [i64; 7] = [0, 10, 60, 300, 900, 3600, 6 * 3600];
const SPANS: [i64; 7] = [600, 3600, 6 * 3600, 86_400, 2 * 86_400, 7 * 86_400, 30 * 86_400];
/// The shares of rows that a recommendation lets be late, and too late.
const TOLERATED: [f64; 2] = [0.01, 0.0001];
const MOST_GROUPS: usize = 50;

fn candidates(seconds: [i64; 7], current: Span) -> Vec<Span> {
    let mut spans: Vec<_> = seconds.iter().map(|seconds| Span(seconds * Span::SECOND.0)).chain([current]).collect();
    spans.sort_unstable();
    spans.dedup();
    spans
}

/// One setting: its present value, and for each candidate the share of rows that it gets wrong.
struct Setting {
    name: &'static str,
    harm: &'static str,
    current: Span,
    tolerated: f64,
    shares: Vec<(Span, f64)>,
    /// State for each second of it.
    bytes_per_second: f64,
}

fn table(settings: &[Setting]) -> Result<String> {
    let mut rows: Vec<[String; 5]> = Vec::new();
    for setting in settings {
        let recommended = setting.shares.iter().find(|(_, share)| *share <= setting.tolerated).map(|(span, _)| *span);
        rows.extend(setting.shares.iter().map(|&(span, share)| {
            let marks = [(span == setting.current, "current"), (Some(span) == recommended, "recommended")]
                .into_iter()
                .filter(|(holds, _)| *holds);
            let state = DecimalBytes((setting.bytes_per_second * span.seconds()) as u64).to_string();
            [
                setting.name.into(),
                span.to_string(),
                format!("{:.4}% {}", share * 100.0, setting.harm),
                state,
                marks.map(|(_, mark)| mark).collect::<Vec<_>>().join(", "),
            ]
        }));
    }
    let schema = columns::schema(["setting", "value", "rows", "state", "note"].map(|name| (name, TEXT)));
    let table =
        columns::batch(&schema, (0..5).map(|column| text_column(rows.iter().map(|row| Some(&row[column])))).collect())?;
    Ok(pretty_format_batches(&[table])?.to_string())
}

pub fn advise(tables: Tables, by: Option<&str>) -> Result<String> {
    let (pipeline, snapshot) = (Pipeline::stored_in(&tables.snapshot)?, tables.snapshot.clone());
    let (session, mut advice) = (Session::new(tables, None)?, String::new());
    let has_column = |source: &crate::pipeline::Source| by.is_none_or(|by| source.schema.index_of(by).is_ok());
    if let Some(by) = by.filter(|_| !pipeline.sources.iter().any(has_column)) {
        return Err(Error::Usage(format!("no source has a column named {by}")));
    }
    for (index, source) in pipeline.sources.iter().enumerate().filter(|(_, source)| has_column(source)) {
        let (state, name) = (&snapshot.sources[&source.name], |column: usize| quoted(&source.columns[column].name));
        let lateness = pipeline.readers(index).map(|(view, _)| view.lateness).min().unwrap_or(Span::DAY);
        let (bounds, spans) = (candidates(BOUNDS, source.bound), candidates(SPANS, lateness));
        let arrival = source
            .ingestion_time
            .map_or("_ingested_at".into(), |column| format!("coalesce({}, _ingested_at)", name(column)));
        let thresholds = bounds.iter().copied().chain(spans.iter().map(|span| *span + source.bound));
        let counts: String = thresholds
            .enumerate()
            .map(|(at, threshold)| format!(", count(*) FILTER (WHERE delay > {}) AS n{at}", threshold.0))
            .collect();
        let sql = format!(
            "SELECT part, count(*) AS n, (max(at) - approx_percentile_cont(CAST(at AS DOUBLE), 0.05)) / 950000 {counts} FROM (SELECT {} AS part, \
             CAST({1} AS BIGINT) AS at, CAST({arrival} AS BIGINT) - CAST({1} AS BIGINT) AS delay FROM {2}) GROUP BY part ORDER BY n DESC, part LIMIT {MOST_GROUPS}",
            by.map_or("''".into(), quoted),
            name(source.time),
            quoted(&source.name)
        );

        // Each row is taken to cost what the rows in the state do now.
        let per_row = |files: Vec<&crate::store::DataFile>| {
            files.iter().map(|file| file.size as f64).sum::<f64>()
                / files.iter().map(|file| file.rows as f64).sum::<f64>().max(1.0)
        };
        let id_bytes = per_row(state.ids.files().collect()).min(32.0);
        let sides = pipeline
            .readers(index)
            .flat_map(|(view, _)| view.inputs.iter().zip(&snapshot.views[&view.name].operator.sides));
        let own_sides = sides.filter(|(input, _)| {
            input.branches.iter().any(|branch| branch.from == crate::pipeline::Origin::Source(index))
        });
        let row_bytes = id_bytes + own_sides.map(|(_, side)| per_row(side.rows.files().collect())).sum::<f64>();
        for group in texts(&session, &sql)? {
            let (rows, share) = (number(&group[1]), |count: &String| number(count) / number(&group[1]));
            let (rate, (late, too_late)) = (rows / number(&group[2]).max(60.0), group[3..].split_at(bounds.len()));
            let setting = |name, harm, current, tolerated, spans: &[Span], counts: &[String]| Setting {
                shares: spans.iter().copied().zip(counts.iter().map(share)).collect(),
                bytes_per_second: rate * row_bytes,
                name,
                harm,
                current,
                tolerated,
            };
            let mut settings = vec![
                setting("watermark bound", "late", source.bound, TOLERATED[0], &bounds, late),
                setting("allowed_lateness", "too late", lateness, TOLERATED[1], &spans, too_late),
            ];
            if by.is_none() && !source.key.is_empty() {
                let (accepted_for, copies) = (pipeline.acceptance(index), &state.totals.copy_delays);
                let current = source.dedup_horizon.unwrap_or(accepted_for);
                let older_than = |span: Span| {
                    copies
                        .buckets()
                        .filter(|(end, _)| *end > span + source.bound)
                        .map(|(_, copies)| copies as f64)
                        .sum::<f64>()
                };
                let shares = candidates(SPANS, current)
                    .into_iter()
                    .map(|horizon| (horizon, (older_than(horizon) - older_than(accepted_for)).max(0.0) / rows));
                settings.push(Setting {
                    name: "dedup_horizon",
                    harm: "counted twice",
                    current,
                    tolerated: 0.0,
                    shares: shares.collect(),
                    bytes_per_second: rate * id_bytes,
                });
            }
            let part = by.map(|by| format!(" where {by} is {:?}", group[0])).unwrap_or_default();
            let _ =
                writeln!(advice, "{}{part}: {rows} rows, about {rate:.2} a second\n{}", source.name, table(&settings)?);
        }
        if source.ingestion_time.is_none() {
            let _ = writeln!(
                advice,
                "{} has no ingestion_time, so its delays include the wait for a run, and any backfill.\n",
                source.name
            );
        }
    }
    Ok(advice
        + "Recommended: the least value with at most 1% late, 0.01% too late, or none counted twice. Nothing was changed.\n")
}
