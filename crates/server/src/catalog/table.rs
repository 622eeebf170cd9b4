//! How a system table is declared, and how its rows become a plan.

use arrow::array::RecordBatch;
use tailrace::{Error, Result};
use tailrace_common::text::postgres::{Builder, Value};
use tailrace_plan::node::Plan;
use tailrace_plan::source::memory::Batches;

use super::snapshot::Snapshot;
use crate::values;

/// The values of a row, as text.
pub type Row = Vec<String>;

/// Makes a [`Row`] of anything that prints.
macro_rules! row {
    ($($value:expr),*) => { vec![$($value.to_string()),*] };
}
pub(super) use row;

/// A table of `pg_catalog` or `information_schema`.
pub struct Table {
    pub schema: &'static str,
    pub name: &'static str,
    /// The columns, between commas. Each has a name, a type, and perhaps a default for rows that end before it.
    /// A column without a default is NULL in those rows. An empty value is NULL too, unless the column is text.
    pub columns: &'static str,
    pub rows: fn(&Snapshot) -> Vec<Row>,
}

impl Table {
    /// Returns true if a name in lower case means this table. The tables of `pg_catalog` need no schema.
    pub fn is_named(&self, name: &str) -> bool {
        name.split_once('.').unwrap_or(("pg_catalog", name)) == (self.schema, self.name)
    }

    /// Returns a scan of the rows that the table has in a snapshot.
    pub fn scan(&self, snapshot: &Snapshot) -> Result<Plan> {
        let rows = (self.rows)(snapshot);
        let column = |(index, declaration): (usize, &'static str)| {
            let wrong = || Error::internal(format!("bad column in {}: {declaration}", self.name));
            let mut words = declaration.split_whitespace();
            let (name, ty) = words.next().zip(words.next().and_then(values::named)).ok_or_else(wrong)?;
            let default = words.next().map(|word| word.trim_matches('\''));
            let mut column = Builder::new(&values::type_of(ty).ok_or_else(wrong)?);
            for row in &rows {
                let value = row.get(index).map(String::as_str).or(default);
                match value.filter(|value| !value.is_empty() || ty == values::oid::TEXT) {
                    Some(text) => column.push_text(text),
                    None => column.push(&Value::Null),
                }
                .ok_or_else(wrong)?;
            }
            Ok((name, column.finish()?, true))
        };
        let columns: Vec<_> = self.columns.split(',').enumerate().map(column).collect::<Result<_>>()?;
        let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
        Ok(Plan::scan(Batches::new(self.name, batch.schema().fields().clone(), vec![batch]).into_table()))
    }
}
