//! Where a job's workers are. They are numbered process by process, and every process has equally many.

use std::sync::Arc;

/// The workers of a job, as one of its processes sees them.
#[derive(Clone)]
pub struct WorkerLayout {
    /// The NUMA node of each of this process's workers.
    pub homes: Arc<[usize]>,
    /// The number of this process, and how many there are.
    pub process: usize,
    pub processes: usize,
}

impl WorkerLayout {
    /// Returns the number of workers in each process.
    pub fn threads(&self) -> usize {
        self.homes.len()
    }

    /// Returns the number of workers in all processes.
    pub fn count(&self) -> usize {
        self.threads() * self.processes
    }

    /// Returns true if a worker is in this process.
    pub fn is_local(&self, worker: usize) -> bool {
        worker / self.threads() == self.process
    }

    /// Returns the NUMA node of a worker of this process.
    pub fn home(&self, worker: usize) -> usize {
        self.homes[worker % self.threads()]
    }
}
