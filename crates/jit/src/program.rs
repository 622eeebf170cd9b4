//! A loop, its machine code for each layout that it has met, and how that code is called.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::Module;
use parking_lot::Mutex;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_kernels::{CHUNK_ROWS, Selection, prefetch};
use tailrace_plan::job::{Slot, Step};
use tailrace_plan::source::Column;

use crate::codegen;
use crate::column::{Addresses, Columns, Layout, Pinned};
use crate::groups::Finder;
use crate::lookup::LookupTable;
use crate::runtime::Context;
use crate::words::Shape;

/// What the loops of a job refer to.
#[derive(Default)]
pub struct Scope {
    /// The job's slots.
    pub slots: Vec<Column>,
    /// The job's look-up tables.
    pub lookups: Vec<LookupTable>,
}

/// What a loop does with each row that gets through its steps.
pub(crate) enum Ending {
    /// Writes its number, its row in each of these look-up tables, and the values.
    Emit(Vec<usize>),
    /// Adds it to the accumulators of the group whose key is the values.
    Accumulate(Finder),
    /// Writes the number of the entry whose key is the values.
    Identify,
}

/// A loop.
pub(crate) struct Program {
    pub scope: Arc<Scope>,
    pub steps: Vec<Step>,
    pub values: Vec<Expr>,
    pub shape: Shape,
    pub ending: Ending,
    /// The slots that it reads from the batch.
    pub inputs: Vec<Slot>,
    variants: Mutex<Vec<Arc<Code>>>,
}

impl Program {
    pub fn new(scope: Arc<Scope>, steps: Vec<Step>, values: Vec<Expr>, shape: Shape, ending: Ending) -> Arc<Program> {
        let accumulator_args = shape.accumulators.iter().flat_map(|(accumulator, _)| &accumulator.args);
        let exprs = steps.iter().flat_map(Step::exprs).chain(&values).chain(accumulator_args);
        let mut inputs: BTreeSet<Slot> = exprs.flat_map(Expr::columns).collect();
        for step in &steps {
            match step {
                Step::Compute(slot, _) => _ = inputs.remove(slot),
                Step::Probe { lookup, .. } => inputs.retain(|slot| !scope.lookups[*lookup].slots.contains(slot)),
                Step::Filter(_) => {}
            }
        }
        let inputs = inputs.into_iter().collect();
        Arc::new(Program { scope, steps, values, shape, ending, inputs, variants: Mutex::default() })
    }

    /// Its inputs in a batch.
    fn arrays(&self, columns: &Columns, rows: usize) -> Result<Vec<ArrayRef>> {
        let mut arrays = vec![];
        for slot in &self.inputs {
            let ty = &self.scope.slots[*slot].ty;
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

    /// Compiles it for just a batch's layout, and for that with NULLs anywhere, which any batch like it fits.
    pub fn prepare(&self, columns: &Columns, rows: usize, with_nulls: bool) -> Result<()> {
        const MOST_VARIANTS: usize = 16;
        let exact: Vec<Layout> = self.arrays(columns, rows)?.iter().map(|array| Layout::of(array)).collect();
        let nullable = exact.iter().map(|layout| Layout { nullable: with_nulls || layout.nullable, ..layout.clone() });
        for layouts in [nullable.collect(), exact] {
            let is_wanted = |variants: &[Arc<Code>]| {
                variants.len() < MOST_VARIANTS && variants.iter().all(|code| code.layouts != layouts)
            };
            // The workers go on with the code that there is meanwhile.
            if is_wanted(&self.variants.lock()) {
                let code = Code::compile(self, layouts)?.into();
                self.variants.lock().push(code);
            }
        }
        Ok(())
    }

    /// Makes it ready to run on a batch, compiling if no code fits the batch's layout.
    pub fn bind(self: &Arc<Self>, columns: &Columns, rows: usize) -> Result<Bound> {
        let arrays = self.arrays(columns, rows)?;
        let code = self.code_for(arrays.iter().map(|array| Layout::of(array)).collect())?;
        let pinned: Vec<Pinned> =
            arrays.into_iter().zip(&code.layouts).map(|(a, l)| Pinned::new(a, l.nullable)).collect();
        let addresses = pinned.iter().map(|column| column.addresses).collect();
        Ok(Bound {
            program: self.clone(),
            code,
            pinned,
            addresses,
            rows,
            codes: vec![0; rows.min(CHUNK_ROWS)],
            scratch: Vec::with_capacity(rows.min(CHUNK_ROWS)),
            failures: vec![],
        })
    }

    /// The code that fits and looks for the fewest NULLs. New code looks for them in every column that
    /// has had one, so this makes no more variants than there are columns.
    fn code_for(&self, mut layouts: Vec<Layout>) -> Result<Arc<Code>> {
        let mut variants = self.variants.lock();
        let fits = |code: &&Arc<Code>| {
            code.layouts.iter().zip(&layouts).all(|(own, met)| own.stored == met.stored && own.nullable >= met.nullable)
        };
        let nullable = |code: &&Arc<Code>| code.layouts.iter().filter(|layout| layout.nullable).count();
        if let Some(code) = variants.iter().filter(fits).min_by_key(nullable) {
            return Ok(code.clone());
        }
        for code in variants.iter() {
            layouts.iter_mut().zip(&code.layouts).for_each(|(layout, known)| layout.nullable |= known.nullable);
        }
        let code = Arc::new(Code::compile(self, layouts)?);
        variants.push(code.clone());
        Ok(code)
    }
}

/// Machine code. It is freed when the last worker lets go of it.
struct Code {
    layouts: Vec<Layout>,
    entry: unsafe extern "C" fn(*mut Context),
    /// What each failure's number means.
    errors: Vec<Error>,
    module: Mutex<Option<JITModule>>,
}

static ISA: LazyLock<Result<OwnedTargetIsa, String>> = LazyLock::new(|| {
    let mut flags = settings::builder();
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    for (name, value) in [("opt_level", "speed"), ("enable_verifier", verify), ("unwind_info", "false")] {
        flags.set(name, value).map_err(|error| error.to_string())?;
    }
    cranelift_native::builder()?.finish(settings::Flags::new(flags)).map_err(|error| error.to_string())
});

impl Code {
    fn compile(program: &Program, layouts: Vec<Layout>) -> Result<Code> {
        let isa = ISA.clone().map_err(|cause| Error::unsupported(format!("this processor ({cause})")))?;
        let mut module = JITModule::new(JITBuilder::with_isa(isa, cranelift_module::default_libcall_names()));
        let mut context = module.make_context();
        let errors = codegen::generate(program, &layouts, &mut context.func, module.target_config());
        // Code that is not well formed would be undefined behaviour, so it is always checked.
        cranelift_codegen::verify_function(&context.func, module.isa()).map_err(Error::internal)?;
        let id = module.declare_anonymous_function(&context.func.signature).map_err(Error::internal)?;
        module.define_function(id, &mut context).map_err(Error::internal)?;
        module.finalize_definitions().map_err(Error::internal)?;
        // SAFETY: `generate` gave the function this signature, in the platform's calling convention.
        let entry = unsafe {
            std::mem::transmute::<*const u8, unsafe extern "C" fn(*mut Context)>(module.get_finalized_function(id))
        };
        Ok(Code { layouts, entry, errors, module: Mutex::new(Some(module)) })
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().take() {
            // SAFETY: `entry` is called only through a `Bound`, which holds this `Code`.
            unsafe { module.free_memory() }
        }
    }
}

/// A loop that is ready to run on one batch.
pub struct Bound {
    pub(crate) program: Arc<Program>,
    code: Arc<Code>,
    pub(crate) pinned: Vec<Pinned>,
    addresses: Vec<Addresses>,
    rows: usize,
    codes: Vec<u32>,
    scratch: Vec<u64>,
    /// The rows on which an expression has failed, and why.
    pub failures: Vec<(usize, Error)>,
}

impl Bound {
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
    /// The context points at what the program's ending writes to, in the program's shape.
    pub(crate) unsafe fn run(&mut self, context: &mut Context, selection: &Selection, base: usize) {
        assert!(base + selection.bound() <= self.rows && selection.bound() <= self.codes.len());
        assert!(selection.rows().len() <= self.scratch.capacity());
        context.scratch = self.scratch.as_mut_ptr();
        (context.columns, context.failures) = (self.addresses.as_ptr(), self.codes.as_mut_ptr());
        (context.selection, context.count, context.base) = (selection.rows().as_ptr(), selection.rows().len(), base);
        // SAFETY: the code was compiled for these columns' layouts, and the rows are within them.
        unsafe { (self.code.entry)(context) };
        if context.failed != 0 {
            for row in selection.rows() {
                let failure = std::mem::take(&mut self.codes[*row as usize]).checked_sub(1);
                self.failures
                    .extend(failure.map(|code| (base + *row as usize, self.code.errors[code as usize].clone())));
            }
        }
    }
}
