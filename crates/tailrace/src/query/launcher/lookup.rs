//! Joins a job's rows with an arrangement by looking each up. The worker that has a row reads the arrangement's batches
//! in place, so the row keeps its sequence number and its watermark.
//!
//! A kernel gives each row's matches as bytes, `UNNEST` repeats the row for each, and a kernel for
//! each column that is used decodes it.

use std::sync::Arc;

use arrow::array::{ArrayBuilder, ArrayRef, AsArray, BinaryBuilder, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use foldhash::HashMap;
use tailrace_common::wire::Wire;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::array;
use tailrace_expr::{Body, ColumnarValue, Expr, Purity, kernel};
use tailrace_plan::join::RangeBound;
use tailrace_plan::layer::JobLimits;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::view::{Definition, Op, Relation, substitute};
use tailrace_views::row::{self, Row};
use tailrace_views::{ArrangementSnapshot, Bytes, Layout, Mapper, RangeFilter, RangeLookup, codec};

use super::Launcher;
use super::read::Reads;
use crate::ingest::Maintenance;
use crate::tables::stored::no_snapshot;

/// The side of a join that is looked up, as a filter and a projection of a base relation.
struct LookupSide {
    base: Relation,
    /// The columns of `base` that the join's keys are.
    key: Vec<usize>,
    conditions: Vec<Expr>,
    /// The values that a match gives, apart from its keys.
    outputs: Vec<Expr>,
}

impl LookupSide {
    fn new(relation: &Relation, keys: usize) -> LookupSide {
        let (mut inputs, conditions, mut outputs) = relation.parts();
        let key: Option<Vec<usize>> = outputs[..keys].iter().map(|key| key.unwidened().as_column()).collect();
        match key.filter(|key| inputs.len() == 1 && (0..keys).all(|at| !key[..at].contains(&key[at]))) {
            Some(key) => LookupSide { base: inputs.remove(0), key, conditions, outputs: outputs.split_off(keys) },
            None => {
                let outputs = tailrace_plan::view::columns(&relation.types).split_off(keys);
                LookupSide { base: relation.clone(), key: Vec::from_iter(0..keys), conditions: vec![], outputs }
            }
        }
    }

    fn fits(&self, layout: &Layout) -> bool {
        layout.keys == self.key.len() && layout.key().iter().all(|column| self.key.contains(column))
    }
}

impl Launcher<'_> {
    fn looked_up(&self, plan: &Plan, keys: &[(Expr, Expr)], limits: JobLimits) -> Result<(Definition, LookupSide)> {
        let named = keys.iter().map(|(_, key)| (String::from("key"), key.clone()));
        let outputs = named.chain(plan.named(0..plan.columns.len())).collect();
        let definition = Definition::new(&plan.clone().project(outputs), limits, &self.context.settings)?;
        let table = LookupSide::new(&definition.relation, keys.len());
        Ok((definition, table))
    }

    /// Rewrites a join to look rows up in an arrangement that is maintained for it, as of the latest commit.
    /// `above` are the terms of the filters above the join, by whose inequalities it searches.
    pub fn lookup_live(&mut self, plan: &mut Plan, above: &[Expr]) -> Result<()> {
        let Node::HashJoin { keys, .. } = &plan.node else { return Ok(()) };
        let (definition, table) =
            self.looked_up(&plan.inputs[1], keys, JobLimits { watches_clock: true, ..JobLimits::default() })?;
        let existing = self
            .context
            .runtime
            .views
            .arrangements_of(&table.base)
            .into_iter()
            .find(|arrangement| table.fits(&arrangement.layout));
        let key = existing.map_or(table.key.clone(), |arrangement| arrangement.layout.key().to_vec());
        let view = self.keep(
            Definition { relation: table.base.clone(), ..definition },
            Some(&key),
            ("a look-up", &[]),
            Maintenance::default(),
        )?;
        let latest = self.context.runtime.views.lookup(&view.arrangement);
        if self.lines.is_none() {
            // A commit may have come between the view's first rows and the start of the watch on it.
            self.context.runtime.views.catch_up(view.arrangement.id, self.context.interrupt())?;
        }
        let bounds = plan.range_bounds(above);
        *plan = self.through(plan, &table, bounds, &view.arrangement.layout, &view.arrangement.name, latest)?;
        self.held.push(view);
        Ok(())
    }

    /// Rewrites a join with few probing rows to seek them in an index of a stored table. Returns false if there is no
    /// such index, or seeking would not pay.
    pub fn lookup_snapshot(&self, plan: &mut Plan, reads: &mut Reads) -> Result<bool> {
        let (Node::HashJoin { keys, .. }, [rows, other]) = (&plan.node, &plan.inputs[..]) else { return Ok(false) };
        if !other.is_worth_seeking(&Vec::from_iter(keys.iter().map(|(_, key)| key.clone())), rows) {
            return Ok(false);
        }
        let Ok((_, table)) = self.looked_up(other, keys, JobLimits::default()) else { return Ok(false) };
        let Op::Stored(id) = table.base.op else { return Ok(false) };
        let Some(index) = self.indexes(id)?.into_iter().find(|index| table.fits(&index.layout)) else {
            return Ok(false);
        };
        let rows = reads.of(&index);
        let snapshot = move || rows.get().cloned().ok_or_else(no_snapshot);
        *plan = self.through(plan, &table, vec![], &index.layout, &index.name, snapshot)?;
        Ok(true)
    }

    fn through(
        &self,
        plan: &Plan,
        table: &LookupSide,
        mut bounds: Vec<RangeBound>,
        layout: &Layout,
        name: &str,
        snapshot: impl Fn() -> Result<ArrangementSnapshot> + Send + Sync + 'static,
    ) -> Result<Plan> {
        let (Node::HashJoin { keys, outer }, rows) = (&plan.node, plan.inputs[0].clone()) else {
            return Ok(plan.clone());
        };
        let width = rows.columns.len();
        let stored = layout.columns();
        let outputs = substitute(&table.outputs, &layout.columns());
        let key_of = |column: &usize| Some(keys[table.key.iter().position(|key| key == column)?].0.clone());
        let (mut args, mut types): (Vec<Expr>, _) =
            (layout.key().iter().filter_map(key_of).collect(), layout.stored_types());
        // The rest of an outer join's condition is tried on each match, with the row's own columns after it.
        let mut conditions = substitute(&table.conditions, &stored);
        let read = outer.iter().chain(bounds.iter().map(|bound| &bound.left)).flat_map(Expr::columns);
        let probe_columns = Vec::from_iter(std::collections::BTreeSet::from_iter(read).range(..width).copied());
        let probe_types = Vec::from_iter(probe_columns.iter().map(|column| rows.columns[*column].ty.clone()));
        for bound in &mut bounds {
            bound.left = bound.left.renumber(|column| probe_columns.partition_point(|other| *other < column));
            bound.right = bound.right.substitute(&|column, _| outputs[column].clone());
        }
        let range =
            (!bounds.is_empty()).then(|| RangeFilter::new(&bounds, [&probe_types, &types], &self.context.settings));
        let range = range.transpose()?.map(RangeLookup::new);
        args.extend(probe_columns.iter().map(|column| rows.column(*column)));
        types.extend(probe_types);
        if let Some(rest) = outer {
            let value = |column: usize, ty: &DataType| match column.checked_sub(width) {
                Some(theirs) => outputs[theirs].clone(),
                None => Expr::column(stored.len() + probe_columns.partition_point(|other| *other < column), ty.clone()),
            };
            conditions.extend(Some(rest.substitute(&value)).filter(|rest| *rest != Expr::literal(true)));
        }
        let mapper = Mapper::new(&types, None, &conditions, &outputs, &self.context.settings)?;
        let keys = layout.keys;
        let find =
            move |args: &[ColumnarValue], rows: usize| matches(&snapshot()?, keys, range.as_ref(), &mapper, args, rows);
        let found = Expr::call(
            &format!("reuse_index_of_{name}"),
            Purity::Volatile,
            args,
            types::array_of(DataType::Binary),
            Body::local(find),
        );
        let matched = rows.unnest("match", found, outer.is_some())?;
        let column = |(position, output): (usize, &tailrace_plan::source::Column)| {
            let decode = kernel!(
                (position, Wire(output.ty.clone())),
                |(position, Wire(ty)): &(usize, Wire<DataType>), args, rows| {
                    let all = array(&args[0], rows)?;
                    let absent = vec![row::NULL; position + 1];
                    let rows = all.as_binary::<i32>().iter().map(|row| row.unwrap_or(&absent));
                    Ok(codec::decode(rows, &[(*position, ty.clone())])?.remove(0))
                }
            );
            (
                output.name.clone(),
                Expr::call(
                    &format!("column_{}", position + 1),
                    Purity::Total,
                    [matched.column(width)],
                    output.ty.clone(),
                    decode,
                ),
            )
        };
        let outputs =
            matched.named(0..width).into_iter().chain(plan.columns[width..].iter().enumerate().map(column)).collect();
        Ok(matched.project(outputs))
    }
}

/// Returns, for each row of `args`, the list of its matches. The first `keys` arguments are the key to seek.
fn matches(
    snapshot: &ArrangementSnapshot,
    keys: usize,
    range: Option<&RangeLookup>,
    mapper: &Mapper,
    args: &[ColumnarValue],
    rows: usize,
) -> Result<ArrayRef> {
    let args = args.iter().map(|arg| array(arg, rows)).collect::<Result<Vec<_>>>()?;
    // Rows with the same arguments are looked up once.
    let mut numbers = HashMap::<Row, u32>::default();
    let mut different = Bytes::default();
    let mut row_numbers = vec![];
    codec::encode(&args, rows, |row| {
        let count = numbers.len() as u32;
        row_numbers.push(numbers.get(row).copied().unwrap_or_else(|| {
            numbers.insert(Row::new(row), count);
            different.push(&[row]);
            count
        }))
    })?;
    let mut candidates = Bytes::default();
    let mut owners = vec![];
    let mut found = vec![];
    let search =
        range.map(|range| snapshot.search(range, different.iter().map(|row| row::split(row, keys).1))).transpose()?;
    for (number, (key, rest)) in different.iter().map(|row| row::split(row, keys)).enumerate() {
        if !row::has_null(key) {
            match &search {
                Some(search) => search.find(key, number, &mut found)?,
                None => snapshot.find(key, &mut found),
            }
            let values = found.iter().flat_map(|(value, count)| std::iter::repeat_n(value, *count as usize));
            values.for_each(|value| candidates.push(&[key, value, rest]));
            owners.resize(candidates.iter().len(), number);
            refuse_many(candidates.size_bytes())?;
        }
    }
    let all = Vec::from_iter(candidates.iter());
    let mut starts = vec![0; numbers.len() + 1];
    let mut matched = Bytes::default();
    let take = |at: usize, row: &[u8]| {
        starts[owners[at] + 1] += 1;
        matched.push(&[row]);
    };
    if let Some((_, error)) = mapper.run(all.len(), |at| all[at], take)?.pop() {
        return Err(error);
    }
    (1..starts.len()).for_each(|number| starts[number] += starts[number - 1]);
    let matched = Vec::from_iter(matched.iter());
    let mut values = BinaryBuilder::with_capacity(rows, 0);
    let of = |number: &u32| &matched[starts[*number as usize]..starts[*number as usize + 1]];
    for row in row_numbers.iter().flat_map(of) {
        refuse_many(values.values_slice().len() + values.len() + row.len())?;
        values.append_value(row);
    }
    let field = Field::new_list_field(DataType::Binary, true);
    let offsets = OffsetBuffer::from_lengths(row_numbers.iter().map(|number| of(number).len()));
    Ok(Arc::new(ListArray::try_new(field.into(), offsets, Arc::new(values.finish()), None)?))
}

/// Fails if the matches of a batch are too large. A kernel that fails is run again on halves of its rows, so this error
/// is reported only for a single row.
#[inline]
fn refuse_many(matched_bytes: usize) -> Result<()> {
    if matched_bytes < 1 << 30 { Ok(()) } else { Err(Error::data("one row has more than 1 GB of matches")) }
}
