//! The cells of aggregates, in forms from which a row can be taken back.

use tailrace_plan::aggregate::{Ask, Cell, Fold};
use tailrace_plan::functions::order::{float_of_ordinal, float_ordinal};

use super::bag::Bag;
use super::exact::{Exact, Sum};
use super::user::User;
use crate::Diff;
use crate::row::{self, END, NULL, OPEN, Row, put_integer};

pub enum Accumulator {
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

impl Accumulator {
    pub fn new(cell: &Cell) -> Accumulator {
        match cell.fold {
            Fold::Count | Fold::Present | Fold::SumExact => Accumulator::Total(0),
            Fold::SumFloat => Accumulator::Floats(Box::default()),
            Fold::Comoment => Accumulator::Products(Box::default()),
            Fold::BitAnd | Fold::BitOr | Fold::BitXor => Accumulator::Bits(Box::new([0; 65])),
            Fold::User => Accumulator::User(Box::default()),
            _ if cell.asks.contains(&Ask::Mode) => Accumulator::Counted(Box::default()),
            _ => Accumulator::Values(Bag::default()),
        }
    }

    /// Takes in a row, given as its columns, so many times.
    pub fn add(&mut self, cell: &Cell, columns: &[&[u8]], diff: Diff) {
        let arg = |index: usize| cell.args[index].as_column().map(|column| columns[column]);
        let value = match (arg(0), &mut *self) {
            (None, Accumulator::Total(total)) => return *total += i128::from(diff),
            (Some(value), _) if !row::is_null(value) => value,
            _ => return,
        };
        match self {
            Accumulator::Total(total) => {
                let number = if cell.fold == Fold::Present { 1 } else { row::integer(value).unwrap_or(0) };
                *total = total.wrapping_add(number.wrapping_mul(diff.into()));
            }
            Accumulator::Floats(sum) => sum.add(float(value).unwrap_or(0.0), diff),
            Accumulator::Products(own) => {
                let Some((x, y)) = float(value).zip(arg(1).and_then(float)) else { return };
                own.rows += diff;
                own.sums.iter_mut().zip([x, y]).for_each(|(sum, value)| sum.add(value, diff));
                if x.is_finite() && y.is_finite() {
                    own.products.add(&Exact::new(x).times(&Exact::new(y)), diff);
                }
            }
            Accumulator::Bits(counts) => {
                let bits = row::integer(value).unwrap_or(0) | 1 << 64;
                counts.iter_mut().enumerate().for_each(|(bit, count)| *count += (bits >> bit & 1) as Diff * diff);
            }
            Accumulator::User(own) => own.add(cell, columns, diff),
            Accumulator::Values(values) => _ = values.add(Row::new(value), diff),
            Accumulator::Counted(bags) => {
                let before = bags[0].add(Row::new(value), diff);
                for (count, change) in [(before, -1), (before + diff, 1)].into_iter().filter(|(count, _)| *count != 0) {
                    bags[1].add(Row::joined(&Row::integer(-i128::from(count)), value), change);
                }
            }
        }
    }

    /// Writes the cell's value.
    pub fn put(&self, cell: &Cell, out: &mut Vec<u8>) {
        let put_float = |value: f64, out: &mut Vec<u8>| put_integer(float_ordinal(value).into(), out);
        match self {
            Accumulator::Total(total) => put_integer(*total, out),
            Accumulator::Floats(sum) => put_float(sum.value(), out),
            Accumulator::Products(own) if own.sums.iter().all(Sum::is_finite) => {
                let mut scaled = Exact::default();
                scaled.add(&own.products, own.rows);
                scaled.add(&own.sums[0].finite.times(&own.sums[1].finite), -1);
                put_float(scaled.over(own.rows.max(1)), out);
            }
            Accumulator::Products(_) => put_float(f64::NAN, out),
            Accumulator::Bits(counts) => {
                let is_set = |count: Diff| match cell.fold {
                    Fold::BitAnd => count == counts[64],
                    Fold::BitOr => count != 0,
                    _ => count % 2 != 0,
                };
                put_integer((0..64).fold(0i64, |bits, bit| bits | i64::from(is_set(counts[bit])) << bit).into(), out);
            }
            Accumulator::User(own) => own.put(cell, out),
            Accumulator::Values(values) => put_values(cell, values, None, out),
            Accumulator::Counted(bags) => {
                put_values(cell, &bags[0], bags[1].iter().next().map(|(counted, _)| row::split(counted, 1).1), out)
            }
        }
    }
}

fn put_values(cell: &Cell, values: &Bag, mode: Option<&[u8]>, out: &mut Vec<u8>) {
    match cell.fold {
        Fold::Min => out.extend(values.iter().next().map_or(&[NULL][..], |(value, _)| value)),
        Fold::Max => out.extend(values.iter().next_back().map_or(&[NULL][..], |(value, _)| value)),
        Fold::Set | Fold::SetSketch => put_integer(values.different() as i128, out),
        _ => {
            out.push(OPEN);
            if cell.asks.is_empty() {
                values.iter().for_each(|(value, count)| (0..*count).for_each(|_| out.extend_from_slice(value)));
            }
            let total = values.total().max(0) as usize;
            let answer =
                |ask: &Ask| ask.rank(total).map_or(mode, |rank| values.nth(rank as Diff).map(|value| &**value));
            cell.asks.iter().filter_map(answer).for_each(|value| out.extend_from_slice(value));
            out.push(END);
        }
    }
}
