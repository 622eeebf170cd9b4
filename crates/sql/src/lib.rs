//! From SQL text to plans.
//!
//! `script` parses statements. DataFusion's planner then resolves names and takes a `SELECT` apart
//! into relational operators, and `lower` turns those into our plan. Types are decided only there:
//! the contract's rules on numbers and guards are not DataFusion's, so its optimiser is not run.
//!
//! SQL that nests as deeply as the limits allow needs a stack of many megabytes.

mod errors;
mod group_window;
mod lower;
mod names;
mod planner;
mod provider;
mod reader;
mod relation;
mod rewrite;
mod script;
mod sql_types;
mod stubs;
mod table;
mod tokens;
mod using;

pub use planner::{Catalog, Planner};
pub use script::{Insert, Located, Query, Script, Statement, TableDefinition, TableName};
