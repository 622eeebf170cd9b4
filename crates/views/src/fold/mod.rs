//! What is computed from the rows of one key: a group's accumulators, or each row's ranks and frames.
//!
//! A [`Group`] takes rows in and gives them back in any order. Outside a recursion it lives from
//! commit to commit, so a change costs no more than its effect. Inside one it is made anew.

mod accumulators;
mod bag;
mod exact;
mod over;
mod user;

use tailrace_plan::view::Folding;

use self::accumulators::Retractable;
use self::bag::Bag;
use crate::row::{self, Row};
use crate::{Changes, Diff};

pub struct Group {
    rows: Diff,
    accumulators: Box<[Retractable]>,
}

impl Group {
    pub fn new(folding: &Folding) -> Group {
        let accumulators = match folding {
            Folding::Groups(accumulators) => accumulators.iter().map(Retractable::new).collect(),
            Folding::Over { .. } => [Retractable::Values(Bag::default())].into(),
        };
        Group { rows: 0, accumulators }
    }

    pub fn is_empty(&self) -> bool {
        self.rows <= 0
    }

    /// Takes in what a row has after its key. `columns` is room to work in.
    pub fn add<'a>(&mut self, folding: &Folding, value: &'a [u8], diff: Diff, columns: &mut Vec<&'a [u8]>) {
        self.rows += diff;
        columns.clear();
        match (folding, &mut self.accumulators[..]) {
            (Folding::Groups(accumulators), own) => {
                columns.extend(row::values(value));
                own.iter_mut().zip(accumulators).for_each(|(own, accumulator)| own.add(accumulator, columns, diff))
            }
            (Folding::Over { over, appends }, [Retractable::Values(rows)]) => {
                let last = over.order.iter().filter_map(|key| key.value.as_column()).max();
                columns.extend(row::values(value).take(last.map_or(0, |last| last + 1)));
                rows.add(over::entry(over, value, columns), diff);
                if *appends {
                    over::trim(over, rows);
                }
            }
            _ => unreachable!("a group has its folding's cells"),
        }
    }

    /// Adds its results, each behind `key` and `sign` times.
    pub fn results(&self, folding: &Folding, key: &[u8], sign: Diff, out: &mut Changes, bytes: &mut Vec<u8>) {
        match (folding, &self.accumulators[..]) {
            _ if self.is_empty() => {}
            (Folding::Groups(accumulators), own) => {
                bytes.clear();
                own.iter().zip(accumulators).for_each(|(own, accumulator)| own.put(accumulator, bytes));
                out.push((Row::joined(key, bytes), sign));
            }
            (Folding::Over { over, .. }, [Retractable::Values(rows)]) => {
                over::results(over, rows, bytes, |result| out.push((Row::joined(key, result), sign)))
            }
            _ => unreachable!("a group has its folding's cells"),
        }
    }
}
