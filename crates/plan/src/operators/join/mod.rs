//! Joins: which kind of operator a condition calls for, and what bounds the state of one over streams.

pub(crate) mod hash;
mod keys;
mod range;
mod terms;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::PROCTIME;
use tailrace_expr::functions::order::ordinal;
use tailrace_expr::{Expr, Op};

use self::keys::can_fail_past_widening;
pub use self::keys::{as_equalities, into_key};
pub use self::range::RangeBound;
use self::terms::{Terms, across, distance};
use crate::operators::node::{Node, Plan};
use crate::operators::watermark::{self, bare};
use crate::settings::Settings;
use crate::window::Windows;

/// Which rows a join gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinKind {
    /// The pairs that match.
    Inner,
    /// The pairs that match, and the left rows with no match.
    Left,
    /// The pairs that match, and the right rows with no match.
    Right,
    /// The pairs that match, and the rows of both sides with no match.
    Full,
    /// The left rows that have a match.
    Semi,
    /// The left rows that have no match.
    Anti,
}

impl JoinKind {
    /// Returns true if the join gives the unmatched rows of a side: 0 for the left, and 1 for the right.
    pub fn keeps(self, side: usize) -> bool {
        matches!((self, side), (JoinKind::Full, _) | (JoinKind::Left | JoinKind::Anti, 0) | (JoinKind::Right, 1))
    }

    /// Returns true if the join gives pairs, and not left rows alone.
    pub fn pairs(self) -> bool {
        !matches!(self, JoinKind::Semi | JoinKind::Anti)
    }
}

/// Which right rows of its key a left row can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeBound {
    /// The rows of the same window.
    Window,
    /// The rows whose time, less the left row's, is from the first number of ticks to the second.
    Within(i64, i64),
    /// All rows or, with a number of ticks, those that `state_ttl` has not dropped after so many.
    Unbounded(Option<i64>),
    /// The row that is nearest in time, either before or after the left row.
    Nearest {
        /// Whether the match comes after the left row.
        forward: bool,
        /// Whether an equal time does not count.
        strict: bool,
        /// The ticks for which a key that gets no rows is kept.
        ttl: Option<i64>,
    },
}

/// A symmetric join, which keeps rows of both inputs.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Join {
    /// Which rows the join gives.
    pub kind: JoinKind,
    /// Values that must be equal: a list over each input alone.
    pub keys: [Vec<Expr>; 2],
    /// The time of each input, over that input's columns alone.
    pub times: Option<[Expr; 2]>,
    /// Whether each time has a watermark.
    pub timed: [bool; 2],
    /// Which rows can match.
    pub time_bound: TimeBound,
    /// The rest of the condition, over both inputs' columns.
    pub rest: Option<Expr>,
    /// The side whose rows are dropped before they are kept, unless the other side has their key. That other side is
    /// read for its keys first.
    pub reduced_side: Option<usize>,
}

impl Join {
    /// If a column of a window join is a bound of its windows, returns them and which bound. A side that can be NULL
    /// has none.
    pub(crate) fn bound(&self, inputs: &[Plan], column: usize) -> Option<(Windows, usize)> {
        let width = inputs[0].columns.len();
        let side = usize::from(column >= width);
        let bound = inputs[side].bound(column - side * width)?;
        let left = || (0..width).find_map(|column| inputs[0].bound(column)).map(|(windows, _)| windows);
        let agrees = side == 0 || self.kind == JoinKind::Right || left() == Some(bound.0);
        (self.time_bound == TimeBound::Window && !self.kind.keeps(1 - side) && agrees).then_some(bound)
    }

    /// Returns how far behind the watermark a side's time may be in the join's results.
    pub(crate) fn lag(&self, width: usize, time: &Expr) -> Option<i64> {
        let [left, right] = self.times.as_ref().filter(|_| self.timed.contains(&true))?;
        let side = [bare(left).clone(), bare(right).renumber(|column| width + column)]
            .iter()
            .position(|known| known == time)?;
        let same_ticks = types::tick_nanos(&left.ty) == types::tick_nanos(&time.ty);
        match (self.time_bound, side) {
            (TimeBound::Within(_, high), 0) => Some(high.max(0)),
            (TimeBound::Within(low, _), 1) => Some(-low.min(0)),
            (TimeBound::Nearest { forward: false, .. }, 0) | (TimeBound::Nearest { forward: true, .. }, 1) => Some(0),
            _ => None,
        }
        .filter(|_| same_ticks)
    }
}

impl Plan {
    /// Joins two plans. `later` has conditions that a filter above an inner join will apply.
    pub fn join(
        self,
        right: Plan,
        kind: JoinKind,
        condition: Expr,
        later: &[Expr],
        settings: &Settings,
    ) -> Result<Plan> {
        let (width, mut inputs) = (self.columns.len(), [self, right]);
        let unbounded = inputs.each_ref().map(Plan::is_unbounded);
        let streams = [0, 1].map(|side| unbounded[side] && !inputs[side].updates());
        // Rows that can be taken back have no time after which they are settled.
        let revisable = inputs.iter().any(|input| input.updates() || input.changes()) && streams != [true; 2];
        // The keys of a join that the first release stored are part of its state.
        // A key is computed for every row, so a term that can fail becomes one only if no guard stands before it.
        let with_keys = |(index, term): (usize, Expr)| match !settings.is_legacy() && (index == 0 || term.is_safe()) {
            true => as_equalities(term),
            false => vec![term],
        };
        let conjuncts = Vec::from_iter(condition.condition()?.conjuncts().into_iter().enumerate().flat_map(with_keys));
        let condition = Expr::connect(Op::And, conjuncts.clone());
        let later = Vec::from_iter((1..).zip(later.iter().cloned()).flat_map(with_keys));
        let helps = |conjunct: &&Expr| {
            let is_key = into_key(conjunct, width).is_some() && !conjunct.args.iter().any(can_fail_past_widening);
            kind == JoinKind::Inner && (is_key || distance(conjunct, width).is_some())
        };
        let written_rest = Terms::new(conjuncts.clone(), width).rest;
        let mut terms = Terms::new(conjuncts.into_iter().chain(later.iter().filter(helps).cloned()).collect(), width);
        let mut plain = Terms { keys: terms.keys.clone(), rest: written_rest };
        plain.key_one_sided(width);
        let left_keys = Vec::from_iter(plain.keys.iter().map(|(key, _)| key.clone()));
        let seeks = kind == JoinKind::Semi && !unbounded[0] && inputs[0].is_worth_seeking(&left_keys, &inputs[1]);
        let looks_up = match kind {
            JoinKind::Inner => unbounded != [true; 2],
            JoinKind::Right => !unbounded[0],
            JoinKind::Left => !unbounded[1],
            JoinKind::Semi | JoinKind::Anti => {
                !unbounded[1] && plain.rest.is_empty() && (streams[0] || !revisable || seeks)
            }
            JoinKind::Full => false,
        };

        let (mut times, mut timed, mut time_bound) = (None, [false; 2], TimeBound::Unbounded(None));
        if !revisable && terms.take_window(&inputs) {
            time_bound = TimeBound::Window;
        } else if !revisable && let Some((side_times, within)) = terms.take_interval(width) {
            let attached = [0, 1].map(|side| watermark::attached(&inputs[side], &side_times[side], settings));
            let marked = attached.each_ref().map(Option::is_some);
            let is_range = !matches!(within, TimeBound::Within(low, high) if low == high);
            if marked == [true; 2] || !looks_up || (is_range && marked == [false; 2] && unbounded == [false; 2]) {
                timed = [
                    watermark::attach(&mut inputs[0], &side_times[0], settings)?,
                    watermark::attach(&mut inputs[1], &side_times[1], settings)?,
                ];
                (times, time_bound) = (Some(side_times), within);
            }
        }
        if time_bound == TimeBound::Unbounded(None) {
            terms = plain;
            let [left, right] = inputs;
            match kind {
                JoinKind::Semi if looks_up && seeks => return left.seek_matches(right, terms.keys, settings),
                JoinKind::Semi | JoinKind::Anti if looks_up => {
                    return left.filter_by_lookup(right, terms.keys, kind == JoinKind::Anti, settings);
                }
                _ if looks_up => return left.join_by_lookup(right, kind, condition),
                _ => inputs = [left, right],
            }
            if let Some((marked, side_times)) =
                with_times(&inputs, settings).filter(|_| unbounded.contains(&true) && !revisable)
            {
                let [left_width, right_width] = inputs.each_ref().map(|input| input.columns.len());
                let added = marked[0].columns.len() - left_width;
                let moved = |column: usize| if column < left_width { column } else { column + added };
                terms.rest = terms.rest.iter().map(|conjunct| conjunct.renumber(moved)).collect();
                let time_bound = TimeBound::Unbounded(watermark::ttl(&side_times[0], settings));
                let joined = stream_join(marked, kind, terms, Some(side_times), [true; 2], time_bound);
                let outputs = joined.named((0..left_width + if kind.pairs() { right_width } else { 0 }).map(moved));
                return Ok(joined.project(outputs));
            }
        }
        terms.key_one_sided(width);
        Ok(stream_join(inputs, kind, terms, times, timed, time_bound))
    }

    /// Makes a left join that keeps the rows of both sides, and so takes any condition.
    pub(crate) fn left_join(self, right: Plan, keys: Vec<(Expr, Expr)>, rest: Expr) -> Plan {
        stream_join(
            [self, right],
            JoinKind::Left,
            Terms { keys, rest: vec![rest] },
            None,
            [false; 2],
            TimeBound::Unbounded(None),
        )
    }

    /// Joins each row with the nearest of its key in `right`, by the one inequality in `condition`.
    pub fn asof_join(self, right: Plan, kind: JoinKind, condition: Expr, settings: &Settings) -> Result<Plan> {
        let width = self.columns.len();
        let mut terms = Terms::new(condition.condition()?.conjuncts(), width);
        terms.key_one_sided(width);
        let order = terms.rest.pop().and_then(|conjunct| across(&conjunct, width));
        let order = order.filter(|(op, ..)| *op != Op::NotEqual && terms.rest.is_empty());
        let (op, left_time, right_time) = order.ok_or_else(|| {
            Error::query("an ASOF join takes equalities, and one inequality between its sides")
                .hint("write ASOF JOIN b ON a.k = b.k AND a.ts >= b.ts")
                .near("on")
        })?;
        nearest([self, right], kind, terms, op, [left_time, right_time], settings)
    }

    /// Flink's `FOR SYSTEM_TIME AS OF time`: joins each row with the version of its key that held then.
    pub fn temporal_join(
        self,
        right: Plan,
        kind: JoinKind,
        time: Expr,
        condition: Expr,
        settings: &Settings,
    ) -> Result<Plan> {
        let (width, right_width) = (self.columns.len(), right.columns.len());
        if time.columns().iter().any(|column| *column >= width) || !matches!(time.ty, DataType::Timestamp(..)) {
            return Err(Error::query("FOR SYSTEM_TIME AS OF takes a time of the table on its left").near("join"));
        }
        if self.is_processing_time(&time) {
            if right.is_unbounded() {
                return Err(Error::unsupported("FOR SYSTEM_TIME AS OF PROCTIME() with a table that never ends")
                    .hint("join as of the left table's event time, or with a materialized view of the right one")
                    .near("join"));
            }
            return self.join(right, kind, condition, &[], settings);
        }
        let (right, key) = right.versions();
        let (right, version) = right.with_event_time();
        let version = version.ok_or_else(|| {
            Error::query("the table of FOR SYSTEM_TIME AS OF needs a WATERMARK, whose column says when a version began")
                .near("join")
        })?;
        let mut terms = Terms::new(condition.condition()?.conjuncts(), width);
        if !key.is_empty() {
            let names_key = |right_key: &Expr| right_key.columns().len() == 1 && key.contains(&right_key.columns()[0]);
            if !key.iter().all(|column| terms.keys.iter().any(|(_, right_key)| right_key.columns() == [*column])) {
                return Err(
                    Error::query("the condition of FOR SYSTEM_TIME AS OF must equate the whole primary key").near("on")
                );
            }
            for (left, right_key) in terms.keys.extract_if(.., |(_, right_key)| !names_key(right_key)) {
                terms.rest.push(Expr::op(
                    Op::Equal,
                    [left, right_key.renumber(|column| width + column)],
                    DataType::Boolean,
                ));
            }
        }
        let ty = Expr::common_type(&[time.clone(), version.clone()], "the times of the join")?;
        let joined =
            nearest([self, right], kind, terms, Op::GreaterOrEqual, [time.cast(&ty)?, version.cast(&ty)?], settings)?;
        let outputs = joined.named(0..width + right_width);
        Ok(joined.project(outputs))
    }

    pub(crate) fn is_processing_time(&self, time: &Expr) -> bool {
        match (&self.node, time.as_column()) {
            (Node::Project(exprs), Some(column)) => self.inputs[0].is_processing_time(exprs[column].unzoned()),
            (Node::Filter(_) | Node::HashJoin { .. }, Some(column)) if column < self.inputs[0].columns.len() => {
                self.inputs[0].is_processing_time(time)
            }
            _ => time.calls(PROCTIME),
        }
    }

    /// Returns every version of the plan's rows, and the columns of its primary key if it has one. Flink's versioned
    /// view keeps each key's latest row; the versions are the rows that it chooses from.
    fn versions(mut self) -> (Plan, Vec<usize>) {
        match &self.node {
            Node::Scan(table, _) => {
                let key = table.key.clone();
                (self, key)
            }
            Node::Over(over) if over.limit == Some(1) && over.order.first().is_some_and(|key| key.descending) => {
                let (key, input) = (over.keys.iter().filter_map(Expr::as_column).collect(), self.inputs.remove(0));
                let ranks =
                    self.columns[input.columns.len()..].iter().map(|rank| (rank.name.clone(), Expr::literal(1i64)));
                let outputs = input.named(0..input.columns.len()).into_iter().chain(ranks).collect();
                (input.project(outputs), key)
            }
            Node::Project(_) | Node::Filter(_) => {
                let (input, mut key) = self.inputs.remove(0).versions();
                if let Node::Project(exprs) = &self.node {
                    let position =
                        |column: &usize| exprs.iter().position(|expr| expr.unzoned().as_column() == Some(*column));
                    key = key.iter().map(position).collect::<Option<_>>().unwrap_or_default();
                }
                self.inputs.push(input);
                (self, key)
            }
            _ => (self, vec![]),
        }
    }
}

/// Returns both inputs with their event times, if `state_ttl` is set and both have a watermark.
fn with_times(inputs: &[Plan; 2], settings: &Settings) -> Option<([Plan; 2], [Expr; 2])> {
    settings.state_ttl_nanos?;
    let [(left, Some(a)), (right, Some(b))] = inputs.clone().map(Plan::with_event_time) else { return None };
    let times: [Expr; 2] = Expr::unify(vec![a, b], "").ok()?.try_into().ok()?;
    Some(([watermark::attached(&left, &times[0], settings)?, watermark::attached(&right, &times[1], settings)?], times))
}

fn nearest(
    mut inputs: [Plan; 2],
    kind: JoinKind,
    terms: Terms,
    op: Op,
    mut times: [Expr; 2],
    settings: &Settings,
) -> Result<Plan> {
    if !matches!(kind, JoinKind::Inner | JoinKind::Left) {
        return Err(Error::unsupported("an ASOF or temporal join that is neither inner nor left").near("join"));
    }
    inputs.iter().try_for_each(|input| input.refuse_updates("an ASOF or temporal join"))?;
    if !times[0].ty.is_temporal() && inputs.iter().any(Plan::is_unbounded) {
        let by = types::name(&times[0].ty);
        return Err(Error::unsupported(format!("an ASOF join by {by} on an input that never ends")).near("on"));
    }
    let (mut timed, ttl) = ([false; 2], watermark::ttl(&times[0], settings));
    for side in 0..2 {
        timed[side] = watermark::attach(&mut inputs[side], &times[side], settings)?;
    }
    if !matches!(times[0].ty, DataType::Timestamp(..)) {
        let unordered = || Error::unsupported(format!("an ASOF join by {}", types::name(&times[0].ty))).near("on");
        times = [ordinal(&times[0])?.ok_or_else(unordered)?, ordinal(&times[1])?.ok_or_else(unordered)?];
    }
    let (forward, strict) = (matches!(op, Op::Less | Op::LessOrEqual), matches!(op, Op::Less | Op::Greater));
    let time_bound = TimeBound::Nearest { forward, strict, ttl: ttl.filter(|_| timed == [true; 2]) };
    Ok(stream_join(inputs, kind, terms, Some(times), timed, time_bound))
}

fn stream_join(
    inputs: [Plan; 2],
    kind: JoinKind,
    terms: Terms,
    times: Option<[Expr; 2]>,
    timed: [bool; 2],
    time_bound: TimeBound,
) -> Plan {
    let columns = inputs[..1 + usize::from(kind.pairs())].iter().flat_map(|input| input.columns.clone()).collect();
    let rest = (!terms.rest.is_empty()).then(|| Expr::connect(Op::And, terms.rest));
    let keys = <(Vec<_>, Vec<_>)>::from_iter(terms.keys).into();
    Plan::new(
        Node::Join(Join { kind, keys, times, timed, time_bound, rest, reduced_side: None }.into()),
        inputs.into(),
        columns,
    )
}
