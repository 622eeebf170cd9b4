//! The workers, views, memory and state folder of an engine.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_exec::memory::Memory;
use tailrace_expr::user::Functions;
use tailrace_views::{Commit, Views};

use super::activity::Activity;
use super::locks::Locks;
use crate::cluster::workers::Workers;
use crate::recovery::StateFolder;

/// How often a wait checks whether the user has interrupted it.
pub const TICK: Duration = Duration::from_millis(25);

/// What running a statement needs. It holds no table, so the threads that a table owns may hold it.
pub struct Runtime {
    pub workers: Arc<Workers>,
    pub views: Arc<Views>,
    pub locks: Arc<Locks>,
    /// The jobs that feed views from pushed streams alone, oldest first.
    pub pushed_jobs: Mutex<Vec<Arc<PushedJob>>>,
    pub activity: Arc<Activity>,
    pub memory: Memory,
    /// The `rejects` files that this engine has opened.
    pub rejects_files: Mutex<HashSet<PathBuf>>,
    pub state: OnceLock<Arc<StateFolder>>,
    pub functions: Mutex<Functions>,
}

/// A job that feeds views from pushed streams alone, as a commit sees it.
pub struct PushedJob {
    pub ingestion: Weak<Mutex<dyn Ingestion>>,
    /// The ids of the streams that it reads, and of the feeds that its results go to.
    pub streams: Vec<u64>,
    pub feeds: Vec<u64>,
    /// The ids of the arrangements in which it looks rows up, and of the tables and feeds that those depend on.
    pub lookups: Vec<u64>,
    pub looked_up_inputs: Vec<u64>,
}

/// Takes the results of a job that feeds views. Whoever takes some must commit them before it unlocks this.
pub trait Ingestion: Send {
    /// Adds the job's results to a commit. If it reads only pushed rows, this waits for all their results.
    fn drain(&mut self, commit: &mut Commit);

    /// Commits a checkpoint, because a table that the job looks rows up in is about to change. Pushed rows that are
    /// replayed from the log after a crash then find the same matches as before.
    fn save(&mut self, commit: &mut Commit);
}

impl Runtime {
    /// `stopped` is the flag that is set when one of the workers stops.
    pub fn new(workers: Workers, stopped: Arc<AtomicBool>) -> Runtime {
        let workers = Arc::new(workers);
        let hosts = workers.clone();
        Runtime {
            views: Views::new(workers.count(), stopped, move |command| hosts.command(command)),
            workers,
            locks: Arc::default(),
            pushed_jobs: Mutex::default(),
            activity: Arc::default(),
            memory: Memory::default(),
            rejects_files: Mutex::default(),
            state: OnceLock::new(),
            functions: Mutex::default(),
        }
    }
}
