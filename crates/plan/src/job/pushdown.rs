//! Finds what an input's source may leave out: the rows that no filter passes, and the fields that no stage reads.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use tailrace_expr::{Expr, Kind, NOW, Op, Purity};

use super::{Call, Input, Job, Loop, Origin, Pipeline, Slot, Stage, StageKind, Step, Target};
use crate::source::{ScanFilter, Source, UsedFields};

/// The column that stands for a value which the source cannot know, such as one from the other side of a join.
const UNKNOWN: usize = usize::MAX;
/// The most slots that are inlined into one condition. Slots share their parts, so inlining all could take exponential
/// space.
const MOST_INLINED: usize = 64;

impl Job {
    /// Returns a filter that passes every row of a source which this job, or one that runs before it, can use.
    pub fn filter_of(&self, source: &Arc<dyn Source>) -> ScanFilter {
        let mut filters = vec![];
        let mut jobs = vec![self];
        while let Some(job) = jobs.pop() {
            jobs.extend(
                job.build_sides.iter().map(|side| &side.job).chain(job.shared.iter().map(|shared| &shared.job)),
            );
            for input in &job.inputs {
                match &input.origin {
                    Origin::Job(earlier) => jobs.push(earlier),
                    Origin::Table(table) if Arc::ptr_eq(&table.source, source) => filters.push(input.filter()),
                    Origin::Table(_) => {}
                }
            }
        }
        match filters.iter().map(|filter| filter.condition().cloned()).collect::<Option<Vec<_>>>() {
            Some(conditions) if !conditions.is_empty() => ScanFilter::new(Expr::connect(Op::Or, conditions)),
            _ => ScanFilter::default(),
        }
    }
}

impl Input {
    /// Returns a filter over the table's columns that passes every row which can have an effect on the job.
    ///
    /// Under a watermark every row has an effect, since it moves the watermark or may be reported as late.
    pub fn filter(&self) -> ScanFilter {
        if self.clock.is_some() || matches!(self.origin, Origin::Job(_)) || self.pipelines.is_empty() {
            return ScanFilter::default();
        }
        let condition = Expr::connect(Op::Or, self.pipelines.iter().map(|pipeline| self.condition(pipeline)));
        ScanFilter::new(condition).project(|column| (column != UNKNOWN).then_some(column))
    }

    /// Returns the ROW columns of which the job reads only some fields.
    pub fn used_fields(&self) -> UsedFields {
        let Origin::Table(table) = &self.origin else { return UsedFields::default() };
        // A rejected row is written whole, and one that waits for the next to confirm its time is stored whole.
        if table.policy.rejects.is_some() || table.policy.max_time_jump_nanos.is_some() {
            return UsedFields::default();
        }
        let mut uses = SlotUses::default();
        for pipeline in &self.pipelines {
            uses.add_whole(pipeline.stages.last().map_or(&pipeline.needs, |last| &last.live).iter().copied());
            uses.add_stages(&pipeline.stages);
        }
        if let Some(clock) = &self.clock {
            uses.add_stages(&clock.stages);
        }
        let narrowed = |(column, slot): &(usize, Slot)| {
            let used = uses.0.remove(slot).filter(|used| !used.is_whole())?;
            Some((table.fields[*column].name().clone(), used))
        };
        UsedFields::only(self.columns.iter().filter_map(narrowed))
    }

    /// Returns all of a pipeline's filters as one condition. No stage combines two rows of the input, so a row that
    /// fails any filter contributes nothing, wherever in the pipeline that filter is.
    fn condition(&self, pipeline: &Pipeline) -> Expr {
        let mut lineage = Lineage {
            derivations: self.columns.iter().map(|(column, slot)| (*slot, Derivation::Column(*column))).collect(),
            conditions: vec![],
        };
        for stage in &pipeline.stages {
            match &stage.kind {
                StageKind::Loop(body) => lineage.add_loop(body),
                StageKind::Call(slot, call) if is_deterministic(call) => {
                    lineage.derivations.insert(*slot, Derivation::Call(call));
                }
                _ => {}
            }
        }
        if let Target::Panes(grouping) = &pipeline.target {
            lineage.add_loop(&grouping.body);
        }
        let inline = |condition: &&Expr| lineage.inline(condition, &mut { MOST_INLINED });
        Expr::connect(Op::And, lineage.conditions.iter().map(inline))
    }
}

/// The parts of each slot that are read.
#[derive(Default)]
struct SlotUses(HashMap<Slot, UsedFields>);

impl SlotUses {
    fn add_whole(&mut self, slots: impl Iterator<Item = Slot>) {
        self.0.extend(slots.map(|slot| (slot, UsedFields::default())));
    }

    /// Adds what some stages read. It goes from the last to the first, so that it knows how each result is used.
    fn add_stages(&mut self, stages: &[Stage]) {
        for stage in stages.iter().rev() {
            match &stage.kind {
                StageKind::Call(result, call) if let Some((row, names)) = as_field_access(call) => {
                    let parts = self.0.get(result).cloned().unwrap_or_default();
                    let used = UsedFields::only(names.map(|name| (name.clone(), parts.clone())));
                    self.0.entry(row).and_modify(|known| known.add(&used)).or_insert(used);
                }
                StageKind::Call(_, call) => self.add_whole(call.args.iter().flat_map(Expr::columns)),
                StageKind::Loop(body) => {
                    self.add_whole(body.steps.iter().flat_map(Step::exprs).flat_map(Expr::columns))
                }
                // These read only times and arrays, which are never narrowed.
                StageKind::Unnest { .. }
                | StageKind::RejectUnwindowed(..)
                | StageKind::RejectLate { .. }
                | StageKind::SequenceNumber(..)
                | StageKind::Expand(..) => {}
            }
        }
    }
}

/// If a call takes a field of a ROW, returns the ROW's slot and the fields that it may mean, whatever their letter
/// case.
fn as_field_access(call: &Call) -> Option<(Slot, impl Iterator<Item = &String>)> {
    let ([row, name], "get_field") = (&call.args[..], &*call.kernel.name) else { return None };
    let DataType::Struct(fields) = &row.ty else { return None };
    let wanted = name.as_text()?.to_lowercase();
    Some((row.as_column()?, fields.iter().map(|field| field.name()).filter(move |name| name.to_lowercase() == wanted)))
}

/// Returns true if a source may run a call ahead of the job and get the same value. Users' functions are not run twice.
fn is_deterministic(Call { kernel, .. }: &Call) -> bool {
    kernel.purity != Purity::Volatile && kernel.name != NOW && !kernel.body.is_local()
}

/// How a slot is computed from a row of the input.
enum Derivation<'a> {
    Column(usize),
    Compute(&'a Expr),
    Call(&'a Call),
}

/// A pipeline's filters, and the derivations of the slots that depend on nothing but the input's row.
struct Lineage<'a> {
    derivations: HashMap<Slot, Derivation<'a>>,
    conditions: Vec<&'a Expr>,
}

impl<'a> Lineage<'a> {
    fn add_loop(&mut self, body: &'a Loop) {
        self.conditions.extend(&body.tests);
        for step in &body.steps {
            match step {
                Step::Compute(slot, value) => _ = self.derivations.insert(*slot, Derivation::Compute(value)),
                Step::Filter(condition) => self.conditions.push(condition),
                _ => {}
            }
        }
    }

    /// Rewrites an expression over slots as one over the table's columns. Each inlined slot uses up one of `budget`.
    fn inline(&self, expr: &Expr, budget: &mut usize) -> Expr {
        let apply = |kind: Kind, args: &[Expr], budget: &mut usize| Expr {
            kind,
            args: args.iter().map(|arg| self.inline(arg, budget)).collect(),
            ty: expr.ty.clone(),
        };
        let Some(slot) = expr.as_column() else { return apply(expr.kind.clone(), &expr.args, budget) };
        match self.derivations.get(&slot) {
            Some(Derivation::Column(column)) => Expr::column(*column, expr.ty.clone()),
            Some(Derivation::Compute(value)) if *budget > 0 => {
                *budget -= 1;
                self.inline(value, budget)
            }
            Some(Derivation::Call(call)) if *budget > 0 => {
                *budget -= 1;
                let value = apply(Kind::Call(call.kernel.clone()), &call.args, budget);
                match call.guard {
                    Some(guard) => value.only_if(self.inline(&Expr::column(guard, DataType::Boolean), budget)),
                    None => value,
                }
            }
            _ => Expr::column(UNKNOWN, expr.ty.clone()),
        }
    }
}
