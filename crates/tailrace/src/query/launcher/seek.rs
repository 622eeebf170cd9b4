//! Chooses the index, and the ranges of its keys, in which a query finds the rows of a stored table.

use std::ops::Range;
use std::sync::Arc;

use tailrace_expr::{Expr, Kind, Op, ScalarValue};
use tailrace_plan::node::Sort;
use tailrace_views::row::{NULL, PAST, Row};
use tailrace_views::{Arrangement, chosen_keys, codec};

use crate::query::constants::evaluate;
use crate::runtime::context::StatementContext;

/// The first rows in the ascending order of some columns, which are all that a `LIMIT` needs.
pub struct FirstRows {
    columns: Vec<usize>,
    pub rows: usize,
}

impl FirstRows {
    pub fn of(Sort { keys, offset, limit }: &Sort) -> Option<FirstRows> {
        let columns = keys.iter().map(|key| key.value.as_column().filter(|_| !key.descending && !key.nulls_first));
        // A row's bytes do not order intervals by their length.
        let is_ordered = keys.iter().all(|key| !matches!(key.value.ty, arrow::datatypes::DataType::Interval(_)));
        Some(FirstRows { columns: columns.collect::<Option<_>>()?, rows: offset.checked_add((*limit)?)? })
            .filter(|_| is_ordered)
    }

    /// Returns the same rows in the input of a projection.
    pub fn before(self, outputs: &[Expr]) -> Option<FirstRows> {
        let columns = self.columns.iter().map(|column| outputs[*column].unwidened().as_column());
        Some(FirstRows { columns: columns.collect::<Option<_>>()?, ..self })
    }
}

/// A way to read some rows from one index.
pub struct Seek<'a> {
    pub index: &'a Arc<Arrangement>,
    /// The ranges of keys, in order.
    pub ranges: Vec<Range<Row>>,
    /// The number of leading columns that conditions fix, and of the bounds of the next.
    pub fixed: usize,
    pub bounds: usize,
    /// The conditions that the ranges do not apply.
    pub rest: Vec<Expr>,
    /// Whether the rows that were asked for are the first that are read.
    pub gives_first: bool,
}

impl<'a> Seek<'a> {
    /// Returns the best way to find the rows that meet `conditions`. The first of `indexes` wins a tie.
    pub fn best(
        indexes: &'a [Arc<Arrangement>],
        mut conditions: Vec<Expr>,
        first: Option<&FirstRows>,
        context: &StatementContext,
    ) -> Seek<'a> {
        let is_key = |column: usize| indexes.iter().any(|index| index.layout.key().contains(&column));
        let about_keys = conditions.iter_mut().filter(|condition| condition.columns().into_iter().all(is_key));
        about_keys.for_each(|condition| fold_constants(condition, context));
        let merit = |seek: &Seek| (seek.fixed, seek.bounds, seek.gives_first);
        let others = indexes[1..].iter().map(|index| Seek::new(index, &conditions, first));
        others.fold(
            Seek::new(&indexes[0], &conditions, first),
            |best, seek| {
                if merit(&seek) > merit(&best) { seek } else { best }
            },
        )
    }

    fn new(index: &'a Arc<Arrangement>, conditions: &[Expr], first: Option<&FirstRows>) -> Seek<'a> {
        let key = index.layout.key();
        let (prefixes, mut used) = chosen_keys(conditions, key).unwrap_or_else(|| (vec![Row::new(&[])], vec![]));
        let (fixed, mut range) = (used.len(), Row::new(&[])..Row::new(&[PAST]));
        for (at, condition) in conditions.iter().enumerate() {
            if let Some(Range { start, end }) = key.get(fixed).and_then(|column| allowed_range(condition, *column)) {
                range = range.start.max(start)..range.end.min(end);
                used.push(at);
            }
        }
        let rest =
            Vec::from_iter((0..conditions.len()).filter(|at| !used.contains(at)).map(|at| conditions[at].clone()));
        let (constant, ordered) = index.layout.order.split_at(if prefixes.len() == 1 { fixed } else { 0 });
        let is_in_order = |first: &FirstRows| {
            ordered.starts_with(&Vec::from_iter(first.columns.iter().copied().filter(|it| !constant.contains(it))))
        };
        let within = |prefix: &Row| Row::joined(prefix, &range.start)..Row::joined(prefix, &range.end);
        let (ranges, gives_first) =
            (prefixes.iter().map(within).collect(), rest.is_empty() && first.is_some_and(is_in_order));
        Seek { index, ranges, fixed, bounds: used.len() - fixed, rest, gives_first }
    }
}

/// If a condition compares a column with a constant, returns the range of the encoded values that meet it.
fn allowed_range(condition: &Expr, column: usize) -> Option<Range<Row>> {
    let (Kind::Op(op), [a, b]) = (&condition.kind, &condition.args[..]) else { return None };
    let (op, compared, bound) = if a.as_literal().is_some() { (op.mirrored(), b, a) } else { (*op, a, b) };
    let is_bound = compared.unwidened().as_column() == Some(column) && !bound.as_literal()?.is_null();
    let bound = is_bound.then(|| codec::constants([bound]).ok())??;
    let (past, lowest, null) = (Row::joined(&bound, &[PAST]), Row::new(&[]), Row::new(&[NULL]));
    match op {
        Op::Less => Some(lowest..bound),
        Op::LessOrEqual => Some(lowest..past),
        Op::Greater => Some(past..null),
        Op::GreaterOrEqual => Some(bound..null),
        _ => None,
    }
}

/// Replaces the parts of a condition that read no column with their values. One that fails is left to fail in the query.
fn fold_constants(expr: &mut Expr, context: &StatementContext) {
    if !expr.columns().is_empty() {
        expr.args.iter_mut().for_each(|arg| fold_constants(arg, context));
    } else if expr.as_literal().is_none()
        && !expr.is_volatile()
        && let Ok(values) = evaluate(vec![expr.clone()], 1, context)
        && let Ok(value) = ScalarValue::try_from_array(&values[0], 0)
        && value.data_type() == expr.ty
    {
        *expr = Expr::literal(value);
    }
}
