//! A pipeline: stateless stages that end in an output, in open panes, or in the exchange to an operator.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, Int64Array};
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{column_bytes, values};
use tailrace_exec::memory::{Consumer, Meter, Spillable};
use tailrace_exec::stages::windows::PaneFinder;
use tailrace_exec::stages::{Piece, SequenceLayout, StageContext, Stages};
use tailrace_plan::job::{self, Aggregation, EmitMode, Metrics, OperatorKind, Slot, Target, WatermarkSource};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK, Pane};

use crate::exchange::message::{ExchangeMessage, ExchangeMessages, ExchangeSender, FlowControl};
use crate::exchange::rows::RowRouter;
use crate::operators::aggregate::merge::Merger;
use crate::operators::aggregate::numa::NodeMerge;
use crate::operators::aggregate::panes::{PaneCode, Panes};
use crate::operators::context::{BuildContext, OperatorContext};
use crate::oversize::unless_oversize;
use crate::progress::{Position, Progress};
use crate::sink::batch::ResultBatch;
use crate::sink::queue::ResultQueue;
use crate::source::cut::PendingCut;
use crate::state::portable::Partials;
use crate::workers::WorkerLayout;

/// Where a job's pipelines send their rows.
pub struct PipelineContext {
    pub workers: WorkerLayout,
    pub operators: Arc<[Arc<OperatorContext>]>,
    pub results: Arc<ResultQueue>,
    pub flow_control: FlowControl,
    pub sequence_layout: SequenceLayout,
    /// The cut at which open panes must go to their owners, if checkpoints store state.
    pub durable_cut: Option<Arc<PendingCut>>,
}

/// A pipeline with its compiled code, which all workers share.
pub struct Pipeline {
    stages: Stages,
    ending: Ending,
    /// The operators that the pipeline feeds, and where its watermark for them comes from.
    pub feeds: Vec<usize>,
    pub watermark_source: WatermarkSource,
    /// Accounts for the memory and the work of the pipeline's ending.
    consumer: Arc<Consumer>,
}

enum Ending {
    Output {
        /// The pipeline's number among those that end in an output. It has one lane for each worker.
        lane: usize,
        columns: Vec<Slot>,
        end: Option<Slot>,
        /// Whether each row also carries its sequence number, for breaking ties.
        with_sequence_number: bool,
    },
    Panes(Arc<PaneCode>, NodeMerge),
    Rows {
        side: usize,
        columns: Vec<Slot>,
    },
}

/// Builds a job's pipelines, and numbers those that end in an output.
pub struct PipelineBuilder<'a> {
    context: &'a BuildContext,
    outputs: &'a [job::Output],
    /// The output of each such pipeline so far.
    pub lane_outputs: Vec<usize>,
}

impl<'a> PipelineBuilder<'a> {
    pub fn new(context: &'a BuildContext, outputs: &'a [job::Output]) -> Self {
        PipelineBuilder { context, outputs, lane_outputs: vec![] }
    }

    pub fn build(&mut self, pipeline: job::Pipeline) -> Result<Arc<Pipeline>> {
        let mut metrics: &Arc<Metrics> = &pipeline.metrics;
        let (feeds, watermark_source, ending) = match pipeline.target {
            Target::Output { index, columns, end } => {
                let lane = self.lane_outputs.len();
                self.lane_outputs.push(index);
                metrics = &self.outputs[index].metrics;
                let with_sequence_number = !self.outputs[index].in_input_order;
                (vec![], WatermarkSource::None, Ending::Output { lane, columns, end, with_sequence_number })
            }
            Target::Panes(grouping) => {
                let feeds = grouping.feeds.clone();
                let watermark_source = grouping.watermark_source;
                (
                    feeds,
                    watermark_source,
                    Ending::Panes(PaneCode::new(grouping, self.context, metrics).into(), NodeMerge::default()),
                )
            }
            Target::Rows { index, side, columns, watermark_source } => {
                (vec![index], watermark_source, Ending::Rows { side, columns })
            }
            Target::Unset => return Err(Error::internal("a pipeline has no end")),
        };
        let consumer = self.context.budget.unpinned_consumer(metrics);
        let stages = Stages::new(pipeline.stages, &self.context.compile_context);
        Ok(Arc::new(Pipeline { stages, ending, feeds, watermark_source, consumer }))
    }
}

impl Pipeline {
    /// Runs the stages. For an output, also decodes dictionary-encoded text.
    fn compute(&self, piece: Piece, pending: &mut Vec<Piece>, stage_context: &mut StageContext) -> Result<Batch> {
        let mut batch = self.stages.run_piece(piece, pending, stage_context)?;
        if let Ending::Output { .. } = self.ending {
            for column in batch.columns.values_mut() {
                *column = types::decoded(column)?;
            }
        }
        Ok(batch)
    }
}

/// One worker's use of a pipeline.
pub struct WorkerPipeline {
    pipeline: Arc<Pipeline>,
    context: Arc<PipelineContext>,
    worker: usize,
    panes: Option<Panes>,
    router: Option<RowRouter>,
    meter: Meter,
    sender: ExchangeSender,
    /// If empty windows are wanted, the greatest time that this worker has seen.
    latest: Option<i64>,
}

impl WorkerPipeline {
    pub fn new(pipeline: &Arc<Pipeline>, context: &Arc<PipelineContext>, worker: usize) -> WorkerPipeline {
        let (mut panes, mut router, mut latest) = (None, None, None);
        match &pipeline.ending {
            Ending::Panes(code, _) => {
                panes = Some(Panes::new(code, context.workers.home(worker), context.workers.count()));
                latest = code.grouping.assigner.filter(|assigner| assigner.windows.fill > 0).map(|_| NO_WATERMARK);
            }
            Ending::Rows { side, .. } => {
                let operator = &context.operators[pipeline.feeds[0]];
                router = Some(RowRouter::new(operator, *side, operator.simd))
            }
            Ending::Output { .. } => {}
        }
        WorkerPipeline {
            pipeline: pipeline.clone(),
            context: context.clone(),
            worker,
            panes,
            router,
            meter: Meter::new(&pipeline.consumer),
            sender: context.flow_control.sender(&pipeline.consumer),
            latest,
        }
    }

    fn lane(&self) -> Option<usize> {
        let Ending::Output { lane, .. } = self.pipeline.ending else { return None };
        Some(lane * self.context.workers.count() + self.worker)
    }

    /// Returns true if the pipeline's rows have somewhere to go.
    pub fn has_room(&self) -> bool {
        self.lane().map_or_else(|| self.sender.has_room(), |lane| self.context.results.has_room_in(lane))
    }

    /// Runs a batch through the pipeline. Its results get the position `position`, unless they have times of their own.
    pub fn push(&mut self, batch: Batch, position: Position, stage_context: &mut StageContext) -> Result<()> {
        let mut pending = vec![Piece { stage: 0, batch }];
        while let Some(piece) = pending.pop() {
            let (waiting, rejected) = (pending.len(), stage_context.rejected.len());
            let compute = || self.pipeline.compute(piece.clone(), &mut pending, stage_context);
            if let Some(computed) = unless_oversize(piece.batch.rows, compute)? {
                drop(piece);
                self.deliver(computed, position, stage_context)?;
            } else {
                pending.truncate(waiting);
                stage_context.rejected.truncate(rejected);
                piece.split_onto(&mut pending)?;
            }
        }
        Ok(())
    }

    /// Passes rows that have been through all stages to the pipeline's ending.
    fn deliver(&mut self, batch: Batch, position: Position, stage_context: &mut StageContext) -> Result<()> {
        // This is roughly what a row adds to the state, if it adds anything.
        const ROW_BYTES: usize = 64;
        let rows = stage_context.fatal_row().map_or(batch.rows, |row| batch.rows_before(row));
        let began = Instant::now();
        self.meter.note_input(rows * ROW_BYTES);
        match (&self.pipeline.ending, self.lane(), &mut self.panes, &mut self.router) {
            _ if rows == 0 => {}
            (Ending::Panes(code, _), _, Some(panes), _) => {
                if let Some((latest, assigner)) = self.latest.as_mut().zip(code.grouping.assigner) {
                    let time = PaneFinder::new(assigner, &batch, stage_context)?.times.greatest();
                    let windows = assigner.windows;
                    *latest =
                        if assigner.assigned { windows.start(windows.pane(time).first) } else { time }.max(*latest);
                }
                panes.add(&batch, stage_context)?;
                self.meter.enforce(panes, true)?;
                for operator in &self.pipeline.feeds {
                    *self.context.operators[*operator].merge_strategy.lock() = panes.merge_strategy;
                }
            }
            (Ending::Rows { columns, .. }, .., Some(router)) => {
                router.push(&batch, rows, columns)?;
                self.meter.enforce(router, true)?;
            }
            (Ending::Output { columns, end, with_sequence_number, .. }, Some(lane), ..) => {
                let column = |slot: &Slot| Ok(batch.column(*slot)?.slice(0, rows));
                let mut columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
                let bytes = columns.iter().map(|column| column_bytes(column) + 128).sum();
                let sequence_numbers =
                    end.as_ref().map(column).transpose()?.map_or_else(|| vec![position.1].into(), |ends| values(&ends));
                if *with_sequence_number {
                    let ties = if end.is_some() { sequence_numbers.clone() } else { vec![0; rows].into() };
                    columns.push(Arc::new(Int64Array::new(ties, None)));
                }
                self.context.results.push(
                    lane,
                    ResultBatch { epoch: position.0, sequence_numbers, batch: types::batch(columns, rows)?, bytes },
                );
            }
            _ => return Err(Error::internal("a pipeline lacks its state")),
        }
        self.pipeline.consumer.metrics.count(rows, 0, began.elapsed());
        Ok(())
    }

    /// Ends an epoch, and returns the messages for each operator that the pipeline feeds. `head` is the progress of the
    /// pipeline's head, and `first_unread` the first sequence number that has not been read. `is_input` says whether
    /// the head is an input.
    pub fn seal(
        &mut self,
        epoch: u64,
        (head, first_unread): (Progress, i64),
        is_input: bool,
    ) -> Result<Vec<ExchangeMessages>> {
        if let Some(lane) = self.lane() {
            self.context.results.advance(lane, Some(epoch + 1));
        }
        let (watermark, latest) = match self.pipeline.watermark_source {
            WatermarkSource::None => (NO_WATERMARK, NO_WATERMARK),
            WatermarkSource::Clock => (head.watermark, head.latest),
            WatermarkSource::Behind(lag) => (head.watermark.saturating_sub(lag), head.latest),
            WatermarkSource::SequenceNumber(branch) => {
                (self.context.sequence_layout.of(branch).saturating_add(first_unread), NO_WATERMARK)
            }
        };
        let jump = head
            .jump
            .filter(|_| matches!(self.pipeline.watermark_source, WatermarkSource::Clock | WatermarkSource::Behind(_)));
        let watermark = if head.watermark == FINAL_WATERMARK { FINAL_WATERMARK } else { watermark };
        if let Some((panes, cut)) = self.panes.as_mut().zip(self.context.durable_cut.as_ref())
            && cut.is_after(epoch)
        {
            panes.flush()?;
        }
        if let Some(router) = &mut self.router {
            router.advance(watermark);
        }
        let mut sent = self.send(Some((epoch, watermark)))?;
        let (workers, threads) = (self.context.workers.count(), self.context.workers.threads());
        // An operator has the same progress on every worker, so each worker tells only itself. An input has the same
        // progress only within a process, so each worker also tells its counterparts in the other processes.
        let told = (self.worker % threads..workers).step_by(threads).filter(|other| is_input || *other == self.worker);
        for messages in &mut sent {
            messages.extend(
                told.clone().map(|other| (other, ExchangeMessage::Progress(Progress { watermark, latest, jump }))),
            );
            let seen = self.latest.map(|latest| ExchangeMessage::Progress(Progress { latest, ..Progress::ANY }));
            messages.extend((0..workers).filter_map(|worker| Some((worker, seen.clone()?))));
        }
        Ok(sent)
    }

    /// Returns the messages for each operator that the pipeline feeds. `end` is the epoch and its watermark, or `None`
    /// in the middle of an epoch.
    pub fn send(&mut self, end: Option<(u64, i64)>) -> Result<Vec<ExchangeMessages>> {
        let began = Instant::now();
        let (side, closed) = match (&self.pipeline.ending, &mut self.router) {
            (Ending::Rows { side, .. }, Some(router)) => (*side, vec![std::mem::take(&mut router.outgoing)]),
            _ => (0, self.close(end.map(|(_, watermark)| watermark), end.map(|(epoch, _)| epoch))?),
        };
        let workers = &self.context.workers;
        // The operators share the columns, so only the first one's count.
        let first = || closed.iter().take(1).flatten();
        let rows = first().map(|(_, partials)| partials.rows()).sum();
        let bytes = first().filter(|(to, _)| workers.is_local(*to)).map(|(_, partials)| partials.size_bytes()).sum();
        self.pipeline.consumer.metrics.count(0, rows, began.elapsed());
        let size = self.panes.as_ref().filter(|_| rows > 0).map(Panes::size);
        if let Some(size) = size.or_else(|| self.router.as_ref().filter(|_| rows > 0).map(RowRouter::size)) {
            self.meter.set(size)?;
        }
        let guard = (bytes > 0).then(|| self.sender.reserve(bytes));
        let mut message = |(to, partials)| match workers.is_local(to) {
            true => Ok((to, ExchangeMessage::Local(side, partials, guard.clone()))),
            false => Ok((to, self.sender.pack(to, side, &partials)?)),
        };
        closed.into_iter().map(|closed| closed.into_iter().map(&mut message).collect()).collect()
    }

    /// Returns, for each operator that the pipeline feeds, the panes that a watermark closes and those that have left
    /// early. The operators share their columns. At the end of an epoch, the panes of a NUMA node's workers are merged
    /// first, if there are other nodes or processes.
    fn close(&mut self, watermark: Option<i64>, epoch: Option<u64>) -> Result<Vec<Vec<(usize, Partials)>>> {
        let (Ending::Panes(code, node_merge), Some(panes)) = (&self.pipeline.ending, &mut self.panes) else {
            return Ok(vec![]);
        };
        let grouping = &code.grouping;
        let emit_mode = |operator: &usize| self.context.operators[*operator].emit_mode();
        let first = watermark.map_or(i64::MIN, |watermark| match (grouping.assigner, emit_mode(&grouping.feeds[0])) {
            // A session may close on any row before the watermark.
            (Some(assigner), Some(EmitMode::Sessions(_))) if watermark != NO_WATERMARK => {
                assigner.windows.first_open(watermark).saturating_add(1)
            }
            (Some(assigner), _) => assigner.windows.first_open(watermark),
            (None, Some(EmitMode::AtEnd)) if watermark != FINAL_WATERMARK => i64::MIN,
            (None, _) => i64::MAX,
        });
        let mut closed = panes.close(first)?;
        let workers = &self.context.workers;
        let node = workers.home(self.worker);
        let node_workers = workers.homes.iter().filter(|home| **home == node).count();
        let operator = &self.context.operators[grouping.feeds[0]];
        if let (Some(epoch), OperatorKind::Groups(aggregation)) = (epoch, &operator.kind)
            && (2..workers.count()).contains(&node_workers)
        {
            let aggregation = Aggregation { accumulators: grouping.portable.clone(), ..*aggregation };
            let mut merger = Merger::new(operator, &aggregation, operator.simd);
            closed = node_merge.contribute((node, node_workers), epoch, closed, &mut merger)?;
        }
        let for_operator = |(operator, positions): (&usize, &Vec<usize>)| {
            let mut renumbered = closed.clone();
            if let (Some(assigner), Some(EmitMode::Windows(windows)), 2..) =
                (grouping.assigner, emit_mode(operator), grouping.feeds.len())
            {
                for (pane, _) in renumbered.iter_mut().flat_map(|(_, partials)| &mut partials.panes) {
                    *pane = Some(windows.pane_from(&assigner.windows, *pane))
                        .filter(|pane| !pane.is_void())
                        .unwrap_or(Pane::NONE);
                }
                for (_, partials) in &mut renumbered {
                    let accumulators = partials.columns.split_off(grouping.keys.len());
                    partials.columns.extend(positions.iter().map(|position| accumulators[*position].clone()));
                }
            }
            renumbered
        };
        Ok(grouping.feeds.iter().zip(&grouping.positions).map(for_operator).collect())
    }
}

impl Drop for WorkerPipeline {
    fn drop(&mut self) {
        if let Some(lane) = self.lane() {
            self.context.results.advance(lane, None);
        }
    }
}
