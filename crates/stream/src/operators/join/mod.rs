//! Joins of two streams: window, interval, `ASOF` and temporal joins.

pub mod asof;
pub mod closed_window;
pub mod pairs;
pub mod symmetric;
