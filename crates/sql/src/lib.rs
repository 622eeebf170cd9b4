//! From SQL text to plans.
//!
//! `script` parses statements. DataFusion's planner then resolves names and takes a `SELECT` apart
//! into relational operators, and `lower` turns those into our plan. Types are decided only there:
//! the contract's rules on numbers and guards are not DataFusion's, so its optimiser is not run.
//!
//! SQL that nests as deeply as the limits allow needs a stack of many megabytes.

mod coverage;
mod errors;
mod group_window;
mod hints;
mod ignored;
mod lower;
mod mentions;
mod names;
mod parameters;
mod planner;
mod provider;
mod reader;
mod recursion;
mod references;
mod relation;
mod rewrite;
mod script;
mod secrets;
mod sql_types;
mod statement;
mod stubs;
mod table;
mod tokens;
mod using;
mod write;

pub use parameters::Parameter;
pub use planner::{Catalog, Planner};
pub use references::hash;
pub use script::{Located, Script};
pub use secrets::public_part;
pub use statement::{Creation, Insert, Object, Pairs, Query, Statement, TableDefinition, TableName, Upsert};
pub use write::{Cell, Resolution};
