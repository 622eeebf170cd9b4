//! Builds a job from plans.
//!
//! A plan becomes *flows*: pipelines that are still open at their end, one for each branch of a
//! `UNION ALL`. Each operator adds to the flows of its input, and one with state closes them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use tailrace_common::{Error, Result};
use tailrace_expr::functions::PROCTIME;

use super::operators::SideDraft;
use super::slots::{Definition, Slots};
use super::stages::{Action, before_loop, fuse};
use super::together::share_passes;
use super::*;
use crate::operators::join::RangeBound;
use crate::operators::node::{Node, Plan, Sort};
use crate::settings::Settings;
use crate::source::Watermark;
use crate::window::TIME;

impl Job {
    /// Plans queries that run together. Output `i` is the result of `plans[i]`.
    pub fn new(plans: &[Plan], settings: &Settings) -> Result<Job> {
        let inputs_end = !plans.iter().any(|plan| plan.any(&Plan::is_unbounded));
        let slots = Slots::new(settings.now_micros.filter(|_| inputs_end));
        let mut builder = Builder { settings: settings.clone(), slots, ..Builder::default() };
        let outputs =
            plans.iter().enumerate().map(|(index, plan)| builder.output(index, plan)).collect::<Result<_>>()?;
        builder.finish(outputs)
    }
}

#[derive(Default)]
pub(super) struct Builder {
    pub settings: Settings,
    pub slots: Slots,
    inputs: Vec<InputDraft>,
    build_sides: Vec<BuildSideDraft>,
    pub operators: Vec<Operator>,
    /// For each operator, the flows into its sides, which stay open until it is known what they carry.
    pub side_drafts: Vec<Vec<SideDraft>>,
    pub closed: Vec<(Flow, Target)>,
    branches: usize,
    /// The inputs that the current statement reads already.
    taken: HashSet<usize>,
}

/// What the reader of a plan's rows asks of them.
#[derive(Clone, Copy, Default)]
pub(super) struct RowDemand {
    /// Each row must have its sequence number.
    pub sequence_number: bool,
    /// The rows must come in input order.
    pub order: bool,
}

struct InputDraft {
    origin: Origin,
    watermark: Option<Watermark>,
    /// The flow that computes the event time, and the time's slot.
    clock: Option<(Flow, Slot)>,
}

struct BuildSideDraft {
    plan: Plan,
    keys: Vec<Expr>,
    /// How it is searched by a range, and the values that the search is computed from.
    range: (RangeSearch, Vec<Expr>),
    used: BTreeMap<usize, Slot>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Head {
    Input(usize),
    Operator(usize),
}

#[derive(Clone)]
pub(super) struct Flow {
    pub head: Head,
    pub actions: Vec<Action>,
    /// The slots that its actions have filled.
    ready: HashSet<Slot>,
    /// The slot of each column of the plan so far.
    pub columns: Vec<Slot>,
    pub watermark_source: WatermarkSource,
    pub window: Option<(WindowAssigner, [Slot; 3])>,
    /// The slot of each row's sequence number, and the source of the watermark on those.
    pub sequence_number: Option<(Slot, WatermarkSource)>,
}

impl Flow {
    pub fn new(head: Head, columns: Vec<Slot>) -> Flow {
        Flow {
            head,
            actions: vec![],
            ready: HashSet::new(),
            columns,
            watermark_source: WatermarkSource::None,
            window: None,
            sequence_number: None,
        }
    }

    /// Turns an expression over the plan's columns into one over slots.
    pub fn bind(&self, expr: &Expr) -> Expr {
        expr.renumber(|column| self.columns[column])
    }

    /// Repeats each row for each of its windows, unless that is done.
    pub fn expand(&mut self) {
        if let Some((assigner, bounds)) = self.window.as_mut().filter(|(assigner, _)| !assigner.assigned) {
            self.actions.push(Action::Vector(StageKind::Expand(*assigner, *bounds)));
            (assigner.time, assigner.assigned) = (bounds[TIME], true);
        }
    }
}

impl Builder {
    fn output(&mut self, index: usize, plan: &Plan) -> Result<Output> {
        self.taken.clear();
        plan.refuse_unbounded_order()?;
        let (sort, rows) = match &plan.node {
            Node::Sort(sort) => (sort.clone(), &plan.inputs[0]),
            _ => (Sort::default(), plan),
        };
        let updates = rows.updates();
        let mut in_input_order = true;
        for mut flow in self.flows(rows, RowDemand { sequence_number: false, order: true })? {
            flow.expand();
            let mut columns = flow.columns.clone();
            columns.extend(sort.keys.iter().map(|key| self.slots.define(&flow.bind(&key.value))));
            let operator = if let Head::Operator(head) = flow.head { Some(&self.operators[head]) } else { None };
            let end = operator.and_then(|operator| operator.at);
            in_input_order &= operator.is_none();
            match operator {
                Some(Operator {
                    kind: OperatorKind::Groups(Aggregation { emit_mode: EmitMode::Updates(_), .. }),
                    results,
                    ..
                }) => columns.insert(0, results[results.len() - 1]),
                _ if updates => columns.insert(0, self.slots.define(&Expr::literal("+"))),
                _ => {}
            }
            columns.iter().for_each(|slot| self.fill(&mut flow, *slot));
            self.closed.push((flow, Target::Output { index, columns, end }));
        }
        let op = updates.then(|| Arc::new(Field::new("op", DataType::Utf8, true)));
        let position = |(at, key): (usize, SortKey)| SortKey { value: Expr::column(at, key.value.ty), ..key };
        Ok(Output {
            metrics: Arc::default(),
            fields: op.into_iter().chain(plan.fields().iter().cloned()).collect(),
            updates,
            unbounded: plan.is_unbounded(),
            in_input_order,
            order: (plan.columns.len()..).zip(sort.keys).map(position).collect(),
            offset: sort.offset,
            limit: sort.limit,
        })
    }

    pub fn flows(&mut self, plan: &Plan, demand: RowDemand) -> Result<Vec<Flow>> {
        self.filtered_flows(plan, demand, &[])
    }

    /// Returns the flows of a plan whose rows will have to pass the terms `above`, by which a join may search.
    fn filtered_flows(&mut self, plan: &Plan, demand: RowDemand, above: &[Expr]) -> Result<Vec<Flow>> {
        let mut flows = match &plan.node {
            Node::Scan(table, watermark) => return Ok(vec![self.scan(plan, table, watermark, demand)?]),
            Node::Sort(_) if plan.is_unbounded() => {
                return Err(Error::unsupported("OFFSET in a subquery that never ends"));
            }
            Node::Sort(_) => {
                let origin = Origin::Job(Box::new(Job::new(std::slice::from_ref(plan), &self.settings)?));
                self.inputs.push(InputDraft { origin, watermark: None, clock: None });
                let flow = self.read(plan, self.inputs.len() - 1)?;
                return Ok(vec![self.branch(flow, demand)]);
            }
            Node::Union => {
                let branches = plan.inputs.iter().map(|input| self.flows(input, demand));
                return Ok(branches.collect::<Result<Vec<_>>>()?.concat());
            }
            Node::Aggregate(aggregate) => return Ok(vec![self.aggregate(plan, aggregate, demand)?]),
            Node::Sessions(sessions) => return Ok(vec![self.sessions(plan, sessions)?]),
            Node::Over(over) => return Ok(vec![self.over(plan, over, None, demand)?]),
            Node::Counts(over, windows) => return Ok(vec![self.over(plan, over, Some(*windows), demand)?]),
            Node::Join(join) if let Some(flows) = self.join_by_range(plan, join, demand)? => return Ok(flows),
            Node::Join(join) => return Ok(vec![self.join(plan, join, demand)?]),
            Node::Recursive(_) | Node::Variable(_) => return Err(Error::internal("a job has a recursion")),
            Node::SequenceNumber => self.flows(&plan.inputs[0], RowDemand { sequence_number: true, ..demand })?,
            _ => self.filtered_flows(&plan.inputs[0], demand, &plan.terms_for_input(above))?,
        };
        let added = plan.columns.get(plan.inputs[0].columns.len()..).unwrap_or_default();
        let bounds = plan.range_bounds(above);
        let build_side = match &plan.node {
            Node::HashJoin { keys, .. } => {
                self.build_side(&plan.inputs[1], keys, range::search(&bounds, false), &flows)
            }
            _ => 0,
        };
        for flow in &mut flows {
            // All the copies of a row must have the same value of a call such as `random()`.
            if matches!(plan.node, Node::Unnest { .. } | Node::HashJoin { .. } | Node::Window(..)) {
                self.slots.random_sources(&flow.columns).into_iter().for_each(|slot| self.fill(flow, slot));
            }
            match &plan.node {
                Node::Project(exprs) => {
                    flow.columns = exprs.iter().map(|expr| self.slots.define(&flow.bind(expr))).collect()
                }
                Node::Filter(condition) => flow.bind(condition).conjuncts().iter().for_each(|c| self.filter(flow, c)),
                Node::Unnest { list, outer } => {
                    let (list, element) =
                        (self.computed(flow, list), self.slots.add(Definition::Given, added[0].clone()));
                    flow.actions.push(Action::Vector(StageKind::Unnest { list, element, outer: *outer }));
                    flow.columns.push(element);
                }
                Node::HashJoin { keys, outer } => self.probe(flow, build_side, added, keys, &bounds, outer.as_ref())?,
                Node::SequenceNumber => {
                    flow.columns.extend(flow.sequence_number.map(|(sequence_number, _)| sequence_number))
                }
                Node::Window(time, windows) => {
                    flow.expand();
                    let time = self.computed(flow, time);
                    let watermark_source = std::mem::replace(&mut flow.watermark_source, WatermarkSource::None);
                    let assigner = WindowAssigner { time, windows: *windows, assigned: false, watermark_source };
                    let bounds = [0, 1, 2].map(|which| self.slots.add(Definition::Bound, added[which].clone()));
                    if let Some((_, earlier)) = flow.window.replace((assigner, bounds)) {
                        flow.ready.extend(earlier);
                    }
                    flow.actions.push(Action::Vector(StageKind::RejectUnwindowed(assigner, vec![*windows])));
                    flow.columns.extend(bounds);
                }
                _ => unreachable!("returned above"),
            }
        }
        Ok(flows)
    }

    /// Starts a flow at a table. A table is read once for all that name it, except for the branches of a `UNION ALL`
    /// whose rows must come one after the other.
    fn scan(
        &mut self,
        plan: &Plan,
        table: &Arc<Table>,
        watermark: &Option<Watermark>,
        demand: RowDemand,
    ) -> Result<Flow> {
        let repeatable = table.source.is_repeatable();
        let same =
            |input: &InputDraft| matches!(&input.origin, Origin::Table(t) if Arc::ptr_eq(&t.source, &table.source));
        let shared = self.inputs.iter().enumerate().position(|(index, input)| {
            let agrees = watermark.iter().zip(&input.watermark).all(|(new, known)| {
                // One column is the same time in any zone.
                let is_same_column = new.time.as_column().is_some() && new.time.as_column() == known.time.as_column();
                new.delay == known.delay && (is_same_column || new.time == known.time)
            });
            same(input) && agrees && !(repeatable && demand.order && self.taken.contains(&index))
        });
        if shared.is_none() && !repeatable && self.inputs.iter().any(same) {
            return Err(Error::unsupported(format!("reading {} with two watermarks", table.name)));
        }
        let index = shared.unwrap_or_else(|| {
            self.inputs.push(InputDraft { origin: Origin::Table(table.clone()), watermark: None, clock: None });
            self.inputs.len() - 1
        });
        if let Origin::Table(read) = &mut self.inputs[index].origin
            && read.policy.coverage < table.policy.coverage
        {
            Arc::make_mut(read).policy.coverage = table.policy.coverage;
        }
        self.taken.insert(index);
        let mut flow = self.read(plan, index)?;
        for column in table.not_null.columns.iter().chain(&table.not_null.unless) {
            let slot = flow.columns[*column];
            self.fill(&mut flow, slot);
        }
        if table.policy.rejects.is_some() && !table.source.is_text() {
            flow.columns.clone().into_iter().for_each(|slot| self.fill(&mut flow, slot));
        }
        if let Some(watermark) = watermark {
            let mut clock = flow.clone();
            let time = self.computed(&mut clock, &watermark.time);
            (flow.ready, flow.watermark_source) = (clock.ready.clone(), WatermarkSource::Clock);
            (self.inputs[index].watermark, self.inputs[index].clock) = (Some(watermark.clone()), Some((clock, time)));
        }
        Ok(self.branch(flow, demand))
    }

    fn branch(&mut self, mut flow: Flow, demand: RowDemand) -> Flow {
        if demand.sequence_number {
            let sequence_number = self.slots.given("place", &DataType::Int64);
            flow.actions.push(Action::Vector(StageKind::SequenceNumber(sequence_number, self.branches)));
            flow.sequence_number = Some((sequence_number, WatermarkSource::SequenceNumber(self.branches)));
            self.branches += 1;
        }
        flow
    }

    /// Returns the index of a build side. An equal one serves, unless these flows probe it already.
    pub fn build_side(
        &mut self,
        plan: &Plan,
        keys: &[(Expr, Expr)],
        range: (RangeSearch, Vec<Expr>),
        flows: &[Flow],
    ) -> usize {
        let keys: Vec<Expr> = keys.iter().map(|(_, key)| key.clone()).collect();
        let probed = |index: usize| {
            let probes = |action: &Action| matches!(action, Action::Compiled(Step::Probe { build_side, .. }) if *build_side == index);
            flows.iter().flat_map(|flow| &flow.actions).any(probes)
        };
        let serves = |(index, draft): (usize, &BuildSideDraft)| {
            draft.keys == keys && draft.range == range && draft.plan == *plan && !probed(index)
        };
        self.build_sides.iter().enumerate().position(serves).unwrap_or_else(|| {
            self.build_sides.push(BuildSideDraft { plan: plan.clone(), keys, range, used: BTreeMap::new() });
            self.build_sides.len() - 1
        })
    }

    fn read(&mut self, plan: &Plan, input: usize) -> Result<Flow> {
        let slot = |(column, field): (usize, &Column)| {
            let slot = self.slots.add(Definition::Input { input, column }, field.clone());
            // A scan that shares the input may have read its instants in another time zone.
            Ok(self.slots.define(&self.slots.expr(slot).cast(&field.ty)?))
        };
        Ok(Flow::new(Head::Input(input), plan.columns.iter().enumerate().map(slot).collect::<Result<_>>()?))
    }

    /// Adds a filter to a flow. A condition that cannot fail goes as early as its slots allow, but never before
    /// lateness is judged.
    pub fn filter(&mut self, flow: &mut Flow, condition: &Expr) {
        let condition = self.compiled(flow, condition);
        let reads = condition.columns();
        let holds_back = |action: &Action| match action {
            Action::Compiled(Step::Filter(_)) => false,
            Action::Compiled(Step::Compute(slot, _)) | Action::Vector(StageKind::Call(slot, _)) => reads.contains(slot),
            Action::Compiled(Step::Probe { build_side, .. }) => {
                self.build_sides[*build_side].used.values().any(|s| reads.contains(s))
            }
            Action::Vector(_) => true,
        };
        let earliest = flow.actions.iter().rposition(holds_back).map_or(0, |position| position + 1);
        let filters = flow.actions[earliest..].iter().take_while(|a| matches!(a, Action::Compiled(Step::Filter(_))));
        let position = if condition.can_fail() { flow.actions.len() } else { earliest + filters.count() };
        flow.actions.insert(position, Action::Compiled(Step::Filter(condition)));
    }

    pub fn probe(
        &mut self,
        flow: &mut Flow,
        build_side: usize,
        payload: &[Column],
        keys: &[(Expr, Expr)],
        bounds: &[RangeBound],
        outer: Option<&Expr>,
    ) -> Result<()> {
        let keys = keys.iter().map(|(key, _)| self.compiled(flow, &flow.bind(key))).collect();
        let bounds = bounds.iter().map(|bound| self.compiled(flow, &flow.bind(&bound.left))).collect();
        let width = flow.columns.len();
        for (column, field) in payload.iter().enumerate() {
            flow.columns.push(self.slots.add(Definition::Payload { build_side, column }, field.clone()));
        }
        if outer.is_some_and(|rest| crate::operators::join::hash::calls_after_probe(rest, width, false)) {
            return Err(Error::internal("a compiled probe would have to call a function"));
        }
        let outer = outer.map(|rest| self.compiled(flow, &flow.bind(rest)));
        flow.actions.push(Action::Compiled(Step::Probe { build_side, keys, bounds, outer }));
        Ok(())
    }

    /// Computes an expression over the plan's columns at this point of a flow, and returns its slot.
    pub fn computed(&mut self, flow: &mut Flow, expr: &Expr) -> Slot {
        let slot = self.slots.define(&flow.bind(expr));
        self.fill(flow, slot);
        slot
    }

    /// Returns an expression over slots with its calls taken out, and fills all the slots that it reads.
    pub fn compiled(&mut self, flow: &mut Flow, expr: &Expr) -> Expr {
        let compiled = self.slots.hoist(expr);
        compiled.columns().into_iter().for_each(|slot| self.fill(flow, slot));
        compiled
    }

    pub fn fill(&mut self, flow: &mut Flow, slot: Slot) {
        if !flow.ready.insert(slot) {
            return;
        }
        match self.slots.definitions[slot].clone() {
            Definition::Input { .. } | Definition::Given => {}
            Definition::Payload { build_side, column } => _ = self.build_sides[build_side].used.insert(column, slot),
            Definition::Carried { operator, side, column } => self.carry(operator, side, column, slot),
            Definition::Bound => flow.expand(),
            Definition::Compute(expr) => {
                expr.columns().into_iter().for_each(|slot| self.fill(flow, slot));
                flow.actions.push(Action::Compiled(Step::Compute(slot, expr)));
            }
            Definition::Call(call) => {
                call.guard.into_iter().chain(call.args.iter().flat_map(Expr::columns)).for_each(|s| self.fill(flow, s));
                flow.actions.push(Action::Vector(StageKind::Call(slot, call)));
            }
        }
    }

    fn finish(mut self, outputs: Vec<Output>) -> Result<Job> {
        // What an operator must carry is known once those after it are done.
        (0..self.operators.len()).rev().for_each(|operator| self.close_sides(operator));
        let payloads: Vec<Vec<Slot>> =
            self.build_sides.iter().map(|build_side| build_side.used.values().copied().collect()).collect();
        let mut readers: Vec<(Vec<Pipeline>, BTreeSet<Slot>)> =
            self.inputs.iter().map(|_| Default::default()).collect();
        for (flow, target) in self.closed {
            let mut live = BTreeSet::new();
            match &target {
                Target::Output { columns, end, .. } => live.extend(columns.iter().chain(end)),
                Target::Panes(grouping) => {
                    let args = grouping.accumulators.iter().flat_map(|accumulator| &accumulator.args);
                    live.extend(grouping.keys.iter().chain(args).flat_map(Expr::columns));
                    before_loop(&grouping.body, &mut live, &payloads);
                    live.extend(grouping.assigner.map(|assigner| assigner.time));
                }
                Target::Rows { columns, .. } => live.extend(columns),
                Target::Unset => {}
            }
            let stages = fuse(share_passes(&flow.actions, &mut self.slots)?, &mut live, &payloads);
            let pipeline = Pipeline { needs: live.iter().copied().collect(), stages, target, metrics: Arc::default() };
            match flow.head {
                Head::Operator(index) => self.operators[index].pipeline = pipeline,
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
                Clock {
                    stages: fuse(flow.actions, &mut live, &payloads),
                    time,
                    delay: watermark.delay,
                    processing: watermark.time.calls(PROCTIME),
                }
            });
            let column = |slot: Slot| match self.slots.definitions[slot] {
                Definition::Input { column, .. } => Some((column, slot)),
                _ => None,
            };
            Input {
                origin: draft.origin,
                columns: live.into_iter().filter_map(column).collect(),
                clock,
                pipelines,
                metrics: Arc::default(),
            }
        };
        let inputs = self.inputs.into_iter().zip(readers).map(input).collect();
        let build_side = |(draft, payload): (BuildSideDraft, Vec<Slot>)| {
            let names = draft.plan.names();
            let mut columns: Vec<_> = draft.keys.iter().map(|key| (key.show(&names), key.clone())).collect();
            columns.extend(draft.plan.named(draft.used.into_keys()));
            let (range, range_inputs) = draft.range;
            columns.extend(range_inputs.into_iter().map(|value| (value.show(&names), value)));
            Ok(BuildSide {
                metrics: Arc::default(),
                job: Job::new(&[draft.plan.project(columns)], &self.settings)?,
                keys: draft.keys.len(),
                range,
                payload,
            })
        };
        let build_sides = self.build_sides.into_iter().zip(payloads.clone()).map(build_side).collect::<Result<_>>()?;
        Ok(Job {
            slots: self.slots.columns,
            inputs,
            shared: vec![],
            build_sides,
            operators: self.operators,
            branches: self.branches,
            outputs,
        })
    }
}
