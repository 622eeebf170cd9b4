//! The local time that a date or a timestamp stands for.

use arrow::datatypes::DataType::{self, Date32};
use arrow::datatypes::IntervalMonthDayNano;
use chrono::Months;
use tailrace_common::calendar::{DAY_SECONDS, LocalTime, SECOND_NANOS};
use tailrace_common::types;
use tailrace_common::zone::Zone;

/// Converts between the ticks of a DATE or a timestamp type and local time.
#[derive(Clone, Copy)]
pub struct Clock {
    tick_nanos: i64,
    pub zone: Option<Zone>,
}

impl Clock {
    pub fn of(ty: &DataType) -> Clock {
        let tick_nanos = if *ty == Date32 { types::DAY_NANOS } else { types::tick_nanos(ty) };
        Clock { tick_nanos, zone: types::zone_of(ty) }
    }

    /// Returns true if ticks are microseconds and local time is UTC, so that plain division takes a time apart.
    pub fn is_utc_micros(self) -> bool {
        self.tick_nanos == 1000 && self.zone.is_none_or(|zone| zone == Zone::UTC)
    }

    /// Splits ticks into whole seconds since 1970 and the nanoseconds after those. Each divisor is a constant, which is
    /// faster.
    #[inline]
    fn split(self, ticks: i64) -> (i64, i64) {
        match self.tick_nanos {
            1 => (ticks.div_euclid(SECOND_NANOS), ticks.rem_euclid(SECOND_NANOS)),
            1000 => (ticks.div_euclid(1_000_000), ticks.rem_euclid(1_000_000) * 1000),
            _ => (ticks * DAY_SECONDS, 0),
        }
    }

    #[inline]
    pub fn seconds(self, ticks: i64) -> i64 {
        self.split(ticks).0
    }

    #[inline]
    pub fn offset_at(self, ticks: i64) -> i64 {
        self.zone.map_or(0, |zone| zone.offset_at(self.seconds(ticks)))
    }

    #[inline]
    pub fn read(self, ticks: i64) -> LocalTime {
        let (seconds, nanos) = self.split(ticks);
        let offset = self.offset_at(ticks);
        LocalTime { seconds: seconds + offset, nanos, offset }
    }

    /// Converts seconds since 1970 in local time to ticks.
    pub fn ticks_at(self, local_seconds: i64) -> Option<i64> {
        self.zone.map_or(local_seconds, |zone| zone.to_utc(local_seconds)).checked_mul(SECOND_NANOS / self.tick_nanos)
    }

    /// Adds an interval to a timestamp: first its months and days in local time, and then the rest as a length of time.
    pub fn add(self, mut ticks: i64, interval: IntervalMonthDayNano) -> Option<i64> {
        if interval.months != 0 || interval.days != 0 {
            let time = self.read(ticks);
            let months = Months::new(interval.months.unsigned_abs());
            let date = time.date()?;
            let date =
                if interval.months < 0 { date.checked_sub_months(months) } else { date.checked_add_months(months) };
            let days = i64::from(date?.to_epoch_days()) + i64::from(interval.days);
            let start = self.ticks_at(days * DAY_SECONDS + time.seconds.rem_euclid(DAY_SECONDS))?;
            ticks = start.checked_add(time.nanos / self.tick_nanos)?;
        }
        ticks.checked_add(interval.nanoseconds / self.tick_nanos)
    }
}
