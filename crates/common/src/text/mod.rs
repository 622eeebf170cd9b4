//! Values to and from text: the one place that knows how numbers and times are spelt.

pub mod calendar;
mod column;
pub mod interval;
pub mod number;
pub mod pattern;
pub mod postgres;
mod show;
pub mod size;
pub mod time;

pub use column::parse_bool;
pub use column::{ColumnReader, Spelling, is_null_word};
pub use show::{Show, of_scalar, show, show_json, show_json_with, write_json_string};
