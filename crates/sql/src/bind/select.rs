//! Binds one `SELECT`: its clauses in the order in which they apply, and its `ORDER BY`.

use std::collections::HashMap;
use std::hash::Hash;

use sqlparser::ast;
use tailrace_common::{Error, Result};
use tailrace_expr::aggregate::Call;
use tailrace_expr::{Expr, SortKey};
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{ColumnId, DistinctOn, Join, Operator, OverCall, Pairing, Relation};

use super::expr::{Aliases, ClauseBinder};
use super::select_list::{items, star};
use super::window::GroupWindow;
use super::{Binder, BoundRelation, Scope, ScopeColumn, refuse, replace_parts};
use crate::syntax::{ASSIGNED_VALUE, has_subquery};

/// The state that the clauses of one `SELECT` share while they are bound, such as the aggregates that they have called.
#[derive(Default)]
pub(super) struct SelectState<'a> {
    /// The select list, with each `*` expanded.
    pub items: Vec<SelectListItem<'a>>,
    /// Whether some output's alias is also the name of an input column.
    pub has_alias_of_column: bool,
    pub named_windows: &'a [ast::NamedWindowDefinition],
    /// The keys of `GROUP BY`.
    pub keys: Vec<Expr>,
    /// Whether the keys are being bound, so that `TUMBLE(...)` or the like may declare the group's window.
    pub is_binding_keys: bool,
    pub group_window: Option<GroupWindow>,
    /// The aggregates that the clauses call, each with the column of its result.
    pub aggregates: CallList<Call>,
    /// The calls with `OVER`, each with the column of its result.
    pub overs: CallList<OverCall>,
    /// The arrays of the calls of `UNNEST` in the select list, each with the column for its element.
    pub unnest: Vec<(ColumnId, Expr)>,
    /// The syntax and the bound form of each subquery and each volatile key. The same text, when repeated, means the
    /// same value.
    pub known: Vec<(ast::Expr, Expr)>,
}

/// The distinct calls of one kind in a `SELECT`. Finding one takes no scan, since there may be thousands.
pub(super) struct CallList<T> {
    /// The calls, each with the column of its result. Columns are numbered as they are made, so these ascend.
    pub calls: Vec<(ColumnId, T)>,
    results: HashMap<T, ColumnId>,
}

impl<T> Default for CallList<T> {
    fn default() -> Self {
        CallList { calls: vec![], results: HashMap::new() }
    }
}

impl<T: Clone + Eq + Hash> CallList<T> {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Returns true if a column is the result of one of the calls.
    pub fn has_result(&self, id: ColumnId) -> bool {
        self.calls.binary_search_by_key(&id, |(result, _)| *result).is_ok()
    }

    /// Returns the column of a call's result. If the call is new, it is added, and `define` makes its column.
    pub fn include(&mut self, call: T, define: impl FnOnce(&T) -> Result<ColumnId>) -> Result<ColumnId> {
        if let Some(id) = self.results.get(&call) {
            return Ok(*id);
        }
        let id = define(&call)?;
        self.results.insert(call.clone(), id);
        self.calls.push((id, call));
        Ok(id)
    }
}

/// One item of the select list.
#[derive(Clone)]
pub(super) struct SelectListItem<'a> {
    /// The output's names. Its id is set once its value is bound.
    pub entry: ScopeColumn,
    pub has_alias: bool,
    pub source: OutputSource<'a>,
}

/// Where an output's value comes from.
#[derive(Clone, Copy)]
pub(super) enum OutputSource<'a> {
    /// An expression in the query's text.
    Written(&'a ast::Expr),
    /// A column that a `*` stands for.
    Column(ColumnId),
}

/// The bound expressions of the clauses that come after `GROUP BY`.
pub(super) struct PostGrouping {
    pub values: Vec<Expr>,
    pub having: Option<Expr>,
    pub qualify: Option<Expr>,
    pub distinct_on: Vec<Expr>,
    pub order: Vec<SortKey>,
}

impl PostGrouping {
    pub fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let conditions = self.having.iter_mut().chain(&mut self.qualify);
        self.values
            .iter_mut()
            .chain(conditions)
            .chain(self.order.iter_mut().map(|key| &mut key.value))
            .chain(&mut self.distinct_on)
    }
}

impl Binder<'_> {
    pub(super) fn select(
        &mut self,
        select: &ast::Select,
        order: &[ast::OrderByExpr],
        outer: Option<&Scope>,
    ) -> Result<BoundRelation> {
        // Hints were checked with the script's comments, and the order of clauses in the text has no meaning.
        let ast::Select {
            select_token: _,
            optimizer_hints: _,
            top_before_distinct: _,
            window_before_qualify: _,
            flavor,
            distinct,
            select_modifiers,
            top,
            projection,
            exclude,
            into,
            from,
            lateral_views,
            prewhere,
            selection,
            connect_by,
            group_by,
            cluster_by,
            distribute_by,
            sort_by,
            having,
            named_window,
            qualify,
            value_table_mode,
        } = select;
        refuse([
            (select_modifiers.is_some(), "a modifier after SELECT"),
            (top.is_some(), "TOP"),
            (exclude.is_some(), "EXCLUDE after the results"),
            (into.is_some(), "INTO after the results"),
            (!lateral_views.is_empty(), "LATERAL VIEW"),
            (prewhere.is_some(), "PREWHERE"),
            (!connect_by.is_empty(), "CONNECT BY"),
            (!cluster_by.is_empty(), "CLUSTER BY"),
            (!distribute_by.is_empty(), "DISTRIBUTE BY"),
            (!sort_by.is_empty(), "SORT BY"),
            (value_table_mode.is_some(), "SELECT AS"),
        ])?;
        let BoundRelation { mut relation, entries } = self.from(from, outer)?;
        let scope = self.scope(entries, outer);
        let mut state = SelectState { named_windows: named_window, ..SelectState::default() };
        if let Some(condition) = selection {
            let terms = self.clause(&scope, "in WHERE").within(&mut state).terms(condition)?;
            relation = self.extend(relation, &[], |input| Operator::Filter(input, terms));
        }
        state.items = match flavor {
            ast::SelectFlavor::FromFirstNoSelect => star(&scope, None, None)?,
            ast::SelectFlavor::Standard | ast::SelectFlavor::FromFirst => items(projection, &scope, !from.is_empty())?,
        };
        state.has_alias_of_column = state.items.iter().any(|item| item.has_alias && scope.has_column(&item.entry.name));
        let groups_by_all = self.group_keys(group_by, &scope, &mut state)?;
        let sources = Vec::from_iter(state.items.iter().map(|item| item.source));
        state.is_binding_keys = groups_by_all;
        // Each row of an UPDATE's query must stand for one row of its table.
        let is_update = state.items.last().is_some_and(|item| item.entry.name.starts_with(ASSIGNED_VALUE));
        let mut clause = match is_update {
            true => ClauseBinder { takes_over: true, ..self.clause(&scope, "in UPDATE").within(&mut state) },
            false => self.clause(&scope, "among the results").within(&mut state).for_select_list(),
        };
        let values = sources.into_iter().map(|source| clause.source(source)).collect::<Result<Vec<_>>>()?;
        state.is_binding_keys = false;
        for (item, value) in state.items.iter_mut().zip(&values) {
            item.entry.id = self.definitions.add(&item.entry.name, value.ty.clone());
            let written = if let OutputSource::Written(expr) = item.source { Some(expr) } else { None };
            self.system_types.extend(self.system_type_of(written, value).map(|ty| (item.entry.id, ty)));
            let parameter = written.and_then(|expr| self.untyped_parameter(expr));
            self.untyped_results.extend(parameter.map(|position| (item.entry.id, position)));
        }
        if groups_by_all {
            self.group_by_all(&values, &mut state);
        }
        let mut outputs = self.outputs(values, &scope, &mut state, [having, qualify], distinct.as_ref(), order)?;
        // An UNNEST is applied before grouping if its element is a key, and otherwise after all other clauses.
        let is_key = |(element, _): &(ColumnId, Expr)| state.keys.iter().any(|key| key.columns().contains(element));
        if state.unnest.iter().any(is_key) {
            relation = self.with_elements(relation, std::mem::take(&mut state.unnest))?;
        }
        if !state.keys.is_empty() || !state.aggregates.is_empty() || having.is_some() {
            relation = self.group(relation, &scope, &mut state, &mut outputs)?;
        }
        let PostGrouping { values, having, qualify, distinct_on, order } = outputs;
        if let Some(condition) = having {
            relation = self.filter(relation, condition);
        }
        if qualify.is_some() && state.overs.is_empty() {
            return Err(Error::query("QUALIFY needs a call with OVER").hint("use WHERE or HAVING").near("qualify"));
        }
        relation = self.over(relation, state.overs.calls);
        if let Some(condition) = qualify {
            relation = self.filter(relation, condition);
        }
        relation = self.with_elements(relation, state.unnest)?;
        let origins = HashMap::<_, _>::from_iter(scope.entries.iter().rev().map(|entry| (entry.id, entry.origin)));
        let entry = |(SelectListItem { entry, has_alias: _, source: _ }, value): (SelectListItem, &Expr)| {
            self.definitions.columns[entry.id].ty = value.ty.clone();
            let origin = value.as_column().and_then(|id| origins.get(&id).copied());
            ScopeColumn { origin: origin.unwrap_or(entry.id), ..entry }
        };
        let entries = Vec::from_iter(state.items.into_iter().zip(&values).map(entry));
        let outputs = entries.iter().map(|entry| entry.name.clone()).zip(values).collect();
        match distinct {
            Some(ast::Distinct::On(_)) => {
                self.distinct_on(DistinctOn { input: relation, outputs, keys: distinct_on, order }, entries)
            }
            Some(ast::Distinct::Distinct) => self.project_and_sort(relation, outputs, entries, true, order),
            Some(ast::Distinct::All) | None => self.project_and_sort(relation, outputs, entries, false, order),
        }
    }

    /// Repeats each row for the elements of its arrays. As in PostgreSQL, several arrays are stepped through together,
    /// and the shorter ones end in NULLs.
    fn with_elements(&self, left: Relation, unnests: Vec<(ColumnId, Expr)>) -> Result<Relation> {
        let (elements, mut lists): (Vec<_>, Vec<_>) = unnests.into_iter().unzip();
        let list = match lists.len() {
            0 => return Ok(left),
            1 => lists.remove(0),
            _ => tailrace_expr::functions::call("arrays_zip", lists, self.context)?,
        };
        let columns = [&left.columns[..], &elements].concat();
        let right = self.definitions.relation(Operator::Unnest { list, spreads: elements.len() > 1 }, elements);
        let join = Join { left, right, kind: JoinKind::Inner, pairing: Pairing::All, conditions: vec![] };
        Ok(self.definitions.relation(Operator::Join(join.into()), columns))
    }

    /// Binds the clauses that may refer to the select list, whose bound expressions are `values`.
    fn outputs(
        &mut self,
        values: Vec<Expr>,
        scope: &Scope,
        state: &mut SelectState,
        [having, qualify]: [&Option<ast::Expr>; 2],
        distinct: Option<&ast::Distinct>,
        order: &[ast::OrderByExpr],
    ) -> Result<PostGrouping> {
        let mut condition = |condition: &Option<ast::Expr>, description, takes_over| {
            let mut clause = self
                .clause(scope, description)
                .within(state)
                .for_select_list()
                .with_aliases(Aliases::Fallback, &values);
            (clause.takes_over, clause.takes_unnest) = (takes_over, false);
            condition.as_ref().map(|condition| clause.condition(condition)).transpose()
        };
        let having = condition(having, "in HAVING", false)?;
        let qualify = condition(qualify, "in QUALIFY", true)?;
        let revision = self.revision;
        let aliases = if revision.prefers_aliases_in_order() { Aliases::First } else { Aliases::Fallback };
        let mut first_positions = HashMap::new();
        let entries = state.items.iter().zip(0..).map(|(item, index)| ScopeColumn {
            id: index,
            origin: *first_positions.entry(&values[index]).or_insert(index),
            ..item.entry.clone()
        });
        let results = if order.is_empty() && distinct.is_none() { vec![] } else { entries.collect() };
        let results = self.scope(results, None);
        let with_aliases = order.iter().any(has_subquery).then(|| {
            let is_new = |item: &&SelectListItem| !scope.has_column(&item.entry.name);
            let aliases = state
                .items
                .iter()
                .filter(is_new)
                .map(|item| ScopeColumn { origin: item.entry.id, ..item.entry.clone() });
            self.scope(scope.entries.iter().cloned().chain(aliases).collect(), scope.outer)
        });
        let mut clause =
            self.clause(scope, "in ORDER BY").within(state).for_select_list().with_aliases(aliases, &values);
        clause.subquery_scope = with_aliases.as_ref().unwrap_or(scope);
        let mut value = |term: &ast::Expr, takes_position: bool| {
            if (takes_position || !matches!(term, ast::Expr::Value(_)))
                && let Some(index) = output_index(revision.order_term(term), &results, "ORDER BY")?
            {
                return Ok(values[index].clone());
            }
            // A name means an alias if the column will not do, because it has the wrong type or DISTINCT has dropped
            // it.
            let value = clause.expr(term);
            let is_distinct = distinct == Some(&ast::Distinct::Distinct);
            if value.as_ref().is_ok_and(|value| !is_distinct || values.contains(value)) {
                return value;
            }
            clause.aliases = Aliases::First;
            let of_aliases = clause.expr(term);
            clause.aliases = aliases;
            of_aliases.or(value)
        };
        let order =
            order.iter().map(|term| super::call::sort_key(term, value(&term.expr, true)?)).collect::<Result<_>>()?;
        let keys = if let Some(ast::Distinct::On(keys)) = distinct { &keys[..] } else { &[] };
        let distinct_on =
            keys.iter().map(|key| value(key, revision.takes_positions_in_distinct_on())).collect::<Result<_>>()?;
        Ok(PostGrouping { values, having, qualify, distinct_on, order })
    }

    /// Adds the calls with `OVER`. Calls with the same keys and order share an operator, and the operators are sorted
    /// by the positions of their keys in the input.
    fn over(&self, mut input: Relation, mut calls: Vec<(ColumnId, OverCall)>) -> Relation {
        let position = |id| input.columns.iter().position(|column| *column == id);
        let rank = |(_, call): &(ColumnId, OverCall)| {
            let keys = call.keys.iter().map(|key| (key, false, false));
            let terms = keys.chain(call.order.iter().map(|key| (&key.value, key.descending, key.nulls_first)));
            let term = |(value, descending, nulls_first): (&Expr, bool, bool)| {
                (false, Vec::from_iter(value.columns().into_iter().map(position)), !descending, !nulls_first)
            };
            // Of two orders of which one starts with the other, the longer goes first.
            Vec::from_iter(terms.map(term).chain([(true, vec![], false, false)]))
        };
        calls.sort_by_cached_key(rank);
        while let Some((_, first)) = calls.first().cloned() {
            let same = calls.extract_if(.., |(_, call)| (&call.keys, &call.order) == (&first.keys, &first.order));
            let (ids, calls): (Vec<_>, _) = same.unzip();
            input = self.extend(input, &ids, |input| Operator::Over(input, calls));
        }
        input
    }

    /// Checks that `ORDER BY` starts with the keys of `DISTINCT ON`, and puts the keys in that order.
    fn distinct_on(&self, mut distinct: DistinctOn, entries: Vec<ScopeColumn>) -> Result<BoundRelation> {
        let mut keys: Vec<Expr> = vec![];
        for term in &distinct.order {
            match distinct.keys.contains(&term.value) {
                true => _ = tailrace_common::find_or_push(&mut keys, term.value.clone(), PartialEq::eq),
                false if distinct.keys.iter().all(|key| keys.contains(key)) => break,
                false => {
                    return Err(Error::query("ORDER BY must start with the expressions of DISTINCT ON").near("order"));
                }
            }
        }
        distinct.keys.retain(|key| !keys.contains(key));
        distinct.keys.splice(..0, keys);
        Ok(self.bound(Operator::DistinctOn(distinct.into()), entries))
    }

    /// Computes the outputs and sorts them. Other columns that the order needs are computed with them, and dropped
    /// afterwards.
    fn project_and_sort(
        &mut self,
        input: Relation,
        mut outputs: Vec<(String, Expr)>,
        entries: Vec<ScopeColumn>,
        is_distinct: bool,
        mut order: Vec<SortKey>,
    ) -> Result<BoundRelation> {
        let mut columns = Vec::from_iter(entries.iter().map(|entry| entry.id));
        for key in &mut order {
            let output = |part: &Expr| {
                Some(self.definitions.column(columns[outputs.iter().position(|(_, value)| value == part)?]))
            };
            key.value = output(&key.value).unwrap_or_else(|| replace_parts(&key.value, &output));
        }
        for id in order.iter().flat_map(|key| key.value.columns()) {
            let is_needed = self
                .definitions
                .named_by([&self.definitions.column(id)])
                .iter()
                .any(|named| input.columns.contains(named));
            if !is_needed || columns.contains(&id) {
                continue;
            }
            let name = &self.definitions.columns[id].name;
            if is_distinct {
                return Err(Error::query(format!("with DISTINCT, ORDER BY may name only results, and not \"{name}\""))
                    .near("order"));
            }
            outputs.push((name.clone(), self.definitions.column(id)));
            columns.push(id);
        }
        let has_more = columns.len() > entries.len();
        let mut relation = self.definitions.relation(Operator::Project(input.into(), outputs), columns);
        if is_distinct {
            relation = self.extend(relation, &[], Operator::Distinct);
        }
        if !order.is_empty() {
            relation = self.extend(relation, &[], |input| Operator::Sort(input, order));
        }
        Ok(if has_more { self.keep(relation, entries) } else { BoundRelation { relation, entries } })
    }

    /// Binds the `ORDER BY` of a set operation or of a query in brackets, which sees only that query's outputs.
    pub(super) fn sort_outputs(
        &mut self,
        rows: BoundRelation,
        order: &[ast::OrderByExpr],
        outer: Option<&Scope>,
    ) -> Result<BoundRelation> {
        if order.is_empty() {
            return Ok(rows);
        }
        let scope = self.scope(rows.entries.clone(), outer);
        let mut keys = vec![];
        for term in order {
            let value = match position(self.revision.order_term(&term.expr), rows.entries.len(), "ORDER BY")? {
                Some(index) => self.definitions.column(rows.entries[index].id),
                None if self.revision.orders_by_qualified_outputs()
                    && let ast::Expr::CompoundIdentifier(parts) = &term.expr
                    && scope.find(parts)?.is_none() =>
                {
                    self.clause(&scope, "in this ORDER BY").name(&parts[1..])?
                }
                None => self.clause(&scope, "in this ORDER BY").expr(&term.expr)?,
            };
            keys.push(super::call::sort_key(term, value)?);
        }
        Ok(self.bound(Operator::Sort(rows.relation.into(), keys), rows.entries))
    }
}

/// Removes the brackets around a term.
pub(super) fn unbracketed(mut term: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = term {
        term = inner;
    }
    term
}

/// Returns the index of the output that a term such as `2` refers to, or `None` if the term is no number.
pub(super) fn position(term: &ast::Expr, results: usize, clause: &str) -> Result<Option<usize>> {
    let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), span: _ }) = term else {
        return Ok(None);
    };
    let index = digits.parse::<usize>().ok().filter(|position| (1..=results).contains(position));
    let error = || {
        Error::query(format!("{clause} {digits} is no position of a result, of which there are {results}"))
            .coded("42P10")
            .near(digits)
    };
    index.map(|position| Some(position - 1)).ok_or_else(error)
}

/// Returns the index of the output that a term names by position or by name. The ids in `results` are those indices.
fn output_index(term: &ast::Expr, results: &Scope, clause: &str) -> Result<Option<usize>> {
    let ast::Expr::Identifier(name) = term else { return position(term, results.entries.len(), clause) };
    Ok(results.local(None, name)?.map(|entry| entry.id))
}
