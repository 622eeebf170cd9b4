//! Wakes the timely operators that have yielded because they wait for another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::RwLock;
use timely::scheduling::SyncActivator;

/// The timely operators of one job, any of which may be waiting.
#[derive(Default)]
pub struct Sleepers(RwLock<Vec<(Arc<AtomicBool>, SyncActivator)>>);

/// One operator's flag. The operator sets it with [`Sleeper::waiting`] before it looks for work, so that a change which
/// it then misses still wakes it.
pub struct Sleeper(Arc<AtomicBool>);

impl Sleepers {
    pub fn add(&self, activator: SyncActivator) -> Sleeper {
        let waiting = Arc::new(AtomicBool::new(false));
        self.0.write().push((waiting.clone(), activator));
        Sleeper(waiting)
    }

    /// Schedules every operator that is waiting.
    pub fn wake(&self) {
        for (waiting, activator) in self.0.read().iter() {
            if waiting.load(SeqCst) && waiting.swap(false, SeqCst) {
                // This fails only if the worker is gone, and then nothing waits.
                let _ = activator.activate();
            }
        }
    }
}

impl Sleeper {
    pub fn waiting(&self, waiting: bool) {
        self.0.store(waiting, SeqCst);
    }
}
