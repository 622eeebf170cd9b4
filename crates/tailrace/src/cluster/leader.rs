//! Node 0's side.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tailrace_cluster::{Line, Link, Watch};
use tailrace_common::wire::{self, Wire};
use tailrace_common::{Error, Result};
use tailrace_plan::job::Job;
use tailrace_plan::source::Table;
use tailrace_stream::{Crew, Execution, Options};
use tailrace_views::{Command, Relay};

use super::control::{ControlSender, spawn};
use super::protocol::{ControlMessage, Instruction, LookupRows, NodeStatus};
use crate::stack::with_large_stack;

/// How long the followers are waited for, where their answer can be done without.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Leader {
    pub watch: Arc<Watch>,
    threads: usize,
    /// To each follower.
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
    /// Each follower's latest, how many have been asked for, and how many have come.
    status: Vec<NodeStatus>,
    asked: usize,
    answered: usize,
    shutdowns: usize,
    must_stop: bool,
    stop: Option<Box<dyn FnOnce() + Send>>,
}

/// A job that the followers are to be given.
pub struct PackedJob {
    pub crew: Arc<Crew>,
    number: u64,
    package: Vec<u8>,
}

/// Tells the followers when the leader's part of a job is gone.
struct JobGuard(Arc<Leader>, u64);

impl Drop for JobGuard {
    fn drop(&mut self) {
        if self.0.jobs.lock().remove(&self.1).is_some() {
            self.0.broadcast(&ControlMessage::Release(self.1));
        }
    }
}

impl Leader {
    pub fn start(lines: Vec<Line>, watch: Arc<Watch>, threads: usize) -> Result<Arc<Leader>> {
        let senders = lines.iter().map(|line| ControlSender::new(&line.talk, &watch)).collect::<Result<_>>()?;
        let unknown =
            |node: usize| NodeStatus { node, address: Some(watch.addresses[node].clone()), ..NodeStatus::default() };
        let replies = Replies { status: (1..=lines.len()).map(unknown).collect(), ..Replies::default() }.into();
        let (orders, (last_job, jobs, relay, has_reply)) =
            (lines.iter().map(|line| line.orders.clone()).collect(), Default::default());
        let leader = Arc::new(Leader { watch, threads, orders, senders, last_job, jobs, relay, replies, has_reply });
        for Line { orders, talk } in lines {
            let own = leader.clone();
            spawn(&leader.watch, move || {
                with_large_stack(|| {
                    loop {
                        own.hear(wire::unpack(&talk.receive())?)?
                    }
                })
            })?;
            // Only heartbeats come this way.
            spawn(&leader.watch, move || {
                Err(Error::internal(format!("{} bytes of orders have come", orders.receive().len())))
            })?;
        }
        Ok(leader)
    }

    fn broadcast(&self, talk: &ControlMessage) {
        self.senders.iter().for_each(|sender| sender.send(talk));
    }

    fn hear(&self, talk: ControlMessage) -> Result<()> {
        match talk {
            ControlMessage::Peer { job, from, to: 0, bytes } => {
                let execution = self.jobs.lock().get(&job).and_then(Weak::upgrade);
                execution.into_iter().for_each(|own| own.hear(from, &bytes));
            }
            // None may come after the job's release.
            ControlMessage::Peer { job, to, .. } => {
                self.jobs.lock().get(&job).into_iter().for_each(|_| self.senders[to - 1].send(&talk))
            }
            ControlMessage::Reports(bytes) => self.relay.hear(&bytes)?,
            other => {
                let replies = &mut *self.replies.lock();
                match other {
                    ControlMessage::NodeStatus(Some(status)) => {
                        (replies.answered, replies.status[status.node - 1]) = (replies.answered + 1, status.clone())
                    }
                    ControlMessage::Shutdown(_) => replies.shutdowns += 1,
                    _ => replies.must_stop = true,
                }
                replies.stop.take_if(|_| replies.must_stop).into_iter().for_each(|stop| stop());
                self.has_reply.notify_all();
            }
        }
        Ok(())
    }

    /// Packs a job, before it is opened.
    pub fn package(
        self: &Arc<Self>,
        job: &Job,
        lookups: &[LookupRows],
        staged: &[Arc<Table>],
        options: &Options,
    ) -> Result<PackedJob> {
        let package =
            wire::pack(&(job, lookups, Wire(staged.to_vec()), &options.settings, options.durability.is_some()))?;
        let number = self.last_job.fetch_add(1, Relaxed);
        let guard = JobGuard(self.clone(), number);
        let send = move |to: usize, bytes: Vec<u8>| {
            let JobGuard(leader, job) = &guard;
            // What is said of a job that has failed to open would never be taken.
            if leader.jobs.lock().contains_key(job) {
                leader.senders[to - 1].send(&ControlMessage::Peer { job: *job, from: 0, to, bytes: bytes.into() });
            }
        };
        let crew = Crew::new((0, self.senders.len() + 1), tailrace_connectors::connect_again, send);
        Ok(PackedJob { crew, number, package })
    }

    /// The order that gives each follower a job that has been opened. It must then be sent.
    pub fn job_instructions(
        &self,
        PackedJob { number, package, .. }: PackedJob,
        execution: &Arc<Execution>,
    ) -> Result<Vec<Arc<[u8]>>> {
        let order = wire::pack(&Instruction::Job(number, package.into(), execution.briefing()?.into()))?;
        self.jobs.lock().insert(number, Arc::downgrade(execution));
        Ok(vec![order.into(); self.orders.len()])
    }

    /// The orders that give each follower a command.
    pub fn view_instructions(&self, command: &Command) -> Vec<Arc<[u8]>> {
        let order = |bytes: Vec<u8>| wire::pack(&Instruction::Views(bytes.into())).map(Arc::from);
        let packed = self.relay.pack(command, self.orders.len(), self.threads);
        packed.and_then(|all| all.into_iter().map(order).collect()).unwrap_or_else(|error| self.watch.fail(error))
    }

    /// This waits while a follower's workers are behind.
    pub fn send(&self, orders: &[Arc<[u8]>]) {
        self.orders.iter().zip(orders).for_each(|(link, order)| link.send([order]));
    }

    /// Those of the followers.
    pub fn status(&self) -> Vec<NodeStatus> {
        let mut replies = self.replies.lock();
        replies.asked += self.senders.len();
        let asked = replies.asked;
        self.broadcast(&ControlMessage::NodeStatus(None));
        self.has_reply.wait_while_for(&mut replies, |replies| replies.answered < asked, PATIENCE);
        replies.status.clone()
    }

    pub fn on_stop(&self, stop: Box<dyn FnOnce() + Send>) {
        let mut replies = self.replies.lock();
        if replies.must_stop { stop() } else { replies.stop = Some(stop) }
    }

    /// No process may end before all know that the others will.
    pub fn part(&self, failure: Option<&str>) {
        self.watch.part();
        self.broadcast(&ControlMessage::Shutdown(failure.map(String::from)));
        self.has_reply.wait_while_for(
            &mut self.replies.lock(),
            |replies| replies.shutdowns < self.senders.len(),
            PATIENCE,
        );
    }
}
