//! The connections between the processes of a cluster.
//!
//! Each pair has one for timely's exchange, and node 0 has two more with each of the others. They are authenticated and
//! encrypted by Noise, with the cluster's secret as the pre-shared key. None is ever made again: if one fails, or is
//! silent for some seconds, the process ends.

mod handshake;
mod link;
mod mesh;
mod watch;

pub use handshake::Terms;
pub use link::Link;
pub use mesh::{Line, Mesh};
pub use watch::Watch;
