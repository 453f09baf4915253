//! Accounts for every row of a batch: the too-late, conflicts, quarantine and errors tables, the file
//! ledger, and the tallies that must add up to the rows read.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType};
use hashbrown::HashMap;
use rayon::prelude::*;

use super::Run;
use super::batch::Accepted;
use super::landing::location_id;
use crate::columns::{
    self, display, display_row, integer_column, integers, micros, repeated_text, text_column, time_column,
};
use crate::error::Result;
use crate::ingest::judge::Reject;
use crate::ingest::ledger;
use crate::operator::{Context, SetAside};
use crate::pipeline::{Origin, Source, View};
use crate::state::schemas::{SourceTables, ViewTables};
use crate::state::{AMOUNT_TYPE, Delays, Tally, ViewState};
use crate::store::Transaction;
use crate::time::Time;

/// Failed files that a commit lists by name; `system.files` has them all.
const LISTED_FAILURES: usize = 100;

pub fn amount_text(millionths: i128) -> String {
    Decimal128Type::format_decimal(millionths, 38, 6)
}

impl Run<'_> {
    /// `watermarks` are the sources' as the run began.
    pub(super) fn account(
        &mut self,
        tx: &Transaction,
        accepted: &[Accepted],
        set_aside: &[SetAside],
        watermarks: &[Time],
        idle_changes: &[i64],
    ) -> Result<Vec<Tally>> {
        let (pipeline, mut tallies) = (self.pipeline, Vec::new());
        for (view, set_aside) in pipeline.views.iter().zip(set_aside) {
            let context = Context { tx, pipeline, committed: &self.head.snapshot, room: 0 };
            self.list_errors(tx, view, &[errors(context, view, set_aside, |source| &accepted[source].events)?])?;
        }
        for (index, (source, accepted)) in pipeline.sources.iter().zip(accepted).enumerate() {
            let state = self.next.sources.entry(source.name.clone()).or_default();
            let (tables, first) = (
                SourceTables::new(&source.name, state),
                state.log.appended as usize - columns::row_count(&accepted.events),
            );
            let mut refusals = BTreeMap::<_, Vec<usize>>::new();
            for (view, set_aside) in pipeline.views.iter().zip(set_aside) {
                let refused = set_aside
                    .too_late
                    .iter()
                    .filter(|(of, _)| *of == index)
                    .map(|(_, number)| *number as usize - first);
                refusals.entry(view.owner.as_str()).or_default().extend(refused);
            }
            let mut too_late = Vec::new();
            for (owner, rows) in refusals.iter_mut().filter(|(_, rows)| !rows.is_empty()) {
                rows.sort_unstable();
                rows.dedup();
                let watermark =
                    pipeline.views[pipeline.view_named(owner)?].watermark(watermarks).known().or(accepted.watermark);
                let more =
                    [repeated_text(owner, rows.len()), time_column(vec![watermark.map(|time| time.0); rows.len()])];
                too_late.push(columns::batch(
                    &tables.too_late.schema,
                    [columns::pick(&accepted.events, rows)?.columns(), &more].concat(),
                )?);
            }
            state.too_late.append(tx, &tables.too_late, &too_late)?;
            state.conflicts.append(tx, &tables.conflicts, &accepted.conflicts)?;
            state.quarantine.append(
                tx,
                &tables.quarantine,
                &[columns::batch(&tables.quarantine.schema, quarantined(tx, &accepted.delivery.rejects))?],
            )?;
            ledger::record(tx, &mut state.ledger, &tables.ledger, &accepted.delivery.ledger)?;
            for entry in &accepted.delivery.ledger {
                state.location = Some(location_id(source));
                state.failed_files.remove(&entry.path);
                state.failed_files.extend(
                    entry
                        .detail
                        .clone()
                        .filter(|_| state.failed_files.len() < LISTED_FAILURES)
                        .map(|detail| (entry.path.clone(), detail)),
                );
            }

            let tally = Tally {
                idle_changes: idle_changes[index],
                ..tally(source, accepted, refusals.into_values().flatten(), tx.clock)?
            };
            state.totals.add(&tally);
            let (summary, first) = (&mut self.summary.sources[index], accepted.delivery.rejects.first());
            summary.rows.add(&tally);
            let first =
                first.map(|(file, reject)| format!("{file}, row {}, {}: {}", reject.row, reject.reason, reject.detail));
            summary.first_quarantined = summary.first_quarantined.take().or(first);
            tallies.push(tally);
        }
        Ok(tallies)
    }

    pub(super) fn list_errors(&mut self, tx: &Transaction, view: &View, errors: &[RecordBatch]) -> Result<()> {
        self.summary.problems.extend(list_errors(
            tx,
            self.next.views.entry(view.owner.clone()).or_default(),
            view,
            errors,
        )?);
        Ok(())
    }
}

/// Adds to the errors table of a view's `owner`, and gives what to tell the operator.
pub fn list_errors(
    tx: &Transaction,
    owner: &mut ViewState,
    view: &View,
    errors: &[RecordBatch],
) -> Result<Option<String>> {
    owner.errors.append(tx, &ViewTables::new(&view.owner, owner).errors, errors)?;
    Ok(errors.iter().find(|rows| rows.num_rows() > 0).map(|first| {
        let (cause, name) = (display(first.column(0), 0).unwrap_or_default(), &view.owner);
        format!("{name}: {} rows were left out, the first for: {cause}; see {name}_errors", columns::row_count(errors))
    }))
}

/// The rows that `view` failed on, for its errors table. `events` gives the batch's events of a source.
pub fn errors<'a>(
    context: Context<'_>,
    view: &View,
    set_aside: &SetAside,
    events: impl Fn(usize) -> &'a [RecordBatch],
) -> Result<RecordBatch> {
    let (pipeline, failures) = (context.pipeline, &set_aside.failures);
    let mut found: HashMap<_, _> = failures.iter().map(|(origin, failure)| ((*origin, failure.key), None)).collect();
    for (index, source) in pipeline.sources.iter().enumerate().filter(|_| !failures.is_empty()) {
        for rows in events(index) {
            let (all, names) = (rows.columns(), source.columns.iter().map(|column| column.name.as_str()));
            for (row, &number) in integers(&all[all.len() - 1]).iter().enumerate() {
                if let Some(event) = found.get_mut(&(Some(Origin::Source(index)), number)) {
                    *event = Some((
                        display_row(names.clone().zip(all), row),
                        display(&all[all.len() - 5], row),
                        integers(&all[all.len() - 4])[row],
                    ));
                }
            }
        }
    }
    let events = || failures.iter().map(|(origin, failure)| found[&(*origin, failure.key)].as_ref());
    let listed = vec![
        text_column(failures.iter().map(|(_, failure)| Some(&failure.cause))),
        text_column(failures.iter().map(|(_, failure)| Some(&failure.expression))),
        text_column(failures.iter().map(|(origin, _)| origin.map(|origin| pipeline.name_of(origin)))),
        text_column(
            events().zip(failures).map(|(event, (_, failure))| Some(event.map_or(&failure.values, |(row, ..)| row))),
        ),
        text_column(events().map(|event| event?.1.as_ref())),
        integer_column(events().map(|event| event.map(|(.., row)| *row)).collect::<Vec<_>>()),
        integer_column(vec![context.tx.revision.0.cast_signed(); failures.len()]),
    ];
    columns::batch(&ViewTables::new(&view.owner, &ViewState::default()).errors.schema, listed)
}

fn quarantined(tx: &Transaction, rejects: &[(String, Reject)]) -> Vec<arrow::array::ArrayRef> {
    let texts = |text: fn(&(String, Reject)) -> Option<&str>| text_column(rejects.iter().map(text));
    vec![
        texts(|(_, reject)| Some(reject.reason)),
        texts(|(_, reject)| Some(&reject.detail)),
        texts(|(_, reject)| Some(&reject.raw)),
        texts(|(file, _)| Some(file)),
        integer_column(rejects.iter().map(|(_, reject)| reject.row).collect::<Vec<_>>()),
        integer_column(vec![tx.revision.0.cast_signed(); rejects.len()]),
        time_column(vec![tx.clock.0; rejects.len()]),
        texts(|(_, reject)| reject.record.as_deref()),
        new_null_array(&DataType::Int64, rejects.len()),
    ]
}

/// `refused` are the positions among the batch's events of those that some view refused.
fn tally(source: &Source, accepted: &Accepted, refused: impl Iterator<Item = usize>, clock: Time) -> Result<Tally> {
    let (delivery, events) = (&accepted.delivery, columns::row_count(&accepted.events));
    let mut tally = Tally {
        rows_read: delivery.read,
        accepted: events as i64,
        conflicts: columns::row_count(&accepted.conflicts) as i64,
        ..Tally::default()
    };
    tally.copy_delays = accepted.copy_delays.clone();
    tally.duplicates = accepted.valid as i64 - tally.accepted - tally.conflicts;
    delivery.rejects.iter().for_each(|(_, reject)| *tally.quarantined.entry(reject.reason.into()).or_default() += 1);
    for reason in &delivery.requeued {
        *tally.quarantined.entry(reason.clone()).or_default() -= 1;
        tally.rows_read -= 1;
    }

    let mut is_refused = vec![false; events];
    refused.for_each(|event| is_refused[event] = true);
    let mut rest = is_refused.as_slice();
    let batches = accepted.events.iter().map(|rows| (rows, rest.split_off(..rows.num_rows()).unwrap_or_default()));
    let timings = batches.collect::<Vec<_>>().into_par_iter();
    let timings = timings.map(|(rows, is_refused)| timing(source, rows, is_refused, accepted.watermark, clock));
    timings.collect::<Result<Vec<_>>>()?.iter().for_each(|timing| tally.add(timing));
    Ok(tally)
}

/// How late some events were, and their amounts by that.
fn timing(
    source: &Source,
    rows: &RecordBatch,
    is_refused: &[bool],
    watermark: Option<Time>,
    clock: Time,
) -> Result<Tally> {
    let (times, received) = (micros(rows.column(source.time)), source.ingestion_time.map(|column| rows.column(column)));
    let watermark = watermark.unwrap_or(Time::MIN);
    // 0 for on time, 1 for late, 2 for too late.
    let classes = times
        .iter()
        .zip(is_refused)
        .map(|(&time, &is_refused)| if is_refused { 2 } else { u8::from(Time(time) < watermark) });
    let classes: Vec<_> = classes.collect();
    let [late, too_late] = [1, 2].map(|wanted| classes.iter().filter(|class| **class == wanted).count() as i64);
    let arrival = |row: usize| {
        received.filter(|received| received.is_valid(row)).map_or(clock, |received| Time(micros(received)[row]))
    };
    let delays = Delays::of(times.iter().enumerate().map(|(row, &time)| arrival(row) - Time(time)));
    let mut amounts = [0i128; 3];
    if let Some(column) = source.amount {
        let values = arrow::compute::cast(rows.column(column), &AMOUNT_TYPE)?;
        for (amount, class) in values.as_primitive::<Decimal128Type>().iter().zip(classes) {
            amounts[usize::from(class)] = amounts[usize::from(class)].saturating_add(amount.unwrap_or(0));
        }
    }
    Ok(Tally { late, too_late, delays, amounts, ..Tally::default() })
}
