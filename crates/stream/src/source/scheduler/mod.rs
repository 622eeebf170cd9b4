//! The morsel scheduler: hands a job's morsels to whichever worker asks.
//!
//! Morsels are numbered as they are read. Workers decode them in parallel and hand the results back, and [`epochs`]
//! puts those in order again.
//!
//! A morsel whose rows are in another NUMA node's memory is *parked* for that node's workers. A worker of another node
//! takes it only if it has nothing else to do.

mod cluster;
mod context;
mod epochs;
mod idleness;
mod messages;
mod sleep;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tailrace_common::panics::catch_panic;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Morsel, Next, PartitionKind};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use self::cluster::ClusterState;
pub use self::context::SchedulerContext;
pub use self::messages::SchedulerMessage;
use self::sleep::Sleeping;
use crate::progress::Progress;
use crate::source::assignment::Assignment;
use crate::source::carry::Carry;
use crate::source::morsel::{MorselHeader, PreparedMorsel};
use crate::source::partition::{Acknowledgements, TrackedPartition};

/// The most morsels that a worker may hold while earlier ones are being decoded.
const MAX_HELD: usize = 3;
/// How often a partition that had no rows is asked again.
pub const POLL_TIME: Duration = Duration::from_millis(20);

/// What a worker should do next.
pub enum Task {
    /// Decode a morsel, from `start` if that is known, and pass it to [`Scheduler::finish_decoding`].
    Decode { input: usize, sequence: u64, morsel: Box<dyn Morsel>, start: Option<u64> },
    /// Run the pipelines on a morsel.
    Process(MorselHeader, Box<PreparedMorsel>),
    /// End an epoch. Each input comes with its progress, and the first sequence number that has not been read.
    Seal(u64, Arc<[(Progress, i64)]>),
    /// Yield until woken, or for [`POLL_TIME`] if `polling`.
    Wait { polling: bool },
    /// Nothing more will come.
    Done,
}

/// What has come of a morsel that is in flight.
enum DecodeOutcome {
    Nothing,
    Morsel(Box<dyn Morsel>, Result<Box<PreparedMorsel>>),
    End,
    Failed(Error),
}

/// What the scheduler's lock guards.
struct SchedulerState {
    partitions: Vec<TrackedPartition>,
    /// The partitions to read, by least watermark, and those that had no rows and are polled.
    ready: BTreeSet<((i64, u64), usize)>,
    pending: Vec<usize>,
    /// The partitions that are not asked again until they say that they have rows.
    sleeping: Sleeping,
    /// When the pending partitions were last made ready, and how many times they have been.
    polled: Instant,
    polls: u64,
    /// When a partition that holds the results back was last searched for.
    searched: Instant,
    /// The first partition that has not given its last morsel, and how many such partitions there are.
    first_unread: usize,
    unread: usize,
    being_read: usize,
    /// The morsels from number `next_in_order` on, each with its partition, its worker and its outcome.
    in_flight: VecDeque<(usize, usize, DecodeOutcome)>,
    next_in_order: u64,
    /// The processing time of the latest morsel. It never decreases, though the system's clock may.
    read_at: i64,
    /// For each worker, its next tasks, and the number of morsels that it holds.
    queues: Vec<VecDeque<Task>>,
    held: Vec<usize>,
    /// The decoding tasks that no worker has taken, each with the NUMA node that holds its rows.
    parked: VecDeque<(usize, Task)>,
    epoch: u64,
    epoch_morsels: usize,
    epoch_began: Instant,
    /// Whether anything has been read since the last cut, and whether the next seal is to be one.
    has_moved: bool,
    wants_cut: bool,
    stopping: bool,
    done: bool,
    cluster: ClusterState,
}

/// Schedules the morsels of one job in one process.
pub struct Scheduler {
    context: SchedulerContext,
    state: Mutex<SchedulerState>,
    /// Whether partitions must be read one after the other, because rows come out in input order.
    one_by_one: bool,
}

impl Scheduler {
    /// If some input is pushed to, the first epoch ends even if no row has come.
    pub fn new(partitions: Vec<TrackedPartition>, one_by_one: bool, context: SchedulerContext) -> Scheduler {
        let workers = context.workers.threads();
        let starts_at_once = context.scans.iter().any(|scan| scan.table.source.pushed().is_some());
        let unread = || partitions.iter().enumerate().filter(|(_, partition)| !partition.has_ended());
        let state = SchedulerState {
            ready: unread()
                .filter(|(_, partition)| partition.reader.is_some())
                .map(|(index, partition)| (partition.priority, index))
                .collect(),
            pending: vec![],
            sleeping: Sleeping::default(),
            polled: Instant::now(),
            polls: 0,
            searched: Instant::now(),
            first_unread: unread().next().map_or(partitions.len(), |(index, _)| index),
            unread: unread().count(),
            being_read: 0,
            partitions,
            in_flight: VecDeque::new(),
            next_in_order: 0,
            read_at: 0,
            queues: (0..workers).map(|_| VecDeque::new()).collect(),
            held: vec![0; workers],
            parked: VecDeque::new(),
            epoch: 0,
            epoch_morsels: starts_at_once.into(),
            epoch_began: Instant::now(),
            has_moved: false,
            wants_cut: false,
            stopping: false,
            done: false,
            cluster: ClusterState::default(),
        };
        Scheduler { context, state: Mutex::new(state), one_by_one }
    }

    /// Returns the next task of one of this process's workers.
    pub fn next(&self, worker: usize) -> Task {
        let context = &self.context;
        let mut state = self.state.lock();
        loop {
            if let Some(task) = state.queues[worker].pop_front() {
                state.held[worker] -= usize::from(matches!(task, Task::Process(..)));
                return task;
            }
            if state.done {
                return Task::Done;
            }
            if state.check_failure(context) || state.end_epoch_if_requested(context) {
                continue;
            }
            if !state.pending.is_empty() && (context.take_arrival() || state.polled.elapsed() >= POLL_TIME) {
                (state.polled, state.polls) = (Instant::now(), state.polls + 1);
                for partition in std::mem::take(&mut state.pending) {
                    state.make_ready(partition, context);
                }
            }
            state.poll_sleeping(context);
            if let Some(task) = state.unpark(worker, Some(context.workers.homes[worker])) {
                return task;
            }
            let has_room = state.held[worker] < MAX_HELD && state.parked.len() < 2 * state.queues.len();
            let is_under_pressure = context.budget.is_under_pressure();
            // A follower's epoch goes on until the leader ends it, so the follower pauses if that takes long.
            let is_overdue =
                context.peers.is_follower() && state.epoch_morsels >= 2 * state.epoch_size(is_under_pressure);
            let may_read = !(state.stopping || is_overdue)
                && has_room
                && context.results.has_room_for(state.epoch, is_under_pressure);
            let next = match state.ready.first() {
                _ if self.one_by_one => {
                    state.partitions.get(state.first_unread).map(|partition| (partition.priority, state.first_unread))
                }
                first => first.copied().filter(|(_, index)| !state.is_far_ahead(*index, is_under_pressure, context)),
            };
            if let Some(key) = next.filter(|key| may_read && state.ready.remove(key)) {
                if let Some(task) = self.read(&mut state, key.1, worker) {
                    return task;
                }
                continue;
            }
            if let Some(task) = state.unpark(worker, None) {
                return task;
            }
            if state.in_flight.is_empty() && state.being_read == 0 && state.rest(context) {
                continue;
            }
            state.send_statuses(context);
            let is_polled = |partition: &usize| {
                let scan = &context.scans[state.partitions[*partition].input];
                scan.table.source.pushed().is_none() || scan.has_timer()
            };
            return Task::Wait { polling: state.sleeping.has_timer() || state.pending.iter().any(is_polled) };
        }
    }

    /// Takes a partition's next morsel. That may read a file, so the lock is released meanwhile.
    fn read(&self, state: &mut MutexGuard<SchedulerState>, index: usize, worker: usize) -> Option<Task> {
        let context = &self.context;
        let mut reader = state.partitions[index].reader.take()?;
        let polls = state.polls;
        state.being_read += 1;
        let input = state.partitions[index].input;
        let is_durable = context.scans[input].request.is_durable;
        let (next, found) = MutexGuard::unlocked(state, || {
            let mut found = vec![];
            let next = catch_panic(|| match reader.next()? {
                Next::Found(readers) => {
                    context.scans[input].refuse_input_order()?;
                    found = readers
                        .into_iter()
                        .map(|reader| TrackedPartition::new(input, reader, is_durable))
                        .collect::<Result<_>>()?;
                    Ok(Next::Pending)
                }
                next => Ok(next),
            });
            (next, found)
        });
        state.being_read -= 1;
        if state.done {
            return None;
        }
        let sequence = state.next_in_order + state.in_flight.len() as u64;
        let mut task = None;
        (state.partitions[index].is_fetching, state.partitions[index].is_idle) =
            (matches!(next, Ok(Next::Fetching)), false);
        state.note_status_change(index, context);
        match next {
            Ok(Next::Pending | Next::Fetching) => {
                state.partitions[index].reader = Some(reader);
                state.add_discovered(found, index, context);
                match state.partitions[index].is_fetching {
                    true => state.partitions[index].silent = None,
                    false => state.wait_on(&[index], context),
                }
                // Another worker may have consumed a notice of this partition's rows, which came after it was asked.
                if state.polls == polls {
                    state.pending.push(index)
                } else {
                    state.make_ready(index, context)
                }
                return None;
            }
            Ok(Next::Asleep(subscribe)) => {
                state.partitions[index].reader = Some(reader);
                subscribe(state.put_to_sleep(index, context));
                return None;
            }
            Ok(Next::Morsel(morsel)) => {
                (state.partitions[index].reader, state.partitions[index].silent) = (Some(reader), None);
                state.make_ready(index, context);
                state.in_flight.push_back((index, worker, DecodeOutcome::Nothing));
                let worker_home = context.workers.homes[worker];
                let home = context.home_of(morsel.as_ref()).unwrap_or(worker_home);
                state.parked.push_back((home, Task::Decode { input, sequence, morsel, start: None }));
                task = state.unpark(worker, Some(worker_home));
            }
            ended => {
                state.in_flight.push_back((
                    index,
                    worker,
                    ended.err().map_or(DecodeOutcome::End, DecodeOutcome::Failed),
                ));
                (state.first_unread, state.unread) = (index + 1, state.unread - 1);
                state.drain_in_order(context);
            }
        }
        context.sleepers.wake();
        task
    }

    /// Returns the current epoch, if everything that has arrived is in earlier ones.
    pub fn at_rest(&self) -> Option<u64> {
        let state = self.state.lock();
        let is_idle =
            state.ready.is_empty() && state.in_flight.is_empty() && state.being_read == 0 && state.epoch_morsels == 0;
        let is_read_elsewhere = state.partitions.iter().any(|partition| partition.owner > 0 && !partition.has_ended());
        let has_arrival = || state.sleeping.has_woken() || self.context.has_arrival();
        (is_idle && !(is_read_elsewhere || state.done || has_arrival())).then_some(state.epoch)
    }

    /// Returns the least watermark of the partitions that have a clock and have not ended.
    pub fn watermark_nanos(&self) -> Option<i128> {
        let context = &self.context;
        let nanos = |partition: &TrackedPartition| {
            let clock =
                context.scans[partition.input].clock.as_ref().filter(|_| partition.watermark != FINAL_WATERMARK)?;
            Some(
                (partition.watermark != NO_WATERMARK)
                    .then(|| i128::from(partition.watermark) * i128::from(types::tick_nanos(&clock.ty))),
            )
        };
        self.state.lock().partitions.iter().filter_map(nanos).min()?
    }

    /// Stops handing out new tasks if the job has failed in the current epoch or before it.
    pub fn check_failure(&self) {
        self.state.lock().check_failure(&self.context);
    }

    /// Returns the positions that all partitions have been read to.
    pub fn acknowledgements(&self) -> Acknowledgements {
        let partitions = &self.state.lock().partitions;
        Acknowledgements::of(
            partitions
                .iter()
                .map(|partition| (partition.acknowledge.as_ref(), partition.name.clone(), partition.carry.position)),
        )
    }
}

impl SchedulerState {
    /// Gives a worker the first morsel that is parked for a NUMA node, or for any node.
    fn unpark(&mut self, worker: usize, node: Option<usize>) -> Option<Task> {
        let at = self.parked.iter().position(|(home, _)| node.is_none_or(|node| node == *home))?;
        let (_, task) = self.parked.remove(at)?;
        if let Task::Decode { sequence, .. } = task {
            self.in_flight[(sequence - self.next_in_order) as usize].1 = worker;
        }
        self.held[worker] += 1;
        Some(task)
    }

    /// Queues a partition for reading. Unbounded partitions with equal watermarks take turns; others are read in order.
    fn make_ready(&mut self, index: usize, context: &SchedulerContext) {
        let partition = &mut self.partitions[index];
        let source = &context.scans[partition.input].table.source;
        partition.priority = (
            partition.watermark,
            if source.is_unbounded() || partition.kind == PartitionKind::Messages {
                self.next_in_order + self.in_flight.len() as u64 + 1
            } else {
                0
            },
        );
        self.ready.insert((partition.priority, index));
    }

    /// Returns true if a partition should wait for another of its input that is far behind: one whose rows are being
    /// fetched or, under memory pressure, one that another process reads.
    fn is_far_ahead(&self, index: usize, is_under_pressure: bool, context: &SchedulerContext) -> bool {
        let partition = &self.partitions[index];
        let peers = &context.peers;
        let Some(clock) = context.scans[partition.input].clock.as_ref().filter(|clock| !clock.processing) else {
            return false;
        };
        let is_behind = |other: &&TrackedPartition| {
            other.input == partition.input && partition.watermark > other.watermark.saturating_add(clock.drift)
        };
        let mut pending = self.pending.iter().map(|other| &self.partitions[*other]).filter(is_behind);
        let is_busy_elsewhere = |other: &TrackedPartition| {
            other.owner != peers.process && other.kind != PartitionKind::Discovery && other.silent.is_none()
        };
        (partition.kind == PartitionKind::Messages && pending.any(|other| other.is_fetching))
            || (is_under_pressure
                && !peers.is_alone()
                && self.partitions.iter().filter(is_behind).any(is_busy_elsewhere))
    }

    /// Adds the partitions that a discovery partition has found. They start at its watermark, which is their input's.
    fn add_discovered(&mut self, found: Vec<TrackedPartition>, discovery: usize, context: &SchedulerContext) {
        let TrackedPartition { input, carry: Carry { greatest, .. }, .. } = self.partitions[discovery];
        let mut assignments = vec![];
        if found.is_empty() {
            return;
        }
        let first_number = self
            .partitions
            .iter()
            .filter(|partition| partition.input == input)
            .map(|partition| partition.number + 1)
            .max();
        let is_spent = |partition: &TrackedPartition| {
            partition.input == input && partition.kind == PartitionKind::Transient && partition.has_ended()
        };
        let mut spent =
            Vec::from_iter((0..self.partitions.len()).filter(|index| is_spent(&self.partitions[*index]))).into_iter();
        for (mut partition, number) in found.into_iter().zip(first_number.unwrap_or(0)..) {
            partition.number = number;
            if let Some(clock) = &context.scans[input].clock {
                partition.raise(greatest, clock.delay);
            }
            let index = spent.next().unwrap_or(self.partitions.len());
            partition.assign(index.saturating_sub(1), context.scans[input].is_shared, context.peers.processes);
            assignments.push((index, Assignment::of(&partition)));
            self.add(index, partition, context);
        }
        context.peers.announce(&SchedulerMessage::Assign(assignments));
    }

    /// Adds a partition at the end of the list, or in place of a transient partition that has ended.
    fn add(&mut self, index: usize, partition: TrackedPartition, context: &SchedulerContext) {
        let has_reader = partition.reader.is_some();
        self.unread += usize::from(self.partitions.get(index).is_none_or(TrackedPartition::has_ended));
        self.partitions.splice(index..self.partitions.len().min(index + 1), [partition]);
        if has_reader {
            self.make_ready(index, context);
        }
    }

    /// Abandons the job, and returns true, if the current epoch has failed. A follower may learn of a failure before it
    /// learns that the earlier epochs have ended, and must finish those.
    fn check_failure(&mut self, context: &SchedulerContext) -> bool {
        let has_failed_by = context.results.has_failed_by(self.epoch);
        if has_failed_by {
            self.abandon();
        }
        has_failed_by
    }

    fn abandon(&mut self) {
        self.in_flight.clear();
        self.parked.clear();
        (self.stopping, self.done) = (true, true);
    }
}
