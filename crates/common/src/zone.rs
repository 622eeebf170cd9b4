//! Time zones: their names, and conversion between instants and a zone's local time.

use std::fmt;

use chrono::{DateTime, Datelike, FixedOffset, LocalResult, NaiveDateTime, Offset, TimeZone, Utc};
use chrono_tz::Tz;

use crate::calendar::DAY_SECONDS;
use crate::{Error, Result};

/// The greatest offset from UTC. It is Java's limit, which is wider than any zone in use.
const MAX_OFFSET_SECONDS: i32 = 18 * 3600;

/// Abbreviations, with the minutes east of UTC that PostgreSQL gives them. `IST` is left out, since India, Ireland and
/// Israel all use it.
const ABBREVIATIONS: &[(i32, &[&str])] = &[
    (-600, &["HST"]),
    (-540, &["AKST"]),
    (-480, &["PST", "AKDT"]),
    (-420, &["MST", "PDT"]),
    (-360, &["CST", "MDT"]),
    (-300, &["EST", "CDT"]),
    (-240, &["AST", "EDT"]),
    (-210, &["NST"]),
    (-180, &["ADT", "BRT"]),
    (-150, &["NDT"]),
    (0, &["UTC", "UT", "GMT", "Z", "WET"]),
    (60, &["CET", "MET", "BST", "WEST", "WAT"]),
    (120, &["EET", "CEST", "MEST", "SAST"]),
    (180, &["MSK", "EEST", "EAT"]),
    (300, &["PKT"]),
    (480, &["HKT", "SGT", "AWST"]),
    (540, &["JST", "KST"]),
    (570, &["ACST"]),
    (600, &["AEST"]),
    (630, &["ACDT"]),
    (660, &["AEDT"]),
    (720, &["NZST"]),
    (780, &["NZDT"]),
];

/// A time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    /// A zone from IANA's database.
    Named(Tz),
    /// A fixed offset from UTC, which is a whole number of minutes and is not zero.
    Fixed(FixedOffset),
}

impl Zone {
    /// The default zone.
    pub const UTC: Zone = Zone::Named(Tz::UTC);

    /// Reads an IANA name, or an offset such as `+05:30` or `GMT-02:00`, in which `+` is east as in ISO 8601 and Flink.
    pub fn parse(name: &str) -> Result<Zone> {
        Zone::find(name).ok_or_else(|| unknown(name))
    }

    pub(crate) fn find(name: &str) -> Option<Zone> {
        let offset = || offset_seconds(name).and_then(Zone::fixed);
        name.parse().ok().map(Zone::Named).or_else(offset).or_else(|| Zone::named(name))
    }

    /// Reads PostgreSQL's setting `TimeZone`. A plain number is hours east, but in any other offset `+` is west, as in
    /// POSIX. PostgreSQL's JDBC driver relies on that.
    pub fn parse_postgres_setting(name: &str) -> Result<Zone> {
        match name.parse::<f64>() {
            Ok(hours) => Some(hours).filter(|hours| hours.is_finite()).and_then(|h| Zone::fixed((h * 3600.0) as i32)),
            Err(_) => Zone::posix(name),
        }
        .ok_or_else(|| unknown(name))
    }

    /// Reads a zone as PostgreSQL's functions do: an abbreviation such as `PST`, an IANA name, or a POSIX offset.
    pub fn parse_postgres_argument(name: &str) -> Result<Zone> {
        abbreviated(name).and_then(Zone::fixed).or_else(|| Zone::posix(name)).ok_or_else(|| unknown(name))
    }

    fn named(name: &str) -> Option<Zone> {
        chrono_tz::TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name)).map(Zone::Named)
    }

    fn posix(name: &str) -> Option<Zone> {
        let offset = name.strip_prefix('<').and_then(|rest| rest.split_once('>')).map_or(name, |(_, offset)| offset);
        Zone::named(name).or_else(|| Zone::fixed(-offset_seconds(offset)?))
    }

    /// Returns the zone that is so many seconds east of UTC, if that is a valid offset.
    pub fn fixed(seconds: i32) -> Option<Zone> {
        let is_possible = seconds % 60 == 0 && (-MAX_OFFSET_SECONDS..=MAX_OFFSET_SECONDS).contains(&seconds);
        let offset = FixedOffset::east_opt(seconds).filter(|_| is_possible)?;
        Some(if seconds == 0 { Zone::UTC } else { Zone::Fixed(offset) })
    }

    /// Returns the zone's name as Arrow and [`Zone::parse`] read it.
    pub fn name(self) -> String {
        self.to_string()
    }

    /// Returns the zone's name as PostgreSQL shows it, and as [`Zone::parse_postgres_setting`] reads it.
    pub fn postgres_name(self) -> String {
        match self {
            Zone::Named(_) => self.name(),
            Zone::Fixed(east) => {
                let west = Zone::fixed(east.utc_minus_local()).unwrap_or(self);
                format!("<{east}>{}", west.name())
            }
        }
    }

    /// Returns the zone's abbreviation at an instant, such as `CEST`, or else its offset.
    pub fn abbreviation_at(self, utc_seconds: i64) -> String {
        match (self, within_tables(utc_seconds)) {
            (Zone::Named(zone), Some(time)) => zone.offset_from_utc_datetime(&time).to_string(),
            _ => self.name(),
        }
    }

    /// Returns how many seconds the zone is east of UTC at an instant.
    pub fn offset_at(self, utc_seconds: i64) -> i64 {
        let offset = match self {
            Zone::UTC => return 0,
            Zone::Fixed(offset) => offset,
            Zone::Named(zone) => {
                within_tables(utc_seconds).map_or(Utc.fix(), |time| zone.offset_from_utc_datetime(&time).fix())
            }
        };
        offset.local_minus_utc().into()
    }

    /// Converts a local time to an instant. A time that comes twice means the first, and one that is skipped takes the
    /// earlier offset.
    pub fn to_utc(self, local_seconds: i64) -> i64 {
        let offsets = match self {
            Zone::UTC | Zone::Fixed(_) => None,
            Zone::Named(zone) => within_tables(local_seconds).map(|local| zone.offset_from_local_datetime(&local)),
        };
        let offset = match offsets {
            Some(LocalResult::Single(offset) | LocalResult::Ambiguous(offset, _)) => {
                offset.fix().local_minus_utc().into()
            }
            _ => self.offset_at(local_seconds - DAY_SECONDS),
        };
        local_seconds - offset
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Zone::Named(zone) => zone.fmt(f),
            Zone::Fixed(offset) => offset.fmt(f),
        }
    }
}

/// Returns an equivalent time for which chrono-tz knows the rules. Its tables end with 2099, so a later time moves back
/// to a year whose days fall on the same weekdays.
fn within_tables(seconds: i64) -> Option<NaiveDateTime> {
    const LAST_YEAR: i32 = 2099;
    let time = DateTime::from_timestamp(seconds, 0)?.naive_utc();
    if time.year() <= LAST_YEAR {
        return Some(time);
    }
    let mut earlier = (LAST_YEAR - 27..=LAST_YEAR).filter_map(|year| time.with_year(year));
    earlier.find(|earlier| earlier.weekday() == time.weekday())
}

/// Returns the seconds east of UTC that an abbreviation such as `PST` stands for.
pub(crate) fn abbreviated(name: &str) -> Option<i32> {
    let has_name = |(_, names): &&(i32, &[&str])| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    ABBREVIATIONS.iter().find(has_name).map(|(minutes, _)| minutes * 60)
}

/// Returns the signed seconds of `+5`, `+05:30` or `-0200`, which may come after `UTC` or `GMT`.
fn offset_seconds(text: &str) -> Option<i32> {
    let (prefix, rest) = text.split_at(text.find(['+', '-'])?);
    ["", "utc", "gmt", "ut"].iter().any(|known| prefix.eq_ignore_ascii_case(known)).then_some(())?;
    let (sign, digits) = rest.split_at(1);
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "00"),
    };
    let number = |digits: &str| digits.parse::<u8>().ok().filter(|n| *n < 60 && !digits.starts_with('+'));
    let seconds = i32::from(number(hours)?) * 3600 + i32::from(number(minutes)?) * 60;
    Some(if sign == "-" { -seconds } else { seconds })
}

fn unknown(name: &str) -> Error {
    Error::query(format!("unknown time zone '{name}'"))
        .suggest(name, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()))
        .hint("use an IANA name, such as 'Europe/Berlin', or an offset, such as '+05:30'")
        .near(name)
}
