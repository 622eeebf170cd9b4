//! Finds whether a query wants more of a table than the columns and fields that it names.
//!
//! A table whose columns were inferred from a sample may have others. Finding those takes a pass over its files, which
//! is made only for a query whose result they would change.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow::{self, Continue};

use arrow::datatypes::DataType;
use sqlparser::ast::*;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Coverage;

/// How a query's text uses the columns of its tables.
#[derive(Default)]
pub struct ColumnUsage {
    /// The number of `*`s that the user wrote. The parser adds one for each window function's input, which is not
    /// counted.
    stars: isize,
    /// Whether some `*` has `EXCLUDE`, `EXCEPT` or `REPLACE`.
    has_exclusions: bool,
    /// For each name in lower case, how many times its whole value is used.
    uses: HashMap<String, isize>,
    /// For each `UNNEST`, the name of the element and the name of the array.
    elements: Vec<(String, String)>,
    /// The names that are written in quotes.
    quoted: HashSet<String>,
    /// The `n` of a query that is only `SELECT * FROM table LIMIT n`.
    pub first_rows: Option<usize>,
}

/// Returns the lower-case name of an expression that is a column or a field.
fn name_of(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(name.value.to_lowercase()),
        Expr::CompoundIdentifier(parts) => Some(parts.last()?.value.to_lowercase()),
        _ => None,
    }
}

impl ColumnUsage {
    pub fn of(query: &Query) -> ColumnUsage {
        let mut usage = ColumnUsage { first_rows: first_rows(query), ..ColumnUsage::default() };
        let _ = query.visit(&mut usage);
        usage
    }

    /// Returns how much of a table the result may hold.
    pub fn coverage(&self, table: &Plan) -> Coverage {
        match self.stars {
            1.. if self.has_exclusions => Coverage::StarExcept,
            1.. => Coverage::Star,
            _ if table.columns.iter().any(|column| self.uses_row(&column.name, &column.ty)) => Coverage::Rows,
            _ => Coverage::Named,
        }
    }

    /// Returns true if a quoted name matches a column only in another letter case, so that the whole table may have a
    /// better match.
    pub fn misspells(&self, table: &Plan) -> bool {
        let is_near = |name: &String| table.columns.iter().any(|column| column.name.eq_ignore_ascii_case(name));
        self.quoted.iter().any(|name| is_near(name) && table.columns.iter().all(|column| column.name != *name))
    }

    /// Returns true if the query uses the whole of a ROW that is, or lies within, the column or field `name`.
    fn uses_row(&self, name: &str, mut ty: &DataType) -> bool {
        while let DataType::List(element) = ty {
            ty = element.data_type();
        }
        let DataType::Struct(fields) = ty else { return false };
        let name = name.to_lowercase();
        let is_used = |name: &String| self.uses.get(name).is_some_and(|uses| *uses > 0);
        is_used(&name)
            || self.elements.iter().any(|(element, array)| *array == name && is_used(element))
            || fields.iter().any(|field| self.uses_row(field.name(), field.data_type()))
    }

    fn count(&mut self, expr: &Expr, uses: isize) {
        if let Some(name) = name_of(expr) {
            *self.uses.entry(name).or_default() += uses;
        }
    }
}

impl Visitor for ColumnUsage {
    type Break = ();

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        for item in &select.projection {
            if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item {
                self.stars += 1;
                self.has_exclusions |=
                    options.opt_exclude.is_some() || options.opt_except.is_some() || options.opt_replace.is_some();
            }
        }
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        match factor {
            TableFactor::Table { name, args: Some(_), .. } => {
                self.stars -= isize::from(super::WINDOW_FUNCTIONS.contains(&&*name.to_string().to_lowercase()));
            }
            TableFactor::TableFunction { .. } => self.stars -= 1,
            TableFactor::UNNEST { alias: Some(alias), array_exprs, .. } if alias.columns.len() <= 1 => {
                let element = alias.columns.first().map_or(&alias.name, |column| &column.name).value.to_lowercase();
                self.elements.extend(array_exprs.iter().filter_map(name_of).map(|array| (element.clone(), array)));
                array_exprs.iter().for_each(|array| self.count(array, -1));
            }
            _ => {}
        }
        Continue(())
    }

    /// Each name counts as a use, which is taken back where only a part of its value is used.
    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        self.count(expr, 1);
        match expr {
            Expr::IsNull(operand) | Expr::IsNotNull(operand) => self.count(operand, -1),
            Expr::CompoundFieldAccess { root, access_chain } => {
                let fields = access_chain
                    .iter()
                    .filter_map(|access| if let AccessExpr::Dot(field) = access { Some(field) } else { None });
                [&**root].into_iter().chain(fields).rev().skip(1).for_each(|outer| self.count(outer, -1));
            }
            _ => {}
        }
        Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &Ident) -> ControlFlow<()> {
        self.quoted.extend(matches!(ident.quote_style, Some('"' | '`')).then(|| ident.value.clone()));
        Continue(())
    }
}

/// Returns `n` for `SELECT * FROM table LIMIT n`.
fn first_rows(query: &Query) -> Option<usize> {
    let Some(LimitClause::LimitOffset { limit: Some(Expr::Value(limit)), offset: None, .. }) = &query.limit_clause
    else {
        return None;
    };
    let select = query.body.as_select().filter(|_| query.with.is_none() && query.order_by.is_none())?;
    let is_plain = matches!(&select.projection[..], [SelectItem::Wildcard(_)])
        && matches!(&select.from[..], [TableWithJoins { relation: TableFactor::Table { args: None, .. }, joins }] if joins.is_empty())
        && matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        && (select.selection.is_none() && select.distinct.is_none() && select.qualify.is_none());
    limit.to_string().parse().ok().filter(|_| is_plain)
}
