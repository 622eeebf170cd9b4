//! Writes a [`Program`] in Cranelift's IR: a loop over the selected rows, with the steps nested
//! inside it. Others before it may fetch what it will need, and one after it may take its rare rows.
//! Integers are 64 bits wide in registers, whatever their type.

mod accumulators;
mod arithmetic;
mod cast;
mod expr;
mod group;
mod hash;
mod probe;
mod text;
mod value;
mod warm;

use std::collections::HashMap;
use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature, Type, Value};
use cranelift_codegen::isa::TargetFrontendConfig;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use tailrace_common::Error;
use tailrace_expr::Expr;
use tailrace_plan::job::{Slot, Step};

use self::value::{Buffers, Val};
use crate::column::Layout;
use crate::program::{Ending, Program};
use crate::runtime::{self, Context};

/// Memory that is known to be there. Text is read at any alignment.
const MEMORY: MemFlagsData = MemFlagsData::new().with_notrap();

/// The address of some positions in a chunk, and their number.
type Rows = (Value, Value);

/// Where a slot's value is found.
#[derive(Clone)]
enum Source {
    /// In a row of a column; it is loaded where it is used.
    Column(Buffers, Layout, Value),
    Computed(Val),
}

struct Generator<'a> {
    b: FunctionBuilder<'a>,
    program: &'a Program,
    names: Vec<String>,
    context: Value,
    /// Those of the program's inputs.
    layouts: &'a [Layout],
    inputs: Vec<Buffers>,
    /// The current row's position in its chunk.
    position: Value,
    /// Where to go when the current row, or its current match, is done with.
    next: Block,
    slots: HashMap<Slot, Source>,
    /// The current row of each look-up table.
    matches: HashMap<usize, Value>,
    errors: Vec<Error>,
}

/// Fills `function`, which takes a [`Context`]. Returns the errors that its failures stand for.
pub(crate) fn generate(
    program: &Program,
    layouts: &[Layout],
    function: &mut Function,
    target: TargetFrontendConfig,
) -> Vec<Error> {
    function.signature.params.push(AbiParam::new(I64));
    let mut scratch = FunctionBuilderContext::new();
    let mut b = FunctionBuilder::new(function, &mut scratch);
    let entry = b.create_block();
    b.append_block_params_for_function_params(entry);
    b.switch_to_block(entry);
    let context = b.block_params(entry)[0];
    let names = program.scope.slots.iter().map(|slot| slot.name.clone()).collect();
    let (inputs, slots, matches, errors) = Default::default();
    let mut generator = Generator {
        b,
        program,
        names,
        context,
        layouts,
        inputs,
        position: context,
        next: entry,
        slots,
        matches,
        errors,
    };
    generator.whole_function();
    generator.b.seal_all_blocks();
    generator.b.finalize(target);
    generator.errors
}

impl Generator<'_> {
    fn whole_function(&mut self) {
        let program = self.program;
        let base = self.find_inputs();
        let rows = (self.field(offset_of!(Context, selection)), self.field(offset_of!(Context, count)));
        self.warm_first_search(rows);
        match &program.ending {
            Ending::Accumulate(finder) => self.accumulate_rows(rows, *finder),
            Ending::Emit(lookups) => self.writing(|this, out| this.emit_rows(rows, base, lookups, out)),
            Ending::Identify => self.writing(|this, out| {
                this.each_result(rows, &program.steps, &program.values, &mut |this, keys| {
                    let id = this.find_or_insert(keys);
                    this.write(out, &[id], None);
                })
            }),
        }
        self.b.ins().return_(&[]);
    }

    /// Reads where the chunk's columns are. Gives its first row.
    fn find_inputs(&mut self) -> Value {
        let (columns, base) = (self.field(offset_of!(Context, columns)), self.field(offset_of!(Context, base)));
        let layouts = self.layouts.iter().enumerate();
        self.inputs = layouts.map(|(at, layout)| self.buffers(columns, at, layout, base)).collect();
        base
    }

    /// Gives `body` the place of the next row in the output buffer, to move on.
    fn writing(&mut self, body: impl FnOnce(&mut Self, Variable)) {
        let out = self.field(offset_of!(Context, out));
        let out = self.variable(out);
        body(self, out);
        let out = self.b.use_var(out);
        self.set_field(offset_of!(Context, out), out);
    }

    fn emit_rows(&mut self, rows: Rows, base: Value, lookups: &[usize], out: Variable) {
        let program = self.program;
        // Where a row is no more than its number, a last filter takes no branch: it decides whether the row stays.
        let (steps, last) = match program.steps.split_last() {
            Some((Step::Filter(last), steps)) if program.values.is_empty() => (steps, Some(last)),
            _ => (&program.steps[..], None),
        };
        self.each_result(rows, steps, &program.values, &mut |this, values| {
            let (stays, mut words) = (last.map(|condition| this.holds(condition)), this.row_words(values));
            words.push(this.b.ins().iadd(base, this.position));
            words.extend(lookups.iter().map(|lookup| this.matches[lookup]));
            this.write(out, &words, stays);
        });
    }

    /// A loop that gives `ending` the `values` of each row that gets through `steps`.
    fn each_result(&mut self, rows: Rows, steps: &[Step], values: &[Expr], ending: &mut dyn FnMut(&mut Self, &[Val])) {
        self.each_row(rows, |this| {
            for ((slot, layout), buffers) in this.program.inputs.iter().zip(this.layouts).zip(&this.inputs) {
                this.slots.insert(*slot, Source::Column(*buffers, layout.clone(), this.position));
            }
            this.steps(steps, &mut |this| {
                let values: Vec<Val> = values.iter().map(|value| this.expr(value)).collect();
                ending(this, &values)
            })
        })
    }

    /// `body` ends by going to what comes next.
    fn each_row(&mut self, (first, count): Rows, body: impl FnOnce(&mut Self)) {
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

    /// The steps, then the ending, then a jump to what comes next.
    fn steps(&mut self, steps: &[Step], ending: &mut dyn FnMut(&mut Self)) {
        for (index, step) in steps.iter().enumerate() {
            match step {
                Step::Compute(slot, expr) => {
                    let value = self.expr(expr);
                    self.slots.insert(*slot, Source::Computed(value));
                }
                Step::Filter(condition) => {
                    let passes = self.holds(condition);
                    self.unless(passes, self.next);
                }
                Step::Probe { lookup, keys, outer } => {
                    return self
                        .probe(*lookup, keys, outer.as_ref(), &mut |this| this.steps(&steps[index + 1..], ending));
                }
            }
        }
        ending(self);
        self.b.ins().jump(self.next, &[]);
    }

    /// Appends a row to the output buffer, if it `stays`. The caller made room for one for each selected row.
    fn write(&mut self, out: Variable, words: &[Value], stays: Option<Value>) {
        let bytes = 8 * words.len() as i64;
        if self.program.steps.iter().any(|step| matches!(step, Step::Probe { .. })) {
            let (at, end) = (self.b.use_var(out), self.field(offset_of!(Context, out_end)));
            let room = self.b.ins().isub(end, at);
            let full = self.b.ins().icmp_imm_s(IntCC::SignedLessThan, room, bytes);
            self.when(full, true, |this| {
                this.set_field(offset_of!(Context, out), at);
                let count = this.int(words.len() as i64);
                this.call(runtime::grow as *const (), &[this.context, count]);
                let at = this.field(offset_of!(Context, out));
                this.b.def_var(out, at);
            });
        }
        let at = self.b.use_var(out);
        for (word, offset) in words.iter().zip((0..).step_by(8)) {
            self.b.ins().store(MEMORY, *word, at, offset);
        }
        let after = self.b.ins().iadd_imm_s(at, bytes);
        let after = stays.map_or(after, |stays| self.b.ins().select(stays, after, at));
        self.b.def_var(out, after);
    }

    /// If `condition` holds, notes the error against the row and leaves the row.
    fn fail_if(&mut self, condition: Value, error: Error) {
        self.errors.push(error);
        let (failed, fine) = (self.b.create_block(), self.b.create_block());
        self.b.set_cold_block(failed);
        self.b.ins().brif(condition, failed, &[], fine, &[]);
        self.b.switch_to_block(failed);
        let failures = self.field(offset_of!(Context, failures));
        let (at, code) = (self.element(failures, self.position, 4), self.b.ins().iconst(I32, self.errors.len() as i64));
        self.b.ins().store(MEMORY, code, at, 0);
        self.set_field(offset_of!(Context, failed), at);
        self.b.ins().jump(self.next, &[]);
        self.b.switch_to_block(fine);
    }

    /// Goes on if `condition` holds, and to `otherwise` if not.
    fn unless(&mut self, condition: Value, otherwise: Block) {
        let then = self.b.create_block();
        self.b.ins().brif(condition, then, &[], otherwise, &[]);
        self.b.switch_to_block(then);
    }

    /// Goes to `target` if `condition` holds, and on if not.
    fn leave_if(&mut self, condition: Value, target: Block) {
        let otherwise = self.b.create_block();
        self.b.ins().brif(condition, target, &[], otherwise, &[]);
        self.b.switch_to_block(otherwise);
    }

    /// Does `body` if `condition` holds.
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
        let variable = self.b.declare_var(self.type_of(initial));
        self.b.def_var(variable, initial);
        variable
    }

    fn type_of(&self, value: Value) -> Type {
        self.b.func.dfg.value_type(value)
    }

    fn int(&mut self, value: i64) -> Value {
        self.b.ins().iconst(I64, value)
    }

    /// The address of `array[index]`.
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
