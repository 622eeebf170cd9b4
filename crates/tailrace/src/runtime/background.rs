//! The threads of background jobs, which are the `INSERT`s that go on after their statement has returned.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};

/// The thread of each background job, with the flag that interrupts the job.
#[derive(Default)]
pub struct BackgroundJobs(Mutex<Vec<(JoinHandle<()>, Arc<AtomicBool>)>>);

impl BackgroundJobs {
    pub fn spawn(&self, interrupt: Arc<AtomicBool>, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = std::thread::Builder::new().spawn(job).map_err(|error| Error::io("start a thread", error))?;
        let mut jobs = self.0.lock();
        jobs.retain(|(thread, _)| !thread.is_finished());
        jobs.push((thread, interrupt));
        Ok(())
    }

    /// Waits for the end of the job that `interrupt` belongs to, if it is a background job.
    pub fn join(&self, interrupt: &Arc<AtomicBool>) {
        let jobs = Vec::from_iter(self.0.lock().extract_if(.., |(_, flag)| Arc::ptr_eq(flag, interrupt)));
        for (thread, _) in jobs {
            let _ = thread.join();
        }
    }

    /// Interrupts every job, and waits for them to end.
    pub fn stop_all(&self) {
        let jobs = std::mem::take(&mut *self.0.lock());
        for (_, interrupt) in &jobs {
            interrupt.store(true, Relaxed);
        }
        for (thread, _) in jobs {
            let _ = thread.join();
        }
    }
}
