//! Scalar functions made from closures. Two with the same name and result type are the same function.

use std::fmt;
use std::hash::{Hash, Hasher};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::columns::integer_column;
use crate::error::Result;
use crate::hash::Hashes;

type Body = dyn Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync;

struct Function {
    name: String,
    returns: DataType,
    signature: Signature,
    body: Box<Body>,
}

/// A call of `body` on `arguments`, of which there is at least one.
pub fn function(
    name: impl Into<String>,
    returns: DataType,
    arguments: Vec<Expr>,
    body: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Expr {
    let signature = Signature::variadic_any(Volatility::Immutable);
    ScalarUDF::new_from_impl(Function { name: name.into(), returns, signature, body: Box::new(body) }).call(arguments)
}

#[derive(Clone, Copy, Debug)]
pub enum Half {
    High,
    Low,
}

/// Half of the store's hash of `columns`, as [`Hashes::of`] gives it.
pub fn row_hash(half: Half, seed: u64, columns: Vec<Expr>) -> Expr {
    function(format!("hash_{half:?}"), DataType::Int64, columns, move |columns| {
        let Hashes { high, low } = Hashes::of(columns, seed)?;
        let values = if matches!(half, Half::High) { high } else { low };
        Ok(integer_column(values.into_iter().map(u64::cast_signed).collect::<Vec<_>>()))
    })
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        let arguments = call
            .args
            .iter()
            .map(|argument| argument.to_array(call.number_rows))
            .collect::<DataFusionResult<Vec<_>>>()?;
        Ok(ColumnarValue::Array((self.body)(&arguments)?))
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.returns) == (&other.name, &other.returns)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
