//! Computes the values that a statement writes: those of `VALUES`, and defaults.

use tailrace_common::{Error, Result, types};
use tailrace_expr::{Expr, ScalarValue};
use tailrace_plan::node::Plan;
use tailrace_sql::{Query, ValuesItem};

use crate::catalog::Columns;
use crate::query::constants::evaluate;
use crate::runtime::context::StatementContext;

/// Converts a value to the type and the length of the column that it is written to.
pub fn converted(value: Expr, declared: &Columns, column: usize) -> Result<Expr> {
    let name = declared.fields[column].name();
    let ty = declared.fields[column].data_type();
    let value = value.cast(ty).map_err(|error| error.hint(format!("it is for column \"{name}\"")))?;
    Ok(declared.lengths[column].fit(value, name))
}

/// Gives the parameters that `query` stores as they are the types of their `columns`, which its last results fill.
pub fn assign_parameters(query: &Query, declared: &Columns, columns: &[usize], context: &StatementContext) {
    if !context.parameters.values().is_empty() {
        let types = Vec::from_iter(columns.iter().map(|column| declared.fields[*column].data_type().clone()));
        context.planner().assign(query, &types);
    }
}

/// Computes the rows of `VALUES`, which have the `given` columns, and returns them as a constant table with all
/// columns.
pub fn values(
    rows: Vec<Vec<ValuesItem>>,
    table: &str,
    declared: &Columns,
    given: &[usize],
    context: &StatementContext,
) -> Result<Plan> {
    const CELLS_AT_ONCE: usize = 256;
    let count = rows.len();
    let width = declared.fields.len();
    let mut cells = Vec::<Expr>::new();
    // A default that is no constant, such as `uuid()`, is computed for each row that takes it.
    let mut defaulted = vec![vec![]; width];
    for row in rows {
        if row.len() != given.len() {
            return Err(column_count_error(table, given.len(), row.len()));
        }
        let first = cells.len();
        let mut has_value = vec![false; width];
        cells.extend_from_slice(&declared.defaults);
        for (cell, column) in row.into_iter().zip(given) {
            has_value[*column] = !matches!(cell, ValuesItem::Default);
            match cell {
                ValuesItem::Value(value) => cells[first + column] = converted(value, declared, *column)?,
                ValuesItem::Default => {}
            }
        }
        let computed =
            (0..width).filter(|column| !has_value[*column] && declared.defaults[*column].as_literal().is_none());
        computed.for_each(|column| defaulted[column].push(first + column));
    }
    for (default, positions) in declared.defaults.iter().zip(defaulted).filter(|(_, positions)| !positions.is_empty()) {
        let values = evaluate(vec![default.clone()], positions.len(), context)?.remove(0);
        for (row, position) in positions.into_iter().enumerate() {
            cells[position] = Expr::literal(ScalarValue::try_from_array(&values, row).map_err(Error::internal)?);
        }
    }
    // The values that are not constants yet are computed together, as the columns of one row.
    let mut computed: Vec<&mut Expr> = cells.iter_mut().filter(|cell| cell.as_literal().is_none()).collect();
    for chunk in computed.chunks_mut(CELLS_AT_ONCE) {
        let values = evaluate(chunk.iter().map(|cell| (**cell).clone()).collect(), 1, context)?;
        for (cell, value) in chunk.iter_mut().zip(&values) {
            **cell = Expr::literal(ScalarValue::try_from_array(value, 0).map_err(Error::internal)?);
        }
    }
    let column = |column: usize| {
        let values = cells.iter().skip(column).step_by(width).filter_map(|cell| cell.as_literal().cloned());
        types::recast(
            &ScalarValue::iter_to_array(values).map_err(Error::internal)?,
            declared.fields[column].data_type(),
        )
    };
    Ok(Plan::constant(types::batch((0..width).map(column).collect::<Result<_>>()?, count)?))
}

pub fn column_count_error(table: &str, wanted: usize, given: usize) -> Error {
    Error::query(format!("\"{table}\" takes {wanted} columns, but the query has {given}")).coded("42601").near(table)
}
