//! Parsed statements. Their queries and expressions are still in `sqlparser`'s form.

mod command;
mod references;

use std::ops::ControlFlow;

use sqlparser::ast::{self, Ident};
use tailrace_expr::constraints::Length;

pub use self::command::{AccessMode, Command, Isolation, TransactionControl, TransactionModes};
pub use self::references::hash;
use crate::syntax::types as sql_types;

/// A query, and whether it ends in `EMIT ON UPDATE`.
#[derive(Clone)]
pub struct Query {
    pub(crate) body: Box<ast::Query>,
    pub(crate) emits_on_update: bool,
    /// Whether any part of it has `FOR UPDATE` or `FOR SHARE`.
    pub(crate) has_locks: bool,
}

impl Query {
    pub(crate) fn new(body: Box<ast::Query>, emits_on_update: bool) -> Query {
        struct FindLocks;
        impl ast::Visitor for FindLocks {
            type Break = ();

            fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
                if query.locks.is_empty() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            }
        }
        Query { has_locks: ast::Visit::visit(&body, &mut FindLocks).is_break(), body, emits_on_update }
    }
}

/// The names and values of the options in `WITH (...)`.
pub type Pairs = Vec<(String, String)>;

/// What `CREATE TABLE` or `CREATE STREAM` declares.
#[derive(Clone, Default)]
pub struct TableDefinition {
    /// The columns of the primary key.
    pub key: Vec<String>,
    /// The columns that are `NOT NULL`.
    pub(crate) required: Vec<String>,
    pub(crate) defaults: Vec<(String, ast::Expr)>,
    pub(crate) columns: Vec<(Ident, ColumnDefinition)>,
    /// The column of `WATERMARK FOR`, and the expression after its `AS`.
    pub(crate) watermark: Option<(Ident, ast::Expr)>,
    /// The options in `WITH (...)`.
    pub options: Pairs,
    /// The columns of `PARTITIONED BY`.
    pub partitions: Vec<String>,
    /// The name of each `METADATA` column, the key of the metadata that it holds, and whether it is `VIRTUAL`.
    pub metadata: Vec<(String, String, bool)>,
}

impl TableDefinition {
    /// Returns the lengths of text that the stored columns declare, in their order.
    pub fn lengths(&self) -> Vec<Length> {
        let length = |(_, column): &(Ident, ColumnDefinition)| match column {
            ColumnDefinition::Stored(ty) => Some(sql_types::length(ty)),
            ColumnDefinition::Computed(_) => None,
        };
        self.columns.iter().filter_map(length).collect()
    }

    /// Returns each timestamp that is declared with at most three digits after the second, as a column's name and the
    /// names of the ROW fields that lead to it.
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

    /// Returns this definition with the columns of an `ALTER TABLE ADD COLUMN` at its end.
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

/// An `INSERT INTO` statement.
#[derive(Clone)]
pub struct Insert {
    /// The table that is written to.
    pub table: String,
    /// The columns that the query fills. If the list is empty, the query fills all columns in order.
    pub columns: Vec<String>,
    /// The query that gives the new rows.
    pub query: Query,
    /// What to do with a row whose key is taken.
    pub on_conflict: Option<Upsert>,
}

/// An `ON CONFLICT` clause. One that sets no column is `DO NOTHING`.
#[derive(Clone)]
pub struct Upsert {
    /// The columns in brackets after `ON CONFLICT`, if any.
    pub key: Vec<String>,
    /// The name by which the clause refers to the existing row, if that is not the table's.
    pub(crate) alias: Option<String>,
    /// The `WITH` before the `INSERT`, which subqueries in the clause can read.
    pub(crate) with: Option<ast::With>,
    pub(crate) values: Vec<(String, ast::Expr)>,
    pub(crate) condition: Option<ast::Expr>,
}

/// A kind of object in the catalog.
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
    /// Returns the keywords for this kind, such as `MATERIALIZED VIEW`.
    pub fn words(self) -> &'static str {
        ["TABLE", "STREAM", "VIEW", "MATERIALIZED VIEW", "INDEX"][self as usize]
    }
}

/// What a `CREATE` makes.
#[derive(Clone)]
pub enum Creation {
    /// A table whose rows are outside the engine, where its options say.
    External(TableDefinition),
    /// A table whose rows the engine stores.
    Table(TableDefinition),
    /// A stream that gets its rows from `INSERT` and `COPY`.
    Stream(TableDefinition),
    /// `CREATE TABLE AS`, with any new names for the query's columns.
    Snapshot(Vec<String>, Query),
    /// A plain view, with any new names for the query's columns.
    View(Vec<String>, Query),
    /// A materialized view, with any new names for the query's columns, and its options.
    MaterializedView(Vec<String>, Query, Pairs),
    /// An index, with its table or view and its columns.
    Index(String, Vec<String>),
}

/// One statement.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Statement {
    Select(Query),
    Subscribe(Query),
    /// `replace` is `Some(true)` for `OR REPLACE`, and `Some(false)` for `IF NOT EXISTS`. Only an index may have no
    /// name.
    Create {
        name: String,
        replace: Option<bool>,
        is_temporary: bool,
        what: Box<Creation>,
    },
    Drop {
        object: Object,
        names: Vec<String>,
        if_exists: bool,
        cascade: bool,
    },
    /// `ALTER TABLE ADD COLUMN`. The definition has one stored column.
    AddColumn {
        table: String,
        column: Box<TableDefinition>,
        if_not_exists: bool,
    },
    Set(String, String),
    /// `SHOW TABLES` and the like, with the word after `SHOW` in lower case.
    Show(String),
    Describe(Query),
    Explain {
        /// The statement to explain.
        statement: Box<Statement>,
        /// Whether to run the statement and measure its steps.
        analyze: bool,
    },
    CopyTo(Query, Pairs),
    CopyFrom {
        table: String,
        columns: Vec<String>,
        options: Pairs,
    },
    /// One or more inserts that run together.
    Insert(Vec<Insert>),
    /// `UPDATE`. Its query gives each row that changes, followed by the new value of each of `columns`.
    Update {
        table: String,
        columns: Vec<String>,
        query: Query,
    },
    /// `DELETE` or `TRUNCATE`. Its query gives the rows to remove.
    Delete {
        table: String,
        query: Query,
    },
    Transaction(TransactionControl),
    StopJob(u64),
    Command(Command),
}

impl Creation {
    /// Returns true if the object is a stored table or a stream, whose rows no query can compute again.
    pub fn has_rows(&self) -> bool {
        matches!(self, Creation::Table(_) | Creation::Stream(_) | Creation::Snapshot(..))
    }
}
