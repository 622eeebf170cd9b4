//! A table as the database's catalog has it. Names enter SQL only from there, and in quotes.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::types;
use tailrace_common::zone::Zone;
use tokio_postgres::types::Type;
use tokio_postgres::{Row, SimpleQueryMessage};

use super::client::{Connection, Failure, wait};
use crate::runtime::cancellation::Cancellation;

const FIND: &str = "SELECT c.oid, nspname::text, relname::text, \
    CASE WHEN relkind IN ('r', 'm') AND NOT relhassubclass THEN pg_relation_size(c.oid) END, \
    relkind IN ('r', 'p', 'f') AND NOT relrowsecurity AND NOT relhasrules, \
    relkind <> 'f' AND NOT (relkind = 'v' AND relhastriggers) \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";

/// Follows each column's type through domains and arrays, to that of its plain values.
const COLUMNS: &str = "WITH RECURSIVE step (number, name, ty, modifier, dimensions, depth) AS ( \
        SELECT attnum, attname::text, atttypid, atttypmod, attndims::int, 0 FROM pg_attribute \
        WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped \
      UNION ALL \
        SELECT number, name, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, \
          CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, \
          greatest(dimensions, typndims, (typtype <> 'd')::int), depth + 1 \
        FROM step JOIN pg_type t ON t.oid = ty WHERE typtype = 'd' OR (typcategory = 'A' AND typelem <> 0)) \
    SELECT DISTINCT ON (number) name, ty, modifier, dimensions FROM step ORDER BY number, depth DESC";

/// The rows in which the dimensions of arrays are looked at.
const SAMPLE_ROWS: usize = 1000;

pub struct Relation {
    /// Both in quotes, the second with the first before it.
    pub schema: String,
    pub name: String,
    pub columns: Vec<Column>,
    /// The size of its file, if that has all its rows.
    file_bytes: Option<i64>,
    /// Whether `COPY` adds rows as `INSERT` would. It refuses views and row security, and passes over rules.
    pub takes_copy: bool,
    /// Whether `ON CONFLICT` can find its unique index.
    pub takes_on_conflict: bool,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// Its type, or that of its elements, if that is built in.
    ty: Option<Type>,
    /// For NUMERIC, its precision and scale.
    modifier: i32,
    /// For an array, the dimensions that it declares. PostgreSQL does not hold its values to them.
    dimensions: i32,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Runs a query in a transaction of its own, and gives the values of its first row as text.
fn first_row(
    connection: &Arc<Connection>,
    query: String,
    cancellation: &Cancellation,
) -> Result<Vec<Option<String>>, Failure> {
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

impl Relation {
    /// The table with just that name, or else the one that it means in SQL, as with `schema.table`.
    pub fn find(connection: &Arc<Connection>, name: &str, cancellation: &Cancellation) -> Result<Relation, Failure> {
        let (connection, name) = (connection.clone(), name.to_owned());
        wait(cancellation, async move {
            let client = connection.begin().await?;
            let found = match client.query_typed_opt(FIND, &[(&quoted(&name), Type::TEXT)]).await? {
                None => client.query_typed_opt(FIND, &[(&name, Type::TEXT)]).await?,
                found => found,
            };
            let found = found.ok_or_else(|| Failure::lasting("there is no such table"))?;
            let columns = client.query_typed(COLUMNS, &[(&found.try_get::<_, u32>(0)?, Type::OID)]).await?;
            connection.commit().await?;
            let schema = quoted(found.try_get(1)?);
            Ok(Relation {
                name: format!("{schema}.{}", quoted(found.try_get(2)?)),
                schema,
                columns: columns.iter().map(Column::new).collect::<Result<_, _>>()?,
                file_bytes: found.try_get(3)?,
                takes_copy: found.try_get(4)?,
                takes_on_conflict: found.try_get(5)?,
            })
        })
    }

    /// The column for each of the declared ones.
    pub fn columns_for(&self, declared: &Fields) -> Vec<Result<Column, Failure>> {
        let names = Vec::from_iter(self.columns.iter().map(|column| column.name.as_str()));
        let column = |(found, field): (tailrace_common::Result<Option<usize>>, &FieldRef)| match found {
            Ok(Some(at)) => Ok(self.columns[at].clone()),
            Ok(None) => {
                Err(Failure::lasting(format!("it has no column \"{}\", only {}", field.name(), names.join(", "))))
            }
            Err(error) => Err(Failure::lasting(format!("{}; declare it with the exact name", error.message()))),
        };
        match_names(&names_of(declared), &names).into_iter().zip(declared).map(column).collect()
    }

    /// The columns of a table that declares none. Arrays have the dimensions of those in the first rows, and are TEXT
    /// if those differ.
    pub fn fields(
        &self,
        connection: &Arc<Connection>,
        zone: Zone,
        cancellation: &Cancellation,
    ) -> Result<Fields, Failure> {
        let arrays = Vec::from_iter(self.columns.iter().filter(|column| column.is_array()).map(Column::quoted));
        let mut sampled = vec![];
        if !arrays.is_empty() {
            let distinct = |name| format!("string_agg(DISTINCT array_ndims({name})::text, ',')");
            let rows = format!("SELECT {} FROM {} LIMIT {SAMPLE_ROWS}", arrays.join(", "), self.name);
            let query = format!("SELECT {} FROM ({rows}) s", Vec::from_iter(arrays.iter().map(distinct)).join(", "));
            sampled = first_row(connection, query, cancellation)?;
        }
        let mut sampled = sampled.into_iter();
        let field = |column: &Column| {
            let seen = if column.is_array() { sampled.next().flatten() } else { None };
            let ty = match seen.map_or(Ok(column.dimensions), |seen| seen.parse()) {
                Ok(dimensions) => (0..dimensions).fold(column.plain_type(zone), |ty, _| types::array_of(ty)),
                Err(_) => DataType::Utf8,
            };
            Field::new(&column.name, ty, true)
        };
        Ok(self.columns.iter().map(field).collect())
    }

    /// The size of its rows. For a view, or a table with partitions or children, that is the planner's estimate.
    pub fn size_bytes(&self, connection: &Arc<Connection>, cancellation: &Cancellation) -> Option<u64> {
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

impl Column {
    fn new(row: &Row) -> Result<Column, Failure> {
        let ty = Type::from_oid(row.try_get(1)?);
        Ok(Column { name: row.try_get(0)?, ty, modifier: row.try_get(2)?, dimensions: row.try_get(3)? })
    }

    pub fn quoted(&self) -> String {
        quoted(&self.name)
    }

    pub fn is_array(&self) -> bool {
        self.dimensions > 0
    }

    /// The expression that reads it as a type.
    pub fn read_as(&self, ty: &DataType) -> String {
        // The cast of an address adds its mask, which no client shows.
        let is_address = self.ty == Some(Type::INET) && !self.is_array();
        format!("{}{}", self.quoted(), if *ty == DataType::Utf8 && !is_address { "::text" } else { "" })
    }

    fn plain_type(&self, zone: Zone) -> DataType {
        let (precision, scale) = ((self.modifier - 4) >> 16, (self.modifier - 4) & 0xffff);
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
