//! The patterns of C's `strftime`, with DuckDB's fields for fractions.

use super::{Item, Minutes, Number};
use crate::calendar::Field::*;

/// Fields that are short for others.
const SHORTHANDS: &[(&str, &str)] = &[
    ("D", "%m/%d/%y"),
    ("x", "%m/%d/%y"),
    ("F", "%Y-%m-%d"),
    ("v", "%e-%b-%Y"),
    ("R", "%H:%M"),
    ("T", "%H:%M:%S"),
    ("X", "%H:%M:%S"),
    ("r", "%I:%M:%S %p"),
    ("c", "%a %b %e %H:%M:%S %Y"),
    ("+", "%Y-%m-%dT%H:%M:%S%.f%:z"),
    (".3f", ".%3f"),
    (".6f", ".%6f"),
    (".9f", ".%9f"),
    ("::z", "%:z:00"),
    ("t", "\t"),
];

/// Compiles a pattern. The error is the first field that is unknown.
pub(super) fn compile(pattern: &str) -> Result<Vec<Item>, String> {
    let mut items = vec![];
    let mut rest = pattern;
    while let Some((literal, after)) = rest.split_once('%') {
        items.extend(literal.chars().map(Item::Literal));
        let is_flag = |c: char| c.is_ascii_digit() || "-_.:#".contains(c);
        let letter = after.char_indices().find(|(_, c)| !is_flag(*c));
        let (name, after) = after.split_at(letter.map_or(after.len(), |(at, c)| at + c.len_utf8()));
        match SHORTHANDS.iter().find(|(short, _)| *short == name) {
            Some((_, long)) => items.extend(compile(long)?),
            None => items.push(field(name).ok_or_else(|| format!("%{name}"))?),
        }
        rest = after;
    }
    items.extend(rest.chars().map(Item::Literal));
    Ok(items)
}

fn field(name: &str) -> Option<Item> {
    Some(match name {
        "%" => Item::Literal('%'),
        "B" => Item::months(str::to_owned),
        "b" | "h" => Item::months(|name| name[..3].into()),
        "A" => Item::weekdays(str::to_owned),
        "a" => Item::weekdays(|name| name[..3].into()),
        "p" => Item::names(Meridiem, 0, &["AM", "PM"], str::to_owned),
        "P" => Item::names(Meridiem, 0, &["am", "pm"], str::to_owned),
        "g" | "3f" => Item::Fraction(3),
        "f" | "6f" => Item::Fraction(6),
        "n" | "9f" => Item::Fraction(9),
        ".f" => Item::PointAndFraction,
        "z" | "#z" => Item::offset(Minutes::Always, false),
        ":z" => Item::offset(Minutes::Always, true),
        ":::z" => Item::offset(Minutes::Never, false),
        "Z" => Item::ZoneAbbreviation { is_upper: true },
        _ => Item::Number(match name.split_at_checked(1)? {
            ("-", letter) => Number { pad: None, ..number(letter)? },
            ("_", letter) => Number { pad: Some(' '), ..number(letter)? },
            ("0", letter) => Number { pad: Some('0'), ..number(letter)? },
            _ => number(name)?,
        }),
    })
}

fn number(letter: &str) -> Option<Number> {
    let spaced = |field| Number { pad: Some(' '), ..Number::new(field, 2) };
    Some(match letter {
        "Y" => Number::new(Year, 4),
        "y" => Number::cut(Year, 2),
        "C" => Number::new(Hundreds, 2),
        "q" => Number::new(Quarter, 1),
        "m" => Number::new(Month, 2),
        "d" => Number::new(Day, 2),
        "e" => spaced(Day),
        "j" => Number::new(DayOfYear, 3),
        "w" => Number::new(Weekday, 1),
        "u" => Number::new(IsoWeekday, 1),
        "U" => Number::new(SundayWeek, 2),
        "W" => Number::new(MondayWeek, 2),
        "G" => Number::new(IsoYear, 4),
        "V" => Number::new(IsoWeek, 2),
        "H" => Number::new(Hour, 2),
        "k" => spaced(Hour),
        "I" => Number::new(ClockHourOfHalf, 2),
        "l" => spaced(ClockHourOfHalf),
        "M" => Number::new(Minute, 2),
        "S" => Number::new(Second, 2),
        "s" => Number { pad: None, ..Number::new(EpochSecond, 12) },
        _ => return None,
    })
}
