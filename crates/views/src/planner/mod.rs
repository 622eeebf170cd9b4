//! Plans the arrangements that maintain a relation: it reuses those that exist, and makes a dataflow for each new one.
//!
//! Aggregates, recursions and the inputs of joins are arranged whole. Their readers apply filters and projections, so
//! that one arrangement serves all of them.

mod join;
mod multi_join;
mod rows;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::memory::Budget;
use tailrace_plan::settings::Settings;
use tailrace_plan::view::{Folding, Op, Relation, columns, fresh_id};

use self::rows::LazyRows;
pub use self::rows::chosen_keys;
use crate::arrangement::{Arrangement, Layout};
use crate::codec;
use crate::dataflow::{ArrangementRef, Dataflow, Step};
use crate::mapper::Mapper;
use crate::views::Views;

/// The most steps that are planned again for another reader of the same relation.
const MOST_REPEATED_STEPS: usize = 24;

/// An arrangement, and what must be built for it. Nothing runs until it is installed.
pub struct Blueprint {
    /// The arrangement that was asked for.
    pub result: Arc<Arrangement>,
    /// The lines of `EXPLAIN` that say what is built and what is reused.
    pub lines: Vec<String>,
    /// The new arrangements and their dataflows, each after those that it reads.
    new: Vec<(Arc<Arrangement>, Arc<Dataflow>)>,
    shares: bool,
}

impl Blueprint {
    /// Plans an arrangement of `relation` by `key`, or by any key that suits it. New arrangements are named after
    /// `owner`.
    pub fn new(
        views: &Arc<Views>,
        relation: &Relation,
        key: Option<&[usize]>,
        (owner, names): (&str, &[String]),
        settings: &Settings,
    ) -> Result<Blueprint> {
        let root = (relation.clone(), names);
        let (estimates, inlined_steps, new, lines) = Default::default();
        let mut planner = Planner { views, settings, owner, root, estimates, inlined_steps, new, lines };
        let result = match key {
            Some(key) => planner.arrangement(relation, key)?,
            None => planner.any_arrangement(relation)?,
        };
        if planner.new.is_empty() {
            planner.lines.push(format!("reuse {} by ({})", result.name, result.key_names()));
        }
        Ok(Blueprint { result, lines: planner.lines, new: planner.new, shares: settings.share_state })
    }

    /// Plans the arrangement of an empty table, by its primary key if it has one. Changes to it must have their columns
    /// in the order of its layout.
    pub fn table(
        views: &Arc<Views>,
        name: &str,
        names: Vec<String>,
        types: Vec<DataType>,
        key: &[usize],
    ) -> Result<Blueprint> {
        types.iter().try_for_each(codec::check)?;
        let id = fresh_id();
        let all = Vec::from_iter(0..types.len());
        let layout = Arc::new(Layout::new(&types, if key.is_empty() { &all } else { key }));
        let steps = vec![Step::Input(id)];
        let dataflow =
            Dataflow { id, name: name.into(), lineage: vec![id], steps, keys: layout.keys, status: Arc::default() };
        let result = Arc::new(Arrangement {
            id,
            relation: Relation::new(Op::Stored(id), vec![], types),
            layout,
            is_unique: !key.is_empty(),
            name: name.into(),
            names,
            needs: vec![],
            lineage: [id].into(),
            inputs: [id].into(),
            status: dataflow.status.clone(),
            on_drop: views.remover(),
            meter: Default::default(),
        });
        Ok(Blueprint { new: vec![(result.clone(), dataflow.into())], result, lines: vec![], shares: true })
    }

    /// Starts the new dataflows, and returns the epoch at which they begin. `loading` are the feeds that have initial
    /// rows for that epoch: see [`Views::load`].
    pub fn install(&self, views: &Views, loading: &[u64], budget: &Budget) -> u64 {
        views.install(&self.new, self.shares, self.result.id, loading, budget)
    }

    /// Returns true if the arrangement with this id is one that the blueprint builds.
    pub fn builds(&self, id: u64) -> bool {
        self.new.iter().any(|(arrangement, _)| arrangement.id == id)
    }
}

struct Planner<'a> {
    views: &'a Arc<Views>,
    settings: &'a Settings,
    owner: &'a str,
    /// The relation that was asked for, and its columns' names if it has a name of its own.
    root: (Relation, &'a [String]),
    /// The estimated rows of each relation that has been asked about.
    estimates: RefCell<HashMap<Relation, f64>>,
    /// For each relation that has been computed inside some dataflow, the number of steps that it added there.
    inlined_steps: HashMap<Relation, usize>,
    new: Vec<(Arc<Arrangement>, Arc<Dataflow>)>,
    lines: Vec<String>,
}

/// A dataflow that is being planned.
#[derive(Default)]
struct DataflowBuilder {
    steps: Vec<Step>,
    /// The steps of the recursion that is being planned, if one is.
    recursion: Option<RecursionBuilder>,
    needs: Vec<Arc<Arrangement>>,
    inputs: Vec<u64>,
    notes: Vec<String>,
}

#[derive(Default)]
struct RecursionBuilder {
    steps: Vec<Step>,
    arranged: HashMap<(Relation, Vec<usize>), usize>,
    /// The rows of each relation that has been planned, which all its readers share.
    planned: HashMap<Relation, LazyRows>,
}

impl DataflowBuilder {
    fn push(&mut self, step: Step) -> usize {
        let steps = self.recursion.as_mut().map_or(&mut self.steps, |recursion| &mut recursion.steps);
        steps.push(step);
        steps.len() - 1
    }

    fn source(&mut self, arrangement: &Arc<Arrangement>) -> ArrangementRef {
        if !self.needs.iter().any(|known| known.id == arrangement.id) {
            self.needs.push(arrangement.clone());
        }
        ArrangementRef::Shared(arrangement.id)
    }
}

/// Returns the key by which a fold's results are naturally arranged.
fn natural_key(relation: &Relation) -> Option<Vec<usize>> {
    if let Op::Fold(keys, _) = relation.op { Some(Vec::from_iter(0..keys)) } else { None }
}

impl Planner<'_> {
    /// Returns the arrangements of a relation that this query may use.
    fn existing(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        let mut found = if self.settings.share_state { self.views.arrangements_of(relation) } else { vec![] };
        found.extend(
            self.new
                .iter()
                .filter(|(arrangement, _)| arrangement.relation == *relation)
                .map(|(arrangement, _)| arrangement.clone()),
        );
        found
    }

    /// Returns the primary arrangement of a table or a view.
    fn stored(&self, relation: &Relation) -> Option<Arc<Arrangement>> {
        if let Op::Stored(id) = relation.op { self.views.arrangement(id) } else { None }
    }

    /// Returns columns that form a unique key of the relation, if any are known.
    fn unique_key(&self, relation: &Relation) -> Option<Vec<usize>> {
        match (&relation.op, &relation.inputs[..]) {
            (Op::Stored(_), _) => self
                .stored(relation)
                .filter(|arrangement| arrangement.is_unique)
                .map(|arrangement| arrangement.layout.key().to_vec()),
            (Op::Fold(_, folding), _) if matches!(**folding, Folding::Groups(_)) => natural_key(relation),
            (Op::Outer(kind, _), [left, _]) if !kind.pairs() => self.unique_key(left),
            (Op::Select { outputs, .. }, [input]) => {
                let position =
                    |column| outputs.iter().position(|output| output.unwidened().as_column() == Some(column));
                self.unique_key(input)?.into_iter().map(position).collect()
            }
            _ => None,
        }
    }

    fn is_unique(&self, relation: &Relation, key: &[usize]) -> bool {
        self.unique_key(relation).is_some_and(|unique| unique.iter().all(|column| key.contains(column)))
    }

    fn any_arrangement(&mut self, relation: &Relation) -> Result<Arc<Arrangement>> {
        if let Some(found) = self.existing(relation).into_iter().next() {
            return Ok(found);
        }
        let key = natural_key(relation).or(self.unique_key(relation));
        self.arrangement(relation, &key.unwrap_or_else(|| Vec::from_iter(0..relation.types.len())))
    }

    fn arrangement(&mut self, relation: &Relation, key: &[usize]) -> Result<Arc<Arrangement>> {
        let existing = self.existing(relation);
        if let Some(found) = existing.iter().find(|arrangement| arrangement.layout.key() == key) {
            return Ok(found.clone());
        }
        relation.types.iter().try_for_each(codec::check)?;
        let mut builder = DataflowBuilder::default();
        let layout = Arc::new(Layout::new(&relation.types, key));
        let is_first = existing.is_empty() && natural_key(relation).is_none_or(|natural| natural == key);
        let rows = if is_first { self.compute(&mut builder, relation)? } else { self.rows(&mut builder, relation)? };
        let last = self.emit(&mut builder, rows.in_order(&layout))?;
        if last + 1 < builder.steps.len() {
            builder.push(Step::Union(vec![last]));
        }

        let id = fresh_id();
        let DataflowBuilder { steps, needs, mut inputs, notes, .. } = builder;
        let mut lineage: Vec<u64> = needs.iter().flat_map(|need| need.lineage.iter().copied()).chain([id]).collect();
        inputs.extend(needs.iter().flat_map(|need| need.inputs.iter()));
        for ids in [&mut lineage, &mut inputs] {
            ids.sort_unstable();
            ids.dedup();
        }
        let (name, names) = self.name(relation);
        let status = Arc::default();
        let dataflow = Dataflow { id, name: name.clone(), lineage: lineage.clone(), steps, keys: key.len(), status };
        let arrangement = Arc::new(Arrangement {
            id,
            relation: relation.clone(),
            layout,
            is_unique: self.is_unique(relation, key),
            name,
            names,
            needs,
            lineage: lineage.into(),
            inputs: inputs.into(),
            status: dataflow.status.clone(),
            on_drop: self.views.remover(),
            meter: Default::default(),
        });
        self.lines.push(format!("build {} by ({})", arrangement.name, arrangement.key_names()));
        self.lines.extend(notes.iter().map(|note| format!("  {note}")));
        for need in &arrangement.needs {
            let verb = if self.new.iter().any(|(arrangement, _)| arrangement.id == need.id) { "read" } else { "reuse" };
            self.lines.push(format!("  {verb} {} by ({})", need.name, need.key_names()));
        }
        self.new.push((arrangement.clone(), dataflow.into()));
        Ok(arrangement)
    }

    /// Returns a name for an arrangement of `relation`, and names for its columns.
    fn name(&self, relation: &Relation) -> (String, Vec<String>) {
        if *relation == self.root.0 && !self.root.1.is_empty() {
            return (self.owner.into(), self.root.1.to_vec());
        }
        if let Some(stored) = self.stored(relation) {
            return (stored.name.clone(), stored.names.clone());
        }
        let what = match &relation.op {
            Op::Fold(_, folding) if matches!(**folding, Folding::Groups(_)) => "aggregate",
            Op::Fold(..) => "ranking",
            Op::Recursive(..) => "recursion",
            Op::Select { .. } | Op::Outer(..) if relation.inputs.len() > 1 => "join",
            _ => "input",
        };
        let name = format!("{what} {} of {}", self.new.len() + 1, self.owner);
        (name, (0..relation.types.len()).map(|column| self.column_name(relation, column)).collect())
    }

    /// Returns the name of the stored column that `column` comes from, or else a name made of its number.
    fn column_name(&self, relation: &Relation, column: usize) -> String {
        let mut inner = match &relation.op {
            Op::Stored(_) => {
                return self.stored(relation).map_or(String::new(), |arrangement| arrangement.names[column].clone());
            }
            Op::Select { outputs, .. } => outputs[column].unwidened().as_column(),
            Op::Fold(keys, _) => Some(column).filter(|column| column < keys),
            _ => Some(column),
        };
        for input in &relation.inputs {
            match inner {
                Some(position) if position < input.types.len() => return self.column_name(input, position),
                _ => inner = inner.map(|position| position - input.types.len()),
            }
        }
        format!("column {}", column + 1)
    }

    /// Plans a relation's rows. They are read from an arrangement if the relation has one or deserves one.
    fn rows(&mut self, builder: &mut DataflowBuilder, relation: &Relation) -> Result<LazyRows> {
        if relation.in_loop {
            if let Some(rows) = builder.recursion.as_ref().and_then(|recursion| recursion.planned.get(relation)) {
                return Ok(rows.clone());
            }
            let rows = self.compute(builder, relation)?;
            if let Some(recursion) = &mut builder.recursion {
                recursion.planned.insert(relation.clone(), rows.clone());
            }
            return Ok(rows);
        }
        if let Some(recursion) = builder.recursion.take() {
            let outside = self.rows(builder, relation).and_then(|rows| self.emit(builder, rows))?;
            builder.recursion = Some(recursion);
            return Ok(LazyRows::of_step(builder.push(Step::Enter(outside)), &relation.types));
        }
        // A relation with several readers is computed again for each while that is cheap, since an arrangement would
        // hold all its rows. Past the limit it is arranged, or a chain of such relations would double with each link.
        let is_costly = self.inlined_steps.get(relation).is_some_and(|steps| *steps > MOST_REPEATED_STEPS);
        if !is_costly && self.existing(relation).is_empty() && !matches!(relation.op, Op::Fold(..) | Op::Recursive(..))
        {
            let steps_before = builder.steps.len();
            let rows = self.compute(builder, relation)?;
            self.inlined_steps.insert(relation.clone(), builder.steps.len() - steps_before);
            return Ok(rows);
        }
        let arrangement = self.any_arrangement(relation)?;
        Ok(LazyRows::of_arrangement(builder.source(&arrangement), &arrangement.layout))
    }

    fn step(&mut self, builder: &mut DataflowBuilder, relation: &Relation) -> Result<usize> {
        self.rows(builder, relation).and_then(|rows| self.emit(builder, rows))
    }

    /// Plans a relation's rows as a computation over its inputs.
    fn compute(&mut self, builder: &mut DataflowBuilder, relation: &Relation) -> Result<LazyRows> {
        let step = match (&relation.op, &relation.inputs[..]) {
            (Op::Stored(_), _) => {
                let gone = || tailrace_common::Error::query("a table or view that the query reads has been dropped");
                let arrangement = self.stored(relation).ok_or_else(gone)?;
                return Ok(LazyRows::of_arrangement(builder.source(&arrangement), &arrangement.layout));
            }
            (Op::Feed(id), _) => Step::Input(*builder.inputs.push_mut(*id)),
            (Op::Unit, _) => Step::Unit,
            (Op::Select { conditions, outputs }, [input]) => {
                let seeks = |arrangement: &Arc<Arrangement>| {
                    chosen_keys(conditions, arrangement.layout.key())
                        .is_some_and(|(_, used)| used.len() == arrangement.layout.keys)
                };
                let rows = match self.existing(input).into_iter().find(seeks) {
                    Some(index) if builder.recursion.is_none() => {
                        LazyRows::of_arrangement(builder.source(&index), &index.layout)
                    }
                    _ if matches!(input.op, Op::Select { .. }) => {
                        LazyRows::of_step(self.step(builder, input)?, &input.types)
                    }
                    _ => self.rows(builder, input)?,
                };
                return Ok(rows.then(conditions, outputs));
            }
            (Op::Select { .. }, _) => return self.join(builder, relation),
            (Op::Outer(kind, conditions), inputs) => {
                return self.outer(builder, *kind, [&inputs[0], &inputs[1]], conditions);
            }
            (Op::Expand(expansion), inputs) => {
                let mapper =
                    Mapper::new(&inputs[0].types, Some(expansion), &[], &columns(&relation.types), self.settings)?;
                Step::Map(self.step(builder, &inputs[0])?, mapper.into())
            }
            (Op::Union, inputs) => {
                Step::Union(inputs.iter().map(|input| self.step(builder, input)).collect::<Result<_>>()?)
            }
            (Op::Fold(keys, _), _) if relation.in_loop => {
                let key = Vec::from_iter(0..*keys);
                return Ok(LazyRows::of_arrangement(
                    self.local(builder, relation, &key)?,
                    &Layout::new(&relation.types, &key),
                ));
            }
            (Op::Fold(keys, folding), inputs) => Step::Fold(self.step(builder, &inputs[0])?, *keys, folding.clone()),
            (Op::Bounded { op, rises }, inputs) => {
                let (rows, bound) = (self.step(builder, &inputs[0])?, self.step(builder, &inputs[1])?);
                builder.notes.push("let rows come and go as time passes".into());
                Step::Bounded { rows, bound, op: *op, rises: *rises }
            }
            (Op::Variable(index), _) => Step::Variable(*index),
            (Op::Recursive(which, most_rounds), inputs) => {
                builder.recursion = Some(RecursionBuilder::default());
                let definitions =
                    inputs.iter().map(|input| self.definition(builder, input)).collect::<Result<Vec<_>>>()?;
                let steps = builder.recursion.take().unwrap_or_default().steps;
                builder.notes.push(format!("go round until nothing changes, {most_rounds} times at most"));
                Step::Loop { steps, result: definitions[*which], definitions, most_rounds: *most_rounds }
            }
        };
        Ok(LazyRows::of_step(builder.push(step), &relation.types))
    }

    /// Plans a definition of a recursion. Each round must end by consolidating its changes, or those that cancel out
    /// would circulate for ever.
    fn definition(&mut self, builder: &mut DataflowBuilder, relation: &Relation) -> Result<usize> {
        if !relation.in_loop || matches!(relation.op, Op::Fold(..)) {
            return self.step(builder, relation);
        }
        let key = Vec::from_iter(0..relation.types.len());
        let rows = LazyRows::of_arrangement(self.local(builder, relation, &key)?, &Layout::new(&relation.types, &key));
        self.emit(builder, rows)
    }

    /// Plans an arrangement inside the current recursion.
    fn local(&mut self, builder: &mut DataflowBuilder, relation: &Relation, key: &[usize]) -> Result<ArrangementRef> {
        let wanted = (relation.clone(), key.to_vec());
        if let Some(known) = builder.recursion.as_ref().and_then(|recursion| recursion.arranged.get(&wanted)) {
            return Ok(ArrangementRef::Local(*known));
        }
        let step = match &relation.op {
            Op::Fold(keys, folding) if natural_key(relation).is_some_and(|natural| natural == key) => {
                Step::Fold(self.step(builder, &relation.inputs[0])?, *keys, folding.clone())
            }
            _ => {
                let rows = self.rows(builder, relation)?.in_order(&Layout::new(&relation.types, key));
                Step::Arrange(self.emit(builder, rows)?, key.len())
            }
        };
        let step = builder.push(step);
        if let Some(recursion) = &mut builder.recursion {
            recursion.arranged.insert(wanted, step);
        }
        Ok(ArrangementRef::Local(step))
    }
}
