//! Hands a job's morsels to whichever worker asks, and cuts them into epochs.
//!
//! Morsels are numbered as they are read. Workers decode them at the same time, and *post* the
//! results. Posted morsels are *settled* strictly in order: each gets its partition's carry, joins
//! the current epoch, and is queued for the worker that decoded it. When an epoch is sealed, its
//! watermarks are queued for every worker. Each queue is thus in order, and a worker finishes an
//! epoch without waiting for any other to.
//!
//! A morsel whose rows are in another node's memory is *parked* for that node's workers. One of
//! another node takes it only if it has nothing else to do.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tailrace_plan::source::{Morsel, Next, Partition};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};
use tailrace_plan::{Error, Result, types};

use crate::clock::{now, watermark};
use crate::execution::{Execution, guarded};
use crate::morsel::{Carry, Places, Prepared, Ticket};
use crate::operator::Reached;

/// The morsels that a worker may hold while it waits for their carries.
const MOST_HELD: usize = 3;
/// Under load, an epoch ends after this many morsels for each worker, or after this long. While
/// memory is tight, it ends after one for each.
const EPOCH_MORSELS: usize = 4;
const EPOCH_TIME: Duration = Duration::from_millis(20);
/// How often a partition that had nothing is asked again.
pub const POLL_TIME: Duration = Duration::from_millis(20);
/// How long a silent partition holds results back before the user is told.
const PATIENCE: Duration = Duration::from_secs(10);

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

struct Part {
    input: usize,
    name: Arc<str>,
    /// Absent while a worker reads from it, and after its end.
    reader: Option<Box<dyn Partition>>,
    endless: bool,
    carry: Carry,
    /// The place of its first row.
    first_place: i64,
    /// The watermark after its settled morsels.
    watermark: i64,
    /// Its key in `ready`.
    turn: (i64, u64),
    /// When it was first found to have nothing, and when last.
    silent: Option<(Instant, Instant)>,
    reported: bool,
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
    polled: Instant,
    /// The first partition that has not given its last morsel, and how many have not.
    first_unread: usize,
    unread: usize,
    being_read: usize,
    /// The morsels from number `settled` on: their partition, their worker and their result.
    unsettled: VecDeque<(usize, usize, Posted)>,
    settled: u64,
    queues: Vec<VecDeque<Task>>,
    held: Vec<usize>,
    /// Decoding tasks, each with its node.
    parked: VecDeque<(usize, Task)>,
    epoch: u64,
    epoch_morsels: usize,
    epoch_began: Instant,
    stopping: bool,
    done: bool,
}

pub struct Feed {
    state: Mutex<State>,
    /// Whether partitions must be read one after the other, because rows come out in input order.
    one_by_one: bool,
}

impl Feed {
    /// For partitions with their input's number and whether they never end, each at its carry.
    /// With `starts_at_once`, the first epoch ends even if no row has come.
    pub fn new(
        partitions: Vec<(usize, bool, Box<dyn Partition>, Carry)>,
        places: Places,
        workers: usize,
        one_by_one: bool,
        starts_at_once: bool,
    ) -> Feed {
        let mut number = (usize::MAX, 0);
        let part = |(input, endless, reader, carry): (_, _, Box<dyn Partition>, _)| {
            number = (input, if number.0 == input { number.1 + 1 } else { 0 });
            let (name, turn) = (reader.name().into(), (NO_WATERMARK, 0));
            Part {
                input,
                name,
                reader: Some(reader),
                endless,
                carry,
                first_place: places.of_partition(number.1),
                watermark: NO_WATERMARK,
                turn,
                silent: None,
                reported: false,
            }
        };
        let parts: Vec<Part> = partitions.into_iter().map(part).collect();
        let state = State {
            ready: parts.iter().enumerate().map(|(index, part)| (part.turn, index)).collect(),
            pending: vec![],
            polled: Instant::now(),
            first_unread: 0,
            unread: parts.len(),
            being_read: 0,
            parts,
            unsettled: VecDeque::new(),
            settled: 0,
            queues: (0..workers).map(|_| VecDeque::new()).collect(),
            held: vec![0; workers],
            parked: VecDeque::new(),
            epoch: 0,
            epoch_morsels: starts_at_once.into(),
            epoch_began: Instant::now(),
            stopping: false,
            done: false,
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
            if !state.pending.is_empty() && (execution.take_arrival() || state.polled.elapsed() >= POLL_TIME) {
                state.polled = Instant::now();
                std::mem::take(&mut state.pending).into_iter().for_each(|part| state.make_ready(part));
            }
            if let Some(task) = state.unpark(worker, Some(execution.options.homes[worker])) {
                return task;
            }
            let has_room = state.held[worker] < MOST_HELD && state.parked.len() < 2 * state.queues.len();
            let is_tight = execution.options.budget.is_tight();
            let may_read = !state.stopping && has_room && execution.outbox.has_room_for(state.epoch, is_tight);
            let next = match state.ready.first() {
                _ if self.one_by_one => state.parts.get(state.first_unread).map(|part| (part.turn, state.first_unread)),
                first => first.copied(),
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
            let idle = state.unsettled.is_empty() && state.being_read == 0;
            let last = state.stopping || state.unread == 0;
            if !(idle && (state.epoch_morsels > 0 || last)) {
                let is_polled = |part: &usize| {
                    let reader = &execution.readers[state.parts[*part].input];
                    !reader.table.source.is_pushed() || reader.has_timer()
                };
                return Task::Wait { polling: state.pending.iter().any(is_polled) };
            }
            state.done = last;
            state.seal(execution);
        }
    }

    /// Takes a partition's next morsel. That may read a file, so the lock is let go meanwhile.
    fn read(&self, state: &mut MutexGuard<State>, index: usize, worker: usize, execution: &Execution) -> Option<Task> {
        let mut reader = state.parts[index].reader.take()?;
        state.being_read += 1;
        let next = MutexGuard::unlocked(state, || guarded(|| reader.next()));
        state.being_read -= 1;
        if state.done {
            return None;
        }
        let (input, sequence) = (state.parts[index].input, state.settled + state.unsettled.len() as u64);
        let mut task = None;
        match next {
            Ok(Next::Pending) => {
                state.parts[index].reader = Some(reader);
                state.wait_on(index, execution);
                state.pending.push(index);
                return None;
            }
            Ok(Next::Morsel(morsel)) => {
                (state.parts[index].reader, state.parts[index].silent) = (Some(reader), None);
                state.make_ready(index);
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

    /// Takes the result of a [`Task::Decode`].
    pub fn post(&self, sequence: u64, morsel: Box<dyn Morsel>, prepared: Result<Prepared>, execution: &Execution) {
        let mut state = self.state.lock();
        let index = (sequence - state.settled) as usize;
        if let Some((.., posted)) = state.unsettled.get_mut(index) {
            *posted = Posted::Morsel(morsel, prepared.map(Box::new));
            state.settle(execution);
            execution.sleepers.wake();
        }
    }

    /// The next epoch, if all that has come is in earlier ones.
    pub fn at_rest(&self, has_arrival: impl Fn() -> bool) -> Option<u64> {
        let state = self.state.lock();
        let is_idle =
            state.ready.is_empty() && state.unsettled.is_empty() && state.being_read == 0 && state.epoch_morsels == 0;
        (is_idle && !state.done && !has_arrival()).then_some(state.epoch)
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

    /// Reads no more. What has been read is processed, and no window closes for the stop.
    pub fn stop(&self) {
        self.state.lock().stopping = true;
    }

    /// Gives out nothing but what is already queued.
    pub fn abandon(&self) {
        self.state.lock().abandon();
    }

    /// Each partition's carry. After the last task, that is where a later run carries on.
    pub fn carries(&self) -> Vec<Carry> {
        self.state.lock().parts.iter().map(|part| part.carry.clone()).collect()
    }

    /// A partition, not named before, that has long been silent while another is ahead of it.
    pub fn laggard(&self, execution: &Execution) -> Option<Arc<str>> {
        let parts = &mut self.state.lock().parts;
        let timed =
            |part: &&mut Part| execution.readers[part.input].clock.is_some() && part.watermark != FINAL_WATERMARK;
        let ahead = parts.iter_mut().filter(timed).map(|part| part.watermark).max()?;
        let part = parts.iter_mut().filter(timed).min_by_key(|part| part.watermark)?;
        let holds_back = part.watermark < ahead && part.silent.is_some_and(|(since, _)| since.elapsed() > PATIENCE);
        (holds_back && !std::mem::replace(&mut part.reported, true)).then(|| part.name.clone())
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
    fn make_ready(&mut self, index: usize) {
        let part = &mut self.parts[index];
        part.turn = (part.watermark, if part.endless { self.settled + self.unsettled.len() as u64 + 1 } else { 0 });
        self.ready.insert((part.turn, index));
    }

    /// Notes that a partition has nothing. By processing time, or once it is idle, its watermark moves on all the same.
    fn wait_on(&mut self, index: usize, execution: &Execution) {
        let (since, asked) = *self.parts[index].silent.get_or_insert_with(|| (Instant::now(), Instant::now()));
        self.parts[index].silent = Some((since, Instant::now()));
        let Some(clock) = &execution.readers[self.parts[index].input].clock else { return };
        let is_idle = |part: &Part| {
            let timeout = execution.readers[part.input].idle_timeout;
            part.silent.zip(timeout).is_some_and(|((since, asked), timeout)| asked - since >= timeout)
        };
        let greatest = if clock.processing {
            now()
        } else if is_idle(&self.parts[index]) && self.unsettled.iter().all(|(part, ..)| *part != index) {
            // It keeps up with the slowest partition that is not idle. If there is none, the clock moves them all.
            let tick_nanos = i128::from(types::tick_nanos(&clock.ty));
            let in_ticks = |part: &Part| {
                let own = execution.readers[part.input].clock.as_ref().filter(|own| !own.processing)?;
                let ticks = i128::from(watermark(part.carry.greatest, own.delay))
                    * i128::from(types::tick_nanos(&own.ty))
                    / tick_nanos;
                Some(if part.carry.greatest == NO_WATERMARK {
                    NO_WATERMARK
                } else {
                    ticks.clamp(i64::MIN.into(), i64::MAX.into()) as i64
                })
            };
            let active = self.parts.iter().filter(|part| !is_idle(part) && part.watermark != FINAL_WATERMARK);
            let own = self.parts[index].watermark;
            let moved = if own == NO_WATERMARK {
                own
            } else {
                own.saturating_add((asked.elapsed().as_nanos() as i128 / tick_nanos) as i64)
            };
            match active
                .filter_map(in_ticks)
                .min()
                .unwrap_or_else(|| self.parts.iter().filter_map(in_ticks).fold(moved, i64::max))
            {
                NO_WATERMARK => return,
                watermark => watermark.saturating_add(clock.delay),
            }
        } else {
            return;
        };
        let part = &mut self.parts[index];
        if greatest > part.carry.greatest {
            (part.carry.greatest, part.carry.greatest_line, part.watermark) =
                (greatest, 0, watermark(greatest, clock.delay));
            self.epoch_morsels = self.epoch_morsels.max(1);
        }
    }

    fn settle(&mut self, execution: &Execution) {
        while let Some((index, worker, posted)) =
            self.unsettled.pop_front_if(|(.., posted)| !matches!(posted, Posted::Nothing))
        {
            let (part, sequence) = (&mut self.parts[index], self.settled);
            let (input, reader) = (part.input, &execution.readers[part.input]);
            let outcome = match posted {
                Posted::Morsel(morsel, Ok(prepared))
                    if prepared.decoded.guessed && prepared.decoded.span.start != part.carry.position =>
                {
                    self.queues[worker].push_back(Task::Decode {
                        input,
                        sequence,
                        morsel,
                        start: Some(part.carry.position),
                    });
                    return self.unsettled.push_front((index, worker, Posted::Nothing));
                }
                Posted::Morsel(_, Ok(mut prepared)) => {
                    let ticket = Ticket {
                        input,
                        partition: part.name.clone(),
                        sequence,
                        epoch: self.epoch,
                        carry: part.carry.clone(),
                        place: part.first_place + part.carry.rows,
                    };
                    let advanced = prepared.advance(&mut part.carry, reader, execution.simd);
                    part.watermark =
                        reader.clock.as_ref().map_or(NO_WATERMARK, |clock| watermark(part.carry.greatest, clock.delay));
                    advanced.map(|()| self.queues[worker].push_back(Task::Process(ticket, prepared)))
                }
                Posted::Morsel(_, Err(error)) | Posted::Failed(error) => Err(error),
                _ => {
                    part.watermark = FINAL_WATERMARK;
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                execution.outbox.fail((self.epoch, sequence as i64), error.at(&*part.name));
                return self.abandon();
            }
            if self.ready.remove(&(part.turn, index)) {
                self.make_ready(index);
            }
            if self.epoch_morsels == 0 {
                self.epoch_began = Instant::now();
            }
            (self.settled, self.epoch_morsels) = (self.settled + 1, self.epoch_morsels + 1);
            let each = if execution.options.budget.is_tight() { 1 } else { EPOCH_MORSELS };
            if self.epoch_morsels >= each * self.queues.len() || self.epoch_began.elapsed() >= EPOCH_TIME {
                self.seal(execution);
            }
        }
    }

    fn seal(&mut self, execution: &Execution) {
        let mut inputs = vec![(Reached::ANY, i64::MAX); execution.readers.len()];
        for part in &self.parts {
            let (reached, place) = &mut inputs[part.input];
            *reached = reached.and(Reached { watermark: part.watermark, latest: part.carry.greatest });
            *place = if part.watermark == FINAL_WATERMARK {
                *place
            } else {
                (part.first_place + part.carry.rows).min(*place)
            };
        }
        let inputs: Arc<[_]> = inputs.into();
        self.queues.iter_mut().for_each(|queue| queue.push_back(Task::Seal(self.epoch, inputs.clone())));
        if execution.options.suspend_after == Some(self.epoch) {
            self.abandon();
        }
        (self.epoch, self.epoch_morsels) = (self.epoch + 1, 0);
        execution.sleepers.wake();
    }

    fn abandon(&mut self) {
        self.unsettled.clear();
        self.parked.clear();
        (self.stopping, self.done) = (true, true);
    }
}
