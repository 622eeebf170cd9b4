//! The tables of `information_schema`.

use arrow::datatypes::DataType;
use tailrace_common::types;

use super::snapshot::{SCHEMAS, Snapshot};
use super::table::{Row, Table, row};
use crate::values::{self, TYPES};

const fn table(name: &'static str, columns: &'static str, rows: fn(&Snapshot) -> Vec<Row>) -> Table {
    Table { schema: "information_schema", name, columns, rows }
}

pub const TABLES: &[Table] = &[
    table("schemata", "catalog_name text, schema_name text, schema_owner text", schemata),
    table("tables", "table_catalog text, table_schema text, table_name text, table_type text", tables),
    table("views", "table_catalog text, table_schema text, table_name text, view_definition text", views),
    table(
        "columns",
        "table_catalog text, table_schema text, table_name text, column_name text, ordinal_position int4,
        is_nullable text, data_type text, udt_name text, numeric_precision int4, numeric_scale int4,
        datetime_precision int4, udt_schema text pg_catalog, column_default text, character_maximum_length int4,
        collation_name text, is_identity text NO, is_generated text NEVER",
        columns,
    ),
    table(
        "table_constraints",
        "constraint_catalog text, constraint_schema text, constraint_name text, table_catalog text, table_schema text,
        table_name text, constraint_type text, is_deferrable text NO, initially_deferred text NO",
        constraints,
    ),
    table(
        "key_column_usage",
        "constraint_catalog text, constraint_schema text, constraint_name text, table_catalog text, table_schema text,
        table_name text, column_name text, ordinal_position int4, position_in_unique_constraint int4",
        key_columns,
    ),
    table(
        "referential_constraints",
        "constraint_schema text, constraint_name text, unique_constraint_name text",
        |_| vec![],
    ),
    table("routines", "routine_schema text, routine_name text, routine_type text", |_| vec![]),
    table("sequences", "sequence_schema text, sequence_name text", |_| vec![]),
];

/// Returns the three values that name an object: its database, its schema and its name.
fn qualified_name(snapshot: &Snapshot, name: &str) -> Row {
    row![snapshot.settings.database, "public", name]
}

fn schemata(snapshot: &Snapshot) -> Vec<Row> {
    SCHEMAS.map(|(_, name)| row![snapshot.settings.database, name, snapshot.settings.user]).into()
}

/// Lists materialized views as views, so that tools find them. PostgreSQL leaves them out.
fn tables(snapshot: &Snapshot) -> Vec<Row> {
    let kind = |kind| row![if kind == 'r' { "BASE TABLE" } else { "VIEW" }];
    snapshot.relations().map(|class| [qualified_name(snapshot, &class.name), kind(class.kind)].concat()).collect()
}

fn views(snapshot: &Snapshot) -> Vec<Row> {
    let views = snapshot.relations();
    views.filter_map(|view| Some([qualified_name(snapshot, &view.name), row![view.query.as_ref()?]].concat())).collect()
}

fn columns(snapshot: &Snapshot) -> Vec<Row> {
    let rows = snapshot.relations().flat_map(|class| {
        class.columns().map(|(number, field)| {
            let column = row![field.name(), number, if field.is_nullable() { "YES" } else { "NO" }];
            [qualified_name(snapshot, &class.name), column, type_values(field.data_type())].concat()
        })
    });
    rows.collect()
}

fn type_values(ty: &DataType) -> Row {
    let oid = values::oid_of(ty);
    let names = TYPES.iter().find_map(|known| match oid {
        _ if oid == known.oid => Some(row![known.sql_name, known.name]),
        _ => (oid == known.array_oid).then(|| row!["ARRAY", format!("_{}", known.name)]),
    });
    let digits = match ty {
        DataType::Decimal128(precision, scale) => row![precision, scale, ""],
        DataType::Timestamp(..) => row!["", "", if types::tick_nanos(ty) == 1 { 9 } else { 6 }],
        _ if ty.is_integer() => row![8 * values::length_of(oid), 0, ""],
        _ => vec![],
    };
    [names.unwrap_or_default(), digits].concat()
}

fn constraints(snapshot: &Snapshot) -> Vec<Row> {
    let keys = snapshot.keys();
    keys.map(|(class, key)| {
        [qualified_name(snapshot, &class.name), qualified_name(snapshot, &key.table), row!["PRIMARY KEY"]].concat()
    })
    .collect()
}

fn key_columns(snapshot: &Snapshot) -> Vec<Row> {
    let rows = snapshot.keys().flat_map(|(class, key)| {
        let names = [qualified_name(snapshot, &class.name), qualified_name(snapshot, &key.table)].concat();
        class.columns().map(move |(number, field)| [names.clone(), row![field.name(), number]].concat())
    });
    rows.collect()
}
