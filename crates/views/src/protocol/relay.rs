//! Serialises commands for the hosts of other processes, and passes their reports back.
//!
//! Arrangements are spread over all workers. Readers run in the leader, which keeps a copy of the arrangements that
//! they read.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::{Result, wire};

use super::{Action, Command, Finish, Report};
use crate::Changes;
use crate::dataflow::Dataflow;

#[derive(Serialize, Deserialize)]
enum WireAction {
    Install(#[serde(with = "wire::shared")] Arc<Dataflow>, u64),
    Change(u64, u64, Vec<Changes>),
    Finish { number: u64, epoch: u64, inputs: Vec<u64>, awaited: Vec<u64>, reports: bool },
    Close(u64),
    Copy(u64),
    Drop(u64),
}

/// The leader's end of the relay, which tracks the replies that followers owe.
#[derive(Default)]
pub struct Relay(Mutex<Unanswered>);

#[derive(Default)]
struct Unanswered {
    last: u64,
    /// Each unfinished command by its number, with the number of workers that have yet to reply.
    finishes: HashMap<u64, (Arc<Finish>, usize)>,
}

impl Relay {
    /// Serialises a command for each follower. Every process runs `threads` workers.
    pub fn pack(&self, Command(action): &Command, followers: usize, threads: usize) -> Result<Vec<Vec<u8>>> {
        let sent = match action {
            Action::Change(input, epoch, shares) => {
                let take =
                    |shares: &[Mutex<Changes>]| shares.iter().map(|share| std::mem::take(&mut *share.lock())).collect();
                return shares
                    .chunks(threads)
                    .skip(1)
                    .map(|shares| wire::pack(&WireAction::Change(*input, *epoch, take(shares))))
                    .collect();
            }
            Action::Finish(finish) => {
                let Finish { epoch, inputs, awaited, reports, .. } = &**finish;
                let unanswered = &mut *self.0.lock();
                unanswered.last += 1;
                unanswered.finishes.insert(unanswered.last, (finish.clone(), followers * threads));
                WireAction::Finish {
                    number: unanswered.last,
                    epoch: *epoch,
                    inputs: inputs.clone(),
                    awaited: awaited.clone(),
                    reports: *reports,
                }
            }
            Action::Install(dataflow, began) => WireAction::Install(dataflow.clone(), *began),
            Action::Close(input) => WireAction::Close(*input),
            Action::Copy(id) => WireAction::Copy(*id),
            Action::Drop(id) => WireAction::Drop(*id),
        };
        Ok(vec![wire::pack(&sent)?; followers])
    }

    /// Passes a follower's reply to the command that waits for it.
    pub fn receive(&self, bytes: &[u8]) -> Result<()> {
        let (number, worker, reports): (u64, usize, Vec<Report>) = wire::unpack(bytes)?;
        let finishes = &mut self.0.lock().finishes;
        if let Some((finish, left)) = finishes.get_mut(&number) {
            (finish.reply)(worker, reports);
            *left -= 1;
        }
        finishes.retain(|_, (_, left)| *left > 0);
        Ok(())
    }
}

impl Command {
    /// Deserialises what [`Relay::pack`] made. `reply` must deliver its bytes to [`Relay::receive`] on the leader.
    pub fn unpack(bytes: &[u8], reply: impl Fn(Result<Vec<u8>>) + Send + Sync + 'static) -> Result<Command> {
        Ok(Command(match wire::unpack(bytes)? {
            WireAction::Install(dataflow, began) => Action::Install(dataflow, began),
            WireAction::Change(input, epoch, shares) => {
                Action::Change(input, epoch, shares.into_iter().map(Mutex::new).collect())
            }
            WireAction::Finish { number, epoch, inputs, awaited, reports } => {
                let reply =
                    Box::new(move |worker: usize, reports: Vec<Report>| reply(wire::pack(&(number, worker, reports))));
                Action::Finish(Arc::new(Finish { epoch, inputs, awaited, reports, reply }))
            }
            WireAction::Close(input) => Action::Close(input),
            WireAction::Copy(id) => Action::Copy(id),
            WireAction::Drop(id) => Action::Drop(id),
        }))
    }
}
