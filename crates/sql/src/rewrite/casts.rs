//! What a type's spelling adds to a cast or a literal: a length, a precision, an interval's fields, or Flink's meaning.

use datafusion_sql::sqlparser::ast::*;
use tailrace_plan::functions::{bytes, time};
use tailrace_plan::text::interval::{self, Unit};
use tailrace_plan::{Error, Result};

use super::{call, number, text};

/// The function that finishes a cast to a type, and the constant that it takes after the value.
fn finisher(ty: &DataType) -> Option<(&'static str, Expr)> {
    use CharacterLength::IntegerLength;
    use DataType::*;
    Some(match ty {
        Varchar(Some(IntegerLength { length, .. }))
        | CharacterVarying(Some(IntegerLength { length, .. }))
        | CharVarying(Some(IntegerLength { length, .. }))
        | Char(Some(IntegerLength { length, .. }))
        | Character(Some(IntegerLength { length, .. })) => ("left", number(length)),
        Char(None) | Character(None) => ("left", number(1)),
        Timestamp(Some(digits), _) | Datetime(Some(digits)) | TimestampNtz(Some(digits)) => {
            (time::ROUND, number(digits))
        }
        Custom(name, digits) if name.to_string().eq_ignore_ascii_case("timestamp_ltz") => {
            (time::CUT, number(digits.first()?))
        }
        Interval { fields: Some(fields), .. } => {
            let last = fields.to_string().rsplit(' ').next().filter(|last| *last != "SECOND")?.to_owned();
            ("date_trunc", text(last))
        }
        _ => return None,
    })
}

/// Whether a cast to this type does more than convert.
pub fn does_more(ty: &DataType) -> bool {
    finisher(ty).is_some() || takes_utf8(ty).is_some()
}

/// For the types that only Flink has, the function that goes between text and its bytes in UTF-8.
fn takes_utf8(ty: &DataType) -> Option<&'static str> {
    match ty {
        DataType::String(_) => Some(bytes::DECODED),
        DataType::Bytes(_) | DataType::Binary(_) | DataType::Varbinary(_) | DataType::Blob(_) => Some(bytes::ENCODED),
        _ => None,
    }
}

/// Converts a cast's operand between text and bytes, if the cast takes those for UTF-8.
pub fn prepare_operand(operand: &mut Expr, kind: &CastKind, ty: &DataType, is_legacy: bool) {
    use DataType::*;
    let function = match ty {
        Bytea if is_legacy && !matches!(operand, Expr::Value(_)) => Some(bytes::ENCODED),
        Text | Varchar(_) | CharacterVarying(_) if is_legacy => Some(bytes::DECODED),
        _ => takes_utf8(ty),
    };
    // A parameter that has no value yet gets its type from the cast.
    if let Some(function) =
        function.filter(|_| !matches!(operand, Expr::Value(v) if matches!(v.value, Value::Placeholder(_))))
    {
        let is_lenient = Expr::value(Value::Boolean(matches!(kind, CastKind::TryCast | CastKind::SafeCast)));
        *operand = call(function, vec![operand.clone(), is_lenient]);
    }
}

/// A cast with what its type's length, precision or fields ask for.
pub fn finish(cast: Expr, ty: &DataType, is_legacy: bool) -> Expr {
    let is_varying = matches!(ty, DataType::Varchar(_) | DataType::CharacterVarying(_) | DataType::CharVarying(_));
    match finisher(ty).filter(|_| is_varying || !is_legacy) {
        Some((function @ "date_trunc", unit)) => call(function, vec![unit, cast]),
        // The spaces at the end of a CHAR mean nothing.
        Some(("left", length)) if !is_varying => call("rtrim", vec![call("left", vec![cast, length])]),
        Some((function, constant)) => call(function, vec![cast, constant]),
        None => cast,
    }
}

/// Reads an interval literal, and leaves it in the one spelling that DataFusion's planner cannot misread.
pub fn normalise_interval(literal: &mut Interval) -> Result<()> {
    let written = match &*literal.value {
        Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(text) | Value::Number(text, _), .. }) => {
            text.clone()
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if let Expr::Value(value) = &**expr => {
            format!("-{}", value.value.to_string().trim_matches('\''))
        }
        _ => return Ok(()),
    };
    let fields = [&literal.leading_field, &literal.last_field].map(|field| field.as_ref().map(ToString::to_string));
    let unit =
        |name: &String| Unit::named(name).ok_or_else(|| Error::query(format!("{name} is no unit of time")).near(name));
    let units = fields.iter().flatten().map(unit).collect::<Result<Vec<_>>>()?;
    let value = match units[..] {
        [first, .., last] | [first @ last] => interval::parse_in(&written, first, last),
        [] => interval::parse(&written),
    };
    let value = value.ok_or_else(|| {
        Error::query(format!("cannot read '{written}' as INTERVAL"))
            .hint("write it like '1 day 2 hours'")
            .near(&written)
    })?;
    // PostgreSQL would drop what is finer than the last field, which its writer cannot have meant.
    if units.last().is_some_and(|last| last.is_field() && last.truncate(value) != value) {
        return Err(Error::query(format!("INTERVAL '{written}' is no whole number of its last field"))
            .hint("put the unit inside the quotes, as in INTERVAL '1.5 hours'")
            .near(&written));
    }
    *literal = Interval {
        value: text(format!("{} months {} days {} nanoseconds", value.months, value.days, value.nanoseconds)).into(),
        leading_field: None,
        leading_precision: None,
        last_field: None,
        fractional_seconds_precision: None,
    };
    Ok(())
}
