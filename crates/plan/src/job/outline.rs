//! Describes what the state of each step of a job means. State carries over to a step with the same outline.
//!
//! Outlines are stored, so their wording is part of the format: a change needs a migration.

use tailrace_common::types;

use super::*;
use crate::operators::join::TimeBound;
use crate::operators::over::Frame;

/// Facts about a step, each with its name. The first says what kind of step it is.
pub type Outline = Vec<(String, String)>;

/// The outlines of a job's steps.
pub struct Outlines {
    /// One for each input.
    pub inputs: Vec<Outline>,
    /// One for each operator.
    pub operators: Vec<Outline>,
    /// One for each output.
    pub outputs: Vec<Outline>,
}

fn outline<const N: usize>(facts: [(&str, String); N]) -> Outline {
    facts.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(items).join(", "))
}

struct Words<'a> {
    job: &'a Job,
    names: Vec<String>,
}

impl Job {
    /// Returns the outlines of the job's steps. Filters, and what is computed from results, are in none.
    pub fn outlines(&self) -> Outlines {
        let words = Words { job: self, names: self.slots.iter().map(|slot| slot.name.clone()).collect() };
        Outlines {
            inputs: self.inputs.iter().map(|input| words.input(input)).collect(),
            operators: (0..self.operators.len()).map(|index| words.operator(index)).collect(),
            outputs: self.outputs.iter().map(sorting).collect(),
        }
    }
}

/// Returns the outline of an output. Only one that is sorted keeps rows.
fn sorting(output: &Output) -> Outline {
    let kept = output.fields.iter().map(|field| format!("{} {}", field.name(), types::name(field.data_type())));
    let order = output.order.iter().map(|key| format!("{}{}", types::name(&key.value.ty), direction(key)));
    match output.order.is_empty() {
        true => outline([("step", "a result".into())]),
        false => outline([("step", "a sorted result".into()), ("columns", list(kept)), ("order", list(order))]),
    }
}

fn direction(key: &SortKey) -> String {
    format!("{} NULLS {}", if key.descending { " DESC" } else { "" }, if key.nulls_first { "FIRST" } else { "LAST" })
}

fn frame(frame: &Frame) -> String {
    let bound = |offset: Option<i64>| offset.map_or("unbounded".into(), |offset| offset.to_string());
    format!("{} {} to {}", if frame.by_range { "RANGE" } else { "ROWS" }, bound(frame.start), bound(frame.end))
}

fn ticks(ticks: Option<i64>) -> String {
    ticks.map_or("none".into(), |ticks| format!("{ticks} ticks"))
}

impl Words<'_> {
    fn value(&self, value: &Expr) -> String {
        format!("{} {}", value.show(&self.names), types::name(&value.ty))
    }

    fn slots<'a>(&self, slots: impl IntoIterator<Item = &'a Slot>) -> String {
        list(slots.into_iter().map(|slot| format!("{} {}", self.names[*slot], types::name(&self.job.slots[*slot].ty))))
    }

    fn accumulators(&self, accumulators: &[Accumulator]) -> String {
        list(accumulators.iter().map(|accumulator| {
            format!("{} {}", accumulator.show(&self.names), types::name(&accumulator.result_type()))
        }))
    }

    fn input(&self, input: &Input) -> Outline {
        let name = if let Origin::Table(table) = &input.origin { &table.name } else { "a subquery" };
        let time = self.slots(input.clock.iter().map(|clock| &clock.time));
        outline([("step", format!("the input {}", name.to_lowercase())), ("watermark columns", time)])
    }

    /// Lists a fact about each grouping that feeds an operator, without repeats.
    fn of_groupings(&self, index: usize, fact: impl Fn(&Grouping) -> String) -> String {
        let readers = self.job.inputs.iter().flat_map(|input| &input.pipelines);
        let pipelines = readers.chain(self.job.operators.iter().map(|operator| &operator.pipeline));
        let mut facts = Vec::from_iter(pipelines.filter_map(|pipeline| match &pipeline.target {
            Target::Panes(grouping) if grouping.feeds.contains(&index) => Some(fact(grouping)),
            _ => None,
        }));
        facts.dedup();
        facts.join(" and ")
    }

    fn operator(&self, index: usize) -> Outline {
        let operator = &self.job.operators[index];
        let mut facts = match &operator.kind {
            OperatorKind::Groups(aggregation) => {
                let windows = match aggregation.emit_mode {
                    EmitMode::Windows(windows) => windows.to_string(),
                    EmitMode::Sessions(gap) => format!("sessions with a gap of {gap} ticks"),
                    EmitMode::Updates(longest) if aggregation.open => format!("open ones of {}", ticks(longest)),
                    EmitMode::Updates(_) => "none, and groups update".into(),
                    EmitMode::AtEnd => "none".into(),
                };
                let keys = |grouping: &Grouping| list(grouping.keys.iter().map(|key| self.value(key)));
                let time = |grouping: &Grouping| self.slots(grouping.assigner.iter().map(|assigner| &assigner.time));
                let accumulators = |grouping: &Grouping| {
                    let fed = grouping.feeds.iter().zip(&grouping.positions).find(|(fed, _)| **fed == index);
                    let positions = fed.into_iter().flat_map(|(_, positions)| positions);
                    self.accumulators(&Vec::from_iter(positions.map(|position| grouping.portable[*position].clone())))
                };
                outline([
                    ("step", "an aggregate".into()),
                    ("keys", self.of_groupings(index, keys)),
                    ("windows", format!("{windows} on {}", self.of_groupings(index, time))),
                    ("aggregates", self.of_groupings(index, accumulators)),
                ])
            }
            OperatorKind::Sessions(gap) => {
                outline([("step", "the rows of sessions".into()), ("gaps", ticks(Some(*gap)))])
            }
            OperatorKind::Over(over) => self.over("OVER", over, "none".into()),
            OperatorKind::Counts(over, windows) => self.over("count windows", over, windows.to_string()),
            OperatorKind::Join(join, _) => {
                let time_bound = match join.time_bound {
                    TimeBound::Window => "each window".into(),
                    TimeBound::Within(low, high) => format!("{low} to {high} ticks"),
                    TimeBound::Unbounded(ttl) => format!("any time, with a limit of {}", ticks(ttl)),
                    TimeBound::Nearest { forward, strict, .. } => {
                        format!("the nearest {}{}", if forward { ">" } else { "<" }, if strict { "" } else { "=" })
                    }
                };
                outline([("step", format!("a join, {:?}", join.kind).to_lowercase()), ("bounds", time_bound)])
            }
        };
        let sides = |fact: &dyn Fn(&Side) -> String| Vec::from_iter(operator.sides.iter().map(fact)).join(" and ");
        if !operator.sides.is_empty() {
            facts.extend(outline([
                ("keys", sides(&|side| self.slots(&side.keys))),
                ("times", sides(&|side| self.slots(&side.time))),
                ("columns", sides(&|side| self.slots(&side.slots))),
            ]));
        }
        facts
    }

    fn over(&self, step: &str, over: &Over, windows: String) -> Outline {
        let order = over.order.iter().map(|key| format!("{}{}", self.value(&key.value), direction(key)));
        let value_functions = over.value_functions.iter().map(|pick| {
            let (end, nulls) =
                (["first", "last"][pick.from_end as usize], ["", " not NULL"][pick.skips_nulls as usize]);
            format!("{} {} after the {end}{nulls} of {}", self.value(&pick.value), pick.skipped, frame(&pick.frame))
        });
        let accumulators = over
            .frames
            .iter()
            .map(|(bounds, accumulators)| format!("{} of {}", self.accumulators(accumulators), frame(bounds)));
        let ranks = over.ranks.iter().map(|rank| rank.name().into());
        outline([
            ("step", step.into()),
            ("windows", windows),
            ("orders", format!("{} by {}", list(order), ["time", "input", "window", "end"][over.trigger as usize])),
            ("aggregates", list(ranks.chain(value_functions).chain(accumulators))),
            ("limits", over.limit.map_or("none".into(), |limit| limit.to_string())),
        ])
    }
}
