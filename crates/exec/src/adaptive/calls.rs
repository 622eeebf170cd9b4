//! Computes a costly function of text once for each distinct value, if a batch has few of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, DictionaryArray, Int32Array};
use arrow::datatypes::DataType;
use tailrace_common::{Result, types};
use tailrace_expr::{Expr, Purity};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_plan::job::{Call, Metrics, Slot};

use crate::adaptive::{CompileContext, Tunable, Tuned};
use crate::batch::Batch;
use crate::calls::{call_on_dictionary, call_on_values};
use crate::faults::FaultInjector;

/// The least number of rows for each distinct value at which a dictionary is built.
const MIN_REPEATS: usize = 4;

/// A call of a function of one text column. Its variant is true if the column is dictionary-encoded first.
pub struct TextCall {
    call: Call,
    /// The slot of the text.
    pub slot: Slot,
    code: KeyCode,
    faults: FaultInjector,
}

impl TextCall {
    /// Returns the call with its variants, or `None` if it is not a pure function of one text column.
    pub fn tuned(
        call: &Call,
        compile_context: &CompileContext,
        metrics: &Arc<Metrics>,
    ) -> Option<Arc<Tuned<TextCall>>> {
        let [slot] = call.args.iter().filter_map(Expr::as_column).collect::<Vec<_>>()[..] else { return None };
        (compile_context.scope.slots[slot].ty == DataType::Utf8 && call.kernel.purity != Purity::Volatile).then(|| {
            let code = KeyCode::new(vec![DataType::Utf8]);
            let faults = compile_context.faults.clone();
            Tuned::new(TextCall { call: call.clone(), slot, code, faults }, false, true, compile_context, metrics)
        })
    }

    /// Computes the call through a dictionary, and returns the results and the dictionary's size. Returns `None` if too
    /// few values repeat, or if the function fails on one.
    pub fn by_value(&self, texts: &ArrayRef) -> Result<Option<(ArrayRef, usize)>> {
        if *texts.data_type() != DataType::Utf8 {
            return Ok(None);
        }
        let mut table = KeyTable::new(&self.code);
        let codes = table.identify(std::slice::from_ref(texts), texts.len())?;
        if table.bound() * MIN_REPEATS > texts.len() {
            return Ok(None);
        }
        let values = table.keys(&Vec::from_iter(0..table.bound() as u32))?.remove(0);
        let coded =
            DictionaryArray::try_new(Int32Array::from_iter_values(codes.into_iter().map(|code| code as i32)), values)?;
        Ok(call_on_dictionary(&self.call, &coded)?.map(|results| (results, table.bound())))
    }
}

/// Returns the shortest time of a few runs, since any one of them may be interrupted.
fn timed<T>(work: impl Fn() -> T) -> Duration {
    let once = |_| {
        let began = Instant::now();
        work();
        began.elapsed()
    };
    (0..3).map(once).min().unwrap_or_default()
}

impl Tunable for TextCall {
    type Variant = bool;

    fn profile(&self, sample: &Batch, current: &bool, metrics: &Metrics) -> Result<Option<bool>> {
        const SAMPLE_ROWS: usize = 4096;
        let texts = sample.column(self.slot)?.slice(0, sample.rows.min(SAMPLE_ROWS));
        if *texts.data_type() == types::coded_text() {
            metrics.choose("text", "once for each value if they are few, since it comes with a dictionary".into());
            return Ok(None);
        }
        let (codes, why) = match self.by_value(&texts)? {
            Some((_, values)) => {
                let gain =
                    timed(|| call_on_values(&self.call, &texts)).div_duration_f64(timed(|| self.by_value(&texts)));
                let why = format!(
                    "{} rows have {values} values, and a dictionary makes it {gain:.1} times as fast",
                    texts.len()
                );
                (gain > if *current { 1.0 } else { 1.5 }, why)
            }
            None => (false, "few values repeat".into()),
        };
        let codes = self.faults.pick(&[true, false]).unwrap_or(codes);
        metrics.choose("text", format!("once for each {}, since {why}", if codes { "value" } else { "row" }));
        Ok((codes != *current).then_some(codes))
    }
}
