//! Rewrites of a query's syntax, after its names are folded, into forms that DataFusion plans rightly.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Break, Continue};

use datafusion_sql::sqlparser::ast::*;
use tailrace_plan::window::BOUND_NAMES;
use tailrace_plan::{Error, Result, aggregate};

use crate::{group_window, ignored, using};

/// A function that gives its first argument. DataFusion leaves casts out of an expression's name, and
/// so takes `sum(x)` and `sum(CAST(x AS DOUBLE))` for one column; this puts the type in the name.
pub const NAMED_CAST: &str = "\u{1}cast";

/// Returns the tables and columns that a `USING` join must keep a copy of.
pub fn rewrite(syntax: &mut impl VisitMut) -> Result<HashSet<(String, String)>> {
    let mut rewriter = Rewriter::default();
    syntax.visit(&mut rewriter).break_value().map_or(Ok(rewriter.copies), Err)
}

#[derive(Default)]
struct Rewriter {
    copies: HashSet<(String, String)>,
    /// What the latest `SELECT`'s joins hide, for the `ORDER BY` after it.
    hidden: HashSet<(String, String)>,
}

pub fn text(text: impl ToString) -> Expr {
    Expr::value(Value::SingleQuotedString(text.to_string()))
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
            let limit = quantity.or_else(|| Some(Expr::value(Value::Number("1".into(), false))));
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
            Expr::Cast { kind, data_type, .. } => {
                let name = text(format!("{kind:?} {data_type}"));
                let length = cut_length(data_type).map(|length| length.to_string());
                let cast = call(NAMED_CAST, vec![expr.clone(), name]);
                *expr = length
                    .into_iter()
                    .fold(cast, |cast, length| call("left", vec![cast, Expr::value(Value::Number(length, false))]));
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
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } if let Some(found) = among(left, right) => {
                *expr = found
            }
            Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } if let Some(found) = among(left, right) => {
                *expr = Expr::UnaryOp { op: UnaryOperator::Not, expr: found.into() }
            }
            Expr::Interval(interval) if interval.last_field.is_none() => {
                interval.leading_precision = None;
                if let Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) = &*interval.value {
                    *interval.value = text(digits);
                }
            }
            Expr::Function(call) if let Some(error) = ignored::in_call(call) => return Break(error),
            Expr::Floor { expr: time, field: CeilFloorKind::DateTimeField(unit) }
                if *unit != DateTimeField::NoDateTime =>
            {
                *expr = call("date_trunc", vec![text(unit), (**time).clone()]);
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                // After a name, a dot may still be the one between a table and its column.
                let named = if matches!(**root, Expr::Identifier(_)) {
                    access_chain.iter().take_while(|step| matches!(step, AccessExpr::Dot(_))).count()
                } else {
                    0
                };
                for step in &mut access_chain[named..] {
                    if let AccessExpr::Dot(Expr::Identifier(name)) = step {
                        *step = AccessExpr::Dot(text(&name.value));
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

/// The number of characters that a cast to a type cuts text to.
pub fn cut_length(ty: &DataType) -> Option<u64> {
    let (DataType::Varchar(length) | DataType::CharacterVarying(length) | DataType::CharVarying(length)) = ty else {
        return None;
    };
    if let Some(CharacterLength::IntegerLength { length, .. }) = length { Some(*length) } else { None }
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

/// Whether a value is in an array.
fn among(value: &Expr, array: &Expr) -> Option<Expr> {
    match array {
        Expr::Subquery(_) => None,
        Expr::Nested(inner) => among(value, inner),
        Expr::Array(Array { elem, .. }) if !elem.is_empty() => {
            Some(Expr::InList { expr: value.clone().into(), list: elem.clone(), negated: false })
        }
        _ => Some(call("array_has", vec![array.clone(), value.clone()])),
    }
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
