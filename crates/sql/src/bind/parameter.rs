//! Infers the types of parameters from the places where they stand, as PostgreSQL does.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, Spanned};
use tailrace_common::error::Anchor;
use tailrace_common::{Result, types};
use tailrace_expr::Expr;

use super::expr::ClauseBinder;
use super::{Binder, BoundRelation};
use crate::parameters::sample;
use crate::syntax::as_parameter;

/// A call with more arguments than this takes any number of them, so its parameters are left as constants in quotes.
const MAX_INFERRED_ARGUMENTS: usize = 16;

impl Binder<'_> {
    /// Binds a parameter in a place that calls for the type `wanted`, which is `Null` if any type will do.
    pub(super) fn parameter(&self, position: usize, wanted: &DataType) -> Result<Expr> {
        self.parameters.constant(position, self.parameters.infer(position, wanted).as_ref(), self.context)
    }

    /// Returns the position of the parameter that an expression is, if that parameter has no type yet.
    pub(super) fn untyped_parameter(&self, expr: &ast::Expr) -> Option<usize> {
        as_parameter(expr).filter(|position| self.parameters.ty(*position).is_none())
    }

    /// Gives the results of a set operation's branch that are parameters with no type the `types` of their columns.
    pub(super) fn type_results(&mut self, branch: BoundRelation, types: &[DataType]) -> Result<BoundRelation> {
        if !branch.entries.iter().any(|entry| self.untyped_results.contains_key(&entry.id)) {
            return Ok(branch);
        }
        let mut outputs = vec![];
        for (entry, ty) in branch.entries.iter().zip(types) {
            let value = match self.untyped_results.get(&entry.id) {
                Some(position) => self.parameter(*position, ty)?,
                None => self.definitions.column(entry.id),
            };
            outputs.push((entry.name.clone(), value));
        }
        Ok(self.project(branch.relation, outputs))
    }
}

impl ClauseBinder<'_, '_, '_> {
    /// Binds an expression in a place that calls for the type `wanted`. A parameter takes that type.
    pub fn expr_like(&mut self, expr: &ast::Expr, wanted: &DataType) -> Result<Expr> {
        match as_parameter(expr) {
            Some(position) => self.binder.parameter(position, wanted).map_err(|error| {
                let start = expr.span().start;
                error.anchored(Anchor::At(start.line, start.column))
            }),
            None => self.expr(expr),
        }
    }

    /// Binds expressions that are compared with each other. The parameters among them take the type of the others.
    pub fn alike(&mut self, exprs: &[&ast::Expr]) -> Result<Vec<Expr>> {
        let mut bound = self.exprs(exprs.iter().copied())?;
        if exprs.iter().all(|expr| as_parameter(expr).is_none()) {
            return Ok(bound);
        }
        // Parameters that already have a type decide only if nothing else does.
        let others = bound.iter().zip(exprs).filter(|(_, expr)| as_parameter(expr).is_none());
        let others = Vec::from_iter(others.map(|(value, _)| value.clone()));
        let typed = bound.iter().zip(exprs).filter(|(_, expr)| self.binder.untyped_parameter(expr).is_none());
        let typed = Vec::from_iter(typed.map(|(value, _)| value.clone()));
        let common = |values: &[Expr]| Expr::common_type(values, "").ok().filter(|ty| *ty != DataType::Null);
        let ty = common(&others).or_else(|| common(&typed)).unwrap_or(DataType::Null);
        for (value, expr) in bound.iter_mut().zip(exprs).filter(|(_, expr)| as_parameter(expr).is_some()) {
            *value = self.expr_like(expr, &ty)?;
        }
        Ok(bound)
    }

    /// Binds expressions of which any may be the result, such as the branches of `CASE`.
    ///
    /// A small constant takes the type of a narrower column beside it. A parameter must not, or the type of the result
    /// would depend on its value.
    pub fn alternatives(&mut self, exprs: &[&ast::Expr]) -> Result<Vec<Expr>> {
        let bound = self.alike(exprs)?;
        let parameters = bound.iter().zip(exprs).filter(|(_, expr)| as_parameter(expr).is_some());
        let Some(widest) = parameters.map(|(value, _)| value.ty.clone()).filter(DataType::is_integer).max() else {
            return Ok(bound);
        };
        let widen =
            |value: Expr| if value.ty.is_integer() && value.ty < widest { value.cast(&widest) } else { Ok(value) };
        bound.into_iter().map(widen).collect()
    }

    /// Binds the arguments of the function `name`. `result_type` returns the type of a call of it, or an error.
    pub fn arguments_of(
        &mut self,
        name: &str,
        written: &[&ast::Expr],
        result_type: impl Fn(Vec<Expr>) -> Result<DataType>,
    ) -> Result<Vec<Expr>> {
        let registered = &self.binder.context.functions;
        if let Some(function) = registered.scalar(name).or(registered.aggregate(name)) {
            let wanted = |index: usize| function.parameters().get(index).unwrap_or(&DataType::Null);
            return written.iter().enumerate().map(|(index, arg)| self.expr_like(arg, wanted(index))).collect();
        }
        let mut args = self.exprs(written.iter().copied())?;
        let untyped = (0..written.len()).filter(|index| self.binder.untyped_parameter(written[*index]).is_some());
        let untyped = Vec::from_iter(untyped.filter(|_| written.len() <= MAX_INFERRED_ARGUMENTS));
        for index in &untyped {
            args[*index] = Expr::null(&DataType::Null);
        }
        for index in untyped {
            let ty = argument_type(&args, index, &result_type).unwrap_or(DataType::Null);
            args[index] = self.expr_like(written[index], &ty)?;
        }
        // A statement that is described has no text for a function that needs a constant one: a unit of time, or a
        // zone.
        let has_parameter = || written.iter().any(|arg| as_parameter(arg).is_some());
        if self.binder.parameters.is_described() && has_parameter() && result_type(args.clone()).is_err() {
            let with_text = |text: &str| {
                let fill = |(arg, expr): (&Expr, &&ast::Expr)| match (&arg.ty, as_parameter(expr)) {
                    (DataType::Null, Some(_)) => Expr::literal(text),
                    _ => arg.clone(),
                };
                Vec::from_iter(args.iter().zip(written).map(fill))
            };
            if let Some(filled) =
                ["day", "UTC"].map(with_text).into_iter().find(|args| result_type(args.clone()).is_ok())
            {
                return Ok(filled);
            }
        }
        Ok(args)
    }
}

/// Returns the type that a function prefers for its argument at `index`, given its other arguments.
///
/// Functions check their arguments in code, and have no lists of signatures. So types are tried in PostgreSQL's order
/// of preference: text, the types of the other arguments, and then the preferred type of each other category.
fn argument_type(
    args: &[Expr],
    index: usize,
    result_type: &impl Fn(Vec<Expr>) -> Result<DataType>,
) -> Option<DataType> {
    use DataType::*;
    let others = || args.iter().map(|arg| arg.ty.clone()).filter(|ty| *ty != Null);
    let elements = others().filter_map(|ty| if let List(item) = ty { Some(item.data_type().clone()) } else { None });
    let preferred = [Float64, Int32, Boolean, types::INTERVAL, types::TIMESTAMP, Binary];
    let arrays = others().chain([Utf8]).map(types::array_of);
    let rest = Vec::from_iter(elements.chain(preferred).chain(arrays));
    let search = |stand_in: fn(&DataType) -> Expr| {
        let result = |ty: &DataType| {
            let mut args = args.to_vec();
            args[index] = stand_in(ty);
            result_type(args).ok()
        };
        // Another argument's type serves only if the result has it too: `mod(n, $1)` but not `power(n, $1)`.
        let same = || others().find(|ty| result(ty).as_ref() == Some(ty));
        result(&Utf8).map(|_| Utf8).or_else(same).or_else(|| rest.iter().find(|ty| result(ty).is_some()).cloned())
    };
    // Some functions take only a constant. A NULL would fit whatever its type, so it proves nothing.
    search(|ty| Expr::column(0, ty.clone())).or_else(|| {
        search(|ty| Some(sample(ty)).filter(|value| *value != Expr::null(ty)).unwrap_or(Expr::column(0, ty.clone())))
    })
}
