//! Generates expressions: three-valued logic, comparisons, and the branches that let a guard protect an operand.

use arrow::datatypes::DataType;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use cranelift_frontend::Variable;
use tailrace_expr::{Expr, Kind, Op};

use super::value::{Data, Val, register};
use super::{Generator, SlotValue};
use crate::runtime;
use crate::words::is_text;

/// A value that one of several branches gives.
struct Choice {
    parts: Vec<Variable>,
    null: Variable,
    nullable: bool,
    done: Block,
}

impl Generator<'_> {
    pub(super) fn expr(&mut self, expr: &Expr) -> Val {
        let args = &expr.args;
        let op = match &expr.kind {
            Kind::Column(slot) => {
                return match self.slots[slot].clone() {
                    SlotValue::Column(buffers, layout, row) => self.load(&buffers, &layout, row),
                    SlotValue::Computed(value) => value,
                    SlotValue::Input(input) => self.load_input(input, true),
                    SlotValue::Payload(addresses, layout, row) => {
                        let buffers = self.constant_buffers(&addresses);
                        self.load(&buffers, &layout, row)
                    }
                    SlotValue::Stored(stored) => self.load_val(&stored),
                };
            }
            Kind::Literal(value) => return self.constant(expr, value),
            Kind::Call(_) => unreachable!("calls run between loops"),
            Kind::Op(op) => *op,
        };
        match op {
            Op::And | Op::Or => self.connect(op, args),
            Op::Not => {
                let value = self.expr(&args[0]);
                Val::new(self.not(value.scalar()), value.null)
            }
            Op::IsNull => {
                let null = self.null_of(&args[0]);
                Val::new(null.unwrap_or_else(|| self.b.ins().iconst(I8, 0)), None)
            }
            Op::IsTrue => Val::new(self.holds(&args[0]), None),
            Op::Case => self.case(expr),
            Op::Coalesce => self.coalesce(expr),
            Op::Cast | Op::TryCast | Op::Retype | Op::Upper => self.cast(op, expr),
            _ if op.compares() => {
                let (a, b) = (self.expr(&args[0]), self.expr(&args[1]));
                Val::new(self.compare(op, &a, &b), self.either(a.null, b.null))
            }
            _ => self.arithmetic(op, expr),
        }
    }

    /// Returns whether `expr` is NULL, or `None` if it never is. A column's value is not loaded for this.
    pub(super) fn null_of(&mut self, expr: &Expr) -> Option<Value> {
        match expr.as_column().map(|slot| self.slots[&slot].clone()) {
            Some(SlotValue::Column(buffers, layout, row)) => self.load_null(&buffers, &layout, row),
            Some(SlotValue::Input(input)) => self.load_input(input, false).null,
            _ => self.expr(expr).null,
        }
    }

    /// Returns whether `condition` is true, as opposed to false or NULL.
    pub(super) fn holds(&mut self, condition: &Expr) -> Value {
        let value = self.expr(condition);
        self.and_not(value.scalar(), value.null)
    }

    /// Generates `AND` or `OR`. There is no branch, except before an operand that can fail.
    fn connect(&mut self, op: Op, operands: &[Expr]) -> Val {
        let no = self.b.ins().iconst(I8, 0);
        // The result is decided once an operand is false, for AND, or true, for OR.
        let (decided, unknown, done) = (self.variable(no), self.variable(no), self.b.create_block());
        let mut nullable = false;
        for operand in operands {
            let so_far = self.b.use_var(decided);
            if operand.can_fail() {
                self.leave_if(so_far, done);
            }
            let value = self.expr(operand);
            let decides = if op == Op::And { self.not(value.scalar()) } else { value.scalar() };
            let decides = self.and_not(decides, value.null);
            let so_far = self.b.ins().bor(so_far, decides);
            self.b.def_var(decided, so_far);
            if let Some(null) = value.null {
                let any = self.b.use_var(unknown);
                let any = self.b.ins().bor(any, null);
                self.b.def_var(unknown, any);
                nullable = true;
            }
        }
        self.continue_at(done);
        let (decided, unknown) = (self.take_variable(decided), self.take_variable(unknown));
        let null = nullable.then(|| self.and_not(unknown, Some(decided)));
        Val::new(if op == Op::And { self.not(decided) } else { decided }, null)
    }

    fn case(&mut self, expr: &Expr) -> Val {
        let mut choice = self.choice(&expr.ty);
        for arm in expr.args.chunks(2) {
            let otherwise = (arm.len() == 2).then(|| {
                let (taken, otherwise) = (self.holds(&arm[0]), self.b.create_block());
                self.unless(taken, otherwise);
                otherwise
            });
            let value = self.expr(&arm[arm.len() - 1]);
            self.choose(&mut choice, value, otherwise);
        }
        self.chosen(choice)
    }

    fn coalesce(&mut self, expr: &Expr) -> Val {
        let mut choice = self.choice(&expr.ty);
        for (index, arg) in expr.args.iter().enumerate() {
            let value = self.expr(arg);
            let Some(null) = value.null.filter(|_| index + 1 < expr.args.len()) else {
                self.choose(&mut choice, value, None);
                break;
            };
            let otherwise = self.b.create_block();
            self.leave_if(null, otherwise);
            self.choose(&mut choice, Val { null: None, ..value }, Some(otherwise));
        }
        self.chosen(choice)
    }

    fn choice(&mut self, ty: &DataType) -> Choice {
        let registers = if is_text(ty) { vec![I64, I64] } else { vec![register(ty)] };
        let parts = registers.into_iter().map(|register| self.declare(register)).collect();
        Choice { parts, null: self.declare(I8), nullable: false, done: self.b.create_block() }
    }

    /// Ends a branch with its value, and continues in the next branch, `otherwise`, if there is one.
    fn choose(&mut self, choice: &mut Choice, value: Val, otherwise: Option<Block>) {
        let parts = match value.data {
            Data::Scalar(scalar) => vec![scalar],
            _ => <[Value; 2]>::from(self.text(&value)).into(),
        };
        choice.parts.iter().zip(parts).for_each(|(variable, part)| self.b.def_var(*variable, part));
        let null = value.null.unwrap_or_else(|| self.b.ins().iconst(I8, 0));
        self.b.def_var(choice.null, null);
        choice.nullable |= value.null.is_some();
        self.b.ins().jump(choice.done, &[]);
        self.b.switch_to_block(otherwise.unwrap_or(choice.done));
    }

    fn chosen(&mut self, choice: Choice) -> Val {
        let data = match choice.parts[..] {
            [address, length] => Data::Text(self.take_variable(address), self.take_variable(length)),
            _ => Data::Scalar(self.take_variable(choice.parts[0])),
        };
        let null = choice.nullable.then(|| self.b.use_var(choice.null));
        self.free_variables.entry(I8).or_default().push(choice.null);
        Val { data, null }
    }

    /// Compares two values of one type. NaN equals itself and is greater than every other float.
    pub(super) fn compare(&mut self, op: Op, a: &Val, b: &Val) -> Value {
        let (asks_equal, swap, negate) = match op {
            Op::Equal => (true, false, false),
            Op::NotEqual => (true, false, true),
            Op::Less => (false, false, false),
            Op::GreaterOrEqual => (false, false, true),
            Op::Greater => (false, true, false),
            _ => (false, true, true),
        };
        let (a, b) = if swap { (b, a) } else { (a, b) };
        let answer = match (a.data, b.data) {
            (Data::Scalar(a), Data::Scalar(b)) if self.type_of(a).is_float() => {
                let plain = self.b.ins().fcmp(if asks_equal { FloatCC::Equal } else { FloatCC::LessThan }, a, b);
                let first = self.b.ins().fcmp(if asks_equal { FloatCC::Unordered } else { FloatCC::Ordered }, a, a);
                let second = self.b.ins().fcmp(FloatCC::Unordered, b, b);
                let by_nan = self.b.ins().band(first, second);
                self.b.ins().bor(plain, by_nan)
            }
            (Data::Scalar(a), Data::Scalar(b)) => {
                self.b.ins().icmp(if asks_equal { IntCC::Equal } else { IntCC::SignedLessThan }, a, b)
            }
            _ => {
                let (a, b) = (self.text(a), self.text(b));
                if asks_equal {
                    self.texts_equal(a, b)
                } else {
                    let order = self.call(runtime::compare as *const (), &[a.0, a.1, b.0, b.1]);
                    self.b.ins().icmp_imm_s(IntCC::SignedLessThan, order, 0)
                }
            }
        };
        if negate { self.not(answer) } else { answer }
    }
}
