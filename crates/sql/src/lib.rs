//! From SQL text to plans.
//!
//! `script` parses statements. `bind` resolves a query's names, decides its types and takes it apart into the
//! relational operators of `logical`. `lower` turns those into the plan that runs.
//!
//! SQL that nests as deeply as the limits allow needs a stack of many megabytes.

mod bind;
mod coverage;
mod hints;
mod logical;
mod lower;
mod mentions;
mod parameters;
mod planner;
mod reader;
mod recursion;
mod references;
mod script;
mod secrets;
mod sql_types;
mod statement;
mod table;
mod tokens;
mod write;

pub use parameters::Parameter;
pub use planner::{Catalog, Planner};
pub use references::hash;
pub use script::{Located, Script};
pub use secrets::public_part;
pub use statement::{Creation, Insert, Object, Pairs, Query, Statement, TableDefinition, TableName, Upsert};
pub use write::{Accumulator, Resolution};
