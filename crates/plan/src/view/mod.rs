//! The logical form of a view: relational algebra over multisets, normalised so that equal computations compare equal.
//!
//! A [`Relation`] has no names, and a join is one [`Op::Select`] however it was nested. So two views that need the same
//! index find each other's by equality.
//!
//! A relation may be read by several others, as each side of a full join is. Relations therefore form a DAG, and
//! whatever walks one must visit each node once, or a chain of such joins takes exponential time.

mod convert;
mod magic;

use std::collections::HashSet;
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

/// The id of the feed that gives the current time, in microseconds, at each commit.
pub const CLOCK: u64 = 0;

/// Returns an id that no other table, feed or arrangement has.
pub fn fresh_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(CLOCK + 1);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

/// A multiset of rows that changes over time. Cloning is cheap.
#[derive(Clone)]
pub struct Relation(Arc<RelationNode>);

/// An operator and its inputs.
pub struct RelationNode {
    /// The operator.
    pub op: Op,
    /// The operator's inputs.
    pub inputs: Vec<Relation>,
    /// The types of the output columns.
    pub types: Vec<DataType>,
    /// True if it reads a variable of a recursion that encloses it.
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
    /// Filters and projects the cross product of the inputs. The conditions are applied in order.
    Select {
        /// The conditions.
        conditions: Vec<Expr>,
        /// The output columns.
        outputs: Vec<Expr>,
    },
    /// A left, semi or anti join on conditions.
    Outer(JoinKind, Vec<Expr>),
    /// Repeats each row with added columns.
    Expand(Expansion),
    /// The rows of all inputs.
    Union,
    /// Computes something from the rows of each key. The key is this number of leading columns.
    Fold(usize, Arc<Folding>),
    /// A temporal filter: the rows whose first column passes a comparison with the latest value of the second input.
    Bounded {
        /// The comparison.
        op: expr::Op,
        /// True if the second input's value never decreases.
        rises: bool,
    },
    /// A definition of the enclosing recursion, as of the previous round.
    Variable(usize),
    /// The input with this index, at the fixed point of all the inputs. It is an error if that takes more than this
    /// number of rounds.
    Recursive(usize, u32),
}

/// How a row is repeated.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Expansion {
    /// Once for each element of an array. If the flag is set, an empty array gives one row too.
    Unnest(Expr, bool),
    /// Once for each window that contains a time.
    Windows(Expr, Windows),
}

/// What is computed from the rows of a key. Its expressions are columns, or TRUE.
#[derive(PartialEq, Serialize, Deserialize)]
pub enum Folding {
    /// One row: the key and the accumulators.
    Groups(Vec<Accumulator>),
    /// Each row with its window functions. If no row is ever retracted, the rows past the limit are discarded.
    Over {
        /// The window functions.
        over: Box<Over>,
        /// True if the input is append-only.
        appends: bool,
    },
}

impl std::ops::Deref for Relation {
    type Target = RelationNode;

    fn deref(&self) -> &RelationNode {
        &self.0
    }
}

impl PartialEq for Relation {
    fn eq(&self, other: &Relation) -> bool {
        if Arc::ptr_eq(&self.0, &other.0) || self.hash != other.hash {
            return self.hash == other.hash;
        }
        let mut compared = HashSet::new();
        let mut pairs = vec![(self, other)];
        while let Some((a, b)) = pairs.pop() {
            if Arc::ptr_eq(&a.0, &b.0) || !compared.insert((Arc::as_ptr(&a.0), Arc::as_ptr(&b.0))) {
                continue;
            }
            if a.hash != b.hash || a.op != b.op || a.types != b.types || a.inputs.len() != b.inputs.len() {
                return false;
            }
            pairs.extend(a.inputs.iter().zip(&b.inputs));
        }
        true
    }
}

impl Eq for Relation {}

impl Hash for Relation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

/// Returns an expression for each column of a row that has these types.
pub fn columns(types: &[DataType]) -> Vec<Expr> {
    types.iter().enumerate().map(|(index, ty)| Expr::column(index, ty.clone())).collect()
}

impl Relation {
    /// Creates a relation without normalising it.
    pub fn new(op: Op, inputs: Vec<Relation>, types: Vec<DataType>) -> Relation {
        let mut hasher = DefaultHasher::new();
        (std::mem::discriminant(&op), &inputs, types.len()).hash(&mut hasher);
        match &op {
            Op::Stored(id) | Op::Feed(id) => id.hash(&mut hasher),
            Op::Select { conditions, outputs } => (conditions, outputs).hash(&mut hasher),
            Op::Outer(_, conditions) => conditions.hash(&mut hasher),
            _ => {}
        }
        let in_loop = match op {
            Op::Variable(_) => true,
            Op::Recursive(..) => false,
            _ => inputs.iter().any(|input| input.in_loop),
        };
        Relation(Arc::new(RelationNode { op, inputs, types, in_loop, hash: hasher.finish() }))
    }

    /// Creates an [`Op::Select`], and merges into it the inputs that are selects themselves.
    pub fn select(inputs: Vec<Relation>, conditions: Vec<Expr>, outputs: Vec<Expr>) -> Relation {
        const MOST_INPUTS: usize = 32;
        const MOST_NODES: usize = 20_000;
        let uses = conditions.iter().chain(&outputs).flat_map(Expr::columns).collect::<Vec<_>>();
        let mut leaves = vec![];
        let mut all = vec![];
        let mut values = vec![];
        let mut width = 0;
        for input in inputs {
            let (mut inner_inputs, mut inner, mut given) = input.parts();
            let used = uses.iter().filter_map(|column| given.get(column.checked_sub(values.len())?));
            if leaves.len() + inner_inputs.len() > MOST_INPUTS
                || used.map(|value| value.size() - 1).sum::<usize>() > MOST_NODES
            {
                (inner, given, inner_inputs) = (vec![], columns(&input.types), vec![input]);
            }
            all.extend(inner.iter().map(|condition| condition.renumber(|column| width + column)));
            values.extend(given.iter().map(|value| value.renumber(|column| width + column)));
            width += inner_inputs.iter().map(|leaf| leaf.types.len()).sum::<usize>();
            leaves.extend(inner_inputs);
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

    /// Returns the inputs, conditions and outputs that this relation has when it is seen as an [`Op::Select`].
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

    /// Removes duplicate rows.
    pub fn distinct(self) -> Relation {
        let types = self.types.clone();
        Relation::new(Op::Fold(types.len(), Folding::Groups(vec![]).into()), vec![self], types)
    }

    /// Creates a relation of one row, whose values read no column.
    pub fn row(values: Vec<Expr>) -> Relation {
        Relation::new(Op::Unit, vec![], vec![]).project(values)
    }

    /// Concatenates `inputs`, of which there must be at least one.
    pub fn union(mut inputs: Vec<Relation>) -> Relation {
        let types = inputs[0].types.clone();
        if inputs.len() == 1 { inputs.remove(0) } else { Relation::new(Op::Union, inputs, types) }
    }

    /// Returns this relation and all those below it, each once and after its inputs.
    fn post_order(&self) -> Vec<&Relation> {
        fn visit<'a>(relation: &'a Relation, seen: &mut HashSet<*const RelationNode>, order: &mut Vec<&'a Relation>) {
            if seen.insert(Arc::as_ptr(&relation.0)) {
                relation.inputs.iter().for_each(|input| visit(input, seen, order));
                order.push(relation);
            }
        }
        let mut order = vec![];
        visit(self, &mut HashSet::new(), &mut order);
        order
    }

    fn with_inputs(&self, inputs: Vec<Relation>) -> Relation {
        Relation::new(self.op.clone(), inputs, self.types.clone())
    }
}
