//! SQL values in registers: loading them from columns and constants, and turning them into words.

use std::mem::{offset_of, size_of};

use arrow::datatypes::DataType;
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64, I128};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Type, Value};
use tailrace_common::types;
use tailrace_expr::{Expr, ScalarValue};

use super::{Generator, MEMORY};
use crate::column::{Addresses, ColumnLayout};
use crate::words::is_text;

/// A SQL value in registers. If it is NULL its data is arbitrary, but text can still be read safely.
#[derive(Clone, Copy)]
pub(super) struct Val {
    pub data: Data,
    /// Is 1 if the value is NULL. It is `None` if the value can never be NULL.
    pub null: Option<Value>,
}

#[derive(Clone, Copy)]
pub(super) enum Data {
    /// A number, a time or a truth value.
    Scalar(Value),
    /// An address and a length.
    Text(Value, Value),
    /// A code in a dictionary, which is read only if the text is needed.
    Coded(Value, Buffers),
    /// A ROW or an ARRAY, which compiled code can only test for NULL.
    Opaque,
}

impl Val {
    pub fn new(value: Value, null: Option<Value>) -> Val {
        Val { data: Data::Scalar(value), null }
    }

    pub fn scalar(&self) -> Value {
        match self.data {
            Data::Scalar(value) => value,
            _ => unreachable!("the plan's types put no text or nested value here"),
        }
    }
}

/// [`Addresses`], in registers.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    values: Value,
    first_value_bit: Value,
    validity: Value,
    first_validity_bit: Value,
    offsets: Value,
    bytes: Value,
}

/// Returns the register type of a SQL type that is not text.
pub(super) fn register(ty: &DataType) -> Type {
    match ty {
        DataType::Boolean => I8,
        DataType::Float32 => F32,
        DataType::Float64 => F64,
        DataType::Decimal128(..) | DataType::Interval(_) => I128,
        _ => I64,
    }
}

impl Generator<'_> {
    /// Loads the buffers of the batch's column number `at`, advanced by `base` rows.
    pub(super) fn buffers(&mut self, columns: Value, at: usize, layout: &ColumnLayout, base: Value) -> Buffers {
        let flags = MEMORY.with_readonly().with_can_move();
        let mut field =
            |offset: usize| self.b.ins().load(I64, flags, columns, (at * size_of::<Addresses>() + offset) as i32);
        let mut buffers = Buffers {
            values: field(offset_of!(Addresses, values)),
            first_value_bit: field(offset_of!(Addresses, first_value_bit)),
            validity: field(offset_of!(Addresses, validity)),
            first_validity_bit: field(offset_of!(Addresses, first_validity_bit)),
            offsets: field(offset_of!(Addresses, offsets)),
            bytes: field(offset_of!(Addresses, bytes)),
        };
        buffers.first_value_bit = self.b.ins().iadd(buffers.first_value_bit, base);
        buffers.first_validity_bit = self.b.ins().iadd(buffers.first_validity_bit, base);
        match &layout.stored {
            DataType::Dictionary(..) => buffers.values = self.moved(buffers.values, base, 4),
            ty if is_text(ty) => buffers.offsets = self.moved(buffers.offsets, base, 4),
            ty => buffers.values = self.moved(buffers.values, base, ty.primitive_width().unwrap_or(0)),
        }
        buffers
    }

    /// Loads the buffers of a column whose [`Addresses`] are `offset` bytes from `columns`. Only those that the layout
    /// needs are loaded, and without `with_data` only those for NULLs. The others must not be read.
    pub(super) fn used_buffers(
        &mut self,
        columns: Value,
        offset: usize,
        layout: &ColumnLayout,
        with_data: bool,
    ) -> Buffers {
        let is_plain_text = is_text(&layout.stored);
        let has_text = is_plain_text || matches!(layout.stored, DataType::Dictionary(..));
        let mut field = |is_used: bool, field: usize| {
            if is_used { self.b.ins().load(I64, MEMORY, columns, (offset + field) as i32) } else { columns }
        };
        Buffers {
            values: field(with_data && !is_plain_text, offset_of!(Addresses, values)),
            first_value_bit: field(
                with_data && layout.stored == DataType::Boolean,
                offset_of!(Addresses, first_value_bit),
            ),
            validity: field(layout.nullable, offset_of!(Addresses, validity)),
            first_validity_bit: field(layout.nullable, offset_of!(Addresses, first_validity_bit)),
            offsets: field(with_data && has_text, offset_of!(Addresses, offsets)),
            bytes: field(with_data && has_text, offset_of!(Addresses, bytes)),
        }
    }

    fn moved(&mut self, array: Value, rows: Value, size_bytes: usize) -> Value {
        if size_bytes == 0 { array } else { self.element(array, rows, size_bytes) }
    }

    /// Returns the buffers of a column that outlives the loop, such as one of a lookup table.
    pub(super) fn constant_buffers(&mut self, addresses: &Addresses) -> Buffers {
        Buffers {
            values: self.invariant(addresses.values as i64),
            first_value_bit: self.int(addresses.first_value_bit as i64),
            validity: self.invariant(addresses.validity as i64),
            first_validity_bit: self.int(addresses.first_validity_bit as i64),
            offsets: self.invariant(addresses.offsets as i64),
            bytes: self.invariant(addresses.bytes as i64),
        }
    }

    /// Loads whether a column is NULL in `row`. Returns `None` if the column has no NULLs.
    pub(super) fn load_null(&mut self, buffers: &Buffers, layout: &ColumnLayout, row: Value) -> Option<Value> {
        let valid = layout.nullable.then(|| self.bit(buffers.validity, buffers.first_validity_bit, row))?;
        Some(self.not(valid))
    }

    pub(super) fn load(&mut self, buffers: &Buffers, layout: &ColumnLayout, row: Value) -> Val {
        let null = self.load_null(buffers, layout, row);
        let data = match &layout.stored {
            DataType::Boolean => Data::Scalar(self.bit(buffers.values, buffers.first_value_bit, row)),
            DataType::Dictionary(..) => {
                let at = self.element(buffers.values, row, 4);
                let code = self.b.ins().uload32(MEMORY, at, 0);
                // A NULL row's code may be anything, and no dictionary is empty.
                Data::Coded(self.zero_if(null, code), *buffers)
            }
            ty if is_text(ty) => {
                let (address, length) = self.text_at(buffers, row);
                Data::Text(address, length)
            }
            ty if types::is_scalar(ty) => {
                let width = ty.primitive_width().expect("other scalars have a fixed width");
                let stored =
                    if register(ty) == I64 { [I8, I16, I32, I64][width.ilog2() as usize] } else { register(ty) };
                let at = self.element(buffers.values, row, width);
                let value = self.b.ins().load(stored, MEMORY, at, 0);
                Data::Scalar(if stored == register(ty) { value } else { self.b.ins().sextend(I64, value) })
            }
            _ => Data::Opaque,
        };
        Val { data, null }
    }

    fn bit(&mut self, bits: Value, first: Value, row: Value) -> Value {
        let index = self.b.ins().iadd(first, row);
        let (byte, within) = (self.b.ins().ushr_imm_u(index, 3), self.b.ins().band_imm_u(index, 7));
        let at = self.b.ins().iadd(bits, byte);
        let byte = self.b.ins().uload8(I32, MEMORY, at, 0);
        let shifted = self.b.ins().ushr(byte, within);
        let bit = self.b.ins().band_imm_u(shifted, 1);
        self.b.ins().ireduce(I8, bit)
    }

    fn text_at(&mut self, buffers: &Buffers, index: Value) -> (Value, Value) {
        let at = self.element(buffers.offsets, index, 4);
        let (start, end) = (self.b.ins().uload32(MEMORY, at, 0), self.b.ins().uload32(MEMORY, at, 4));
        (self.b.ins().iadd(buffers.bytes, start), self.b.ins().isub(end, start))
    }

    /// Returns the address and length of a text.
    pub(super) fn text(&mut self, value: &Val) -> (Value, Value) {
        match value.data {
            Data::Text(address, length) => (address, length),
            Data::Coded(code, buffers) => self.text_at(&buffers, code),
            _ => unreachable!("the plan's types put only text here"),
        }
    }

    /// Generates a literal. Its text stays in the program, which outlives the loop. The length of a text is part of the
    /// code, which then compares and hashes it without a branch on that.
    pub(super) fn constant(&mut self, expr: &Expr, value: &ScalarValue) -> Val {
        let null = value.is_null().then(|| self.b.ins().iconst(I8, 1));
        let mut text = |bytes: Option<&[u8]>| {
            let bytes = bytes.unwrap_or_default();
            Data::Text(self.literal(I64, bytes.as_ptr() as i64), self.int(bytes.len() as i64))
        };
        let data = match value {
            ScalarValue::Utf8(value) => text(value.as_ref().map(String::as_bytes)),
            ScalarValue::Binary(value) => text(value.as_deref()),
            ScalarValue::Boolean(value) => Data::Scalar(self.b.ins().iconst(I8, i64::from(value.unwrap_or_default()))),
            ScalarValue::Float32(value) => Data::Scalar(self.literal(F32, value.unwrap_or_default().to_bits().into())),
            ScalarValue::Float64(value) => Data::Scalar(self.literal(F64, value.unwrap_or_default().to_bits() as i64)),
            ScalarValue::Decimal128(value, ..) => Data::Scalar(self.wide_literal(value.unwrap_or_default())),
            ScalarValue::IntervalMonthDayNano(value) => {
                let value = value.unwrap_or_default();
                let lower = u64::from(value.months as u32) | u64::from(value.days as u32) << 32;
                Data::Scalar(self.wide_literal(i128::from(value.nanoseconds) << 64 | i128::from(lower)))
            }
            _ if types::is_scalar(&expr.ty) => Data::Scalar(self.literal(I64, expr.as_integer().unwrap_or_default())),
            _ => Data::Opaque,
        };
        Val { data, null }
    }

    fn wide_literal(&mut self, value: i128) -> Value {
        let lower = self.literal(I64, value as i64);
        let upper = self.literal(I64, (value >> 64) as i64);
        self.b.ins().iconcat(lower, upper)
    }

    pub(super) fn wide(&mut self, value: i128) -> Value {
        let (lower, upper) = (self.int(value as i64), self.int((value >> 64) as i64));
        self.b.ins().iconcat(lower, upper)
    }

    /// Selects `a` or `b`. A 128-bit value is selected in halves, since Cranelift would turn its `select` into `smin`
    /// or `smax`, for which it has no code.
    pub(super) fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        if self.type_of(a) != I128 {
            return self.b.ins().select(condition, a, b);
        }
        let (a, b) = (self.b.ins().isplit(a), self.b.ins().isplit(b));
        let (lower, upper) = (self.b.ins().select(condition, a.0, b.0), self.b.ins().select(condition, a.1, b.1));
        self.b.ins().iconcat(lower, upper)
    }

    pub(super) fn not(&mut self, truth: Value) -> Value {
        self.b.ins().bxor_imm_u(truth, 1)
    }

    pub(super) fn either(&mut self, a: Option<Value>, b: Option<Value>) -> Option<Value> {
        a.zip(b).map(|(a, b)| self.b.ins().bor(a, b)).or(a).or(b)
    }

    /// Returns `truth && !null`.
    pub(super) fn and_not(&mut self, truth: Value, null: Option<Value>) -> Value {
        null.map_or(truth, |null| {
            let valid = self.not(null);
            self.b.ins().band(truth, valid)
        })
    }

    fn zero_if(&mut self, null: Option<Value>, word: Value) -> Value {
        null.map_or(word, |null| {
            let zero = self.int(0);
            self.b.ins().select(null, zero, word)
        })
    }

    pub(super) fn bits_of(&mut self, float: Value) -> Value {
        let ty = self.type_of(float).as_int();
        let bits = self.b.ins().bitcast(ty, MemFlagsData::new(), float);
        if self.type_of(bits) == I64 { bits } else { self.b.ins().uextend(I64, bits) }
    }

    pub(super) fn float_of(&mut self, bits: Value) -> Value {
        self.b.ins().bitcast(F64, MemFlagsData::new(), bits)
    }

    /// Returns the key with -0.0 as 0.0 and every NaN as one NaN, so that equal values have equal bits.
    pub(super) fn normalised(&mut self, key: &Val) -> Val {
        let Data::Scalar(value) = key.data else { return *key };
        let (zero, nan) = match self.type_of(value) {
            F32 => (self.b.ins().f32const(0.0), self.b.ins().f32const(f32::NAN)),
            F64 => (self.b.ins().f64const(0.0), self.b.ins().f64const(f64::NAN)),
            _ => return *key,
        };
        let (is_nan, value) = (self.b.ins().fcmp(FloatCC::Unordered, value, value), self.b.ins().fadd(value, zero));
        Val::new(self.b.ins().select(is_nan, nan, value), key.null)
    }

    /// Returns the words of a row of `values`, laid out as [`crate::words`] describes. NULL values are zeros.
    pub(super) fn row_words(&mut self, values: &[Val]) -> Vec<Value> {
        let mut words = vec![];
        for some in values.chunks(64) {
            let mut bits = self.int(0);
            for (index, null) in some.iter().enumerate().filter_map(|(index, value)| Some((index, value.null?))) {
                let bit = self.b.ins().uextend(I64, null);
                let bit = self.b.ins().ishl_imm_u(bit, index as i64);
                bits = self.b.ins().bor(bits, bit);
            }
            words.push(bits);
        }
        for value in values {
            let Data::Scalar(scalar) = value.data else {
                let (address, length) = self.text(value);
                let length = self.zero_if(value.null, length);
                let head = self.head(address, length);
                words.extend([length, address, head]);
                continue;
            };
            let parts = match self.type_of(scalar) {
                I8 => vec![self.b.ins().uextend(I64, scalar)],
                F32 | F64 => vec![self.bits_of(scalar)],
                I128 => <[Value; 2]>::from(self.b.ins().isplit(scalar)).into(),
                _ => vec![scalar],
            };
            words.extend(parts.into_iter().map(|part| self.zero_if(value.null, part)));
        }
        words
    }
}
