//! The threads on which connectors wait, so that no worker has to.

pub mod background;
pub mod cancellation;
pub mod delivery;
pub mod discovery;
pub mod net;
