//! Binds expressions, and decides their types from the leaves up.

use std::ops::ControlFlow;

use arrow::datatypes::DataType;
use sqlparser::ast::{self, BinaryOperator, CeilFloorKind, DateTimeField};
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::{self, time};
use tailrace_expr::{Expr, Op};
use tailrace_plan::logical::{Relation, Subquery, Test};

use super::scope::anchor;
use super::select::{OutputSource, SelectState};
use super::{Binder, Scope, literal};
use crate::syntax::as_parameter;

/// The most nodes in an expression, once `BETWEEN`, `IN` and the like are written out.
const MAX_NODES: usize = 100_000;

/// Says when a name in an expression refers to the output with that alias.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aliases {
    Never,
    /// Only if no column that the expression could use has that name.
    Fallback,
    /// Always. This is for an `ORDER BY` that makes no sense otherwise, and for every `ORDER BY` of revision 0.
    First,
}

/// Binds the expressions of one clause.
pub(super) struct ClauseBinder<'a, 'b, 'q> {
    pub binder: &'a mut Binder<'b>,
    pub scope: &'a Scope<'a>,
    /// The scope that subqueries see. It is `scope`, but in `ORDER BY` it has the aliases too.
    pub subquery_scope: &'a Scope<'a>,
    /// The words that say in a message which clause this is, such as `in WHERE`.
    pub description: &'static str,
    /// The `SELECT` that the clause belongs to, if any.
    pub select: Option<&'a mut SelectState<'q>>,
    pub takes_aggregates: bool,
    pub takes_over: bool,
    pub takes_unnest: bool,
    pub aliases: Aliases,
    /// The values of the select list, once those are bound.
    pub results: &'a [Expr],
}

impl<'b> Binder<'b> {
    /// Starts to bind a clause that allows no aggregate, no `OVER` and no alias.
    pub(super) fn clause<'a, 'q>(
        &'a mut self,
        scope: &'a Scope<'a>,
        description: &'static str,
    ) -> ClauseBinder<'a, 'b, 'q> {
        ClauseBinder {
            binder: self,
            scope,
            subquery_scope: scope,
            description,
            select: None,
            takes_aggregates: false,
            takes_over: false,
            takes_unnest: false,
            aliases: Aliases::Never,
            results: &[],
        }
    }
}

/// Returns the anchor of the first column that an expression names.
pub(super) fn first_column(expr: &ast::Expr) -> Option<Anchor> {
    let find = |part: &ast::Expr| match part {
        ast::Expr::Identifier(name) => ControlFlow::Break(anchor(name)),
        ast::Expr::CompoundIdentifier(parts) => ControlFlow::Break(anchor(&parts[0])),
        _ => ControlFlow::Continue(()),
    };
    ast::visit_expressions(expr, find).break_value()
}

pub(super) fn negated_if(is_negated: bool, test: Expr) -> Expr {
    if is_negated { test.negated() } else { test }
}

/// Returns the fields of an expression that is `(a, b)` or `ROW(a, b)`.
pub(super) fn row_fields(expr: &ast::Expr) -> Option<Vec<&ast::Expr>> {
    match (expr, super::call::plain_call(expr)) {
        (ast::Expr::Tuple(fields), _) => Some(fields.iter().collect()),
        (_, Some((name, args))) if super::call::function_name(name) == "row" => {
            args.iter().map(super::call::plain_argument).collect()
        }
        _ => None,
    }
}

pub(super) fn wrong_width(wanted: usize, given: usize) -> Error {
    let wanted = if wanted == 1 { "one column".into() } else { format!("{wanted} columns") };
    Error::query(format!("this subquery must have {wanted}, not {given}"))
}

impl<'a, 'q> ClauseBinder<'a, '_, 'q> {
    /// Makes the clause a part of a `SELECT`.
    pub fn within(self, select: &'a mut SelectState<'q>) -> Self {
        ClauseBinder { select: Some(select), ..self }
    }

    /// Allows all that a select list allows: aggregates, `OVER` and `UNNEST`.
    pub fn for_select_list(self) -> Self {
        ClauseBinder { takes_aggregates: true, takes_over: true, takes_unnest: true, ..self }
    }

    pub fn with_aliases(self, aliases: Aliases, results: &'a [Expr]) -> Self {
        ClauseBinder { aliases, results, ..self }
    }

    /// Binds an expression. An error points at the expression's first column, unless it has a better anchor.
    pub fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        if let Some((_, known)) =
            self.select.iter().flat_map(|select| &select.known).find(|(written, _)| written == expr)
        {
            return Ok(known.clone());
        }
        if let Some(key) = self.as_key(expr) {
            return Ok(key);
        }
        let bound = self.node(expr).map_err(|error| first_column(expr).into_iter().fold(error, Error::anchored))?;
        if let (ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. }, Some(select)) =
            (expr, &mut self.select)
        {
            select.known.push((expr.clone(), bound.clone()));
        }
        if matches!(expr, ast::Expr::BinaryOp { .. }) || bound.size() <= MAX_NODES {
            return Ok(bound);
        }
        Err(Error::query(format!("an expression has more than {MAX_NODES} parts, which is the limit")))
    }

    pub fn exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    pub fn source(&mut self, source: OutputSource) -> Result<Expr> {
        match source {
            OutputSource::Written(expr) => self.expr(expr),
            OutputSource::Column(id) => Ok(self.binder.definitions.column(id)),
        }
    }

    pub fn pair(&mut self, left: &ast::Expr, right: &ast::Expr) -> Result<(Expr, Expr)> {
        let mut both = self.alike(&[left, right])?;
        Ok((both.remove(0), both.remove(0)))
    }

    pub fn condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let condition = self.expr_like(expr, &DataType::Boolean)?;
        // A constant in quotes, such as 't', takes the type that it needs.
        let truth = condition.as_text().and_then(|text| tailrace_common::text::parse_bool(text.as_bytes()));
        truth.map_or(condition, Expr::literal).condition().map_err(|error| {
            first_column(expr)
                .into_iter()
                .fold(error.hint("compare the value with something, as in x <> 0"), Error::anchored)
        })
    }

    /// Binds the conditions that `AND` joins. A `BETWEEN` with subqueries stays whole, so that each subquery is
    /// computed once.
    pub fn terms(&mut self, condition: &ast::Expr) -> Result<Vec<Expr>> {
        let mut left = vec![condition];
        let mut terms = vec![];
        while let Some(written) = left.pop() {
            match written {
                ast::Expr::Nested(inner) => left.push(inner),
                ast::Expr::BinaryOp { left: first, op: BinaryOperator::And, right } => left.extend([&**right, first]),
                _ => match self.condition(written)? {
                    term if self.binder.definitions.has_subquery(&term) => terms.push(term),
                    term => terms.extend(term.conjuncts()),
                },
            }
        }
        Ok(terms)
    }

    pub fn call(&self, name: &str, args: impl Into<Vec<Expr>>) -> Result<Expr> {
        functions::call(name, args.into(), self.binder.context)
    }

    pub fn call_of<'e>(&mut self, name: &str, args: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Expr> {
        let args = self.scalar_arguments(name, &Vec::from_iter(args))?;
        self.call(name, args)
    }

    /// Binds the arguments of the scalar function `name`.
    pub fn scalar_arguments(&mut self, name: &str, written: &[&ast::Expr]) -> Result<Vec<Expr>> {
        let context = self.binder.context;
        self.arguments_of(name, written, |args| Ok(functions::call(name, args, context)?.ty))
    }

    /// Binds one node. Each arm only calls another function, which keeps the stack frame small where expressions nest
    /// deeply.
    fn node(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr::*;
        match expr {
            Identifier(name) => self.name(std::slice::from_ref(name)),
            CompoundIdentifier(parts) => self.name(parts),
            CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Value(_) if as_parameter(expr).is_some() => self.expr_like(expr, &DataType::Null),
            Value(ast::ValueWithSpan { value: ast::Value::Placeholder(_), span: _ })
                if self.binder.revision.takes_named_placeholders_as_null() =>
            {
                literal::value(&ast::Value::Null, false)
            }
            Value(ast::ValueWithSpan { value, span: _ }) => literal::value(value, false),
            TypedString(typed) => self.typed_string(typed),
            Interval(interval) => self.interval(interval),
            Cast { kind, expr, data_type, format: None } => self.cast(expr, kind, data_type),
            Nested(inner) => self.expr(inner),
            UnaryOp { op, expr } => self.unary(op, expr),
            BinaryOp { left, op, right } => self.binary(left, op, right),
            IsNull(inner) | IsUnknown(inner) => self.null_test(inner, false),
            IsNotNull(inner) | IsNotUnknown(inner) => self.null_test(inner, true),
            IsTrue(inner) => self.truth_test(inner, true, false),
            IsFalse(inner) => self.truth_test(inner, false, false),
            IsNotTrue(inner) => self.truth_test(inner, true, true),
            IsNotFalse(inner) => self.truth_test(inner, false, true),
            IsDistinctFrom(left, right) => self.not_distinct(left, right).map(Expr::negated),
            IsNotDistinctFrom(left, right) => self.not_distinct(left, right),
            Between { expr, negated, low, high } => {
                self.between(expr, low, high).map(|test| negated_if(*negated, test))
            }
            InList { expr, list, negated } => self.in_list(expr, list).map(|test| negated_if(*negated, test)),
            Like { negated, any: false, expr, pattern, escape_char } => {
                self.like(expr, pattern, escape_char.as_deref(), false, *negated)
            }
            ILike { negated, any: false, expr, pattern, escape_char } => {
                self.like(expr, pattern, escape_char.as_deref(), true, *negated)
            }
            AnyOp { left, compare_op, right, is_some: _ } => self.quantified(left, compare_op, right, false),
            AllOp { left, compare_op, right } => self.quantified(left, compare_op, right, true),
            Case { case_token: _, end_token: _, operand, conditions, else_result } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Function(function) => self.function(function),
            Subquery(query) => self.subquery(query, Test::Scalar),
            Exists { subquery, negated } => {
                self.subquery(subquery, Test::Exists).map(|test| negated_if(*negated, test))
            }
            InSubquery { expr: value, subquery, negated } => {
                self.compare_any(value, Op::Equal, subquery, *negated, true)
            }
            other => self.special_form(other),
        }
    }

    /// Binds the functions that SQL spells with keywords, such as `EXTRACT`, and refuses the nodes that we do not
    /// support.
    fn special_form(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr::*;
        let unsupported = |what: &str, word: &str| Err(Error::unsupported(what).near(word));
        match expr {
            AtTimeZone { timestamp, time_zone } => self.call_of("timezone", [&**time_zone, timestamp]),
            Extract { field, syntax: _, expr } => {
                let time = self.expr(expr)?;
                self.call("date_part", [Expr::literal(field.to_string()), time])
            }
            Ceil { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call_of("ceil", [&**expr])
            }
            Floor { expr, field: CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) } => {
                self.call_of("floor", [&**expr])
            }
            Floor { expr, field: CeilFloorKind::DateTimeField(unit) } => {
                let time = self.expr(expr)?;
                self.call(time::FLOOR, [time, Expr::literal(unit.to_string())])
            }
            Position { expr, r#in } => self.call_of("strpos", [&**r#in, expr]),
            Substring { expr, substring_from, substring_for, special: _, shorthand: _ } => {
                let one = ast::Expr::value(ast::Value::Number("1".into(), false));
                let from = substring_from.as_deref().or(substring_for.is_some().then_some(&one));
                self.call_of("substr", [&**expr].into_iter().chain(from).chain(substring_for.as_deref()))
            }
            Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(ast::TrimWhereField::Leading) => "ltrim",
                    Some(ast::TrimWhereField::Trailing) => "rtrim",
                    Some(ast::TrimWhereField::Both) => "btrim",
                    None => "trim",
                };
                self.call_of(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                )
            }
            Overlay { expr, overlay_what, overlay_from, overlay_for } => self.call_of(
                "overlay",
                [expr, overlay_what, overlay_from].into_iter().chain(overlay_for).map(AsRef::as_ref),
            ),
            Array(ast::Array { elem, named: _ }) => {
                let elements = self.alternatives(&Vec::from_iter(elem))?;
                self.call("make_array", elements)
            }
            Tuple(values) => self.call_of("struct", values),
            Struct { values, fields } if fields.is_empty() => {
                fn field((index, value): (usize, &ast::Expr)) -> (String, &ast::Expr) {
                    match value {
                        Named { expr, name } => (name.value.clone(), expr),
                        value => (format!("c{index}"), value),
                    }
                }
                self.row(values.iter().enumerate().map(field))
            }
            Dictionary(fields) => {
                self.row(fields.iter().map(|ast::DictionaryField { key, value }| (key.value.clone(), &**value)))
            }
            SimilarTo { .. } => {
                Err(Error::unsupported("SIMILAR TO").hint("use ~ with a regular expression").near("similar"))
            }
            RLike { .. } => Err(Error::unsupported("RLIKE or REGEXP").hint("use ~")),
            GroupingSets(_) | Cube(_) | Rollup(_) => unsupported("ROLLUP, CUBE or GROUPING SETS", "group"),
            Like { any: true, .. } | ILike { any: true, .. } => unsupported("LIKE ANY", "any"),
            Cast { format: Some(_), .. } => unsupported("FORMAT in a cast", "format"),
            Ceil { .. } => unsupported("this form of CEIL", "ceil"),
            Floor { .. } => unsupported("FLOOR with a scale", "floor"),
            Collate { expr, collation } => self.collate(expr, collation),
            Wildcard(_) | QualifiedWildcard(..) => Err(Error::query("* cannot stand here")),
            other => Err(Error::unsupported(format!("the expression {other}"))),
        }
    }

    /// Binds `COLLATE`, with one of PostgreSQL's names for the only order that text has here.
    fn collate(&mut self, text: &ast::Expr, collation: &ast::ObjectName) -> Result<Expr> {
        if !["default", "c", "posix", "ucs_basic"].contains(&&*super::call::function_name(collation)) {
            let error = Error::unsupported(format!("COLLATE {collation}"));
            return Err(error.hint("text is compared by its bytes, which is COLLATE \"C\"").near("collate"));
        }
        match self.expr_like(text, &DataType::Utf8)? {
            text if matches!(text.ty, DataType::Utf8 | DataType::Null) => Ok(text),
            other => Err(Error::query(format!("{} has no collation", types::name(&other.ty))).near("collate")),
        }
    }

    fn row<'e>(&mut self, fields: impl Iterator<Item = (String, &'e ast::Expr)>) -> Result<Expr> {
        let mut args = vec![];
        for (name, value) in fields {
            args.extend([Expr::literal(name), self.expr(value)?]);
        }
        self.call("named_struct", args)
    }

    fn case(
        &mut self,
        subject: Option<&ast::Expr>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Expr> {
        let subject = subject.map(|subject| self.expr(subject)).transpose()?;
        let test = |ast::CaseWhen { condition, result: _ }: &ast::CaseWhen| match &subject {
            Some(subject) => Expr::binary(Op::Equal, subject.clone(), self.expr_like(condition, &subject.ty)?),
            None => self.condition(condition),
        };
        let conditions = branches.iter().map(test).collect::<Result<_>>()?;
        let mut values =
            self.alternatives(&Vec::from_iter(branches.iter().map(|branch| &branch.result).chain(otherwise)))?;
        values.extend(otherwise.is_none().then(|| Expr::null(&DataType::Null)));
        Expr::case(conditions, values)
    }

    /// Binds `value op ANY (query)`, of which `IN` is a case. `may_join` says whether it may become a semi join.
    pub fn compare_any(
        &mut self,
        value: &ast::Expr,
        op: Op,
        query: &ast::Query,
        is_negated: bool,
        may_join: bool,
    ) -> Result<Expr> {
        let values = row_fields(value).unwrap_or_else(|| vec![value]);
        let rows = self.rows(query)?;
        if rows.columns.len() != values.len() {
            return Err(wrong_width(values.len(), rows.columns.len()));
        }
        let value = |(value, id): (&ast::Expr, &usize)| self.expr_like(value, &self.binder.definitions.column(*id).ty);
        let values = values.into_iter().zip(&rows.columns).map(value).collect::<Result<_>>()?;
        Ok(negated_if(
            is_negated,
            self.define(Subquery { rows, test: Test::Any(op, values), may_join }, DataType::Boolean),
        ))
    }

    fn subquery(&mut self, query: &ast::Query, test: Test) -> Result<Expr> {
        let rows = self.rows(query)?;
        let ty = match (&test, &rows.columns[..]) {
            (Test::Scalar, [only]) => self.binder.definitions.columns[*only].ty.clone(),
            (Test::Scalar, columns) => return Err(wrong_width(1, columns.len())),
            _ => DataType::Boolean,
        };
        Ok(self.define(Subquery { rows, test, may_join: true }, ty))
    }

    pub fn rows(&mut self, subquery: &ast::Query) -> Result<Relation> {
        Ok(self.binder.query(subquery, Some(self.subquery_scope))?.relation)
    }

    /// Defines the column that stands for a subquery's value.
    pub fn define(&mut self, subquery: Subquery, ty: DataType) -> Expr {
        let definitions = &mut self.binder.definitions;
        let id = definitions.add("subquery", ty);
        definitions.subqueries.insert(id, subquery);
        definitions.column(id)
    }
}
