//! The page that Prometheus reads.

use tailrace::door::{Arranged, Running, Session};
use tailrace::frontend::NodeStatus;

/// A metric's name, its help, and its value for something. It is a counter if its name says so.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_QUERIES: [Metric<Running>; 7] = [
    ("query_rows_in_total", "Rows that it has read.", |own| Some(own.rows_in as f64)),
    ("query_late_rows_total", "Rows that were late.", |own| Some(own.late_rows as f64)),
    ("query_rejected_rows_total", "Rows that were late, had no time, or were skipped.", |own| {
        Some(own.rejected_rows as f64)
    }),
    ("query_memory_bytes", "The state that it holds.", |own| Some(own.memory_bytes as f64)),
    ("query_spilled_bytes_total", "What it has spilled to disk.", |own| Some(own.spilled_bytes as f64)),
    ("query_watermark_lag_seconds", "How far its watermark is behind the clock.", |own| own.watermark_lag_seconds),
    ("query_failed", "1 if it has failed.", |own| Some(own.error.is_some().into())),
];
const OF_ARRANGEMENTS: [Metric<Arranged>; 2] = [
    ("arrangement_rows", "The rows of a table, a view or an index.", |own| Some(own.rows as f64)),
    ("arrangement_bytes", "The memory that they take.", |own| Some(own.bytes as f64)),
];

const OF_NODES: [Metric<NodeStatus>; 4] = [
    ("node_rows_in_total", "Rows that a process has read.", |own| Some(own.rows_in as f64)),
    ("node_memory_bytes", "The state that it holds.", |own| Some(own.memory_bytes as f64)),
    ("node_sent_bytes_total", "What it has sent to the others of its cluster.", |own| Some(own.sent_bytes as f64)),
    ("node_received_bytes_total", "What it has received from them.", |own| Some(own.received_bytes as f64)),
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
    let sample = |own: &T, value: f64| (format!("{{{}}}", labels(own).map(escaped).join(",")), value);
    metrics
        .iter()
        .map(|(name, help, value)| family(name, help, all.iter().filter_map(|own| Some(sample(own, value(own)?)))))
        .collect()
}

pub fn page(session: &Session) -> String {
    let (overview, progress) = (session.overview(), session.engine().progress());
    let total = |name, help, value: u64| family(name, help, [(String::new(), value as f64)]);
    [
        total("rows_in_total", "Rows that all statements have read.", progress.rows_in),
        total("rows_out_total", "Rows that they have given or written.", progress.rows_out),
        total("rejected_rows_total", "Rows that were late, had no time, or were skipped.", progress.rows_rejected),
        families(&OF_QUERIES, &overview.queries, |own| [("id", own.id.to_string()), ("kind", own.kind.into())]),
        families(&OF_ARRANGEMENTS, &overview.arrangements, |own| {
            [("id", own.id.to_string()), ("name", own.name.clone())]
        }),
        families(&OF_NODES, &overview.nodes, |own| {
            [("node", own.node.to_string()), ("address", own.address.clone().unwrap_or_default())]
        }),
    ]
    .concat()
}
