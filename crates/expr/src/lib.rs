//! Typed expressions, and the scalar and aggregate functions that they call.

pub mod aggregate;
mod clock;
pub mod constraints;
mod describe;
mod expr;
pub mod functions;
pub mod kernel;
mod register;
mod sort_key;
pub mod user;

pub use describe::describe;
pub use expr::{Expr, GUARD, Kind, NOW, Op, ScalarValue};
pub use kernel::{Body, ColumnarValue, Kernel, Purity};
pub use register::register;
pub use sort_key::SortKey;
