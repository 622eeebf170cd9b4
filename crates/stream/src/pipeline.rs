//! A pipeline: its code, which all workers share, and one worker's use of it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use serde::{Deserialize, Serialize};
use tailrace_jit::{Accumulator, Scope};
use tailrace_plan::job::{self, Grouping, Progress, Slot, Target};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};
use tailrace_plan::{Error, Result, types};

use crate::execution::Execution;
use crate::frame::Frame;
use crate::outbox::{Key, Piece};
use crate::panes::Panes;
use crate::portable::Partials;
use crate::select::values;
use crate::stage::{Pass, Stages};

pub struct Pipeline {
    /// The slots that it reads from its head.
    pub needs: Vec<Slot>,
    stages: Stages,
    ending: Ending,
}

enum Ending {
    Output {
        /// Its lane on worker 0. Those of the other workers follow.
        lane: usize,
        columns: Vec<Slot>,
        end: Option<Slot>,
        /// Whether each row also carries its place, for settling ties.
        with_place: bool,
    },
    Panes(Box<Grouping>, Accumulator),
}

/// What a pipeline sends to an aggregation.
#[derive(Clone, Serialize, Deserialize)]
pub enum Parcel {
    /// Closed panes, for the keys of one worker.
    Partials(Partials),
    /// The pipeline's watermark at the end of the epoch. Each worker tells itself.
    Watermark(i64),
}

impl Pipeline {
    /// `lanes` has the output of each pipeline that has lanes, and gets this one's.
    pub fn new(
        pipeline: job::Pipeline,
        scope: &Arc<Scope>,
        outputs: &[job::Output],
        lanes: &mut Vec<usize>,
    ) -> Result<Arc<Pipeline>> {
        let ending = match pipeline.target {
            Target::Output { index, columns, end } => {
                lanes.push(index);
                Ending::Output { lane: lanes.len() - 1, columns, end, with_place: !outputs[index].in_input_order }
            }
            Target::Panes(grouping) => {
                let accumulator = Accumulator::new(scope, &grouping);
                Ending::Panes(grouping, accumulator)
            }
            Target::Unset => return Err(Error::internal("a pipeline has no end")),
        };
        Ok(Arc::new(Pipeline { needs: pipeline.needs, stages: Stages::new(pipeline.stages, scope), ending }))
    }

    /// The aggregation that it feeds.
    pub fn aggregation(&self) -> Option<usize> {
        if let Ending::Panes(grouping, _) = &self.ending { Some(grouping.index) } else { None }
    }
}

/// A pipeline on one worker.
pub struct Running {
    pipeline: Arc<Pipeline>,
    execution: Arc<Execution>,
    worker: usize,
    panes: Option<Panes>,
}

impl Running {
    pub fn new(pipeline: &Arc<Pipeline>, execution: &Arc<Execution>, worker: usize) -> Running {
        let panes =
            if let Ending::Panes(_, accumulator) = &pipeline.ending { Some(Panes::new(accumulator)) } else { None };
        Running { pipeline: pipeline.clone(), execution: execution.clone(), worker, panes }
    }

    fn lane(&self) -> Option<usize> {
        let Ending::Output { lane, .. } = self.pipeline.ending else { return None };
        Some(lane * self.execution.options.workers + self.worker)
    }

    /// Whether its rows have somewhere to go.
    pub fn has_room(&self) -> bool {
        self.lane().is_none_or(|lane| self.execution.outbox.has_room_in(lane))
    }

    /// Runs a frame through. Its rows have the key `key`, unless they are the results of windows.
    pub fn push(&mut self, frame: Frame, key: Key, pass: &mut Pass) -> Result<()> {
        let frame = self.pipeline.stages.run(frame, pass)?;
        let rows = pass.fatal_row().map_or(frame.rows, |row| frame.rows_before(row));
        match (&self.pipeline.ending, self.lane(), &mut self.panes) {
            _ if rows == 0 => Ok(()),
            (Ending::Panes(grouping, _), _, Some(panes)) => panes.add(grouping, &frame, pass),
            (Ending::Output { columns, end, with_place, .. }, Some(lane), _) => {
                let column = |slot: &Slot| types::decoded(&frame.column(*slot)?.slice(0, rows));
                let mut columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
                let places =
                    end.as_ref().map(column).transpose()?.map_or_else(|| vec![key.1].into(), |ends| values(&ends));
                if *with_place {
                    let ties = if end.is_some() { places.clone() } else { vec![0; rows].into() };
                    columns.push(Arc::new(Int64Array::new(ties, None)));
                }
                let bytes =
                    columns.iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0) + 256).sum();
                self.execution
                    .outbox
                    .push(lane, Piece { epoch: key.0, places, batch: types::batch(columns, rows)?, bytes });
                Ok(())
            }
            _ => Err(Error::internal("a pipeline lacks its state")),
        }
    }

    /// Ends an epoch after which the pipeline's head has this watermark. Gives what to send to whom.
    pub fn seal(&mut self, epoch: u64, watermark: i64) -> Result<Vec<(usize, Parcel)>> {
        if let Some(lane) = self.lane() {
            self.execution.outbox.mark(lane, Some(epoch + 1));
        }
        let (Ending::Panes(grouping, _), Some(panes)) = (&self.pipeline.ending, &mut self.panes) else {
            return Ok(vec![]);
        };
        let watermark = match grouping.timing.map_or(Progress::None, |timing| timing.progress) {
            _ if watermark == FINAL_WATERMARK => watermark,
            Progress::None => NO_WATERMARK,
            Progress::Clock => watermark,
            Progress::Behind(lag) => watermark.saturating_sub(lag),
        };
        let closing = if self.execution.mergers[grouping.index].updates() { FINAL_WATERMARK } else { watermark };
        let closed = panes.close(grouping, closing, self.execution.options.workers)?;
        let parcels = closed.into_iter().map(|(worker, partials)| (worker, Parcel::Partials(partials)));
        Ok(parcels.chain([(self.worker, Parcel::Watermark(watermark))]).collect())
    }

    /// Puts its open panes in the job's snapshot.
    pub fn export(&mut self) -> Result<()> {
        if let (Ending::Panes(grouping, _), Some(panes)) = (&self.pipeline.ending, &mut self.panes) {
            let open = panes.close(grouping, FINAL_WATERMARK, 1)?;
            self.execution.save(grouping.index, open.into_iter().map(|(_, partials)| partials));
        }
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(lane) = self.lane() {
            self.execution.outbox.mark(lane, None);
        }
    }
}
