//! The store's tables as plain DataFusion plans over the files that one commit names. A query sees
//! one revision from start to end, and can only read.

mod catalog;
mod copies;
mod files;
mod inputs;
mod system;
mod tables;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::json::writer::{LineDelimited, WriterBuilder};
pub use copies::{Copies, Suspects};
use datafusion::error::DataFusionError;
use datafusion::execution::context::{SQLOptions, SessionState};
use datafusion::sql::sqlparser::parser::ParserError;
pub use files::Progress;
#[cfg(feature = "cluster")]
pub use files::{Files, scan_of};
pub use inputs::{Events, row_id, within};
pub use tables::{Plan, Tables};

use crate::error::{Error, Result};
use crate::json::Lossless;
use crate::sql;
use crate::time::{Revision, Time};

/// What batch plans run on.
#[derive(Clone, Debug)]
pub struct Resources {
    /// The bytes that a command sizes its work by.
    pub memory: usize,
    pub cluster: Option<Arc<dyn Cluster>>,
}

/// Other machines that run plans.
pub trait Cluster: std::fmt::Debug + Send + Sync {
    /// A session that plans as `local` does, and runs its plans there.
    fn session(&self, local: SessionState) -> Result<SessionState>;
}

impl Resources {
    pub fn local(&self) -> Self {
        Self { cluster: None, ..*self }
    }

    fn session(&self, memory: usize) -> Result<SessionState> {
        let local = sql::session(Some(memory))?;
        match &self.cluster {
            Some(cluster) => cluster.session(local),
            None => Ok(local),
        }
    }
}

/// An earlier state of the store.
#[derive(Clone, Copy, Debug)]
pub enum AsOf {
    /// As this revision left it.
    Revision(Revision),
    /// As the last revision whose processing time was not after this left it.
    Time(Time),
}

impl std::str::FromStr for AsOf {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(|number| Self::Revision(Revision(number))).or_else(|_| text.parse().map(Self::Time))
    }
}

/// Runs SQL on one revision of a store.
pub struct Session {
    state: SessionState,
}

/// A planned statement.
pub struct Query<'a> {
    session: &'a Session,
    plan: datafusion::logical_expr::LogicalPlan,
}

impl Session {
    pub(crate) fn new(mut tables: Tables, as_of: Option<AsOf>) -> Result<Self> {
        let newest = tables.snapshot.revision;
        tables.as_of = match as_of {
            None => None,
            Some(AsOf::Revision(revision)) if (Revision(1)..=newest).contains(&revision) => Some(revision),
            Some(AsOf::Revision(revision)) => {
                return Err(Error::Usage(format!("there is no revision {revision}; the store has 1 to {newest}")));
            }
            Some(AsOf::Time(time)) => Some(
                tables
                    .revision_at(time)?
                    .ok_or_else(|| Error::Usage(format!("the store has no revision from {time} or before")))?,
            ),
        }
        .filter(|revision| *revision < newest);
        let state = tables.resources.session(tables.resources.memory)?;
        catalog::register(&state, Arc::new(tables))?;
        Ok(Self { state })
    }

    /// Plans each statement of `sql`.
    pub fn plan(&self, sql: &str) -> Result<Vec<Query<'_>>> {
        let unparsed = |error: ParserError| Error::Usage(error.to_string());
        let statements = sql::parser(sql::tokens(sql).map_err(unparsed)?).parse_statements().map_err(unparsed)?;
        let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        let planned = statements.into_iter().map(|statement| {
            let plan = sql::plan(&self.state, statement).map_err(|error| match error.find_root() {
                DataFusionError::External(_) => Error::from(error),
                wrong => Error::Usage(wrong.message().replace("datafusion.public.", "").replace("datafusion.", "")),
            })?;
            read_only.verify_plan(&plan).map_err(|_| {
                Error::Usage("a query can only read; views and tables change through the pipeline file".into())
            })?;
            Ok(Query { session: self, plan })
        });
        planned.collect()
    }

    /// All rows of the statements in `sql`.
    pub fn query(&self, sql: &str) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        for query in self.plan(sql)? {
            query.run(|rows| {
                batches.push(rows);
                Ok(())
            })?;
        }
        Ok(batches)
    }
}

impl Query<'_> {
    /// The columns of its rows.
    pub fn schema(&self) -> SchemaRef {
        crate::columns::schema(crate::columns::names_and_types(self.plan.schema().as_arrow()))
    }

    /// Writes one JSON object a row, with every column, times in RFC 3339 and decimals digit for digit.
    pub fn write_json(&self, out: impl std::io::Write) -> Result<()> {
        let builder = WriterBuilder::new()
            .with_explicit_nulls(true)
            .with_encoder_factory(Arc::new(Lossless { bytes_as_text: false }));
        let mut writer = builder.build::<_, LineDelimited>(out);
        self.run(|rows| Ok(writer.write(&rows)?))
    }

    /// Gives `each` the rows as they come.
    pub fn run(&self, mut each: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let schema = self.schema();
        sql::stream(&self.session.state, &self.plan, |rows| each(crate::columns::retyped(&rows, &schema)?))
    }
}
