//! The columns of a table or a stream, as a write sees them.

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;
use tailrace_expr::constraints::Length;

/// The columns that a write supplies. A field is not nullable if its column is `NOT NULL` or part of the key.
#[derive(Clone)]
pub struct Columns {
    pub fields: Fields,
    pub defaults: Vec<Expr>,
    pub lengths: Vec<Length>,
}

impl Columns {
    pub fn plain(fields: Fields) -> Columns {
        let defaults = fields.iter().map(|field| Expr::null(field.data_type())).collect();
        Columns { defaults, lengths: vec![Length::Any; fields.len()], fields }
    }

    /// Returns the same columns with no declared length, and with NULL allowed.
    pub fn unconstrained(&self) -> Columns {
        let fields = self.fields.iter().map(|field| field.as_ref().clone().with_nullable(true)).collect();
        Columns { defaults: self.defaults.clone(), ..Columns::plain(fields) }
    }

    /// Returns the positions of the named columns, or of all columns if `names` is empty.
    pub fn positions(&self, names: &[String]) -> Result<Vec<usize>> {
        let known: Vec<String> = self.fields.iter().map(|field| field.name().clone()).collect();
        if names.is_empty() { Ok(Vec::from_iter(0..known.len())) } else { positions(names, &known) }
    }
}

/// Returns the position of each name in `known`. Fails if a name is unknown or given twice.
fn positions(names: &[String], known: &[String]) -> Result<Vec<usize>> {
    let mut found = vec![];
    for name in names {
        let position = known
            .iter()
            .position(|column| column == name)
            .or_else(|| known.iter().position(|column| column.to_lowercase() == name.to_lowercase()));
        let unknown =
            || Error::query(format!("column \"{name}\" does not exist")).coded("42703").suggest(name, known).near(name);
        if found.contains(&position.ok_or_else(unknown)?) {
            return Err(Error::query(format!("column \"{name}\" is named twice")).coded("42701").near(name));
        }
        found.extend(position);
    }
    Ok(found)
}
