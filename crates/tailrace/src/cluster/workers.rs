//! The timely workers, one for each thread. They build the same jobs and views in the same order, and park
//! when none has work.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_cluster::{Link, LinkMonitor};
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result};
use tailrace_stream::{Execution, Topology};
use tailrace_views::{Command, Host};
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::communication::{Hooks, WorkerGuards};
use timely::worker::Worker;
use timely::{CommunicationConfig, WorkerConfig};

use super::leader::{Leader, PackedJob};

/// The stack of a worker. Compiling the deepest expression takes more than a thread has by default.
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
    /// The NUMA node of each worker of this process.
    pub homes: Arc<[usize]>,
    /// The tasks that the workers of this process take between their steps.
    pub pool: TaskPool,
    /// The number of workers in all processes.
    count: usize,
    /// The leader's links, if this process leads a cluster.
    pub leader: Option<Arc<Leader>>,
    /// Dropping the guards waits for the threads to end. A cluster has none, since its workers last as long as their
    /// process.
    _guards: Mutex<Option<WorkerGuards<()>>>,
}

/// The links from this process to each of the others, over which timely exchanges data.
pub type Exchange = (Vec<Option<Link>>, Arc<LinkMonitor>);

/// Returns a channel allocator for each worker, and a guard that must be kept while they are in use.
fn allocators(
    threads: usize,
    exchange: Option<Exchange>,
) -> Result<(Vec<AllocatorBuilder>, Box<dyn std::any::Any + Send>), String> {
    let Some((links, monitor)) = exchange else { return CommunicationConfig::Process(threads).try_build() };
    let hooks = Hooks::default();
    let within = ProcessBuilder::new_typed_vector(threads, hooks.refill.clone(), hooks.spill.clone());
    let (builders, guard) = initialize_networking_from_sockets(within, links, monitor.node, threads, hooks)
        .map_err(|error| error.to_string())?;
    Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(guard)))
}

impl Workers {
    /// Starts the workers of this process. Also returns a flag that is set if one of them stops.
    pub fn start(
        threads: usize,
        exchange: Option<Exchange>,
        leader: Option<Arc<Leader>>,
    ) -> Result<(Workers, Arc<AtomicBool>)> {
        let (jobs, receivers): (Vec<_>, Vec<_>) =
            (0..threads).map(|_| sync_channel(MOST_WAITING_JOBS)).map(|(s, r)| (s, Mutex::new(r))).unzip();
        let mut config = WorkerConfig::default().idle_spin(IDLE_SPIN);
        Host::configure(&mut config);
        let stopped = Arc::<AtomicBool>::default();
        let monitor = exchange.as_ref().map(|(_, monitor)| monitor.clone());
        let (flag, homes): (_, Arc<[usize]>) = (stopped.clone(), Topology::get().homes(threads).into());
        let nodes = homes.clone();
        let processes = monitor.as_ref().map_or(1, |monitor| monitor.addresses.len());
        let pool = TaskPool::default();
        let tasks = pool.clone();
        let run = move |worker: &mut Worker| {
            let thread = worker.index() % threads;
            let follows = worker.index() >= threads;
            Topology::get().settle(nodes[thread]);
            let jobs = receivers[thread].lock();
            let _guard = monitor.as_deref().map(PanicGuard);
            stacker::grow(STACK_BYTES, || work(worker, Host::new(flag.clone(), follows), &jobs, &tasks));
        };
        let guards = allocators(threads, exchange)
            .and_then(|(builders, kept)| timely::execute::execute_from(builders, kept, config, run));
        let guards = guards.map_err(|error| Error::io("start the workers", error))?;
        let handles = Vec::from_iter(guards.guards().iter().map(|handle| handle.thread().clone()));
        pool.set_workers(handles.clone());
        let workers = Mutex::new(jobs.into_iter().zip(handles).collect());
        let mut guards = Some(guards);
        std::mem::forget(guards.take_if(|_| processes > 1));
        Ok((Workers { workers, homes, pool, count: threads * processes, leader, _guards: guards.into() }, stopped))
    }

    /// Returns the number of workers in this process.
    pub fn threads(&self) -> usize {
        self.homes.len()
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Gives a job to every worker, those of the followers included.
    pub fn install(&self, execution: &Arc<Execution>, packed: Option<PackedJob>) -> Result<()> {
        let orders =
            self.leader.as_ref().zip(packed).map(|(leader, packed)| leader.job_instructions(packed, execution));
        self.send(Work::Job(execution.clone()), &orders.transpose()?.unwrap_or_default())
    }

    /// Gives a command for the views to every worker. If one has stopped, whoever waits for the command's effect finds
    /// that out.
    pub fn command(&self, command: Command) {
        let orders = self.leader.as_ref().map_or(vec![], |leader| leader.view_instructions(&command));
        let _ = self.send(Work::Views(command), &orders);
    }

    fn send(&self, work: Work, orders: &[Arc<[u8]>]) -> Result<()> {
        let workers = self.workers.lock();
        if let Some(leader) = &self.leader {
            leader.send(orders);
        }
        for (jobs, thread) in workers.iter() {
            jobs.send(work.clone()).map_err(|_| Error::internal("a worker has stopped"))?;
            thread.unpark();
        }
        Ok(())
    }
}

/// Ends the process if a worker panics, since the other processes would wait for that for ever.
struct PanicGuard<'a>(&'a LinkMonitor);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(Error::internal("a worker has stopped"))
        }
    }
}

fn work(worker: &mut Worker, mut host: Host, jobs: &Receiver<Work>, tasks: &TaskPool) {
    loop {
        // Building a job is long work, so a step follows each. Commands for views only queue their changes.
        let mut is_busy = false;
        for _ in 0..MOST_WAITING_JOBS {
            match jobs.try_recv() {
                Ok(Work::Job(execution)) => {
                    execution.build(worker);
                    is_busy = true;
                    break;
                }
                Ok(Work::Views(command)) => host.execute(command, worker),
                Err(TryRecvError::Disconnected) if !worker.has_dataflows() => return,
                Err(_) => break,
            }
            is_busy = true;
        }
        is_busy |= host.feed();
        is_busy |= tasks.run_next();
        worker.step_or_park(is_busy.then_some(Duration::ZERO));
        host.report(worker);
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
