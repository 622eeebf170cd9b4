//! Loops that end by writing rows: filters, projections and joins.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt32Array};
use arrow::compute::{concat, take};
use arrow::datatypes::UInt32Type;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_kernels::Selection;
use tailrace_plan::job::{Slot, Step};

use crate::column::Columns;
use crate::compiled::{BoundLoop, CompiledLoop};
use crate::program::{LoopOutput, Program, Scope};
use crate::runtime::LoopContext;
use crate::words::{RowLayout, too_much_text};

/// Written rows are turned into columns once they fill this many words. Each column is a pass over the rows, so they
/// should still be in the cache.
const PIECE_WORDS: usize = 1 << 14;

/// A loop that outputs the slots that its steps fill, for the rows that pass those steps.
pub struct Emitter {
    compiled: Arc<CompiledLoop>,
    computed: Vec<Slot>,
    constants: Vec<(Slot, Expr)>,
    /// Each lookup table that has wanted columns, and the positions of those columns.
    looked_up: Vec<(usize, Vec<usize>)>,
}

/// The rows that a loop has written.
pub struct Emitted {
    /// For each row, the input row that it came from.
    pub origins: UInt32Array,
    /// The wanted slots that the loop fills.
    pub columns: Columns,
}

impl Emitter {
    /// Creates a loop that runs `steps` and outputs the slots in `wanted`, which is sorted.
    pub fn new(scope: &Arc<Scope>, steps: &[Step], wanted: &[Slot]) -> Emitter {
        let is_wanted = |slot: &Slot| wanted.binary_search(slot).is_ok();
        let (mut computed, mut constants, mut looked_up) = (vec![], vec![], vec![]);
        for step in steps {
            match step {
                Step::Compute(slot, expr) if is_wanted(slot) => match expr.as_literal() {
                    Some(_) => constants.push((*slot, expr.clone())),
                    None => computed.push(*slot),
                },
                Step::Probe { build_side, .. } => {
                    let slots = &scope.lookups[*build_side].slots;
                    looked_up
                        .push((*build_side, (0..slots.len()).filter(|at| is_wanted(&slots[*at])).collect::<Vec<_>>()));
                }
                _ => {}
            }
        }
        looked_up.retain(|(_, columns)| !columns.is_empty());
        let values: Vec<Expr> =
            computed.iter().map(|slot| Expr::column(*slot, scope.slots[*slot].ty.clone())).collect();
        let shape = RowLayout::new(values.iter().map(|value| value.ty.clone()), &[]);
        let output = LoopOutput::Emit(looked_up.iter().map(|(build_side, _)| *build_side).collect());
        Emitter {
            compiled: CompiledLoop::new(Program::new(scope.clone(), steps.to_vec(), values, shape, output)),
            computed,
            constants,
            looked_up,
        }
    }

    /// Creates a loop that outputs `values`, in slots numbered from zero, for the rows that pass `steps`.
    pub fn of_values(scope: &Arc<Scope>, steps: &[Step], values: &[Expr]) -> Emitter {
        let shape = RowLayout::new(values.iter().map(|value| value.ty.clone()), &[]);
        let program = Program::new(scope.clone(), steps.to_vec(), values.to_vec(), shape, LoopOutput::Emit(vec![]));
        Emitter {
            compiled: CompiledLoop::new(program),
            computed: (0..values.len()).collect(),
            constants: vec![],
            looked_up: vec![],
        }
    }

    /// Compiles the loop for batches like this one and, if `with_nulls`, for any that differ only in their NULLs.
    pub fn prepare(&self, columns: &Columns, rows: usize, with_nulls: bool) -> Result<()> {
        self.compiled.prepare(columns, rows, with_nulls)
    }

    /// Runs the loop on each selection that `next` fills; `next` returns the first row of the selection's chunk.
    /// Returns the output rows, and the input rows on which an expression failed.
    pub fn run(
        &self,
        columns: &Columns,
        rows: usize,
        selection: &mut Selection,
        mut next: impl FnMut(&mut Selection) -> Option<usize>,
    ) -> Result<(Emitted, Vec<(usize, Error)>)> {
        let mut bound: BoundLoop = self.compiled.bind(columns, rows)?;
        let Program { shape, scope, .. } = &self.compiled.program;
        let width = shape.width() + 1 + self.looked_up.len();
        let (mut words, mut pieces) = (Vec::<u64>::new(), vec![]);
        // A piece holds the values, then the origins, and then the matching row of each lookup table.
        let piece = |words: &[u64]| {
            let written = words.chunks_exact(width);
            // SAFETY: the text is in the bound columns, the lookup tables or the program, which are all live.
            let mut piece = unsafe { shape.values(written.clone()) }?;
            let numbers = |at: usize| UInt32Array::from_iter_values(written.clone().map(|row| row[at] as u32));
            piece.extend((shape.width()..width).map(|at| Arc::new(numbers(at)) as ArrayRef));
            Result::<_>::Ok(piece)
        };
        while let Some(base) = next(selection) {
            if words.len() >= PIECE_WORDS {
                pieces.push(piece(&words)?);
                words.clear();
            }
            words.reserve(selection.rows().len() * width);
            let mut context = LoopContext::new();
            context.point_at_buffer(&mut words);
            // SAFETY: the program emits, to the buffer, and writes every word of each row.
            unsafe {
                bound.run(&mut context, selection, base);
                context.commit_buffer();
            }
        }
        pieces.push(piece(&words)?);
        let whole =
            |at: usize| concat(&Vec::from_iter(pieces.iter().map(|piece| &*piece[at]))).map_err(|_| too_much_text());
        let computed = self.computed.iter().enumerate().map(|(at, slot)| Ok((*slot, whole(at)?)));
        let mut columns = computed.collect::<Result<Columns>>()?;
        let origins = whole(shape.values.len())?.as_primitive::<UInt32Type>().clone();
        for (at, (build_side, wanted)) in (shape.values.len() + 1..).zip(&self.looked_up) {
            let (table, matches) = (&scope.lookups[*build_side], whole(at)?);
            for column in wanted {
                let (slot, values) = (table.slots[*column], take(&table.columns[*column].array, &matches, None)?);
                columns.insert(slot, types::recast_coded(&values, &scope.slots[slot].ty)?);
            }
        }
        for (slot, constant) in &self.constants {
            let values: Option<ArrayRef> =
                constant.as_literal().and_then(|value| value.to_array_of_size(origins.len()).ok());
            columns.insert(*slot, values.ok_or_else(|| Error::data("a constant is too large to repeat"))?);
        }
        Ok((Emitted { origins, columns }, bound.failures))
    }
}
