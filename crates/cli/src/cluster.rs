//! `--cluster` and `--node`.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use tailrace::frontend::cluster::{Member, NodeSettings};

use crate::signals::stop_on_signal;
use crate::{Failure, status};

const SECRET: &str = "TAILRACE_CLUSTER_SECRET";
const MOST_NODES: usize = 1024;

#[derive(Args, Default)]
pub struct Cluster {
    /// HOST:PORT of every process that runs this command; they must all know TAILRACE_CLUSTER_SECRET
    #[arg(long = "cluster", global = true, value_name = "A,B,...", requires = "node", value_parser = addresses)]
    addresses: Option<Addresses>,
    /// Which of those this process is, from 0. Node 0 prints the results and serves the clients
    #[arg(long, global = true, value_name = "I", requires = "addresses")]
    node: Option<usize>,
}

#[derive(Clone)]
struct Addresses(Vec<String>);

fn addresses(text: &str) -> Result<Addresses, String> {
    let all = Vec::from_iter(text.split(',').map(|address| address.trim().to_owned()));
    if all.len() > MOST_NODES {
        return Err(format!("a cluster has {MOST_NODES} nodes at most"));
    }
    for (at, address) in all.iter().enumerate() {
        if !address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0))
        {
            return Err(format!("write {address:?} as HOST:PORT"));
        }
        if all[..at].contains(address) {
            return Err(format!("{address:?} is there twice"));
        }
    }
    Ok(Addresses(all))
}

/// The role of this process in its cluster.
pub enum Role {
    Alone,
    Leader(Member),
    Follower(Member),
}

impl Cluster {
    /// Waits for the other processes, if there are any. `script` is the command and its statements.
    pub fn join(self, script: Option<String>, threads: usize, has_state: bool) -> Result<Role, Failure> {
        let (Some(Addresses(addresses)), Some(node)) = (self.addresses, self.node) else { return Ok(Role::Alone) };
        let script = script.ok_or_else(|| Failure(2, "--cluster goes with `run` or `serve`".into()))?;
        if node >= addresses.len() {
            return Err(Failure(
                2,
                format!("--node must be from 0 to {}, as --cluster lists the nodes", addresses.len() - 1),
            ));
        }
        let Some(secret) = std::env::var_os(SECRET).filter(|secret| !secret.is_empty()).map(OsStringExt::into_vec)
        else {
            let hint = "give every process the same long random text, such as `openssl rand -hex 32` prints";
            return Err(Failure(2, format!("--cluster needs {SECRET} to be set\n  hint: {hint}")));
        };
        if addresses.len() == 1 {
            return Ok(Role::Alone);
        }
        let version = concat!(env!("CARGO_PKG_VERSION"), "+", env!("TAILRACE_SOURCE")).into();
        let terms = NodeSettings { secret, version, script, has_state, threads };
        let warn = Arc::new(|warning: String| status::warn(&warning));
        let member = Member::join(addresses, node, &terms, warn, |error| {
            status::print_line(&format!("error: {error}"));
            // The process exits as in a crash, since the workers wait for a process that is gone, and nothing more may
            // be committed.
            signal_hook::low_level::exit(1)
        })?;
        Ok(if node == 0 { Role::Leader(member) } else { Role::Follower(member) })
    }
}

/// Runs this process as a follower, until node 0 ends.
pub fn follow(member: Member, state: Option<&Path>) -> Result<(), Failure> {
    let mut watched = Ok(());
    let failure = member.follow(state, |stop| watched = stop_on_signal(stop))?;
    watched.and(failure.map_or(Ok(()), |message| Err(Failure(1, format!("node 0 has failed: {message}")))))
}
