//! The errors for clauses that the parser takes and DataFusion would pass over in silence.

use datafusion_sql::sqlparser::ast::{
    DuplicateTreatment, Function, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr, GroupByWithModifier,
    LimitClause, Query, Select, SelectItem, TableFactor,
};
use tailrace_plan::{Error, functions};

/// `FETCH` becomes the query's `LIMIT`, so it must have none.
pub fn in_query(query: &Query) -> Option<Error> {
    let has_limit = match query.limit_clause.as_ref()? {
        LimitClause::LimitOffset { limit, limit_by, .. } => limit.is_some() || !limit_by.is_empty(),
        LimitClause::OffsetCommaLimit { .. } => true,
    };
    (has_limit && query.fetch.is_some()).then(|| Error::query("a query takes LIMIT or FETCH, not both").near("fetch"))
}

pub fn in_select(select: &Select) -> Option<Error> {
    let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
    let has_pattern = |item: &SelectItem| match item {
        SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => options.opt_ilike.is_some(),
        _ => false,
    };
    Some(match modifiers.first() {
        Some(GroupByWithModifier::Totals) => Error::unsupported("WITH TOTALS").near("totals"),
        Some(_) => Error::unsupported("ROLLUP, CUBE or GROUPING SETS").near("group"),
        None if select.prewhere.is_some() => Error::unsupported("PREWHERE").hint("use WHERE").near("prewhere"),
        None if !select.connect_by.is_empty() => {
            Error::unsupported("CONNECT BY").hint("use WITH RECURSIVE").near("connect")
        }
        None if select.projection.iter().any(has_pattern) => {
            Error::unsupported("ILIKE after *").hint("list the columns").near("ilike")
        }
        None => return None,
    })
}

pub fn in_table(factor: &TableFactor) -> Option<Error> {
    Some(match factor {
        TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
            Error::unsupported("TABLESAMPLE")
        }
        TableFactor::Table { partitions, .. } if !partitions.is_empty() => {
            Error::unsupported("PARTITION after a table").hint("use WHERE").near("partition")
        }
        TableFactor::Table { with_ordinality: true, args: None, .. } => {
            Error::unsupported("WITH ORDINALITY").hint("use row_number() OVER ()").near("ordinality")
        }
        _ => return None,
    })
}

pub fn in_call(call: &Function) -> Option<Error> {
    let (FunctionArguments::List(list), name) = (&call.args, call.name.to_string()) else { return None };
    let distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
    let has_clause = distinct || call.over.is_some() || call.filter.is_some() || !call.within_group.is_empty();
    let has_star = list
        .args
        .iter()
        .any(|arg| matches!(arg, FunctionArg::Unnamed(arg) if !matches!(arg, FunctionArgExpr::Expr(_))));
    let error = if has_clause && functions::exists(&name) {
        Error::query(format!("{name} is no aggregate, and takes no OVER, FILTER, DISTINCT or WITHIN GROUP"))
    } else if distinct && has_star {
        Error::unsupported("DISTINCT * inside an aggregate").hint("list the columns")
    } else if !matches!(call.parameters, FunctionArguments::None) {
        Error::unsupported("a call with two lists of arguments")
    } else {
        return None;
    };
    Some(error.near(name))
}
