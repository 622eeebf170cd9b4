//! Converts types as SQL spells them to the engine's types.

use arrow::datatypes::{DataType, Field, TimeUnit};
use sqlparser::ast::{self, ArrayElemTypeDef as Element, ExactNumberInfo as Digits, TimezoneInfo};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use tailrace_common::types::{self, MAX_DIGITS};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_expr::constraints::Length;

/// The type names that an error suggests.
const NAMES: [&str; 16] = [
    "BOOLEAN",
    "TINYINT",
    "SMALLINT",
    "INT",
    "BIGINT",
    "FLOAT",
    "DOUBLE",
    "DECIMAL",
    "TEXT",
    "BYTES",
    "DATE",
    "TIMESTAMP",
    "TIMESTAMPTZ",
    "INTERVAL",
    "ROW",
    "ARRAY",
];

/// Returns the lengths that a type declares for its text. `CHAR` alone is `CHAR(1)`.
pub fn length(ty: &ast::DataType) -> Length {
    use ast::CharacterLength::IntegerLength;
    use ast::DataType::*;
    match ty {
        Varchar(Some(IntegerLength { length, .. }))
        | CharacterVarying(Some(IntegerLength { length, .. }))
        | CharVarying(Some(IntegerLength { length, .. })) => Length::Varying(*length),
        Char(Some(IntegerLength { length, .. })) | Character(Some(IntegerLength { length, .. })) => {
            Length::Fixed(*length)
        }
        Char(None) | Character(None) => Length::Fixed(1),
        Array(Element::AngleBracket(element) | Element::SquareBracket(element, _) | Element::Parenthesis(element)) => {
            Length::Elements(length(element).into())
        }
        Struct(fields, _) => Length::Fields(fields.iter().map(|field| length(&field.field_type)).collect()),
        _ => Length::Any,
    }
}

/// Returns the engine's type for a written one. A TIMESTAMPTZ is shown in `zone`.
pub fn convert(ty: &ast::DataType, zone: Zone) -> Result<DataType> {
    use ast::DataType::*;
    let written = ty.to_string();
    let first_word = written.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    let timestamp = |precision: Option<u64>, zoned: bool| match precision {
        Some(10..) => Err(Error::query("a timestamp has at most 9 digits after the second").near(first_word)),
        _ => Ok(DataType::Timestamp(
            if precision > Some(6) { TimeUnit::Nanosecond } else { TimeUnit::Microsecond },
            zoned.then(|| zone.name().into()),
        )),
    };
    Ok(match ty {
        Boolean | Bool => DataType::Boolean,
        TinyInt(_) => DataType::Int8,
        SmallInt(_) | Int2(_) => DataType::Int16,
        Int(_) | Integer(_) | Int4(_) => DataType::Int32,
        BigInt(_) | Int8(_) | Int64 => DataType::Int64,
        Float(Digits::Precision(25..)) | Double(_) | DoublePrecision | Float8 | Float64 => DataType::Float64,
        Float(_) | Real | Float4 | Float32 => DataType::Float32,
        Decimal(digits) | Numeric(digits) | Dec(digits) => match *digits {
            Digits::None => DataType::Decimal128(MAX_DIGITS, 9),
            Digits::Precision(precision @ 1..=38) => DataType::Decimal128(precision as u8, 0),
            Digits::PrecisionAndScale(precision @ 1..=38, scale) if (0..=precision as i64).contains(&scale) => {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            _ => {
                return Err(
                    Error::query("a DECIMAL has 1 to 38 digits, and no more places than digits").near(first_word)
                );
            }
        },
        Text | String(_) | Varchar(_) | Char(_) | Character(_) | CharacterVarying(_) | CharVarying(_) | JSON => {
            DataType::Utf8
        }
        Bytes(_) | Bytea | Binary(_) | Varbinary(_) | Blob(_) => DataType::Binary,
        Date => DataType::Date32,
        Timestamp(precision, info) => {
            timestamp(*precision, matches!(info, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone))?
        }
        Datetime(precision) | TimestampNtz(precision) => timestamp(*precision, false)?,
        Custom(_, digits) if first_word.eq_ignore_ascii_case("timestamp_ltz") => {
            timestamp(digits.first().and_then(|d| d.parse().ok()), true)?
        }
        Interval { .. } => types::INTERVAL,
        Array(Element::AngleBracket(element) | Element::SquareBracket(element, _) | Element::Parenthesis(element)) => {
            types::array_of(convert(element, zone)?)
        }
        Struct(fields, _) if !fields.is_empty() => {
            let field = |(index, field): (usize, &ast::StructField)| {
                let name = field.field_name.as_ref().map_or(format!("f{index}"), |name| name.value.clone());
                Ok(Field::new(name, convert(&field.field_type, zone)?, true))
            };
            DataType::Struct(fields.iter().enumerate().map(field).collect::<Result<_>>()?)
        }
        _ => return Err(Error::unsupported(format!("the type {written}")).suggest(first_word, NAMES).near(first_word)),
    })
}

/// Returns the path to each timestamp in `ty` that has at most three digits after the second. Each starts with `path`.
pub fn millisecond_times(ty: &ast::DataType, path: Vec<String>) -> Vec<Vec<String>> {
    use ast::ArrayElemTypeDef::{AngleBracket, Parenthesis, SquareBracket};
    use ast::DataType::{Array, Custom, Datetime, Struct, Timestamp, TimestampNtz};
    match ty {
        Timestamp(Some(..=3), _) | Datetime(Some(..=3)) | TimestampNtz(Some(..=3)) => vec![path],
        // TIMESTAMP_LTZ is the only custom type that we accept.
        Custom(_, digits) if digits.first().is_some_and(|digits| matches!(digits.parse(), Ok(..=3u8))) => vec![path],
        Array(AngleBracket(element) | SquareBracket(element, _) | Parenthesis(element)) => {
            millisecond_times(element, path)
        }
        Struct(fields, _) => {
            let within = |(index, field): (usize, &ast::StructField)| {
                let name = field.field_name.as_ref().map_or(format!("f{index}"), |name| name.value.clone());
                millisecond_times(&field.field_type, [path.clone(), vec![name]].concat())
            };
            fields.iter().enumerate().flat_map(within).collect()
        }
        _ => vec![],
    }
}

/// Returns a type as it is written, in lower case, without quotes and without the schema `pg_catalog`.
pub fn base_name(ty: &ast::DataType) -> String {
    ty.to_string().to_lowercase().replace('"', "").trim_start_matches("pg_catalog.").into()
}

/// Returns the plain spelling of a type that is written as PostgreSQL's catalog names it, such as `pg_catalog.int4` or
/// `oid`. Any other type is returned as it is.
pub fn plain_spelling(ty: &ast::DataType) -> ast::DataType {
    match ty {
        ast::DataType::Custom(..) => match base_name(ty).as_str() {
            "oid" => ast::DataType::BigInt(None),
            "name" | "bpchar" | "char" => ast::DataType::Text,
            name if ty.to_string().to_lowercase().starts_with("pg_catalog.") => {
                let parsed =
                    Parser::new(&GenericDialect).try_with_sql(name).and_then(|mut parser| parser.parse_data_type());
                parsed.unwrap_or_else(|_| ty.clone())
            }
            _ => ty.clone(),
        },
        ast::DataType::Array(Element::SquareBracket(element, size)) => {
            ast::DataType::Array(Element::SquareBracket(plain_spelling(element).into(), *size))
        }
        _ => ty.clone(),
    }
}
