//! The statements that write rows: `INSERT`, `COPY`, `UPDATE` and `DELETE`.

mod buffer;
pub mod insert;
pub mod point_insert;
pub mod target;
pub mod update;
pub mod upload;
mod upserts;
pub mod values;
pub mod write;
