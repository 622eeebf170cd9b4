//! Locks on rows and on whole relations, with deadlock detection.
//!
//! A lock on rows is a sorted set of keys, so a statement takes one lock however many rows it has. Requests are served
//! in the order in which they come, except that none waits behind a request that is itself waiting for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tailrace_common::{Error, Result};
use tailrace_views::KeySet;

/// How often a wait checks whether it has been interrupted or has timed out.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A larger set of keys stays a lock of its own, since merging it would hold up all other requests.
const MOST_MERGED_KEYS: usize = 4096;

/// A lock that is held or asked for.
#[derive(Clone)]
pub struct Lock {
    /// The id of a table or a stream, or [`Lock::CATALOG`].
    pub relation: u64,
    /// The keys of the rows. A lock with none is on the relation's definition, and never conflicts with one on rows.
    pub rows: Option<KeySet>,
    pub is_exclusive: bool,
}

impl Lock {
    /// The relation whose lock is held while a change to the catalog is committed.
    pub const CATALOG: u64 = u64::MAX;

    pub fn on(relation: u64, is_exclusive: bool) -> Lock {
        Lock { relation, rows: None, is_exclusive }
    }

    fn conflicts(&self, other: &Lock) -> bool {
        self.relation == other.relation
            && (self.is_exclusive || other.is_exclusive)
            && match (&self.rows, &other.rows) {
                (Some(ours), Some(theirs)) => ours.intersects(theirs),
                (ours, theirs) => ours.is_none() && theirs.is_none(),
            }
    }
}

/// The locks of an engine.
#[derive(Default)]
pub struct Locks {
    table: Mutex<LockTable>,
    changed: Condvar,
    last_owner: AtomicU64,
}

#[derive(Default)]
struct LockTable {
    /// Each lock with its owner.
    held: Vec<(u64, Lock)>,
    /// The requests that wait, oldest first.
    waiting: Vec<Request>,
}

struct Request {
    owner: u64,
    is_job: bool,
    lock: Lock,
    /// The owners that hold a conflicting lock, and those that have asked for one earlier.
    holders: Vec<u64>,
    ahead: Vec<u64>,
}

impl LockTable {
    fn holders(&self, owner: u64, lock: &Lock) -> Vec<u64> {
        let conflicting = self.held.iter().filter(|(other, held)| *other != owner && held.conflicts(lock));
        conflicting.map(|(other, _)| *other).collect()
    }

    /// Returns true if one of `owners` waits for `target`, directly or not. `awaited` gives those that a request counts
    /// as waiting for.
    fn leads_to(&self, owners: &[u64], target: u64, awaited: impl Fn(&Request) -> Vec<u64>) -> bool {
        let (mut unvisited, mut seen) = (owners.to_vec(), vec![]);
        while let Some(owner) = unvisited.pop() {
            if owner == target {
                return true;
            }
            if !seen.contains(&owner) {
                seen.push(owner);
                unvisited.extend(self.waiting.iter().filter(|request| request.owner == owner).flat_map(&awaited));
            }
        }
        false
    }

    /// Returns the owners of the earlier requests that a request must let go first.
    fn ahead(&self, owner: u64, lock: &Lock) -> Vec<u64> {
        let earlier = self.waiting.iter().take_while(|request| request.owner != owner);
        let awaited = |request: &Request| [self.holders(request.owner, &request.lock), request.ahead.clone()].concat();
        let conflicting = earlier.filter(|request| request.lock.conflicts(lock)).map(|request| request.owner);
        conflicting.filter(|other| !self.leads_to(&[*other], owner, awaited)).collect()
    }

    fn grant(&mut self, owner: u64, lock: Lock) {
        let is_alike = |(holder, held): &&mut (u64, Lock)| {
            (*holder, held.relation, held.is_exclusive) == (owner, lock.relation, lock.is_exclusive)
                && held.rows.is_some() == lock.rows.is_some()
        };
        match (self.held.iter_mut().rfind(is_alike).map(|(_, held)| &mut held.rows), &lock.rows) {
            (Some(None), _) => {}
            (Some(Some(held)), Some(keys)) if keys.bound() <= MOST_MERGED_KEYS => held.add(keys),
            _ => self.held.push((owner, lock)),
        }
    }
}

/// A transaction as the holder of locks. Dropping it releases them.
pub struct LockOwner {
    locks: Arc<Locks>,
    id: u64,
    /// A job has no client to run it again, so in a deadlock with a client it is the client that fails.
    is_job: bool,
    has_locked: AtomicBool,
}

impl LockOwner {
    pub fn new(locks: &Arc<Locks>, is_job: bool) -> LockOwner {
        LockOwner { locks: locks.clone(), id: locks.last_owner.fetch_add(1, Relaxed), is_job, has_locked: false.into() }
    }

    /// Takes a lock, and returns true, unless another owner holds one that conflicts.
    pub fn try_lock(&self, lock: Lock) -> bool {
        self.has_locked.store(true, Relaxed);
        let mut table = self.locks.table.lock();
        let is_free = table.holders(self.id, &lock).is_empty();
        if is_free {
            table.grant(self.id, lock);
        }
        is_free
    }

    /// Waits for a lock. Fails on a deadlock, after `timeout`, and if the caller is interrupted.
    pub fn lock(&self, lock: Lock, timeout: Option<Duration>, interrupt: &AtomicBool) -> Result<()> {
        self.has_locked.store(true, Relaxed);
        let mut table = self.locks.table.lock();
        let mut began = None;
        let outcome = loop {
            let (holders, ahead) = (table.holders(self.id, &lock), table.ahead(self.id, &lock));
            if holders.is_empty() && ahead.is_empty() {
                break Ok(());
            }
            let awaited = |other: &Request| if other.is_job || !self.is_job { other.holders.clone() } else { vec![] };
            if table.leads_to(&holders, self.id, awaited) {
                let error = Error::data("deadlock detected: this transaction and another each wait for the other");
                break Err(error.hint("run the transaction again, and take locks in one order").coded("40P01"));
            }
            let request = Request { owner: self.id, is_job: self.is_job, lock: lock.clone(), holders, ahead };
            match table.waiting.iter_mut().find(|request| request.owner == self.id) {
                Some(known) => *known = request,
                None => table.waiting.push(request),
            }
            match began.get_or_insert_with(Instant::now).elapsed() {
                waited if timeout.is_some_and(|timeout| waited >= timeout) => {
                    break Err(Error::data("canceling statement due to lock timeout").coded("55P03"));
                }
                // A job that is being stopped still makes its last commit, if it need only wait for another.
                waited if interrupt.load(Relaxed) && (!self.is_job || waited >= 50 * POLL_INTERVAL) => {
                    break Err(Error::interrupted());
                }
                _ => _ = self.locks.changed.wait_for(&mut table, POLL_INTERVAL),
            }
        };
        table.waiting.retain(|request| request.owner != self.id);
        match outcome {
            Ok(()) => table.grant(self.id, lock),
            Err(_) => _ = self.locks.changed.notify_all(),
        }
        outcome
    }

    /// Returns the locks that the owner holds.
    pub fn held(&self) -> Vec<Lock> {
        let table = self.locks.table.lock();
        table.held.iter().filter(|(owner, _)| *owner == self.id).map(|(_, lock)| lock.clone()).collect()
    }

    /// Releases all locks but those that the owner `held` at an earlier time.
    pub fn release_since(&self, held: Vec<Lock>) {
        if !self.has_locked.load(Relaxed) {
            return;
        }
        let mut table = self.locks.table.lock();
        let _released = Vec::from_iter(table.held.extract_if(.., |(owner, _)| *owner == self.id));
        self.has_locked.store(!held.is_empty(), Relaxed);
        table.held.extend(held.into_iter().map(|lock| (self.id, lock)));
        for request in table.waiting.iter_mut() {
            request.holders.retain(|holder| *holder != self.id);
        }
        drop(table);
        self.locks.changed.notify_all();
    }
}

impl Drop for LockOwner {
    fn drop(&mut self) {
        self.release_since(vec![]);
    }
}
