//! Finds files, on this machine or on S3, and reads their bytes. Nothing here knows a format.

pub mod bytes;
pub mod decoding;
pub mod follow;
pub mod listing;
pub mod stdin;
