//! The accumulators whose state has a fixed size.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, FixedSizeListArray, Float64Array, PrimitiveArray};
use arrow::datatypes::{ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type};
use tailrace_common::{Result, types};
use tailrace_kernels::Simd;
use tailrace_kernels::scan::{AddInt, Combine};

use super::{Arguments, Monoid};
use crate::columns::{bytes, values};

fn numbers<T: ArrowPrimitiveType>(array: &dyn Array, start: usize) -> impl Iterator<Item = T::Native> {
    array.as_primitive::<T>().values()[start..].iter().copied()
}

fn array<T: ArrowPrimitiveType>(states: Vec<T::Native>, ty: &DataType) -> Result<ArrayRef> {
    Ok(Arc::new(PrimitiveArray::<T>::new(states.into(), None).with_data_type(ty.clone())))
}

/// A 64-bit number that is combined with each row's value by the operation `C`.
pub struct Word<T, C>(PhantomData<(T, C)>);

impl<T, C> Word<T, C> {
    pub fn new() -> Self {
        Word(PhantomData)
    }
}

impl<T: ArrowPrimitiveType, C: Combine<Value = T::Native>> Monoid for Word<T, C> {
    type State = T::Native;

    fn empty(&self) -> T::Native {
        C::EMPTY
    }

    fn merge(&self, state: &mut T::Native, other: &T::Native) {
        *state = C::combine(*state, *other);
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut T::Native, usize) {
        let values = values::<T::Native>(&args[0]);
        move |state, row| *state = C::combine(*state, values[row])
    }

    fn lift(&self, args: &Arguments, rows: Range<usize>, states: &mut Vec<T::Native>) {
        match args.valid {
            Some(_) => states.extend(rows.map(args.lifter(self))),
            None => states.extend_from_slice(&values::<T::Native>(&args.arrays[0])[rows]),
        }
    }

    fn scan(&self, simd: Simd, states: &mut [T::Native], seed: &T::Native, backward: bool) {
        simd.scan::<C>(states, *seed, backward);
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = T::Native> + 'a {
        numbers::<T>(array, start)
    }

    fn portable(&self, mut states: Vec<T::Native>, ty: &DataType) -> Result<ArrayRef> {
        // Adding zero leaves one zero, so that which of 0 and -0 came first does not show.
        states.iter_mut().for_each(|state| *state = state.add_wrapping(T::Native::ZERO));
        array::<T>(states, ty)
    }
}

/// Counts rows.
pub struct Count;

impl Monoid for Count {
    type State = i64;
    const INVERSE: Option<fn(&mut i64, &i64)> = Some(|state, other| *state -= other);

    fn empty(&self) -> i64 {
        0
    }

    fn merge(&self, state: &mut i64, other: &i64) {
        *state += other;
    }

    fn adder(&self, _: &[ArrayRef]) -> impl Fn(&mut i64, usize) {
        |state, _| *state += 1
    }

    fn scan(&self, simd: Simd, states: &mut [i64], seed: &i64, backward: bool) {
        simd.scan::<AddInt>(states, *seed, backward);
    }

    fn of_count(&self, rows: u64) -> Option<i64> {
        Some(rows as i64)
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = i64> + 'a {
        numbers::<Int64Type>(array, start)
    }

    fn portable(&self, states: Vec<i64>, ty: &DataType) -> Result<ArrayRef> {
        array::<Int64Type>(states, ty)
    }
}

/// A 128-bit number: the least decimal if `SIGN` is -1, the sum of integers if it is 0, the greatest decimal if it is
/// 1.
pub struct Wide<const SIGN: i8>;

impl<const SIGN: i8> Monoid for Wide<SIGN> {
    type State = i128;
    const INVERSE: Option<fn(&mut i128, &i128)> = if SIGN == 0 { Some(|state, other| *state -= other) } else { None };

    fn empty(&self) -> i128 {
        [i128::MAX, 0, i128::MIN][(SIGN + 1) as usize]
    }

    fn merge(&self, state: &mut i128, other: &i128) {
        *state = [i128::min, i128::wrapping_add, i128::max][(SIGN + 1) as usize](*state, *other);
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut i128, usize) {
        let narrow = if SIGN == 0 { values::<i64>(&args[0]) } else { Default::default() };
        let wide = if SIGN != 0 { values::<i128>(&args[0]) } else { Default::default() };
        move |state, row| self.merge(state, &if SIGN == 0 { narrow[row].into() } else { wide[row] })
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = i128> + 'a {
        numbers::<Decimal128Type>(array, start)
    }

    fn portable(&self, states: Vec<i128>, ty: &DataType) -> Result<ArrayRef> {
        array::<Decimal128Type>(states, ty)
    }
}

/// The least or the greatest text or byte string, as the ordering is `Less` or `Greater`.
pub struct Extreme(pub std::cmp::Ordering);

impl Extreme {
    /// Copies a text only if it is to be kept.
    #[inline]
    fn offer(&self, state: &mut Option<Arc<[u8]>>, text: &[u8]) {
        if state.as_ref().is_none_or(|kept| text.cmp(kept) == self.0) {
            *state = Some(text.into());
        }
    }
}

impl Monoid for Extreme {
    type State = Option<Arc<[u8]>>;

    fn empty(&self) -> Self::State {
        None
    }

    fn merge(&self, state: &mut Self::State, other: &Self::State) {
        if state.is_none() || (other.is_some() && other.cmp(state) == self.0) {
            state.clone_from(other);
        }
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Self::State>) -> usize {
        states.flatten().map(|text| 16 + text.len()).sum()
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Self::State, usize) {
        let bytes = bytes(&args[0]);
        move |state, row| self.offer(state, bytes.value(row))
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a {
        let bytes = bytes(array);
        (start..array.len()).map(move |row| bytes.is_valid(row).then(|| bytes.value(row).into()))
    }

    fn take_in(&self, states: &mut [Self::State], array: &dyn Array, start: usize, targets: &[u32]) {
        let texts = bytes(array);
        for (target, row) in targets.iter().zip(start..).filter(|(_, row)| texts.is_valid(*row)) {
            self.offer(&mut states[*target as usize], texts.value(row));
        }
    }

    fn portable(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef> {
        types::recast(&(Arc::new(states.into_iter().collect::<BinaryArray>()) as ArrayRef), ty)
    }
}

/// A count, two means and the sum of products of distances from them, merged as Chan et al. do.
pub struct Comoment;

impl Monoid for Comoment {
    type State = [f64; 4];

    fn empty(&self) -> [f64; 4] {
        [0.0; 4]
    }

    fn merge(&self, state: &mut [f64; 4], other: &[f64; 4]) {
        let [n1, x1, y1, sum1] = *state;
        let [n2, x2, y2, sum2] = *other;
        if n1 == 0.0 {
            *state = *other;
        } else if n2 != 0.0 {
            let share = n2 / (n1 + n2);
            let dx = x2 - x1;
            let dy = y2 - y1;
            *state = [n1 + n2, x1 + dx * share, y1 + dy * share, sum1 + sum2 + dx * dy * n1 * share];
        }
    }

    /// A value that is not finite makes the sum NaN, as it does in compiled code.
    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut [f64; 4], usize) {
        let xs = values::<f64>(&args[0]);
        let ys = values::<f64>(&args[1]);
        move |state, row| self.merge(state, &[1.0, xs[row], ys[row], xs[row] * 0.0 + ys[row] * 0.0 + 0.0])
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = [f64; 4]> + 'a {
        array.as_fixed_size_list().values().as_primitive::<Float64Type>().values().as_chunks().0[start..]
            .iter()
            .copied()
    }

    fn portable(&self, states: Vec<[f64; 4]>, _: &DataType) -> Result<ArrayRef> {
        let item = Arc::new(arrow::datatypes::Field::new_list_field(DataType::Float64, true));
        Ok(Arc::new(FixedSizeListArray::try_new(item, 4, Arc::new(Float64Array::from(states.into_flattened())), None)?))
    }

    fn results(&self, states: Vec<[f64; 4]>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from_iter_values(states.into_iter().map(|[.., sum]| sum))))
    }
}
