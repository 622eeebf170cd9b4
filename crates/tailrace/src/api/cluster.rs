//! Starts an engine on several processes. Only the command uses this, and it is no part of the public API.

use std::path::Path;
use std::sync::Arc;
pub use tailrace_cluster::NodeSettings;
use tailrace_cluster::{LinkMonitor, Mesh};
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::api::engine::Engine;
use crate::cluster::follower;
use crate::cluster::leader::Leader;
use crate::cluster::workers::Workers;
use crate::session::state::SessionState;

/// A process that is connected to every other node of its cluster.
pub struct Member {
    mesh: Mesh,
    monitor: Arc<LinkMonitor>,
}

impl Member {
    /// Waits until every node at `addresses` is connected. If one is lost afterwards, `on_loss` must end the process.
    pub fn join(
        addresses: Vec<String>,
        node: usize,
        terms: &NodeSettings,
        notify: Notify,
        on_loss: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Member> {
        let monitor = Arc::new(LinkMonitor::new(addresses, node, on_loss));
        Ok(Member { mesh: Mesh::join(terms, &monitor, &notify)?, monitor })
    }

    /// Returns the cluster's engine, for node 0. The process must call [`part`] before it ends.
    pub fn lead(self) -> Result<Engine> {
        let Mesh { exchange, leader_links: lines, threads } = self.mesh;
        let leader = Leader::start(lines, self.monitor.clone(), threads)?;
        Ok(Engine(SessionState::start(Workers::start(threads, Some((exchange, self.monitor)), Some(leader))?).into()))
    }

    /// Runs any node but node 0 until the leader ends, and returns the leader's failure, if any. `state` is where this
    /// process finds the state folder. `watch_signals` is given a function that asks the leader to stop.
    pub fn follow(
        self,
        state: Option<&Path>,
        watch_signals: impl FnOnce(Box<dyn Fn() + Send>),
    ) -> Result<Option<String>> {
        follower::run(self.mesh, self.monitor, state, watch_signals)
    }
}

/// Ends the other processes of an engine's cluster, if it has any. They exit with `failure`, if there is one.
pub fn part(engine: &Engine, failure: Option<&str>) {
    if let Some(leader) = &engine.0.database.runtime.workers.leader {
        leader.part(failure);
    }
}

/// Calls `stop` when another node is told to stop, or now if one has been.
pub fn on_stop(engine: &Engine, stop: impl FnOnce() + Send + 'static) {
    if let Some(leader) = &engine.0.database.runtime.workers.leader {
        leader.on_stop(Box::new(stop));
    }
}
