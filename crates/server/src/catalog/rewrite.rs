//! Rewrites what only PostgreSQL can say in a query of its catalog.
//!
//! The query goes to the engine as text, so a rewritten expression is kept as its text, in a node
//! that prints as it is. Expressions are rewritten from the leaves up.

use std::ops::ControlFlow::{self, Break, Continue};

use sqlparser::ast::*;
use tailrace::door::Parameter;
use tailrace_common::types;

use super::Table;
use super::empty::{fold, is_empty};
use super::functions::{self, Argument, Reg};
use super::snapshot::Snapshot;
use super::syntax::{as_printed, base_name, elements, result_name, table_named, type_name, verbatim, verbatim_factor};
use crate::error::{ClientError, Result, code};
use crate::lexer::{literal, quoted_name};
use crate::values;

/// Calls that repeat their arguments could otherwise grow without bound as they nest.
const MAX_EXPRESSION_BYTES: usize = 1 << 20;
/// The column that counts through the arrays that a `SELECT` spreads over rows.
const POSITION: &str = "\"array position\"";

/// Returns the tables that the query reads.
pub fn rewrite(query: &mut Query, snapshot: &Snapshot, parameters: &[Parameter]) -> Result<Vec<&'static Table>> {
    let mut rewriter = Rewriter { snapshot, parameters, tables: vec![], spread: vec![] };
    if let SetExpr::Select(select) = query.body.as_mut() {
        select.projection.iter_mut().for_each(as_printed);
    }
    VisitMut::visit(query, &mut rewriter).break_value().map_or(Ok(rewriter.tables), Err)
}

struct Rewriter<'a> {
    snapshot: &'a Snapshot<'a>,
    parameters: &'a [Parameter],
    tables: Vec<&'static Table>,
    /// For each `SELECT` that is being visited, the first array that it spreads.
    spread: Vec<Option<String>>,
}

impl VisitorMut for Rewriter<'_> {
    type Break = ClientError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<ClientError> {
        query.order_by.take_if(|_| is_empty(&query.body));
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<ClientError> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && !matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
            {
                *item = SelectItem::ExprWithAlias { alias: result_name(expr), expr: expr.clone() };
            }
        }
        fold(select);
        self.spread.push(None);
        Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<ClientError> {
        if let Some(array) = self.spread.pop().flatten() {
            let positions = format!("UNNEST(range(1, cardinality{array} + 1)) AS positions({POSITION})");
            select.from.push(TableWithJoins { relation: verbatim_factor(positions), joins: vec![] });
        }
        Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<ClientError> {
        let TableFactor::Table { name, alias, args, .. } = factor else { return Continue(()) };
        if let Some(table) = table_named(name) {
            *name = vec![Ident::new(table.schema), Ident::new(table.name)].into();
            alias.get_or_insert(TableAlias { explicit: true, name: Ident::new(table.name), columns: vec![], at: None });
            *args = None;
            if !self.tables.iter().any(|known| known.name == table.name) {
                self.tables.push(table);
            }
        } else if let Some(call) = args {
            let (function, args) =
                (base_name(name), call.args.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
            let array = match function.as_str() {
                "generate_series" => format!("generate_series({args})"),
                "unnest" => args,
                _ => return Continue(()),
            };
            let table = alias.as_ref().map_or(function, |alias| alias.name.to_string());
            let column =
                alias.iter().flat_map(|alias| &alias.columns).next().map_or(table.clone(), ToString::to_string);
            *factor = verbatim_factor(format!("UNNEST({array}) AS {table}({column})"));
        }
        Continue(())
    }

    /// What must be seen before its parts are rewritten.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<ClientError> {
        match expr {
            Expr::Subquery(query) if is_empty(&query.body) => *expr = verbatim("NULL"),
            Expr::Exists { subquery, negated } | Expr::InSubquery { subquery, negated, .. }
                if is_empty(&subquery.body) =>
            {
                *expr = verbatim(negated.to_string());
            }
            Expr::Function(Function { args: FunctionArguments::Subquery(query), .. }) if is_empty(&query.body) => {
                *expr = verbatim("CAST([] AS ARRAY<TEXT>)");
            }
            Expr::Cast { expr: inner, data_type, .. }
                if let Expr::Cast { data_type: inner_type, .. } = &**inner
                    && let Some(reg) = Reg::named(&type_name(inner_type))
                    && ["text", "name", "varchar"].contains(&&*type_name(data_type)) =>
            {
                VisitMut::visit(inner, self)?;
                *expr = verbatim(reg.name(&self.argument(inner), self.snapshot));
            }
            _ => {}
        }
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<ClientError> {
        match self.replacement(expr) {
            Ok(None) => {}
            Ok(Some(sql)) if sql.len() <= MAX_EXPRESSION_BYTES => *expr = verbatim(sql),
            Ok(Some(_)) => return Break(ClientError::new(code::LIMIT, "the query of the catalog is too large")),
            Err(error) => return Break(error),
        }
        Continue(())
    }

    /// The parser's own printing guesses whether a quote is already doubled, so quotes are written here.
    fn pre_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<ClientError> {
        if let Some(text) = value.value.clone().into_string()
            && !matches!(value.value, Value::HexStringLiteral(_) | Value::SingleQuotedByteStringLiteral(_))
        {
            value.value =
                if text.contains('\'') { Value::Placeholder(literal(&text)) } else { Value::SingleQuotedString(text) };
        }
        Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> ControlFlow<ClientError> {
        match ident.quote_style {
            Some('"') if ident.value.contains('"') => *ident = Ident::new(quoted_name(&ident.value)),
            Some('\'') => *ident = Ident::new(literal(&ident.value)),
            _ => {}
        }
        Continue(())
    }
}

impl Rewriter<'_> {
    fn replacement(&mut self, expr: &mut Expr) -> Result<Option<String>> {
        match expr {
            Expr::CompoundIdentifier(parts) if parts.len() == 3 => {
                let is_schema = |schema: &str| parts[0].value.eq_ignore_ascii_case(schema);
                parts.drain(..usize::from(is_schema("pg_catalog") || is_schema("information_schema")));
            }
            Expr::Identifier(name)
                if ["current_schema", "current_role"].contains(&&*name.to_string().to_lowercase()) =>
            {
                return functions::call(&name.value.to_lowercase(), &[], self.snapshot);
            }
            Expr::Collate { expr: inner, .. } => *expr = (**inner).clone(),
            Expr::BinaryOp { op, .. } => {
                if let BinaryOperator::PGCustomBinaryOperator(parts) = op {
                    *op = BinaryOperator::Custom(parts.pop().unwrap_or_default());
                }
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => return Ok(self.membership(left, right)),
            Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => {
                return Ok(self.membership(left, right).map(|test| format!("(NOT {test})")));
            }
            Expr::Cast { expr: inner, data_type, .. } => return self.cast(&self.argument(inner), data_type),
            Expr::Function(call) => return self.call(call),
            _ => {}
        }
        Ok(None)
    }

    fn argument(&self, expr: &Expr) -> Argument {
        Argument { sql: format!("({expr})"), constant: self.constant(expr) }
    }

    fn constant(&self, expr: &Expr) -> Option<String> {
        match expr {
            Expr::Nested(inner)
            | Expr::Cast { expr: inner, data_type: DataType::Text | DataType::Varchar(None), .. } => {
                self.constant(inner)
            }
            Expr::Value(value) => match &value.value {
                Value::SingleQuotedString(text) | Value::Number(text, _) => Some(text.clone()),
                Value::Placeholder(text) if let Some(quoted) = text.strip_prefix('\'') => {
                    Some(quoted.strip_suffix('\'')?.replace("''", "'"))
                }
                Value::Placeholder(name) => {
                    self.parameters.get(name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?)?.text.clone()
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// `value = ANY(array)`. The engine takes a subquery there as it is.
    fn membership(&self, value: &Expr, array: &Expr) -> Option<String> {
        let items: Vec<String> = match array {
            Expr::Subquery(_) => return None,
            Expr::Array(array) => array.elem.iter().map(Expr::to_string).collect(),
            _ if let Some(items) = self.constant(array).as_deref().and_then(elements) => items,
            _ => return Some(format!("({value} = ANY({array}))")),
        };
        Some(if items.is_empty() { "false".into() } else { format!("({value} IN ({}))", items.join(", ")) })
    }

    /// A cast to a type that the engine knows by another name, or not at all.
    fn cast(&self, value: &Argument, ty: &DataType) -> Result<Option<String>> {
        let name = type_name(ty);
        if let Some(reg) = Reg::named(&name) {
            return reg.cast(value, self.snapshot).map(Some);
        }
        let ours = match ty {
            _ if name == "regproc" => Some("TEXT".into()),
            DataType::Custom(..) | DataType::Array(_) => {
                values::named(&name).and_then(values::type_of).map(|ty| types::name(&ty))
            }
            _ => None,
        };
        let items = value.constant.as_deref().filter(|_| name.ends_with("[]")).and_then(elements);
        let value = items.map_or(value.sql.clone(), |items| format!("[{}]", items.join(", ")));
        Ok(ours.map(|ty| format!("CAST({value} AS {ty})")))
    }

    fn call(&mut self, call: &mut Function) -> Result<Option<String>> {
        let name = base_name(&call.name);
        call.name.0.drain(..call.name.0.len().saturating_sub(1));
        let argument = |arg: &FunctionArg| match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(self.argument(expr)),
            _ => None,
        };
        let args: Option<Vec<Argument>> = match &call.args {
            FunctionArguments::None => Some(vec![]),
            FunctionArguments::List(list) => list.args.iter().map(argument).collect(),
            FunctionArguments::Subquery(query) => {
                return Ok((name == "array").then(|| format!("(SELECT array_agg(item) FROM ({query}) AS items(item))")));
            }
        };
        let Some(args) = args else { return Ok(None) };
        // Functions that give a row for each element of an array. In one SELECT, they step together.
        let (array, sql) = match (name.as_str(), &args[..]) {
            ("unnest", [array]) => (array, format!("{}[{POSITION}]", array.sql)),
            ("generate_subscripts", [array, _]) => (array, POSITION.into()),
            ("_pg_expandarray", [array]) => {
                (array, format!("named_struct('x', {}[{POSITION}], 'n', {POSITION})", array.sql))
            }
            _ => return functions::call(&name, &args, self.snapshot),
        };
        let Some(first) = self.spread.last_mut() else { return Ok(None) };
        first.get_or_insert_with(|| array.sql.clone());
        Ok(Some(sql))
    }
}
