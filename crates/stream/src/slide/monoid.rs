//! How each kind of cell merges. Compiled code adds rows to cells; this is the other half.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, FixedSizeListArray, Float64Array, PrimitiveArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float64Type};
use tailrace_plan::{Result, types};

/// States that merge in any order.
pub trait Monoid: 'static {
    type State: Clone;

    fn empty(&self) -> Self::State;

    fn merge(&self, state: &mut Self::State, other: &Self::State);

    /// Some rows of a portable array.
    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a;

    /// States in their portable type, `ty`.
    fn portable(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef>;

    /// The values that the finishing expression sees.
    fn results(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef> {
        self.portable(states, ty)
    }
}

/// A number, with its empty value and a function that merges two.
pub struct Number<T: ArrowPrimitiveType, F>(pub T::Native, pub F);

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native) -> T::Native + 'static> Monoid for Number<T, F> {
    type State = T::Native;

    fn empty(&self) -> T::Native {
        self.0
    }

    fn merge(&self, state: &mut T::Native, other: &T::Native) {
        *state = self.1(*state, *other);
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = T::Native> + 'a {
        array.as_primitive::<T>().values()[start..].iter().copied()
    }

    fn portable(&self, states: Vec<T::Native>, ty: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(PrimitiveArray::<T>::new(states.into(), None).with_data_type(ty.clone())))
    }
}

/// The text that compares with all others in the given way.
pub struct Extreme(pub std::cmp::Ordering);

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

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a {
        let bytes =
            array.as_binary_opt().cloned().unwrap_or_else(|| BinaryArray::from(array.as_string::<i32>().clone()));
        (start..array.len()).map(move |row| bytes.is_valid(row).then(|| bytes.value(row).into()))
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
        let ([n1, x1, y1, sum1], [n2, x2, y2, sum2]) = (*state, *other);
        if n1 == 0.0 {
            *state = *other;
        } else if n2 != 0.0 {
            let (share, dx, dy) = (n2 / (n1 + n2), x2 - x1, y2 - y1);
            *state = [n1 + n2, x1 + dx * share, y1 + dy * share, sum1 + sum2 + dx * dy * n1 * share];
        }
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
