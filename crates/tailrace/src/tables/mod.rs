//! The sources of the engine's tables and streams.

pub mod external;
pub mod iterator;
pub mod memory;
pub mod stored;
pub mod stream;
pub mod version;
