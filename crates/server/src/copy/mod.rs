//! The text, CSV and binary formats of `COPY ... FROM STDIN` and `COPY ... TO STDOUT`.

mod escapes;
mod load;
mod options;

pub use self::escapes::unescape;
pub use self::load::Load;
pub use self::options::{Format, Options};
