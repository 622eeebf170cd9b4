//! The memory pool: counts all state against `memory_limit`, and decides when it spills.
//!
//! The queries of an engine that have the same limit share one pool. *Memory pressure* begins somewhat before half of
//! the limit, since spilling state copies it. Under pressure fewer epochs are in flight, and whatever can spill does.
//! State that cannot spill is *pinned*. When pinned state alone passes the limit, the query that has the most fails.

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

use crate::faults::FaultInjector;

/// The memory that a step may use in the middle of an epoch, however low the limit is.
const WORKING_BYTES: usize = 32 << 20;
/// The memory that is left for the allocator, which keeps freed pages for a while.
const RESERVED_BYTES: usize = 64 << 20;

/// The memory pools of an engine, one for each limit that is in use.
#[derive(Default)]
pub struct Memory {
    pools: Mutex<Vec<Weak<Pool>>>,
    last_query: AtomicU64,
}

/// The memory that is counted against one limit.
struct Pool {
    limit_bytes: usize,
    bytes: AtomicUsize,
    pinned_bytes: AtomicUsize,
    consumers: Mutex<Vec<Weak<Consumer>>>,
}

impl Memory {
    /// Returns the size of the state of all queries.
    pub fn bytes(&self) -> usize {
        self.pools.lock().iter().filter_map(Weak::upgrade).map(|pool| pool.bytes.load(Relaxed)).sum()
    }

    /// Returns the budget of a new query that runs on `workers` workers.
    pub fn budget(&self, settings: &Settings, workers: usize) -> Budget {
        let limit_bytes = settings.memory_limit_bytes.unwrap_or_else(|| tailrace_kernels::memory_bytes() / 5 * 4);
        let limit_bytes = limit_bytes.min(1 << 56) as usize;
        let mut pools = self.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        let known = pools.iter().filter_map(Weak::upgrade).find(|pool| pool.limit_bytes == limit_bytes);
        let pool = known.unwrap_or_else(|| {
            let (bytes, pinned_bytes, consumers) = Default::default();
            let pool = Arc::new(Pool { limit_bytes, bytes, pinned_bytes, consumers });
            pools.push(Arc::downgrade(&pool));
            pool
        });
        let unit_bytes = (limit_bytes / 32 / workers).max(128 << 10);
        Budget { pool, query: self.last_query.fetch_add(1, Relaxed), unit_bytes, faults: FaultInjector::default() }
    }
}

/// One query's access to its memory pool.
#[derive(Clone)]
pub struct Budget {
    pool: Arc<Pool>,
    query: u64,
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

    /// Returns the limit of the query's pool.
    pub fn limit_bytes(&self) -> usize {
        self.pool.limit_bytes
    }

    /// Returns true if the pool is so full that state should spill.
    pub fn is_under_pressure(&self) -> bool {
        let max_bytes = self.limit_bytes() / 2 - (self.limit_bytes() / 6).min(RESERVED_BYTES);
        self.faults.memory_pressure(self.pool.bytes.load(Relaxed) > max_bytes)
    }

    /// Registers a step of the query that holds state. An out-of-memory error calls that state `what`, and suggests
    /// `cure`.
    pub fn consumer(&self, what: String, cure: &'static str, metrics: &Arc<Metrics>) -> Arc<Consumer> {
        let consumer =
            Arc::new(Consumer { budget: self.clone(), what, cure, metrics: metrics.clone(), pinned_bytes: 0.into() });
        let mut consumers = self.pool.consumers.lock();
        consumers.retain(|consumer| consumer.strong_count() > 0);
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

    /// Fails if pinned state has passed the limit and this query is to blame. The query with the most is to blame.
    /// Another is too if it is large and the pool is well past the limit, since the largest may have stopped growing.
    fn check(&self, limit_bytes: usize) -> Result<()> {
        let pinned = self.pool.pinned_bytes.load(Relaxed);
        if pinned <= limit_bytes {
            return Ok(());
        }
        let consumers: Vec<Arc<Consumer>> = self.pool.consumers.lock().iter().filter_map(Weak::upgrade).collect();
        let mut queries: HashMap<u64, usize> = HashMap::new();
        for consumer in &consumers {
            *queries.entry(consumer.budget.query).or_default() += consumer.pinned_bytes.load(Relaxed);
        }
        let pinned_here = queries.get(&self.query).copied().unwrap_or(0);
        let is_at_fault = queries.values().all(|other| *other <= pinned_here)
            || (pinned > limit_bytes / 4 * 5 && pinned_here > limit_bytes / 8);
        let steps = consumers.iter().filter(|consumer| is_at_fault && consumer.budget.query == self.query);
        match steps.map(|consumer| (consumer.pinned_bytes.load(Relaxed), consumer)).max_by_key(|(bytes, _)| *bytes) {
            Some((bytes, largest)) => Err(largest.too_large(bytes)),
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
    fn too_large(&self, bytes: usize) -> Error {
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

    /// Returns the limit that the state counts against.
    pub fn limit_bytes(&self) -> usize {
        self.consumer.budget.limit_bytes()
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
        budget.pool.pinned_bytes.fetch_add(pinned, Relaxed);
        budget.pool.bytes.fetch_add(all, Relaxed);
        metrics.grow(all as i64);
    }

    /// Records the size of the state, and fails if the query has run out of memory.
    pub fn set(&mut self, size: Size) -> Result<()> {
        self.set_within(size, 0)
    }

    fn set_within(&mut self, size: Size, allowed_bytes: usize) -> Result<()> {
        self.record(size);
        let budget = &self.consumer.budget;
        if size.pinned > 0 { budget.check(budget.limit_bytes().max(allowed_bytes)) } else { Ok(()) }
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
