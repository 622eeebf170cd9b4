//! Time patterns, in three languages: strftime's (`%Y-%m-%d`), PostgreSQL's (`YYYY-MM-DD`) and Java's (`yyyy-MM-dd`).
//!
//! Each language is compiled to the same list of items, which one writer and one reader serve.

mod java;
mod postgres;
mod read;
mod strftime;
mod write;

use serde::{Deserialize, Serialize};

pub use self::write::Subject;
use super::time::{MONTHS, WEEKDAYS};
use crate::calendar::Field;
use crate::{Error, Result};

/// A language of patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    /// The patterns of C's `strftime`.
    Strftime,
    /// The patterns of PostgreSQL's `to_char`.
    Postgres,
    /// The patterns of Java's `DateTimeFormatter`.
    Java,
    /// The patterns of Java's older `SimpleDateFormat`, in which a few letters differ.
    SimpleJava,
}

/// A compiled pattern.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pattern {
    items: Vec<Item>,
    /// The language that the pattern was written in.
    pub language: Language,
    /// The pattern as it was written.
    pub text: String,
}

/// One element of a compiled pattern.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Item {
    /// A character that stands for itself.
    Literal(char),
    Number(Number),
    /// The English ending of the number before it, such as `st`.
    Ordinal {
        is_upper: bool,
    },
    /// A name for each value of a field, from the value `first` on.
    Name {
        field: Field,
        first: i64,
        names: Vec<String>,
    },
    /// So many digits of the second's fraction.
    Fraction(u8),
    /// A point and as many groups of three digits as the fraction needs, or nothing.
    PointAndFraction,
    Offset(Offset),
    /// The zone's abbreviation.
    ZoneAbbreviation {
        is_upper: bool,
    },
    ZoneName,
    /// Items that the text may lack.
    Optional(Vec<Item>),
    /// PostgreSQL's `FX`, after which blanks are not skipped.
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Number {
    field: Field,
    /// The width that the number is padded to. Only so many digits are read if another number follows at once.
    width: u8,
    pad: Option<char>,
    /// Whether only the last `width` digits are written, as of a year.
    is_cut: bool,
    /// Whether a comma stands before the last three digits.
    has_comma: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Offset {
    minutes: Minutes,
    has_colon: bool,
    /// Whether UTC is `Z`.
    has_zulu: bool,
}

/// When an offset shows its minutes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Minutes {
    Always,
    IfAny,
    Never,
}

impl Number {
    fn new(field: Field, width: u8) -> Number {
        Number { field, width, pad: Some('0'), is_cut: false, has_comma: false }
    }

    fn cut(field: Field, width: u8) -> Number {
        Number { is_cut: true, ..Number::new(field, width) }
    }
}

impl Item {
    fn names(field: Field, first: i64, names: &[&str], spell: impl Fn(&str) -> String) -> Item {
        Item::Name { field, first, names: names.iter().map(|name| spell(name)).collect() }
    }

    fn months(spell: impl Fn(&str) -> String) -> Item {
        Item::names(Field::Month, 1, &MONTHS, spell)
    }

    fn weekdays(spell: impl Fn(&str) -> String) -> Item {
        Item::names(Field::IsoWeekday, 1, &WEEKDAYS, spell)
    }

    fn offset(minutes: Minutes, has_colon: bool) -> Item {
        Item::Offset(Offset { minutes, has_colon, has_zulu: false })
    }

    /// Appends the fields that this item shows to `fields`.
    fn list_fields(&self, fields: &mut Vec<Field>) {
        match self {
            Item::Number(Number { field, .. }) | Item::Name { field, .. } => fields.push(*field),
            Item::Fraction(_) | Item::PointAndFraction => fields.push(Field::Nano),
            Item::Offset(_) | Item::ZoneAbbreviation { .. } | Item::ZoneName => fields.push(Field::Offset),
            Item::Optional(items) => items.iter().for_each(|item| item.list_fields(fields)),
            Item::Literal(_) | Item::Ordinal { .. } | Item::Exact => {}
        }
    }
}

impl Pattern {
    /// Compiles a strptime pattern.
    pub fn new(text: &str) -> Result<Pattern> {
        if !is_strftime(text) {
            let error = Error::query(format!("'{text}' is not a strptime pattern"));
            return Err(error.hint(format!("write it like '{}'", Language::Strftime.example())).near(text));
        }
        Pattern::in_language(text, Language::Strftime)
    }

    /// Compiles a pattern in a function's own language, or in strftime's if it has such a field as `%Y`.
    pub fn in_language(text: &str, language: Language) -> Result<Pattern> {
        let language = if is_strftime(text) { Language::Strftime } else { language };
        let items = match language {
            Language::Strftime => strftime::compile(text),
            Language::Postgres => postgres::compile(text),
            Language::Java | Language::SimpleJava => java::compile(text, language),
        };
        let items = items.map_err(|unknown| {
            let error = Error::query(format!("the time pattern '{text}' has the unknown field \"{unknown}\""));
            error.hint(language.advice()).near(text)
        })?;
        Ok(Pattern { items, language, text: text.into() })
    }

    /// Compiles a pattern for a function that both PostgreSQL and Flink have, in the language that makes sense of it.
    pub fn in_any_language(text: &str) -> Result<Pattern> {
        // Java's patterns mix the cases, and PostgreSQL's seldom do but in names, which Java lacks.
        let is_mixed = text.contains(char::is_uppercase) && text.contains(char::is_lowercase);
        let mut languages = [Language::Postgres, Language::Java];
        languages.rotate_left(is_mixed.into());
        match languages.map(|language| Pattern::in_language(text, language)) {
            [Ok(likelier), Ok(other)] => Ok(if other.oddities() < likelier.oddities() { other } else { likelier }),
            [Ok(pattern), Err(_)] | [Err(_), Ok(pattern)] => Ok(pattern),
            [Err(error), Err(_)] if is_strftime(text) => Err(error),
            [Err(error), Err(_)] => Err(error.hint(languages[1].advice())),
        }
    }

    fn fields(&self) -> Vec<Field> {
        let mut fields = vec![];
        self.items.iter().for_each(|item| item.list_fields(&mut fields));
        fields
    }

    /// Counts the signs that the pattern was meant in another language, such as a field that repeats, or minutes with
    /// no hour.
    fn oddities(&self) -> usize {
        use Field::*;
        let fields = self.fields();
        let has = |wanted: &[Field]| wanted.iter().any(|field| fields.contains(field));
        let has_hour = has(&[Hour, ClockHour, HourOfHalf, ClockHourOfHalf]);
        let oddities = [
            (1..fields.len()).any(|index| fields[..index].contains(&fields[index])),
            has(&[Day]) && has(&[YearOfEra, UsYear]) && !has(&[Month]),
            has(&[Minute]) && !has_hour && has(&[YearOfEra, UsYear, Month, Day, DayOfYear]),
            has(&[Second]) && !has(&[Minute]),
            has(&[Nano]) && !has(&[Second]),
            has_hour && has(&[Month]) && !has(&[Day, DayOfYear]),
            has(&[ClockHourOfHalf]) && !has(&[Meridiem]),
            has(&[UsYear]) && !has(&[UsWeek]),
            has(&[DayOfYear]) && has(&[Month]),
        ];
        oddities.into_iter().filter(|is_odd| *is_odd).count()
    }

    /// Returns true if times in this pattern have a zone or an offset from UTC.
    pub fn has_offset(&self) -> bool {
        self.fields().contains(&Field::Offset)
    }

    /// Returns true if the pattern shows anything finer than a second.
    pub fn has_fraction(&self) -> bool {
        self.fields().iter().any(|field| matches!(field, Field::Nano | Field::MilliOfDay | Field::NanoOfDay))
    }
}

impl Language {
    fn example(self) -> &'static str {
        match self {
            Language::Strftime => "%Y-%m-%d %H:%M:%S",
            Language::Postgres => "YYYY-MM-DD HH24:MI:SS",
            Language::Java | Language::SimpleJava => "yyyy-MM-dd HH:mm:ss",
        }
    }

    fn advice(self) -> String {
        let (owner, literals) = match self {
            Language::Strftime => ("strftime", "%% for a percent sign"),
            Language::Postgres => ("PostgreSQL", "other letters in double quotes"),
            Language::Java | Language::SimpleJava => ("Flink", "other letters in single quotes"),
        };
        format!("{owner}'s patterns are like '{}', with {literals}", self.example())
    }
}

/// Returns true if a `%` stands before a letter, perhaps with flags between them.
fn is_strftime(text: &str) -> bool {
    let is_field = |rest: &str| {
        let letter = rest.trim_start_matches(['-', '_', '0', '3', '6', '9', '.', ':', '#']);
        letter.starts_with(|c: char| c.is_ascii_alphabetic() || c == '+')
    };
    text.split('%').skip(1).any(is_field)
}
