//! Converts values to and from text. This is the one place that knows how numbers and times are spelt.

mod column;
pub mod interval;
pub mod json;
pub mod number;
pub mod pattern;
pub mod postgres;
mod show;
pub mod size;
pub mod time;

pub use column::{ColumnReader, Spelling, is_null_word, parse_bool};
pub use show::{Show, Snippet, of_scalar, show, show_json, show_json_with, write_json_string};
