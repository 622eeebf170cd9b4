//! The workers, views, memory and state folder of an engine.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_exec::memory::Memory;
use tailrace_expr::user::Functions;
use tailrace_views::{Committer, Views};

use super::activity::Activity;
use crate::cluster::workers::Workers;
use crate::recovery::StateFolder;

/// How often a wait checks whether the user has interrupted it.
pub const TICK: Duration = Duration::from_millis(50);

/// What running a statement needs. It holds no table, so the threads that a table owns may hold it.
pub struct Runtime {
    pub workers: Arc<Workers>,
    pub views: Arc<Views>,
    /// A statement holds this lock from when it reads what it will change until it has changed it.
    pub writes: Mutex<()>,
    /// The jobs that feed views.
    pub ingestions: Mutex<Vec<Weak<Mutex<dyn Ingestion>>>>,
    pub activity: Arc<Activity>,
    pub memory: Memory,
    /// The `rejects` files that this engine has opened.
    pub rejects_files: Mutex<HashSet<PathBuf>>,
    pub state: OnceLock<Arc<StateFolder>>,
    pub functions: Mutex<Functions>,
}

/// A job that feeds views, as a commit to tables and streams sees it.
pub trait Ingestion: Send {
    /// Returns true if the job reads only streams that rows are pushed to.
    fn is_pushed(&self) -> bool;

    /// Adds the job's results to the next commit. If it reads only pushed rows, this waits for all their results.
    fn drain(&mut self, committer: &mut Committer);

    /// Commits a checkpoint if the job looks rows up in one of `tables`, which are about to change. Pushed rows that
    /// are replayed from the log after a crash then find the same matches as before.
    fn save_before(&mut self, tables: &[u64], committer: &mut Committer);
}

impl Runtime {
    /// `stopped` is the flag that is set when one of the workers stops.
    pub fn new(workers: Workers, stopped: Arc<AtomicBool>) -> Runtime {
        let workers = Arc::new(workers);
        let hosts = workers.clone();
        Runtime {
            views: Views::new(workers.count(), stopped, move |command| hosts.command(command)),
            workers,
            writes: Mutex::default(),
            ingestions: Mutex::default(),
            activity: Arc::default(),
            memory: Memory::default(),
            rejects_files: Mutex::default(),
            state: OnceLock::new(),
            functions: Mutex::default(),
        }
    }
}
