//! The `/metrics` page, in Prometheus's text format.

use tailrace::frontend::NodeStatus;
use tailrace::frontend::{Arranged, Running, Session};

/// A metric's name, its help text, and a function that reads its value. It is a counter if its name ends in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const QUERY_METRICS: [Metric<Running>; 7] = [
    ("query_rows_in_total", "Rows that it has read.", |subject| Some(subject.rows_in as f64)),
    ("query_late_rows_total", "Rows that were late.", |subject| Some(subject.late_rows as f64)),
    ("query_rejected_rows_total", "Rows that were late, had no time, or were skipped.", |subject| {
        Some(subject.rejected_rows as f64)
    }),
    ("query_memory_bytes", "The state that it holds.", |subject| Some(subject.memory_bytes as f64)),
    ("query_spilled_bytes_total", "What it has spilled to disk.", |subject| Some(subject.spilled_bytes as f64)),
    ("query_watermark_lag_seconds", "How far its watermark is behind the clock.", |subject| {
        subject.watermark_lag_seconds
    }),
    ("query_failed", "1 if it has failed.", |subject| Some(subject.error.is_some().into())),
];
const ARRANGEMENT_METRICS: [Metric<Arranged>; 2] = [
    ("arrangement_rows", "The rows of a table, a view or an index.", |subject| Some(subject.rows as f64)),
    ("arrangement_bytes", "The memory that they take.", |subject| Some(subject.bytes as f64)),
];

const NODE_METRICS: [Metric<NodeStatus>; 4] = [
    ("node_rows_in_total", "Rows that a process has read.", |subject| Some(subject.rows_in as f64)),
    ("node_memory_bytes", "The state that it holds.", |subject| Some(subject.memory_bytes as f64)),
    ("node_sent_bytes_total", "What it has sent to the others of its cluster.", |subject| {
        Some(subject.sent_bytes as f64)
    }),
    ("node_received_bytes_total", "What it has received from them.", |subject| Some(subject.received_bytes as f64)),
];

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples: String =
        samples.into_iter().map(|(labels, value)| format!("tailrace_{name}{labels} {value}\n")).collect();
    format!("# HELP tailrace_{name} {help}\n# TYPE tailrace_{name} {kind}\n{samples}")
}

fn families<T>(metrics: &[Metric<T>], all: &[T], labels: impl Fn(&T) -> [(&'static str, String); 2]) -> String {
    let escaped = |(name, value): (&str, String)| {
        format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    let sample = |subject: &T, value: f64| (format!("{{{}}}", labels(subject).map(escaped).join(",")), value);
    metrics
        .iter()
        .map(|(name, help, value)| {
            family(name, help, all.iter().filter_map(|subject| Some(sample(subject, value(subject)?))))
        })
        .collect()
}

pub fn page(session: &Session) -> String {
    let overview = session.overview();
    let progress = session.engine().progress();
    let total = |name, help, value: u64| family(name, help, [(String::new(), value as f64)]);
    [
        total("rows_in_total", "Rows that all statements have read.", progress.rows_in),
        total("rows_out_total", "Rows that they have given or written.", progress.rows_out),
        total("rejected_rows_total", "Rows that were late, had no time, or were skipped.", progress.rows_rejected),
        families(&QUERY_METRICS, &overview.queries, |subject| {
            [("id", subject.id.to_string()), ("kind", subject.kind.into())]
        }),
        families(&ARRANGEMENT_METRICS, &overview.arrangements, |subject| {
            [("id", subject.id.to_string()), ("name", subject.name.clone())]
        }),
        families(&NODE_METRICS, &overview.nodes, |subject| {
            [("node", subject.node.to_string()), ("address", subject.address.clone().unwrap_or_default())]
        }),
    ]
    .concat()
}
