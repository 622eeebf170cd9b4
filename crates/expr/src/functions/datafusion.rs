//! Wraps DataFusion's function kernels, so that they take and give our types.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use arrow::error::ArrowError;
use datafusion_common::DataFusionError;
use datafusion_common::config::ConfigOptions;
use datafusion_expr::type_coercion::functions::fields_with_udf;
use datafusion_expr::{ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, Volatility};
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types, wire};

use super::{Context, sizes};
use crate::expr::Expr;
use crate::kernel::ColumnarValue;
use crate::{Purity, kernel};

/// Functions that only DataFusion's own planner can run, or that are about Arrow and not SQL.
const LEFT_OUT: &[&str] = &[
    "arrow_",
    "union_",
    "map",
    "version",
    "current_time",
    "cast_to_type",
    "try_cast_to_type",
    "file_row_index",
    "input_file_name",
    "with_metadata",
];

/// Common functions that no argument makes fail. They need no guard, so equal calls are computed once.
const TOTAL: &[&str] = &[
    "lower",
    "upper",
    "btrim",
    "ltrim",
    "rtrim",
    "character_length",
    "octet_length",
    "starts_with",
    "ends_with",
    "contains",
    "strpos",
];

static FUNCTIONS: LazyLock<HashMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
    let mut all = datafusion_functions::all_default_functions();
    all.extend(datafusion_functions_nested::all_default_nested_functions());
    all.retain(|function| !LEFT_OUT.iter().any(|prefix| function.name().starts_with(prefix)));
    let named = |f: &Arc<ScalarUDF>| -> Vec<_> {
        f.aliases().iter().cloned().chain([f.name().to_owned()]).map(|name| (name, f.clone())).collect()
    };
    all.iter().flat_map(named).collect()
});

/// Returns DataFusion's function with this name.
pub(super) fn udf(name: &str) -> Option<Arc<ScalarUDF>> {
    FUNCTIONS.get(name).cloned()
}

pub(super) fn names() -> impl Iterator<Item = String> {
    FUNCTIONS.keys().cloned()
}

/// Binds a call of DataFusion's function with this name.
pub(super) fn bind(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let function = udf(name).ok_or_else(|| Error::unsupported(format!("the function {name}")))?;
    let refuse = || {
        let given: Vec<String> = args.iter().map(|arg| types::name(&arg.ty)).collect();
        let error = Error::query(format!("{name} does not take ({})", given.join(", ")));
        match function.documentation() {
            Some(documentation) => error.hint(format!("write {}", documentation.syntax_example)),
            None => error,
        }
    };
    let given: Vec<FieldRef> = args.iter().map(|arg| Arc::new(Field::new("", arg.ty.clone(), true))).collect();
    let fields = fields_with_udf(&given, function.as_ref()).map_err(|_| refuse())?;
    // DataFusion would take bytes for UTF-8, and promises conversions of ROWs that it cannot make.
    let is_not_text = |arg: &Expr| matches!(arg.ty, DataType::Binary | DataType::Struct(_));
    if args.iter().zip(&fields).any(|(arg, field)| is_not_text(arg) && field.data_type().is_string()) {
        return Err(refuse());
    }
    let constant = |(arg, field): (&Expr, &FieldRef)| arg.as_literal()?.cast_to(field.data_type()).ok();
    let constants: Vec<_> = args.iter().zip(&fields).map(constant).collect();
    let scalar_arguments = &constants.iter().map(Option::as_ref).collect::<Vec<_>>();
    let result = function.return_field_from_args(ReturnFieldArgs { arg_fields: &fields, scalar_arguments });
    let result = result.map_err(|_| refuse())?;
    // Unsigned results are lengths and positions.
    let ty = match result.data_type() {
        DataType::UInt64 => DataType::Int64,
        ty => types::canonical(ty, context.zone),
    };
    let purity = match function.signature().volatility {
        Volatility::Volatile => Purity::Volatile,
        _ if TOTAL.contains(&function.name()) && args.iter().all(|arg| arg.ty == DataType::Utf8) => Purity::Total,
        _ => Purity::Fallible,
    };
    let bound = BoundFunction { name: name.into(), fields: fields.into(), result: vec![result].into(), ty: ty.clone() };
    Ok(Expr::call(name, purity, args, ty, kernel!(bound, BoundFunction::run)))
}

/// A call of one of DataFusion's functions: the types that it takes and gives, and the type that we convert its result
/// to.
#[derive(Serialize, Deserialize)]
struct BoundFunction {
    name: String,
    #[serde(with = "wire")]
    fields: Fields,
    #[serde(with = "wire")]
    result: Fields,
    #[serde(with = "wire")]
    ty: DataType,
}

impl BoundFunction {
    fn run(&self, args: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
        let function = &FUNCTIONS[&self.name];
        let failure = |error: DataFusionError| self.failure(&error, args);
        let convert = |(arg, field): (&ColumnarValue, &FieldRef)| arg.cast_to(field.data_type(), None);
        let args = ScalarFunctionArgs {
            args: args.iter().zip(&self.fields).map(convert).collect::<Result<_, _>>().map_err(failure)?,
            arg_fields: self.fields.to_vec(),
            number_rows: rows,
            return_field: self.result[0].clone(),
            config_options: OPTIONS.clone(),
        };
        sizes::check(&self.name, &args.args)?;
        let values = function.invoke_with_args(args).and_then(|values| values.into_array(rows));
        types::recast(&values.map_err(failure)?, &self.ty)
    }

    /// Converts a kernel's error. Its cause is kept if that speaks of values, and not of Arrow's types or of its code.
    fn failure(&self, error: &DataFusionError, args: &[ColumnarValue]) -> Error {
        let cause = match error.find_root() {
            DataFusionError::Execution(cause) => Some(cause),
            DataFusionError::ArrowError(error, _) if let ArrowError::ComputeError(cause) = &**error => Some(cause),
            _ => None,
        };
        let names_type = |cause: &str| self.fields.iter().any(|field| cause.contains(&field.data_type().to_string()));
        Error::data(match cause.filter(|cause| !names_type(cause)) {
            Some(cause) => format!("{} failed: {}", self.name, cause.rsplit("rror: ").next().unwrap_or(cause)),
            None if error.to_string().to_lowercase().contains("overflow") => {
                format!("overflow: the result of {} does not fit its type", self.name)
            }
            None => {
                let given = Vec::from_iter(args.iter().map(|arg| types::name(&arg.data_type())));
                format!("{} failed: it has no result for these values of ({})", self.name, given.join(", "))
            }
        })
    }
}
