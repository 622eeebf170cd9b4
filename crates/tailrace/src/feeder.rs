//! Takes the results of a job that never ends into views.
//!
//! Results are taken only by whoever has the right to commit. A write to a stream takes all that it
//! causes, into its own commit. What comes of itself, from a file or a timer, a pump takes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use parking_lot::Mutex;
use tailrace_plan::view::Feed;
use tailrace_plan::{Error, Result, types};
use tailrace_views::row::{self, Row};
use tailrace_views::{Arrangement, Changes, Committer, Diff, Views, codec};

use crate::run::{Run, Step};

/// How often the clock is read for views that filter on it.
const CLOCK_TICK: Duration = Duration::from_millis(100);
/// How long a pump gathers results for one commit.
const GATHERING: Duration = Duration::from_millis(10);

/// A batch's rows. If it is of a changelog, its first column says whether each comes or goes.
pub fn changes(batch: &RecordBatch, has_op: bool) -> Result<Changes> {
    let (ops, mut changes) =
        (has_op.then(|| batch.column(0).as_string::<i32>()), Changes::with_capacity(batch.num_rows()));
    codec::encode(&batch.columns()[usize::from(has_op)..], batch.num_rows(), |row| {
        changes.push((Row::new(row), if ops.is_some_and(|ops| ops.value(changes.len()) == "-") { -1 } else { 1 }))
    })?;
    Ok(changes)
}

/// The memory that changes take once they are arranged.
pub fn changes_bytes(changes: &Changes) -> usize {
    changes.iter().map(|(row, _)| row.len() + 8).sum()
}

pub struct Feeder {
    /// Until it ends or fails.
    run: Option<Box<Run>>,
    arrangement: Weak<Arrangement>,
    outlets: Vec<Outlet>,
    retention_nanos: i128,
}

struct Outlet {
    id: u64,
    has_op: bool,
    /// If its rows are retired: the nanoseconds in a tick of their time, and the rows behind that time.
    retained: Option<(i128, BTreeMap<Row, Diff>)>,
}

impl Feeder {
    pub fn new(run: Box<Run>, arrangement: &Arc<Arrangement>, feeds: &[Feed], retention_nanos: Option<i128>) -> Feeder {
        let outlet = |feed: &Feed| {
            let retained = feed.retired.then(|| (types::tick_nanos(&feed.plan.columns[0].ty).into(), BTreeMap::new()));
            Outlet { id: feed.id, has_op: feed.plan.updates(), retained }
        };
        Feeder {
            run: Some(run),
            arrangement: Arc::downgrade(arrangement),
            outlets: feeds.iter().map(outlet).collect(),
            retention_nanos: retention_nanos.unwrap_or(0),
        }
    }

    pub fn is_pushed(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.results.execution().is_pushed())
    }

    /// Adds the job's results to the next commit: if it reads only what is pushed, all that it will have of that.
    pub fn drain(&mut self, committer: &mut Committer) {
        if let Err(error) = self.take(committer) {
            self.outlets.iter().for_each(|outlet| committer.fail(outlet.id, &error));
            if let Some(run) = self.run.take() {
                *run.runner.account.query.failure.lock() = Some(error);
            }
        }
    }

    fn take(&mut self, committer: &mut Committer) -> Result<()> {
        let (Some(run), began) = (&mut self.run, Instant::now()) else { return Ok(()) };
        let parts = self.arrangement.upgrade().map_or(vec![], |arrangement| arrangement.parts().collect());
        let is_fed = |part: &Arc<Arrangement>| self.outlets.iter().any(|outlet| part.reads(outlet.id));
        parts.into_iter().filter(is_fed).try_for_each(|part| part.check_memory())?;
        let (execution, mut has_ended) = (run.results.execution().clone(), false);
        loop {
            let was_settled = execution.is_settled();
            match run.step_until(Instant::now())? {
                Step::Rows(output, batch) => self.outlets[output].take(&batch, committer)?,
                Step::Idle if execution.is_pushed() && !was_settled => {
                    execution.wait(Duration::from_millis(1), || execution.is_settled() || execution.has_results())
                }
                Step::Idle if execution.has_results() => {}
                Step::Idle => break,
                Step::End => {
                    has_ended = true;
                    break;
                }
            }
            if !execution.is_pushed() && !run.results.has_rows() && began.elapsed() > GATHERING {
                break;
            }
        }
        if let Some(watermark) = execution.watermark_nanos() {
            self.outlets.iter_mut().for_each(|outlet| outlet.retire(watermark - self.retention_nanos, committer));
        }
        self.run.take_if(|_| has_ended);
        Ok(())
    }
}

impl Outlet {
    fn take(&mut self, batch: &RecordBatch, committer: &mut Committer) -> Result<()> {
        let mut changes = changes(batch, self.has_op)?;
        if let Some((_, retained)) = &mut self.retained {
            for (row, diff) in &mut changes {
                match retained.entry(std::mem::replace(row, Row::new(row::split(row, 1).1))) {
                    Entry::Occupied(held) if *held.get() == -*diff => _ = held.remove(),
                    entry => *entry.or_default() += *diff,
                }
            }
        }
        committer.change(self.id, changes, None);
        Ok(())
    }

    /// Takes back the rows whose time is before `horizon_nanos`.
    fn retire(&mut self, horizon_nanos: i128, committer: &mut Committer) {
        let Some((tick_nanos, retained)) = &mut self.retained else { return };
        let kept = retained.split_off(&Row::integer(horizon_nanos.div_euclid(*tick_nanos)));
        let retired =
            std::mem::replace(retained, kept).into_iter().map(|(row, count)| (Row::new(row::split(&row, 1).1), -count));
        committer.change(self.id, retired.collect(), None);
    }
}

/// The thread that commits what no write causes. It ends when this is dropped.
pub struct Pump(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Pump {
    /// One, if a feeder has results of its own accord or the clock is to be read.
    pub fn start(views: &Arc<Views>, feeder: Option<&Arc<Mutex<Feeder>>>, reads_clock: bool) -> Result<Option<Pump>> {
        let execution = feeder.and_then(|feeder| Some(feeder.lock().run.as_ref()?.results.execution().clone()));
        let mut source = feeder.cloned().zip(execution.filter(|execution| execution.moves_unasked()));
        if source.is_none() && !reads_clock {
            return Ok(None);
        }
        let (views, stop) = (views.clone(), Arc::<AtomicBool>::default());
        let stopped = stop.clone();
        let pump = move || {
            let (mut ticked, mut seen) = (Instant::now(), 0);
            while !stopped.load(Relaxed) {
                match &source {
                    Some((_, execution)) => {
                        execution.wait(CLOCK_TICK, || execution.epoch() > seen || execution.has_results())
                    }
                    None => std::thread::park_timeout(CLOCK_TICK),
                }
                let Ok(mut committer) = views.committer(&stopped) else { return };
                if let Some((feeder, execution)) = &source {
                    seen = execution.epoch();
                    feeder.lock().drain(&mut committer);
                }
                source.take_if(|(feeder, _)| feeder.lock().run.is_none());
                if reads_clock && ticked.elapsed() >= CLOCK_TICK {
                    committer.tick();
                    ticked = Instant::now();
                }
                if committer.commit().is_err() {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new().spawn(pump).map_err(|error| Error::io("start a thread", error))?;
        Ok(Some(Pump(stop, Some(thread))))
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        if let Some(thread) = self.1.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
