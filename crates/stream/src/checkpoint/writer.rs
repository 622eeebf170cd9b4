//! Collects a checkpoint at its barrier, and writes its segments.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result};
use tailrace_plan::window::FINAL_WATERMARK;
use tailrace_storage::{Segments, Store};

use super::manifest::Manifest;
use super::segment::{self, Segment};
use crate::exchange::peers::{JobMessage, Peers, Topic};
use crate::operators::context::OperatorContext;
use crate::report::Tally;
use crate::sink::finisher::OutputFinisher;
use crate::source::cut::Cut;
use crate::state::journal::{JournalGroup, StepSnapshot};

/// A checkpoint in memory. Most of it shares its buffers with the running job.
pub struct JobSnapshot {
    pub cut: Cut,
    tallies: [Tally; 4],
    operators: Vec<StepSnapshot>,
    /// For each output, also the number of rows that have reached its `OFFSET` and `LIMIT`.
    outputs: Vec<(Arc<JournalGroup>, StepSnapshot, usize)>,
}

/// Asks a follower to write its operators' share of a checkpoint, numbering the segments from `first_segment` on.
#[derive(Serialize, Deserialize)]
pub struct WriteRequest {
    request: u64,
    first_segment: u64,
}

impl JobMessage for WriteRequest {
    const TOPIC: Topic = Topic::Checkpoint;
}

/// Writes the checkpoints of one job in one process.
#[derive(Clone)]
pub struct CheckpointWriter {
    pub operators: Arc<[Arc<OperatorContext>]>,
    pub peers: Arc<Peers>,
}

impl CheckpointWriter {
    /// Collects what all steps have handed in for a cut. The reader must be at the cut's barrier.
    pub fn collect(&self, cut: Cut, tallies: [Tally; 4], outputs: &mut [OutputFinisher]) -> Result<JobSnapshot> {
        let output = |output: &mut OutputFinisher| {
            output.cut().map(|()| (output.journals.clone(), output.journals.take(), output.passed))
        };
        let operators = self.take_operators();
        Ok(JobSnapshot { cut, tallies, operators, outputs: outputs.iter_mut().map(output).collect::<Result<_>>()? })
    }

    fn take_operators(&self) -> Vec<StepSnapshot> {
        self.operators.iter().map(|operator| operator.journals.take()).collect()
    }

    /// On the leader, writes a checkpoint's segments in every process, and updates the manifest of the checkpoint
    /// before it.
    pub fn write(&self, snapshot: &mut JobSnapshot, store: &Store, manifest: &mut Manifest) -> Result<()> {
        let headers = Vec::from_iter(snapshot.operators.iter().map(|operator| (operator.is_full, operator.progress)));
        let steps = (headers.len() + snapshot.outputs.len()) as u64;
        let first = store.number_segments(steps as usize * self.peers.processes)?;
        let ask = |process: usize| {
            let first_segment = first + steps * process as u64;
            (process, self.peers.request(process, |request| WriteRequest { request, first_segment }))
        };
        let responses = Vec::from_iter((1..self.peers.processes).filter(|_| !headers.is_empty()).map(ask));
        let mut written =
            vec![self.write_operators(std::mem::take(&mut snapshot.operators), &store.segments, first)?];
        for (process, response) in responses {
            let cure = "give every node the same folder, on a disk that they share or on S3";
            let theirs: &Vec<Option<Segment>> = written.push_mut(response.wait().map_err(|error| error.hint(cure))?);
            if theirs.iter().flatten().any(|segment| store.segments.length(segment.number) != Some(segment.bytes)) {
                let error = Error::io(
                    format!("keep state in {}", store.path().display()),
                    format!("what node {process} writes is not there"),
                );
                return Err(error.hint(cure));
            }
        }
        for (index, (step, operator)) in manifest.operators.iter_mut().zip(self.operators.iter()).enumerate() {
            let watermark = headers[index].1.watermark;
            let open = operator.open_panes(watermark);
            let is_needed = |last_window: i64| open.is_none_or(|(_, earliest)| last_window >= earliest);
            step.segments.retain(|segment| watermark != FINAL_WATERMARK && is_needed(segment.last_window));
            let segments = written.iter_mut().filter_map(|of_process| of_process[index].take()).collect();
            step.add(headers[index], segments, &operator.journals);
        }
        let outputs = std::mem::take(&mut snapshot.outputs).into_iter().zip(first + headers.len() as u64..);
        for (step, ((journals, output, passed), number)) in manifest.outputs.iter_mut().zip(outputs) {
            step.passed = passed;
            let header = (output.is_full, output.progress);
            step.add(header, Vec::from_iter(segment::write(output, &[], (&store.segments, number))?), &journals);
        }
        manifest.set_snapshots(snapshot.cut.snapshots());
        manifest.tallies = snapshot.tallies.clone();
        Ok(())
    }

    /// On a follower, writes its share of a checkpoint on a new thread, and responds with the segments.
    pub fn receive(
        &self,
        from: usize,
        WriteRequest { request, first_segment }: WriteRequest,
        segments: Option<Segments>,
    ) {
        let writer = self.clone();
        let write = move || {
            writer.peers.respond(from, request, || {
                let segments = segments.ok_or_else(|| Error::internal("a job keeps no state"))?;
                writer.write_operators(writer.take_operators(), &segments, first_segment)
            })
        };
        if let Err(error) = std::thread::Builder::new().name("tailrace-checkpoint".into()).spawn(write) {
            self.peers.respond::<()>(from, request, || Err(Error::io("start a thread", error)));
        }
    }

    /// Writes a segment for each operator that has state, numbering them from `first` on.
    fn write_operators(
        &self,
        snapshots: Vec<StepSnapshot>,
        segments: &Segments,
        first: u64,
    ) -> Result<Vec<Option<Segment>>> {
        let each = snapshots.into_iter().zip(self.operators.iter()).zip(first..);
        each.map(|((snapshot, operator), number)| segment::write(snapshot, &operator.sides, (segments, number)))
            .collect()
    }
}
