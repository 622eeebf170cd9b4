//! The sources of the engine's tables and streams, and the commits that change those which it stores.

pub mod diffs;
pub mod external;
pub mod iterator;
pub mod memory;
pub mod stored;
pub mod stream;
pub mod transaction;
pub mod version;
