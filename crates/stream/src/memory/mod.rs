//! `memory_limit`: the count of all state, and what is done as it nears the limit.
//!
//! The queries of an engine that have the same limit share it. Before half of it memory is *tight*,
//! since moving state copies it: fewer epochs are under way, and whatever can go to disk does. What
//! cannot is *pinned*. When that alone passes the limit, the query that has the most of it fails.

mod disk;
mod pile;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_common::text::size::show_bytes;
use tailrace_common::{Error, Result};
use tailrace_plan::job::Metrics;
use tailrace_plan::settings::Settings;

pub use self::disk::{Disk, Run};
pub use self::pile::{Buckets, MOST_BUCKETS, Pile, joined};
use crate::dice::Dice;

/// What a step may have in hand in the middle of an epoch, however low the limit is.
const WORKING_BYTES: usize = 32 << 20;
/// What is left for the allocator, which keeps freed memory for a while.
const RESERVED_BYTES: usize = 64 << 20;

/// The state of all of an engine's queries.
#[derive(Default)]
pub struct Memory {
    pools: Mutex<Vec<Weak<Pool>>>,
    last_query: AtomicU64,
}

/// The queries that have one limit.
struct Pool {
    limit_bytes: usize,
    bytes: AtomicUsize,
    pinned_bytes: AtomicUsize,
    holders: Mutex<Vec<Weak<Holder>>>,
}

impl Memory {
    /// The bytes of all state.
    pub fn bytes(&self) -> usize {
        self.pools.lock().iter().filter_map(Weak::upgrade).map(|pool| pool.bytes.load(Relaxed)).sum()
    }

    /// The budget of a new query, which runs on so many workers.
    pub fn budget(&self, settings: &Settings, workers: usize) -> Budget {
        let limit_bytes = settings.memory_limit_bytes.unwrap_or_else(|| tailrace_kernels::memory_bytes() / 5 * 4);
        let (limit_bytes, mut pools) = (limit_bytes.min(1 << 56) as usize, self.pools.lock());
        pools.retain(|pool| pool.strong_count() > 0);
        let known = pools.iter().filter_map(Weak::upgrade).find(|pool| pool.limit_bytes == limit_bytes);
        let pool = known.unwrap_or_else(|| {
            let (bytes, pinned_bytes, holders) = Default::default();
            let pool = Arc::new(Pool { limit_bytes, bytes, pinned_bytes, holders });
            pools.push(Arc::downgrade(&pool));
            pool
        });
        let unit_bytes = (limit_bytes / 32 / workers).max(128 << 10);
        Budget { pool, query: self.last_query.fetch_add(1, Relaxed), unit_bytes, dice: Dice::default() }
    }
}

/// One query's way to its limit.
#[derive(Clone)]
pub struct Budget {
    pool: Arc<Pool>,
    query: u64,
    /// The least that one worker's share of a step spills at a time. Other sizes are in proportion.
    pub(crate) unit_bytes: usize,
    pub(crate) dice: Dice,
}

impl Budget {
    /// The same, but tight at random, and in units so small that a few rows make many pieces.
    pub fn by_chance(self, dice: Dice) -> Budget {
        Budget { unit_bytes: dice.roll(4).map_or(self.unit_bytes, |roll| 256 << (2 * roll)), dice, ..self }
    }

    /// The limit.
    pub fn limit_bytes(&self) -> usize {
        self.pool.limit_bytes
    }

    pub(crate) fn is_tight(&self) -> bool {
        let most_bytes = self.limit_bytes() / 2 - (self.limit_bytes() / 6).min(RESERVED_BYTES);
        self.dice.roll(4).map_or_else(|| self.pool.bytes.load(Relaxed) > most_bytes, |roll| roll == 0)
    }

    /// For a step of the query. An error calls its state `what`, and gives the `cure`.
    pub fn holder(&self, what: String, cure: &'static str, metrics: &Arc<Metrics>) -> Arc<Holder> {
        let holder =
            Arc::new(Holder { budget: self.clone(), what, cure, metrics: metrics.clone(), pinned_bytes: 0.into() });
        let mut holders = self.pool.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(Arc::downgrade(&holder));
        holder
    }

    /// For a step that pins nothing.
    pub(crate) fn mover(&self, metrics: &Arc<Metrics>) -> Arc<Holder> {
        Arc::new(Holder {
            budget: self.clone(),
            what: String::new(),
            cure: "",
            metrics: metrics.clone(),
            pinned_bytes: 0.into(),
        })
    }

    /// Fails if pinned state has passed the limit, by this query's fault. One that is not the
    /// largest is at fault only if it is large, and the largest has stopped growing.
    fn check(&self, limit_bytes: usize) -> Result<()> {
        let pinned = self.pool.pinned_bytes.load(Relaxed);
        if pinned <= limit_bytes {
            return Ok(());
        }
        let holders: Vec<Arc<Holder>> = self.pool.holders.lock().iter().filter_map(Weak::upgrade).collect();
        let mut queries: HashMap<u64, usize> = HashMap::new();
        holders.iter().for_each(|own| *queries.entry(own.budget.query).or_default() += own.pinned_bytes.load(Relaxed));
        let own = queries.get(&self.query).copied().unwrap_or(0);
        let is_at_fault =
            queries.values().all(|other| *other <= own) || (pinned > limit_bytes / 4 * 5 && own > limit_bytes / 8);
        let steps = holders.iter().filter(|holder| is_at_fault && holder.budget.query == self.query);
        match steps.map(|holder| (holder.pinned_bytes.load(Relaxed), holder)).max_by_key(|(bytes, _)| *bytes) {
            Some((bytes, largest)) => Err(largest.too_large(bytes)),
            None => Ok(()),
        }
    }
}

/// A step that holds state, on all workers.
pub struct Holder {
    pub(crate) budget: Budget,
    what: String,
    cure: &'static str,
    pub(crate) metrics: Arc<Metrics>,
    pinned_bytes: AtomicUsize,
}

impl Holder {
    fn too_large(&self, bytes: usize) -> Error {
        let [bytes, limit] = [bytes, self.budget.limit_bytes()].map(|bytes| show_bytes(bytes as u64));
        Error::data(format!("out of memory: {} grew to {bytes} and cannot spill; memory_limit is {limit}", self.what))
            .hint(format!("raise memory_limit, or {}", self.cure))
            .coded("53200")
    }

    /// Fails if so much is too much to have in hand at once.
    pub(crate) fn allow(&self, bytes: usize) -> Result<()> {
        if bytes > self.budget.limit_bytes().max(WORKING_BYTES) { Err(self.too_large(bytes)) } else { Ok(()) }
    }
}

/// The bytes of some state.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// Those that must stay in memory.
    pub pinned: usize,
    /// Those that can go to disk.
    pub movable: usize,
}

impl Size {
    /// Of state that cannot spill.
    pub fn pinned(bytes: usize) -> Size {
        Size { pinned: bytes, movable: 0 }
    }

    /// Of state that can.
    pub fn movable(bytes: usize) -> Size {
        Size { pinned: 0, movable: bytes }
    }
}

impl std::ops::Add for Size {
    type Output = Size;

    fn add(self, other: Size) -> Size {
        Size { pinned: self.pinned + other.pinned, movable: self.movable + other.movable }
    }
}

/// The memory that a vector holds itself.
pub(crate) fn vector_bytes<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}

/// One worker's share of a [`Holder`]. It counts until it is dropped.
pub struct Meter {
    holder: Arc<Holder>,
    size: Size,
    /// What has come since the state was measured, and when measuring it again is next worth the time.
    arrived_bytes: usize,
    due: Instant,
}

impl Meter {
    /// With nothing yet.
    pub fn new(holder: &Arc<Holder>) -> Meter {
        Meter { holder: holder.clone(), size: Size::default(), arrived_bytes: 0, due: Instant::now() }
    }

    /// For state that one thread holds.
    pub fn alone(budget: &Budget, what: String, cure: &'static str) -> Meter {
        Meter::new(&budget.holder(what, cure, &Arc::default()))
    }

    /// The limit that it counts against.
    pub fn limit_bytes(&self) -> usize {
        self.holder.budget.limit_bytes()
    }

    /// How large the state was last said to be.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Says how large the state is, whatever the limit.
    pub fn record(&mut self, size: Size) {
        let (Holder { budget, metrics, pinned_bytes, .. }, before) =
            (&*self.holder, std::mem::replace(&mut self.size, size));
        let pinned = size.pinned.wrapping_sub(before.pinned);
        let all = pinned.wrapping_add(size.movable.wrapping_sub(before.movable));
        pinned_bytes.fetch_add(pinned, Relaxed);
        budget.pool.pinned_bytes.fetch_add(pinned, Relaxed);
        budget.pool.bytes.fetch_add(all, Relaxed);
        metrics.grow(all as i64);
    }

    /// Says how large the state is. If it has grown too large, the query must fail.
    pub fn set(&mut self, size: Size) -> Result<()> {
        self.set_within(size, 0)
    }

    fn set_within(&mut self, size: Size, allowed_bytes: usize) -> Result<()> {
        self.record(size);
        let budget = &self.holder.budget;
        if size.pinned > 0 { budget.check(budget.limit_bytes().max(allowed_bytes)) } else { Ok(()) }
    }

    /// Notes input that may have made the state so much larger.
    pub(crate) fn expect(&mut self, bytes: usize) {
        self.arrived_bytes += bytes;
    }

    /// Measures some state if that is due, and has it spill if it should. Measuring may walk all of
    /// it, so it is due after much input or a long time. `is_working` says that an epoch is half done.
    pub(crate) fn keep<S: State + ?Sized>(&mut self, state: &mut S, is_working: bool) -> Result<()> {
        const TIME_SHARE: u32 = 200;
        let (began, unit_bytes) = (Instant::now(), self.holder.budget.unit_bytes);
        if self.arrived_bytes < unit_bytes && began < self.due {
            return Ok(());
        }
        let mut size = state.size();
        self.due = began + began.elapsed() * TIME_SHARE;
        self.record(Size { movable: size.movable, ..self.size });
        if size.movable >= unit_bytes
            && (size.movable / unit_bytes >= state.most_units() || self.holder.budget.is_tight())
        {
            state.spill()?;
            size = state.size();
        }
        self.arrived_bytes = 0;
        self.set_within(size, if is_working { WORKING_BYTES } else { 0 })
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.record(Size::default());
    }
}

/// What a [`Meter`] measures.
pub trait State {
    /// The memory that it holds.
    fn size(&self) -> Size;

    /// Moves what it can out of memory, or on to a step that can.
    fn spill(&mut self) -> Result<()>;

    /// The units of its budget from which it does so even if memory is not tight.
    fn most_units(&self) -> usize {
        usize::MAX
    }
}
