//! `EXPLAIN`: a job as lines of text, in the order that rows meet its steps.

use tailrace_common::text::interval::show_nanos;
use tailrace_common::types;

use super::*;
use crate::operators::join::TimeBound;
use crate::operators::over::{Frame, Trigger};

impl Job {
    /// Describes the job, with one line for each step.
    pub fn explain(&self) -> Vec<String> {
        self.lines().into_iter().map(|line| line.text).collect()
    }

    /// Returns the same lines, each with the metrics that its step updates as the job runs.
    pub fn lines(&self) -> Vec<PlanLine> {
        let mut text = Text { names: self.slots.iter().map(|slot| slot.name.clone()).collect(), lines: vec![] };
        for (index, shared) in self.shared.iter().enumerate() {
            text.line(0, format!("compute shared result {}, once, from:", index + 1));
            text.metrics(text.lines.len() - 1, &shared.metrics);
            text.nested(&shared.job);
        }
        for (index, build_side) in self.build_sides.iter().enumerate() {
            text.line(0, format!("build look-up table {}, once, from:", index + 1));
            text.metrics(text.lines.len() - 1, &build_side.metrics);
            text.nested(&build_side.job);
        }
        for input in &self.inputs {
            let columns = text.slots(input.columns.iter().map(|(_, slot)| slot));
            let first = text.lines.len();
            match &input.origin {
                Origin::Table(table) => text.line(0, format!("read {} ({columns})", table.name)),
                Origin::Job(job) => {
                    text.line(0, format!("read ({columns}) from the finished result of:"));
                    text.nested(job);
                }
            }
            text.metrics(first, &input.metrics);
            if let Some(clock) = &input.clock {
                text.stages(&clock.stages);
                let delay = i128::from(clock.delay) * i128::from(types::tick_nanos(&self.slots[clock.time].ty));
                text.line(1, format!("watermark: {} - {}", text.names[clock.time], show_nanos(delay)));
            }
            input.pipelines.iter().for_each(|pipeline| text.pipeline(pipeline, self));
        }
        for (index, operator) in self.operators.iter().enumerate() {
            text.operator(index + 1, operator, self);
            text.pipeline(&operator.pipeline, self);
        }
        text.lines
    }

    /// Returns a warning for each kind of state that grows for as long as the job runs.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |what: &String| format!("the query's state grows without end: it keeps {what}");
        self.operators.iter().filter_map(|operator| operator.unbounded_state.as_ref()).map(warning).collect()
    }
}

struct Text {
    names: Vec<String>,
    lines: Vec<PlanLine>,
}

impl Text {
    fn line(&mut self, depth: usize, line: String) {
        self.lines.push(PlanLine { text: "  ".repeat(depth) + &line, metrics: None });
    }

    /// Gives a step's metrics to its first line, if it has one.
    fn metrics(&mut self, first: usize, metrics: &Arc<Metrics>) {
        self.lines.get_mut(first).into_iter().for_each(|line| line.metrics = Some(metrics.clone()));
    }

    fn nested(&mut self, job: &Job) {
        self.lines.extend(job.lines().into_iter().map(|line| PlanLine { text: format!("    {}", line.text), ..line }));
    }

    fn slots<'a>(&self, slots: impl IntoIterator<Item = &'a Slot>) -> String {
        slots.into_iter().map(|slot| self.names[*slot].as_str()).collect::<Vec<_>>().join(", ")
    }

    fn exprs(&self, exprs: &[Expr], separator: &str) -> String {
        exprs.iter().map(|expr| expr.show(&self.names)).collect::<Vec<_>>().join(separator)
    }

    fn operator(&mut self, number: usize, operator: &Operator, job: &Job) {
        let side = operator.sides.first().cloned().unwrap_or_default();
        let tick_nanos = side.time.map_or(1000, |time| types::tick_nanos(&job.slots[time].ty));
        let length = |ticks: i64| show_nanos(i128::from(ticks) * i128::from(tick_nanos));
        let by = match side.keys.is_empty() {
            true if side.broadcast => "in ranges that the workers share out".into(),
            true => "as one key".into(),
            false => format!("by ({})", self.slots(&side.keys)),
        };
        let line = match &operator.kind {
            OperatorKind::Groups(aggregation) => {
                let when = match aggregation.emit_mode {
                    EmitMode::Windows(windows) => format!("into {windows}"),
                    EmitMode::Sessions(_) => "into sessions".into(),
                    EmitMode::AtEnd => "when the input ends".into(),
                    EmitMode::Updates(None) => "as they change".into(),
                    EmitMode::Updates(_) => "as they change, until a key has been silent for state_ttl".into(),
                };
                format!("merge groups by key, on every worker, {when}")
            }
            OperatorKind::Sessions(gap) => format!("keep rows {by} until their session ends, after {}", length(*gap)),
            OperatorKind::Over(over) | OperatorKind::Counts(over, _) => {
                let when = match over.trigger {
                    Trigger::Time => "as the watermark passes them",
                    Trigger::Input => "in input order",
                    Trigger::Window => "as each window closes",
                    Trigger::End => "when the input ends",
                };
                let what = match (&operator.kind, over.limit) {
                    (OperatorKind::Counts(_, windows), _) => format!("aggregate {windows}"),
                    (_, Some(limit)) => format!("keep the top {limit}"),
                    _ => format!("compute ({})", self.slots(&operator.results)),
                };
                format!("order rows {by} {when}, and {what}")
            }
            OperatorKind::Join(join, _) => {
                let with = match join.time_bound {
                    TimeBound::Window => "within each window".into(),
                    TimeBound::Within(low, high) => format!("from {} to {} apart", length(low), length(high)),
                    TimeBound::Unbounded(None) => "at any distance".into(),
                    TimeBound::Unbounded(Some(ttl)) => format!("at most {} apart", length(ttl)),
                    TimeBound::Nearest { .. } => "with the nearest in time".into(),
                };
                format!("{} join {by}, {with}", format!("{:?}", join.kind).to_lowercase())
            }
        };
        self.line(0, format!("operator {number}: {line}"));
        self.metrics(self.lines.len() - 1, &operator.metrics);
        match &operator.kind {
            OperatorKind::Join(_, Some(rest)) => self.stages(&rest.stages),
            OperatorKind::Over(over) => {
                over.frames.iter().for_each(|(frame, accumulators)| self.frame(frame, accumulators))
            }
            _ => {}
        }
        operator.unbounded_state.iter().for_each(|what| self.line(1, format!("unbounded state: it keeps {what}")));
    }

    fn frame(&mut self, frame: &Frame, accumulators: &[Accumulator]) {
        let accumulators: Vec<String> = accumulators.iter().map(|accumulator| accumulator.show(&self.names)).collect();
        let kind = if frame.by_range { "RANGE" } else { "ROWS" };
        let slides = if frame.start.is_some() { "slide" } else { "accumulate" };
        self.line(1, format!("{slides} over {kind}: {}", accumulators.join(", ")));
    }

    fn pipeline(&mut self, pipeline: &Pipeline, job: &Job) {
        self.stages(&pipeline.stages);
        match &pipeline.target {
            Target::Panes(grouping) => {
                self.body(&grouping.body, grouping.is_compiled());
                let accumulators: Vec<String> =
                    grouping.accumulators.iter().map(|accumulator| accumulator.show(&self.names)).collect();
                let by = if grouping.assigner.is_some() { "pane and " } else { "" };
                let feeds: Vec<String> = grouping.feeds.iter().map(|index| (index + 1).to_string()).collect();
                let whose = if feeds.len() > 1 { "shared by operators" } else { "for operator" };
                let (keys, depth) = (self.exprs(&grouping.keys, ", "), 1 + usize::from(grouping.is_compiled()));
                self.line(
                    depth,
                    format!("add to groups by {by}({keys}), {whose} {}: {}", feeds.join(", "), accumulators.join(", ")),
                );
            }
            Target::Rows { index, columns, .. } => {
                self.line(1, format!("send ({}) to operator {}", self.slots(columns), index + 1))
            }
            Target::Output { index, .. } => {
                let output = &job.outputs[*index];
                let names: Vec<&str> = output.fields.iter().map(|field| field.name().as_str()).collect();
                let sorted = if output.order.is_empty() { "" } else { ", sorted" };
                let limit = output.limit.map(|rows| format!(", limit {rows}")).unwrap_or_default();
                self.line(1, format!("output ({}){sorted}{limit}", names.join(", ")));
            }
            Target::Unset => return,
        }
        let metrics = if let Target::Output { index, .. } = pipeline.target {
            &job.outputs[index].metrics
        } else {
            &pipeline.metrics
        };
        self.metrics(self.lines.len() - 1, metrics);
    }

    fn stages(&mut self, stages: &[Stage]) {
        for stage in stages {
            let line = match &stage.kind {
                StageKind::Loop(body) => {
                    let first = self.lines.len();
                    self.body(body, false);
                    self.metrics(first, &stage.metrics);
                    continue;
                }
                StageKind::Call(slot, _) => format!("vector kernel: {}", self.names[*slot]),
                StageKind::Unnest { list, .. } => format!("unnest {}", self.names[*list]),
                StageKind::RejectUnwindowed(WindowAssigner { time, watermark_source, .. }, windows) => {
                    let emit_mode = if *watermark_source == WatermarkSource::None {
                        "; no watermark, so they close at the end"
                    } else {
                        ""
                    };
                    let windows: Vec<String> = windows.iter().map(Windows::to_string).collect();
                    format!("windows on {}: {}{emit_mode}", self.names[*time], windows.join(", "))
                }
                StageKind::RejectLate { time, can_be_late: true, raised: None } => {
                    format!("set aside rows late by {}", self.names[*time])
                }
                StageKind::RejectLate { .. } | StageKind::SequenceNumber(..) => continue,
                StageKind::Expand(..) => "repeat each row for each of its windows".into(),
            };
            self.line(1, line);
            self.metrics(self.lines.len() - 1, &stage.metrics);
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
                Step::Probe { build_side, keys, bounds, outer } => {
                    let range = if bounds.is_empty() {
                        String::new()
                    } else {
                        format!(" and the range of ({})", self.exprs(bounds, ", "))
                    };
                    let kind = if outer.is_some() { ", keeping rows with no match" } else { "" };
                    format!("probe look-up table {} with ({}){range}{kind}", build_side + 1, self.exprs(keys, ", "))
                }
            };
            self.line(2, line);
        }
    }
}
