//! The timely workers, one for each thread. They build the same jobs in the same order, and park
//! when none has work.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_plan::{Error, Result};
use tailrace_stream::Execution;
use timely::communication::WorkerGuards;
use timely::worker::Worker;
use timely::{CommunicationConfig, Config, WorkerConfig};

/// Compiling the deepest expression takes more stack than a thread has by default.
const STACK_BYTES: usize = 64 << 20;
/// How long a worker looks for work before it parks. Waking it costs about as much.
const IDLE_SPIN: Duration = Duration::from_micros(50);
const MOST_WAITING_JOBS: usize = 64;

pub struct Workers {
    workers: Mutex<Vec<(SyncSender<Arc<Execution>>, Thread)>>,
    /// Dropping this waits for the threads to end.
    _guards: Mutex<WorkerGuards<()>>,
}

impl Workers {
    pub fn start(count: usize) -> Result<Workers> {
        let (jobs, receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| sync_channel(MOST_WAITING_JOBS)).map(|(s, r)| (s, Mutex::new(r))).unzip();
        let config = Config {
            communication: CommunicationConfig::Process(count),
            worker: WorkerConfig::default().idle_spin(IDLE_SPIN),
        };
        let run = move |worker: &mut Worker| {
            let jobs = receivers[worker.index()].lock();
            stacker::grow(STACK_BYTES, || work(worker, &jobs));
        };
        let guards = timely::execute(config, run).map_err(|error| Error::io("start the workers", error))?;
        let threads = guards.guards().iter().map(|handle| handle.thread().clone());
        Ok(Workers { workers: Mutex::new(jobs.into_iter().zip(threads).collect()), _guards: Mutex::new(guards) })
    }

    pub fn count(&self) -> usize {
        self.workers.lock().len()
    }

    pub fn install(&self, execution: &Arc<Execution>) -> Result<()> {
        for (jobs, thread) in self.workers.lock().iter() {
            jobs.send(execution.clone()).map_err(|_| Error::internal("a worker has stopped"))?;
            thread.unpark();
        }
        Ok(())
    }
}

fn work(worker: &mut Worker, jobs: &Receiver<Arc<Execution>>) {
    loop {
        match jobs.try_recv() {
            Ok(execution) => execution.build(worker),
            Err(TryRecvError::Disconnected) if !worker.has_dataflows() => return,
            Err(_) => _ = worker.step_or_park(None),
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for (jobs, thread) in self.workers.get_mut().drain(..) {
            drop(jobs);
            thread.unpark();
        }
    }
}
