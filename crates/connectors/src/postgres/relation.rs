//! A table as the database's catalog has it. Names enter SQL only from there, and in quotes.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use tailrace_plan::types;
use tailrace_plan::zone::Zone;
use tokio_postgres::Client;
use tokio_postgres::types::{Kind, Type};

use super::client::{Failure, wait};
use crate::find_name;
use crate::halt::Halt;

pub struct Relation {
    /// Both in quotes, the second with the first before it.
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    pub size_bytes: u64,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    ty: Type,
    /// For NUMERIC, its precision and scale.
    modifier: i32,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Relation {
    /// The table with just that name, or else the one that it means in SQL, as with `schema.table`.
    pub fn find(client: &Arc<Client>, name: &str, halt: &Halt) -> Result<Relation, Failure> {
        let (client, name) = (client.clone(), name.to_owned());
        wait(halt, async move {
            let find = "SELECT nspname::text, relname::text, pg_relation_size(c.oid) FROM pg_class c \
                JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";
            let found = match client.query_opt(find, &[&quoted(&name)]).await? {
                None => client.query_opt(find, &[&name]).await?,
                found => found,
            };
            let found = found.ok_or_else(|| Failure::lasting("there is no such table"))?;
            let (schema, own) = (quoted(found.try_get(0)?), quoted(found.try_get(1)?));
            let (name, size_bytes) =
                (format!("{schema}.{own}"), found.try_get::<_, Option<i64>>(2)?.unwrap_or(0) as u64);
            let column = |own: &tokio_postgres::Column| Column {
                name: own.name().into(),
                ty: own.type_().clone(),
                modifier: own.type_modifier(),
            };
            let columns =
                client.prepare(&format!("SELECT * FROM {name}")).await?.columns().iter().map(column).collect();
            Ok(Relation { schema, name, columns, size_bytes })
        })
    }

    pub fn column(&self, name: &str) -> Result<Column, Failure> {
        let names = self.columns.iter().map(|column| column.name.as_str());
        let lack = || format!("it has no column \"{name}\", only {}", Vec::from_iter(names.clone()).join(", "));
        find_name(names.clone(), name).map(|at| self.columns[at].clone()).ok_or_else(|| Failure::lasting(lack()))
    }
}

impl Column {
    pub fn quoted(&self) -> String {
        quoted(&self.name)
    }

    pub fn is_array(&self) -> bool {
        matches!(self.ty.kind(), Kind::Array(_))
    }

    /// What it is if the table declares no columns.
    pub fn field(&self, zone: Zone) -> Field {
        Field::new(&self.name, data_type(&self.ty, self.modifier, zone), true)
    }
}

fn data_type(ty: &Type, modifier: i32, zone: Zone) -> DataType {
    let (precision, scale) = ((modifier - 4) >> 16, (modifier - 4) & 0xffff);
    match (ty, ty.kind()) {
        (_, Kind::Array(element)) => types::array_of(data_type(element, modifier, zone)),
        (&Type::BOOL, _) => DataType::Boolean,
        (&Type::INT2, _) => DataType::Int16,
        (&Type::INT4, _) => DataType::Int32,
        (&Type::INT8, _) => DataType::Int64,
        (&Type::FLOAT4, _) => DataType::Float32,
        (&Type::NUMERIC, _) if (1..=types::MAX_DIGITS.into()).contains(&precision) && scale <= precision => {
            DataType::Decimal128(precision as u8, scale as i8)
        }
        (&Type::FLOAT8 | &Type::NUMERIC, _) => DataType::Float64,
        (&Type::DATE, _) => DataType::Date32,
        (&Type::TIMESTAMP, _) => types::TIMESTAMP,
        (&Type::TIMESTAMPTZ, _) => types::timestamptz(zone),
        (&Type::BYTEA, _) => DataType::Binary,
        _ => DataType::Utf8,
    }
}
