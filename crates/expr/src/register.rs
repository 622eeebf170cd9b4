//! Registers a user's function beside the built-in ones.

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result};

use crate::user::{Body, Functions};
use crate::{aggregate, functions};

/// Adds a user's function to `registered`, replacing any with its name. A built-in function cannot be replaced.
pub fn register(
    registered: &mut Functions,
    name: &str,
    parameters: Vec<DataType>,
    result: DataType,
    body: Body,
) -> Result<()> {
    let name = name.to_lowercase();
    if functions::exists(&name) || aggregate::names().chain(aggregate::WINDOW_FUNCTIONS).any(|known| known == name) {
        let error = Error::query(format!("the function \"{name}\" is built in"));
        return Err(error.hint("choose another name").coded("42723"));
    }
    if parameters.is_empty() {
        return Err(Error::query(format!("the function \"{name}\" needs at least one parameter")));
    }
    registered.insert(name, parameters, result, body);
    Ok(())
}
