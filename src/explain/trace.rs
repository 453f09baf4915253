//! One event's story. Its rows are put through each view's own steps to find the result keys that they
//! feed, and those results through the views after them.

use std::collections::HashMap;
use std::fmt::Write;

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::functions::string::expr_fn::contains;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder as Plan, ident, lit};

use crate::columns::{display, integers, micros};
use crate::error::{Error, Result};
use crate::ingest::convert::Converter;
use crate::ingest::scan::Cell;
use crate::operator::changes::states;
use crate::operator::results::REASONS;
use crate::pipeline::{Operator, Origin, Pipeline, Source, View};
use crate::query::{Tables, row_id};
use crate::sql::{self, Half, at, row_hash};
use crate::state::schemas::{KEY, REASON, SIDES, SourceTables, ViewTables};
use crate::time::{Period, Time};

/// Rows of one table that are followed and shown.
const MOST_ROWS: usize = 200;

fn field(rows: &RecordBatch, name: &str, row: usize) -> String {
    rows.column_by_name(name).and_then(|column| display(column, row)).unwrap_or("NULL".into())
}

fn one_line(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() })
        .collect()
}

fn values(rows: &RecordBatch, count: usize, row: usize) -> String {
    let each = rows
        .schema_ref()
        .fields()
        .iter()
        .take(count)
        .map(|column| format!("{}={}", column.name(), one_line(&field(rows, column.name(), row))));
    each.collect::<Vec<_>>().join(" ")
}

fn place(rows: &RecordBatch, row: usize) -> String {
    let [file, number, revision, clock] =
        ["_file", "_row", "_revision", "_ingested_at"].map(|name| field(rows, name, row));
    format!("{} row {number}, in revision {revision} at {clock}", one_line(&file))
}

/// Whether a row has the key that the user wrote: one value for each key column, or all joined by commas.
fn has_key(source: &Source, key: &[String]) -> Result<Expr> {
    let parts: Vec<_> = if key.len() == 1 && source.key.len() > 1 {
        key[0].split(',').collect()
    } else {
        key.iter().map(String::as_str).collect()
    };
    let columns: Vec<_> = source.key.iter().map(|&column| &source.columns[column]).collect();
    if columns.is_empty() {
        return Err(Error::Usage(format!(
            "{0} has no PRIMARY KEY; find its rows with `latecomer query`, in the table {0}",
            source.name
        )));
    } else if parts.len() != columns.len() {
        return Err(Error::Usage(format!(
            "give a value for each of: {}",
            columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
        )));
    }
    columns.into_iter().zip(parts).try_fold(lit(true), |all, (column, text)| {
        let converted = Converter { spelling: &source.spelling, semicolons: false, required: true }
            .cells(&[Cell::Text(text.into())], &column.kind)?;
        Ok(all.and(ident(&column.name).eq(lit(ScalarValue::try_from_array(&converted.values, 0)?))))
    })
}

/// `None` if the store knows nothing of the key.
pub fn trace(tables: &Tables, name: &str, key: &[String]) -> Result<Option<String>> {
    let pipeline = Pipeline::stored_in(&tables.snapshot)?;
    let index = pipeline.source_named(name)?;
    let (source, state) = (&pipeline.sources[index], &tables.snapshot.sources[name]);
    let (shapes, is_wanted) = (SourceTables::new(name, state), has_key(source, key)?);
    let find = |table, shape, test: Expr| {
        let found = tables
            .scan(table, shape, &[Period::ALL])?
            .filter(test)?
            .sort(["_revision", "_file", "_row"].map(|name| ident(name).sort(true, false)))?;
        sql::collect(&tables.session, found.limit(0, Some(MOST_ROWS))?)
    };
    let mentions = key
        .iter()
        .flat_map(|part| part.split(','))
        .fold(lit(true), |all, part| all.and(contains(ident("raw"), lit(part))));
    let (events, quarantined) =
        (find(&state.log, &shapes.log, is_wanted.clone())?, find(&state.quarantine, &shapes.quarantine, mentions)?);
    let (conflicts, refusals) = (
        find(&state.conflicts, &shapes.conflicts, is_wanted.clone())?,
        find(&state.too_late, &shapes.too_late, is_wanted)?,
    );

    let (mut story, width) = (String::new(), source.columns.len());
    for row in 0..events.num_rows() {
        let fate =
            if row == 0 { "accepted" } else { "accepted again, past the dedup horizon (reconcile does not count it)" };
        let _ = writeln!(story, "{fate}: {}\n  {}", place(&events, row), values(&events, width, row));
    }
    for row in 0..refusals.num_rows() {
        let _ = writeln!(
            story,
            "too late for {}, whose watermark was {}: {}",
            field(&refusals, "_view", row),
            field(&refusals, "_watermark", row),
            place(&refusals, row)
        );
    }
    for row in 0..conflicts.num_rows() {
        let _ =
            writeln!(story, "conflict, not counted: {}\n  {}", place(&conflicts, row), values(&conflicts, width, row));
    }
    // In a short key's case most rows that hold its text are other events.
    let is_whole_word = |raw: &str| key.iter().flat_map(|part| part.split(',')).all(|part| holds_word(raw, part));
    for row in (0..quarantined.num_rows()).filter(|&row| is_whole_word(&field(&quarantined, "raw", row))) {
        let _ = writeln!(
            story,
            "quarantined, and its text holds the key: {}\n  {}",
            place(&quarantined, row),
            values(&quarantined, 3, row)
        );
    }
    if events.num_rows() > 0 {
        let refused_by: Vec<_> = (0..refusals.num_rows())
            .filter(|&row| place(&refusals, row) == place(&events, 0))
            .map(|row| field(&refusals, "_view", row))
            .collect();
        follow(
            tables,
            &pipeline,
            HashMap::from([(Origin::Source(index), events.slice(0, 1))]),
            &refused_by,
            &mut story,
        )?;
    }
    Ok(Some(story).filter(|story| !story.is_empty()))
}

fn holds_word(text: &str, word: &str) -> bool {
    let is_edge =
        |letter: Option<char>| letter.is_none_or(|letter| !letter.is_alphanumeric() && !"-_.:".contains(letter));
    text.match_indices(word)
        .any(|(at, _)| is_edge(text[..at].chars().next_back()) && is_edge(text[at + word.len()..].chars().next()))
}

/// `reached` starts with the event, and gains the versions of each view that it bears on.
fn follow(
    tables: &Tables,
    pipeline: &Pipeline,
    mut reached: HashMap<Origin, RecordBatch>,
    refused_by: &[String],
    story: &mut String,
) -> Result<()> {
    let Some((&origin, rows)) = reached.iter().next() else { return Ok(()) };
    let place = [
        ("input", lit(pipeline.name_of(origin))),
        ("_file", lit(field(rows, "_file", 0))),
        ("_row", lit(field(rows, "_row", 0))),
    ];
    let event = place.into_iter().fold(lit(true), |all, (column, value)| all.and(ident(column).eq(value)));
    for (index, view) in pipeline.views.iter().enumerate() {
        if !view.branches().any(|branch| reached.contains_key(&branch.from)) {
            continue;
        }
        let (state, (fed, periods)) = (&tables.snapshot.views[&view.name], feeding(tables, pipeline, view, &reached)?);
        let mut versions = tables.versions(state, &ViewTables::new(&view.name, state), &periods)?.filter(fed)?;
        if refused_by.contains(&view.owner) && !view.branches().all(|branch| branch.reads_view()) {
            versions = versions.filter(ident(REASON).eq(lit(4i8)))?;
        }
        let versions = sql::collect(
            &tables.session,
            versions
                .sort([ident("revision").sort(true, false), ident("deleted").sort(false, false)])?
                .limit(0, Some(MOST_ROWS))?,
        )?;
        if !view.hidden {
            let failure =
                failure(tables, view, &event)?.map(|cause| format!(" failed on it: {cause}; see {}_errors", view.name));
            let absence = (versions.num_rows() == 0)
                .then(|| " in no result: refused, filtered out, or still waiting for a partner".into());
            let _ = writeln!(story, "view {}:{}", view.name, failure.or(absence).unwrap_or_default());
            for row in 0..versions.num_rows() {
                let reason = REASONS[states(&versions.columns()[versions.num_columns() - 1])[row] as usize];
                let state = if field(&versions, "deleted", row) == "true" {
                    "deleted".into()
                } else {
                    field(&versions, "result_state", row)
                };
                let _ = writeln!(
                    story,
                    "  revision {}, {state} ({reason}): {}",
                    field(&versions, "revision", row),
                    values(&versions, view.schema.fields().len(), row)
                );
            }
        }
        reached.insert(Origin::View(index), versions);
    }
    Ok(())
}

/// Why `view` failed on the event that `event` picks out of its errors table, if it did.
fn failure(tables: &Tables, view: &View, event: &Expr) -> Result<Option<String>> {
    let state = &tables.snapshot.views[&view.name];
    let errors = tables.scan(&state.errors, &ViewTables::new(&view.name, state).errors, &[Period::ALL])?;
    let found = sql::collect(&tables.session, errors.filter(event.clone())?.limit(0, Some(1))?)?;
    Ok((found.num_rows() > 0).then(|| field(&found, "cause", 0)))
}

/// Whether a version of `view` is fed by the `reached` rows, and when such versions are due.
fn feeding(
    tables: &Tables,
    pipeline: &Pipeline,
    view: &View,
    reached: &HashMap<Origin, RecordBatch>,
) -> Result<(Expr, Vec<Period>)> {
    let (mut fed, mut periods) = (lit(false), Vec::new());
    for (side, input) in view.inputs.iter().enumerate() {
        for (branch, rows) in input.branches.iter().filter_map(|branch| Some((branch, reached.get(&branch.from)?))) {
            let (width, revision) =
                (input.types.len(), ident(if branch.reads_view() { "revision" } else { "_revision" }));
            let arriving: Plan =
                tables.through(pipeline, branch, sql::in_memory(rows.schema(), vec![rows.clone()])?, vec![revision])?;
            let [high, low] = match &view.operator {
                Operator::Window(window) => [Half::High, Half::Low]
                    .map(|half| row_hash(half, tables.snapshot.seed, (0..window.keys).map(at).collect())),
                _ => [at(width), at(width + 1)],
            };
            let found = sql::collect(
                &tables.session,
                sql::project(arriving, [row_id(high, low), at(width + 4), at(width + 2)])?,
            )?;
            let id = if view.join().is_some() { ident(SIDES[side]) } else { row_id(ident(KEY[0]), ident(KEY[1])) };
            let since = integers(found.column(1)).iter().min().copied().unwrap_or(i64::MAX);
            fed = fed.or(id
                .in_list(integers(found.column(0)).iter().copied().chain([i64::MIN]).map(lit).collect(), false)
                .and(ident("revision").gt_eq(lit(since))));
            periods.extend(
                micros(found.column(2))
                    .iter()
                    .map(|&due| view.reach(branch.from).unwrap_or_default().spread(Period::at(Time(due)))),
            );
        }
    }
    Ok((fed, periods))
}
