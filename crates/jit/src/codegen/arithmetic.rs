//! Generates checked arithmetic. An operation also runs on the arbitrary data of a NULL, so it may never trap.

use arrow::datatypes::DataType;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I64, I128};
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, Value};
use tailrace_common::{Error, types};
use tailrace_expr::{Expr, Op, ScalarValue};

use super::value::Val;
use super::{Generator, MEMORY};
use crate::runtime::{self, DecimalFunction};

/// A result, and whether it has overflowed, if it can.
pub(super) type Checked = (Value, Option<Value>);

/// Returns true if the type of a sum, a difference or a product of decimals holds it for any operands.
fn has_room(op: Op, expr: &Expr) -> bool {
    let digits = |operand: &Expr| match operand.as_literal() {
        Some(ScalarValue::Decimal128(Some(value), ..)) => Some(value.unsigned_abs().max(1).ilog10() as u8 + 1),
        _ => types::digits(&operand.unwidened().ty).map(|(precision, _)| precision),
    };
    let (DataType::Decimal128(precision, _), [a, b]) = (&expr.ty, &expr.args[..]) else { return false };
    digits(a).zip(digits(b)).is_some_and(|(a, b)| match op {
        Op::Add | Op::Subtract => a.max(b) < *precision,
        Op::Multiply => a + b <= *precision,
        _ => false,
    })
}

impl Generator<'_> {
    pub(super) fn arithmetic(&mut self, op: Op, expr: &Expr) -> Val {
        let operands: Vec<Val> = expr.args.iter().map(|arg| self.expr(arg)).collect();
        let null = operands.iter().fold(None, |null, operand| self.either(null, operand.null));
        let (a, b) = (operands[0].scalar(), operands[operands.len() - 1].scalar());
        if expr.ty.is_floating() {
            return Val::new(self.float(op, a, b), null);
        }
        if matches!(op, Op::Divide | Op::Remainder) && expr.args[1].as_integer().is_none_or(|divisor| divisor == 0) {
            let zero = self.b.ins().icmp_imm_s(IntCC::Equal, b, 0);
            let zero = self.and_not(zero, null);
            let error = Error::data(format!("division by zero in {}", self.describe(expr))).coded("22012");
            self.fail_if(zero, error.hint("divide by NULLIF(x, 0), or test x <> 0 first"));
        }
        let (value, lost) =
            if self.type_of(a) == I128 { self.decimal(op, expr, a, b) } else { self.integer(op, expr, a, b) };
        let outside = if has_room(op, expr) { None } else { self.outside(value, &expr.ty) };
        if let Some(overflow) = self.either(lost, outside) {
            self.overflow_if(overflow, null, expr, &expr.ty);
        }
        Val::new(value, null)
    }

    fn describe(&self, expr: &Expr) -> String {
        tailrace_expr::describe(expr, &|slot| &self.program.scope.slots[slot].name)
    }

    pub(super) fn overflow_if(&mut self, overflow: Value, null: Option<Value>, expr: &Expr, ty: &DataType) {
        let error =
            Error::data(format!("overflow: {} does not fit {}", self.describe(expr), types::name(ty))).coded("22003");
        let overflow = self.and_not(overflow, null);
        self.fail_if(overflow, error.hint("CAST the operands to a wider type, such as DECIMAL(38, 0) or DOUBLE"));
    }

    /// Returns whether an integer or a decimal is outside the range of `ty`, or `None` if its register cannot hold such
    /// a value.
    pub(super) fn outside(&mut self, value: Value, ty: &DataType) -> Option<Value> {
        let (low, high) = match (ty, types::integer_range(ty)) {
            (DataType::Decimal128(precision, _), _) => {
                (1 - 10i128.pow((*precision).into()), 10i128.pow((*precision).into()) - 1)
            }
            (_, Some((i64::MIN, _))) if self.type_of(value) == I64 => return None,
            (_, range) => range.map(|(low, high)| (low.into(), high.into()))?,
        };
        let [low, high] =
            [low, high].map(|end| if self.type_of(value) == I128 { self.wide(end) } else { self.int(end as i64) });
        let below = self.b.ins().icmp(IntCC::SignedLessThan, value, low);
        let above = self.b.ins().icmp(IntCC::SignedGreaterThan, value, high);
        Some(self.b.ins().bor(below, above))
    }

    fn float(&mut self, op: Op, a: Value, b: Value) -> Value {
        match op {
            Op::Add => self.b.ins().fadd(a, b),
            Op::Subtract => self.b.ins().fsub(a, b),
            Op::Multiply => self.b.ins().fmul(a, b),
            Op::Divide => self.b.ins().fdiv(a, b),
            Op::Negate => self.b.ins().fneg(a),
            Op::Abs => self.b.ins().fabs(a),
            Op::Sqrt => self.b.ins().sqrt(a),
            _ => {
                let bits = [a, b].map(|operand| {
                    let double = self.double(operand);
                    self.bits_of(double)
                });
                let remainder = self.call(runtime::float_remainder as *const (), &bits);
                let remainder = self.float_of(remainder);
                if self.type_of(a) == F32 { self.b.ins().fdemote(F32, remainder) } else { remainder }
            }
        }
    }

    pub(super) fn double(&mut self, float: Value) -> Value {
        if self.type_of(float) == F32 { self.b.ins().fpromote(F64, float) } else { float }
    }

    fn integer(&mut self, op: Op, expr: &Expr, a: Value, b: Value) -> Checked {
        let flagged = |(value, overflow)| (value, Some(overflow));
        match op {
            Op::Add => flagged(self.b.ins().sadd_overflow(a, b)),
            Op::Subtract => flagged(self.b.ins().ssub_overflow(a, b)),
            Op::Multiply => flagged(self.b.ins().smul_overflow(a, b)),
            Op::BitAnd => (self.b.ins().band(a, b), None),
            Op::BitOr => (self.b.ins().bor(a, b), None),
            Op::BitXor => (self.b.ins().bxor(a, b), None),
            Op::Negate => (self.b.ins().ineg(a), Some(self.is_least(a))),
            Op::Abs => (self.b.ins().iabs(a), Some(self.is_least(a))),
            _ => {
                // The instruction traps on 0, and on the least integer over -1. Those divide by 1 here.
                let (divisor, overflow) = match expr.args[1].as_integer() {
                    // A constant divisor is part of the code, so that Cranelift can multiply instead of dividing.
                    Some(constant) if constant > 0 => (self.int(constant), None),
                    _ => {
                        let (least, minus_one) = (self.is_least(a), self.b.ins().icmp_imm_s(IntCC::Equal, b, -1));
                        let (overflow, zero) =
                            (self.b.ins().band(least, minus_one), self.b.ins().icmp_imm_s(IntCC::Equal, b, 0));
                        let (traps, one) = (self.b.ins().bor(overflow, zero), self.int(1));
                        (self.b.ins().select(traps, one, b), Some(overflow))
                    }
                };
                if op == Op::Divide {
                    (self.b.ins().sdiv(a, divisor), overflow)
                } else {
                    (self.b.ins().srem(a, divisor), None)
                }
            }
        }
    }

    fn is_least(&mut self, integer: Value) -> Value {
        self.b.ins().icmp_imm_s(IntCC::Equal, integer, i64::MIN)
    }

    fn decimal(&mut self, op: Op, expr: &Expr, a: Value, b: Value) -> Checked {
        let digits = |expr: &Expr| types::digits(&expr.ty).map_or((0, 0), |(p, s)| (i64::from(p), i64::from(s)));
        let ((p1, s1), (p2, s2)) = (digits(&expr.args[0]), digits(&expr.args[expr.args.len() - 1]));
        let scale = digits(expr).1;
        match op {
            // Two values of 38 digits can wrap, but only to a value that has more than 38.
            Op::Add => (self.b.ins().iadd(a, b), None),
            Op::Subtract => (self.b.ins().isub(a, b), None),
            Op::Negate => (self.b.ins().ineg(a), None),
            Op::Abs => {
                let (negative, negated) = (self.b.ins().icmp_imm_s(IntCC::SignedLessThan, a, 0), self.b.ins().ineg(a));
                (self.select(negative, negated, a), None)
            }
            Op::Multiply if p1 + p2 <= types::MAX_DIGITS.into() => (self.b.ins().imul(a, b), None),
            Op::Multiply if s1 + s2 == scale => self.multiply_decimals(a, b),
            Op::Multiply => self.call_decimal(runtime::decimal_multiply, a, b, s1 + s2 - scale),
            Op::Divide => self.call_decimal(runtime::decimal_divide, a, b, scale - s1 + s2),
            _ => self.call_decimal(runtime::decimal_remainder, a, b, 0),
        }
    }

    /// Multiplies decimals whose types allow a product of more than 128 bits. That takes a call only if one of the
    /// values needs more than 64.
    fn multiply_decimals(&mut self, a: Value, b: Value) -> Checked {
        let [a_is_wide, b_is_wide] = [a, b].map(|operand| {
            let (lower, upper) = self.b.ins().isplit(operand);
            let sign = self.b.ins().sshr_imm_u(lower, 63);
            self.b.ins().bxor(sign, upper)
        });
        let is_wide = self.b.ins().bor(a_is_wide, b_is_wide);
        let (product, not_lost) = (self.b.ins().imul(a, b), self.b.ins().iconst(I8, 0));
        let (product, lost) = (self.variable(product), self.variable(not_lost));
        self.when(is_wide, true, |this| {
            let (exact, overflow) = this.call_decimal(runtime::decimal_multiply, a, b, 0);
            this.b.def_var(product, exact);
            this.b.def_var(lost, overflow.unwrap_or(not_lost));
        });
        (self.take_variable(product), Some(self.take_variable(lost)))
    }

    pub(super) fn call_decimal(&mut self, function: DecimalFunction, a: Value, b: Value, shift: i64) -> Checked {
        let slot = self.b.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, 32, 4));
        let (operands, shift) = (self.b.ins().stack_addr(I64, slot, 0), self.int(shift));
        self.b.ins().store(MEMORY, a, operands, 0);
        self.b.ins().store(MEMORY, b, operands, 16);
        let fits = self.call(function as *const (), &[operands, shift]);
        (self.b.ins().load(I128, MEMORY, operands, 0), Some(self.b.ins().icmp_imm_s(IntCC::Equal, fits, 0)))
    }
}
