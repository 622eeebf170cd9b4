//! Generates the code that adds a row to the accumulators of its group.

use std::mem::{offset_of, size_of};

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F64, I64, I128};
use cranelift_codegen::ir::{AtomicRmwOp, InstBuilder, Type, Value};
use cranelift_frontend::Variable;
use tailrace_expr::aggregate::{Accumulator, Fold};
use tailrace_expr::{Expr, Kind, Op};
use tailrace_plan::job::Step;

use super::value::{Data, Val, register};
use super::wide::StoredVal;
use super::{Generator, MEMORY, RowPositions};
use crate::finder::Finder;
use crate::program::Program;
use crate::runtime::{self, Axis, LoopContext, MAX_AXES};
use crate::words::is_text;

/// The values that stay the same for every row of one call of a grouping loop.
pub(super) struct OpenGroups {
    pub finder: Finder,
    pub dense: Value,
    /// The base and extent of each key's axis.
    pub axes: Vec<(Value, Value)>,
    /// The address for the next deferred row's position, if rows whose key fails its guard are deferred.
    pub deferred: Option<Variable>,
    /// The parts of each accumulator, if there are no keys and the one group lives in registers.
    registers: Option<Vec<Vec<Variable>>>,
}

/// The arguments of an accumulator for the current row. They are `None` if no row of this layout can change it.
enum Arguments {
    InRegisters(Option<Vec<Val>>),
    /// In a wide loop, arguments that can fail wait on the stack.
    Stored(Option<Vec<StoredVal>>),
    /// In a wide loop, other arguments are evaluated only when they are added.
    Unevaluated,
}

/// Returns the register types of an accumulator's parts, which lie end to end in memory.
fn parts(accumulator: &Accumulator) -> Vec<Type> {
    match (accumulator.fold, accumulator.result_type()) {
        (Fold::Comoment, _) => vec![F64; 4],
        (_, ty) if is_text(&ty) => vec![I64],
        (_, ty) => vec![register(&ty)],
    }
}

impl Generator<'_> {
    /// Generates the loops that add `rows` to their groups. Rows whose key fails its guard are deferred to a second
    /// loop, which hashes them, so the first loop has no call and keeps all that it needs in registers. A row with
    /// several matches cannot be deferred, since some of them may have been added already.
    pub(super) fn accumulate_rows(&mut self, rows: RowPositions, finder: Finder) {
        let Program { steps, values: keys, scope, .. } = self.program;
        let mut groups = self.open_groups(finder);
        if finder.waits_for_memory() {
            let exceeds_cache = self.field(offset_of!(LoopContext, exceeds_cache));
            self.when(exceeds_cache, false, |this| {
                this.each_result(rows, steps, keys, &mut |this, keys| this.touch(&groups, keys))
            });
        }
        let repeats = |step: &Step| matches!(step, Step::Probe { build_side, .. } if scope.lookups[*build_side].most_matches() > 1);
        let first = self.field(offset_of!(LoopContext, scratch));
        let mut has_guard = false;
        groups.deferred = (!steps.iter().any(repeats)).then(|| self.variable(first));
        self.each_result(rows, steps, keys, &mut |this, keys| {
            has_guard = !keys.is_empty() && this.has_slot(&groups, keys);
            this.accumulate(&groups, keys)
        });
        if let Some(end) = groups.deferred.filter(|_| has_guard) {
            let (end, first) = (self.b.use_var(end), self.field(offset_of!(LoopContext, scratch)));
            let bytes = self.b.ins().isub(end, first);
            let count = self.b.ins().ushr_imm_u(bytes, 2);
            self.set_field(offset_of!(LoopContext, missed_rows), count);
            groups.finder = Finder::Hashed;
            // The addresses are loaded again, since the first loop's registers would otherwise have to survive this
            // one's calls.
            self.find_inputs();
            self.each_result((first, count), steps, keys, &mut |this, keys| this.accumulate(&groups, keys));
        }
        self.close_groups(&groups);
    }

    fn open_groups(&mut self, finder: Finder) -> OpenGroups {
        let program = self.program;
        let dense = self.field(offset_of!(LoopContext, dense));
        let axis = |key: usize| {
            let axis = offset_of!(LoopContext, axes) + key * size_of::<Axis>();
            (self.field(axis + offset_of!(Axis, base)), self.field(axis + offset_of!(Axis, extent)))
        };
        let axes = (0..program.values.len().min(MAX_AXES)).map(axis).collect();
        let has_rows = program.shape.accumulators.iter().any(|(accumulator, _)| accumulator.fold == Fold::FirstRow);
        let registers = (program.values.is_empty() && !program.is_wide && !has_rows).then(|| {
            let load = |(accumulator, at): &(Accumulator, usize)| {
                self.load_accumulator(dense, accumulator, *at).into_iter().map(|part| self.variable(part)).collect()
            };
            program.shape.accumulators.iter().map(load).collect()
        });
        OpenGroups { finder, dense, axes, deferred: None, registers }
    }

    fn close_groups(&mut self, groups: &OpenGroups) {
        for ((_, at), variables) in self.program.shape.accumulators.iter().zip(groups.registers.iter().flatten()) {
            let parts: Vec<Value> = variables.iter().map(|variable| self.b.use_var(*variable)).collect();
            self.store_accumulator(groups.dense, *at, &parts);
        }
    }

    /// Adds the current row to its group. Every argument that can fail is evaluated first, so that a row which fails
    /// leaves no trace.
    fn accumulate(&mut self, groups: &OpenGroups, keys: &[Val]) {
        let accumulators = &self.program.shape.accumulators;
        let prepare = |(accumulator, _): &(Accumulator, usize)| match self.program.is_wide {
            false => Arguments::InRegisters(self.arguments(accumulator)),
            true if accumulator.args.iter().any(Expr::can_fail) => {
                let args = self.arguments(accumulator);
                Arguments::Stored(args.map(|args| args.into_iter().map(|arg| self.store_val(arg)).collect()))
            }
            true => Arguments::Unevaluated,
        };
        let args: Vec<Arguments> = accumulators.iter().map(prepare).collect();
        let group = if keys.is_empty() { groups.dense } else { self.group(groups, keys) };
        for (index, ((accumulator, at), args)) in accumulators.iter().zip(args).enumerate() {
            let args = match args {
                Arguments::InRegisters(args) => args,
                Arguments::Stored(args) => args.map(|args| args.iter().map(|arg| self.load_val(arg)).collect()),
                Arguments::Unevaluated => self.arguments(accumulator),
            };
            let Some(args) = args else { continue };
            if accumulator.fold == Fold::FirstRow {
                let state = self.b.ins().iadd_imm_s(group, 8 * *at as i64);
                self.keep_if_first(accumulator, state, &args);
                continue;
            }
            let variables = groups.registers.as_ref().map(|registers| &registers[index]);
            let done = self.b.create_block();
            if let Some(null) = args.iter().fold(None, |null, arg| self.either(null, arg.null)) {
                self.leave_if(null, done);
            }
            if groups.finder.is_shared() {
                let address = self.b.ins().iadd_imm_s(group, 8 * *at as i64);
                self.fold_shared(accumulator, address, &args);
                self.continue_at(done);
                continue;
            }
            let state = match variables {
                Some(variables) => variables.iter().map(|variable| self.b.use_var(*variable)).collect(),
                None => self.load_accumulator(group, accumulator, *at),
            };
            let state = self.fold(accumulator.fold, &state, &args);
            match variables {
                Some(variables) => {
                    variables.iter().zip(state).for_each(|(variable, part)| self.b.def_var(*variable, part))
                }
                None => self.store_accumulator(group, *at, &state),
            }
            self.continue_at(done);
        }
    }

    /// Evaluates an accumulator's arguments. Returns `None` if no row of this layout can change the accumulator.
    fn arguments(&mut self, accumulator: &Accumulator) -> Option<Vec<Val>> {
        if let [x, y] = &accumulator.args[..]
            && x == y
        {
            return Some(vec![self.expr(x); 2]);
        }
        if accumulator.fold != Fold::Count {
            return Some(accumulator.args.iter().map(|arg| self.expr(arg)).collect());
        }
        let condition = &accumulator.args[0];
        let counts = if condition.kind == Kind::Op(Op::IsNull) {
            self.null_of(&condition.args[0])?
        } else {
            self.holds(condition)
        };
        Some(vec![Val::new(self.b.ins().uextend(I64, counts), None)])
    }

    /// Adds a row to an accumulator that other workers add to as well. [`Finder::suits`] says which accumulators can
    /// be.
    fn fold_shared(&mut self, accumulator: &Accumulator, address: Value, args: &[Val]) {
        let value = args[0].scalar();
        match accumulator.fold {
            Fold::Count => _ = self.b.ins().atomic_rmw(I64, MEMORY, AtomicRmwOp::Add, address, value),
            // The halves are added one after the other, since nothing reads them until all have been.
            Fold::SumExact => {
                let before = self.b.ins().atomic_rmw(I64, MEMORY, AtomicRmwOp::Add, address, value);
                let after = self.b.ins().iadd(before, value);
                let carries = self.b.ins().icmp(IntCC::UnsignedLessThan, after, before);
                let (carry, sign) = (self.b.ins().uextend(I64, carries), self.b.ins().sshr_imm_u(value, 63));
                let upper = self.b.ins().iadd(carry, sign);
                self.when(upper, true, |this| {
                    let address = this.b.ins().iadd_imm_s(address, 8);
                    this.b.ins().atomic_rmw(I64, MEMORY, AtomicRmwOp::Add, address, upper);
                });
            }
            fold => {
                let again = self.b.create_block();
                let is_float = self.type_of(value).is_float();
                self.continue_at(again);
                let before = self.b.ins().atomic_load(I64, MEMORY, address);
                let state = if is_float { self.float_of(before) } else { before };
                let state = self.fold(fold, &[state], args)[0];
                let after = if is_float { self.bits_of(state) } else { state };
                let found = self.b.ins().atomic_cas(MEMORY, address, before, after);
                self.require_equal(found, before, again);
            }
        }
    }

    fn load_accumulator(&mut self, accumulators: Value, accumulator: &Accumulator, at: usize) -> Vec<Value> {
        (at..)
            .zip(parts(accumulator))
            .map(|(word, ty)| self.b.ins().load(ty, MEMORY, accumulators, 8 * word as i32))
            .collect()
    }

    fn store_accumulator(&mut self, accumulators: Value, at: usize, parts: &[Value]) {
        for (word, part) in (at..).zip(parts) {
            self.b.ins().store(MEMORY, *part, accumulators, 8 * word as i32);
        }
    }

    /// Returns an accumulator's state after one more row.
    fn fold(&mut self, fold: Fold, state: &[Value], args: &[Val]) -> Vec<Value> {
        let Data::Scalar(value) = args[0].data else {
            let ((address, length), wanted) = (self.text(&args[0]), self.int(if fold == Fold::Min { -1 } else { 1 }));
            return vec![self.call(runtime::extreme as *const (), &[self.context, state[0], address, length, wanted])];
        };
        match fold {
            Fold::Count => vec![self.b.ins().iadd(state[0], value)],
            Fold::BitAnd => vec![self.b.ins().band(state[0], value)],
            Fold::BitOr => vec![self.b.ins().bor(state[0], value)],
            Fold::BitXor => vec![self.b.ins().bxor(state[0], value)],
            Fold::Present | Fold::Bag | Fold::Set | Fold::SetSketch | Fold::BagSketch | Fold::User | Fold::FirstRow => {
                unreachable!("these are not folded in registers")
            }
            Fold::SumFloat => vec![self.b.ins().fadd(state[0], value)],
            Fold::SumExact => {
                let wide = self.b.ins().sextend(I128, value);
                vec![self.b.ins().iadd(state[0], wide)]
            }
            Fold::Min | Fold::Max => {
                let op = if fold == Fold::Min { Op::Less } else { Op::Greater };
                let better = self.compare(op, &args[0], &Val::new(state[0], None));
                vec![self.select(better, value, state[0])]
            }
            Fold::Comoment => {
                let one = self.b.ins().f64const(1.0);
                let count = self.b.ins().fadd(state[0], one);
                let mut moved = |value: Value, mean: Value| {
                    let distance = self.b.ins().fsub(value, mean);
                    let step = self.b.ins().fdiv(distance, count);
                    (distance, self.b.ins().fadd(mean, step))
                };
                let (distance, mean_x) = moved(value, state[1]);
                // A variance passes the same value as both arguments.
                let mean_y = if args[1].scalar() == value { mean_x } else { moved(args[1].scalar(), state[2]).1 };
                let remaining = self.b.ins().fsub(args[1].scalar(), mean_y);
                let product = self.b.ins().fmul(distance, remaining);
                vec![count, mean_x, mean_y, self.b.ins().fadd(state[3], product)]
            }
        }
    }
}
