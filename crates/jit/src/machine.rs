//! Compiles Cranelift's IR to machine code, and caches the code for the whole process.
//!
//! The key of the cache is the IR itself, so a hit is exactly the code that compiling would give, and nothing ever has
//! to be invalidated. Literals and the addresses of small lookup tables are not in the IR: the code reads them from an
//! array that it is called with. So queries that differ only in their values share their code.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::Module;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tailrace_common::{Error, Result};

use crate::runtime::LoopContext;

/// The memory that cached functions may take, with their IR.
const CACHE_BYTES: u64 = 32 << 20;
/// The memory that a typical function takes in the cache.
const TYPICAL_BYTES: u64 = 32 << 10;

static CACHE: LazyLock<Cache<Ir, Arc<MachineCode>, EstimatedBytes>> =
    LazyLock::new(|| Cache::with_weighter((CACHE_BYTES / TYPICAL_BYTES) as usize, CACHE_BYTES, EstimatedBytes));

static ISA: LazyLock<Result<OwnedTargetIsa, String>> = LazyLock::new(|| {
    let mut flags = settings::builder();
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    for (name, value) in [("opt_level", "speed"), ("enable_verifier", verify), ("unwind_info", "false")] {
        flags.set(name, value).map_err(|error| error.to_string())?;
    }
    cranelift_native::builder()?.finish(settings::Flags::new(flags)).map_err(|error| error.to_string())
});

fn isa() -> Result<&'static OwnedTargetIsa> {
    ISA.as_ref().map_err(|cause| Error::unsupported(format!("this processor ({cause})")))
}

/// Returns the description of this machine's processor.
pub(crate) fn target() -> Result<&'static dyn TargetIsa> {
    Ok(&**isa()?)
}

/// The signature of a compiled loop, which takes its context and its constants.
type Entry = unsafe extern "C" fn(*mut LoopContext, *const i64);

/// The machine code of a function. It is freed when neither the cache nor any loop holds it.
pub(crate) struct MachineCode {
    pub entry: Entry,
    module: Mutex<Option<JITModule>>,
}

impl MachineCode {
    /// Returns the code of a function that `codegen` has generated, and compiles it unless the cache has it.
    pub fn of(function: Function) -> Result<Arc<MachineCode>> {
        let ir = Ir(function.into());
        CACHE.get_or_insert_with(&ir, || MachineCode::compile(&ir.0).map(Arc::new))
    }

    fn compile(function: &Function) -> Result<MachineCode> {
        let mut module =
            JITModule::new(JITBuilder::with_isa(isa()?.clone(), cranelift_module::default_libcall_names()));
        // Code that is not well formed would be undefined behaviour, so it is always checked.
        cranelift_codegen::verify_function(function, module.isa()).map_err(Error::internal)?;
        let id = module.declare_anonymous_function(&function.signature).map_err(Error::internal)?;
        let mut context = cranelift_codegen::Context::for_function(function.clone());
        module.define_function(id, &mut context).map_err(Error::internal)?;
        module.finalize_definitions().map_err(Error::internal)?;
        // SAFETY: `codegen` gave the function this signature, in the platform's calling convention.
        let entry = unsafe { std::mem::transmute::<*const u8, Entry>(module.get_finalized_function(id)) };
        Ok(MachineCode { entry, module: Mutex::new(Some(module)) })
    }
}

impl Drop for MachineCode {
    fn drop(&mut self) {
        if let Some(module) = self.module.get_mut().take() {
            // SAFETY: `entry` is called only through a `BoundLoop`, which holds this code.
            unsafe { module.free_memory() }
        }
    }
}

/// A function's IR, as a key.
#[derive(Clone, PartialEq)]
struct Ir(Arc<Function>);

// Cranelift compares the bits of floats, so every function equals itself.
impl Eq for Ir {}

impl Hash for Ir {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.stencil.hash(state);
    }
}

#[derive(Clone)]
struct EstimatedBytes;

impl Weighter<Ir, Arc<MachineCode>> for EstimatedBytes {
    fn weight(&self, ir: &Ir, _: &Arc<MachineCode>) -> u64 {
        const MODULE_BYTES: u64 = 8 << 10;
        const INSTRUCTION_BYTES: u64 = 160;
        MODULE_BYTES + INSTRUCTION_BYTES * ir.0.dfg.num_insts() as u64
    }
}
