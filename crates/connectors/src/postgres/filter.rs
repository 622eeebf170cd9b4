//! Writes a scan's predicate as a condition for PostgreSQL.
//!
//! The engine applies the predicate again, so the condition may keep more rows, but must never keep fewer. A comparison
//! is therefore sent only where the database makes it as Tailrace would on the value that it reads.

use std::ops::RangeInclusive;

use arrow::datatypes::{DataType, TimeUnit};
use tailrace_common::text::of_scalar;
use tailrace_common::text::postgres::binary::{oid, uuid_text};
use tailrace_expr::{Op, ScalarValue};
use tailrace_plan::source::Predicate;
use tokio_postgres::types::Type;

use super::select::{SelectedColumn, Transfer};
use crate::formats::infinity::FINITE_DAYS;

/// The days since 1970 of the years 1678 to 2261, which a TIMESTAMP(9) holds.
const NANOSECOND_DAYS: RangeInclusive<i64> = -106_650..=106_650;
const DAY_MICROS: i64 = 86_400_000_000;

/// The columns that a condition may test.
pub struct FilterWriter<'a> {
    /// Each column that the query reads, with its position in the table.
    pub columns: &'a [(usize, SelectedColumn)],
    /// Whether the database's encoding is UTF-8. Another one may lack a character, or sort it differently.
    pub is_utf8: bool,
}

impl FilterWriter<'_> {
    /// Returns a condition that holds for every row that passes a predicate, or `None` if none can be sent.
    pub fn condition(&self, predicate: &Predicate) -> Option<String> {
        let column = |position: &usize| {
            let (_, column) = self.columns.iter().find(|(other, _)| other == position)?;
            // What is NULL or equal after a conversion from JSON need not be so in the database.
            (column.transfer != Transfer::Json).then_some(column)
        };
        let joined = |parts: Vec<String>, word: &str| format!("({})", parts.join(word));
        match predicate {
            Predicate::And(parts) => {
                let parts = Vec::from_iter(parts.iter().filter_map(|part| self.condition(part)));
                (!parts.is_empty()).then(|| joined(parts, " AND "))
            }
            Predicate::Or(parts) if parts.is_empty() => Some("false".into()),
            Predicate::Or(parts) => {
                Some(joined(parts.iter().map(|part| self.condition(part)).collect::<Option<_>>()?, " OR "))
            }
            Predicate::Compare(position, op, value) => self.comparison(column(position)?, *op, value),
            Predicate::In(position, values) => self.membership(column(position)?, values),
            Predicate::StartsWith(position, prefix) => {
                let pattern = prefix.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_") + "%";
                Some(format!("{} COLLATE \"C\" LIKE {}", column(position)?.sql, self.text(&pattern)?))
            }
            Predicate::IsNull(position) => Some(match column(position)? {
                // A NaN is read as a NULL decimal.
                SelectedColumn { sql, declared: DataType::Decimal128(..), .. } => {
                    format!("({sql} IS NULL OR {sql} = 'NaN')")
                }
                SelectedColumn { sql, .. } => format!("{sql} IS NULL"),
            }),
            Predicate::IsNotNull(position) => Some(format!("{} IS NOT NULL", column(position)?.sql)),
        }
    }

    fn comparison(&self, column: &SelectedColumn, op: Op, value: &ScalarValue) -> Option<String> {
        let symbol = match op {
            Op::Equal => return self.membership(column, std::slice::from_ref(value)),
            Op::NotEqual => "<>",
            Op::Less => "<",
            Op::LessOrEqual => "<=",
            Op::Greater => ">",
            Op::GreaterOrEqual => ">=",
            _ => return None,
        };
        if let Some((name, below, above)) = rounding_bounds(column, value) {
            return match op {
                Op::Less | Op::LessOrEqual => Some(format!("{name} <= {above}")),
                Op::Greater | Op::GreaterOrEqual => Some(format!("{name} >= {below}")),
                _ => None,
            };
        }
        let collation = if column.declared == DataType::Utf8 { " COLLATE \"C\"" } else { "" };
        Some(format!("{}{collation} {symbol} {}", column.sql, self.constant(column, value)?))
    }

    /// Equal bytes are equal in every collation, so this keeps the column's own, whose index the database can use.
    fn membership(&self, column: &SelectedColumn, values: &[ScalarValue]) -> Option<String> {
        let is_uuid = column.remote.ty == Some(Type::UUID) && !column.remote.is_array();
        let (sql, constants) = match values {
            [] => return Some("false".into()),
            [value] if let Some((name, below, above)) = rounding_bounds(column, value) => {
                return Some(format!("{name} BETWEEN {below} AND {above}"));
            }
            _ if is_uuid && let Some(uuids) = values.iter().map(uuid).collect() => (column.remote.quoted(), uuids),
            _ => (
                column.sql.clone(),
                values.iter().map(|value| self.constant(column, value)).collect::<Option<Vec<_>>>()?,
            ),
        };
        Some(format!("{sql} IN ({})", constants.join(", ")))
    }

    /// Returns a constant as a literal of a type that the database compares the column with exactly.
    fn constant(&self, column: &SelectedColumn, value: &ScalarValue) -> Option<String> {
        let typed = |ty: &str| Some(format!("{}::{ty}", literal(&of_scalar(value))));
        match (column.transfer, &column.declared, value.data_type()) {
            (Transfer::Text, DataType::Utf8, _) => self.text(value.try_as_str()??),
            (Transfer::Binary(oid::DATE | oid::TIMESTAMP), ..) => {
                Some(format!("'{}'::timestamp", utc_time(column, value)?))
            }
            (Transfer::Binary(oid::TIMESTAMPTZ), ..) => Some(format!("'{}+00'::timestamptz", utc_time(column, value)?)),
            // A value with more decimal places than the column declares is rounded when it is read.
            (Transfer::Binary(_), DataType::Decimal128(_, scale), _)
                if column.remote.digits()?.1 > i32::from(*scale) =>
            {
                None
            }
            (Transfer::Binary(_), _, DataType::Boolean) => typed("bool"),
            (Transfer::Binary(_), _, ty) if ty.is_integer() => typed("int8"),
            (Transfer::Binary(_), _, DataType::Decimal128(..)) => typed("numeric"),
            (Transfer::Binary(oid::NUMERIC), ..) => None,
            (Transfer::Binary(_), _, DataType::Float32) => typed("float4"),
            (Transfer::Binary(_), _, DataType::Float64) => typed("float8"),
            (Transfer::Binary(_), _, DataType::Binary) => typed("bytea"),
            _ => None,
        }
    }

    /// Returns text as a literal, if the database can hold it and orders it by the same bytes.
    fn text(&self, text: &str) -> Option<String> {
        (!text.contains('\0') && (self.is_utf8 || text.is_ascii())).then(|| literal(text))
    }
}

/// Returns a string literal that means the same under any setting. `COPY` takes no parameters.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// Returns text as a `uuid` literal, if it is spelt just as PostgreSQL prints one.
fn uuid(value: &ScalarValue) -> Option<String> {
    let text = value.try_as_str()??;
    let bytes = u128::from_str_radix(&text.replace('-', ""), 16).ok()?.to_be_bytes();
    (uuid_text(bytes) == text).then(|| format!("'{text}'::uuid"))
}

/// For a `numeric` that is read as DOUBLE, returns its name and two numbers between which lies every value that rounds
/// to a constant. The database cannot round it itself, since that fails for a value out of range.
fn rounding_bounds(column: &SelectedColumn, value: &ScalarValue) -> Option<(String, String, String)> {
    let ScalarValue::Float64(Some(value)) = value else { return None };
    let [below, above] = [value.next_down(), value.next_up()];
    let applies = column.remote.ty == Some(Type::NUMERIC) && column.declared == DataType::Float64;
    (applies && below.is_finite() && above.is_finite())
        .then(|| (column.remote.quoted(), format!("'{below:e}'::numeric"), format!("'{above:e}'::numeric")))
}

/// Returns a date or a timestamp as text in UTC. It must have whole microseconds, and lie well inside the column's
/// range, whose ends also stand for `infinity` and `-infinity`.
fn utc_time(column: &SelectedColumn, value: &ScalarValue) -> Option<String> {
    let micros = match value {
        ScalarValue::Date32(Some(days)) => i64::from(*days).checked_mul(DAY_MICROS)?,
        ScalarValue::TimestampMicrosecond(Some(micros), _) => *micros,
        ScalarValue::TimestampNanosecond(Some(nanos), _) if nanos % 1000 == 0 => nanos / 1000,
        _ => return None,
    };
    let range = if matches!(column.declared, DataType::Timestamp(TimeUnit::Nanosecond, _)) {
        NANOSECOND_DAYS
    } else {
        FINITE_DAYS
    };
    let is_inside = (range.start() + 1..*range.end()).contains(&micros.div_euclid(DAY_MICROS));
    is_inside.then(|| of_scalar(&ScalarValue::TimestampMicrosecond(Some(micros), None)))
}
