//! From a relation to the arrangements that keep it: those that exist, and a dataflow for each new one.
//!
//! Aggregates, recursions and the inputs of joins are arranged, whole: filters and projections are
//! applied by their readers, so that one arrangement serves all of them.

mod block;
mod join;
mod rows;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_plan::settings::Settings;
use tailrace_plan::view::{Folding, Op, Relation, columns, fresh_id};

use self::rows::Rows;
pub use self::rows::chosen_keys;
use crate::arrangement::{Arrangement, Layout};
use crate::codec;
use crate::flow::{Dataflow, Source, Step};
use crate::mapper::Mapper;
use crate::registry::Views;
use crate::snapshot::World;

/// An arrangement, and what must be built for it. Nothing runs until it is installed.
pub struct Blueprint {
    /// The arrangement.
    pub result: Arc<Arrangement>,
    /// What it builds and reuses, in words.
    pub lines: Vec<String>,
    /// Each after those that it reads.
    pub(crate) new: Vec<(Arc<Arrangement>, Arc<Dataflow>)>,
    pub(crate) shares: bool,
}

impl Blueprint {
    /// For a relation, by `key` or else by whichever suits it. What is new is named after `owner`.
    pub fn new(
        views: &Arc<Views>,
        relation: &Relation,
        key: Option<&[usize]>,
        (owner, names): (&str, &[String]),
        settings: &Settings,
    ) -> Result<Blueprint> {
        let root = (relation.clone(), names);
        let mut planner = Planner { views, world: views.world(), settings, owner, root, new: vec![], lines: vec![] };
        let result = match key {
            Some(key) => planner.arrangement(relation, key)?,
            None => planner.any_arrangement(relation)?,
        };
        if planner.new.is_empty() {
            planner.lines.push(format!("reuse {} by ({})", result.name, result.key_names()));
        }
        Ok(Blueprint { result, lines: planner.lines, new: planner.new, shares: settings.share_state })
    }

    /// For an empty table, by its primary key if it has one. Its changes come in the order of its layout.
    pub fn table(
        views: &Arc<Views>,
        name: &str,
        names: Vec<String>,
        types: Vec<DataType>,
        key: &[usize],
    ) -> Result<Blueprint> {
        types.iter().try_for_each(codec::check)?;
        let (id, all) = (fresh_id(), Vec::from_iter(0..types.len()));
        let layout = Arc::new(Layout::new(&types, if key.is_empty() { &all } else { key }));
        let dataflow = Dataflow { id, steps: vec![Step::Input(id)], keys: layout.keys, dropped: Arc::default() };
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
            dropped: dataflow.dropped.clone(),
            views: views.clone(),
            meter: Default::default(),
        });
        Ok(Blueprint { new: vec![(result.clone(), dataflow.into())], result, lines: vec![], shares: true })
    }

    /// Whether an arrangement is one of its new ones.
    pub fn builds(&self, id: u64) -> bool {
        self.new.iter().any(|(own, _)| own.id == id)
    }
}

struct Planner<'a> {
    views: &'a Arc<Views>,
    world: Arc<World>,
    settings: &'a Settings,
    owner: &'a str,
    /// The relation that was asked for, and its columns' names if it has a name of its own.
    root: (Relation, &'a [String]),
    new: Vec<(Arc<Arrangement>, Arc<Dataflow>)>,
    lines: Vec<String>,
}

/// A dataflow that is being planned.
#[derive(Default)]
struct Draft {
    steps: Vec<Step>,
    /// While a recursion is being planned, its own steps.
    inside: Option<Inside>,
    needs: Vec<Arc<Arrangement>>,
    inputs: Vec<u64>,
    notes: Vec<String>,
}

#[derive(Default)]
struct Inside {
    steps: Vec<Step>,
    arranged: HashMap<(Relation, Vec<usize>), usize>,
}

impl Draft {
    fn push(&mut self, step: Step) -> usize {
        let steps = self.inside.as_mut().map_or(&mut self.steps, |inside| &mut inside.steps);
        steps.push(step);
        steps.len() - 1
    }

    fn source(&mut self, arrangement: &Arc<Arrangement>) -> Source {
        if !self.needs.iter().any(|known| known.id == arrangement.id) {
            self.needs.push(arrangement.clone());
        }
        Source::Shared(arrangement.id)
    }
}

/// The key by which a fold's results come arranged.
fn own_key(relation: &Relation) -> Option<Vec<usize>> {
    if let Op::Fold(keys, _) = relation.op { Some(Vec::from_iter(0..keys)) } else { None }
}

impl Planner<'_> {
    /// The arrangements of a relation that this query may use.
    fn existing(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        let mut found = if self.settings.share_state { self.views.arrangements_of(relation) } else { vec![] };
        found.extend(self.new.iter().filter(|(own, _)| own.relation == *relation).map(|(own, _)| own.clone()));
        found
    }

    /// A table's or a view's own arrangement.
    fn stored(&self, relation: &Relation) -> Option<Arc<Arrangement>> {
        if let Op::Stored(id) = relation.op { self.views.arrangement(id) } else { None }
    }

    /// Columns in which no two rows are the same, if some are known.
    fn unique_key(&self, relation: &Relation) -> Option<Vec<usize>> {
        match (&relation.op, &relation.inputs[..]) {
            (Op::Stored(_), _) => {
                self.stored(relation).filter(|own| own.is_unique).map(|own| own.layout.key().to_vec())
            }
            (Op::Fold(_, folding), _) if matches!(**folding, Folding::Groups(_)) => own_key(relation),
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
        let key = own_key(relation).or(self.unique_key(relation));
        self.arrangement(relation, &key.unwrap_or_else(|| Vec::from_iter(0..relation.types.len())))
    }

    fn arrangement(&mut self, relation: &Relation, key: &[usize]) -> Result<Arc<Arrangement>> {
        let existing = self.existing(relation);
        if let Some(found) = existing.iter().find(|own| own.layout.key() == key) {
            return Ok(found.clone());
        }
        relation.types.iter().try_for_each(codec::check)?;
        let (mut draft, layout) = (Draft::default(), Arc::new(Layout::new(&relation.types, key)));
        let is_first = existing.is_empty() && own_key(relation).is_none_or(|own| own == key);
        let rows = if is_first { self.compute(&mut draft, relation)? } else { self.rows(&mut draft, relation)? };
        let last = self.emit(&mut draft, rows.in_order(&layout))?;
        if last + 1 < draft.steps.len() {
            draft.push(Step::Union(vec![last]));
        }

        let (id, Draft { steps, needs, mut inputs, notes, .. }) = (fresh_id(), draft);
        let mut lineage: Vec<u64> = needs.iter().flat_map(|need| need.lineage.iter().copied()).chain([id]).collect();
        inputs.extend(needs.iter().flat_map(|need| need.inputs.iter()));
        for ids in [&mut lineage, &mut inputs] {
            ids.sort_unstable();
            ids.dedup();
        }
        let (name, names) = self.name(relation);
        let dataflow = Dataflow { id, steps, keys: key.len(), dropped: Arc::default() };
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
            dropped: dataflow.dropped.clone(),
            views: self.views.clone(),
            meter: Default::default(),
        });
        self.lines.push(format!("build {} by ({})", arrangement.name, arrangement.key_names()));
        self.lines.extend(notes.iter().map(|note| format!("  {note}")));
        for need in &arrangement.needs {
            let verb = if self.new.iter().any(|(own, _)| own.id == need.id) { "read" } else { "reuse" };
            self.lines.push(format!("  {verb} {} by ({})", need.name, need.key_names()));
        }
        self.new.push((arrangement.clone(), dataflow.into()));
        Ok(arrangement)
    }

    /// What to call an arrangement of a relation, and its columns.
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

    /// The name of the stored column that a column is, or else its number.
    fn column_name(&self, relation: &Relation, column: usize) -> String {
        let mut inner = match &relation.op {
            Op::Stored(_) => return self.stored(relation).map_or(String::new(), |own| own.names[column].clone()),
            Op::Select { outputs, .. } => outputs[column].unwidened().as_column(),
            Op::Fold(keys, _) => Some(column).filter(|column| column < keys),
            _ => Some(column),
        };
        for input in &relation.inputs {
            match inner {
                Some(own) if own < input.types.len() => return self.column_name(input, own),
                _ => inner = inner.map(|own| own - input.types.len()),
            }
        }
        format!("column {}", column + 1)
    }

    /// A relation's rows, from an arrangement if it has one or ought to.
    fn rows(&mut self, draft: &mut Draft, relation: &Relation) -> Result<Rows> {
        if relation.in_loop {
            return self.compute(draft, relation);
        }
        if let Some(inside) = draft.inside.take() {
            let outside = self.rows(draft, relation).and_then(|rows| self.emit(draft, rows))?;
            draft.inside = Some(inside);
            return Ok(Rows::of_step(draft.push(Step::Enter(outside)), &relation.types));
        }
        if self.existing(relation).is_empty() && !matches!(relation.op, Op::Fold(..) | Op::Recursive(..)) {
            return self.compute(draft, relation);
        }
        let arrangement = self.any_arrangement(relation)?;
        Ok(Rows::of_arrangement(draft.source(&arrangement), &arrangement.layout))
    }

    fn step(&mut self, draft: &mut Draft, relation: &Relation) -> Result<usize> {
        self.rows(draft, relation).and_then(|rows| self.emit(draft, rows))
    }

    /// A relation's rows, from its inputs'.
    fn compute(&mut self, draft: &mut Draft, relation: &Relation) -> Result<Rows> {
        let step = match (&relation.op, &relation.inputs[..]) {
            (Op::Stored(_), _) => {
                let gone = || tailrace_common::Error::query("a table or view that the query reads has been dropped");
                let own = self.stored(relation).ok_or_else(gone)?;
                return Ok(Rows::of_arrangement(draft.source(&own), &own.layout));
            }
            (Op::Feed(id), _) => Step::Input(*draft.inputs.push_mut(*id)),
            (Op::Unit, _) => Step::Unit,
            (Op::Select { conditions, outputs }, [input]) => {
                let seeks = |own: &Arc<Arrangement>| {
                    chosen_keys(conditions, own.layout.key()).is_some_and(|(_, used)| used.len() == own.layout.keys)
                };
                let rows = match self.existing(input).into_iter().find(seeks) {
                    Some(index) if draft.inside.is_none() => Rows::of_arrangement(draft.source(&index), &index.layout),
                    _ if matches!(input.op, Op::Select { .. }) => Rows::of_step(self.step(draft, input)?, &input.types),
                    _ => self.rows(draft, input)?,
                };
                return Ok(rows.then(conditions, outputs));
            }
            (Op::Select { .. }, _) => return self.join(draft, relation),
            (Op::Outer(kind, conditions), inputs) => {
                return self.outer(draft, *kind, [&inputs[0], &inputs[1]], conditions);
            }
            (Op::Expand(expansion), inputs) => {
                let mapper =
                    Mapper::new(&inputs[0].types, Some(expansion), &[], &columns(&relation.types), self.settings)?;
                Step::Map(self.step(draft, &inputs[0])?, mapper.into())
            }
            (Op::Union, inputs) => {
                Step::Union(inputs.iter().map(|input| self.step(draft, input)).collect::<Result<_>>()?)
            }
            (Op::Fold(keys, _), _) if relation.in_loop => {
                let key = Vec::from_iter(0..*keys);
                return Ok(Rows::of_arrangement(
                    self.local(draft, relation, &key)?,
                    &Layout::new(&relation.types, &key),
                ));
            }
            (Op::Fold(keys, folding), inputs) => Step::Fold(self.step(draft, &inputs[0])?, *keys, folding.clone()),
            (Op::Bounded { op, rises }, inputs) => {
                let (rows, bound) = (self.step(draft, &inputs[0])?, self.step(draft, &inputs[1])?);
                draft.notes.push("let rows come and go as time passes".into());
                Step::Bounded { rows, bound, op: *op, rises: *rises }
            }
            (Op::Variable(index), _) => Step::Variable(*index),
            (Op::Recursive(which, most_rounds), inputs) => {
                draft.inside = Some(Inside::default());
                let definitions =
                    inputs.iter().map(|input| self.definition(draft, input)).collect::<Result<Vec<_>>>()?;
                let steps = draft.inside.take().unwrap_or_default().steps;
                draft.notes.push(format!("go round until nothing changes, {most_rounds} times at most"));
                Step::Loop { steps, result: definitions[*which], definitions, most_rounds: *most_rounds }
            }
        };
        Ok(Rows::of_step(draft.push(step), &relation.types))
    }

    /// A round must end with its changes added up, or those that cancel out would go round for ever.
    fn definition(&mut self, draft: &mut Draft, relation: &Relation) -> Result<usize> {
        if !relation.in_loop || matches!(relation.op, Op::Fold(..)) {
            return self.step(draft, relation);
        }
        let key = Vec::from_iter(0..relation.types.len());
        let rows = Rows::of_arrangement(self.local(draft, relation, &key)?, &Layout::new(&relation.types, &key));
        self.emit(draft, rows)
    }

    /// An arrangement inside the recursion that is being planned.
    fn local(&mut self, draft: &mut Draft, relation: &Relation, key: &[usize]) -> Result<Source> {
        let wanted = (relation.clone(), key.to_vec());
        if let Some(known) = draft.inside.as_ref().and_then(|inside| inside.arranged.get(&wanted)) {
            return Ok(Source::Local(*known));
        }
        let step = match &relation.op {
            Op::Fold(keys, folding) if own_key(relation).is_some_and(|own| own == key) => {
                Step::Fold(self.step(draft, &relation.inputs[0])?, *keys, folding.clone())
            }
            _ => {
                let rows = self.rows(draft, relation)?.in_order(&Layout::new(&relation.types, key));
                Step::Arrange(self.emit(draft, rows)?, key.len())
            }
        };
        let step = draft.push(step);
        draft.inside.iter_mut().for_each(|inside| _ = inside.arranged.insert(wanted.clone(), step));
        Ok(Source::Local(step))
    }
}
