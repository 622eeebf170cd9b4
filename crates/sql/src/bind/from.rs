//! Binds `FROM`: tables, subqueries, `UNNEST` and joins.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use sqlparser::ast::{self, Ident, JoinConstraint, JoinOperator, TableAlias, TableFactor, TableWithJoins};
use tailrace_common::error::counted;
use tailrace_common::{Error, Result, types};
use tailrace_expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{Join, Operator, Pairing};

use super::scope::{Visibility, anchor};
use super::{Binder, BoundRelation, Scope, ScopeColumn, refuse};
use crate::syntax::{ASOF, TableName, VERSION};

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

    pub(super) fn factor(&mut self, factor: &TableFactor, scopes: FromScopes) -> Result<BoundRelation> {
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
                    (version.is_some(), "a version of a table"),
                    (json_path.is_some(), "a path after a table"),
                ])?;
                let rows = match args {
                    None => self.named_table(name)?,
                    Some(ast::TableFunctionArgs { args, settings }) => {
                        refuse([(settings.is_some(), "SETTINGS in a call")])?;
                        let function = super::call::function_name(name);
                        match args.iter().map(super::call::plain_argument).collect::<Option<Vec<_>>>() {
                            Some(args)
                                if function == "generate_series" || (function == "unnest" && args.len() == 1) =>
                            {
                                return self.unnest_in_from(&function, &args, alias.as_ref(), scopes);
                            }
                            _ if args.is_empty() && self.system.is_some_and(|system| system.has_table(&function)) => {
                                self.named_table(name)?
                            }
                            _ => self.table_function(name, args, scopes)?,
                        }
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
                let ([list], false) = (&array_exprs[..], *with_offset || *with_ordinality) else {
                    return Err(Error::unsupported("UNNEST of several arrays, or with positions").near("unnest"));
                };
                return self.unnest_in_from("unnest", &[list], alias.as_ref(), scopes);
            }
            TableFactor::Function { name, .. } => {
                return Err(Error::unsupported(format!("LATERAL {name}"))
                    .hint("use UNNEST, or a LATERAL subquery")
                    .near("lateral"));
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
        let rows = match alias {
            Some(alias) => self.aliased(rows, alias)?,
            None => rows,
        };
        Ok(self.with_row_marker(rows))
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
        let TableAlias { explicit: _, name, columns, at } = alias;
        refuse([
            (at.is_some(), "AT after an alias"),
            (columns.iter().any(|column| column.data_type.is_some()), "a type in an alias"),
        ])?;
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
        let Some(table) = table.filter(|table| !is_marked && self.counted.contains(table)) else { return rows };
        let kept = rows.entries.iter().map(|entry| (entry.name.clone(), self.definitions.column(entry.id)));
        let outputs = kept.chain([(table.clone(), Expr::literal(true))]).collect();
        let marker =
            ScopeColumn { visibility: Visibility::RowMarker, ..self.entry(Some(&table), &table, DataType::Boolean) };
        self.bound(Operator::Project(rows.relation.into(), outputs), [rows.entries, vec![marker]].concat())
    }

    /// Binds `UNNEST` or `generate_series` in `FROM`. If the alias lists several names, an array of ROWs gives a column for
    /// each field.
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

    fn join(&mut self, left: BoundRelation, join: &ast::Join, scopes: FromScopes) -> Result<BoundRelation> {
        use JoinOperator::*;
        let ast::Join { relation, global, join_operator } = join;
        refuse([(*global, "GLOBAL JOIN")])?;
        let (kind, is_swapped, constraint) = match join_operator {
            Join(on) | Inner(on) | CrossJoin(on) => (JoinKind::Inner, false, on),
            Left(on) | LeftOuter(on) => (JoinKind::Left, false, on),
            Right(on) | RightOuter(on) => (JoinKind::Right, false, on),
            FullOuter(on) => (JoinKind::Full, false, on),
            Semi(on) | LeftSemi(on) => (JoinKind::Semi, false, on),
            Anti(on) | LeftAnti(on) => (JoinKind::Anti, false, on),
            RightSemi(on) => (JoinKind::Semi, true, on),
            RightAnti(on) => (JoinKind::Anti, true, on),
            CrossApply | OuterApply => return Err(Error::unsupported("APPLY").hint("use LATERAL").near("apply")),
            ArrayJoin | LeftArrayJoin | InnerArrayJoin => {
                return Err(Error::unsupported("ARRAY JOIN").hint("use UNNEST").near("join"));
            }
            StraightJoin(_) => return Err(Error::unsupported("STRAIGHT_JOIN").near("straight_join")),
            AsOf { match_condition: _, constraint: _ } => {
                return Err(Error::query("an ASOF join needs ON or USING").near("asof"));
            }
        };
        let lateral = self.scope(left.entries.clone(), scopes.lateral);
        let right = self.factor(relation, FromScopes { lateral: Some(&lateral), ..scopes })?;
        let (left, right) = if is_swapped { (right, left) } else { (left, right) };
        if (kind.keeps(1) || is_swapped)
            && [&left, &right]
                .iter()
                .any(|side| lateral.entries.iter().any(|entry| side.relation.free.contains(&entry.id)))
        {
            return Err(
                Error::query("a LATERAL subquery cannot be the right side of a RIGHT or FULL join").near("lateral")
            );
        }
        let shared = match constraint {
            JoinConstraint::None if kind == JoinKind::Inner => {
                return self.pair(left, right, kind, Pairing::All, vec![]);
            }
            JoinConstraint::None => return Err(Error::query("this join needs ON or USING").near("join")),
            JoinConstraint::On(condition) => {
                let scope = self.scope([&left.entries[..], &right.entries].concat(), scopes.outer);
                let (pairing, conditions) = self.on(condition, &scope)?;
                return self.pair(left, right, kind, pairing, conditions);
            }
            JoinConstraint::Using(names) => {
                let name = |name: &ast::ObjectName| name.0.last()?.as_ident().filter(|_| name.0.len() == 1).cloned();
                names
                    .iter()
                    .map(name)
                    .collect::<Option<_>>()
                    .ok_or_else(|| Error::query("USING takes plain names").near("using"))?
            }
            JoinConstraint::Natural => {
                let names = |side: &BoundRelation| {
                    Vec::from_iter(
                        side.entries
                            .iter()
                            .filter(|entry| entry.visibility == Visibility::Any)
                            .map(|entry| entry.name.clone()),
                    )
                };
                let mut theirs = HashSet::<String>::from_iter(names(&right).iter().map(|name| name.to_lowercase()));
                names(&left).into_iter().filter(|name| theirs.remove(&name.to_lowercase())).map(Ident::new).collect()
            }
        };
        let written = [&left.entries[..], &right.entries].concat();
        let joined = self.using(left, right, kind, shared)?;
        Ok(self.order_shared_columns(joined, &written, *constraint == JoinConstraint::Natural))
    }

    /// The terms of `ON`. The first may be the mark that `tokens` leaves of `ASOF` or `FOR SYSTEM_TIME AS OF`.
    fn on(&mut self, condition: &ast::Expr, scope: &Scope) -> Result<(Pairing, Vec<Expr>)> {
        let (mut first, mut terms) = (condition, vec![]);
        while let ast::Expr::BinaryOp { left, op: ast::BinaryOperator::And, right } = first {
            terms.push(&**right);
            first = left;
        }
        let mut clause = self.clause(scope, "in the condition of a join");
        let pairing = match super::call::plain_call(first).map(|(name, args)| (super::call::function_name(name), args))
        {
            Some((name, [])) if name == ASOF => Pairing::Nearest,
            Some((name, [ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(time))])) if name == VERSION => {
                Pairing::Version(clause.expr(time)?)
            }
            _ => {
                terms.push(first);
                Pairing::All
            }
        };
        let conditions = terms.into_iter().rev().map(|term| clause.condition(term)).collect::<Result<Vec<_>>>()?;
        Ok((pairing, conditions.into_iter().flat_map(Expr::conjuncts).collect()))
    }

    /// Makes the join of two bound sides, unless a table's name and a column's name occur on both.
    pub(super) fn pair(
        &self,
        left: BoundRelation,
        right: BoundRelation,
        kind: JoinKind,
        pairing: Pairing,
        conditions: Vec<Expr>,
    ) -> Result<BoundRelation> {
        let key = |entry: &ScopeColumn| Some((entry.table.clone()?, entry.name.to_lowercase()));
        let theirs = HashSet::<_>::from_iter(right.entries.iter().filter_map(key));
        if let Some((table, _)) = left.entries.iter().filter_map(key).find(|key| theirs.contains(key)) {
            let error = Error::query(format!("there are two tables \"{table}\"")).coded("42712");
            return Err(error.hint("give one of them another name with AS").near(table));
        }
        let entries = if kind.pairs() { [left.entries, right.entries].concat() } else { left.entries };
        let join = Join { left: left.relation, right: right.relation, kind, pairing, conditions };
        Ok(self.bound(Operator::Join(join.into()), entries))
    }

    /// Binds a join on the columns that both sides have under `names`. The result has each of those once and first,
    /// taken from the side that keeps its rows, or from either in a full join. Each side's column can still be named
    /// with its table.
    fn using(
        &mut self,
        left: BoundRelation,
        right: BoundRelation,
        kind: JoinKind,
        mut names: Vec<Ident>,
    ) -> Result<BoundRelation> {
        let is_asof = names.first().is_some_and(|name| name.value == ASOF);
        names.drain(..usize::from(is_asof));
        let scopes = [&left, &right].map(|side| self.scope(side.entries.clone(), None));
        let mut pairs = Vec::<[ScopeColumn; 2]>::new();
        let mut conditions = vec![];
        for (index, name) in names.iter().enumerate() {
            let [a, b] = scopes.each_ref().map(|scope| {
                scope.local(None, name)?.cloned().ok_or_else(|| scope.undefined(std::slice::from_ref(name), &[]))
            });
            let [a, b] = pairs.push_mut([a?, b?]).each_ref().map(|entry| self.definitions.column(entry.id));
            // As in DuckDB, the last column of an ASOF join is its time.
            let op = if is_asof && index + 1 == names.len() { Op::GreaterOrEqual } else { Op::Equal };
            conditions.push(Expr::binary(op, a, b).map_err(|error| error.anchored(anchor(name)))?);
            if pairs[..index].iter().any(|[earlier, _]| earlier.id == pairs[index][0].id) {
                return Err(Error::query(format!("USING names \"{}\" twice", name.value)).anchored(anchor(name)));
            }
        }
        let joined = self.pair(left, right, kind, if is_asof { Pairing::Nearest } else { Pairing::All }, conditions)?;
        if !kind.pairs() {
            return Ok(joined);
        }
        let mut columns = vec![];
        let mut copies = vec![];
        for [a, b] in pairs.iter().cloned() {
            let [a, b] = if kind == JoinKind::Right { [b, a] } else { [a, b] };
            if kind == JoinKind::Full {
                let either = Expr::coalesce(vec![self.definitions.column(a.id), self.definitions.column(b.id)])?;
                columns.push((self.entry(None, &a.name, either.ty.clone()), either));
                copies.extend([b, a]);
            } else {
                columns.push((a.clone(), self.definitions.column(a.id)));
                copies.push(b);
            }
        }
        let others =
            joined.entries.into_iter().filter(|entry| pairs.iter().flatten().all(|paired| paired.id != entry.id));
        let kept = others.chain(copies.into_iter().map(ScopeColumn::qualified));
        columns.extend(kept.map(|entry| (entry.clone(), self.definitions.column(entry.id))));
        let (entries, outputs) = columns.into_iter().map(|(entry, value)| (entry.clone(), (entry.name, value))).unzip();
        Ok(self.bound(Operator::Project(joined.relation.into(), outputs), entries))
    }
}

/// Returns the type of the elements of `UNNEST`'s argument, which must be an array.
pub(super) fn element_type(list: &Expr) -> Result<DataType> {
    match &list.ty {
        DataType::List(element) => Ok(element.data_type().clone()),
        other => Err(Error::query(format!("UNNEST takes an ARRAY, not {}", types::name(other))).near("unnest")),
    }
}
