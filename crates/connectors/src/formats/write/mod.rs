//! Writes rows as files of each format, and as text for a terminal.

pub mod encoder;
mod intervals;
mod output;
mod parquet;
pub mod print;
mod sampling;
mod table;
