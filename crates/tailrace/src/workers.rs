//! The timely workers, one for each thread. They build the same jobs and views in the same order, and park
//! when none has work.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_plan::{Error, Result};
use tailrace_stream::{Execution, Topology};
use tailrace_views::{Command, Host};
use timely::communication::WorkerGuards;
use timely::worker::Worker;
use timely::{CommunicationConfig, Config, WorkerConfig};

/// Compiling the deepest expression takes more stack than a thread has by default.
const STACK_BYTES: usize = 64 << 20;
/// How long a worker looks for work before it parks. Waking it costs about as much.
const IDLE_SPIN: Duration = Duration::from_micros(50);
const MOST_WAITING_JOBS: usize = 64;

#[derive(Clone)]
enum Work {
    Job(Arc<Execution>),
    Views(Command),
}

pub struct Workers {
    workers: Mutex<Vec<(SyncSender<Work>, Thread)>>,
    /// The memory node of each.
    pub homes: Arc<[usize]>,
    /// Dropping this waits for the threads to end.
    _guards: Mutex<WorkerGuards<()>>,
}

impl Workers {
    /// Also returns what is set if one of them stops.
    pub fn start(count: usize) -> Result<(Workers, Arc<AtomicBool>)> {
        let (jobs, receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| sync_channel(MOST_WAITING_JOBS)).map(|(s, r)| (s, Mutex::new(r))).unzip();
        let mut config = Config {
            communication: CommunicationConfig::Process(count),
            worker: WorkerConfig::default()
                .idle_spin(std::env::var("SPIN").map_or(IDLE_SPIN, |own| Duration::from_micros(own.parse().unwrap()))),
        };
        Host::configure(&mut config.worker);
        let stopped = Arc::<AtomicBool>::default();
        let (flag, homes): (_, Arc<[usize]>) = (stopped.clone(), Topology::get().homes(count).into());
        let nodes = homes.clone();
        let run = move |worker: &mut Worker| {
            Topology::get().settle(nodes[worker.index()]);
            let jobs = receivers[worker.index()].lock();
            stacker::grow(STACK_BYTES, || work(worker, Host::new(flag.clone()), &jobs));
        };
        let guards = timely::execute(config, run).map_err(|error| Error::io("start the workers", error))?;
        let threads = guards.guards().iter().map(|handle| handle.thread().clone());
        Ok((
            Workers {
                workers: Mutex::new(jobs.into_iter().zip(threads).collect()),
                homes,
                _guards: Mutex::new(guards),
            },
            stopped,
        ))
    }

    pub fn count(&self) -> usize {
        self.homes.len()
    }

    pub fn install(&self, execution: &Arc<Execution>) -> Result<()> {
        self.send(Work::Job(execution.clone()))
    }

    /// If a worker has stopped, whoever waits for the command's effect finds that out.
    pub fn command(&self, command: Command) {
        let _ = self.send(Work::Views(command));
    }

    fn send(&self, work: Work) -> Result<()> {
        for (jobs, thread) in self.workers.lock().iter() {
            jobs.send(work.clone()).map_err(|_| Error::internal("a worker has stopped"))?;
            thread.unpark();
        }
        Ok(())
    }
}

fn work(worker: &mut Worker, mut host: Host, jobs: &Receiver<Work>) {
    loop {
        // A step follows each piece of work, so that input comes no faster than it is used.
        let patience = match jobs.try_recv() {
            Ok(Work::Job(execution)) => Some(Duration::ZERO).inspect(|_| execution.build(worker)),
            Ok(Work::Views(command)) => Some(Duration::ZERO).inspect(|_| host.obey(command, worker)),
            Err(TryRecvError::Disconnected) if !worker.has_dataflows() => return,
            Err(_) => None,
        };
        worker.step_or_park(patience);
        host.answer(worker);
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
