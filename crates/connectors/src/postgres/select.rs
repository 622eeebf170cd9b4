//! Chooses how each column travels from the database, and writes the expression that selects it.

use arrow::datatypes::DataType;
use tailrace_common::text::postgres::binary::oid;
use tokio_postgres::types::Type;

use super::catalog::RemoteColumn;

/// The form in which a column's values arrive. An array has elements in that form, unless it is JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Transfer {
    /// The binary format of the type with this oid, which is of the same kind as the declared type.
    Binary(u32),
    /// Text, which is either kept or is a number that is parsed as another kind of number.
    Text,
    /// JSON. It serves for ROWs, and for values that are declared as another kind than they are stored as.
    Json,
}

/// A column of the database's table, as the query reads it.
pub struct SelectedColumn {
    pub remote: RemoteColumn,
    pub declared: DataType,
    pub transfer: Transfer,
    pub sql: String,
}

impl SelectedColumn {
    pub fn new(remote: RemoteColumn, declared: &DataType) -> SelectedColumn {
        use DataType::*;
        let name = remote.quoted();
        let mut element = declared;
        while let List(item) = element {
            element = item.data_type();
        }
        let as_text = || (Transfer::Text, format!("{name}::text{}", if remote.is_array() { "[]" } else { "" }));
        let as_json = || (Transfer::Json, format!("pg_catalog.to_json({name})"));
        let stored = remote.ty.as_ref().map_or(0, Type::oid);
        let (transfer, sql) = match (stored, element) {
            // The cast of an address adds its mask, which no client shows.
            _ if *declared == Utf8 && remote.ty == Some(Type::INET) && !remote.is_array() => {
                (Transfer::Text, format!("pg_catalog.abbrev({name})"))
            }
            _ if *declared == Utf8 => (Transfer::Text, format!("{name}::text")),
            _ if remote.is_array() != matches!(declared, List(_)) => as_json(),
            (oid::BOOL, Boolean)
            | (oid::INT2 | oid::INT4 | oid::INT8, Int8 | Int16 | Int32 | Int64)
            | (oid::FLOAT4, Float32)
            | (oid::FLOAT8, Float64)
            | (oid::NUMERIC, Decimal128(..))
            | (oid::DATE, Date32)
            | (oid::TIMESTAMP, Timestamp(_, None))
            | (oid::TIMESTAMPTZ, Timestamp(..))
            | (oid::INTERVAL, Interval(_))
            | (oid::BYTEA, Binary) => (Transfer::Binary(stored), name.clone()),
            (oid::INT2 | oid::INT4 | oid::INT8 | oid::FLOAT4 | oid::FLOAT8 | oid::NUMERIC, _)
                if element.is_numeric() =>
            {
                as_text()
            }
            // These are sent as their text already, and a cast would trim the padding of `char(n)`.
            (oid::TEXT | oid::VARCHAR | oid::BPCHAR, Utf8) => (Transfer::Text, name.clone()),
            (_, Utf8) if remote.is_enum => as_text(),
            // The elements of these arrays, and of arrays of composite types, are spelt as they are in JSON.
            (0 | oid::JSON | oid::JSONB | oid::TIMESTAMP | oid::TIMESTAMPTZ, _) => as_json(),
            (_, Utf8) if remote.ty != Some(Type::INET) => as_text(),
            _ => as_json(),
        };
        SelectedColumn { remote, declared: declared.clone(), transfer, sql }
    }
}
