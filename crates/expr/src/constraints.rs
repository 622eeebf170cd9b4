//! What a column's declaration demands of the values that are written to it: a length, and `NOT NULL`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, StringArray, StructArray};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result};

use crate::expr::Expr;
use crate::kernel::array;
use crate::{Purity, kernel};

/// The lengths that a type declares for its text, at any depth.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Length {
    /// No limit.
    #[default]
    Any,
    /// The length of `VARCHAR(n)`.
    Varying(u64),
    /// The length of `CHAR(n)`, whose trailing spaces mean nothing and are not stored.
    Fixed(u64),
    /// The length of an array's elements.
    Elements(Box<Length>),
    /// The length of each field of a ROW.
    Fields(Vec<Length>),
}

impl Length {
    /// Returns true if no text at any depth has a limit.
    fn is_any(&self) -> bool {
        match self {
            Length::Any => true,
            Length::Varying(_) | Length::Fixed(_) => false,
            Length::Elements(element) => element.is_any(),
            Length::Fields(fields) => fields.iter().all(Length::is_any),
        }
    }

    /// Fits a value to the declared length of `column`. As in PostgreSQL, text that is too long is an error unless the
    /// excess is spaces.
    pub fn fit(&self, value: Expr, column: &str) -> Expr {
        if self.is_any() {
            return value;
        }
        let kernel = kernel!((self.clone(), column.to_owned()), |(length, column): &(Length, String), args, rows| {
            length.fit_values(&array(&args[0], rows)?, column)
        });
        // Kernels with one name must compute the same thing.
        let name = format!("fit_{self:?}").to_lowercase();
        let ty = value.ty.clone();
        Expr::call(&name, Purity::Fallible, [value], ty, kernel)
    }

    fn fit_values(&self, values: &ArrayRef, column: &str) -> Result<ArrayRef> {
        Ok(match self {
            Length::Any => values.clone(),
            Length::Varying(most) | Length::Fixed(most) => {
                let texts = values.as_string::<i32>().iter();
                let fitted = texts.map(|text| text.map(|text| self.fit_text(text, *most, column)).transpose());
                Arc::new(fitted.collect::<Result<StringArray>>()?)
            }
            Length::Elements(length) => {
                let (item, offsets, elements, nulls) = values.as_list::<i32>().clone().into_parts();
                Arc::new(ListArray::try_new(item, offsets, length.fit_values(&elements, column)?, nulls)?)
            }
            Length::Fields(lengths) => {
                let (fields, columns, nulls) = values.as_struct().clone().into_parts();
                let columns = lengths.iter().zip(&columns).map(|(length, field)| length.fit_values(field, column));
                Arc::new(StructArray::try_new(fields, columns.collect::<Result<_>>()?, nulls)?)
            }
        })
    }

    fn fit_text<'a>(&self, text: &'a str, most: u64, column: &str) -> Result<&'a str> {
        let is_fixed = matches!(self, Length::Fixed(_));
        let past_limit = (text.len() as u64 > most).then(|| text.char_indices().nth(most as usize)).flatten();
        let (kept, excess) = text.split_at(past_limit.map_or(text.len(), |(at, _)| at));
        if excess.bytes().any(|byte| byte != b' ') {
            let ty = if is_fixed { "CHAR" } else { "VARCHAR" };
            let count = text.chars().count();
            let message = format!("value too long for column \"{column}\": {count} characters do not fit {ty}({most})");
            let cure = format!("cut it with CAST(... AS {ty}({most})), or declare the column as TEXT");
            return Err(Error::data(message).hint(cure).coded("22001"));
        }
        Ok(if is_fixed { kept.trim_end_matches(' ') } else { kept })
    }
}

/// Returns the error for a NULL in a column that is `NOT NULL`.
pub fn null_violation(table: &str, column: &str) -> Error {
    Error::data(format!("column \"{column}\" of \"{table}\" cannot be NULL")).coded("23502")
}

/// Makes a condition that is true if the value for a column is not NULL, and that fails if it is.
pub fn require(value: Expr, table: &str, column: &str) -> Expr {
    let kernel = kernel!((table.to_owned(), column.to_owned()), |(table, column): &(String, String), args, rows| {
        match array(&args[0], rows)?.logical_null_count() {
            0 => Ok(Arc::new(BooleanArray::from(vec![true; rows]))),
            _ => Err(null_violation(table, column)),
        }
    });
    Expr::call("not_null", Purity::Fallible, [value], DataType::Boolean, kernel)
}
