//! A stored table or a materialized view as a source. A plan names it, and a job reads a snapshot of it.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Fields};
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, PartitionKind, ScanRequest, Source, Table};
use tailrace_plan::view::{Op, Relation};
use tailrace_views::row::Row;
use tailrace_views::{Arrangement, ArrangementSnapshot, Bytes, Scan, Views, codec};

/// A stored table counts rows and not bytes, so sizes and progress assume this many bytes for each row.
const BYTES_PER_ROW: u64 = 32;
const MORSEL_ROWS: usize = 1 << 14;
/// The most rows that are read without a job.
pub const MOST_ROWS_WITHOUT_JOB: usize = 1024;

/// The source that a plan has for a stored table. It does not keep the table alive: the catalog's entry does that.
struct StoredSource {
    relation: Relation,
    views: Weak<Views>,
}

pub fn table(name: &str, fields: &Fields, arrangement: &Arrangement, views: &Arc<Views>) -> Table {
    let relation = Relation::new(Op::Stored(arrangement.id), vec![], arrangement.layout.types.clone());
    Table::new(name, fields.clone(), Arc::new(StoredSource { relation, views: Arc::downgrade(views) }))
}

pub fn no_snapshot() -> Error {
    Error::internal("a stored table is read without a snapshot")
}

impl Source for StoredSource {
    fn open(&self, _: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Err(no_snapshot())
    }

    fn stored(&self) -> Option<u64> {
        if let Op::Stored(id) = self.relation.op { Some(id) } else { None }
    }

    fn stored_types(&self) -> &[DataType] {
        &self.relation.types
    }

    fn is_indexed(&self, columns: &[usize]) -> bool {
        let fits = |arrangement: &Arc<Arrangement>| {
            arrangement.layout.keys == columns.len() && arrangement.layout.key().iter().all(|key| columns.contains(key))
        };
        self.views.upgrade().is_some_and(|views| views.arrangements_of(&self.relation).iter().any(fits))
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(self.views.upgrade()?.rows(self.stored()?)?.saturating_mul(BYTES_PER_ROW))
    }
}

/// A source of a snapshot's rows in some ranges of its key, in order.
#[derive(Clone)]
pub struct SnapshotSource {
    pub name: String,
    /// The rows. A statement takes one snapshot of all that it reads, once it has chosen its indexes.
    pub snapshot: Arc<OnceLock<ArrangementSnapshot>>,
    pub ranges: Arc<[Range<Row>]>,
    /// The most rows that it gives.
    pub limit: usize,
    /// Whether the ranges or the limit may leave rows out.
    pub is_narrowed: bool,
    /// An estimate of the number of rows.
    pub count: u64,
}

impl SnapshotSource {
    fn reader(&self, columns: &[usize], morsel_rows: usize) -> Result<SnapshotReader> {
        let snapshot = self.snapshot.get().ok_or_else(no_snapshot)?.clone();
        let positions = snapshot.layout.positions();
        let wanted = columns.iter().map(|column| positions[*column].clone()).collect();
        Ok(SnapshotReader { rows: self.clone(), snapshot, wanted, morsel_rows, scan: None, next_range: 0, morsels: 0 })
    }
}

impl Source for SnapshotSource {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Ok(vec![Box::new(self.reader(&request.columns, request.morsel_rows.min(MORSEL_ROWS))?)])
    }

    fn small_contents(&self, columns: &[usize]) -> Option<(Vec<ArrayRef>, usize)> {
        let may_be_few = self.is_narrowed || self.count <= MOST_ROWS_WITHOUT_JOB as u64;
        let mut reader = may_be_few.then(|| self.reader(columns, MOST_ROWS_WITHOUT_JOB))?.ok()?;
        let rows = Some(reader.take()).filter(|_| reader.take().iter().len() == 0)?;
        Some((codec::decode(rows.iter(), &reader.wanted).ok()?, rows.iter().len()))
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(self.count.saturating_mul(BYTES_PER_ROW))
    }
}

struct SnapshotReader {
    rows: SnapshotSource,
    snapshot: ArrangementSnapshot,
    wanted: Arc<[(usize, DataType)]>,
    morsel_rows: usize,
    scan: Option<Scan>,
    next_range: usize,
    morsels: u64,
}

impl SnapshotReader {
    /// Returns the scan of the next range that has rows.
    fn scan(&mut self) -> Option<&mut Scan> {
        while !self.scan.as_mut().is_some_and(Scan::has_more) {
            self.scan = Some(self.snapshot.range(self.rows.ranges.get(self.next_range)?));
            self.next_range += 1;
        }
        self.scan.as_mut()
    }

    fn take(&mut self) -> Bytes {
        let (mut rows, most_rows) = (Bytes::default(), self.morsel_rows.min(self.rows.limit));
        while let Some(scan) = self.scan() {
            scan.fill(&mut rows, most_rows);
            if scan.has_more() {
                break;
            }
        }
        self.rows.limit -= rows.iter().len();
        rows
    }
}

impl Partition for SnapshotReader {
    fn name(&self) -> String {
        self.rows.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        // A long range is cut into parts, and the worker that takes one merges its batches.
        let is_divisible = self.rows.ranges.len() == 1 && self.rows.limit > usize::MAX / 2;
        let morsel_rows = self.morsel_rows;
        let mut part = self.scan().filter(|_| is_divisible).and_then(|scan| scan.split_off(morsel_rows));
        let mut all = if part.is_some() { Bytes::default() } else { self.take() };
        if part.is_none() && all.iter().len() == 0 {
            return Ok(Next::End);
        }
        let wanted = self.wanted.clone();
        let span = self.morsels..self.morsels + 1;
        self.morsels += 1;
        Ok(Next::Morsel(Box::new(move |_| {
            if let Some(part) = part.take() {
                part.drain_into(&mut all);
            }
            let rows = all.iter().len();
            let columns = codec::decode(all.iter(), &wanted)?;
            let progress_bytes = rows as u64 * BYTES_PER_ROW;
            Ok(Decoded { columns, rows, span: span.clone(), progress_bytes, ..Decoded::default() })
        })))
    }

    fn kind(&self) -> PartitionKind {
        PartitionKind::Instant
    }

    /// A checkpoint is taken before any row of a snapshot or after all, so there is nothing to seek.
    fn seek(&mut self, _: &Bookmark) -> Result<()> {
        Ok(())
    }
}
