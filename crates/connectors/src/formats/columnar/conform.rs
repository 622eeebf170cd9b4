//! Finds a table's columns among those of a batch, by name, and converts them to the table's types.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, new_empty_array, new_null_array};
use arrow::compute::filter;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type, Schema};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::Spelling;
use tailrace_common::text::time::EpochUnit;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{BadRow, Decoded, Extent, Predicate, ScanRequest};

use super::convert::{Conversion, Misfit, is_time, sql_type};
use crate::api::find_field;
use crate::formats::infer::{Hints, Tolerance, misfit};
use crate::formats::schema::{Merge, RefusesUnknown, unknown_column, without_folders};

/// Where the requested columns are in the batches of one schema.
pub struct ColumnPositions {
    /// The schema's columns that are read, ascending.
    pub columns: Vec<usize>,
    /// For each requested column, its position among those that are read, and its field in the schema.
    sources: Vec<Option<(usize, FieldRef)>>,
    /// Why every row is bad, if the schema has a column that the result would lose.
    refusal: Option<Error>,
}

/// The columns that a query reads.
pub struct RequestedColumns {
    all: Fields,
    /// If the table's columns were inferred, this has its partition columns.
    inferred_beside: Option<Fields>,
    /// How each requested column is spelt, where it is stored as text or as a count of time.
    spellings: Vec<Spelling>,
    hints: Hints,
    tolerance: Tolerance,
    predicate: Predicate,
    pub request: ScanRequest,
}

/// A table's columns, and where they are in one file.
pub struct TableColumns<'a> {
    pub fields: &'a Fields,
    /// For each of the table's columns, its position in the file's schema, unless the file lacks it.
    pub positions: Vec<Option<usize>>,
    pub hints: &'a Hints,
}

impl<'a> TableColumns<'a> {
    pub fn new(fields: &'a Fields, schema: &Schema, hints: &'a Hints) -> TableColumns<'a> {
        let matches = match_names(&names_of(fields), &names_of(schema.fields()));
        TableColumns { fields, positions: matches.into_iter().map(|found| found.ok().flatten()).collect(), hints }
    }
}

pub fn position(schema: &Schema, field: &Field) -> Option<usize> {
    find_field(schema.fields(), field.name())
}

pub fn first_number(column: &ArrayRef) -> Option<f64> {
    types::recast(column, &DataType::Float64).ok()?.as_primitive::<Float64Type>().iter().flatten().next()
}

/// Returns the columns of a schema with their SQL types, but for those that the names of folders give.
pub fn sql_fields(schema: &Schema, folders: &Fields, hints: &Hints) -> Fields {
    let fields = schema.fields().iter().map(|field| Field::new(field.name(), sql_type(field, hints), true));
    without_folders(&fields.collect(), folders)
}

impl RequestedColumns {
    /// Prepares to read a request's columns. `typical` gives a value of a column that is stored as numbers.
    pub fn new(
        fields: &Fields,
        inferred_beside: Option<Fields>,
        hints: &Hints,
        request: &ScanRequest,
        typical: impl Fn(&Field) -> Option<f64>,
    ) -> Result<RequestedColumns> {
        let spelling = |column: &usize| {
            let field = &fields[*column];
            let mut spelling = Spelling { pattern: hints.pattern.clone(), unit: hints.unit, ..Spelling::default() };
            if let Some(typical) =
                (is_time(field.data_type()) && spelling.unit.is_none()).then(|| typical(field)).flatten()
            {
                let unit = EpochUnit::infer(typical).ok_or_else(|| EpochUnit::unknown(field.name()))?;
                (request.notify)(unit.notice(field.name()));
                spelling.unit = Some(unit);
            }
            Ok(spelling)
        };
        Ok(RequestedColumns {
            all: fields.clone(),
            inferred_beside,
            spellings: request.columns.iter().map(spelling).collect::<Result<_>>()?,
            hints: hints.clone(),
            tolerance: Tolerance::new(hints, &request.notify),
            predicate: request.filter.predicate(),
            request: request.clone(),
        })
    }

    fn columns(&self) -> impl Iterator<Item = (&FieldRef, Conversion<'_>)> {
        let conversion = |spelling| Conversion::new(spelling, &self.hints, self.inferred_beside.is_some());
        self.request.columns.iter().map(|column| &self.all[*column]).zip(self.spellings.iter().map(conversion))
    }

    /// Finds the wanted columns in a schema, which `origin` names in warnings.
    pub fn find(&self, schema: &Schema, origin: &str) -> Result<ColumnPositions> {
        let matches = match_names(&names_of(&self.all), &names_of(schema.fields()));
        let mut sources = vec![];
        let notify = |notice: String| (self.request.notify)(format!("{origin}: {notice}"));
        for ((field, mut conversion), column) in self.columns().zip(&self.request.columns) {
            let name = field.name();
            let source = *sources.push_mut(matches[*column].clone()?);
            let Some(stored) = source.map(|source| schema.field(source)) else {
                notify(format!("it has no column \"{name}\", which is NULL in its rows"));
                continue;
            };
            conversion.convert(&new_empty_array(stored.data_type()), stored, field.data_type()).map_err(|error| {
                error.hints().iter().fold(Error::data(format!("column \"{name}\": {}", error.message())), Error::hint)
            })?;
            for missing in conversion.missing {
                notify(format!("its column \"{name}\" has no field \"{missing}\", which is NULL in its rows"));
            }
            if let (DataType::Decimal256(digits, scale), DataType::Float64, Some(_)) =
                (stored.data_type(), field.data_type(), &self.inferred_beside)
            {
                notify(format!(
                    "column \"{name}\" is DECIMAL({digits}, {scale}), and is read as DOUBLE; for exact values, declare it as a DECIMAL or as TEXT"
                ));
            }
        }
        let mut columns: Vec<usize> = sources.iter().flatten().copied().collect();
        columns.sort_unstable();
        let place =
            |source: Option<usize>| Some((columns.binary_search(&source?).ok()?, schema.fields()[source?].clone()));
        Ok(ColumnPositions {
            sources: sources.into_iter().map(place).collect(),
            columns,
            refusal: self.refusal(schema),
        })
    }

    fn refusal(&self, schema: &Schema) -> Option<Error> {
        let refuses = RefusesUnknown::new(&self.request, self.all.len(), true);
        let folders = self.inferred_beside.as_ref().filter(|_| refuses.fields)?;
        let found = sql_fields(schema, folders, &self.hints);
        let all = Merge { folds_case: true, keeps_types: true }.fields(&self.all, &found);
        let has_more_fields = self.request.columns.iter().any(|column| all[*column] != self.all[*column]);
        (has_more_fields || (refuses.columns && all.len() > self.all.len())).then(|| unknown_column(&self.all, &all))
    }

    /// Returns the part of the request's filter that statistics can decide, if there is one.
    pub fn predicate(&self) -> Option<&Predicate> {
        Some(&self.predicate).filter(|predicate| **predicate != Predicate::ALWAYS)
    }

    /// Returns where all the table's columns are in a schema.
    pub fn table_columns(&self, schema: &Schema) -> TableColumns<'_> {
        TableColumns::new(&self.all, schema, &self.hints)
    }

    /// Converts a batch to the requested columns. A row with a value that does not convert is a bad row.
    pub fn conform(&self, batch: &RecordBatch, positions: &ColumnPositions) -> Result<Decoded> {
        let mut columns = vec![];
        let mut flaws = BTreeMap::new();
        if let Some(refusal) = &positions.refusal {
            flaws.extend((0..batch.num_rows()).map(|row| (row, (None, refusal.clone()))));
        }
        for ((field, mut conversion), source) in self.columns().zip(&positions.sources) {
            let to = field.data_type();
            columns.push(match source {
                None => new_null_array(to, batch.num_rows()),
                Some((place, stored)) if matches!(stored.data_type(), DataType::Dictionary(_, values) if types::canonical(values, self.hints.zone) == DataType::Utf8) && *to == DataType::Utf8 => {
                    types::recast_coded(batch.column(*place), to)?
                }
                Some((place, stored)) => conversion.convert(batch.column(*place), stored, to)?,
            });
            for Misfit { row, value, ty } in conversion.misfits {
                let field = Field::new(field.name(), ty, true);
                if !self.tolerance.tolerates_value(&value, &field) {
                    flaws
                        .entry(row)
                        .or_insert_with(|| (Some(field.name().clone()), misfit(&value, &field, &self.hints)));
                }
            }
        }
        if !flaws.is_empty() {
            let good: BooleanArray = (0..batch.num_rows()).map(|row| Some(!flaws.contains_key(&row))).collect();
            columns = columns.iter().map(|column| filter(column, &good)).collect::<Result<_, _>>()?;
        }
        let bad = |(before, (row, (column, error)))| BadRow {
            position: row - before,
            extent: Extent { bytes: 0..0, line: row as u32 },
            column,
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
