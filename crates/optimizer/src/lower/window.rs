//! Lowers the table functions that put rows in windows: by time, by session or by count.

use arrow::datatypes::DataType;
use tailrace_common::text::time::EpochUnit;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::cast;
use tailrace_plan::logical::{Relation, Window};
use tailrace_plan::node::Plan;
use tailrace_plan::source::{Notify, Sampled};
use tailrace_plan::window::Windows;

use super::{Lowering, with_names};

/// Converts a value to an event time. If it is a number, `sampled` says what is known of its unit.
pub fn event_time(time: Expr, name: &str, sampled: impl FnOnce() -> Vec<Sampled>, notify: &Notify) -> Result<Expr> {
    match &time.ty {
        DataType::Timestamp(..) => Ok(time),
        DataType::Date32 | DataType::Null => time.cast(&types::TIMESTAMP),
        ty if ty.is_numeric() => {
            let sampled = sampled();
            let agreed = sampled.first().filter(|first| sampled.iter().all(|other| other.unit == first.unit));
            let Some(Sampled { unit: Some(unit), unit_declared, .. }) = agreed else {
                return Err(EpochUnit::unknown(name).hint("or convert it yourself, as with to_timestamp_millis").near(name));
            };
            if !unit_declared {
                notify(unit.notice(name));
            }
            cast::from_epoch(time, *unit, &types::TIMESTAMP)
        }
        ty => Err(Error::query(format!("\"{name}\" is used as a time, but it is {}", types::name(ty)))
            .hint("declare it as TIMESTAMP, with the option timestamp_format if it is spelt unusually; or convert it with strptime")
            .near(name)),
    }
}

impl Lowering<'_> {
    pub(super) fn window(&mut self, input: &Relation, window: &Window) -> Result<Plan> {
        let Window { function, keys, args, anchor } = window;
        if self.outer.is_some() {
            return Err(Error::unsupported("naming an outer column under a window function").near(function));
        }
        let (input, layout) = (self.lower(input)?, self.layout(&input.columns));
        let arg = |name: &str| {
            args.iter().find(|(parameter, _)| *parameter == name).map(|(_, arg)| layout.place(arg)).transpose()
        };
        let missing = || Error::query(format!("wrong arguments for {}", function.to_uppercase())).near(function);
        let keys = layout.place_all(keys)?;
        let Some(time) = arg("timecol")? else {
            let rows = |name: &str| {
                let bad = || {
                    Error::query(format!("a count window's {name} must be a constant number of rows, under 2^60"))
                        .near(function)
                };
                arg(name)?
                    .map(|rows| rows.as_integer().filter(|n| rows.ty.is_integer() && *n < 1 << 60).ok_or_else(bad))
                    .transpose()
            };
            let size = rows("size")?.ok_or_else(missing)?;
            let windows =
                Windows::counts(size, rows("slide")?.unwrap_or(size)).map_err(|error| error.near(function))?;
            return input.count_windows(keys, windows, self.settings);
        };
        let anchored = |error| anchor.iter().cloned().fold(error, Error::anchored);
        let (name, time) = with_names(vec![time], &input).remove(0);
        let time = event_time(time.clone(), &name, || input.sampled(&time), self.notify)?;
        if let Some(gap) = arg("gap")? {
            return input.sessions(keys, time, &gap, self.settings).map_err(anchored);
        }
        let size = arg("size")?.ok_or_else(missing)?;
        let slide = arg("slide")?.or(arg("step")?).unwrap_or_else(|| size.clone());
        let mut windows =
            Windows::new(&time.ty, &slide, &size, arg("offset")?.as_ref(), function == "cumulate", self.settings)
                .map_err(anchored)?;
        if let Some(silence) = arg("fill")? {
            windows = windows.filled(&time.ty, &silence)?;
        }
        input.window(time, windows, self.settings)
    }
}
