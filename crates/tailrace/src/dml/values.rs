//! Computes the values that a statement writes: those of `VALUES`, and defaults.

use arrow::array::ArrayRef;
use tailrace_common::{Error, Result, types};
use tailrace_expr::{Expr, ScalarValue};
use tailrace_plan::node::Plan;
use tailrace_sql::{Accumulator, Catalog};
use tailrace_stream::Evaluator;

use crate::catalog::Columns;
use crate::query::resolver::Resolver;
use crate::runtime::context::StatementContext;

/// A value as the type and the length of the column that it is for.
pub fn converted(value: Expr, own: &Columns, column: usize) -> Result<Expr> {
    let (name, ty) = (own.fields[column].name(), own.fields[column].data_type());
    let value = value.cast(ty).map_err(|error| error.hint(format!("it is for column \"{name}\"")))?;
    Ok(own.lengths[column].fit(value, name))
}

/// The rows of `VALUES`, which give some columns, as a table of all of them.
pub fn values(
    rows: Vec<Vec<Accumulator>>,
    table: &str,
    own: &Columns,
    given: &[usize],
    tables: &mut Resolver,
    context: &StatementContext,
) -> Result<Plan> {
    const ACCUMULATORS_AT_ONCE: usize = 256;
    let (count, width, mut accumulators) = (rows.len(), own.fields.len(), Vec::<Expr>::new());
    // A default that is no constant, such as `uuid()`, is computed for each row that takes it.
    let mut defaulted = vec![vec![]; width];
    for row in rows {
        if row.len() != given.len() {
            return Err(miscount(table, given.len(), row.len()));
        }
        let first = accumulators.len();
        let mut has_value = vec![false; width];
        accumulators.extend_from_slice(&own.defaults);
        for (accumulator, column) in row.into_iter().zip(given) {
            has_value[*column] = !matches!(accumulator, Accumulator::Default);
            match accumulator {
                Accumulator::Value(value) => accumulators[first + column] = converted(value, own, *column)?,
                Accumulator::Parameter(position) => {
                    tables.expect(position, own.fields[*column].data_type().clone());
                    accumulators[first + column] = Expr::null(own.fields[*column].data_type());
                }
                Accumulator::Default => {}
            }
        }
        let computed = (0..width).filter(|column| !has_value[*column] && own.defaults[*column].as_literal().is_none());
        computed.for_each(|column| defaulted[column].push(first + column));
    }
    for (default, positions) in own.defaults.iter().zip(defaulted).filter(|(_, positions)| !positions.is_empty()) {
        let values = evaluate(vec![default.clone()], positions.len(), context)?.remove(0);
        for (row, position) in positions.into_iter().enumerate() {
            accumulators[position] = Expr::literal(ScalarValue::try_from_array(&values, row).map_err(Error::internal)?);
        }
    }
    // What is no constant yet is computed as the columns of one row.
    let mut computed: Vec<&mut Expr> =
        accumulators.iter_mut().filter(|accumulator| accumulator.as_literal().is_none()).collect();
    for chunk in computed.chunks_mut(ACCUMULATORS_AT_ONCE) {
        let values = evaluate(chunk.iter().map(|accumulator| (**accumulator).clone()).collect(), 1, context)?;
        for (accumulator, value) in chunk.iter_mut().zip(&values) {
            **accumulator = Expr::literal(ScalarValue::try_from_array(value, 0).map_err(Error::internal)?);
        }
    }
    let column = |column: usize| {
        let values =
            accumulators.iter().skip(column).step_by(width).filter_map(|accumulator| accumulator.as_literal().cloned());
        types::recast(&ScalarValue::iter_to_array(values).map_err(Error::internal)?, own.fields[column].data_type())
    };
    Ok(Plan::constant(types::batch((0..width).map(column).collect::<Result<_>>()?, count)?))
}

/// Computes expressions that read no column, once for each of so many rows.
pub fn evaluate(exprs: Vec<Expr>, rows: usize, context: &StatementContext) -> Result<Vec<ArrayRef>> {
    let row =
        Plan::constant(types::batch(vec![], 1)?).project(exprs.into_iter().map(|expr| (String::new(), expr)).collect());
    let mut results = Evaluator::new(&row, &context.settings)?.run(vec![], rows)?;
    results.failures.pop().map_or(Ok(results.columns), |(_, error)| Err(error))
}

pub fn miscount(table: &str, wanted: usize, given: usize) -> Error {
    Error::query(format!("\"{table}\" takes {wanted} columns, but the query has {given}")).coded("42601").near(table)
}
