//! Converts a plan to a relation. The largest parts that a job can run are cut off as feeds.
//!
//! A relation has its plan's columns in the same positions, but those that nothing above needs may be NULL.

mod clock;
mod purity;
mod timed;

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, find_or_push};
use tailrace_expr::{self as expr, Expr, SortKey};

use self::purity::{refuse_volatile, volatile};
use super::{Expansion, Folding, Op, Relation, columns, fresh_id, magic, substitute};
use crate::operators::join::{Join, JoinKind, TimeBound};
use crate::operators::layer::JobLimits;
use crate::operators::node::{self, Aggregate, Node, Plan, Sessions, Sort};
use crate::operators::over::{Over, Rank, Trigger};
use crate::operators::watermark;
use crate::settings::Settings;

/// A query as views run it.
pub struct Definition {
    /// The query's rows.
    pub relation: Relation,
    /// The parts of the query that jobs must run.
    pub feeds: Vec<Feed>,
}

/// A part of a query that a job runs.
pub struct Feed {
    /// The feed's id in [`Op::Feed`].
    pub id: u64,
    /// The plan that the job runs.
    pub plan: Plan,
    /// True if a retention retires the rows by their event time. That time is then an extra first column, which the
    /// relation lacks.
    pub retired: bool,
    /// The rows that the feed's reader needs, if that is a Top-N.
    pub top: Option<Top>,
}

/// A Top-N: the first rows of each key.
#[derive(Clone, PartialEq)]
pub struct Top {
    /// The columns of the key.
    pub keys: Vec<Expr>,
    /// The order, by columns.
    pub order: Vec<SortKey>,
    /// The kind of rank, which is one that ties share.
    pub rank: Rank,
    /// The greatest rank that is wanted.
    pub limit: usize,
}

impl Top {
    /// Describes a ranking with a limit, over a feed that has just the columns `kept` of its input. Returns `None`
    /// unless its keys and order are plain columns.
    fn of(over: &Over, kept: &ColumnSet) -> Option<Top> {
        let column = |value: &Expr| {
            let is_plain = tailrace_common::types::is_scalar(&value.ty) && !matches!(value.ty, DataType::Interval(_));
            Some(Expr::column(kept.range(..value.as_column().filter(|_| is_plain)?).count(), value.ty.clone()))
        };
        let term = |key: &SortKey| Some(SortKey { value: column(&key.value)?, ..key.clone() });
        Some(Top {
            limit: over.limit.filter(|limit| *limit > 0 && over.all_frames().next().is_none())? as usize,
            keys: over.keys.iter().map(column).collect::<Option<_>>()?,
            order: over.order.iter().map(term).collect::<Option<_>>()?,
            rank: if over.ranks[0] == Rank::Dense { Rank::Dense } else { Rank::Sparse },
        })
    }
}

impl Definition {
    /// Splits `plan` into feeds and the relation that views maintain over them.
    pub fn new(plan: &Plan, limits: JobLimits, settings: &Settings) -> Result<Definition> {
        let mut converter = Converter { limits, settings, feeds: vec![] };
        let relation = converter.convert(plan, &(0..plan.columns.len()).collect())?;
        refuse_volatile(&relation)?;
        if limits.retires && !converter.feeds.iter().any(|feed| feed.retired) {
            return Err(Error::query("retention counts back from a watermark, and the view reads no stream")
                .hint("to let a table's rows leave, write WHERE ts > now() - INTERVAL '1 day'")
                .near("retention"));
        }
        Ok(Definition { relation: magic::apply(&relation), feeds: converter.feeds })
    }
}

type ColumnSet = BTreeSet<usize>;

struct Converter<'a> {
    limits: JobLimits,
    settings: &'a Settings,
    feeds: Vec<Feed>,
}

fn types(plan: &Plan) -> Vec<DataType> {
    plan.columns.iter().map(|column| column.ty.clone()).collect()
}

fn reads<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> ColumnSet {
    exprs.into_iter().flat_map(Expr::columns).collect()
}

/// Returns the columns of `plan` as expressions over a row that has just the columns `kept`. The others are NULL.
fn spread(plan: &Plan, kept: &ColumnSet) -> Vec<Expr> {
    let mut outputs: Vec<Expr> = plan.columns.iter().map(|column| Expr::null(&column.ty)).collect();
    kept.iter().enumerate().for_each(|(at, column)| outputs[*column] = Expr::column(at, outputs[*column].ty.clone()));
    outputs
}

/// Collects distinct values as the columns of a row.
#[derive(Default)]
struct RowBuilder(Vec<Expr>);

impl RowBuilder {
    fn column(&mut self, value: &Expr) -> Expr {
        let index = find_or_push(&mut self.0, value.clone(), PartialEq::eq);
        Expr::column(index, value.ty.clone())
    }
}

/// Returns the columns that are bounds of a window, each with which bound it is.
fn bounds(plan: &Plan) -> impl Iterator<Item = (usize, Expr)> {
    (0..plan.columns.len()).filter_map(|column| Some((plan.bound(column)?.1, plan.column(column))))
}

impl Converter<'_> {
    fn is_feed(&self, plan: &Plan) -> bool {
        plan.is_job(self.limits) && plan.refuse_unbounded_order().is_ok()
    }

    fn convert(&mut self, plan: &Plan, needs: &ColumnSet) -> Result<Relation> {
        if self.is_feed(plan) {
            return self.feed(plan, needs, None);
        }
        match &plan.node {
            Node::Scan(table, _) => {
                let id = table.source.stored().ok_or_else(|| Error::internal("a source is neither stored nor read"))?;
                // Sessions in different time zones share the arrangements of one relation.
                let rows = Relation::new(Op::Stored(id), vec![], table.source.stored_types().to_vec());
                let outputs = columns(&rows.types).into_iter().zip(types(plan)).map(|(value, ty)| value.cast(&ty));
                Ok(rows.project(outputs.collect::<Result<_>>()?))
            }
            Node::Project(exprs) => {
                let wanted =
                    |(at, expr): (usize, &Expr)| if needs.contains(&at) { expr.clone() } else { Expr::null(&expr.ty) };
                let outputs: Vec<Expr> = exprs.iter().enumerate().map(wanted).collect();
                clock::project(self.convert(&plan.inputs[0], &reads(&outputs))?, &outputs)
            }
            Node::Filter(condition) => {
                clock::filter(self.convert(&plan.inputs[0], &(needs | &reads([condition])))?, needs, condition)
            }
            Node::Unnest { list, outer } => self.expand(plan, needs, list, |list| Expansion::Unnest(list, *outer)),
            Node::Window(time, windows) if !windows.are_counts() => {
                self.expand(plan, needs, time, |time| Expansion::Windows(time, windows.unfilled()))
            }
            Node::Sessions(sessions) => {
                let (input, read) = (&plan.inputs[0], reads(sessions.keys.iter().chain([&sessions.time])));
                let needs = needs.range(..input.columns.len()).copied().chain(read).collect();
                Ok(timed::with_sessions(self.convert(input, &needs)?, sessions))
            }
            Node::Join(join)
                if let (TimeBound::Nearest { forward, strict, .. }, Some(times)) = (join.time_bound, &join.times) =>
            {
                let ([left, right], width) = ([&plan.inputs[0], &plan.inputs[1]], plan.inputs[0].columns.len());
                let used = needs | &reads(&join.rest);
                let used = used.range(..width).copied().chain(reads(join.keys[0].iter().chain([&times[0]]))).collect();
                // Which of the right rows of one time is taken goes by all their values.
                let sides = [self.convert(left, &used)?, self.convert(right, &(0..right.columns.len()).collect())?];
                Ok(timed::asof_join(sides, join, times, forward, strict))
            }
            Node::SequenceNumber => {
                let width = plan.inputs[0].columns.len();
                let rows = self.convert(&plan.inputs[0], &needs.range(..width).copied().collect())?;
                let outputs = columns(&rows.types).into_iter().chain([Expr::literal(0i64)]).collect();
                Ok(rows.project(outputs))
            }
            Node::HashJoin { keys, outer } => {
                let kind = if outer.is_some() { JoinKind::Left } else { JoinKind::Inner };
                self.join(plan, needs, kind, keys.clone(), outer.clone())
            }
            Node::Join(join) if matches!(join.time_bound, TimeBound::Unbounded(_) | TimeBound::Window) => {
                let Join { kind, keys: [left, right], rest, time_bound, .. } = &**join;
                let mut keys: Vec<_> = left.iter().cloned().zip(right.iter().cloned()).collect();
                if *time_bound == TimeBound::Window {
                    let theirs: Vec<_> = bounds(&plan.inputs[1]).collect();
                    let pair =
                        |(which, bound)| Some((bound, theirs.iter().find(|(other, _)| *other == which)?.1.clone()));
                    keys.extend(bounds(&plan.inputs[0]).filter_map(pair));
                }
                self.join(plan, needs, *kind, keys, rest.clone())
            }
            Node::Aggregate(aggregate) => match aggregate.sessions.clone() {
                None => self.aggregate(plan, &plan.inputs[0], needs, aggregate),
                Some((time, gap)) => {
                    let added = node::bounds(&time.ty);
                    let sessions = Node::Sessions(Sessions { keys: aggregate.keys.clone(), time, gap });
                    self.aggregate(plan, &plan.inputs[0].clone().above(sessions, added), needs, aggregate)
                }
            },
            Node::Over(over) => self.over(&plan.inputs[0], needs, (**over).clone(), &types(plan)),
            Node::Sort(Sort { offset: 0, limit: None, .. }) => self.convert(&plan.inputs[0], needs),
            Node::Sort(Sort { keys, offset, limit }) => {
                let last = limit.map(|limit| limit.saturating_add(*offset).min(1 << 62) as u64);
                let over =
                    Over { ranks: vec![Rank::Row], limit: last, ..Over::new(vec![], keys.clone(), Trigger::End) };
                let types = [types(plan), vec![DataType::Int64]].concat();
                let mut outputs = columns(&types);
                let ranked = self.over(&plan.inputs[0], needs, over, &types)?;
                let past = Expr::literal((*offset).min(1 << 62) as i64);
                let conditions =
                    outputs.pop().filter(|_| *offset > 0).map(|rank| Expr::binary(expr::Op::Greater, rank, past));
                Ok(Relation::select(vec![ranked], Vec::from_iter(conditions.transpose()?), outputs))
            }
            Node::Union => {
                let inputs = plan.inputs.iter().map(|input| self.narrow(input, needs));
                Ok(Relation::union(inputs.collect::<Result<_>>()?).project(spread(plan, needs)))
            }
            Node::Variable(index) => Ok(Relation::new(Op::Variable(*index), vec![], types(plan))),
            Node::Recursive(which) => {
                let whole = |input: &Plan| self.convert(input, &(0..input.columns.len()).collect());
                let definitions = plan.inputs.iter().map(whole).collect::<Result<_>>()?;
                Ok(Relation::new(Op::Recursive(*which, self.settings.recursion_limit), definitions, types(plan)))
            }
            Node::Window(..) | Node::Join(_) | Node::Counts(..) => {
                Err(Error::unsupported("keeping up COUNT_WINDOW or an interval join over rows that change")
                    .hint("read a stream instead of a table, or run it as a one-off SELECT"))
            }
        }
    }

    /// Converts `plan` to a relation that has only the columns in `needs`.
    fn narrow(&mut self, plan: &Plan, needs: &ColumnSet) -> Result<Relation> {
        Ok(self.convert(plan, needs)?.project(needs.iter().map(|column| plan.column(*column)).collect()))
    }

    fn feed(&mut self, plan: &Plan, needs: &ColumnSet, top: Option<Top>) -> Result<Relation> {
        let (mut rows, mut outputs) = (plan.clone(), plan.named(needs.iter().copied()));
        // A changelog must have a column.
        outputs.extend(needs.is_empty().then(|| ("row".into(), Expr::literal(true))));
        let types = outputs.iter().map(|(_, value)| value.ty.clone()).collect();
        let retired = self.limits.retires && plan.is_unbounded();
        if retired {
            let (timed, time) = rows.with_event_time();
            let time = time.ok_or_else(|| {
                Error::query("retention needs each stream of the view to have an event time")
                    .hint("add this to the stream's columns: WATERMARK FOR ts AS ts - INTERVAL '5' SECOND")
                    .near("retention")
            })?;
            rows = watermark::attached(&timed, &time, self.settings).unwrap_or(timed);
            outputs.insert(0, ("event time".into(), time));
        }
        let rows = rows.project(outputs);
        let id = self
            .feeds
            .iter()
            .find(|feed| feed.plan == rows && feed.top == top)
            .map(|feed| feed.id)
            .unwrap_or_else(|| self.feeds.push_mut(Feed { id: fresh_id(), plan: rows, retired, top }).id);
        Ok(Relation::new(Op::Feed(id), vec![], types).project(spread(plan, needs)))
    }

    fn expand(
        &mut self,
        plan: &Plan,
        needs: &ColumnSet,
        by: &Expr,
        how: impl Fn(Expr) -> Expansion,
    ) -> Result<Relation> {
        let (input, width) = (&plan.inputs[0], plan.inputs[0].columns.len());
        let mut kept = &needs.range(..width).copied().collect::<ColumnSet>() | &reads([by]);
        let rows = self.narrow(input, &kept)?;
        let expansion = how(substitute(std::slice::from_ref(by), &spread(input, &kept)).remove(0));
        kept.extend(width..plan.columns.len());
        let types = kept.iter().map(|column| plan.columns[*column].ty.clone()).collect();
        Ok(Relation::new(Op::Expand(expansion), vec![rows], types).project(spread(plan, &kept)))
    }

    fn join(
        &mut self,
        plan: &Plan,
        needs: &ColumnSet,
        kind: JoinKind,
        keys: Vec<(Expr, Expr)>,
        rest: Option<Expr>,
    ) -> Result<Relation> {
        let width = plan.inputs[0].columns.len();
        let equal = |(left, right): (Expr, Expr)| {
            Expr::op(expr::Op::Equal, [left, right.renumber(|column| width + column)], DataType::Boolean)
        };
        let mut conditions: Vec<Expr> =
            keys.into_iter().map(equal).chain(rest.into_iter().flat_map(Expr::conjuncts)).collect();
        conditions.retain(|condition| *condition != Expr::literal(true));
        let used = needs | &reads(&conditions);
        let side_needs: [ColumnSet; 2] =
            [used.range(..width).copied().collect(), used.range(width..).map(|c| c - width).collect()];
        let sides = [self.narrow(&plan.inputs[0], &side_needs[0])?, self.narrow(&plan.inputs[1], &side_needs[1])?];
        let conditions: Vec<Expr> =
            conditions.iter().map(|c| c.renumber(|column| used.range(..column).count())).collect();
        let (width, both) = (side_needs[0].len(), [&sides[0].types[..], &sides[1].types].concat());
        let [left, right] = sides;
        // This makes the join with its sides swapped, and then puts the columns back in their order.
        let swapped = |kind: JoinKind| {
            let moved = |column: usize| if column < width { column + right.types.len() } else { column - width };
            let conditions = conditions.iter().map(|condition| condition.renumber(moved)).collect();
            let types = [&right.types[..], if kind.pairs() { &left.types } else { &[] }].concat();
            let output = |(column, ty): (usize, &DataType)| match moved(column) {
                at if at < types.len() => Expr::column(at, ty.clone()),
                _ => Expr::null(ty),
            };
            let outputs = both.iter().enumerate().map(output).collect();
            Relation::new(Op::Outer(kind, conditions), vec![right.clone(), left.clone()], types).project(outputs)
        };
        let outer = |kind: JoinKind| {
            let types = if kind.pairs() { both.clone() } else { left.types.clone() };
            Relation::new(Op::Outer(kind, conditions.clone()), vec![left.clone(), right.clone()], types)
        };
        let joined = match kind {
            JoinKind::Inner => Relation::select(vec![left.clone(), right.clone()], conditions.clone(), columns(&both)),
            JoinKind::Right => swapped(JoinKind::Left),
            JoinKind::Full => Relation::union(vec![outer(JoinKind::Left), swapped(JoinKind::Anti)]),
            _ => outer(kind),
        };
        Ok(joined.project(spread(plan, if kind.pairs() { &used } else { &side_needs[0] })))
    }

    fn aggregate(&mut self, plan: &Plan, input: &Plan, needs: &ColumnSet, aggregate: &Aggregate) -> Result<Relation> {
        let mut row = RowBuilder::default();
        let keys: Vec<Expr> = aggregate.keys.iter().map(|key| row.column(key)).collect();
        let (results, first_bound) = (keys.len()..keys.len() + aggregate.accumulators.len(), row.0.len());
        let given = |which: usize| match aggregate.sessions {
            Some(_) => Some(input.column(plan.inputs[0].columns.len() + which)),
            None => bounds(input).find(|(other, _)| *other == which).map(|(_, bound)| bound),
        };
        let bound = |(which, column): (usize, &crate::source::Column)| {
            given(which).map_or(Expr::null(&column.ty), |bound| row.column(&bound))
        };
        let bounds: Vec<Expr> = plan.columns[results.end..].iter().enumerate().map(bound).collect();
        let (key_count, filled) = (row.0.len(), aggregate.windows.filter(|windows| windows.fill > 0));
        let mut accumulators =
            if needs.range(results).next().is_some() { aggregate.accumulators.clone() } else { vec![] };
        // Arguments stand after the keys, even if they are keys too.
        let mut args = RowBuilder::default();
        for arg in accumulators
            .iter_mut()
            .filter(|accumulator| key_count == 0 || filled.is_some() || !accumulator.counts_rows())
            .flat_map(|accumulator| &mut accumulator.args)
        {
            *arg = args.column(arg);
        }
        let values = [row.0, args.0].concat();
        let mut rows = clock::project(self.convert(input, &reads(&values))?, &values)?;
        let key_columns = columns(&rows.types[..key_count]);
        let empty_groups = match filled {
            Some(windows) => {
                let which = bounds.iter().position(|bound| bound.as_column() == Some(first_bound));
                let from_start = which.and_then(|which| windows.distance_from_start(which)).ok_or_else(|| {
                    Error::unsupported("keeping up FILL over rows that change, on the clock of a time zone")
                        .hint("cast the time to TIMESTAMP, or run it as a one-off SELECT")
                        .near("fill")
                })?;
                let (groups, times) = (rows.clone().project(key_columns.clone()), self.window_times(input)?);
                Some(timed::empty_windows(groups, (first_bound, from_start), &windows, times)?)
            }
            None => (key_count == 0).then(|| Relation::row(vec![])),
        };
        if let Some(groups) = empty_groups {
            // An extra row that no accumulator counts keeps a group in existence.
            let nothing = key_columns.into_iter().chain(rows.types[key_count..].iter().map(Expr::null)).collect();
            rows = Relation::union(vec![rows, groups.project(nothing)]);
        }
        let types = rows.types[..key_count]
            .iter()
            .cloned()
            .chain(accumulators.iter().map(|accumulator| accumulator.result_type()))
            .collect();
        let result = |(at, accumulator): (usize, &tailrace_expr::aggregate::Accumulator)| match at < accumulators.len()
        {
            true => Expr::column(key_count + at, accumulator.result_type()),
            false => Expr::null(&accumulator.result_type()),
        };
        let outputs =
            keys.into_iter().chain(aggregate.accumulators.iter().enumerate().map(result)).chain(bounds).collect();
        Ok(Relation::new(Op::Fold(key_count, Folding::Groups(accumulators).into()), vec![rows], types).project(outputs))
    }

    /// Returns the times, as BIGINTs, of the rows that the topmost windows in `plan` are given.
    fn window_times(&mut self, plan: &Plan) -> Result<Relation> {
        match (&plan.node, plan.inputs.first()) {
            (Node::Window(time, _), Some(input)) => {
                Ok(self.convert(input, &reads([time]))?.project(vec![time.clone().retype(DataType::Int64)]))
            }
            (_, input) => self.window_times(input.ok_or_else(|| Error::internal("FILL has no windows"))?),
        }
    }

    /// Converts an `OVER`. `types` are those of the input's columns and then of the results.
    fn over(&mut self, input: &Plan, needs: &ColumnSet, mut over: Over, types: &[DataType]) -> Result<Relation> {
        let mut input = input.clone();
        let width = input.columns.len();
        let mut row = RowBuilder::default();
        if over.trigger == Trigger::Window {
            over.keys.extend(bounds(&input).map(|(_, bound)| bound));
        }
        let is_feed = input.is_job(self.limits) && !input.updates();
        if is_feed && over.ranks == [Rank::Row] && over.all_frames().all(|frame| !frame.by_range) {
            let (numbered, sequence_number) = input.with_sequence_number();
            input = numbered;
            over.order.push(SortKey::ascending(sequence_number));
        }
        let written = over.clone();
        let appends = is_feed && !self.limits.retires;
        std::mem::take(&mut over.keys).iter().for_each(|key| _ = row.column(key));
        let (keys, mut values) = (row.0.len(), RowBuilder::default());
        over.exprs_mut().for_each(|expr| *expr = values.column(expr));
        let mut carried = |column: usize| match row.0.iter().position(|key| key.as_column() == Some(column)) {
            _ if !needs.contains(&column) => Expr::null(&types[column]),
            Some(key) => Expr::column(key, types[column].clone()),
            None => values.column(&input.column(column)).renumber(|at| keys + at),
        };
        let mut outputs: Vec<Expr> = (0..width).map(&mut carried).collect();
        let mut values = [row.0, values.0].concat();
        let top = Top::of(&written, &reads(&values)).filter(|_| appends && self.is_feed(&input));
        // The job computes a volatile value once, such as the `PROCTIME()` that says which row is a key's last.
        if is_feed && values.iter().any(|value| volatile(value).is_some()) {
            input = input.project(values.into_iter().map(|value| (String::new(), value)).collect());
            values = columns(&self::types(&input));
        }
        let read = reads(&values);
        let rows = if top.is_some() { self.feed(&input, &read, top) } else { self.convert(&input, &read) }?;
        let rows = clock::project(rows, &values)?;
        outputs.extend(columns(&types[width..]).iter().map(|result| result.renumber(|at| rows.types.len() + at)));
        let types = [&rows.types[..], &types[width..]].concat();
        let folding = Folding::Over { over: over.into(), appends };
        Ok(Relation::new(Op::Fold(keys, folding.into()), vec![rows], types).project(outputs))
    }
}
