//! One run, in order: adopt the pipeline, list what is new, then commit batch after batch. Lateness is
//! judged by the watermarks as the run found them, because only its last batch moves them.

mod adopt;
mod batch;
mod fill;
mod landing;
mod requeue;
pub mod side_tables;
mod summary;
mod upkeep;
pub mod views;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use arrow::array::RecordBatch;
pub use summary::{SourceSummary, Summary};
pub use upkeep::{tidy_fully, whole_from};

use crate::error::{Error, Result};
use crate::ingest::decode::{Stop, typed_rows};
use crate::ingest::judge::Judge;
use crate::ingest::{self, Delivery, Intake};
use crate::pipeline::Pipeline;
use crate::query::{Progress, Resources, Tables};
use crate::sink;
use crate::state::{Head, Snapshot};
use crate::time::{Clock, Time};

/// The memory that a command uses unless told otherwise.
pub const DEFAULT_MEMORY: usize = 2_000_000_000;
/// Larger batches are no quicker.
const MOST_BATCH_BYTES: usize = 320 << 20;

/// How to run a pipeline. The default takes every new file, by the system's clock.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// The processing time.
    pub clock: Clock,
    /// Raises the named source's watermark, or every source's, at the end of the run; a time of `None` is the clock.
    pub advance_to: Vec<(Option<String>, Option<Time>)>,
    /// The most files that one commit takes.
    pub max_batch_files: Option<usize>,
    /// Views to recompute from the event logs first, with all that is downstream of them.
    pub rebuild: Vec<String>,
    /// Lists every folder, whatever a source's `lookback`.
    pub rescan: bool,
    /// When it is set, the run ends after its current batch.
    pub stop: Arc<AtomicBool>,
    /// Updated as files are taken.
    pub progress: Arc<Progress>,
}

pub struct Run<'a> {
    head: Head,
    pipeline: &'a Pipeline,
    clock: Time,
    resources: Resources,
    /// What `system.commits` calls it.
    command: &'static str,
    /// Not with a store's own pipeline, which has no URLs.
    delivers: bool,
    /// The snapshot in the making.
    next: Snapshot,
    /// For each source, where `--advance-to` raises its watermark.
    forced: Vec<Option<Time>>,
    summary: Summary,
}

impl<'a> Run<'a> {
    pub fn new(head: Head, pipeline: &'a Pipeline, options: &RunOptions, resources: Resources) -> Result<Self> {
        let (clock, mut forced) = (options.clock.now(), vec![None; pipeline.sources.len()]);
        for (source, time) in &options.advance_to {
            let (source, time) =
                (source.as_deref().map(|name| pipeline.source_named(name)).transpose()?, time.unwrap_or(clock));
            if time > clock {
                return Err(Error::Usage(format!(
                    "--advance-to {time} is past the clock, {clock}; a watermark cannot be ahead of it"
                )));
            }
            forced
                .iter_mut()
                .enumerate()
                .filter(|(at, _)| source.is_none_or(|source| source == *at))
                .for_each(|(_, forced)| *forced = Some(time).max(*forced));
        }
        Ok(Self {
            next: head.snapshot.clone(),
            head,
            pipeline,
            clock,
            resources,
            command: "run",
            delivers: true,
            forced,
            summary: Summary::new(pipeline),
        })
    }

    /// The bytes of rows that a batch takes in. Operators and files in the making need the rest.
    fn batch_bytes(&self) -> usize {
        (self.resources.memory / 6).min(MOST_BATCH_BYTES)
    }

    /// Takes the new files of every source.
    pub fn take_files(self, options: &RunOptions) -> Result<Summary> {
        self.conclude(|run| {
            let changes = run.pipeline.changes(&run.head.snapshot, &options.rebuild)?;
            changes.ensure_runnable()?;
            let mut intakes = run.list(options.rescan)?;
            run.adopt(&changes, &options.progress)?;
            let files_left = |intakes: &[Intake]| intakes.iter().map(|intake| intake.files_left()).sum::<usize>();
            let bytes_left = |intakes: &[Intake]| intakes.iter().map(|intake| intake.bytes_left()).sum::<u64>();
            let mut bytes = bytes_left(&intakes);
            options.progress.expect(bytes);
            let (files, mut written) = (options.max_batch_files.unwrap_or(usize::MAX).max(1), None);
            loop {
                let started = Instant::now();
                let deliveries = ingest::take(&mut intakes, run.batch_bytes(), files, run.clock, run.next.seed);
                let (reading, is_last) = (started.elapsed(), files_left(&intakes) == 0);
                // The batch before has had this time to get its files to the store.
                run.commit_batch(written)?;
                written = run.write_batch(run.head.begin(run.clock), deliveries?, is_last, reading)?;
                options.progress.advance(std::mem::replace(&mut bytes, bytes_left(&intakes)) - bytes);
                if is_last || options.stop.load(Ordering::Relaxed) {
                    run.summary.add_findings(run.pipeline, intakes.into_iter().map(|intake| intake.findings));
                    return run.commit_batch(written);
                }
            }
        })
    }

    /// Takes rows that are already in memory as one batch, as if they came in a file called `name`.
    pub fn take_rows(self, source: &str, name: &str, rows: &[RecordBatch], options: &RunOptions) -> Result<Summary> {
        self.conclude(|run| {
            let (source, changes) =
                (run.pipeline.source_named(source)?, run.pipeline.changes(&run.head.snapshot, &options.rebuild)?);
            changes.ensure_runnable()?;
            run.adopt(&changes, &options.progress)?;
            let (started, judge) = (Instant::now(), run.judge(source));
            let mut deliveries: Vec<_> = run.pipeline.sources.iter().map(|_| Delivery::default()).collect();
            for rows in rows {
                let taken = typed_rows(judge.source, rows, &mut |decoded| {
                    let first = deliveries[source].read + 1;
                    Ok(deliveries[source].add(name, judge.judge(name, decoded)?, |row| first + row)?)
                });
                taken.map_err(|stop: Stop| Error::Usage(format!("cannot take the rows of {name}: {stop}")))?;
            }
            let written = run.write_batch(run.head.begin(run.clock), deliveries, true, started.elapsed())?;
            run.commit_batch(written)
        })
    }

    fn judge(&self, source: usize) -> Judge<'a> {
        Judge { source: &self.pipeline.sources[source], clock: self.clock, seed: self.next.seed }
    }

    fn conclude(mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Summary> {
        work(&mut self).and_then(|()| self.head.catch_up()).map_err(|error| self.head.explain(error))?;
        if self.delivers && !self.pipeline.sinks.is_empty() {
            let tables =
                Tables::new(&self.head.objects, self.head.snapshot.clone(), &self.resources.local(), Arc::default())?;
            for sink in &self.pipeline.sinks {
                self.summary.add_delivery(&sink.name, sink::deliver(&tables, sink)?, tables.snapshot.revision);
            }
        }
        self.summary.finish(self.pipeline, &self.head.snapshot, self.clock);
        Ok(self.summary)
    }

    fn commit(&mut self, tx: crate::store::Transaction, command: &str) -> Result<()> {
        self.head.commit(tx, std::mem::take(&mut self.next), command)?;
        self.next = self.head.snapshot.clone();
        self.summary.revisions.push(self.next.revision);
        Ok(())
    }
}
