//! Grizzly's loop: generic code, a short instrumented run, and then specialised code behind guards.
//!
//! A worker only times its frames, and now and then hands one over as a sample. One thread, the
//! *tuner*, runs instrumented code on that, which changes no state; the rows count where they always
//! do. If another variant is clearly better, the tuner compiles it and puts it in place. Each worker
//! takes it up at its next frame, and none waits for another.

mod calls;
mod filters;
mod grouping;
mod keys;
mod pace;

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

pub use self::calls::Calls;
pub use self::filters::{Filters, Loops, Sifting};
pub use self::grouping::Groupings;
use self::pace::Pace;
use crate::dice::Dice;
use crate::execution::guarded;
use crate::frame::Frame;
use crate::report::Report;

/// Fewer rows than this tell too little, and cost too little to matter.
const LEAST_SAMPLE_ROWS: usize = 1024;

/// What all code of a job is made with.
#[derive(Clone)]
pub struct Workshop {
    pub scope: Arc<Scope>,
    pub simd: Simd,
    pub adaptive: bool,
    pub dice: Dice,
    pub report: Arc<Report>,
}

impl Workshop {
    pub fn new(scope: Scope, settings: &Settings, dice: Dice, report: Arc<Report>) -> Workshop {
        Workshop {
            scope: scope.into(),
            simd: Simd::choose(settings.simd.as_deref()),
            adaptive: settings.adaptive,
            dice,
            report,
        }
    }

    fn names(&self) -> Vec<String> {
        self.scope.slots.iter().map(|slot| slot.name.clone()).collect()
    }
}

/// A step that can be run in several ways, all with the same results.
pub trait Subject: Send + Sync + 'static {
    type Variant: Send + Sync;

    /// A variant that is clearly better for rows like these, compiled. It tells the metrics what it found.
    fn study(&self, sample: &Frame, current: &Self::Variant, metrics: &Metrics) -> Result<Option<Self::Variant>>;
}

/// A step, and the variant of it that workers should run.
pub struct Tuned<S: Subject> {
    pub subject: S,
    variant: RwLock<Arc<S::Variant>>,
    /// If it is watched at all.
    pace: Option<Mutex<Pace>>,
    dice: Dice,
    metrics: Arc<Metrics>,
}

type Errand = Box<dyn FnOnce() + Send>;

/// The tuner's queue. If that is full, or the thread could not start, a sample is passed over.
static TUNER: LazyLock<SyncSender<Errand>> = LazyLock::new(|| {
    const STACK_BYTES: usize = 64 << 20;
    let (sender, errands) = sync_channel::<Errand>(16);
    let thread = std::thread::Builder::new().name("tuner".into()).stack_size(STACK_BYTES);
    let _ = thread.spawn(move || errands.into_iter().for_each(|errand| errand()));
    sender
});

impl<S: Subject> Tuned<S> {
    /// `has_choices` says whether there is anything to study.
    pub fn new(
        subject: S,
        generic: S::Variant,
        has_choices: bool,
        workshop: &Workshop,
        metrics: &Arc<Metrics>,
    ) -> Arc<Self> {
        if has_choices {
            let why = if workshop.adaptive { "it has not run long enough to be profiled" } else { "adaptive is off" };
            metrics.choose("code", format!("generic, since {why}"));
        }
        let pace = (has_choices && workshop.adaptive).then(Mutex::default);
        let (variant, dice) = (RwLock::new(generic.into()), workshop.dice.clone());
        Arc::new(Tuned { subject, variant, pace, dice, metrics: metrics.clone() })
    }

    pub fn variant(&self) -> Arc<S::Variant> {
        self.variant.read().clone()
    }

    /// Notes that a frame took so long, and whether many of its rows failed a guard.
    pub fn observe(self: &Arc<Self>, frame: &Frame, time: Duration, has_missed: bool) {
        let Some(pace) = &self.pace else { return };
        if let Some(roll) = self.dice.roll(8) {
            return if roll == 0 {
                self.study(frame)
            };
        }
        if frame.rows >= LEAST_SAMPLE_ROWS && pace.lock().wants_sample(frame.rows, time, has_missed, Instant::now()) {
            let (tuned, sample) = (Arc::downgrade(self), frame.clone());
            if TUNER.try_send(Box::new(move || tuned.upgrade().into_iter().for_each(|own| own.study(&sample)))).is_err()
            {
                pace.lock().studied(Duration::ZERO, false, Instant::now());
            }
        }
    }

    /// If the study fails, the variant that runs stays.
    fn study(&self, sample: &Frame) {
        let (Some(pace), began) = (&self.pace, Instant::now()) else { return };
        let outcome = guarded(|| self.subject.study(sample, &self.variant(), &self.metrics));
        assert!(
            outcome.is_ok() || self.dice.roll(1).is_none(),
            "{}",
            outcome.err().map_or(String::new(), |e| e.to_string())
        );
        let switches = outcome.ok().flatten().map(|variant| *self.variant.write() = variant.into()).is_some();
        let mut pace = pace.lock();
        pace.studied(began.elapsed(), switches, Instant::now());
        let profiles = counted(pace.studies, "profile");
        self.metrics.choose(
            "code",
            match pace.switches {
                0 => format!("generic, since {profiles} found nothing better"),
                count => format!("specialised, after {profiles} and {}", counted(count, "change")),
            },
        );
    }
}

/// Code that has been compiled, so that data which flips back and forth finds it again.
struct Cache<K, V>(Mutex<Vec<(K, V)>>);

impl<K: PartialEq, V: Clone> Cache<K, V> {
    fn with(key: K, value: V) -> Self {
        Cache(Mutex::new(vec![(key, value)]))
    }

    fn get(&self, key: K, make: impl FnOnce(&K) -> V) -> V {
        const MOST_KEPT: usize = 16;
        let mut known = self.0.lock();
        let found = known.iter().position(|(own, _)| *own == key).map(|at| known.remove(at).1);
        let value = found.unwrap_or_else(|| make(&key));
        known.insert(0, (key, value.clone()));
        known.truncate(MOST_KEPT);
        value
    }
}

fn percent(share: f64) -> String {
    format!("{:.1$}%", 100.0 * share, usize::from(share > 0.0 && share < 0.1))
}
