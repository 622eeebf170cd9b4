//! The side of every node but node 0.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::Deserialize;
use tailrace_cluster::{Line, Mesh, Watch};
use tailrace_common::wire::{self, Wire};
use tailrace_common::{Error, Result};
use tailrace_plan::job::Job;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_storage::Segments;
use tailrace_stream::{Crew, Durability, Execution, Materials, Memory, Meter, Options, Report, Size};
use tailrace_views::Command;

use super::talk::{Voice, spawn};
use super::{LookupRows, Member, Order, Talk, Vitals};
use crate::script::with_large_stack;
use crate::workers::Workers;

/// What [`Leader::commission`](super::Leader::commission) has packed.
#[derive(Deserialize)]
pub struct Commission {
    job: Job,
    lookups: Vec<LookupRows>,
    staged: Wire<Vec<Arc<Table>>>,
    settings: Settings,
    is_durable: bool,
}

struct Follower {
    watch: Arc<Watch>,
    voice: Voice,
    workers: Workers,
    memory: Memory,
    segments: Option<Segments>,
    jobs: Mutex<HashMap<u64, Joined>>,
    /// The rows that the jobs which are gone have read.
    rows_in: AtomicU64,
}

enum Joined {
    /// Talk has come before the order.
    Early(Vec<Talk>),
    Running {
        execution: Arc<Execution>,
        crew: Arc<Crew>,
        report: Arc<Report>,
        _lookups: Meter,
    },
}

impl Member {
    /// For any node but node 0: works until that ends, and gives its failure, if any. `state` is where this process finds
    /// the state folder. `watch_signals` is given what asks node 0 to stop.
    pub fn follow(
        self,
        state: Option<&Path>,
        watch_signals: impl FnOnce(Box<dyn Fn() + Send>),
    ) -> Result<Option<String>> {
        let (Mesh { exchange, mut lines, threads }, watch) = (self.mesh, self.watch);
        let Line { orders, talk } = lines.pop().ok_or_else(|| Error::internal("a follower has no leader"))?;
        let segments = state.map(tailrace_connectors::locate_state).transpose()?.map(Segments::at);
        let (workers, voice) =
            (Workers::start(threads, Some((exchange, watch.clone())), None)?.0, Voice::new(&talk, &watch)?);
        let (memory, jobs, rows_in) = Default::default();
        let follower =
            Arc::new(Follower { watch: watch.clone(), voice: voice.clone(), workers, memory, segments, jobs, rows_in });
        let (own, asking) = (follower.clone(), voice.clone());
        spawn(&watch, move || {
            with_large_stack(|| {
                loop {
                    own.obey(wire::unpack(&orders.receive())?)?
                }
            })
        })?;
        watch_signals(Box::new(move || asking.say(&Talk::Stop)));
        loop {
            match wire::unpack(&talk.receive())? {
                Talk::Farewell(failure) => {
                    watch.part();
                    voice.say(&Talk::Farewell(None));
                    talk.wait_for_end();
                    return Ok(failure);
                }
                Talk::Vitals(_) => voice.say(&Talk::Vitals(Some(follower.vitals()))),
                talk => follower.hear(&mut follower.jobs.lock(), talk),
            }
        }
    }
}

impl Follower {
    fn obey(&self, order: Order) -> Result<()> {
        match order {
            Order::Job(number, commission, briefing) => self.join(number, wire::unpack(&commission)?, &briefing)?,
            Order::Views(bytes) => {
                let (voice, watch) = (self.voice.clone(), self.watch.clone());
                let reply = move |bytes: Result<Vec<u8>>| {
                    voice.say(&Talk::Reports(bytes.unwrap_or_else(|error| watch.fail(error)).into()))
                };
                self.workers.command(Command::unpack(&bytes, reply)?)
            }
        }
        Ok(())
    }

    fn join(
        &self,
        number: u64,
        Commission { job, lookups, staged, settings, is_durable }: Commission,
        briefing: &[u8],
    ) -> Result<()> {
        let (voice, from) = (self.voice.clone(), self.watch.node);
        let send = move |to, bytes: Vec<u8>| voice.say(&Talk::Word { job: number, from, to, bytes: bytes.into() });
        let crew = Crew::new((from, self.watch.addresses.len()), tailrace_connectors::connect_again, send);
        let (budget, report, teller) =
            (self.memory.budget(&settings, self.workers.threads()), Arc::<Report>::default(), crew.clone());
        let lookups = lookups.iter().map(LookupRows::table).collect::<Result<Vec<_>>>()?;
        let mut meter = Meter::alone(&budget, "the look-up tables of a job".into(), "filter them");
        meter.record(Size::pinned(lookups.iter().map(|table| table.size_bytes()).sum()));
        let durable = |segments| Durability { segments, resume: None, may_drop: false };
        let options = Options {
            homes: self.workers.homes.clone(),
            budget,
            settings,
            notify: Arc::new(move |warning| teller.notify(warning)),
            may_be_cut_off: false,
            durability: self.segments.clone().filter(|_| is_durable).map(durable),
        };
        let materials = Materials { job, lookups, staged: staged.0 };
        let execution = Execution::join(materials, briefing, options, report.clone(), crew.clone())?;
        let mut jobs = self.jobs.lock();
        let running = Joined::Running { execution: execution.clone(), crew, report, _lookups: meter };
        if let Some(Joined::Early(early)) = jobs.insert(number, running) {
            early.into_iter().for_each(|talk| self.hear(&mut jobs, talk));
        }
        drop(jobs);
        self.workers.install(&execution, None)
    }

    fn hear(&self, jobs: &mut HashMap<u64, Joined>, talk: Talk) {
        let (Talk::Word { job, .. } | Talk::Release(job)) = talk else { return };
        match (jobs.entry(job).or_insert(Joined::Early(vec![])), talk) {
            (Joined::Early(early), talk) => early.push(talk),
            (Joined::Running { execution, .. }, Talk::Word { from, bytes, .. }) => execution.hear(from, &bytes),
            (Joined::Running { crew, report, .. }, _) => {
                crew.disband();
                self.rows_in.fetch_add(report.rows_read.load(Relaxed), Relaxed);
                jobs.remove(&job);
            }
        }
    }

    fn vitals(&self) -> Vitals {
        let jobs = self.jobs.lock();
        let read =
            |job: &Joined| if let Joined::Running { report, .. } = job { report.rows_read.load(Relaxed) } else { 0 };
        let rows_in = self.rows_in.load(Relaxed) + jobs.values().map(read).sum::<u64>();
        Vitals::new(Some(&self.watch), self.workers.threads(), rows_in, &self.memory)
    }
}
