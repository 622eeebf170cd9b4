//! Reads the fields of ROW values, and makes ROWs of text.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::{Error, Result, types};

use super::{Bind, array, exactly, misuse};
use crate::expr::Expr;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[("get_field", |args, _| {
    let mut args = args.into_iter();
    let [row] = exactly(args.next().into_iter().collect(), "get_field(row, 'name')")?;
    args.try_fold(row, field)
})];

/// Binds `row.name`. The name may be in any letter case, but an exact match comes first.
fn field(row: Expr, name: Expr) -> Result<Expr> {
    let wanted = name.as_text().ok_or_else(|| misuse("get_field(row, 'name')"))?;
    let DataType::Struct(fields) = &row.ty else {
        return Err(Error::query(format!("{} has no field \"{wanted}\"", types::name(&row.ty))).near(wanted));
    };
    let names = || fields.iter().map(|field| field.name());
    let index = names().position(|name| name == wanted);
    let index =
        index.or_else(|| names().position(|name| name.to_lowercase() == wanted.to_lowercase())).ok_or_else(|| {
            Error::query(format!("field \"{wanted}\" does not exist"))
                .coded("42703")
                .suggest(wanted, names())
                .near(wanted)
        })?;
    let ty = fields[index].data_type().clone();
    Ok(Expr::call(
        "get_field",
        Purity::Total,
        [row, name],
        ty,
        kernel!(index, |&index: &usize, args, rows| {
            let parents = array(&args[0], rows)?;
            let child = parents.as_struct().column(index);
            if parents.null_count() == 0 || *child.data_type() == DataType::Null {
                return Ok(child.clone());
            }
            let nulls = NullBuffer::union(parents.nulls(), child.nulls());
            Ok(make_array(child.to_data().into_builder().nulls(nulls).build()?))
        }),
    ))
}

/// Returns the fields of a ROW of texts, which are named by their numbers.
pub(super) fn text_fields(count: usize) -> Fields {
    (1..=count).map(|number| Field::new(number.to_string(), DataType::Utf8, true)).collect()
}

/// Returns some columns of text as one of ROWs.
pub(super) fn row_of_texts(columns: Vec<ArrayRef>) -> Result<ArrayRef> {
    Ok(Arc::new(StructArray::try_new(text_fields(columns.len()), columns, None)?))
}
