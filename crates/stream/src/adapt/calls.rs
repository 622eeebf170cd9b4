//! Text with few values: a costly function of it is computed once for each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, DictionaryArray, Int32Array};
use arrow::datatypes::DataType;
use tailrace_common::{Result, types};
use tailrace_expr::{Expr, Purity};
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_plan::job::{Call, Metrics, Slot};

use super::{Subject, Tuned, Workshop};
use crate::dice::Dice;
use crate::frame::Frame;
use crate::stage::{call_on_dictionary, call_on_values};

/// The guard: a frame has at least so many rows for each value.
const LEAST_REPEATS: usize = 4;

/// A call. Its variant says whether its one column of text is first given a dictionary.
pub struct Calls {
    call: Call,
    pub slot: Slot,
    code: KeyCode,
    dice: Dice,
}

impl Calls {
    /// If the call is a function of one text alone.
    pub fn tuned(call: &Call, workshop: &Workshop, metrics: &Arc<Metrics>) -> Option<Arc<Tuned<Calls>>> {
        let [slot] = call.args.iter().filter_map(Expr::as_column).collect::<Vec<_>>()[..] else { return None };
        (workshop.scope.slots[slot].ty == DataType::Utf8 && call.kernel.purity != Purity::Volatile).then(|| {
            let (code, dice) = (KeyCode::new(vec![DataType::Utf8]), workshop.dice.clone());
            Tuned::new(Calls { call: call.clone(), slot, code, dice }, false, true, workshop, metrics)
        })
    }

    /// The call's results by way of a dictionary, and its size, unless that guard fails or the function does.
    pub fn by_value(&self, texts: &ArrayRef) -> Result<Option<(ArrayRef, usize)>> {
        if *texts.data_type() != DataType::Utf8 {
            return Ok(None);
        }
        let mut table = KeyTable::new(&self.code);
        let codes = table.identify(std::slice::from_ref(texts), texts.len())?;
        if table.bound() * LEAST_REPEATS > texts.len() {
            return Ok(None);
        }
        let values = table.keys(&Vec::from_iter(0..table.bound() as u32))?.remove(0);
        let coded =
            DictionaryArray::try_new(Int32Array::from_iter_values(codes.into_iter().map(|code| code as i32)), values)?;
        Ok(call_on_dictionary(&self.call, &coded)?.map(|results| (results, table.bound())))
    }
}

/// The least of a few times, since any one run may be held up.
fn timed<T>(work: impl Fn() -> T) -> Duration {
    let once = |_| {
        let began = Instant::now();
        work();
        began.elapsed()
    };
    (0..3).map(once).min().unwrap_or_default()
}

impl Subject for Calls {
    type Variant = bool;

    fn study(&self, sample: &Frame, current: &bool, metrics: &Metrics) -> Result<Option<bool>> {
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
        let codes = self.dice.roll(2).map_or(codes, |roll| roll == 0);
        metrics.choose("text", format!("once for each {}, since {why}", if codes { "value" } else { "row" }));
        Ok((codes != *current).then_some(codes))
    }
}
