//! Our types as PostgreSQL's, and their values in its text and binary spellings.
//!
//! An ARRAY of scalars is an array. A ROW is `json`, and so is an ARRAY of ROWs or of ARRAYs, since
//! PostgreSQL's arrays cannot be ragged.

pub mod parameter;
mod read;
mod write;

use arrow::datatypes::{DataType, TimeUnit};
pub use tailrace_common::text::postgres::binary::oid;
use tailrace_common::types;
use tailrace_common::zone::Zone;

pub use self::read::{from_binary, utf8};
pub use self::write::Writer;

/// A type of PostgreSQL's.
pub struct Type {
    pub oid: u32,
    pub array_oid: u32,
    /// As `pg_type` has it.
    pub name: &'static str,
    /// As SQL spells it.
    pub sql_name: &'static str,
    /// In bytes, or -1 if it varies.
    pub length: i16,
    pub category: char,
}

const fn entry(oid: u32, array_oid: u32, [name, sql_name]: [&'static str; 2], length: i16, category: char) -> Type {
    Type { oid, array_oid, name, sql_name, length, category }
}

/// The types that results have, and those that parameters may have besides.
pub const TYPES: &[Type] = &[
    entry(oid::BOOL, 1000, ["bool", "boolean"], 1, 'B'),
    entry(oid::BYTEA, 1001, ["bytea", "bytea"], -1, 'U'),
    entry(oid::CHAR, 1002, ["char", "\"char\""], 1, 'Z'),
    entry(oid::NAME, 1003, ["name", "name"], 64, 'S'),
    entry(oid::INT8, 1016, ["int8", "bigint"], 8, 'N'),
    entry(oid::INT2, 1005, ["int2", "smallint"], 2, 'N'),
    entry(oid::INT4, 1007, ["int4", "integer"], 4, 'N'),
    entry(oid::TEXT, 1009, ["text", "text"], -1, 'S'),
    entry(oid::OID, 1028, ["oid", "oid"], 4, 'N'),
    entry(oid::JSON, 199, ["json", "json"], -1, 'U'),
    entry(oid::FLOAT4, 1021, ["float4", "real"], 4, 'N'),
    entry(oid::FLOAT8, 1022, ["float8", "double precision"], 8, 'N'),
    entry(oid::BPCHAR, 1014, ["bpchar", "character"], -1, 'S'),
    entry(oid::VARCHAR, 1015, ["varchar", "character varying"], -1, 'S'),
    entry(oid::DATE, 1182, ["date", "date"], 4, 'D'),
    entry(oid::TIMESTAMP, 1115, ["timestamp", "timestamp without time zone"], 8, 'D'),
    entry(oid::TIMESTAMPTZ, 1185, ["timestamptz", "timestamp with time zone"], 8, 'D'),
    entry(oid::INTERVAL, 1187, ["interval", "interval"], 16, 'T'),
    entry(oid::NUMERIC, 1231, ["numeric", "numeric"], -1, 'N'),
    entry(oid::UUID, 2951, ["uuid", "uuid"], 16, 'U'),
    entry(oid::JSONB, 3807, ["jsonb", "jsonb"], -1, 'U'),
];

fn find(oid: u32) -> Option<&'static Type> {
    TYPES.iter().find(|known| known.oid == oid)
}

/// The type of an array type's elements.
fn element_of(oid: u32) -> Option<u32> {
    TYPES.iter().find(|known| known.array_oid == oid).map(|known| known.oid)
}

/// The type that a client sees for one of ours.
pub fn oid_of(ty: &DataType) -> u32 {
    match ty {
        DataType::Boolean => oid::BOOL,
        DataType::Int8 | DataType::Int16 => oid::INT2,
        DataType::Int32 => oid::INT4,
        DataType::Int64 => oid::INT8,
        DataType::Float32 => oid::FLOAT4,
        DataType::Float64 => oid::FLOAT8,
        DataType::Decimal128(..) => oid::NUMERIC,
        DataType::Binary => oid::BYTEA,
        DataType::Date32 => oid::DATE,
        DataType::Timestamp(_, None) => oid::TIMESTAMP,
        DataType::Timestamp(_, Some(_)) => oid::TIMESTAMPTZ,
        DataType::Interval(_) => oid::INTERVAL,
        DataType::List(item) if !item.data_type().is_nested() => {
            find(oid_of(item.data_type())).map_or(oid::JSON, |element| element.array_oid)
        }
        DataType::List(_) | DataType::Struct(_) => oid::JSON,
        _ => oid::TEXT,
    }
}

/// Our type for one of PostgreSQL's.
pub fn type_of(oid: u32) -> Option<DataType> {
    Some(match oid {
        oid::BOOL => DataType::Boolean,
        oid::INT2 => DataType::Int16,
        oid::INT4 => DataType::Int32,
        oid::INT8 | oid::OID => DataType::Int64,
        oid::FLOAT4 => DataType::Float32,
        oid::FLOAT8 => DataType::Float64,
        oid::NUMERIC => DataType::Decimal128(types::MAX_DIGITS, 9),
        oid::BYTEA => DataType::Binary,
        oid::DATE => DataType::Date32,
        oid::TIMESTAMP => types::TIMESTAMP,
        oid::TIMESTAMPTZ => types::timestamptz(Zone::UTC),
        oid::INTERVAL => types::INTERVAL,
        _ if find(oid).is_some() => DataType::Utf8,
        _ => types::array_of(type_of(element_of(oid)?)?),
    })
}

/// A type as a result's column has it: clients fail on times that have nanoseconds.
pub fn in_microseconds(ty: &DataType) -> DataType {
    match ty {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::List(item) if item.data_type().is_temporal() => types::array_of(in_microseconds(item.data_type())),
        other => other.clone(),
    }
}

pub fn length_of(oid: u32) -> i16 {
    find(oid).map_or(-1, |known| known.length)
}

/// PostgreSQL's way to give the digits of a DECIMAL.
pub fn modifier_of(ty: &DataType) -> i32 {
    match ty {
        DataType::Decimal128(precision, scale) => ((i32::from(*precision) << 16) | i32::from(*scale)) + 4,
        DataType::List(item) if !item.data_type().is_nested() => modifier_of(item.data_type()),
        _ => -1,
    }
}

/// A type as PostgreSQL's SQL spells it, without its digits.
pub fn sql_name(oid: u32) -> String {
    match element_of(oid) {
        Some(element) => sql_name(element) + "[]",
        None => find(oid).map_or("???", |known| known.sql_name).into(),
    }
}

/// The type with this name, in either spelling.
pub fn named(name: &str) -> Option<u32> {
    let element = name.strip_suffix("[]").or(name.strip_prefix('_'));
    let wanted = element.unwrap_or(name);
    let found = TYPES
        .iter()
        .find(|known| [known.name, known.sql_name].contains(&wanted) || (known.oid, wanted) == (oid::INT4, "int"));
    found.map(|known| if element.is_some() { known.array_oid } else { known.oid })
}
