//! A follower: any node but node 0.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::Deserialize;
use tailrace_cluster::{LeaderLinks, LinkMonitor, Mesh};
use tailrace_common::wire::{self, Wire};
use tailrace_common::{Error, Result};
use tailrace_connectors::open_part_writer;
use tailrace_exec::memory::{Memory, Meter, Size};
use tailrace_plan::job::Job;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_storage::Segments;
use tailrace_stream::{Durability, Execution, Options, Peers, PreparedJob, Report};
use tailrace_views::Command;

use super::control::{ControlSender, spawn};
use super::protocol::{ControlMessage, Instruction, LookupRows, NodeStatus};
use super::workers::Workers;
use crate::stack::with_large_stack;

/// What [`Leader::package`](super::leader::Leader::package) has packed.
#[derive(Deserialize)]
pub struct JobPackage {
    job: Job,
    lookups: Vec<LookupRows>,
    staged: Wire<Vec<Arc<Table>>>,
    settings: Settings,
    /// The limit of the leader's memory pool, which each process has.
    pool_bytes: u64,
    is_durable: bool,
    has_sinks: bool,
}

struct Follower {
    monitor: Arc<LinkMonitor>,
    sender: ControlSender,
    workers: Workers,
    memory: Memory,
    segments: Option<Segments>,
    jobs: Mutex<HashMap<u64, Joined>>,
    /// The number of rows that released jobs have read.
    rows_in: AtomicU64,
}

enum Joined {
    /// The control messages that have arrived before the job's instruction.
    Early(Vec<ControlMessage>),
    Running {
        execution: Arc<Execution>,
        peers: Arc<Peers>,
        report: Arc<Report>,
        _lookups: Meter,
    },
}

/// Runs a follower until the leader ends, and returns the leader's failure, if any.
pub fn run(
    mesh: Mesh,
    monitor: Arc<LinkMonitor>,
    state: Option<&Path>,
    watch_signals: impl FnOnce(Box<dyn Fn() + Send>),
) -> Result<Option<String>> {
    let Mesh { exchange, leader_links: mut lines, threads } = mesh;
    let LeaderLinks { commands: orders, control } =
        lines.pop().ok_or_else(|| Error::internal("a follower has no leader"))?;
    let segments = state.map(tailrace_connectors::locate_state).transpose()?.map(Segments::at);
    let workers = Workers::start(threads, Some((exchange, monitor.clone())), None)?.0;
    let sender = ControlSender::new(&control, &monitor)?;
    let (memory, jobs, rows_in) = Default::default();
    let follower = Arc::new(Follower {
        monitor: monitor.clone(),
        sender: sender.clone(),
        workers,
        memory,
        segments,
        jobs,
        rows_in,
    });
    let worker = follower.clone();
    let stop_sender = sender.clone();
    spawn(&monitor, move || {
        with_large_stack(|| {
            loop {
                worker.execute(wire::unpack(&orders.receive())?)?
            }
        })
    })?;
    watch_signals(Box::new(move || stop_sender.send(&ControlMessage::Stop)));
    loop {
        match wire::unpack(&control.receive())? {
            ControlMessage::Shutdown(failure) => {
                monitor.leave();
                sender.send(&ControlMessage::Shutdown(None));
                control.wait_for_end();
                return Ok(failure);
            }
            ControlMessage::NodeStatus(_) => sender.send(&ControlMessage::NodeStatus(Some(follower.status()))),
            control => follower.receive(&mut follower.jobs.lock(), control),
        }
    }
}

impl Follower {
    fn execute(&self, order: Instruction) -> Result<()> {
        match order {
            Instruction::Job(number, package, start_state) => {
                self.join(number, wire::unpack(&package)?, &start_state)?
            }
            Instruction::Views(bytes) => {
                let sender = self.sender.clone();
                let monitor = self.monitor.clone();
                let reply = move |bytes: Result<Vec<u8>>| {
                    sender.send(&ControlMessage::Reports(bytes.unwrap_or_else(|error| monitor.fail(error)).into()))
                };
                self.workers.command(Command::unpack(&bytes, &self.memory, reply)?)
            }
        }
        Ok(())
    }

    fn join(
        &self,
        number: u64,
        JobPackage { job, lookups, staged, settings, pool_bytes, is_durable, has_sinks }: JobPackage,
        start_state: &[u8],
    ) -> Result<()> {
        let sender = self.sender.clone();
        let from = self.monitor.node;
        let send =
            move |to, bytes: Vec<u8>| sender.send(&ControlMessage::Peer { job: number, from, to, bytes: bytes.into() });
        let peers = Peers::new((from, self.monitor.addresses.len()), tailrace_connectors::connect_again, send);
        self.memory.set_limit(Some(pool_bytes));
        let budget = self.memory.budget(settings.memory_limit_bytes, self.workers.threads());
        let report = Arc::<Report>::default();
        let notifier = peers.clone();
        let lookups = lookups.iter().map(|rows| rows.table(&self.workers.pool)).collect::<Result<Vec<_>>>()?;
        let mut meter = Meter::alone(&budget, "the look-up tables of a job".into(), "filter them");
        meter.record(Size::pinned(lookups.iter().map(|table| table.size_bytes()).sum()));
        let durable = |segments| Durability { segments, resume: None, may_drop: false };
        let options = Options {
            homes: self.workers.homes.clone(),
            pool: self.workers.pool.clone(),
            budget,
            settings,
            notify: Arc::new(move |warning| notifier.notify(warning)),
            may_be_cut_off: false,
            has_sinks,
            durability: self.segments.clone().filter(|_| is_durable).map(durable),
        };
        let prepared = PreparedJob { job, lookups, staged: staged.0 };
        let execution =
            Execution::join(prepared, start_state, options, report.clone(), peers.clone(), open_part_writer)?;
        let mut jobs = self.jobs.lock();
        let running = Joined::Running { execution: execution.clone(), peers, report, _lookups: meter };
        if let Some(Joined::Early(early)) = jobs.insert(number, running) {
            early.into_iter().for_each(|control| self.receive(&mut jobs, control));
        }
        drop(jobs);
        self.workers.install(&execution, None)
    }

    fn receive(&self, jobs: &mut HashMap<u64, Joined>, control: ControlMessage) {
        let (ControlMessage::Peer { job, .. } | ControlMessage::Release(job)) = control else { return };
        match (jobs.entry(job).or_insert(Joined::Early(vec![])), control) {
            (Joined::Early(early), control) => early.push(control),
            (Joined::Running { execution, .. }, ControlMessage::Peer { from, bytes, .. }) => {
                execution.receive(from, &bytes)
            }
            (Joined::Running { peers, report, .. }, _) => {
                peers.close();
                self.rows_in.fetch_add(report.rows_read.load(Relaxed), Relaxed);
                jobs.remove(&job);
            }
        }
    }

    fn status(&self) -> NodeStatus {
        let jobs = self.jobs.lock();
        let read =
            |job: &Joined| if let Joined::Running { report, .. } = job { report.rows_read.load(Relaxed) } else { 0 };
        let rows_in = self.rows_in.load(Relaxed) + jobs.values().map(read).sum::<u64>();
        NodeStatus::new(Some(&self.monitor), self.workers.threads(), rows_in, &self.memory)
    }
}
