//! The row-by-row part of a view: filters, projections and hops. They run on batches for streaming,
//! or become a DataFusion plan for reconcile. Either way a row that an expression fails on is left
//! out alone, and the columns after a row's values pass through.

use std::collections::BTreeSet;
use std::fmt;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, take_arrays};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, UnnestOptions};
use datafusion::execution::context::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};

use crate::columns::{self, CHUNK_ROWS, integer_column, micros, positional, positional_schema, time_column, unnamed};
use crate::error::Result;
use crate::hash::Hashes;
use crate::sql::{Fallible, Guarded, Half, WindowCall, Windows, at, faultless, project, row_hash};

/// The types of the columns that an expression may use, by position.
pub struct Scope {
    pub schema: DFSchema,
}

impl Scope {
    pub fn new(types: &[DataType]) -> Result<Self> {
        Ok(Self { schema: DFSchema::try_from(positional_schema(types.iter().cloned()))? })
    }

    /// `label` is the expression as the user would know it.
    pub fn compile(&self, session: &SessionState, logical: Expr, label: String) -> Result<Scalar> {
        let types: Vec<_> = self.schema.fields().iter().map(|field| field.data_type().clone()).collect();
        Ok(Scalar { expression: Fallible::new(session, logical, &types)?, label })
    }
}

#[derive(Clone)]
pub struct Scalar {
    pub expression: Fallible,
    pub label: String,
}

/// By meaning only: views are compared by how they print.
impl fmt::Debug for Scalar {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.expression.logical.fmt(out)
    }
}

/// A row that an expression failed on.
pub struct Failure {
    pub cause: String,
    pub expression: String,
    /// The row's values, as a JSON array.
    pub values: String,
    /// The low half of the row's key, which for an event is its number in the log.
    pub key: i64,
}

impl Scalar {
    /// The column that it is, if it is just one.
    pub fn column(&self) -> Option<usize> {
        self.expression.logical.try_as_col()?.name[1..].parse().ok()
    }

    /// Whether it is a constant, a column, or a column in another type: nothing worth showing in a plan.
    pub fn is_trivial(&self) -> bool {
        match &self.expression.logical {
            Expr::Cast(cast) => matches!(*cast.expr, Expr::Column(_)),
            other => matches!(other, Expr::Column(_) | Expr::Literal(..)),
        }
    }

    fn failure(&self, rows: &RecordBatch, key: usize, (row, cause): (usize, String)) -> Failure {
        let values: serde_json::Value = (0..key).map(|column| columns::display(rows.column(column), row)).collect();
        Failure {
            cause,
            expression: self.label.clone(),
            values: values.to_string(),
            key: columns::integers(rows.column(key + 1))[row],
        }
    }

    fn can_fail(&self) -> bool {
        let is_safe = |expr: &Expr| match expr {
            Expr::Column(_)
            | Expr::Literal(..)
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::Not(_)
            | Expr::Case(_)
            | Expr::InList(_) => true,
            Expr::BinaryExpr(binary) => {
                binary.op.is_logic_operator() || binary.op.swap().is_some_and(|op| op.negate().is_some())
            }
            other => WindowCall::of(other).is_some(),
        };
        self.expression.logical.exists(|expr| Ok(!is_safe(expr))).unwrap_or(true)
    }

    /// A call that never fails, however DataFusion moves it: the value or NULL, or else whether there is a value.
    fn planned(&self, whether: bool) -> Expr {
        match (self.can_fail(), whether) {
            (true, _) => Guarded::new(self.expression.clone(), whether).call(),
            (false, true) => lit(true),
            (false, false) => self.expression.logical.clone(),
        }
    }
}

/// Tests joined by AND. A row that one of them rejects is no error for another, whatever their order.
#[derive(Clone, Default)]
pub struct Condition(pub Vec<Scalar>);

/// Views are compared by how they print, and the order of tests is no part of a meaning.
impl fmt::Debug for Condition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_set().entries(self.0.iter().map(|test| format!("{test:?}")).collect::<BTreeSet<_>>()).finish()
    }
}

impl Condition {
    /// Which rows pass. Their key starts at column `key`.
    pub fn test(&self, rows: &RecordBatch, key: usize, failures: &mut Vec<Failure>) -> Result<BooleanArray> {
        let (mut passing, mut unrejected) =
            (BooleanBuffer::new_set(rows.num_rows()), BooleanBuffer::new_set(rows.num_rows()));
        let mut failed = Vec::new();
        for test in &self.0 {
            let (verdicts, faults) = test.expression.attempt(rows)?;
            let verdicts = arrow::compute::cast(&verdicts, &DataType::Boolean)?;
            let passed = verdicts.nulls().map_or_else(
                || verdicts.as_boolean().values().clone(),
                |known| known.inner() & verdicts.as_boolean().values(),
            );
            passing = &passing & &passed;
            unrejected = &unrejected
                & &if faults.is_empty() { passed } else { &passed | &!faultless(rows.num_rows(), &faults).values() };
            failed.extend(faults.into_iter().map(|fault| (test, fault)));
        }
        failed.retain(|(_, (row, _))| unrejected.value(*row));
        failures.extend(once_each(failed, rows, key));
        Ok(BooleanArray::new(passing, None))
    }

    pub fn planned(&self) -> Option<Expr> {
        self.0.iter().map(|test| test.planned(false)).reduce(Expr::and)
    }
}

fn once_each(mut failed: Vec<(&Scalar, (usize, String))>, rows: &RecordBatch, key: usize) -> Vec<Failure> {
    failed.sort_by_key(|(_, (row, _))| *row);
    failed.dedup_by_key(|(_, (row, _))| *row);
    failed.into_iter().map(|(scalar, fault)| scalar.failure(rows, key, fault)).collect()
}

#[derive(Clone, Debug)]
pub enum Step {
    Filter(Condition),
    Project(Vec<Scalar>),
    /// Copies each row for every window that this column's time is in, with the window's start there.
    Hop(usize, Windows),
    /// Keeps the keys of a UNION's branches apart.
    Tag(i64),
}

/// Each step with the number of values in the rows it takes; their key comes next.
#[derive(Clone, Debug, Default)]
pub struct Steps(pub Vec<(usize, Step)>);

/// What receives the rows that come out of some steps.
pub type Emit<'a> = dyn FnMut(RecordBatch) -> Result<()> + 'a;

impl Steps {
    pub fn apply(&self, rows: RecordBatch, seed: u64, failures: &mut Vec<Failure>, emit: &mut Emit<'_>) -> Result<()> {
        apply(&self.0, rows, seed, failures, emit)
    }

    /// The column going in that `column` coming out is, unless it is computed. A hop's start counts as its time.
    pub fn origin(&self, column: usize) -> Option<usize> {
        self.0.iter().rev().try_fold(column, |column, (_, step)| {
            if let Step::Project(values) = step { values.get(column)?.column() } else { Some(column) }
        })
    }

    pub fn has_hop(&self) -> bool {
        self.0.iter().any(|(_, step)| matches!(step, Step::Hop(..)))
    }

    /// The same steps on a plan whose columns are positional.
    pub fn plan(&self, mut plan: LogicalPlanBuilder, seed: u64) -> Result<LogicalPlanBuilder> {
        for (key, step) in &self.0 {
            let mut columns: Vec<_> = (0..plan.schema().fields().len()).map(at).collect();
            let rekeyed = |by: Expr| row_hash(Half::High, seed, vec![at(*key), by]);
            plan = match step {
                Step::Filter(condition) => plan.filter(condition.planned().unwrap_or(lit(true)))?,
                Step::Project(values) => {
                    let computable = values
                        .iter()
                        .filter(|value| value.can_fail())
                        .map(|value| value.planned(true))
                        .reduce(Expr::and);
                    columns.splice(..key, values.iter().map(|value| value.planned(false)));
                    project(plan.filter(computable.unwrap_or(lit(true)))?, columns)?
                }
                Step::Hop(time, windows) => {
                    let mut listed = columns.clone();
                    listed[*time] = WindowCall::Starts(*windows).on(at(*time));
                    let options = UnnestOptions::new().with_preserve_nulls(false);
                    columns[*key] = rekeyed(at(*time));
                    project(
                        project(plan, listed)?
                            .unnest_column_with_options(Column::new_unqualified(positional(*time)), options)?,
                        columns,
                    )?
                }
                Step::Tag(branch) => {
                    columns[*key] = rekeyed(lit(*branch));
                    project(plan, columns)?
                }
            };
        }
        Ok(plan)
    }
}

fn apply(
    steps: &[(usize, Step)],
    rows: RecordBatch,
    seed: u64,
    failures: &mut Vec<Failure>,
    emit: &mut Emit<'_>,
) -> Result<()> {
    let [(key, step), later @ ..] = steps else { return if rows.num_rows() == 0 { Ok(()) } else { emit(rows) } };
    let rekeyed = |mut columns: Vec<ArrayRef>, by: ArrayRef| {
        let high = Hashes::of(&[columns[*key].clone(), by], seed)?.high;
        columns[*key] = integer_column(high.into_iter().map(u64::cast_signed).collect::<Vec<_>>());
        unnamed(columns)
    };
    let next = match step {
        _ if rows.num_rows() == 0 => return Ok(()),
        Step::Filter(condition) => filter_record_batch(&rows, &condition.test(&rows, *key, failures)?)?,
        Step::Tag(branch) => rekeyed(rows.columns().to_vec(), integer_column(vec![*branch; rows.num_rows()]))?,
        Step::Project(values) => {
            let (mut columns, mut failed) = (Vec::new(), Vec::new());
            for value in values {
                let (column, faults) = value.expression.attempt(&rows)?;
                columns.push(column);
                failed.extend(faults.into_iter().map(|fault| (value, fault)));
            }
            let projected = unnamed([&columns, &rows.columns()[*key..]].concat())?;
            let faulty: hashbrown::HashSet<_> = failed.iter().map(|(_, (row, _))| *row).collect();
            failures.extend(once_each(failed, &rows, *key));
            if faulty.is_empty() { projected } else { columns::keep(&projected, |row| !faulty.contains(&row))? }
        }
        Step::Hop(time, windows) => {
            let piece = (CHUNK_ROWS / windows.most_per_row()).max(1);
            for first in (0..rows.num_rows()).step_by(piece) {
                let timed = (first..rows.num_rows().min(first + piece)).filter(|&row| rows.column(*time).is_valid(row));
                let times = micros(rows.column(*time));
                let (copies, starts): (Vec<_>, Vec<_>) =
                    timed.flat_map(|row| windows.starts(times[row]).map(move |start| (row as u32, start))).unzip();
                let (mut columns, starts) =
                    (take_arrays(rows.columns(), &UInt32Array::from(copies), None)?, time_column(starts));
                columns[*time] = starts.clone();
                apply(later, rekeyed(columns, starts)?, seed, failures, emit)?;
            }
            return Ok(());
        }
    };
    apply(later, next, seed, failures, emit)
}
