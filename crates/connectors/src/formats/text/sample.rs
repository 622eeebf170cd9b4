//! The rows that a table's types and spelling are inferred from.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::names::folded;
use tailrace_common::text::number::Point;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::Sampled;

use super::partition::TextInput;
use super::{Layout, MAX_RECORD_BYTES, TextTable, cut_lines};
use crate::formats::FileFormat;
use crate::formats::infer::{Evidence, Hints, Reading};
use crate::formats::schema::{Merge, without_folders};
use crate::io::decoding::HEAD_BYTES;

/// The number of places in a file that are sampled.
const BLOCKS: u64 = 20;
/// The most bytes sampled from a file, unless its first record is longer.
const MOST_BYTES: usize = 16 << 20;

/// An object with more members than this is taken for a map, and not for a record.
const MOST_MEMBERS: usize = 1000;

/// What has been seen of a column, or of a place within JSON values.
#[derive(Default)]
pub struct Shape {
    pub scalars: Evidence,
    pub elements: Option<Box<Shape>>,
    pub members: Option<Members>,
}

/// Named shapes, in the order that they were first seen.
#[derive(Default)]
pub struct Members {
    shapes: Vec<(String, Shape)>,
    positions: HashMap<String, usize>,
    by_lower_case: HashMap<String, usize>,
    /// The members that one object has had side by side with another of the same name but for case.
    twins: HashSet<usize>,
}

impl Members {
    /// Returns the position of a member. A new member is added, unless there are too many.
    pub fn position(&mut self, name: &str) -> Option<usize> {
        if !self.positions.contains_key(name) && self.shapes.len() <= types::MAX_COLUMNS {
            self.positions.insert(name.into(), self.shapes.len());
            self.by_lower_case.entry(name.trim().to_lowercase()).or_insert(self.shapes.len());
            self.shapes.push((name.into(), Shape::default()));
        }
        self.positions.get(name).copied()
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.positions.get(name).or_else(|| self.by_lower_case.get(&name.trim().to_lowercase())).copied()
    }

    pub fn shape(&mut self, position: usize) -> &mut Shape {
        &mut self.shapes[position].1
    }

    pub fn len(&self) -> usize {
        self.shapes.len()
    }

    pub fn names(&self) -> Vec<&str> {
        self.shapes.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Takes note of the members that one object has.
    pub fn note_twins(&mut self, positions: &[usize]) {
        if self.by_lower_case.len() == self.shapes.len() {
            return;
        }
        let mut seen = HashMap::new();
        for position in positions {
            if let Some(other) =
                seen.insert(folded(&self.shapes[*position].0), *position).filter(|other| other != position)
            {
                self.twins.extend([*position, other]);
            }
        }
    }

    /// Adds the names of all twins among these members, at any depth.
    pub fn add_twins(&self, twins: &mut HashSet<String>) {
        twins.extend(self.twins.iter().map(|position| self.shapes[*position].0.clone()));
        for (_, shape) in &self.shapes {
            let shapes = std::iter::successors(Some(shape), |shape| shape.elements.as_deref());
            shapes.filter_map(|shape| shape.members.as_ref()).for_each(|members| members.add_twins(twins));
        }
    }

    /// Returns the members as fields, with the type NULL wherever there has been no value.
    pub fn open_fields(&self, hints: &Hints) -> Fields {
        self.shapes.iter().map(|(name, shape)| Field::new(name, shape.open_type(hints), true)).collect()
    }
}

/// Returns the `known` columns with those that were `found` besides, in which a place with no value is TEXT.
pub fn settled(known: &Fields, found: &Fields, folds_case: bool) -> Fields {
    fn settle(field: &Field) -> Field {
        let ty = match field.data_type() {
            DataType::List(element) => DataType::List(settle(element).into()),
            DataType::Struct(fields) if (1..=MOST_MEMBERS).contains(&fields.len()) => {
                DataType::Struct(fields.iter().map(|field| settle(field)).collect())
            }
            DataType::Null | DataType::Struct(_) => DataType::Utf8,
            ty => ty.clone(),
        };
        field.clone().with_data_type(ty)
    }
    let merged = Merge { folds_case, keeps_types: true }.fields(known, found);
    merged
        .iter()
        .enumerate()
        .map(|(at, field)| if known.get(at) == Some(field) { field.clone() } else { settle(field).into() })
        .collect()
}

impl Shape {
    fn sampled(&self, hints: &Hints) -> Sampled {
        let fields = self
            .members
            .iter()
            .flat_map(|members| &members.shapes)
            .map(|(name, shape)| (name.to_lowercase(), shape.sampled(hints)));
        self.elements.as_ref().map_or_else(
            || Sampled { fields: fields.collect(), ..hints.unit_of(self.scalars.typical()) },
            |elements| elements.sampled(hints),
        )
    }

    /// Returns the inferred type, or NULL if there has been no value. A place that holds values of several shapes is
    /// text, and keeps them as JSON.
    fn open_type(&self, hints: &Hints) -> DataType {
        match (&self.elements, &self.members) {
            (None, None) if self.scalars.is_empty() => DataType::Null,
            (None, None) => self.scalars.data_type(hints.zone),
            _ if !self.scalars.is_empty() => DataType::Utf8,
            (Some(elements), None) => types::array_of(elements.open_type(hints)),
            (None, Some(members)) if members.len() <= MOST_MEMBERS => DataType::Struct(members.open_fields(hints)),
            _ => DataType::Utf8,
        }
    }
}

pub struct Sample {
    pub hints: Hints,
    pub columns: Members,
    pub rows: usize,
    /// The count of rows at which a layout stops adding.
    pub most_rows: usize,
    /// True if the separator is one that goes with decimal commas.
    pub comma_likely: bool,
    /// The first record that could not be read, which explains a sample with no rows.
    pub flaw: Option<Error>,
    pub warnings: Vec<String>,
}

/// Reads until the first record is whole, unless there is no more for now.
fn fill_first_record(input: &mut TextInput, layout: &dyn Layout) -> Result<()> {
    while !input.ended && layout.cut(&input.unread()[layout.start()..], 1) == 0 {
        let had = input.unread().len();
        if had > MAX_RECORD_BYTES {
            return Err(super::partition::too_long());
        }
        input.fill(2 * had)?;
        if input.unread().len() == had {
            break;
        }
    }
    Ok(())
}

impl Sample {
    pub fn new(table: &TextTable) -> Sample {
        let hints = table.settings.hints.clone();
        Sample {
            hints,
            columns: Members::default(),
            rows: 0,
            most_rows: 0,
            comma_likely: false,
            flaw: None,
            warnings: vec![],
        }
    }

    /// Adds about `rows` rows from across a file, or from its start if it must be read in order.
    pub fn add_file(&mut self, input: &mut TextInput, table: &TextTable, rows: usize) -> Result<()> {
        input.fill_head()?;
        if table.format.get().is_none() && input.unread().trim_ascii().is_empty() {
            // An empty file, such as a log that has just been rotated, leaves the format to the next.
            return Ok(());
        }
        let layout = table.layout(input.unread(), input.ended)?;
        fill_first_record(input, layout.as_ref())?;
        let line_bytes = input.line_bytes(layout.as_ref());
        let wanted = (rows * line_bytes).min(MOST_BYTES);
        let Some(file) = input
            .plain_file()
            .filter(|file| layout.is_splittable() && file.size_bytes > (wanted + wanted / 4).max(HEAD_BYTES) as u64)
        else {
            input.fill(wanted + wanted / 2)?;
            return self.add_head(input, table, rows + rows / 2);
        };
        let block = (wanted as u64 / BLOCKS).max((2 * line_bytes).min(MOST_BYTES / 4) as u64);
        self.add_records(layout.as_ref(), input, (rows / BLOCKS as usize).max(1));
        for index in 1..BLOCKS {
            let start = file.size_bytes.saturating_sub(block) * index / (BLOCKS - 1);
            let mut bytes = vec![];
            file.read_range(start, block, &mut bytes).map_err(|error| file.unreadable(error))?;
            let bytes = &bytes[cut_lines(&bytes, 1, layout.newline())..];
            let end = if index + 1 == BLOCKS && !table.settings.follows {
                bytes.len()
            } else {
                layout.cut(bytes, usize::MAX)
            };
            self.most_rows = usize::MAX;
            layout.sample(&bytes[..end], None, self);
        }
        Ok(())
    }

    /// Adds up to `rows` of the rows that have been read of an input.
    pub fn add_head(&mut self, input: &mut TextInput, table: &TextTable, rows: usize) -> Result<()> {
        let layout = table.layout(input.unread(), input.ended)?;
        fill_first_record(input, layout.as_ref())?;
        self.add_records(layout.as_ref(), input, rows);
        self.flaw.take().filter(|_| self.rows == 0 && table.fields.is_empty()).map_or(Ok(()), Err)
    }

    fn add_records(&mut self, layout: &dyn Layout, input: &TextInput, rows: usize) {
        let (before, bytes) = input.unread().split_at(layout.start());
        let end = if input.ended { bytes.len() } else { layout.cut(bytes, usize::MAX) };
        self.most_rows = self.rows.saturating_add(rows);
        layout.sample(&bytes[..end], Some(memchr::memchr_iter(layout.newline(), before).count() as u64 + 1), self);
    }

    /// Returns the inferred columns. If there are no rows and none can come, the columns have no type, and fit any use.
    pub fn fields(&self, folders: &Fields, follows: bool) -> Fields {
        let fields = without_folders(&self.columns.open_fields(&self.hints), folders);
        if self.rows == 0 && !follows { fields } else { settled(&Fields::empty(), &fields, false) }
    }

    /// Returns how to read each of a table's columns.
    pub fn readings(&self, table: &TextTable) -> Vec<Reading> {
        let mut twins = HashSet::new();
        self.columns.add_twins(&mut twins);
        let twins = std::sync::Arc::new(twins);
        let nothing = Evidence::default();
        let evidence =
            |field: &Field| self.columns.find(field.name()).map_or(&nothing, |at| &self.columns.shapes[at].1.scalars);
        let signs: Vec<Point> = self.columns.shapes.iter().filter_map(|(_, shape)| shape.scalars.point()).collect();
        let usual = signs.first().copied().filter(|first| signs.iter().all(|sign| sign == first));
        let reading = |field: &std::sync::Arc<Field>| {
            let mut reading = evidence(field).reading(field, &self.hints, usual, self.comma_likely, table.inferred);
            if let Some(position) = self.columns.find(field.name()).filter(|_| field.data_type().is_nested()) {
                reading.sampled = self.columns.shapes[position].1.sampled(&self.hints);
            }
            if self.rows > 0
                && !table.inferred
                && table.format.get() == Some(&FileFormat::Json)
                && self.columns.find(field.name()).is_none()
            {
                reading.notice =
                    Some(format!("no sampled row has a field \"{}\"; where it is missing it is NULL", field.name()));
            }
            Reading { twins: twins.clone(), ..reading }
        };
        table.fields.iter().map(reading).collect()
    }
}
