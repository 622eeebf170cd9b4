//! Point queries: statements that seek one key of an index, and filter and project the few rows there.
//!
//! The values of an `INSERT` are one too, which seeks nothing.
//!
//! One is planned and compiled once for all values of its parameters, and runs on the caller's thread. Whatever it
//! cannot do, such as reporting a failure or reading many rows, it leaves to the general path.

use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use tailrace_common::{Result, types};
use tailrace_expr::Expr;
use tailrace_plan::node::{Node, Plan, Sort};
use tailrace_plan::view::{columns, substitute};
use tailrace_sql::Placeholder;
use tailrace_views::row::Row;
use tailrace_views::{Bytes, Mapper, codec};

use super::launcher::Launcher;
use crate::runtime::context::StatementContext;
use crate::tables::stored::MOST_ROWS_WITHOUT_JOB;

pub struct PointQuery {
    /// Where its rows are. Without that, it has one row of no columns.
    sought: Option<SoughtKey>,
    /// Makes the result of a stored row that is followed by the placeholders' values.
    mapper: Mapper,
    limit: usize,
    schema: SchemaRef,
    /// The position and the type of each of the result's columns.
    outputs: Vec<(usize, DataType)>,
}

struct SoughtKey {
    /// The ids of the table or view, and of its arrangement in which the key is sought.
    table: u64,
    index: u64,
    /// The value of each leading column of the index.
    key: Vec<KeyPart>,
}

impl SoughtKey {
    /// Returns the key's rows, unless they are many or the statement cannot read the index.
    fn rows(&self, values: &[Row], launcher: &Launcher) -> Result<Option<Bytes>> {
        let Some(snapshot) = launcher.rows_in(self.table, self.index)? else { return Ok(None) };
        let part = |part: &'_ KeyPart| match part {
            KeyPart::Constant(value) => value.clone(),
            KeyPart::Placeholder(index) => values[*index].clone(),
        };
        let key = self.key.iter().map(part).reduce(|key, part| Row::joined(&key, &part)).unwrap_or(Row::new(&[]));
        let mut found = Bytes::default();
        if tailrace_views::row::has_null(&key) {
            return Ok(Some(found));
        }
        let mut scan = snapshot.seek(&key);
        scan.fill(&mut found, MOST_ROWS_WITHOUT_JOB);
        Ok((!scan.has_more()).then_some(found))
    }
}

enum KeyPart {
    Constant(Row),
    Placeholder(usize),
}

/// A plan of filters and projections, as conditions and outputs over the columns of the table that it scans.
struct Flattened<'a> {
    scan: &'a Plan,
    conditions: Vec<Expr>,
    outputs: Vec<Expr>,
    limit: usize,
}

impl Flattened<'_> {
    fn of(plan: &Plan) -> Option<Flattened<'_>> {
        const MOST_NODES: usize = 2000;
        let mut flat = match (&plan.node, &plan.inputs[..]) {
            (Node::Scan(..), _) => {
                let outputs = Vec::from_iter((0..plan.columns.len()).map(|column| plan.column(column)));
                return Some(Flattened { scan: plan, conditions: vec![], outputs, limit: usize::MAX });
            }
            (Node::Project(_) | Node::Filter(_) | Node::Sort(_), [input]) => Flattened::of(input)?,
            _ => return None,
        };
        match &plan.node {
            Node::Project(exprs) => flat.outputs = substitute(exprs, &flat.outputs),
            Node::Filter(condition) if flat.limit == usize::MAX => {
                flat.conditions.extend(substitute(&condition.clone().conjuncts(), &flat.outputs))
            }
            Node::Sort(Sort { keys, offset: 0, limit: Some(limit) }) if keys.is_empty() => {
                flat.limit = flat.limit.min(*limit)
            }
            _ => return None,
        }
        (flat.conditions.iter().chain(&flat.outputs).map(Expr::size).sum::<usize>() <= MOST_NODES).then_some(flat)
    }

    /// Returns the position of a condition that fixes a column, and the value that it gives it.
    fn fixed(&self, column: usize) -> Option<(usize, KeyPart)> {
        self.conditions.iter().enumerate().find_map(|(at, condition)| {
            let (a, b) = condition.as_equality()?;
            let (_, value) =
                [(a, b), (b, a)].into_iter().find(|(side, _)| side.unwidened().as_column() == Some(column))?;
            let constant = || codec::constants([value]).ok().map(KeyPart::Constant);
            Some((at, Placeholder::index_of(value.unwidened()).map(KeyPart::Placeholder).or_else(constant)?))
        })
    }
}

/// Replaces each placeholder with a column, counting from `first`.
fn with_placeholders_from(first: usize, expr: &Expr) -> Expr {
    match Placeholder::index_of(expr) {
        Some(index) => Expr::column(first + index, expr.ty.clone()),
        None => Expr {
            kind: expr.kind.clone(),
            args: expr.args.iter().map(|arg| with_placeholders_from(first, arg)).collect(),
            ty: expr.ty.clone(),
        },
    }
}

/// Returns the values of a statement's placeholders, unless one has another type than it was planned with.
pub fn values_of(placeholders: &[Placeholder], context: &StatementContext) -> Option<Vec<Row>> {
    let functions = context.settings.context(context.settings.now_micros);
    let value =
        |placeholder: &Placeholder| codec::constants([&placeholder.value(&context.parameters, &functions)?]).ok();
    placeholders.iter().map(value).collect()
}

impl PointQuery {
    /// Compiles a plan that has `placeholders`, if it is a point query. Rows hold -0.0 as 0.0, so unless the results
    /// `are_stored`, none may be a float that is computed.
    pub fn new(
        plan: &Plan,
        placeholders: &[Placeholder],
        are_stored: bool,
        context: &StatementContext,
    ) -> Option<PointQuery> {
        let mut flat = Flattened::of(plan)?;
        let Node::Scan(table, None) = &flat.scan.node else { return None };
        let table = table.source.stored()?;
        let fixed_prefix = |key: &[usize]| Vec::from_iter(key.iter().map_while(|column| flat.fixed(*column)));
        let indexes = Launcher::new(context).indexes(table).ok()?.into_iter().rev();
        let (index, fixed) = indexes
            .map(|index| (index.clone(), fixed_prefix(index.layout.key())))
            .max_by_key(|(_, fixed)| fixed.len())?;
        let (used, key): (Vec<usize>, Vec<KeyPart>) = fixed.into_iter().unzip();
        flat.conditions =
            (0..).zip(flat.conditions).filter(|(at, _)| !used.contains(at)).map(|(_, rest)| rest).collect();

        let stored = index.layout.order.iter().map(|column| flat.scan.columns[*column].ty.clone());
        let types = Vec::from_iter(stored.chain(placeholders.iter().map(|placeholder| placeholder.ty.clone())));
        let inputs = columns(&types);
        let inputs = Vec::from_iter(index.layout.positions().into_iter().map(|(position, _)| inputs[position].clone()));
        let over_row = |exprs: &[Expr]| {
            Vec::from_iter(substitute(exprs, &inputs).iter().map(|expr| with_placeholders_from(inputs.len(), expr)))
        };
        let (conditions, outputs) = (over_row(&flat.conditions), over_row(&flat.outputs));
        let is_exact = |output: &Expr| {
            output.as_column().is_some_and(|column| column < inputs.len())
                || (types::is_scalar(&output.ty) && !output.ty.is_floating())
        };
        let is_point = !key.is_empty()
            && !conditions.iter().chain(&outputs).any(Expr::is_volatile)
            && (are_stored || outputs.iter().all(is_exact));
        let mapper = is_point.then(|| Mapper::new(&types, None, &conditions, &outputs, &context.settings))?.ok()?;
        let (schema, limit) = (Schema::new(plan.fields()).into(), flat.limit);
        let outputs = outputs.into_iter().map(|output| output.ty).enumerate().collect();
        Some(PointQuery { sought: Some(SoughtKey { table, index: index.id, key }), mapper, limit, schema, outputs })
    }

    /// Compiles a plan that projects one row of no columns to the values that are to be stored.
    pub fn of_values(plan: &Plan, placeholders: &[Placeholder], context: &StatementContext) -> Option<PointQuery> {
        let outputs = Vec::from_iter(Flattened::of(plan)?.outputs.iter().map(|value| with_placeholders_from(0, value)));
        let types = Vec::from_iter(placeholders.iter().map(|placeholder| placeholder.ty.clone()));
        let is_pure = !outputs.iter().any(Expr::is_volatile);
        let mapper = is_pure.then(|| Mapper::new(&types, None, &[], &outputs, &context.settings))?.ok()?;
        Some(PointQuery { sought: None, mapper, limit: 1, schema: Schema::empty().into(), outputs: vec![] })
    }

    /// Returns the results as rows, or `None` if the general path must compute them.
    pub fn run(&self, values: &[Row], launcher: &Launcher) -> Result<Option<Bytes>> {
        let (mut found, mut results) = (Bytes::default(), Bytes::default());
        match &self.sought {
            Some(sought) if let Some(rows) = sought.rows(values, launcher)? => found = rows,
            Some(_) => return Ok(None),
            None => found.push(&[]),
        }
        let suffix = Vec::from_iter(values.iter().flat_map(|value| value.iter().copied()));
        let rows = Vec::from_iter(found.iter().map(|row| Row::joined(row, &suffix)));
        let take = |_, result: &[u8]| {
            if results.iter().len() < self.limit {
                results.push(&[result]);
            }
        };
        let has_failed = !self.mapper.run(rows.len(), |at| &rows[at], take).is_ok_and(|failures| failures.is_empty());
        launcher.context.guard.query.report.rows_read.fetch_add(rows.len() as u64, Relaxed);
        Ok((!has_failed).then_some(results))
    }

    /// Converts results to a batch.
    pub fn batch(&self, results: &Bytes) -> Result<RecordBatch> {
        Ok(RecordBatch::try_new(self.schema.clone(), codec::decode(results.iter(), &self.outputs)?)?)
    }
}
