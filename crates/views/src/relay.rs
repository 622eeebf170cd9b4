//! Commands on their way to the hosts of other processes, and their reports on the way back.
//!
//! Arrangements are spread over all workers. Readers are in the leader, which keeps a copy of those that they read.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::{Result, wire};

use crate::Changes;
use crate::flow::Dataflow;
use crate::host::{Command, Finish, Order, Report};

#[derive(Serialize, Deserialize)]
enum Sent {
    Install(#[serde(with = "wire::shared")] Arc<Dataflow>, u64),
    Change(u64, u64, Vec<Changes>),
    Finish { number: u64, epoch: u64, inputs: Vec<u64>, awaited: Vec<u64>, reports: bool },
    Close(u64),
    Copy(u64),
    Drop(u64),
}

/// The leader's end.
#[derive(Default)]
pub struct Relay(Mutex<Unanswered>);

#[derive(Default)]
struct Unanswered {
    last: u64,
    /// Each with the number of workers that have yet to.
    finishes: HashMap<u64, (Arc<Finish>, usize)>,
}

impl Relay {
    /// A command's bytes for each follower, where every process has so many `threads`.
    pub fn pack(&self, Command(order): &Command, followers: usize, threads: usize) -> Result<Vec<Vec<u8>>> {
        let sent = match order {
            Order::Change(input, epoch, shares) => {
                let take =
                    |own: &[Mutex<Changes>]| own.iter().map(|share| std::mem::take(&mut *share.lock())).collect();
                return shares
                    .chunks(threads)
                    .skip(1)
                    .map(|own| wire::pack(&Sent::Change(*input, *epoch, take(own))))
                    .collect();
            }
            Order::Finish(finish) => {
                let (Finish { epoch, inputs, awaited, reports, .. }, unanswered) = (&**finish, &mut *self.0.lock());
                unanswered.last += 1;
                unanswered.finishes.insert(unanswered.last, (finish.clone(), followers * threads));
                Sent::Finish {
                    number: unanswered.last,
                    epoch: *epoch,
                    inputs: inputs.clone(),
                    awaited: awaited.clone(),
                    reports: *reports,
                }
            }
            Order::Install(dataflow, began) => Sent::Install(dataflow.clone(), *began),
            Order::Close(input) => Sent::Close(*input),
            Order::Copy(id) => Sent::Copy(*id),
            Order::Drop(id) => Sent::Drop(*id),
        };
        Ok(vec![wire::pack(&sent)?; followers])
    }

    /// Takes a follower's reply.
    pub fn hear(&self, bytes: &[u8]) -> Result<()> {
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
    /// The one that [`Relay::pack`] took. `reply` has the leader [`hear`](Relay::hear) some bytes.
    pub fn unpack(bytes: &[u8], reply: impl Fn(Result<Vec<u8>>) + Send + Sync + 'static) -> Result<Command> {
        Ok(Command(match wire::unpack(bytes)? {
            Sent::Install(dataflow, began) => Order::Install(dataflow, began),
            Sent::Change(input, epoch, shares) => {
                Order::Change(input, epoch, shares.into_iter().map(Mutex::new).collect())
            }
            Sent::Finish { number, epoch, inputs, awaited, reports } => {
                let reply =
                    Box::new(move |worker: usize, reports: Vec<Report>| reply(wire::pack(&(number, worker, reports))));
                Order::Finish(Arc::new(Finish { epoch, inputs, awaited, reports, reply }))
            }
            Sent::Close(input) => Order::Close(input),
            Sent::Copy(id) => Order::Copy(id),
            Sent::Drop(id) => Order::Drop(id),
        }))
    }
}
