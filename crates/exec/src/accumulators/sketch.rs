//! The approximate accumulators, from Apache DataSketches. Both merge to the same answer in any order.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Float64Array, Int64Array};
use arrow::datatypes::DataType;
use datasketches::ddsketch::{DdSketch, DdSketchBuilder, StoreKind};
use datasketches::hll::{HllSketch, HllType, HllUnion};
use tailrace_common::Result;
use tailrace_expr::aggregate::OrderStatistic;

use super::Monoid;
use crate::columns::{bytes, lists, values};

const VALID: &str = "the sketch was made here, with these parameters";

/// HyperLogLog with 2^14 registers, for a standard error of 0.8%. It starts as a short list.
pub struct Distinct;

fn union(state: &mut Option<Box<HllUnion>>) -> &mut HllUnion {
    state.get_or_insert_with(|| HllUnion::new(14).expect(VALID).into())
}

impl Monoid for Distinct {
    type State = Option<Box<HllUnion>>;

    fn empty(&self) -> Self::State {
        None
    }

    fn merge(&self, state: &mut Self::State, other: &Self::State) {
        if let Some(other) = other {
            union(state).update(&other.to_sketch(HllType::Hll8));
        }
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Self::State>) -> usize {
        states.flatten().map(|union| union.estimated_size()).sum()
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Self::State, usize) {
        let column =
            if *args[0].data_type() == DataType::Int64 { Ok(values::<i64>(&args[0])) } else { Err(bytes(&args[0])) };
        move |state, row| match &column {
            Ok(numbers) => union(state).update_value(numbers[row]),
            Err(texts) => union(state).update_value(texts.value(row)),
        }
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a {
        array.as_binary::<i32>().iter().skip(start).map(|bytes| {
            let mut state = None;
            union(&mut state).update(&HllSketch::deserialize(bytes?).expect(VALID));
            state
        })
    }

    fn portable(&self, states: Vec<Self::State>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(states.into_iter().map(|state| Some(state?.serialize(HllType::Hll8))).collect::<BinaryArray>()))
    }

    /// The library's usual estimate depends on the order of values; its composite one does not.
    fn results(&self, states: Vec<Self::State>, _: &DataType) -> Result<ArrayRef> {
        let estimate = |state: Self::State| state.map_or(0, |union| union.composite_estimate().round() as i64);
        Ok(Arc::new(Int64Array::from_iter_values(states.into_iter().map(estimate))))
    }
}

/// DDSketch, within 1% of a value at the rank that is asked for.
pub struct Quantiles(pub Vec<OrderStatistic>);

/// A sketch takes only finite values, so -infinity, infinity and NaN are counted beside it.
#[derive(Clone)]
pub struct Spread {
    finite: DdSketch,
    others: [u64; 3],
}

fn spread(state: &mut Option<Box<Spread>>) -> &mut Spread {
    let finite = || DdSketchBuilder::new(0.01).store(StoreKind::UnboundedDense).build().expect(VALID);
    state.get_or_insert_with(|| Spread { finite: finite(), others: [0; 3] }.into())
}

impl Spread {
    fn value(&self, ask: OrderStatistic) -> f64 {
        let finite = self.finite.total_weight();
        let [below, above, _] = self.others;
        let rank = ask.rank((finite + self.others.iter().sum::<u64>()) as usize).unwrap_or(0) as u64;
        match rank.checked_sub(below) {
            None => f64::NEG_INFINITY,
            Some(rank) if rank < finite => {
                // The fraction aims a little past the rank, so that rounding cannot give the rank before.
                let fraction = if rank == 0 { 0.0 } else { ((rank as f64 + 0.25) / (finite - 1) as f64).min(1.0) };
                self.finite.quantile(fraction).ok().flatten().unwrap_or(f64::NAN)
            }
            Some(rank) if rank < finite + above => f64::INFINITY,
            Some(_) => f64::NAN,
        }
    }
}

impl Monoid for Quantiles {
    type State = Option<Box<Spread>>;

    fn empty(&self) -> Self::State {
        None
    }

    fn merge(&self, state: &mut Self::State, other: &Self::State) {
        if let Some(other) = other {
            let sketch = spread(state);
            sketch.finite.merge(&other.finite).expect(VALID);
            sketch.others = std::array::from_fn(|kind| sketch.others[kind] + other.others[kind]);
        }
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Self::State>) -> usize {
        states.flatten().map(|spread| spread.finite.estimated_size() + size_of_val(&spread.others)).sum()
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Self::State, usize) {
        let values = values::<f64>(&args[0]);
        move |state, row| match values[row] {
            value if value.is_finite() => spread(state).finite.update(value + 0.0),
            value => spread(state).others[if value.is_nan() { 2 } else { usize::from(value > 0.0) }] += 1,
        }
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a {
        array.as_binary::<i32>().iter().skip(start).map(|bytes| {
            let (others, finite) = bytes?.split_at(24);
            let others = std::array::from_fn(|kind| u64::from_le_bytes(others.as_chunks().0[kind]));
            Some(Spread { finite: DdSketch::deserialize(finite).expect(VALID), others }.into())
        })
    }

    fn portable(&self, states: Vec<Self::State>, _: &DataType) -> Result<ArrayRef> {
        let bytes =
            |state: Box<Spread>| [state.others.map(u64::to_le_bytes).concat(), state.finite.serialize()].concat();
        Ok(Arc::new(states.into_iter().map(|state| state.map(bytes)).collect::<BinaryArray>()))
    }

    fn results(&self, states: Vec<Self::State>, _: &DataType) -> Result<ArrayRef> {
        let values = states.iter().flatten().flat_map(|state| self.0.iter().map(|ask| state.value(*ask)));
        let lengths = states.iter().map(|state| state.as_ref().map_or(0, |_| self.0.len())).collect();
        lists(Arc::new(Float64Array::from_iter_values(values)), lengths)
    }
}
