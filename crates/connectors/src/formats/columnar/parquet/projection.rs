//! Leaves out the fields of ROW columns that a query does not read.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use tailrace_common::Result;
use tailrace_common::names::{match_names, names_of};
use tailrace_plan::source::UsedFields;

use crate::formats::columnar::{TableColumns, change_arrow_leaves};

/// Returns for each leaf of a file's schema whether it is needed if its column is read.
pub fn needed_leaves(schema: &Schema, table: &TableColumns, used: &UsedFields) -> Vec<bool> {
    let mut narrowed = vec![None; schema.fields().len()];
    for (field, position) in table.fields.iter().zip(&table.positions) {
        if let Some((position, used)) = position.zip(used.of(field.name())) {
            narrowed[position] = Some((field.data_type(), used));
        }
    }
    let leaves = |(stored, narrowed): (&FieldRef, Option<(&DataType, &UsedFields)>)| match narrowed {
        Some((ty, used)) => leaves_for(stored, ty, used),
        None => vec![true; count_leaves(stored)],
    };
    schema.fields().iter().zip(narrowed).flat_map(leaves).collect()
}

/// Returns for each leaf of a stored field whether it is needed for the `used` parts of a value of the type `ty`.
fn leaves_for(stored: &FieldRef, ty: &DataType, used: &UsedFields) -> Vec<bool> {
    let whole = || vec![true; count_leaves(stored)];
    let (DataType::Struct(from), DataType::Struct(to), false) = (stored.data_type(), ty, used.is_whole()) else {
        return whole();
    };
    let mut leaves = Vec::from_iter(from.iter().map(|field| vec![false; count_leaves(field)]));
    for (field, source) in to.iter().zip(match_names(&names_of(to), &names_of(from))) {
        if let (Ok(Some(source)), Some(used)) = (source, used.of(field.name())) {
            leaves[source] = leaves_for(&from[source], field.data_type(), used);
        }
    }
    // Only a leaf can tell in which rows the ROW itself is NULL.
    Some(leaves.concat()).filter(|leaves| leaves.contains(&true)).unwrap_or_else(whole)
}

fn count_leaves(field: &FieldRef) -> usize {
    let mut count = 0;
    change_arrow_leaves(field, &mut |leaf| {
        count += 1;
        leaf
    });
    count
}

/// Gives a decoded column all the fields of its `stored` type again. Those that were left out are NULL.
pub fn with_all_fields(decoded: &ArrayRef, stored: &DataType) -> Result<ArrayRef> {
    let (Some(row), DataType::Struct(fields)) = (decoded.as_struct_opt(), stored) else { return Ok(decoded.clone()) };
    let column = |field: &FieldRef| match row.column_by_name(field.name()) {
        Some(column) => with_all_fields(column, field.data_type()),
        None => Ok(new_null_array(field.data_type(), row.len())),
    };
    let columns = fields.iter().map(column).collect::<Result<Vec<_>>>()?;
    let nullable = |(field, column): (&FieldRef, &ArrayRef)| Field::new(field.name(), column.data_type().clone(), true);
    let fields = fields.iter().zip(&columns).map(nullable).collect();
    Ok(Arc::new(StructArray::try_new_with_length(fields, columns, row.nulls().cloned(), row.len())?))
}
