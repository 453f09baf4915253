//! The SQL that pipelines and queries share: DataFusion's, with TUMBLE and HOP, times as UTC
//! microseconds, and arithmetic that is exact or fails.

mod exact;
mod fallible;
mod function;
mod statement;
mod windows;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, FieldRef, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::SessionState;
use datafusion::execution::memory_pool::{FairSpillPool, TrackConsumersPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::{DataType as SqlType, Statement};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
pub use fallible::{Fallible, Guarded, faultless};
pub use function::{Function, Half};
use futures::StreamExt;
pub use windows::{WindowCall, Windows, interval_span};

use crate::columns::{self, positional, time_type};
use crate::error::Result;
use crate::store::block_on;

pub fn session(memory_limit: Option<usize>) -> Result<SessionState> {
    let mut config = SessionConfig::new().with_information_schema(true);
    let options = config.options_mut();
    options.sql_parser.parse_float_as_decimal = true;
    options.execution.time_zone = Some("UTC".into());
    let mut runtime = RuntimeEnvBuilder::new().with_max_temp_directory_size(u64::MAX);
    if let Some(bytes) = memory_limit {
        runtime = runtime.with_memory_pool(Arc::new(TrackConsumersPool::new(
            FairSpillPool::new(bytes),
            std::num::NonZero::<usize>::MIN,
        )));
    }
    Ok(SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime.build_arc()?)
        .with_default_features()
        .with_relation_planners(vec![Arc::new(windows::WindowFunctions)])
        .with_type_planner(Arc::new(Instants))
        .with_analyzer_rule(Arc::new(exact::ExactArithmetic))
        .build())
}

#[derive(Debug)]
struct Instants;

impl TypePlanner for Instants {
    fn plan_type_field(&self, kind: &SqlType) -> DataFusionResult<Option<FieldRef>> {
        Ok(matches!(kind, SqlType::Timestamp(..)).then(|| Arc::new(Field::new("", time_type(), true))))
    }
}

pub fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

/// The tokens of `text`, without space, comments, or the word TABLE in Flink's `TUMBLE(TABLE t, ...)`.
pub fn tokens(text: &str) -> Result<Vec<TokenWithSpan>, ParserError> {
    let mut kept: Vec<TokenWithSpan> = Vec::new();
    for mut token in Tokenizer::new(&GenericDialect, text).tokenize_with_location()? {
        // The parser would take a column with one of these names for the end of a SELECT list.
        if let Token::Word(word) = &mut token.token
            && [Keyword::VIEW, Keyword::CLUSTER, Keyword::TOP, Keyword::SORT, Keyword::DISTRIBUTE]
                .contains(&word.keyword)
            && kept.last().is_some_and(|last| last.token == Token::Comma || is_word(last, "select"))
        {
            word.keyword = Keyword::NoKeyword;
        }
        let in_window_call = match kept.as_slice() {
            [.., name, open] if open.token == Token::LParen => {
                ["tumble", "hop", "session", "cumulate"].iter().any(|word| is_word(name, word))
            }
            [.., arrow] => arrow.token == Token::RArrow,
            [] => false,
        };
        if !(matches!(token.token, Token::Whitespace(_)) || in_window_call && is_word(&token, "table")) {
            kept.push(token);
        }
    }
    Ok(kept)
}

pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&GenericDialect).with_tokens_with_locations(tokens)
}

pub fn plan(session: &SessionState, mut statement: Statement) -> DataFusionResult<LogicalPlan> {
    statement::guard(&mut statement)?;
    windows::expose_tables(&mut statement);
    block_on(session.statement_to_plan(datafusion::sql::parser::Statement::Statement(Box::new(statement))))
}

pub fn scan(name: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlanBuilder> {
    Ok(LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None)?)
}

pub fn in_memory(schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<LogicalPlanBuilder> {
    scan("memory", Arc::new(MemTable::try_new(schema, vec![batches])?))
}

/// Runs a plan, and gives `each` its rows as they come.
pub fn stream(
    session: &SessionState,
    plan: &LogicalPlan,
    mut each: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let mut rows = block_on(async { execute_stream(session.create_physical_plan(plan).await?, session.task_ctx()) })?;
    while let Some(batch) = block_on(rows.next()) {
        each(batch?)?;
    }
    Ok(())
}

/// All of a plan's rows.
pub fn collect(session: &SessionState, plan: LogicalPlanBuilder) -> Result<RecordBatch> {
    let (schema, mut batches) = (columns::schema(columns::names_and_types(plan.schema().as_arrow())), Vec::new());
    stream(session, &plan.build()?, |rows| columns::retyped(&rows, &schema).map(|rows| batches.push(rows)))?;
    columns::concat(&schema, &batches)
}

/// `columns`, named by position. The alias stops the optimizer from taking two like steps for one.
pub fn project(plan: LogicalPlanBuilder, columns: impl IntoIterator<Item = Expr>) -> Result<LogicalPlanBuilder> {
    Ok(plan
        .project(columns.into_iter().enumerate().map(|(position, column)| column.alias(positional(position))))?
        .alias("step")?)
}

/// Half of the store's hash of `columns`.
pub fn row_hash(half: Half, seed: u64, columns: Vec<Expr>) -> Expr {
    Function::Hash(half, seed).on(columns)
}

/// The column at `position` of a positional schema.
pub fn at(position: usize) -> Expr {
    ident(positional(position))
}

/// `name` as an identifier in SQL text, whatever it holds.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// `text` as a string in SQL text, whatever it holds.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
