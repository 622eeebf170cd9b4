//! Chooses the order of a loop's predicates, and whether each SIMD comparison narrows a mask or a selection vector.
//!
//! Only predicates that cannot fail are moved, and only past each other. So a guard stays ahead of what it guards, and
//! the same rows reach every expression that can fail.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_jit::{Columns, Emitter};
use tailrace_kernels::{CHUNK_ROWS, Mask, Selection, Simd};
use tailrace_plan::job::{Loop, Metrics, Slot, Step};

use crate::adaptive::{Cache, CompileContext, Tunable, Tuned, percent};
use crate::batch::Batch;
use crate::comparisons::Comparisons;

const SAMPLE_CHUNKS: usize = 4;
/// More comparisons than this stay in their written order, since ordering them takes quadratic time.
const MAX_PROFILED_COMPARISONS: usize = 256;
/// The share of the current cost that another order must save to replace it.
const MIN_GAIN: f64 = 0.15;
/// A SIMD comparison costs the bytes that it reads. Fetching one value by itself costs as much as this many bytes.
const FETCH_COST: f64 = 100.0;
const TEXT_COST: f64 = 60.0;
/// A compiled filter costs the nodes of its expression. A mispredicted branch costs as much as this many nodes.
const MISS_COST: f64 = 40.0;

/// The order in which a loop's predicates are applied.
#[derive(Clone, PartialEq)]
pub struct FilterOrder {
    /// The indexes of the SIMD comparisons, in the order that they are applied.
    pub tests: Vec<usize>,
    /// How many comparisons narrow a mask of all rows. The later ones narrow a list of the rows that are left.
    pub masked: usize,
    /// Whether enough rows pass for it to pay to prefetch the loop's whole columns.
    pub prefetches: bool,
    /// For each run of compiled filters, its branches in order, each with the filters that it tests together.
    branches: Vec<Vec<Vec<usize>>>,
}

impl FilterOrder {
    /// Binds a loop's comparisons to a batch, in this order.
    pub fn bind(&self, tests: &[Expr], batch: &Batch, simd: Simd) -> Result<Comparisons> {
        Comparisons::bind(tests, &self.tests, self.masked, batch, simd)
    }
}

/// A loop's predicates, and the instrumented code that measures their selectivity.
pub struct Filters {
    /// The loop as it was planned.
    pub body: Loop,
    /// What the loop is compiled with.
    pub compile_context: CompileContext,
    /// The runs of steps that are filters and may be reordered, each with a loop that emits all their conditions.
    runs: Vec<(Range<usize>, OnceLock<Emitter>)>,
}

/// For each of some predicates, a bitmap of the sample's rows that pass it.
struct Outcomes {
    passed: Vec<Vec<u64>>,
    rows: usize,
}

impl Outcomes {
    /// Returns the share of rows that pass all the given predicates.
    fn share<'a>(&self, predicates: impl IntoIterator<Item = &'a usize>) -> f64 {
        let mut all = predicates.into_iter().map(|at| &self.passed[*at]);
        let Some(mut words) = all.next().cloned() else { return 1.0 };
        all.for_each(|other| words.iter_mut().zip(other).for_each(|(word, other)| *word &= other));
        f64::from(words.iter().map(|word| word.count_ones()).sum::<u32>()) / self.rows.max(1) as f64
    }

    /// Orders the predicates greedily: the next is the one that drops the most remaining rows for its cost.
    fn order(&self, costs: &[f64]) -> Vec<usize> {
        let mut order = vec![];
        let mut rest = Vec::from_iter(0..costs.len());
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

/// Returns up to `count` chunks, spread evenly over a batch of `rows` rows.
pub fn spread_chunks(rows: usize, count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = CHUNK_ROWS * rows.div_ceil(CHUNK_ROWS).div_ceil(count).max(1);
    (0..rows).step_by(step).map(move |start| start..rows.min(start + CHUNK_ROWS))
}

impl Filters {
    /// Finds the runs of a loop's filters that may be reordered.
    pub fn new(body: &Loop, compile_context: &CompileContext) -> Filters {
        const MAX_IN_A_RUN: usize = 32;
        // Profiling a run compiles all the steps before it, so only the first few are profiled.
        const MAX_RUNS: usize = 8;
        let is_free = |step: &Step| matches!(step, Step::Filter(condition) if !condition.can_fail());
        let mut runs = vec![];
        let mut start = 0;
        for run in body.steps.chunk_by(|a, b| is_free(a) && is_free(b)).flat_map(|run| run.chunks(MAX_IN_A_RUN)) {
            runs.extend((run.len() > 1).then(|| (start..start + run.len(), OnceLock::new())));
            start += run.len();
        }
        runs.truncate(MAX_RUNS);
        Filters { body: body.clone(), compile_context: compile_context.clone(), runs }
    }

    /// Returns the order in which the predicates were written.
    pub fn generic(&self) -> FilterOrder {
        let branches = self.runs.iter().map(|(run, _)| (0..run.len()).map(|at| vec![at]).collect()).collect();
        FilterOrder {
            tests: (0..self.body.tests.len()).collect(),
            masked: self.body.tests.len(),
            prefetches: true,
            branches,
        }
    }

    /// Returns true if there is more than one order to choose from.
    pub fn has_choices(&self) -> bool {
        self.body.tests.len() > 1 || !self.runs.is_empty()
    }

    fn conditions(&self, run: &Range<usize>) -> Vec<Expr> {
        self.body.steps[run.clone()].iter().flat_map(Step::exprs).cloned().collect()
    }

    /// Returns the loop's steps with their filters in the given order.
    pub fn steps(&self, filter_order: &FilterOrder) -> Vec<Step> {
        let mut steps = self.body.steps.clone();
        for ((run, _), branches) in self.runs.iter().zip(&filter_order.branches).rev() {
            let conditions = self.conditions(run);
            let branch = |branch: &Vec<usize>| {
                Step::Filter(Expr::connect(Op::And, branch.iter().map(|at| conditions[*at].clone())))
            };
            steps.splice(run.clone(), branches.iter().map(branch));
        }
        steps
    }

    /// Runs an instrumented loop on the rows of some chunks that pass the SIMD comparisons, until it has had `enough`
    /// rows. Returns the emitted columns, their length, and the number of the sample's rows that were scanned.
    pub fn probe(
        &self,
        probe: &Emitter,
        sample: &Batch,
        (mut chunks, enough): (impl Iterator<Item = Range<usize>>, usize),
    ) -> Result<(Columns, usize, usize)> {
        let tests = self.generic().bind(&self.body.tests, sample, self.compile_context.simd)?;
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

    /// Returns the best order for rows like the sample's. That is the current one, unless another is clearly better.
    pub fn profile(&self, sample: &Batch, current: &FilterOrder, metrics: &Metrics) -> Result<FilterOrder> {
        let mut filter_order = current.clone();
        if (1..=MAX_PROFILED_COMPARISONS).contains(&self.body.tests.len()) {
            self.profile_comparisons(sample, &mut filter_order, metrics)?;
        }
        let mut descriptions = vec![];
        for ((run, probe), branches) in self.runs.iter().zip(&mut filter_order.branches) {
            let conditions = self.conditions(run);
            let probe = probe.get_or_init(|| {
                Emitter::of_values(&self.compile_context.scope, &self.body.steps[..run.start], &conditions)
            });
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
            self.profile_branches(&conditions, &outcomes, branches);
            let names = self.compile_context.names();
            let show =
                |at: &usize| format!("{} ({} pass)", conditions[*at].show(&names), percent(outcomes.share([at])));
            descriptions
                .extend(branches.iter().map(|branch| branch.iter().map(show).collect::<Vec<_>>().join(" with ")));
        }
        if !descriptions.is_empty() {
            metrics.choose("filters", descriptions.join(", then "));
        }
        Ok(filter_order)
    }

    fn profile_comparisons(&self, sample: &Batch, filter_order: &mut FilterOrder, metrics: &Metrics) -> Result<()> {
        let tests = &self.body.tests;
        let chunks = spread_chunks(sample.rows, SAMPLE_CHUNKS);
        let bound = self.generic().bind(tests, sample, self.compile_context.simd)?;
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
        if cost(&order, masked) < (1.0 - MIN_GAIN) * cost(&filter_order.tests, filter_order.masked) {
            (filter_order.tests, filter_order.masked) = (order, masked);
        }
        filter_order.prefetches =
            outcomes.share(&filter_order.tests) > if filter_order.prefetches { 0.02 } else { 0.04 };
        self.compile_context.faults.reorder_comparisons(&mut filter_order.tests, &mut filter_order.masked);
        let names = self.compile_context.names();
        let show = |(done, at): (usize, &usize)| {
            let how = if done < filter_order.masked { "mask" } else { "selection vector" };
            format!("{} by {how} ({} pass)", tests[*at].show(&names), percent(outcomes.share([at])))
        };
        metrics.choose("tests", filter_order.tests.iter().enumerate().map(show).collect::<Vec<_>>().join(", then "));
        Ok(())
    }

    fn profile_branches(&self, conditions: &[Expr], outcomes: &Outcomes, branches: &mut Vec<Vec<usize>>) {
        const MIN_ROWS: usize = 256;
        let weight = |condition: &Expr| {
            let has_text = condition.any(&mut |part| matches!(part.ty, DataType::Utf8 | DataType::Binary));
            condition.size() as f64 * if has_text { 8.0 } else { 1.0 }
        };
        let weights: Vec<f64> = conditions.iter().map(weight).collect();
        let cost = |branches: &[Vec<usize>]| -> f64 {
            let each = |(done, branch): (usize, &Vec<usize>)| {
                let [before, after] = [done, done + 1].map(|count| outcomes.share(branches[..count].iter().flatten()));
                before * branch.iter().map(|at| weights[*at]).sum::<f64>() + MISS_COST * after.min(before - after)
            };
            branches.iter().enumerate().map(each).sum()
        };
        // A filter joins the branch before it if that saves more in mispredictions than it wastes in evaluation.
        let mut best: Vec<Vec<usize>> = vec![];
        for next in outcomes.order(&weights) {
            let apart = [&best[..], &[vec![next]]].concat();
            let mut joined = best;
            let is_first = joined.last_mut().map(|last| last.push(next)).is_none();
            best = if is_first || cost(&apart) <= cost(&joined) { apart } else { joined };
        }
        if outcomes.rows >= MIN_ROWS && cost(&best) < (1.0 - MIN_GAIN) * cost(branches) {
            *branches = best;
        }
        self.compile_context.faults.reorder_branches(branches);
    }
}

/// A loop that emits rows. Its variants differ in the order of their predicates.
pub struct EmitLoop {
    /// The loop's predicates.
    pub filters: Filters,
    live: Vec<Slot>,
    code: Cache<Vec<Step>, Option<Arc<Emitter>>>,
}

fn emitter(compile_context: &CompileContext, steps: &[Step], live: &[Slot]) -> Option<Arc<Emitter>> {
    (!steps.is_empty()).then(|| Emitter::new(&compile_context.scope, steps, live).into())
}

impl EmitLoop {
    /// Returns a loop that emits the `live` slots, starting in its generic variant.
    pub fn tuned(
        body: &Loop,
        live: &[Slot],
        compile_context: &CompileContext,
        metrics: &Arc<Metrics>,
    ) -> Arc<Tuned<EmitLoop>> {
        let filters = Filters::new(body, compile_context);
        let code = emitter(compile_context, &body.steps, live);
        let generic = (filters.generic(), code.clone());
        let has_choices = filters.has_choices() || code.is_some();
        let loops = EmitLoop { filters, live: live.to_vec(), code: Cache::with(body.steps.clone(), code) };
        Tuned::new(loops, generic, has_choices, compile_context, metrics)
    }
}

impl Tunable for EmitLoop {
    /// The order of the predicates, and the compiled loop unless there are only SIMD comparisons.
    type Variant = (FilterOrder, Option<Arc<Emitter>>);

    fn profile(
        &self,
        sample: &Batch,
        (current, _): &Self::Variant,
        metrics: &Metrics,
    ) -> Result<Option<Self::Variant>> {
        let filter_order = FilterOrder { prefetches: true, ..self.filters.profile(sample, current, metrics)? };
        let code = self
            .code
            .get(self.filters.steps(&filter_order), |steps| emitter(&self.filters.compile_context, steps, &self.live));
        let is_new = filter_order.branches != current.branches;
        code.iter().try_for_each(|code| code.prepare(&sample.columns, sample.rows, is_new))?;
        Ok((filter_order != *current).then_some((filter_order, code)))
    }
}
