//! Turns bytes into columns and back, for every connector.

pub mod checked;
pub mod columnar;
mod file_format;
pub mod infer;
pub mod infinity;
pub mod message;
pub mod schema;
pub mod survey;
pub mod text;
pub mod write;

pub use self::file_format::{FileFormat, is_log_name};
