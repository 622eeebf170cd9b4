//! Turns SQL text into plans.
//!
//! `parse` turns a script into statements. `bind` resolves a query's names, decides its types and builds the logical
//! plan, which `tailrace_optimizer` turns into the plan that runs. `planner` takes a statement through those steps.
//!
//! SQL that nests as deeply as the limits allow needs a stack of many megabytes.

mod bind;
mod catalog;
mod locking;
mod parameters;
mod parse;
mod planner;
mod recursion;
mod statement;
mod syntax;

pub use catalog::{Catalog, SystemCatalog, SystemValue};
pub use locking::{LockWait, LockedTable, LockingQuery};
pub use parameters::{Parameter, Parameters, Placeholder, decimal_type};
pub use parse::{Located, Script, is_complete, public_part, split, unqualified_name, view_query};
pub use planner::{ConflictTable, ConflictUpdate, Planner, ValuesItem};
pub use statement::{
    AccessMode, Command, Creation, Insert, Isolation, Object, Pairs, Query, Statement, TableDefinition,
    TransactionControl, TransactionModes, Upsert, hash,
};
pub use syntax::TableName;
