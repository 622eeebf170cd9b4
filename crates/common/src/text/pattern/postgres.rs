//! The patterns of PostgreSQL's `to_char`. A field is all in one letter case, but for names such as `Month`.

use super::{Item, Minutes, Number};
use crate::calendar::Field::{self, *};

/// The keyword, the field and the width of each number. Of two keywords that start alike, the longer comes first.
const NUMBERS: &[(&str, Field, u8)] = &[
    ("HH24", Hour, 2),
    ("HH12", ClockHourOfHalf, 2),
    ("HH", ClockHourOfHalf, 2),
    ("MI", Minute, 2),
    ("SSSSS", SecondOfDay, 5),
    ("SSSS", SecondOfDay, 4),
    ("SS", Second, 2),
    ("Y,YYY", YearOfEra, 4),
    ("YYYY", YearOfEra, 4),
    ("YYY", YearOfEra, 3),
    ("YY", YearOfEra, 2),
    ("Y", YearOfEra, 1),
    ("IYYY", IsoYear, 4),
    ("IYY", IsoYear, 3),
    ("IY", IsoYear, 2),
    ("IW", IsoWeek, 2),
    ("IDDD", IsoDayOfYear, 3),
    ("ID", IsoWeekday, 1),
    ("I", IsoYear, 1),
    ("MM", Month, 2),
    ("DDD", DayOfYear, 3),
    ("DD", Day, 2),
    ("D", UsWeekday, 1),
    ("WW", AlignedWeek, 2),
    ("W", AlignedWeekOfMonth, 1),
    ("CC", Century, 2),
    ("J", Julian, 7),
    ("Q", Quarter, 1),
];

const FRACTIONS: &[(&str, u8)] =
    &[("MS", 3), ("US", 6), ("FF1", 1), ("FF2", 2), ("FF3", 3), ("FF4", 4), ("FF5", 5), ("FF6", 6)];

const ROMAN_MONTHS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

/// Compiles a pattern. The error is the first letters that are no field, which PostgreSQL would copy, hiding a mistake.
pub(super) fn compile(pattern: &str) -> Result<Vec<Item>, String> {
    let mut items = vec![];
    let mut rest = pattern;
    while let Some(next) = rest.chars().next() {
        if next == '"' {
            rest = quoted(&rest[1..], &mut items);
        } else if let Some(after) = rest.strip_prefix("\\\"") {
            items.push(Item::Literal('"'));
            rest = after;
        } else if next.is_ascii_alphabetic() {
            let letters = rest.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or(rest);
            // `TM` asks for the locale's names, which are English here, and like `FM` for no padding of them.
            let is_trimmed = take(&mut rest, "FM").is_some();
            let is_translated = take(&mut rest, "TM").is_some();
            let item = name(&mut rest, is_trimmed || is_translated).or_else(|| other(&mut rest, is_trimmed));
            let is_number = matches!(items.push_mut(item.ok_or(letters)?), Item::Number(_));
            items.extend(take(&mut rest, "TH").filter(|_| is_number).map(|is_upper| Item::Ordinal { is_upper }));
        } else {
            items.push(Item::Literal(next));
            rest = &rest[next.len_utf8()..];
        }
    }
    Ok(items)
}

/// Adds the text up to a closing quote, and returns what follows that.
fn quoted<'a>(text: &'a str, items: &mut Vec<Item>) -> &'a str {
    let mut characters = text.chars();
    while let Some(next) = characters.next().filter(|c| *c != '"') {
        items.push(Item::Literal(if next == '\\' { characters.next().unwrap_or(next) } else { next }));
    }
    characters.as_str()
}

/// Consumes a keyword in upper or in lower case, and returns whether it was in upper case.
fn take(rest: &mut &str, keyword: &str) -> Option<bool> {
    let is_upper = rest.starts_with(keyword);
    *rest = rest.strip_prefix(keyword).or_else(|| rest.strip_prefix(&keyword.to_lowercase()))?;
    Some(is_upper)
}

/// Consumes a field that is written as a word. The word takes the letter case of the keyword.
fn name(rest: &mut &str, is_trimmed: bool) -> Option<Item> {
    let spellings: [fn(&str) -> String; 3] = [str::to_uppercase, str::to_lowercase, str::to_owned];
    let keywords = ["Month", "Mon", "Day", "Dy", "RM", "AM", "PM", "A.M.", "P.M.", "BC", "AD", "B.C.", "A.D."];
    let (keyword, spell) = keywords.into_iter().find_map(|keyword| {
        spellings.into_iter().find(|spell| rest.starts_with(&spell(keyword))).map(|spell| (keyword, spell))
    })?;
    *rest = &rest[keyword.len()..];
    let padded = |width: usize| move |name: &str| format!("{:1$}", spell(name), if is_trimmed { 0 } else { width });
    Some(match keyword {
        "Month" => Item::months(padded(9)),
        "Mon" => Item::months(|name| spell(&name[..3])),
        "Day" => Item::weekdays(padded(9)),
        "Dy" => Item::weekdays(|name| spell(&name[..3])),
        "RM" => Item::names(Month, 1, &ROMAN_MONTHS, padded(4)),
        "AM" | "PM" => Item::names(Meridiem, 0, &["AM", "PM"], spell),
        "A.M." | "P.M." => Item::names(Meridiem, 0, &["A.M.", "P.M."], spell),
        "BC" | "AD" => Item::names(Era, 0, &["BC", "AD"], spell),
        _ => Item::names(Era, 0, &["B.C.", "A.D."], spell),
    })
}

/// Consumes a field that is not written as a word.
fn other(rest: &mut &str, is_trimmed: bool) -> Option<Item> {
    if let Some(&(keyword, field, width)) = NUMBERS.iter().find(|(keyword, ..)| take(rest, keyword).is_some()) {
        return Some(Item::Number(Number {
            field,
            width,
            pad: Some('0').filter(|_| !is_trimmed && !matches!(field, SecondOfDay | Julian)),
            is_cut: matches!(field, YearOfEra | IsoYear) && width < 4,
            has_comma: keyword.contains(','),
        }));
    }
    if let Some((_, digits)) = FRACTIONS.iter().find(|(keyword, _)| take(rest, keyword).is_some()) {
        return Some(Item::Fraction(*digits));
    }
    let mut keywords = ["TZH", "TZM", "TZ", "OF", "FX"].into_iter();
    Some(match keywords.find_map(|keyword| Some((keyword, take(rest, keyword)?)))? {
        ("TZH", _) => Item::offset(Minutes::Never, false),
        ("TZM", _) => Item::Number(Number::new(OffsetMinute, 2)),
        ("TZ", is_upper) => Item::ZoneAbbreviation { is_upper },
        ("OF", _) => Item::offset(Minutes::IfAny, true),
        _ => Item::Exact,
    })
}
