//! The connections between the processes of a cluster.
//!
//! Each pair of nodes has one link for timely's exchange, and node 0 has two more with each other node. Links are
//! authenticated and encrypted by Noise, with the cluster's secret as the pre-shared key. A link is never reconnected:
//! if one fails, or is silent for some seconds, the process ends.

mod handshake;
mod link;
mod mesh;
mod monitor;

pub use handshake::NodeSettings;
pub use link::Link;
pub use mesh::{LeaderLinks, Mesh};
pub use monitor::LinkMonitor;
