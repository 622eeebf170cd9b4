//! Parses the text of a script into statements.

mod dialect;
mod hints;
mod legacy;
mod limits;
mod literal_parameters;
mod parser;
mod respell;
mod script;
mod secrets;
mod text;
mod tokens;

pub use self::script::{Located, Script};
pub use self::secrets::public_part;
pub use self::text::{is_complete, split, unqualified_name, view_query};
