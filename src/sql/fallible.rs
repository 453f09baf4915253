//! An expression that may fail on some rows. Those rows are found and the others still get their
//! values, in a streaming batch and in a DataFusion plan alike.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, NullArray, RecordBatch, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature};
use datafusion::physical_expr::PhysicalExpr;

use super::at;
use super::function::{any_arguments, arrays};
use crate::columns::{mask, positional_schema, unnamed};
use crate::error::Result;

/// The rows that an expression failed on, ascending, each with the cause.
pub type Faults = Vec<(usize, String)>;

#[derive(Clone, Debug)]
pub struct Fallible {
    /// Over columns that are named by position.
    pub logical: Expr,
    #[cfg(feature = "cluster")]
    pub inputs: Vec<DataType>,
    pub kind: DataType,
    physical: Arc<dyn PhysicalExpr>,
}

/// Which of `length` rows have no fault.
pub fn faultless(length: usize, faults: &Faults) -> BooleanArray {
    let mut faulty = faults.iter().map(|(row, _)| *row).peekable();
    mask(length, |row| faulty.next_if_eq(&row).is_none())
}

impl Fallible {
    pub fn new(session: &SessionState, logical: Expr, inputs: &[DataType]) -> Result<Self> {
        let schema = DFSchema::try_from(positional_schema(inputs.iter().cloned()))?;
        let physical = session.create_physical_expr(logical.clone(), &schema)?;
        Ok(Self {
            kind: physical.data_type(schema.as_arrow())?,
            #[cfg(feature = "cluster")]
            inputs: inputs.to_vec(),
            logical,
            physical,
        })
    }

    /// NULL where it fails. Halving finds those rows, so a clean batch is evaluated once.
    pub fn attempt(&self, rows: &RecordBatch) -> Result<(ArrayRef, Faults)> {
        let (mut pending, mut values, mut faults) = (vec![(0, rows.num_rows())], Vec::new(), Faults::new());
        while let Some((start, length)) = pending.pop() {
            match self.physical.evaluate(&rows.slice(start, length)).and_then(|value| value.into_array(length)) {
                Ok(computed) => values.push(computed),
                Err(_) if length > 1 => {
                    pending.extend([(start + length / 2, length - length / 2), (start, length / 2)])
                }
                Err(cause) => {
                    values.push(new_null_array(&self.kind, length));
                    faults.extend((length == 1).then(|| (start, cause.strip_backtrace().replace("Arrow error: ", ""))));
                }
            }
        }
        Ok((concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?, faults))
    }

    fn used_columns(&self) -> Vec<usize> {
        let mut used: Vec<_> =
            self.logical.column_refs().iter().filter_map(|column| column.name[1..].parse().ok()).collect();
        used.sort_unstable();
        used
    }
}

/// A function that never fails, however DataFusion moves it.
#[derive(Debug)]
pub struct Guarded {
    pub expression: Fallible,
    /// Whether it gives if there is a value, and not the value or NULL.
    pub whether: bool,
    name: String,
    signature: Signature,
    /// The positions of its arguments among the expression's inputs.
    used: Vec<usize>,
}

impl Guarded {
    pub fn new(expression: Fallible, whether: bool) -> Self {
        let mut used = expression.used_columns();
        used.extend(used.is_empty().then_some(0));
        let name = format!("{}[{}]", if whether { "succeeds" } else { "attempt" }, expression.logical);
        Self { expression, whether, name, signature: any_arguments(), used }
    }

    pub fn call(self) -> Expr {
        let arguments = self.used.iter().copied().map(at).collect();
        ScalarUDF::new_from_impl(self).call(arguments)
    }
}

impl PartialEq for Guarded {
    fn eq(&self, other: &Self) -> bool {
        (&self.expression.logical, &self.expression.kind, self.whether)
            == (&other.expression.logical, &other.expression.kind, other.whether)
    }
}

impl Eq for Guarded {}

impl Hash for Guarded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.expression.logical.hash(state);
    }
}

impl ScalarUDFImpl for Guarded {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Ok(if self.whether { DataType::Boolean } else { self.expression.kind.clone() })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        let mut columns =
            vec![Arc::new(NullArray::new(call.number_rows)) as ArrayRef; self.used[self.used.len() - 1] + 1];
        self.used.iter().zip(arrays(&call)?).for_each(|(&position, argument)| columns[position] = argument);
        let (values, faults) = self.expression.attempt(&unnamed(columns)?)?;
        Ok(ColumnarValue::Array(if self.whether { Arc::new(faultless(call.number_rows, &faults)) } else { values }))
    }
}
