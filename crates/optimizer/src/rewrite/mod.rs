//! Rewrites the plans of a job, from the result down: filters move towards the tables, and joins are ordered by
//! estimates.
//!
//! Three things never change.
//! - A condition that can fail stays where it is, so that whatever guards it still does.
//! - No filter passes a window, or another operator that judges lateness.
//! - Nothing that a checkpoint depends on is chosen by an estimate, since files may have grown by the next run.

mod constants;
mod inner_joins;
mod interval_joins;
mod keyless;
mod outer_joins;
mod sharing;

use std::collections::{BTreeSet, HashSet};

use tailrace_common::Result;
use tailrace_expr::{Expr, Op};
use tailrace_plan::job::{Job, SharedJob};
use tailrace_plan::join::{Join, JoinKind, TimeBound};
use tailrace_plan::node::{Aggregate, Node, Plan};
use tailrace_plan::over::Trigger;
use tailrace_plan::settings::Settings;

use self::sharing::Sharing;
use crate::predicates::{self, is_movable};

/// How a job will be run.
#[derive(Clone, Copy)]
pub struct JobTarget<'a> {
    /// Whether it takes checkpoints, from which a later run of the same query must be able to carry on.
    pub is_durable: bool,
    /// The memory that it may use.
    pub memory_bytes: u64,
    /// What computes constants. Operators exist only as compiled code, so the optimiser cannot.
    pub evaluate: constants::Evaluate<'a>,
}

/// Optimises queries that run together, and plans their job. Output `i` is the result of `plans[i]`.
pub fn plan_job(plans: &[Plan], settings: &Settings, target: JobTarget) -> Result<Job> {
    // The state of a statement that the first release stored fits only the plan that it had then.
    if settings.is_legacy() {
        return Job::new(plans, settings);
    }
    let mut plans = Vec::from_iter(plans.iter().map(|plan| outer_joins::make_inner(plan.clone(), BTreeSet::new())));
    let is_outside = |plan: &Plan| matches!(&plan.node, Node::Scan(table, _) if table.source.is_outside());
    for plan in plans.iter_mut().filter(|plan| plan.any(&is_outside)) {
        constants::fold(plan, target.evaluate);
    }
    let mut optimizer = Optimizer {
        settings,
        sharing: Sharing::new(&plans),
        memory_bytes: target.memory_bytes as f64,
        is_durable: target.is_durable,
    };
    let is_fixed = target.is_durable || plans.iter().any(|plan| plan.any(&Plan::is_unbounded));
    let rewrite = |plan: Plan| {
        let demand =
            Demand { columns: all_columns(&plan), keeps_order: true, numbers_rows: false, keeps_inputs: is_fixed };
        optimizer.rewrite(plan, vec![], demand)
    };
    let mut plans = plans.into_iter().map(rewrite).collect::<Result<Vec<_>>>()?;
    if !target.is_durable {
        plans.iter_mut().for_each(|plan| optimizer.reduce_interval_joins(plan));
    }
    let mut job = Job::new(&plans, settings)?;
    for (result, plan) in optimizer.sharing.into_results() {
        job.shared.push(SharedJob { job: Job::new(&[plan], settings)?, result, metrics: Default::default() });
    }
    Ok(job)
}

struct Optimizer<'a> {
    settings: &'a Settings,
    sharing: Sharing,
    memory_bytes: f64,
    is_durable: bool,
}

/// What the reader of a plan's rows asks of them.
#[derive(Clone)]
struct Demand {
    /// The columns that it reads. The others may be NULL.
    columns: BTreeSet<usize>,
    /// Whether the order of the rows shows in the result.
    keeps_order: bool,
    /// Whether an operator above takes the rows by their sequence numbers. A group has that of its first row.
    numbers_rows: bool,
    /// Whether the job must go on streaming the same tables through the same operators, as a checkpoint needs.
    keeps_inputs: bool,
}

impl Demand {
    /// The same demand, but for the columns that some expressions read.
    fn of<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Demand {
        Demand { columns: exprs.into_iter().flat_map(Expr::columns).collect(), ..*self }
    }

    /// Adds the columns that some expressions read.
    fn and<'a>(mut self, exprs: impl IntoIterator<Item = &'a Expr>) -> Demand {
        self.columns.extend(exprs.into_iter().flat_map(Expr::columns));
        self
    }

    /// Splits it between the two sides of a join, whose first has `width` columns.
    fn split(mut self, width: usize) -> [Demand; 2] {
        let right = self.columns.split_off(&width).iter().map(|column| column - width).collect();
        let right = Demand { columns: right, ..self };
        [self, right]
    }

    /// A build side is a job of its own, which runs to its end first and has no checkpoints.
    fn of_build_side(self) -> Demand {
        Demand { numbers_rows: false, keeps_inputs: false, ..self }
    }
}

fn all_columns(plan: &Plan) -> BTreeSet<usize> {
    (0..plan.columns.len()).collect()
}

/// Returns the rows of `plan` that meet some terms.
fn filter(mut plan: Plan, mut terms: Vec<Expr>) -> Plan {
    if terms.is_empty() {
        return plan;
    }
    let columns = plan.columns.clone();
    if let Node::Filter(condition) = plan.node {
        terms.splice(0..0, condition.conjuncts());
        plan = plan.inputs.remove(0);
    }
    let mut seen = HashSet::new();
    terms.retain(|term| term.is_volatile() || seen.insert(term.clone()));
    Plan::new(Node::Filter(Expr::connect(Op::And, terms)), vec![plan], columns)
}

/// Returns an expression over a projection's results as one over its input, if it may be computed there for every row.
fn through(expr: &Expr, values: &[Expr]) -> Option<Expr> {
    /// A chain of projections could otherwise double the size of an expression at each step.
    const MOST_NODES: usize = 256;
    let columns = expr.columns();
    let added = columns.iter().map(|column| Some(values.get(*column)?.size() - 1)).sum::<Option<usize>>()?;
    (added == 0 || added + expr.size() <= MOST_NODES)
        .then(|| expr.substitute(&|column, _| values[column].clone()))
        .filter(is_movable)
}

/// Takes the terms for which `below` gives a form that can be tested further down, and returns those forms.
fn take_terms(terms: &mut Vec<Expr>, below: impl Fn(&Expr) -> Option<Expr>) -> Vec<Expr> {
    let mut taken = vec![];
    terms.retain(|term| below(term).map(|moved| taken.extend(predicates::terms(moved))).is_none());
    taken
}

/// Takes the terms that read only the columns in a range, renumbered from its start.
fn take_side(terms: &mut Vec<Expr>, side: std::ops::Range<usize>) -> Vec<Expr> {
    take_terms(terms, |term| {
        term.columns().iter().all(|column| side.contains(column)).then(|| term.renumber(|column| column - side.start))
    })
}

/// Returns true if a term has one answer for all the rows of a group, given that it reads only the group's keys. Two
/// floats or intervals can be one key and still be told apart.
fn is_alike_in_group(term: &Expr) -> bool {
    let is_ambiguous = |part: &Expr| part.ty.is_floating() || part.ty == tailrace_common::types::INTERVAL;
    !term.columns().is_empty() && !term.any(&mut |part| part.as_column().is_some() && is_ambiguous(part))
}

/// Returns true if an aggregate has no windows, and forgets no key.
fn is_plain(aggregate: &Aggregate) -> bool {
    aggregate.windows.is_none() && aggregate.ttl.is_none()
}

impl Optimizer<'_> {
    /// Returns a plan of the rows of `plan` that meet `terms`, which must all be movable.
    fn rewrite(&mut self, mut plan: Plan, mut terms: Vec<Expr>, demand: Demand) -> Result<Plan> {
        if inner_joins::is_inner_join(&plan) {
            return self.inner_joins(plan, terms, demand);
        }
        if terms.is_empty() && !demand.keeps_inputs && !demand.numbers_rows && self.sharing.is_repeated(&plan) {
            return self.share_aggregate(plan);
        }
        let demand = demand.and(&terms);
        let width = plan.inputs.first().map_or(0, |input| input.columns.len());
        let (pushed, demand) = match &plan.node {
            Node::Filter(condition) => {
                let (movable, fixed): (Vec<_>, Vec<_>) =
                    predicates::terms(condition.clone()).into_iter().partition(movable_over(&plan.inputs[0]));
                let input = self.rewrite(plan.inputs.remove(0), [movable, terms].concat(), demand.and(&fixed))?;
                return Ok(Plan { columns: plan.columns, ..filter(input, fixed) });
            }
            Node::HashJoin { .. } => return self.hash_join(plan, terms, demand),
            Node::Join(join) if join.time_bound == TimeBound::Unbounded(None) && join.times.is_none() => {
                let join = join.clone();
                return self.symmetric_join(plan, &join, terms, demand);
            }
            Node::Project(exprs) => {
                let pushed = take_terms(&mut terms, |term| through(term, exprs));
                (pushed, demand.of(demand.columns.iter().map(|column| &exprs[*column])))
            }
            Node::Union => (std::mem::take(&mut terms), demand),
            Node::Aggregate(aggregate) => {
                let below = |term: &Expr| through(term, &aggregate.keys).filter(|_| is_alike_in_group(term));
                let pushed = if is_plain(aggregate) { take_terms(&mut terms, below) } else { vec![] };
                let arguments = aggregate.accumulators.iter().flat_map(|accumulator| &accumulator.args);
                let time = aggregate.sessions.iter().map(|(time, _)| time);
                // An accumulator that needs an order takes it from a sequence number below.
                (
                    pushed,
                    Demand {
                        keeps_order: demand.numbers_rows,
                        ..demand.of(aggregate.keys.iter().chain(arguments).chain(time))
                    },
                )
            }
            Node::Sort(sort) => {
                let pushed = if sort.offset == 0 && sort.limit.is_none() { std::mem::take(&mut terms) } else { vec![] };
                (pushed, Demand { keeps_order: true, ..demand.and(sort.keys.iter().map(|key| &key.value)) })
            }
            Node::Unnest { list, .. } => {
                let [input, _] = demand.split(width);
                (take_side(&mut terms, 0..width), input.and([list]))
            }
            node => {
                let mut pushed = vec![];
                if let Node::Over(over) = node
                    && over.trigger == Trigger::End
                    && !over.timed
                    && over.ttl.is_none()
                {
                    let is_key = |column: usize| over.keys.iter().any(|key| key.as_column() == Some(column));
                    let is_about_keys = |term: &Expr| is_alike_in_group(term) && term.columns().into_iter().all(is_key);
                    pushed = take_terms(&mut terms, |term| is_about_keys(term).then(|| term.clone()));
                }
                let widest = plan.inputs.iter().map(|input| input.columns.len()).max().unwrap_or(0);
                (pushed, Demand { columns: (0..widest).collect(), keeps_order: true, numbers_rows: true, ..demand })
            }
        };
        let rewrite = |input: Plan| {
            let [demand, _] = demand.clone().split(input.columns.len());
            self.rewrite(input, pushed.clone(), demand)
        };
        plan.inputs = plan.inputs.into_iter().map(rewrite).collect::<Result<_>>()?;
        // A checkpoint holds the state of the operators as they were written.
        Ok(filter(if self.is_durable { plan } else { keyless::in_two_levels(plan)? }, terms))
    }

    /// Rewrites a hash join whose sides stay as they are: an outer one, or one with no key or with a key that can fail.
    fn hash_join(&mut self, mut plan: Plan, mut terms: Vec<Expr>, demand: Demand) -> Result<Plan> {
        let Node::HashJoin { keys, outer } = &plan.node else { return Ok(filter(plan, terms)) };
        let (build, probe) = (plan.inputs.remove(1), plan.inputs.remove(0));
        let width = probe.columns.len();
        let probe_terms = take_side(&mut terms, 0..width);
        let build_terms = if outer.is_none() { take_side(&mut terms, width..plan.columns.len()) } else { vec![] };
        let [of_probe, of_build] = demand.and(outer).split(width);
        let of_probe = of_probe.and(keys.iter().map(|(key, _)| key));
        let of_build = of_build.and(keys.iter().map(|(_, key)| key)).of_build_side();

        let mut probe = self.rewrite(probe, probe_terms, of_probe.clone())?;
        let mut build = filter(build, build_terms);
        self.reduce_groups(&mut probe, &of_probe, &mut build, keys.clone())?;
        plan.inputs = vec![probe, self.rewrite(build, vec![], of_build)?];
        Ok(filter(plan, terms))
    }

    /// Rewrites a join that keeps the rows of both sides, with no bound in time.
    fn symmetric_join(&mut self, mut plan: Plan, join: &Join, mut terms: Vec<Expr>, demand: Demand) -> Result<Plan> {
        let (mut right, left) = (plan.inputs.remove(1), plan.inputs.remove(0));
        let width = left.columns.len();
        // A side that the join pads with NULLs must be filtered after it.
        let left_terms = if join.kind.keeps(1) { vec![] } else { take_side(&mut terms, 0..width) };
        let right_terms = if join.kind.keeps(0) { vec![] } else { take_side(&mut terms, width..plan.columns.len()) };
        let [of_left, of_right] = demand.and(&join.rest).split(width);
        let (of_left, of_right) = (of_left.and(&join.keys[0]), of_right.and(&join.keys[1]));

        let mut left = self.rewrite(left, left_terms, of_left.clone())?;
        if matches!(join.kind, JoinKind::Left | JoinKind::Semi | JoinKind::Anti) {
            let keys = join.keys[0].iter().cloned().zip(join.keys[1].iter().cloned()).collect();
            self.reduce_rows(&mut left, &of_left, &mut right, keys)?;
        }
        plan.inputs = vec![left, self.rewrite(right, right_terms, of_right)?];
        Ok(filter(plan, terms))
    }

    /// Returns true if so many rows, of so many bytes each, take only a small part of the job's memory.
    fn fits(&self, rows: f64, row_bytes: f64) -> bool {
        const INDEX_BYTES_PER_ROW: f64 = 16.0;
        rows * (row_bytes + INDEX_BYTES_PER_ROW) * 8.0 <= self.memory_bytes
    }
}

/// Returns a test of whether a condition on the rows of `plan` may move, given the columns of that which can fail.
fn movable_over(plan: &Plan) -> impl Fn(&Expr) -> bool + use<> {
    let fallible = plan.fallible_columns();
    move |term| is_movable(term) && !term.columns().iter().any(|column| fallible.contains(column))
}

/// Returns true if a plan may run as a job of its own, before the rest: it has no event time, and its tables end, have
/// a known size and can be read twice.
fn is_batch(plan: &Plan) -> bool {
    !plan.any(&|plan| match &plan.node {
        Node::Scan(table, watermark) => {
            let source = &table.source;
            let is_live = source.is_unbounded() || source.is_pipe() || !source.is_repeatable();
            watermark.is_some() || is_live || source.size_bytes().is_none()
        }
        Node::Window(..) | Node::Sessions(_) | Node::Counts(..) => true,
        Node::Aggregate(aggregate) => !is_plain(aggregate),
        _ => plan.lag.is_some(),
    })
}
