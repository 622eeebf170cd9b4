//! Statements that change the catalog.

pub mod alter;
pub mod create;
