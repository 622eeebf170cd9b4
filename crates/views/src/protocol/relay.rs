//! Serialises commands for the hosts of other processes, and passes their reports back.
//!
//! Arrangements are spread over all workers. Readers run in the leader, which keeps a copy of the arrangements that
//! they read.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::{Result, wire};
use tailrace_exec::memory::Memory;

use super::{Action, Command, Epoch, Reply, Report, Shares};
use crate::dataflow::Dataflow;
use crate::trace::ChangeSet;
use crate::{Changes, row};

#[derive(Serialize, Deserialize)]
enum WireAction {
    Install {
        #[serde(with = "wire::shared")]
        dataflow: Arc<Dataflow>,
        began: u64,
        limit_bytes: u64,
    },
    Epoch {
        epoch: u64,
        changes: Vec<(u64, Vec<Changes>)>,
        advanced: Vec<u64>,
        reported: Vec<u64>,
    },
    Close(u64),
    Copy(u64),
    Drop(u64),
}

/// The leader's end of the relay.
#[derive(Default)]
pub struct Relay {
    reply: OnceLock<Reply>,
    copies: Mutex<HashMap<u64, Copies>>,
}

/// The number of columns in an arrangement's key, and the copy of each remote worker's rows.
type Copies = (usize, HashMap<usize, ChangeSet>);

/// Takes the share of each worker but the leader's `threads`.
fn remote_shares(shares: &Shares, threads: usize, workers: usize) -> Vec<Changes> {
    match shares {
        Shares::Listed(lists) => lists[threads..].iter().map(|list| std::mem::take(&mut *list.lock())).collect(),
        Shares::ByKey(changes) => {
            let mut lists = vec![vec![]; workers - threads];
            let Ok(()) = changes.try_for_each(|key, value, diff| {
                if let Some(remote) = row::owner(key, workers).checked_sub(threads) {
                    lists[remote].push((row::Row::joined(key, value), diff));
                }
                Ok::<_, std::convert::Infallible>(())
            });
            lists
        }
    }
}

impl Relay {
    /// Serialises a command for each follower. Every process runs `threads` workers.
    pub fn pack(&self, Command(action): &Command, followers: usize, threads: usize) -> Result<Vec<Vec<u8>>> {
        let sent = match action {
            Action::Epoch(epoch) => {
                let Epoch { epoch, changes, advanced, reported } = &**epoch;
                let workers = (followers + 1) * threads;
                let mut remote = Vec::from_iter(
                    changes.iter().map(|(input, shares)| (*input, remote_shares(shares, threads, workers).into_iter())),
                );
                let for_next_follower = |_| {
                    let changes = remote.iter_mut().map(|(input, lists)| (*input, lists.take(threads).collect()));
                    let (advanced, reported) = (advanced.clone(), reported.clone());
                    wire::pack(&WireAction::Epoch { epoch: *epoch, changes: changes.collect(), advanced, reported })
                };
                return (0..followers).map(for_next_follower).collect();
            }
            Action::Install { dataflow, began, budget, reply } => {
                self.reply.get_or_init(|| reply.clone());
                self.copies.lock().insert(dataflow.id, (dataflow.keys, HashMap::new()));
                let limit_bytes = budget.limit_bytes() as u64;
                WireAction::Install { dataflow: dataflow.clone(), began: *began, limit_bytes }
            }
            Action::Close(input) => WireAction::Close(*input),
            Action::Copy(id) => WireAction::Copy(*id),
            Action::Drop(id) => {
                self.copies.lock().remove(id);
                WireAction::Drop(*id)
            }
        };
        Ok(vec![wire::pack(&sent)?; followers])
    }

    /// Passes on the reports of a follower's worker. Changes that they carry become batches here, as they are there.
    pub fn receive(&self, bytes: &[u8]) -> Result<()> {
        let (worker, mut reports): (usize, Vec<Report>) = wire::unpack(bytes)?;
        for report in &mut reports {
            if let Some(changes) = report.remote.as_mut().and_then(|remote| remote.changes.as_mut())
                && let Some((keys, copies)) = self.copies.lock().get_mut(&report.id)
            {
                let fresh = ChangeSet::new(std::mem::take(changes), *keys);
                let copy = copies.entry(worker).or_default();
                copy.add(fresh.clone());
                (report.fresh, report.shard) = (fresh.0, Arc::new(copy.0.clone().into()));
            }
        }
        if let Some(reply) = self.reply.get() {
            reply(worker, reports);
        }
        Ok(())
    }
}

impl Command {
    /// Deserialises what [`Relay::pack`] made, in a process that has `memory`. `reply` must deliver its bytes to
    /// [`Relay::receive`] on the leader.
    pub fn unpack(
        bytes: &[u8],
        memory: &Memory,
        reply: impl Fn(Result<Vec<u8>>) + Send + Sync + 'static,
    ) -> Result<Command> {
        Ok(Command(match wire::unpack(bytes)? {
            WireAction::Install { dataflow, began, limit_bytes } => {
                let reply = Arc::new(move |worker: usize, reports: Vec<Report>| reply(wire::pack(&(worker, reports))));
                Action::Install { dataflow, began, budget: memory.budget(Some(limit_bytes), 1), reply }
            }
            WireAction::Epoch { epoch, changes, advanced, reported } => {
                let listed = |lists: Vec<Changes>| Shares::Listed(lists.into_iter().map(Mutex::new).collect());
                let changes = changes.into_iter().map(|(input, lists)| (input, listed(lists))).collect();
                Action::Epoch(Arc::new(Epoch { epoch, changes, advanced, reported }))
            }
            WireAction::Close(input) => Action::Close(input),
            WireAction::Copy(id) => Action::Copy(id),
            WireAction::Drop(id) => Action::Drop(id),
        }))
    }
}
