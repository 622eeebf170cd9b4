//! Intervals to and from text.

use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use arrow::datatypes::IntervalMonthDayNano;

use crate::types::DAY_NANOS;

/// Reads `5 seconds`, `5s`, `1 day 2 hours` or `1 day 02:00:00`.
pub fn parse(text: &str) -> Option<IntervalMonthDayNano> {
    let text = text.trim();
    let (units, last) = text.rsplit_once(' ').unwrap_or(("", text));
    if !last.contains(':') {
        return parse_interval_month_day_nano(text).ok();
    }
    let (sign, clock) = last.strip_prefix('-').map_or(("", last), |clock| ("-", clock));
    let parts = clock.splitn(3, ':').zip(["hours", "minutes", "seconds"]);
    let clock: String = parts.map(|(amount, unit)| format!(" {sign}{amount} {unit}")).collect();
    parse_interval_month_day_nano(format!("{units}{clock}").trim()).ok()
}

/// Its length in nanoseconds, unless it has months, whose length varies.
pub(crate) fn fixed_nanos(interval: IntervalMonthDayNano) -> Option<i128> {
    (interval.months == 0).then(|| i128::from(interval.days) * i128::from(DAY_NANOS) + i128::from(interval.nanoseconds))
}

/// As PostgreSQL writes it: `1 mon 2 days 03:04:05.5`.
pub fn show(interval: IntervalMonthDayNano) -> String {
    let units = [(interval.months / 12, "year"), (interval.months % 12, "mon"), (interval.days, "day")];
    let unit = |(count, name)| (count != 0).then(|| format!("{count} {name}{}", if count == 1 { "" } else { "s" }));
    let mut parts: Vec<String> = units.into_iter().filter_map(unit).collect();
    if interval.nanoseconds != 0 || parts.is_empty() {
        let sign = if interval.nanoseconds < 0 { "-" } else { "" };
        let nanos = interval.nanoseconds.unsigned_abs();
        let seconds = nanos / 1_000_000_000;
        let fraction = format!(".{:09}", nanos % 1_000_000_000);
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        parts.push(format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60));
    }
    parts.join(" ")
}

/// A length of time in its largest whole unit: `90 seconds`, `2 hours`.
pub fn show_nanos(nanos: i128) -> String {
    const SECOND: i128 = 1_000_000_000;
    let units = [
        (86_400 * SECOND, "day"),
        (3600 * SECOND, "hour"),
        (60 * SECOND, "minute"),
        (SECOND, "second"),
        (1_000_000, "millisecond"),
        (1000, "microsecond"),
    ];
    let whole = units.into_iter().find(|(length, _)| nanos % length == 0 && (nanos != 0 || *length == SECOND));
    let (length, name) = whole.unwrap_or((1, "nanosecond"));
    format!("{} {name}{}", nanos / length, if nanos == length { "" } else { "s" })
}
