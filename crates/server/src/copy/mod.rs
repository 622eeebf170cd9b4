//! The text, CSV and binary formats of `COPY ... FROM STDIN` and `COPY ... TO STDOUT`.

mod load;
mod options;

pub use self::load::Load;
pub use self::options::{Format, Options};
