//! Statements, as they are parsed.

mod references;

use sqlparser::ast::{self, Ident};
use tailrace_expr::constraints::Length;

pub use self::references::hash;
use crate::syntax::types as sql_types;

/// A `SELECT`.
#[derive(Clone)]
pub struct Query {
    pub(crate) body: Box<ast::Query>,
    pub(crate) emits_on_update: bool,
}

/// The clause after `WITH`.
pub type Pairs = Vec<(String, String)>;

/// `CREATE TABLE` or `CREATE STREAM`.
#[derive(Clone, Default)]
pub struct TableDefinition {
    /// The columns of its primary key.
    pub key: Vec<String>,
    /// Those that are `NOT NULL`.
    pub(crate) required: Vec<String>,
    pub(crate) defaults: Vec<(String, ast::Expr)>,
    pub(crate) columns: Vec<(Ident, ColumnDefinition)>,
    /// The column, and the expression after `AS`.
    pub(crate) watermark: Option<(Ident, ast::Expr)>,
    /// Its options.
    pub options: Pairs,
    /// `PARTITIONED BY`.
    pub partitions: Vec<String>,
    /// Each `METADATA` column, what it holds, and whether it is `VIRTUAL`.
    pub metadata: Vec<(String, String, bool)>,
}

impl TableDefinition {
    /// The lengths that its stored columns declare.
    pub fn lengths(&self) -> Vec<Length> {
        let length = |(_, column): &(Ident, ColumnDefinition)| match column {
            ColumnDefinition::Stored(ty) => Some(sql_types::length(ty)),
            ColumnDefinition::Computed(_) => None,
        };
        self.columns.iter().filter_map(length).collect()
    }

    /// The times that it declares with at most three digits after the second, each as a path through ROW fields.
    pub fn millisecond_times(&self) -> Vec<Vec<String>> {
        let paths = |(name, column): &(Ident, ColumnDefinition)| match column {
            ColumnDefinition::Stored(ty) => sql_types::millisecond_times(ty, vec![name.value.clone()]),
            ColumnDefinition::Computed(_) => vec![],
        };
        self.columns.iter().flat_map(paths).collect()
    }

    /// Returns true if a column is declared `NOT NULL`.
    pub fn is_required(&self, column: &str) -> bool {
        self.required.iter().any(|name| name == column)
    }

    /// The definition with the columns of an `ALTER TABLE` after its own.
    pub fn extended(&self, added: &TableDefinition) -> TableDefinition {
        TableDefinition {
            required: [&self.required[..], &added.required].concat(),
            defaults: [&self.defaults[..], &added.defaults].concat(),
            columns: [&self.columns[..], &added.columns].concat(),
            ..self.clone()
        }
    }
}

#[derive(Clone)]
pub(crate) enum ColumnDefinition {
    Stored(ast::DataType),
    Computed(Box<ast::Expr>),
}

/// `INSERT INTO`.
#[derive(Clone)]
pub struct Insert {
    /// The table.
    pub table: String,
    /// The columns that the query fills; with none, all in order.
    pub columns: Vec<String>,
    /// The rows.
    pub query: Query,
    /// `ON CONFLICT`.
    pub on_conflict: Option<Upsert>,
}

/// `ON CONFLICT`. If it sets no column, it is `DO NOTHING`.
#[derive(Clone)]
pub struct Upsert {
    /// The columns that it names as the key, if any.
    pub key: Vec<String>,
    pub(crate) values: Vec<(String, ast::Expr)>,
    pub(crate) condition: Option<ast::Expr>,
}

/// What has a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Object {
    Table,
    Stream,
    View,
    MaterializedView,
    Index,
}

impl Object {
    /// As SQL spells it.
    pub fn words(self) -> &'static str {
        ["TABLE", "STREAM", "VIEW", "MATERIALIZED VIEW", "INDEX"][self as usize]
    }
}

/// What a `CREATE` makes.
#[derive(Clone)]
pub enum Creation {
    /// A table that is read from, or written to, where its options say.
    External(TableDefinition),
    /// A table that is stored.
    Table(TableDefinition),
    /// A stream that is pushed to.
    Stream(TableDefinition),
    /// A table with a query's rows, and perhaps other names for its columns.
    Snapshot(Vec<String>, Query),
    /// A view, likewise.
    View(Vec<String>, Query),
    /// A view that is kept up, with its options.
    MaterializedView(Vec<String>, Query, Pairs),
    /// An index of a table or a view, by some columns.
    Index(String, Vec<String>),
}

/// One statement.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Statement {
    Select(Query),
    Subscribe(Query),
    /// `replace` is `Some(true)` for `OR REPLACE`, and `Some(false)` for `IF NOT EXISTS`. Only an index may have no name.
    Create {
        name: String,
        replace: Option<bool>,
        what: Box<Creation>,
    },
    Drop {
        object: Object,
        names: Vec<String>,
        if_exists: bool,
        cascade: bool,
    },
    /// `ALTER TABLE`. The definition has one stored column.
    AddColumn {
        table: String,
        column: Box<TableDefinition>,
        if_not_exists: bool,
    },
    Set(String, String),
    /// `SHOW TABLES` and the like, in lower case.
    Show(String),
    Describe(Query),
    Explain {
        /// What is explained.
        statement: Box<Statement>,
        /// Whether it is run, and its steps measured.
        analyze: bool,
    },
    CopyTo(Query, Pairs),
    CopyFrom {
        table: String,
        columns: Vec<String>,
        options: Pairs,
    },
    /// Inserts that run together.
    Insert(Vec<Insert>),
    /// The query gives the rows that change, and then a value for each of the columns.
    Update {
        table: String,
        columns: Vec<String>,
        query: Query,
    },
    /// The query gives the rows that go.
    Delete {
        table: String,
        query: Query,
    },
    Begin {
        read_only: bool,
    },
    Commit,
    Rollback,
    StopJob(u64),
}

impl Creation {
    /// Whether it makes a stored table or a stream, whose rows no query can give again.
    pub fn has_rows(&self) -> bool {
        matches!(self, Creation::Table(_) | Creation::Stream(_) | Creation::Snapshot(..))
    }
}
