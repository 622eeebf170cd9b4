//! What a view means: relational algebra over multisets, in a form in which equal things look the same.
//!
//! A [`Relation`] has no names, and the same join is one [`Op::Select`] however it was nested. So
//! two views that need the same index find each other's by equality.

mod convert;
mod magic;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::{self as expr, Expr};

pub use self::convert::{Definition, Feed, Top};
use crate::operators::join::JoinKind;
use crate::operators::over::Over;
pub use crate::operators::substitute;
use crate::window::Windows;

/// The feed that gives the time, in microseconds, at each commit.
pub const CLOCK: u64 = 0;

/// A number that no other table, feed or arrangement has.
pub fn fresh_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(CLOCK + 1);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

/// Rows that change. Cloning is cheap.
#[derive(Clone)]
pub struct Relation(Arc<Parts>);

/// An operator and its inputs.
pub struct Parts {
    /// What it does.
    pub op: Op,
    /// What it reads.
    pub inputs: Vec<Relation>,
    /// Its columns.
    pub types: Vec<DataType>,
    /// Whether it reads a variable of a recursion that it is inside.
    pub in_loop: bool,
    hash: u64,
}

/// What an operator does. Its expressions are over the columns of its inputs, side by side.
#[derive(Clone, PartialEq)]
pub enum Op {
    /// A table or a materialized view.
    Stored(u64),
    /// The results of a job.
    Feed(u64),
    /// One row with no columns.
    Unit,
    /// Of every combination of a row from each input, those that meet the conditions, in order.
    Select {
        /// The conditions.
        conditions: Vec<Expr>,
        /// The columns.
        outputs: Vec<Expr>,
    },
    /// A left, semi or anti join on conditions.
    Outer(JoinKind, Vec<Expr>),
    /// Repeats each row with added columns.
    Expand(Expansion),
    /// The rows of all inputs.
    Union,
    /// Computes something from the rows of each key, which is so many first columns.
    Fold(usize, Arc<Folding>),
    /// The rows whose first column stands in this comparison to the latest value of the second input.
    Bounded {
        /// The comparison.
        op: expr::Op,
        /// Whether that value never falls.
        rises: bool,
    },
    /// One of the definitions of the recursion around it, as of the round before.
    Variable(usize),
    /// One of its inputs, once a round changes none of them; but an error after so many rounds.
    Recursive(usize, u32),
}

/// How a row is repeated.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Expansion {
    /// For each element of an array, and whether once for an empty one.
    Unnest(Expr, bool),
    /// For each window of a time.
    Windows(Expr, Windows),
}

/// What is computed from the rows of a key. Its expressions are columns, or TRUE.
#[derive(PartialEq, Serialize, Deserialize)]
pub enum Folding {
    /// One row: the key and the accumulators.
    Groups(Vec<Accumulator>),
    /// Each row with its ranks, picks and accumulators. If no row is ever taken back, those past the limit are forgotten.
    Over {
        /// What is computed.
        over: Box<Over>,
        /// Whether rows only come.
        appends: bool,
    },
}

impl std::ops::Deref for Relation {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl PartialEq for Relation {
    fn eq(&self, other: &Relation) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.hash == other.hash
                && self.op == other.op
                && self.types == other.types
                && self.inputs == other.inputs)
    }
}

impl Eq for Relation {}

impl Hash for Relation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

/// The first columns of some types, as expressions.
pub fn columns(types: &[DataType]) -> Vec<Expr> {
    types.iter().enumerate().map(|(index, ty)| Expr::column(index, ty.clone())).collect()
}

impl Relation {
    /// An operator as it is given.
    pub fn new(op: Op, inputs: Vec<Relation>, types: Vec<DataType>) -> Relation {
        let mut hasher = DefaultHasher::new();
        (std::mem::discriminant(&op), &inputs, types.len()).hash(&mut hasher);
        match &op {
            Op::Stored(id) | Op::Feed(id) => id.hash(&mut hasher),
            Op::Select { conditions, outputs } => (conditions, outputs).hash(&mut hasher),
            _ => {}
        }
        let in_loop = match op {
            Op::Variable(_) => true,
            Op::Recursive(..) => false,
            _ => inputs.iter().any(|input| input.in_loop),
        };
        Relation(Arc::new(Parts { op, inputs, types, in_loop, hash: hasher.finish() }))
    }

    /// An [`Op::Select`], into which those among its inputs are merged.
    pub fn select(inputs: Vec<Relation>, conditions: Vec<Expr>, outputs: Vec<Expr>) -> Relation {
        const MOST_INPUTS: usize = 32;
        const MOST_NODES: usize = 20_000;
        let uses = conditions.iter().chain(&outputs).flat_map(Expr::columns).collect::<Vec<_>>();
        let (mut leaves, mut all, mut values, mut width) = (vec![], vec![], vec![], 0);
        for input in inputs {
            let (mut own, mut inner, mut given) = input.parts();
            let used = uses.iter().filter_map(|column| given.get(column.checked_sub(values.len())?));
            if leaves.len() + own.len() > MOST_INPUTS || used.map(|value| value.size() - 1).sum::<usize>() > MOST_NODES
            {
                (inner, given, own) = (vec![], columns(&input.types), vec![input]);
            }
            all.extend(inner.iter().map(|condition| condition.renumber(|column| width + column)));
            values.extend(given.iter().map(|value| value.renumber(|column| width + column)));
            width += own.iter().map(|leaf| leaf.types.len()).sum::<usize>();
            leaves.extend(own);
        }
        all.extend(substitute(&conditions, &values).into_iter().flat_map(Expr::conjuncts));
        all.retain(|condition| *condition != Expr::literal(true));
        if leaves.iter().any(|leaf| leaf.op != Op::Unit) {
            leaves.retain(|leaf| leaf.op != Op::Unit);
        }
        let outputs = substitute(&outputs, &values);
        if leaves.len() == 1 && all.is_empty() && outputs == columns(&leaves[0].types) {
            return leaves.remove(0);
        }
        let types = outputs.iter().map(|output| output.ty.clone()).collect();
        Relation::new(Op::Select { conditions: all, outputs }, leaves, types)
    }

    /// It as an [`Op::Select`]: the inputs, the conditions and the outputs.
    pub fn parts(&self) -> (Vec<Relation>, Vec<Expr>, Vec<Expr>) {
        match &self.op {
            Op::Select { conditions, outputs } => (self.inputs.clone(), conditions.clone(), outputs.clone()),
            _ => (vec![self.clone()], vec![], columns(&self.types)),
        }
    }

    /// Computes columns.
    pub fn project(self, outputs: Vec<Expr>) -> Relation {
        Relation::select(vec![self], vec![], outputs)
    }

    /// Keeps the rows that meet conditions.
    pub fn filter(self, conditions: Vec<Expr>) -> Relation {
        let outputs = columns(&self.types);
        Relation::select(vec![self], conditions, outputs)
    }

    /// Each different row once.
    pub fn distinct(self) -> Relation {
        let types = self.types.clone();
        Relation::new(Op::Fold(types.len(), Folding::Groups(vec![]).into()), vec![self], types)
    }

    /// One row of values that read no column.
    pub fn row(values: Vec<Expr>) -> Relation {
        Relation::new(Op::Unit, vec![], vec![]).project(values)
    }

    /// The rows of all `inputs`, of which there is at least one.
    pub fn union(mut inputs: Vec<Relation>) -> Relation {
        let types = inputs[0].types.clone();
        if inputs.len() == 1 { inputs.remove(0) } else { Relation::new(Op::Union, inputs, types) }
    }

    fn with_inputs(&self, inputs: Vec<Relation>) -> Relation {
        Relation::new(self.op.clone(), inputs, self.types.clone())
    }
}
