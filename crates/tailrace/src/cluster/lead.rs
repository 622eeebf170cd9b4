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

use super::talk::{Voice, spawn};
use super::{LookupRows, Order, Talk, Vitals};
use crate::script::with_large_stack;

/// How long the followers are waited for, where their answer can be done without.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Leader {
    pub watch: Arc<Watch>,
    threads: usize,
    /// To each follower.
    orders: Vec<Link>,
    voices: Vec<Voice>,
    last_job: AtomicU64,
    jobs: Mutex<HashMap<u64, Weak<Execution>>>,
    relay: Relay,
    heard: Mutex<Heard>,
    has_heard: Condvar,
}

#[derive(Default)]
struct Heard {
    /// Each follower's latest, how many have been asked for, and how many have come.
    vitals: Vec<Vitals>,
    asked: usize,
    answered: usize,
    farewells: usize,
    must_stop: bool,
    stop: Option<Box<dyn FnOnce() + Send>>,
}

/// A job that the followers are to be given.
pub struct Commissioned {
    pub crew: Arc<Crew>,
    number: u64,
    commission: Vec<u8>,
}

/// Tells the followers when the leader's part of a job is gone.
struct Tie(Arc<Leader>, u64);

impl Drop for Tie {
    fn drop(&mut self) {
        if self.0.jobs.lock().remove(&self.1).is_some() {
            self.0.say_to_all(&Talk::Release(self.1));
        }
    }
}

impl Leader {
    pub(super) fn start(lines: Vec<Line>, watch: Arc<Watch>, threads: usize) -> Result<Arc<Leader>> {
        let voices = lines.iter().map(|line| Voice::new(&line.talk, &watch)).collect::<Result<_>>()?;
        let unheard = |node: usize| Vitals { node, address: Some(watch.addresses[node].clone()), ..Vitals::default() };
        let heard = Heard { vitals: (1..=lines.len()).map(unheard).collect(), ..Heard::default() }.into();
        let (orders, (last_job, jobs, relay, has_heard)) =
            (lines.iter().map(|line| line.orders.clone()).collect(), Default::default());
        let leader = Arc::new(Leader { watch, threads, orders, voices, last_job, jobs, relay, heard, has_heard });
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

    fn say_to_all(&self, talk: &Talk) {
        self.voices.iter().for_each(|voice| voice.say(talk));
    }

    fn hear(&self, talk: Talk) -> Result<()> {
        match talk {
            Talk::Word { job, from, to: 0, bytes } => {
                let execution = self.jobs.lock().get(&job).and_then(Weak::upgrade);
                execution.into_iter().for_each(|own| own.hear(from, &bytes));
            }
            // None may come after the job's release.
            Talk::Word { job, to, .. } => {
                self.jobs.lock().get(&job).into_iter().for_each(|_| self.voices[to - 1].say(&talk))
            }
            Talk::Reports(bytes) => self.relay.hear(&bytes)?,
            other => {
                let heard = &mut *self.heard.lock();
                match other {
                    Talk::Vitals(Some(vitals)) => {
                        (heard.answered, heard.vitals[vitals.node - 1]) = (heard.answered + 1, vitals.clone())
                    }
                    Talk::Farewell(_) => heard.farewells += 1,
                    _ => heard.must_stop = true,
                }
                heard.stop.take_if(|_| heard.must_stop).into_iter().for_each(|stop| stop());
                self.has_heard.notify_all();
            }
        }
        Ok(())
    }

    /// Packs a job, before it is opened.
    pub fn commission(
        self: &Arc<Self>,
        job: &Job,
        lookups: &[LookupRows],
        staged: &[Arc<Table>],
        options: &Options,
    ) -> Result<Commissioned> {
        let commission =
            wire::pack(&(job, lookups, Wire(staged.to_vec()), &options.settings, options.durability.is_some()))?;
        let number = self.last_job.fetch_add(1, Relaxed);
        let tie = Tie(self.clone(), number);
        let send = move |to: usize, bytes: Vec<u8>| {
            let Tie(leader, job) = &tie;
            // What is said of a job that has failed to open would never be taken.
            if leader.jobs.lock().contains_key(job) {
                leader.voices[to - 1].say(&Talk::Word { job: *job, from: 0, to, bytes: bytes.into() });
            }
        };
        let crew = Crew::new((0, self.voices.len() + 1), tailrace_connectors::connect_again, send);
        Ok(Commissioned { crew, number, commission })
    }

    /// The order that gives each follower a job that has been opened. It must then be sent.
    pub fn order_job(
        &self,
        Commissioned { number, commission, .. }: Commissioned,
        execution: &Arc<Execution>,
    ) -> Result<Vec<Arc<[u8]>>> {
        let order = wire::pack(&Order::Job(number, commission.into(), execution.briefing()?.into()))?;
        self.jobs.lock().insert(number, Arc::downgrade(execution));
        Ok(vec![order.into(); self.orders.len()])
    }

    /// The orders that give each follower a command.
    pub fn order_views(&self, command: &Command) -> Vec<Arc<[u8]>> {
        let order = |bytes: Vec<u8>| wire::pack(&Order::Views(bytes.into())).map(Arc::from);
        let packed = self.relay.pack(command, self.orders.len(), self.threads);
        packed.and_then(|all| all.into_iter().map(order).collect()).unwrap_or_else(|error| self.watch.fail(error))
    }

    /// This waits while a follower's workers are behind.
    pub fn send(&self, orders: &[Arc<[u8]>]) {
        self.orders.iter().zip(orders).for_each(|(link, order)| link.send([order]));
    }

    /// Those of the followers.
    pub fn vitals(&self) -> Vec<Vitals> {
        let mut heard = self.heard.lock();
        heard.asked += self.voices.len();
        let asked = heard.asked;
        self.say_to_all(&Talk::Vitals(None));
        self.has_heard.wait_while_for(&mut heard, |heard| heard.answered < asked, PATIENCE);
        heard.vitals.clone()
    }

    pub(super) fn on_stop(&self, stop: Box<dyn FnOnce() + Send>) {
        let mut heard = self.heard.lock();
        if heard.must_stop { stop() } else { heard.stop = Some(stop) }
    }

    /// No process may end before all know that the others will.
    pub(super) fn part(&self, failure: Option<&str>) {
        self.watch.part();
        self.say_to_all(&Talk::Farewell(failure.map(String::from)));
        self.has_heard.wait_while_for(&mut self.heard.lock(), |heard| heard.farewells < self.voices.len(), PATIENCE);
    }
}
