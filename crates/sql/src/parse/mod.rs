//! Parses the text of a script into statements.

mod hints;
mod limits;
mod parameters;
mod parser;
mod script;
mod secrets;
mod tokens;

pub use self::parameters::Parameter;
pub use self::script::{Located, Script};
pub use self::secrets::public_part;
