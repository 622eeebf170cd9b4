//! The manifest, which is a checkpoint as it is committed, and how it is matched to a job that may have been edited.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result};
use tailrace_exec::stages::SequenceLayout;
use tailrace_plan::job::{self, Job, Outline};
use tailrace_plan::source::Notify;
use tailrace_plan::window::NO_WATERMARK;
use tailrace_storage::Segments;

use super::rewind::{Rewind, rewind};
use super::segment::Segment;
use crate::progress::Progress;
use crate::report::{Report, Tally};
use crate::source::partition::{PartitionSnapshot, TrackedPartition};
use crate::state::journal::JournalGroup;

/// Where a job's checkpoints are stored.
#[derive(Clone)]
pub struct Durability {
    /// The segments of the state folder.
    pub segments: Segments,
    /// The checkpoint to resume from.
    pub resume: Option<Arc<Manifest>>,
    /// Whether state that does not fit the job is dropped. If not, the job is refused.
    pub may_drop: bool,
}

/// Everything in a checkpoint except the contents of its segments.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    inputs: Vec<InputState>,
    pub(crate) operators: Vec<StepState>,
    pub(crate) outputs: Vec<StepState>,
    #[serde(rename = "places")]
    sequence_layout: Option<SequenceLayout>,
    pub(crate) tallies: [Tally; 4],
}

#[derive(Clone, Serialize, Deserialize)]
struct InputState {
    outline: Outline,
    /// The delay of the input's watermark, in ticks.
    delay: i64,
    /// The input's partitions, or `None` until it has been opened.
    partitions: Option<Vec<PartitionSnapshot>>,
}

impl InputState {
    fn rows(&self) -> i64 {
        self.partitions.iter().flatten().map(|snapshot| snapshot.carry.rows).sum()
    }
}

/// The stored state of an operator or an output.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepState {
    outline: Outline,
    /// How far the step's inputs had come, once it has had an epoch.
    #[serde(rename = "reached")]
    pub progress: Option<Progress>,
    pub segments: Vec<Segment>,
    /// For an output, the number of rows that have reached `OFFSET` and `LIMIT`.
    pub passed: usize,
}

impl StepState {
    /// Adds the segments that the processes have written for one checkpoint. A full snapshot replaces the earlier ones.
    pub fn add(&mut self, (is_full, progress): (bool, Progress), written: Vec<Segment>, journals: &JournalGroup) {
        self.progress = Some(progress);
        self.segments.retain(|_| !is_full);
        self.segments.extend(written.into_iter().reduce(Segment::and));
        self.record_segments(journals);
    }

    /// Tells the step's journals how much it has on disk.
    pub fn record_segments(&self, journals: &JournalGroup) {
        journals.record_segments(self.segments.iter().map(|segment| (segment.is_full, segment.bytes as usize)));
    }
}

/// The earlier step that a step is matched with, and whether their outlines are equal.
type Paired<'a, S> = Option<(&'a S, bool)>;

/// Matches each outline with the earlier step that has the same one, or else with the first remaining step of its kind.
/// Appends a sentence to `differences` for each difference.
fn pair<'a, S>(
    outlines: &[Outline],
    earlier: &'a [S],
    outline_of: fn(&S) -> &Outline,
    differences: &mut Vec<String>,
) -> Vec<Paired<'a, S>> {
    let mut left = Vec::from_iter(earlier);
    let mut pairs = vec![None; outlines.len()];
    for is_same in [true, false] {
        for (outline, paired) in outlines.iter().zip(&mut pairs).filter(|(_, paired)| paired.is_none()) {
            let fits = |step: &&S| {
                if is_same { outline_of(step) == outline } else { outline_of(step).first() == outline.first() }
            };
            *paired = left.iter().position(fits).map(|at| (left.remove(at), is_same));
        }
    }
    let kind = |outline: &Outline| outline.first().map_or(String::new(), |(_, kind)| kind.clone());
    for (outline, paired) in outlines.iter().zip(&pairs) {
        let Some((step, _)) = paired else {
            differences.push(format!("the query now has {}", kind(outline)));
            continue;
        };
        let differing = outline.iter().zip(outline_of(step)).filter(|(now, then)| now != then);
        differences.extend(
            differing.map(|((name, now), (_, then))| {
                format!("the {name} of {} were {then}, and are now {now}", kind(outline))
            }),
        );
    }
    differences.extend(left.into_iter().map(|step| format!("the query no longer has {}", kind(outline_of(step)))));
    pairs
}

impl Manifest {
    /// Returns the manifest that a job starts from, with an entry for each of its steps. Fails if the job cannot resume
    /// from the stored state.
    pub fn of(job: &Job, durability: Option<&Durability>, notify: &Notify) -> Result<Manifest> {
        let Some((durability, earlier)) = durability.and_then(|it| Some((it, it.resume.as_deref()?))) else {
            return Ok(Manifest::default().fitted(job).0);
        };
        let (manifest, differences) = earlier.fitted(job);
        durability.allow(differences, notify).map(|()| manifest)
    }

    /// Returns the reasons why a job cannot resume from this manifest.
    pub fn differences(&self, job: &Job) -> Vec<String> {
        self.fitted(job).1
    }

    /// Returns a manifest with no state, from which a job reads again all that has been read. Returns `None` if some of
    /// those rows are gone.
    pub fn rewound(&self, job: &Job) -> Result<Option<Manifest>> {
        let mut rewound = Manifest::default().fitted(job).0;
        let outlines = job.outlines().inputs;
        let pairs = pair(&outlines, &self.inputs, |input| &input.outline, &mut vec![]);
        let is_paired = |input: &InputState| pairs.iter().flatten().any(|(paired, _)| std::ptr::eq(*paired, input));
        if self.inputs.iter().any(|input| input.rows() > 0 && !is_paired(input)) {
            return Ok(None);
        }
        for ((input, paired), planned) in rewound.inputs.iter_mut().zip(&pairs).zip(&job.inputs) {
            let snapshots = paired.and_then(|(earlier, _)| earlier.partitions.as_ref());
            let (job::Origin::Table(table), Some(snapshots)) = (&planned.origin, snapshots) else { continue };
            match rewind(&*table.source, snapshots)? {
                Rewind::Afresh => {}
                Rewind::To(snapshots) => input.partitions = Some(snapshots),
                Rewind::Impossible => return Ok(None),
            }
        }
        Ok(Some(rewound))
    }

    /// Returns the number of rows that had been read.
    pub fn rows(&self) -> i64 {
        self.inputs.iter().map(InputState::rows).sum()
    }

    /// Returns a manifest that gives each step of a job its stored state, and a sentence for each thing that does not
    /// fit.
    fn fitted(&self, job: &Job) -> (Manifest, Vec<String>) {
        let outlines = job.outlines();
        let mut differences = vec![];
        let earlier = self;
        let inputs = pair(&outlines.inputs, &earlier.inputs, |input| &input.outline, &mut differences);
        let input = |((outline, paired), planned): ((Outline, Paired<InputState>), &job::Input)| {
            let delay = planned.clock.as_ref().map_or(0, |clock| clock.delay);
            let mut partitions = paired.and_then(|(earlier, _)| earlier.partitions.clone());
            for carry in partitions.iter_mut().flatten().map(|snapshot| &mut snapshot.carry) {
                carry.jump.take_if(|_| !matches!(paired, Some((_, true))));
                // A longer delay must not take the watermark back.
                carry.greatest = match paired {
                    Some((earlier, true)) if carry.greatest != NO_WATERMARK => {
                        carry.greatest.saturating_add(delay.saturating_sub(earlier.delay).max(0))
                    }
                    _ => NO_WATERMARK,
                };
            }
            InputState { outline, delay, partitions }
        };
        let mut steps = |outlines: Vec<Outline>, earlier: &[StepState]| {
            let pairs = pair(&outlines, earlier, |step| &step.outline, &mut differences);
            let step = |(outline, paired): (_, Paired<StepState>)| match paired {
                Some((step, true)) => step.clone(),
                _ => StepState { outline, ..StepState::default() },
            };
            outlines.into_iter().zip(pairs).map(step).collect()
        };
        let manifest = Manifest {
            inputs: outlines.inputs.into_iter().zip(inputs).zip(&job.inputs).map(input).collect(),
            operators: steps(outlines.operators, &earlier.operators),
            outputs: steps(outlines.outputs, &earlier.outputs),
            sequence_layout: earlier.sequence_layout,
            tallies: earlier.tallies.clone(),
        };
        (manifest, differences)
    }

    pub(crate) fn take_snapshots(&mut self, input: usize) -> Option<Vec<PartitionSnapshot>> {
        self.inputs[input].partitions.take()
    }

    pub(crate) fn set_snapshots(&mut self, snapshots: impl IntoIterator<Item = (usize, PartitionSnapshot)>) {
        self.inputs.iter_mut().for_each(|input| input.partitions = Some(vec![]));
        for (input, snapshot) in snapshots {
            self.inputs[input].partitions.get_or_insert_default().push(snapshot);
        }
    }

    /// Records a job's partitions as they have been opened, and restores its report. Returns the layout of sequence
    /// numbers to use: the stored one if it has as much room as `sequence_layout`, and otherwise that.
    pub(crate) fn begin(
        &mut self,
        sequence_layout: SequenceLayout,
        partitions: &[TrackedPartition],
        report: &Report,
    ) -> SequenceLayout {
        if self.sequence_layout.is_some() {
            report.restore(&self.tallies);
        }
        self.tallies = report.save([0; 4]);
        self.set_snapshots(partitions.iter().map(|partition| (partition.input, partition.save())));
        *self.sequence_layout.insert(sequence_layout.or_earlier(self.sequence_layout))
    }

    /// Returns the numbers of the checkpoint's segments.
    pub fn segments(&self) -> Vec<u64> {
        self.operators.iter().chain(&self.outputs).flat_map(|step| &step.segments).flat_map(Segment::numbers).collect()
    }

    /// Returns the position and the detail of each partition.
    pub fn bookmarks(&self) -> impl Iterator<Item = (u64, &Value)> {
        let snapshots = self.inputs.iter().flat_map(|input| input.partitions.iter().flatten());
        snapshots.map(|snapshot| (snapshot.carry.position, &snapshot.detail))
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
