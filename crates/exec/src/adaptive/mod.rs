//! Adaptive compilation as in Grizzly: generic code, a short instrumented run, then specialised code behind guards.
//!
//! A worker only times its batches, and now and then hands one over as a sample. One thread, the *tuner*, runs
//! instrumented code on the sample. That changes no state, so the sample's rows count only once. If another variant is
//! clearly better, the tuner compiles it and installs it. Each worker picks it up at its next batch, and no worker
//! waits for another.

mod calls;
mod filters;
mod sampling;

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tailrace_common::Result;
use tailrace_common::error::counted;
use tailrace_jit::Scope;
use tailrace_kernels::Simd;
use tailrace_plan::job::Metrics;
use tailrace_plan::settings::Settings;

pub use self::calls::TextCall;
pub use self::filters::{EmitLoop, FilterOrder, Filters, spread_chunks};
use self::sampling::Sampler;
use crate::batch::Batch;
use crate::faults::FaultInjector;
use tailrace_common::panics::catch_panic;

/// Smaller batches are not sampled: they tell too little, and cost too little to matter.
const MIN_SAMPLE_ROWS: usize = 1024;

/// What all the code of a job is compiled with.
#[derive(Clone)]
pub struct CompileContext {
    /// The job's slots and build sides.
    pub scope: Arc<Scope>,
    /// The instruction set that kernels use.
    pub simd: Simd,
    /// Whether steps are profiled and specialised.
    pub adaptive: bool,
    /// Overrides the choice of variants in tests.
    pub faults: FaultInjector,
}

impl CompileContext {
    /// Returns the context for a job with the given settings.
    pub fn new(scope: Scope, settings: &Settings, faults: FaultInjector) -> CompileContext {
        CompileContext {
            scope: scope.into(),
            simd: Simd::choose(settings.simd.as_deref()),
            adaptive: settings.adaptive,
            faults,
        }
    }

    /// Returns the name of each slot, for showing expressions.
    pub fn names(&self) -> Vec<String> {
        self.scope.slots.iter().map(|slot| slot.name.clone()).collect()
    }
}

/// A step that can be run in several ways, all with the same results.
pub trait Tunable: Send + Sync + 'static {
    /// One way of running the step, with its compiled code.
    type Variant: Send + Sync;

    /// Profiles a sample, and records the findings in `metrics`. Returns a compiled variant if one is clearly better
    /// than the current one for such rows.
    fn profile(&self, sample: &Batch, current: &Self::Variant, metrics: &Metrics) -> Result<Option<Self::Variant>>;
}

/// A step, and the variant of it that workers should run.
pub struct Tuned<S: Tunable> {
    /// What all the variants have in common.
    pub step: S,
    variant: RwLock<Arc<S::Variant>>,
    /// Decides when to take a sample. It is `None` if the step is never profiled.
    sampler: Option<Mutex<Sampler>>,
    faults: FaultInjector,
    metrics: Arc<Metrics>,
}

type Task = Box<dyn FnOnce() + Send>;

/// The tuner's queue. If it is full, or the thread could not start, a sample is dropped.
static TUNER: LazyLock<SyncSender<Task>> = LazyLock::new(|| {
    const STACK_BYTES: usize = 64 << 20;
    let (sender, tasks) = sync_channel::<Task>(16);
    let thread = std::thread::Builder::new().name("tuner".into()).stack_size(STACK_BYTES);
    let _ = thread.spawn(move || tasks.into_iter().for_each(|task| task()));
    sender
});

impl<S: Tunable> Tuned<S> {
    /// Starts a step in its generic variant. It is profiled only if `has_choices` is true.
    pub fn new(
        step: S,
        generic: S::Variant,
        has_choices: bool,
        compile_context: &CompileContext,
        metrics: &Arc<Metrics>,
    ) -> Arc<Self> {
        if has_choices {
            let why =
                if compile_context.adaptive { "it has not run long enough to be profiled" } else { "adaptive is off" };
            metrics.choose("code", format!("generic, since {why}"));
        }
        let sampler = (has_choices && compile_context.adaptive).then(Mutex::default);
        let variant = RwLock::new(generic.into());
        let faults = compile_context.faults.clone();
        Arc::new(Tuned { step, variant, sampler, faults, metrics: metrics.clone() })
    }

    /// Returns the variant to run on the next batch.
    pub fn variant(&self) -> Arc<S::Variant> {
        self.variant.read().clone()
    }

    /// Records how long a batch took and whether many of its rows failed a guard, and samples it if that is due.
    pub fn observe(self: &Arc<Self>, batch: &Batch, time: Duration, has_missed: bool) {
        let Some(sampler) = &self.sampler else { return };
        if let Some(profiles_now) = self.faults.profiles_now() {
            if profiles_now {
                self.profile(batch);
            }
            return;
        }
        if batch.rows >= MIN_SAMPLE_ROWS && sampler.lock().wants_sample(batch.rows, time, has_missed, Instant::now()) {
            let tuned = Arc::downgrade(self);
            let sample = batch.clone();
            if TUNER
                .try_send(Box::new(move || {
                    if let Some(tuned) = tuned.upgrade() {
                        tuned.profile(&sample)
                    }
                }))
                .is_err()
            {
                sampler.lock().profiled(Duration::ZERO, false, Instant::now());
            }
        }
    }

    /// Profiles a sample, and installs a better variant if there is one. If profiling fails, the current variant stays.
    fn profile(&self, sample: &Batch) {
        let (Some(sampler), began) = (&self.sampler, Instant::now()) else { return };
        let outcome = catch_panic(|| self.step.profile(sample, &self.variant(), &self.metrics));
        self.faults.check_profiling(&outcome);
        let switches = outcome.ok().flatten().map(|variant| *self.variant.write() = variant.into()).is_some();
        let mut sampler = sampler.lock();
        sampler.profiled(began.elapsed(), switches, Instant::now());
        let profiles = counted(sampler.profiles, "profile");
        self.metrics.choose(
            "code",
            match sampler.switches {
                0 => format!("generic, since {profiles} found nothing better"),
                count => format!("specialised, after {profiles} and {}", counted(count, "change")),
            },
        );
    }
}

/// The most recently compiled variants, so that data which alternates between two shapes is not compiled for again.
pub struct Cache<K, V>(Mutex<Vec<(K, V)>>);

impl<K: PartialEq, V: Clone> Cache<K, V> {
    /// Returns a cache that holds one entry.
    pub fn with(key: K, value: V) -> Self {
        Cache(Mutex::new(vec![(key, value)]))
    }

    /// Returns the value for a key, calling `make` if the cache does not have it.
    pub fn get(&self, key: K, make: impl FnOnce(&K) -> V) -> V {
        const MAX_KEPT: usize = 16;
        let mut known = self.0.lock();
        let found = known.iter().position(|(cached, _)| *cached == key).map(|at| known.remove(at).1);
        let value = found.unwrap_or_else(|| make(&key));
        known.insert(0, (key, value.clone()));
        known.truncate(MAX_KEPT);
        value
    }
}

/// Formats a share as a percentage, with one decimal if it is under a tenth.
pub fn percent(share: f64) -> String {
    format!("{:.1$}%", 100.0 * share, usize::from(share > 0.0 && share < 0.1))
}
