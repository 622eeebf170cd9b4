//! The forms that operators keep their state in: in memory, on disk, and portable.

pub mod disk;
pub mod keys;
pub mod partitions;
pub mod portable;
