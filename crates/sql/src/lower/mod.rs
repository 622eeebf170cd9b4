//! DataFusion's logical plan as ours. A lowered plan has its columns in the same positions,
//! and after them the outer columns of the subquery that it is in.

pub mod expr;
mod group;
mod join;
mod order;
mod over;
mod subquery;
mod window;

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{self as df, Distinct, FetchType, LogicalPlan, SkipType};
use tailrace_plan::expr::{Expr, ScalarValue};
use tailrace_plan::functions::{self, Context, cast};
use tailrace_plan::node::{MAX_NODES, Plan, SortKey};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::{Notify, Sampled};
use tailrace_plan::text::time::EpochUnit;
use tailrace_plan::{Error, Result, types};

use self::expr::Scope;
use self::subquery::{Outer, free};
use crate::TableName;
use crate::names::Names;
use crate::relation::{Custom, Kind};

pub struct Lowering<'a> {
    pub tables: &'a HashMap<TableName, Plan>,
    pub names: &'a Names,
    pub context: &'a Context,
    pub settings: &'a Settings,
    pub notify: &'a Notify,
    /// The nodes lowered so far. A `WITH` query is lowered again wherever it is named.
    pub nodes: usize,
    pub outer: Option<Outer>,
}

/// A column or expression as an event time. `sampled` is what is known of it if it is a number.
pub fn event_time(time: Expr, name: &str, sampled: impl FnOnce() -> Vec<Sampled>, notify: &Notify) -> Result<Expr> {
    match &time.ty {
        DataType::Timestamp(..) => Ok(time),
        DataType::Date32 | DataType::Null => time.cast(&types::TIMESTAMP),
        ty if ty.is_numeric() => {
            let sampled = sampled();
            let agreed = sampled.first().filter(|first| sampled.iter().all(|other| other.unit == first.unit));
            let Some(Sampled { unit: Some(unit), unit_declared, .. }) = agreed else {
                return Err(EpochUnit::unknown(name).hint("or convert it yourself, as with to_timestamp_millis").near(name));
            };
            if !unit_declared {
                notify(unit.notice(name));
            }
            cast::from_epoch(time, *unit, &types::TIMESTAMP)
        }
        ty => Err(Error::query(format!("\"{name}\" is used as a time, but it is {}", types::name(ty)))
            .hint("declare it as TIMESTAMP, with the option timestamp_format if it is spelt unusually; or convert it with strptime")
            .near(name)),
    }
}

fn custom(plan: &LogicalPlan) -> Option<&Custom> {
    if let LogicalPlan::Extension(extension) = plan { extension.node.as_any().downcast_ref() } else { None }
}

/// The `UNNEST` that a plan is, under its aliases.
fn as_unnest(plan: &LogicalPlan) -> Option<(&df::Expr, bool)> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => as_unnest(&alias.input),
        LogicalPlan::Subquery(subquery) => as_unnest(&subquery.subquery),
        LogicalPlan::Projection(renaming) => {
            let columns = renaming.input.schema().columns().into_iter().map(df::Expr::Column);
            as_unnest(&renaming.input).filter(|_| renaming.expr.iter().map(|expr| expr.clone().unalias()).eq(columns))
        }
        _ => custom(plan).and_then(|node| {
            if let Kind::Unnest { spreads } = node.kind { Some((&node.exprs[0], spreads)) } else { None }
        }),
    }
}

fn one_row() -> Result<Plan> {
    Ok(Plan::constant(types::batch(vec![], 1)?))
}

impl<'a> Lowering<'a> {
    fn scope<'s>(&self, schema: &'s DFSchema, plan: &'s Plan) -> Scope<'s>
    where
        'a: 's,
    {
        self.scope_of(schema, &plan.columns)
    }

    fn scope_of<'s>(&self, schema: &'s DFSchema, columns: &'s [tailrace_plan::source::Column]) -> Scope<'s>
    where
        'a: 's,
    {
        let outer = self.outer.iter().flat_map(|outer| outer.columns.iter().cloned()).zip(schema.fields().len()..);
        Scope { outer: outer.collect(), ..Scope::new(schema, columns, self.context) }
    }

    /// The outer columns of rows of `schema`.
    fn outer_columns(&self, schema: &DFSchema, plan: &Plan) -> Vec<(String, Expr)> {
        plan.named((schema.fields().len()..).take(self.outer_width()))
    }

    pub fn lower(&mut self, plan: &LogicalPlan) -> Result<Plan> {
        let lowered = self.lower_node(plan)?;
        // Columns are found by position, so one too many would put other values under a name.
        if lowered.columns.len() != plan.schema().fields().len() + self.outer_width() {
            return Err(Error::internal(format!("{} has the wrong number of columns", plan.display())));
        }
        Ok(lowered)
    }

    fn lower_node(&mut self, plan: &LogicalPlan) -> Result<Plan> {
        self.nodes += 1;
        if self.nodes > MAX_NODES {
            return Err(Error::query(format!("the query has more than {MAX_NODES} steps, which is the limit")));
        }
        if self.outer.is_some() && free(plan).is_empty() {
            let rows = self.apart(|this| this.lower(plan))?;
            return self.with_outer(rows, plan.schema(), &mut vec![]);
        }
        if let Some(unnest) = as_unnest(plan) {
            let rows = self.domain().map_or_else(one_row, Ok)?;
            let unnested = self.unnest(rows, &DFSchema::empty(), unnest, plan.schema(), false)?;
            let outputs = unnested.named((self.outer_width()..unnested.columns.len()).chain(0..self.outer_width()));
            return Ok(unnested.project(outputs));
        }
        match plan {
            LogicalPlan::Projection(projection) => {
                let (input, schema) = (self.lower(&projection.input)?, projection.input.schema());
                let (input, subqueries) = self.with_subqueries(input, schema, &projection.expr)?;
                let outputs =
                    self.named(&projection.expr, &Scope { subqueries: &subqueries, ..self.scope(schema, &input) })?;
                let outputs = [outputs, self.outer_columns(schema, &input)].concat();
                Ok(input.project(outputs))
            }
            LogicalPlan::Filter(filter) => self.filter(&filter.input, &split_conjunction(&filter.predicate)),
            LogicalPlan::SubqueryAlias(alias) => self.lower(&alias.input),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let input = self.lower(input)?;
                let keys = input.named(0..input.columns.len());
                input.aggregate(keys, vec![], self.settings)
            }
            LogicalPlan::Join(_) => self.filter(plan, &[]),
            LogicalPlan::Union(_) => {
                let (mut branches, mut rest) = (vec![], vec![plan]);
                while let Some(next) = rest.pop() {
                    match next {
                        LogicalPlan::Union(union) => rest.extend(union.inputs.iter().rev().map(AsRef::as_ref)),
                        branch => branches.push(self.lower(branch)?),
                    }
                }
                Plan::union(branches)
            }
            LogicalPlan::Sort(sort) => {
                let (input, schema) = (self.lower(&sort.input)?, sort.input.schema());
                let outputs = input.named(0..input.columns.len());
                let (input, subqueries) = self.with_subqueries(input, schema, sort.expr.iter().map(|key| &key.expr))?;
                let keys = Scope { subqueries: &subqueries, ..self.scope(schema, &input) }.sort_keys(&sort.expr)?;
                Ok(input.sort(keys).project(outputs))
            }
            LogicalPlan::Limit(limit) => match (limit.get_skip_type(), limit.get_fetch_type()) {
                (Ok(SkipType::Literal(offset)), Ok(FetchType::Literal(rows))) => {
                    let input = self.lower(&limit.input)?;
                    match self.outer_width() {
                        0 => Ok(input.limit(offset, rows)),
                        keys => input.limit_each(keys, offset, rows, self.settings),
                    }
                }
                _ => Err(Error::query("LIMIT and OFFSET take a whole number, 0 or more").near("limit")),
            },
            LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => one_row(),
            LogicalPlan::Values(_) | LogicalPlan::Extension(_) if self.outer.is_some() => {
                Err(Error::unsupported("naming an outer column in VALUES, or under a window function,"))
            }
            LogicalPlan::Values(values) => self.values(values),
            LogicalPlan::Unnest(unnest) => self.unnest_in_select(unnest),
            LogicalPlan::Extension(_) => match custom(plan) {
                Some(Custom { kind: Kind::Table(name), .. }) => Ok(self.tables[name].clone()),
                Some(Custom { kind: Kind::Window { function, keys, parameters }, inputs, exprs, .. }) => {
                    let (input, (keys, args)) = (self.lower(&inputs[0])?, exprs.split_at(*keys));
                    self.window(
                        input,
                        inputs[0].schema(),
                        function,
                        keys,
                        &parameters.iter().copied().zip(args).collect(),
                    )
                }
                _ => Err(Error::internal("a plan has a node that is not ours")),
            },
            LogicalPlan::Window(window) => self.over(window),
            LogicalPlan::Distinct(Distinct::On(on)) => {
                let (input, schema) = (self.lower(&on.input)?, on.input.schema());
                let (scope, outer) = (self.scope(schema, &input), self.outer_columns(schema, &input));
                let (own, keys) = (self.named(&on.select_expr, &scope)?, self.named(&on.on_expr, &scope)?);
                let mut order = scope.sort_keys(on.sort_expr.as_deref().unwrap_or_default())?;
                order.retain(|term| !keys.iter().any(|(_, key)| *key == term.value));
                let (width, count) = (own.len() + outer.len(), outer.len() + keys.len());
                let first = input.sort(order).project([own, outer, keys].concat()).limit_each(
                    count,
                    0,
                    Some(1),
                    self.settings,
                )?;
                // The keys are the first terms of the order.
                let (outputs, terms) =
                    (first.named(0..width), on.sort_expr.iter().flatten().zip(width..first.columns.len()));
                let key = |(term, column): (&df::SortExpr, usize)| SortKey {
                    value: first.column(column),
                    descending: !term.asc,
                    nulls_first: term.nulls_first,
                };
                let order: Vec<SortKey> = terms.map(key).collect();
                Ok(if order.is_empty() || first.is_endless() { first } else { first.sort(order) }.project(outputs))
            }
            LogicalPlan::Subquery(lateral) => self.lower(&lateral.subquery),

            other => Err(Error::unsupported(other.display())),
        }
    }

    /// Expressions with their names: an alias as it was written, and a column as it was declared.
    fn named(&self, exprs: &[df::Expr], scope: &Scope) -> Result<Vec<(String, Expr)>> {
        let names: Vec<String> = scope.columns.iter().map(|column| column.name.clone()).collect();
        let name = |expr: &df::Expr| {
            let lowered = scope.lower(expr)?;
            Ok(match (expr, lowered.as_column()) {
                (df::Expr::Alias(alias), _) => (self.names.spelling(&alias.name).to_owned(), lowered),
                (_, Some(column)) => (names[column].clone(), lowered),
                _ => (lowered.show(&names), lowered),
            })
        };
        exprs.iter().map(name).collect()
    }

    /// `input`, with the columns `added` of an `UNNEST` in `FROM`.
    fn unnest(
        &self,
        input: Plan,
        schema: &DFSchema,
        (array, spreads): (&df::Expr, bool),
        added: &DFSchema,
        outer: bool,
    ) -> Result<Plan> {
        let (array, width) = (self.scope(schema, &input).lower(array)?, input.columns.len());
        let unnested = input.unnest("unnest", array, outer)?;
        let values = if spreads { self.fields(unnested.column(width))? } else { unnested.named([width]) };
        let renamed = added
            .fields()
            .iter()
            .zip(values)
            .map(|(field, (_, value))| (self.names.spelling(field.name()).to_owned(), value));
        let outputs = unnested.named(0..width).into_iter().chain(renamed).collect();
        Ok(unnested.project(outputs))
    }

    fn fields(&self, row: Expr) -> Result<Vec<(String, Expr)>> {
        let DataType::Struct(fields) = &row.ty else { return Err(Error::query("only a ROW has fields")) };
        let field = |name: &String| {
            Ok((
                name.clone(),
                functions::call("get_field", vec![row.clone(), Expr::literal(name.as_str())], self.context)?,
            ))
        };
        fields.iter().map(|own| field(own.name())).collect()
    }

    /// DataFusion puts the element in the place of the array.
    fn unnest_in_select(&mut self, unnest: &df::Unnest) -> Result<Plan> {
        let ([(column, df::ColumnUnnestList { depth: 1, .. })], []) =
            (&unnest.list_type_columns[..], &unnest.struct_type_columns[..])
        else {
            return Err(Error::unsupported("UNNEST of a ROW, or of several arrays in one SELECT")
                .hint("put each UNNEST in FROM")
                .near("unnest"));
        };
        let input = self.lower(&unnest.input)?;
        let (array, width) = (input.column(*column), input.columns.len());
        let unnested = input.unnest("unnest", array, false)?;
        let outputs = unnested.named((0..width).map(|index| if index == *column { width } else { index }));
        Ok(unnested.project(outputs))
    }

    /// A table of constants if it is one, and otherwise a union of single rows.
    fn values(&self, values: &df::Values) -> Result<Plan> {
        let nothing = DFSchema::empty();
        let scope = Scope::new(&nothing, &[], self.context);
        let column = |index: usize| {
            Expr::unify(scope.lower_all(values.values.iter().map(|row| &row[index]))?, "the rows of VALUES")
        };
        let columns = (0..values.schema.fields().len()).map(column).collect::<Result<Vec<_>>>()?;
        let name = |index: usize| values.schema.field(index).name().clone();
        let array = |column: &Vec<Expr>| {
            ScalarValue::iter_to_array(
                column.iter().map(|cell| cell.as_literal().cloned()).collect::<Option<Vec<_>>>()?,
            )
            .ok()
        };
        if let Some(arrays) = columns.iter().map(array).collect() {
            let plan = Plan::constant(types::batch(arrays, values.values.len())?);
            let outputs = (0..columns.len()).map(|index| (name(index), plan.column(index))).collect();
            return Ok(plan.project(outputs));
        }
        let row = |row: usize| {
            Ok(one_row()?
                .project(columns.iter().enumerate().map(|(index, cells)| (name(index), cells[row].clone())).collect()))
        };
        Plan::union((0..values.values.len()).map(row).collect::<Result<_>>()?)
    }
}
