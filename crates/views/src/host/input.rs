//! Feeds one worker's share of an input's changes to the dataflows that read it, a turn at a time.

use std::collections::VecDeque;

use crate::protocol::Shares;
use crate::render::{CHUNK_ROWS, InputSender, TURN_ROWS, Updates};
use crate::row::{self, Row};
use crate::trace::MergeCursor;
use crate::{Changes, Diff};

/// A table or a feed on one worker.
#[derive(Default)]
pub struct HostedInput {
    /// The handle of each dataflow that reads the input, with that dataflow's id.
    pub senders: Vec<(u64, InputSender)>,
    /// The changes that have not been fed, by epoch.
    unfed: VecDeque<(u64, Share)>,
    /// The first epoch for which more changes may be added.
    pub upper: u64,
    pub is_closed: bool,
}

enum Share {
    /// The rows among these whose keys the worker owns, with its index and the number of workers.
    Owned(MergeCursor, usize, usize),
    Listed(std::vec::IntoIter<(Row, Diff)>),
}

impl Share {
    /// Returns the changes among the next rows, and whether more may follow.
    fn next_chunk(&mut self, epoch: u64) -> (Updates<u64>, bool) {
        match self {
            Share::Listed(changes) => {
                (changes.take(CHUNK_ROWS).map(|(row, diff)| (row, epoch, diff)).collect(), changes.len() > 0)
            }
            Share::Owned(cursor, worker, workers) => {
                let mut chunk = vec![];
                let mut take = |key: &[u8], value: &[u8], diff: Diff| {
                    if diff != 0 && row::owner(key, *workers) == *worker {
                        chunk.push((Row::joined(key, value), epoch, diff));
                    }
                };
                let has_more = (0..CHUNK_ROWS * (*workers).min(8)).all(|_| cursor.next(&mut take));
                (chunk, has_more)
            }
        }
    }
}

impl HostedInput {
    /// Queues the share of worker number `worker`.
    pub fn push(&mut self, epoch: u64, shares: &Shares, worker: usize, workers: usize) {
        let share = match shares {
            Shares::ByKey(changes) => Share::Owned(MergeCursor::new(&changes.0, &[]), worker, workers),
            Shares::Listed(lists) => {
                let changes: Changes = std::mem::take(&mut lists[worker % lists.len()].lock());
                Share::Listed(changes.into_iter())
            }
        };
        self.unfed.push_back((epoch, share));
    }

    /// Feeds a turn's rows, and advances the handles as far as the rest allow. Returns true if rows are left.
    pub fn feed(&mut self) -> bool {
        let mut rows = 0;
        while let Some((epoch, share)) = self.unfed.front_mut().filter(|_| rows < TURN_ROWS) {
            let (mut chunk, has_more) = share.next_chunk(*epoch);
            rows += if has_more { CHUNK_ROWS } else { chunk.len() + 1 };
            // A dataflow that began later has no use for these changes.
            let mut senders = self.senders.iter_mut().filter(|(_, sender)| sender.time() <= epoch).peekable();
            while let Some((_, sender)) = senders.next() {
                sender.advance_to(*epoch);
                match senders.peek() {
                    Some(_) => sender.send_batch(&mut chunk.clone()),
                    None => sender.send_batch(&mut chunk),
                }
            }
            self.unfed.drain(..usize::from(!has_more));
        }
        let next = self.unfed.front().map_or(self.upper, |(epoch, _)| *epoch);
        for (_, sender) in self.senders.iter_mut().filter(|(_, sender)| *sender.time() < next) {
            sender.advance_to(next);
        }
        if self.is_closed && self.unfed.is_empty() {
            self.senders.clear();
        }
        !self.unfed.is_empty()
    }
}
