//! Our own scalar functions. Each is plain data, so a plan that calls one can be sent to another process.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Int8Type};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use serde::{Deserialize, Serialize};

use super::WindowCall;
use crate::columns::{TEXT, choice_column, integer_column, integers, map_times, mask, text_column, time_type};
use crate::error::Result;
use crate::hash::{Hashes, result_key, row_ids};
use crate::time::{Span, Time};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Half {
    High,
    Low,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Function {
    /// Integer arithmetic that fails where it would wrap.
    Add,
    Subtract,
    Multiply,
    Negative,
    /// A decimal as it is, or a failure if it has more digits than its type.
    Fits,
    /// Half of the arguments' hash with a seed, as [`Hashes::of`] gives it.
    Hash(Half, u64),
    /// Of the two halves of a row's key.
    ResultKey,
    RowId,
    /// The text at the position that a small integer gives.
    Choose(Vec<String>),
    /// A time plus a span, which saturates.
    Shift(Span),
    IsAmong(Arc<BTreeSet<i64>>),
    Window(WindowCall),
}

impl Function {
    /// A call on `arguments`, of which there is at least one.
    pub fn on(self, arguments: Vec<Expr>) -> Expr {
        self.udf().call(arguments)
    }

    pub fn udf(self) -> ScalarUDF {
        // DataFusion tells expressions apart by how they print.
        let name = match &self {
            Self::Hash(half, _) => format!("hash_{half:?}"),
            Self::Choose(_) => "choose".into(),
            Self::IsAmong(numbers) => format!("is_among_{}", numbers.len()),
            other => format!("{other:?}"),
        };
        ScalarUDF::new_from_impl(Named { name: name.to_lowercase(), signature: any_arguments(), function: self })
    }

    /// The function that `udf` is, if it is one of these.
    pub fn of(udf: &ScalarUDF) -> Option<&Self> {
        udf.inner().downcast_ref::<Named>().map(|named| &named.function)
    }

    fn apply(&self, values: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(match self {
            Self::Add => numeric::add(&values[0], &values[1])?,
            Self::Subtract => numeric::sub(&values[0], &values[1])?,
            Self::Multiply => numeric::mul(&values[0], &values[1])?,
            Self::Negative => numeric::neg(&values[0])?,
            Self::Fits => {
                let decimals = values[0].as_primitive::<Decimal128Type>();
                decimals.validate_decimal_precision(decimals.precision()).map(|()| values[0].clone())?
            }
            Self::Hash(half, seed) => {
                let Hashes { high, low } = Hashes::of(values, *seed)?;
                let halves = if *half == Half::High { high } else { low };
                integer_column(halves.into_iter().map(u64::cast_signed).collect::<Vec<_>>())
            }
            Self::ResultKey => text_column(
                integers(&values[0])
                    .iter()
                    .zip(integers(&values[1]))
                    .map(|(&high, &low)| Some(result_key((high, low)))),
            ),
            Self::RowId => row_ids(values)?,
            Self::Choose(choices) => {
                let picks = values[0].as_primitive::<Int8Type>().values().iter().map(|&pick| pick as usize);
                choice_column(&choices.iter().map(String::as_str).collect::<Vec<_>>(), picks)
            }
            Self::Shift(span) => map_times(&values[0], |time| (Time(time) + *span).0),
            Self::IsAmong(numbers) => {
                let tested = integers(&values[0]);
                Arc::new(mask(tested.len(), |row| numbers.contains(&tested[row])))
            }
            Self::Window(call) => call.apply(&values[0])?,
        })
    }
}

pub(super) fn any_arguments() -> Signature {
    Signature::variadic_any(Volatility::Immutable)
}

pub(super) fn arrays(call: &ScalarFunctionArgs) -> DataFusionResult<Vec<ArrayRef>> {
    call.args.iter().map(|argument| argument.to_array(call.number_rows)).collect()
}

#[derive(Debug, PartialEq)]
struct Named {
    name: String,
    signature: Signature,
    function: Function,
}

impl Eq for Named {}

impl Hash for Named {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Named {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> DataFusionResult<DataType> {
        Ok(match self.function {
            Function::Add | Function::Subtract | Function::Multiply | Function::Negative | Function::Fits => {
                arguments[0].clone()
            }
            Function::Hash(..) | Function::RowId => DataType::Int64,
            Function::ResultKey | Function::Choose(_) => TEXT,
            Function::IsAmong(_) => DataType::Boolean,
            Function::Window(WindowCall::Starts(_)) => DataType::new_list(time_type(), true),
            Function::Shift(_) | Function::Window(_) => time_type(),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        Ok(ColumnarValue::Array(self.function.apply(&arrays(&call)?)?))
    }
}
