//! Where workers leave results, and the reader takes them in order.
//!
//! Each pipeline that ends in an output has a *lane* on each worker. Rows enter a lane in the order
//! of their key: the epoch, then the morsel's number, the window's end or the row's time. A lane's *mark* is a key
//! that none of its later rows will be before, so all rows up to the least mark can be merged.
//! A *barrier* after an epoch holds back all that is later, until the reader has had all that is not.
//! The outbox is bounded, and that is the back pressure on windows and on inputs.
//!
//! A follower's outbox passes all on to the leader's, and counts it until it hears that the reader has taken it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::buffer::ScalarBuffer;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result};

use super::merge::merge;
use crate::exchange::peers::{Crew, Word};
use crate::wake::Sleepers;

/// The epochs that may be under way at once, as a rule and when memory is tight.
const MOST_EPOCHS: [u64; 2] = [4, 2];
/// Inputs pause while this many bytes wait for the reader, and a window's lane at a part of it.
const MOST_BYTES: usize = 32 << 20;
const MOST_LANE_BYTES: usize = 4 << 20;

/// An epoch, and a place within it.
pub type Key = (u64, i64);
const END: Key = (u64::MAX, i64::MAX);

/// Rows for an output.
pub struct Piece {
    pub epoch: u64,
    /// The place of each row, never falling; or just one, for all of them.
    pub places: ScalarBuffer<i64>,
    pub batch: RecordBatch,
    pub bytes: usize,
}

impl Piece {
    /// How many rows from `start` have a key of at most `bound`.
    pub(super) fn rows_within(&self, start: usize, bound: Key) -> usize {
        match self.places[..] {
            [place] => usize::from((self.epoch, place) <= bound) * (self.batch.num_rows() - start),
            _ => self.places[start..].partition_point(|place| (self.epoch, *place) <= bound),
        }
    }

    pub(super) fn key(&self, row: usize) -> Key {
        (self.epoch, self.places[row.min(self.places.len() - 1)])
    }
}

struct Lane {
    output: usize,
    process: usize,
    pieces: VecDeque<Piece>,
    /// The rows of the first piece that have been taken.
    taken: usize,
    bytes: usize,
    mark: Key,
}

struct State {
    lanes: Vec<Lane>,
    /// For each output, the epoch of which the reader has had only a part.
    open_epochs: Vec<Option<u64>>,
    /// Lines, with their epoch, their input and their process.
    rejects: VecDeque<(u64, usize, usize, Vec<u8>)>,
    barrier: Option<u64>,
    failure: Option<(Key, Error)>,
    /// How often a lane has been marked.
    marks: u64,
}

/// A process, its lane unless they were rejects, and the bytes that the reader has taken.
type Freed = (usize, Option<usize>, usize);

/// What the reader gets.
pub enum Delivery {
    /// Rows for an output, and whether they are the last of their epoch.
    Rows(usize, Vec<RecordBatch>, bool),
    /// JSON lines for an input's `rejects` file.
    Rejects(usize, Vec<u8>),
    /// All before a barrier has been delivered.
    Barrier,
    /// Nothing came in time.
    Nothing,
    /// Every lane has ended.
    End,
}

pub struct Outbox {
    state: Mutex<State>,
    changed: Condvar,
    marked: Condvar,
    sleepers: Arc<Sleepers>,
    crew: Arc<Crew>,
    bytes: AtomicUsize,
    slowest_epoch: AtomicU64,
    failed_epoch: AtomicU64,
}

impl Outbox {
    /// With a lane for each of these outputs in turn. So many in turn are one process's.
    pub fn new(
        lane_outputs: impl Iterator<Item = usize>,
        outputs: usize,
        threads: usize,
        sleepers: Arc<Sleepers>,
        crew: Arc<Crew>,
    ) -> Outbox {
        let lanes = lane_outputs.enumerate().map(|(lane, output)| {
            let process = lane / threads % crew.processes;
            let mark = if crew.follows() && process != crew.process { END } else { (0, i64::MIN) };
            Lane { output, process, pieces: VecDeque::new(), taken: 0, bytes: 0, mark }
        });
        let state = State {
            lanes: lanes.collect(),
            open_epochs: vec![None; outputs],
            rejects: VecDeque::new(),
            barrier: None,
            failure: None,
            marks: 0,
        };
        let (bytes, slowest_epoch, failed_epoch) = (0.into(), 0.into(), u64::MAX.into());
        Outbox {
            state: Mutex::new(state),
            changed: Condvar::new(),
            marked: Condvar::new(),
            sleepers,
            crew,
            bytes,
            slowest_epoch,
            failed_epoch,
        }
    }

    /// Whether inputs may be read for an epoch.
    pub fn has_room_for(&self, epoch: u64, is_under_pressure: bool) -> bool {
        self.bytes.load(SeqCst) < MOST_BYTES && self.may_begin(epoch, is_under_pressure)
    }

    /// Whether few enough epochs before one are under way.
    pub fn may_begin(&self, epoch: u64, is_under_pressure: bool) -> bool {
        epoch < self.slowest_epoch.load(SeqCst).saturating_add(MOST_EPOCHS[usize::from(is_under_pressure)])
    }

    pub fn slowest_epoch(&self) -> u64 {
        self.slowest_epoch.load(SeqCst)
    }

    pub fn has_results(&self) -> bool {
        self.state.lock().has_results()
    }

    pub fn marks(&self) -> u64 {
        self.state.lock().marks
    }

    /// Waits so long at most for a mark after so many.
    pub fn wait_for_mark(&self, marks: u64, patience: std::time::Duration) {
        self.marked.wait_while_for(&mut self.state.lock(), |state| state.marks == marks, patience);
    }

    pub fn has_room_in(&self, lane: usize) -> bool {
        self.state.lock().lanes[lane].bytes < MOST_LANE_BYTES
    }

    /// Whether an epoch lacks rows, because the job failed or was cancelled in it or before it.
    pub fn is_spoilt(&self, epoch: u64) -> bool {
        epoch >= self.failed_epoch.load(SeqCst)
    }

    pub fn failure(&self) -> Option<(Key, Error)> {
        self.state.lock().failure.clone()
    }

    pub fn push(&self, lane: usize, piece: Piece) {
        let mut state = self.state.lock();
        self.bytes.fetch_add(piece.bytes, SeqCst);
        state.lanes[lane].bytes += piece.bytes;
        if self.crew.follows() {
            drop(state);
            return self.crew.tell(&Word::Piece(
                lane,
                piece.epoch,
                piece.places.to_vec(),
                Wire(piece.batch),
                piece.bytes,
            ));
        }
        state.lanes[lane].mark = piece.key(usize::MAX);
        state.lanes[lane].pieces.push_back(piece);
        self.notify(state);
    }

    pub fn hear_freed(&self, freed: &[(Option<usize>, usize)]) {
        let mut state = self.state.lock();
        for (lane, bytes) in freed {
            self.bytes.fetch_sub(*bytes, SeqCst);
            lane.iter().for_each(|lane| state.lanes[*lane].bytes -= bytes);
        }
    }

    /// Says that a lane has all its rows of the epochs before `epoch`; with none, all its rows.
    /// If that ends an epoch on a follower, it calls `conclude` before it tells the leader.
    pub fn mark(&self, lane: usize, epoch: Option<u64>, conclude: impl FnOnce()) {
        let mut state = self.state.lock();
        state.lanes[lane].mark = epoch.map_or(END, |epoch| (epoch, i64::MIN));
        let slowest = state.lanes.iter().map(|lane| lane.mark.0).min().unwrap_or(u64::MAX);
        let has_risen = self.slowest_epoch.swap(slowest, SeqCst) < slowest;
        if self.crew.follows() {
            if has_risen {
                conclude();
            }
            self.crew.tell(&Word::Mark(lane, epoch));
        }
        state.marks += 1;
        self.marked.notify_all();
        self.notify(state);
        self.sleepers.wake();
    }

    pub fn reject(&self, process: usize, (epoch, input): (u64, usize), lines: Vec<u8>) {
        if lines.is_empty() {
            return;
        }
        self.bytes.fetch_add(lines.len(), SeqCst);
        if self.crew.follows() {
            return self.crew.tell(&Word::Reject(epoch, input, lines.into()));
        }
        let mut state = self.state.lock();
        state.rejects.push_back((epoch, input, process, lines));
        self.notify(state);
    }

    /// Puts a barrier after an epoch that has not been sealed yet.
    pub fn bar(&self, epoch: u64) {
        self.state.lock().barrier = Some(epoch);
    }

    /// Ends the job with an error after the rows up to `key`. The earliest failure stands.
    pub fn fail(&self, key: Key, error: Error) {
        let mut state = self.state.lock();
        if state.failure.as_ref().is_none_or(|(earlier, _)| key < *earlier) {
            self.crew.tell(&Word::Fail(key, error.clone()));
            state.failure = Some((key, error));
            self.failed_epoch.store(key.0, SeqCst);
        }
        self.notify(state);
        self.sleepers.wake();
    }

    fn notify(&self, state: MutexGuard<State>) {
        if state.has_results() {
            drop(state);
            self.changed.notify_one();
        }
    }

    /// The next thing for the reader, waiting for it until `deadline`.
    pub fn take(&self, deadline: Instant) -> Result<Delivery> {
        let mut state = self.state.lock();
        let (delivery, freed) = loop {
            if let Some((_, input, process, lines)) = state.due_rejects().and_then(|at| state.rejects.remove(at)) {
                let freed = vec![(process, None, lines.len())];
                break (Ok(Delivery::Rejects(input, lines)), freed);
            }
            let due = (0..state.open_epochs.len()).filter_map(|output| Some((state.due(output)?, output))).min();
            if let Some(((bound, whole), output)) = due {
                state.open_epochs[output] = (!whole).then_some(bound.0);
                let (lanes, freed) = state.cut(output, bound);
                drop(state);
                break (merge(lanes).map(|batches| Delivery::Rows(output, batches, whole)), freed);
            }
            if state.is_at_barrier() {
                state.barrier = None;
                return Ok(Delivery::Barrier);
            }
            if state.lanes.iter().all(|lane| lane.mark == END) {
                return state.failure.as_ref().map_or(Ok(Delivery::End), |(_, error)| Err(error.clone()));
            }
            if self.changed.wait_until(&mut state, deadline).timed_out() {
                return Ok(Delivery::Nothing);
            }
        };
        self.bytes.fetch_sub(freed.iter().map(|(.., bytes)| bytes).sum(), SeqCst);
        for own in freed.chunk_by(|a, b| a.0 == b.0).filter(|own| own[0].0 > 0) {
            self.crew.say(own[0].0, &Word::Freed(own.iter().map(|(_, lane, bytes)| (*lane, *bytes)).collect()));
        }
        self.sleepers.wake();
        delivery
    }
}

impl State {
    fn has_results(&self) -> bool {
        let ended = self.lanes.iter().all(|lane| lane.mark == END);
        let has_rows = || (0..self.open_epochs.len()).any(|output| self.due(output).is_some());
        ended || self.due_rejects().is_some() || self.is_at_barrier() || has_rows()
    }

    fn is_let_through(&self, epoch: u64) -> bool {
        self.barrier.is_none_or(|barrier| epoch <= barrier)
    }

    fn due_rejects(&self) -> Option<usize> {
        self.rejects.iter().position(|(epoch, ..)| self.is_let_through(*epoch))
    }

    /// Whether every lane has passed the barrier, and none by failing.
    fn is_at_barrier(&self) -> bool {
        let marks = self.lanes.iter().map(|lane| lane.mark).chain(self.failure.as_ref().map(|(key, _)| *key));
        self.barrier.is_some_and(|barrier| marks.min().is_some_and(|(epoch, _)| epoch > barrier))
    }

    /// The key up to which an output has something for the reader, and whether that ends an epoch.
    fn due(&self, output: usize) -> Option<(Key, bool)> {
        let lanes = || self.lanes.iter().filter(move |lane| lane.output == output);
        let mark = lanes().map(|lane| lane.mark).chain(self.failure.as_ref().map(|(key, _)| *key)).min()?;
        let first = lanes().filter_map(|lane| Some(lane.pieces.front()?.key(lane.taken))).min();
        let epoch =
            self.open_epochs[output].or(first.map(|(epoch, _)| epoch)).filter(|epoch| self.is_let_through(*epoch))?;
        if mark.0 > epoch {
            Some(((epoch, i64::MAX), true))
        } else {
            first.filter(|first| *first <= mark).map(|_| (mark, false))
        }
    }

    /// Takes an output's rows up to `bound`, as a list of pieces for each lane, and says what that frees.
    fn cut(&mut self, output: usize, bound: Key) -> (Vec<Vec<Piece>>, Vec<Freed>) {
        let mut freed = vec![];
        let cut = |(index, lane): (usize, &mut Lane)| {
            let (mut pieces, held) = (vec![], lane.bytes);
            while let Some(piece) = lane.pieces.front().filter(|piece| piece.key(lane.taken) <= bound) {
                let rows = piece.rows_within(lane.taken, bound);
                let places =
                    if piece.places.len() == 1 { piece.places.clone() } else { piece.places.slice(lane.taken, rows) };
                pieces.push(Piece { places, batch: piece.batch.slice(lane.taken, rows), ..*piece });
                lane.taken += rows;
                if lane.taken == piece.batch.num_rows() {
                    (lane.taken, lane.bytes) = (0, lane.bytes - piece.bytes);
                    lane.pieces.pop_front();
                }
            }
            freed.extend((held > lane.bytes).then_some((lane.process, Some(index), held - lane.bytes)));
            pieces
        };
        (self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.output == output).map(cut).collect(), freed)
    }
}
