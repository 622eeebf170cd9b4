//! The memory pool: counts all state against `memory_limit`, and decides when it spills.
//!
//! An engine has one pool. A query may have a lower limit of its own, which is then its *share* of the pool. *Memory
//! pressure* begins somewhat before half of either limit, since spilling state copies it. Under pressure fewer epochs
//! are in flight, and whatever can spill does. State that cannot spill is *pinned*. When pinned state alone passes the
//! pool's limit, the query that has the most fails.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tailrace_common::text::size::show_bytes;
use tailrace_common::{Error, Result};
use tailrace_plan::job::Metrics;

use crate::faults::FaultInjector;

/// The memory that a step may use in the middle of an epoch, however low the limit is.
const WORKING_BYTES: usize = 32 << 20;
/// The memory that is left for the allocator, which keeps freed pages for a while.
const RESERVED_BYTES: usize = 64 << 20;

/// The memory pool of an engine.
#[derive(Clone)]
pub struct Memory(Arc<Pool>);

struct Pool {
    usage: Usage,
    consumers: Mutex<Vec<Weak<Consumer>>>,
}

/// The memory that is counted against one limit.
struct Usage {
    limit_bytes: AtomicUsize,
    bytes: AtomicUsize,
    pinned_bytes: AtomicUsize,
}

impl Usage {
    fn new(limit_bytes: usize) -> Usage {
        Usage { limit_bytes: limit_bytes.into(), bytes: 0.into(), pinned_bytes: 0.into() }
    }

    fn is_under_pressure(&self) -> bool {
        let limit_bytes = self.limit_bytes.load(Relaxed);
        self.bytes.load(Relaxed) > limit_bytes / 2 - (limit_bytes / 6).min(RESERVED_BYTES)
    }

    /// Returns true if pinned state takes more than `quarters` quarters of the limit, and more than `allowed_bytes`.
    fn is_past(&self, quarters: usize, allowed_bytes: usize) -> bool {
        self.pinned_bytes.load(Relaxed) > allowed_bytes.max(self.limit_bytes.load(Relaxed) / 4 * quarters)
    }
}

/// A limit that nothing reaches, and that arithmetic on it cannot overflow.
const NO_LIMIT: usize = 1 << 56;

impl Default for Memory {
    fn default() -> Memory {
        let memory = Memory(Arc::new(Pool { usage: Usage::new(0), consumers: Mutex::default() }));
        memory.set_limit(None);
        memory
    }
}

impl Memory {
    /// Sets the pool's limit, which is four fifths of what the process may use if none is given.
    pub fn set_limit(&self, limit_bytes: Option<u64>) {
        let limit_bytes = limit_bytes.unwrap_or_else(|| tailrace_kernels::memory_bytes() / 5 * 4);
        self.0.usage.limit_bytes.store(limit_bytes.min(NO_LIMIT as u64) as usize, Relaxed);
    }

    /// Returns the pool's limit.
    pub fn limit_bytes(&self) -> usize {
        self.0.usage.limit_bytes.load(Relaxed)
    }

    /// Returns the size of the state of all queries.
    pub fn bytes(&self) -> usize {
        self.0.usage.bytes.load(Relaxed)
    }

    /// Returns true if the state that cannot spill has passed the limit.
    pub fn is_full(&self) -> bool {
        self.0.usage.is_past(4, 0)
    }

    /// Returns the budget of a new query that runs on `workers` workers. A `limit_bytes` below the pool's is its share.
    pub fn budget(&self, limit_bytes: Option<u64>, workers: usize) -> Budget {
        let share = limit_bytes.filter(|share| *share < self.limit_bytes() as u64).map(|share| share as usize);
        Budget {
            pool: self.0.clone(),
            share: Usage::new(share.unwrap_or(NO_LIMIT)).into(),
            unit_bytes: (share.unwrap_or(self.limit_bytes()) / 32 / workers).max(128 << 10),
            faults: FaultInjector::default(),
        }
    }
}

/// One query's access to the memory pool.
#[derive(Clone)]
pub struct Budget {
    pool: Arc<Pool>,
    /// The query's own memory, and its own limit.
    share: Arc<Usage>,
    /// The least that one worker's share of a step spills at a time. Other buffer sizes are multiples of it.
    pub unit_bytes: usize,
    /// Overrides the query's choices in tests.
    pub faults: FaultInjector,
}

impl Budget {
    /// Returns this budget for a query whose choices a fault injector overrides.
    pub fn with_faults(self, faults: FaultInjector) -> Budget {
        Budget { unit_bytes: faults.spill_unit_bytes(self.unit_bytes), faults, ..self }
    }

    /// Returns the most that the query may use.
    pub fn limit_bytes(&self) -> usize {
        self.share.limit_bytes.load(Relaxed).min(self.pool_bytes())
    }

    /// Returns the limit of the whole pool.
    pub fn pool_bytes(&self) -> usize {
        self.pool.usage.limit_bytes.load(Relaxed)
    }

    /// Returns true if the pool, or the query's share, is so full that state should spill.
    pub fn is_under_pressure(&self) -> bool {
        self.faults.memory_pressure(self.pool.usage.is_under_pressure() || self.share.is_under_pressure())
    }

    /// Returns true if pinned state has passed the query's share or the pool's limit by a quarter.
    pub fn is_far_past_limit(&self) -> bool {
        self.share.is_past(5, WORKING_BYTES) || self.pool.usage.is_past(5, WORKING_BYTES)
    }

    /// Registers a step of the query that holds state. An out-of-memory error calls that state `what`, and suggests
    /// `cure`.
    pub fn consumer(&self, what: String, cure: &'static str, metrics: &Arc<Metrics>) -> Arc<Consumer> {
        let consumer =
            Arc::new(Consumer { budget: self.clone(), what, cure, metrics: metrics.clone(), pinned_bytes: 0.into() });
        let mut consumers = self.pool.consumers.lock();
        if consumers.len() == consumers.capacity() {
            consumers.retain(|consumer| consumer.strong_count() > 0);
            let live = consumers.len();
            consumers.reserve(live);
        }
        consumers.push(Arc::downgrade(&consumer));
        consumer
    }

    /// Returns a consumer for a step that pins nothing, and so is never blamed for running out of memory.
    pub fn unpinned_consumer(&self, metrics: &Arc<Metrics>) -> Arc<Consumer> {
        Arc::new(Consumer {
            budget: self.clone(),
            what: String::new(),
            cure: "",
            metrics: metrics.clone(),
            pinned_bytes: 0.into(),
        })
    }

    /// Fails if the query's pinned state has passed its share, or if the pool's has passed its limit and this query is
    /// to blame. The query with the most is to blame. Another is too if it is large and the pool is well past the
    /// limit, since the largest may have stopped growing. Nothing fails within `allowed_bytes`.
    fn check(&self, allowed_bytes: usize) -> Result<()> {
        let is_past_share = self.share.is_past(4, allowed_bytes);
        if !is_past_share && !self.pool.usage.is_past(4, allowed_bytes) {
            return Ok(());
        }
        let consumers: Vec<Arc<Consumer>> = self.pool.consumers.lock().iter().filter_map(Weak::upgrade).collect();
        let pinned_here = self.share.pinned_bytes.load(Relaxed);
        let is_this_query = |consumer: &&Arc<Consumer>| Arc::ptr_eq(&consumer.budget.share, &self.share);
        let mut others = consumers.iter().filter(|consumer| !is_this_query(consumer));
        let is_at_fault = is_past_share
            || others.all(|other| other.budget.share.pinned_bytes.load(Relaxed) <= pinned_here)
            || (self.pool.usage.is_past(5, allowed_bytes) && pinned_here > self.limit_bytes().max(allowed_bytes) / 8);
        let steps = consumers.iter().filter(|consumer| is_at_fault && is_this_query(consumer));
        match steps.max_by_key(|consumer| consumer.pinned_bytes.load(Relaxed)) {
            Some(largest) => Err(largest.too_large(largest.pinned_bytes.load(Relaxed))),
            None => Ok(()),
        }
    }
}

/// A step of a query that holds state, summed over all workers.
pub struct Consumer {
    /// The budget of the step's query.
    pub budget: Budget,
    what: String,
    cure: &'static str,
    /// The step's metrics, which show its size and what it has spilled.
    pub metrics: Arc<Metrics>,
    pinned_bytes: AtomicUsize,
}

impl Consumer {
    /// Returns the error for state of this step that has grown to `bytes`.
    pub fn too_large(&self, bytes: usize) -> Error {
        let [bytes, limit] = [bytes, self.budget.limit_bytes()].map(|bytes| show_bytes(bytes as u64));
        Error::data(format!("out of memory: {} grew to {bytes} and cannot spill; memory_limit is {limit}", self.what))
            .hint(format!("raise memory_limit, or {}", self.cure))
            .coded("53200")
    }

    /// Fails if the step may not load this many bytes at once.
    pub fn allow(&self, bytes: usize) -> Result<()> {
        if bytes > self.budget.limit_bytes().max(WORKING_BYTES) { Err(self.too_large(bytes)) } else { Ok(()) }
    }
}

/// The size of some state, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Size {
    /// The bytes that must stay in memory.
    pub pinned: usize,
    /// The bytes that can spill to disk.
    pub movable: usize,
}

impl Size {
    /// Returns the size of state that cannot spill.
    pub fn pinned(bytes: usize) -> Size {
        Size { pinned: bytes, movable: 0 }
    }

    /// Returns the size of state that can spill.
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

/// Returns the memory of a vector's buffer, without what its items own.
pub fn vector_bytes<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}

/// Measures one worker's share of a [`Consumer`]. That share counts against the limit until the meter is dropped.
pub struct Meter {
    consumer: Arc<Consumer>,
    size: Size,
    /// The input that has arrived since the state was last measured, and the time at which it is measured regardless.
    arrived_bytes: usize,
    due: Instant,
}

impl Meter {
    /// Returns a meter at zero.
    pub fn new(consumer: &Arc<Consumer>) -> Meter {
        Meter { consumer: consumer.clone(), size: Size::default(), arrived_bytes: 0, due: Instant::now() }
    }

    /// Returns a meter for state that only one thread holds. See [`Budget::consumer`] for `what` and `cure`.
    pub fn alone(budget: &Budget, what: String, cure: &'static str) -> Meter {
        Meter::new(&budget.consumer(what, cure, &Arc::default()))
    }

    /// Returns the step that the state belongs to.
    pub fn consumer(&self) -> &Consumer {
        &self.consumer
    }

    /// Returns the size that was last recorded.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Records the size of the state without checking the limit.
    pub fn record(&mut self, size: Size) {
        let Consumer { budget, metrics, pinned_bytes, .. } = &*self.consumer;
        let before = std::mem::replace(&mut self.size, size);
        let pinned = size.pinned.wrapping_sub(before.pinned);
        let all = pinned.wrapping_add(size.movable.wrapping_sub(before.movable));
        pinned_bytes.fetch_add(pinned, Relaxed);
        for usage in [&budget.pool.usage, &budget.share] {
            usage.pinned_bytes.fetch_add(pinned, Relaxed);
            usage.bytes.fetch_add(all, Relaxed);
        }
        metrics.grow(all as i64);
    }

    /// Records the size of the state, and fails if the query has run out of memory.
    pub fn set(&mut self, size: Size) -> Result<()> {
        self.set_within(size, 0)
    }

    fn set_within(&mut self, size: Size, allowed_bytes: usize) -> Result<()> {
        self.record(size);
        if size.pinned > 0 { self.consumer.budget.check(allowed_bytes) } else { Ok(()) }
    }

    /// Records the arrival of input, which may have made the state that much larger.
    pub fn note_input(&mut self, bytes: usize) {
        self.arrived_bytes += bytes;
    }

    /// Measures some state if that is due, spills it if it should spill, and fails if the query has run out of memory.
    /// Measuring may walk all the state, so it is due only after much input or a long time. `is_working` says that the
    /// step is in the middle of an epoch.
    pub fn enforce<S: Spillable + ?Sized>(&mut self, state: &mut S, is_working: bool) -> Result<()> {
        const TIME_SHARE: u32 = 200;
        let began = Instant::now();
        let unit_bytes = self.consumer.budget.unit_bytes;
        if self.arrived_bytes < unit_bytes && began < self.due {
            return Ok(());
        }
        let mut size = state.size();
        self.due = began + began.elapsed() * TIME_SHARE;
        self.record(Size { movable: size.movable, ..self.size });
        if size.movable >= unit_bytes
            && (size.movable / unit_bytes >= state.max_units() || self.consumer.budget.is_under_pressure())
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

/// State that a [`Meter`] can measure and spill.
pub trait Spillable {
    /// Returns the memory that the state holds.
    fn size(&self) -> Size;

    /// Moves as much as possible to disk, or on to a step that can spill it.
    fn spill(&mut self) -> Result<()>;

    /// Returns the size, in units of [`Budget::unit_bytes`], at which the state spills even without memory pressure.
    fn max_units(&self) -> usize {
        usize::MAX
    }
}
