//! Commits the changes to a view that no write causes: the results of a job that reads a file or has a timer, and the
//! passing of time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_views::{Commit, Views};

use super::ingestion::ViewIngestion;
use crate::runtime::Ingestion;

/// How often the clock is read for views that filter on it.
const CLOCK_TICK: Duration = Duration::from_millis(100);

/// The thread that commits what no write causes. It ends when this is dropped.
pub struct IngestionThread(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl IngestionThread {
    /// Starts a thread, if the view's job has results that no write causes, or if the view reads the clock.
    pub fn start(
        views: &Arc<Views>,
        ingestion: Option<&Arc<Mutex<ViewIngestion>>>,
        reads_clock: bool,
    ) -> Result<Option<IngestionThread>> {
        let execution = ingestion.and_then(|ingestion| ingestion.lock().execution().cloned());
        let mut source = ingestion.cloned().zip(execution.filter(|execution| execution.runs_without_push()));
        if source.is_none() && !reads_clock {
            return Ok(None);
        }
        let views = views.clone();
        let feeds = source.as_ref().map_or(vec![], |(ingestion, _)| ingestion.lock().feeds());
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let thread = move || {
            let mut ticked = Instant::now();
            let mut seen = 0;
            while !stopped.load(Relaxed) {
                match &source {
                    Some((_, execution)) => {
                        execution.wait(CLOCK_TICK, || execution.epoch() > seen || execution.has_results())
                    }
                    None => std::thread::park_timeout(CLOCK_TICK),
                }
                if feeds.iter().any(|feed| views.wait_for_room(*feed, &stopped).is_err()) {
                    return;
                }
                let mut commit = Commit::default();
                if reads_clock && ticked.elapsed() >= CLOCK_TICK {
                    commit.tick();
                    ticked = Instant::now();
                }
                let mut locked = source.as_ref().map(|(ingestion, execution)| (ingestion.lock(), execution));
                if let Some((ingestion, execution)) = &mut locked {
                    seen = execution.epoch();
                    ingestion.drain(&mut commit);
                }
                views.commit(commit);
                let has_ended = locked.is_some_and(|(ingestion, _)| ingestion.execution().is_none());
                source.take_if(|_| has_ended);
            }
        };
        let thread = std::thread::Builder::new().spawn(thread).map_err(|error| Error::io("start a thread", error))?;
        Ok(Some(IngestionThread(stop, Some(thread))))
    }
}

impl Drop for IngestionThread {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        if let Some(thread) = self.1.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
