//! Compiles a [`Program`] for each layout of columns that it meets, and calls the machine code.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use parking_lot::Mutex;
use tailrace_common::{Error, Result, types};
use tailrace_kernels::{CHUNK_ROWS, Selection, WARMED_ROWS, prefetch};

use crate::codegen::{self, Generated};
use crate::column::{Addresses, ColumnLayout, Columns, Pinned};
use crate::machine::{self, MachineCode};
use crate::program::Program;
use crate::range::RangeCursor;
use crate::runtime::LoopContext;

/// A program, and its machine code for each layout of columns that it has met.
pub(crate) struct CompiledLoop {
    pub program: Program,
    variants: Mutex<Vec<Arc<Code>>>,
}

impl CompiledLoop {
    /// Wraps a program. Nothing is compiled until the loop is prepared for a batch or bound to one.
    pub fn new(program: Program) -> Arc<CompiledLoop> {
        Arc::new(CompiledLoop { program, variants: Mutex::default() })
    }

    /// Returns the loop's input arrays from a batch, and checks their types and lengths.
    fn arrays(&self, columns: &Columns, rows: usize) -> Result<Vec<ArrayRef>> {
        let mut arrays = vec![];
        for slot in &self.program.inputs {
            let ty = &self.program.scope.slots[*slot].ty;
            let fits = |array: &&ArrayRef| {
                let coded = *ty == arrow::datatypes::DataType::Utf8 && *array.data_type() == types::coded_text();
                array.len() == rows && (array.data_type().equals_datatype(ty) || coded)
            };
            let array =
                columns.get(slot).filter(fits).ok_or_else(|| Error::internal(format!("slot {slot} is not {ty}")))?;
            arrays
                .push(types::recast_coded(array, if array.data_type().is_nested() { array.data_type() } else { ty })?);
        }
        Ok(arrays)
    }

    /// Compiles the loop for exactly this batch's layout. If `with_nulls`, it also compiles a variant that allows NULLs
    /// in every column, which fits any similar batch.
    pub fn prepare(&self, columns: &Columns, rows: usize, with_nulls: bool) -> Result<()> {
        const MOST_VARIANTS: usize = 16;
        let exact: Vec<ColumnLayout> =
            self.arrays(columns, rows)?.iter().map(|array| ColumnLayout::of(array)).collect();
        let nullable =
            exact.iter().map(|layout| ColumnLayout { nullable: with_nulls || layout.nullable, ..layout.clone() });
        for layouts in [nullable.collect(), exact] {
            let is_wanted = |variants: &[Arc<Code>]| {
                variants.len() < MOST_VARIANTS && variants.iter().all(|code| code.layouts != layouts)
            };
            // The lock is not held while compiling, so that workers keep running the existing variants.
            if is_wanted(&self.variants.lock()) {
                let code = Code::compile(&self.program, layouts)?.into();
                self.variants.lock().push(code);
            }
        }
        Ok(())
    }

    /// Binds the loop to a batch, and compiles it first if no variant fits the batch's layout.
    pub fn bind(self: &Arc<Self>, columns: &Columns, rows: usize) -> Result<BoundLoop> {
        let arrays = self.arrays(columns, rows)?;
        let code = self.code_for(arrays.iter().map(|array| ColumnLayout::of(array)).collect())?;
        let pinned: Vec<Pinned> =
            arrays.into_iter().zip(&code.layouts).map(|(a, l)| Pinned::new(a, l.nullable)).collect();
        let addresses = pinned.iter().map(|column| column.addresses).collect();
        let searched = self.program.scope.lookups.iter().rposition(|table| table.range.is_some());
        Ok(BoundLoop {
            compiled: self.clone(),
            pinned,
            addresses,
            rows,
            failure_codes: vec![0; rows.min(CHUNK_ROWS)],
            scratch: Vec::with_capacity(rows.min(CHUNK_ROWS)),
            hashes: vec![0; if code.hashes_first { rows.min(CHUNK_ROWS) } else { 0 }],
            code,
            range_cursors: vec![RangeCursor::default(); searched.map_or(0, |last| last + 1)],
            failures: vec![],
        })
    }

    /// Returns the variant that fits `layouts` and checks the fewest columns for NULLs. A new variant checks every
    /// column that has ever had a NULL, so there are no more variants than columns.
    fn code_for(&self, mut layouts: Vec<ColumnLayout>) -> Result<Arc<Code>> {
        let mut variants = self.variants.lock();
        let fits = |code: &&Arc<Code>| {
            code.layouts
                .iter()
                .zip(&layouts)
                .all(|(known, met)| known.stored == met.stored && known.nullable >= met.nullable)
        };
        let nullable = |code: &&Arc<Code>| code.layouts.iter().filter(|layout| layout.nullable).count();
        if let Some(code) = variants.iter().filter(fits).min_by_key(nullable) {
            return Ok(code.clone());
        }
        for code in variants.iter() {
            layouts.iter_mut().zip(&code.layouts).for_each(|(layout, known)| layout.nullable |= known.nullable);
        }
        let code = Arc::new(Code::compile(&self.program, layouts)?);
        variants.push(code.clone());
        Ok(code)
    }
}

/// One variant of a loop: machine code, which other loops may share, and the values that this loop runs it with.
struct Code {
    layouts: Vec<ColumnLayout>,
    machine: Arc<MachineCode>,
    /// The words that the code reads in the place of the program's literals and addresses.
    constants: Vec<i64>,
    /// The error that each failure code stands for.
    errors: Vec<Error>,
    /// Whether the code hashes the keys of all its rows before it searches for the first.
    hashes_first: bool,
}

impl Code {
    fn compile(program: &Program, layouts: Vec<ColumnLayout>) -> Result<Code> {
        let Generated { function, constants, errors, hashes_first } =
            codegen::generate(program, &layouts, machine::target()?);
        Ok(Code { layouts, machine: MachineCode::of(function)?, constants, errors, hashes_first })
    }
}

/// A loop that is ready to run on one batch.
pub struct BoundLoop {
    pub(crate) compiled: Arc<CompiledLoop>,
    code: Arc<Code>,
    pub(crate) pinned: Vec<Pinned>,
    addresses: Vec<Addresses>,
    rows: usize,
    failure_codes: Vec<u32>,
    scratch: Vec<u64>,
    hashes: Vec<u64>,
    /// A cursor for each lookup table, up to the last that has a range index.
    range_cursors: Vec<RangeCursor>,
    /// The rows on which an expression has failed, and why.
    pub failures: Vec<(usize, Error)>,
}

impl BoundLoop {
    /// Returns the dictionary of the loop's key number `key`, if that key is a dictionary-encoded column.
    pub(crate) fn dictionary(&self, key: usize) -> Option<&ArrayRef> {
        let program = &self.compiled.program;
        let slot = program.values[key].as_column()?;
        let input = program.inputs.binary_search(&slot).ok().map(|at| &self.pinned[at]);
        let payloads = program.scope.lookups.iter().flat_map(|table| table.slots.iter().zip(&table.columns));
        let column =
            input.or_else(|| payloads.into_iter().find(|(known, _)| **known == slot).map(|(_, column)| column))?;
        column.array.as_any_dictionary_opt().map(|coded| coded.values())
    }

    /// Starts to fetch the given rows of the columns that the loop reads.
    pub fn prefetch(&self, rows: std::ops::Range<usize>) {
        for values in self.pinned.iter().filter_map(|column| column.fixed.as_ref()) {
            let width = values.len() / self.rows.max(1);
            prefetch(&values[rows.start.min(self.rows) * width..rows.end.min(self.rows) * width]);
        }
    }

    /// Runs the loop on the rows `base + selection`.
    ///
    /// # Safety
    /// The context points at what the program's output writes to, in the program's row layout.
    pub(crate) unsafe fn run(&mut self, context: &mut LoopContext, selection: &Selection, base: usize) {
        assert!(base + selection.bound() <= self.rows && selection.bound() <= self.failure_codes.len());
        assert!(selection.rows().len() <= self.scratch.capacity());
        context.scratch = self.scratch.as_mut_ptr();
        context.range_cursors = self.range_cursors.as_mut_ptr();
        (context.columns, context.failures) = (self.addresses.as_ptr(), self.failure_codes.as_mut_ptr());
        (context.hashes, context.base) = (self.hashes.as_mut_ptr(), base);
        let mut missed_rows = 0;
        for rows in selection.rows().chunks(if self.code.hashes_first { WARMED_ROWS } else { CHUNK_ROWS }) {
            (context.selection, context.count) = (rows.as_ptr(), rows.len());
            // SAFETY: the code was generated for these columns' layouts and these constants, and the rows are within
            // the columns. The addresses among the constants point into the program, which `self.compiled` keeps alive.
            unsafe {
                (self.code.machine.entry)(context, self.code.constants.as_ptr());
                context.commit_store();
            }
            missed_rows += std::mem::take(&mut context.missed_rows);
        }
        context.missed_rows = missed_rows;
        if context.failed != 0 {
            for row in selection.rows() {
                let failure = std::mem::take(&mut self.failure_codes[*row as usize]).checked_sub(1);
                self.failures
                    .extend(failure.map(|code| (base + *row as usize, self.code.errors[code as usize].clone())));
            }
        }
    }
}
