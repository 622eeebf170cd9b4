//! A fast `OVER` for `LAG` alone: it looks a few rows back at values that fit a word, over keys that continue from
//! batch to batch.
//!
//! Each key's latest values lie side by side, so a row touches one place in memory, and no batch is arranged by key.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, Int64Array, make_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Int32Type, ToByteSlice};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::{lists, values};
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::stages::StageContext;
use tailrace_expr::Expr;
use tailrace_kernels::{Simd, prefetch};
use tailrace_plan::job::Slot;
use tailrace_plan::over::{self, Over, Trigger, ValueFunction};

use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::operators::over::partitioner::{KeyPartitioner, NumberedBatch};
use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

const MAX_DEPTH: usize = 8;

pub struct LagOperator {
    partitioner: KeyPartitioner,
    histories: Vec<History>,
}

/// The latest values of one expression, for every key.
struct History {
    value: Expr,
    /// The slot of each result, and how many rows it skips before the one that it returns.
    lags: Vec<(Slot, usize)>,
    depth: usize,
    /// For each key in turn: a word with a bit for each value that is not NULL, and then `depth` values, latest first.
    words: Vec<i64>,
}

impl LagOperator {
    /// Returns true if this operator can compute an `OVER`.
    pub fn suits(over: &Over) -> bool {
        let is_lag = |ValueFunction { value, frame, skipped, from_end, skips_nulls }: &ValueFunction| {
            let is_word = value.ty == DataType::Boolean || value.ty.primitive_width().is_some_and(|width| width <= 8);
            let all_before = over::Frame { by_range: false, start: None, end: Some(-1) };
            is_word && *frame == all_before && *from_end && !skips_nulls && *skipped < MAX_DEPTH
        };
        matches!(over.trigger, Trigger::Time | Trigger::Input)
            && over.ranks.is_empty()
            && over.frames.is_empty()
            && over.value_functions.iter().all(is_lag)
    }

    pub fn new(context: &OperatorContext, over: &Over, simd: Simd) -> LagOperator {
        let mut histories: Vec<History> = vec![];
        for (ValueFunction { value, skipped, .. }, slot) in over.value_functions.iter().zip(&context.results) {
            let history = match histories.iter().position(|known| known.value == *value) {
                Some(known) => &mut histories[known],
                None => histories.push_mut(History { value: value.clone(), lags: vec![], depth: 0, words: vec![] }),
            };
            history.lags.push((*slot, *skipped));
            history.depth = history.depth.max(skipped + 1);
        }
        LagOperator { partitioner: KeyPartitioner::new(context, over, over.key_lifetime(), simd), histories }
    }
}

impl History {
    /// Adds a batch, and returns its results. `keys` is the total number of keys.
    fn run(&mut self, numbered: &NumberedBatch, keys: usize) -> Result<Vec<(Slot, ArrayRef)>> {
        const AHEAD_ROWS: usize = 16;
        let current = to_words(numbered.batch.value(&self.value)?)?;
        let width = self.depth + 1;
        self.words.resize(keys * width, 0);
        let mut before = vec![0; current.len() * width];
        for (row, before) in before.chunks_exact_mut(width).enumerate() {
            let range = |key: &u32| *key as usize * width..(*key as usize + 1) * width;
            if let Some(key) = numbered.keys.get(row + AHEAD_ROWS) {
                prefetch(self.words[range(key)].to_byte_slice());
            }
            let words = &mut self.words[range(&numbered.keys[row])];
            let mut later = current.values()[row];
            before[0] = if numbered.positions[row] == 0 { 0 } else { words[0] };
            words[0] = before[0] << 1 | i64::from(current.is_valid(row));
            for (word, before) in words[1..].iter_mut().zip(&mut before[1..]) {
                *before = std::mem::replace(word, later);
                later = *before;
            }
        }
        let result = |(slot, skipped): &(Slot, usize)| {
            let valid = BooleanBuffer::collect_bool(current.len(), |row| before[row * width] >> skipped & 1 == 1);
            let words = Vec::from_iter(before.chunks_exact(width).map(|words| words[1 + skipped]));
            Ok((*slot, from_words(Int64Array::new(words.into(), Some(NullBuffer::new(valid))), &self.value.ty)?))
        };
        self.lags.iter().map(result).collect()
    }

    /// Returns a list of each key's values.
    fn export(&self) -> Result<ArrayRef> {
        let keys = self.words.chunks_exact(self.depth + 1);
        let values =
            keys.clone().flat_map(|words| (0..self.depth).map(|at| (words[0] >> at & 1 == 1).then_some(words[1 + at])));
        lists(from_words(values.collect(), &self.value.ty)?, vec![self.depth; keys.len()])
    }

    fn import(&mut self, column: &ArrayRef) -> Result<()> {
        for values in column.as_list::<i32>().iter().flatten() {
            let values = to_words(&values)?;
            self.words.push(values.iter().rfold(0, |bits, value| bits << 1 | i64::from(value.is_some())));
            self.words.extend(values.values().iter().chain(std::iter::repeat(&0)).take(self.depth));
        }
        Ok(())
    }
}

/// Returns the bits of each value as a word.
fn to_words(column: &ArrayRef) -> Result<Int64Array> {
    Ok(match column.data_type().primitive_width() {
        Some(8) => Int64Array::new(values(column), column.nulls().cloned()),
        Some(4) => Int32Array::new(values(column), column.nulls().cloned()).unary(i64::from),
        _ => types::recast(column, &DataType::Int64)?.as_primitive().clone(),
    })
}

fn from_words(words: Int64Array, ty: &DataType) -> Result<ArrayRef> {
    let bits = match ty.primitive_width() {
        Some(8) => words.into_data(),
        Some(4) => words.unary::<_, Int32Type>(|word| word as i32).into_data(),
        _ => return types::recast(&(Arc::new(words) as ArrayRef), ty),
    };
    Ok(make_array(bits.into_builder().data_type(ty.clone()).build()?))
}

impl Spillable for LagOperator {
    fn size(&self) -> Size {
        self.partitioner.size() + Size::pinned(self.histories.iter().map(|history| vector_bytes(&history.words)).sum())
    }

    fn spill(&mut self) -> Result<()> {
        self.partitioner.spill()
    }
}

impl Operator for LagOperator {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.partitioner.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        let Some(mut numbered) = self.partitioner.numbered(progress.watermark)? else { return Ok(None) };
        for history in &mut self.histories {
            let results = history.run(&numbered, self.partitioner.counts.len())?;
            numbered.batch.columns.extend(results);
        }
        if let Some(ids) = self.partitioner.sweep(&numbered.batch)? {
            for History { depth, words, .. } in &mut self.histories {
                let width = *depth + 1;
                *words = ids.iter().flat_map(|id| &words[*id as usize * width..][..width]).copied().collect();
            }
        }
        Ok(Some(numbered.batch))
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        self.partitioner.export(self.histories.iter().map(History::export).collect::<Result<_>>()?)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.partitioner.restore(kept)?;
        self.histories.iter_mut().zip(&columns).try_for_each(|(history, column)| history.import(column))
    }
}
