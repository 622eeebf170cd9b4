//! Binds `FROM`: tables, subqueries, `UNNEST` and joins.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, Ident, TableAlias, TableFactor, TableWithJoins};
use tailrace_common::error::counted;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{Operator, Pairing};

use super::join::version_time;
use super::scope::{Visibility, anchor};
use super::{Binder, BoundRelation, Scope, ScopeColumn, refuse};
use crate::syntax::{TableName, VERSIONED_SUBQUERY};

/// The scopes that an item of `FROM` may name columns in.
#[derive(Clone, Copy)]
pub(super) struct FromScopes<'a> {
    /// The scope of the queries around this one.
    pub outer: Option<&'a Scope<'a>>,
    /// The items to the left, in front of the outer scope. Only `LATERAL` and `UNNEST` see those items.
    pub lateral: Option<&'a Scope<'a>>,
}

impl Binder<'_> {
    /// Makes a scope of some columns, inside the scope `outer`.
    pub fn scope<'s>(&self, entries: Vec<ScopeColumn>, outer: Option<&'s Scope<'s>>) -> Scope<'s> {
        Scope::new(entries, outer, self.revision)
    }

    pub(super) fn from(&mut self, items: &[TableWithJoins], outer: Option<&Scope>) -> Result<BoundRelation> {
        let Some((first, others)) = items.split_first() else { return self.single_row() };
        let mut left = self.joins(first, FromScopes { outer, lateral: outer })?;
        for item in others {
            let lateral = self.scope(left.entries.clone(), outer);
            let right = self.joins(item, FromScopes { outer, lateral: Some(&lateral) })?;
            left = self.pair(left, right, JoinKind::Inner, Pairing::All, vec![])?;
        }
        Ok(left)
    }

    fn joins(&mut self, item: &TableWithJoins, scopes: FromScopes) -> Result<BoundRelation> {
        let TableWithJoins { relation, joins } = item;
        let first = self.factor(relation, scopes)?;
        joins.iter().try_fold(first, |left, join| self.join(left, join, scopes))
    }

    /// Binds an item of `FROM` that is not the right side of a join.
    pub(super) fn factor(&mut self, factor: &TableFactor, scopes: FromScopes) -> Result<BoundRelation> {
        if version_time(factor).is_some() {
            let error = Error::query("FOR SYSTEM_TIME AS OF must follow the right side of a JOIN");
            return Err(error.hint("write a JOIN b FOR SYSTEM_TIME AS OF a.ts ON a.k = b.k").near("system_time"));
        }
        self.all_versions(factor, scopes)
    }

    /// Binds an item of `FROM`, and leaves any `FOR SYSTEM_TIME AS OF` to the caller.
    pub(super) fn all_versions(&mut self, factor: &TableFactor, scopes: FromScopes) -> Result<BoundRelation> {
        let (rows, alias) = match factor {
            TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                sample,
                index_hints,
            } => {
                refuse([
                    (sample.is_some(), "TABLESAMPLE"),
                    (!partitions.is_empty(), "PARTITION after a table"),
                    (*with_ordinality, "WITH ORDINALITY"),
                    (!with_hints.is_empty() || !index_hints.is_empty(), "a hint after a table"),
                    (version.is_some() && version_time(factor).is_none(), "a version of a table"),
                    (json_path.is_some(), "a path after a table"),
                ])?;
                let rows = match args {
                    None => self.named_table(name)?,
                    Some(ast::TableFunctionArgs { args, settings }) => {
                        refuse([(settings.is_some(), "SETTINGS in a call")])?;
                        return self.call_in_from(name, args, alias.as_ref(), scopes);
                    }
                };
                (rows, alias)
            }
            TableFactor::TableFunction { expr, alias } => match super::call::plain_call(expr) {
                Some((name, args)) => (self.table_function(name, args, scopes)?, alias),
                None => return Err(Error::query("TABLE(...) takes a call of a window function").near("table")),
            },
            TableFactor::Derived { lateral, subquery, alias, sample } => {
                refuse([(sample.is_some(), "TABLESAMPLE")])?;
                (self.query(subquery, if *lateral { scopes.lateral } else { scopes.outer })?, alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => (self.joins(table_with_joins, scopes)?, alias),
            TableFactor::UNNEST { alias, array_exprs, with_offset, with_offset_alias: _, with_ordinality } => {
                refuse([(*with_offset, "WITH OFFSET"), (*with_ordinality, "WITH ORDINALITY")])?;
                let [list] = &array_exprs[..] else {
                    return Err(Error::unsupported("UNNEST of several arrays in FROM").near("unnest"));
                };
                return self.unnest_in_from("unnest", &[list], alias.as_ref(), scopes);
            }
            // A function sees the items to its left with or without LATERAL.
            TableFactor::Function { lateral: _, name, args, with_ordinality, alias } => {
                refuse([(*with_ordinality, "WITH ORDINALITY")])?;
                return self.call_in_from(name, args, alias.as_ref(), scopes);
            }
            TableFactor::Pivot { .. } => return Err(Error::unsupported("PIVOT").near("pivot")),
            TableFactor::Unpivot { .. } | TableFactor::UnpivotExpr { .. } => {
                return Err(Error::unsupported("UNPIVOT").near("unpivot"));
            }
            TableFactor::MatchRecognize { .. } => {
                return Err(Error::unsupported("MATCH_RECOGNIZE").near("match_recognize"));
            }
            TableFactor::JsonTable { .. } | TableFactor::OpenJsonTable { .. } => {
                return Err(Error::unsupported("JSON as a table"));
            }
            TableFactor::XmlTable { .. } => return Err(Error::unsupported("XMLTABLE").near("xmltable")),
            TableFactor::SemanticView { .. } => return Err(Error::unsupported("SEMANTIC_VIEW").near("semantic_view")),
        };
        self.named(rows, alias.as_ref())
    }

    /// Gives an item of `FROM` its alias, if it has one, and the column that `count(t.*)` may need.
    fn named(&mut self, rows: BoundRelation, alias: Option<&TableAlias>) -> Result<BoundRelation> {
        let rows = match alias {
            Some(alias) => self.aliased(rows, alias)?,
            None => rows,
        };
        Ok(self.with_row_marker(rows))
    }

    /// Binds a call that is an item of `FROM`.
    fn call_in_from(
        &mut self,
        name: &ast::ObjectName,
        args: &[ast::FunctionArg],
        alias: Option<&TableAlias>,
        scopes: FromScopes,
    ) -> Result<BoundRelation> {
        let function = super::call::function_name(name);
        let plain_args = args.iter().map(super::call::plain_argument).collect::<Option<Vec<_>>>();
        let rows = match (&*function, plain_args.as_deref()) {
            ("generate_series", Some(args)) | ("unnest", Some(args @ [_])) => {
                return self.unnest_in_from(&function, args, alias, scopes);
            }
            (VERSIONED_SUBQUERY, Some([ast::Expr::Subquery(query)])) => self.query(query, scopes.outer)?,
            (VERSIONED_SUBQUERY, _) => {
                return Err(Error::query("FOR SYSTEM_TIME AS OF must follow a table or a subquery").near("system_time"));
            }
            (_, Some([])) if self.system.is_some_and(|system| system.has_table(&function)) => self.named_table(name)?,
            _ => self.table_function(name, args, scopes)?,
        };
        self.named(rows, alias)
    }

    /// Binds a `WITH` query, a table, a view or a path. Its columns are qualified by the last part of its name, or by
    /// its file's stem.
    fn named_table(&mut self, written: &ast::ObjectName) -> Result<BoundRelation> {
        let name = TableName::of(written);
        let is_named = |cte: &str| written.0.len() == 1 && matches!(&name, TableName::Named(name) if name == cte);
        let cte = self.ctes.iter().rposition(|cte| is_named(&cte.name));
        let mut rows = match cte {
            Some(index) => {
                let cte = &self.ctes[index];
                let relation = cte.relation.clone();
                let mut entries = cte.entries.clone();
                for entry in &mut entries {
                    let system_type = self.system_types.get(&entry.id).copied();
                    entry.id = self.definitions.add(&entry.name, self.definitions.columns[entry.id].ty.clone());
                    self.system_types.extend(system_type.map(|ty| (entry.id, ty)));
                }
                self.bound(Operator::Shared(relation), entries)
            }
            None if let TableName::Named(name) = &name
                && let Some(rows) = self.system_table(name)? =>
            {
                rows
            }
            None => {
                let missing = || {
                    Error::query(format!("table \"{written}\" does not exist")).coded("42P01").near(written.to_string())
                };
                self.table(self.tables.get(&name).ok_or_else(missing)?.clone())
            }
        };
        let stem = match &name {
            TableName::Named(name) => name.rsplit('.').next(),
            TableName::Path(path) => path.rsplit('/').next().and_then(|file| file.split('.').next()),
        };
        rows.entries.iter_mut().for_each(|entry| entry.table = stem.map(str::to_lowercase));
        Ok(rows)
    }

    /// Gives a table its alias, and its first columns their new names.
    pub(super) fn aliased(&mut self, mut rows: BoundRelation, alias: &TableAlias) -> Result<BoundRelation> {
        let (name, columns) = check_alias(alias)?;
        let count = rows.entries.len();
        rows.entries.retain(|entry| matches!(entry.visibility, Visibility::Any | Visibility::Star));
        if columns.len() > rows.entries.len() {
            let given = counted(columns.len() as u64, "column");
            let has = rows.entries.len();
            return Err(Error::query(format!("\"{}\" names {given}, but its table has {has}", name.value))
                .anchored(anchor(name)));
        }
        rows.entries.iter_mut().for_each(|entry| entry.table = Some(name.value.to_lowercase()));
        for (entry, column) in rows.entries.iter_mut().zip(columns) {
            *entry = ScopeColumn::new(Some(&name.value), &column.name.value, entry.id);
            self.definitions.columns[entry.id].name.clone_from(&entry.name);
        }
        rows.entries.iter_mut().zip(0..).for_each(|(entry, rank)| entry.rank = Some(rank));
        Ok(if columns.is_empty() && count == rows.entries.len() {
            rows
        } else {
            self.keep(rows.relation, rows.entries)
        })
    }

    /// Adds the column that `count(t.*)` counts, if the statement has that for this table.
    fn with_row_marker(&mut self, rows: BoundRelation) -> BoundRelation {
        let is_marked = rows.entries.iter().any(|entry| entry.visibility == Visibility::RowMarker);
        let table = rows.entries.first().and_then(|entry| entry.table.clone());
        let needs_marker = !is_marked && self.revision.marks_counted_rows();
        let Some(table) = table.filter(|table| needs_marker && self.counted.contains(table)) else { return rows };
        let kept = rows.entries.iter().map(|entry| (entry.name.clone(), self.definitions.column(entry.id)));
        let outputs = kept.chain([(table.clone(), Expr::literal(true))]).collect();
        let marker =
            ScopeColumn { visibility: Visibility::RowMarker, ..self.entry(Some(&table), &table, DataType::Boolean) };
        self.bound(Operator::Project(rows.relation.into(), outputs), [rows.entries, vec![marker]].concat())
    }

    /// Binds `UNNEST` or `generate_series` in `FROM`. If the alias lists several names, an array of ROWs gives a column
    /// for each field.
    fn unnest_in_from(
        &mut self,
        function: &str,
        args: &[&ast::Expr],
        alias: Option<&TableAlias>,
        scopes: FromScopes,
    ) -> Result<BoundRelation> {
        let scope = self.scope(vec![], scopes.lateral);
        let mut clause = self.clause(&scope, "in FROM");
        let list = if function == "unnest" {
            clause.array(args[0])?
        } else {
            clause.call_of(function, args.iter().copied())?
        };
        alias.map(check_alias).transpose()?;
        let (table, names) = alias.map_or((function, &[][..]), |alias| (&alias.name.value, &alias.columns));
        let columns = match element_type(&list)? {
            DataType::Struct(fields) if names.len() > 1 => {
                Vec::from_iter(fields.iter().map(|field| (field.name().clone(), field.data_type().clone())))
            }
            element => vec![(table.into(), element)],
        };
        if names.len() > columns.len() {
            let given = counted(names.len() as u64, "column");
            let has = columns.len();
            return Err(Error::query(format!("\"{table}\" names {given}, but its array gives {has}")).near(table));
        }
        let entry = |(index, (default, ty)): (usize, (String, _))| {
            self.entry(Some(table), names.get(index).map_or(&default, |name| &name.name.value), ty)
        };
        let entries = columns.into_iter().enumerate().map(entry).collect();
        Ok(self.bound(Operator::Unnest { list, spreads: names.len() > 1 }, entries))
    }
}

/// Returns the name and the columns of an alias, and refuses its other clauses.
fn check_alias(alias: &TableAlias) -> Result<(&Ident, &[ast::TableAliasColumnDef])> {
    let TableAlias { explicit: _, name, columns, at } = alias;
    let has_type = |ast::TableAliasColumnDef { name: _, data_type }: &_| data_type.is_some();
    refuse([(at.is_some(), "AT after an alias"), (columns.iter().any(has_type), "a type in an alias")])?;
    Ok((name, columns))
}

/// Returns the type of the elements of `UNNEST`'s argument, which must be an array.
pub(super) fn element_type(list: &Expr) -> Result<DataType> {
    match &list.ty {
        DataType::List(element) => Ok(element.data_type().clone()),
        other => Err(Error::query(format!("UNNEST takes an ARRAY, not {}", types::name(other))).near("unnest")),
    }
}
