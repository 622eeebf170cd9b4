//! A bag for windows that overlap much. A key's values in a pane are sorted once. A window shares those runs, and
//! selects each rank across them without copying.

use std::rc::Rc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use tailrace_common::Result;

use super::Monoid;
use super::bag::{Bag, Element};
use super::order_statistics::Sorted;
use crate::memory::vector_bytes;

/// Fewer values than this are cheaper to copy into each window than to share.
const MIN_RUN: usize = 8;

/// A bag whose asks are all ranks.
pub struct SortedPanes<E>(pub Bag<E>);

/// Sorted runs, and values that are in none.
#[derive(Clone)]
pub struct Runs<E> {
    runs: Vec<Rc<[E]>>,
    loose: Vec<E>,
}

impl<E: Element> Runs<E> {
    fn into_values(mut self) -> Vec<E> {
        self.runs.iter().for_each(|run| self.loose.extend_from_slice(run));
        self.loose
    }
}

impl<E: Element> Monoid for SortedPanes<E> {
    type State = Runs<E>;

    fn empty(&self) -> Runs<E> {
        Runs { runs: vec![], loose: vec![] }
    }

    fn merge(&self, state: &mut Runs<E>, other: &Runs<E>) {
        state.runs.extend_from_slice(&other.runs);
        state.loose.extend_from_slice(&other.loose);
    }

    fn absorb(&self, state: &mut Runs<E>, mut other: Runs<E>) {
        state.runs.append(&mut other.runs);
        self.0.absorb(&mut state.loose, other.loose);
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Runs<E>>) -> usize {
        let of_run = |run: &Rc<[E]>| (size_of_val(&**run) + E::heap_bytes(run.iter())) / Rc::strong_count(run);
        let of_state = |state: &Runs<E>| {
            let loose = self.0.heap_bytes([&state.loose].into_iter());
            loose + vector_bytes(&state.runs) + state.runs.iter().map(of_run).sum::<usize>()
        };
        states.map(of_state).sum()
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Runs<E>, usize) {
        let add = self.0.adder(args);
        move |state, row| add(&mut state.loose, row)
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Runs<E>> + 'a {
        self.0.read(array, start).map(|loose| Runs { runs: vec![], loose })
    }

    fn portable(&self, states: Vec<Runs<E>>, ty: &DataType) -> Result<ArrayRef> {
        self.0.portable(states.into_iter().map(Runs::into_values).collect(), ty)
    }

    fn results(&self, states: Vec<Runs<E>>, _: &DataType) -> Result<ArrayRef> {
        let mut answers = self.0.answers();
        for mut state in states {
            let run_values: usize = state.runs.iter().map(|run| run.len()).sum();
            if state.loose.len() >= run_values / 2 {
                self.0.answer_unsorted(state.into_values(), &mut answers);
            } else {
                E::sort(self.0.simd, &mut state.loose);
                let runs = state.runs.iter().map(|run| &**run).chain([&state.loose[..]]).collect();
                self.0.answer(&mut AcrossRuns { runs, latest: None }, &mut answers);
            }
        }
        self.0.finish(answers)
    }

    /// Makes a run of the loose values.
    fn tidy(&self, state: &mut Runs<E>) {
        if state.loose.len() >= MIN_RUN {
            E::sort(self.0.simd, &mut state.loose);
            state.runs.push(std::mem::take(&mut state.loose).into());
        }
    }
}

/// The values of some sorted runs.
struct AcrossRuns<'a, E> {
    runs: Vec<&'a [E]>,
    /// The latest rank that was asked for, and its value.
    latest: Option<(usize, E)>,
}

impl<E: Element> Sorted<E> for AcrossRuns<'_, E> {
    fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len()).sum()
    }

    fn nth(&mut self, rank: usize) -> E {
        let value = match self.latest.take() {
            Some((known, value)) if known == rank => value,
            // An interpolation asks for two ranks that are neighbours.
            Some((known, value)) if known + 1 == rank => {
                let ends = self.runs.iter().map(|run| run.partition_point(|other| *other <= value));
                let (count, next) = ends.zip(&self.runs).fold((0, None), |(count, next), (end, run)| {
                    (count + end, run.get(end).into_iter().chain(next).min())
                });
                next.filter(|_| count <= rank).cloned().unwrap_or(value)
            }
            _ => select(self.runs.clone(), rank),
        };
        self.latest.insert((rank, value)).1.clone()
    }

    fn iter<'a>(&'a self) -> impl Iterator<Item = &'a E>
    where
        E: 'a,
    {
        self.runs.iter().copied().flatten()
    }
}

/// Returns the value that has `rank` values of some sorted runs before it.
///
/// Each round takes from every run the value at the rank's share of its length, and cuts all runs at the median of those.
/// Where the runs are alike that is close to the answer, and where they follow a trend it rules half of them out.
fn select<E: Element>(mut runs: Vec<&[E]>, mut rank: usize) -> E {
    let mut guesses = vec![];
    let mut cuts = vec![];
    loop {
        // No run has more than `rank` values before the answer, and likewise after it.
        runs.iter_mut().for_each(|run| *run = &run[..run.len().min(rank + 1)]);
        let after = runs.iter().map(|run| run.len()).sum::<usize>() - rank;
        for run in &mut runs {
            let skipped = run.len().saturating_sub(after);
            (*run, rank) = (&run[skipped..], rank - skipped);
        }
        runs.retain(|run| !run.is_empty());
        let total = rank + after;
        guesses.clear();
        if total <= 4 * runs.len() {
            guesses.extend(runs.iter().copied().flatten());
            return E::clone(guesses.select_nth_unstable(rank).1);
        }
        let share = rank as f64 / total as f64;
        guesses.extend(runs.iter().map(|run| &run[((share * run.len() as f64) as usize).min(run.len() - 1)]));
        let pivot: &E = guesses.select_nth_unstable(runs.len() / 2).1;
        cuts.clear();
        cuts.extend(runs.iter().map(|run| run.partition_point(|value| value < pivot)));
        if cuts.iter().sum::<usize>() > rank {
            runs.iter_mut().zip(&cuts).for_each(|(run, cut)| *run = &run[..*cut]);
            continue;
        }
        for (run, cut) in runs.iter_mut().zip(&cuts) {
            let ties =
                if run.get(*cut) == Some(pivot) { run[*cut..].partition_point(|value| value == pivot) } else { 0 };
            let Some(left) = rank.checked_sub(cut + ties) else { return pivot.clone() };
            (*run, rank) = (&run[cut + ties..], left);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn selects_what_sorting_finds() {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..300 {
            let (spread, trend) = (*[3, 1000].choose(&mut random).unwrap(), *[0, 5, 2000].choose(&mut random).unwrap());
            let mut runs = vec![];
            for pane in 0..random.random_range(1..12) {
                let values = (0..random.random_range(0..90)).map(|_| random.random_range(0..spread) + trend * pane);
                runs.push_mut(Vec::<i64>::from_iter(values)).sort();
            }
            let mut all = runs.concat();
            all.sort();
            let mut across = AcrossRuns { runs: runs.iter().map(Vec::as_slice).collect(), latest: None };
            for rank in (0..all.len()).filter(|rank| rank % 5 < 2 || rank + 1 == all.len()) {
                assert_eq!(across.nth(rank), all[rank]);
            }
        }
    }
}
