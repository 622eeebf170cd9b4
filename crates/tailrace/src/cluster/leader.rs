//! The leader: node 0.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tailrace_cluster::{LeaderLinks, Link, LinkMonitor};
use tailrace_common::wire::{self, Wire};
use tailrace_common::{Error, Result};
use tailrace_plan::job::Job;
use tailrace_plan::source::Table;
use tailrace_stream::{Execution, Options, Peers};
use tailrace_views::{Command, Relay};

use super::control::{ControlSender, spawn};
use super::protocol::{ControlMessage, Instruction, LookupRows, NodeStatus};
use crate::stack::with_large_stack;

/// How long the leader waits for an answer of the followers that it can do without.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Leader {
    pub monitor: Arc<LinkMonitor>,
    threads: usize,
    /// The link for instructions to each follower.
    orders: Vec<Link>,
    senders: Vec<ControlSender>,
    last_job: AtomicU64,
    jobs: Mutex<HashMap<u64, Weak<Execution>>>,
    relay: Relay,
    replies: Mutex<Replies>,
    has_reply: Condvar,
}

#[derive(Default)]
struct Replies {
    /// The latest status of each follower. `asked` and `answered` count the requests for one, and the replies.
    status: Vec<NodeStatus>,
    asked: usize,
    answered: usize,
    shutdowns: usize,
    must_stop: bool,
    stop: Option<Box<dyn FnOnce() + Send>>,
}

/// A job that has been serialised for the followers.
pub struct PackedJob {
    pub peers: Arc<Peers>,
    number: u64,
    package: Vec<u8>,
}

/// Tells the followers to release a job when the leader's part of it is dropped.
struct JobGuard(Arc<Leader>, u64);

impl Drop for JobGuard {
    fn drop(&mut self) {
        if self.0.jobs.lock().remove(&self.1).is_some() {
            self.0.broadcast(&ControlMessage::Release(self.1));
        }
    }
}

impl Leader {
    pub fn start(lines: Vec<LeaderLinks>, monitor: Arc<LinkMonitor>, threads: usize) -> Result<Arc<Leader>> {
        let senders = lines.iter().map(|line| ControlSender::new(&line.control, &monitor)).collect::<Result<_>>()?;
        let unknown =
            |node: usize| NodeStatus { node, address: Some(monitor.addresses[node].clone()), ..NodeStatus::default() };
        let replies = Replies { status: (1..=lines.len()).map(unknown).collect(), ..Replies::default() }.into();
        let orders = lines.iter().map(|line| line.commands.clone()).collect();
        let (last_job, jobs, relay, has_reply) = Default::default();
        let leader = Arc::new(Leader { monitor, threads, orders, senders, last_job, jobs, relay, replies, has_reply });
        for LeaderLinks { commands: orders, control } in lines {
            let receiver = leader.clone();
            spawn(&leader.monitor, move || {
                with_large_stack(|| {
                    loop {
                        receiver.receive(wire::unpack(&control.receive())?)?
                    }
                })
            })?;
            // Only heartbeats come this way.
            spawn(&leader.monitor, move || {
                Err(Error::internal(format!("{} bytes of orders have come", orders.receive().len())))
            })?;
        }
        Ok(leader)
    }

    fn broadcast(&self, control: &ControlMessage) {
        self.senders.iter().for_each(|sender| sender.send(control));
    }

    fn receive(&self, control: ControlMessage) -> Result<()> {
        match control {
            ControlMessage::Peer { job, from, to: 0, bytes } => {
                let execution = self.jobs.lock().get(&job).and_then(Weak::upgrade);
                if let Some(execution) = execution {
                    execution.receive(from, &bytes);
                }
            }
            // A message is not forwarded after the job's release, since the follower would keep it for ever.
            ControlMessage::Peer { job, to, .. } => {
                self.jobs.lock().get(&job).into_iter().for_each(|_| self.senders[to - 1].send(&control))
            }
            ControlMessage::Reports(bytes) => self.relay.receive(&bytes)?,
            other => {
                let replies = &mut *self.replies.lock();
                match other {
                    ControlMessage::NodeStatus(Some(status)) => {
                        (replies.answered, replies.status[status.node - 1]) = (replies.answered + 1, status.clone())
                    }
                    ControlMessage::Shutdown(_) => replies.shutdowns += 1,
                    _ => replies.must_stop = true,
                }
                if let Some(stop) = replies.stop.take_if(|_| replies.must_stop) {
                    stop();
                }
                self.has_reply.notify_all();
            }
        }
        Ok(())
    }

    /// Serialises a job for the followers. This must be called before the job is opened.
    pub fn package(
        self: &Arc<Self>,
        job: &Job,
        lookups: &[LookupRows],
        staged: &[Arc<Table>],
        options: &Options,
    ) -> Result<PackedJob> {
        let is_durable = options.durability.is_some();
        let staged = Wire(staged.to_vec());
        let (settings, pool_bytes) = (&options.settings, options.budget.pool_bytes() as u64);
        let package = wire::pack(&(job, lookups, staged, settings, pool_bytes, is_durable, options.has_sinks))?;
        let number = self.last_job.fetch_add(1, Relaxed);
        let guard = JobGuard(self.clone(), number);
        let send = move |to: usize, bytes: Vec<u8>| {
            let JobGuard(leader, job) = &guard;
            // The followers never get a job that has failed to open, so they would never take its messages.
            if leader.jobs.lock().contains_key(job) {
                leader.senders[to - 1].send(&ControlMessage::Peer { job: *job, from: 0, to, bytes: bytes.into() });
            }
        };
        let peers = Peers::new((0, self.senders.len() + 1), tailrace_connectors::connect_again, send);
        Ok(PackedJob { peers, number, package })
    }

    /// Returns, for each follower, the instruction to run a job that has been opened. The caller must send them.
    pub fn job_instructions(
        &self,
        PackedJob { number, package, .. }: PackedJob,
        execution: &Arc<Execution>,
    ) -> Result<Vec<Arc<[u8]>>> {
        let order = wire::pack(&Instruction::Job(number, package.into(), execution.start_state()?.into()))?;
        self.jobs.lock().insert(number, Arc::downgrade(execution));
        Ok(vec![order.into(); self.orders.len()])
    }

    /// Returns, for each follower, the instruction that carries a command for the views.
    pub fn view_instructions(&self, command: &Command) -> Vec<Arc<[u8]>> {
        let order = |bytes: Vec<u8>| wire::pack(&Instruction::Views(bytes.into())).map(Arc::from);
        let packed = self.relay.pack(command, self.orders.len(), self.threads);
        packed.and_then(|all| all.into_iter().map(order).collect()).unwrap_or_else(|error| self.monitor.fail(error))
    }

    /// Sends each follower its instruction. This blocks while a follower's workers are behind.
    pub fn send(&self, orders: &[Arc<[u8]>]) {
        self.orders.iter().zip(orders).for_each(|(link, order)| link.send([order]));
    }

    /// Asks the followers for their status. One that does not answer in time is listed with its last.
    pub fn status(&self) -> Vec<NodeStatus> {
        let mut replies = self.replies.lock();
        replies.asked += self.senders.len();
        let asked = replies.asked;
        self.broadcast(&ControlMessage::NodeStatus(None));
        self.has_reply.wait_while_for(&mut replies, |replies| replies.answered < asked, REPLY_TIMEOUT);
        replies.status.clone()
    }

    pub fn on_stop(&self, stop: Box<dyn FnOnce() + Send>) {
        let mut replies = self.replies.lock();
        if replies.must_stop { stop() } else { replies.stop = Some(stop) }
    }

    /// Tells the followers to shut down, and waits for their answers. No process may end before all know that the
    /// others will.
    pub fn part(&self, failure: Option<&str>) {
        self.monitor.leave();
        self.broadcast(&ControlMessage::Shutdown(failure.map(String::from)));
        self.has_reply.wait_while_for(
            &mut self.replies.lock(),
            |replies| replies.shutdowns < self.senders.len(),
            REPLY_TIMEOUT,
        );
    }
}
