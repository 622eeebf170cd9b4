//! Looks a table up in the database's catalog. Names enter SQL only from there, and in quotes.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::types;
use tailrace_common::zone::Zone;
use tokio_postgres::types::Type;
use tokio_postgres::{Row, SimpleQueryMessage};

use super::client::{DatabaseConnection, DatabaseError, wait};
use crate::runtime::cancellation::Cancellation;

const FIND: &str = "SELECT c.oid, nspname::text, relname::text, \
    CASE WHEN relkind IN ('r', 'm') AND NOT relhassubclass THEN pg_relation_size(c.oid) END, \
    relkind IN ('r', 'p', 'f') AND NOT relrowsecurity AND NOT relhasrules, \
    relkind <> 'f' AND NOT (relkind = 'v' AND relhastriggers), \
    getdatabaseencoding() = 'UTF8' \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";

/// Lists a table's columns, and follows each one's type through domains and arrays to the type of its elements.
const COLUMNS: &str = "WITH RECURSIVE step (number, name, ty, modifier, dimensions, depth) AS ( \
        SELECT attnum, attname::text, atttypid, atttypmod, attndims::int, 0 FROM pg_attribute \
        WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped \
      UNION ALL \
        SELECT number, name, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, \
          CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, \
          greatest(dimensions, typndims, (typtype <> 'd')::int), depth + 1 \
        FROM step JOIN pg_type t ON t.oid = ty WHERE typtype = 'd' OR (typcategory = 'A' AND typelem <> 0)) \
    SELECT DISTINCT ON (number) name, ty, modifier, dimensions, typtype = 'e' \
    FROM step JOIN pg_type t ON t.oid = ty ORDER BY number, depth DESC";

/// The number of rows that are sampled for the dimensions of arrays.
const SAMPLE_ROWS: usize = 1000;

pub struct RemoteTable {
    /// The schema's name, in quotes.
    pub schema: String,
    /// The table's name after the schema's, both in quotes.
    pub name: String,
    pub columns: Vec<RemoteColumn>,
    /// The size of the table's file, if that holds all its rows.
    file_bytes: Option<i64>,
    /// Whether `COPY` adds rows as `INSERT` would. `COPY` refuses views and row security, and ignores rules.
    pub takes_copy: bool,
    /// Whether `ON CONFLICT` can find the table's unique index.
    pub takes_on_conflict: bool,
    /// Whether the database stores text as UTF-8.
    pub is_utf8: bool,
}

#[derive(Clone)]
pub struct RemoteColumn {
    pub name: String,
    /// The column's type, or the type of its elements, if that is built in.
    pub ty: Option<Type>,
    pub is_enum: bool,
    /// The type's modifier, which holds the precision and the scale of a `numeric`.
    modifier: i32,
    /// The dimensions that an array declares. PostgreSQL does not hold its values to them.
    dimensions: i32,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Runs a query in a transaction of its own, and returns the values of its first row as text.
fn first_row(
    connection: &Arc<DatabaseConnection>,
    query: String,
    cancellation: &Cancellation,
) -> Result<Vec<Option<String>>, DatabaseError> {
    let connection = connection.clone();
    wait(cancellation, async move {
        let messages = connection.begin().await?.simple_query(&query).await?;
        connection.commit().await?;
        let values = messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some((0..row.len()).map(|at| row.get(at).map(String::from)).collect()),
            _ => None,
        });
        Ok(values.unwrap_or_default())
    })
}

impl RemoteTable {
    /// Finds the table with exactly this name, or else the one that the name means in SQL, as `schema.table` does.
    pub fn find(
        connection: &Arc<DatabaseConnection>,
        name: &str,
        cancellation: &Cancellation,
    ) -> Result<RemoteTable, DatabaseError> {
        let connection = connection.clone();
        let name = name.to_owned();
        wait(cancellation, async move {
            let client = connection.begin().await?;
            let found = match client.query_typed_opt(FIND, &[(&quoted(&name), Type::TEXT)]).await? {
                None => client.query_typed_opt(FIND, &[(&name, Type::TEXT)]).await?,
                found => found,
            };
            let found = found.ok_or_else(|| DatabaseError::permanent("there is no such table"))?;
            let columns = client.query_typed(COLUMNS, &[(&found.try_get::<_, u32>(0)?, Type::OID)]).await?;
            connection.commit().await?;
            let schema = quoted(found.try_get(1)?);
            Ok(RemoteTable {
                name: format!("{schema}.{}", quoted(found.try_get(2)?)),
                schema,
                columns: columns.iter().map(RemoteColumn::new).collect::<Result<_, _>>()?,
                file_bytes: found.try_get(3)?,
                takes_copy: found.try_get(4)?,
                takes_on_conflict: found.try_get(5)?,
                is_utf8: found.try_get(6)?,
            })
        })
    }

    /// Returns the table's column for each declared one.
    pub fn columns_for(&self, declared: &Fields) -> Vec<Result<RemoteColumn, DatabaseError>> {
        let names = Vec::from_iter(self.columns.iter().map(|column| column.name.as_str()));
        let column = |(found, field): (tailrace_common::Result<Option<usize>>, &FieldRef)| match found {
            Ok(Some(at)) => Ok(self.columns[at].clone()),
            Ok(None) => Err(DatabaseError::permanent(format!(
                "it has no column \"{}\", only {}",
                field.name(),
                names.join(", ")
            ))),
            Err(error) => Err(DatabaseError::permanent(format!("{}; declare it with the exact name", error.message()))),
        };
        match_names(&names_of(declared), &names).into_iter().zip(declared).map(column).collect()
    }

    /// Returns the columns of a table that declares none. An array has the dimensions that it has in the first rows, or
    /// is TEXT if those differ.
    pub fn fields(
        &self,
        connection: &Arc<DatabaseConnection>,
        zone: Zone,
        cancellation: &Cancellation,
    ) -> Result<Fields, DatabaseError> {
        let arrays = Vec::from_iter(self.columns.iter().filter(|column| column.is_array()).map(RemoteColumn::quoted));
        let mut sampled = vec![];
        if !arrays.is_empty() {
            let distinct = |name| format!("string_agg(DISTINCT array_ndims({name})::text, ',')");
            let rows = format!("SELECT {} FROM {} LIMIT {SAMPLE_ROWS}", arrays.join(", "), self.name);
            let query = format!("SELECT {} FROM ({rows}) s", Vec::from_iter(arrays.iter().map(distinct)).join(", "));
            sampled = first_row(connection, query, cancellation)?;
        }
        let mut sampled = sampled.into_iter();
        let field = |column: &RemoteColumn| {
            let seen = if column.is_array() { sampled.next().flatten() } else { None };
            let ty = match seen.map_or(Ok(column.dimensions), |seen| seen.parse()) {
                Ok(dimensions) => (0..dimensions).fold(column.plain_type(zone), |ty, _| types::array_of(ty)),
                Err(_) => DataType::Utf8,
            };
            Field::new(&column.name, ty, true)
        };
        Ok(self.columns.iter().map(field).collect())
    }

    /// Returns the size of the rows. For a view, or a table with partitions or children, that is the planner's
    /// estimate.
    pub fn size_bytes(&self, connection: &Arc<DatabaseConnection>, cancellation: &Cancellation) -> Option<u64> {
        if let Some(bytes) = self.file_bytes {
            return Some(bytes as u64);
        }
        let row =
            first_row(connection, format!("EXPLAIN (FORMAT JSON) SELECT * FROM {}", self.name), cancellation).ok()?;
        let explained: serde_json::Value = serde_json::from_str(row.first()?.as_ref()?).ok()?;
        let plan = &explained[0]["Plan"];
        // A stored row has a header of about this size, which the size of a file includes.
        const HEADER_BYTES: f64 = 28.0;
        Some((plan["Plan Rows"].as_f64()? * (plan["Plan Width"].as_f64()? + HEADER_BYTES)) as u64)
    }
}

impl RemoteColumn {
    fn new(row: &Row) -> Result<RemoteColumn, DatabaseError> {
        let ty = Type::from_oid(row.try_get(1)?);
        Ok(RemoteColumn {
            name: row.try_get(0)?,
            ty,
            is_enum: row.try_get(4)?,
            modifier: row.try_get(2)?,
            dimensions: row.try_get(3)?,
        })
    }

    pub fn quoted(&self) -> String {
        quoted(&self.name)
    }

    pub fn is_array(&self) -> bool {
        self.dimensions > 0
    }

    /// Returns the precision and the scale of a `numeric` that declares them. A negative scale reads as one above
    /// 1,000.
    pub fn digits(&self) -> Option<(i32, i32)> {
        (self.modifier >= 4).then(|| ((self.modifier - 4) >> 16, (self.modifier - 4) & 0xffff))
    }

    /// Returns the type that the column, or each element of an array, is read as unless it is declared.
    fn plain_type(&self, zone: Zone) -> DataType {
        let (precision, scale) = self.digits().unwrap_or_default();
        match self.ty.clone().unwrap_or(Type::TEXT) {
            Type::BOOL => DataType::Boolean,
            Type::INT2 => DataType::Int16,
            Type::INT4 => DataType::Int32,
            Type::INT8 => DataType::Int64,
            Type::FLOAT4 => DataType::Float32,
            Type::NUMERIC if (1..=types::MAX_DIGITS.into()).contains(&precision) && scale <= precision => {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            Type::FLOAT8 | Type::NUMERIC => DataType::Float64,
            Type::DATE => DataType::Date32,
            Type::TIMESTAMP => types::TIMESTAMP,
            Type::TIMESTAMPTZ => types::timestamptz(zone),
            Type::BYTEA => DataType::Binary,
            _ => DataType::Utf8,
        }
    }
}
