//! Builds a column from values in PostgreSQL's spelling.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};

use super::{Value, array, bytea, without_offset};
use crate::text::{ColumnReader, Spelling};
use crate::{Result, types};

/// Builds a column of scalars or of arrays, one value at a time.
pub enum Builder {
    /// A column of scalars, and their type.
    Scalars(Box<ColumnReader>, DataType),
    /// A column of arrays: their elements, and the length of each array that is not NULL.
    Lists(Box<Builder>, Vec<Option<usize>>),
}

impl Builder {
    /// Makes an empty column. A ROW is built as text, which the engine converts later.
    pub fn new(ty: &DataType) -> Builder {
        match ty {
            DataType::List(item) => Builder::Lists(Builder::new(item.data_type()).into(), vec![]),
            _ if types::is_scalar(ty) => {
                Builder::Scalars(ColumnReader::new(ty, Spelling::default(), 0).into(), ty.clone())
            }
            _ => Builder::new(&DataType::Utf8),
        }
    }

    /// Appends a value. Returns `None` if it does not fit the column's type, after which the builder must not be used.
    pub fn push(&mut self, value: &Value) -> Option<()> {
        match (&mut *self, value) {
            (Builder::Scalars(column, _), Value::Null) => column.push_null(),
            (Builder::Scalars(..), Value::List(_)) => return None,
            (Builder::Lists(_, lengths), Value::Null) => lengths.push(None),
            (Builder::Lists(items, lengths), Value::List(elements)) => {
                elements.iter().try_for_each(|element| items.push(element))?;
                lengths.push(Some(elements.len()));
            }
            (_, Value::Text(text)) => self.push_text(text)?,
        }
        Some(())
    }

    /// Is like [`Builder::push`], for a value that is still text.
    pub fn push_text(&mut self, text: &str) -> Option<()> {
        match self {
            Builder::Scalars(column, DataType::Binary) => column.push(&bytea(text.as_bytes())?),
            Builder::Scalars(column, DataType::Date32 | DataType::Timestamp(_, None)) => {
                column.push(without_offset(text).unwrap_or(text).as_bytes())
            }
            Builder::Scalars(column, _) => column.push(text.as_bytes()),
            Builder::Lists(..) => self.push(&array::parse(text)?),
        }
    }

    /// Returns the finished column.
    pub fn finish(self) -> Result<ArrayRef> {
        match self {
            Builder::Scalars(column, _) => column.finish(),
            Builder::Lists(items, lengths) => {
                let items = items.finish()?;
                let field = Field::new_list_field(items.data_type().clone(), true);
                let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|length| length.unwrap_or(0)));
                let nulls = lengths.iter().map(Option::is_some).collect();
                Ok(Arc::new(ListArray::try_new(field.into(), offsets, items, Some(nulls))?))
            }
        }
    }
}
