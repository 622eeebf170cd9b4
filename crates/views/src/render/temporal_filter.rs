//! A temporal filter: keeps the rows whose first column passes a comparison with a moving bound, such as `now()`. The
//! rows are held in order, so a move of the bound costs only the rows that it crosses.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

use tailrace_expr::Op;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Broadcast;
use timely::dataflow::operators::{Capability, Operator};

use super::{DataflowContext, UpdateStream, Updates, by_key};
use crate::row::{self, NULL, Row};
use crate::{Changes, Diff};

pub fn bounded<'scope>(
    rows: UpdateStream<'scope, u64>,
    bound: UpdateStream<'scope, u64>,
    op: Op,
    rises: bool,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, u64> {
    let (mut meter, context) = (context.meter(), context.clone());
    let mut filter = TemporalFilter { op, rises, bound: Row::new(&[NULL]), held: BTreeMap::new(), row_bytes: 0 };
    rows.binary_frontier(bound.broadcast(), by_key::<u64>(1), Pipeline, "bounded", move |_, _| {
        let mut epochs: BTreeMap<u64, (Capability<u64>, [Changes; 2])> = BTreeMap::new();
        move |(rows, rows_frontier), (bound, bound_frontier), output| {
            let mut hold = |side: usize, capability: &dyn Fn(&u64) -> Capability<u64>, updates: &mut Updates<u64>| {
                for (row, epoch, diff) in updates.drain(..) {
                    epochs.entry(epoch).or_insert_with(|| (capability(&epoch), Default::default())).1[side]
                        .push((row, diff));
                }
            };
            rows.for_each(|time, updates| hold(0, &|epoch| time.delayed(epoch, 0), updates));
            bound.for_each(|time, updates| hold(1, &|epoch| time.delayed(epoch, 0), updates));
            let is_whole = |epoch: &u64| !rows_frontier.less_equal(epoch) && !bound_frontier.less_equal(epoch);
            while let Some(first) = epochs.first_entry().filter(|first| is_whole(first.key())) {
                let (epoch, (capability, [rows, bound])) = first.remove_entry();
                let mut session = output.session(&capability);
                let applied = context.attempt(|| {
                    filter.apply(rows, bound, |row, diff| session.give((row, epoch, diff)));
                    meter.set(filter.held.len() * filter.row_bytes)
                });
                if applied.is_none() {
                    filter.held.clear();
                }
            }
        }
    })
}

struct TemporalFilter {
    op: Op,
    /// True if the bound never decreases. Rows below it can then never change their status, and are not held.
    rises: bool,
    bound: Row,
    held: BTreeMap<Row, Diff>,
    /// A moving mean of the memory that a held row takes.
    row_bytes: usize,
}

impl TemporalFilter {
    fn passes(&self, row: &[u8], bound: &[u8]) -> bool {
        let order = row::split(row, 1).0.cmp(bound);
        !row::is_null(bound)
            && match self.op {
                Op::Less => order.is_lt(),
                Op::LessOrEqual => order.is_le(),
                Op::Greater => order.is_gt(),
                Op::GreaterOrEqual => order.is_ge(),
                Op::Equal => order.is_eq(),
                _ => order.is_ne(),
            }
    }

    fn apply(&mut self, rows: Changes, mut bound: Changes, mut give: impl FnMut(Row, Diff)) {
        if let Some((new, _)) = bound.pop() {
            let (low, high) = (self.bound.clone().min(new.clone()), self.bound.clone().max(new.clone()));
            let passed = self.held.range(if row::is_null(&high) { Row::new(&[]) } else { low }..);
            for (row, count) in passed.take_while(|(row, _)| row::split(row, 1).0 <= &*high) {
                match Diff::from(self.passes(row, &new)) - Diff::from(self.passes(row, &self.bound)) {
                    0 => {}
                    sign => give(row.clone(), sign * count),
                }
            }
            self.bound = new;
        }
        for (row, diff) in rows.into_iter().filter(|(row, _)| !row::is_null(row)) {
            if self.passes(&row, &self.bound) {
                give(row.clone(), diff);
            }
            self.row_bytes = (7 * self.row_bytes + Row::size_bytes(&row) + 2 * size_of::<Diff>()).div_ceil(8);
            match self.held.entry(row) {
                Entry::Occupied(held) if *held.get() == -diff => _ = held.remove(),
                entry => *entry.or_default() += diff,
            }
        }
        if self.rises && !row::is_null(&self.bound) {
            self.held = self.held.split_off(&self.bound);
        }
    }
}
