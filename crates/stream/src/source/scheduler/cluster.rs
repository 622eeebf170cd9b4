//! Scheduling across several processes. Each reads its own partitions, and knows roughly where the others' stand.
//!
//! Only the leader ends an epoch. A follower that would end one sends a request, and seals when it hears that the
//! leader has. The watermarks that close windows travel in the dataflow. The status of partitions is sent only for
//! decisions that must look at them all, such as those on idle partitions.

use std::collections::BTreeSet;
use std::time::Instant;

use tailrace_common::Result;

use super::messages::Seal;
use super::{Scheduler, SchedulerContext, SchedulerMessage, SchedulerState};
use crate::source::assignment::{Assignment, open_assigned};
use crate::source::partition::PartitionStatus;

/// The part of the scheduler's state that concerns other processes.
#[derive(Default)]
pub struct ClusterState {
    /// The partitions whose status may have changed since it was last sent.
    changed: BTreeSet<usize>,
    /// Whether a follower has asked for the current epoch to end.
    pub is_end_requested: bool,
    /// How many followers are known to have stopped reading. On a follower, it is 1 once that has said so.
    pub stopped_followers: usize,
}

impl Scheduler {
    /// Returns all partitions with their owners, for the followers to start from.
    pub fn assignments(&self) -> Vec<Assignment> {
        self.state.lock().partitions.iter().map(Assignment::of).collect()
    }

    /// Handles a message from the scheduler of another process.
    pub fn receive(&self, message: SchedulerMessage) -> Result<()> {
        let context = &self.context;
        match message {
            SchedulerMessage::Seal(seal) => self.state.lock().receive_seal(seal, context),
            SchedulerMessage::Assign(assignments) => {
                let (indexes, assignments): (Vec<usize>, _) = assignments.into_iter().unzip();
                let partitions = open_assigned(assignments, &context.scans, &context.peers)?;
                let mut state = self.state.lock();
                for (index, partition) in indexes.into_iter().zip(partitions) {
                    state.add(index, partition, context);
                }
            }
            SchedulerMessage::Stop => _ = self.stop(false),
            SchedulerMessage::EndEpoch(epoch) => {
                let mut state = self.state.lock();
                state.cluster.is_end_requested |= epoch == state.epoch;
                state.end_epoch_if_requested(context);
            }
            SchedulerMessage::Stopped => self.state.lock().cluster.stopped_followers += 1,
            SchedulerMessage::Cut(snapshots) => context.cut.amend(snapshots),
            SchedulerMessage::Status(statuses) => self.state.lock().receive_statuses(statuses, context),
        }
        Ok(())
    }
}

impl SchedulerState {
    fn receive_seal(&mut self, Seal { is_cut, is_last, full_snapshots }: Seal, context: &SchedulerContext) {
        if self.done {
            return;
        }
        for index in full_snapshots {
            context.journals[index].force_full_snapshot();
        }
        if is_cut {
            context.begin_cut(self.epoch, &self.partitions);
        }
        self.done = is_last;
        self.seal(context);
    }

    fn receive_statuses(&mut self, statuses: Vec<(usize, PartitionStatus)>, context: &SchedulerContext) {
        let peers = &context.peers;
        let mut needs_seal = false;
        for (index, PartitionStatus { carry, watermark, is_silent, is_idle }) in statuses {
            let Some(partition) = self.partitions.get_mut(index).filter(|partition| partition.owner != peers.process)
            else {
                continue;
            };
            let had_ended = partition.has_ended();
            self.has_moved |= (&carry, watermark) != (&partition.carry, partition.watermark);
            (partition.carry, partition.watermark, partition.is_idle) = (carry, watermark, is_idle);
            partition.silent = is_silent.then(|| partition.silent.unwrap_or_else(|| (Instant::now(), Instant::now())));
            if partition.has_ended() && !had_ended {
                self.unread -= 1;
                needs_seal = true;
            }
            // The leader passes a follower's status on to the other followers.
            if peers.processes > 2 && !peers.is_follower() {
                self.note_status_change(index, context);
            }
        }
        if !peers.is_follower() && (self.advance_discovery(context) || needs_seal) {
            self.epoch_morsels = self.epoch_morsels.max(1);
        }
    }

    /// On the leader, ends the epoch and returns true if a follower has asked for that, and the leader is then still
    /// allowed to read too.
    pub(super) fn end_epoch_if_requested(&mut self, context: &SchedulerContext) -> bool {
        let is_due = self.cluster.is_end_requested
            && !(self.done || context.peers.is_follower())
            && context.results.may_begin(self.epoch + 1, context.budget.is_under_pressure());
        if is_due {
            self.end_epoch(context);
        }
        is_due
    }

    /// On a follower, asks the leader to end the current epoch, once.
    pub(super) fn request_epoch_end(&mut self, context: &SchedulerContext) {
        if !std::mem::replace(&mut self.cluster.is_end_requested, true) {
            self.send_statuses(context);
            context.peers.announce(&SchedulerMessage::EndEpoch(self.epoch));
        }
    }

    /// Tells the leader that this follower has nothing in flight.
    pub(super) fn rest_as_follower(&mut self, context: &SchedulerContext) {
        if self.epoch_morsels > 0 {
            self.request_epoch_end(context);
        }
        if self.stopping && std::mem::replace(&mut self.cluster.stopped_followers, 1) == 0 {
            context.peers.announce(&SchedulerMessage::Stopped);
        }
    }

    pub(super) fn note_status_change(&mut self, index: usize, context: &SchedulerContext) {
        if !context.peers.is_alone() {
            self.cluster.changed.insert(index);
        }
    }

    /// Sends the status of each partition that has moved since its status was last sent.
    pub(super) fn send_statuses(&mut self, context: &SchedulerContext) {
        let new_status = |index: usize| {
            let partition = &mut self.partitions[index];
            let status = PartitionStatus {
                carry: partition.carry.clone(),
                watermark: partition.watermark,
                is_silent: partition.silent.is_some(),
                is_idle: partition.is_idle,
            };
            (partition.last_sent.replace(status.clone()).as_ref() != Some(&status)).then_some((index, status))
        };
        let statuses = Vec::from_iter(std::mem::take(&mut self.cluster.changed).into_iter().filter_map(new_status));
        if !statuses.is_empty() {
            context.peers.announce(&SchedulerMessage::Status(statuses));
        }
    }
}
