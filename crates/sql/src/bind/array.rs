//! Binds `ARRAY(SELECT ...)`, which gathers the rows of a subquery into an array, and the equality of arrays.

use arrow::datatypes::DataType;
use sqlparser::ast;
use tailrace_common::{Result, types};
use tailrace_expr::aggregate::Call;
use tailrace_expr::functions::order::Packing;
use tailrace_expr::{Expr, Op, SortKey};
use tailrace_plan::logical::{Aggregate, Operator, Relation, Subquery, Test};

use super::expr::{ClauseBinder, wrong_width};

impl ClauseBinder<'_, '_, '_> {
    /// Binds the subquery as `array_agg` of its one column, or an empty array if it has no rows.
    pub fn array_of_rows(&mut self, query: &ast::Query) -> Result<Expr> {
        let rows = self.rows(query)?;
        let [element] = rows.columns[..] else { return Err(wrong_width(1, rows.columns.len())) };
        let definitions = &mut self.binder.definitions;
        let element = definitions.column(element);
        let ty = types::array_of(element.ty.clone());
        let (input, order) = unsorted(rows);
        let order = order.into_iter().map(SortKey::comparable).collect::<Result<_>>()?;
        let call = Call { name: "array_agg".into(), args: vec![element], order, ..Call::default() };
        let result = definitions.add("array_agg", call.result_type()?);
        let aggregate = Aggregate { input, keys: vec![], calls: vec![call] };
        let groups = definitions.relation(Operator::Aggregate(aggregate.into()), vec![result]);
        let outputs = vec![("array".into(), definitions.column(result))];
        let rows = self.binder.project(groups, outputs).relation;
        let array_type = self.binder.definitions.column(result).ty;
        let array = self.define(Subquery { rows, test: Test::Scalar, may_join: true }, array_type);
        Expr::coalesce(vec![array, self.call("make_array", [])?.cast(&ty)?])
    }
}

/// Takes a query's `ORDER BY` off, and returns the rows that it sorts with its keys. The rows keep the query's columns.
fn unsorted(rows: Relation) -> (Relation, Vec<SortKey>) {
    match rows.operator {
        Operator::Sort(input, keys) => (*input, keys),
        // This projection only drops the columns that were computed for the keys.
        Operator::Project(input, _)
            if matches!(input.operator, Operator::Sort(..))
                && rows.columns.iter().all(|id| input.columns.contains(id)) =>
        {
            unsorted(*input)
        }
        _ => (rows, vec![]),
    }
}

/// Returns true for an array whose elements are equal only if their bytes are. That is not so for floats and intervals.
pub(super) fn is_exact_array(value: &Expr) -> bool {
    let DataType::List(item) = &value.ty else { return false };
    let ty = item.data_type();
    types::is_scalar(ty) && !ty.is_floating() && *ty != types::INTERVAL
}

/// Binds `=` or `<>` of arrays. As in PostgreSQL, a NULL element equals a NULL element, and a NULL array gives NULL.
pub(super) fn compare_arrays(op: Op, left: Expr, right: Expr) -> Result<Expr> {
    let mut sides = Expr::unify(vec![left, right], &format!("the operands of {}", op.symbol().unwrap_or_default()))?;
    let mut bytes = || {
        let array = sides.remove(0);
        match is_exact_array(&array) {
            true => Ok(Packing::new(&[], array.clone())?.packed.only_if(array.is_null().negated())),
            false => array.comparable(),
        }
    };
    Expr::binary(op, bytes()?, bytes()?)
}
