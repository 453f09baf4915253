//! A pipeline file, checked and planned: its sources, and its views in dependency order. Whatever
//! cannot be maintained is refused here, by line, before anything is read.

pub mod change;
mod describe;
mod frontier;
mod lower;
mod options;
mod sink;
mod source;
mod steps;
mod text;
mod view;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::datasource::ViewTable;
use datafusion::datasource::empty::EmptyTable;
use datafusion::execution::context::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{CreateTableOptions, CreateView, Statement};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
pub(crate) use frontier::Offsets;
pub(crate) use sink::{Mode, Server, Sink, Trust};
pub(crate) use source::{Column, Format, Source, Spelling};
pub(crate) use steps::{Condition, Emit, Failure, Steps};
pub(crate) use view::{Aggregate, Branch, Fold, Input, Join, Operator, Origin, View, Window};

use self::options::Options;
use crate::error::{Error, Result};
use crate::sql;
use crate::state::Snapshot;
use crate::time::Span;

const SIDE_TABLES: [&str; 6] = ["_revisions", "_unmatched", "_errors", "_too_late", "_conflicts", "_quarantine"];

/// Sources and the views over them, ready to run. It prints as the plan that `latecomer check` shows.
pub struct Pipeline {
    pub(crate) sources: Vec<Source>,
    /// Each after its inputs. One SELECT may be several, all but the last of them hidden.
    pub(crate) views: Vec<View>,
    pub(crate) sinks: Vec<Sink>,
    /// The SQL that a store keeps.
    pub(crate) stored: String,
    pub(crate) session: SessionState,
}

/// Why a statement cannot be run.
pub(crate) struct Refusal {
    message: String,
    /// A word of the statement that is on the line at fault.
    near: String,
}

impl Refusal {
    fn new(near: &str, message: impl Into<String>) -> Self {
        Self { message: message.into(), near: near.to_owned() }
    }

    fn locate(self, file: &str, statement: &[TokenWithSpan]) -> Error {
        let stated =
            self.message.rsplit_once(" at Line: ").and_then(|(_, place)| place.split(',').next()?.parse().ok());
        let token = statement.iter().find(|token| sql::is_word(token, &self.near)).or(statement.first());
        let message = self.message.split(" at Line: ").next().unwrap_or_default();
        // The parser quotes what it did not expect, which may be a URL with its password.
        let message =
            match message.split_once("://").filter(|(_, rest)| rest.contains('@') && message.contains("found: ")) {
                Some((before, _)) => format!("{before}://..."),
                None => message.to_owned(),
            };
        Error::Pipeline {
            file: file.to_owned(),
            line: stated.or(token.map(|token| token.span.start.line)).unwrap_or(1),
            message,
        }
    }
}

impl From<ParserError> for Refusal {
    fn from(error: ParserError) -> Self {
        Self::new("", error.to_string().trim_start_matches("sql parser error: "))
    }
}

impl From<datafusion::error::DataFusionError> for Refusal {
    fn from(error: datafusion::error::DataFusionError) -> Self {
        use datafusion::common::SchemaError::{AmbiguousReference, FieldNotFound};
        let message = error.find_root().message().into_owned();
        let near = match error.find_root() {
            datafusion::error::DataFusionError::SchemaError(cause, _) => match cause.as_ref() {
                FieldNotFound { field, .. } | AmbiguousReference { field } => field.name(),
                _ => "",
            },
            _ => message
                .split('\'')
                .nth(1)
                .and_then(|name| name.rsplit('.').next())
                .or(message.split(' ').find(|word| *word == word.to_uppercase()))
                .unwrap_or(""),
        };
        Self::new(near, message.replace("datafusion.public.", ""))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        datafusion::error::DataFusionError::from(error).into()
    }
}

impl Pipeline {
    /// Reads a pipeline file. `${name}` comes from `variables`, else from the environment, and a
    /// relative location is relative to the file.
    pub fn load(path: impl AsRef<Path>, variables: &BTreeMap<String, String>) -> Result<Self> {
        let path = path.as_ref();
        let read = |mut text: String| {
            std::io::Read::read_to_string(
                &mut encoding_rs_io::DecodeReaderBytes::new(std::fs::File::open(path)?),
                &mut text,
            )
            .map(|_| text)
        };
        let text = read(String::new())
            .map_err(|cause| Error::Usage(format!("cannot read the pipeline {}: {cause}", path.display())))?;
        Self::plan(&text, &path.display().to_string(), path.parent().unwrap_or(Path::new("")), variables)
    }

    /// Plans the text of a pipeline. A relative location is relative to the working directory.
    pub fn parse(text: &str) -> Result<Self> {
        Self::plan(text, "the pipeline", Path::new(""), &BTreeMap::new())
    }

    /// The pipeline that a store last ran, without its locations.
    pub(crate) fn stored_in(snapshot: &Snapshot) -> Result<Self> {
        Self::plan_resolved(&snapshot.pipeline, snapshot.pipeline.clone(), "the store's pipeline", Path::new(""))
    }

    fn plan(text: &str, file: &str, folder: &Path, variables: &BTreeMap<String, String>) -> Result<Self> {
        let (resolved, stored) = text::resolve(text, variables).map_err(|refusal| refusal.locate(file, &[]))?;
        Self::plan_resolved(&resolved, stored, file, folder)
    }

    fn plan_resolved(text: &str, stored: String, file: &str, folder: &Path) -> Result<Self> {
        let tokens = sql::tokens(text).map_err(|error| Refusal::from(error).locate(file, &[]))?;
        let mut pipeline =
            Self { sources: Vec::new(), views: Vec::new(), sinks: Vec::new(), stored, session: sql::session(None)? };
        for statement in tokens.split(|token| token.token == Token::SemiColon).filter(|statement| !statement.is_empty())
        {
            pipeline.add(statement, folder).map_err(|refusal| refusal.locate(file, statement))?;
        }
        if pipeline.sources.is_empty() {
            return Err(Refusal::new(
                "",
                "there is no CREATE TABLE; `latecomer init LOCATION` writes one from your files",
            )
            .locate(file, &[]));
        }
        Ok(pipeline)
    }

    fn add(&mut self, statement: &[TokenWithSpan], folder: &Path) -> Result<(), Refusal> {
        let mut parser = sql::parser(statement.to_vec());
        if statement.get(1).is_some_and(|token| sql::is_word(token, "table")) {
            let source = Source::parse(&mut parser, folder)?;
            self.register(&source.name, Arc::new(EmptyTable::new(source.schema.clone())))?;
            self.sources.push(source);
        } else if statement.get(1).is_some_and(|token| sql::is_word(token, "sink")) {
            self.sinks.push(Sink::parse(&mut parser, self, folder)?);
        } else {
            let Statement::CreateView(view) = parser.parse_statement()? else {
                return Err(Refusal::new(
                    "",
                    "a pipeline holds only CREATE TABLE, CREATE VIEW, CREATE MATERIALIZED VIEW and CREATE SINK; run other SQL with `latecomer query`",
                ));
            };
            let name = text::table_name(&view.name)?;
            self.add_view(&name, view)
                .map_err(|refusal| Refusal { message: format!("view {name}: {}", refusal.message), ..refusal })?;
        }
        if parser.peek_token_ref().token != Token::EOF {
            parser.expected("a ';' after the statement", parser.peek_token())?;
        }
        Ok(())
    }

    fn add_view(&mut self, name: &str, view: CreateView) -> Result<(), Refusal> {
        let mut options = Options::new(match &view.options {
            CreateTableOptions::With(options) | CreateTableOptions::Options(options) => options,
            _ => &[],
        })?;
        let mut plan = sql::plan(&self.session, Statement::Query(view.query))?;
        if !view.columns.is_empty() {
            plan = renamed(plan, view.columns.iter().map(|column| text::identifier(&column.name)).collect())?;
        }
        if !view.materialized {
            options.finish().map_err(|_| {
                Refusal::new("with", "a plain view is inlined and takes no options; write CREATE MATERIALIZED VIEW")
            })?;
            return self.register(name, Arc::new(ViewTable::new(plan, None)));
        }
        let lateness = options.parsed("allowed_lateness")?.unwrap_or(Span::DAY);
        let reconcile_within = options.parsed("reconcile_within")?;
        options.finish()?;
        let schema = lower::lower(self, lower::Definition { name, lateness, reconcile_within }, plan)?;
        self.register(name, Arc::new(EmptyTable::new(schema)))
    }

    fn register(&self, name: &str, table: Arc<dyn TableProvider>) -> Result<(), Refusal> {
        let tables = self.session.schema_for_ref(datafusion::common::TableReference::bare(name))?;
        let clashes = |other: &String| {
            other == name
                || SIDE_TABLES
                    .iter()
                    .any(|ending| name.strip_suffix(ending) == Some(other) || other.strip_suffix(ending) == Some(name))
        };
        if let Some(other) = tables.table_names().into_iter().find(clashes) {
            return Err(Refusal::new(
                name,
                format!("the name {name} clashes with {other} or one of its side tables; choose another"),
            ));
        }
        tables.register_table(name.to_owned(), table)?;
        Ok(())
    }

    pub(crate) fn name_of(&self, origin: Origin) -> &str {
        match origin {
            Origin::Source(source) => &self.sources[source].name,
            Origin::View(view) => &self.views[view].name,
        }
    }

    pub(crate) fn schema_of(&self, origin: Origin) -> &arrow::datatypes::SchemaRef {
        match origin {
            Origin::Source(source) => &self.sources[source].schema,
            Origin::View(view) => &self.views[view].schema,
        }
    }

    pub(crate) fn source_named(&self, name: &str) -> Result<usize> {
        let names = || self.sources.iter().map(|source| source.name.as_str());
        names().position(|known| known == name).ok_or_else(|| unknown("source", name, names()))
    }

    pub(crate) fn view_named(&self, name: &str) -> Result<usize> {
        let names = self.views.iter().filter(|view| !view.hidden).map(|view| view.name.as_str());
        self.views.iter().position(|view| view.name == name).ok_or_else(|| unknown("view", name, names))
    }

    /// Whether `test` holds for a view that `view` reads, however indirectly.
    pub(crate) fn is_downstream(&self, view: &View, test: &dyn Fn(&View) -> bool) -> bool {
        view.branches().any(|branch| matches!(branch.from, Origin::View(input) if test(&self.views[input]) || self.is_downstream(&self.views[input], test)))
    }

    /// Every place where a view reads `source`.
    pub(crate) fn readers(&self, source: usize) -> impl Iterator<Item = (&View, &Branch)> {
        self.views
            .iter()
            .flat_map(|view| view.branches().map(move |branch| (view, branch)))
            .filter(move |(_, branch)| branch.from == Origin::Source(source))
    }
}

fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    Error::Usage(format!("the pipeline has no {kind} named {name}; it has: {}", known.collect::<Vec<_>>().join(", ")))
}

fn renamed(plan: LogicalPlan, names: Vec<String>) -> Result<LogicalPlan, Refusal> {
    let columns = plan.schema().columns();
    if columns.len() != names.len() {
        return Err(Refusal::new(
            "",
            format!("it names {} columns, and its SELECT has {}", names.len(), columns.len()),
        ));
    }
    let aliased =
        columns.into_iter().zip(names).map(|(column, name)| datafusion::logical_expr::Expr::Column(column).alias(name));
    Ok(LogicalPlanBuilder::from(plan).project(aliased)?.build()?)
}

/// The one of `known` that `name` is most likely a misspelling of.
pub(crate) fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
