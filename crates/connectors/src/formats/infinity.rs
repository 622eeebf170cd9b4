//! The dates and timestamps that stand for PostgreSQL's `infinity` and `-infinity`, which Tailrace's types lack.

use std::ops::RangeInclusive;

use arrow::datatypes::{DataType, TimeUnit};

/// The days since 1970 of the years 1 to 9999.
pub const FINITE_DAYS: RangeInclusive<i64> = -719_162..=2_932_896;

/// Returns the text of the value that stands for `infinity` or `-infinity` in a column of a type. It is the type's
/// latest or earliest value, so that other values compare with it as they would with infinity.
pub fn end_of_time(ty: &DataType, is_future: bool) -> Option<&'static str> {
    let [past, future] = match ty {
        DataType::Date32 => ["0001-01-01", "9999-12-31"],
        DataType::Timestamp(TimeUnit::Nanosecond, _) => ["1677-09-22 00:00:00Z", "2262-04-11 00:00:00Z"],
        DataType::Timestamp(..) => ["0001-01-01 00:00:00Z", "9999-12-31 23:59:59.999999Z"],
        _ => return None,
    };
    Some(if is_future { future } else { past })
}
