//! Binds names in expressions: columns, aliases from the select list, and the fields and elements of values.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, AccessExpr, Ident, Subscript};
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::arrays;

use super::expr::{Aliases, ClauseBinder};
use super::select::OutputSource;
use crate::syntax::has_subquery;

impl ClauseBinder<'_, '_, '_> {
    /// Returns the key of `GROUP BY` that an expression repeats, if any. Names in it mean columns, even if they are
    /// aliases too.
    pub fn as_key(&mut self, expr: &ast::Expr) -> Option<Expr> {
        let select = self.select.as_deref().filter(|select| select.has_alias_of_column && self.takes_aggregates)?;
        let is_name = matches!(expr, ast::Expr::Identifier(_));
        if self.aliases == Aliases::Never || select.keys.is_empty() || is_name || has_subquery(expr) {
            return None;
        }
        self.binder.clause(self.scope, self.description).expr(expr).ok().filter(|value| select.keys.contains(value))
    }

    /// Binds a column's name, which may have its table before it and fields after it.
    pub fn name(&mut self, parts: &[Ident]) -> Result<Expr> {
        if let [name] = parts
            && let Some(output) = self.output_named(name)?
        {
            return Ok(output);
        }
        let Some((mut entry, mut fields)) = self.scope.find(parts)? else {
            if let Some(value) = self.session_value(parts) {
                return value;
            }
            let items = self.select.iter().filter(|_| self.aliases != Aliases::Never).flat_map(|select| &select.items);
            let aliases = Vec::from_iter(items.filter(|item| item.has_alias).map(|item| &*item.entry.name));
            return Err(self.scope.undefined(parts, &aliases));
        };
        // A column that has no fields does not hide an outer table of its name.
        if fields.len() + 1 == parts.len()
            && !fields.is_empty()
            && !matches!(self.binder.definitions.columns[entry.id].ty, DataType::Struct(_))
            && let Some(outer) = self.scope.with_table(&parts[0].value.to_lowercase())
        {
            (entry, fields) = outer.find(parts)?.unwrap_or((entry, fields));
        }
        self.binder.definitions.tables.extend(entry.table.clone().map(|table| (entry.id, table)));
        fields.iter().try_fold(self.binder.definitions.column(entry.id), |row, name| self.field(row, &name.value))
    }

    /// Returns the value of the output that a name refers to in this clause, if it refers to one.
    fn output_named(&mut self, name: &Ident) -> Result<Option<Expr>> {
        let Some(select) = self.select.as_deref().filter(|_| self.aliases != Aliases::Never) else { return Ok(None) };
        let lower = name.value.to_lowercase();
        let aliased = || {
            select
                .items
                .iter()
                .enumerate()
                .filter(|(_, item)| item.has_alias && item.entry.name.to_lowercase() == lower)
        };
        let implicit =
            || select.items.iter().enumerate().find(|(_, item)| item.entry.implicit_name.as_ref() == Some(&lower));
        let column = self.scope.local(None, name);
        // An output that is a plain column or field goes by that name.
        let mut plain = select.items.iter().enumerate().filter(|(_, item)| item.entry.name.to_lowercase() == lower);
        let plain = plain.next().filter(|_| plain.next().is_none() && !matches!(column, Ok(Some(_))));
        let alias = aliased().find(|(_, item)| item.entry.name == name.value).or_else(|| aliased().next());
        let Some((index, item)) = alias.or(plain).or_else(implicit) else { return Ok(None) };
        let is_grouped = self.takes_aggregates && !(select.keys.is_empty() && select.aggregates.is_empty());
        let yields = match column {
            _ if item.has_alias && self.aliases == Aliases::First => true,
            Ok(Some(column)) => is_grouped && !select.keys.contains(&self.binder.definitions.column(column.id)),
            Ok(None) | Err(_) => true,
        };
        if !yields {
            return Ok(None);
        }
        if let Some(value) = self.results.get(index) {
            return Ok(Some(value.clone()));
        }
        // The keys of GROUP BY are bound before the select list, so the output has no value yet.
        let source = item.source;
        let aliases = std::mem::replace(&mut self.aliases, Aliases::Never);
        let value = self.source(source);
        self.aliases = aliases;
        if let (OutputSource::Written(written), Ok(value), Some(select)) = (source, &value, &mut self.select) {
            select.known.extend(value.is_volatile().then(|| (written.clone(), value.clone())));
        }
        value.map(Some)
    }

    /// Binds `row.name`. The call gets the name in lower case unless that is ambiguous, since stored outlines spell it
    /// so.
    fn field(&self, row: Expr, name: &str) -> Result<Expr> {
        let lower = name.to_lowercase();
        let has_twins = matches!(&row.ty, DataType::Struct(fields) if fields.iter().filter(|field| field.name().to_lowercase() == lower).count() > 1);
        self.call("get_field", [row, Expr::literal(if has_twins { name } else { &lower })])
    }

    /// Binds a value followed by fields, subscripts and slices, such as `t.a[1].b`.
    pub fn access(&mut self, root: &ast::Expr, mut chain: &[AccessExpr]) -> Result<Expr> {
        let mut value = match root {
            // After a name, a dot may still be the one between a table and its column.
            ast::Expr::Identifier(first) => {
                let mut parts = vec![first.clone()];
                while let [AccessExpr::Dot(ast::Expr::Identifier(next)), rest @ ..] = chain {
                    parts.push(next.clone());
                    chain = rest;
                }
                self.name(&parts)?
            }
            root => self.expr(root)?,
        };
        for step in chain {
            value = match step {
                AccessExpr::Dot(ast::Expr::Identifier(name)) => self.field(value, &name.value)?,
                AccessExpr::Dot(other) | AccessExpr::Subscript(Subscript::Index { index: other }) => {
                    let index = self.expr_like(other, &DataType::Int32)?;
                    match (&value.ty, step) {
                        (DataType::List(_), AccessExpr::Subscript(_)) | (DataType::Null, _) => self.call(
                            arrays::ELEMENT,
                            [value, if index.ty == DataType::Utf8 { index.cast(&DataType::Int64)? } else { index }],
                        )?,
                        _ if index.as_text().is_some() => self.call("get_field", [value, index])?,
                        (ty, _) => return Err(Error::query(format!("{} has no element {other}", types::name(ty)))),
                    }
                }
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
                    let mut args = vec![value];
                    for (bound, default) in [(lower_bound, 1), (upper_bound, i32::MAX), (stride, 1)] {
                        args.push(
                            bound
                                .as_ref()
                                .map_or(Ok(Expr::literal(default)), |bound| self.expr_like(bound, &DataType::Int32))?,
                        );
                    }
                    self.call(arrays::SLICE, args)?
                }
            };
        }
        Ok(value)
    }
}
