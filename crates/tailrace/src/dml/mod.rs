//! Statements that write rows.

pub mod buffer;
pub mod insert;
pub mod update;
pub mod upload;
pub mod upserts;
pub mod write;
