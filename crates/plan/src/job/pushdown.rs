//! Finds the filter that an input's source may apply.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use tailrace_expr::{Expr, Kind, NOW, Op, Purity};

use super::{Call, Input, Loop, Origin, Pipeline, Slot, StageKind, Step, Target};
use crate::source::ScanFilter;

/// The column that stands for a value which the source cannot know, such as one from the other side of a join.
const UNKNOWN: usize = usize::MAX;
/// The most slots that are inlined into one condition. Slots share their parts, so inlining all could take exponential space.
const MOST_INLINED: usize = 64;

impl Input {
    /// Returns [`Input::filter`] as a scan request takes it.
    pub fn tests(&self) -> Vec<ScanFilter> {
        vec![self.filter()]
    }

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

    /// Returns all of a pipeline's filters as one condition. No stage combines two rows of the input, so a row that fails
    /// any filter contributes nothing, wherever in the pipeline that filter is.
    fn condition(&self, pipeline: &Pipeline) -> Expr {
        let mut lineage = Lineage {
            derivations: self.columns.iter().map(|(column, slot)| (*slot, Derivation::Column(*column))).collect(),
            conditions: vec![],
        };
        for stage in &pipeline.stages {
            match &stage.work {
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
