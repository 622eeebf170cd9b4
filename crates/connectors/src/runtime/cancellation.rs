//! Ends a connector's waits when no one wants their outcome, or when the user has interrupted a while ago.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How often a wait checks whether it has been cancelled.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a sink still tries to deliver what it has, once it is interrupted.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Cancellation {
    is_unwanted: Arc<AtomicBool>,
    interrupt: Arc<AtomicBool>,
    interrupted: Arc<OnceLock<Instant>>,
}

/// Dropping this ends the waits of its [`Cancellation`].
pub struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Cancellation {
    pub fn after(interrupt: &Arc<AtomicBool>) -> Cancellation {
        Cancellation { interrupt: interrupt.clone(), ..Cancellation::default() }
    }

    pub fn cancel_on_drop(&self) -> CancelOnDrop {
        CancelOnDrop(self.is_unwanted.clone())
    }

    pub fn is_due(&self) -> bool {
        self.is_unwanted.load(Relaxed)
            || (self.interrupt.load(Relaxed) && self.interrupted.get_or_init(Instant::now).elapsed() > GRACE)
    }

    pub fn check(&self) -> std::io::Result<()> {
        if self.is_due() { Err(std::io::Error::other("the wait was interrupted")) } else { Ok(()) }
    }

    /// Sleeps for a time, and returns false if the sleep was cancelled.
    pub fn sleep(&self, time: Duration) -> bool {
        let began = Instant::now();
        while !self.is_due() {
            let Some(left) = time.checked_sub(began.elapsed()) else { return true };
            std::thread::sleep(left.min(POLL_INTERVAL));
        }
        false
    }
}

/// Returns waiting times that grow by half each time, from 25 ms up to `most`.
pub fn backoff(most: Duration) -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(25)), move |last| Some((*last * 3 / 2).min(most)))
}
