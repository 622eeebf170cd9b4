//! Our functions and arithmetic, as DataFusion's planner sees them: names with result types.
//!
//! A stub takes any arguments. If they are wrong its type is NULL, and lowering reports the error.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Column, DFSchema, Result, TableReference, not_impl_err};
use datafusion_expr::function::{AccumulatorArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawBinaryExpr, RawDictionaryExpr, RawFieldAccessExpr, RawWindowExpr,
};
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, Expr, GetFieldAccess, PartitionEvaluator,
    ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature, Volatility, WindowUDF,
    WindowUDFImpl, lit,
};
use datafusion_sql::sqlparser::ast::BinaryOperator;
use tailrace_plan::aggregate::{Call, Cells};
use tailrace_plan::functions::Context;
use tailrace_plan::{expr, types};

use crate::group_window;
use crate::lower::expr::{call, literal};
use crate::tokens::{ASOF, VERSION};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Stub {
    name: String,
    signature: Signature,
    context: Context,
}

impl Stub {
    fn new(name: &str, context: &Context) -> Stub {
        let signature =
            Signature::one_of(vec![TypeSignature::VariadicAny, TypeSignature::Nullary], Volatility::Immutable);
        Stub { name: name.into(), signature, context: context.clone() }
    }
}

pub fn scalar(name: &str, context: &Context) -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Stub::new(name, context)))
}

pub fn aggregate(name: &str, context: &Context) -> Arc<AggregateUDF> {
    Arc::new(AggregateUDF::new_from_impl(Stub::new(name, context)))
}

pub fn window(name: &str, context: &Context) -> Arc<WindowUDF> {
    Arc::new(WindowUDF::new_from_impl(Stub::new(name, context)))
}

impl ScalarUDFImpl for Stub {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Null)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let argument = |(index, (field, constant)): (usize, (&FieldRef, &Option<_>))| {
            constant
                .and_then(|value| literal(value, &self.context).ok())
                .unwrap_or_else(|| expr::Expr::column(index, field.data_type().clone()))
        };
        let args = args.arg_fields.iter().zip(args.scalar_arguments).enumerate().map(argument).collect::<Vec<_>>();
        let ty = match args.first().map(|time| time.ty.clone()) {
            _ if [ASOF, VERSION].contains(&self.name.as_str()) => DataType::Boolean,
            time if group_window::part(&self.name).is_some() => {
                time.filter(|ty| matches!(ty, DataType::Timestamp(..))).unwrap_or(types::TIMESTAMP)
            }
            _ => call(&self.name, args, &self.context).map_or(DataType::Null, |call| call.ty),
        };
        Ok(Arc::new(Field::new(&self.name, ty, true)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        not_impl_err!("{} is only planned here", self.name)
    }
}

impl AggregateUDFImpl for Stub {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        if let Some(function) = self.context.functions.aggregate(&self.name) {
            return Ok(function.result().clone());
        }
        let args: Vec<_> = types.iter().enumerate().map(|(index, ty)| expr::Expr::column(index, ty.clone())).collect();
        // Constants are not shown here, so a second argument is also tried as a fraction and as a separator.
        let with = |constant: expr::Expr| args.iter().take(1).cloned().chain([constant]).collect();
        let result = [args.clone(), with(expr::Expr::literal(0.5)), with(expr::Expr::literal(","))]
            .into_iter()
            .find_map(|args| {
                Cells::new(vec![], None, false).call(&Call { name: self.name.clone(), args, ..Call::default() }).ok()
            });
        Ok(result.map_or(DataType::Null, |result| result.ty))
    }

    fn supports_null_handling_clause(&self) -> bool {
        true
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        not_impl_err!("{} is only planned here", self.name)
    }
}

impl WindowUDFImpl for Stub {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn field(&self, args: WindowUDFFieldArgs) -> Result<FieldRef> {
        let ty = match (self.name.as_str(), args.input_fields().first()) {
            ("percent_rank" | "cume_dist", _) => DataType::Float64,
            ("ntile", _) | (_, None) => DataType::Int64,
            (_, Some(value)) => value.data_type().clone(),
        };
        Ok(Arc::new(Field::new(args.name(), ty, true)))
    }

    fn partition_evaluator(&self, _: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        not_impl_err!("{} is only planned here", self.name)
    }
}

/// `count(*)` is `count(1)`.
#[allow(deprecated)]
fn spell_out_star(name: &str, args: &mut Vec<Expr>) {
    if name == "count" && matches!(args[..], [] | [Expr::Wildcard { .. }]) {
        *args = vec![lit(1i64)];
    }
}

/// Turns SQL's special forms into calls of stubs.
#[derive(Debug)]
pub struct Forms(pub Context);

impl Forms {
    fn planned<T>(&self, name: &str, args: Vec<Expr>) -> Result<PlannerResult<T>> {
        Ok(PlannerResult::Planned(scalar(name, &self.0).call(args)))
    }
}

impl ExprPlanner for Forms {
    fn plan_binary_op(&self, expr: RawBinaryExpr, _: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::*;
        match expr.op {
            Plus | Minus | Multiply | Divide | Modulo | StringConcat => {
                self.planned(&expr.op.to_string(), vec![expr.left, expr.right])
            }
            _ => Ok(PlannerResult::Original(expr)),
        }
    }

    fn plan_field_access(&self, access: RawFieldAccessExpr, _: &DFSchema) -> Result<PlannerResult<RawFieldAccessExpr>> {
        match access.field_access {
            GetFieldAccess::NamedStructField { name } => self.planned("get_field", vec![access.expr, lit(name)]),
            GetFieldAccess::ListIndex { key } => self.planned("[]", vec![access.expr, *key]),
            GetFieldAccess::ListRange { start, stop, stride } => {
                self.planned("[:]", vec![access.expr, *start, *stop, *stride])
            }
        }
    }

    fn plan_compound_identifier(
        &self,
        field: &Field,
        table: Option<&TableReference>,
        path: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned(
            "get_field",
            [Expr::Column(Column::from((table, field)))].into_iter().chain(path.iter().map(lit)).collect(),
        )
    }

    fn plan_array_literal(&self, elements: Vec<Expr>, _: &DFSchema) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("make_array", elements)
    }

    fn plan_struct_literal(&self, args: Vec<Expr>, named: bool) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned(if named { "named_struct" } else { "struct" }, args)
    }

    fn plan_dictionary_literal(
        &self,
        row: RawDictionaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawDictionaryExpr>> {
        self.planned("named_struct", row.keys.into_iter().zip(row.values).flat_map(<[Expr; 2]>::from).collect())
    }

    fn plan_position(&self, args: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("strpos", args)
    }

    fn plan_extract(&self, args: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("date_part", args)
    }

    fn plan_substring(&self, args: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("substr", args)
    }

    fn plan_overlay(&self, args: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("overlay", args)
    }

    fn plan_aggregate(&self, mut call: RawAggregateExpr) -> Result<PlannerResult<RawAggregateExpr>> {
        spell_out_star(call.func.name(), &mut call.args);
        Ok(PlannerResult::Original(call))
    }

    fn plan_window(&self, mut call: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        spell_out_star(call.func_def.name(), &mut call.args);
        Ok(PlannerResult::Original(call))
    }
}
