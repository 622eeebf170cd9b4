//! Typed expressions, and the scalar and aggregate functions that they call.

pub mod aggregate;
pub mod constraints;
mod expr;
pub mod functions;
pub mod kernel;
mod sort_key;
pub mod user;

pub use expr::{ColumnarValue, Expr, GUARD, Kind, NOW, Op, ScalarValue};
pub use kernel::{Body, Kernel, Purity};
pub use sort_key::SortKey;
