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
use crate::program::{Bound, Ending, Program, Scope};
use crate::runtime::Context;
use crate::words::{Shape, too_much_text};

/// Rows become columns when they have so many words, while they are in the cache: each column is a pass over them.
const PIECE_WORDS: usize = 1 << 14;

/// A loop that gives the slots which its steps fill, for the rows that get through them.
pub struct Emitter {
    program: Arc<Program>,
    computed: Vec<Slot>,
    constants: Vec<(Slot, Expr)>,
    /// The look-up tables with wanted columns, and those columns' positions.
    looked_up: Vec<(usize, Vec<usize>)>,
}

/// The rows that a loop has written.
pub struct Emitted {
    /// The row of the input that each came from.
    pub origins: UInt32Array,
    /// The wanted slots that the loop fills.
    pub columns: Columns,
}

impl Emitter {
    /// A loop of `steps`, after which the slots in `wanted` (ascending) are used.
    pub fn new(scope: &Arc<Scope>, steps: &[Step], wanted: &[Slot]) -> Emitter {
        let is_wanted = |slot: &Slot| wanted.binary_search(slot).is_ok();
        let (mut computed, mut constants, mut looked_up) = (vec![], vec![], vec![]);
        for step in steps {
            match step {
                Step::Compute(slot, expr) if is_wanted(slot) => match expr.as_literal() {
                    Some(_) => constants.push((*slot, expr.clone())),
                    None => computed.push(*slot),
                },
                Step::Probe { lookup, .. } => {
                    let slots = &scope.lookups[*lookup].slots;
                    looked_up.push((*lookup, (0..slots.len()).filter(|at| is_wanted(&slots[*at])).collect::<Vec<_>>()));
                }
                _ => {}
            }
        }
        looked_up.retain(|(_, columns)| !columns.is_empty());
        let values: Vec<Expr> =
            computed.iter().map(|slot| Expr::column(*slot, scope.slots[*slot].ty.clone())).collect();
        let shape = Shape::new(values.iter().map(|value| value.ty.clone()), &[]);
        let ending = Ending::Emit(looked_up.iter().map(|(lookup, _)| *lookup).collect());
        Emitter {
            program: Program::new(scope.clone(), steps.to_vec(), values, shape, ending),
            computed,
            constants,
            looked_up,
        }
    }

    /// A loop that gives `values`, numbered from zero, for the rows that get through `steps`.
    pub fn of_values(scope: &Arc<Scope>, steps: &[Step], values: &[Expr]) -> Emitter {
        let shape = Shape::new(values.iter().map(|value| value.ty.clone()), &[]);
        let program = Program::new(scope.clone(), steps.to_vec(), values.to_vec(), shape, Ending::Emit(vec![]));
        Emitter { program, computed: (0..values.len()).collect(), constants: vec![], looked_up: vec![] }
    }

    /// Compiles it for batches like this one, and `with_nulls` for any that differ only in their NULLs.
    pub fn prepare(&self, columns: &Columns, rows: usize, with_nulls: bool) -> Result<()> {
        self.program.prepare(columns, rows, with_nulls)
    }

    /// Runs the loop on each selection that `next` fills, which returns its first row.
    /// Gives the rows, and those on which an expression failed.
    pub fn run(
        &self,
        columns: &Columns,
        rows: usize,
        selection: &mut Selection,
        mut next: impl FnMut(&mut Selection) -> Option<usize>,
    ) -> Result<(Emitted, Vec<(usize, Error)>)> {
        let mut bound: Bound = self.program.bind(columns, rows)?;
        let shape = &self.program.shape;
        let width = shape.width() + 1 + self.looked_up.len();
        let (mut words, mut pieces) = (Vec::<u64>::new(), vec![]);
        // The values, the origins, and then the matches in each table.
        let piece = |words: &[u64]| {
            let written = words.chunks_exact(width);
            // SAFETY: the text is in the bound columns, the look-up tables or the program, which are all live.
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
            let mut context = Context::new();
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
        for (at, (lookup, wanted)) in (shape.values.len() + 1..).zip(&self.looked_up) {
            let (table, matches) = (&self.program.scope.lookups[*lookup], whole(at)?);
            for column in wanted {
                let (slot, values) = (table.slots[*column], take(&table.columns[*column].array, &matches, None)?);
                columns.insert(slot, types::recast_coded(&values, &self.program.scope.slots[slot].ty)?);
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
