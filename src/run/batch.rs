//! One micro-batch, from delivered rows to a commit: dedup, then the views beside the writing of the
//! event logs, then the side tables and the accounts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::FilterBuilder;
use rayon::prelude::*;
use serde_json::json;

use super::{Run, side_tables, views};
use crate::columns::{self, integer_column, time_column};
use crate::error::Result;
use crate::ingest::Delivery;
use crate::operator::dedup::NewIds;
use crate::operator::{Context, Flow, SetAside, dedup, watermark};
use crate::pipeline::{Origin, Pipeline};
use crate::state::schemas::{SourceTables, System};
use crate::state::{Delays, Snapshot, SourceState, Tally};
use crate::store::Transaction;
use crate::time::Time;

/// A source's part of a batch, once deduplicated.
pub struct Accepted {
    /// The columns of the event log.
    pub events: Vec<RecordBatch>,
    pub conflicts: Vec<RecordBatch>,
    /// What remains of the delivery.
    pub delivery: Delivery,
    /// The source's watermark as the run began.
    pub watermark: Option<Time>,
    pub valid: usize,
    pub copy_delays: Delays,
}

/// A batch whose files are on their way to the store.
pub(super) struct Written {
    tx: Transaction,
    tallies: Vec<Tally>,
    /// For each source, the landing files that it took from, and its watermark before.
    files: Vec<usize>,
    watermarks: Vec<Time>,
    /// What reading, dedup, the views and writing took.
    stages: [Duration; 4],
}

impl Run<'_> {
    /// All of a batch but its commit; `None` if it changes nothing. `reading` is what `deliveries` took.
    pub(super) fn write_batch(
        &mut self,
        tx: Transaction,
        deliveries: Vec<Delivery>,
        is_last: bool,
        reading: Duration,
    ) -> Result<Option<Written>> {
        let (pipeline, started) = (self.pipeline, Instant::now());
        let has_rows = !deliveries.iter().all(Delivery::is_empty);
        let accepted = deliveries
            .into_par_iter()
            .enumerate()
            .map(|(source, delivery)| accept(&tx, pipeline, source, &self.next, delivery));
        let (mut accepted, ids): (Vec<_>, Vec<_>) = accepted.collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let before = views::watermarks(pipeline, &self.next);
        let idle_changes = self.move_watermarks(&tx, &mut accepted, is_last)?;
        if !has_rows && self.next == self.head.snapshot {
            return Ok(None);
        }
        let deduplicated = Instant::now();

        let mut sources = std::mem::take(&mut self.next.sources);
        let after: Vec<_> =
            pipeline.sources.iter().map(|source| sources[&source.name].watermark.unwrap_or(Time::MIN)).collect();
        let mut states: Vec<_> = pipeline.sources.iter().filter_map(|source| sources.remove(&source.name)).collect();
        let (set_aside, stored) = rayon::join(
            || self.maintain_views(&tx, &accepted, &after),
            || store(&tx, pipeline, &mut states, &accepted, ids),
        );
        sources.extend(pipeline.sources.iter().map(|source| source.name.clone()).zip(states));
        self.next.sources = sources;
        stored?;
        let maintained = Instant::now();

        let tallies = self.account(&tx, &accepted, &set_aside?, &before, &idle_changes)?;
        let files: Vec<_> = accepted.iter().map(|accepted| accepted.delivery.ledger.len()).collect();
        drop(accepted);
        self.keep_up(&tx)?;
        let stages = [reading, deduplicated - started, maintained - deduplicated, maintained.elapsed()];
        Ok(Some(Written { tx, tallies, files, watermarks: before, stages }))
    }

    pub(super) fn commit_batch(&mut self, written: Option<Written>) -> Result<()> {
        let (Some(mut written), started) = (written, Instant::now()) else { return Ok(()) };
        // The commit would do both, but only after the batch has recorded its requests and times.
        self.head.make_ready()?;
        written.tx.flush()?;
        written.stages[3] += started.elapsed();
        self.record(&written);
        self.commit(written.tx, self.command)
    }

    /// Gives how many partitions of each source went idle or woke.
    fn move_watermarks(&mut self, tx: &Transaction, accepted: &mut [Accepted], is_last: bool) -> Result<Vec<i64>> {
        let (mut history, mut idle_changes) = (Vec::new(), Vec::new());
        for ((source, accepted), forced) in self.pipeline.sources.iter().zip(accepted).zip(&self.forced) {
            let state = self.next.sources.entry(source.name.clone()).or_default();
            watermark::observe(source, state, std::mem::take(&mut accepted.delivery.newest), self.clock)?;
            let moves = if is_last { watermark::advance(source, state, self.clock, *forced) } else { Vec::new() };
            idle_changes.push(moves.iter().filter(|moved| ["idle", "active"].contains(&moved.change)).count() as i64);
            history.extend(moves.into_iter().map(|watermark::Move { partition, change, watermark }| {
                json!({"revision": tx.revision, "source": source.name, "partition": partition, "change": change, "watermark": watermark, "clock": tx.clock})
            }));
        }
        history.into_iter().for_each(|row| self.next.journal(System::WatermarkHistory).record(row));
        Ok(idle_changes)
    }

    /// In dependency order, so that changes flow all the way down within the commit.
    fn maintain_views(
        &mut self,
        tx: &Transaction,
        accepted: &[Accepted],
        watermarks: &[Time],
    ) -> Result<Vec<SetAside>> {
        let (pipeline, mut flow, mut set_aside) = (self.pipeline, Flow::new(), Vec::new());
        for (index, (source, accepted)) in pipeline.sources.iter().zip(accepted).enumerate() {
            flow.insert(Origin::Source(index), views::as_changes(source, &accepted.events)?);
        }
        let context = Context { tx, pipeline, committed: &self.head.snapshot, room: self.batch_bytes() / 2 };
        for (index, view) in pipeline.views.iter().enumerate() {
            let marks = view.frontier.marks(watermarks);
            let floor = views::floor(pipeline, &self.next, view, marks);
            let outcome = views::maintain(
                context,
                view,
                self.next.views.entry(view.name.clone()).or_default(),
                &flow,
                marks,
                floor,
                None,
            )?;
            self.summary.count_versions(view, outcome.versions);
            flow.insert(Origin::View(index), outcome.changes);
            flow.retain(|origin, _| views::is_read_after(pipeline, index, *origin));
            set_aside.push(outcome.set_aside);
        }
        Ok(set_aside)
    }

    /// A row of `system.batches` for each source. The commit's times and traffic stand on the first, so that they sum.
    fn record(&mut self, Written { tx, tallies, files, watermarks, stages }: &Written) {
        let (mut traffic, mut seconds) = (tx.objects.take_traffic(), stages.map(|stage| stage.as_secs_f64()).to_vec());
        self.next.stage_seconds.clone_from(&seconds);
        for (at, (source, tally)) in self.pipeline.sources.iter().zip(tallies).enumerate() {
            let amount = |class: usize| source.amount.map(|_| side_tables::amount_text(tally.amounts[class]));
            let delay = |share| tally.delays.quantile(share).map(|delay| delay.seconds());
            self.next.journal(System::Batches).record(json!({
                "revision": tx.revision, "source": source.name, "clock": tx.clock, "watermark": watermarks[at].known(), "files": files[at],
                "rows_read": tally.rows_read, "accepted": tally.accepted, "duplicates": tally.duplicates, "conflicts": tally.conflicts,
                "quarantined": tally.all_quarantined(), "on_time": tally.on_time(), "late": tally.late, "too_late": tally.too_late,
                "on_time_amount": amount(0), "late_amount": amount(1), "too_late_amount": amount(2),
                "delay_p50_seconds": delay(0.5), "delay_p95_seconds": delay(0.95), "delay_p99_seconds": delay(0.99), "delay_max_seconds": delay(1.0),
                "read_seconds": seconds[0], "dedup_seconds": seconds[1], "views_seconds": seconds[2], "write_seconds": seconds[3],
                "requests": traffic.requests, "bytes_read": traffic.bytes_read, "bytes_written": traffic.bytes_written,
            }));
            (traffic, seconds) = (Default::default(), vec![0.0; seconds.len()]);
        }
    }
}

fn accept(
    tx: &Transaction,
    pipeline: &Pipeline,
    index: usize,
    snapshot: &Snapshot,
    mut delivery: Delivery,
) -> Result<(Accepted, Option<NewIds>)> {
    let source = &pipeline.sources[index];
    let state = &snapshot.sources[&source.name];
    let (rows, valid) = (std::mem::take(&mut delivery.rows), delivery.read as usize - delivery.rejects.len());
    let (mut is_new, mut conflicts, mut ids) = (vec![true; valid], Vec::new(), None);
    if !source.key.is_empty() && valid > 0 {
        let found = dedup::deduplicate(tx, source, state, &rows, std::mem::take(&mut delivery.ids))?;
        (is_new, conflicts, ids) = (found.accepted, found.conflicts, Some(found.ids));
    }

    let (schema, mut rest, mut next) =
        (SourceTables::new(&source.name, state).log.schema, is_new.as_slice(), state.log.appended.cast_signed());
    let longest = rows.iter().map(RecordBatch::num_rows).max().unwrap_or(0);
    let constants =
        [integer_column(vec![tx.revision.0.cast_signed(); longest]), time_column(vec![tx.clock.0; longest])];
    let numbered = rows.into_iter().map(|rows| {
        let is_new = rest.split_off(..rows.num_rows()).unwrap_or_default();
        let first = next;
        next += is_new.iter().map(|&is_new| u32::from(is_new)).sum::<u32>() as i64;
        (rows, first..next, is_new)
    });
    let unstamped = Arc::new(schema.project(&Vec::from_iter(0..schema.fields().len() - 3))?);
    let events = numbered.collect::<Vec<_>>().into_par_iter().map(|(rows, numbers, is_new)| {
        let (mask, times) = (columns::mask(is_new.len(), |row| is_new[row]), columns::micros(rows.column(source.time)));
        let copy_delays = Delays::of((!mask.values()).set_indices().map(|copy| tx.clock - Time(times[copy])));
        // A batch from one file shares its `_file` column with the others, and goes on doing so.
        let (mut all, file) = (rows.columns().to_vec(), source.columns.len());
        let (names, filter) = (all[file].as_string_view().clone(), FilterBuilder::new(&mask).optimize().build());
        let is_one_file = columns::is_constant(names.views());
        for (at, column) in all.iter_mut().enumerate() {
            *column =
                if at == file && is_one_file { column.slice(0, filter.count()) } else { filter.filter(column)? };
        }
        let rows = columns::conform(&columns::batch(rows.schema_ref(), all)?, &unstamped)?;
        let [revision, clock] = constants.each_ref().map(|constant| constant.slice(0, rows.num_rows()));
        let stamps = [revision, clock, integer_column(numbers.collect::<Vec<_>>())];
        Ok((columns::batch(&schema, [rows.columns(), &stamps].concat())?, copy_delays))
    });
    let (events, delays): (_, Vec<_>) = events.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let mut copy_delays = Delays::default();
    delays.iter().for_each(|delays| copy_delays.add(delays));
    Ok((Accepted { events, conflicts, delivery, watermark: state.watermark, valid, copy_delays }, ids))
}

/// Writes each source's ids and event log. The ids go first, since that frees their memory.
fn store(
    tx: &Transaction,
    pipeline: &Pipeline,
    states: &mut [SourceState],
    accepted: &[Accepted],
    ids: Vec<Option<NewIds>>,
) -> Result<()> {
    let sources = || pipeline.sources.par_iter().zip(accepted);
    sources().zip(&mut *states).zip(ids).try_for_each(|(((source, accepted), state), ids)| {
        let Some(ids) = ids else { return Ok(()) };
        // A too-late id is kept as if its event were as new as the watermark.
        let rows = accepted.events.iter().chain(&accepted.conflicts);
        let times = rows.filter_map(|rows| columns::period_of(rows.column(source.time)));
        let expires = times.map(|times| times.to).chain(accepted.watermark).max().unwrap_or(Time::MIN);
        ids.add_to(tx, &source.name, &mut state.ids, expires)
    })?;
    sources().zip(states).try_for_each(|((source, accepted), state)| {
        let shape = SourceTables::new(&source.name, state).log;
        state.log.append(tx, &shape, &accepted.events)
    })
}
