//! Reads JSON values straight into columns. Members that no column wants are only checked.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use tailrace_plan::Result;
use tailrace_plan::text::number::Point;
use tailrace_plan::text::{ColumnReader, Spelling, is_null_word};

use super::scan::{Expected, Scanner};
use crate::find_name;

/// Why a value was not read.
pub enum Problem {
    /// The JSON is broken: this was expected.
    Syntax(&'static str),
    /// The value does not fit the type of this field.
    Misfit(Arc<Field>, Vec<u8>),
}

impl From<&'static str> for Problem {
    fn from(expected: &'static str) -> Self {
        Problem::Syntax(expected)
    }
}

pub struct Builder {
    field: Arc<Field>,
    values: Values,
}

enum Values {
    Scalars(ColumnReader),
    Lists { ends: Vec<i32>, valid: Vec<bool>, elements: Box<Builder> },
    Records { valid: Vec<bool>, members: Members },
}

/// The columns that an object's members go to.
pub struct Members {
    builders: Vec<Builder>,
    /// The names of all columns at this level, wanted or not, and the builder of each.
    names: Vec<(String, Option<usize>)>,
    /// The latest object's keys in turn, up to their colons, and their builders. The next object mostly has the same.
    recent: Vec<(Expected, Option<usize>)>,
    pub rows: usize,
}

impl Members {
    /// `others` are the names of columns that are not wanted.
    pub fn new(builders: Vec<Builder>, others: &[String]) -> Members {
        let wanted = builders.iter().enumerate().map(|(index, builder)| (builder.field.name().clone(), Some(index)));
        Members {
            names: wanted.chain(others.iter().map(|name| (name.clone(), None))).collect(),
            builders,
            recent: vec![],
            rows: 0,
        }
    }

    /// Reads the object at the cursor as one more row. Of two members with one name, the last counts.
    #[inline]
    pub fn read(&mut self, scanner: &mut Scanner, depth: usize, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let (mut position, mut filled) = (0, 0);
        while scanner.next_item(b'}', position == 0, depth)? {
            if !self.recent.get(position).is_some_and(|(written, _)| scanner.eat_text(written)) {
                self.learn(position, scanner, scratch)?;
            }
            match self.recent[position].1.map(|index| &mut self.builders[index]) {
                Some(builder) => {
                    if builder.rows() > self.rows {
                        builder.truncate(self.rows)
                    } else {
                        filled += 1
                    }
                    builder.read(scanner, depth + 1, scratch)?;
                }
                None => _ = scanner.skip(depth + 1)?,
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

    /// Reads a key that is not written as the latest object's was.
    #[cold]
    fn learn(&mut self, position: usize, scanner: &mut Scanner, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let start = scanner.at;
        let key = String::from_utf8_lossy(scanner.key()?.text(scratch));
        let found = find_name(self.names.iter().map(|(name, _)| name.as_str()), &key);
        let known = (Expected::new(&scanner.bytes[start..scanner.at]), found.and_then(|index| self.names[index].1));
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

impl Builder {
    pub fn new(field: &Arc<Field>, spelling: &Spelling) -> Builder {
        let values = match field.data_type() {
            DataType::List(element) => {
                let element = Arc::new(element.as_ref().clone().with_name(field.name()));
                Values::Lists { ends: vec![], valid: vec![], elements: Box::new(Builder::new(&element, spelling)) }
            }
            DataType::Struct(fields) => Values::Records {
                valid: vec![],
                members: Members::new(fields.iter().map(|field| Builder::new(field, spelling)).collect(), &[]),
            },
            ty => Values::Scalars(ColumnReader::new(ty, Spelling { point: Point::Plain, ..spelling.clone() }, 0)),
        };
        Builder { field: field.clone(), values }
    }

    #[inline]
    fn rows(&self) -> usize {
        match &self.values {
            Values::Scalars(reader) => reader.rows(),
            Values::Lists { valid, .. } | Values::Records { valid, .. } => valid.len(),
        }
    }

    /// A text column takes any value, as it is written.
    #[inline]
    fn read(&mut self, scanner: &mut Scanner, depth: usize, scratch: &mut Vec<u8>) -> Result<(), Problem> {
        let (first, field) = (scanner.peek(), &self.field);
        let misfit = |text: &[u8]| Problem::Misfit(field.clone(), text.to_vec());
        match (&mut self.values, first) {
            (_, Some(b'n')) => scanner.word().map(|_| self.push_null())?,
            (Values::Scalars(reader), _) => {
                let text = if first == Some(b'"') { scanner.string()?.text(scratch) } else { scanner.skip(depth)? };
                if reader.push(text).is_none() {
                    is_null_word(text).then(|| reader.push_null()).ok_or_else(|| misfit(text))?;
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
            _ => return Err(misfit(scanner.skip(depth)?)),
        }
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

    fn truncate(&mut self, rows: usize) {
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

    fn finish(self) -> Result<ArrayRef> {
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
