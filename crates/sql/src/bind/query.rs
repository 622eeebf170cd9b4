//! Binds a whole query: `WITH`, set operations, `VALUES`, and the `ORDER BY` and `LIMIT` after those.

use std::rc::Rc;

use arrow::datatypes::DataType;
use sqlparser::ast::{self, LimitClause, OrderByKind, SetExpr, SetOperator, SetQuantifier};
use tailrace_common::error::counted;
use tailrace_common::{Error, Result, types};
use tailrace_expr::{Expr, ScalarValue};
use tailrace_plan::logical::{Operator, Relation, SetOperation};
use tailrace_plan::node::Plan;

use super::{Binder, BoundRelation, Cte, Scope, ScopeColumn, literal, refuse};
use crate::syntax::bare_body;

impl Binder<'_> {
    /// Binds a query, which may name the columns of `outer`.
    pub fn query(&mut self, query: &ast::Query, outer: Option<&Scope>) -> Result<BoundRelation> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings,
            format_clause,
            pipe_operators,
        } = query;
        refuse([
            (!locks.is_empty() && self.revision.refuses_locks(), "FOR UPDATE or FOR SHARE in a view"),
            (for_clause.is_some(), "FOR after a query"),
            (settings.is_some(), "SETTINGS after a query"),
            (format_clause.is_some(), "FORMAT after a query"),
            (!pipe_operators.is_empty(), "the operator |>"),
        ])?;
        let order = match order_by {
            None => &[][..],
            Some(ast::OrderBy { kind: OrderByKind::Expressions(terms), interpolate: None }) => terms,
            Some(ast::OrderBy { kind: OrderByKind::All(_), interpolate: _ }) => {
                return Err(Error::unsupported("ORDER BY ALL").near("order"));
            }
            Some(ast::OrderBy { kind: _, interpolate: Some(_) }) => {
                return Err(Error::unsupported("INTERPOLATE").near("interpolate"));
            }
        };
        let outer_ctes = self.ctes.len();
        if let Some(with) = with {
            self.with(with, outer)?;
        }
        let rows = match unbracketed(body) {
            SetExpr::Select(select) => self.select(select, order, outer)?,
            body => {
                let rows = self.set_expr(body, outer)?;
                self.sort_outputs(rows, order, outer)?
            }
        };
        self.ctes.truncate(outer_ctes);
        self.limit(rows, limit_clause.as_ref(), fetch.as_ref())
    }

    /// Binds the queries of a `WITH`. Recursive queries have become tables by now, so each query sees only those before
    /// it.
    fn with(&mut self, with: &ast::With, outer: Option<&Scope>) -> Result<()> {
        let ast::With { with_token: _, recursive: _, cte_tables } = with;
        let first = self.ctes.len();
        // `MATERIALIZED` changes no result, and was dropped with the tokens.
        for ast::Cte { alias, query, from, materialized: _, closing_paren_token: _ } in cte_tables {
            refuse([(from.is_some(), "FROM after a WITH query")])?;
            let name = alias.name.value.to_lowercase();
            if self.ctes[first..].iter().any(|cte| cte.name == name) {
                return Err(Error::query(format!("there are two WITH queries \"{}\"", alias.name.value)).near(name));
            }
            let rows = self.query(query, outer)?;
            let BoundRelation { relation, entries } = self.aliased(rows, alias)?;
            self.ctes.push(Cte { name, relation: Rc::new(relation), entries });
        }
        Ok(())
    }

    fn set_expr(&mut self, body: &SetExpr, outer: Option<&Scope>) -> Result<BoundRelation> {
        match body {
            SetExpr::Select(select) => self.select(select, &[], outer),
            SetExpr::Query(query) => self.query(query, outer),
            SetExpr::Values(values) => self.values(values, outer),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                use SetQuantifier::*;
                let is_all = matches!(set_quantifier, All | AllByName);
                let by_name = matches!(set_quantifier, ByName | AllByName | DistinctByName);
                if *op != SetOperator::Union {
                    refuse([(by_name, "BY NAME with EXCEPT or INTERSECT")])?;
                    let sides = vec![self.set_expr(left, outer)?, self.set_expr(right, outer)?];
                    return self.set_operation(sides, *op, is_all);
                }
                let mut branches = vec![];
                for side in [left, right] {
                    self.branches(side, by_name, outer, &mut branches)?;
                }
                let branches = if by_name { self.align_by_name(branches) } else { branches };
                let union = self.union(branches)?;
                Ok(if is_all { union } else { self.distinct(union) })
            }
            SetExpr::Table(_) => Err(Error::unsupported("TABLE as a query").hint("write SELECT * FROM").near("table")),
            SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_) | SetExpr::Merge(_) => {
                Err(Error::unsupported("a statement that writes, inside a query,"))
            }
        }
    }

    /// Adds one side of a `UNION` to `branches`. Unless `is_whole`, a side that is a `UNION ALL` adds each of its
    /// branches, so that all get their types at once.
    fn branches(
        &mut self,
        side: &SetExpr,
        is_whole: bool,
        outer: Option<&Scope>,
        branches: &mut Vec<BoundRelation>,
    ) -> Result<()> {
        match unbracketed(side) {
            SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier: SetQuantifier::All, right }
                if !is_whole =>
            {
                [left, right].into_iter().try_for_each(|side| self.branches(side, false, outer, branches))
            }
            _ => self.set_expr(side, outer).map(|branch| branches.push(branch)),
        }
    }

    /// Returns a column of a branch, or the constant that it always holds, since a constant in quotes takes the other
    /// branches' type.
    fn constant_or_column(&self, branch: &BoundRelation, index: usize) -> Expr {
        fn constant(rows: &Relation, index: usize) -> Option<&Expr> {
            match &rows.operator {
                Operator::Project(_, outputs) if outputs[index].1.as_literal().is_some() => Some(&outputs[index].1),
                Operator::Project(input, outputs) => {
                    constant(input, input.columns.iter().position(|id| Some(*id) == outputs[index].1.as_column())?)
                }
                Operator::Shared(input) => constant(input, index),
                Operator::Distinct(input) => constant(input, index),
                _ => None,
            }
        }
        constant(&branch.relation, index).cloned().unwrap_or_else(|| self.definitions.column(branch.entries[index].id))
    }

    /// Gives each branch the columns of all, with NULL in those that it lacks.
    fn align_by_name(&mut self, branches: Vec<BoundRelation>) -> Vec<BoundRelation> {
        let mut names: Vec<String> = vec![];
        for entry in branches.iter().flat_map(|branch| &branch.entries) {
            tailrace_common::find_or_push(&mut names, entry.name.clone(), |a, b| a.to_lowercase() == b.to_lowercase());
        }
        let align = |branch: BoundRelation| {
            let output = |name: &String| {
                let index = branch.entries.iter().position(|entry| entry.name.to_lowercase() == name.to_lowercase());
                (
                    name.clone(),
                    index.map_or(Expr::null(&DataType::Null), |index| self.constant_or_column(&branch, index)),
                )
            };
            let outputs = names.iter().map(output).collect();
            self.project(branch.relation, outputs)
        };
        branches.into_iter().map(align).collect()
    }

    /// Returns the type that each column of a set operation's result has.
    fn common_types(&self, branches: &[BoundRelation], operation: &str) -> Result<Vec<DataType>> {
        let common_type = |(index, entry): (usize, &ScopeColumn)| {
            let values = Vec::from_iter(branches.iter().map(|branch| self.constant_or_column(branch, index)));
            Expr::common_type(&values, &format!("the branches of {operation}, in column \"{}\",", entry.name))
        };
        branches[0].entries.iter().enumerate().map(common_type).collect()
    }

    /// Converts the branches of a set operation to the same types, and defines the columns of its result.
    fn unify(
        &mut self,
        branches: Vec<BoundRelation>,
        operation: &str,
    ) -> Result<(Vec<BoundRelation>, Vec<ScopeColumn>)> {
        let width = branches[0].entries.len();
        if let Some(other) = branches.iter().find(|branch| branch.entries.len() != width) {
            let first = counted(width as u64, "column");
            let other = other.entries.len();
            return Err(
                Error::query(format!("one side of {operation} has {first}, and another has {other}")).near(operation)
            );
        }
        let types = self.common_types(&branches, operation)?;
        // A parameter may widen the type that it takes, since a DECIMAL keeps all its digits.
        let branches =
            branches.into_iter().map(|branch| self.type_results(branch, &types)).collect::<Result<Vec<_>>>()?;
        let types = if self.untyped_results.is_empty() { types } else { self.common_types(&branches, operation)? };
        let entry = |(first, ty): (&ScopeColumn, &DataType)| ScopeColumn {
            implicit_name: first.implicit_name.clone(),
            ..self.entry(None, &first.name, ty.clone())
        };
        let entries = Vec::from_iter(branches[0].entries.iter().zip(&types).map(entry));
        let convert = |branch: BoundRelation| {
            let cast = |((given, entry), ty): ((&ScopeColumn, &ScopeColumn), _)| {
                Ok((entry.name.clone(), self.definitions.column(given.id).cast(ty)?))
            };
            let outputs = branch.entries.iter().zip(&entries).zip(&types).map(cast).collect::<Result<_>>()?;
            Ok(self.project(branch.relation, outputs))
        };
        Ok((branches.into_iter().map(convert).collect::<Result<_>>()?, entries))
    }

    fn union(&mut self, branches: Vec<BoundRelation>) -> Result<BoundRelation> {
        let (branches, entries) = self.unify(branches, "UNION")?;
        Ok(self.bound(Operator::Union(branches.into_iter().map(|branch| branch.relation).collect()), entries))
    }

    fn set_operation(
        &mut self,
        mut sides: Vec<BoundRelation>,
        operator: SetOperator,
        keeps_duplicates: bool,
    ) -> Result<BoundRelation> {
        let left = sides.remove(0);
        sides.insert(0, if keeps_duplicates { left } else { self.distinct(left) });
        let (mut sides, entries) = self.unify(sides, &operator.to_string())?;
        let (right, left) = (sides.remove(1).relation, sides.remove(0).relation);
        let operation = SetOperation { left, right, is_except: operator != SetOperator::Intersect, keeps_duplicates };
        Ok(self.bound(Operator::SetOperation(operation.into()), entries))
    }

    pub(super) fn distinct(&self, rows: BoundRelation) -> BoundRelation {
        self.bound(Operator::Distinct(rows.relation.into()), rows.entries)
    }

    /// Binds `VALUES` as a table of constants if it is one, and otherwise as a union of single rows.
    fn values(&mut self, values: &ast::Values, outer: Option<&Scope>) -> Result<BoundRelation> {
        let ast::Values { explicit_row: _, value_keyword: _, rows } = values;
        let width = rows.first().map_or(0, |row| row.len());
        if width == 0 || rows.iter().any(|row| row.len() != width) {
            return Err(Error::query("the rows of VALUES must all have the same number of values").near("values"));
        }
        let scope = self.scope(vec![], outer);
        let mut columns = vec![];
        for index in 0..width {
            let mut clause = self.clause(&scope, "in VALUES");
            let written = Vec::from_iter(rows.iter().map(|row| &row[index]));
            let items = clause.alternatives(&written)?;
            let items = self.revision.type_values(items, &written)?;
            columns.push((format!("column{}", index + 1), Expr::unify(items, "the rows of VALUES")?));
        }
        let array = |(_, items): &(String, Vec<Expr>)| {
            let constants = items.iter().map(|item| item.as_literal().cloned()).collect::<Option<Vec<_>>>()?;
            ScalarValue::iter_to_array(constants).ok()
        };
        if let Some(arrays) = columns.iter().map(array).collect() {
            let table = Plan::constant(types::batch(arrays, rows.len())?);
            let outputs = columns.into_iter().zip(0..).map(|((name, _), index)| (name, table.column(index))).collect();
            return Ok(self.table(table.project(outputs)));
        }
        let mut branches = vec![];
        for row in 0..rows.len() {
            let single = self.single_row()?;
            let outputs = columns.iter().map(|(name, items)| (name.clone(), items[row].clone()));
            branches.push(self.project(single.relation, outputs.collect()));
        }
        self.union(branches)
    }

    fn limit(
        &mut self,
        rows: BoundRelation,
        clause: Option<&LimitClause>,
        fetch: Option<&ast::Fetch>,
    ) -> Result<BoundRelation> {
        let (mut limit, offset) = match clause {
            None => (None, None),
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => (Some(limit), Some(offset)),
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) => {
                refuse([(!limit_by.is_empty(), "LIMIT BY")])?;
                (limit.as_ref(), offset.as_ref().map(|ast::Offset { value, rows: _ }| value))
            }
        };
        let one = ast::Expr::value(ast::Value::Number("1".into(), false));
        if let Some(ast::Fetch { with_ties, percent, quantity }) = fetch {
            refuse([(*with_ties, "FETCH with ties"), (*percent, "FETCH of a percentage")])?;
            if limit.replace(quantity.as_ref().unwrap_or(&one)).is_some() {
                return Err(Error::query("a query takes LIMIT or FETCH, not both").near("fetch"));
            }
        }
        let [limit, offset] = [limit, offset].map(|count| count.map_or(Ok(None), |count| self.row_count(count)));
        Ok(match (limit?, offset?) {
            (None, None) => rows,
            (limit, offset) => self.bound(
                Operator::Limit { input: rows.relation.into(), offset: offset.unwrap_or(0), limit },
                rows.entries,
            ),
        })
    }

    /// Returns the number after `LIMIT` or `OFFSET`, or `None` if it is NULL.
    fn row_count(&mut self, count: &ast::Expr) -> Result<Option<usize>> {
        let scope = self.scope(vec![], None);
        let count = literal::fold_integers(self.clause(&scope, "in LIMIT").expr_like(count, &DataType::Int64)?);
        if count.as_literal().is_some_and(ScalarValue::is_null) {
            return Ok(None);
        }
        let is_whole = count.ty.is_integer() || matches!(count.ty, DataType::Utf8 | DataType::Decimal128(_, 0));
        let digits = count.as_literal().filter(|_| is_whole).map(tailrace_common::text::of_scalar);
        let count = digits.and_then(|digits| digits.parse::<i64>().ok()?.try_into().ok());
        count.map(Some).ok_or_else(|| Error::query("LIMIT and OFFSET take a whole number, 0 or more").near("limit"))
    }
}

/// Removes the brackets around a query, as long as they hold no other clause.
fn unbracketed(body: &SetExpr) -> &SetExpr {
    match body {
        SetExpr::Query(query) => bare_body(query).map_or(body, unbracketed),
        _ => body,
    }
}
