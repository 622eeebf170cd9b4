//! The baselines that bound the engine's speed: a bare read of the columns, and loops written for one query and its
//! data.
//!
//! The loops know the range of every key and that time never goes back. They select with SIMD,
//! add into dense arrays, and merge the threads' arrays at the end.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use tailrace::arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, TimestampMicrosecondArray,
};
use tailrace::arrow::buffer::ScalarBuffer;
use tailrace::arrow::datatypes::{ArrowNativeType, Int32Type, ToByteSlice};
use tailrace_kernels::{CHUNK_ROWS, Mask, Selection, Simd, prefetch};

const SECOND: i64 = 1_000_000;

type Tables<'a> = BTreeMap<&'a str, Vec<RecordBatch>>;

/// Returns the hand-written loop for a workload, if there is one.
pub fn find(workload: &str) -> Option<fn(&Tables, usize) -> RecordBatch> {
    match workload {
        "ysb" => Some(ysb),
        "cm2" => Some(cm2),
        _ => None,
    }
}

/// Divides the rows evenly among the threads. A batch is sliced where two threads' shares meet.
fn on_threads<T: Send>(batches: &[RecordBatch], threads: usize, work: impl Fn(Vec<RecordBatch>) -> T + Sync) -> Vec<T> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let share = |thread: usize| {
        let wanted = rows * thread / threads..rows * (thread + 1) / threads;
        let mut start = 0;
        let part = |batch: &RecordBatch| {
            let overlap = wanted.start.max(start)..wanted.end.min(start + batch.num_rows());
            start += batch.num_rows();
            (!overlap.is_empty()).then(|| batch.slice(overlap.start + batch.num_rows() - start, overlap.len()))
        };
        batches.iter().filter_map(part).collect()
    };
    std::thread::scope(|scope| {
        let work = &work;
        let handles: Vec<_> = (0..threads).map(share).map(|share| scope.spawn(move || work(share))).collect();
        handles.into_iter().map(|handle| handle.join().expect("a thread panicked")).collect()
    })
}

fn values<T: ArrowNativeType>(batch: &RecordBatch, name: &str) -> ScalarBuffer<T> {
    let data = batch[name].to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// Reads every byte of every column once, a chunk of each in turn.
pub fn read(batches: &[RecordBatch], threads: usize) -> Vec<RecordBatch> {
    let simd = Simd::choose(None);
    on_threads(batches, threads, |batches| {
        for batch in batches {
            let width = |column: &ArrayRef| column.data_type().primitive_width().unwrap_or(4);
            let (wide, narrow): (Vec<_>, Vec<_>) = batch
                .schema_ref()
                .fields()
                .iter()
                .map(|field| field.name())
                .partition(|name| width(&batch[name.as_str()]) == 8);
            let wide: Vec<_> = wide.into_iter().map(|name| values::<i64>(&batch, name)).collect();
            let narrow: Vec<_> = narrow.into_iter().map(|name| values::<i32>(&batch, name)).collect();
            for rows in chunks(batch.num_rows()) {
                let mut mask = Mask::all(rows.len());
                wide.iter().for_each(|column| simd.keep_range(&column[rows.clone()], 0, 1, false, &mut mask));
                narrow.iter().for_each(|column| simd.keep_range(&column[rows.clone()], 0, 1, false, &mut mask));
                black_box(mask);
            }
        }
    });
    vec![]
}

fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(CHUNK_ROWS).map(move |start| start..rows.min(start + CHUNK_ROWS))
}

/// Calls `add` with each pane's number, the first row of a chunk, and the chunk's rows in that pane whose code is
/// `wanted`. `ahead` is called with the rows that are about to be used, to prefetch them.
fn select(
    times: &[i64],
    pane_ticks: i64,
    codes: &[i32],
    wanted: i32,
    ahead: impl Fn(Range<usize>),
    mut add: impl FnMut(i64, usize, &[u32]),
) {
    let simd = Simd::choose(None);
    let mut selection = Selection::default();
    for rows in chunks(times.len()) {
        ahead(rows.clone());
        let (least, greatest) = simd.bounds(&times[rows.clone()]);
        let mut passing = Mask::all(rows.len());
        simd.keep_range(&codes[rows.clone()], wanted, wanted, true, &mut passing);
        for pane in least / pane_ticks..=greatest / pane_ticks {
            let mut mask = passing.clone();
            if least / pane_ticks != greatest / pane_ticks {
                simd.keep_range(&times[rows.clone()], pane * pane_ticks, (pane + 1) * pane_ticks - 1, true, &mut mask);
            }
            simd.select(&mask, &mut selection);
            add(pane, rows.start, selection.rows());
        }
    }
}

fn merged<T>(parts: Vec<BTreeMap<i64, Vec<T>>>, merge: impl Fn(&mut T, T)) -> BTreeMap<i64, Vec<T>> {
    let mut all: BTreeMap<i64, Vec<T>> = BTreeMap::new();
    for (pane, groups) in parts.into_iter().flatten() {
        match all.get_mut(&pane) {
            Some(known) => known.iter_mut().zip(groups).for_each(|(known, group)| merge(known, group)),
            None => _ = all.insert(pane, groups),
        }
    }
    all
}

fn result(ends: Vec<i64>, keys: (&str, Vec<i64>), values: (&str, ArrayRef)) -> RecordBatch {
    let columns = [
        ("window_end", Arc::new(TimestampMicrosecondArray::from(ends)) as ArrayRef),
        (keys.0, Arc::new(Int64Array::from(keys.1))),
        values,
    ];
    RecordBatch::try_from_iter(columns).expect("the columns have one length")
}

fn ysb(tables: &Tables, threads: usize) -> RecordBatch {
    // These sizes cover every value of an index's type, so that no access needs a bounds check.
    const ADS: usize = 1 << 17;
    const CAMPAIGNS: usize = 1 << 14;
    let mut campaigns = vec![0u16; ADS];
    for ads in &tables["ads"] {
        values::<i64>(ads, "ad_id")
            .iter()
            .zip(&values::<i64>(ads, "campaign_id"))
            .for_each(|(ad, campaign)| campaigns[*ad as usize] = *campaign as u16);
    }
    let parts = on_threads(&tables["events"], threads, |batches| {
        let mut windows = BTreeMap::new();
        let campaigns = &campaigns[..ADS];
        for batch in batches {
            let ads = values::<i64>(&batch, "ad_id");
            let kinds = batch["event_type"].as_dictionary::<Int32Type>();
            let view = kinds
                .values()
                .as_string::<i32>()
                .iter()
                .position(|kind| kind == Some("view"))
                .map_or(-1, |code| code as i32);
            let ahead = |rows: Range<usize>| prefetch(ads[rows].to_byte_slice());
            select(&values(&batch, "ts"), 10 * SECOND, kinds.keys().values(), view, ahead, |window, base, rows| {
                let counts = &mut windows.entry(window).or_insert_with(|| vec![0u32; CAMPAIGNS])[..CAMPAIGNS];
                let ads = &ads[base..];
                rows.iter()
                    .for_each(|row| counts[usize::from(campaigns[ads[*row as usize] as usize % ADS]) % CAMPAIGNS] += 1);
            });
        }
        windows
    });
    let mut ends = vec![];
    let mut keys = vec![];
    let mut views = vec![];
    for (window, counts) in merged(parts, |a, b| *a += b) {
        for (campaign, count) in (0..).zip(counts).filter(|(_, count)| *count > 0) {
            ends.push((window + 1) * 10 * SECOND);
            keys.push(campaign);
            views.push(i64::from(count));
        }
    }
    result(ends, ("campaign_id", keys), ("views", Arc::new(Int64Array::from(views))))
}

/// Slides by adding the newest pane and subtracting the oldest, which the engine may not do with floats.
fn cm2(tables: &Tables, threads: usize) -> RecordBatch {
    const JOBS: usize = 1 << 10;
    const PANES: i64 = 60;
    let parts = on_threads(&tables["events"], threads, |batches| {
        let mut panes = BTreeMap::new();
        for batch in batches {
            let jobs = values::<i64>(&batch, "job");
            let cpus = values::<f64>(&batch, "cpu");
            let ahead = |rows: Range<usize>| {
                [jobs[rows.clone()].to_byte_slice(), cpus[rows].to_byte_slice()].into_iter().for_each(prefetch)
            };
            select(&values(&batch, "ts"), SECOND, &values(&batch, "event_type"), 3, ahead, |pane, base, rows| {
                let groups = &mut panes.entry(pane).or_insert_with(|| vec![(0.0, 0i64); JOBS])[..JOBS];
                let jobs = &jobs[base..];
                let cpus = &cpus[base..];
                for row in rows {
                    let group = &mut groups[jobs[*row as usize] as usize % JOBS];
                    *group = (group.0 + cpus[*row as usize], group.1 + 1);
                }
            });
        }
        panes
    });
    let panes = merged(parts, |a, b| *a = (a.0 + b.0, a.1 + b.1));
    let mut ends = vec![];
    let mut keys = vec![];
    let mut means = vec![];
    let mut totals = vec![(0.0, 0); JOBS];
    for newest in panes.keys().next().copied().unwrap_or(0)..panes.keys().last().map_or(0, |last| last + PANES) {
        for (sign, groups) in
            [(1, newest), (-1, newest - PANES)].into_iter().filter_map(|(sign, pane)| Some((sign, panes.get(&pane)?)))
        {
            totals
                .iter_mut()
                .zip(groups)
                .for_each(|(total, group)| *total = (total.0 + sign as f64 * group.0, total.1 + sign * group.1));
        }
        for (job, (sum, count)) in (0..).zip(&totals).filter(|(_, (_, count))| *count > 0) {
            ends.push((newest + 1) * SECOND);
            keys.push(job);
            means.push(sum / *count as f64);
        }
    }
    result(ends, ("job", keys), ("cpu", Arc::new(Float64Array::from(means))))
}
