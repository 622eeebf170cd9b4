//! Java's patterns, which Flink's functions take. Names and weeks are those of the United States.

use super::{Item, Language, Minutes, Number, Offset};
use crate::calendar::Field::*;

/// How deep optional sections may be nested.
const MAX_DEPTH: usize = 16;

/// Compiles a pattern. The error is the first field that is unknown.
pub(super) fn compile(pattern: &str, language: Language) -> Result<Vec<Item>, String> {
    let mut items = vec![];
    let mut enclosing = vec![];
    let mut rest = pattern;
    let has_sections = language == Language::Java;
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        match next {
            '\'' if rest.starts_with("''") => {
                items.push(Item::Literal('\''));
                length = 2;
            }
            '\'' => length = quoted(rest, &mut items).ok_or(rest)?,
            '[' if has_sections && enclosing.len() < MAX_DEPTH => enclosing.push(std::mem::take(&mut items)),
            '[' if has_sections => return Err("[".into()),
            ']' if has_sections => close_section(&mut items, enclosing.pop().ok_or("]")?),
            _ if next.is_ascii_alphabetic() => {
                length = rest.find(|c| c != next).unwrap_or(rest.len());
                let count = u8::try_from(length).ok().filter(|count| *count <= 19);
                items.push(count.and_then(|count| field(next, count, language)).ok_or(&rest[..length])?);
            }
            _ => items.push(Item::Literal(next)),
        }
        rest = &rest[length..];
    }
    enclosing.into_iter().rev().for_each(|outer| close_section(&mut items, outer));
    Ok(items)
}

fn close_section(items: &mut Vec<Item>, outer: Vec<Item>) {
    let section = std::mem::replace(items, outer);
    items.push(Item::Optional(section));
}

/// Adds the quoted text at the start of `text` as literals, and returns its length with the quotes.
fn quoted(text: &str, items: &mut Vec<Item>) -> Option<usize> {
    let mut characters = text.char_indices().skip(1).peekable();
    loop {
        let (at, next) = characters.next()?;
        if next == '\'' && characters.next_if(|(_, c)| *c == '\'').is_none() {
            return Some(at + 1);
        }
        items.push(Item::Literal(next));
    }
}

/// Returns the item for a letter that stands `count` times in a row.
fn field(letter: char, count: u8, language: Language) -> Option<Item> {
    let is_simple = language == Language::SimpleJava;
    let number = |field| Item::Number(Number::new(field, count));
    let year = |field| if count == 2 { Item::Number(Number::cut(field, 2)) } else { number(field) };
    let spell = |name: &str| match count {
        ..=3 => name[..3].into(),
        5 if !is_simple => name[..1].into(),
        _ => name.to_owned(),
    };
    let offset = |minutes, has_colon, has_zulu| Item::Offset(Offset { minutes, has_colon, has_zulu });
    Some(match (letter, count) {
        ('u', _) if is_simple => number(IsoWeekday),
        ('Z', _) if is_simple => offset(Minutes::Always, false, false),
        ('G', ..=3) => Item::names(Era, 0, &["BC", "AD"], str::to_owned),
        ('u', _) => year(Year),
        ('y', _) => year(YearOfEra),
        ('Y', _) => year(UsYear),
        ('Q' | 'q', ..=2) => number(Quarter),
        ('Q' | 'q', 3) => Item::names(Quarter, 1, &["Q1", "Q2", "Q3", "Q4"], str::to_owned),
        ('Q' | 'q', 4) => Item::names(Quarter, 1, &["1st", "2nd", "3rd", "4th"], |nth| format!("{nth} quarter")),
        ('M' | 'L', ..=2) => number(Month),
        ('M' | 'L', ..=5) => Item::months(spell),
        ('w', ..=2) => number(UsWeek),
        ('W', 1) => number(UsWeekOfMonth),
        ('F', 1) => number(AlignedWeekOfMonth),
        ('D', ..=3) => number(DayOfYear),
        ('d', ..=2) => number(Day),
        ('e' | 'c', ..=2) => number(UsWeekday),
        ('E' | 'e' | 'c', ..=5) => Item::weekdays(spell),
        ('a', _) if is_simple || count == 1 => Item::names(Meridiem, 0, &["AM", "PM"], str::to_owned),
        ('H', ..=2) => number(Hour),
        ('k', ..=2) => number(ClockHour),
        ('K', ..=2) => number(HourOfHalf),
        ('h', ..=2) => number(ClockHourOfHalf),
        ('m', ..=2) => number(Minute),
        ('s', ..=2) => number(Second),
        ('S', ..=9) => Item::Fraction(count),
        ('A', _) => number(MilliOfDay),
        ('n', _) => number(Nano),
        ('N', _) => number(NanoOfDay),
        ('V', 2) => Item::ZoneName,
        ('z', ..=3) => Item::ZoneAbbreviation { is_upper: true },
        ('X' | 'x', 1) => offset(Minutes::IfAny, false, letter == 'X'),
        ('X' | 'x', ..=5) => offset(Minutes::Always, count % 2 == 1, letter == 'X'),
        ('Z', ..=3) => offset(Minutes::Always, false, false),
        ('Z', 5) => offset(Minutes::Always, true, true),
        _ => return None,
    })
}
