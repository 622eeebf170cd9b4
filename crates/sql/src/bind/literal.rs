//! Binds constants and casts, with what a type's spelling adds: a length, a precision, an interval's fields, or Flink's
//! meaning.

use arrow::datatypes::DataType;
use sqlparser::ast::{self, CastKind, CharacterLength, Value};
use tailrace_common::text::interval::{self, Unit};
use tailrace_common::text::{number, postgres};
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::{bytes, cast, time};
use tailrace_expr::{Expr, Kind, Op, ScalarValue};

use super::expr::ClauseBinder;
use crate::parameters::no_value;
use crate::syntax::types as sql_types;

/// Binds a constant, which `is_negative` if a minus stands before it.
pub(super) fn value(value: &Value, is_negative: bool) -> Result<Expr> {
    Ok(match value {
        Value::Null => Expr::null(&DataType::Null),
        Value::Placeholder(name) => return Err(no_value(name)),
        Value::Boolean(truth) => Expr::literal(*truth),
        Value::Number(digits, _) if is_negative => numeral(&format!("-{digits}"))?,
        Value::Number(digits, _) => numeral(digits)?,
        Value::SingleQuotedString(text)
        | Value::EscapedStringLiteral(text)
        | Value::UnicodeStringLiteral(text)
        | Value::NationalStringLiteral(text)
        | Value::DollarQuotedString(ast::DollarQuotedString { value: text, tag: _ }) => Expr::literal(text.as_str()),
        Value::HexStringLiteral(digits) => {
            let whole = format!("\\x{}{digits}", if digits.len() % 2 == 1 { "0" } else { "" });
            let bytes = postgres::bytea(whole.as_bytes())
                .ok_or_else(|| Error::query(format!("{value} has a digit that is not hex")))?;
            Expr::literal(ScalarValue::Binary(Some(bytes)))
        }
        other => return Err(Error::unsupported(format!("the constant {other}"))),
    })
}

/// Binds a number. A whole number is an INT if it fits one, as in PostgreSQL. One with an exponent, or with over 38
/// digits, is a DOUBLE.
fn numeral(text: &str) -> Result<Expr> {
    if let Ok(whole) = text.parse::<i64>() {
        return Ok(i32::try_from(whole).map_or(Expr::literal(whole), Expr::literal));
    }
    let places = text.split_once('.').map_or(0, |(_, places)| places.len());
    let scale = u8::try_from(places).ok().filter(|scale| *scale <= types::MAX_DIGITS && !text.contains(['e', 'E']));
    let decimal = scale.and_then(|scale| {
        let (digits, _) = number::scaled(text.as_bytes(), scale)?;
        let least = if text.parse::<u64>().is_ok() { 20 } else { scale };
        let precision = (digits.unsigned_abs().max(1).ilog10() as u8 + 1).max(least);
        (precision <= types::MAX_DIGITS)
            .then(|| Expr::literal(ScalarValue::Decimal128(Some(digits), precision, scale as i8)))
    });
    decimal.map_or_else(|| Expr::literal(text).cast(&DataType::Float64), Ok)
}

/// Computes arithmetic on integer constants, for the clauses that need a constant. Any other expression, and one that
/// would fail, is returned as it is.
pub(super) fn fold_integers(expr: Expr) -> Expr {
    fn fold(expr: &Expr) -> Option<i64> {
        let operand = |index: usize| fold(expr.args.get(index)?);
        let (least, greatest) = types::integer_range(&expr.ty).filter(|_| expr.ty.is_integer())?;
        let value = match expr.kind {
            Kind::Op(Op::Add) => operand(0)?.checked_add(operand(1)?),
            Kind::Op(Op::Subtract) => operand(0)?.checked_sub(operand(1)?),
            Kind::Op(Op::Multiply) => operand(0)?.checked_mul(operand(1)?),
            Kind::Op(Op::Divide) => operand(0)?.checked_div(operand(1)?),
            Kind::Op(Op::Remainder) => operand(0)?.checked_rem(operand(1)?),
            Kind::Op(Op::Cast) => operand(0),
            _ => expr.as_integer(),
        };
        value.filter(|value| (least..=greatest).contains(value))
    }
    fold(&expr).map_or(expr, Expr::literal)
}

impl ClauseBinder<'_, '_, '_> {
    pub(super) fn typed_string(&mut self, typed: &ast::TypedString) -> Result<Expr> {
        let ast::TypedString { data_type, value, uses_odbc_syntax: _ } = typed;
        self.cast(&ast::Expr::Value(value.clone()), &CastKind::Cast, data_type)
    }

    pub(super) fn cast(&mut self, operand: &ast::Expr, kind: &CastKind, written: &ast::DataType) -> Result<Expr> {
        let is_lenient = matches!(kind, CastKind::TryCast | CastKind::SafeCast);
        if let Some((system, ty)) = self.binder.system_type(written).filter(|_| !is_lenient) {
            return system
                .cast(self.expr(operand)?, ty)
                .map_err(|error| error.near(operand.to_string().trim_matches('\'')));
        }
        let written = sql_types::plain_spelling(written);
        let ty = sql_types::convert(&written, self.binder.context.zone)?;
        // `TRY_CAST` takes any text, so it decides no parameter's type.
        let value = if is_lenient { self.expr(operand)? } else { self.expr_like(operand, &ty)? };
        let value = if ty == DataType::Utf8 { self.binder.printed(Some(operand), value)? } else { value };
        self.convert(value, &written, is_lenient)
    }

    /// Converts a value to a written type, and applies the type's length or precision.
    pub(super) fn convert(&self, value: Expr, written: &ast::DataType, is_lenient: bool) -> Result<Expr> {
        use ast::DataType::*;
        let ty = sql_types::convert(written, self.binder.context.zone)?;
        let revision = self.binder.revision;
        let takes_utf8 = match (written, &value.ty, &ty) {
            (Bytea, DataType::Utf8, _) => {
                revision.casts_bytes_as_utf8() && value.as_text().is_none_or(|text| !text.starts_with("\\x"))
            }
            (_, DataType::Utf8, DataType::Binary) | (String(_), DataType::Binary, _) => true,
            (_, DataType::Binary, DataType::Utf8) => revision.casts_bytes_as_utf8(),
            _ => false,
        };
        let value = match takes_utf8 {
            true => bytes::as_utf8(value, is_lenient)?,
            false
                if matches!(written, Timestamp(Some(6), _) | Datetime(Some(6)) | TimestampNtz(Some(6)))
                    && revision.applies_type_modifiers() =>
            {
                cast::to_nearest_microsecond(value, &ty, is_lenient)?
            }
            false if is_lenient => value.try_cast(&ty)?,
            false => value.cast(&ty)?,
        };
        let cut = |value, length: u64| self.call("left", [value, Expr::literal(length.min(i32::MAX as u64) as i32)]);
        let length = |length: &Option<CharacterLength>| match length {
            Some(CharacterLength::IntegerLength { length, unit: _ }) => Some(*length),
            Some(CharacterLength::Max) | None => None,
        };
        match written {
            Varchar(most) | CharacterVarying(most) | CharVarying(most) if let Some(most) = length(most) => {
                cut(value, most)
            }
            _ if !revision.applies_type_modifiers() => Ok(value),
            // The spaces at the end of a CHAR mean nothing.
            Char(most) | Character(most) => self.call("rtrim", [cut(value, length(most).unwrap_or(1))?]),
            Timestamp(Some(digits), _) | Datetime(Some(digits)) | TimestampNtz(Some(digits)) => {
                Ok(time::with_digits(value, *digits, true))
            }
            // TIMESTAMP_LTZ is the only custom type that we accept.
            Custom(_, digits) if let Some(Ok(digits)) = digits.first().map(|digits| digits.parse()) => {
                Ok(time::with_digits(value, digits, false))
            }
            Interval { fields: _, precision: Some(..6) } => {
                Err(Error::unsupported("a cast that rounds an INTERVAL's seconds")
                    .hint("use date_trunc")
                    .near("interval"))
            }
            Interval { fields: Some(fields), precision: _ }
                if let Some(last @ ("YEAR" | "MONTH" | "DAY" | "HOUR" | "MINUTE")) =
                    fields.to_string().rsplit(' ').next() =>
            {
                self.call("date_trunc", [Expr::literal(last), value])
            }
            _ => Ok(value),
        }
    }

    /// Binds an `INTERVAL` constant. The precision of its leading field only limits the digits, and so has no effect.
    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Expr> {
        let ast::Interval { value, leading_field, leading_precision: _, last_field, fractional_seconds_precision: _ } =
            interval;
        let unit = |field: &ast::DateTimeField| {
            let name = field.to_string();
            Unit::named(&name).ok_or_else(|| Error::query(format!("{name} is no unit of time")).near(name))
        };
        let units = leading_field.iter().chain(last_field).map(unit).collect::<Result<Vec<_>>>()?;
        let read = |text: &str| match units[..] {
            [first, .., last] | [first @ last] => interval::parse_in(text, first, last),
            [] => interval::parse(text),
        };
        let literal = |interval| Expr::literal(ScalarValue::IntervalMonthDayNano(interval));
        let count = self.expr_like(value, &DataType::Utf8)?;
        let written = match count.as_literal() {
            Some(null) if null.is_null() => return Ok(literal(None)),
            Some(constant) => tailrace_common::text::of_scalar(constant),
            None if count.ty.is_numeric() && units.len() == 1 => {
                return Expr::binary(Op::Multiply, literal(read("1")), count);
            }
            None => {
                return Err(Error::query("INTERVAL takes a constant, or a number and a unit")
                    .hint("convert text with CAST")
                    .near("interval"));
            }
        };
        let interval = read(&written).ok_or_else(|| {
            Error::query(format!("cannot read '{written}' as INTERVAL"))
                .hint("write it like '1 day 2 hours'")
                .near(&written)
        })?;
        // PostgreSQL would drop what is finer than the last field, which its writer cannot have meant.
        if units.last().is_some_and(|last| last.is_field() && last.truncate(interval) != interval)
            && self.binder.revision.checks_interval_fields()
        {
            return Err(Error::query(format!("INTERVAL '{written}' is no whole number of its last field"))
                .hint("put the unit inside the quotes, as in INTERVAL '1.5 hours'")
                .near(&written));
        }
        Ok(literal(Some(interval)))
    }
}
