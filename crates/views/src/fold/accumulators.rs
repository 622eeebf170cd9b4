//! The accumulators of aggregates, in forms from which a row can be taken back.

use tailrace_expr::aggregate::{Accumulator, Fold, OrderStatistic};
use tailrace_expr::functions::order::{float_of_ordinal, float_ordinal};

use super::bag::Bag;
use super::exact::{Exact, Sum};
use super::user::User;
use crate::Diff;
use crate::row::{self, END, NULL, OPEN, Row, put_integer};

pub enum Retractable {
    /// A count, or a sum of integers.
    Total(i128),
    Floats(Box<Sum>),
    Products(Box<Products>),
    /// How many rows have each bit, and then how many there are.
    Bits(Box<[Diff; 65]>),
    /// Every value. A sketch could not take one back, so its answers are exact here.
    Values(Bag),
    /// Every value, and each behind its count, the greatest first.
    Counted(Box<[Bag; 2]>),
    User(Box<User>),
}

#[derive(Default)]
pub struct Products {
    rows: Diff,
    sums: [Sum; 2],
    products: Exact,
}

fn float(value: &[u8]) -> Option<f64> {
    Some(float_of_ordinal(row::integer(value)? as i64))
}

impl Retractable {
    pub fn new(accumulator: &Accumulator) -> Retractable {
        match accumulator.fold {
            Fold::Count | Fold::Present | Fold::SumExact => Retractable::Total(0),
            Fold::SumFloat => Retractable::Floats(Box::default()),
            Fold::Comoment => Retractable::Products(Box::default()),
            Fold::BitAnd | Fold::BitOr | Fold::BitXor => Retractable::Bits(Box::new([0; 65])),
            Fold::User => Retractable::User(Box::default()),
            _ if accumulator.asks.contains(&OrderStatistic::Mode) => Retractable::Counted(Box::default()),
            _ => Retractable::Values(Bag::default()),
        }
    }

    /// Takes in a row, given as its columns, so many times.
    pub fn add(&mut self, accumulator: &Accumulator, columns: &[&[u8]], diff: Diff) {
        let arg = |index: usize| accumulator.args[index].as_column().map(|column| columns[column]);
        let value = match (arg(0), &mut *self) {
            (None, Retractable::Total(total)) => return *total += i128::from(diff),
            (Some(value), _) if !row::is_null(value) => value,
            _ => return,
        };
        match self {
            Retractable::Total(total) => {
                let number = if accumulator.fold == Fold::Present { 1 } else { row::integer(value).unwrap_or(0) };
                *total = total.wrapping_add(number.wrapping_mul(diff.into()));
            }
            Retractable::Floats(sum) => sum.add(float(value).unwrap_or(0.0), diff),
            Retractable::Products(own) => {
                let Some((x, y)) = float(value).zip(arg(1).and_then(float)) else { return };
                own.rows += diff;
                own.sums.iter_mut().zip([x, y]).for_each(|(sum, value)| sum.add(value, diff));
                if x.is_finite() && y.is_finite() {
                    own.products.add(&Exact::new(x).times(&Exact::new(y)), diff);
                }
            }
            Retractable::Bits(counts) => {
                let bits = row::integer(value).unwrap_or(0) | 1 << 64;
                counts.iter_mut().enumerate().for_each(|(bit, count)| *count += (bits >> bit & 1) as Diff * diff);
            }
            Retractable::User(own) => own.add(accumulator, columns, diff),
            Retractable::Values(values) => _ = values.add(Row::new(value), diff),
            Retractable::Counted(bags) => {
                let before = bags[0].add(Row::new(value), diff);
                for (count, change) in [(before, -1), (before + diff, 1)].into_iter().filter(|(count, _)| *count != 0) {
                    bags[1].add(Row::joined(&Row::integer(-i128::from(count)), value), change);
                }
            }
        }
    }

    /// Writes the accumulator's value.
    pub fn put(&self, accumulator: &Accumulator, out: &mut Vec<u8>) {
        let put_float = |value: f64, out: &mut Vec<u8>| put_integer(float_ordinal(value).into(), out);
        match self {
            Retractable::Total(total) => put_integer(*total, out),
            Retractable::Floats(sum) => put_float(sum.value(), out),
            Retractable::Products(own) if own.sums.iter().all(Sum::is_finite) => {
                let mut scaled = Exact::default();
                scaled.add(&own.products, own.rows);
                scaled.add(&own.sums[0].finite.times(&own.sums[1].finite), -1);
                put_float(scaled.over(own.rows.max(1)), out);
            }
            Retractable::Products(_) => put_float(f64::NAN, out),
            Retractable::Bits(counts) => {
                let is_set = |count: Diff| match accumulator.fold {
                    Fold::BitAnd => count == counts[64],
                    Fold::BitOr => count != 0,
                    _ => count % 2 != 0,
                };
                put_integer((0..64).fold(0i64, |bits, bit| bits | i64::from(is_set(counts[bit])) << bit).into(), out);
            }
            Retractable::User(own) => own.put(accumulator, out),
            Retractable::Values(values) => put_values(accumulator, values, None, out),
            Retractable::Counted(bags) => put_values(
                accumulator,
                &bags[0],
                bags[1].iter().next().map(|(counted, _)| row::split(counted, 1).1),
                out,
            ),
        }
    }
}

fn put_values(accumulator: &Accumulator, values: &Bag, mode: Option<&[u8]>, out: &mut Vec<u8>) {
    match accumulator.fold {
        Fold::Min => out.extend(values.iter().next().map_or(&[NULL][..], |(value, _)| value)),
        Fold::Max => out.extend(values.iter().next_back().map_or(&[NULL][..], |(value, _)| value)),
        Fold::Set | Fold::SetSketch => put_integer(values.different() as i128, out),
        _ => {
            out.push(OPEN);
            if accumulator.asks.is_empty() {
                values.iter().for_each(|(value, count)| (0..*count).for_each(|_| out.extend_from_slice(value)));
            }
            let total = values.total().max(0) as usize;
            let answer = |ask: &OrderStatistic| {
                ask.rank(total).map_or(mode, |rank| values.nth(rank as Diff).map(|value| &**value))
            };
            accumulator.asks.iter().filter_map(answer).for_each(|value| out.extend_from_slice(value));
            out.push(END);
        }
    }
}
