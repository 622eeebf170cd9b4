//! Infers a column's type and spelling from its sampled values.

use std::collections::HashSet;
use std::sync::{Arc, Once};

use arrow::datatypes::{DataType, Field, TimeUnit};
use tailrace_common::error::quoted;
use tailrace_common::text::number::{self, Point};
use tailrace_common::text::pattern::Pattern;
use tailrace_common::text::time::{self, DayOrder, EpochUnit, Moment};
use tailrace_common::text::{Spelling, is_null_word};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Notify, Sampled};

use crate::api::Options;

/// The number of rows that types are inferred from.
pub const SAMPLE_ROWS: usize = 20_000;

/// What a table's options say about how its values are spelt.
#[derive(Clone)]
pub struct Hints {
    pub point: Option<Point>,
    pub pattern: Option<Pattern>,
    pub unit: Option<EpochUnit>,
    /// True if the table has Flink's option `ignore-parse-errors`.
    pub ignores_parse_errors: bool,
    /// See [`Options::is_legacy`].
    pub is_legacy: bool,
    pub zone: Zone,
}

impl Hints {
    pub fn new(options: &Options, zone: Zone) -> Result<Hints> {
        let unit = options.choice("timestamp_unit", &EpochUnit::ALL.map(|unit| unit.symbol))?;
        Ok(Hints {
            point: options
                .choice("decimal_separator", &[".", ","])?
                .map(|sign| if sign == "," { Point::Comma } else { Point::Dot }),
            pattern: options.get("timestamp_format").map(Pattern::new).transpose()?,
            unit: EpochUnit::ALL.into_iter().find(|known| unit == Some(known.symbol)),
            is_legacy: options.is_legacy,
            ignores_parse_errors: options.ignores_parse_errors()?,
            zone,
        })
    }

    /// Returns the unit in which a column's numbers count time, given a `typical` one of them.
    pub fn unit_of(&self, typical: Option<f64>) -> Sampled {
        Sampled {
            unit: self.unit.or(typical.and_then(EpochUnit::infer)),
            unit_declared: self.unit.is_some(),
            ..Sampled::default()
        }
    }
}

/// Decides whether a value that cannot be read is NULL, or makes its row a bad one. The user is told of the first.
pub struct Tolerance {
    /// This is present if a value that cannot be read is NULL.
    notify: Option<Notify>,
    notice: Once,
}

impl Tolerance {
    pub fn new(hints: &Hints, notify: &Notify) -> Tolerance {
        Tolerance { notify: hints.ignores_parse_errors.then(|| notify.clone()), notice: Once::new() }
    }

    pub fn tolerates(&self, problem: impl FnOnce() -> String) -> bool {
        let Some(notify) = &self.notify else { return false };
        self.notice.call_once(|| {
            notify(format!("ignore-parse-errors gives NULL for what cannot be read, as here: {}", problem()))
        });
        true
    }

    pub fn tolerates_value(&self, value: &[u8], field: &Field) -> bool {
        self.tolerates(|| format!("{} in \"{}\" is no {}", quoted(value), field.name(), types::name(field.data_type())))
    }
}

/// The broad kind of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    Time,
    Text,
}

/// Counts of what a column's values could be.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    bools: usize,
    numbers: usize,
    times: usize,
    texts: usize,
    /// The first value that is only text, and its line if known.
    first_text: Option<(String, Option<u64>)>,
    /// These three count the numbers that are not whole, those that are too long for BIGINT, and codes such as `007`.
    fractions: usize,
    long_integers: usize,
    codes: usize,
    /// These two count the numbers that are valid only with a decimal point, and only with a decimal comma.
    dot_only: usize,
    comma_only: usize,
    /// This counts the numbers that have a comma as their decimal sign, which an address such as `192.168.100.200` has
    /// not.
    commas: usize,
    /// A number that has one value with a decimal point, and another with a decimal comma.
    either_sign: Option<String>,
    sizes: Vec<f64>,
    with_time: usize,
    with_offset: usize,
    with_nanos: usize,
    day_first: usize,
    month_first: usize,
    /// A date that has one meaning with the day first, and another with the month first.
    either_order: Option<String>,
}

/// How to read a column.
#[derive(Clone, Default)]
pub struct Reading {
    pub spelling: Spelling,
    pub sampled: Sampled,
    /// Why the column cannot be read until the user says more. A query that uses the column fails with this.
    pub doubt: Option<Error>,
    /// True if the sample has a value with two meanings, and none in the same column that settles which is meant.
    pub is_ambiguous: bool,
    /// The warning for a query that uses the column.
    pub notice: Option<String>,
    /// The names that the sample has in several cases side by side. Those match only in their exact spelling.
    pub twins: Arc<HashSet<String>>,
}

impl Evidence {
    /// Takes a cell of CSV, or a value that is not a string in JSON.
    pub fn observe(&mut self, text: &[u8], line: Option<u64>, hints: &Hints) -> Kind {
        let text = text.trim_ascii();
        if is_null_word(text) {
            return Kind::Null;
        }
        if text.eq_ignore_ascii_case(b"true") || text.eq_ignore_ascii_case(b"false") {
            self.bools += 1;
            return Kind::Bool;
        }
        if hints.pattern.as_ref().is_none_or(|pattern| pattern.parse(text).is_none()) && self.number(text).is_some() {
            self.numbers += 1;
            return Kind::Number;
        }
        self.observe_string(text, line, hints)
    }

    /// Takes a value that is a time or else text.
    pub fn observe_string(&mut self, text: &[u8], line: Option<u64>, hints: &Hints) -> Kind {
        if let Some(moment) =
            hints.pattern.as_ref().and_then(|pattern| pattern.parse(text)).or_else(|| self.moment(text))
        {
            self.times += 1;
            self.with_time += usize::from(moment.has_time);
            self.with_offset += usize::from(moment.offset.is_some());
            self.with_nanos += usize::from(moment.nanos % 1000 != 0);
            return Kind::Time;
        }
        if is_null_word(text) {
            return Kind::Null;
        }
        if self.sizes.len() < 9 {
            self.sizes.extend(number::float::<f64>(text));
        }
        self.texts += 1;
        self.first_text.get_or_insert_with(|| (quoted(text), line));
        Kind::Text
    }

    fn number(&mut self, text: &[u8]) -> Option<()> {
        const MOST_SIZES: usize = 101;
        let digits = text.strip_prefix(b"-").or(text.strip_prefix(b"+")).unwrap_or(text);
        let is_telephone = text.starts_with(b"+") && digits.len() >= 8;
        let size = if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) {
            self.codes += usize::from(
                is_telephone || (digits.len() > 1 && digits[0] == b'0') || digits.len() > types::MAX_DIGITS.into(),
            );
            self.long_integers += usize::from(number::integer(text).is_none());
            number::float(text).unwrap_or(f64::MAX)
        } else if let Some(at) = digits.iter().position(|byte| !byte.is_ascii_digit()).filter(|at| *at > 0)
            && let (b'.', fraction) = (digits[at], &digits[at + 1..])
            && fraction.len() != 3
            && fraction.iter().all(u8::is_ascii_digit)
        {
            // The commonest fraction, whose point cannot group thousands.
            let size = number::float(text)?;
            self.dot_only += 1;
            self.fractions += 1;
            size
        } else if matches!(digits, [_, _, _, _, b'-', _, _, b'-', ..])
            || digits.iter().any(|byte| matches!(byte, b'/' | b':'))
            || (digits.first().is_some_and(u8::is_ascii_alphabetic) && number::float::<f64>(text).is_none())
        {
            // A date or a word is not worth respelling.
            return None;
        } else {
            let mut plain = vec![];
            let mut read = |point| {
                number::respell(text, point, &mut plain)
                    .and_then(|()| Some((number::float::<f64>(&plain)?, number::integer(&plain))))
            };
            let dot = read(Point::Dot);
            let comma = read(Point::Comma);
            let (size, whole) = dot.or(comma)?;
            match dot.zip(comma) {
                Some(((a, _), (b, _))) if a == b || a.is_nan() => {}
                Some(_) => _ = self.either_sign.get_or_insert_with(|| String::from_utf8_lossy(text).into()),
                None if dot.is_some() => self.dot_only += 1,
                None => {
                    (self.comma_only, self.commas) =
                        (self.comma_only + 1, self.commas + usize::from(text.contains(&b',')))
                }
            }
            self.fractions += usize::from(whole.is_none() || comma.is_some_and(|(_, whole)| whole.is_none()));
            size
        };
        if self.sizes.len() < MOST_SIZES {
            self.sizes.push(size);
        }
        Some(())
    }

    fn moment(&mut self, text: &[u8]) -> Option<Moment> {
        if let Some(moment) = time::iso(text) {
            return Some(moment);
        }
        // Every date has a day and a year of four digits.
        text.iter().filter(|byte| byte.is_ascii_digit()).nth(4)?;
        let day = time::parse(text, DayOrder::DayFirst);
        let month = time::parse(text, DayOrder::MonthFirst);
        match (day, month) {
            (Some(_), None) => self.day_first += 1,
            (None, Some(_)) => self.month_first += 1,
            _ if day != month && self.either_order.is_none() && time::parse(text, DayOrder::Unknown).is_none() => {
                self.either_order = Some(quoted(text))
            }
            _ => {}
        }
        day.or(month)
    }

    /// Returns true if no value has been seen.
    pub fn is_empty(&self) -> bool {
        self.bools + self.numbers + self.times + self.texts == 0
    }

    /// Returns the type that holds every sampled value.
    pub fn data_type(&self, zone: Zone) -> DataType {
        let only = |count: usize| count > 0 && count == self.bools + self.numbers + self.times + self.texts;
        let one_sign = if self.comma_only > 0 { self.dot_only == 0 && self.commas > 0 } else { true };
        if only(self.bools) {
            DataType::Boolean
        } else if only(self.numbers) && self.codes == 0 && one_sign {
            match (self.fractions, self.long_integers) {
                (0, 0) => DataType::Int64,
                (0, _) => types::WIDE,
                _ => DataType::Float64,
            }
        } else if only(self.times) && self.with_time == 0 {
            DataType::Date32
        } else if only(self.times) {
            let unit = if self.with_nanos > 0 { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
            DataType::Timestamp(unit, (self.with_offset > 0).then(|| zone.name().into()))
        } else {
            DataType::Utf8
        }
    }

    /// Returns the median of the first numbers that were seen.
    pub fn typical(&self) -> Option<f64> {
        let mut sizes = self.sizes.clone();
        sizes.sort_by(f64::total_cmp);
        sizes.get(sizes.len() / 2).copied()
    }

    /// Returns the decimal sign that the column's own values prove, if they prove one.
    pub fn point(&self) -> Option<Point> {
        match (self.dot_only, self.commas) {
            _ if self.texts > self.numbers => None,
            (0, 0) => None,
            (dots, commas) => Some(if commas > dots { Point::Comma } else { Point::Dot }),
        }
    }

    /// Returns how to read the column as `field`. `usual` is the decimal sign of the other columns, if they show one.
    /// `comma_likely` says that the separator is one that goes with decimal commas.
    pub fn reading(
        &self,
        field: &Field,
        hints: &Hints,
        usual: Option<Point>,
        comma_likely: bool,
        inferred: bool,
    ) -> Reading {
        let name = field.name();
        let ty = field.data_type();
        let mut reading = Reading { sampled: hints.unit_of(self.typical()), ..Reading::default() };
        // Beside commas as separators, one column of "1,2" may be a list, and settles nothing for the others.
        let known = hints.point.or(self.point()).or(usual.filter(|usual| comma_likely || *usual != Point::Comma));
        let comma_likely = comma_likely || usual == Some(Point::Comma);
        let grouped = self.dot_only > 0 || self.either_sign.is_some() || hints.point.is_some() || self.numbers > 0;
        reading.spelling = Spelling {
            has_hex: true,
            point: known.unwrap_or(if grouped { Point::Dot } else { Point::Plain }),
            order: match (self.day_first, self.month_first) {
                (0, 0) => DayOrder::Unknown,
                (day, month) if day >= month => DayOrder::DayFirst,
                _ => DayOrder::MonthFirst,
            },
            pattern: hints.pattern.clone(),
            unit: hints.unit,
        };
        let doubt = |problem: String, cure: &str| Some(Error::data(format!("column \"{name}\" {problem}")).hint(cure));
        let is_time = matches!(ty, DataType::Timestamp(..) | DataType::Date32);
        match (&self.either_sign, &self.either_order) {
            (Some(number), _) if ty.is_numeric() && known.is_none() && (comma_likely || number.contains(',')) => {
                let problem = format!("has numbers like \"{number}\", whose sign may mark thousands or a fraction");
                reading.doubt = doubt(problem, "set the table's option decimal_separator to '.' or ','");
            }
            (_, Some(date)) if is_time && (self.day_first > 0) == (self.month_first > 0) => {
                let cure = "set the table's option timestamp_format, such as '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'";
                reading.doubt = doubt(format!("has dates like {date}, with either the day or the month first"), cure);
            }
            _ if is_time && hints.unit.is_none() && self.times < self.sizes.len() => {
                reading.spelling.unit = reading.sampled.unit;
                (reading.notice, reading.doubt) = match reading.sampled.unit {
                    Some(unit) => (Some(unit.notice(name)), None),
                    None => (None, Some(EpochUnit::unknown(name))),
                };
            }
            _ if *ty == DataType::Utf8 && inferred => {
                reading.sampled.remark = self.remark(name);
                reading.notice = reading
                    .sampled
                    .remark
                    .clone()
                    .filter(|_| self.codes == 0 && self.numbers.max(self.times) >= self.texts.max(1));
            }
            _ => {}
        }
        let has_open_sign = ty.is_numeric() && self.either_sign.is_some() && hints.point.or(self.point()).is_none();
        reading.is_ambiguous = has_open_sign || reading.doubt.is_some();
        reading
    }

    /// Explains why an inferred column is text, unless it plainly is.
    fn remark(&self, name: &str) -> Option<String> {
        let cause = match &self.first_text {
            _ if self.is_empty() => "its sample has no values".into(),
            Some((value, _)) if self.bools + self.numbers + self.times == 0 && !value.contains(char::is_numeric) => {
                return None;
            }
            Some((value, Some(line))) => format!("line {line} has {value}"),
            Some((value, None)) => format!("it has the value {value}"),
            None if self.codes > 0 => "it has codes with leading zeros".into(),
            None => "its values are of several kinds".into(),
        };
        Some(format!(
            "column \"{name}\" is read as TEXT, because {cause}; declare its type to have other values refused or skipped"
        ))
    }
}

/// Returns the error for a value that does not fit its column, with the declaration that would take it.
pub fn misfit(value: &[u8], field: &Field, hints: &Hints) -> Error {
    let name = field.name();
    let ty = field.data_type();
    let error = Error::data(format!("cannot read {} as {}", quoted(value), types::name(ty)));
    let mut evidence = Evidence::default();
    let kind = evidence.observe(value, None, hints);
    let wider = match (kind, evidence.data_type(hints.zone)) {
        (Kind::Number, found) if ty.is_numeric() => types::common(ty, &found).filter(|wider| wider != ty),
        _ => None,
    };
    let declare =
        format!("to take it, declare the column as: {name} {}", types::name(&wider.clone().unwrap_or(DataType::Utf8)));
    match ty {
        DataType::Timestamp(..) | DataType::Date32 if kind == Kind::Number => {
            error.hint("set the table's option timestamp_unit: s, ms, us or ns")
        }
        DataType::Timestamp(..) | DataType::Date32 => {
            error.hint("set the table's option timestamp_format to a strptime pattern").hint(declare)
        }
        _ if kind == Kind::Number && (value.contains(&b',') || wider.is_none() && value.contains(&b'.')) => {
            error.hint("set the table's option decimal_separator to '.' or ','").hint(declare)
        }
        _ => error.hint(declare),
    }
}
