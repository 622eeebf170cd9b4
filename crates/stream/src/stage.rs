//! Runs a pipeline's stages over a frame.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{
    AnyDictionaryArray, Array, ArrayRef, AsArray, Int64Array, ListArray, StructArray, UInt32Array, new_null_array,
};
use arrow::compute::{concat, take};
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::PROCTIME;
use tailrace_expr::{ColumnarValue, Expr, Purity, ScalarValue};
use tailrace_kernels::{Selection, Simd};
use tailrace_plan::job::{Call, Loop, Slot, Stage, StageKind};

use crate::adapt::{Calls, Loops, Subject, Tuned, Workshop};
use crate::admit::{admit, expand, judge};
use crate::clock::{Times, Watermarks, chunks};
use crate::frame::Frame;
use crate::morsel::Places;
use crate::report::Reason;
use crate::select::{Tests, values};

/// One frame's passage through pipelines.
pub struct Pass<'a> {
    pub simd: Simd,
    pub selection: &'a mut Selection,
    pub watermarks: Option<Watermarks<'a>>,
    /// The column of times that was last summarised. The next stage usually wants the same.
    pub recent_times: Option<Arc<Times>>,
    /// How places are made, and that of the morsel's first row in any branch.
    pub first_place: (Places, i64),
    /// The morsel's `PROCTIME()`. Other rows get the time at which that is computed.
    pub read_at: Option<i64>,
    /// Whether every failing row must be found, and not only the first.
    pub skips_errors: bool,
    /// Rows of the morsel that were not used in full, and why.
    pub rejected: Vec<(usize, Reason)>,
}

impl<'a> Pass<'a> {
    /// For rows that have no watermarks and no places.
    pub fn new(simd: Simd, selection: &'a mut Selection, skips_errors: bool) -> Pass<'a> {
        Pass {
            simd,
            selection,
            watermarks: None,
            recent_times: None,
            first_place: Default::default(),
            read_at: None,
            skips_errors,
            rejected: vec![],
        }
    }

    /// A column of times, summarised.
    pub fn times(&mut self, column: &ArrayRef) -> Arc<Times> {
        let same = |times: &Arc<Times>| {
            times.values.values().ptr_eq(&values(column)) && times.values.null_count() == column.null_count()
        };
        let times = self.recent_times.take().filter(same).unwrap_or_else(|| Arc::new(Times::new(column, self.simd)));
        self.recent_times.insert(times).clone()
    }

    pub fn note_failures(&mut self, frame: &Frame, failures: Vec<(usize, Error)>) {
        self.rejected.extend(failures.into_iter().map(|(row, error)| (frame.origin(row), Reason::Failed(error))));
    }

    /// The row of the morsel at which the query ends, if one has failed and errors are not skipped.
    pub fn fatal_row(&self) -> Option<usize> {
        let failed =
            self.rejected.iter().filter(|(_, reason)| matches!(reason, Reason::Failed(_)) && !self.skips_errors);
        failed.map(|(row, _)| *row).min()
    }
}

/// Stages with their code, which all workers share.
pub struct Stages(Vec<(Stage, Code)>);

enum Code {
    None,
    Loop(Arc<Tuned<Loops>>),
    Call(Arc<Tuned<Calls>>),
}

impl Stages {
    pub fn new(stages: Vec<Stage>, workshop: &Workshop) -> Stages {
        let with_code = |stage: Stage| {
            let code = match &stage.work {
                StageKind::Loop(body) => Code::Loop(Loops::tuned(body, &stage.live, workshop, &stage.metrics)),
                StageKind::Call(_, call) => Calls::tuned(call, workshop, &stage.metrics).map_or(Code::None, Code::Call),
                _ => Code::None,
            };
            (stage, code)
        };
        Stages(stages.into_iter().map(with_code).collect())
    }

    /// The rows that get through. If none does, slots may be missing.
    pub fn run(&self, mut frame: Frame, pass: &mut Pass) -> Result<Frame> {
        for (Stage { work, live, metrics }, code) in &self.0 {
            if frame.rows == 0 {
                break;
            }
            let (began, rows) = (Instant::now(), frame.rows);
            frame = match (work, code) {
                (_, Code::Loop(tuned)) => {
                    let results = run_loop(&tuned.subject.filters.body, &tuned.variant(), frame.clone(), live, pass)?;
                    tuned.observe(&frame, began.elapsed(), false);
                    results
                }
                (StageKind::Call(slot, call), Code::Call(tuned)) => {
                    let by_value =
                        (*tuned.variant()).then(|| tuned.subject.by_value(frame.column(tuned.subject.slot)?));
                    let (has_missed, mut results) = (matches!(by_value, Some(Ok(None))), frame.clone());
                    match by_value.transpose()?.flatten() {
                        Some((values, _)) => _ = results.columns.insert(*slot, values),
                        None => results = run_call(*slot, call, results, pass)?,
                    }
                    tuned.observe(&frame, began.elapsed(), has_missed);
                    results
                }
                (StageKind::Loop(_), _) => return Err(Error::internal("a loop has no code")),
                (StageKind::Call(slot, call), _)
                    if let Some(time) = pass.read_at.filter(|_| call.kernel.name == PROCTIME) =>
                {
                    let times: ArrayRef = Arc::new(Int64Array::from_value(time, rows));
                    frame.columns.insert(*slot, types::recast(&times, &call.ty)?);
                    frame
                }
                (StageKind::Call(slot, call), _) => run_call(*slot, call, frame, pass)?,
                (StageKind::Unnest { list, element, outer }, _) => unnest(*list, *element, *outer, frame, live)?,
                (StageKind::RejectUnwindowed(timing, members), _) => admit(*timing, members, frame, pass)?,
                (StageKind::RejectLate { time, can_be_late, raised }, _) => {
                    judge(*time, *can_be_late, *raised, frame, pass)?
                }
                (StageKind::SequenceNumber(slot, branch), _) => {
                    place(*slot, pass.first_place.0.of(*branch) + pass.first_place.1, frame)
                }
                (StageKind::Expand(timing, bounds), _) => expand(*timing, *bounds, frame, live, pass)?,
            };
            frame.keep(live);
            metrics.count(rows, frame.rows, began.elapsed());
        }
        Ok(frame)
    }
}

fn place(slot: Slot, first: i64, mut frame: Frame) -> Frame {
    let places = match &frame.origins {
        Some(origins) => origins.unary(|row| first + i64::from(row)),
        None => Int64Array::from(Vec::from_iter(first..first + frame.rows as i64)),
    };
    frame.columns.insert(slot, Arc::new(places));
    frame
}

fn run_loop(
    body: &Loop,
    (sifting, emitter): &<Loops as Subject>::Variant,
    mut frame: Frame,
    live: &[Slot],
    pass: &mut Pass,
) -> Result<Frame> {
    let (tests, mut chunks) = (Tests::bind(&body.tests, sifting, &frame, pass.simd)?, chunks(frame.rows));
    let mut next = |selection: &mut Selection| {
        let rows = chunks.next()?;
        tests.select(rows.clone(), selection);
        Some(rows.start)
    };
    let Some(emitter) = emitter else {
        let mut kept = vec![];
        while let Some(base) = next(pass.selection) {
            kept.extend(pass.selection.rows().iter().map(|row| base as u32 + row));
        }
        frame.keep(live);
        return frame.take(kept.into());
    };
    let (emitted, failures) = emitter.run(&frame.columns, frame.rows, pass.selection, next)?;
    pass.note_failures(&frame, failures);
    frame.keep(live);
    let mut frame = frame.take(emitted.origins)?;
    frame.columns.extend(emitted.columns);
    Ok(frame)
}

/// Runs a kernel on the rows that its guard lets through. Rows on which it fails leave the frame.
fn run_call(slot: Slot, call: &Call, mut frame: Frame, pass: &mut Pass) -> Result<Frame> {
    if let [argument] = call.args.iter().filter_map(Expr::as_column).collect::<Vec<_>>()[..]
        && let Some(coded) = frame.column(argument)?.as_any_dictionary_opt()
        && let Some(values) = call_on_dictionary(call, coded)?
    {
        frame.columns.insert(slot, values);
        return Ok(frame);
    }
    let guard = call.guard.map(|guard| frame.column(guard)).transpose()?;
    let chosen = guard.map(|guard| UInt32Array::from_iter_values(guard.as_boolean().values().set_indices_u32()));
    let argument = |arg: &Expr| {
        let Some(slot) = arg.as_column() else { return Ok(constant(arg)) };
        let column = frame.column(slot)?;
        let column = chosen.as_ref().map_or(Ok(column.clone()), |rows| take(column, rows, None))?;
        Ok(ColumnarValue::Array(types::decoded(&column)?))
    };
    let args = call.args.iter().map(argument).collect::<Result<Vec<_>>>()?;
    let mut search = Search { call, args, find_all: pass.skips_errors, pieces: vec![], failures: vec![] };
    let rows = chosen.as_ref().map_or(frame.rows, |rows| rows.len());
    match (rows > 0).then(|| call.kernel.run(&search.args, rows)) {
        Some(Ok(values)) => search.pieces.push(values),
        _ => search.run(0..rows)?,
    }
    let mut values = match &search.pieces[..] {
        [whole] => whole.clone(),
        pieces => concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
    };
    if let Some(chosen) = &chosen {
        let mut places = vec![None; frame.rows];
        chosen.values().iter().zip(0..).for_each(|(row, place)| places[*row as usize] = Some(place));
        values = take(&values, &UInt32Array::from(places), None)?;
        search.failures.iter_mut().for_each(|(row, _)| *row = chosen.value(*row) as usize);
    }
    frame.columns.insert(slot, values);
    let failed: Vec<usize> = search.failures.iter().map(|(row, _)| *row).collect();
    pass.note_failures(&frame, search.failures);
    frame.without(failed)
}

fn constant(arg: &Expr) -> ColumnarValue {
    ColumnarValue::Scalar(arg.as_literal().cloned().unwrap_or(ScalarValue::Null))
}

/// A function of one coded column, computed once for each value in its dictionary, if that is
/// less work and fails on none.
pub fn call_on_dictionary(call: &Call, coded: &dyn AnyDictionaryArray) -> Result<Option<ArrayRef>> {
    let dictionary = coded.values();
    if coded.null_count() > 0 || dictionary.len() * 2 > coded.len() || call.kernel.purity == Purity::Volatile {
        return Ok(None);
    }
    Ok(match call_on_values(call, dictionary) {
        Ok(values) if values.data_type() == dictionary.data_type() && values.null_count() == 0 => {
            Some(coded.with_values(values))
        }
        Ok(values) => Some(take(&values, coded.keys(), None)?),
        Err(_) => None,
    })
}

/// A function of one column, on these values of it.
pub fn call_on_values(call: &Call, values: &ArrayRef) -> Result<ArrayRef> {
    let argument =
        |arg: &Expr| if arg.as_column().is_some() { ColumnarValue::Array(values.clone()) } else { constant(arg) };
    call.kernel.run(&call.args.iter().map(argument).collect::<Vec<_>>(), values.len())
}

/// A kernel says only that some row failed. Halving the rows finds which. The kernel gets copies of them, since it may
/// look at all the values that an array holds, and a slice still holds those of the other rows.
struct Search<'a> {
    call: &'a Call,
    args: Vec<ColumnarValue>,
    find_all: bool,
    pieces: Vec<ArrayRef>,
    failures: Vec<(usize, Error)>,
}

impl Search<'_> {
    fn run(&mut self, rows: Range<usize>) -> Result<()> {
        let nulls = || new_null_array(&self.call.ty, rows.len());
        if rows.is_empty() || !(self.find_all || self.failures.is_empty()) {
            self.pieces.push(nulls());
            return Ok(());
        }
        let slice = |arg: &ColumnarValue| match arg {
            ColumnarValue::Array(values) => compacted(&values.slice(rows.start, rows.len())).map(ColumnarValue::Array),
            constant => Ok(constant.clone()),
        };
        match self.call.kernel.run(&self.args.iter().map(slice).collect::<Result<Vec<_>>>()?, rows.len()) {
            Ok(values) => self.pieces.push(values),
            Err(error) if rows.len() == 1 => {
                self.pieces.push(nulls());
                self.failures.push((rows.start, error));
            }
            Err(_) => {
                self.run(rows.start..rows.start.midpoint(rows.end))?;
                self.run(rows.start.midpoint(rows.end)..rows.end)?;
            }
        }
        Ok(())
    }
}

/// The same rows, holding no value that is not theirs: none of other rows, and none under a NULL.
fn compacted(values: &ArrayRef) -> Result<ArrayRef> {
    if values.data_type().is_primitive() || values.data_type().is_null() {
        return Ok(values.clone());
    }
    let rows = UInt32Array::new((0..values.len() as u32).collect(), values.nulls().cloned());
    let copy = take(values, &rows, None)?;
    Ok(match copy.data_type() {
        DataType::List(_) => {
            let (item, offsets, elements, nulls) = copy.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item, offsets, compacted(&elements)?, nulls)?)
        }
        DataType::Struct(_) => {
            let (fields, columns, nulls) = copy.as_struct().clone().into_parts();
            let columns = columns.iter().map(compacted).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields, columns, nulls, copy.len())?)
        }
        _ => copy,
    })
}

fn unnest(list: Slot, element: Slot, outer: bool, mut frame: Frame, live: &[Slot]) -> Result<Frame> {
    let lists = frame.column(list)?.as_list::<i32>().clone();
    let (mut rows, mut elements) = (vec![], vec![]);
    for (row, ends) in lists.offsets().windows(2).enumerate() {
        if lists.is_valid(row) && ends[0] < ends[1] {
            elements.extend((ends[0] as u32..ends[1] as u32).map(Some));
        } else if outer {
            elements.push(None);
        }
        rows.resize(elements.len(), row as u32);
    }
    frame.keep(live);
    let mut frame = frame.take(rows.into())?;
    frame.columns.insert(element, take(lists.values(), &UInt32Array::from(elements), None)?);
    Ok(frame)
}
