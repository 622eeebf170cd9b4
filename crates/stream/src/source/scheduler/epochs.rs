//! Puts decoded morsels back in order, and cuts them into epochs.
//!
//! Posted morsels are *settled* strictly in order: each gets its partition's carry, joins the current epoch, and is
//! queued for the worker that decoded it. When an epoch is sealed, its watermarks are queued for every worker. Each
//! queue is thus in order, and a worker finishes an epoch without waiting for any other to.
//!
//! A checkpoint is a *cut* at a seal: the partitions' carries are then those of just the epochs so far.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::Result;
use tailrace_exec::event_time::{now, watermark};
use tailrace_plan::source::{Morsel, PartitionKind};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use super::{Feed, Posted, Seal, State, Task};
use crate::exchange::peers::Word;
use crate::execution::Execution;
use crate::operators::Reached;
use crate::source::morsel::{Carry, Following, Prepared, Ticket};

/// Under load, an epoch ends after this many morsels for each worker, or after this long. While
/// memory is tight, it ends after one for each.
const EPOCH_MORSELS: usize = 4;
const EPOCH_TIME: Duration = Duration::from_millis(20);
/// The end of an epoch visits every partition. So an epoch may have one morsel for each so many of them, if that is more.
const PARTITIONS_PER_MORSEL: usize = 128;

impl Feed {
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

    /// Reads no more. What has been read is processed, and no window closes for the stop. With `cuts`,
    /// the last seal is a cut if one can be made. Says whether the input had not ended already.
    pub fn stop(&self, cuts: bool, execution: &Execution) -> bool {
        let mut state = self.state.lock();
        if !(state.stopping || execution.crew.follows()) {
            execution.crew.tell(&Word::Stop);
        }
        (state.stopping, state.wants_cut) = (true, cuts && state.can_cut());
        !state.done
    }

    /// Has the next seal be a cut, if one can be made and is needed. Says whether it will be.
    pub fn ask_for_cut(&self, is_needed: bool) -> bool {
        let mut state = self.state.lock();
        if (state.has_moved || is_needed) && !state.stopping && state.can_cut() {
            (state.wants_cut, state.epoch_morsels) = (true, state.epoch_morsels.max(1));
        }
        state.wants_cut
    }
}

impl State {
    fn can_cut(&self) -> bool {
        !self.done && self.parts.iter().all(|part| part.kind != PartitionKind::Instant || part.has_ended())
    }

    pub(super) fn epoch_size(&self, is_under_pressure: bool) -> usize {
        match is_under_pressure {
            true => self.queues.len(),
            false => (self.queues.len() * EPOCH_MORSELS).max(self.parts.len() / PARTITIONS_PER_MORSEL),
        }
    }

    pub(super) fn settle(&mut self, execution: &Execution) {
        while let Some((index, worker, posted)) =
            self.unsettled.pop_front_if(|(.., posted)| !matches!(posted, Posted::Nothing))
        {
            let (part, sequence) = (&self.parts[index], self.settled);
            let outcome = match posted {
                Posted::Morsel(morsel, Ok(prepared))
                    if prepared.decoded.guessed && prepared.decoded.span.start != part.carry.position =>
                {
                    self.queues[worker].push_back(Task::Decode {
                        input: part.input,
                        sequence,
                        morsel,
                        start: Some(part.carry.position),
                    });
                    return self.unsettled.push_front((index, worker, Posted::Nothing));
                }
                Posted::Morsel(_, Ok(prepared)) => self.settle_morsel(index, worker, prepared, execution),
                Posted::Morsel(_, Err(error)) | Posted::Failed(error) => Err(error),
                _ => self
                    .release_held_row(index, worker, Following::Time(None), execution)
                    .map(|()| self.parts[index].watermark = FINAL_WATERMARK),
            };
            let part = &self.parts[index];
            if let Err(error) = outcome {
                execution.outbox.fail((self.epoch, sequence as i64), error.at(&*part.name));
                return self.abandon();
            }
            if self.ready.remove(&(part.work, index)) {
                self.make_ready(index, execution);
            }
            if self.epoch_morsels == 0 {
                self.epoch_began = Instant::now();
            }
            (self.settled, self.epoch_morsels, self.has_moved) = (self.settled + 1, self.epoch_morsels + 1, true);
            self.note_news(index, execution);
            if self.epoch_morsels >= self.epoch_size(execution.options.budget.is_under_pressure())
                || self.epoch_began.elapsed() >= EPOCH_TIME
            {
                self.end_epoch(execution);
            }
        }
    }

    /// Gives a morsel its partition's carry, and queues it for its worker.
    fn settle_morsel(
        &mut self,
        index: usize,
        worker: usize,
        mut prepared: Box<Prepared>,
        execution: &Execution,
    ) -> Result<()> {
        self.read_at = self.read_at.max(now());
        self.release_held_row(index, worker, prepared.as_following(), execution)?;
        let part = &mut self.parts[index];
        let reader = &execution.readers[part.input];
        part.carry.lines = prepared.decoded.lines_before.unwrap_or(part.carry.lines);
        prepared.decoded.detail.take().into_iter().for_each(|detail| part.detail = detail);
        let carry = part.carry.clone();
        prepared.advance(&mut part.carry, self.read_at, reader, execution.simd)?;
        part.watermark =
            reader.clock.as_ref().map_or(NO_WATERMARK, |clock| watermark(part.carry.greatest, clock.delay));
        let ticket = self.ticket(index, carry, execution);
        self.queues[worker].push_back(Task::Process(ticket, prepared));
        Ok(())
    }

    /// Queues the row that a partition holds under `max_time_jump`, if what follows it is now known.
    fn release_held_row(
        &mut self,
        index: usize,
        worker: usize,
        following: Following,
        execution: &Execution,
    ) -> Result<()> {
        let part = &mut self.parts[index];
        let reader = &execution.readers[part.input];
        if let Some((carry, prepared)) = Prepared::release(&mut part.carry, following, reader, execution.simd)? {
            let ticket = self.ticket(index, carry, execution);
            self.queues[worker].push_back(Task::Process(ticket, prepared.into()));
            self.held[worker] += 1;
        }
        Ok(())
    }

    /// The ticket of the morsel that is being settled, which comes after `carry` in its partition.
    fn ticket(&self, index: usize, carry: Carry, execution: &Execution) -> Ticket {
        let part = &self.parts[index];
        Ticket {
            input: part.input,
            partition: part.name.clone(),
            has_offsets: part.kind == PartitionKind::Messages,
            sequence: self.settled,
            epoch: self.epoch,
            place: execution.places.of_partition(part.number) + carry.rows,
            carry,
            read_at: self.read_at,
        }
    }

    /// With all that was read settled, ends the epoch if it has anything, or is the last. Says whether it has.
    pub(super) fn rest(&mut self, execution: &Execution) -> bool {
        if execution.crew.follows() {
            self.rest_as_follower(execution);
            return false;
        }
        self.done = self.unread == 0 || (self.stopping && self.sharing.halted + 1 == execution.crew.processes);
        let is_due = self.done || self.epoch_morsels > 0;
        if is_due {
            self.end_epoch(execution);
        }
        is_due
    }

    pub(super) fn end_epoch(&mut self, execution: &Execution) {
        if execution.crew.follows() {
            return self.urge(execution);
        }
        self.move_scouts(execution);
        // A job that is stopping is cut at its last seal.
        let is_cut = self.wants_cut && self.stopping == self.done;
        if is_cut {
            (self.wants_cut, self.has_moved) = (false, false);
        }
        let given_up = if is_cut { execution.cut(self.epoch, &self.parts) } else { execution.given_up() };
        execution.crew.tell(&Word::Seal(Seal { is_cut, is_last: self.done, given_up }));
        self.seal(execution);
    }

    /// Tells the workers how far this process's partitions have come.
    pub(super) fn seal(&mut self, execution: &Execution) {
        let mut inputs = vec![(Reached::ANY, i64::MAX); execution.readers.len()];
        for part in self.parts.iter().filter(|part| part.owner == execution.crew.process) {
            let (reached, place) = &mut inputs[part.input];
            let jump = part.carry.jump.filter(|_| !(part.is_idle || part.has_ended())).map(|jump| jump.time);
            *reached = reached.and(Reached { watermark: part.watermark, latest: part.carry.greatest, jump });
            if !part.has_ended() {
                let rows = part.carry.rows - i64::from(part.carry.held.is_some());
                *place = (execution.places.of_partition(part.number) + rows).min(*place);
            }
        }
        let inputs: Arc<[_]> = inputs.into();
        self.queues.iter_mut().for_each(|queue| queue.push_back(Task::Seal(self.epoch, inputs.clone())));
        (self.epoch, self.epoch_morsels, self.sharing.is_urged) = (self.epoch + 1, 0, false);
        self.send_news(execution);
        execution.sleepers.wake();
    }
}
