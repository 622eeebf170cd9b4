//! Merges one epoch's rows from several lanes by their sequence numbers. Short runs are copied together, and long ones
//! are sliced.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use arrow::array::RecordBatch;
use tailrace_common::Result;
use tailrace_common::tasks::TaskPool;

use crate::oversize::interleave;
use crate::progress::Position;
use crate::sink::batch::ResultBatch;

/// The longest run that is copied, and the longest that suggests that the lanes alternate row by row.
const SHORT_ROWS: usize = 256;
const INTERLEAVED_ROWS: usize = 4;
const BATCH_ROWS: usize = 8192;
/// About how many rows one worker merges at a time.
const TASK_ROWS: usize = 1 << 15;

/// A lane's next row: its sequence number, the index of its batch, its row there, and where the lane's batches end.
type Head = Reverse<(i64, usize, usize, usize)>;

/// Merges the lanes. Many rows are cut into ranges of sequence numbers, which the workers merge at once.
pub fn merge(mut lanes: Vec<Vec<ResultBatch>>, pool: &TaskPool) -> Result<Vec<RecordBatch>> {
    lanes.retain(|lane| !lane.is_empty());
    let numbered_rows =
        |lane: &&Vec<ResultBatch>| lane.iter().map(|result| result.sequence_numbers.len()).sum::<usize>();
    let Some(longest) = lanes.iter().max_by_key(numbered_rows).filter(|_| lanes.len() > 1) else {
        return merge_range(lanes);
    };
    let step = (TASK_ROWS / lanes.len()).max(SHORT_ROWS);
    let mut cuts = vec![];
    let mut row = step;
    for result in longest {
        while row < result.sequence_numbers.len() {
            cuts.push(result.position(row));
            row += step;
        }
        row -= result.sequence_numbers.len();
    }
    let mut ranges =
        Vec::from_iter(cuts.into_iter().map(|cut| lanes.iter_mut().map(|lane| take_within(lane, cut)).collect()));
    ranges.push(lanes);
    Ok(pool.map(ranges, merge_range)?.concat())
}

/// Removes and returns a lane's rows whose position is at most `bound`.
fn take_within(lane: &mut Vec<ResultBatch>, bound: Position) -> Vec<ResultBatch> {
    let mut taken = Vec::from_iter(lane.drain(..lane.partition_point(|result| result.position(usize::MAX) <= bound)));
    if let Some(result) = lane.first_mut()
        && let rows @ 1.. = result.rows_within(0, bound)
    {
        taken.push(result.slice(0..rows));
        *result = result.slice(rows..result.batch.num_rows());
    }
    taken
}

fn merge_range(lanes: Vec<Vec<ResultBatch>>) -> Result<Vec<RecordBatch>> {
    let results: Vec<&ResultBatch> = lanes.iter().flatten().collect();
    let head = |index: usize, row: usize, end: usize| {
        let (index, row) = if row < results[index].batch.num_rows() { (index, row) } else { (index + 1, 0) };
        (index < end).then(|| Reverse((results[index].position(row).1, index, row, end)))
    };
    let mut heads = BinaryHeap::<Head>::new();
    let mut first = 0;
    for lane in lanes.iter().filter(|lane| !lane.is_empty()) {
        heads.extend(head(first, 0, first + lane.len()));
        first += lane.len();
    }
    let all = Vec::from_iter(results.iter().map(|result| &result.batch));
    let mut batches = vec![];
    let mut short = vec![];
    while let Some(next_head @ Reverse((_, index, start, end))) = heads.pop() {
        let result = results[index];
        let until = heads.peek().map_or(i64::MAX, |Reverse((number, ..))| *number);
        let rows = result.rows_within(start, (result.epoch, until));
        if rows <= INTERLEAVED_ROWS {
            heads.push(next_head);
            let taken = interleave_lanes(&results, heads.into_vec(), &mut short);
            heads = taken.into_iter().filter_map(|Reverse((_, index, row, end))| head(index, row, end)).collect();
        } else {
            short.extend((start..start + rows).take_while(|_| rows <= SHORT_ROWS).map(|row| (index, row)));
            heads.extend(head(index, start + rows, end));
        }
        if rows > SHORT_ROWS || short.len() >= BATCH_ROWS || heads.is_empty() {
            for rows in std::mem::take(&mut short).chunks(2 * BATCH_ROWS) {
                batches.extend(interleave(&all, rows)?);
            }
        }
        batches.extend((rows > SHORT_ROWS).then(|| result.batch.slice(start, rows)));
    }
    Ok(batches)
}

/// Takes many rows from all lanes at once, and returns the lanes' new heads. The standard sort finds the runs and
/// merges them without branches, where a heap would mispredict at every other row.
fn interleave_lanes(results: &[&ResultBatch], mut heads: Vec<Head>, rows: &mut Vec<(usize, usize)>) -> Vec<Head> {
    let share = (BATCH_ROWS / heads.len()).max(SHORT_ROWS);
    let until = heads.iter().map(|Reverse((_, index, row, _))| results[*index].position(row + share)).min();
    let mut numbered: Vec<(i64, u32, u32)> = vec![];
    // Rows that tie go by lane, whatever order the heap has left the heads in.
    heads.sort_unstable_by_key(|Reverse((_, index, ..))| *index);
    for Reverse((_, index, row, _)) in &mut heads {
        let result = results[*index];
        let start = *row;
        *row += until.map_or(0, |until| result.rows_within(start, until));
        numbered.extend((start..*row).map(|row| (result.position(row).1, *index as u32, row as u32)));
    }
    numbered.sort_by_key(|(number, ..)| *number);
    rows.extend(numbered.into_iter().map(|(_, index, row)| (index as usize, row as usize)));
    heads
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{AsArray, Int64Array};
    use arrow::datatypes::Int64Type;
    use rand::prelude::*;
    use tailrace_common::types;

    use super::*;

    fn ids(batch: RecordBatch) -> Vec<i64> {
        batch.column(0).as_primitive::<Int64Type>().values().to_vec()
    }

    #[test]
    fn lanes_that_all_tie_come_one_after_the_other() {
        let lane = |id: i64| {
            let batch = types::batch(vec![Arc::new(Int64Array::from(vec![id]))], 1).unwrap();
            vec![ResultBatch { epoch: 7, sequence_numbers: vec![0i64].into(), batch, bytes: 0 }]
        };
        let merged = merge((0..5).map(lane).collect(), &TaskPool::default()).unwrap();
        assert_eq!(Vec::from_iter(merged.into_iter().flat_map(ids)), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn lanes_merge_as_a_stable_sort_would() {
        let mut random = StdRng::seed_from_u64(1);
        for (count, chance) in [(1, 0.5), (2, 1.0), (2, 0.001), (3, 0.3), (5, 0.02)].repeat(10) {
            let (mut lanes, mut plain) = (vec![], vec![]);
            for lane in 0..count {
                let (mut results, mut number) = (vec![], 0);
                for _ in 0..random.random_range(0..4) {
                    let (rows, is_one) = (*[1, 3, 300, 9000].choose(&mut random).unwrap(), random.random_bool(0.2));
                    let mut next = || {
                        number += if !is_one && random.random_bool(chance) { random.random_range(1..5) } else { 0 };
                        number
                    };
                    let sequence_numbers = Vec::from_iter((0..rows).map(|_| next()));
                    let ids = Int64Array::from_iter_values((plain.len() as i64..).take(rows));
                    plain.extend(sequence_numbers.iter().map(|number| (*number, lane)));
                    let batch = types::batch(vec![Arc::new(ids)], rows).unwrap();
                    let sequence_numbers = sequence_numbers[..if is_one { 1 } else { rows }].to_vec().into();
                    results.push(ResultBatch { epoch: 7, sequence_numbers, batch, bytes: 0 });
                }
                lanes.push(results);
            }
            let mut merged = Vec::from_iter(
                merge(lanes, &TaskPool::default()).unwrap().into_iter().flat_map(ids).map(|id| id as usize),
            );
            assert!(merged.is_sorted_by_key(|id| plain[*id].0));
            merged.sort_by_key(|id| plain[*id].1);
            assert!(merged.into_iter().eq(0..plain.len()));
        }
    }
}
