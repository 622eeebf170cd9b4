//! What stands in `FROM`: tables, window functions and `UNNEST`, as nodes in DataFusion's plan.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::{DFSchema, DFSchemaRef, Result, TableReference};
use datafusion_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion_expr::{Expr, ExprSchemable, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion_sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments, TableAlias, TableFactor};
use tailrace_plan::node::Plan;
use tailrace_plan::window::BOUND_NAMES;
use tailrace_plan::{Error, types};

use crate::TableName;
use crate::errors::wrap;
use crate::names::{MADE_UP, Names, table_name};
use crate::rewrite::{call, text};

/// A node of our own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Custom {
    pub kind: Kind,
    pub inputs: Vec<LogicalPlan>,
    pub exprs: Vec<Expr>,
    pub schema: DFSchemaRef,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Table(TableName),
    /// Over one input. The expressions are the time, the slide, the size and perhaps the offset.
    Window,
    /// Of one expression, over the tables to its left. It has a column for each field if it spreads.
    Unnest {
        spreads: bool,
    },
}

impl PartialOrd for Custom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Custom {
    fn name(&self) -> &str {
        "Tailrace"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.exprs.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.kind)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Custom { exprs, inputs, ..self.clone() })
    }
}

/// The tables and views that a query names.
#[derive(Default)]
pub struct Relations {
    pub tables: Arc<HashMap<TableName, Plan>>,
    pub names: Names,
}

impl fmt::Debug for Relations {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_set().entries(self.tables.keys()).finish()
    }
}

type Columns = Vec<(Option<TableReference>, Arc<Field>)>;

fn node(kind: Kind, inputs: Vec<LogicalPlan>, exprs: Vec<Expr>, columns: Columns) -> Result<LogicalPlan> {
    let schema = Arc::new(DFSchema::new_with_metadata(columns, HashMap::new())?);
    Ok(LogicalPlan::Extension(Extension { node: Arc::new(Custom { kind, inputs, exprs, schema }) }))
}

fn column(name: &str, ty: &DataType) -> (Option<TableReference>, Arc<Field>) {
    (None, Arc::new(Field::new(name, ty.clone(), true)))
}

impl RelationPlanner for Relations {
    fn plan_relation(&self, factor: TableFactor, context: &mut dyn RelationPlannerContext) -> Result<RelationPlanning> {
        let (plan, alias) = match factor {
            TableFactor::Table { version: Some(_), .. } => {
                return Err(wrap(Error::unsupported("FOR SYSTEM_TIME AS OF")));
            }
            TableFactor::Table { sample: Some(_), .. } => return Err(wrap(Error::unsupported("TABLESAMPLE"))),
            TableFactor::Table { name, alias, args: Some(args), .. } => {
                (window(&name.to_string(), args.args, context)?, alias)
            }
            TableFactor::TableFunction {
                expr: ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }),
                alias,
            } => (window(&name.to_string(), list.args, context)?, alias),
            TableFactor::Table { ref name, ref alias, .. } => {
                let name = table_name(name);
                let is_defined = matches!(&name, TableName::Named(name) if context.get_cte(&TableReference::bare(name.as_str())).is_some());
                let Some(plan) = self.tables.get(&name).filter(|_| !is_defined) else {
                    return Ok(RelationPlanning::Original(factor.into()));
                };
                let names = self.names.fold_all(plan.columns.iter().map(|column| column.name.as_str()));
                let columns = names.iter().zip(&plan.columns).map(|(name, own)| column(name, &own.ty)).collect();

                (node(Kind::Table(name), vec![], vec![], columns)?, alias.clone())
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality: false, .. }
                if array_exprs.len() == 1 =>
            {
                (unnest(array_exprs[0].clone(), alias.as_ref(), context)?, alias)
            }
            TableFactor::NestedJoin { ref table_with_joins, ref alias } => {
                match crate::using::plan(table_with_joins, &self.names.copies, context)? {
                    Some(plan) => (plan, alias.clone()),
                    None => return Ok(RelationPlanning::Original(factor.into())),
                }
            }
            TableFactor::UNNEST { .. } => {
                return Err(wrap(Error::unsupported("UNNEST of several arrays, or with positions").near("unnest")));
            }
            TableFactor::MatchRecognize { .. } => {
                return Err(wrap(Error::unsupported("MATCH_RECOGNIZE").near("match_recognize")));
            }
            other => return Ok(RelationPlanning::Original(other.into())),
        };
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, alias).into()))
    }
}

/// The arguments in the order of `parameters`, of which the last may be missing.
fn in_order(args: Vec<FunctionArg>, parameters: &[&str]) -> Option<Vec<ast::Expr>> {
    let mut ordered = vec![None; parameters.len()];
    for (position, arg) in args.into_iter().enumerate() {
        let (name, FunctionArgExpr::Expr(value)) = (match arg {
            FunctionArg::Unnamed(value) => (None, value),
            FunctionArg::Named { name, arg, .. }
            | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, .. } => (Some(name.value), arg),
            FunctionArg::ExprNamed { .. } => return None,
        }) else {
            return None;
        };
        let position =
            name.map_or(Some(position), |name| parameters.iter().position(|known| known.eq_ignore_ascii_case(&name)))?;
        ordered.get_mut(position)?.replace(value).is_none().then_some(())?;
    }
    ordered.pop_if(|last| last.is_none());
    ordered.into_iter().collect()
}

fn window(name: &str, args: Vec<FunctionArg>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let (parameters, usage): (&[&str], _) = match name {
        "tumble" => (&["data", "timecol", "size", "offset"], "TUMBLE(table, time, INTERVAL size [, INTERVAL offset])"),
        "hop" => (
            &["data", "timecol", "slide", "size", "offset"],
            "HOP(table, time, INTERVAL slide, INTERVAL size [, INTERVAL offset])",
        ),
        _ => {
            let error = Error::unsupported(format!("the table function {}", name.to_uppercase()));
            return Err(wrap(
                error.hint("there are TUMBLE and HOP; to read a file, write its path in single quotes").near(name),
            ));
        }
    };
    let misuse = || {
        wrap(
            Error::query(format!("wrong arguments for {}", name.to_uppercase()))
                .hint(format!("write {usage}"))
                .near(name),
        )
    };
    let mut args = in_order(args, parameters).ok_or_else(misuse)?.into_iter();
    let (Some(ast::Expr::Subquery(query)), Some(time)) = (args.next(), args.next()) else { return Err(misuse()) };
    let input = query
        .body
        .as_select()
        .and_then(|select| select.from.first())
        .filter(|from| from.joins.is_empty())
        .ok_or_else(misuse)?;
    let input = context.plan(input.relation.clone())?;
    let time = match time {
        ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. })
            if name.to_string() == "descriptor" =>
        {
            in_order(list.args, &["column", ""]).filter(|columns| columns.len() == 1).ok_or_else(misuse)?.remove(0)
        }
        time => time,
    };
    let mut exprs = [time]
        .into_iter()
        .chain(args)
        .map(|arg| context.sql_to_expr(arg, input.schema()))
        .collect::<Result<Vec<_>>>()?;
    if name == "tumble" {
        exprs.insert(1, exprs[1].clone());
    }
    let ty = Some(exprs[0].get_type(input.schema())?)
        .filter(|ty| matches!(ty, DataType::Timestamp(..)))
        .unwrap_or(types::TIMESTAMP);
    // The bounds hide those of an earlier window, and go by the input's name as its own columns do.
    let hide =
        |(table, field): (Option<&TableReference>, &Arc<Field>)| match BOUND_NAMES.contains(&field.name().as_str()) {
            true => column(&format!("{MADE_UP}{}:{}", input.schema().fields().len(), field.name()), field.data_type()),
            false => (table.cloned(), field.clone()),
        };
    let mut columns: Columns = input.schema().iter().map(hide).collect();
    let table = input.schema().iter().next().and_then(|(table, _)| table.cloned());
    columns.extend(BOUND_NAMES.map(|name| (table.clone(), column(name, &ty).1)));
    node(Kind::Window, vec![input], exprs, columns)
}

fn unnest(
    mut array: ast::Expr,
    alias: Option<&TableAlias>,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    let nothing = DFSchema::empty();
    // DataFusion cannot follow `a.b` into a column of the tables to the left, so that is spelt out.
    let _ = ast::visit_expressions_mut(&mut array, |expr| {
        if let ast::Expr::CompoundIdentifier(parts) = expr.clone() {
            let qualified = ast::Expr::CompoundIdentifier(parts[..2].to_vec());
            let (column, used) = if context.sql_to_expr(qualified.clone(), &nothing).is_ok() {
                (qualified, 2)
            } else {
                (ast::Expr::Identifier(parts[0].clone()), 1)
            };
            let path = parts[used..].iter().map(|part| text(&part.value));
            *expr = if used == parts.len() {
                column
            } else {
                call("get_field", [column].into_iter().chain(path).collect())
            };
        }
        ControlFlow::<()>::Continue(())
    });
    let array = context.sql_to_expr(array, &nothing)?;
    let element = if let DataType::List(element) = array.get_type(&nothing)? {
        element.data_type().clone()
    } else {
        DataType::Null
    };
    let (columns, spreads) = match (&element, alias) {
        (DataType::Struct(fields), Some(alias)) if alias.columns.len() > 1 => {
            (fields.iter().map(|field| column(field.name(), field.data_type())).collect(), true)
        }
        _ => (vec![column(alias.map_or("unnest", |alias| &alias.name.value), &element)], false),
    };
    node(Kind::Unnest { spreads }, vec![], vec![array], columns)
}
