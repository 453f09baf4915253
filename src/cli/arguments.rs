//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use latecomer::{AsOf, CacheOptions, Clock, Limit, Span, Store, StoreOptions, Time};

const EXIT_STATUS: &str =
    "Exit status: 0 done; 1 failed, with the store still whole; 2 the command or pipeline is wrong; 3 done, but look.";

/// Deduplicated, revisioned SQL views over event files that come late, out of order and twice.
#[derive(Parser)]
#[command(name = "latecomer", version, after_help = format!("Start with `latecomer demo`.\n{EXIT_STATUS}"))]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How summaries and errors are written to stderr
    #[arg(long, global = true, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the sample pipelines on the sample files, and tell what happens
    Demo {
        /// A new folder for the pipeline, files and store [default: a temporary one]
        folder: Option<PathBuf>,
    },
    /// Write a pipeline for the files at a location
    #[command(after_help = "Example:\n  latecomer init landing/purchases -o pipeline.sql")]
    Init {
        /// A folder, glob, or bucket prefix
        location: String,
        /// Write to this new file, and not to stdout
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Take new files and bring every view up to date
    #[command(after_help = "Examples:
  latecomer run pipeline.sql --store store --var landing=/srv/events
  latecomer run pipeline.sql --store s3://bucket/store --every 1m --metrics 9464
  latecomer run pipeline.sql --store store --advance-to now     close a finite data set")]
    Run(Run),
    /// Run SQL on the store's tables, or open a shell
    #[command(after_help = "Examples:
  latecomer query --store store 'SELECT * FROM hourly_revenue ORDER BY window_start'
  latecomer query --store store --as-of 2026-03-03T09:00:00Z 'SELECT sum(revenue) FROM hourly_revenue'
  latecomer query --store store -f close.sql --format csv")]
    Query(Query),
    /// Compare final rows with a recomputation from the event logs
    #[command(after_help = "Examples:
  latecomer reconcile --store store
  latecomer reconcile --store store --apply --max-change revenue=100 --note 'daily close'
  latecomer reconcile --store store --approve 3f9c2a71b0de --note 'checked with the gateway'")]
    Reconcile(Reconcile),
    /// Show each watermark, and what holds it back
    #[command(
        after_help = "Examples:\n  latecomer status --store store --max-lag 30m\n  latecomer status --store store --format prometheus"
    )]
    Status {
        #[command(flatten)]
        store: StoreArguments,
        #[arg(long, value_enum, default_value_t = StatusFormat::Table)]
        format: StatusFormat,
        /// Exit with status 3 if a watermark is further behind the clock than this
        #[arg(long, value_name = "SPAN")]
        max_lag: Option<Span>,
        #[command(flatten)]
        now: Now,
    },
    /// Check a pipeline, and print each view's plan and state
    #[command(
        after_help = "Examples:\n  latecomer check pipeline.sql\n  latecomer check pipeline.sql --store store     what a change would keep and rebuild"
    )]
    Check {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Also say what running it on this store would keep and rebuild
        #[arg(long, value_name = "URL")]
        store: Option<String>,
    },
    /// Offer quarantined rows again, under the settings of the last run
    #[command(after_help = "Example:\n  latecomer requeue --store store purchases")]
    Requeue {
        #[command(flatten)]
        store: StoreArguments,
        /// Only this source
        source: Option<String>,
        #[command(flatten)]
        now: Now,
    },
    /// Tell one event's story, from its file to the results it reached
    #[command(after_help = "Example:\n  latecomer trace --store store purchases 7f3a9c")]
    Trace {
        #[command(flatten)]
        store: StoreArguments,
        /// The table that the event came to
        source: String,
        /// A value for each column of its key
        #[arg(required = true, allow_negative_numbers = true)]
        key: Vec<String>,
    },
    /// Show what each watermark bound, allowed lateness and dedup horizon would cost
    #[command(after_help = "Example:\n  latecomer advise --store store --by country")]
    Advise {
        #[command(flatten)]
        store: StoreArguments,
        /// Advise for each value of this column
        #[arg(long, value_name = "COLUMN")]
        by: Option<String>,
    },
    /// Write one HTML page of charts, which works offline
    #[command(after_help = "Example:\n  latecomer report --store store -o report.html")]
    Report {
        #[command(flatten)]
        store: StoreArguments,
        /// The page to write
        #[arg(short, long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
        #[command(flatten)]
        now: Now,
    },
    /// Merge small files and delete what no commit needs
    #[command(after_help = "Example:\n  latecomer vacuum --store store --dry-run")]
    Vacuum {
        #[command(flatten)]
        store: StoreArguments,
        /// Only list what would be deleted
        #[arg(long)]
        dry_run: bool,
        /// Keep replaced files this long, for queries still reading them [default: 1 hour]
        #[arg(long, value_name = "SPAN")]
        grace: Option<Span>,
    },
    /// Check every file of a store against its checksums
    #[command(after_help = "Example:\n  latecomer verify --store s3://bucket/store")]
    Verify {
        #[command(flatten)]
        store: StoreArguments,
    },
    /// Start a Ballista server for --cluster; it has no authentication
    #[command(
        subcommand,
        after_help = "Examples:\n  latecomer cluster scheduler\n  latecomer cluster executor --scheduler df://localhost:50050"
    )]
    Cluster(Server),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  latecomer completions bash > ~/.local/share/bash-completion/completions/latecomer"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Server {
    /// Take jobs from clients, and share them out among executors
    Scheduler {
        /// A port of loopback, or ADDRESS:PORT
        #[arg(long, value_name = "[ADDRESS:]PORT", default_value = "50050", value_parser = address)]
        bind: std::net::SocketAddr,
    },
    /// Run a scheduler's tasks, reading the store with this process's own credentials
    Executor {
        /// The scheduler
        #[arg(long, value_name = "URL", default_value = "df://127.0.0.1:50050")]
        scheduler: String,
        /// A port of loopback, or ADDRESS:PORT; the next port is used too
        #[arg(long, value_name = "[ADDRESS:]PORT", default_value = "50051", value_parser = address)]
        bind: std::net::SocketAddr,
        /// The name that other machines reach this one by
        #[arg(long, value_name = "NAME")]
        host: Option<String>,
        /// The memory that tasks use before they spill [default: most of the machine's]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        memory_limit: Option<u64>,
    },
}

#[derive(Args)]
pub struct StoreArguments {
    /// A folder, or an s3://, gs:// or az:// prefix
    #[arg(long, value_name = "URL", env = "LATECOMER_STORE", hide_env_values = true)]
    pub store: String,
    /// The memory to size work by [default: 2GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// Where a bucket's files are cached [default: ~/.cache/latecomer/files]
    #[arg(long, value_name = "FOLDER", env = "LATECOMER_CACHE_DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the cache holds [default: 20GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cache_size: Option<u64>,
}

impl StoreArguments {
    pub fn open(&self, create: bool) -> latecomer::Result<Store> {
        let usual = CacheOptions::default();
        let cache = CacheOptions {
            folder: self.cache_dir.clone().unwrap_or(usual.folder),
            max_bytes: self.cache_size.unwrap_or(usual.max_bytes),
        };
        Store::open_with(
            &self.store,
            StoreOptions { create, memory_limit: self.memory_limit.map(|bytes| bytes as usize), cache },
        )
    }
}

#[derive(Args)]
pub struct PipelineArguments {
    /// The pipeline's SQL file
    #[arg(value_name = "PIPELINE")]
    path: PathBuf,
    /// A value for ${NAME}; otherwise it comes from the environment
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = variable)]
    variables: Vec<(String, String)>,
}

impl PipelineArguments {
    pub fn load(&self) -> latecomer::Result<latecomer::Pipeline> {
        latecomer::Pipeline::load(&self.path, &self.variables.iter().cloned().collect())
    }
}

#[derive(Args)]
pub struct Now {
    /// Set the processing clock, for replays and tests
    #[arg(long, value_name = "TIME")]
    now: Option<Time>,
}

impl Now {
    pub fn clock(&self) -> Clock {
        self.now.map_or(Clock::System, Clock::Fixed)
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub pipeline: PipelineArguments,
    #[command(flatten)]
    pub store: StoreArguments,
    #[command(flatten)]
    pub now: Now,
    /// Raise every watermark, or one source's, to this time at the end of the run
    #[arg(long, value_name = "[SOURCE=]TIME|now", value_parser = advance)]
    pub advance_to: Vec<(Option<String>, Option<Time>)>,
    /// Run again at this interval until SIGTERM or Ctrl-C
    #[arg(long, value_name = "SPAN")]
    pub every: Option<Span>,
    /// With --every, serve /metrics on this port of loopback, or on ADDRESS:PORT
    #[arg(long, value_name = "[ADDRESS:]PORT", requires = "every", value_parser = address)]
    pub metrics: Option<std::net::SocketAddr>,
    /// Commit after at most this many files
    #[arg(long, value_name = "N")]
    pub max_batch_files: Option<std::num::NonZeroUsize>,
    /// Recompute this view, and those downstream, from the event logs
    #[arg(long, value_name = "VIEW")]
    pub rebuild: Vec<String>,
    /// Run batch work on the Ballista scheduler at this address
    #[arg(long, value_name = "URL", requires = "rebuild")]
    pub cluster: Option<String>,
    /// List every folder, whatever a source's lookback
    #[arg(long)]
    pub rescan: bool,
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub store: StoreArguments,
    /// One or more statements; with none, and no --file, a shell opens
    pub sql: Option<String>,
    /// Run the statements in this file
    #[arg(short, long, conflicts_with = "sql")]
    pub file: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = RowFormat::Table)]
    pub format: RowFormat,
    /// Run batch work on the Ballista scheduler at this address
    #[arg(long, value_name = "URL")]
    pub cluster: Option<String>,
    /// Read the tables as they were at a revision, or at a processing time
    #[arg(long, value_name = "REVISION|TIME")]
    pub as_of: Option<AsOf>,
}

#[derive(Args)]
pub struct Reconcile {
    #[command(flatten)]
    pub store: StoreArguments,
    /// Only this view, those that it reads, and what their corrections change
    #[arg(long)]
    pub view: Option<String>,
    /// Compare the rows from this event time on
    #[arg(long, value_name = "TIME")]
    pub from: Option<Time>,
    /// Compare the rows before this event time
    #[arg(long, value_name = "TIME")]
    pub to: Option<Time>,
    /// Compare every final row, not only those that are new or have gained too-late events
    #[arg(long, conflicts_with_all = ["from", "to"])]
    pub all: bool,
    /// Commit the corrections
    #[arg(long)]
    pub apply: bool,
    /// Hold a difference for approval if it changes this column by more
    #[arg(long, value_name = "COLUMN=SIZE[%]", requires = "apply")]
    pub max_change: Vec<Limit>,
    /// Apply this recorded difference, unless its row has changed since
    #[arg(long, value_name = "ID", conflicts_with_all = ["from", "to", "all", "view", "max_change"])]
    pub approve: Vec<String>,
    /// Run batch work on the Ballista scheduler at this address
    #[arg(long, value_name = "URL")]
    pub cluster: Option<String>,
    /// Who decided, for the record
    #[arg(long, value_name = "NAME", env = "USER")]
    pub by: Option<String>,
    /// Why, for the record
    #[arg(long, value_name = "TEXT", alias = "reason")]
    pub note: Option<String>,
    #[command(flatten)]
    pub now: Now,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum RowFormat {
    Table,
    Csv,
    Json,
    Parquet,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StatusFormat {
    Table,
    Json,
    Prometheus,
}

fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_lowercase();
    let power =
        ["", "k", "m", "g", "t"].iter().position(|prefix| *prefix == unit.trim_end_matches('b').trim_end_matches('i'));
    let base: f64 = if unit.contains('i') { 1024.0 } else { 1000.0 };
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes.map(|bytes| bytes as u64).ok_or_else(|| "write a size like 512MB or 2GiB".into())
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

fn advance(text: &str) -> Result<(Option<String>, Option<Time>), String> {
    let (source, time) = text.rsplit_once('=').map_or((None, text), |(source, time)| (Some(source.to_owned()), time));
    Ok((source, (!time.eq_ignore_ascii_case("now")).then(|| time.parse()).transpose()?))
}

fn address(text: &str) -> Result<std::net::SocketAddr, &'static str> {
    text.parse()
        .or_else(|_| format!("127.0.0.1:{text}").parse())
        .map_err(|_| "write a port like 9464, or an address like 0.0.0.0:9464")
}
