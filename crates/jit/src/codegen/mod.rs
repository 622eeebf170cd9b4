//! Translates a [`Program`] to Cranelift's IR: a loop over the selected rows, with the steps nested inside it. A loop
//! before it may prefetch, and a loop after it may handle the rows that it deferred. Integers are 64 bits wide in
//! registers, whatever their type.

mod accumulators;
mod arithmetic;
mod cast;
mod expr;
mod group;
mod hash;
mod ordered;
mod prefetch;
mod probe;
mod range;
mod text;
mod value;
mod wide;

use std::collections::HashMap;
use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature, StackSlot, Type, Value};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use tailrace_common::Error;
use tailrace_expr::Expr;
use tailrace_plan::job::{Slot, Step};

use self::hash::Search;
use self::value::{Buffers, Val};
use self::wide::StoredVal;
use crate::column::{Addresses, ColumnLayout};
use crate::program::{LoopOutput, Program};
use crate::runtime::{self, LoopContext};

/// The flags of an access that cannot trap. It may be unaligned, since text is read at any address.
const MEMORY: MemFlagsData = MemFlagsData::new().with_notrap();

/// The address of an array of row positions in a chunk, and its length.
type RowPositions = (Value, Value);

/// Where a slot's value is found.
#[derive(Clone)]
enum SlotValue {
    /// The value is in a row of a column, and is loaded where it is used.
    Column(Buffers, ColumnLayout, Value),
    Computed(Val),
    /// In a wide loop: the value is in the program's input with this number, whose address is loaded where it is used.
    Input(usize),
    /// In a wide loop: the value is in a row of a lookup table's column, whose address is loaded where it is used.
    Payload(Addresses, ColumnLayout, Value),
    /// In a wide loop: the value has been computed, and is on the stack.
    Stored(StoredVal),
}

struct Generator<'a> {
    b: FunctionBuilder<'a>,
    program: &'a Program,

    context: Value,
    /// The function's second argument, and the words that it must point to.
    constants_address: Value,
    constants: Vec<i64>,
    /// The layouts of the program's inputs.
    layouts: &'a [ColumnLayout],
    inputs: Vec<Buffers>,
    /// The current row's position in its chunk.
    position: Value,
    /// The block to jump to when the current row, or its current match, is finished.
    next: Block,
    /// While this is set, an expression that fails jumps to it, and no error is recorded.
    on_failure: Option<Block>,
    slots: HashMap<Slot, SlotValue>,
    /// The current match in each lookup table.
    matches: HashMap<usize, Value>,
    errors: Vec<Error>,
    /// The search whose hashes an earlier loop has computed, if there is one.
    hashed_first: Option<Search>,
    /// The stack slot in which a wide loop stores values, once it has stored one.
    stack: Option<StackSlot>,
    /// The variables that may be used again. Each new one takes memory in proportion to the function's blocks.
    free_variables: HashMap<Type, Vec<Variable>>,
}

/// The IR of a loop, and what it must be run with.
pub(crate) struct Generated {
    /// The function, which takes a [`LoopContext`] and the address of `constants`.
    pub function: Function,
    pub constants: Vec<i64>,
    /// The errors that the function's failure codes stand for.
    pub errors: Vec<Error>,
    /// Whether the function hashes the keys of all its rows before it searches for the first.
    pub hashes_first: bool,
}

/// Generates the loop of a program, for inputs with the given layouts.
pub(crate) fn generate(program: &Program, layouts: &[ColumnLayout], target: &dyn TargetIsa) -> Generated {
    let mut function = Function::new();
    function.signature.call_conv = target.default_call_conv();
    function.signature.params = vec![AbiParam::new(I64); 2];
    let mut scratch = FunctionBuilderContext::new();
    let mut b = FunctionBuilder::new(&mut function, &mut scratch);
    let entry = b.create_block();
    b.append_block_params_for_function_params(entry);
    b.switch_to_block(entry);
    let context = b.block_params(entry)[0];
    let constants_address = b.block_params(entry)[1];

    let (inputs, slots, matches, errors) = Default::default();
    let mut generator = Generator {
        b,
        program,
        context,
        constants_address,
        constants: vec![],
        layouts,
        inputs,
        position: context,
        next: entry,
        on_failure: None,
        slots,
        matches,
        errors,
        hashed_first: None,
        stack: None,
        free_variables: HashMap::new(),
    };
    generator.whole_function();
    generator.b.seal_all_blocks();
    let Generator { b, constants, errors, hashed_first, .. } = generator;
    b.finalize(target.frontend_config());
    Generated { function, constants, errors, hashes_first: hashed_first.is_some() }
}

impl Generator<'_> {
    fn whole_function(&mut self) {
        let program = self.program;
        let base = self.find_inputs();
        let rows = (self.field(offset_of!(LoopContext, selection)), self.field(offset_of!(LoopContext, count)));
        self.prefetch_first_search(rows);
        match &program.output {
            LoopOutput::Accumulate(finder) => self.accumulate_rows(rows, *finder),
            LoopOutput::Emit(lookups) if program.is_wide => {
                self.writing(|this, out| this.emit_wide_rows(rows, base, lookups, out))
            }
            LoopOutput::Emit(lookups) => self.writing(|this, out| this.emit_rows(rows, base, lookups, out)),
            LoopOutput::Hash => self.writing(|this, out| {
                this.each_result(rows, &program.steps, &program.values, &mut |this, keys| {
                    let key = this.key(keys, &program.shape, Search::Store);
                    this.write(out, &[&key.words[..], &[key.hash]].concat(), None);
                })
            }),
            LoopOutput::Identify => self.writing(|this, out| {
                this.each_result(rows, &program.steps, &program.values, &mut |this, keys| {
                    let id = this.find_or_insert(keys);
                    this.write(out, &[id], None);
                })
            }),
        }
        self.b.ins().return_(&[]);
    }

    /// Loads the addresses of the chunk's columns, unless the loop is wide. Returns the number of the chunk's first
    /// row.
    fn find_inputs(&mut self) -> Value {
        let (columns, base) = (self.field(offset_of!(LoopContext, columns)), self.field(offset_of!(LoopContext, base)));
        if self.program.is_wide {
            return base;
        }
        let layouts = self.layouts.iter().enumerate();
        self.inputs = layouts.map(|(at, layout)| self.buffers(columns, at, layout, base)).collect();
        base
    }

    /// Calls `body` with a variable that holds the address of the next output row, which `body` advances.
    fn writing(&mut self, body: impl FnOnce(&mut Self, Variable)) {
        let out = self.field(offset_of!(LoopContext, out));
        let out = self.variable(out);
        body(self, out);
        let out = self.b.use_var(out);
        self.set_field(offset_of!(LoopContext, out), out);
    }

    fn emit_rows(&mut self, rows: RowPositions, base: Value, lookups: &[usize], out: Variable) {
        let program = self.program;
        // If an output row is only its number, a final filter takes no branch: it decides whether the written row is
        // kept.
        let (steps, last) = match program.steps.split_last() {
            Some((Step::Filter(last), steps)) if program.values.is_empty() => (steps, Some(last)),
            _ => (&program.steps[..], None),
        };
        self.each_result(rows, steps, &program.values, &mut |this, values| {
            let (stays, mut words) = (last.map(|condition| this.holds(condition)), this.row_words(values));
            words.push(this.b.ins().iadd(base, this.position));
            words.extend(lookups.iter().map(|build_side| this.matches[build_side]));
            this.write(out, &words, stays);
        });
    }

    /// Generates a loop that calls `output` with the `values` of each row that passes `steps`.
    fn each_result(
        &mut self,
        rows: RowPositions,
        steps: &[Step],
        values: &[Expr],
        output: &mut dyn FnMut(&mut Self, &[Val]),
    ) {
        self.each_row(rows, |this| {
            for (input, slot) in this.program.inputs.iter().enumerate() {
                let source = match this.program.is_wide {
                    true => SlotValue::Input(input),
                    false => SlotValue::Column(this.inputs[input], this.layouts[input].clone(), this.position),
                };
                this.slots.insert(*slot, source);
            }
            this.steps(steps, &mut |this| {
                let values: Vec<Val> = values.iter().map(|value| this.expr(value)).collect();
                output(this, &values)
            })
        })
    }

    /// Generates a loop over the rows. `body` must end with a jump to `self.next`.
    fn each_row(&mut self, (first, count): RowPositions, body: impl FnOnce(&mut Self)) {
        let (end, cursor) = (self.element(first, count, 4), self.variable(first));
        let [top, next_row, done] = [(); 3].map(|()| self.b.create_block());
        self.b.ins().brif(count, top, &[], done, &[]);

        self.b.switch_to_block(top);
        let at = self.b.use_var(cursor);
        (self.position, self.next) = (self.b.ins().uload32(MEMORY, at, 0), next_row);
        body(self);

        self.b.switch_to_block(next_row);
        let at = self.b.ins().iadd_imm_s(at, 4);
        self.b.def_var(cursor, at);
        let more = self.b.ins().icmp(IntCC::NotEqual, at, end);
        self.b.ins().brif(more, top, &[], done, &[]);
        self.b.switch_to_block(done);
    }

    /// Generates the steps, then `output`, and then a jump to the next row or match.
    fn steps(&mut self, steps: &[Step], output: &mut dyn FnMut(&mut Self)) {
        for (index, step) in steps.iter().enumerate() {
            match step {
                Step::Compute(slot, expr) => {
                    let value = self.expr(expr);
                    let source = match self.program.is_wide {
                        true => SlotValue::Stored(self.store_val(value)),
                        false => SlotValue::Computed(value),
                    };
                    self.slots.insert(*slot, source);
                }
                Step::Filter(condition) => {
                    let passes = self.holds(condition);
                    self.unless(passes, self.next);
                }
                Step::Probe { build_side, keys, bounds, outer } => {
                    return self.probe(*build_side, keys, bounds, outer.as_ref(), &mut |this| {
                        this.steps(&steps[index + 1..], output)
                    });
                }
            }
        }
        output(self);
        self.b.ins().jump(self.next, &[]);
    }

    /// Appends a row to the output buffer, unless `stays` is false.
    fn write(&mut self, out: Variable, words: &[Value], stays: Option<Value>) {
        let at = self.reserve(out, words.len());
        self.store_words(at, 0, words);
        let after = self.b.ins().iadd_imm_s(at, 8 * words.len() as i64);
        let after = stays.map_or(after, |stays| self.b.ins().select(stays, after, at));
        self.b.def_var(out, after);
    }

    /// Returns the address of the next output row, with room for `words` words. The caller has reserved one row for
    /// each selected row, so only a loop that probes has to grow the buffer.
    fn reserve(&mut self, out: Variable, words: usize) -> Value {
        let bytes = 8 * words as i64;
        if self.program.steps.iter().any(|step| matches!(step, Step::Probe { .. })) {
            let (at, end) = (self.b.use_var(out), self.field(offset_of!(LoopContext, out_end)));
            let room = self.b.ins().isub(end, at);
            let full = self.b.ins().icmp_imm_s(IntCC::SignedLessThan, room, bytes);
            self.when(full, true, |this| {
                this.set_field(offset_of!(LoopContext, out), at);
                let count = this.int(words as i64);
                this.call(runtime::grow as *const (), &[this.context, count]);
                let at = this.field(offset_of!(LoopContext, out));
                this.b.def_var(out, at);
            });
        }
        self.b.use_var(out)
    }

    /// Stores words in a row, from its word number `first` on.
    fn store_words(&mut self, row: Value, first: usize, words: &[Value]) {
        for (index, word) in (first..).zip(words) {
            self.b.ins().store(MEMORY, *word, row, 8 * index as i32);
        }
    }

    /// If `condition` holds, records the error against the current row and skips the rest of that row.
    fn fail_if(&mut self, condition: Value, error: Error) {
        if let Some(block) = self.on_failure {
            return self.leave_if(condition, block);
        }
        self.errors.push(error);
        let (failed, fine) = (self.b.create_block(), self.b.create_block());
        self.b.set_cold_block(failed);
        self.b.ins().brif(condition, failed, &[], fine, &[]);
        self.b.switch_to_block(failed);
        let failures = self.field(offset_of!(LoopContext, failures));
        let (at, code) = (self.element(failures, self.position, 4), self.b.ins().iconst(I32, self.errors.len() as i64));
        self.b.ins().store(MEMORY, code, at, 0);
        self.set_field(offset_of!(LoopContext, failed), at);
        self.b.ins().jump(self.next, &[]);
        self.b.switch_to_block(fine);
    }

    /// Continues if `condition` holds, and jumps to `otherwise` if not.
    fn unless(&mut self, condition: Value, otherwise: Block) {
        let then = self.b.create_block();
        self.b.ins().brif(condition, then, &[], otherwise, &[]);
        self.b.switch_to_block(then);
    }

    /// Jumps to `target` if `condition` holds, and continues if not.
    fn leave_if(&mut self, condition: Value, target: Block) {
        let otherwise = self.b.create_block();
        self.b.ins().brif(condition, target, &[], otherwise, &[]);
        self.b.switch_to_block(otherwise);
    }

    /// Runs `body` if `condition` holds. A `rare` body is moved out of line.
    fn when(&mut self, condition: Value, rare: bool, body: impl FnOnce(&mut Self)) {
        let after = self.b.create_block();
        self.unless(condition, after);
        if let Some(block) = self.b.current_block().filter(|_| rare) {
            self.b.set_cold_block(block);
        }
        body(self);
        self.continue_at(after);
    }

    fn continue_at(&mut self, block: Block) {
        self.b.ins().jump(block, &[]);
        self.b.switch_to_block(block);
    }

    /// Calls a function of `runtime` whose arguments and result are all words.
    fn call(&mut self, function: *const (), args: &[Value]) -> Value {
        let mut signature = Signature::new(self.b.func.signature.call_conv);
        signature.params = vec![AbiParam::new(I64); args.len()];
        signature.returns = vec![AbiParam::new(I64)];
        let (signature, address) = (self.b.import_signature(signature), self.int(function as i64));
        let call = self.b.ins().call_indirect(signature, address, args);
        self.b.inst_results(call)[0]
    }

    fn variable(&mut self, initial: Value) -> Variable {
        let variable = self.declare(self.type_of(initial));
        self.b.def_var(variable, initial);
        variable
    }

    /// Returns a variable that has no value yet.
    fn declare(&mut self, ty: Type) -> Variable {
        self.free_variables.get_mut(&ty).and_then(Vec::pop).unwrap_or_else(|| self.b.declare_var(ty))
    }

    /// Returns a variable's value, and frees the variable for another use.
    fn take_variable(&mut self, variable: Variable) -> Value {
        let value = self.b.use_var(variable);
        self.free_variables.entry(self.type_of(value)).or_default().push(variable);
        value
    }

    fn type_of(&self, value: Value) -> Type {
        self.b.func.dfg.value_type(value)
    }

    fn int(&mut self, value: i64) -> Value {
        self.b.ins().iconst(I64, value)
    }

    /// Returns a literal of the query, which is kept out of the code so that the code serves any value. It is loaded
    /// where it is used, and so takes no register for the rest of the loop. `bits` has it in its lower bytes.
    fn literal(&mut self, ty: Type, bits: i64) -> Value {
        self.load_constant(ty, bits, MEMORY)
    }

    /// Returns an address or a size that differs from one run of a query to the next, and is kept out of the code for
    /// that reason. Cranelift may load it before the loop, as it does the addresses of the input columns, unless
    /// the loop is wide. Beside a large lookup table, which took longer to build than a loop takes to compile, it is
    /// compiled in, and so takes no register.
    fn invariant(&mut self, word: i64) -> Value {
        const LARGE_TABLE_ROWS: u32 = 1 << 16;
        if self.program.scope.lookups.iter().any(|table| table.null_row >= LARGE_TABLE_ROWS) {
            return self.int(word);
        }
        self.load_constant(
            I64,
            word,
            if self.program.is_wide { MEMORY } else { MEMORY.with_readonly().with_can_move() },
        )
    }

    fn load_constant(&mut self, ty: Type, bits: i64, flags: MemFlagsData) -> Value {
        let offset = size_of_val(&self.constants[..]) as i32;
        self.constants.push(bits);
        self.b.ins().load(ty, flags, self.constants_address, offset)
    }

    /// Returns the address of `array[index]`.
    fn element(&mut self, array: Value, index: Value, size_bytes: usize) -> Value {
        let offset = self.b.ins().imul_imm_s(index, size_bytes as i64);
        self.b.ins().iadd(array, offset)
    }

    fn field(&mut self, offset: usize) -> Value {
        self.b.ins().load(I64, MEMORY, self.context, offset as i32)
    }

    fn set_field(&mut self, offset: usize, value: Value) {
        self.b.ins().store(MEMORY, value, self.context, offset as i32);
    }
}
