//! Rewrites of a query's syntax, after its names are folded, into forms that DataFusion plans rightly.

pub mod casts;

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Break, Continue};

use datafusion_sql::sqlparser::ast::*;
use tailrace_plan::functions::{arrays, time};
use tailrace_plan::window::BOUND_NAMES;
use tailrace_plan::{Error, Result, aggregate};

use crate::{group_window, ignored, using};

/// A function that gives its first argument. DataFusion leaves casts out of an expression's name, and
/// so takes `sum(x)` and `sum(CAST(x AS DOUBLE))` for one column; this puts the type in the name.
pub const NAMED_CAST: &str = "\u{1}cast";

/// Returns the tables and columns that a `USING` join must keep a copy of.
pub fn rewrite(syntax: &mut impl VisitMut, is_legacy: bool) -> Result<HashSet<(String, String)>> {
    let mut rewriter = Rewriter { is_legacy, ..Rewriter::default() };
    syntax.visit(&mut rewriter).break_value().map_or(Ok(rewriter.copies), Err)
}

#[derive(Default)]
struct Rewriter {
    /// Whether the statement keeps the rules under which a state folder stored it.
    is_legacy: bool,
    copies: HashSet<(String, String)>,
    /// What the latest `SELECT`'s joins hide, for the `ORDER BY` after it.
    hidden: HashSet<(String, String)>,
}

pub fn text(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
}

pub fn number(digits: impl ToString) -> Expr {
    Expr::value(Value::Number(digits.to_string(), false))
}

pub fn call(name: &str, args: Vec<Expr>) -> Expr {
    let args = args.into_iter().map(|arg| FunctionArg::Unnamed(FunctionArgExpr::Expr(arg))).collect();
    Expr::Function(Function {
        name: vec![Ident::new(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: vec![] }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: vec![],
    })
}

impl VisitorMut for Rewriter {
    type Break = Error;

    /// A parameter may give the number of a `LIMIT` as text, or with a cast.
    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        ignored::in_query(query).map_or(Continue(()), Break)?;
        let Some(LimitClause::LimitOffset { limit, offset, .. }) = &mut query.limit_clause else { return Continue(()) };
        for number in limit.iter_mut().chain(offset.iter_mut().map(|offset| &mut offset.value)) {
            if let Expr::Cast { expr, .. } = number {
                *number = (**expr).clone();
            }
            if let Expr::Value(ValueWithSpan { value, .. }) = number {
                match value {
                    Value::SingleQuotedString(digits) if digits.parse::<u64>().is_ok() => {
                        *value = Value::Number(digits.clone(), false)
                    }
                    Value::Placeholder(_) => *value = Value::Number("0".into(), false),
                    _ => {}
                }
            }
        }
        Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let SetExpr::Values(values) = &*query.body
            && has_subquery(values)
        {
            *query.body = as_selects(&Vec::from_iter(values.rows.iter().map(|row| &row[..])));
        }
        if let Some(Fetch { quantity, .. }) = query.fetch.take_if(|fetch| !fetch.with_ties && !fetch.percent) {
            let offset = if let Some(LimitClause::LimitOffset { offset, .. }) = query.limit_clause.take() {
                offset
            } else {
                None
            };
            let limit = quantity.or_else(|| Some(number(1)));
            query.limit_clause = Some(LimitClause::LimitOffset { limit, offset, limit_by: vec![] });
        }
        if let SetExpr::Select(select) = query.body.as_mut() {
            using::redirect(&mut query.order_by, &self.hidden, &mut self.copies);
            group_by_bounds(select, bounds_in(&query.order_by));
            group_window::group_by_parts(&mut select.group_by, &query.order_by);
        }
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        ignored::in_table(factor).map_or(Continue(()), Break)
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        ignored::in_select(select).map_or(Continue(()), Break)?;
        if !self.is_legacy {
            unnest_series(&mut select.projection);
        }
        self.hidden = select.from.iter_mut().flat_map(using::enclose).collect();
        using::redirect(select, &self.hidden, &mut self.copies);
        group_by_bounds(
            select,
            [bounds_in(&select.projection), bounds_in(&select.having), bounds_in(&select.qualify)].concat(),
        );
        group_window::group_by_parts(&mut select.group_by, &select.projection);
        group_window::group_by_parts(&mut select.group_by, &select.having);
        for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
            join.join_operator = match std::mem::replace(&mut join.join_operator, JoinOperator::CrossApply) {
                JoinOperator::Semi(on) => JoinOperator::LeftSemi(on),
                JoinOperator::Anti(on) => JoinOperator::LeftAnti(on),
                other => other,
            };
        }
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Cast { kind, expr: operand, data_type, .. } => {
                let (name, ty) = (text(format!("{kind:?} {data_type}")), data_type.clone());
                casts::prepare_operand(operand, kind, &ty, self.is_legacy);
                *expr = casts::finish(call(NAMED_CAST, vec![expr.clone(), name]), &ty, self.is_legacy);
            }
            Expr::TypedString(TypedString { data_type, value, .. }) if casts::does_more(data_type) => {
                let (data_type, operand) = (data_type.clone(), Expr::Value(value.clone()).into());
                *expr = Expr::Cast { kind: CastKind::Cast, expr: operand, data_type, format: None };
                return self.post_visit_expr(expr);
            }
            Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) if digits.contains(['e', 'E']) => {
                let data_type = DataType::DoublePrecision;
                *expr = Expr::TypedString(TypedString {
                    data_type,
                    value: Value::SingleQuotedString(digits.clone()).into(),
                    uses_odbc_syntax: false,
                });
            }
            Expr::BinaryOp { left, op: BinaryOperator::BitwiseXor, .. } => {
                return Break(Error::unsupported("the operator ^").hint("use power(a, b)").near(left.to_string()));
            }
            Expr::AnyOp { left, compare_op, right, .. }
                if let Some(test) = quantified(left, compare_op, right, false, self.is_legacy) =>
            {
                *expr = test
            }
            Expr::AllOp { left, compare_op, right }
                if let Some(test) = quantified(left, compare_op, right, true, self.is_legacy) =>
            {
                *expr = test
            }
            Expr::Interval(interval) if !self.is_legacy => {
                casts::normalise_interval(interval).map_or_else(Break, Continue)?
            }
            Expr::Interval(interval) => {
                interval.leading_precision = None;
                if let Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) = &*interval.value {
                    *interval.value = text(digits);
                }
            }
            // DataFusion would put the minus before the first of an interval's parts alone.
            Expr::UnaryOp { op: UnaryOperator::Minus, expr: operand } if matches!(**operand, Expr::Interval(_)) => {
                **operand = Expr::Nested(operand.clone())
            }
            Expr::AtTimeZone { timestamp, time_zone } => {
                *expr = call("timezone", vec![(**time_zone).clone(), (**timestamp).clone()])
            }
            Expr::Function(call) if let Some(error) = ignored::in_call(call) => return Break(error),
            Expr::Floor { expr: time, field: CeilFloorKind::DateTimeField(unit) }
                if *unit != DateTimeField::NoDateTime =>
            {
                *expr = call(time::FLOOR, vec![(**time).clone(), text(unit)]);
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                // After a name, a dot may still be the one between a table and its column.
                let named = if matches!(**root, Expr::Identifier(_)) {
                    access_chain.iter().take_while(|step| matches!(step, AccessExpr::Dot(_))).count()
                } else {
                    0
                };
                for step in &mut access_chain[named..] {
                    match step {
                        AccessExpr::Dot(Expr::Identifier(name)) => *step = AccessExpr::Dot(text(&name.value)),
                        AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, .. }) => {
                            lower_bound.get_or_insert(number(1));
                            upper_bound.get_or_insert(number(i32::MAX));
                        }
                        _ => {}
                    }
                }
            }
            Expr::Function(Function { name, args: FunctionArguments::List(list), within_group, .. }) => {
                order_within(&name.to_string(), list, std::mem::take(within_group));
                let takes_unit = ["timestampdiff", "timestampadd"].contains(&&*name.to_string());
                if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(unit @ Expr::Identifier(_)))) =
                    list.args.first_mut().filter(|_| takes_unit)
                {
                    *unit = text(&unit);
                }
                if let Some(FunctionArgumentClause::JsonReturningClause(returning)) =
                    list.clauses.pop_if(|clause| matches!(clause, FunctionArgumentClause::JsonReturningClause(_)))
                {
                    *expr = Expr::Cast {
                        kind: CastKind::TryCast,
                        expr: Box::new(expr.clone()),
                        data_type: returning.data_type,
                        format: None,
                    };
                    return self.post_visit_expr(expr);
                }
            }
            _ => {}
        }
        Continue(())
    }
}

pub fn has_subquery(syntax: &impl Visit) -> bool {
    let find = |expr: &Expr| match expr {
        Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. } => Break(()),
        _ => Continue(()),
    };
    visit_expressions(syntax, find).is_break()
}

/// Rows of `VALUES`, of which there are some, as a union of queries.
fn as_selects(rows: &[&[Expr]]) -> SetExpr {
    let [row] = rows else {
        let (left, right) = rows.split_at(rows.len() / 2);
        let (left, right) = (as_selects(left).into(), as_selects(right).into());
        return SetExpr::SetOperation { op: SetOperator::Union, set_quantifier: SetQuantifier::All, left, right };
    };
    let mut body = *crate::reader::all_of(vec![]).body;
    if let SetExpr::Select(select) = &mut body {
        let item = |(at, expr): (usize, &Expr)| SelectItem::ExprWithAlias {
            expr: expr.clone(),
            alias: Ident::new(format!("column{at}")),
        };
        (select.projection, select.from) = ((1..).zip(*row).map(item).collect(), vec![]);
    }
    body
}

/// `value op ANY (array)` or `ALL`, unless that is a subquery.
fn quantified(value: &Expr, op: &BinaryOperator, array: &Expr, is_all: bool, is_legacy: bool) -> Option<Expr> {
    let is_membership = *op == if is_all { BinaryOperator::NotEq } else { BinaryOperator::Eq };
    match array {
        Expr::Subquery(_) => None,
        _ if is_legacy && !is_membership => None,
        Expr::Nested(inner) => quantified(value, op, inner, is_all, is_legacy),
        Expr::Array(Array { elem, .. }) if is_membership && !elem.is_empty() => {
            Some(Expr::InList { expr: value.clone().into(), list: elem.clone(), negated: is_all })
        }
        _ => Some(call(if is_all { arrays::ALL } else { arrays::ANY }, vec![text(op), value.clone(), array.clone()])),
    }
}

/// Among results, PostgreSQL's `generate_series` gives a row for each value. DataFusion's gives one array.
fn unnest_series(results: &mut [SelectItem]) {
    fn is_call(expr: &Expr, name: &str) -> bool {
        matches!(expr, Expr::Function(call) if call.name.to_string() == name)
    }
    /// Holds how many subqueries and calls of `unnest` it is inside.
    struct Unnester(usize);
    impl VisitorMut for Unnester {
        type Break = ();

        fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
            self.0 += 1;
            Continue(())
        }

        fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
            self.0 -= 1;
            Continue(())
        }

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            self.0 += usize::from(is_call(expr, "unnest"));
            Continue(())
        }

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            self.0 -= usize::from(is_call(expr, "unnest"));
            if self.0 == 0 && is_call(expr, "generate_series") {
                *expr = call("unnest", vec![expr.clone()]);
            }
            Continue(())
        }
    }
    results.iter_mut().for_each(|result| _ = VisitMut::visit(result, &mut Unnester(0)));
}

/// `WITHIN GROUP (ORDER BY x)` gives the order of a list, and the first argument of any other aggregate.
fn order_within(name: &str, list: &mut FunctionArgumentList, order: Vec<OrderByExpr>) {
    let Some(first) = order.first() else { return };
    let is_list = ["array_agg", "list", "string_agg", "listagg", "group_concat"].contains(&name);
    if !is_list {
        list.args.splice(0..0, order.iter().map(|key| FunctionArg::Unnamed(FunctionArgExpr::Expr(key.expr.clone()))));
    }
    if is_list || matches!(first.options.sort, Some(OrderBySort::Desc)) {
        list.clauses.push(FunctionArgumentClause::OrderBy(order));
    }
}

fn bound_name(expr: &Expr) -> Option<&str> {
    let name = match expr {
        Expr::Identifier(name) => name,
        Expr::CompoundIdentifier(parts) => parts.last()?,
        _ => return None,
    };
    BOUND_NAMES.contains(&name.value.as_str()).then_some(&name.value)
}

/// The window bounds that some syntax names outside aggregates and subqueries.
fn bounds_in(syntax: &impl Visit) -> Vec<Expr> {
    fn shields(expr: &Expr) -> bool {
        matches!(expr, Expr::Subquery(_))
            || matches!(expr, Expr::Function(call) if call.over.is_none() && aggregate::names().any(|name| call.name.to_string() == name))
    }
    struct Finder(Vec<Expr>, usize);
    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.1 += usize::from(shields(expr));
            self.0.extend(bound_name(expr).filter(|_| self.1 == 0).map(|_| expr.clone()));
            Continue(())
        }

        fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.1 -= usize::from(shields(expr));
            Continue(())
        }
    }
    let mut finder = Finder(vec![], 0);
    let _ = syntax.visit(&mut finder);
    finder.0
}

/// One bound of a window fixes the others, so a query that groups by one may use them all.
fn group_by_bounds(select: &mut Select, used: Vec<Expr>) {
    let GroupByExpr::Expressions(keys, _) = &mut select.group_by else { return };
    let items = || {
        select.projection.iter().map(|item| match item {
            SelectItem::UnnamedExpr(expr) => (Some(expr), None),
            SelectItem::ExprWithAlias { expr, alias } => (Some(expr), Some(alias.value.as_str())),
            _ => (None, None),
        })
    };
    // A key may be a result's position or its alias.
    let bound_of = |key: &Expr| {
        let key_text = key.to_string();
        let item = (1..)
            .zip(items())
            .find(|(position, (_, alias))| position.to_string() == key_text || *alias == Some(&key_text));
        bound_name(key).or(item.and_then(|(_, (expr, _))| bound_name(expr?))).map(String::from)
    };
    let mut grouped: HashSet<String> = keys.iter().filter_map(bound_of).collect();
    if !grouped.is_empty() {
        let is_computed =
            |name: &str| items().any(|(expr, alias)| alias == Some(name) && expr.and_then(bound_name) != Some(name));
        keys.extend(
            used.into_iter().filter(|bound| {
                bound_name(bound).is_some_and(|name| !is_computed(name) && grouped.insert(name.into()))
            }),
        );
    }
}
