//! The public API, and the wider one that the server, the shell and the Python package use.

pub mod cluster;
pub mod engine;
pub mod frontend;
pub mod functions;
mod relation;
