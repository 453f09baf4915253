//! The library's front door: a store, and every command on it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use object_store::ObjectStore;
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::explain;
use crate::pipeline::Pipeline;
use crate::pipeline::change::Changes;
use crate::query::{AsOf, Resources, Session, Tables};
use crate::reconcile::{self, ReconcileOptions, Reconciliation};
use crate::run::{self, DEFAULT_MEMORY, Run, RunOptions, Summary};
use crate::state::Head;
use crate::state::vacuum::{self, GRACE, Vacuumed};
use crate::status::Status;
use crate::store::{CacheOptions, Objects, Reader, log};
use crate::time::{Clock, Revision, Span};

/// The least memory that a command can work in.
const LEAST_MEMORY: usize = 64_000_000;

/// How to open a store.
#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    /// Whether to make a local folder that is not there yet.
    pub create: bool,
    /// The bytes that a command sizes its work by; 2 GB if `None`.
    pub memory_limit: Option<usize>,
    /// For a store in a bucket.
    pub cache: CacheOptions,
}

/// A folder or bucket prefix that holds a pipeline's events, state and results.
///
/// It holds nothing in memory: each call starts from the newest commit, so any number of threads and
/// processes may use one store. Calls block; from async code, make them in `spawn_blocking`.
#[derive(Clone, Debug)]
pub struct Store {
    objects: Objects,
    resources: Resources,
}

/// What [`Store::verify`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verified {
    /// The commit whose files were checked.
    pub revision: Revision,
    /// How many files.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
    /// One for each file that is missing or damaged.
    pub faults: Vec<Error>,
}

impl Store {
    /// Opens a folder, making it if need be, or an `s3://`, `gs://` or `az://` prefix.
    pub fn open(location: &str) -> Result<Self> {
        Self::open_with(location, StoreOptions { create: true, ..StoreOptions::default() })
    }

    /// As [`Self::open`], with options.
    pub fn open_with(location: &str, options: StoreOptions) -> Result<Self> {
        let memory = options.memory_limit.unwrap_or(DEFAULT_MEMORY);
        if memory < LEAST_MEMORY {
            return Err(Error::Usage("the memory limit must be at least 64MB".into()));
        }
        Ok(Self {
            objects: Objects::open(location, options.create, options.cache)?,
            resources: Resources { memory, cluster: None },
        })
    }

    /// A store at the root of any [`ObjectStore`] that has put-if-absent.
    pub fn from_object_store(store: Arc<dyn ObjectStore>) -> Self {
        Self {
            objects: Objects::new(store.clone(), &store.to_string()),
            resources: Resources { memory: DEFAULT_MEMORY, cluster: None },
        }
    }

    /// The same store, with queries, reconciles and rebuilds run by the Ballista scheduler at `url`.
    #[cfg(feature = "cluster")]
    pub fn on_cluster(mut self, url: &str) -> Result<Self> {
        self.resources.cluster = Some(Arc::new(crate::cluster::Client::connect(url)?));
        Ok(self)
    }

    fn start<'a>(&self, head: Head, pipeline: &'a Pipeline, options: &RunOptions) -> Result<Run<'a>> {
        Run::new(head, pipeline, options, self.resources.clone())
    }

    /// Takes the new files of every source, and brings every view up to date.
    pub fn run(&self, pipeline: &Pipeline, options: &RunOptions) -> Result<Summary> {
        self.start(Head::load(&self.objects)?, pipeline, options)?.take_files(options)
    }

    /// A run that takes `rows` into `source` in place of files; `name` becomes their `_file`. Columns
    /// are found and converted as a file's are. Only the source's key stops rows fed twice from counting twice.
    pub fn feed(
        &self,
        pipeline: &Pipeline,
        source: &str,
        name: &str,
        rows: &[RecordBatch],
        options: &RunOptions,
    ) -> Result<Summary> {
        self.start(Head::load(&self.objects)?, pipeline, options)?.take_rows(source, name, rows, options)
    }

    /// Offers the quarantined rows of one source, or of all, again under the pipeline that last ran.
    pub fn requeue(&self, source: Option<&str>, clock: Clock) -> Result<Summary> {
        let head = Head::load_existing(&self.objects)?;
        let pipeline = Pipeline::stored_in(&head.snapshot)?;
        self.start(head, &pipeline, &RunOptions { clock, ..RunOptions::default() })?.requeue(source)
    }

    /// What running `pipeline` would keep and rebuild. It changes nothing.
    pub fn check(&self, pipeline: &Pipeline) -> Result<Changes> {
        pipeline.changes(&Head::load_existing(&self.objects)?.snapshot, &[])
    }

    /// All rows of a query on the newest revision.
    pub fn query(&self, sql: &str) -> Result<Vec<RecordBatch>> {
        self.session(None)?.query(sql)
    }

    /// For several queries on one revision, for an earlier revision, or for rows as they come.
    pub fn session(&self, as_of: Option<AsOf>) -> Result<Session> {
        Session::new(self.tables()?, as_of)
    }

    fn tables(&self) -> Result<Tables> {
        Tables::new(&self.objects, Head::load_existing(&self.objects)?.snapshot, &self.resources, Arc::default())
    }

    /// Compares final rows with a batch recomputation, and records or corrects the differences.
    pub fn reconcile(&self, options: &ReconcileOptions) -> Result<Reconciliation> {
        reconcile::reconcile(&self.objects, options, &self.resources)
    }

    /// How the store stands by `clock`.
    pub fn status(&self, clock: Clock) -> Result<Status> {
        Status::of(&self.objects, &Head::load_existing(&self.objects)?.snapshot, clock.now())
    }

    /// The story of the event with this key, from its file to the results that it reached; `None` if
    /// the store knows nothing of it. `key` has a value for each column of the source's key.
    pub fn trace(&self, source: &str, key: &[String]) -> Result<Option<String>> {
        explain::trace(&self.tables()?, source, key)
    }

    /// What each watermark bound, allowed lateness and dedup horizon would cost, in all or for each value of a column.
    pub fn advise(&self, by: Option<&str>) -> Result<String> {
        explain::advise(self.tables()?, by)
    }

    /// One self-contained HTML page of charts.
    pub fn report(&self, clock: Clock) -> Result<String> {
        let tables = self.tables()?;
        let status = Status::of(&self.objects, &tables.snapshot, clock.now())?;
        explain::report(tables, &status)
    }

    /// Merges small files, and deletes those that were replaced more than `grace` ago (an hour if
    /// `None`) or never committed. With `dry_run` it only says what it would delete.
    pub fn vacuum(&self, grace: Option<Span>, dry_run: bool) -> Result<Vacuumed> {
        let mut head = Head::load_existing(&self.objects)?;
        if !dry_run {
            // Merging is no reason to stand in a run's way: that run does its own share.
            let clock = head.snapshot.clock;
            match run::tidy_fully(&mut head, clock).map_err(|error| head.explain(error)) {
                Err(Error::LostRace(_)) => head = Head::load_existing(&self.objects)?,
                tidied => tidied?,
            }
        }
        vacuum::sweep(&mut head, grace.unwrap_or(GRACE), dry_run)
    }

    /// Checks every byte of the log and of every file that the newest commit needs.
    pub fn verify(&self) -> Result<Verified> {
        let objects = self.objects.uncached();
        let head = Head::load_existing(&objects)?;
        let files = head.live_files()?;
        let mut faulty: Vec<_> = files
            .par_iter()
            .filter_map(|file| {
                Reader::open_ranged(&objects, file).and_then(|reader| reader.verify()).err().map(|fault| (file, fault))
            })
            .collect();
        if !faulty.is_empty() {
            // A run may have replaced and deleted state meanwhile.
            let still_live = Head::load_existing(&objects)?.live_files()?;
            faulty.retain(|(file, _)| still_live.contains(file));
        }
        let commits = log::entries(&objects)?
            .into_iter()
            .filter_map(|(revision, _)| log::read::<serde::de::IgnoredAny>(&objects, revision).err());
        let faults = faulty.into_iter().map(|(_, fault)| fault).chain(commits).collect();
        Ok(Verified {
            revision: head.snapshot.revision,
            files: files.len(),
            bytes: files.iter().map(|file| file.size).sum(),
            faults,
        })
    }
}
