//! Questions about `sqlparser`'s tree that can be answered before any name is resolved, and ways to build such a tree.

pub mod coverage;
pub mod mentions;
mod table_name;
pub mod types;

use std::ops::ControlFlow;

use sqlparser::ast;
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

pub use self::table_name::TableName;

/// The table functions that take a table as their first argument.
pub const WINDOW_FUNCTIONS: [&str; 5] = ["tumble", "hop", "cumulate", "session", "count_window"];

/// The first character of each name that the planner invents, which keeps those apart from users' names.
pub const INTERNAL_PREFIX: char = '\u{1}';

/// The name of the table whose one argument is a subquery with `FOR SYSTEM_TIME AS OF`. In the parser's tree, only a
/// named table can have that clause.
pub const VERSIONED_SUBQUERY: &str = "\u{1}versioned";

/// The start of the alias of each new value in the query of an `UPDATE`.
pub const ASSIGNED_VALUE: &str = "\u{1}value";

/// The most parameters of a statement, as in PostgreSQL.
const MAX_PARAMETERS: usize = 65_535;

/// Builds the query `SELECT * FROM name`.
pub fn select_all_from(name: Vec<ast::Ident>) -> Box<ast::Query> {
    let parsed =
        Parser::new(&GenericDialect).try_with_sql("SELECT * FROM t").and_then(|mut parser| parser.parse_query());
    let mut query = parsed.expect("the text is a query");
    let _ = ast::visit_relations_mut(&mut query, |table| {
        *table = name.clone().into();
        ControlFlow::<()>::Continue(())
    });
    query
}

/// Returns the body of a query that has no other clause.
pub fn bare_body(query: &ast::Query) -> Option<&ast::SetExpr> {
    match query {
        ast::Query {
            with: None,
            body,
            order_by: None,
            limit_clause: None,
            fetch: None,
            locks,
            for_clause: None,
            settings: None,
            format_clause: None,
            pipe_operators,
        } if locks.is_empty() && pipe_operators.is_empty() => Some(body),
        _ => None,
    }
}

/// Returns true if an expression makes one value of a subquery's rows, as `EXISTS (...)` and `x IN (...)` do.
pub fn is_subquery(expr: &ast::Expr) -> bool {
    use ast::Expr::*;
    match expr {
        Subquery(_) | Exists { .. } | InSubquery { .. } => true,
        Function(ast::Function { args, .. }) => matches!(args, ast::FunctionArguments::Subquery(_)),
        AnyOp { right, .. } | AllOp { right, .. } | Nested(right) => is_subquery(right),
        _ => false,
    }
}

/// Returns true if any expression in `syntax` has a subquery.
pub fn has_subquery(syntax: &impl ast::Visit) -> bool {
    let find = |expr: &ast::Expr| if is_subquery(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    ast::visit_expressions(syntax, find).is_break()
}

/// Returns the index of the parameter that a placeholder names, such as 0 for `$1`.
pub fn parameter_position(placeholder: &str) -> Option<usize> {
    placeholder.strip_prefix('$')?.parse::<usize>().ok().filter(|number| *number <= MAX_PARAMETERS)?.checked_sub(1)
}

/// Returns the index of the parameter that an expression is, if it is one.
pub fn as_parameter(expr: &ast::Expr) -> Option<usize> {
    match expr {
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), span: _ }) => {
            parameter_position(name)
        }
        ast::Expr::Nested(inner) => as_parameter(inner),
        _ => None,
    }
}
