//! Wakes operators that have yielded for want of something that another thread provides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::RwLock;
use timely::scheduling::SyncActivator;

/// The operators of one job.
#[derive(Default)]
pub struct Sleepers(RwLock<Vec<(Arc<AtomicBool>, SyncActivator)>>);

/// One operator. It says that it is [`waiting`](Sleeper::waiting) before it looks for work, so
/// that a change which it then misses wakes it.
pub struct Sleeper(Arc<AtomicBool>);

impl Sleepers {
    pub fn add(&self, activator: SyncActivator) -> Sleeper {
        let waiting = Arc::new(AtomicBool::new(false));
        self.0.write().push((waiting.clone(), activator));
        Sleeper(waiting)
    }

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
