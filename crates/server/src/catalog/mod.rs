//! `pg_catalog` and `information_schema`: the tables, functions and types that clients use to inspect a database.
//!
//! The binder resolves their names through [`PostgresCatalog`]. Each table that a query names is filled from the
//! engine's catalog, and the query then runs like any other.

mod empty;
mod functions;
mod information_schema;
mod kernels;
mod object_types;
mod pg_catalog;
mod snapshot;
mod table;

use std::cell::OnceCell;

use tailrace::{Error, Result};
use tailrace_expr::Expr;
use tailrace_expr::functions::{Context, call};
use tailrace_plan::node::Plan;
use tailrace_sql::{SystemCatalog, SystemValue};

use self::object_types::ObjectType;
pub use self::snapshot::Snapshot;
use self::table::Table;

/// The type of the columns that are arrays in expressions, and numbers between spaces in results.
const VECTOR: &str = "int2vector";

/// The system catalog as one statement sees it.
pub struct PostgresCatalog<'a> {
    take_snapshot: &'a dyn Fn() -> Snapshot<'a>,
    /// The snapshot is taken when it is first needed, since most statements never need it.
    snapshot: OnceCell<Snapshot<'a>>,
}

impl<'a> PostgresCatalog<'a> {
    pub fn new(take_snapshot: &'a dyn Fn() -> Snapshot<'a>) -> PostgresCatalog<'a> {
        PostgresCatalog { take_snapshot, snapshot: OnceCell::new() }
    }

    fn snapshot(&self) -> &Snapshot<'a> {
        self.snapshot.get_or_init(self.take_snapshot)
    }
}

fn find_table(name: &str) -> Option<&'static Table> {
    pg_catalog::tables().chain(information_schema::TABLES).find(|table| table.is_named(name))
}

fn object_type(name: &str) -> Result<ObjectType> {
    ObjectType::named(name).ok_or_else(|| Error::internal(format!("{name} is no object identifier type")))
}

impl SystemCatalog for PostgresCatalog<'_> {
    fn is_used(&self) -> bool {
        self.snapshot.get().is_some()
    }

    fn has_table(&self, name: &str) -> bool {
        (name.starts_with("pg_") || name.starts_with("information_schema.")) && find_table(name).is_some()
    }

    fn table(&self, name: &str) -> Result<Plan> {
        find_table(name).ok_or_else(|| Error::internal(format!("{name} is no system table")))?.scan(self.snapshot())
    }

    fn column_type(&self, column: &str) -> Option<&'static str> {
        pg_catalog::VECTORS.contains(&column).then_some(VECTOR)
    }

    fn has_function(&self, name: &str) -> bool {
        functions::exists(name)
    }

    fn call(&self, name: &str, args: Vec<Expr>, context: &Context) -> Result<SystemValue> {
        functions::bind(name, args, self.snapshot(), context)
    }

    fn type_named(&self, name: &str) -> Option<&'static str> {
        ObjectType::named(name).map(ObjectType::name)
    }

    fn cast(&self, value: Expr, ty: &str) -> Result<Expr> {
        object_type(ty)?.cast(value, self.snapshot())
    }

    fn print(&self, value: Expr, ty: &str, context: &Context) -> Result<Expr> {
        match ty {
            VECTOR => call("array_to_string", vec![value, Expr::literal(" ")], context),
            _ => object_type(ty)?.print(value, self.snapshot()),
        }
    }
}
