//! Finds a table's columns among those of a batch, by name, and converts them to the table's types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::filter;
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Schema};
use tailrace_plan::functions::cast;
use tailrace_plan::source::{BadRow, Decoded, Extent, Request, Test};
use tailrace_plan::text::time::EpochUnit;
use tailrace_plan::text::{self, Spelling};
use tailrace_plan::{Error, Result, types};

use crate::find_field;
use crate::infer::{Hints, misfit};

/// For each wanted column, its place among those that are read.
pub type Places = Arc<[Option<usize>]>;

pub struct Wanted {
    columns: Vec<(Arc<Field>, Spelling)>,
    hints: Hints,
    pub request: Request,
}

pub fn position(schema: &Schema, field: &Field) -> Option<usize> {
    find_field(schema.fields(), field.name())
}

pub fn first_number(column: &ArrayRef) -> Option<f64> {
    types::recast(column, &DataType::Float64).ok()?.as_primitive::<Float64Type>().iter().flatten().next()
}

fn is_time(ty: &DataType) -> bool {
    matches!(ty, DataType::Timestamp(..) | DataType::Date32)
}

impl Wanted {
    /// `typical` gives a value of a column that is stored as numbers.
    pub fn new(
        fields: &Fields,
        hints: &Hints,
        request: &Request,
        typical: impl Fn(&Field) -> Option<f64>,
    ) -> Result<Wanted> {
        let wanted = |column: &usize| {
            let field = &fields[*column];
            let mut spelling = Spelling { pattern: hints.pattern.clone(), unit: hints.unit, ..Spelling::default() };
            if let Some(typical) =
                (is_time(field.data_type()) && spelling.unit.is_none()).then(|| typical(field)).flatten()
            {
                let unit = EpochUnit::infer(typical).ok_or_else(|| EpochUnit::unknown(field.name()))?;
                (request.notify)(unit.notice(field.name()));
                spelling.unit = Some(unit);
            }
            Ok((field.clone(), spelling))
        };
        let columns = request.columns.iter().map(wanted).collect::<Result<_>>()?;
        Ok(Wanted { columns, hints: hints.clone(), request: request.clone() })
    }

    /// The columns of a schema that are to be read, ascending. `origin` names it in warnings.
    pub fn find(&self, schema: &Schema, origin: &str) -> Result<(Vec<usize>, Places)> {
        let mut sources = vec![];
        for (field, spelling) in &self.columns {
            let source = position(schema, field);
            let (name, to) = (field.name(), field.data_type());
            match source.map(|source| types::canonical(schema.field(source).data_type(), self.hints.zone)) {
                None => {
                    (self.request.notify)(format!("{origin}: it has no column \"{name}\", which is NULL in its rows",))
                }
                Some(from)
                    if cast::can_convert(&from, to)
                        || (from.is_numeric() && is_time(to) && spelling.unit.is_some()) => {}
                Some(from) => {
                    return Err(Error::data(format!(
                        "column \"{name}\" is {}, which cannot be read as {}",
                        types::name(&from),
                        types::name(to)
                    )));
                }
            }
            sources.push(source);
        }
        let mut columns: Vec<usize> = sources.iter().flatten().copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let places = sources.into_iter().map(|source| columns.binary_search(&source?).ok()).collect();
        Ok((columns, places))
    }

    /// The request's tests on columns that a schema has with the table's own types, each with its position there.
    pub fn tests(&self, schema: &Schema) -> Vec<(usize, &DataType, &Test)> {
        let found = self.request.tests.iter().filter_map(|test| {
            let (field, _) = self.columns.iter().find(|(field, _)| *field.name() == test.column)?;
            let (column, ty) = (position(schema, field)?, field.data_type());
            (types::canonical(schema.field(column).data_type(), self.hints.zone) == *ty).then_some((column, ty, test))
        });
        found.collect()
    }

    /// The wanted columns of a batch. Rows with a value that does not convert are bad.
    pub fn conform(&self, batch: &RecordBatch, places: &[Option<usize>]) -> Result<Decoded> {
        let (mut columns, mut flaws) = (vec![], std::collections::BTreeMap::new());
        for ((field, spelling), place) in self.columns.iter().zip(places) {
            let Some(stored) = place.map(|place| batch.column(place)) else {
                columns.push(new_null_array(field.data_type(), batch.num_rows()));
                continue;
            };
            let own = types::canonical(stored.data_type(), self.hints.zone);
            if own == *field.data_type() {
                columns.push(types::recast_coded(stored, &own)?);
                continue;
            }
            let stored = types::recast(stored, &own)?;
            let converted = convert(&stored, field.data_type(), spelling)?;
            for row in (0..stored.len())
                .filter(|row| converted.is_null(*row) && stored.is_valid(*row) && own != DataType::Null)
            {
                let mut value = vec![];
                text::show(&stored)(row, &mut value);
                if !text::is_null_word(&value) {
                    flaws.entry(row).or_insert_with(|| (field.name().clone(), misfit(&value, field, &self.hints)));
                }
            }
            columns.push(converted);
        }
        if !flaws.is_empty() {
            let good: BooleanArray = (0..batch.num_rows()).map(|row| Some(!flaws.contains_key(&row))).collect();
            columns = columns.iter().map(|column| filter(column, &good)).collect::<Result<_, _>>()?;
        }
        let bad = |(before, (row, (column, error)))| BadRow {
            position: row - before,
            extent: Extent { bytes: 0..0, line: row as u32 },
            column: Some(column),
            error,
            fatal: false,
        };
        Ok(Decoded {
            columns,
            rows: batch.num_rows() - flaws.len(),
            bad: flaws.into_iter().enumerate().map(bad).collect(),
            ..Decoded::default()
        })
    }
}

/// Converts a column, with NULL for what does not fit. Where a direct cast would cut a fraction
/// off or know no unit, values go by their text, and so by the same rules as in CSV.
fn convert(stored: &ArrayRef, to: &DataType, spelling: &Spelling) -> Result<ArrayRef> {
    let from = stored.data_type();
    let by_text = (from.is_numeric() && is_time(to)) || (to.is_integer() && from.is_numeric() && !from.is_integer());
    match by_text || (*from == DataType::Utf8 && types::is_scalar(to)) {
        true => cast::parse(&cast::convert(stored, &DataType::Utf8, true)?, to, spelling.clone(), true),
        false => cast::convert(stored, to, !to.is_nested()),
    }
}
