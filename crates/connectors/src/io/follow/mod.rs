//! Follows files that grow, and that may be rotated, truncated or compressed.
//!
//! A followed name is a *log*, and one partition. What the name holds between two rotations is a *generation*, which is
//! known by its inode and its bytes, and is read to its end under whatever name it has by then. A thread watches the
//! table's folders, and has the tracker *scan* them to find out where each generation is and which files are new. A
//! reader sleeps until that thread wakes it, and needs no open file meanwhile.

mod disk;
mod generation;
mod identity;
mod log;
mod names;
mod notifications;
mod sample;
mod scan;
mod search;
mod stream;
mod tracker;
mod watcher;

pub use self::log::{LogReader, Turn};
pub use self::names::{is_unreadable, without_rotated};
pub use self::sample::{Unfinished, stand_in};
pub use self::tracker::{FollowScope, FollowedFile, Tracker};
pub use self::watcher::watch;
