//! Guesses how many rows a plan gives, from what its sources know of themselves.
//!
//! Conditions are taken to be independent, and values to be spread evenly. Only speed depends on a guess, never a
//! result.

mod selectivity;

use arrow::datatypes::DataType;
use tailrace_expr::Expr;
use tailrace_plan::join::JoinKind;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::{ColumnStatistics, Table};

use self::selectivity::number;
use crate::join_graph::{JoinGraph, JoinInput, KeyClass};

/// The rows that a stream, or a source of unknown size, is taken to have.
const UNKNOWN_ROWS: f64 = 1e9;
/// The size of a row of a source that knows only its bytes.
const BYTES_PER_ROW: f64 = 32.0;
/// The elements that an array is taken to have.
const ARRAY_LENGTH: f64 = 4.0;

/// What a plan is expected to give.
#[derive(Clone)]
pub struct Estimate {
    pub rows: f64,
    /// The rows that it would give if no filter dropped any, and each join on keys of which nothing is known matched
    /// all pairs.
    pub unfiltered_rows: f64,
    pub columns: Vec<ColumnEstimate>,
}

/// What is expected of the values of a column or an expression.
#[derive(Clone, Copy)]
pub struct ColumnEstimate {
    /// How many distinct values it is drawn from. A filter on another column leaves this as it is.
    pub domain: f64,
    /// Whether `domain` was counted or sampled. If not, it is only an upper bound.
    pub is_measured: bool,
    /// The least and the greatest value, of a number, a date or a time.
    pub range: Option<(f64, f64)>,
    pub null_fraction: f64,
    /// Whether its values are likely to be spread as `domain` says, although that was not measured. That holds for the
    /// keys of groups, and for integers that have about as many possible values as rows.
    pub is_key_like: bool,
    /// The mean length of its values, if those have no fixed one and the source knows it.
    pub text_bytes: Option<f64>,
}

impl ColumnEstimate {
    /// A column of which only the number of rows is known.
    fn unknown(rows: f64) -> ColumnEstimate {
        ColumnEstimate {
            domain: rows.max(1.0),
            is_measured: false,
            range: None,
            null_fraction: 0.05,
            is_key_like: false,
            text_bytes: None,
        }
    }

    /// Returns the bytes that one of its values, of this type, takes in memory.
    pub fn bytes(&self, ty: &DataType) -> f64 {
        const USUAL_TEXT_BYTES: f64 = 48.0;
        match ty.primitive_width() {
            Some(bytes) => bytes as f64,
            None if *ty == DataType::Boolean => 1.0,
            None => self.text_bytes.unwrap_or(0.0).max(USUAL_TEXT_BYTES),
        }
    }

    fn from_statistics(statistics: &ColumnStatistics, ty: &DataType, rows: f64) -> ColumnEstimate {
        let mut column = ColumnEstimate::unknown(rows);
        column.range = statistics.min.as_ref().and_then(number).zip(statistics.max.as_ref().and_then(number));
        column.text_bytes = statistics.value_bytes.map(|bytes| bytes as f64);
        if let Some(nulls) = statistics.null_count {
            column.null_fraction = (nulls as f64 / rows).min(1.0);
        }
        if let Some(distinct) = statistics.distinct_count {
            column.domain = (distinct as f64).max(1.0);
            column.is_measured = true;
        } else if let Some((low, high)) = column.range.filter(|_| ty.is_integer() || *ty == DataType::Date32) {
            // With several rows for each possible value, nearly all of those occur.
            column.domain = column.domain.min(high - low + 1.0).max(1.0);
            column.is_measured = column.domain * 2.0 <= rows;
            column.is_key_like = high - low <= 8.0 * rows;
        }
        column
    }
}

/// Describes some values that a join equates, one from each of `inputs`.
pub fn key_class(inputs: Vec<usize>, members: &[ColumnEstimate]) -> KeyClass {
    /// Where nothing is measured, the smaller side's values are taken to repeat this often, so that known keys come
    /// first.
    const UNKNOWN_REPEATS: f64 = 1.5;
    let least = members.iter().map(|member| member.domain).fold(f64::INFINITY, f64::min);
    let measured = members.iter().filter(|member| member.is_measured).map(|member| member.domain).reduce(f64::max);
    let is_guess = measured.is_none() && !members.iter().any(|member| member.is_key_like);
    KeyClass { inputs, domain: measured.unwrap_or(least / UNKNOWN_REPEATS).max(1.0), is_guess }
}

impl Estimate {
    pub fn of(plan: &Plan) -> Estimate {
        let mut inputs = Vec::from_iter(plan.inputs.iter().map(Estimate::of));
        let mut estimate = match &plan.node {
            Node::Scan(table, _) => Estimate::of_table(table),
            Node::Variable(_) | Node::Recursive(_) => Estimate::of_rows(UNKNOWN_ROWS),
            Node::Project(exprs) => {
                Estimate { columns: exprs.iter().map(|expr| inputs[0].value(expr)).collect(), ..inputs.remove(0) }
            }
            Node::Filter(condition) => inputs.remove(0).filtered(condition),
            Node::HashJoin { keys, outer, .. } => {
                let kind = if outer.is_some() { JoinKind::Left } else { JoinKind::Inner };
                Estimate::of_join(&inputs, keys.iter().map(|(probe, build)| (probe, build)), kind)
            }
            Node::Join(join) => Estimate::of_join(&inputs, join.keys[0].iter().zip(&join.keys[1]), join.kind),
            Node::Aggregate(aggregate) if aggregate.windows.is_none() => inputs[0].grouped(&aggregate.keys),
            Node::Aggregate(_) | Node::Counts(..) => Estimate::of_rows(inputs[0].rows / 2.0),
            Node::Union => {
                let unfiltered_rows = inputs.iter().map(|input| input.unfiltered_rows).sum();
                let column = |at: usize| ColumnEstimate {
                    text_bytes: inputs.iter().filter_map(|input| input.columns[at].text_bytes).reduce(f64::max),
                    ..ColumnEstimate::unknown(unfiltered_rows)
                };
                let columns = (0..plan.columns.len()).map(column).collect();
                Estimate { rows: inputs.iter().map(|input| input.rows).sum(), unfiltered_rows, columns }
            }
            Node::Sort(sort) => {
                let limit = sort.limit.map_or(f64::INFINITY, |limit| limit as f64);
                let input = inputs.remove(0);
                Estimate { rows: input.rows.min(limit), unfiltered_rows: input.unfiltered_rows.min(limit), ..input }
            }
            Node::Unnest { .. } => {
                let input = inputs.remove(0);
                let unfiltered_rows = input.unfiltered_rows * ARRAY_LENGTH;
                Estimate { rows: input.rows * ARRAY_LENGTH, unfiltered_rows, ..input }
            }
            Node::Window(..) | Node::Sessions(_) | Node::SequenceNumber | Node::Over(_) => inputs.remove(0),
        };
        estimate.rows = estimate.rows.clamp(1.0, UNKNOWN_ROWS * UNKNOWN_ROWS);
        estimate.columns.resize(plan.columns.len(), ColumnEstimate::unknown(estimate.unfiltered_rows));
        estimate
    }

    fn of_rows(rows: f64) -> Estimate {
        Estimate { rows, unfiltered_rows: rows, columns: vec![] }
    }

    fn of_table(table: &Table) -> Estimate {
        let source = &table.source;
        if source.is_unbounded() {
            return Estimate::of_rows(UNKNOWN_ROWS);
        }
        let statistics = source.statistics();
        let by_size = || source.size_bytes().map_or(UNKNOWN_ROWS, |bytes| bytes as f64 / BYTES_PER_ROW);
        let rows = statistics.as_ref().map_or_else(by_size, |statistics| statistics.rows as f64).max(1.0);
        let mut columns = vec![ColumnEstimate::unknown(rows); table.fields.len()];
        let known = statistics.iter().flat_map(|statistics| &statistics.columns);
        for ((column, field), known) in columns.iter_mut().zip(&table.fields).zip(known) {
            *column = ColumnEstimate::from_statistics(known, field.data_type(), rows);
        }
        if let [key] = table.key[..] {
            columns[key] = ColumnEstimate { domain: rows, is_measured: true, ..columns[key] };
        }
        Estimate { columns, ..Estimate::of_rows(rows) }
    }

    fn of_join<'a>(sides: &[Estimate], keys: impl Iterator<Item = (&'a Expr, &'a Expr)>, kind: JoinKind) -> Estimate {
        let (left, right) = (&sides[0], &sides[1]);
        let class = |(a, b)| key_class(vec![0, 1], &[left.value(a), right.value(b)]);
        let inputs = sides.iter().map(|side| side.join_input(0.0)).collect();
        let graph = JoinGraph { inputs, classes: keys.map(class).collect(), conditions: vec![] };
        let matches = graph.matches(&[0], 1);
        let matched = matches.clamp(0.05, 0.9);
        let rows = match kind {
            JoinKind::Inner => left.rows * matches,
            JoinKind::Left => left.rows * matches.max(1.0),
            JoinKind::Right => (left.rows * matches).max(right.rows),
            JoinKind::Full => (left.rows * matches.max(1.0)).max(right.rows),
            JoinKind::Semi => left.rows * matched,
            JoinKind::Anti => left.rows * (1.0 - matched),
        };
        let padded = |column: &ColumnEstimate| match kind.keeps(0) {
            true => ColumnEstimate { null_fraction: 1.0 - matched, ..*column },
            false => *column,
        };
        let columns = left.columns.iter().copied().chain(right.columns.iter().map(padded)).collect();
        Estimate {
            rows,
            unfiltered_rows: graph.most_rows().max(left.unfiltered_rows).max(right.unfiltered_rows),
            columns,
        }
    }

    /// Returns what is expected of the groups of these rows.
    pub fn grouped(&self, keys: &[Expr]) -> Estimate {
        let columns = Vec::from_iter(keys.iter().map(|key| ColumnEstimate { is_key_like: true, ..self.value(key) }));
        let combinations: f64 = columns.iter().map(|column| column.domain).product();
        // Nobody groups by a unique key, so a group has two rows at least.
        let groups = |rows: f64| combinations.min(rows / 2.0).max(1.0);
        Estimate { rows: groups(self.rows), unfiltered_rows: groups(self.unfiltered_rows), columns }
    }

    /// Returns what is expected of an expression over these rows.
    pub fn value(&self, expr: &Expr) -> ColumnEstimate {
        if let Some(column) = expr.unwidened().as_column() {
            return self.columns[column];
        }
        let domain = expr.columns().into_iter().map(|column| self.columns[column].domain).fold(1.0, f64::max);
        let text_bytes =
            expr.columns().into_iter().filter_map(|column| self.columns[column].text_bytes).reduce(f64::max);
        ColumnEstimate {
            text_bytes,
            ..ColumnEstimate::unknown(if expr.ty == DataType::Boolean { domain.min(2.0) } else { domain })
        }
    }

    /// Describes these rows as an input of a join that passes on so many bytes of each.
    pub fn join_input(&self, row_bytes: f64) -> JoinInput {
        JoinInput { rows: self.rows, unfiltered_rows: self.unfiltered_rows, row_bytes }
    }
}
