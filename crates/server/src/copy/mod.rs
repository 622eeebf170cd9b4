//! The text, CSV and binary formats of `COPY ... FROM STDIN` and `COPY ... TO STDOUT`.

mod load;
mod options;
mod records;

pub use self::load::Load;
pub use self::options::{Format, Options};
pub use self::records::unescape;

/// What the binary format starts with: a signature, no flags, and the length of no extension.
pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
