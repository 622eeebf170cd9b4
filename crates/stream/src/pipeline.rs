//! A pipeline: its code, which all workers share, and one worker's use of it.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, Int64Array};
use tailrace_common::{Error, Result, types};
use tailrace_exec::adaptive::CompileContext;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{column_bytes, values};
use tailrace_exec::memory::{Budget, Consumer, Meter, Spillable};
use tailrace_exec::stages::windows::PaneFinder;
use tailrace_exec::stages::{StageContext, Stages};
use tailrace_plan::job::{self, EmitMode, Metrics, OperatorKind, Slot, Target, WatermarkSource};
use tailrace_plan::settings::Strategy;
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK, Pane};

use crate::exchange::message::{Parcel, Parcels, Post};
use crate::exchange::rows::Shipper;
use crate::execution::Execution;
use crate::operators::Reached;
use crate::operators::aggregate::merge::Merger;
use crate::operators::aggregate::numa::Meeting;
use crate::operators::aggregate::panes::{Code, Panes};
use crate::oversize::Pieces;
use crate::report::Report;
use crate::sink::queue::{Key, Piece};
use crate::state::portable::Partials;

/// What a job's pipelines and operators are built with.
pub struct Site<'a> {
    pub compile_context: CompileContext,
    pub report: Arc<Report>,
    pub budget: &'a Budget,
    /// The workers of this process, and those of all.
    pub threads: usize,
    pub workers: usize,
    /// Whether another process leads.
    pub follows: bool,
    pub forced: Option<Strategy>,
    pub outputs: &'a [job::Output],
    /// For each operator, whether it merges each pane's groups once, when that closes.
    pub merges_panes: Vec<bool>,
    /// The output of each pipeline so far that has lanes.
    pub lanes: Vec<usize>,
}

pub struct Pipeline {
    /// The slots that it reads from its head.
    pub needs: Vec<Slot>,
    stages: Stages,
    ending: Ending,
    /// The operators that it feeds, and what says that no earlier row will come.
    pub feeds: Vec<usize>,
    pub progress: WatermarkSource,
    /// What its ending holds and does.
    consumer: Arc<Consumer>,
}

enum Ending {
    Output {
        /// Its lane on worker 0. Those of the other workers follow.
        lane: usize,
        columns: Vec<Slot>,
        end: Option<Slot>,
        /// Whether each row also carries its place, for settling ties.
        with_sequence_number: bool,
    },
    Panes(Arc<Code>, Meeting),
    Rows {
        side: usize,
        columns: Vec<Slot>,
    },
}

impl Pipeline {
    pub fn new(pipeline: job::Pipeline, site: &mut Site) -> Result<Arc<Pipeline>> {
        let mut metrics: &Arc<Metrics> = &pipeline.metrics;
        let (feeds, progress, ending) = match pipeline.target {
            Target::Output { index, columns, end } => {
                site.lanes.push(index);
                metrics = &site.outputs[index].metrics;
                let with_sequence_number = !site.outputs[index].in_input_order;
                (
                    vec![],
                    WatermarkSource::None,
                    Ending::Output { lane: site.lanes.len() - 1, columns, end, with_sequence_number },
                )
            }
            Target::Panes(grouping) => {
                let (feeds, progress) = (grouping.feeds.clone(), grouping.progress);
                (feeds, progress, Ending::Panes(Code::new(grouping, site, metrics).into(), Meeting::default()))
            }
            Target::Rows { index, side, columns, progress } => (vec![index], progress, Ending::Rows { side, columns }),
            Target::Unset => return Err(Error::internal("a pipeline has no end")),
        };
        let (consumer, stages) =
            (site.budget.unpinned_consumer(metrics), Stages::new(pipeline.stages, &site.compile_context));
        Ok(Arc::new(Pipeline { needs: pipeline.needs, stages, ending, feeds, progress, consumer }))
    }

    /// Runs the stages, and for an output also takes its text out of any dictionary.
    fn compute(&self, frame: Batch, pass: &mut StageContext) -> Result<Batch> {
        let mut frame = self.stages.run(frame, pass)?;
        if let Ending::Output { .. } = self.ending {
            for column in frame.columns.values_mut() {
                *column = types::decoded(column)?;
            }
        }
        Ok(frame)
    }
}

/// A pipeline on one worker.
pub struct Running {
    pipeline: Arc<Pipeline>,
    execution: Arc<Execution>,
    worker: usize,
    panes: Option<Panes>,
    shipper: Option<Shipper>,
    meter: Meter,
    post: Post,
    /// If empty windows are wanted, the greatest time that this worker has seen.
    latest: Option<i64>,
}

impl Running {
    pub fn new(pipeline: &Arc<Pipeline>, execution: &Arc<Execution>, worker: usize) -> Running {
        let (mut panes, mut shipper, mut latest) = (None, None, None);
        match &pipeline.ending {
            Ending::Panes(code, _) => {
                panes =
                    Some(Panes::new(code, execution.options.homes[worker % execution.threads()], execution.workers()));
                latest = code.grouping.timing.filter(|timing| timing.windows.fill > 0).map(|_| NO_WATERMARK);
            }
            Ending::Rows { side, .. } => {
                shipper = Some(Shipper::new(&execution.stations[pipeline.feeds[0]], *side, execution.simd))
            }
            Ending::Output { .. } => {}
        }
        let (meter, post) = (Meter::new(&pipeline.consumer), Post::new(&pipeline.consumer, execution));
        Running {
            pipeline: pipeline.clone(),
            execution: execution.clone(),
            worker,
            panes,
            shipper,
            meter,
            post,
            latest,
        }
    }

    fn lane(&self) -> Option<usize> {
        let Ending::Output { lane, .. } = self.pipeline.ending else { return None };
        Some(lane * self.execution.workers() + self.worker)
    }

    /// Whether its rows have somewhere to go.
    pub fn has_room(&self) -> bool {
        self.lane().map_or_else(|| self.post.has_room(), |lane| self.execution.outbox.has_room_in(lane))
    }

    /// Runs a frame through. Its rows have the key `key`, unless they are an operator's results.
    pub fn push(&mut self, frame: Batch, key: Key, pass: &mut StageContext) -> Result<()> {
        let mut pieces = Pieces::new(frame.rows);
        loop {
            let rejected = pass.rejected.len();
            let computed = pieces.next(|rows| {
                pass.rejected.truncate(rejected);
                let whole = frame.clone();
                let piece =
                    if rows.len() == frame.rows { whole } else { whole.take(rows.map(|row| row as u32).collect())? };
                self.pipeline.compute(piece, pass)
            })?;
            let Some(computed) = computed else { return Ok(()) };
            self.deliver(computed, key, pass)?;
        }
    }

    /// Gives rows that have passed all stages to the pipeline's ending.
    fn deliver(&mut self, frame: Batch, key: Key, pass: &mut StageContext) -> Result<()> {
        // About what a row adds to the state, if it adds anything.
        const ROW_BYTES: usize = 64;
        let rows = pass.fatal_row().map_or(frame.rows, |row| frame.rows_before(row));
        let began = Instant::now();
        self.meter.note_input(rows * ROW_BYTES);
        match (&self.pipeline.ending, self.lane(), &mut self.panes, &mut self.shipper) {
            _ if rows == 0 => {}
            (Ending::Panes(code, _), _, Some(panes), _) => {
                if let Some((latest, timing)) = self.latest.as_mut().zip(code.grouping.timing) {
                    let (time, windows) = (PaneFinder::new(timing, &frame, pass)?.times.greatest(), timing.windows);
                    *latest = if timing.assigned { windows.start(windows.pane(time).first) } else { time }.max(*latest);
                }
                panes.add(&frame, pass)?;
                self.meter.enforce(panes, true)?;
                self.pipeline
                    .feeds
                    .iter()
                    .for_each(|fed| *self.execution.stations[*fed].merging.lock() = panes.merging);
            }
            (Ending::Rows { columns, .. }, .., Some(shipper)) => {
                shipper.push(&frame, rows, columns)?;
                self.meter.enforce(shipper, true)?;
            }
            (Ending::Output { columns, end, with_sequence_number, .. }, Some(lane), ..) => {
                let column = |slot: &Slot| Ok(frame.column(*slot)?.slice(0, rows));
                let mut columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
                let bytes = columns.iter().map(|column| column_bytes(column) + 128).sum();
                let places =
                    end.as_ref().map(column).transpose()?.map_or_else(|| vec![key.1].into(), |ends| values(&ends));
                if *with_sequence_number {
                    let ties = if end.is_some() { places.clone() } else { vec![0; rows].into() };
                    columns.push(Arc::new(Int64Array::new(ties, None)));
                }
                self.execution
                    .outbox
                    .push(lane, Piece { epoch: key.0, places, batch: types::batch(columns, rows)?, bytes });
            }
            _ => return Err(Error::internal("a pipeline lacks its state")),
        }
        self.pipeline.consumer.metrics.count(rows, 0, began.elapsed());
        Ok(())
    }

    /// Ends an epoch after which its head has come this far, and has been read to this place.
    /// Gives what to send to each operator that it feeds. `is_input` says that its head is one.
    pub fn seal(&mut self, epoch: u64, (head, place): (Reached, i64), is_input: bool) -> Result<Vec<Parcels>> {
        if let Some(lane) = self.lane() {
            self.execution.mark(lane, Some(epoch + 1));
        }
        let (watermark, latest) = match self.pipeline.progress {
            WatermarkSource::None => (NO_WATERMARK, NO_WATERMARK),
            WatermarkSource::Clock => (head.watermark, head.latest),
            WatermarkSource::Behind(lag) => (head.watermark.saturating_sub(lag), head.latest),
            WatermarkSource::SequenceNumber(branch) => {
                (self.execution.places.of(branch).saturating_add(place), NO_WATERMARK)
            }
        };
        let jump =
            head.jump.filter(|_| matches!(self.pipeline.progress, WatermarkSource::Clock | WatermarkSource::Behind(_)));
        let watermark = if head.watermark == FINAL_WATERMARK { FINAL_WATERMARK } else { watermark };
        self.panes.iter_mut().filter(|_| self.execution.saves_after(epoch)).try_for_each(Panes::flush)?;
        self.shipper.iter_mut().for_each(|shipper| shipper.advance(watermark));
        let (workers, mut sent) = (self.execution.workers(), self.send(Some((epoch, watermark)))?);
        // An operator has come as far on every worker, so each tells itself. An input has on those of one process.
        let threads = self.execution.threads();
        let told = (self.worker % threads..workers).step_by(threads).filter(|other| is_input || *other == self.worker);
        for parcels in &mut sent {
            parcels.extend(told.clone().map(|other| (other, Parcel::Reached(Reached { watermark, latest, jump }))));
            let seen = self.latest.map(|latest| Parcel::Reached(Reached { latest, ..Reached::ANY }));
            parcels.extend((0..workers).filter_map(|worker| Some((worker, seen.clone()?))));
        }
        Ok(sent)
    }

    /// What to send to each operator that it feeds: at the end of an epoch with a watermark, or in the middle of one.
    pub fn send(&mut self, end: Option<(u64, i64)>) -> Result<Vec<Parcels>> {
        let began = Instant::now();
        let (side, closed) = match (&self.pipeline.ending, &mut self.shipper) {
            (Ending::Rows { side, .. }, Some(shipper)) => (*side, vec![std::mem::take(&mut shipper.parcels)]),
            _ => (0, self.close(end.map(|(_, watermark)| watermark), end.map(|(epoch, _)| epoch))?),
        };
        let (execution, first) = (&self.execution, || closed.iter().take(1).flatten());
        let rows = first().map(|(_, own)| own.rows()).sum();
        let bytes = first().filter(|(to, _)| execution.is_here(*to)).map(|(_, own)| own.size_bytes()).sum();
        self.pipeline.consumer.metrics.count(0, rows, began.elapsed());
        if rows > 0 {
            self.panes.iter().try_for_each(|panes| self.meter.set(panes.size()))?;
            self.shipper.iter().try_for_each(|shipper| self.meter.set(shipper.size()))?;
        }
        let stamp = (bytes > 0).then(|| self.post.stamp(bytes, execution));
        let mut parcel = |(to, own)| match execution.is_here(to) {
            true => Ok((to, Parcel::Partials(side, own, stamp.clone()))),
            false => Ok((to, self.post.pack(to, side, &own, execution)?)),
        };
        closed.into_iter().map(|closed| closed.into_iter().map(&mut parcel).collect()).collect()
    }

    /// The panes that a watermark closes, or that have left early, for each operator that it feeds. They share their columns.
    /// At the end of an epoch, those of a node's workers are merged if there are other nodes or processes.
    fn close(&mut self, watermark: Option<i64>, epoch: Option<u64>) -> Result<Vec<Vec<(usize, Partials)>>> {
        let (Ending::Panes(code, meeting), Some(panes)) = (&self.pipeline.ending, &mut self.panes) else {
            return Ok(vec![]);
        };
        let grouping = &code.grouping;
        let closing = |operator: &usize| self.execution.stations[*operator].closing();
        let first = watermark.map_or(i64::MIN, |watermark| match (grouping.timing, closing(&grouping.feeds[0])) {
            // A session may close on any row before the watermark.
            (Some(timing), Some(EmitMode::Sessions(_))) if watermark != NO_WATERMARK => {
                timing.windows.first_open(watermark).saturating_add(1)
            }
            (Some(timing), _) => timing.windows.first_open(watermark),
            (None, Some(EmitMode::AtEnd)) if watermark != FINAL_WATERMARK => i64::MIN,
            (None, _) => i64::MAX,
        });
        let (mut closed, homes) = (panes.close(first)?, &self.execution.options.homes);
        let (node, station) = (homes[self.worker % homes.len()], &self.execution.stations[grouping.feeds[0]]);
        let peers = homes.iter().filter(|home| **home == node).count();
        if let (Some(epoch), OperatorKind::Groups(aggregation), true) =
            (epoch, &station.task, (2..self.execution.workers()).contains(&peers))
        {
            closed = meeting.attend(
                (node, peers),
                epoch,
                closed,
                &mut Merger::new(station, aggregation, self.execution.simd),
            )?;
        }
        let own = |operator: &usize| {
            let mut own = closed.clone();
            if let (Some(timing), Some(EmitMode::Windows(windows)), 2..) =
                (grouping.timing, closing(operator), grouping.feeds.len())
            {
                for (pane, _) in own.iter_mut().flat_map(|(_, partials)| &mut partials.panes) {
                    *pane = Some(windows.pane_from(&timing.windows, *pane))
                        .filter(|pane| !pane.is_void())
                        .unwrap_or(Pane::NONE);
                }
            }
            own
        };
        Ok(grouping.feeds.iter().map(own).collect())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(lane) = self.lane() {
            self.execution.mark(lane, None);
        }
    }
}
