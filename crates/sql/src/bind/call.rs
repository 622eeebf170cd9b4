//! Binds calls of scalar functions, of aggregates, and with `OVER`.

use arrow::datatypes::DataType;
use sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, NamedWindowExpr, OrderBySort,
    WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use tailrace_common::{Error, Result, text};
use tailrace_expr::aggregate::{self, Call};
use tailrace_expr::{Expr, SortKey, functions};
use tailrace_plan::logical::{ColumnId, OverCall};
use tailrace_plan::over::{self, Frame};

use super::expr::{Aliases, ClauseBinder};
use super::scope::{Visibility, anchor, undefined_table};
use super::select::SelectState;
use super::window::group_window_part;
use super::{from, literal, refuse};
use crate::syntax::WINDOW_FUNCTIONS;

/// The aggregates for which `WITHIN GROUP` is an order. For any other aggregate it supplies the first argument.
const LISTS: [&str; 5] = ["array_agg", "list", "string_agg", "listagg", "group_concat"];

/// Returns a function's name in lower case, without the schema `pg_catalog`.
pub(super) fn function_name(name: &ast::ObjectName) -> String {
    let parts =
        name.0.iter().map(|part| part.as_ident().map_or_else(|| part.to_string(), |ident| ident.value.to_lowercase()));
    let name = Vec::from_iter(parts).join(".");
    name.strip_prefix("pg_catalog.").map_or_else(|| name.clone(), String::from)
}

/// Returns the name and the arguments of a call that has no other clause.
pub(super) fn plain_call(expr: &ast::Expr) -> Option<(&ast::ObjectName, &[FunctionArg])> {
    let ast::Expr::Function(function) = expr else { return None };
    let ast::Function {
        name,
        uses_odbc_syntax: _,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(list),
        within_group,
        filter: None,
        null_treatment: None,
        over: None,
    } = function
    else {
        return None;
    };
    let ast::FunctionArgumentList { duplicate_treatment, args, clauses } = list;
    (duplicate_treatment.is_none() && clauses.is_empty() && within_group.is_empty()).then_some((name, args))
}

pub(super) fn plain_argument(arg: &FunctionArg) -> Option<&ast::Expr> {
    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = arg { Some(expr) } else { None }
}

/// Makes the sort key for a term of `ORDER BY` whose value is bound. As in PostgreSQL, NULL is greater than every
/// value.
pub(super) fn sort_key(term: &ast::OrderByExpr, value: Expr) -> Result<SortKey> {
    let ast::OrderByExpr { expr: _, options: ast::OrderByOptions { sort, nulls_first }, with_fill } = term;
    refuse([(with_fill.is_some(), "WITH FILL")])?;
    let descending = match sort {
        None | Some(OrderBySort::Asc) => false,
        Some(OrderBySort::Desc) => true,
        Some(OrderBySort::Using(operator)) => match &*function_name(operator) {
            "<" => false,
            ">" => true,
            _ => return Err(Error::query("USING in ORDER BY takes < or >").near("using")),
        },
    };
    Ok(SortKey { value, descending, nulls_first: nulls_first.unwrap_or(descending) })
}

/// The clauses of a call that we support.
#[derive(Default)]
struct CallSyntax<'a> {
    name: String,
    args: &'a [FunctionArg],
    is_distinct: bool,
    order: &'a [ast::OrderByExpr],
    within_group: &'a [ast::OrderByExpr],
    filter: Option<&'a ast::Expr>,
    nulls: Option<ast::NullTreatment>,
    returning: Option<&'a ast::DataType>,
    over: Option<&'a WindowType>,
}

impl<'a> CallSyntax<'a> {
    fn of(function: &'a ast::Function) -> Result<CallSyntax<'a>> {
        let ast::Function { name, uses_odbc_syntax: _, parameters, args, within_group, filter, null_treatment, over } =
            function;
        let name = function_name(name);
        if !matches!(parameters, FunctionArguments::None) {
            return Err(Error::unsupported("a call with two lists of arguments").near(name));
        }
        let mut parts = CallSyntax {
            name,
            within_group,
            filter: filter.as_deref(),
            nulls: *null_treatment,
            over: over.as_ref(),
            ..CallSyntax::default()
        };
        let ast::FunctionArgumentList { duplicate_treatment, args, clauses } = match args {
            FunctionArguments::None => return Ok(parts),
            FunctionArguments::Subquery(_) => {
                return Err(Error::unsupported(format!("{}(SELECT ...)", parts.name)).near(parts.name));
            }
            FunctionArguments::List(list) => list,
        };
        (parts.args, parts.is_distinct) = (args, *duplicate_treatment == Some(ast::DuplicateTreatment::Distinct));
        for clause in clauses {
            use FunctionArgumentClause::*;
            match clause {
                IgnoreOrRespectNulls(nulls) => parts.nulls = Some(*nulls),
                OrderBy(order) => parts.order = order,
                JsonReturningClause(ast::JsonReturningClause { data_type }) => parts.returning = Some(data_type),
                Where(_) | Limit(_) | OnOverflow(_) | Having(_) | Separator(_) | JsonNullClause(_) => {
                    return Err(Error::unsupported(format!("{clause} in a call")).near(parts.name));
                }
            }
        }
        Ok(parts)
    }

    fn plain_args(&self) -> Result<Vec<&'a ast::Expr>> {
        let refusal = |arg: &FunctionArg| match arg {
            FunctionArg::Unnamed(_) => Error::query(format!("{} does not take *", self.name)),
            _ => Error::unsupported(format!("naming an argument of {}", self.name)),
        };
        self.args.iter().map(|arg| plain_argument(arg).ok_or_else(|| refusal(arg).near(&self.name))).collect()
    }
}

impl ClauseBinder<'_, '_, '_> {
    pub(super) fn function(&mut self, function: &ast::Function) -> Result<Expr> {
        if let (FunctionArguments::Subquery(query), "array") = (&function.args, &*function_name(&function.name)) {
            return self.array_of_rows(query);
        }
        let parts = CallSyntax::of(function)?;
        let name = &*parts.name;
        let registered = &self.binder.context.functions;
        let is_scalar = functions::exists(name) || registered.scalar(name).is_some();
        let is_aggregate = aggregate::names().any(|known| known == name) || registered.aggregate(name).is_some();
        let value = match parts.over {
            _ if is_scalar || name == "unnest" || group_window_part(name).is_some() => self.scalar(&parts)?,
            Some(over) if is_aggregate || aggregate::WINDOW_FUNCTIONS.contains(&name) => self.over(&parts, over)?,
            None if is_aggregate => self.aggregate(&parts)?,
            // The parser takes such words as `user` for calls with no brackets.
            None if let (FunctionArguments::None, [part]) = (&function.args, &function.name.0[..])
                && let Some(word) = part.as_ident() =>
            {
                self.name(std::slice::from_ref(word))?
            }
            _ if self.binder.system.is_some_and(|system| system.has_function(name)) => self.scalar(&parts)?,
            _ => return Err(undefined(name)),
        };
        match parts.returning {
            Some(ty) => self.convert(value, ty, true),
            None => Ok(value),
        }
    }

    fn scalar(&mut self, parts: &CallSyntax) -> Result<Expr> {
        let CallSyntax { name, args: _, is_distinct, order, within_group, filter, nulls, returning: _, over } = parts;
        if *is_distinct
            || over.is_some()
            || filter.is_some()
            || nulls.is_some()
            || !order.is_empty()
            || !within_group.is_empty()
        {
            return Err(Error::query(format!(
                "{name} is no aggregate, and takes no OVER, FILTER, DISTINCT or WITHIN GROUP"
            ))
            .near(name));
        }
        let args = parts.plain_args()?;
        let context = self.binder.context;
        let args = match (&**name, &args[..]) {
            ("unnest", [list]) => return self.array(list).and_then(|list| self.unnest(list)),
            ("unnest", _) => {
                return Err(Error::unsupported("UNNEST of several arrays").hint("put each UNNEST in FROM").near(name));
            }
            _ if let Some(part) = group_window_part(name).filter(|_| context.functions.scalar(name).is_none()) => {
                return self.group_window_bound(name, part, &args);
            }
            ("timestampdiff" | "timestampadd", [ast::Expr::Identifier(unit), others @ ..]) => {
                [vec![Expr::literal(unit.value.to_lowercase())], self.exprs(others.iter().copied())?].concat()
            }
            ("coalesce" | "ifnull" | "nullif" | "greatest" | "least", _) => self.alternatives(&args)?,
            _ if !functions::exists(name)
                && context.functions.scalar(name).is_none()
                && let Some(system) = self.binder.system =>
            {
                return self.system_call(system, name, &args);
            }
            _ => self.scalar_arguments(name, &args)?,
        };
        match self.call(name, args)? {
            // A user's function gives its instants in the zone that it was registered under.
            value if context.functions.scalar(name).is_some() => {
                tailrace_plan::instants::value_in_zone(value, context.zone)
            }
            // In a select list, PostgreSQL's `generate_series` gives a row for each value.
            series if name == "generate_series" && self.takes_unnest && self.binder.revision.unnests_series() => {
                self.unnest(series)
            }
            value => Ok(value),
        }
    }

    /// Binds the argument of `UNNEST`, in which `generate_series` gives an array.
    pub(super) fn array(&mut self, list: &ast::Expr) -> Result<Expr> {
        let takes_unnest = std::mem::take(&mut self.takes_unnest);
        let list = self.expr(list);
        self.takes_unnest = takes_unnest;
        list
    }

    /// Binds `UNNEST` in a select list, and returns the column that holds each element in turn.
    pub(super) fn unnest(&mut self, list: Expr) -> Result<Expr> {
        let is_key = |select: &SelectState| {
            let same = select.unnest.iter().filter(|(_, known)| *known == list);
            same.into_iter().any(|(element, _)| select.keys.iter().any(|key| key.columns().contains(element)))
        };
        let Some(select) = self.select.as_deref_mut().filter(|select| self.takes_unnest || is_key(select)) else {
            return Err(Error::query(format!("UNNEST cannot stand {}", self.description))
                .hint("put it in FROM")
                .near("unnest"));
        };
        let element = from::element_type(&list)?;
        let definitions = &mut self.binder.definitions;
        let id = match select.unnest.iter().find(|(_, known)| *known == list) {
            Some((id, _)) => *id,
            None if select.unnest.iter().any(|(id, _)| list.columns().contains(id)) => {
                return Err(Error::unsupported("UNNEST inside another").hint("put each UNNEST in FROM").near("unnest"));
            }
            None => select.unnest.push_mut((definitions.add("unnest", element), list)).0,
        };
        Ok(definitions.column(id))
    }

    /// Binds the inside of a call, which allows no `OVER`, and allows aggregates only if `takes_aggregates`.
    fn inside<T>(
        &mut self,
        description: &'static str,
        takes_aggregates: bool,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let around = (self.description, self.takes_aggregates, self.takes_over, self.takes_unnest, self.aliases);
        let aliases = if self.aliases == Aliases::First { Aliases::Fallback } else { self.aliases };
        (self.description, self.takes_aggregates, self.takes_over, self.takes_unnest, self.aliases) =
            (description, takes_aggregates, false, false, aliases);
        let bound = bind(self);
        (self.description, self.takes_aggregates, self.takes_over, self.takes_unnest, self.aliases) = around;
        bound
    }

    fn sort_keys(&mut self, terms: &[ast::OrderByExpr]) -> Result<Vec<SortKey>> {
        terms.iter().map(|term| sort_key(term, self.expr(&term.expr)?)).collect()
    }

    fn arguments(&mut self, parts: &CallSyntax) -> Result<Call> {
        let name = parts.name.clone();
        let mut args = match parts.args {
            [FunctionArg::Unnamed(FunctionArgExpr::Wildcard | FunctionArgExpr::QualifiedWildcard(_))]
                if parts.is_distinct =>
            {
                return Err(Error::unsupported("DISTINCT * inside an aggregate").hint("list the columns").near(name));
            }
            [] | [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if name == "count" => vec![Expr::literal(1)],
            [FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(table))] if name == "count" => {
                vec![if self.binder.revision.marks_counted_rows() { self.row_marker(table)? } else { Expr::literal(1) }]
            }
            // The arguments of `WITHIN GROUP` come first, so the others alone make no call that could be tried.
            _ if !parts.within_group.is_empty() && !LISTS.contains(&&*name) => parts
                .plain_args()?
                .into_iter()
                .map(|arg| self.expr_like(arg, &DataType::Float64))
                .collect::<Result<_>>()?,
            _ => self.arguments_of(&name, &parts.plain_args()?, |args| {
                let call = Call { name: name.clone(), args, ..Call::default() };
                if parts.over.is_some() { over::result_type(&call) } else { call.result_type() }
            })?,
        };
        let mut order = self.sort_keys(parts.order)?;
        let within_group = self.sort_keys(parts.within_group)?;
        let is_list = LISTS.contains(&&*name);
        if !is_list {
            args.splice(..0, within_group.iter().map(|key| key.value.clone()));
        }
        if is_list || within_group.first().is_some_and(|key| key.descending) {
            order.extend(within_group);
        }
        Ok(Call {
            args,
            distinct: parts.is_distinct,
            filter: parts.filter.map(|filter| self.condition(filter)).transpose()?,
            order: order.into_iter().map(SortKey::comparable).collect::<Result<_>>()?,
            skips_nulls: parts.nulls.map(|nulls| nulls == ast::NullTreatment::IgnoreNulls),
            user: self.binder.context.functions.aggregate(&name).cloned(),
            name,
        })
    }

    /// Returns the column that `count(table.*)` counts.
    fn row_marker(&self, table: &ast::ObjectName) -> Result<Expr> {
        let written =
            table.0.last().and_then(|part| part.as_ident()).ok_or_else(|| Error::query("count(t.*) takes a table"))?;
        let marker =
            self.scope.columns_of(written)?.into_iter().find(|entry| entry.visibility == Visibility::RowMarker);
        marker.map(|marker| self.binder.definitions.column(marker.id)).ok_or_else(|| undefined_table(written))
    }

    fn aggregate(&mut self, parts: &CallSyntax) -> Result<Expr> {
        const INSIDE: &str = "inside another aggregate";
        if !self.takes_aggregates {
            return Err(match self.description {
                INSIDE => {
                    Error::query("an aggregate cannot stand inside another").hint("compute the inner one in a subquery")
                }
                "in WHERE" => Error::query("an aggregate cannot stand in WHERE").hint("use HAVING"),
                description => Error::query(format!("an aggregate cannot stand {description}")),
            }
            .coded("42803")
            .near(&parts.name));
        }
        let call = self.inside(INSIDE, false, |clause| clause.arguments(parts))?;
        let named = self.binder.definitions.named_by(call.exprs());
        let Some(select) = self.select.as_deref_mut() else {
            return Err(Error::internal("an aggregate has no SELECT"));
        };
        let is_result = |id: &ColumnId| select.aggregates.has_result(*id) || select.overs.has_result(*id);
        if self.aliases != Aliases::Never && named.iter().any(is_result) {
            return Err(Error::query("an aggregate cannot stand inside another")
                .hint("compute the inner one in a subquery")
                .near(&call.name));
        }
        // SQL makes such a call an aggregate of the outer query, which then has one row.
        let is_outer =
            |id: &ColumnId| self.scope.outer.is_some() && self.scope.entries.iter().all(|entry| entry.id != *id);
        if !named.is_empty() && named.iter().all(is_outer) {
            let error = Error::unsupported("an aggregate in a subquery that names only outer columns");
            return Err(error.hint("write it outside the subquery").near(&call.name));
        }
        let definitions = &mut self.binder.definitions;
        let id = select.aggregates.include(call, |call| Ok(definitions.add(&call.name, call.result_type()?)))?;
        Ok(definitions.column(id))
    }

    fn over(&mut self, parts: &CallSyntax, window: &WindowType) -> Result<Expr> {
        if !self.takes_over {
            let hint = if matches!(self.description, "in WHERE" | "in HAVING") {
                "use QUALIFY"
            } else {
                "compute it in a subquery"
            };
            return Err(Error::query(format!("OVER cannot stand {}", self.description))
                .coded("42P20")
                .hint(hint)
                .near("over"));
        }
        let WindowSpec { window_name: _, partition_by, order_by, window_frame } = &self.window_spec(window, 0)?;
        let over = self.inside("inside a call with OVER", true, |clause| {
            let call = clause.arguments(parts)?;
            let keys = clause.exprs(partition_by)?;
            let order = clause.sort_keys(order_by)?;
            Ok(OverCall { call, keys, frame: clause.frame(window_frame.as_ref(), !order.is_empty())?, order })
        })?;
        if !over.call.order.is_empty() {
            return Err(Error::unsupported("an order of its own in a call with OVER")
                .hint("put ORDER BY inside OVER")
                .near(&parts.name));
        }
        let Some(select) = self.select.as_deref_mut() else { return Err(Error::internal("OVER has no SELECT")) };
        let definitions = &mut self.binder.definitions;
        if definitions.named_by(over.exprs()).iter().any(|id| select.overs.has_result(*id)) {
            return Err(Error::query("OVER cannot stand inside a call with OVER")
                .hint("compute it in a subquery")
                .near("over"));
        }
        let id = select.overs.include(over, |over| Ok(definitions.add(&parts.name, over::result_type(&over.call)?)))?;
        Ok(definitions.column(id))
    }

    /// Merges a window with the named windows that it refers to. `followed` counts the references so far, to detect a
    /// cycle.
    fn window_spec(&self, window: &WindowType, followed: usize) -> Result<WindowSpec> {
        let (name, written) = match window {
            WindowType::WindowSpec(written) => match &written.window_name {
                Some(name) => (name, Some(written)),
                None => return Ok(written.clone()),
            },
            WindowType::NamedWindow(name) => (name, None),
        };
        let refusal = |fault: &str| {
            Error::query(format!("the window \"{}\" {fault}", name.value)).coded("42P20").anchored(anchor(name))
        };
        let all = self.select.as_ref().map_or(&[][..], |select| select.named_windows);
        let named = Vec::from_iter(
            all.iter().filter(|definition| definition.0.value.to_lowercase() == name.value.to_lowercase()),
        );
        let base = match named[..] {
            [] => return Err(refusal("is not defined")),
            [_] if followed > all.len() => return Err(refusal("is defined by itself")),
            [ast::NamedWindowDefinition(_, NamedWindowExpr::NamedWindow(name))] => {
                WindowType::NamedWindow(name.clone())
            }
            [ast::NamedWindowDefinition(_, NamedWindowExpr::WindowSpec(spec))] => WindowType::WindowSpec(spec.clone()),
            _ => return Err(refusal("is defined twice")),
        };
        let mut spec = self.window_spec(&base, followed + 1)?;
        let Some(written) = written else { return Ok(spec) };
        let WindowSpec { window_name: _, partition_by, order_by, window_frame } = written.clone();
        if !partition_by.is_empty()
            || (!order_by.is_empty() && !spec.order_by.is_empty())
            || (window_frame.is_some() && spec.window_frame.is_some())
        {
            return Err(refusal("cannot be given another PARTITION BY, ORDER BY or frame"));
        }
        spec.order_by.extend(order_by);
        spec.window_frame = spec.window_frame.or(window_frame);
        Ok(spec)
    }

    /// Binds a frame. Without one, a call sees the rows up to the current row's last peer, or all rows if there is no
    /// order.
    fn frame(&mut self, frame: Option<&ast::WindowFrame>, has_order: bool) -> Result<Frame<(i64, String)>> {
        let Some(ast::WindowFrame { units, start_bound, end_bound }) = frame else {
            return Ok(Frame { by_range: has_order, start: None, end: has_order.then(|| (0, String::new())) });
        };
        let by_range = match units {
            WindowFrameUnits::Rows => false,
            WindowFrameUnits::Range => true,
            WindowFrameUnits::Groups => {
                return Err(Error::unsupported("a GROUPS frame").hint("use RANGE over DENSE_RANK").near("groups"));
            }
        };
        let end_bound = end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow);
        if matches!(start_bound, WindowFrameBound::Following(None))
            || matches!(end_bound, WindowFrameBound::Preceding(None))
        {
            return Err(Error::query("the frame starts after its end")
                .hint("write BETWEEN the earlier bound AND the later")
                .near("unbounded"));
        }
        let mut bound = |bound: &WindowFrameBound| match bound {
            WindowFrameBound::CurrentRow => Ok(Some((0, String::new()))),
            WindowFrameBound::Preceding(None) | WindowFrameBound::Following(None) => Ok(None),
            WindowFrameBound::Preceding(Some(offset)) => self.offset(offset, by_range).map(|offset| Some((-1, offset))),
            WindowFrameBound::Following(Some(offset)) => self.offset(offset, by_range).map(|offset| Some((1, offset))),
        };
        Ok(Frame { by_range, start: bound(start_bound)?, end: bound(end_bound)? })
    }

    /// Returns the text of a frame's offset, which must be a constant.
    fn offset(&mut self, offset: &ast::Expr, by_range: bool) -> Result<String> {
        let written = literal::fold_integers(self.expr_like(offset, &DataType::Int64)?);
        let constant = written.as_literal().filter(|constant| !constant.is_null()).map(text::of_scalar);
        let is_count = |digits: &String| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        constant.filter(|constant| by_range || is_count(constant)).ok_or_else(|| match by_range {
            true => Error::query("the offset of a RANGE frame must be a constant").near("range"),
            false => Error::query("the offset of a ROWS frame must be a constant whole number, 0 or more").near("rows"),
        })
    }
}

/// Returns the error for a call of a function that does not exist, or that cannot stand where it does.
fn undefined(name: &str) -> Error {
    if aggregate::WINDOW_FUNCTIONS.contains(&name) {
        Error::query(format!("{name} needs OVER")).hint("write OVER (PARTITION BY key ORDER BY time)").near(name)
    } else if WINDOW_FUNCTIONS.contains(&name) {
        let error = Error::query(format!("{} stands in FROM", name.to_uppercase()));
        error.hint("write FROM TUMBLE(table, time, size) ... GROUP BY window_start").near(name)
    } else {
        let known = functions::names().into_iter().chain(aggregate::names().map(Into::into));
        Error::query(format!("function \"{name}\" does not exist")).coded("42883").suggest(name, known).near(name)
    }
}
