//! The tables of `pg_catalog`, with the columns that clients ask for.

use super::empty;
use super::snapshot::{BTREE, DATABASE, METHODS, PG_CATALOG, PUBLIC, ROLE, SCHEMAS, Snapshot};
use super::table::{Row, Table, row};
use crate::values::{self, TYPES};

const fn table(name: &'static str, columns: &'static str, rows: fn(&Snapshot) -> Vec<Row>) -> Table {
    Table { schema: "pg_catalog", name, columns, rows }
}

/// The columns that are arrays in expressions, and numbers between spaces in results.
pub const VECTORS: [&str; 4] = ["indkey", "indoption", "indclass", "indcollation"];

/// Returns all tables of `pg_catalog`.
pub fn tables() -> impl Iterator<Item = &'static Table> {
    TABLES.iter().chain(empty::TABLES)
}

const TABLES: &[Table] = &[
    table(
        "pg_class",
        "oid oid, relname text, relkind text, relam oid, relnatts int2, relhasindex bool, relnamespace oid,
        relowner oid, reltype oid 0, reloftype oid 0, relfilenode oid 0, reltablespace oid 0, relpages int4 0,
        reltuples float4 -1, reltoastrelid oid 0, relisshared bool f, relpersistence text p, relchecks int2 0,
        relhasrules bool f, relhastriggers bool f, relhassubclass bool f, relrowsecurity bool f,
        relforcerowsecurity bool f, relispopulated bool t, relreplident text d, relispartition bool f, relacl _text,
        reloptions _text, relpartbound text",
        classes,
    ),
    table(
        "pg_attribute",
        "attrelid oid, attname text, attnum int2, atttypid oid, attlen int2, atttypmod int4, attnotnull bool,
        attndims int4 0, attstattarget int4 -1, attstorage text p, attcompression text '', atthasdef bool f,
        atthasmissing bool f, attidentity text '', attgenerated text '', attisdropped bool f, attislocal bool t,
        attinhcount int4 0, attcollation oid 0, attacl _text, attoptions _text, attfdwoptions _text",
        attributes,
    ),
    table(
        "pg_type",
        "oid oid, typname text, typlen int2, typcategory text, typelem oid, typarray oid, typinput text,
        typnamespace oid, typowner oid, typtype text b, typisdefined bool t, typdelim text, typrelid oid 0,
        typnotnull bool f, typbasetype oid 0, typtypmod int4 -1, typndims int4 0, typcollation oid 0, typdefault text,
        typacl _text",
        types,
    ),
    table(
        "pg_index",
        "indexrelid oid, indrelid oid, indnatts int2, indnkeyatts int2, indisunique bool, indisprimary bool,
        indkey _int2, indoption _int2, indclass _oid, indcollation _oid, indnullsnotdistinct bool f,
        indisexclusion bool f, indimmediate bool t, indisclustered bool f, indisvalid bool t, indisready bool t,
        indislive bool t, indisreplident bool f, indexprs text, indpred text",
        indexes,
    ),
    table(
        "pg_constraint",
        "oid oid, conname text, conrelid oid, conindid oid, conkey _int2, connamespace oid, contype text p,
        condeferrable bool f, condeferred bool f, convalidated bool t, contypid oid 0, conparentid oid 0,
        confrelid oid 0, confupdtype text, confdeltype text, confmatchtype text, conislocal bool t,
        coninhcount int4 0, connoinherit bool t, confkey _int2, conbin text, tableoid oid",
        |snapshot| {
            let keys = snapshot.keys();
            keys.map(|(class, key)| row![class.oid, class.name, key.table_oid, class.oid, array(&key.columns), PUBLIC])
                .collect()
        },
    ),
    table("pg_namespace", "oid oid, nspname text, nspowner oid, nspacl _text", |_| {
        SCHEMAS.map(|(oid, name)| row![oid, name, ROLE]).into()
    }),
    table("pg_am", "oid oid, amname text, amtype text", |_| {
        METHODS.map(|method| row![method.0, method.1, if method == BTREE { 'i' } else { 't' }]).into()
    }),
    table(
        "pg_database",
        "oid oid, datname text, datdba oid, encoding int4 6, datlocprovider text c, datistemplate bool f,
        datallowconn bool t, datconnlimit int4 -1, dattablespace oid 0, datcollate text C, datctype text C,
        daticulocale text, datacl _text",
        |snapshot| vec![row![DATABASE, snapshot.settings.database, ROLE]],
    ),
    table(
        "pg_roles",
        "oid oid, rolname text, rolsuper bool f, rolinherit bool t, rolcreaterole bool f, rolcreatedb bool f,
        rolcanlogin bool t, rolreplication bool f, rolconnlimit int4 -1, rolvaliduntil timestamptz,
        rolbypassrls bool f",
        |snapshot| vec![row![ROLE, snapshot.settings.user]],
    ),
    table("pg_settings", "name text, setting text", |snapshot| {
        snapshot.settings.all().map(|(name, value)| row![name, value]).collect()
    }),
    table("pg_cursors", "name text", |snapshot| snapshot.cursors.iter().map(|name| row![name]).collect()),
    table(
        "pg_tables",
        "schemaname text, tablename text, tableowner text, hasindexes bool, tablespace text",
        |snapshot| {
            let tables = snapshot.relations().filter(|class| class.kind == 'r');
            tables.map(|class| row!["public", class.name, snapshot.settings.user, class.has_index]).collect()
        },
    ),
    table("pg_views", "schemaname text, viewname text, viewowner text, definition text", |snapshot| {
        views(snapshot, 'v')
    }),
    table("pg_matviews", "schemaname text, matviewname text, matviewowner text, definition text", |snapshot| {
        views(snapshot, 'm')
    }),
    table(
        "pg_indexes",
        "schemaname text, tablename text, indexname text, indexdef text, tablespace text",
        |snapshot| {
            snapshot
                .indexes()
                .map(|(class, index)| row!["public", index.table, class.name, class.definition(index)])
                .collect()
        },
    ),
    // In PostgreSQL this is a function, so `FROM pg_get_keywords()` reads it too.
    table("pg_get_keywords", "word text", |_| {
        ["asof", "qualify", "subscribe", "watermark"].map(|word| row![word]).into()
    }),
];

fn array(numbers: &[usize]) -> String {
    format!("{{{}}}", numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
}

fn classes(snapshot: &Snapshot) -> Vec<Row> {
    let rows = snapshot.classes.iter().map(|class| {
        let method = class.method.map_or(0, |(oid, _)| oid);
        row![class.oid, class.name, class.kind, method, class.fields.len(), class.has_index, PUBLIC, ROLE]
    });
    rows.collect()
}

fn attributes(snapshot: &Snapshot) -> Vec<Row> {
    let rows = snapshot.classes.iter().flat_map(|class| {
        class.columns().map(|(number, field)| {
            let oid = values::oid_of(field.data_type());
            let modifier = values::modifier_of(field.data_type());
            row![class.oid, field.name(), number, oid, values::length_of(oid), modifier, !field.is_nullable()]
        })
    });
    rows.collect()
}

fn types(_: &Snapshot) -> Vec<Row> {
    let rows = TYPES.iter().flat_map(|ty| {
        let input = format!("{}in", ty.name);
        let array_name = format!("_{}", ty.name);
        [
            row![ty.oid, ty.name, ty.length, ty.category, 0, ty.array_oid, input],
            row![ty.array_oid, array_name, -1, 'A', ty.oid, 0, "array_in"],
        ]
    });
    rows.map(|start| [start, row![PG_CATALOG, ROLE, 'b', true, ',']].concat()).collect()
}

fn indexes(snapshot: &Snapshot) -> Vec<Row> {
    let rows = snapshot.indexes().map(|(class, index)| {
        let (count, is_key, zeros) = (index.columns.len(), index.is_primary, array(&vec![0; index.columns.len()]));
        row![class.oid, index.table_oid, count, count, is_key, is_key, array(&index.columns), zeros, zeros, zeros]
    });
    rows.collect()
}

fn views(snapshot: &Snapshot, kind: char) -> Vec<Row> {
    let views = snapshot.relations().filter(|class| class.kind == kind);
    views.filter_map(|view| Some(row!["public", view.name, snapshot.settings.user, view.query.as_ref()?])).collect()
}
