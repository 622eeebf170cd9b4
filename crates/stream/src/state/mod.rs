//! The forms that operators keep their state in: in memory, on disk, portable, and as a journal for checkpoints.

pub mod disk;
pub mod hash;
pub mod journal;
pub mod keys;
pub mod partitions;
pub mod portable;
