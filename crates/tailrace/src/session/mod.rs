//! Sessions, and the way of a statement from a script to the layer that runs it.

pub mod control;
pub mod copy;
pub mod database;
mod explain;
pub mod monitor;
pub mod parsed;
mod restore;
pub mod resume;
pub mod script;
pub mod state;
pub mod statement;
mod system;
