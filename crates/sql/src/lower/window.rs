//! The functions that put rows in windows: by time, by session or by count.

use std::collections::HashMap;

use datafusion_common::DFSchema;
use datafusion_expr as df;
use tailrace_plan::node::Plan;
use tailrace_plan::window::Windows;
use tailrace_plan::{Error, Result};

use super::expr::anchor;
use super::{Lowering, event_time};

impl Lowering<'_> {
    /// A window function, with its arguments by their parameters' names.
    pub(super) fn window(
        &self,
        input: Plan,
        schema: &DFSchema,
        function: &str,
        keys: &[df::Expr],
        args: &HashMap<&str, &df::Expr>,
    ) -> Result<Plan> {
        let scope = self.scope(schema, &input);
        let arg = |name: &str| args.get(name).map(|arg| scope.lower(arg)).transpose();
        let missing = || Error::query(format!("wrong arguments for {}", function.to_uppercase())).near(function);
        let keys = scope.lower_all(keys)?;
        let Some(time) = args.get("timecol") else {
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
        let anchored = |error| anchor(time).into_iter().fold(error, Error::anchored);
        let (name, time) = self.named(&[(*time).clone()], &scope)?.remove(0);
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
