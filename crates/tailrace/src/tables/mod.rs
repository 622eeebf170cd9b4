//! The tables and streams that the engine stores, and the commits that change them.

pub mod diffs;
pub mod iterator;
pub mod stored;
pub mod stream;
pub mod transaction;
pub mod version;
