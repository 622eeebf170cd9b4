//! Puts decoded morsels back in order, and groups them into epochs.
//!
//! Decoded morsels are taken strictly in order: each gets its partition's carry, joins the current epoch, and is queued
//! for the worker that decoded it. When an epoch is sealed, its watermarks are queued for every worker. Each queue is
//! thus in order, and a worker finishes an epoch without waiting for any other.
//!
//! A checkpoint is a *cut* at a seal, where the partitions' carries reflect exactly the epochs so far.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_common::Result;
use tailrace_exec::event_time::{now, watermark};
use tailrace_plan::source::{Morsel, PartitionKind};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use super::messages::Seal;
use super::{DecodeOutcome, Scheduler, SchedulerContext, SchedulerMessage, SchedulerState, Task};
use crate::progress::Progress;
use crate::source::carry::Carry;
use crate::source::jumps::Following;
use crate::source::morsel::{MorselHeader, PreparedMorsel};

/// Under load, an epoch ends after this many morsels for each worker, or after this long. Under memory pressure, it
/// ends after one morsel for each worker.
const EPOCH_MORSELS: usize = 4;
const EPOCH_TIME: Duration = Duration::from_millis(20);
/// Sealing an epoch visits every partition, so an epoch may have one morsel for every so many partitions if that is
/// more.
const PARTITIONS_PER_MORSEL: usize = 128;
/// For the same reason, an epoch may last this long for each partition if that is longer. Sealing then takes a fixed
/// share of the time, however many partitions there are.
const EPOCH_TIME_PER_PARTITION: Duration = Duration::from_micros(2);

impl Scheduler {
    /// Takes the result of a [`Task::Decode`].
    pub fn finish_decoding(&self, sequence: u64, morsel: Box<dyn Morsel>, prepared: Result<PreparedMorsel>) {
        let context = &self.context;
        let mut state = self.state.lock();
        let index = (sequence - state.next_in_order) as usize;
        if let Some((.., decoded)) = state.in_flight.get_mut(index) {
            *decoded = DecodeOutcome::Morsel(morsel, prepared.map(Box::new));
            state.drain_in_order(context);
            context.sleepers.wake();
        }
    }

    /// Stops reading. What has been read is processed, but stopping closes no window. With `cuts`, the last seal is a
    /// cut if one can be made. Returns true if the input had not ended already.
    pub fn stop(&self, cuts: bool) -> bool {
        let context = &self.context;
        let mut state = self.state.lock();
        if !(state.stopping || context.peers.is_follower()) {
            context.peers.announce(&SchedulerMessage::Stop);
        }
        (state.stopping, state.wants_cut) = (true, cuts && state.can_cut());
        !state.done
    }

    /// Makes the next seal a cut, if one can be made and either `is_needed` or something has been read since the last.
    /// Returns true if the next seal will be a cut.
    pub fn ask_for_cut(&self, is_needed: bool) -> bool {
        let mut state = self.state.lock();
        if (state.has_moved || is_needed) && !state.stopping && state.can_cut() {
            (state.wants_cut, state.epoch_morsels) = (true, state.epoch_morsels.max(1));
        }
        state.wants_cut
    }
}

impl SchedulerState {
    fn can_cut(&self) -> bool {
        !self.done
            && self.partitions.iter().all(|partition| partition.kind != PartitionKind::Instant || partition.has_ended())
    }

    /// Returns the number of morsels after which an epoch ends.
    pub(super) fn epoch_size(&self, is_under_pressure: bool) -> usize {
        match is_under_pressure {
            true => self.queues.len(),
            false => (self.queues.len() * EPOCH_MORSELS).max(self.partitions.len() / PARTITIONS_PER_MORSEL),
        }
    }

    /// Queues the decoded morsels that are next in order for processing, and ends the epoch when it is full.
    pub(super) fn drain_in_order(&mut self, context: &SchedulerContext) {
        while let Some((index, worker, decoded)) =
            self.in_flight.pop_front_if(|(.., decoded)| !matches!(decoded, DecodeOutcome::Nothing))
        {
            let (partition, sequence) = (&self.partitions[index], self.next_in_order);
            let outcome = match decoded {
                DecodeOutcome::Morsel(morsel, Ok(prepared))
                    if prepared.decoded.guessed && prepared.decoded.span.start != partition.carry.position =>
                {
                    self.queues[worker].push_back(Task::Decode {
                        input: partition.input,
                        sequence,
                        morsel,
                        start: Some(partition.carry.position),
                    });
                    return self.in_flight.push_front((index, worker, DecodeOutcome::Nothing));
                }
                DecodeOutcome::Morsel(_, Ok(prepared)) => self.enqueue_morsel(index, worker, prepared, context),
                DecodeOutcome::Morsel(_, Err(error)) | DecodeOutcome::Failed(error) => Err(error),
                _ => self
                    .release_held_row(index, worker, Following::Time(None), context)
                    .map(|()| self.partitions[index].watermark = FINAL_WATERMARK),
            };
            let partition = &self.partitions[index];
            if let Err(error) = outcome {
                context.results.fail((self.epoch, sequence as i64), error.at(&*partition.name));
                return self.abandon();
            }
            if self.ready.remove(&(partition.priority, index)) {
                self.make_ready(index, context);
            }
            if self.epoch_morsels == 0 {
                self.epoch_began = Instant::now();
            }
            (self.next_in_order, self.epoch_morsels, self.has_moved) =
                (self.next_in_order + 1, self.epoch_morsels + 1, true);
            self.note_status_change(index, context);
            if self.epoch_morsels >= self.epoch_size(context.budget.is_under_pressure())
                || self.epoch_began.elapsed() >= EPOCH_TIME.max(EPOCH_TIME_PER_PARTITION * self.partitions.len() as u32)
            {
                self.end_epoch(context);
            }
        }
    }

    /// Gives a morsel its partition's carry, and queues it for its worker.
    fn enqueue_morsel(
        &mut self,
        index: usize,
        worker: usize,
        mut prepared: Box<PreparedMorsel>,
        context: &SchedulerContext,
    ) -> Result<()> {
        self.read_at = self.read_at.max(now());
        self.release_held_row(index, worker, prepared.as_following(), context)?;
        let partition = &mut self.partitions[index];
        let scan = &context.scans[partition.input];
        partition.carry.lines = prepared.decoded.lines_before.unwrap_or(partition.carry.lines);
        if let Some(detail) = prepared.decoded.detail.take() {
            partition.detail = detail;
        }
        let carry = partition.carry.clone();
        prepared.advance(&mut partition.carry, self.read_at, scan)?;
        partition.watermark =
            scan.clock.as_ref().map_or(NO_WATERMARK, |clock| watermark(partition.carry.greatest, clock.delay));
        let header = self.header(index, carry, context);
        self.queues[worker].push_back(Task::Process(header, prepared));
        Ok(())
    }

    /// Queues the row that a partition holds back under `max_time_jump`, if the row after it is now known.
    fn release_held_row(
        &mut self,
        index: usize,
        worker: usize,
        following: Following,
        context: &SchedulerContext,
    ) -> Result<()> {
        let partition = &mut self.partitions[index];
        let scan = &context.scans[partition.input];
        if let Some((carry, prepared)) = PreparedMorsel::release(&mut partition.carry, following, scan)? {
            let header = self.header(index, carry, context);
            self.queues[worker].push_back(Task::Process(header, prepared.into()));
            self.held[worker] += 1;
        }
        Ok(())
    }

    /// Returns the header of the morsel that is next in order, which follows `carry` in its partition.
    fn header(&self, index: usize, carry: Carry, context: &SchedulerContext) -> MorselHeader {
        let partition = &self.partitions[index];
        MorselHeader {
            input: partition.input,
            partition: partition.name.clone(),
            has_offsets: partition.kind == PartitionKind::Messages,
            sequence: self.next_in_order,
            epoch: self.epoch,
            first_sequence_number: (
                context.sequence_layout,
                context.sequence_layout.of_partition(partition.number) + carry.rows,
            ),
            carry,
            read_at: self.read_at,
        }
    }

    /// Ends the epoch, and returns true, if it has anything or is the last. No morsel may be in flight.
    pub(super) fn rest(&mut self, context: &SchedulerContext) -> bool {
        if context.peers.is_follower() {
            self.rest_as_follower(context);
            return false;
        }
        self.done =
            self.unread == 0 || (self.stopping && self.cluster.stopped_followers + 1 == context.peers.processes);
        let is_due = self.done || self.epoch_morsels > 0;
        if is_due {
            self.end_epoch(context);
        }
        is_due
    }

    /// Ends the current epoch or, on a follower, asks the leader to.
    pub(super) fn end_epoch(&mut self, context: &SchedulerContext) {
        if context.peers.is_follower() {
            return self.request_epoch_end(context);
        }
        self.advance_discovery(context);
        // A job that is stopping is cut at its last seal.
        let is_cut = self.wants_cut && self.stopping == self.done;
        if is_cut {
            (self.wants_cut, self.has_moved) = (false, false);
        }
        let full_snapshots =
            if is_cut { context.begin_cut(self.epoch, &self.partitions) } else { context.full_snapshots() };
        context.peers.announce(&SchedulerMessage::Seal(Seal { is_cut, is_last: self.done, full_snapshots }));
        self.seal(context);
    }

    /// Seals the current epoch: tells the workers how far this process's partitions have come.
    pub(super) fn seal(&mut self, context: &SchedulerContext) {
        let mut inputs = vec![(Progress::ANY, i64::MAX); context.scans.len()];
        for partition in self.partitions.iter().filter(|partition| partition.owner == context.peers.process) {
            let (progress, first_unread) = &mut inputs[partition.input];
            let jump =
                partition.carry.jump.filter(|_| !(partition.is_idle || partition.has_ended())).map(|jump| jump.time);
            *progress =
                progress.and(Progress { watermark: partition.watermark, latest: partition.carry.greatest, jump });
            if !partition.has_ended() {
                let rows = partition.carry.rows - i64::from(partition.carry.held.is_some());
                *first_unread = (context.sequence_layout.of_partition(partition.number) + rows).min(*first_unread);
            }
        }
        let inputs: Arc<[_]> = inputs.into();
        self.queues.iter_mut().for_each(|queue| queue.push_back(Task::Seal(self.epoch, inputs.clone())));
        (self.epoch, self.epoch_morsels, self.cluster.is_end_requested) = (self.epoch + 1, 0, false);
        self.send_statuses(context);
        context.sleepers.wake();
    }
}
