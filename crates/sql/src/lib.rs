//! From SQL text to plans.
//!
//! `script` parses statements. `bind` resolves a query's names, decides its types and takes it apart into the
//! logical plan, which `tailrace_optimizer` turns into the plan that runs.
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
