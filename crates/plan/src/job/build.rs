//! From logical plans to a job.
//!
//! A plan becomes *flows*: pipelines that are still open at their end, one for each branch of a
//! `UNION ALL`. Each operator adds to the flows of its input, and an aggregate closes them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};

use super::slots::{Definition, Slots};
use super::stages::{Action, before_loop, fuse, last_loop};
use super::*;
use crate::node::{Aggregate, Node, Plan, Sort};
use crate::source::Watermark;
use crate::window::{END, TIME};
use crate::{Error, Result};

impl Job {
    /// Plans queries that run together. Output `i` is the result of `plans[i]`.
    pub fn new(plans: &[Plan]) -> Result<Job> {
        let mut builder = Builder::default();
        let outputs =
            plans.iter().enumerate().map(|(index, plan)| builder.output(index, plan)).collect::<Result<_>>()?;
        builder.finish(outputs)
    }
}

#[derive(Default)]
struct Builder {
    slots: Slots,
    inputs: Vec<InputDraft>,
    lookups: Vec<LookupDraft>,
    aggregations: Vec<Aggregation>,
    closed: Vec<(Flow, Target)>,
    /// The inputs that the current statement reads already.
    taken: HashSet<usize>,
}

struct InputDraft {
    origin: Origin,
    watermark: Option<Watermark>,
    /// The flow that computes the event time, and the time's slot.
    clock: Option<(Flow, Slot)>,
}

struct LookupDraft {
    plan: Plan,
    keys: Vec<Expr>,
    used: BTreeMap<usize, Slot>,
}

#[derive(Clone, Copy)]
enum Head {
    Input(usize),
    Aggregation(usize),
}

#[derive(Clone)]
struct Flow {
    head: Head,
    actions: Vec<Action>,
    /// The slots that its actions have filled.
    ready: HashSet<Slot>,
    /// The slot of each column of the plan so far.
    columns: Vec<Slot>,
    progress: Progress,
    window: Option<(Timing, [Slot; 3])>,
}

impl Flow {
    fn new(head: Head, columns: Vec<Slot>) -> Flow {
        Flow { head, actions: vec![], ready: HashSet::new(), columns, progress: Progress::None, window: None }
    }

    /// An expression over the plan's columns, as one over slots.
    fn bind(&self, expr: &Expr) -> Expr {
        expr.renumber(|column| self.columns[column])
    }

    /// Repeats each row for each of its windows, unless that is done.
    fn expand(&mut self) {
        if let Some((timing, bounds)) = self.window.as_mut().filter(|(timing, _)| !timing.assigned) {
            self.actions.push(Action::Vector(Work::Expand(*timing, *bounds)));
            (timing.time, timing.assigned) = (bounds[TIME], true);
        }
    }
}

impl Builder {
    fn output(&mut self, index: usize, plan: &Plan) -> Result<Output> {
        self.taken.clear();
        let (sort, rows) = match &plan.node {
            Node::Sort(sort) => (sort.clone(), &plan.inputs[0]),
            _ => (Sort::default(), plan),
        };
        let updates = rows.updates();
        let mut in_input_order = true;
        for mut flow in self.flows(rows)? {
            flow.expand();
            let mut columns = flow.columns.clone();
            columns.extend(sort.keys.iter().map(|key| self.slots.define(&flow.bind(&key.value))));
            let closing = match flow.head {
                Head::Aggregation(head) => Some(self.aggregations[head].closing),
                Head::Input(_) => None,
            };
            in_input_order &= closing.is_none();
            match closing {
                Some(Closing::Updates(op)) => columns.insert(0, op),
                _ if updates => columns.insert(0, self.slots.define(&Expr::literal("+"))),
                _ => {}
            }
            columns.iter().for_each(|slot| self.fill(&mut flow, *slot));
            let end = if let Some(Closing::Windows(_, bounds)) = closing { Some(bounds[END]) } else { None };
            self.closed.push((flow, Target::Output { index, columns, end }));
        }
        let op = updates.then(|| Arc::new(Field::new("op", DataType::Utf8, true)));
        let position = |(at, key): (usize, SortKey)| SortKey { value: Expr::column(at, key.value.ty), ..key };
        Ok(Output {
            fields: op.into_iter().chain(plan.fields().iter().cloned()).collect(),
            updates,
            endless: plan.is_endless(),
            in_input_order,
            order: (plan.columns.len()..).zip(sort.keys).map(position).collect(),
            offset: sort.offset,
            limit: sort.limit,
        })
    }

    fn flows(&mut self, plan: &Plan) -> Result<Vec<Flow>> {
        let mut flows = match &plan.node {
            Node::Scan(table, watermark) => return Ok(vec![self.scan(plan, table, watermark)?]),
            Node::Sort(_) if plan.is_endless() => {
                return Err(Error::unsupported("OFFSET in a subquery that never ends"));
            }
            Node::Sort(_) => {
                let origin = Origin::Job(Box::new(Job::new(std::slice::from_ref(plan))?));
                self.inputs.push(InputDraft { origin, watermark: None, clock: None });
                return Ok(vec![self.read(plan, self.inputs.len() - 1)]);
            }
            Node::Union => {
                let branches = plan.inputs.iter().map(|input| self.flows(input));
                return Ok(branches.collect::<Result<Vec<_>>>()?.concat());
            }
            Node::Aggregate(aggregate) => return Ok(vec![self.aggregate(plan, aggregate)?]),
            _ => self.flows(&plan.inputs[0])?,
        };
        let added = plan.columns.get(plan.inputs[0].columns.len()..).unwrap_or_default();
        if let Node::Lookup { keys, .. } = &plan.node {
            let keys = keys.iter().map(|(_, key)| key.clone()).collect();
            self.lookups.push(LookupDraft { plan: plan.inputs[1].clone(), keys, used: BTreeMap::new() });
        }
        for flow in &mut flows {
            match &plan.node {
                Node::Project(exprs) => {
                    flow.columns = exprs.iter().map(|expr| self.slots.define(&flow.bind(expr))).collect()
                }
                Node::Filter(condition) => flow.bind(condition).conjuncts().iter().for_each(|c| self.filter(flow, c)),
                Node::Unnest { list, outer } => {
                    let (list, element) =
                        (self.computed(flow, list), self.slots.add(Definition::Given, added[0].clone()));
                    flow.actions.push(Action::Vector(Work::Unnest { list, element, outer: *outer }));
                    flow.columns.push(element);
                }
                Node::Lookup { keys, outer } => self.probe(flow, added, keys, outer.as_ref())?,
                Node::Window(time, windows) => {
                    flow.expand();
                    let time = self.computed(flow, time);
                    let progress = std::mem::replace(&mut flow.progress, Progress::None);
                    let timing = Timing { time, windows: *windows, assigned: false, progress };
                    let bounds = [0, 1, 2].map(|which| self.slots.add(Definition::Bound, added[which].clone()));
                    if let Some((_, earlier)) = flow.window.replace((timing, bounds)) {
                        flow.ready.extend(earlier);
                    }
                    flow.actions.push(Action::Vector(Work::Admit(timing)));
                    flow.columns.extend(bounds);
                }
                Node::Scan(..) | Node::Sort(_) | Node::Union | Node::Aggregate(_) => unreachable!("returned above"),
            }
        }
        Ok(flows)
    }

    /// Statements share a read of a table. Within one, only a table that cannot be read twice is
    /// shared, so that the branches of a `UNION ALL` come one after the other.
    fn scan(&mut self, plan: &Plan, table: &Arc<Table>, watermark: &Option<Watermark>) -> Result<Flow> {
        let repeatable = table.source.is_repeatable();
        let same =
            |input: &InputDraft| matches!(&input.origin, Origin::Table(t) if Arc::ptr_eq(&t.source, &table.source));
        let shared = self.inputs.iter().enumerate().position(|(index, input)| {
            let agrees = watermark.is_none() || input.watermark.is_none() || input.watermark == *watermark;
            same(input) && agrees && !(repeatable && self.taken.contains(&index))
        });
        if shared.is_none() && !repeatable && self.inputs.iter().any(same) {
            return Err(Error::unsupported(format!("reading {} with two watermarks", table.name)));
        }
        let index = shared.unwrap_or_else(|| {
            self.inputs.push(InputDraft { origin: Origin::Table(table.clone()), watermark: None, clock: None });
            self.inputs.len() - 1
        });
        self.taken.insert(index);
        let mut flow = self.read(plan, index);
        if table.policy.rejects.is_some() && !table.source.is_text() {
            flow.columns.clone().into_iter().for_each(|slot| self.fill(&mut flow, slot));
        }
        if let Some(watermark) = watermark {
            let mut clock = flow.clone();
            let time = self.computed(&mut clock, &watermark.time);
            (flow.ready, flow.progress) = (clock.ready.clone(), Progress::Clock);
            (self.inputs[index].watermark, self.inputs[index].clock) = (Some(watermark.clone()), Some((clock, time)));
        }
        Ok(flow)
    }

    fn read(&mut self, plan: &Plan, input: usize) -> Flow {
        let slot =
            |(column, field): (usize, &Column)| self.slots.add(Definition::Input { input, column }, field.clone());
        Flow::new(Head::Input(input), plan.columns.iter().enumerate().map(slot).collect())
    }

    /// A condition that cannot fail goes as early as its slots allow, but never before lateness is judged.
    fn filter(&mut self, flow: &mut Flow, condition: &Expr) {
        let condition = self.compiled(flow, condition);
        let reads = condition.columns();
        let holds_back = |action: &Action| match action {
            Action::Compiled(Step::Filter(_)) => false,
            Action::Compiled(Step::Compute(slot, _)) | Action::Vector(Work::Call(slot, _)) => reads.contains(slot),
            Action::Compiled(Step::Probe { lookup, .. }) => {
                self.lookups[*lookup].used.values().any(|s| reads.contains(s))
            }
            Action::Vector(_) => true,
        };
        let earliest = flow.actions.iter().rposition(holds_back).map_or(0, |position| position + 1);
        let filters = flow.actions[earliest..].iter().take_while(|a| matches!(a, Action::Compiled(Step::Filter(_))));
        let position = if condition.can_fail() { flow.actions.len() } else { earliest + filters.count() };
        flow.actions.insert(position, Action::Compiled(Step::Filter(condition)));
    }

    fn probe(
        &mut self,
        flow: &mut Flow,
        payload: &[Column],
        keys: &[(Expr, Expr)],
        outer: Option<&Expr>,
    ) -> Result<()> {
        let lookup = self.lookups.len() - 1;
        let keys = keys.iter().map(|(key, _)| self.compiled(flow, &flow.bind(key))).collect();
        let width = flow.columns.len();
        for (column, field) in payload.iter().enumerate() {
            flow.columns.push(self.slots.add(Definition::Payload { lookup, column }, field.clone()));
        }
        let is_call = |expr: &Expr| matches!(expr.kind, crate::expr::Kind::Call(_));
        if outer.is_some_and(|rest| rest.any(&mut |expr| is_call(expr) && expr.columns().iter().any(|c| *c >= width))) {
            return Err(Error::unsupported("an outer join's condition that applies a function to the looked-up side")
                .hint("compute the function in a subquery over that table")
                .near("on"));
        }
        let outer = outer.map(|rest| self.compiled(flow, &flow.bind(rest)));
        flow.actions.push(Action::Compiled(Step::Probe { lookup, keys, outer }));
        Ok(())
    }

    fn aggregate(&mut self, plan: &Plan, aggregate: &Aggregate) -> Result<Flow> {
        let flows = self.flows(&plan.inputs[0])?;
        let index = self.aggregations.len();
        for mut flow in flows {
            let mut compile = |exprs: &[Expr]| -> Vec<Expr> {
                let bound: Vec<Expr> = exprs.iter().map(|expr| flow.bind(expr)).collect();
                bound.iter().map(|expr| self.compiled(&mut flow, expr)).collect()
            };
            let keys = compile(&aggregate.keys);
            let cells =
                aggregate.cells.iter().map(|cell| Cell { fold: cell.fold, args: compile(&cell.args) }).collect();
            if aggregate.windows.is_none() {
                flow.expand();
            }
            let timing = aggregate.windows.and(flow.window).map(|(timing, _)| timing);
            let body = last_loop(&mut flow.actions);
            self.closed.push((flow, Target::Panes(Box::new(Grouping { index, body, keys, cells, timing }))));
        }
        let columns: Vec<Slot> =
            plan.columns.iter().map(|column| self.slots.add(Definition::Given, column.clone())).collect();
        let (keys, rest) = columns.split_at(aggregate.keys.len());
        let (cells, bounds) = rest.split_at(aggregate.cells.len());
        let mut flow = Flow::new(Head::Aggregation(index), columns.clone());
        let closing = match (aggregate.windows, <[Slot; 3]>::try_from(bounds)) {
            (Some(windows), Ok(bounds)) => {
                let timing = Timing { time: bounds[TIME], windows, assigned: true, progress: Progress::Behind(0) };
                flow.window = Some((timing, bounds));
                flow.progress = aggregate.lag.map_or(Progress::None, Progress::Behind);
                Closing::Windows(windows, bounds)
            }
            _ if plan.is_endless() => {
                Closing::Updates(self.slots.add(Definition::Given, Column { name: "op".into(), ty: DataType::Utf8 }))
            }
            _ => Closing::AtEnd,
        };
        let cells = aggregate.cells.iter().cloned().zip(cells.iter().copied()).collect();
        self.aggregations.push(Aggregation { keys: keys.to_vec(), cells, closing, pipeline: Pipeline::default() });
        Ok(flow)
    }

    /// Puts an expression over the plan's columns in a slot, now.
    fn computed(&mut self, flow: &mut Flow, expr: &Expr) -> Slot {
        let slot = self.slots.define(&flow.bind(expr));
        self.fill(flow, slot);
        slot
    }

    /// An expression over slots with its calls taken out, and all that it reads filled.
    fn compiled(&mut self, flow: &mut Flow, expr: &Expr) -> Expr {
        let compiled = self.slots.hoist(expr, None);
        compiled.columns().into_iter().for_each(|slot| self.fill(flow, slot));
        compiled
    }

    fn fill(&mut self, flow: &mut Flow, slot: Slot) {
        if !flow.ready.insert(slot) {
            return;
        }
        match self.slots.definitions[slot].clone() {
            Definition::Input { .. } | Definition::Given => {}
            Definition::Payload { lookup, column } => _ = self.lookups[lookup].used.insert(column, slot),
            Definition::Bound => flow.expand(),
            Definition::Compute(expr) => {
                expr.columns().into_iter().for_each(|slot| self.fill(flow, slot));
                flow.actions.push(Action::Compiled(Step::Compute(slot, expr)));
            }
            Definition::Call(call) => {
                call.guard.into_iter().chain(call.args.iter().flat_map(Expr::columns)).for_each(|s| self.fill(flow, s));
                flow.actions.push(Action::Vector(Work::Call(slot, call)));
            }
        }
    }

    fn finish(mut self, outputs: Vec<Output>) -> Result<Job> {
        let payloads: Vec<Vec<Slot>> =
            self.lookups.iter().map(|lookup| lookup.used.values().copied().collect()).collect();
        let mut readers: Vec<(Vec<Pipeline>, BTreeSet<Slot>)> =
            self.inputs.iter().map(|_| Default::default()).collect();
        for (flow, target) in self.closed {
            let mut live = BTreeSet::new();
            match &target {
                Target::Output { columns, end, .. } => live.extend(columns.iter().chain(end)),
                Target::Panes(grouping) => {
                    let args = grouping.cells.iter().flat_map(|cell| &cell.args);
                    live.extend(grouping.keys.iter().chain(args).flat_map(Expr::columns));
                    before_loop(&grouping.body, &mut live, &payloads);
                    live.extend(grouping.timing.map(|timing| timing.time));
                }
                Target::Unset => {}
            }
            let stages = fuse(flow.actions, &mut live, &payloads);
            let pipeline = Pipeline { needs: live.iter().copied().collect(), stages, target };
            match flow.head {
                Head::Aggregation(index) => self.aggregations[index].pipeline = pipeline,
                Head::Input(index) => {
                    let is_column = |slot: &&Slot| matches!(self.slots.definitions[**slot], Definition::Input { .. });
                    readers[index].0.push(pipeline);
                    readers[index].1.extend(live.iter().chain(flow.ready.iter().filter(is_column)));
                }
            }
        }
        let input = |(draft, (pipelines, mut live)): (InputDraft, (Vec<Pipeline>, BTreeSet<Slot>))| {
            let clock = draft.clock.zip(draft.watermark).map(|((flow, time), watermark)| {
                live.insert(time);
                Clock { stages: fuse(flow.actions, &mut live, &payloads), time, delay: watermark.delay }
            });
            let column = |slot: Slot| match self.slots.definitions[slot] {
                Definition::Input { column, .. } => Some((column, slot)),
                _ => None,
            };
            Input { origin: draft.origin, columns: live.into_iter().filter_map(column).collect(), clock, pipelines }
        };
        let inputs = self.inputs.into_iter().zip(readers).map(input).collect();
        let lookup = |(draft, payload): (LookupDraft, Vec<Slot>)| {
            let names: Vec<String> = draft.plan.columns.iter().map(|column| column.name.clone()).collect();
            let mut columns: Vec<_> = draft.keys.iter().map(|key| (key.show(&names), key.clone())).collect();
            columns.extend(draft.plan.named(draft.used.into_keys()));
            Ok(Lookup { job: Job::new(&[draft.plan.project(columns)])?, keys: draft.keys.len(), payload })
        };
        let lookups = self.lookups.into_iter().zip(payloads.clone()).map(lookup).collect::<Result<_>>()?;
        Ok(Job { slots: self.slots.columns, inputs, lookups, aggregations: self.aggregations, outputs })
    }
}
