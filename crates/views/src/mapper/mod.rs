//! Filters and projects rows. Columns that only pass through are copied as bytes; those that expressions read are
//! decoded, and go through the same compiled loops as a job's.

mod range;

use arrow::datatypes::{DataType, Field};
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result};
use tailrace_exec::Evaluator;
use tailrace_expr::{Expr, Op};
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::memory::Batches;
use tailrace_plan::view::Expansion;

pub(crate) use self::range::{BoundRow, SortedRows};
pub use self::range::{RangeFilter, RangeLookup};
use crate::codec;
use crate::row::{self, Row};

/// The most parts that a row is made from.
const PARTS: usize = 3;

/// A projection that copies columns from up to three rows, called parts, without decoding them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Projection(Vec<Run>);

/// Consecutive columns of one part.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Run {
    part: usize,
    columns: std::ops::Range<usize>,
    is_last: bool,
}

impl Projection {
    /// Selects `columns`, which are numbered consecutively through parts that have `widths` columns.
    pub fn new(widths: &[usize], columns: impl IntoIterator<Item = usize>) -> Projection {
        let mut runs: Vec<Run> = vec![];
        for mut column in columns {
            let mut part = 0;
            while column >= widths[part] {
                (column, part) = (column - widths[part], part + 1);
            }
            let first = runs
                .pop_if(|run| run.part == part && run.columns.end == column)
                .map_or(column, |run| run.columns.start);
            runs.push(Run { part, columns: first..column + 1, is_last: column + 1 == widths[part] });
        }
        Projection(runs)
    }

    /// Writes the projected row to `bytes`, and returns it.
    #[inline]
    pub fn apply<'a>(&self, parts: [&[u8]; PARTS], bytes: &'a mut Vec<u8>) -> &'a [u8] {
        bytes.clear();
        // For each part, the bytes after the last run, and the number of their first column.
        let mut left = parts.map(|part| (part, 0));
        for Run { part, columns, is_last } in &self.0 {
            let (rest, first) =
                Some(left[*part]).filter(|(_, first)| *first <= columns.start).unwrap_or((parts[*part], 0));
            let rest = row::split(rest, columns.start - first).1;
            let (run, rest) = if *is_last { (rest, &[][..]) } else { row::split(rest, columns.len()) };
            bytes.extend_from_slice(run);
            left[*part] = (rest, columns.end);
        }
        bytes
    }
}

/// Expands, filters and projects rows.
pub struct Mapper {
    /// The evaluator of the expressions, if there are any, and the columns that it reads.
    compiled: Option<(Evaluator, Vec<(usize, DataType)>)>,
    constants: Row,
    /// Assembles the output from the input row, the constants and the computed columns.
    projection: Projection,
    arguments: MapperArguments,
}

/// The arguments of [`Mapper::new`], which are serialised so that another process compiles the mapper for its own
/// processor.
type MapperArguments = (Wire<Vec<DataType>>, Option<Expansion>, Vec<Expr>, Vec<Expr>, Settings);

impl Serialize for Mapper {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.arguments.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Mapper {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Mapper, D::Error> {
        let (types, expansion, conditions, outputs, settings) = MapperArguments::deserialize(deserializer)?;
        Mapper::new(&types, expansion.as_ref(), &conditions, &outputs, &settings).map_err(serde::de::Error::custom)
    }
}

impl Mapper {
    /// Creates a mapper for rows of `types`. The expressions may also read the columns that `expansion` adds.
    pub fn new(
        types: &[DataType],
        expansion: Option<&Expansion>,
        conditions: &[Expr],
        outputs: &[Expr],
        settings: &Settings,
    ) -> Result<Mapper> {
        let copied = |output: &Expr| output.unwidened().as_column().filter(|column| *column < types.len());
        let (constants, computed): (Vec<&Expr>, Vec<&Expr>) =
            outputs.iter().filter(|output| copied(output).is_none()).partition(|output| output.as_literal().is_some());
        let (mut next_constant, mut next_computed) = (types.len().., types.len() + constants.len()..);
        let position = |output: &Expr| {
            copied(output)
                .or_else(|| if output.as_literal().is_some() { next_constant.next() } else { next_computed.next() })
        };
        let projection =
            Projection::new(&[types.len(), constants.len(), computed.len()], outputs.iter().filter_map(position));
        outputs.iter().try_for_each(|output| codec::check(&output.ty))?;
        let arguments =
            (Wire(types.to_vec()), expansion.cloned(), conditions.to_vec(), outputs.to_vec(), settings.clone());
        let mut mapper = Mapper { compiled: None, constants: codec::constants(constants)?, projection, arguments };
        if expansion.is_some() || !conditions.is_empty() || !computed.is_empty() {
            // Views share computations whatever they call the columns, so error messages cannot name a column.
            let field = |ty: &DataType| Field::new("…", ty.clone(), true);
            let rows = Plan::scan(Batches::new("", types.iter().map(field).collect(), vec![]).into_table());
            let rows = match expansion.cloned() {
                Some(Expansion::Unnest(list, outer)) => rows.unnest("element", list, outer)?,
                Some(Expansion::Windows(time, windows)) => rows.window(time, windows, &Settings::default())?,
                None => rows,
            };
            let named = computed.into_iter().map(|output| (String::new(), output.clone())).collect();
            let plan = rows.filter(Expr::connect(Op::And, conditions.to_vec()))?.project(named);
            let evaluator = Evaluator::new(&plan, settings)?;
            let needs = evaluator.needs().map(|column| (column, types[column].clone())).collect();
            mapper.compiled = Some((evaluator, needs));
        }
        Ok(mapper)
    }

    /// Calls `take` with each output row and the index of its input row. Returns the rows on which an expression
    /// failed.
    pub fn run<'a>(
        &self,
        rows: usize,
        row: impl Fn(usize) -> &'a [u8],
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<Vec<(usize, Error)>> {
        let mut bytes = vec![];
        let mut give = |at: usize, computed: &[u8]| {
            take(at, self.projection.apply([row(at), &self.constants, computed], &mut bytes))
        };
        let Some((evaluator, needs)) = &self.compiled else {
            (0..rows).for_each(|at| give(at, &[]));
            return Ok(vec![]);
        };
        let results = evaluator.run(codec::decode((0..rows).map(&row), needs)?, rows)?;
        let mut origins = results.origins.values().iter();
        codec::encode(&results.columns, results.origins.len(), |computed| {
            if let Some(origin) = origins.next() {
                give(*origin as usize, computed);
            }
        })?;
        Ok(results.failures)
    }
}
