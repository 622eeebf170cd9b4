//! What each slot of a job holds.
//!
//! Slots are defined when the plan names them, and computed only when a step needs them. So unused
//! columns are never decoded, equal expressions are computed once, and a column is computed after
//! the filters that do not read it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::TimestampMicrosecondArray;
use arrow::datatypes::DataType;
use tailrace_common::wire::Wire;
use tailrace_expr::functions::PROCTIME;
use tailrace_expr::{Expr, Kernel, Kind, NOW, Op, Purity, kernel};

use super::{Call, Slot};
use crate::source::Column;

/// Where a slot's values come from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Definition {
    /// An input's column.
    Input { input: usize, column: usize },
    /// A column of a build side.
    Payload { build_side: usize, column: usize },
    /// A column of an operator's input, which its rows carry through it if it is used.
    Carried { operator: usize, side: usize, column: usize },
    /// An expression over slots, with no call in it.
    Compute(Expr),
    /// A kernel.
    Call(Call),
    /// A bound of the pipeline's windows, filled by repeating each row for each window.
    Bound,
    /// Filled by a stage or an operator that is there in any case.
    Given,
}

#[derive(Default)]
pub(super) struct Slots {
    pub columns: Vec<Column>,
    pub names: Vec<String>,
    pub definitions: Vec<Definition>,
    known: HashMap<Definition, Slot>,
    /// For the expression in hand, the slots of the calls that can fail, under the guard of the rows that reach each.
    guarded_calls: HashMap<Option<Slot>, HashMap<Expr, Slot>>,
    /// For each guard, the one that it narrows.
    wider_guards: HashMap<Slot, Option<Slot>>,
    /// The value of `now()`, if it stands still in this job.
    now_micros: Option<i64>,
}

impl Slots {
    pub fn new(now_micros: Option<i64>) -> Slots {
        Slots { now_micros, ..Slots::default() }
    }

    pub fn add(&mut self, definition: Definition, column: Column) -> Slot {
        let slot = self.columns.len();
        if !matches!(definition, Definition::Bound | Definition::Given) {
            let known = *self.known.entry(definition.clone()).or_insert(slot);
            if known != slot {
                return known;
            }
        }
        self.names.push(column.name.clone());
        self.columns.push(column);
        self.definitions.push(definition);
        slot
    }

    /// Adds a slot that a stage or an operator fills.
    pub fn given(&mut self, name: &str, ty: &DataType) -> Slot {
        self.add(Definition::Given, Column { name: name.into(), ty: ty.clone() })
    }

    pub fn expr(&self, slot: Slot) -> Expr {
        Expr::column(slot, self.columns[slot].ty.clone())
    }

    /// Returns the slot that holds an expression over slots.
    pub fn define(&mut self, expr: &Expr) -> Slot {
        let compiled = self.hoist(expr);
        self.slot_of(compiled)
    }

    fn slot_of(&mut self, compiled: Expr) -> Slot {
        compiled.as_column().unwrap_or_else(|| {
            let column = Column { name: compiled.show(&self.names), ty: compiled.ty.clone() };
            self.add(Definition::Compute(compiled), column)
        })
    }

    /// Moves the calls in `expr` to slots of their own. A call that can fail runs only on the rows
    /// that would reach it: those where the conditions on the way down are true.
    pub fn hoist(&mut self, expr: &Expr) -> Expr {
        self.guarded_calls.clear();
        self.hoist_under(expr, None)
    }

    fn hoist_under(&mut self, expr: &Expr, guard: Option<Slot>) -> Expr {
        match &expr.kind {
            Kind::Column(_) | Kind::Literal(_) => expr.clone(),
            Kind::Call(kernel) => {
                // A call that has run on all these rows serves again, as for each value of `substr(s, 1, 2) IN (...)`.
                let mut wider_guards = std::iter::successors(Some(guard), |guard| Some(self.wider_guards[&(*guard)?]));
                if let Some(slot) = wider_guards.find_map(|guard| self.guarded_calls.get(&guard)?.get(expr)) {
                    return self.expr(*slot);
                }
                let (reached, args) = (guard, expr.args.iter().map(|arg| self.argument(arg, guard)).collect());
                let kernel = if expr.calls(NOW) { self.clock(kernel, &expr.ty) } else { kernel.clone() };
                let guard =
                    guard.filter(|_| kernel.purity != Purity::Total && !(expr.args.is_empty() && is_random(&kernel)));
                let call = Call { kernel, args, guard, ty: expr.ty.clone() };
                let slot =
                    self.add(Definition::Call(call), Column { name: expr.show(&self.names), ty: expr.ty.clone() });
                if expr.can_fail() && !expr.is_volatile() {
                    self.guarded_calls.entry(reached).or_default().insert(expr.clone(), slot);
                }
                self.expr(slot)
            }
            // Compiled code cannot hold a ROW or an ARRAY. A `CASE` of such a type only guards the computation of its
            // value.
            Kind::Op(Op::Case) if !tailrace_common::types::is_scalar(&expr.ty) => {
                let condition = self.hoist_under(&expr.args[0], guard);
                let guard = self.narrow(guard, condition);
                self.hoist_under(&expr.args[1], Some(guard))
            }
            Kind::Op(op) => {
                let last_guarded = expr.args.iter().rposition(needs_guard).unwrap_or(0);
                let (mut args, mut rest) = (Vec::<Expr>::new(), guard);
                for (index, arg) in expr.args.iter().enumerate() {
                    let is_branch = *op == Op::Case && index % 2 == 1;
                    let here = match args.last() {
                        Some(condition) if is_branch && needs_guard(arg) => Some(self.narrow(rest, condition.clone())),
                        _ => rest,
                    };
                    args.push(self.hoist_under(arg, here));
                    let goes_on = match op {
                        _ if index >= last_guarded => continue,
                        Op::And => args[index].clone().negated().is_true().negated(),
                        Op::Or => args[index].clone().is_true().negated(),
                        Op::Case if is_branch => args[index - 1].clone().is_true().negated(),
                        Op::Coalesce => args[index].clone().is_null(),
                        _ => continue,
                    };
                    rest = Some(self.narrow(rest, goes_on));
                }
                Expr::op(*op, args, expr.ty.clone())
            }
        }
    }

    /// Returns the kernel for a call of `now()`. All such kernels are equal, so the calls share one reading of the
    /// clock.
    fn clock(&self, running: &Kernel, ty: &DataType) -> Kernel {
        let fixed = |micros: i64| {
            kernel!((micros, Wire(ty.clone())), |(micros, Wire(ty)): &(i64, Wire<DataType>), _, rows| {
                Ok(Arc::new(TimestampMicrosecondArray::from_value(*micros, rows).with_data_type(ty.clone())))
            })
        };
        let body = self.now_micros.map_or_else(|| running.body.clone(), fixed);
        Kernel { name: NOW.into(), purity: Purity::Total, body }
    }

    /// Returns the slots of the calls such as `random()` that some slots are computed from.
    pub fn random_sources(&self, slots: &[Slot]) -> Vec<Slot> {
        let (mut left, mut seen, mut found) = (slots.to_vec(), HashSet::new(), vec![]);
        while let Some(slot) = left.pop() {
            match &self.definitions[slot] {
                _ if !seen.insert(slot) => {}
                Definition::Compute(expr) => left.extend(expr.columns()),
                Definition::Call(call) if call.args.is_empty() && is_random(&call.kernel) => found.push(slot),
                Definition::Call(call) => left.extend(call.args.iter().flat_map(Expr::columns).chain(call.guard)),
                _ => {}
            }
        }
        found
    }

    /// Returns a kernel's argument as a constant or a slot.
    fn argument(&mut self, arg: &Expr, guard: Option<Slot>) -> Expr {
        let compiled = match (self.hoist_under(arg, guard), guard) {
            (constant, _) if constant.as_literal().is_some() => return constant,
            (compiled, Some(guard)) if compiled.can_fail() => compiled.only_if(self.expr(guard)),
            (compiled, _) => compiled,
        };
        let slot = self.slot_of(compiled);
        self.expr(slot)
    }

    /// Returns a slot that is true where `guard` and `condition` are, and false elsewhere.
    fn narrow(&mut self, guard: Option<Slot>, condition: Expr) -> Slot {
        let both = guard.map(|guard| self.expr(guard)).into_iter().chain([condition.is_true()]);
        let narrowed = self.slot_of(Expr::op(Op::And, both.collect::<Vec<_>>(), DataType::Boolean));
        self.wider_guards.insert(narrowed, guard);
        narrowed
    }
}

/// Returns true if a kernel with no arguments gives another value for each row.
fn is_random(kernel: &Kernel) -> bool {
    kernel.purity == Purity::Volatile && kernel.name != PROCTIME
}

fn needs_guard(expr: &Expr) -> bool {
    expr.any(&mut |inner| matches!(inner.kind, Kind::Call(_)) && inner.can_fail())
}
