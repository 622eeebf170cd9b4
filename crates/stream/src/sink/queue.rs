//! The result queue, where workers leave results and the reader takes them in order.
//!
//! Each pipeline that ends in an output has a *lane* on each worker. Rows enter a lane in the order of their
//! [`Position`]. A lane's *frontier* is a position that none of its later rows will be before, so all rows up to the
//! least frontier can be merged. A *barrier* after an epoch holds back all later rows until the reader has had all
//! earlier ones. The queue is bounded, which is the back pressure on windows and on inputs.
//!
//! A follower's queue passes everything on to the leader's, and counts it until it hears that the reader has taken it.
//! The exception is a lane that is [delegated](super::delegation): the follower has a reader of its own for that, and
//! passes on only its frontier.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;

use arrow::array::RecordBatch;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tailrace_common::wire::{Blob, Wire};
use tailrace_common::{Error, Result};

use super::batch::ResultBatch;
use super::counters::Counters;
use crate::exchange::peers::{Failure, JobMessage, Peers, Topic};
use crate::progress::{FIRST_POSITION, Position};
use crate::wake::Sleepers;

/// The most epochs that may be in flight: normally, and under memory pressure.
const MAX_EPOCHS: [u64; 2] = [4, 2];
/// Inputs pause while this many bytes wait for the reader. An operator pauses while its lane has `MAX_LANE_BYTES`.
const MAX_BYTES: usize = 32 << 20;
const MAX_LANE_BYTES: usize = 4 << 20;

const END: Position = (u64::MAX, i64::MAX);

/// What the result queues of a job's processes tell each other.
#[derive(Serialize, Deserialize)]
pub enum QueueMessage {
    /// From a follower: rows for a lane.
    Rows { lane: usize, epoch: u64, sequence_numbers: Vec<i64>, batch: Wire<RecordBatch>, bytes: usize },
    /// From a follower: the arguments of [`ResultQueue::advance`].
    Advance { lane: usize, epoch: Option<u64> },
    /// From a follower: lines for an input's `rejects` file.
    Rejects { epoch: u64, input: usize, lines: Blob },
    /// From the leader: the bytes that the reader has taken from each lane or, with no lane, of rejects.
    Freed(Vec<(Option<usize>, usize)>),
}

impl JobMessage for QueueMessage {
    const TOPIC: Topic = Topic::Results;
}

/// Which process reads the rows of a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadBy {
    ThisProcess,
    /// This process is a follower, which sends the rows to the leader.
    Leader,
    /// This process is the leader, which never gets the rows.
    Follower,
}

/// The rows of one pipeline on one worker.
struct Lane {
    output: usize,
    process: usize,
    read_by: ReadBy,
    results: VecDeque<ResultBatch>,
    /// How many rows of the first batch have been taken.
    taken: usize,
    bytes: usize,
    frontier: Position,
}

struct QueueState {
    lanes: Vec<Lane>,
    /// For each output, the epoch of which the reader has had only a part.
    open_epochs: Vec<Option<u64>>,
    /// Lines for `rejects` files, each with its epoch, its input and the process that it came from.
    rejects: VecDeque<(u64, usize, usize, Vec<u8>)>,
    barrier: Option<u64>,
    failure: Option<(Position, Error)>,
    /// How many times a lane's frontier has been advanced.
    advances: u64,
}

/// What the reader has taken: the process that sent it, its lane unless it was rejects, and its bytes.
type Freed = (usize, Option<usize>, usize);

/// What the reader gets.
pub enum Delivery {
    /// Rows for an output, by lane, and whether they are the last of their epoch.
    Rows(usize, Vec<Vec<ResultBatch>>, bool),
    /// JSON lines for an input's `rejects` file.
    Rejects(usize, Vec<u8>),
    /// Everything before a barrier has been delivered.
    Barrier,
    /// Nothing came in time.
    Nothing,
    /// Every lane has ended.
    End,
}

/// The results of one job in one process.
pub struct ResultQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
    advanced: Condvar,
    sleepers: Arc<Sleepers>,
    counters: Arc<Counters>,
    peers: Arc<Peers>,
    bytes: AtomicUsize,
    slowest_epoch: AtomicU64,
    failed_epoch: AtomicU64,
    is_held: AtomicBool,
}

impl ResultQueue {
    /// Returns a queue with a lane for each of `lane_outputs`. Each run of `threads` lanes belongs to one process.
    pub fn new(
        lane_outputs: impl Iterator<Item = usize>,
        outputs: usize,
        threads: usize,
        sleepers: Arc<Sleepers>,
        counters: Arc<Counters>,
        peers: Arc<Peers>,
    ) -> ResultQueue {
        let read_by = if peers.is_follower() { ReadBy::Leader } else { ReadBy::ThisProcess };
        let lanes = lane_outputs.enumerate().map(|(lane, output)| {
            let process = lane / threads % peers.processes;
            let frontier = if peers.is_follower() && process != peers.process { END } else { FIRST_POSITION };
            Lane { output, process, read_by, results: VecDeque::new(), taken: 0, bytes: 0, frontier }
        });
        let state = QueueState {
            lanes: lanes.collect(),
            open_epochs: vec![None; outputs],
            rejects: VecDeque::new(),
            barrier: None,
            failure: None,
            advances: 0,
        };
        let bytes = 0.into();
        let slowest_epoch = 0.into();
        let failed_epoch = u64::MAX.into();
        ResultQueue {
            state: Mutex::new(state),
            changed: Condvar::new(),
            advanced: Condvar::new(),
            sleepers,
            counters,
            peers,
            bytes,
            slowest_epoch,
            failed_epoch,
            is_held: AtomicBool::new(false),
        }
    }

    /// While the queue is held it has no room, so that this process makes no results.
    pub fn set_held(&self, is_held: bool) {
        self.is_held.store(is_held, SeqCst);
        self.sleepers.wake();
    }

    /// Records that a follower reads its own lanes of some outputs. Those lanes must have had no rows.
    pub fn delegate(&self, process: usize, outputs: &[usize]) {
        let read_by = if process == self.peers.process { ReadBy::ThisProcess } else { ReadBy::Follower };
        let mut state = self.state.lock();
        for lane in state.lanes.iter_mut().filter(|lane| lane.process == process && outputs.contains(&lane.output)) {
            lane.read_by = read_by;
        }
    }

    /// Returns true if inputs may be read for an epoch.
    pub fn has_room_for(&self, epoch: u64, is_under_pressure: bool) -> bool {
        !self.is_held.load(SeqCst) && self.bytes.load(SeqCst) < MAX_BYTES && self.may_begin(epoch, is_under_pressure)
    }

    /// Returns true if few enough of the epochs before `epoch` are still in flight.
    pub fn may_begin(&self, epoch: u64, is_under_pressure: bool) -> bool {
        epoch < self.slowest_epoch.load(SeqCst).saturating_add(MAX_EPOCHS[usize::from(is_under_pressure)])
    }

    pub fn slowest_epoch(&self) -> u64 {
        self.slowest_epoch.load(SeqCst)
    }

    pub fn has_results(&self) -> bool {
        self.state.lock().has_results()
    }

    pub fn advances(&self) -> u64 {
        self.state.lock().advances
    }

    /// Waits until a frontier has been advanced since [`ResultQueue::advances`] returned `advances`, or for
    /// `longest_wait`.
    pub fn wait_for_advance(&self, advances: u64, longest_wait: std::time::Duration) {
        self.advanced.wait_while_for(&mut self.state.lock(), |state| state.advances == advances, longest_wait);
    }

    pub fn has_room_in(&self, lane: usize) -> bool {
        !self.is_held.load(SeqCst) && self.state.lock().lanes[lane].bytes < MAX_LANE_BYTES
    }

    /// Returns true if an epoch lacks rows, because the job failed or was cancelled in it or before it.
    pub fn has_failed_by(&self, epoch: u64) -> bool {
        epoch >= self.failed_epoch.load(SeqCst)
    }

    pub fn failure(&self) -> Option<(Position, Error)> {
        self.state.lock().failure.clone()
    }

    pub fn push(&self, lane: usize, result: ResultBatch) {
        let mut state = self.state.lock();
        self.bytes.fetch_add(result.bytes, SeqCst);
        state.lanes[lane].bytes += result.bytes;
        if state.lanes[lane].read_by == ReadBy::Leader {
            drop(state);
            let ResultBatch { epoch, sequence_numbers, batch, bytes } = result;
            let sequence_numbers = sequence_numbers.to_vec();
            return self.peers.announce(&QueueMessage::Rows {
                lane,
                epoch,
                sequence_numbers,
                batch: Wire(batch),
                bytes,
            });
        }
        state.lanes[lane].frontier = result.position(usize::MAX);
        state.lanes[lane].results.push_back(result);
        self.notify(state);
    }

    /// Handles a message from the queue of another process.
    pub fn receive(&self, from: usize, message: QueueMessage) {
        match message {
            QueueMessage::Rows { lane, epoch, sequence_numbers, batch: Wire(batch), bytes } => {
                self.push(lane, ResultBatch { epoch, sequence_numbers: sequence_numbers.into(), batch, bytes })
            }
            QueueMessage::Advance { lane, epoch } => self.advance(lane, epoch),
            QueueMessage::Rejects { epoch, input, lines } => self.push_rejects_of(from, epoch, input, lines.into_vec()),
            QueueMessage::Freed(freed) => {
                let mut state = self.state.lock();
                for (lane, bytes) in freed {
                    self.bytes.fetch_sub(bytes, SeqCst);
                    if let Some(lane) = lane {
                        state.lanes[lane].bytes -= bytes;
                    }
                }
            }
        }
    }

    /// Records that a lane has all its rows of the epochs before `epoch` or, with `None`, all its rows.
    pub fn advance(&self, lane: usize, epoch: Option<u64>) {
        let mut state = self.state.lock();
        state.lanes[lane].frontier = epoch.map_or(END, |epoch| (epoch, i64::MIN));
        let slowest = state.lanes.iter().map(|lane| lane.frontier.0).min().unwrap_or(u64::MAX);
        let has_risen = self.slowest_epoch.swap(slowest, SeqCst) < slowest;
        if self.peers.is_follower() {
            if has_risen {
                // The leader must have an epoch's counts before it learns that the epoch has ended here.
                self.counters.send_to_leader();
            }
            self.peers.announce(&QueueMessage::Advance { lane, epoch });
        }
        state.advances += 1;
        self.advanced.notify_all();
        self.notify(state);
        self.sleepers.wake();
    }

    /// Queues lines for an input's `rejects` file.
    pub fn push_rejects(&self, epoch: u64, input: usize, lines: Vec<u8>) {
        self.push_rejects_of(self.peers.process, epoch, input, lines);
    }

    fn push_rejects_of(&self, process: usize, epoch: u64, input: usize, lines: Vec<u8>) {
        if lines.is_empty() {
            return;
        }
        self.bytes.fetch_add(lines.len(), SeqCst);
        if self.peers.is_follower() {
            return self.peers.announce(&QueueMessage::Rejects { epoch, input, lines: lines.into() });
        }
        let mut state = self.state.lock();
        state.rejects.push_back((epoch, input, process, lines));
        self.notify(state);
    }

    /// Puts a barrier after an epoch that has not been sealed yet.
    pub fn set_barrier(&self, epoch: u64) {
        self.state.lock().barrier = Some(epoch);
    }

    /// Ends the job with an error, after the rows up to `position`. Of several failures, the earliest counts.
    pub fn fail(&self, position: Position, error: Error) {
        let mut state = self.state.lock();
        if state.failure.as_ref().is_none_or(|(earlier, _)| position < *earlier) {
            self.peers.announce(&Failure(position, error.clone()));
            state.failure = Some((position, error));
            self.failed_epoch.store(position.0, SeqCst);
        }
        self.notify(state);
        self.sleepers.wake();
    }

    fn notify(&self, state: MutexGuard<QueueState>) {
        if state.has_results() {
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Returns the next delivery for the reader, waiting for one until `deadline`.
    pub fn take(&self, deadline: Instant) -> Result<Delivery> {
        let mut state = self.state.lock();
        let (delivery, freed) = loop {
            if let Some((_, input, process, lines)) = state.due_rejects().and_then(|at| state.rejects.remove(at)) {
                let freed = vec![(process, None, lines.len())];
                break (Delivery::Rejects(input, lines), freed);
            }
            let due = (0..state.open_epochs.len()).filter_map(|output| Some((state.due(output)?, output))).min();
            if let Some(((bound, whole), output)) = due {
                state.open_epochs[output] = (!whole).then_some(bound.0);
                let (lanes, freed) = state.take_until(output, bound);
                drop(state);
                break (Delivery::Rows(output, lanes, whole), freed);
            }
            if state.is_at_barrier() {
                state.barrier = None;
                return Ok(Delivery::Barrier);
            }
            if state.lanes.iter().all(|lane| lane.frontier == END) {
                return state.failure.as_ref().map_or(Ok(Delivery::End), |(_, error)| Err(error.clone()));
            }
            if self.changed.wait_until(&mut state, deadline).timed_out() {
                return Ok(Delivery::Nothing);
            }
        };
        self.bytes.fetch_sub(freed.iter().map(|(.., bytes)| bytes).sum(), SeqCst);
        for of_process in freed.chunk_by(|a, b| a.0 == b.0).filter(|of_process| of_process[0].0 != self.peers.process) {
            let lanes = of_process.iter().map(|(_, lane, bytes)| (*lane, *bytes)).collect();
            self.peers.send_to(of_process[0].0, &QueueMessage::Freed(lanes));
        }
        self.sleepers.wake();
        Ok(delivery)
    }
}

impl QueueState {
    fn has_results(&self) -> bool {
        let ended = self.lanes.iter().all(|lane| lane.frontier == END);
        let has_rows = || (0..self.open_epochs.len()).any(|output| self.due(output).is_some());
        ended || self.due_rejects().is_some() || self.is_at_barrier() || has_rows()
    }

    fn is_let_through(&self, epoch: u64) -> bool {
        self.barrier.is_none_or(|barrier| epoch <= barrier)
    }

    fn due_rejects(&self) -> Option<usize> {
        self.rejects.iter().position(|(epoch, ..)| self.is_let_through(*epoch))
    }

    /// Returns true if every lane has passed the barrier, and the job has not failed before it.
    fn is_at_barrier(&self) -> bool {
        let frontiers =
            self.lanes.iter().map(|lane| lane.frontier).chain(self.failure.as_ref().map(|(position, _)| *position));
        self.barrier.is_some_and(|barrier| frontiers.min().is_some_and(|(epoch, _)| epoch > barrier))
    }

    /// Returns the position up to which an output has rows for the reader, and whether those end an epoch.
    fn due(&self, output: usize) -> Option<(Position, bool)> {
        let lanes = || self.lanes.iter().filter(move |lane| lane.output == output && lane.read_by != ReadBy::Follower);
        let frontier =
            lanes().map(|lane| lane.frontier).chain(self.failure.as_ref().map(|(position, _)| *position)).min()?;
        let first = lanes().filter_map(|lane| Some(lane.results.front()?.position(lane.taken))).min();
        let epoch =
            self.open_epochs[output].or(first.map(|(epoch, _)| epoch)).filter(|epoch| self.is_let_through(*epoch))?;
        if frontier.0 > epoch {
            Some(((epoch, i64::MAX), true))
        } else {
            first.filter(|first| *first <= frontier).map(|_| (frontier, false))
        }
    }

    /// Removes an output's rows up to `bound`. Returns them by lane, with the memory that this frees.
    fn take_until(&mut self, output: usize, bound: Position) -> (Vec<Vec<ResultBatch>>, Vec<Freed>) {
        let mut freed = vec![];
        let take_until = |(index, lane): (usize, &mut Lane)| {
            let mut results = vec![];
            let held = lane.bytes;
            while let Some(result) = lane.results.front().filter(|result| result.position(lane.taken) <= bound) {
                let rows = result.rows_within(lane.taken, bound);
                results.push(result.slice(lane.taken..lane.taken + rows));
                lane.taken += rows;
                if lane.taken == result.batch.num_rows() {
                    (lane.taken, lane.bytes) = (0, lane.bytes - result.bytes);
                    lane.results.pop_front();
                }
            }
            freed.extend((held > lane.bytes).then_some((lane.process, Some(index), held - lane.bytes)));
            results
        };
        (self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.output == output).map(take_until).collect(), freed)
    }
}
