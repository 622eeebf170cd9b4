//! Finding a row's group, and adding the row to its cells.

use std::mem::{offset_of, size_of};

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F64, I64, I128};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use cranelift_frontend::Variable;
use tailrace_plan::aggregate::{Cell, Fold};
use tailrace_plan::expr::{Kind, Op};

use super::value::{Data, Val, register};
use super::{Generator, MEMORY};
use crate::groups::is_axis;
use crate::runtime::{self, Axis, Context, MAX_AXES};
use crate::words::is_text;

/// What stays the same for every row of a call.
pub(super) struct OpenGroups {
    dense: Value,
    /// The base and extent of each key's axis.
    axes: Vec<(Value, Value)>,
    /// With no keys, the one group lives in registers: the parts of each cell.
    registers: Option<Vec<Vec<Variable>>>,
}

/// The register types of a cell's parts, which lie end to end.
fn parts(cell: &Cell) -> Vec<Type> {
    match (cell.fold, cell.result_type()) {
        (Fold::Comoment, _) => vec![F64; 4],
        (_, ty) if is_text(&ty) => vec![I64],
        (_, ty) => vec![register(&ty)],
    }
}

impl Generator<'_> {
    pub(super) fn open_groups(&mut self) -> OpenGroups {
        let (dense, program) = (self.field(offset_of!(Context, dense)), self.program);
        let axis = |key: usize| {
            let axis = offset_of!(Context, axes) + key * size_of::<Axis>();
            (self.field(axis + offset_of!(Axis, base)), self.field(axis + offset_of!(Axis, extent)))
        };
        let axes = (0..program.values.len().min(MAX_AXES)).map(axis).collect();
        let registers = program.values.is_empty().then(|| {
            let load = |(cell, at): &(Cell, usize)| {
                self.load_cell(dense, cell, *at).into_iter().map(|part| self.variable(part)).collect()
            };
            program.shape.cells.iter().map(load).collect()
        });
        OpenGroups { dense, axes, registers }
    }

    pub(super) fn close_groups(&mut self, groups: &OpenGroups) {
        for ((_, at), variables) in self.program.shape.cells.iter().zip(groups.registers.iter().flatten()) {
            let parts: Vec<Value> = variables.iter().map(|variable| self.b.use_var(*variable)).collect();
            self.store_cell(groups.dense, *at, &parts);
        }
    }

    /// Evaluates every argument before it touches a group, so that a row which fails leaves no trace.
    pub(super) fn accumulate(&mut self, groups: &OpenGroups, keys: &[Val]) {
        let cells = &self.program.shape.cells;
        let args: Vec<Option<Vec<Val>>> = cells.iter().map(|(cell, _)| self.arguments(cell)).collect();
        let group = if keys.is_empty() { groups.dense } else { self.group(groups, keys) };
        for (index, ((cell, at), args)) in cells.iter().zip(args).enumerate() {
            let Some(args) = args else { continue };
            let variables = groups.registers.as_ref().map(|registers| &registers[index]);
            let done = self.b.create_block();
            if let Some(null) = args.iter().fold(None, |null, arg| self.either(null, arg.null)) {
                self.leave_if(null, done);
            }
            let state = match variables {
                Some(variables) => variables.iter().map(|variable| self.b.use_var(*variable)).collect(),
                None => self.load_cell(group, cell, *at),
            };
            let state = self.fold(cell.fold, &state, &args);
            match variables {
                Some(variables) => {
                    variables.iter().zip(state).for_each(|(variable, part)| self.b.def_var(*variable, part))
                }
                None => self.store_cell(group, *at, &state),
            }
            self.continue_at(done);
        }
    }

    /// A cell's arguments; none if no row of this layout changes it.
    fn arguments(&mut self, cell: &Cell) -> Option<Vec<Val>> {
        if cell.fold != Fold::Count {
            return Some(cell.args.iter().map(|arg| self.expr(arg)).collect());
        }
        let condition = &cell.args[0];
        let counts = if condition.kind == Kind::Op(Op::IsNull) {
            self.null_of(&condition.args[0])?
        } else {
            self.holds(condition)
        };
        Some(vec![Val::new(self.b.ins().uextend(I64, counts), None)])
    }

    /// The address of the cells of the group of `keys`.
    fn group(&mut self, groups: &OpenGroups, keys: &[Val]) -> Value {
        let shape = &self.program.shape;
        let (cells, hashed, found) = (self.b.declare_var(I64), self.b.create_block(), self.b.create_block());
        let has_axis = |(key, (ty, _)): (&Val, &(_, _))| is_axis(ty) || matches!(key.data, Data::Coded(..));
        if keys.len() <= MAX_AXES && keys.iter().zip(&shape.values).all(has_axis) {
            let mut slot = self.int(0);
            for (index, (key, (base, extent))) in keys.iter().zip(&groups.axes).enumerate() {
                if let Some(null) = key.null {
                    self.leave_if(null, hashed);
                }
                let value = match key.data {
                    Data::Coded(code, _) => {
                        let positions = self.field(offset_of!(Context, positions) + 8 * index);
                        let at = self.element(positions, code, 4);
                        self.b.ins().uload32(MEMORY, at, 0)
                    }
                    _ if self.type_of(key.scalar()) == I64 => key.scalar(),
                    _ => self.b.ins().uextend(I64, key.scalar()),
                };
                let place = self.b.ins().isub(value, *base);
                let within = self.b.ins().icmp(IntCC::UnsignedLessThan, place, *extent);
                self.unless(within, hashed);
                let before = self.b.ins().imul(slot, *extent);
                slot = self.b.ins().iadd(before, place);
            }
            let address = self.element(groups.dense, slot, 8 * shape.cell_words());
            self.b.def_var(cells, address);
            self.b.ins().jump(found, &[]);
            self.b.switch_to_block(hashed);

            let rows = self.field(offset_of!(Context, hashed_rows));
            let rows = self.b.ins().iadd_imm_s(rows, 1);
            self.set_field(offset_of!(Context, hashed_rows), rows);
        }
        let id = self.find_or_insert(keys);
        let entry = self.entry(id);
        let address = self.b.ins().iadd_imm_s(entry, 8 * shape.key_words as i64);
        self.b.def_var(cells, address);
        // Out of line, so that the dense path falls straight through.
        let after_hashed = self.b.func.layout.blocks().skip_while(|block| *block != hashed).collect::<Vec<_>>();
        after_hashed.into_iter().for_each(|block| self.b.set_cold_block(block));
        self.continue_at(found);
        self.b.use_var(cells)
    }

    fn load_cell(&mut self, cells: Value, cell: &Cell, at: usize) -> Vec<Value> {
        (at..).zip(parts(cell)).map(|(word, ty)| self.b.ins().load(ty, MEMORY, cells, 8 * word as i32)).collect()
    }

    fn store_cell(&mut self, cells: Value, at: usize, parts: &[Value]) {
        for (word, part) in (at..).zip(parts) {
            self.b.ins().store(MEMORY, *part, cells, 8 * word as i32);
        }
    }

    /// A cell's state after one more row.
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
            Fold::Present | Fold::Bag | Fold::Set | Fold::SetSketch | Fold::BagSketch => {
                unreachable!("these are not compiled")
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
                let [(distance, mean_x), (_, mean_y)] =
                    [(value, state[1]), (args[1].scalar(), state[2])].map(|(value, mean)| {
                        let distance = self.b.ins().fsub(value, mean);
                        let step = self.b.ins().fdiv(distance, count);
                        (distance, self.b.ins().fadd(mean, step))
                    });
                let remaining = self.b.ins().fsub(args[1].scalar(), mean_y);
                let product = self.b.ins().fmul(distance, remaining);
                vec![count, mean_x, mean_y, self.b.ins().fadd(state[3], product)]
            }
        }
    }
}
