//! Reads JSON values straight into columns. Members that no column wants are only checked.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::names::ambiguous;
use tailrace_common::text::json::{Expected, Scanned, Scanner};
use tailrace_common::text::number::Point;
use tailrace_common::text::{ColumnReader, Spelling, is_null_word};
use tailrace_common::{Error, Result};

use crate::api::same_name;
use crate::formats::text::TextColumns;

/// Why a value was not read.
pub enum Problem {
    /// The JSON is broken. This says what was expected.
    Syntax(&'static str),
    /// The value does not fit the type of this field.
    Misfit(Arc<Field>, Vec<u8>),
    /// Two keys differ from a column's name only in case, and none has its spelling.
    Ambiguous(Error),
    /// The query wants every field, and the table lacks this one.
    Unknown,
}

impl From<&'static str> for Problem {
    fn from(expected: &'static str) -> Self {
        Problem::Syntax(expected)
    }
}

pub struct Builder<'a> {
    field: Arc<Field>,
    values: Values<'a>,
    columns: &'a TextColumns,
}

enum Values<'a> {
    Scalars(ColumnReader),
    Lists { ends: Vec<i32>, valid: Vec<bool>, elements: Box<Builder<'a>> },
    Records { valid: Vec<bool>, members: MemberBuilders<'a> },
}

/// Where the value of a key goes.
#[derive(Clone, Copy)]
enum Target {
    /// The value goes to the builder whose name is spelt just as the key is.
    Exact(usize),
    /// The value goes to the builder whose name differs from the key in case, unless the object has a better key for
    /// it.
    Folded(usize),
    Skipped,
    Unknown,
}

/// An object in which several keys may match one column.
struct Contest {
    start: usize,
    /// For each builder that has been looked into, the position of the value that it takes.
    winners: Vec<(usize, Option<usize>)>,
}

/// The columns that an object's members go to.
pub struct MemberBuilders<'a> {
    builders: Vec<Builder<'a>>,
    /// The names of all columns at this level, wanted or not, and the builder of each.
    names: Vec<(&'a str, Option<usize>)>,
    /// The latest object's keys in turn, up to their colons, and their targets. The next object mostly has the same.
    recent: Vec<(Expected, Target)>,
    refuses_unknown: bool,
    columns: &'a TextColumns,
    rows: usize,
}

impl<'a> MemberBuilders<'a> {
    pub fn of_table(columns: &'a TextColumns) -> Self {
        let builder = |(field, reading): &'a (Arc<Field>, crate::formats::infer::Reading)| {
            Builder::new(field.clone(), field.data_type(), &reading.spelling, columns)
        };
        let name =
            |(at, field): (usize, &'a Arc<Field>)| (field.name().as_str(), columns.positions.binary_search(&at).ok());
        MemberBuilders {
            builders: columns.fields.iter().map(builder).collect(),
            names: columns.all.iter().chain(&columns.folders).enumerate().map(name).collect(),
            recent: vec![],
            refuses_unknown: columns.refuses_unknown.columns,
            columns,
            rows: 0,
        }
    }

    fn of_row(fields: &'a Fields, spelling: &Spelling, columns: &'a TextColumns) -> Self {
        MemberBuilders {
            builders: fields
                .iter()
                .map(|field| Builder::new(field.clone(), field.data_type(), spelling, columns))
                .collect(),
            names: fields.iter().enumerate().map(|(at, field)| (field.name().as_str(), Some(at))).collect(),
            recent: vec![],
            refuses_unknown: columns.refuses_unknown.fields,
            columns,
            rows: 0,
        }
    }

    /// Reads the object at the cursor as one more row. Of two members with one name, the last counts.
    #[inline]
    pub fn read(&mut self, scanner: &mut Scanner, depth: usize, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let mut position = 0;
        let mut filled = 0;
        let mut object = Contest { start: scanner.at, winners: vec![] };
        while scanner.next_item(b'}', position == 0, depth)? {
            if !self.recent.get(position).is_some_and(|(written, _)| scanner.eat_text(written)) {
                self.learn(position, scanner, scratch)?;
            }
            match self.recent[position].1 {
                Target::Exact(index) | Target::Folded(index) => {
                    let value = scanner.at;
                    if self.builders[index].rows() > self.rows {
                        self.read_again(index, &mut object, scanner, depth, scratch)?;
                    } else if let Err(problem) = self.builders[index].read(scanner, depth + 1, scratch) {
                        if self.best_value(index, &mut object, scanner.bytes)?.is_none_or(|best| best == value) {
                            return Err(problem);
                        }
                        // The value that does not fit is not the column's own, which is still to come.
                        self.builders[index].truncate(self.rows);
                        scanner.at = value;
                        scanner.skip(depth + 1)?;
                    } else {
                        filled += 1
                    }
                }
                Target::Unknown if scanner.peek() != Some(b'n') => return Err(Problem::Unknown),
                Target::Unknown | Target::Skipped => _ = scanner.skip(depth + 1)?,
            }
            position += 1;
        }
        if filled < self.builders.len() {
            self.push_null()
        } else {
            self.rows += 1
        }
        Ok(())
    }

    /// Takes a second value for a builder from an object, if it is the best.
    #[cold]
    fn read_again(
        &mut self,
        index: usize,
        object: &mut Contest,
        scanner: &mut Scanner,
        depth: usize,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Problem> {
        if self.best_value(index, object, scanner.bytes)? == Some(scanner.at) {
            self.builders[index].truncate(self.rows);
            return self.builders[index].read(scanner, depth + 1, scratch);
        }
        Ok(scanner.skip(depth + 1).map(drop)?)
    }

    /// Returns where a builder's value is in an object: after the last key with its exact spelling, or
    /// else the last that matches but for case. Returns nothing if the object is broken.
    #[cold]
    fn best_value(&self, index: usize, object: &mut Contest, bytes: &[u8]) -> Result<Option<usize>, Problem> {
        if let Some((_, best)) = object.winners.iter().find(|(builder, _)| *builder == index) {
            return Ok(*best);
        }
        let mut scanner = Scanner { bytes, at: object.start };
        let mut scratch = vec![];
        let mut first = true;
        let mut exact = None;
        let mut folded = Vec::<(String, usize)>::new();
        let mut walk = || -> Scanned<()> {
            while scanner.next_item(b'}', std::mem::take(&mut first), 0)? {
                let key = String::from_utf8_lossy(scanner.key()?.text(&mut scratch)).into_owned();
                match self.target(&key) {
                    Target::Exact(builder) if builder == index => exact = Some(scanner.at),
                    Target::Folded(builder) if builder == index => folded.push((key, scanner.at)),
                    _ => {}
                }
                scanner.skip(0)?;
            }
            Ok(())
        };
        let best = match (walk(), &folded[..]) {
            (Err(_), _) => None,
            (_, [(first, _), rest @ ..])
                if let (None, Some((other, _))) = (exact, rest.iter().find(|(key, _)| key != first)) =>
            {
                return Err(Problem::Ambiguous(ambiguous(self.builders[index].field.name(), [first.as_str(), other])));
            }
            _ => exact.or(folded.last().map(|(_, at)| *at)),
        };
        object.winners.push((index, best));
        Ok(best)
    }

    fn target(&self, key: &str) -> Target {
        if let Some((_, builder)) = self.names.iter().find(|(name, _)| *name == key) {
            return builder.map_or(Target::Skipped, Target::Exact);
        }
        let mut folded = self.names.iter().filter(|(name, _)| same_name(name, key));
        match (folded.next(), folded.next()) {
            (Some((name, Some(builder))), None) if self.columns.folds_case && !self.columns.twins.contains(*name) => {
                Target::Folded(*builder)
            }
            (Some((name, None)), _) if self.columns.folders.find(name).is_some() => Target::Skipped,
            _ if self.refuses_unknown => Target::Unknown,
            _ => Target::Skipped,
        }
    }

    /// Reads a key that is not written as the latest object's was.
    #[cold]
    fn learn(&mut self, position: usize, scanner: &mut Scanner, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let start = scanner.at;
        let target = self.target(&String::from_utf8_lossy(scanner.key()?.text(scratch)));
        let known = (Expected::new(&scanner.bytes[start..scanner.at]), target);
        match self.recent.get_mut(position) {
            Some(recent) => *recent = known,
            None => self.recent.push(known),
        }
        Ok(())
    }

    /// Ends a row with NULL in every column that has no value for it.
    fn push_null(&mut self) {
        self.builders.iter_mut().filter(|builder| builder.rows() == self.rows).for_each(Builder::push_null);
        self.rows += 1;
    }

    pub fn truncate(&mut self, rows: usize) {
        self.builders.iter_mut().for_each(|builder| builder.truncate(rows));
        self.rows = rows;
    }

    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        self.builders.into_iter().map(Builder::finish).collect()
    }
}

impl<'a> Builder<'a> {
    /// Returns a builder for `field`, whose type is `ty`.
    pub fn new(field: Arc<Field>, ty: &'a DataType, spelling: &Spelling, columns: &'a TextColumns) -> Self {
        let values = match ty {
            DataType::List(element) => {
                let named = Arc::new(element.as_ref().clone().with_name(field.name()));
                let elements = Box::new(Builder::new(named, element.data_type(), spelling, columns));
                Values::Lists { ends: vec![], valid: vec![], elements }
            }
            DataType::Struct(fields) => {
                Values::Records { valid: vec![], members: MemberBuilders::of_row(fields, spelling, columns) }
            }
            ty => Values::Scalars(ColumnReader::new(ty, Spelling { point: Point::Plain, ..spelling.clone() }, 0)),
        };
        Builder { field, values, columns }
    }

    #[inline]
    fn rows(&self) -> usize {
        match &self.values {
            Values::Scalars(reader) => reader.rows(),
            Values::Lists { valid, .. } | Values::Records { valid, .. } => valid.len(),
        }
    }

    /// Appends the value at the cursor. A text column takes any value, as it is written.
    #[inline]
    pub fn read(&mut self, scanner: &mut Scanner, depth: usize, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let first = scanner.peek();
        match (&mut self.values, first) {
            (_, Some(b'n')) => scanner.word().map(|_| self.push_null())?,
            (Values::Scalars(reader), _) => {
                let text = if first == Some(b'"') { scanner.string()?.text(scratch) } else { scanner.skip(depth)? };
                if reader.push(text).is_none() {
                    if is_null_word(text) { reader.push_null() } else { self.misfit(text)? }
                }
            }
            (Values::Lists { ends, valid, elements }, Some(b'[')) => {
                let mut first = true;
                while scanner.next_item(b']', std::mem::take(&mut first), depth)? {
                    elements.read_nested(scanner, depth + 1, scratch)?;
                }
                ends.push(elements.rows() as i32);
                valid.push(true);
            }
            (Values::Records { valid, members }, Some(b'{')) => {
                members.read(scanner, depth, scratch).map(|()| valid.push(true))?
            }
            _ => self.misfit(scanner.skip(depth)?)?,
        }
        Ok(())
    }

    /// Takes a value that does not fit as NULL, if the table says to.
    #[cold]
    fn misfit(&mut self, value: &[u8]) -> Result<(), Problem> {
        if !self.columns.tolerance.tolerates_value(value, &self.field) {
            return Err(Problem::Misfit(self.field.clone(), value.to_vec()));
        }
        self.push_null();
        Ok(())
    }

    #[inline(never)]
    fn read_nested(&mut self, scanner: &mut Scanner, depth: usize, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        self.read(scanner, depth, scratch)
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Scalars(reader) => reader.push_null(),
            Values::Lists { ends, valid, elements } => {
                ends.push(elements.rows() as i32);
                valid.push(false);
            }
            Values::Records { valid, members } => {
                members.push_null();
                valid.push(false);
            }
        }
    }

    pub fn truncate(&mut self, rows: usize) {
        match &mut self.values {
            Values::Scalars(reader) => reader.truncate(rows),
            Values::Lists { ends, valid, elements } => {
                ends.truncate(rows);
                valid.truncate(rows);
                elements.truncate(ends.last().map_or(0, |end| *end as usize));
            }
            Values::Records { valid, members } => {
                valid.truncate(rows);
                members.truncate(valid.len());
            }
        }
    }

    pub fn finish(self) -> Result<ArrayRef> {
        Ok(match (self.values, self.field.data_type()) {
            (Values::Lists { ends, valid, elements }, DataType::List(element)) => {
                let offsets = OffsetBuffer::new([0].into_iter().chain(ends).collect());
                Arc::new(ListArray::try_new(element.clone(), offsets, elements.finish()?, Some(valid.into()))?)
            }
            (Values::Records { valid, members }, DataType::Struct(fields)) => {
                let rows = valid.len();
                Arc::new(StructArray::try_new_with_length(fields.clone(), members.finish()?, Some(valid.into()), rows)?)
            }
            (Values::Scalars(reader), _) => reader.finish()?,
            _ => unreachable!("the values were made for the field's type"),
        })
    }
}
