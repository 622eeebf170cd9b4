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
    /// A window function over one input. The expressions are so many keys, then the arguments that
    /// were given of these parameters.
    Window {
        function: String,
        keys: usize,
        parameters: Vec<&'static str>,
    },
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
            other => return Ok(RelationPlanning::Original(other.into())),
        };
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, alias).into()))
    }
}

/// The arguments in the order of `parameters`.
fn in_order(args: Vec<FunctionArg>, parameters: &[&str]) -> Option<Vec<Option<ast::Expr>>> {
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
        let named = |name: String| parameters.iter().position(|known| known.eq_ignore_ascii_case(&name));
        let position = name.map_or(Some(position).filter(|at| parameters.get(*at) != Some(&"fill")), named)?;
        ordered.get_mut(position)?.replace(value).is_none().then_some(())?;
    }
    Some(ordered)
}

/// A window function's parameters, how many of them are required, and how it is written.
pub fn signature(function: &str) -> Option<(&'static [&'static str], usize, &'static str)> {
    Some(match function {
        "tumble" => (
            &["data", "timecol", "size", "offset", "fill"],
            3,
            "TUMBLE(table, time, INTERVAL size [, INTERVAL offset])",
        ),
        "hop" => (
            &["data", "timecol", "slide", "size", "offset", "fill"],
            4,
            "HOP(table, time, INTERVAL slide, INTERVAL size [, INTERVAL offset])",
        ),
        "cumulate" => (
            &["data", "timecol", "step", "size", "offset"],
            4,
            "CUMULATE(table, time, INTERVAL step, INTERVAL size [, INTERVAL offset])",
        ),
        "session" => (&["data", "timecol", "gap"], 3, "SESSION(table [PARTITION BY keys], time, INTERVAL gap)"),
        "count_window" => (&["data", "size", "slide"], 2, "COUNT_WINDOW(table [PARTITION BY keys], size [, slide])"),
        _ => return None,
    })
}

fn window(name: &str, args: Vec<FunctionArg>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let (parameters, required, usage) = signature(name).ok_or_else(|| {
        let hint = "there are TUMBLE, HOP, CUMULATE, SESSION and COUNT_WINDOW; to read a file, write its path in single quotes";
        wrap(Error::unsupported(format!("the table function {}", name.to_uppercase())).hint(hint).near(name))
    })?;
    let misuse = || {
        wrap(
            Error::query(format!("wrong arguments for {}", name.to_uppercase()))
                .hint(format!("write {usage}"))
                .near(name),
        )
    };
    let mut args =
        in_order(args, parameters).filter(|args| args[..required].iter().all(Option::is_some)).ok_or_else(misuse)?;
    let Some(ast::Expr::Subquery(query)) = args[0].take() else { return Err(misuse()) };
    let select = query.body.as_select().ok_or_else(misuse)?;
    let (Some(from), ast::GroupByExpr::Expressions(keys, _)) = (select.from.first(), &select.group_by) else {
        return Err(misuse());
    };
    if !from.joins.is_empty() || !(keys.is_empty() || ["session", "count_window"].contains(&name)) {
        return Err(misuse());
    }
    let input = context.plan(from.relation.clone())?;
    if let Some(ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. })) = &args[1]
        && name.to_string() == "descriptor"
    {
        args[1] =
            Some(in_order(list.args.clone(), &["column"]).and_then(|mut columns| columns.pop()?).ok_or_else(misuse)?);
    }
    let keys: Vec<ast::Expr> = keys
        .iter()
        .flat_map(|key| if let ast::Expr::Tuple(keys) = key { keys.clone() } else { vec![key.clone()] })
        .collect();
    let given = parameters.iter().zip(&args).filter(|(_, arg)| arg.is_some()).map(|(name, _)| *name).collect();
    let kind = Kind::Window { function: name.into(), keys: keys.len(), parameters: given };
    let (time, args) = (keys.len(), keys.into_iter().chain(args.into_iter().flatten()));
    let exprs = args.map(|arg| context.sql_to_expr(arg, input.schema())).collect::<Result<Vec<_>>>()?;
    let ty = match exprs[time].get_type(input.schema())? {
        _ if name == "count_window" => DataType::Int64,
        ty @ DataType::Timestamp(..) => ty,
        _ => types::TIMESTAMP,
    };
    // The bounds hide those of an earlier window, and go by the input's name as its own columns do.
    let hide =
        |(table, field): (Option<&TableReference>, &Arc<Field>)| match BOUND_NAMES.contains(&field.name().as_str()) {
            true => column(&format!("{MADE_UP}{}:{}", input.schema().fields().len(), field.name()), field.data_type()),
            false => (table.cloned(), field.clone()),
        };
    let mut columns: Columns = input.schema().iter().map(hide).collect();
    let table = input.schema().iter().next().and_then(|(table, _)| table.cloned());
    columns.extend(BOUND_NAMES.map(|name| (table.clone(), column(name, &ty).1)));
    node(kind, vec![input], exprs, columns)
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
