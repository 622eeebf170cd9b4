//! The engine's catalog in PostgreSQL's terms, as it is when a query starts.

use arrow::datatypes::{FieldRef, Fields};
use tailrace::frontend::{Kind, Relation};

use crate::settings::Settings;

// The object identifiers of the one role, the one database and the schemas.
pub const ROLE: u32 = 10;
pub const DATABASE: u32 = 5;
pub const PG_CATALOG: u32 = 11;
pub const PUBLIC: u32 = 2200;
pub const SCHEMAS: [(u32, &str); 3] = [(PG_CATALOG, "pg_catalog"), (PUBLIC, "public"), (13_000, "information_schema")];

/// The identifier and the name of an access method, which says where a class keeps its rows.
pub type Method = (u32, &'static str);
const MEMORY: Method = (2, "memory");
const STREAM: Method = (3, "stream");
const CONNECTOR: Method = (4, "connector");
/// Clients take this name for an ordinary index.
pub const BTREE: Method = (403, "btree");
pub const METHODS: [Method; 4] = [MEMORY, STREAM, CONNECTOR, BTREE];

/// All that the system tables and functions tell about the engine and the connection.
pub struct Snapshot<'a> {
    pub classes: Vec<Class>,
    pub settings: &'a Settings,
    pub process: i32,
    pub cursors: Vec<&'a str>,
}

/// A row of `pg_class`: a table, a view or an index.
pub struct Class {
    pub oid: u32,
    pub name: String,
    /// The `relkind`: `r` for a table, `v` for a view, `m` for a materialized view, and `i` for an index.
    pub kind: char,
    pub method: Option<Method>,
    pub fields: Fields,
    pub has_index: bool,
    /// The query of a view.
    pub query: Option<String>,
    pub index: Option<Index>,
}

/// The table and the columns of an index. A primary key is an index, and also a constraint with the same identifier.
pub struct Index {
    pub table_oid: u32,
    pub table: String,
    /// The positions of its columns in the table, counted from 1.
    pub columns: Vec<usize>,
    pub is_primary: bool,
}

impl<'a> Snapshot<'a> {
    pub fn new(relations: &[Relation], settings: &'a Settings, process: i32, cursors: Vec<&'a str>) -> Snapshot<'a> {
        Snapshot { classes: relations.iter().flat_map(classes_of).collect(), settings, process, cursors }
    }

    /// Returns the tables and views, without the indexes.
    pub fn relations(&self) -> impl Iterator<Item = &Class> {
        self.classes.iter().filter(|class| class.index.is_none())
    }

    pub fn indexes(&self) -> impl Iterator<Item = (&Class, &Index)> {
        self.classes.iter().filter_map(|class| Some((class, class.index.as_ref()?)))
    }

    pub fn keys(&self) -> impl Iterator<Item = (&Class, &Index)> {
        self.indexes().filter(|(_, index)| index.is_primary)
    }
}

fn classes_of(relation: &Relation) -> Vec<Class> {
    // Each of the engine's ids gives three object identifiers: for a relation, for its key, and for an index.
    let oid = |id: u32, role: u32| id.wrapping_mul(3).wrapping_add(16_384 + role);
    let index = |index_oid, name, columns: &[usize], is_primary| Class {
        oid: index_oid,
        name,
        kind: 'i',
        method: Some(BTREE),
        fields: columns.iter().filter_map(|column| relation.fields.get(*column).cloned()).collect(),
        has_index: false,
        query: None,
        index: Some(Index {
            table_oid: oid(relation.id, 0),
            table: relation.name.clone(),
            columns: columns.iter().map(|column| column + 1).collect(),
            is_primary,
        }),
    };
    let (kind, method) = match relation.kind {
        Kind::Table => ('r', Some(MEMORY)),
        Kind::Stream => ('r', Some(STREAM)),
        Kind::External => ('r', Some(CONNECTOR)),
        Kind::View => ('v', None),
        Kind::MaterializedView => ('m', Some(MEMORY)),
    };
    let mut classes: Vec<Class> =
        relation.indexes.iter().map(|(id, name, columns)| index(oid(*id, 2), name.clone(), columns, false)).collect();
    if kind == 'r' && !relation.key.is_empty() {
        classes.push(index(oid(relation.id, 1), format!("{}_pkey", relation.name), &relation.key, true));
    }
    classes.push(Class {
        oid: oid(relation.id, 0),
        name: relation.name.clone(),
        kind,
        method,
        fields: relation.fields.clone(),
        has_index: !classes.is_empty(),
        query: (kind != 'r').then(|| format!("{};", tailrace_sql::view_query(&relation.sql).trim_end_matches(';'))),
        index: None,
    });
    classes
}

impl Class {
    /// Returns the columns, numbered from 1.
    pub fn columns(&self) -> impl Iterator<Item = (usize, &FieldRef)> {
        (1..).zip(&self.fields)
    }

    /// Returns the names of the columns, written as `(a, b)`.
    pub fn column_list(&self) -> String {
        format!("({})", self.fields.iter().map(|field| quote_ident(field.name())).collect::<Vec<_>>().join(", "))
    }

    /// Returns the statement that would create this index in PostgreSQL.
    pub fn definition(&self, index: &Index) -> String {
        let unique = if index.is_primary { "UNIQUE " } else { "" };
        let name = quote_ident(&self.name);
        format!("CREATE {unique}INDEX {name} ON {} USING {} {}", quote_ident(&index.table), BTREE.1, self.column_list())
    }
}

/// Returns a name as SQL writes it, in quotes if it needs them.
pub fn quote_ident(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain && name.starts_with(|c: char| !c.is_ascii_digit()) {
        name.into()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}
