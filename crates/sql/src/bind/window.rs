//! Binds the functions that put rows in windows: `TUMBLE(table, ...)` and its kind in `FROM`, and Flink's older `GROUP
//! BY TUMBLE(...)`, whose bounds are `TUMBLE_START(...)` and the like.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, FunctionArg, FunctionArgExpr, GroupByExpr};
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_plan::logical::{ColumnId, Operator, Window};
use tailrace_plan::window::{BOUND_NAMES, END, START, TIME};

use super::call::{function_name, plain_call};
use super::expr::{ClauseBinder, first_column};
use super::from::FromScopes;
use super::{Binder, BoundRelation, ScopeColumn};

/// Returns a window function's parameters after its input, how many of those are required, and its usage for messages.
fn signature(function: &str) -> Option<(&'static [&'static str], usize, &'static str)> {
    Some(match function {
        "tumble" => {
            (&["timecol", "size", "offset", "fill"], 2, "TUMBLE(table, time, INTERVAL size [, INTERVAL offset])")
        }
        "hop" => (
            &["timecol", "slide", "size", "offset", "fill"],
            3,
            "HOP(table, time, INTERVAL slide, INTERVAL size [, INTERVAL offset])",
        ),
        "cumulate" => (
            &["timecol", "step", "size", "offset"],
            3,
            "CUMULATE(table, time, INTERVAL step, INTERVAL size [, INTERVAL offset])",
        ),
        "session" => (&["timecol", "gap"], 2, "SESSION(table [PARTITION BY keys], time, INTERVAL gap)"),
        "count_window" => (&["size", "slide"], 1, "COUNT_WINDOW(table [PARTITION BY keys], size [, slide])"),
        _ => return None,
    })
}

/// Puts the arguments in the order of `parameters`, or returns `None` if they do not fit. `fill` can be given only by
/// name.
fn in_order<'a>(args: &'a [FunctionArg], parameters: &[&str]) -> Option<Vec<Option<&'a ast::Expr>>> {
    let mut ordered = vec![None; parameters.len()];
    for (position, arg) in args.iter().enumerate() {
        let (name, FunctionArgExpr::Expr(value)) = (match arg {
            FunctionArg::Unnamed(value) => (None, value),
            FunctionArg::Named { name, arg, operator: _ }
            | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, operator: _ } => (Some(name), arg),
            FunctionArg::ExprNamed { name: _, arg: _, operator: _ } => return None,
        }) else {
            return None;
        };
        let named = |name: &ast::Ident| parameters.iter().position(|known| known.eq_ignore_ascii_case(&name.value));
        let position = name.map_or(Some(position).filter(|at| parameters.get(*at) != Some(&"fill")), named)?;
        ordered.get_mut(position)?.replace(value).is_none().then_some(())?;
    }
    Some(ordered)
}

/// Returns the type of a window's bounds.
fn bound_type(window: &Window) -> DataType {
    match window.args.iter().find(|(name, _)| *name == "timecol") {
        None => DataType::Int64,
        Some((_, time)) if matches!(time.ty, DataType::Timestamp(..)) => time.ty.clone(),
        Some(_) => types::TIMESTAMP,
    }
}

impl Binder<'_> {
    /// Binds a window function in `FROM`. Its input has been respelt as `(SELECT * FROM input GROUP BY keys)`, since
    /// the parser's tree has no table arguments.
    pub(super) fn table_function(
        &mut self,
        name: &ast::ObjectName,
        args: &[FunctionArg],
        scopes: FromScopes,
    ) -> Result<BoundRelation> {
        let function = function_name(name);
        let (parameters, required, usage) = signature(&function).ok_or_else(|| {
            let hint = "there are TUMBLE, HOP, CUMULATE, SESSION and COUNT_WINDOW; to read a file, write its path in single quotes";
            Error::unsupported(format!("the table function {}", function.to_uppercase())).hint(hint).near(&function)
        })?;
        let misuse = || {
            Error::query(format!("wrong arguments for {}", function.to_uppercase()))
                .hint(format!("write {usage}"))
                .near(&function)
        };
        let args = in_order(args, &[&["data"], parameters].concat())
            .filter(|args| args[..=required].iter().all(Option::is_some));
        let Some((Some(ast::Expr::Subquery(input)), args)) = args.as_deref().and_then(<[_]>::split_first) else {
            return Err(misuse());
        };
        let select = input.body.as_select().ok_or_else(misuse)?;
        let ([from], GroupByExpr::Expressions(keys, _)) = (&select.from[..], &select.group_by) else {
            return Err(misuse());
        };
        if !from.joins.is_empty() || !(keys.is_empty() || ["session", "count_window"].contains(&&*function)) {
            return Err(misuse());
        }
        let BoundRelation { relation, mut entries } = self.factor(&from.relation, scopes)?;
        let scope = self.scope(entries.clone(), scopes.outer);
        let mut clause = self.clause(&scope, "in a window function");
        let keys = keys
            .iter()
            .flat_map(|key| if let ast::Expr::Tuple(keys) = key { &keys[..] } else { std::slice::from_ref(key) });
        let keys = keys.map(|key| clause.expr(key)).collect::<Result<_>>()?;
        let mut window =
            Window { function: function.clone(), keys, args: vec![], anchor: args[0].and_then(first_column) };
        for (parameter, arg) in parameters.iter().zip(args).filter_map(|(parameter, arg)| Some((*parameter, (*arg)?))) {
            let arg = match plain_call(arg).filter(|(name, _)| function_name(name) == "descriptor") {
                Some((_, columns)) => {
                    in_order(columns, &["column"]).and_then(|columns| columns[0]).ok_or_else(misuse)?
                }
                None => arg,
            };
            let ty = if function == "count_window" { DataType::Int64 } else { types::INTERVAL };
            window.args.push((parameter, clause.expr_like(arg, &ty)?));
        }
        // The new bounds hide those of an earlier window, and are qualified by the input's name, like its other
        // columns.
        for entry in entries.iter_mut().filter(|entry| BOUND_NAMES.contains(&&*entry.name.to_lowercase())) {
            *entry = entry.clone().nameless();
        }
        let table = entries.first().and_then(|entry| entry.table.clone());
        let bounds: [ScopeColumn; 3] = BOUND_NAMES.map(|name| self.entry(table.as_deref(), name, bound_type(&window)));
        Ok(self.bound(Operator::Window(relation.into(), window), [entries, bounds.into()].concat()))
    }
}

/// The window of `GROUP BY TUMBLE(...)`, and the columns of its bounds.
pub(super) struct GroupWindow {
    pub window: Window,
    pub bounds: [ColumnId; 3],
}

/// Splits a name such as `tumble_start` into its window function and the index of the bound that it stands for.
pub(super) fn group_window_part(name: &str) -> Option<(&str, usize)> {
    let (function, suffix) = name.split_once('_').unwrap_or((name, ""));
    let bound = match suffix {
        "" | "end" => END,
        "start" => START,
        "rowtime" | "proctime" => TIME,
        _ => return None,
    };
    ["tumble", "hop", "session"].contains(&function).then_some((function, bound))
}

impl ClauseBinder<'_, '_, '_> {
    /// Binds a bound of the window in `GROUP BY`. The first such call there declares the window.
    pub(super) fn group_window_bound(
        &mut self,
        name: &str,
        (function, bound): (&str, usize),
        args: &[&ast::Expr],
    ) -> Result<Expr> {
        let (parameters, ..) = signature(function).unwrap_or_default();
        // The time is always an input column, even if an output has the same name.
        let mut clause = self.binder.clause(self.scope, "in a window's arguments");
        let values = args.iter().map(|arg| clause.expr_like(arg, &types::INTERVAL)).collect::<Result<Vec<_>>>()?;
        let given = parameters.iter().filter(|name| **name != "fill").copied().zip(values);
        let window = Window {
            function: function.into(),
            keys: vec![],
            args: given.collect(),
            anchor: args.first().copied().and_then(first_column),
        };
        let Some(select) =
            self.select.as_deref_mut().filter(|select| select.group_window.is_some() || select.is_binding_keys)
        else {
            let error = Error::query(format!("{} needs its window in GROUP BY", name.to_uppercase()));
            return Err(error.hint("or write FROM TUMBLE(table, time, size) ... GROUP BY window_start").near(name));
        };
        let fits = select
            .group_window
            .as_ref()
            .is_none_or(|known| (&known.window.function, &known.window.args) == (&window.function, &window.args));
        if !fits || window.args.len() != args.len() || args.len() < 2 {
            let error = Error::query(format!("wrong arguments for {}", function.to_uppercase()));
            return Err(error
                .hint("give the window and each of its bounds the same time and intervals")
                .near(function));
        }
        let definitions = &mut self.binder.definitions;
        let known = select.group_window.get_or_insert_with(|| GroupWindow {
            bounds: BOUND_NAMES.map(|name| definitions.add(name, bound_type(&window))),
            window,
        });
        Ok(definitions.column(known.bounds[bound]))
    }
}
