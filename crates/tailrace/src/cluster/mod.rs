//! The workers of this process, and the links to the other processes of a cluster.
//!
//! Node 0 is the *leader*: it alone has sessions, a catalog, sinks and the state folder's log. It sends each job and
//! each command for the views to the other nodes as an *instruction*, in the order in which its own workers get them.
//! The other nodes are *followers*, which run workers and may write parts for the leader's sinks. Everything else is a
//! *control message*, and sending one never blocks.

mod control;
pub mod follower;
pub mod leader;
pub mod protocol;
pub mod workers;
