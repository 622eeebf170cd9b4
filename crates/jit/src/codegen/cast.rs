//! Conversions between numbers, and between times. They round as PostgreSQL does.

use arrow::datatypes::DataType::{self, *};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I64, I128};
use cranelift_codegen::ir::{InstBuilder, Value};
use tailrace_common::types::{self, DAY_NANOS, MAX_DIGITS};
use tailrace_expr::{Expr, Op};

use super::Generator;
use super::arithmetic::Checked;
use super::value::{Val, register};
use crate::runtime;

impl Generator<'_> {
    pub(super) fn cast(&mut self, op: Op, expr: &Expr) -> Val {
        let (arg, to) = (&expr.args[0], &expr.ty);
        let operand = self.expr(arg);
        let value = operand.scalar();
        let (value, lost) = match (op, &arg.ty) {
            (Op::Retype, _) => (self.resized(value, register(to) == I128), None),
            (Op::Upper, _) => {
                let (lower, upper) = self.b.ins().isplit(value);
                let borrowed = self.b.ins().ushr_imm_u(lower, 63);
                (self.b.ins().iadd(upper, borrowed), None)
            }
            (_, Date32 | Timestamp(..)) => self.change_ticks(value, &arg.ty, to),
            (_, Float32 | Float64) => self.float_to(value, to),
            (_, Boolean) => {
                let number = self.b.ins().uextend(I64, value);
                self.exact_to(number, (1, 0), to)
            }
            (_, from) => self.exact_to(value, types::digits(from).unwrap_or_default(), to),
        };
        match lost {
            Some(_) if op == Op::TryCast => return Val::new(value, self.either(lost, operand.null)),
            Some(lost) => self.overflow_if(lost, operand.null, arg, to),
            None => {}
        }
        Val::new(value, operand.null)
    }

    fn resized(&mut self, value: Value, wide: bool) -> Value {
        match (self.type_of(value), wide) {
            (I128, false) => self.b.ins().ireduce(I64, value),
            (I64, true) => self.b.ins().sextend(I128, value),
            _ => value,
        }
    }

    fn change_ticks(&mut self, ticks: Value, from: &DataType, to: &DataType) -> Checked {
        let [from, to] = [from, to].map(|ty| if *ty == Date32 { DAY_NANOS } else { types::tick_nanos(ty) });
        if from == to {
            return (ticks, None);
        }
        if from > to {
            let factor = self.int(from / to);
            let (value, lost) = self.b.ins().smul_overflow(ticks, factor);
            return (value, Some(lost));
        }
        let (quotient, remainder) =
            (self.b.ins().sdiv_imm_s(ticks, to / from), self.b.ins().srem_imm_s(ticks, to / from));
        let negative = self.b.ins().sshr_imm_u(remainder, 63);
        (self.b.ins().iadd(quotient, negative), None)
    }

    fn float_to(&mut self, float: Value, to: &DataType) -> Checked {
        let double = self.double(float);
        let (value, lost) = match to {
            Float64 => return (double, None),
            Boolean => {
                let zero = self.b.ins().f64const(0.0);
                return (self.b.ins().fcmp(FloatCC::NotEqual, double, zero), None);
            }
            Float32 => {
                let single = self.b.ins().fdemote(F32, double);
                let (back, infinity) = (self.double(single), self.b.ins().f64const(f64::INFINITY));
                let size = self.b.ins().fabs(back);
                let (infinite, changed) = (
                    self.b.ins().fcmp(FloatCC::Equal, size, infinity),
                    self.b.ins().fcmp(FloatCC::NotEqual, back, double),
                );
                return (single, Some(self.b.ins().band(infinite, changed)));
            }
            Decimal128(_, scale) => {
                let (bits, single) = (self.bits_of(double), self.wide((self.type_of(float) == F32).into()));
                let bits = self.b.ins().uextend(I128, bits);
                self.call_decimal(runtime::decimal_from_float, bits, single, (*scale).into())
            }
            _ => {
                let rounded = self.b.ins().nearest(double);
                let (low, high) = (self.b.ins().f64const(i64::MIN as f64), self.b.ins().f64const(-(i64::MIN as f64)));
                let (above, below) = (
                    self.b.ins().fcmp(FloatCC::GreaterThanOrEqual, rounded, low),
                    self.b.ins().fcmp(FloatCC::LessThan, rounded, high),
                );
                let fits = self.b.ins().band(above, below);
                (self.b.ins().fcvt_to_sint_sat(I64, rounded), Some(self.not(fits)))
            }
        };
        let outside = self.outside(value, to);
        (value, self.either(lost, outside))
    }

    /// Converts an integer or a decimal of this precision and scale to the type `to`.
    fn exact_to(&mut self, value: Value, (precision, scale): (u8, u8), to: &DataType) -> Checked {
        let Some((to_precision, to_scale)) = types::digits(to) else {
            if *to == Boolean {
                return (self.b.ins().icmp_imm_s(IntCC::NotEqual, value, 0), None);
            }
            let (mut double, power) =
                (self.exact_to_double(value), self.b.ins().f64const(10i128.pow(scale.into()) as f64));
            if scale > 0 {
                double = self.b.ins().fdiv(double, power);
            }
            return (if *to == Float32 { self.b.ins().fdemote(F32, double) } else { double }, None);
        };
        let wide = register(to) == I128;
        let mut value = if wide { self.resized(value, true) } else { value };
        let mut lost = None;
        if to_scale != scale {
            let factor = self.wide(10i128.pow(to_scale.saturating_sub(scale).into()));
            (value, lost) = match to_scale.checked_sub(scale) {
                Some(more) if precision + more <= MAX_DIGITS => (self.b.ins().imul(value, factor), None),
                _ => self.call_decimal(runtime::decimal_multiply, value, factor, scale.saturating_sub(to_scale).into()),
            };
        }
        let always_fits = to_scale >= scale && precision - scale + u8::from(!wide) <= to_precision - to_scale;
        let outside = if always_fits { None } else { self.outside(value, to) };
        (self.resized(value, wide), self.either(lost, outside))
    }

    fn exact_to_double(&mut self, value: Value) -> Value {
        if self.type_of(value) == I64 {
            return self.b.ins().fcvt_from_sint(F64, value);
        }
        let (lower, upper) = self.b.ins().isplit(value);
        let (narrow, sign) = (self.b.ins().fcvt_from_sint(F64, lower), self.b.ins().sshr_imm_u(lower, 63));
        let (double, large) = (self.variable(narrow), self.b.ins().icmp(IntCC::NotEqual, upper, sign));
        self.when(large, true, |this| {
            let bits = this.call(runtime::wide_to_float as *const (), &[lower, upper]);
            let converted = this.float_of(bits);
            this.b.def_var(double, converted);
        });
        self.take_variable(double)
    }
}
