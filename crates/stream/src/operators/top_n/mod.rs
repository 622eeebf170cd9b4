//! Top-N: keeps the first rows of each key in some order.

pub mod prefilter;
pub mod rank;
