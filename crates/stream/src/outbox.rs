//! Where workers leave results, and the reader takes them in order.
//!
//! Each pipeline that ends in an output has a *lane* on each worker. Rows enter a lane in the order
//! of their key: the epoch, then the morsel's number, the window's end or the row's time. A lane's *mark* is a key
//! that none of its later rows will be before, so all rows up to the least mark can be merged.
//! A *barrier* after an epoch holds back all that is later, until the reader has had all that is not.
//! The outbox is bounded, and that is the back pressure on windows and on inputs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::buffer::ScalarBuffer;
use arrow::compute::interleave_record_batch;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tailrace_plan::{Error, Result};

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
    fn rows_within(&self, start: usize, bound: Key) -> usize {
        match self.places[..] {
            [place] => usize::from((self.epoch, place) <= bound) * (self.batch.num_rows() - start),
            _ => self.places[start..].partition_point(|place| (self.epoch, *place) <= bound),
        }
    }

    fn key(&self, row: usize) -> Key {
        (self.epoch, self.places[row.min(self.places.len() - 1)])
    }
}

struct Lane {
    output: usize,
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
    /// Lines, with their epoch and their input.
    rejects: VecDeque<(u64, usize, Vec<u8>)>,
    barrier: Option<u64>,
    failure: Option<(Key, Error)>,
    /// How often a lane has been marked.
    marks: u64,
}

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
    bytes: AtomicUsize,
    slowest_epoch: AtomicU64,
    failed_epoch: AtomicU64,
}

impl Outbox {
    /// With a lane for each of these outputs in turn.
    pub fn new(lane_outputs: impl Iterator<Item = usize>, outputs: usize, sleepers: Arc<Sleepers>) -> Outbox {
        let lanes = lane_outputs.map(|output| Lane {
            output,
            pieces: VecDeque::new(),
            taken: 0,
            bytes: 0,
            mark: (0, i64::MIN),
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
            bytes,
            slowest_epoch,
            failed_epoch,
        }
    }

    /// Whether inputs may be read for an epoch.
    pub fn has_room_for(&self, epoch: u64, is_tight: bool) -> bool {
        let most_epochs = MOST_EPOCHS[usize::from(is_tight)];
        self.bytes.load(SeqCst) < MOST_BYTES && epoch < self.slowest_epoch.load(SeqCst).saturating_add(most_epochs)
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

    pub fn push(&self, lane: usize, piece: Piece) {
        let mut state = self.state.lock();
        self.bytes.fetch_add(piece.bytes, SeqCst);
        let lane = &mut state.lanes[lane];
        (lane.bytes, lane.mark) = (lane.bytes + piece.bytes, piece.key(usize::MAX));
        lane.pieces.push_back(piece);
        self.notify(state);
    }

    /// Says that a lane has all its rows of the epochs before `epoch`; with none, all its rows.
    pub fn mark(&self, lane: usize, epoch: Option<u64>) {
        let mut state = self.state.lock();
        state.lanes[lane].mark = epoch.map_or(END, |epoch| (epoch, i64::MIN));
        self.slowest_epoch.store(state.lanes.iter().map(|lane| lane.mark.0).min().unwrap_or(u64::MAX), SeqCst);
        state.marks += 1;
        self.marked.notify_all();
        self.notify(state);
        self.sleepers.wake();
    }

    pub fn reject(&self, epoch: u64, input: usize, lines: Vec<u8>) {
        if !lines.is_empty() {
            let mut state = self.state.lock();
            self.bytes.fetch_add(lines.len(), SeqCst);
            state.rejects.push_back((epoch, input, lines));
            self.notify(state);
        }
    }

    /// Puts a barrier after an epoch that has not been sealed yet.
    pub fn bar(&self, epoch: u64) {
        self.state.lock().barrier = Some(epoch);
    }

    /// Ends the job with an error after the rows up to `key`. The earliest failure stands.
    pub fn fail(&self, key: Key, error: Error) {
        let mut state = self.state.lock();
        if state.failure.as_ref().is_none_or(|(earlier, _)| key < *earlier) {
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
        let (delivery, bytes) = loop {
            if let Some((_, input, lines)) = state.due_rejects().and_then(|at| state.rejects.remove(at)) {
                let bytes = lines.len();
                break (Ok(Delivery::Rejects(input, lines)), bytes);
            }
            let due = (0..state.open_epochs.len()).filter_map(|output| Some((state.due(output)?, output))).min();
            if let Some(((bound, whole), output)) = due {
                state.open_epochs[output] = (!whole).then_some(bound.0);
                let (lanes, bytes) = state.cut(output, bound);
                drop(state);
                break (merge(lanes).map(|batches| Delivery::Rows(output, batches, whole)), bytes);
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
        self.bytes.fetch_sub(bytes, SeqCst);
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

    /// Takes an output's rows up to `bound`, as a list of pieces for each lane, and says how many bytes that frees.
    fn cut(&mut self, output: usize, bound: Key) -> (Vec<Vec<Piece>>, usize) {
        let mut freed = 0;
        let cut = |lane: &mut Lane| {
            let mut pieces = vec![];
            while let Some(piece) = lane.pieces.front().filter(|piece| piece.key(lane.taken) <= bound) {
                let rows = piece.rows_within(lane.taken, bound);
                let places =
                    if piece.places.len() == 1 { piece.places.clone() } else { piece.places.slice(lane.taken, rows) };
                pieces.push(Piece { places, batch: piece.batch.slice(lane.taken, rows), ..*piece });
                lane.taken += rows;
                if lane.taken == piece.batch.num_rows() {
                    (lane.taken, lane.bytes, freed) = (0, lane.bytes - piece.bytes, freed + piece.bytes);
                    lane.pieces.pop_front();
                }
            }
            pieces
        };
        (self.lanes.iter_mut().filter(|lane| lane.output == output).map(cut).collect(), freed)
    }
}

/// Merges the lanes' rows, which are all of one epoch. Short runs are copied together, and long ones left as they are.
fn merge(lanes: Vec<Vec<Piece>>) -> Result<Vec<RecordBatch>> {
    const SHORT_ROWS: usize = 256;
    const BATCH_ROWS: usize = 8192;
    let pieces: Vec<&Piece> = lanes.iter().flatten().collect();
    let (mut heads, mut first) = (BinaryHeap::new(), 0);
    for lane in lanes.iter().filter(|lane| !lane.is_empty()) {
        heads.push(Reverse((lane[0].key(0).1, first, 0, first + lane.len())));
        first += lane.len();
    }
    let (all, mut batches, mut short) = (pieces.iter().map(|piece| &piece.batch).collect::<Vec<_>>(), vec![], vec![]);
    let mut next = heads.pop();
    while let Some(Reverse((_, index, start, end))) = next {
        let (piece, until) = (pieces[index], heads.peek().map_or(i64::MAX, |Reverse((place, ..))| *place));
        let is_within = |row: &usize| *row < piece.batch.num_rows() && piece.key(*row).1 <= until;
        let rows = match is_within(&(start + SHORT_ROWS)) {
            true => piece.rows_within(start, (piece.epoch, until)),
            false => (start..).take_while(is_within).count(),
        };
        if rows <= SHORT_ROWS {
            short.extend((start..start + rows).map(|row| (index, row)));
        }
        let (index, row) = if start + rows < piece.batch.num_rows() { (index, start + rows) } else { (index + 1, 0) };
        heads.extend((index < end).then(|| Reverse((pieces[index].key(row).1, index, row, end))));
        next = heads.pop();
        if !short.is_empty() && (rows > SHORT_ROWS || short.len() >= BATCH_ROWS || next.is_none()) {
            batches.push(interleave_record_batch(&all, &std::mem::take(&mut short))?);
        }
        batches.extend((rows > SHORT_ROWS).then(|| piece.batch.slice(start, rows)));
    }
    Ok(batches)
}
