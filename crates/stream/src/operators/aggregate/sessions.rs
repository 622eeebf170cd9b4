//! Merges panes into sessions, for the keys that one worker owns.
//!
//! Panes are as long as the gap, so a key's rows in one pane all belong to one session. Each group thus arrives as a
//! *piece* of a session, with its least and greatest time, and joins the open sessions within a gap of it. A session
//! closes when the watermark passes its end. Pieces enter in order of time and sessions close between them, so pieces
//! that are far ahead can wait on disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::accumulators::stacks::{self, BACK, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::stages::StageContext;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::{Aggregation, Slot};
use tailrace_plan::window::Pane;

use crate::operators::context::OperatorContext;
use crate::operators::operator::{Operator, window_bounds};
use crate::progress::Progress;
use crate::state::disk::{Disk, Run};
use crate::state::keys::{ExpiringKeys, renumbering};
use crate::state::partitions::joined;
use crate::state::portable::{Partials, StatePart};

const BATCH_ROWS: usize = 8192;
const NONE: u32 = u32::MAX;
/// The end of a session that is not in use.
const FREE: i64 = i64::MAX;

pub struct Sessions {
    gap: i64,
    /// The slots of the keys, the accumulators and the bounds.
    results: Vec<Slot>,
    key_count: usize,
    time_type: DataType,
    /// The pieces that have not entered, by their least time and then in order of arrival.
    waiting: BTreeMap<(i64, u64), Run>,
    arrivals: u64,
    disk: Disk,
    keys: ExpiringKeys,
    /// For each key, its latest open session.
    latest: Vec<u32>,
    /// For each session: its links in its key's list, its end, and its accumulators. The plan's last two accumulators,
    /// the least and greatest time, are not kept as such.
    sessions: Vec<Session>,
    ends: Vec<i64>,
    accumulators: Vec<Box<dyn Stacks>>,
    free: Vec<u32>,
    /// A lower bound on the ends of the open sessions.
    first_end: i64,
    /// The sessions that have closed and have not been emitted, latest first.
    closed: Vec<u32>,
    sorter: Sorter,
}

#[derive(Clone, Copy)]
struct Session {
    start: i64,
    key: u32,
    earlier: u32,
    later: u32,
}

impl Sessions {
    pub fn new(
        context: &OperatorContext,
        aggregation: &Aggregation,
        gap: i64,
        time_type: DataType,
        simd: Simd,
    ) -> Sessions {
        Sessions {
            gap,
            results: context.results.clone(),
            key_count: aggregation.keys,
            time_type,
            waiting: BTreeMap::new(),
            arrivals: 0,
            disk: Disk::new(&context.consumer),
            keys: ExpiringKeys::new(&context.code),
            latest: vec![],
            sessions: vec![],
            ends: vec![],
            accumulators: aggregation.accumulators[..aggregation.accumulators.len() - 2]
                .iter()
                .map(|accumulator| stacks::of(accumulator, simd))
                .collect(),
            free: vec![],
            first_end: FREE,
            closed: vec![],
            sorter: Sorter::new(simd),
        }
    }

    /// Adds pieces to their sessions. The columns of `groups` are numbered from 0.
    fn enter(&mut self, groups: &Batch) -> Result<()> {
        let ids = self.keys.identify(groups, &(0..self.key_count).collect::<Vec<_>>())?;
        self.latest.resize(self.keys.until.len(), NONE);
        let [starts, lasts] = [2, 1].map(|back| values::<i64>(&groups.columns[&(groups.columns.len() - back)]));
        let mut bridged = vec![];
        let pieces = ids.iter().zip(&starts).zip(&lasts);
        let targets: Vec<u32> =
            pieces.map(|((key, start), last)| self.find_session(*key, *start, last + self.gap, &mut bridged)).collect();
        for (accumulator, column) in self.accumulators.iter_mut().zip(groups.columns.values().skip(self.key_count)) {
            accumulator.resize(BACK, self.sessions.len());
            accumulator.take_in(BACK, column, 0, &targets);
            accumulator.join(BACK, &bridged);
        }
        self.free.extend(bridged.into_iter().map(|(_, absorbed)| absorbed));
        Ok(())
    }

    /// Returns the session that a piece belongs to. If the piece bridges two sessions, the pair is added to `bridged`.
    #[inline]
    fn find_session(&mut self, key: u32, start: i64, end: i64, bridged: &mut Vec<(u32, u32)>) -> u32 {
        let until = &mut self.keys.until[key as usize];
        (*until, self.first_end) = (end.max(*until), end.min(self.first_end));
        let mut later = NONE;
        let mut found = self.latest[key as usize];
        while found != NONE && self.sessions[found as usize].start > end {
            (later, found) = (found, self.sessions[found as usize].earlier);
        }
        if found == NONE || self.ends[found as usize] < start {
            let session = Session { start, key, earlier: found, later };
            let id = self.free.pop().unwrap_or_else(|| {
                self.sessions.push(session);
                self.ends.push(end);
                self.ends.len() as u32 - 1
            });
            (self.sessions[id as usize], self.ends[id as usize]) = (session, end);
            self.link(key, found, id);
            self.link(key, id, later);
            return id;
        }
        self.ends[found as usize] = end.max(self.ends[found as usize]);
        let mut session = self.sessions[found as usize];
        while start < session.start && session.earlier != NONE && self.ends[session.earlier as usize] >= start {
            bridged.push((found, session.earlier));
            self.ends[session.earlier as usize] = FREE;
            session = self.sessions[session.earlier as usize];
            self.link(key, session.earlier, found);
        }
        self.sessions[found as usize].start = start.min(session.start);
        found
    }

    /// Makes two sessions neighbours in their key's list. Either may be `NONE`, for an end of the list.
    #[inline]
    fn link(&mut self, key: u32, earlier: u32, later: u32) {
        if let Some(session) = self.sessions.get_mut(earlier as usize) {
            session.later = later;
        }
        match self.sessions.get_mut(later as usize) {
            Some(session) => session.earlier = earlier,
            None => self.latest[key as usize] = earlier,
        }
    }

    /// Queues the sessions that end before a watermark in `closed`.
    fn close(&mut self, watermark: i64) {
        self.closed.extend((0..).zip(&self.ends).filter(|(_, end)| **end < watermark).map(|(session, _)| session));
        self.first_end = self.ends.iter().copied().filter(|end| *end >= watermark).min().unwrap_or(FREE);
        self.sorter.sort(&mut self.closed, &self.ends, usize::MAX, |_, _| std::cmp::Ordering::Equal);
        self.closed.reverse();
    }

    fn keys_of(&self, sessions: &[u32]) -> Result<Vec<ArrayRef>> {
        self.keys.table.keys(&Vec::from_iter(sessions.iter().map(|session| self.sessions[*session as usize].key)))
    }

    /// Returns the starts of some sessions, and their ends minus `less`.
    fn bounds(&self, sessions: &[u32], less: i64) -> [Int64Array; 2] {
        [
            Int64Array::from_iter_values(sessions.iter().map(|session| self.sessions[*session as usize].start)),
            Int64Array::from_iter_values(sessions.iter().map(|session| self.ends[*session as usize] - less)),
        ]
    }

    /// Removes some sessions, and returns their keys and accumulators.
    fn take_out(&mut self, sessions: &[u32]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.keys_of(sessions)?;
        for accumulator in &mut self.accumulators {
            accumulator.move_out(BACK, sessions);
            columns.push(accumulator.take_out(false)?);
        }
        columns.extend(self.bounds(sessions, self.gap).map(|times| Arc::new(times) as ArrayRef));
        for session in sessions {
            let Session { key, earlier, later, .. } = self.sessions[*session as usize];
            self.link(key, earlier, later);
            self.ends[*session as usize] = FREE;
        }
        self.free.extend(sessions);
        Ok(columns)
    }

    /// Forgets the keys that have no open session. `closed` must be empty.
    fn forget_dead_keys(&mut self) -> Result<()> {
        if let Some(ids) = self.keys.sweep(self.first_end)? {
            let numbers = renumbering(&ids);
            let open = self.sessions.iter_mut().zip(&self.ends).filter(|(_, end)| **end != FREE);
            open.for_each(|(session, _)| session.key = numbers[session.key as usize]);
            self.latest = ids.iter().map(|id| self.latest[*id as usize]).collect();
        }
        Ok(())
    }

    fn wait(&mut self, least: i64, groups: Run) {
        self.arrivals += 1;
        self.waiting.insert((least, self.arrivals), groups);
    }

    /// Enters pieces that start before a time, until they are enough to pay for a scan of all sessions. Returns the
    /// time before which no piece is left waiting.
    fn enter_waiting(&mut self, before: i64) -> Result<i64> {
        let mut rows = 0;
        let enough = (self.ends.len() / 2).max((self.disk.unit_bytes() / 64).min(1 << 18));
        while let Some(first) = self.waiting.first_entry().filter(|first| first.key().0 < before) {
            if rows >= enough {
                return Ok(first.key().0);
            }
            let groups = first.remove().load()?;
            rows += groups.rows;
            self.enter(&groups)?;
        }
        Ok(before)
    }
}

impl Spillable for Sessions {
    fn size(&self) -> Size {
        let lists = vector_bytes(&self.latest) + vector_bytes(&self.sessions) + vector_bytes(&self.ends);
        let accumulators: usize = self.accumulators.iter().map(|accumulator| accumulator.size_bytes(&[BACK])).sum();
        Size::pinned(self.keys.size_bytes() + lists + accumulators)
            + Size::movable(self.waiting.values().map(Run::resident_bytes).sum())
    }

    fn spill(&mut self) -> Result<()> {
        let resident = self.waiting.extract_if(.., |_, run| !run.is_spilled()).map(|(_, run)| run).collect();
        for groups in joined(resident, self.disk.unit_bytes() / 16, |_, _| true) {
            let groups = groups?;
            let least = least_time(&groups);
            let run = self.disk.write_one(groups)?;
            self.wait(least, run);
        }
        Ok(())
    }
}

fn least_time(groups: &Batch) -> i64 {
    values::<i64>(&groups.columns[&(groups.columns.len() - 2)]).iter().copied().min().unwrap_or(i64::MIN)
}

impl Operator for Sessions {
    fn accept(&mut self, _: usize, partials: Partials) -> Result<()> {
        let rows = partials.rows();
        let mut start = 0;
        let groups = Batch::new(partials.columns.into_iter().enumerate(), rows);
        // Consecutive panes that have few groups each wait as one run.
        for panes in partials.panes.chunk_by(|a, b| a.1.max(b.1) < 64 && rows < BATCH_ROWS / 8).filter(|_| rows > 0) {
            let count: usize = panes.iter().map(|(_, rows)| rows).sum();
            let pieces = groups.slice(start..start + count);
            self.wait(least_time(&pieces), Run::InMemory(pieces));
            start += count;
        }
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        while self.closed.is_empty() {
            self.forget_dead_keys()?;
            let complete = self.enter_waiting(progress.watermark)?;
            if self.first_end < complete {
                self.close(complete);
            }
            if complete == progress.watermark {
                break;
            }
        }
        if self.closed.is_empty() {
            return Ok(None);
        }
        let sessions: Vec<u32> = self.closed.drain(self.closed.len().saturating_sub(BATCH_ROWS)..).rev().collect();
        let [starts, ends] = self.bounds(&sessions, 0);
        let columns = self.take_out(&sessions)?.into_iter().chain(window_bounds(starts, ends, &self.time_type)?);
        Ok(Some(Batch::new(self.results.iter().copied().zip(columns), sessions.len())))
    }

    fn is_behind(&self) -> bool {
        true
    }

    /// Exports each open session as a piece like any other.
    fn export(&mut self) -> Result<Vec<StatePart>> {
        let open: Vec<u32> =
            (0..).zip(&self.ends).filter(|(_, end)| **end != FREE).map(|(session, _)| session).collect();
        let mut pieces = Vec::from_iter(self.waiting.values().cloned());
        for sessions in open.chunks(8 * BATCH_ROWS) {
            let mut columns = self.keys_of(sessions)?;
            for accumulator in &mut self.accumulators {
                accumulator.emit(&[BACK], sessions);
                columns.push(accumulator.take_out(true)?);
            }
            columns.extend(self.bounds(sessions, self.gap).map(|times| Arc::new(times) as ArrayRef));
            pieces.push(Run::InMemory(Batch::new(columns.into_iter().enumerate(), sessions.len())));
        }
        Ok(pieces.into_iter().map(|pieces| StatePart::of_pane(Pane::default(), pieces)).collect())
    }
}
