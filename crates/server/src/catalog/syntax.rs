//! Small questions about a query's syntax, and nodes to put into it.

use sqlparser::ast::*;
use tailrace_common::text::postgres::{Value as Element, array};

use super::functions::Reg;
use super::pg_catalog::VECTORS;
use super::{Table, all_tables};
use crate::lexer::literal;

/// An expression that prints as `sql`.
pub fn verbatim(sql: impl Into<String>) -> Expr {
    Expr::value(Value::Placeholder(sql.into()))
}

/// An item of `FROM` that prints as `sql`.
pub fn verbatim_factor(sql: String) -> TableFactor {
    TableFactor::Table {
        name: vec![Ident::new(sql)].into(),
        alias: None,
        args: None,
        with_hints: vec![],
        version: None,
        with_ordinality: false,
        partitions: vec![],
        json_path: None,
        sample: None,
        index_hints: vec![],
    }
}

/// The last part of a name, in lower case.
pub fn base_name(name: &ObjectName) -> String {
    name.0.last().and_then(ObjectNamePart::as_ident).map_or(String::new(), |ident| ident.value.to_lowercase())
}

pub fn table_named(name: &ObjectName) -> Option<&'static Table> {
    let schema = name.0.iter().rev().nth(1).and_then(ObjectNamePart::as_ident);
    let (schema, base) = (schema.map_or("pg_catalog", |schema| &schema.value), base_name(name));
    all_tables().find(|table| table.schema.eq_ignore_ascii_case(schema) && table.name == base)
}

/// The name that PostgreSQL gives a result that has no alias.
pub fn result_name(expr: &Expr) -> Ident {
    match expr {
        Expr::Identifier(name) => name.clone(),
        Expr::CompoundIdentifier(parts) if let Some(name) = parts.last() => name.clone(),
        Expr::Function(call) => Ident::with_quote('"', base_name(&call.name)),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => result_name(expr),
        _ => Ident::with_quote('"', "?column?"),
    }
}

/// Has a result of the outermost `SELECT` print as its type does in PostgreSQL.
pub fn as_printed(item: &mut SelectItem) {
    let (expr, alias) = match item {
        SelectItem::UnnamedExpr(expr) => (&*expr, result_name(expr)),
        SelectItem::ExprWithAlias { expr, alias } => (&*expr, alias.clone()),
        _ => return,
    };
    let expr = match expr {
        Expr::Cast { data_type, .. } if Reg::named(&type_name(data_type)).is_some() => {
            Expr::Cast { kind: CastKind::Cast, expr: expr.clone().into(), data_type: DataType::Text, format: None }
        }
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) if VECTORS.contains(&&*result_name(expr).value) => {
            verbatim(format!("array_to_string({}, ' ')", expr.to_string().trim_start_matches("pg_catalog.")))
        }
        _ => return,
    };
    *item = SelectItem::ExprWithAlias { expr, alias };
}

/// The elements of `{a,b}`, as literals.
pub fn elements(array: &str) -> Option<Vec<String>> {
    let Element::List(elements) = array::parse(array)? else { return None };
    let spelt = |element: &Element| match element {
        Element::Null => Some("NULL".into()),
        Element::Text(text) => Some(literal(text)),
        Element::List(_) => None,
    };
    elements.iter().map(spelt).collect()
}

pub fn type_name(ty: &DataType) -> String {
    ty.to_string().to_lowercase().replace("pg_catalog.", "").replace('"', "")
}
