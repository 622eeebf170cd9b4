//! The accumulators in forms from which any row can be retracted, in any order. Views keep their groups in these.
//!
//! A [`Monoid`](super::Monoid) may forget its rows, and most have no inverse. So a float sum is exact here, bits are
//! counted, and an extreme keeps every value. A sketch cannot retract a value, so it keeps every value too, and its
//! answers are exact. A row may be retracted before it is added, as long as no result is read in between.

mod exact;
mod multiset;
mod user;

use std::cmp::Reverse;

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_expr::aggregate::{Accumulator, Fold, OrderStatistic};

use self::exact::{ExactComoment, FloatSum};
pub use self::multiset::Multiset;
use self::user::UserAggregate;
use super::order_statistics::{Sorted, answer};

/// A SQL value in its owner's encoding. It is never NULL, and it compares as the value does.
pub trait Value: Ord + Clone {
    /// The form in which the value is passed in.
    type Borrowed: ?Sized;

    /// Copies a value.
    fn owned(value: &Self::Borrowed) -> Self;

    /// Returns the memory that a copy of a value takes.
    fn size_bytes(value: &Self::Borrowed) -> usize;
    /// Reads an integer, or a boolean as 0 or 1.
    fn integer(value: &Self::Borrowed) -> i128;

    /// Reads a double.
    fn float(value: &Self::Borrowed) -> f64;

    /// Packs all the arguments of a user's aggregate into one value.
    fn pack(args: &[&Self::Borrowed]) -> Self;

    /// Converts values that [`Value::pack`] has made to one array for each of the accumulator's arguments.
    fn unpack(packed: &[&Self], accumulator: &Accumulator) -> Result<Vec<ArrayRef>>;
}

/// An accumulator's result, which its finishing expression reads. It has the type [`Accumulator::result_type`].
pub enum Output<'a, V> {
    /// A count, a sum of integers, or some bits.
    Integer(i128),
    /// A sum of doubles, or a co-moment.
    Float(f64),
    /// The least or the greatest value, or NULL.
    Value(Option<&'a V>),
    /// An array of values.
    Array(Vec<V>),
    /// The state of a user's aggregate, or NULL.
    Bytes(Option<Vec<u8>>),
}

/// The state of one accumulator for one group.
pub struct Retractable<V>(Representation<V>);

enum Representation<V> {
    /// A count, or a sum of integers.
    Total(i128),
    FloatSum(Box<FloatSum>),
    Comoment(Box<ExactComoment>),
    /// The number of rows that have each of the 64 bits, and then the number of rows.
    Bits(Box<[i64; 65]>),
    Values(Multiset<V>),
    Frequencies(Box<Frequencies<V>>),
    User(Box<UserAggregate<V>>),
}

/// A bag that is asked for its mode.
struct Frequencies<V> {
    values: Multiset<V>,
    /// Each distinct value behind its count, so that the mode is first.
    by_count: Multiset<(Reverse<i64>, V)>,
}

impl<V: Value> Retractable<V> {
    /// Returns the state of no rows.
    pub fn new(accumulator: &Accumulator) -> Self {
        Retractable(match accumulator.fold {
            Fold::Count | Fold::Present | Fold::SumExact => Representation::Total(0),
            Fold::SumFloat => Representation::FloatSum(Box::default()),
            Fold::Comoment => Representation::Comoment(Box::default()),
            Fold::BitAnd | Fold::BitOr | Fold::BitXor => Representation::Bits(Box::new([0; 65])),
            Fold::User => Representation::User(Box::default()),
            Fold::FirstRow => unreachable!("only compiled loops keep rows unpacked"),
            Fold::Bag | Fold::BagSketch if accumulator.asks.contains(&OrderStatistic::Mode) => {
                let (values, by_count) = Default::default();
                Representation::Frequencies(Box::new(Frequencies { values, by_count }))
            }
            Fold::Min | Fold::Max | Fold::Bag | Fold::Set | Fold::SetSketch | Fold::BagSketch => {
                Representation::Values(Multiset::default())
            }
        })
    }

    /// Returns about how much memory a state takes beside the values that it keeps.
    pub fn fixed_bytes(accumulator: &Accumulator) -> usize {
        const CHUNK_BYTES: usize = 64;
        size_of::<Self>()
            + match Self::new(accumulator).0 {
                Representation::Total(_) => 0,
                Representation::FloatSum(sum) => size_of_val(&*sum),
                Representation::Comoment(comoment) => size_of_val(&*comoment),
                Representation::Bits(counts) => size_of_val(&*counts),
                Representation::Values(_) => CHUNK_BYTES,
                Representation::Frequencies(_) | Representation::User(_) => 3 * CHUNK_BYTES,
            }
    }

    /// Adds `diff` copies of a row, or retracts them if that is negative. `column` returns the row's value in a column,
    /// or `None` for NULL. Each of the accumulator's arguments must be a column, unless it is `count(*)`.
    /// Returns by how many bytes the state has grown.
    #[inline]
    pub fn update<'a>(
        &mut self,
        accumulator: &Accumulator,
        column: impl Fn(usize) -> Option<&'a V::Borrowed>,
        diff: i64,
    ) -> isize
    where
        V::Borrowed: 'a,
    {
        let arg = |index: usize| column(accumulator.args[index].as_column()?);
        let value = match (accumulator.args[0].as_column().map(&column), &mut self.0) {
            (None, Representation::Total(total)) => {
                *total += i128::from(diff);
                return 0;
            }
            (Some(Some(value)), _) => value,
            _ => return 0,
        };
        // A chunk of a multiset is about three quarters full.
        let entry_bytes = || (V::size_bytes(value) + size_of::<(V, i64)>() / 3 + size_of::<i64>()) as isize;
        match &mut self.0 {
            Representation::Total(total) => {
                let number = if accumulator.fold == Fold::Present { 1 } else { V::integer(value) };
                *total = total.wrapping_add(number.wrapping_mul(diff.into()));
            }
            Representation::FloatSum(sum) => sum.add(V::float(value), diff),
            Representation::Comoment(comoment) => {
                if let Some(second) = arg(1) {
                    comoment.add(V::float(value), V::float(second), diff);
                }
            }
            Representation::Bits(counts) => {
                let bits = V::integer(value) | 1 << 64;
                counts.iter_mut().enumerate().for_each(|(bit, count)| *count += (bits >> bit & 1) as i64 * diff);
            }
            Representation::Values(values) => return values.add_counting(V::owned(value), diff) * entry_bytes(),
            Representation::Frequencies(bag) => {
                let before = bag.values.add(V::owned(value), diff);
                for (count, change) in [(before, -1), (before + diff, 1)].into_iter().filter(|(count, _)| *count != 0) {
                    bag.by_count.add((Reverse(count), V::owned(value)), change);
                }
                return (isize::from(before + diff != 0) - isize::from(before != 0)) * 2 * entry_bytes();
            }
            Representation::User(aggregate) => {
                if let Some(args) = (0..accumulator.args.len()).map(arg).collect::<Option<Vec<_>>>() {
                    return aggregate.add(accumulator, V::pack(&args), diff) * args.len() as isize * entry_bytes();
                }
            }
        }
        0
    }

    /// Returns the accumulator's result for the rows that it holds.
    #[inline]
    pub fn output(&self, accumulator: &Accumulator) -> Output<'_, V> {
        let order_statistics = |values, mode| {
            let mut answers = vec![];
            answer(&accumulator.asks, &mut SortedMultiset { values, mode }, &mut answers);
            Output::Array(answers)
        };
        match &self.0 {
            Representation::Total(total) => Output::Integer(*total),
            Representation::FloatSum(sum) => Output::Float(sum.value()),
            Representation::Comoment(comoment) => Output::Float(comoment.value()),
            Representation::Bits(counts) => {
                let is_set = |count: i64| match accumulator.fold {
                    Fold::BitAnd => count == counts[64],
                    Fold::BitOr => count != 0,
                    _ => count % 2 != 0,
                };
                Output::Integer((0..64).fold(0i64, |bits, bit| bits | i64::from(is_set(counts[bit])) << bit).into())
            }
            Representation::Values(values) => match accumulator.fold {
                Fold::Min => Output::Value(values.iter().next().map(|(value, _)| value)),
                Fold::Max => Output::Value(values.iter().next_back().map(|(value, _)| value)),
                Fold::Set | Fold::SetSketch => Output::Integer(values.distinct() as i128),
                _ => order_statistics(values, None),
            },
            Representation::Frequencies(bag) => {
                order_statistics(&bag.values, bag.by_count.iter().next().map(|((_, value), _)| value))
            }
            Representation::User(aggregate) => Output::Bytes(aggregate.write(accumulator)),
        }
    }
}

/// A multiset as a sorted bag, with its mode if that is asked for.
struct SortedMultiset<'a, V> {
    values: &'a Multiset<V>,
    mode: Option<&'a V>,
}

impl<V: Value> Sorted<V> for SortedMultiset<'_, V> {
    fn len(&self) -> usize {
        self.values.total().max(0) as usize
    }

    fn nth(&mut self, rank: usize) -> V {
        self.values.nth(rank as i64).expect("a rank is less than the number of values").clone()
    }

    fn iter<'a>(&'a self) -> impl Iterator<Item = &'a V>
    where
        V: 'a,
    {
        self.values.copies()
    }

    fn mode(&self) -> Option<V> {
        self.mode.cloned()
    }
}
