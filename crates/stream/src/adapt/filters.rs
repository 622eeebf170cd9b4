//! The order of a loop's predicates, and which of them take masks and which selection vectors.
//!
//! Only predicates that cannot fail are moved, and only past each other. So a guard stays ahead of
//! what it guards, and the same rows reach everything that can fail.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_jit::{Columns, Emitter};
use tailrace_kernels::{CHUNK_ROWS, Mask, Selection};
use tailrace_plan::job::{Loop, Metrics, Slot, Step};

use super::{Cache, Subject, Tuned, Workshop, percent};
use crate::frame::Frame;
use crate::select::Tests;

const SAMPLE_CHUNKS: usize = 4;
/// The share of its cost that another order must save.
const LEAST_GAIN: f64 = 0.15;
/// SIMD tests cost the bytes that they read. Fetching one value by itself costs as much as so many.
const FETCH_COST: f64 = 100.0;
const TEXT_COST: f64 = 60.0;
/// Compiled filters cost the nodes of their expressions, and a wrong guess at a branch as much as so many.
const MISS_COST: f64 = 40.0;

/// How a loop's predicates are applied.
#[derive(Clone, PartialEq)]
pub struct Sifting {
    /// The SIMD tests in order. So many narrow a mask of all rows, and the others a list of those that are left.
    pub tests: Vec<usize>,
    pub masked: usize,
    /// Whether enough rows are left for the loop's columns to be fetched whole, ahead of it.
    pub prefetches: bool,
    /// For each run of compiled filters, those of each branch in turn.
    branches: Vec<Vec<Vec<usize>>>,
}

/// A loop's predicates, and the code that measures them.
pub struct Filters {
    pub body: Loop,
    pub workshop: Workshop,
    /// The runs of filters among its steps that may be put in any order, each with a loop that gives them all.
    runs: Vec<(Range<usize>, OnceLock<Emitter>)>,
}

/// Which rows of a sample each of some predicates lets through, as bits.
struct Outcomes {
    passed: Vec<Vec<u64>>,
    rows: usize,
}

impl Outcomes {
    /// The share of rows that pass all of some predicates.
    fn share<'a>(&self, predicates: impl IntoIterator<Item = &'a usize>) -> f64 {
        let mut all = predicates.into_iter().map(|at| &self.passed[*at]);
        let Some(mut words) = all.next().cloned() else { return 1.0 };
        all.for_each(|other| words.iter_mut().zip(other).for_each(|(word, other)| *word &= other));
        f64::from(words.iter().map(|word| word.count_ones()).sum::<u32>()) / self.rows.max(1) as f64
    }

    /// Next comes whichever drops the most of the rows that are left, for its cost.
    fn order(&self, costs: &[f64]) -> Vec<usize> {
        let (mut order, mut rest) = (vec![], Vec::from_iter(0..costs.len()));
        let mut left = vec![u64::MAX; self.passed.first().map_or(0, Vec::len)];
        while !rest.is_empty() {
            let count = |at: usize| left.iter().zip(&self.passed[at]).map(|(a, b)| (a & b).count_ones()).sum::<u32>();
            let before = left.iter().map(|word| word.count_ones()).sum::<u32>().min(self.rows as u32);
            let worth = |at: &usize| f64::from(before - count(*at)) / costs[*at];
            let best = (0..rest.len()).rev().max_by(|a, b| worth(&rest[*a]).total_cmp(&worth(&rest[*b])));
            let next = rest.remove(best.unwrap_or(0));
            left.iter_mut().zip(&self.passed[next]).for_each(|(word, other)| *word &= other);
            order.push(next);
        }
        order
    }
}

/// Up to so many of a frame's chunks, from all over it.
pub fn spread_chunks(rows: usize, count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = CHUNK_ROWS * rows.div_ceil(CHUNK_ROWS).div_ceil(count).max(1);
    (0..rows).step_by(step).map(move |start| start..rows.min(start + CHUNK_ROWS))
}

impl Filters {
    pub fn new(body: &Loop, workshop: &Workshop) -> Filters {
        const MOST_IN_A_RUN: usize = 32;
        let is_free = |step: &Step| matches!(step, Step::Filter(condition) if !condition.can_fail());
        let (mut runs, mut start) = (vec![], 0);
        for run in body.steps.chunk_by(|a, b| is_free(a) && is_free(b)).flat_map(|run| run.chunks(MOST_IN_A_RUN)) {
            runs.extend((run.len() > 1).then(|| (start..start + run.len(), OnceLock::new())));
            start += run.len();
        }
        Filters { body: body.clone(), workshop: workshop.clone(), runs }
    }

    /// All as it is written.
    pub fn generic(&self) -> Sifting {
        let branches = self.runs.iter().map(|(run, _)| (0..run.len()).map(|at| vec![at]).collect()).collect();
        Sifting {
            tests: (0..self.body.tests.len()).collect(),
            masked: self.body.tests.len(),
            prefetches: true,
            branches,
        }
    }

    pub fn has_choices(&self) -> bool {
        self.body.tests.len() > 1 || !self.runs.is_empty()
    }

    fn conditions(&self, run: &Range<usize>) -> Vec<Expr> {
        self.body.steps[run.clone()].iter().flat_map(Step::exprs).cloned().collect()
    }

    /// The steps of the compiled loop.
    pub fn steps(&self, sifting: &Sifting) -> Vec<Step> {
        let mut steps = self.body.steps.clone();
        for ((run, _), branches) in self.runs.iter().zip(&sifting.branches).rev() {
            let conditions = self.conditions(run);
            let branch =
                |own: &Vec<usize>| Step::Filter(Expr::connect(Op::And, own.iter().map(|at| conditions[*at].clone())));
            steps.splice(run.clone(), branches.iter().map(branch));
        }
        steps
    }

    /// Runs an instrumented loop on the rows of some chunks that pass the SIMD tests, until it has had `enough`.
    /// Gives its values, their rows, and the rows of the frame that it has gone through.
    pub fn probe(
        &self,
        probe: &Emitter,
        sample: &Frame,
        (mut chunks, enough): (impl Iterator<Item = Range<usize>>, usize),
    ) -> Result<(Columns, usize, usize)> {
        let tests = Tests::bind(&self.body.tests, &self.generic(), sample, self.workshop.simd)?;
        let (mut seen, mut selected) = (0, 0);
        let next = |selection: &mut Selection| {
            let rows = chunks.next().filter(|_| selected < enough)?;
            tests.select(rows.clone(), selection);
            (seen, selected) = (seen + rows.len(), selected + selection.rows().len());
            Some(rows.start)
        };
        let (emitted, _) = probe.run(&sample.columns, sample.rows, &mut Selection::default(), next)?;
        Ok((emitted.columns, emitted.origins.len(), seen))
    }

    /// How to sift rows like these. That is as now, unless another way is clearly better.
    pub fn study(&self, sample: &Frame, current: &Sifting, metrics: &Metrics) -> Result<Sifting> {
        let mut sifting = current.clone();
        if !self.body.tests.is_empty() {
            self.study_tests(sample, &mut sifting, metrics)?;
        }
        let mut said = vec![];
        for ((run, probe), branches) in self.runs.iter().zip(&mut sifting.branches) {
            let conditions = self.conditions(run);
            let probe = probe
                .get_or_init(|| Emitter::of_values(&self.workshop.scope, &self.body.steps[..run.start], &conditions));
            let (columns, rows, _) = self.probe(probe, sample, (spread_chunks(sample.rows, 16), 4096))?;
            let bits = |column: &dyn Array| {
                let truths = column.as_boolean().values();
                column
                    .nulls()
                    .map_or(truths.clone(), |valid| truths & valid.inner())
                    .bit_chunks()
                    .iter_padded()
                    .collect()
            };
            let outcomes = Outcomes { passed: columns.values().map(|column| bits(column)).collect(), rows };
            self.study_branches(&conditions, &outcomes, branches);
            let names = self.workshop.names();
            let show =
                |at: &usize| format!("{} ({} pass)", conditions[*at].show(&names), percent(outcomes.share([at])));
            said.extend(branches.iter().map(|own| own.iter().map(show).collect::<Vec<_>>().join(" with ")));
        }
        if !said.is_empty() {
            metrics.choose("filters", said.join(", then "));
        }
        Ok(sifting)
    }

    fn study_tests(&self, sample: &Frame, sifting: &mut Sifting, metrics: &Metrics) -> Result<()> {
        let (tests, chunks) = (&self.body.tests, spread_chunks(sample.rows, SAMPLE_CHUNKS));
        let bound = Tests::bind(tests, &self.generic(), sample, self.workshop.simd)?;
        let bits = |at| chunks.clone().flat_map(|rows| Vec::from(Mask::words(&bound.alone(at, rows)))).collect();
        let outcomes = Outcomes {
            passed: (0..tests.len()).map(bits).collect(),
            rows: chunks.clone().map(|rows| rows.len()).sum(),
        };
        let width = |test: &Expr| {
            let ty = sample.value(&test.args[0])?.data_type();
            Ok(if *ty == DataType::Utf8 { TEXT_COST } else { ty.primitive_width().unwrap_or(4) as f64 })
        };
        let widths = tests.iter().map(width).collect::<Result<Vec<f64>>>()?;
        let cost = |order: &[usize], masked: usize| -> f64 {
            let each = |(done, at): (usize, &usize)| match done < masked {
                true => widths[*at],
                false => FETCH_COST * outcomes.share(&order[..done.min(masked + 4)]),
            };
            order.iter().enumerate().map(each).sum()
        };
        let order = outcomes.order(&widths);
        let masked = (1..=order.len()).min_by(|a, b| cost(&order, *a).total_cmp(&cost(&order, *b))).unwrap_or(0);
        if cost(&order, masked) < (1.0 - LEAST_GAIN) * cost(&sifting.tests, sifting.masked) {
            (sifting.tests, sifting.masked) = (order, masked);
        }
        sifting.prefetches = outcomes.share(&sifting.tests) > if sifting.prefetches { 0.02 } else { 0.04 };
        let dice = &self.workshop.dice;
        if let Some((order, masked)) = dice.shuffle(tests.len()).zip(dice.roll(tests.len() + 1)) {
            (sifting.tests, sifting.masked) = (order, masked);
        }
        let names = self.workshop.names();
        let show = |(done, at): (usize, &usize)| {
            let how = if done < sifting.masked { "mask" } else { "selection vector" };
            format!("{} by {how} ({} pass)", tests[*at].show(&names), percent(outcomes.share([at])))
        };
        metrics.choose("tests", sifting.tests.iter().enumerate().map(show).collect::<Vec<_>>().join(", then "));
        Ok(())
    }

    fn study_branches(&self, conditions: &[Expr], outcomes: &Outcomes, branches: &mut Vec<Vec<usize>>) {
        const LEAST_ROWS: usize = 256;
        let weight = |condition: &Expr| {
            let has_text = condition.any(&mut |part| matches!(part.ty, DataType::Utf8 | DataType::Binary));
            condition.size() as f64 * if has_text { 8.0 } else { 1.0 }
        };
        let weights: Vec<f64> = conditions.iter().map(weight).collect();
        let cost = |branches: &[Vec<usize>]| -> f64 {
            let each = |(done, own): (usize, &Vec<usize>)| {
                let [before, after] = [done, done + 1].map(|count| outcomes.share(branches[..count].iter().flatten()));
                before * own.iter().map(|at| weights[*at]).sum::<f64>() + MISS_COST * after.min(before - after)
            };
            branches.iter().enumerate().map(each).sum()
        };
        // A filter joins the branch before it if that saves more in wrong guesses than it wastes.
        let mut best: Vec<Vec<usize>> = vec![];
        for next in outcomes.order(&weights) {
            let (apart, mut joined) = ([&best[..], &[vec![next]]].concat(), best);
            let is_first = joined.last_mut().map(|last| last.push(next)).is_none();
            best = if is_first || cost(&apart) <= cost(&joined) { apart } else { joined };
        }
        if outcomes.rows >= LEAST_ROWS && cost(&best) < (1.0 - LEAST_GAIN) * cost(branches) {
            *branches = best;
        }
        let dice = &self.workshop.dice;
        if let Some(order) = dice.shuffle(conditions.len()) {
            *branches = order.chunk_by(|_, _| dice.roll(2) == Some(0)).map(<[usize]>::to_vec).collect();
        }
    }
}

/// A loop that gives rows.
pub struct Loops {
    pub filters: Filters,
    live: Vec<Slot>,
    code: Cache<Vec<Step>, Option<Arc<Emitter>>>,
}

fn emitter(workshop: &Workshop, steps: &[Step], live: &[Slot]) -> Option<Arc<Emitter>> {
    (!steps.is_empty()).then(|| Emitter::new(&workshop.scope, steps, live).into())
}

impl Loops {
    pub fn tuned(body: &Loop, live: &[Slot], workshop: &Workshop, metrics: &Arc<Metrics>) -> Arc<Tuned<Loops>> {
        let (filters, code) = (Filters::new(body, workshop), emitter(workshop, &body.steps, live));
        let (generic, has_choices) = ((filters.generic(), code.clone()), filters.has_choices() || code.is_some());
        let loops = Loops { filters, live: live.to_vec(), code: Cache::with(body.steps.clone(), code) };
        Tuned::new(loops, generic, has_choices, workshop, metrics)
    }
}

impl Subject for Loops {
    /// With no compiled step, it has no code.
    type Variant = (Sifting, Option<Arc<Emitter>>);

    fn study(&self, sample: &Frame, (current, _): &Self::Variant, metrics: &Metrics) -> Result<Option<Self::Variant>> {
        let sifting = Sifting { prefetches: true, ..self.filters.study(sample, current, metrics)? };
        let code =
            self.code.get(self.filters.steps(&sifting), |steps| emitter(&self.filters.workshop, steps, &self.live));
        let is_new = sifting.branches != current.branches;
        code.iter().try_for_each(|code| code.prepare(&sample.columns, sample.rows, is_new))?;
        Ok((sifting != *current).then_some((sifting, code)))
    }
}
