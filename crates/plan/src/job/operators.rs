//! Makes the operators of a job from the nodes of a plan that keep state.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Fold;

use super::build::{Builder, Flow, Head, RowDemand};
use super::slots::Definition;
use super::stages::{Action, fuse, last_loop};
use super::*;
use crate::operators::join::TimeBound;
use crate::operators::node::{Aggregate, Node, Plan, Sessions};
use crate::operators::over::Trigger;
use crate::operators::watermark::LATE_ROWS_PASS;
use crate::window::{BOUND_NAMES, END, TIME};

const KEYS: &str = "every key. SET state_ttl, on an input with a watermark, to forget silent ones";
const VALUES: &str = "every value. Use a window, or an APPROX_ aggregate";

/// The flows into one side of an operator.
pub(super) struct SideDraft {
    /// Each flow, the source of its watermark, and its slot for each of the side's slots so far.
    flows: Vec<(Flow, WatermarkSource, Vec<Slot>)>,
    side: Side,
    /// The side's slot for each column of its input.
    columns: Vec<Slot>,
    /// The slots of the columns that a later step uses, by column. Only those are carried through the operator.
    carried: BTreeMap<usize, Slot>,
    computed: HashMap<Expr, Slot>,
}

impl Builder {
    /// Adds an operator, and starts the flow of its results. `columns` are the slots of the plan's columns.
    fn add(&mut self, plan: &Plan, operator: Operator, side_drafts: Vec<SideDraft>, columns: Vec<Slot>) -> Flow {
        let unbounded_state = operator.unbounded_state.filter(|_| plan.is_unbounded());
        self.operators.push(Operator { unbounded_state, ..operator });
        self.side_drafts.push(side_drafts);
        let mut flow = Flow::new(Head::Operator(self.operators.len() - 1), columns);
        flow.watermark_source = match plan.lag {
            Some(LATE_ROWS_PASS) => WatermarkSource::Clock,
            lag => lag.map_or(WatermarkSource::None, WatermarkSource::Behind),
        };
        flow
    }

    fn given(&mut self, columns: &[Column]) -> Vec<Slot> {
        columns.iter().map(|column| self.slots.add(Definition::Given, column.clone())).collect()
    }

    pub(super) fn aggregate(&mut self, plan: &Plan, aggregate: &Aggregate, demand: RowDemand) -> Result<Flow> {
        let flows = self.flows(&plan.inputs[0], RowDemand { order: false, ..demand })?;
        let mut accumulators = vec![];
        for mut flow in flows {
            // Accumulators that compiled code does not add to take their keys and arguments from slots.
            let is_compiled = aggregate.accumulators.iter().all(|accumulator| accumulator.fold.is_compiled());
            let mut prepare = |this: &mut Self, expr: &Expr| {
                let bound = if is_compiled {
                    flow.bind(expr)
                } else {
                    Expr::column(this.computed(&mut flow, expr), expr.ty.clone())
                };
                this.compiled(&mut flow, &bound)
            };
            let mut keys: Vec<Expr> = aggregate.keys.iter().map(|key| prepare(self, key)).collect();
            accumulators = aggregate.accumulators.clone();
            let mut first_rows = BTreeMap::new();
            for (index, accumulator) in accumulators.iter_mut().enumerate().filter(|(_, each)| !each.counts_rows()) {
                let mut first_row = accumulator.as_first_row().filter(|_| is_compiled);
                first_row.as_mut().unwrap_or(accumulator).args.iter_mut().for_each(|arg| *arg = prepare(self, arg));
                first_rows.extend(first_row.map(|first_row| (index, first_row)));
            }
            // The packed rows get their slots, by which the state is known, but no step fills those.
            for index in first_rows.keys() {
                accumulators[*index].args[0] = self.slots.hoist(&flow.bind(&accumulators[*index].args[0]));
            }
            accumulators.extend(
                flow.sequence_number
                    .filter(|_| demand.sequence_number)
                    .map(|(sequence_number, _)| Accumulator::new(Fold::Min, [self.slots.expr(sequence_number)])),
            );
            let assigner = match (&aggregate.sessions, aggregate.windows.and(flow.window)) {
                // Rows of one key in a pane as long as the gap are all of one session.
                (Some((time, gap)), _) => {
                    flow.expand();
                    let (windows, slot) = (Windows::tumbling(&time.ty, *gap), self.reject_late(&mut flow, time, None));
                    let ticks = self.slots.expr(slot);
                    let ticks =
                        if is_compiled { ticks.retype(DataType::Int64) } else { Expr { ty: DataType::Int64, ..ticks } };
                    accumulators.extend([Fold::Min, Fold::Max].map(|fold| Accumulator::new(fold, [ticks.clone()])));
                    Some(WindowAssigner {
                        time: slot,
                        windows,
                        assigned: false,
                        watermark_source: WatermarkSource::None,
                    })
                }
                // Open windows are groups that never close, with their bounds among the keys.
                (_, Some((assigner, bounds))) if aggregate.open => {
                    flow.expand();
                    keys.extend(bounds.map(|bound| self.slots.expr(bound)));
                    flow.watermark_source = assigner.watermark_source;
                    None
                }
                (_, Some((assigner, _))) => Some(assigner),
                _ => {
                    flow.expand();
                    None
                }
            };
            let watermark_source = match assigner {
                _ if aggregate.sessions.is_some() || aggregate.ttl.is_some() || aggregate.open => flow.watermark_source,
                assigner => assigner.map_or(WatermarkSource::None, |assigner| assigner.watermark_source),
            };
            let body = if is_compiled { last_loop(&mut flow.actions) } else { Loop::default() };
            let grouping = Grouping {
                feeds: vec![self.operators.len()],
                positions: vec![(0..accumulators.len()).collect()],
                body,
                keys,
                accumulators: Vec::from_iter(
                    (0..).zip(&accumulators).map(|(index, same)| first_rows.get(&index).unwrap_or(same).clone()),
                ),
                portable: accumulators.clone(),
                assigner,
                watermark_source,
            };
            if !self.share(&flow, &grouping) {
                self.closed.push((flow, Target::Panes(grouping.into())));
            }
        }

        let (columns, first_bound) = (self.given(&plan.columns), aggregate.keys.len() + aggregate.accumulators.len());
        let added: Vec<Slot> = (aggregate.accumulators.len()..accumulators.len())
            .map(|_| self.slots.given("cell", &DataType::Int64))
            .collect();
        let mut results = [&columns[..first_bound], &added, &columns[first_bound..]].concat();
        let emit_mode = match (&aggregate.sessions, aggregate.windows) {
            (Some((_, gap)), _) => EmitMode::Sessions(*gap),
            (_, Some(windows)) if aggregate.open => {
                results[aggregate.keys.len()..].rotate_right(BOUND_NAMES.len());
                results.push(self.slots.given("op", &DataType::Utf8));
                EmitMode::Updates(Some(windows.longest()))
            }
            (_, Some(windows)) => EmitMode::Windows(windows),
            _ if plan.is_unbounded() => {
                results.push(self.slots.given("op", &DataType::Utf8));
                EmitMode::Updates(aggregate.ttl)
            }
            _ => EmitMode::AtEnd,
        };
        let unbounded_state = match emit_mode {
            EmitMode::Updates(_)
                if !aggregate.open && accumulators.iter().any(|accumulator| accumulator.fold.is_holistic()) =>
            {
                Some(VALUES)
            }
            EmitMode::Updates(None) if !aggregate.keys.is_empty() => Some(KEYS),
            _ => None,
        };
        let bounds = <[Slot; 3]>::try_from(&columns[first_bound..]).ok().filter(|_| !aggregate.open);
        let keys = aggregate.keys.len() + if aggregate.open { BOUND_NAMES.len() } else { 0 };
        let kind = OperatorKind::Groups(Aggregation { keys, accumulators, emit_mode, open: aggregate.open });
        let mut flow =
            self.add(plan, operator(kind, results, bounds.map(|bounds| bounds[END]), unbounded_state), vec![], columns);
        flow.window = aggregate.windows.zip(bounds).map(|(windows, bounds)| assigned(windows, bounds[TIME]));
        flow.sequence_number = added
            .first()
            .filter(|_| demand.sequence_number)
            .map(|sequence_number| (*sequence_number, WatermarkSource::None));
        Ok(flow)
    }

    pub(super) fn sessions(&mut self, plan: &Plan, sessions: &Sessions) -> Result<Flow> {
        let flows = self.flows(&plan.inputs[0], RowDemand { sequence_number: true, order: false })?;
        let mut rows = self.side_draft(&plan.inputs[0], flows, 0, true);
        rows.side.keys = sessions.keys.iter().map(|key| self.value(&mut rows, key)).collect();
        self.order_by_time(&mut rows, &sessions.time, false);
        let bounds = self.given(&plan.columns[rows.columns.len()..]);
        let (columns, sequence_number) = ([&rows.columns[..], &bounds].concat(), rows.side.sequence_number);
        let operator = operator(OperatorKind::Sessions(sessions.gap), bounds.clone(), Some(bounds[END]), None);
        let mut flow = self.add(plan, operator, vec![rows], columns);
        flow.window = Some(assigned(Windows::instants(&sessions.time.ty), bounds[TIME]));
        flow.sequence_number = sequence_number.map(|sequence_number| (sequence_number, WatermarkSource::None));
        Ok(flow)
    }

    /// Adds the operator for `OVER` or, if `counts` is given, for the aggregates of those count windows.
    pub(super) fn over(
        &mut self,
        plan: &Plan,
        over: &Over,
        counts: Option<Windows>,
        demand: RowDemand,
    ) -> Result<Flow> {
        let flows = self.flows(&plan.inputs[0], RowDemand { sequence_number: true, order: false })?;
        let (mut rows, mut by_slots) = (self.side_draft(&plan.inputs[0], flows, 0, true), over.clone());
        by_slots.exprs_mut().for_each(|expr| *expr = Expr::column(self.value(&mut rows, expr), expr.ty.clone()));
        rows.side.keys = by_slots.keys.iter().filter_map(Expr::as_column).collect();
        rows.side.broadcast = counts.is_none() && over.is_sliding();
        let mut windows = None;
        match over.trigger {
            Trigger::Time => self.order_by_time(&mut rows, &over.order[0].value, over.limit.is_some()),
            Trigger::Window => windows = self.order_by_window(&mut rows),
            Trigger::Input => {
                rows.side.time = rows.side.sequence_number;
                rows.flows.iter_mut().for_each(|(flow, watermark_source, _)| {
                    *watermark_source = flow.sequence_number.map_or(*watermark_source, |(_, source)| source)
                });
            }
            Trigger::End if over.timed => {
                rows.flows.iter_mut().for_each(|(flow, ..)| _ = self.reject_late(flow, &over.order[0].value, None));
            }
            Trigger::End => {}
        }

        let keeps_values = |(frame, accumulators): &(crate::operators::over::Frame, Vec<Accumulator>)| {
            counts.is_none()
                && frame.start.is_none()
                && accumulators.iter().any(|accumulator| accumulator.fold.is_holistic())
        };
        let unbounded_state = match over.trigger {
            Trigger::Window | Trigger::End => None,
            _ if over.frames.iter().any(keeps_values) => Some(VALUES),
            _ if over.keys.is_empty() => None,
            _ if counts.is_some() => Some("every key, since a count window may go on at any time"),
            _ => over.key_lifetime().is_none().then_some(KEYS),
        };
        let (mut at, mut sequence_number) = (rows.side.time, rows.side.sequence_number);
        let (kind, results, columns) = match counts {
            None => {
                let results = self.given(&plan.columns[rows.columns.len()..]);
                (OperatorKind::Over(by_slots.into()), results.clone(), [rows.columns.clone(), results].concat())
            }
            Some(windows) => {
                let columns = self.given(&plan.columns);
                let mut results = columns.clone();
                if let Some(row_number) = sequence_number.take().filter(|_| demand.sequence_number) {
                    by_slots.frames[0].1.push(Accumulator::new(Fold::Min, [self.slots.expr(row_number)]));
                    sequence_number =
                        Some(*results.insert_mut(columns.len() - 3, self.slots.given("place", &DataType::Int64)));
                }
                at = Some(self.slots.given("the last row's time", &DataType::Int64));
                (OperatorKind::Counts(by_slots.into(), windows), results, columns)
            }
        };
        let mut flow = self.add(plan, operator(kind, results, at, unbounded_state), vec![rows], columns);
        flow.window = windows.zip(at).map(|(windows, time)| assigned(windows, time));
        flow.sequence_number = sequence_number.map(|sequence_number| (sequence_number, WatermarkSource::None));
        Ok(flow)
    }

    pub(super) fn join(&mut self, plan: &Plan, join: &Join, demand: RowDemand) -> Result<Flow> {
        // Only which of several rows is the nearest depends on their order.
        let demand = RowDemand {
            sequence_number: demand.sequence_number || matches!(join.time_bound, TimeBound::Nearest { .. }),
            order: false,
        };
        let flows = [self.flows(&plan.inputs[0], demand)?, self.flows(&plan.inputs[1], demand)?];
        let (mut sides, mut windows) = (vec![], vec![]);
        for (side, flows) in flows.into_iter().enumerate() {
            let mut rows = self.side_draft(&plan.inputs[side], flows, side, demand.sequence_number);
            rows.side.keys = join.keys[side].iter().map(|key| self.value(&mut rows, key)).collect();
            match (&join.times, join.time_bound) {
                (_, TimeBound::Window) => windows.push(self.order_by_window(&mut rows)),
                (Some(times), TimeBound::Unbounded(_)) => self.order_by_time(&mut rows, &times[side], true),
                (Some(times), _) if join.timed[side] => self.order_by_time(&mut rows, &times[side], false),
                // With no watermark, a row with no time is kept, and matches none.
                (Some(times), _) => {
                    let ticks = [times[side].clone().retype(DataType::Int64), Expr::literal(i64::MIN)];
                    rows.side.time = Some(self.value(&mut rows, &Expr::coalesce(ticks.into())?));
                }
                (None, _) => {}
            }
            if join.reduced_side == Some(side) {
                self.reduce(&mut rows, &plan.inputs[1 - side], &join.keys[side], &join.keys[1 - side])?;
            }
            sides.push(rows);
        }
        let (mut both, sequence_number) =
            ([&sides[0].columns[..], &sides[1].columns].concat(), sides[0].side.sequence_number);
        let time_type = sides[0].side.time.map(|time| self.slots.columns[time].ty.clone());
        let at = time_type.map(|ty| self.slots.given("time", &ty));
        let unbounded_state = match join.time_bound {
            TimeBound::Unbounded(None) => {
                Some("every row. Bound the join in time, or SET state_ttl on inputs with watermarks")
            }
            TimeBound::Nearest { ttl: None, forward, .. } if !join.keys[0].is_empty() => {
                Some(KEYS).filter(|_| plan.inputs[usize::from(!forward)].is_unbounded())
            }
            _ => None,
        };
        let mut flow = self.add(
            plan,
            operator(OperatorKind::Join(join.clone().into(), None), vec![], at, unbounded_state),
            sides,
            both.clone(),
        );
        if let Some(rest) = &join.rest {
            let (mut pairs, mut needs) = (flow.clone(), BTreeSet::new());
            flow.bind(rest).conjuncts().iter().for_each(|conjunct| self.filter(&mut pairs, conjunct));
            let stages = fuse(pairs.actions, &mut needs, &[]);
            let rest = Pipeline { needs: needs.into_iter().collect(), stages, ..Pipeline::default() };
            let index = self.operators.len() - 1;
            self.operators[index].kind = OperatorKind::Join(join.clone().into(), Some(rest));
        }
        both.truncate(plan.columns.len());
        let windows = windows.get(usize::from(join.kind == crate::operators::join::JoinKind::Right)).copied().flatten();
        (flow.columns, flow.window) = (both, windows.zip(at).map(|(windows, time)| assigned(windows, time)));
        flow.sequence_number = sequence_number.map(|sequence_number| (sequence_number, WatermarkSource::None));
        Ok(flow)
    }

    /// Drops the rows of a side whose `keys` are not among the `other_keys` of the other side's input. Lateness has
    /// been judged by then.
    fn reduce(&mut self, rows: &mut SideDraft, other: &Plan, keys: &[Expr], other_keys: &[Expr]) -> Result<()> {
        fn without_watermark(plan: &Plan) -> Plan {
            let node =
                if let Node::Scan(table, _) = &plan.node { Node::Scan(table.clone(), None) } else { plan.node.clone() };
            Plan::new(node, plan.inputs.iter().map(without_watermark).collect(), plan.columns.clone())
        }
        let keys = Vec::from_iter(keys.iter().cloned().zip(other_keys.iter().cloned()));
        let flows = Vec::from_iter(rows.flows.iter().map(|(flow, ..)| flow.clone()));
        let search = RangeSearch { bounds: vec![], stops_at_first_match: true };
        let build_side = self.build_side(&without_watermark(other), &keys, (search, vec![]), &flows);
        rows.flows.iter_mut().try_for_each(|(flow, ..)| self.probe(flow, build_side, &[], &keys, &[], None))
    }

    /// Starts a side of the next operator, with the flows of `input`.
    fn side_draft(&mut self, input: &Plan, mut flows: Vec<Flow>, side: usize, with_sequence_number: bool) -> SideDraft {
        flows.iter_mut().for_each(Flow::expand);
        let operator = self.operators.len();
        let slot = |(column, field): (usize, &Column)| {
            self.slots.add(Definition::Carried { operator, side, column }, field.clone())
        };
        let columns = input.columns.iter().enumerate().map(slot).collect();
        let flows = flows.into_iter().map(|flow| (flow, WatermarkSource::None, vec![])).collect();
        let mut rows =
            SideDraft { flows, side: Side::default(), columns, carried: BTreeMap::new(), computed: HashMap::new() };
        if with_sequence_number {
            let sequence_number =
                |_: &mut Self, flow: &mut Flow| flow.sequence_number.expect("the flows were asked for places").0;
            rows.side.sequence_number = Some(self.column(&mut rows, "place", &DataType::Int64, sequence_number));
        }
        rows
    }

    /// Adds a column to a side, given its slot in each flow.
    fn column(
        &mut self,
        rows: &mut SideDraft,
        name: &str,
        ty: &DataType,
        slot: impl Fn(&mut Self, &mut Flow) -> Slot,
    ) -> Slot {
        rows.flows.iter_mut().for_each(|(flow, _, slots)| slots.push(slot(self, flow)));
        *rows.side.slots.push_mut(self.slots.given(name, ty))
    }

    /// Returns the side's slot for an expression over its input's columns.
    fn value(&mut self, rows: &mut SideDraft, expr: &Expr) -> Slot {
        if let Some(column) = expr.as_column() {
            return *rows.carried.entry(column).or_insert(rows.columns[column]);
        }
        if let Some(slot) = rows.computed.get(expr) {
            return *slot;
        }
        let name = expr.renumber(|column| rows.columns[column]).show(&self.slots.names);
        let slot = self.column(rows, &name, &expr.ty, |this, flow| this.computed(flow, expr));
        rows.computed.insert(expr.clone(), slot);
        slot
    }

    /// Makes a flow reject the rows that are late by `time`, or that have none. Returns the slot of the time.
    fn reject_late(&mut self, flow: &mut Flow, time: &Expr, raised: Option<Slot>) -> Slot {
        let time = self.computed(flow, time);
        flow.actions.push(Action::Vector(StageKind::RejectLate {
            time,
            can_be_late: flow.watermark_source == WatermarkSource::Clock,
            raised,
        }));
        time
    }

    /// Orders a side by `time`. If it `keeps_late` rows, those are ordered by their watermark instead.
    fn order_by_time(&mut self, rows: &mut SideDraft, time: &Expr, keeps_late: bool) {
        rows.flows.iter_mut().for_each(|(flow, watermark_source, _)| *watermark_source = flow.watermark_source);
        rows.side.time = Some(match keeps_late {
            true => self.column(rows, "time or watermark", &time.ty, |this, flow| {
                let raised = this.slots.given("time or watermark", &time.ty);
                this.reject_late(flow, time, Some(raised));
                raised
            }),
            false => {
                rows.flows.iter_mut().for_each(|(flow, ..)| _ = self.reject_late(flow, time, None));
                self.value(rows, time)
            }
        });
    }

    /// Orders a side by the last tick of each row's window, and returns those windows.
    fn order_by_window(&mut self, rows: &mut SideDraft) -> Option<Windows> {
        let assigner = |flow: &Flow| flow.window.expect("the plan found a window's bound in these rows").0;
        rows.flows
            .iter_mut()
            .for_each(|(flow, watermark_source, _)| *watermark_source = assigner(flow).watermark_source);
        let first = assigner(&rows.flows.first()?.0);
        let ty = self.slots.columns[first.time].ty.clone();
        rows.side.time = Some(self.column(rows, "window_time", &ty, |_, flow| assigner(flow).time));
        Some(first.windows)
    }

    pub(super) fn carry(&mut self, operator: usize, side: usize, column: usize, slot: Slot) {
        self.side_drafts[operator][side].carried.insert(column, slot);
    }

    /// Closes the flows into an operator.
    pub(super) fn close_sides(&mut self, index: usize) {
        for (number, mut rows) in std::mem::take(&mut self.side_drafts[index]).into_iter().enumerate() {
            rows.side.slots.extend(rows.carried.values());
            for (mut flow, watermark_source, mut columns) in rows.flows {
                columns.extend(rows.carried.keys().map(|column| flow.columns[*column]));
                columns.iter().for_each(|slot| self.fill(&mut flow, *slot));
                self.closed.push((flow, Target::Rows { index, side: number, columns, watermark_source }));
            }
            self.operators[index].sides.push(rows.side);
        }
    }
}

fn operator(
    kind: OperatorKind,
    results: Vec<Slot>,
    at: Option<Slot>,
    unbounded_state: Option<&'static str>,
) -> Operator {
    Operator {
        kind,
        sides: vec![],
        results,
        at,
        unbounded_state: unbounded_state.map(String::from),
        pipeline: Pipeline::default(),
        metrics: Default::default(),
    }
}

/// Returns the window of a flow in which each row is for one window alone: the one whose last tick is `time`.
fn assigned(mut windows: Windows, time: Slot) -> (WindowAssigner, [Slot; 3]) {
    windows.fill = 0;
    (WindowAssigner { time, windows, assigned: true, watermark_source: WatermarkSource::Behind(0) }, [time; 3])
}
