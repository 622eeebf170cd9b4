//! The logical plan that the binder makes: relational operators over columns that have identities.
//!
//! Each column of a statement has a number of its own, its [`ColumnId`], and an expression here names columns by those.
//! So an expression means the same wherever it stands, and one in a subquery may name the columns of any query around
//! it. The result of an aggregate, of a call with `OVER` and of a subquery is a column too. Nothing here says how a
//! query will run.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use tailrace_common::error::Anchor;
use tailrace_expr::aggregate::Call;
use tailrace_expr::{Expr, Op, SortKey};

use crate::operators::join::JoinKind;
use crate::operators::node::Plan;
use crate::operators::over::Frame;
use crate::source::Column;

/// The identity of a column: its index in [`Definitions::columns`].
pub type ColumnId = usize;

/// What the identities of a statement stand for.
#[derive(Default)]
pub struct Definitions {
    /// Each column's name and type.
    pub columns: Vec<Column>,
    /// The tables through which expressions have named columns.
    pub tables: HashMap<ColumnId, String>,
    /// The columns that are the value of a subquery. Such a column is computed wherever an expression names it.
    pub subqueries: HashMap<ColumnId, Subquery>,
}

/// A subquery in an expression.
pub struct Subquery {
    /// The rows of the subquery.
    pub rows: Relation,
    /// How those rows give a value.
    pub test: Test,
    /// Whether the subquery may become a semi join where it is a term of `WHERE`. In revision 0, `= ANY` did not.
    pub may_join: bool,
}

/// How a subquery's rows give a value.
pub enum Test {
    /// The value of the subquery's only row, or NULL if it has none.
    Scalar,
    /// Whether it has any row.
    Exists,
    /// `values op ANY (subquery)`: whether the comparison holds for any row.
    Any(Op, Vec<Expr>),
}

/// An operator and the columns of its rows.
pub struct Relation {
    /// What it does.
    pub operator: Operator,
    /// The columns of its rows, in order.
    pub columns: Vec<ColumnId>,
    /// The columns of enclosing queries that the relation names, which make it correlated.
    pub free: BTreeSet<ColumnId>,
}

/// What a [`Relation`] does.
pub enum Operator {
    /// A table, a view or constant rows.
    Table(Box<Plan>),
    /// The rows of a `WITH` query, under this use's own identities.
    Shared(Rc<Relation>),
    /// Gives a row for each element of an array. As the right side of a join, it may name the left side's columns.
    Unnest {
        /// The array.
        list: Expr,
        /// Whether each field of a ROW becomes a column.
        spreads: bool,
    },
    /// Computes named columns.
    Project(Box<Relation>, Vec<(String, Expr)>),
    /// Keeps the rows that meet all of some conditions, which are tested in turn.
    Filter(Box<Relation>, Vec<Expr>),
    /// Joins two relations.
    Join(Box<Join>),
    /// Adds the bounds of each row's windows.
    Window(Box<Relation>, Window),
    /// Groups rows. Its columns are the keys, and then the result of each call.
    Aggregate(Box<Aggregate>),
    /// Adds the result of each call with `OVER`.
    Over(Box<Relation>, Vec<OverCall>),
    /// `SELECT DISTINCT`.
    Distinct(Box<Relation>),
    /// `SELECT DISTINCT ON`.
    DistinctOn(Box<DistinctOn>),
    /// `UNION ALL`.
    Union(Vec<Relation>),
    /// `EXCEPT` or `INTERSECT`.
    SetOperation(Box<SetOperation>),
    /// `ORDER BY`.
    Sort(Box<Relation>, Vec<SortKey>),
    /// `OFFSET` and `LIMIT`.
    Limit {
        /// The rows.
        input: Box<Relation>,
        /// How many rows are skipped.
        offset: usize,
        /// The most rows that are kept.
        limit: Option<usize>,
    },
}

/// Gives the left's columns and then the right's, or for a semi or an anti join only the left's.
pub struct Join {
    /// The left side.
    pub left: Relation,
    /// The right side, which may name the left's columns as `LATERAL` does.
    pub right: Relation,
    /// Which rows the join gives.
    pub kind: JoinKind,
    /// Which of the matches of a row count.
    pub pairing: Pairing,
    /// The terms of `ON`, which are tested in turn.
    pub conditions: Vec<Expr>,
}

/// Which of the rows that meet a join's conditions are paired.
#[derive(PartialEq)]
pub enum Pairing {
    /// Every pair.
    All,
    /// `ASOF`: the nearest, by the one inequality.
    Nearest,
    /// `FOR SYSTEM_TIME AS OF`: the version that held at a time.
    Version(Expr),
}

/// A call of `TUMBLE`, `HOP`, `CUMULATE`, `SESSION` or `COUNT_WINDOW`.
pub struct Window {
    /// The function's name in lower case.
    pub function: String,
    /// `PARTITION BY`.
    pub keys: Vec<Expr>,
    /// The arguments other than the input table, by the names of their parameters.
    pub args: Vec<(&'static str, Expr)>,
    /// Where the time argument stands in the query's text, for messages.
    pub anchor: Option<Anchor>,
}

/// `GROUP BY`.
pub struct Aggregate {
    /// The rows that are grouped.
    pub input: Relation,
    /// What they are grouped by.
    pub keys: Vec<Expr>,
    /// The aggregate functions.
    pub calls: Vec<Call>,
}

/// A call with `OVER`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OverCall {
    /// The function and its arguments.
    pub call: Call,
    /// `PARTITION BY`.
    pub keys: Vec<Expr>,
    /// `ORDER BY`.
    pub order: Vec<SortKey>,
    /// The frame. Each offset comes with its text, for messages.
    pub frame: Frame<(i64, String)>,
}

/// `SELECT DISTINCT ON (keys) outputs ... ORDER BY order`. The first terms of the order are the first keys.
pub struct DistinctOn {
    /// The rows to choose from.
    pub input: Relation,
    /// The results and their names.
    pub outputs: Vec<(String, Expr)>,
    /// One row is kept for each value of these.
    pub keys: Vec<Expr>,
    /// The order in which that row is the first.
    pub order: Vec<SortKey>,
}

/// `EXCEPT` or `INTERSECT`, of rows with the same types.
pub struct SetOperation {
    /// The first query.
    pub left: Relation,
    /// The second query.
    pub right: Relation,
    /// Whether it is `EXCEPT`.
    pub is_except: bool,
    /// Whether it has `ALL`.
    pub keeps_duplicates: bool,
}

impl OverCall {
    /// Returns every expression that the call evaluates.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        self.call.exprs().chain(&self.keys).chain(self.order.iter().map(|key| &key.value))
    }
}

impl Operator {
    /// Returns the relations that the operator reads.
    pub fn inputs(&self) -> Vec<&Relation> {
        use Operator::*;
        match self {
            Table(_) | Unnest { .. } => vec![],
            Shared(input) => vec![input],
            Project(input, _)
            | Filter(input, _)
            | Window(input, _)
            | Over(input, _)
            | Distinct(input)
            | Sort(input, _) => vec![input],
            Limit { input, .. } => vec![input],
            Join(join) => vec![&join.left, &join.right],
            Aggregate(aggregate) => vec![&aggregate.input],
            DistinctOn(distinct) => vec![&distinct.input],
            Union(inputs) => inputs.iter().collect(),
            SetOperation(operation) => vec![&operation.left, &operation.right],
        }
    }

    /// Returns the operator's expressions, without those of its inputs.
    pub fn exprs(&self) -> Vec<&Expr> {
        use Operator::*;
        match self {
            Table(_) | Shared(_) | Distinct(_) | Union(_) | SetOperation(_) | Limit { .. } => vec![],
            Unnest { list, .. } => vec![list],
            Project(_, outputs) => outputs.iter().map(|(_, value)| value).collect(),
            Filter(_, conditions) => conditions.iter().collect(),
            Join(join) => {
                let time = if let Pairing::Version(time) = &join.pairing { Some(time) } else { None };
                join.conditions.iter().chain(time).collect()
            }
            Window(_, window) => window.keys.iter().chain(window.args.iter().map(|(_, arg)| arg)).collect(),
            Aggregate(aggregate) => aggregate.keys.iter().chain(aggregate.calls.iter().flat_map(Call::exprs)).collect(),
            Over(_, calls) => calls.iter().flat_map(OverCall::exprs).collect(),
            DistinctOn(distinct) => {
                let (outputs, order) = (distinct.outputs.iter().map(|(_, value)| value), distinct.order.iter());
                outputs.chain(&distinct.keys).chain(order.map(|key| &key.value)).collect()
            }
            Sort(_, keys) => keys.iter().map(|key| &key.value).collect(),
        }
    }
}

impl Definitions {
    /// Defines a new column.
    pub fn add(&mut self, name: &str, ty: arrow::datatypes::DataType) -> ColumnId {
        self.columns.push(Column { name: name.into(), ty });
        self.columns.len() - 1
    }

    /// Returns a column as an expression.
    pub fn column(&self, id: ColumnId) -> Expr {
        Expr::column(id, self.columns[id].ty.clone())
    }

    /// Makes a relation, and finds the outer columns that it names.
    pub fn relation(&self, operator: Operator, columns: Vec<ColumnId>) -> Relation {
        let inputs = operator.inputs();
        let given: HashSet<ColumnId> = inputs.iter().flat_map(|input| &input.columns).copied().collect();
        let mut free = self.named_by(operator.exprs());
        free.extend(inputs.iter().flat_map(|input| &input.free));
        free.retain(|id| !given.contains(id));
        Relation { operator, columns, free }
    }

    /// Returns the columns that some expressions name. A subquery counts as the outer columns that it names.
    pub fn named_by<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> BTreeSet<ColumnId> {
        let mut named = BTreeSet::new();
        for id in exprs.into_iter().flat_map(Expr::columns) {
            match self.subqueries.get(&id) {
                Some(Subquery { rows, test, .. }) => {
                    named.extend(&rows.free);
                    if let Test::Any(_, values) = test {
                        named.extend(self.named_by(values));
                    }
                }
                None => _ = named.insert(id),
            }
        }
        named
    }

    /// Adds the subqueries of an expression to `found`. One with `ANY` comes after those in the values that it is
    /// compared with.
    pub fn list_subqueries(&self, expr: &Expr, found: &mut Vec<ColumnId>) {
        for (id, subquery) in expr.columns().into_iter().filter_map(|id| Some((id, self.subqueries.get(&id)?))) {
            if let Test::Any(_, values) = &subquery.test {
                values.iter().for_each(|value| self.list_subqueries(value, found));
            }
            found.push(id);
        }
    }

    /// Returns true if an expression names the value of a subquery.
    pub fn has_subquery(&self, expr: &Expr) -> bool {
        expr.any(&mut |part| part.as_column().is_some_and(|id| self.subqueries.contains_key(&id)))
    }
}
