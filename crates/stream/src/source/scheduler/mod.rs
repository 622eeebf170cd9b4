//! Hands a job's morsels to whichever worker asks.
//!
//! Morsels are numbered as they are read. Workers decode them at the same time, and *post* the results, which
//! [`epochs`] puts back in order.
//!
//! A morsel whose rows are in another node's memory is *parked* for that node's workers. One of
//! another node takes it only if it has nothing else to do.

mod cluster;
mod epochs;
mod idleness;
mod sleep;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tailrace_common::{Error, Result, types};
use tailrace_exec::panics::catch_panic;
use tailrace_plan::source::{Morsel, Next, PartitionKind};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use self::cluster::Sharing;
pub use self::cluster::{Seal, Standing};
use self::sleep::Sleeping;
use crate::exchange::peers::{Allotted, Word};
use crate::execution::Execution;
use crate::operators::Reached;
use crate::source::morsel::{Prepared, Ticket};
use crate::source::partition::{Part, Receipts};

/// The morsels that a worker may hold while it waits for their carries.
const MOST_HELD: usize = 3;
/// How often a partition that had nothing is asked again.
pub const POLL_TIME: Duration = Duration::from_millis(20);

/// What a worker should do next.
pub enum Task {
    /// Decode a morsel from a start, if that is known, and post it.
    Decode { input: usize, sequence: u64, morsel: Box<dyn Morsel>, start: Option<u64> },
    /// Run the pipelines on a morsel.
    Process(Ticket, Box<Prepared>),
    /// End an epoch, with how far each input has come, and the first place in it that has not been read.
    Seal(u64, Arc<[(Reached, i64)]>),
    /// Yield until woken, or for [`POLL_TIME`] if `polling`.
    Wait { polling: bool },
    /// Nothing more will come.
    Done,
}

enum Posted {
    Nothing,
    Morsel(Box<dyn Morsel>, Result<Box<Prepared>>),
    End,
    Failed(Error),
}

struct State {
    parts: Vec<Part>,
    /// Partitions to read, by least watermark, and those that had nothing.
    ready: BTreeSet<((i64, u64), usize)>,
    pending: Vec<usize>,
    /// Those that are not asked again until they say so.
    sleeping: Sleeping,
    /// When the pending ones were last made ready, and how often they have been.
    polled: Instant,
    polls: u64,
    /// When a partition that holds the results back was last searched for.
    searched: Instant,
    /// The first partition that has not given its last morsel, and how many have not.
    first_unread: usize,
    unread: usize,
    being_read: usize,
    /// The morsels from number `settled` on: their partition, their worker and their result.
    unsettled: VecDeque<(usize, usize, Posted)>,
    settled: u64,
    /// When the last of those before them was settled. The system's clock may go back.
    read_at: i64,
    queues: Vec<VecDeque<Task>>,
    held: Vec<usize>,
    /// Decoding tasks, each with its node.
    parked: VecDeque<(usize, Task)>,
    epoch: u64,
    epoch_morsels: usize,
    epoch_began: Instant,
    /// Whether anything has been read since the last cut, and whether the next seal is to be one.
    has_moved: bool,
    wants_cut: bool,
    stopping: bool,
    done: bool,
    sharing: Sharing,
}

pub struct Feed {
    state: Mutex<State>,
    /// Whether partitions must be read one after the other, because rows come out in input order.
    one_by_one: bool,
}

impl Feed {
    /// With `starts_at_once`, the first epoch ends even if no row has come.
    pub fn new(parts: Vec<Part>, workers: usize, one_by_one: bool, starts_at_once: bool) -> Feed {
        let unread = || parts.iter().enumerate().filter(|(_, part)| !part.has_ended());
        let state = State {
            ready: unread().filter(|(_, part)| part.reader.is_some()).map(|(index, part)| (part.work, index)).collect(),
            pending: vec![],
            sleeping: Sleeping::default(),
            polled: Instant::now(),
            polls: 0,
            searched: Instant::now(),
            first_unread: unread().next().map_or(parts.len(), |(index, _)| index),
            unread: unread().count(),
            being_read: 0,
            parts,
            unsettled: VecDeque::new(),
            settled: 0,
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
            sharing: Sharing::default(),
        };
        Feed { state: Mutex::new(state), one_by_one }
    }

    pub fn next(&self, worker: usize, execution: &Execution) -> Task {
        let mut state = self.state.lock();
        loop {
            if let Some(task) = state.queues[worker].pop_front() {
                state.held[worker] -= usize::from(matches!(task, Task::Process(..)));
                return task;
            }
            if state.done {
                return Task::Done;
            }
            if state.heed_failure(execution) || state.heed_urge(execution) {
                continue;
            }
            if !state.pending.is_empty() && (execution.take_arrival() || state.polled.elapsed() >= POLL_TIME) {
                (state.polled, state.polls) = (Instant::now(), state.polls + 1);
                std::mem::take(&mut state.pending).into_iter().for_each(|part| state.make_ready(part, execution));
            }
            state.tend_sleeping(execution);
            if let Some(task) = state.unpark(worker, Some(execution.options.homes[worker])) {
                return task;
            }
            let has_room = state.held[worker] < MOST_HELD && state.parked.len() < 2 * state.queues.len();
            let is_under_pressure = execution.options.budget.is_under_pressure();
            // A follower's epoch goes on until the leader has ended it.
            let is_overdue = execution.crew.follows() && state.epoch_morsels >= 2 * state.epoch_size(is_under_pressure);
            let may_read = !(state.stopping || is_overdue)
                && has_room
                && execution.outbox.has_room_for(state.epoch, is_under_pressure);
            let next = match state.ready.first() {
                _ if self.one_by_one => state.parts.get(state.first_unread).map(|part| (part.work, state.first_unread)),
                first => first.copied().filter(|(_, index)| !state.is_far_ahead(*index, is_under_pressure, execution)),
            };
            if let Some(key) = next.filter(|key| may_read && state.ready.remove(key)) {
                if let Some(task) = self.read(&mut state, key.1, worker, execution) {
                    return task;
                }
                continue;
            }
            if let Some(task) = state.unpark(worker, None) {
                return task;
            }
            if state.unsettled.is_empty() && state.being_read == 0 && state.rest(execution) {
                continue;
            }
            state.send_news(execution);
            let is_polled = |part: &usize| {
                let reader = &execution.readers[state.parts[*part].input];
                !reader.table.source.is_pushed() || reader.has_timer()
            };
            return Task::Wait { polling: state.sleeping.has_timer() || state.pending.iter().any(is_polled) };
        }
    }

    /// Takes a partition's next morsel. That may read a file, so the lock is let go meanwhile.
    fn read(&self, state: &mut MutexGuard<State>, index: usize, worker: usize, execution: &Execution) -> Option<Task> {
        let (mut reader, polls) = (state.parts[index].reader.take()?, state.polls);
        state.being_read += 1;
        let (input, is_durable) =
            (state.parts[index].input, execution.readers[state.parts[index].input].request.is_durable);
        let (next, found) = MutexGuard::unlocked(state, || {
            let mut found = vec![];
            let next = catch_panic(|| match reader.next()? {
                Next::Found(readers) => {
                    execution.readers[input].refuse_input_order()?;
                    found = readers.into_iter().map(|own| Part::new(input, own, is_durable)).collect::<Result<_>>()?;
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
        let (sequence, mut task) = (state.settled + state.unsettled.len() as u64, None);
        (state.parts[index].is_fetching, state.parts[index].is_idle) = (matches!(next, Ok(Next::Fetching)), false);
        state.note_news(index, execution);
        match next {
            Ok(Next::Pending | Next::Fetching) => {
                state.parts[index].reader = Some(reader);
                state.admit(found, index, execution);
                match state.parts[index].is_fetching {
                    true => state.parts[index].silent = None,
                    false => state.wait_on(&[index], execution),
                }
                // Another worker may have heeded an arrival meanwhile that was this partition's, and came after it looked.
                if state.polls == polls {
                    state.pending.push(index)
                } else {
                    state.make_ready(index, execution)
                }
                return None;
            }
            Ok(Next::Asleep(subscribe)) => {
                state.parts[index].reader = Some(reader);
                subscribe(state.put_to_sleep(index, execution));
                return None;
            }
            Ok(Next::Morsel(morsel)) => {
                (state.parts[index].reader, state.parts[index].silent) = (Some(reader), None);
                state.make_ready(index, execution);
                state.unsettled.push_back((index, worker, Posted::Nothing));
                let own = execution.options.homes[worker];
                let home = execution.home_of(morsel.as_ref()).unwrap_or(own);
                state.parked.push_back((home, Task::Decode { input, sequence, morsel, start: None }));
                task = state.unpark(worker, Some(own));
            }
            ended => {
                state.unsettled.push_back((index, worker, ended.err().map_or(Posted::End, Posted::Failed)));
                (state.first_unread, state.unread) = (index + 1, state.unread - 1);
                state.settle(execution);
            }
        }
        execution.sleepers.wake();
        task
    }

    /// The next epoch, if all that has come is in earlier ones.
    pub fn at_rest(&self, has_arrival: impl Fn() -> bool) -> Option<u64> {
        let state = self.state.lock();
        let is_idle =
            state.ready.is_empty() && state.unsettled.is_empty() && state.being_read == 0 && state.epoch_morsels == 0;
        let is_read_elsewhere = state.parts.iter().any(|part| part.owner > 0 && !part.has_ended());
        (is_idle && !(is_read_elsewhere || state.done || state.sleeping.has_woken() || has_arrival()))
            .then_some(state.epoch)
    }

    pub fn watermark_nanos(&self, execution: &Execution) -> Option<i128> {
        let nanos = |part: &Part| {
            let clock = execution.readers[part.input].clock.as_ref().filter(|_| part.watermark != FINAL_WATERMARK)?;
            Some(
                (part.watermark != NO_WATERMARK)
                    .then(|| i128::from(part.watermark) * i128::from(types::tick_nanos(&clock.ty))),
            )
        };
        self.state.lock().parts.iter().filter_map(nanos).min()?
    }

    /// Gives out nothing but what is already queued, if the job has failed in this epoch or before it.
    pub fn heed_failure(&self, execution: &Execution) {
        self.state.lock().heed_failure(execution);
    }

    pub fn receipts(&self) -> Receipts {
        let parts = &self.state.lock().parts;
        Receipts::of(parts.iter().map(|part| (part.acknowledge.as_ref(), part.name.clone(), part.carry.position)))
    }
}

impl State {
    /// Gives a worker the first morsel that is parked for a node, or for any.
    fn unpark(&mut self, worker: usize, node: Option<usize>) -> Option<Task> {
        let at = self.parked.iter().position(|(home, _)| node.is_none_or(|node| node == *home))?;
        let (_, task) = self.parked.remove(at)?;
        if let Task::Decode { sequence, .. } = task {
            self.unsettled[(sequence - self.settled) as usize].1 = worker;
        }
        self.held[worker] += 1;
        Some(task)
    }

    /// Partitions that never end take turns among equals; the others are read in order.
    fn make_ready(&mut self, index: usize, execution: &Execution) {
        let part = &mut self.parts[index];
        let source = &execution.readers[part.input].table.source;
        part.work = (
            part.watermark,
            if source.is_unbounded() || part.kind == PartitionKind::Messages {
                self.settled + self.unsettled.len() as u64 + 1
            } else {
                0
            },
        );
        self.ready.insert((part.work, index));
    }

    /// Whether a partition should wait for another of its input: one whose rows are on their way, or if memory is tight,
    /// one that another process reads.
    fn is_far_ahead(&self, index: usize, is_under_pressure: bool, execution: &Execution) -> bool {
        let (part, crew) = (&self.parts[index], &execution.crew);
        let Some(clock) = execution.readers[part.input].clock.as_ref().filter(|clock| !clock.processing) else {
            return false;
        };
        let is_behind =
            |other: &&Part| other.input == part.input && part.watermark > other.watermark.saturating_add(clock.drift);
        let mut pending = self.pending.iter().map(|other| &self.parts[*other]).filter(is_behind);
        let is_busy_elsewhere = |other: &Part| {
            other.owner != crew.process && other.kind != PartitionKind::Discovery && other.silent.is_none()
        };
        (part.kind == PartitionKind::Messages && pending.any(|other| other.is_fetching))
            || (is_under_pressure && !crew.is_alone() && self.parts.iter().filter(is_behind).any(is_busy_elsewhere))
    }

    /// Takes the partitions that a scout has found. They start at its watermark, which is their input's.
    fn admit(&mut self, found: Vec<Part>, scout: usize, execution: &Execution) {
        let (input, greatest, mut allotted) = (self.parts[scout].input, self.parts[scout].carry.greatest, vec![]);
        if found.is_empty() {
            return;
        }
        let first_number = self.parts.iter().filter(|part| part.input == input).map(|part| part.number + 1).max();
        let is_spent = |part: &Part| part.input == input && part.kind == PartitionKind::Transient && part.has_ended();
        let mut spent = Vec::from_iter((0..self.parts.len()).filter(|index| is_spent(&self.parts[*index]))).into_iter();
        for (mut part, number) in found.into_iter().zip(first_number.unwrap_or(0)..) {
            part.number = number;
            execution.readers[input].clock.iter().for_each(|clock| _ = part.raise(greatest, clock.delay));
            let index = spent.next().unwrap_or(self.parts.len());
            part.allot(index.saturating_sub(1), &execution.readers[input], &execution.crew);
            allotted.push((index, Allotted::of(&part)));
            self.add(index, part, execution);
        }
        execution.crew.tell(&Word::Adopt(allotted));
    }

    /// At the end, or in the place of a transient partition that has ended.
    fn add(&mut self, index: usize, part: Part, execution: &Execution) {
        let has_reader = part.reader.is_some();
        self.unread += usize::from(self.parts.get(index).is_none_or(Part::has_ended));
        self.parts.splice(index..self.parts.len().min(index + 1), [part]);
        if has_reader {
            self.make_ready(index, execution);
        }
    }

    /// A follower may hear of a failure before it has heard that the epochs before that have ended.
    fn heed_failure(&mut self, execution: &Execution) -> bool {
        let is_spoilt = execution.outbox.is_spoilt(self.epoch);
        if is_spoilt {
            self.abandon();
        }
        is_spoilt
    }

    fn abandon(&mut self) {
        self.unsettled.clear();
        self.parked.clear();
        (self.stopping, self.done) = (true, true);
    }
}
