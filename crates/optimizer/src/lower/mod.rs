//! Turns the logical plan into the plan that runs, whose expressions name columns by position.
//!
//! A lowered relation has its columns in their order, and after them the outer columns of the subquery that it is in.

mod group;
mod guards;
mod join;
mod order;
mod subquery;
mod window;

use std::collections::HashMap;

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::{self, Context};
use tailrace_expr::{Expr, SortKey};
use tailrace_plan::logical::{ColumnId, Definitions, DistinctOn, Operator, Relation};
use tailrace_plan::node::{MAX_NODES, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;

use self::subquery::Outer;
pub use self::window::event_time;

/// Lowers the relations of one statement.
pub struct Lowering<'a> {
    definitions: &'a Definitions,
    context: &'a Context,
    settings: &'a Settings,
    notify: &'a Notify,
    /// The nodes lowered so far. A `WITH` query is lowered again wherever it is named.
    nodes: usize,
    outer: Option<Outer>,
}

/// Maps identities to expressions over some lowered rows. An identity is one of their columns or, for a subquery, is
/// computed from them.
#[derive(Clone)]
struct Layout<'a> {
    definitions: &'a Definitions,
    values: HashMap<ColumnId, Expr>,
}

impl Layout<'_> {
    /// Adds columns that stand side by side, starting at the position `first`.
    fn with(mut self, ids: impl IntoIterator<Item = ColumnId>, first: usize) -> Self {
        let column =
            |(id, position): (ColumnId, usize)| (id, Expr::column(position, self.definitions.columns[id].ty.clone()));
        self.values.extend(ids.into_iter().zip(first..).map(column));
        self
    }

    /// Turns an expression over identities into one over positions.
    fn place(&self, expr: &Expr) -> Result<Expr> {
        match expr.columns().into_iter().find(|id| !self.values.contains_key(id)) {
            None => Ok(expr.substitute(&|id, _| self.values[&id].clone())),
            Some(id) if self.definitions.subqueries.contains_key(&id) => {
                Err(Error::unsupported("a subquery in this place").hint("put it in FROM, and join with it"))
            }
            Some(id) => {
                let name = &self.definitions.columns[id].name;
                Err(Error::unsupported(format!("naming \"{name}\" in this subquery")).near(name))
            }
        }
    }

    fn place_all<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.place(expr)).collect()
    }

    fn place_named(&self, outputs: &[(String, Expr)]) -> Result<Vec<(String, Expr)>> {
        outputs.iter().map(|(name, value)| Ok((name.clone(), self.place(value)?))).collect()
    }

    fn sort_keys(&self, keys: &[SortKey]) -> Result<Vec<SortKey>> {
        keys.iter().map(|key| SortKey { value: self.place(&key.value)?, ..key.clone() }.comparable()).collect()
    }
}

/// Gives each of some values over `rows` a name: that of its column, or else its text.
fn with_names(values: Vec<Expr>, rows: &Plan) -> Vec<(String, Expr)> {
    let names = Vec::from_iter(rows.columns.iter().map(|column| column.name.clone()));
    values
        .into_iter()
        .map(|value| (value.as_column().map_or_else(|| value.show(&names), |column| names[column].clone()), value))
        .collect()
}

/// Converts a value to the type that the binder gave it. The two differ where an operator needs a type for a plain
/// NULL.
fn conform(value: Expr, ty: &DataType) -> Result<Expr> {
    if *ty == DataType::Null { Ok(Expr::null(ty)) } else { value.cast(ty) }
}

impl<'a> Lowering<'a> {
    /// Starts on a statement. `notify` is told what was inferred, such as the unit of a number that is used as a time.
    pub fn new(definitions: &'a Definitions, context: &'a Context, settings: &'a Settings, notify: &'a Notify) -> Self {
        Lowering { definitions, context, settings, notify, nodes: 0, outer: None }
    }

    fn empty_layout(&self) -> Layout<'a> {
        Layout { definitions: self.definitions, values: HashMap::new() }
    }

    /// Returns the layout of lowered rows that have these columns, and then the outer ones.
    fn layout(&self, columns: &[ColumnId]) -> Layout<'a> {
        let outer = self.outer.iter().flat_map(|outer| outer.columns.iter().copied());
        let mut layout = self.empty_layout().with(outer, columns.len());
        for (id, packing) in self.outer.iter().flat_map(|outer| &outer.packings) {
            layout
                .values
                .entry(*id)
                .and_modify(|value| *value = packing.unpack(Expr { ty: DataType::Binary, ..value.clone() }));
        }
        layout.with(columns.iter().copied(), 0)
    }

    /// Returns the outer columns of lowered rows, which stand after `width` others.
    fn outer_columns(&self, width: usize, rows: &Plan) -> Vec<(String, Expr)> {
        rows.named((width..).take(self.outer_width()))
    }

    /// Returns the plan of a relation.
    pub fn lower(&mut self, relation: &Relation) -> Result<Plan> {
        self.nodes += 1;
        if self.nodes > MAX_NODES {
            return Err(Error::query(format!("the query has more than {MAX_NODES} steps, which is the limit")));
        }
        let rows = self.operator(relation)?;
        // Columns are found by position, so one too many would put other values under a name.
        if rows.columns.len() != relation.columns.len() + self.outer_width() {
            return Err(Error::internal("a step of a plan has the wrong number of columns"));
        }
        let types = || relation.columns.iter().map(|id| &self.definitions.columns[*id].ty);
        if types().zip(&rows.columns).all(|(ty, column)| *ty == column.ty) {
            return Ok(rows);
        }
        let mut outputs = rows.named(0..rows.columns.len());
        for ((_, value), ty) in outputs.iter_mut().zip(types()) {
            *value = conform(value.clone(), ty)?;
        }
        Ok(rows.project(outputs))
    }

    fn operator(&mut self, relation: &Relation) -> Result<Plan> {
        if self.is_uncorrelated(relation) {
            let rows = self.apart(|this| this.lower(relation))?;
            return self.with_outer(rows, &relation.columns, &mut vec![]);
        }
        match &relation.operator {
            Operator::Table(rows) => Ok(Plan::clone(rows)),
            Operator::Shared(query) => self.lower(query),
            Operator::Unnest { .. } => {
                let rows =
                    self.domain().map_or_else(|| Ok::<_, Error>(Plan::constant(types::batch(vec![], 1)?)), Ok)?;
                let (unnested, outer) = (self.unnest(rows, &[], relation, false)?, self.outer_width());
                let outputs = unnested.named((outer..unnested.columns.len()).chain(0..outer));
                Ok(unnested.project(outputs))
            }
            Operator::Project(input, outputs) => {
                let (rows, layout) = self.input_of(relation, input)?;
                let outputs = [layout.place_named(outputs)?, self.outer_columns(input.columns.len(), &rows)].concat();
                Ok(rows.project(outputs))
            }
            Operator::Filter(input, conditions) => self.filter(input, conditions.iter().collect()),
            Operator::Join(_) => self.filter(relation, vec![]),
            Operator::Window(input, window) => self.window(input, window),
            Operator::Aggregate(aggregate) => self.aggregate(relation, aggregate),
            Operator::Over(input, calls) => self.over(relation, input, calls),
            Operator::Distinct(input) => {
                let rows = self.lower(input)?;
                let keys = rows.named(0..rows.columns.len());
                rows.aggregate(keys, vec![], self.settings)
            }
            Operator::DistinctOn(distinct) => self.distinct_on(relation, distinct),
            Operator::Union(branches) => {
                Plan::union(branches.iter().map(|branch| self.lower(branch)).collect::<Result<_>>()?)
            }
            Operator::SetOperation(operation) => self.set_operation(operation),
            Operator::Sort(input, keys) => {
                let (rows, layout) = self.input_of(relation, input)?;
                let outputs = rows.named(0..input.columns.len() + self.outer_width());
                Ok(rows.sort(layout.sort_keys(keys)?).project(outputs))
            }
            Operator::Limit { input, offset, limit } => match (self.lower(input)?, self.outer_width()) {
                (rows, 0) => Ok(rows.limit(*offset, *limit)),
                (rows, keys) => rows.limit_each(keys, *offset, *limit, self.settings),
            },
        }
    }

    /// Lowers a relation's input, with columns for the subqueries in the relation's own expressions.
    fn input_of(&mut self, relation: &Relation, input: &Relation) -> Result<(Plan, Layout<'a>)> {
        let rows = self.lower(input)?;
        self.with_subqueries(rows, self.layout(&input.columns), relation.operator.exprs())
    }

    fn distinct_on(&mut self, relation: &Relation, distinct: &DistinctOn) -> Result<Plan> {
        let (rows, layout) = self.input_of(relation, &distinct.input)?;
        let (results, outer) =
            (layout.place_named(&distinct.outputs)?, self.outer_columns(distinct.input.columns.len(), &rows));
        let keys = with_names(layout.place_all(&distinct.keys)?, &rows);
        let (by_keys, within): (Vec<_>, Vec<_>) =
            distinct.order.iter().cloned().partition(|term| distinct.keys.contains(&term.value));
        let (width, count) = (results.len() + outer.len(), outer.len() + keys.len());
        let sorted = rows.sort(layout.sort_keys(&within)?).project([results, outer, keys].concat());
        let first = sorted.limit_each(count, 0, Some(1), self.settings)?;
        let order = by_keys.into_iter().map(|term| {
            let index = distinct.keys.iter().position(|key| *key == term.value).unwrap_or_default();
            SortKey { value: first.column(width + index), ..term }.comparable()
        });
        let (order, outputs) = (order.collect::<Result<Vec<_>>>()?, first.named(0..width));
        Ok(if order.is_empty() || first.is_unbounded() { first } else { first.sort(order) }.project(outputs))
    }

    /// Joins `rows`, which have these columns, with an `UNNEST`. Its columns come after all that the rows have.
    fn unnest(&mut self, rows: Plan, columns: &[ColumnId], unnest: &Relation, keeps_empty: bool) -> Result<Plan> {
        let Operator::Unnest { list, spreads } = &unnest.operator else {
            return Err(Error::internal("a step is no UNNEST"));
        };
        let width = rows.columns.len();
        let (rows, layout) = self.with_subqueries(rows, self.layout(columns), [list])?;
        let unnested = rows.unnest("unnest", layout.place(list)?, keeps_empty)?;
        let element = unnested.column(unnested.columns.len() - 1);
        let values = match &element.ty {
            DataType::Struct(fields) if *spreads => {
                let field = |name: &String| {
                    functions::call("get_field", vec![element.clone(), Expr::literal(name.as_str())], self.context)
                };
                fields.iter().map(|member| field(member.name())).collect::<Result<_>>()?
            }
            _ => vec![element],
        };
        let names = unnest.columns.iter().map(|id| self.definitions.columns[*id].name.clone());
        let outputs = unnested.named(0..width).into_iter().chain(names.zip(values)).collect();
        Ok(unnested.project(outputs))
    }
}
