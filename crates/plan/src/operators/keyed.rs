//! Results that have one row for each key: how a changelog becomes one, and how to tell that a plan is one.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::datatypes::{DataType, Field, Fields, Int32Type};
use tailrace_common::{Error, Result, types};
use tailrace_expr::aggregate::Call;
use tailrace_expr::functions::array;
use tailrace_expr::{Expr, GUARD, Kind, Op, Purity, kernel};

use crate::operators::node::{Node, Plan};
use crate::operators::over::{Rank, Trigger};
use crate::settings::Settings;

/// The name of a changelog's column, after the table's own, that says whether the change removes its key.
pub const REMOVES: &str = "the change removes its key";
/// The name of a column that may follow [`REMOVES`]. It lists the columns whose values the change leaves as they were.
pub const UNCHANGED: &str = "the change leaves columns as they were";

/// Returns the columns that a changelog has after the table's own. `is_partial` says that a change may lack values.
pub fn change_fields(is_partial: bool) -> Vec<Field> {
    let unchanged = is_partial.then(|| Field::new(UNCHANGED, types::array_of(DataType::Int32), true));
    [Field::new(REMOVES, DataType::Boolean, true)].into_iter().chain(unchanged).collect()
}

/// Returns how many of a table's columns come before its [`change_fields`].
pub fn own_columns(fields: &Fields) -> usize {
    fields.find(REMOVES).map_or(fields.len(), |(position, _)| position)
}

/// Returns a packed value, or NULL in the rows whose `unchanged` lists `column`.
fn unless_unchanged(packed: Expr, unchanged: Expr, column: usize) -> Expr {
    let body = kernel!(column as i32, |column: &i32, args, rows| {
        let (packed, lists) = (array(&args[0], rows)?, array(&args[1], rows)?);
        let lists = lists.as_list::<i32>();
        if lists.values().is_empty() {
            return Ok(packed);
        }
        let has = |list: Arc<dyn Array>| list.as_primitive::<Int32Type>().values().contains(column);
        let is_unchanged = BooleanArray::from(Vec::from_iter(lists.iter().map(|list| list.is_some_and(has))));
        Ok(arrow::compute::nullif(&packed, &is_unchanged)?)
    });
    Expr::call(GUARD, Purity::Total, [packed, unchanged], DataType::Binary, body)
}

/// Returns a key's latest packed value, and fails if every change has left the column as it was.
fn known(packed: Expr, name: &str) -> Expr {
    let body = kernel!(name.to_owned(), |name: &String, args, rows| {
        let packed = array(&args[0], rows)?;
        if packed.null_count() == 0 {
            return Ok(packed);
        }
        Err(Error::data(format!("an update leaves \"{name}\" as it was, and no earlier change has its value")).hint(
            "read from a snapshot's start, or give the source's table REPLICA IDENTITY FULL and take a new snapshot",
        ))
    });
    Expr::call(GUARD, Purity::Fallible, [packed], DataType::Binary, body)
}

impl Plan {
    /// Reduces a changelog to one row for each key. That has the `key` columns, and then the latest value of each of
    /// the `others`.
    pub fn latest(self, key: &[usize], others: &[usize]) -> Result<Plan> {
        let call = |column: &usize| {
            let (name, args) = ("last_value".into(), vec![self.column(*column)]);
            Call { name, args, skips_nulls: Some(false), ..Call::default() }
        };
        let (keys, calls, names) = (self.named(key.iter().copied()), others.iter().map(call).collect(), self.names());
        let unchanged = names.iter().position(|name| name == UNCHANGED).map(|column| self.column(column));
        let mut rows = self.aggregate(keys, calls, &Settings::default())?;
        let Some(unchanged) = unchanged else { return Ok(rows) };
        let unexpected = || Error::internal("a changelog's aggregate has another shape");
        let (Node::Project(outputs), [Plan { node: Node::Aggregate(aggregate), .. }]) =
            (&mut rows.node, &mut rows.inputs[..])
        else {
            return Err(unexpected());
        };
        for (output, column) in outputs[key.len()..].iter_mut().zip(others).filter(|(_, at)| names[**at] != REMOVES) {
            // Each output unpacks one accumulator, which is the greatest of the packed values.
            let accumulator = output
                .columns()
                .first()
                .and_then(|accumulator| aggregate.accumulators.get_mut(accumulator - key.len()));
            let packed = &mut accumulator.ok_or_else(unexpected)?.args[0];
            *packed = unless_unchanged(packed.clone(), unchanged.clone(), *column);
            *output = output
                .substitute(&|accumulator, _| known(Expr::column(accumulator, DataType::Binary), &names[*column]));
        }
        Ok(rows)
    }

    /// Returns true if the plan is sure never to have two rows that agree in these columns.
    pub fn is_unique(&self, columns: &[usize]) -> bool {
        match &self.node {
            Node::Project(exprs) => {
                let sources = columns.iter().filter_map(|column| injective_column(exprs.get(*column)?));
                self.inputs[0].is_unique(&Vec::from_iter(sources))
            }
            Node::Filter(_) | Node::Sort(_) | Node::SequenceNumber => self.inputs[0].is_unique(columns),
            Node::Aggregate(aggregate) => {
                let tells_window = |at: &usize| *at < self.columns.len() && self.fixed_by(&self.column(*at)).is_some();
                (0..aggregate.keys.len()).all(|key| columns.contains(&key))
                    && (aggregate.windows.is_none() || columns.iter().any(tells_window))
            }
            Node::Over(over) => {
                let is_numbered = over.trigger != Trigger::Window && over.ranks.first() == Some(&Rank::Row);
                let has_number = over.limit == Some(1) || columns.contains(&self.inputs[0].columns.len());
                let has = |key: &Expr| key.as_column().is_some_and(|column| columns.contains(&column));
                (is_numbered && has_number && over.keys.iter().all(has)) || self.inputs[0].is_unique(columns)
            }
            _ => false,
        }
    }
}

/// If distinct values of one column always give distinct values of an expression, returns that column.
fn injective_column(value: &Expr) -> Option<usize> {
    let value = value.unwidened();
    let keeps_apart = |from: &DataType| {
        let is_narrower = from.is_integer() && value.ty.is_integer();
        let is_finer =
            matches!((from, &value.ty), (DataType::Timestamp(a, None), DataType::Timestamp(b, None)) if a <= b);
        // A cast that cannot keep an integer fails.
        is_narrower || is_finer || (value.ty == DataType::Utf8 && types::integer_range(from).is_some())
    };
    match value.kind {
        Kind::Op(Op::Cast) if keeps_apart(&value.args[0].ty) => injective_column(&value.args[0]),
        _ => value.as_column(),
    }
}
