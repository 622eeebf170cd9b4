//! Plans queries, starts them, and reads their results.

pub mod changelog;
pub mod launcher;
pub mod lookup;
pub mod maintain;
pub mod resolver;
pub mod rows;
