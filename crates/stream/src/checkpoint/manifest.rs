//! A checkpoint as it is committed, and how it is fitted to a job that may have been edited.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result};
use tailrace_exec::stages::SequenceLayout;
use tailrace_plan::job::{self, Job, Outline};
use tailrace_plan::source::Notify;
use tailrace_plan::window::NO_WATERMARK;

use super::Durability;
use super::journal::Ledger;
use super::rewind::{Rewind, rewind};
use super::segment::Segment;
use crate::operators::Reached;
use crate::report::{Report, Tally};
use crate::source::partition::{Part, Reading};

/// All of a checkpoint but the contents of its segments.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    inputs: Vec<Input>,
    pub(crate) operators: Vec<Step>,
    pub(crate) outputs: Vec<Step>,
    places: Option<SequenceLayout>,
    pub(crate) tallies: [Tally; 4],
}

#[derive(Clone, Serialize, Deserialize)]
struct Input {
    outline: Outline,
    /// Its watermark's, in ticks.
    delay: i64,
    /// Absent until it has been opened.
    partitions: Option<Vec<Reading>>,
}

impl Input {
    fn rows(&self) -> i64 {
        self.partitions.iter().flatten().map(|reading| reading.carry.rows).sum()
    }
}

/// An operator or an output.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Step {
    outline: Outline,
    /// How far its inputs had come, once it has had an epoch.
    pub reached: Option<Reached>,
    pub segments: Vec<Segment>,
    /// For an output, the rows that `OFFSET` and `LIMIT` have had.
    pub passed: usize,
}

impl Step {
    /// Takes what each process has written of it.
    pub fn add(&mut self, (is_whole, reached): (bool, Reached), written: Vec<Segment>, ledger: &Ledger) {
        self.reached = Some(reached);
        self.segments.retain(|_| !is_whole);
        self.segments.extend(written.into_iter().reduce(Segment::and));
        ledger.settle(&self.segments);
    }
}

/// An earlier step, and whether its outline is the same.
type Paired<'a, S> = Option<(&'a S, bool)>;

/// Gives each outline the earlier step that has the same, or else the first that is left of its kind. Notes how they differ.
fn pair<'a, S>(
    outlines: &[Outline],
    earlier: &'a [S],
    outline_of: fn(&S) -> &Outline,
    differences: &mut Vec<String>,
) -> Vec<Paired<'a, S>> {
    let (mut left, mut pairs) = (Vec::from_iter(earlier), vec![None; outlines.len()]);
    for is_same in [true, false] {
        for (own, paired) in outlines.iter().zip(&mut pairs).filter(|(_, paired)| paired.is_none()) {
            let fits =
                |step: &&S| if is_same { outline_of(step) == own } else { outline_of(step).first() == own.first() };
            *paired = left.iter().position(fits).map(|at| (left.remove(at), is_same));
        }
    }
    let kind = |outline: &Outline| outline.first().map_or(String::new(), |(_, kind)| kind.clone());
    for (own, paired) in outlines.iter().zip(&pairs) {
        let Some((step, _)) = paired else {
            differences.push(format!("the query now has {}", kind(own)));
            continue;
        };
        let differing = own.iter().zip(outline_of(step)).filter(|(now, then)| now != then);
        differences.extend(
            differing
                .map(|((name, now), (_, then))| format!("the {name} of {} were {then}, and are now {now}", kind(own))),
        );
    }
    differences.extend(left.into_iter().map(|step| format!("the query no longer has {}", kind(outline_of(step)))));
    pairs
}

impl Manifest {
    /// What a job starts from, with a place for each of its steps. It fails if the job cannot carry on as it should.
    pub fn of(job: &Job, durability: Option<&Durability>, notify: &Notify) -> Result<Manifest> {
        let Some((durability, earlier)) = durability.and_then(|it| Some((it, it.resume.as_deref()?))) else {
            return Ok(Manifest::default().fitted(job).0);
        };
        let (manifest, differences) = earlier.fitted(job);
        durability.allow(differences, notify).map(|()| manifest)
    }

    /// The reasons why a job cannot carry on from it.
    pub fn differences(&self, job: &Job) -> Vec<String> {
        self.fitted(job).1
    }

    /// What a job starts from to read again all that has been read, with no state. There is none if some rows are gone.
    pub fn rewound(&self, job: &Job) -> Result<Option<Manifest>> {
        let (mut rewound, outlines) = (Manifest::default().fitted(job).0, job.outlines().inputs);
        let pairs = pair(&outlines, &self.inputs, |input| &input.outline, &mut vec![]);
        let is_paired = |input: &Input| pairs.iter().flatten().any(|(paired, _)| std::ptr::eq(*paired, input));
        if self.inputs.iter().any(|input| input.rows() > 0 && !is_paired(input)) {
            return Ok(None);
        }
        for ((input, paired), planned) in rewound.inputs.iter_mut().zip(&pairs).zip(&job.inputs) {
            let readings = paired.and_then(|(earlier, _)| earlier.partitions.as_ref());
            let (job::Origin::Table(table), Some(readings)) = (&planned.origin, readings) else { continue };
            match rewind(&*table.source, readings)? {
                Rewind::Afresh => {}
                Rewind::To(readings) => input.partitions = Some(readings),
                Rewind::Impossible => return Ok(None),
            }
        }
        Ok(Some(rewound))
    }

    /// The rows that had been read.
    pub fn rows(&self) -> i64 {
        self.inputs.iter().map(Input::rows).sum()
    }

    /// Gives each step of a job its state, and says what does not fit.
    fn fitted(&self, job: &Job) -> (Manifest, Vec<String>) {
        let (outlines, mut differences, earlier) = (job.outlines(), vec![], self);
        let inputs = pair(&outlines.inputs, &earlier.inputs, |input| &input.outline, &mut differences);
        let input = |((outline, paired), own): ((Outline, Paired<Input>), &job::Input)| {
            let delay = own.clock.as_ref().map_or(0, |clock| clock.delay);
            let mut partitions = paired.and_then(|(earlier, _)| earlier.partitions.clone());
            for carry in partitions.iter_mut().flatten().map(|reading| &mut reading.carry) {
                carry.jump.take_if(|_| !matches!(paired, Some((_, true))));
                // A longer delay must not take the watermark back.
                carry.greatest = match paired {
                    Some((earlier, true)) if carry.greatest != NO_WATERMARK => {
                        carry.greatest.saturating_add(delay.saturating_sub(earlier.delay).max(0))
                    }
                    _ => NO_WATERMARK,
                };
            }
            Input { outline, delay, partitions }
        };
        let mut steps = |outlines: Vec<Outline>, earlier: &[Step]| {
            let pairs = pair(&outlines, earlier, |step| &step.outline, &mut differences);
            let step = |(outline, paired): (_, Paired<Step>)| match paired {
                Some((step, true)) => step.clone(),
                _ => Step { outline, ..Step::default() },
            };
            outlines.into_iter().zip(pairs).map(step).collect()
        };
        let manifest = Manifest {
            inputs: outlines.inputs.into_iter().zip(inputs).zip(&job.inputs).map(input).collect(),
            operators: steps(outlines.operators, &earlier.operators),
            outputs: steps(outlines.outputs, &earlier.outputs),
            places: earlier.places,
            tallies: earlier.tallies.clone(),
        };
        (manifest, differences)
    }

    pub(crate) fn take_readings(&mut self, input: usize) -> Option<Vec<Reading>> {
        self.inputs[input].partitions.take()
    }

    pub(crate) fn set_readings(&mut self, readings: impl IntoIterator<Item = (usize, Reading)>) {
        self.inputs.iter_mut().for_each(|input| input.partitions = Some(vec![]));
        readings.into_iter().for_each(|(input, own)| self.inputs[input].partitions.get_or_insert_default().push(own));
    }

    /// Takes a job's partitions as they have been opened, and the places that they need. Gives those to use.
    pub(crate) fn begin(&mut self, places: SequenceLayout, parts: &[Part], report: &Report) -> SequenceLayout {
        if self.places.is_some() {
            report.restore(&self.tallies);
        }
        self.tallies = report.save([0; 4]);
        self.set_readings(parts.iter().map(|part| (part.input, part.save())));
        *self.places.insert(places.or_earlier(self.places))
    }

    /// The numbers of its segments.
    pub fn segments(&self) -> Vec<u64> {
        self.operators.iter().chain(&self.outputs).flat_map(|step| &step.segments).flat_map(Segment::numbers).collect()
    }

    /// The position and the detail of each partition.
    pub fn bookmarks(&self) -> impl Iterator<Item = (u64, &Value)> {
        let readings = self.inputs.iter().flat_map(|input| input.partitions.iter().flatten());
        readings.map(|reading| (reading.carry.position, &reading.detail))
    }
}

impl Durability {
    /// Fails if a job differs from the one whose state it is to take, unless that state may be dropped.
    pub fn allow(&self, differences: Vec<String>, notify: &Notify) -> Result<()> {
        let Some(first) = differences.first().filter(|_| !self.may_drop) else {
            differences.iter().for_each(|difference| notify(format!("some state is not restored: {difference}")));
            return Ok(());
        };
        let error = Error::query(format!("the state in {} does not fit: {first}", self.segments.path().display()));
        Err(differences[1..].iter().fold(error, |error, more| error.hint(format!("also, {more}"))).hint(
            "change the query back, use another folder, or give --allow-non-restored-state to drop what does not fit",
        ))
    }
}
