//! The statements that bring a batch of `COPY` lines into a table.

use std::collections::{BTreeMap, HashSet};

use arrow::array::{Array, AsArray, RecordBatch};
use bytes::Bytes;

use super::catalog::RemoteTable;

const PIECE_BYTES: usize = 256 << 10;
/// The temporary table that rows pass through, if they cannot be copied straight into their own.
const STAGING: &str = "pg_temp.tailrace_staging";

/// A statement of a transaction.
#[derive(Clone)]
pub enum Step {
    Run(String),
    /// Copies lines into a table's columns.
    Copy(String, Vec<Bytes>),
}

/// The table that a sink writes.
pub struct TargetTable {
    pub table: RemoteTable,
    /// The quoted names of the columns that are written.
    pub columns: Vec<String>,
    /// The quoted names of the key's columns.
    pub keys: Vec<String>,
}

fn pieces(bytes: Bytes) -> impl Iterator<Item = Bytes> {
    (0..bytes.len()).step_by(PIECE_BYTES).map(move |start| bytes.slice(start..bytes.len().min(start + PIECE_BYTES)))
}

/// Returns whether each column in a key's line is NULL, or an empty list if none is.
fn nulls_of(key: &[u8]) -> Vec<bool> {
    let nulls = || key[..key.len() - 1].split(|byte| *byte == b'\t').map(|cell| cell == b"\\N");
    if nulls().any(|is_null| is_null) { nulls().collect() } else { vec![] }
}

impl TargetTable {
    /// Returns steps that write no rows, but need the same rights and indexes as real writes.
    pub fn dry_run(&self) -> Vec<Step> {
        if self.keys.is_empty() { self.append(&[]) } else { self.upsert(&[], vec![]) }
    }

    pub fn append(&self, batches: &[RecordBatch]) -> Vec<Step> {
        let bytes = |batch: &RecordBatch| {
            let lines = batch.column(0).as_binary::<i64>();
            let range = lines.offsets()[0] as usize..lines.offsets()[lines.len()] as usize;
            pieces(Bytes::from(lines.values().clone()).slice(range))
        };
        let pieces = batches.iter().flat_map(bytes).collect();
        match self.table.takes_copy {
            true => vec![Step::Copy(format!("{} ({})", self.table.name, self.columns.join(", ")), pieces)],
            false => self.staged(&self.columns, pieces, self.insert()),
        }
    }

    /// Returns the steps that apply the last change of each key.
    pub fn changes(&self, batches: &[RecordBatch]) -> Vec<Step> {
        // Lines are grouped by whether they are upserts, and by which columns of their keys are NULL. A group has the
        // lines of its rows, or for deletes of its keys, in reverse order.
        let mut groups: BTreeMap<(bool, Vec<bool>), Vec<&[u8]>> = BTreeMap::new();
        let mut seen = HashSet::new();
        for batch in batches.iter().rev() {
            let [lines, keys] = [0, 1].map(|at| batch.column(at).as_binary::<i64>());
            for row in (0..batch.num_rows()).rev().filter(|row| seen.insert(keys.value(*row))) {
                let is_upserted = batch.column(2).as_boolean().value(row);
                let group = groups.entry((is_upserted, nulls_of(keys.value(row)))).or_default();
                group.push(if is_upserted { lines.value(row) } else { keys.value(row) });
            }
        }
        let steps = |((is_upserted, nulls), mut lines): ((bool, Vec<bool>), Vec<&[u8]>)| {
            lines.reverse();
            let pieces = pieces(lines.concat().into()).collect();
            if is_upserted { self.upsert(&nulls, pieces) } else { self.delete(&nulls, pieces) }
        };
        groups.into_iter().flat_map(steps).collect()
    }

    /// Returns steps that copy lines into the staging table, whose columns have the target's types, and then run `sql`.
    fn staged(&self, columns: &[String], pieces: Vec<Bytes>, sql: String) -> Vec<Step> {
        let like = format!("SELECT {} FROM {} WITH NO DATA", columns.join(", "), self.table.name);
        vec![
            Step::Run(format!("CREATE TEMPORARY TABLE {STAGING} AS {like}")),
            Step::Copy(STAGING.into(), pieces),
            Step::Run(format!("{sql}; DROP TABLE {STAGING}")),
        ]
    }

    /// Returns an INSERT of the staged rows, under the alias `s`. Like `COPY`, it overrides identity columns.
    fn insert(&self) -> String {
        let table = &self.table.name;
        let columns = self.columns.join(", ");
        format!("INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE SELECT * FROM {STAGING} s")
    }

    /// Returns the condition that a row `t` has the key of a staged row `s`. `IS NOT DISTINCT FROM` would use no index.
    fn same_key(&self, nulls: &[bool]) -> String {
        let term = |(at, key): (usize, &String)| match nulls.get(at) {
            Some(true) => format!("t.{key} IS NULL"),
            _ => format!("t.{key} = s.{key}"),
        };
        Vec::from_iter(self.keys.iter().enumerate().map(term)).join(" AND ")
    }

    fn upsert(&self, nulls: &[bool], pieces: Vec<Bytes>) -> Vec<Step> {
        let assignments = |from: &str| {
            let others = self.columns.iter().filter(|column| !self.keys.contains(column));
            let all = Vec::from_iter(others.map(|column| format!("{column} = {from}.{column}")));
            (!all.is_empty()).then(|| all.join(", "))
        };
        let table = &self.table.name;
        let insert = self.insert();
        // A unique index treats NULLs as distinct, so a key that has one never conflicts.
        let sql = if nulls.is_empty() && self.table.takes_on_conflict {
            let action = assignments("excluded").map_or("NOTHING".into(), |all| format!("UPDATE SET {all}"));
            format!("{insert} ON CONFLICT ({}) DO {action}", self.keys.join(", "))
        } else {
            let same_key = self.same_key(nulls);
            let update =
                assignments("s").map(|all| format!("UPDATE {table} t SET {all} FROM {STAGING} s WHERE {same_key};"));
            format!("{}{insert} WHERE NOT EXISTS (SELECT FROM {table} t WHERE {same_key})", update.unwrap_or_default())
        };
        self.staged(&self.columns, pieces, sql)
    }

    fn delete(&self, nulls: &[bool], pieces: Vec<Bytes>) -> Vec<Step> {
        let sql = format!("DELETE FROM {} t USING {STAGING} s WHERE {}", self.table.name, self.same_key(nulls));
        self.staged(&self.keys, pieces, sql)
    }
}
