//! A plan: a tree of relational operators. Its constructors refuse what cannot run.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::{Error, Result, types};
use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::{Expr, Kind, Op, SortKey};

use crate::operators::join::{Join, as_equalities};
use crate::operators::over::{Over, Trigger};
use crate::operators::watermark;
use crate::settings::Settings;
use crate::source::memory::Batches;
use crate::source::{Column, Sampled, Table, Watermark};
use crate::window::{BOUND_NAMES, START, Windows};

/// The most operators in a plan, with its views written out.
pub const MAX_NODES: usize = 10_000;
/// The most operators from a plan's result to a table.
pub const MAX_DEPTH: usize = 1000;

/// Returns the three columns that a window function adds.
pub(crate) fn bounds(ty: &DataType) -> [Column; 3] {
    BOUND_NAMES.map(|name| Column { name: name.into(), ty: ty.clone() })
}

/// An operator, its inputs and its columns.
#[derive(Clone, PartialEq)]
pub struct Plan {
    /// What the operator does.
    pub node: Node,
    /// The plans that it reads.
    pub inputs: Vec<Plan>,
    /// The columns of its rows.
    pub columns: Vec<Column>,
    /// How far an event time in the operator's result may be behind the watermark of its inputs. This is set only for
    /// an operator with state, and only if an operator above uses that time.
    pub lag: Option<i64>,
}

/// What an operator does. Its expressions are over the columns of its inputs, side by side.
#[derive(Clone, PartialEq)]
pub enum Node {
    /// Reads a table, with the watermark that a window above uses.
    Scan(Arc<Table>, Option<Watermark>),
    /// Computes columns.
    Project(Vec<Expr>),
    /// Keeps the rows where a condition is true.
    Filter(Expr),
    /// Adds a column, with a row for each element of an array.
    Unnest {
        /// The array.
        list: Expr,
        /// Whether an empty or NULL array gives one row with NULL.
        outer: bool,
    },
    /// Joins each row of the first input, the probe side, with its matches in the second, the build side, which must
    /// end.
    HashJoin {
        /// The pairs of values that must be equal. The first of each is over the probe side alone, and the second over
        /// the build side.
        keys: Vec<(Expr, Expr)>,
        /// For a left join, the rest of its condition.
        outer: Option<Expr>,
    },
    /// Adds the bounds of each window that a row counts in.
    Window(Expr, Windows),
    /// Adds the bounds of each row's session.
    Sessions(Sessions),
    /// Adds each row's sequence number, which orders the rows of the input.
    SequenceNumber,
    /// Adds values that are computed from the rows around each row.
    Over(Box<Over>),
    /// Aggregates count windows, with the accumulators of the `OVER`'s only frame. Its columns are the keys, the
    /// accumulators and the bounds.
    Counts(Box<Over>, Windows),
    /// A symmetric join, which keeps rows of both inputs and matches them as they come.
    Join(Box<Join>),
    /// Groups rows. Its columns are the keys, the accumulators and, if it groups by window, the bounds.
    Aggregate(Aggregate),
    /// Gives the rows of each input in turn.
    Union,
    /// Orders rows, or keeps some of them.
    Sort(Sort),
    /// Computes all its inputs again and again until none changes, and gives the one with this index.
    Recursive(usize),
    /// Gives an input of the [`Node::Recursive`] above it, as it was in the previous round.
    Variable(usize),
}

/// See [`Node::Aggregate`].
#[derive(Clone, PartialEq)]
pub struct Aggregate {
    /// The keys, other than the window's bounds.
    pub keys: Vec<Expr>,
    /// The state of each group.
    pub accumulators: Vec<Accumulator>,
    /// The windows that it groups by.
    pub windows: Option<Windows>,
    /// If the windows are sessions of its keys, their time and gap.
    pub sessions: Option<(Expr, i64)>,
    /// If there is no window, the ticks for which a key that gets no rows is kept.
    pub ttl: Option<i64>,
    /// Whether windows give their groups as they fill, for `EMIT ON UPDATE`.
    pub open: bool,
}

/// See [`Node::Sessions`].
#[derive(Clone, PartialEq)]
pub struct Sessions {
    /// The keys. Each has sessions of its own.
    pub keys: Vec<Expr>,
    /// The event time.
    pub time: Expr,
    /// The most ticks between two rows of a session.
    pub gap: i64,
}

/// `ORDER BY`, `OFFSET` and `LIMIT`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sort {
    /// The order. Ties stay in input order.
    pub keys: Vec<SortKey>,
    /// How many rows are skipped.
    pub offset: usize,
    /// The most rows to keep.
    pub limit: Option<usize>,
}

impl Node {
    /// Returns the expressions that the operator evaluates.
    fn exprs(&self) -> Vec<&Expr> {
        match self {
            Node::Project(exprs) => exprs.iter().collect(),
            Node::Filter(expr) | Node::Unnest { list: expr, .. } | Node::Window(expr, _) => vec![expr],
            Node::HashJoin { keys, outer } => keys.iter().flat_map(|(a, b)| [a, b]).chain(outer).collect(),
            Node::Sessions(sessions) => sessions.keys.iter().chain([&sessions.time]).collect(),
            Node::Over(over) | Node::Counts(over, _) => over.exprs().collect(),
            Node::Join(join) => {
                join.keys.iter().flatten().chain(join.times.iter().flatten()).chain(&join.rest).collect()
            }
            Node::Aggregate(aggregate) => aggregate
                .keys
                .iter()
                .chain(aggregate.accumulators.iter().flat_map(|accumulator| &accumulator.args))
                .collect(),
            Node::Sort(sort) => sort.keys.iter().map(|key| &key.value).collect(),
            Node::Scan(..) | Node::SequenceNumber | Node::Union | Node::Recursive(_) | Node::Variable(_) => vec![],
        }
    }
}

impl Plan {
    /// Makes a plan of exactly this operator, with no checks or rewrites.
    pub fn new(node: Node, inputs: Vec<Plan>, columns: Vec<Column>) -> Plan {
        Plan { node, inputs, columns, lag: None }
    }

    /// Reads all the columns of a table's source.
    pub fn scan(table: Arc<Table>) -> Plan {
        let columns = table.fields.iter().map(|f| Column { name: f.name().clone(), ty: f.data_type().clone() });
        let columns = columns.collect();
        Plan::new(Node::Scan(table, None), vec![], columns)
    }

    /// Makes a plan that gives constant rows.
    pub fn constant(batch: RecordBatch) -> Plan {
        Plan::scan(Batches::new("VALUES", batch.schema().fields().clone(), vec![batch]).into_table())
    }

    pub(crate) fn above(self, node: Node, added: impl IntoIterator<Item = Column>) -> Plan {
        let columns = self.columns.iter().cloned().chain(added).collect();
        Plan::new(node, vec![self], columns)
    }

    /// Returns one of the plan's columns as an expression.
    pub fn column(&self, index: usize) -> Expr {
        Expr::column(index, self.columns[index].ty.clone())
    }

    /// Returns some of the plan's columns with their names, ready for [`Plan::project`].
    pub fn named(&self, indices: impl IntoIterator<Item = usize>) -> Vec<(String, Expr)> {
        indices.into_iter().map(|index| (self.columns[index].name.clone(), self.column(index))).collect()
    }

    /// Returns the plan's columns as Arrow's fields.
    pub fn fields(&self) -> Fields {
        self.columns.iter().map(|column| Field::new(&column.name, column.ty.clone(), true)).collect()
    }

    /// Computes named columns.
    pub fn project(mut self, outputs: Vec<(String, Expr)>) -> Plan {
        let columns = outputs.iter().map(|(name, expr)| Column { name: name.clone(), ty: expr.ty.clone() }).collect();
        let exprs: Vec<Expr> = outputs.into_iter().map(|(_, expr)| expr).collect();
        if exprs.iter().map(Expr::as_column).eq((0..self.columns.len()).map(Some)) {
            self.columns = columns;
            return self;
        }
        Plan::new(Node::Project(exprs), vec![self], columns)
    }

    /// Keeps the rows that meet a condition. An equality between the two sides of an inner join below becomes a key of
    /// that join.
    pub fn filter(mut self, condition: Expr) -> Result<Plan> {
        let mut rest = vec![];
        for conjunct in condition.condition()?.conjuncts() {
            self.limit_ranks(&conjunct);
            let mut is_absorbed = true;
            for term in as_equalities(conjunct.clone()).iter().filter(|term| **term != Expr::literal(true)) {
                is_absorbed &= self.absorb(term)?;
            }
            if !is_absorbed {
                rest.push(conjunct);
            }
        }
        Ok(if rest.is_empty() { self } else { self.above(Node::Filter(Expr::connect(Op::And, rest)), []) })
    }

    /// Adds a row for each element of `list`.
    pub fn unnest(self, name: &str, list: Expr, outer: bool) -> Result<Plan> {
        let DataType::List(element) = &list.ty else {
            return Err(Error::query(format!("UNNEST takes an ARRAY, not {}", types::name(&list.ty))).near("unnest"));
        };
        let column = Column { name: name.into(), ty: element.data_type().clone() };
        Ok(self.above(Node::Unnest { list, outer }, [column]))
    }

    /// Adds the bounds of the windows that hold `time`.
    pub fn window(mut self, time: Expr, windows: Windows, settings: &Settings) -> Result<Plan> {
        self.refuse_updates("a window")?;
        watermark::attach(&mut self, &time, settings)?;
        Ok(self.above(Node::Window(time.clone(), windows), bounds(&time.ty)))
    }

    /// Adds the bounds of each row's session.
    pub fn sessions(mut self, keys: Vec<Expr>, time: Expr, gap: &Expr, settings: &Settings) -> Result<Plan> {
        self.refuse_updates("a window")?;
        let gap = crate::window::ticks(gap, &time.ty, "session gap")?;
        if gap <= 0 {
            return Err(Error::query("a session's gap must be more than zero").near("session"));
        }
        watermark::attach(&mut self, &time, settings)?;
        let (keys, bounds) = (keys.into_iter().map(Expr::into_key).collect::<Result<_>>()?, bounds(&time.ty));
        Ok(self.above(Node::Sessions(Sessions { keys, time, gap }), bounds))
    }

    /// Adds each row's sequence number, and returns that column too.
    pub(crate) fn with_sequence_number(self) -> (Plan, Expr) {
        let sequence_number = Expr::column(self.columns.len(), DataType::Int64);
        (self.above(Node::SequenceNumber, [Column { name: "place".into(), ty: DataType::Int64 }]), sequence_number)
    }

    /// Returns the names of the plan's columns.
    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Makes a `UNION ALL`, whose columns have the names of the first input's.
    pub fn union(inputs: Vec<Plan>) -> Result<Plan> {
        let mut columns = inputs[0].columns.clone();
        for (index, column) in columns.iter_mut().enumerate() {
            let values: Vec<Expr> = inputs.iter().map(|input| input.constant_or_column(index)).collect();
            column.ty = Expr::common_type(&values, &format!("the branches of UNION, in column \"{}\",", column.name))?;
        }
        let convert = |input: Plan| {
            let cast =
                |(index, column): (usize, &Column)| Ok((column.name.clone(), input.column(index).cast(&column.ty)?));
            let outputs = columns.iter().enumerate().map(cast).collect::<Result<_>>()?;
            Ok(input.project(outputs))
        };
        let inputs = inputs.into_iter().map(convert).collect::<Result<_>>()?;
        Ok(Plan::new(Node::Union, inputs, columns))
    }

    fn constant_or_column(&self, index: usize) -> Expr {
        match &self.node {
            Node::Project(exprs) if exprs[index].as_literal().is_some() => exprs[index].clone(),
            _ => self.column(index),
        }
    }

    /// Adds an `ORDER BY`.
    pub fn sort(self, keys: Vec<SortKey>) -> Plan {
        self.above(Node::Sort(Sort { keys, ..Sort::default() }), [])
    }

    /// Returns true if the plan is an `ORDER BY` that keeps every row.
    pub(crate) fn only_sorts(&self) -> bool {
        matches!(self.node, Node::Sort(Sort { offset: 0, limit: None, .. }))
    }

    /// Adds an `OFFSET` and a `LIMIT`.
    pub fn limit(mut self, offset: usize, limit: Option<usize>) -> Plan {
        if matches!(self.node, Node::Project(_)) && self.inputs[0].only_sorts() {
            self.inputs = vec![self.inputs.remove(0).limit(offset, limit)];
            return self;
        }
        if !self.only_sorts() {
            self = self.above(Node::Sort(Sort::default()), []);
        }
        if let Node::Sort(sort) = &mut self.node {
            (sort.offset, sort.limit) = (offset, limit);
        }
        self
    }

    /// If a column is a bound of the topmost windows in the plan, returns those windows and its position in
    /// [`BOUND_NAMES`].
    pub(crate) fn bound(&self, column: usize) -> Option<(Windows, usize)> {
        let which = || (column + BOUND_NAMES.len()).checked_sub(self.columns.len());
        let passed = || (column < self.inputs[0].columns.len()).then(|| self.inputs[0].bound(column))?;
        let bound = match &self.node {
            Node::Window(_, windows) => Some((*windows, which()?)),
            Node::Sessions(sessions) => Some((Windows::instants(&sessions.time.ty), which()?)),
            Node::Aggregate(aggregate) => Some((aggregate.windows?.unfilled(), which()?)),
            Node::Project(exprs) => self.inputs[0].bound(exprs[column].unzoned().as_column()?),
            Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } | Node::SequenceNumber => passed(),
            Node::Over(over) => passed().filter(|_| over.trigger == Trigger::Window),
            Node::Join(join) => join.bound(&self.inputs, column),
            Node::Union => {
                self.inputs[0].bound(column).filter(|b| self.inputs.iter().all(|i| i.bound(column) == Some(*b)))
            }
            Node::Scan(..) | Node::Sort(_) | Node::Counts(..) | Node::Recursive(_) | Node::Variable(_) => None,
        };
        bound.filter(|(windows, which)| !(windows.are_counts() || (windows.are_instants() && *which == START)))
    }

    /// If a value says which of some windows a row is in, as `window_end` does, returns those windows.
    pub(crate) fn fixed_by(&self, value: &Expr) -> Option<Windows> {
        let (windows, which) = self.bound(value.as_column()?)?;
        (which != START || !windows.is_cumulative()).then_some(windows)
    }

    /// If a value is a column of some tables, or a field of one, returns what their samples showed of it.
    pub fn sampled(&self, value: &Expr) -> Vec<Sampled> {
        let Some(column) = value.as_column() else {
            let (Kind::Call(kernel), [row, name]) = (&value.kind, &value.args[..]) else { return vec![] };
            let name = name.as_text().filter(|_| &*kernel.name == "get_field").map(str::to_lowercase);
            let fields = self.sampled(row).into_iter().flat_map(|row| row.fields);
            return fields
                .filter(|(field_name, _)| Some(field_name) == name.as_ref())
                .map(|(_, field)| field)
                .collect();
        };
        match (&self.node, &self.inputs[..]) {
            (Node::Scan(table, _), _) => vec![table.source.sampled(column)],
            (Node::Project(exprs), [input]) => input.sampled(&exprs[column]),
            (Node::Union, inputs) => inputs.iter().flat_map(|input| input.sampled(value)).collect(),
            (Node::Aggregate(_) | Node::Counts(..) | Node::Recursive(_), _) => vec![],
            (_, [first, ..]) if column < first.columns.len() => first.sampled(value),
            (Node::Unnest { list, .. }, [input]) => input.sampled(list),
            (_, [first, second]) => second.sampled(&second.column(column - first.columns.len())),
            _ => vec![],
        }
    }

    /// Returns true if `test` holds for the plan or for any plan below it.
    pub fn any(&self, test: &impl Fn(&Plan) -> bool) -> bool {
        test(self) || self.inputs.iter().any(|input| input.any(test))
    }

    /// Returns true if the plan's rows never end.
    pub fn is_unbounded(&self) -> bool {
        match &self.node {
            Node::Scan(table, _) => table.source.is_unbounded(),
            Node::Sort(Sort { limit: Some(_), keys, .. }) if keys.is_empty() && !self.inputs[0].updates() => false,
            _ => self.inputs.iter().any(Plan::is_unbounded),
        }
    }

    /// Returns true if it could give other rows each time that it runs, because it calls a function such as `random()`.
    pub fn is_volatile(&self) -> bool {
        self.any(&|plan| plan.node.exprs().into_iter().any(Expr::is_volatile))
    }

    /// Returns the columns that can fail and that a job computes only when a step needs them. Whatever stands before
    /// such a step is their guard.
    pub fn fallible_columns(&self) -> BTreeSet<usize> {
        match &self.node {
            Node::Project(exprs) => {
                let below = self.inputs[0].fallible_columns();
                let can_fail = |expr: &Expr| !expr.is_safe() || expr.columns().iter().any(|at| below.contains(at));
                (0..exprs.len()).filter(|column| can_fail(&exprs[*column])).collect()
            }
            Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } | Node::Window(..) | Node::SequenceNumber => {
                self.inputs[0].fallible_columns()
            }
            Node::Union => self.inputs.iter().flat_map(Plan::fallible_columns).collect(),
            _ => BTreeSet::new(),
        }
    }

    /// Returns the number of its operators.
    pub fn operator_count(&self) -> usize {
        1 + self.inputs.iter().map(Plan::operator_count).sum::<usize>()
    }

    /// Refuses a plan past the limits on its size.
    pub fn within_limits(self) -> Result<Plan> {
        fn measure(plan: &Plan) -> (usize, usize) {
            plan.inputs.iter().map(measure).fold((1, 1), |(nodes, depth), (n, d)| (nodes + n, depth.max(d + 1)))
        }
        let (nodes, depth) = measure(&self);
        if nodes > MAX_NODES || depth > MAX_DEPTH {
            let message = format!("the query has more than {MAX_NODES} steps, or more than {MAX_DEPTH} in a row");
            return Err(Error::query(message).hint("write an inner result to a file with COPY, and read that"));
        }
        if self.columns.len() > types::MAX_COLUMNS {
            return Err(Error::query(format!("the query has more than {} columns", types::MAX_COLUMNS)));
        }
        Ok(self)
    }
}
