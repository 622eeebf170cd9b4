//! Sends commands to every host, and waits for their replies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};

use super::{Action, Command, Finish, Report};
use crate::{Changes, row};

/// How often a blocked call checks whether it has been interrupted.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The connection to the hosts on all workers.
pub struct CommandSender {
    pub broadcast: Box<dyn Fn(Command) + Send + Sync>,
    pub workers: usize,
    /// A host sets this when it ends.
    pub stopped: Arc<AtomicBool>,
}

impl CommandSender {
    pub fn send(&self, action: Action) {
        (self.broadcast)(Command(action));
    }

    /// Distributes changes among the workers: by their first `keys` columns if that is given, and evenly if not.
    pub fn change(&self, input: u64, epoch: u64, changes: Changes, keys: Option<usize>) {
        let share_rows = changes.len().div_ceil(self.workers);
        let mut shares: Vec<Changes> =
            (0..self.workers).map(|_| Vec::with_capacity(share_rows + share_rows / 16)).collect();
        for (index, (row, diff)) in changes.into_iter().enumerate() {
            let owner = |keys| row::hash(row::split(&row, keys).0) as usize % self.workers;
            shares[keys.map_or(index / share_rows, owner)].push((row, diff));
        }
        self.send(Action::Change(input, epoch, shares.into_iter().map(Mutex::new).collect()));
    }

    /// Ends an epoch of `inputs`, waits for the arrangements in `awaited`, and returns each worker's reports.
    pub fn finish(
        &self,
        epoch: u64,
        inputs: Vec<u64>,
        awaited: Vec<u64>,
        reports: bool,
        interrupt: Option<&AtomicBool>,
    ) -> Result<Vec<Vec<Report>>> {
        let (reply, replies) = sync_channel(self.workers);
        let mut all = BTreeMap::new();
        // The receiver is gone if the wait was interrupted.
        let reply = Box::new(move |worker: usize, reports: Vec<Report>| _ = reply.send((worker, reports)));
        self.send(Action::Finish(Arc::new(Finish { epoch, inputs, awaited, reports, reply })));
        while all.len() < self.workers {
            match replies.recv_timeout(POLL_INTERVAL) {
                Ok((worker, reports)) => _ = all.insert(worker, reports),
                Err(_) if interrupt.is_some_and(|interrupt| interrupt.load(Relaxed)) => {
                    return Err(Error::interrupted());
                }
                Err(RecvTimeoutError::Timeout) if !self.stopped.load(Relaxed) => {}
                Err(_) => return Err(Error::internal("a worker has stopped")),
            }
        }
        Ok(all.into_values().collect())
    }
}
