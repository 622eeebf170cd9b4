//! One run of a job: what its workers share, and the reader's end of it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use parking_lot::Mutex;
use tailrace_jit::{LookupTable, Scope};
use tailrace_kernels::{Simd, node_of};
use tailrace_plan::job::{self, Closing, Gauge, Input, Job, Origin, Progress, Slot, Step, Task, Work};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::{Morsel, Notify, Request, Table};
use tailrace_plan::window::NO_WATERMARK;
use tailrace_plan::{Error, Result};

use crate::adapt::Workshop;
use crate::feed::Feed;
use crate::finish::Finish;
use crate::frame::Frame;
use crate::memory::Budget;
use crate::morsel::Places;
use crate::operator::{Operator, Reached, Station};
use crate::outbox::{Delivery, Key, Outbox};
use crate::pipeline::{Pipeline, Site};
use crate::portable::{Saved, Snapshot};
use crate::report::{Kind, Report};
use crate::rows::ship::{deal, parcel};
use crate::stage::{Pass, Stages};
use crate::wake::Sleepers;

/// The rows in a morsel, unless a hint or the source says fewer.
const MORSEL_ROWS: usize = 1 << 18;
/// The rows that a morsel may grow to by joins and by repeating for windows.
const MOST_EXPANDED_ROWS: usize = 1 << 20;
/// The limit has so many bytes for each row of a morsel on each worker, since several are under way.
const LIMIT_BYTES_PER_ROW: usize = 2048;

/// How a job is run.
#[derive(Clone)]
pub struct Options {
    /// The memory node of each timely worker.
    pub homes: Arc<[usize]>,
    /// What its state counts against.
    pub budget: Budget,
    /// The session's settings.
    pub settings: Settings,
    /// Where warnings go.
    pub notify: Notify,
    /// Whether a source may fail the job if its reader is slow, and not wait for it.
    pub may_be_cut_off: bool,
    /// State to carry on from.
    pub resume: Option<Arc<Snapshot>>,
    /// The epoch after which the job stops and leaves a [`Snapshot`].
    pub suspend_after: Option<u64>,
}

/// An input, ready to run.
pub(crate) struct Reader {
    pub table: Arc<Table>,
    pub columns: Vec<(usize, Slot)>,
    pub clock: Option<Clock>,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub skips_errors: bool,
    pub idle_timeout: Option<Duration>,
    /// Whether its rows count as read: not if an earlier job gave them.
    pub counts_rows: bool,
    pub gauge: Arc<Gauge>,
}

impl Reader {
    /// Whether its watermark moves with the clock.
    pub fn has_timer(&self) -> bool {
        self.clock.as_ref().is_some_and(|clock| clock.processing || self.idle_timeout.is_some())
    }
}

pub(crate) struct Clock {
    pub stages: Stages,
    pub time: Slot,
    pub ty: DataType,
    pub delay: i64,
    pub processing: bool,
}

/// What the workers of a running job share.
pub struct Execution {
    pub(crate) options: Options,
    pub(crate) simd: Simd,
    pub(crate) scope: Arc<Scope>,
    pub(crate) readers: Vec<Reader>,
    pub(crate) stations: Vec<Arc<Station>>,
    pub(crate) places: Places,
    pub(crate) feed: Feed,
    pub(crate) outbox: Outbox,
    pub(crate) sleepers: Arc<Sleepers>,
    pub(crate) report: Arc<Report>,
    /// Set by a source when a partition that had nothing has more.
    arrived: Arc<AtomicBool>,
    saved: Mutex<Snapshot>,
    endless: bool,
}

/// Turns a panic into an error, so that a bug or a library's assertion ends one job and no more.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(message.unwrap_or("a worker panicked")))
    })
}

impl Execution {
    /// Opens a job's inputs. `lookups` and `staged` are the results of its look-up tables' jobs and
    /// of the jobs among its inputs, in order. Nothing runs until each worker has built it.
    pub fn open(
        job: Job,
        lookups: Vec<LookupTable>,
        staged: Vec<Arc<Table>>,
        options: Options,
        report: Arc<Report>,
    ) -> Result<Results> {
        let (workers, budget) = (options.homes.len(), &options.budget);
        let merges_panes = |operator: &job::Operator| matches!(&operator.task, Task::Groups(own) if matches!(own.closing, Closing::Windows(_) | Closing::AtEnd));
        let mut site = Site {
            workshop: Workshop::new(
                Scope { slots: job.slots, lookups },
                &options.settings,
                budget.dice.clone(),
                report.clone(),
            ),
            budget,
            workers,
            forced: options.settings.grouping,
            outputs: &job.outputs,
            merges_panes: job.operators.iter().map(merges_panes).collect(),
            lanes: vec![],
        };
        let (scope, simd) = (site.workshop.scope.clone(), site.workshop.simd);
        let (sleepers, arrived) = (Arc::new(Sleepers::default()), Arc::new(AtomicBool::new(false)));
        let wake = {
            let (sleepers, arrived) = (sleepers.clone(), arrived.clone());
            Arc::new(move || {
                arrived.store(true, SeqCst);
                sleepers.wake();
            })
        };
        let (mut readers, mut partitions, mut staged) = (vec![], vec![], staged.into_iter());
        for (index, input) in job.inputs.into_iter().enumerate() {
            let morsel_rows = morsel_rows(&input, &scope, &options);
            let counts_rows = matches!(input.origin, Origin::Table(_));
            let table = match input.origin {
                Origin::Table(table) => table,
                Origin::Job(_) => staged.next().ok_or_else(|| Error::internal("an input's job has not run"))?,
            };
            let columns = input.columns.iter().map(|(column, _)| *column).collect();
            for mut partition in table.source.open(&Request {
                columns,
                morsel_rows,
                wake: wake.clone(),
                may_be_cut_off: options.may_be_cut_off,
                notify: options.notify.clone(),
            })? {
                let carry = options
                    .resume
                    .as_ref()
                    .and_then(|snapshot| snapshot.partitions.get(partitions.len()))
                    .cloned()
                    .unwrap_or_default();
                if carry.position > 0 {
                    partition.seek(carry.position)?;
                }
                partitions.push((index, table.source.is_endless(), partition, carry));
            }
            match table.source.size_bytes() {
                Some(bytes) => _ = report.total_bytes.fetch_add(bytes, Relaxed),
                None => report.open_ended.store(true, Relaxed),
            }
            let clock = input.clock.map(|clock| Clock {
                stages: Stages::new(clock.stages, &site.workshop),
                time: clock.time,
                ty: scope.slots[clock.time].ty.clone(),
                delay: clock.delay,
                processing: clock.processing,
            });
            let pipelines = input.pipelines.into_iter().map(|pipeline| Pipeline::new(pipeline, &mut site));
            let (pipelines, skips_errors) =
                (pipelines.collect::<Result<_>>()?, table.policy.skip_errors.unwrap_or(options.settings.skip_errors));
            let idle_timeout = table.policy.idle_timeout_nanos.or(options.settings.idle_timeout_nanos);
            let idle_timeout = idle_timeout.map(|nanos| Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)));
            readers.push(Reader {
                table,
                columns: input.columns,
                clock,
                pipelines,
                skips_errors,
                idle_timeout,
                counts_rows,
                gauge: input.gauge,
            });
        }
        let station = |operator| Station::new(operator, &mut site);
        let stations = job.operators.into_iter().map(station).collect::<Result<Vec<_>>>()?;
        refuse_endless_order(
            partitions.iter().filter(|(_, endless, ..)| *endless).map(|(input, ..)| &readers[*input]),
        )?;
        let places = Places::new(job.branches, partitions.len());
        let endless = readers.iter().any(|reader| reader.table.source.is_endless());
        let one_by_one = !endless && job.outputs.iter().any(|output| output.in_input_order);
        let lane_outputs = site.lanes.into_iter().flat_map(|output| std::iter::repeat_n(output, workers));
        let budget = budget.clone();
        let execution = Execution {
            feed: Feed::new(
                partitions,
                places,
                workers,
                one_by_one,
                readers.iter().any(|reader| reader.table.source.is_pushed()),
            ),
            outbox: Outbox::new(lane_outputs, job.outputs.len(), sleepers.clone()),
            simd,
            saved: Mutex::default(),
            options,
            scope,
            readers,
            stations,
            places,
            sleepers,
            report,
            arrived,
            endless,
        };
        let finishes = job.outputs.into_iter().map(|output| Finish::new(output, &budget)).collect();
        Ok(Results { execution: Arc::new(execution), finishes, ready: VecDeque::new(), stopped: false, ended: false })
    }

    pub(crate) fn workers(&self) -> usize {
        self.options.homes.len()
    }

    /// The node that holds a morsel's rows, if there are several and it has workers.
    pub(crate) fn home_of(&self, morsel: &dyn Morsel) -> Option<usize> {
        let homes = &self.options.homes;
        let column = morsel.resident().filter(|_| homes.first() != homes.last())?.to_data();
        let by_chance = self.options.budget.dice.roll(homes.len()).map(|worker| homes[worker]);
        by_chance.or_else(|| node_of(column.buffers().first()?)).filter(|node| homes.contains(node))
    }

    /// Whether every input that never ends is pushed to.
    pub fn is_pushed(&self) -> bool {
        self.readers.iter().all(|reader| reader.table.source.is_pushed() || !reader.table.source.is_endless())
    }

    /// Whether it may have results with no push.
    pub fn moves_unasked(&self) -> bool {
        !self.is_pushed() || self.readers.iter().any(Reader::has_timer)
    }

    /// The first epoch whose results are not all there.
    pub fn epoch(&self) -> u64 {
        self.outbox.slowest_epoch()
    }

    /// Whether all results of the rows that have come are there for the reader.
    pub fn is_settled(&self) -> bool {
        self.feed.at_rest(|| self.arrived.load(SeqCst)).is_some_and(|epoch| self.epoch() >= epoch)
    }

    /// Whether the reader has something to take.
    pub fn has_results(&self) -> bool {
        self.outbox.has_results()
    }

    /// Unless something holds already, waits for the end of an epoch, or so long.
    pub fn wait(&self, patience: Duration, holds: impl Fn() -> bool) {
        let marks = self.outbox.marks();
        if !holds() {
            self.outbox.wait_for_mark(marks, patience);
        }
    }

    /// The least watermark of its inputs that have one and have not ended.
    pub fn watermark_nanos(&self) -> Option<i128> {
        self.feed.watermark_nanos(self)
    }

    pub(crate) fn take_arrival(&self) -> bool {
        self.arrived.swap(false, SeqCst)
    }

    pub(crate) fn fail(&self, key: Key, error: Error) {
        self.feed.abandon();
        self.outbox.fail(key, error);
    }

    /// Counts a row that was not used in full. A job that never ends tells of the first at once.
    pub(crate) fn count(
        &self,
        kind: Kind,
        position: (u64, usize),
        behind_nanos: i128,
        describe: impl FnOnce() -> String,
    ) {
        if let Some(first) = self.report.count(kind, position, behind_nanos, describe).filter(|_| self.endless) {
            let what = ["is late", "missed some of its windows", "is in no window", "was skipped"][kind as usize];
            (self.options.notify)(format!("a row {what}, {first}. Others like it are counted until the query stops"));
        }
    }

    pub(crate) fn save(&self, operator: usize, parts: impl IntoIterator<Item = Saved>, latest: i64) {
        let mut saved = self.saved.lock();
        saved.parts.extend(parts.into_iter().map(|part| (operator, part)));
        saved.latest.push((operator, latest));
    }

    /// One worker's state of an operator as it is before the first epoch, and the greatest time that it has seen.
    pub(crate) fn start(&self, index: usize, worker: usize, pass: &mut Pass) -> Result<(Box<dyn Operator>, i64)> {
        let station = &self.stations[index];
        let mut operator = station.start(self, worker)?;
        let Some(snapshot) = &self.options.resume else { return Ok((operator, NO_WATERMARK)) };
        let (workers, mut waiting, mut kept) = (self.workers(), vec![], [vec![], vec![]]);
        let own =
            |side: usize, rows: &Frame| Ok::<_, Error>(deal(station, side, rows.clone())?.into_iter().nth(worker));
        for (_, part) in snapshot.parts.iter().filter(|(own, _)| *own == index) {
            match (part, &station.task) {
                (Saved::Groups(groups), Task::Groups(aggregation)) => {
                    let parts = groups.clone().deal(aggregation.keys, workers)?.into_iter();
                    waiting.extend(parts.filter(|(owner, _)| *owner == worker).map(|(_, own)| (0, own)))
                }
                (Saved::Waiting(side, rows), _) if let Some(rows) = own(*side, rows)? => {
                    waiting.push((*side, parcel(&station.sides[*side], &rows)?))
                }
                (Saved::Kept(side, rows), _) => kept[*side].extend(own(*side, rows)?),
                _ => {}
            }
        }
        for (side, kept) in kept.into_iter().enumerate().filter(|(_, kept)| kept.iter().any(|rows| rows.rows > 0)) {
            operator.restore(side, Frame::concat(kept)?)?;
        }
        waiting.into_iter().try_for_each(|(side, partials)| operator.accept(side, partials))?;
        let latest = snapshot.latest.iter().filter(|(own, _)| *own == index).fold(NO_WATERMARK, |a, (_, b)| a.max(*b));
        // The groups of a changelog have been given already.
        if matches!(station.closing(), Some(Closing::Updates(_))) {
            operator.next(Reached { watermark: NO_WATERMARK, latest }, pass)?;
        }
        Ok((operator, latest))
    }
}

/// In input order, one partition that never ends would hold back those after it for ever.
fn refuse_endless_order<'a>(partitions: impl Iterator<Item = &'a Reader>) -> Result<()> {
    let mut fed = std::collections::HashSet::new();
    let mut ordered = partitions
        .flat_map(|reader| &reader.pipelines)
        .filter(|pipeline| matches!(pipeline.progress, Progress::Place(_)));
    if ordered.all(|pipeline| fed.insert(pipeline.feeds[0])) {
        return Ok(());
    }
    Err(Error::query("several inputs that never end have no input order")
        .hint("give them a watermark, as in WATERMARK FOR ts AS ts - INTERVAL '5' SECOND; or order by PROCTIME()"))
}

/// Fewer rows for an input whose pipelines multiply them, and under a low limit.
fn morsel_rows(input: &Input, scope: &Scope, options: &Options) -> usize {
    let matches = |step: &Step| {
        if let Step::Probe { lookup, .. } = step { scope.lookups[*lookup].most_matches().max(1) } else { 1 }
    };
    let growth = |work: &Work| match work {
        Work::Expand(timing, _) => timing.windows.per_row() as usize,
        Work::Loop(body) => body.steps.iter().map(matches).fold(1, usize::saturating_mul),
        _ => 1,
    };
    let growths = input
        .pipelines
        .iter()
        .map(|pipeline| pipeline.stages.iter().map(|stage| growth(&stage.work)).fold(1, usize::saturating_mul));
    let most_rows =
        (options.budget.limit_bytes() / options.homes.len() / LIMIT_BYTES_PER_ROW).clamp(1024, MOST_EXPANDED_ROWS);
    (most_rows / growths.max().unwrap_or(1)).clamp(1, options.settings.batch_rows.unwrap_or(MORSEL_ROWS))
}

/// What a running job gives its reader.
pub enum Event {
    /// Rows of an output.
    Rows(usize, RecordBatch),
    /// JSON lines for a `rejects` file.
    Rejects(PathBuf, Vec<u8>),
    /// Nothing came before the deadline.
    Nothing,
    /// The job has ended.
    End,
}

/// The reader's end of a job. Dropping it cancels the job.
pub struct Results {
    execution: Arc<Execution>,
    finishes: Vec<Finish>,
    ready: VecDeque<(usize, RecordBatch)>,
    stopped: bool,
    ended: bool,
}

impl Results {
    /// What each worker must build.
    pub fn execution(&self) -> &Arc<Execution> {
        &self.execution
    }

    /// The columns of an output.
    pub fn schema(&self, output: usize) -> SchemaRef {
        self.finishes[output].schema()
    }

    /// What an output is.
    pub fn output(&self, output: usize) -> &tailrace_plan::job::Output {
        &self.finishes[output].output
    }

    /// Whether [`Results::next`] has rows in hand.
    pub fn has_rows(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next event, waiting for one until `deadline`.
    pub fn next(&mut self, deadline: Instant) -> Result<Event> {
        loop {
            if let Some((output, batch)) = self.ready.pop_front() {
                return Ok(Event::Rows(output, batch));
            }
            for (output, finish) in self.finishes.iter_mut().enumerate().filter(|_| self.ended && !self.stopped) {
                if let Some(batch) = finish.next_merged()? {
                    return Ok(Event::Rows(output, batch));
                }
            }
            if self.ended || self.finishes.iter().all(Finish::is_full) {
                return Ok(Event::End);
            }
            match self.execution.outbox.take(deadline)? {
                Delivery::Rows(output, batches, ends_epoch) => {
                    self.ready.extend(
                        self.finishes[output].push(batches, ends_epoch)?.into_iter().map(|batch| (output, batch)),
                    );
                }
                Delivery::Rejects(input, lines) => {
                    return Ok(Event::Rejects(
                        self.execution.readers[input].table.policy.rejects.clone().unwrap_or_default(),
                        lines,
                    ));
                }
                Delivery::Nothing => break,
                Delivery::End => {
                    self.ended = true;
                    for (output, finish) in self.finishes.iter_mut().enumerate().filter(|_| !self.stopped) {
                        self.ready.extend(finish.flush()?.into_iter().map(|batch| (output, batch)));
                    }
                }
            }
            if self.ready.is_empty() && !self.ended && Instant::now() >= deadline {
                break;
            }
        }
        if let Some(partition) = self.execution.feed.laggard(&self.execution) {
            (self.execution.options.notify)(format!(
                "{partition} has no new rows, and its watermark holds the results back"
            ));
        }
        Ok(Event::Nothing)
    }

    /// Reads no more input. Windows that the watermark has closed still come out, and no others.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.execution.feed.stop();
        self.execution.sleepers.wake();
    }

    /// The state of a job that ran to the end with [`Options::suspend_after`].
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { partitions: self.execution.feed.carries(), ..self.execution.saved.lock().clone() }
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        self.execution.fail((0, i64::MIN), Error::interrupted());
    }
}
