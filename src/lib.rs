//! An event-time micro-batch engine. Event files land late, out of order and twice; each run
//! deduplicates them, advances watermarks, maintains SQL views, and commits revisioned results.
//!
//! ```
//! use std::sync::Arc;
//!
//! use latecomer::arrow::array::{ArrayRef, RecordBatch, StringArray};
//! use latecomer::arrow::util::display::array_value_to_string;
//! use latecomer::{Pipeline, RunOptions, Store};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let (store, landing) = (folder.path().join("store"), folder.path().join("landing"));
//! # std::fs::create_dir(&landing)?;
//! # let (store, landing) = (store.to_str().unwrap(), landing.display());
//! let pipeline = Pipeline::parse(&format!(
//!     "CREATE TABLE purchases (
//!          id TEXT PRIMARY KEY, at TIMESTAMP, amount DECIMAL(12, 2),
//!          WATERMARK FOR at AS at - INTERVAL '5 minutes'
//!      ) WITH (location = '{landing}');
//!      CREATE MATERIALIZED VIEW hourly AS
//!      SELECT window_start, sum(amount) AS revenue
//!      FROM TUMBLE(purchases, at, INTERVAL '1 hour') GROUP BY window_start"
//! ))?;
//! let store = Store::open(store)?;
//! store.run(&pipeline, &RunOptions::default())?; // takes the files in `landing`
//!
//! let column = |values: [&str; 3]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
//! let rows = RecordBatch::try_from_iter([
//!     ("id", column(["a", "b", "a"])),
//!     ("at", column(["2026-03-01T10:05:00Z", "2026-03-01T10:20:00Z", "2026-03-01T10:05:00Z"])),
//!     ("amount", column(["100.10", "50", "100.10"])),
//! ])?;
//! let summary = store.feed(&pipeline, "purchases", "checkout", &[rows], &RunOptions::default())?;
//! assert_eq!(summary.sources[0].rows.duplicates, 1);
//!
//! let revenue = store.query("SELECT revenue FROM hourly")?;
//! assert_eq!(array_value_to_string(revenue[0].column(0), 0)?, "150.10");
//! # Ok(())
//! # }
//! ```
//!
//! `docs/architecture.md` follows a batch through the modules.

#![warn(missing_docs)]
#![forbid(unsafe_code)]

mod api;
mod chunked;
#[cfg(feature = "cluster")]
pub mod cluster;
mod columns;
mod disk;
mod error;
mod explain;
mod hash;
mod ingest;
mod json;
mod keymap;
mod operator;
mod pipeline;
mod query;
mod reconcile;
mod run;
mod sieve;
mod sink;
mod sorted;
mod spool;
mod sql;
mod state;
mod status;
mod store;
mod time;

pub use api::{Store, StoreOptions, Verified};
pub use arrow;
pub use error::{Error, Result};
pub use explain::suggest_pipeline;
pub use object_store;
pub use pipeline::Pipeline;
pub use pipeline::change::{Changes, Verdict};
pub use query::{AsOf, Progress, Query, Session};
pub use reconcile::{Difference, Limit, Range, ReconcileOptions, Reconciliation};
pub use run::{RunOptions, SourceSummary, Summary};
pub use state::Tally;
pub use state::vacuum::Vacuumed;
pub use status::{Hold, Metric, SinkStatus, SourceStatus, StateSize, Status, ViewStatus};
pub use store::CacheOptions;
pub use time::{Clock, Revision, Span, Time};
