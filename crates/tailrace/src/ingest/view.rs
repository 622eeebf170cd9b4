//! A query that views maintain: its arrangement, and the job that feeds it.

use std::sync::Arc;

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_plan::view::CLOCK;
use tailrace_views::{Arrangement, Views};

use super::ingestion::ViewIngestion;
use super::thread::IngestionThread;

/// Keeps a query's arrangement up to date for as long as it is held.
pub struct MaintainedView {
    // The thread is dropped first, since it commits to the arrangement.
    _thread: Option<IngestionThread>,
    ingestion: Option<Arc<Mutex<ViewIngestion>>>,
    pub arrangement: Arc<Arrangement>,
}

impl MaintainedView {
    /// Starts a thread for a live arrangement, if it changes without any write.
    pub fn start(
        views: &Arc<Views>,
        arrangement: Arc<Arrangement>,
        ingestion: Option<Arc<Mutex<ViewIngestion>>>,
    ) -> Result<MaintainedView> {
        let thread = IngestionThread::start(views, ingestion.as_ref(), arrangement.reads(CLOCK))?;
        Ok(MaintainedView { _thread: thread, ingestion, arrangement })
    }

    /// Wraps an arrangement that `EXPLAIN` has planned, and that never runs.
    pub fn unstarted(arrangement: Arc<Arrangement>) -> MaintainedView {
        MaintainedView { _thread: None, ingestion: None, arrangement }
    }

    /// Returns true if the view reads an input that never ends.
    pub fn is_fed(&self) -> bool {
        self.ingestion.is_some()
    }

    pub fn ingestion(&self) -> Option<&Mutex<ViewIngestion>> {
        self.ingestion.as_deref()
    }
}

impl AsRef<Arrangement> for MaintainedView {
    fn as_ref(&self) -> &Arrangement {
        &self.arrangement
    }
}
