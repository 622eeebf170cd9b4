//! Sorts rows: within a batch, by event time as the watermark moves, and for `ORDER BY`.

pub mod external;
mod lexical;
pub mod order;
pub mod time_buffer;
