//! Finds the tables of a query, starts the query, and reads its result.

pub mod cache;
pub mod changelog;
pub mod constants;
pub mod cursor;
pub mod launcher;
pub mod point;
pub mod resolver;
pub mod rows;
