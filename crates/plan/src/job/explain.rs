//! `EXPLAIN`: a job as lines of text, in the order that rows meet its steps.

use super::*;
use crate::text::interval::show_nanos;
use crate::types;

impl Job {
    /// The job, one line for each step.
    pub fn explain(&self) -> Vec<String> {
        let mut text = Text { names: self.slots.iter().map(|slot| slot.name.clone()).collect(), lines: vec![] };
        for (index, lookup) in self.lookups.iter().enumerate() {
            text.line(0, format!("build look-up table {}, once, from:", index + 1));
            text.nested(&lookup.job);
        }
        for input in &self.inputs {
            let columns = text.slots(input.columns.iter().map(|(_, slot)| slot));
            match &input.origin {
                Origin::Table(table) => text.line(0, format!("read {} ({columns})", table.name)),
                Origin::Job(job) => {
                    text.line(0, format!("read ({columns}) from the finished result of:"));
                    text.nested(job);
                }
            }
            if let Some(clock) = &input.clock {
                text.stages(&clock.stages);
                let delay = i128::from(clock.delay) * i128::from(types::tick_nanos(&self.slots[clock.time].ty));
                text.line(1, format!("watermark: {} - {}", text.names[clock.time], show_nanos(delay)));
            }
            input.pipelines.iter().for_each(|pipeline| text.pipeline(pipeline, self));
        }
        for (index, aggregation) in self.aggregations.iter().enumerate() {
            let when = match aggregation.closing {
                Closing::Windows(windows, _) => format!("into {windows}"),
                Closing::AtEnd => "when the input ends".into(),
                Closing::Updates(_) => "as they change; every key is kept for as long as the query runs".into(),
            };
            text.line(0, format!("merge groups {} by key, on every worker, {when}", index + 1));
            text.pipeline(&aggregation.pipeline, self);
        }
        text.lines
    }
}

struct Text {
    names: Vec<String>,
    lines: Vec<String>,
}

impl Text {
    fn line(&mut self, depth: usize, line: String) {
        self.lines.push("  ".repeat(depth) + &line);
    }

    fn nested(&mut self, job: &Job) {
        job.explain().into_iter().for_each(|line| self.line(2, line));
    }

    fn slots<'a>(&self, slots: impl IntoIterator<Item = &'a Slot>) -> String {
        slots.into_iter().map(|slot| self.names[*slot].as_str()).collect::<Vec<_>>().join(", ")
    }

    fn exprs(&self, exprs: &[Expr], separator: &str) -> String {
        exprs.iter().map(|expr| expr.show(&self.names)).collect::<Vec<_>>().join(separator)
    }

    fn pipeline(&mut self, pipeline: &Pipeline, job: &Job) {
        self.stages(&pipeline.stages);
        match &pipeline.target {
            Target::Panes(grouping) => {
                self.body(&grouping.body, true);
                let cells: Vec<String> = grouping.cells.iter().map(|cell| cell.show(&self.names)).collect();
                let by = if grouping.timing.is_some() { "pane and " } else { "" };
                let (index, keys) = (grouping.index + 1, self.exprs(&grouping.keys, ", "));
                self.line(2, format!("add to groups {index} by {by}({keys}): {}", cells.join(", ")));
            }
            Target::Output { index, .. } => {
                let output = &job.outputs[*index];
                let names: Vec<&str> = output.fields.iter().map(|field| field.name().as_str()).collect();
                let sorted = if output.order.is_empty() { "" } else { ", sorted" };
                let limit = output.limit.map(|rows| format!(", limit {rows}")).unwrap_or_default();
                self.line(1, format!("output ({}){sorted}{limit}", names.join(", ")));
            }
            Target::Unset => {}
        }
    }

    fn stages(&mut self, stages: &[Stage]) {
        for stage in stages {
            let line = match &stage.work {
                Work::Loop(body) => {
                    self.body(body, false);
                    continue;
                }
                Work::Call(slot, _) => format!("vector kernel: {}", self.names[*slot]),
                Work::Unnest { list, .. } => format!("unnest {}", self.names[*list]),
                Work::Admit(Timing { time, windows, progress, .. }) => {
                    let closing =
                        if *progress == Progress::None { "; no watermark, so they close at the end" } else { "" };
                    format!("windows on {}: {windows}{closing}", self.names[*time])
                }
                Work::Expand(..) => "repeat each row for each of its windows".into(),
            };
            self.line(1, line);
        }
    }

    fn body(&mut self, body: &Loop, goes_on: bool) {
        if !body.tests.is_empty() {
            self.line(1, format!("SIMD select: {}", self.exprs(&body.tests, " AND ")));
        }
        if goes_on || !body.steps.is_empty() {
            self.line(1, "compiled loop:".into());
        }
        for step in &body.steps {
            let line = match step {
                Step::Compute(_, expr) => format!("compute {}", expr.show(&self.names)),
                Step::Filter(condition) => format!("filter {}", condition.show(&self.names)),
                Step::Probe { lookup, keys, outer } => {
                    let kind = if outer.is_some() { ", keeping rows with no match" } else { "" };
                    format!("probe look-up table {} with ({}){kind}", lookup + 1, self.exprs(keys, ", "))
                }
            };
            self.line(2, line);
        }
    }
}
