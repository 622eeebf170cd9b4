//! Turns SQL text into plans.
//!
//! `parse` turns a script into statements. `bind` resolves a query's names, decides its types and builds the logical
//! plan, which `tailrace_optimizer` turns into the plan that runs. `planner` takes a statement through those steps.
//!
//! SQL that nests as deeply as the limits allow needs a stack of many megabytes.

mod bind;
mod catalog;
mod parse;
mod planner;
mod recursion;
mod statement;
mod syntax;

pub use catalog::Catalog;
pub use parse::{Located, Parameter, Script, public_part};
pub use planner::{Accumulator, Planner, Resolution};
pub use statement::{Creation, Insert, Object, Pairs, Query, Statement, TableDefinition, Upsert, hash};
pub use syntax::TableName;
