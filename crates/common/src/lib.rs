//! What every crate of Tailrace shares: errors, SQL's types, the calendar and time zones, and values as text.

pub mod calendar;
pub mod error;
mod list;
pub mod names;
pub mod panics;
pub mod tasks;
pub mod text;
pub mod types;
pub mod wire;
pub mod zone;

pub use error::{Error, ErrorKind, Result};
pub use list::find_or_push;
