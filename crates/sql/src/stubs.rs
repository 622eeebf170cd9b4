//! Our functions and arithmetic, as DataFusion's planner sees them: names with result types.
//!
//! A stub takes any arguments. If they are wrong its type is NULL, and lowering reports the error.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Column, DFSchema, Result, TableReference, not_impl_err};
use datafusion_expr::function::AccumulatorArgs;
use datafusion_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawBinaryExpr, RawDictionaryExpr, RawFieldAccessExpr,
};
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, Expr, GetFieldAccess, ReturnFieldArgs,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature, Volatility, lit,
};
use datafusion_sql::sqlparser::ast::BinaryOperator;
use tailrace_plan::aggregate::Cells;
use tailrace_plan::expr;
use tailrace_plan::functions::Context;

use crate::lower::expr::{call, literal};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Stub {
    name: String,
    signature: Signature,
    context: Context,
}

impl Stub {
    fn new(name: &str, context: Context) -> Stub {
        let signature =
            Signature::one_of(vec![TypeSignature::VariadicAny, TypeSignature::Nullary], Volatility::Immutable);
        Stub { name: name.into(), signature, context }
    }
}

pub fn scalar(name: &str, context: Context) -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Stub::new(name, context)))
}

pub fn aggregate(name: &str, context: Context) -> Arc<AggregateUDF> {
    Arc::new(AggregateUDF::new_from_impl(Stub::new(name, context)))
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
        let args = args.arg_fields.iter().zip(args.scalar_arguments).enumerate().map(argument).collect();
        Ok(Arc::new(Field::new(
            &self.name,
            call(&self.name, args, &self.context).map_or(DataType::Null, |call| call.ty),
            true,
        )))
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
        let args = types.iter().enumerate().map(|(index, ty)| expr::Expr::column(index, ty.clone())).collect();
        Ok(Cells::default().call(&self.name, args, None).map_or(DataType::Null, |result| result.ty))
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        not_impl_err!("{} is only planned here", self.name)
    }
}

/// Turns SQL's special forms into calls of stubs.
#[derive(Debug)]
pub struct Forms(pub Context);

impl Forms {
    fn planned<T>(&self, name: &str, args: Vec<Expr>) -> Result<PlannerResult<T>> {
        Ok(PlannerResult::Planned(scalar(name, self.0).call(args)))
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
            GetFieldAccess::ListIndex { key } => self.planned("array_element", vec![access.expr, *key]),
            GetFieldAccess::ListRange { start, stop, stride } => {
                self.planned("array_slice", vec![access.expr, *start, *stop, *stride])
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

    fn plan_at_time_zone(&self, args: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        self.planned("timezone", args)
    }

    /// `count(*)` is `count(1)`.
    #[allow(deprecated)]
    fn plan_aggregate(&self, mut call: RawAggregateExpr) -> Result<PlannerResult<RawAggregateExpr>> {
        if call.func.name() == "count" && matches!(call.args[..], [] | [Expr::Wildcard { .. }]) {
            call.args = vec![lit(1i64)];
        }
        Ok(PlannerResult::Original(call))
    }
}
