//! Runs the stateless stages of a pipeline over a batch.

mod context;
mod pieces;
pub mod windows;

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::compute::take;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::PROCTIME;
use tailrace_kernels::Selection;
use tailrace_plan::job::{Call, Loop, Slot, Stage, StageKind};

pub use self::context::{Rejection, SequenceLayout, StageContext};
use self::pieces::Growth;
pub use self::pieces::Piece;
use self::windows::{expand, reject_late, reject_unwindowed};
use crate::adaptive::{CompileContext, EmitLoop, TextCall, Tunable, Tuned};
use crate::batch::{Batch, chunks};
use crate::calls::call_on_batch;

/// A list of stages with their compiled code, which all workers share.
pub struct Stages(Vec<(Stage, Code)>);

enum Code {
    None,
    Loop(Arc<Tuned<EmitLoop>>),
    Call(Arc<Tuned<TextCall>>),
}

impl Stages {
    /// Prepares stages for running. A loop is compiled when it meets its first batch.
    pub fn new(stages: Vec<Stage>, compile_context: &CompileContext) -> Stages {
        let with_code = |stage: Stage| {
            let code = match &stage.kind {
                StageKind::Loop(body) => {
                    Code::Loop(EmitLoop::tuned(body, &stage.live, compile_context, &stage.metrics))
                }
                StageKind::Call(_, call) => {
                    TextCall::tuned(call, compile_context, &stage.metrics).map_or(Code::None, Code::Call)
                }
                _ => Code::None,
            };
            (stage, code)
        };
        Stages(stages.into_iter().map(with_code).collect())
    }

    /// Runs the stages, and returns the rows that pass. If none does, the batch may lack some slots.
    pub fn run(&self, batch: Batch, context: &mut StageContext) -> Result<Batch> {
        let mut pending = vec![];
        let mut passed = vec![self.run_piece(Piece { stage: 0, batch }, &mut pending, context)?];
        if pending.is_empty() {
            return Ok(passed.remove(0));
        }
        while let Some(piece) = pending.pop() {
            passed.push(self.run_piece(piece, &mut pending, context)?);
        }
        let origins = passed.iter().flat_map(|batch| (0..batch.rows).map(|row| batch.origin(row) as u32)).collect();
        Ok(Batch { origins: Some(origins), ..Batch::concat(passed)? })
    }

    /// Runs a piece through the rest of the stages, and returns the rows that pass. If they grow too large on the way,
    /// it returns none, and pushes them onto `pending` in smaller pieces.
    pub fn run_piece(&self, piece: Piece, pending: &mut Vec<Piece>, context: &mut StageContext) -> Result<Batch> {
        let (mut batch, mut growth) = (piece.batch, Growth::default());
        for (index, (Stage { kind, live, metrics }, code)) in self.0.iter().enumerate().skip(piece.stage) {
            if batch.rows == 0 {
                break;
            }
            if batch.rows > 1 && growth.is_too_much_for(kind, &batch)? {
                return Piece { stage: index, batch }.split_onto(pending).map(|()| Batch::default());
            }
            let began = Instant::now();
            let rows = batch.rows;
            batch = match (kind, code) {
                (_, Code::Loop(tuned)) => {
                    let results = run_loop(&tuned.step.filters.body, &tuned.variant(), batch.clone(), live, context)?;
                    tuned.observe(&batch, began.elapsed(), false);
                    results
                }
                (StageKind::Call(slot, call), Code::Call(tuned)) => {
                    let texts = batch.column(tuned.step.slot)?.clone();
                    let by_value = (*tuned.variant()).then(|| tuned.step.by_value(&texts));
                    let has_missed = matches!(by_value, Some(Ok(None)));
                    match by_value.transpose()?.flatten() {
                        Some((values, _)) => _ = batch.columns.insert(*slot, values),
                        None => batch = run_call(*slot, call, batch, context)?,
                    }
                    tuned.observe(&Batch::new([(tuned.step.slot, texts)], rows), began.elapsed(), has_missed);
                    batch
                }
                (StageKind::Loop(_), _) => return Err(Error::internal("a loop has no code")),
                (StageKind::Call(slot, call), _)
                    if let Some(time) = context.read_at.filter(|_| call.kernel.name == PROCTIME) =>
                {
                    let times: ArrayRef = Arc::new(Int64Array::from_value(time, rows));
                    batch.columns.insert(*slot, types::recast(&times, &call.ty)?);
                    batch
                }
                (StageKind::Call(slot, call), _) => run_call(*slot, call, batch, context)?,
                (StageKind::Unnest { list, element, outer }, _) => unnest(*list, *element, *outer, batch, live)?,
                (StageKind::RejectUnwindowed(assigner, members), _) => {
                    reject_unwindowed(*assigner, members, batch, context)?
                }
                (StageKind::RejectLate { time, can_be_late, raised }, _) => {
                    reject_late(*time, *can_be_late, *raised, batch, context)?
                }
                (StageKind::SequenceNumber(slot, branch), _) => number_rows(
                    *slot,
                    context.first_sequence_number.0.of(*branch) + context.first_sequence_number.1,
                    batch,
                ),
                (StageKind::Expand(assigner, bounds), _) => expand(*assigner, *bounds, batch, live, context)?,
            };
            match kind {
                // The stage before has dropped all other dead slots, and a wide batch may pass through a call for each
                // column.
                StageKind::Call(slot, call) if index > 0 => {
                    let used = call.args.iter().filter_map(Expr::as_column).chain(call.guard).chain([*slot]);
                    for dead in used.filter(|slot| live.binary_search(slot).is_err()) {
                        batch.columns.remove(&dead);
                    }
                }
                _ => batch.keep(live),
            }
            growth.note(kind, &batch);
            metrics.count(rows, batch.rows, began.elapsed());
        }
        Ok(batch)
    }
}

/// Fills a slot with sequence numbers, where `first` is that of the morsel's first row.
fn number_rows(slot: Slot, first: i64, mut batch: Batch) -> Batch {
    let numbers = match &batch.origins {
        Some(origins) => origins.unary(|row| first + i64::from(row)),
        None => Int64Array::from(Vec::from_iter(first..first + batch.rows as i64)),
    };
    batch.columns.insert(slot, Arc::new(numbers));
    batch
}

fn run_loop(
    body: &Loop,
    (filter_order, emitter): &<EmitLoop as Tunable>::Variant,
    mut batch: Batch,
    live: &[Slot],
    context: &mut StageContext,
) -> Result<Batch> {
    let tests = filter_order.bind(&body.tests, &batch, context.simd)?;
    let mut chunks = chunks(batch.rows);
    let mut next = |selection: &mut Selection| {
        let rows = chunks.next()?;
        tests.select(rows.clone(), selection);
        Some(rows.start)
    };
    let Some(emitter) = emitter else {
        let mut kept = vec![];
        while let Some(base) = next(context.selection) {
            kept.extend(context.selection.rows().iter().map(|row| base as u32 + row));
        }
        batch.keep(live);
        return batch.take(kept.into());
    };
    let (emitted, failures) = emitter.run(&batch.columns, batch.rows, context.selection, next)?;
    context.note_failures(&batch, failures);
    batch.keep(live);
    let mut batch = batch.take(emitted.origins)?;
    batch.columns.extend(emitted.columns);
    Ok(batch)
}

/// Runs a kernel on the rows that its guard lets through, and drops the rows on which it fails.
fn run_call(slot: Slot, call: &Call, mut batch: Batch, context: &mut StageContext) -> Result<Batch> {
    let (values, failures) = call_on_batch(call, &batch, context.skips_errors)?;
    batch.columns.insert(slot, values);
    let failed: Vec<usize> = failures.iter().map(|(row, _)| *row).collect();
    context.note_failures(&batch, failures);
    batch.without(failed)
}

fn unnest(list: Slot, element: Slot, outer: bool, mut batch: Batch, live: &[Slot]) -> Result<Batch> {
    let lists = batch.column(list)?.as_list::<i32>().clone();
    let (mut rows, mut elements) = (vec![], vec![]);
    for (row, ends) in lists.offsets().windows(2).enumerate() {
        if lists.is_valid(row) && ends[0] < ends[1] {
            elements.extend((ends[0] as u32..ends[1] as u32).map(Some));
        } else if outer {
            elements.push(None);
        }
        rows.resize(elements.len(), row as u32);
    }
    batch.keep(live);
    let mut batch = batch.take(rows.into())?;
    batch.columns.insert(element, take(lists.values(), &UInt32Array::from(elements), None)?);
    Ok(batch)
}
