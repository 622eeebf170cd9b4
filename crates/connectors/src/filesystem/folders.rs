//! Partition columns, whose values come from folders with names such as `date=2026-03-01`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::Spelling;
use tailrace_common::{Error, Result};
use tailrace_exec::Evaluator;
use tailrace_expr::ScalarValue;
use tailrace_expr::functions::cast;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::memory::Batches;
use tailrace_plan::source::{Bookmark, ColumnStatistics, Next, Partition, PartitionKind, ScanFilter};

use crate::api::{find_name, same_name};
use crate::formats::infer::{Evidence, Hints};
use crate::io::listing::File;
use crate::runtime::discovery::Partitions;

/// The folders of some files. Neighbouring files of one folder share an entry, so that its name is parsed once.
pub struct Folders<'a> {
    folders: Vec<Folder<'a>>,
    /// For each file, the position of its folder.
    of_file: Vec<usize>,
}

struct Folder<'a> {
    first_file: &'a File,
    /// The names and values in the folder's path, from the outermost.
    values: Vec<(String, Option<String>)>,
}

impl<'a> Folders<'a> {
    pub fn of(files: &'a [File]) -> Folders<'a> {
        let mut folders = Vec::<Folder>::new();
        let mut of_file = Vec::with_capacity(files.len());
        let parent = |file: &'a File| file.path.parent().map(Path::as_os_str);
        for file in files {
            if folders.last().is_none_or(|last| parent(last.first_file) != parent(file)) {
                folders.push(Folder { first_file: file, values: file.folder_values() });
            }
            of_file.push(folders.len() - 1);
        }
        Folders { folders, of_file }
    }

    /// Returns the partition columns. They are among the `known` columns if there are any, and are inferred otherwise.
    pub fn fields(&self, known: &Fields, hints: &Hints) -> Fields {
        let mut found: Vec<(&String, Evidence)> = vec![];
        for Folder { values, .. } in &self.folders {
            // Names that differ only in case are one column, unless a single path has both.
            let is_twin = |seen: &String, name: &String| seen != name && values.iter().any(|(other, _)| other == seen);
            for (name, value) in values {
                let index = found.iter().position(|(seen, _)| same_name(seen, name) && !is_twin(seen, name));
                let index = index.unwrap_or(found.len());
                if index == found.len() {
                    found.push((name, Evidence::default()));
                }
                found[index].1.observe(value.as_deref().unwrap_or_default().as_bytes(), None, hints);
            }
        }
        if known.is_empty() {
            return found
                .iter()
                .map(|(name, evidence)| Field::new(*name, evidence.data_type(hints.zone), true))
                .collect();
        }
        let matches = match_names(&names_of(known), &Vec::from_iter(found.iter().map(|(name, _)| *name)));
        let matched = known.iter().zip(matches).filter_map(|(field, at)| Some((at.ok()??, field.clone())));
        BTreeMap::from_iter(matched).into_values().collect()
    }

    /// Returns a partition column's value in each folder.
    fn column(&self, field: &Field) -> Result<ArrayRef> {
        let parse = |folders: &[Folder]| {
            let texts: ArrayRef = Arc::new(StringArray::from_iter(folders.iter().map(|folder| folder.text(field))));
            cast::parse(&texts, field.data_type(), Spelling::default(), false)
        };
        parse(&self.folders).map_err(|error| {
            let error = Error::data(error.message());
            match self.folders.iter().find(|folder| parse(std::slice::from_ref(folder)).is_err()) {
                Some(folder) => error.at(folder.first_file.name()),
                None => error,
            }
        })
    }

    /// Returns estimates for a partition column, as if every folder had as many of the table's `rows` as every other.
    pub fn statistics(&self, field: &Field, rows: u64) -> ColumnStatistics {
        let Ok(values) = self.column(field) else { return ColumnStatistics::default() };
        let of_folders = ColumnStatistics::from_sample(&values, values.len() as u64);
        let null_count = of_folders.null_count.map(|nulls| nulls * (rows / values.len().max(1) as u64));
        ColumnStatistics { null_count, ..of_folders }
    }

    /// Returns for each file whether its rows may pass a filter over a table's `fields`, as far as the
    /// `partition_columns` among those can tell.
    pub fn passing(&self, filter: &ScanFilter, fields: &Fields, partition_columns: &Fields) -> Result<Vec<bool>> {
        let filter =
            filter.project(|column| partition_columns.find(fields[column].name()).map(|(position, _)| position));
        let Some(condition) = filter.condition().filter(|_| !partition_columns.is_empty()) else {
            return Ok(vec![true; self.of_file.len()]);
        };
        let table = Batches::new("folders", partition_columns.clone(), vec![]).into_table();
        let plan = Plan::scan(table).project(vec![("passes".into(), condition.clone().is_true())]);
        let evaluator = Evaluator::new(&plan, &Settings::default())?;
        let columns = evaluator.needs().map(|column| self.column(&partition_columns[column])).collect::<Result<_>>()?;
        // A folder on which the condition fails has no result. It is read, and the query decides whether that is an
        // error.
        let evaluated = evaluator.run(columns, self.folders.len())?;
        let mut passes = vec![true; self.folders.len()];
        for (folder, result) in evaluated.origins.values().iter().zip(evaluated.columns[0].as_boolean().values()) {
            passes[*folder as usize] = result;
        }
        Ok(self.of_file.iter().map(|folder| passes[*folder]).collect())
    }

    /// Adds partition columns to the rows of each file's partition. Each column comes with its position among the
    /// requested columns, in ascending order.
    pub fn add_columns(&self, partitions: Partitions, columns: &[(usize, &FieldRef)]) -> Result<Partitions> {
        if columns.is_empty() {
            return Ok(partitions);
        }
        let columns = columns.iter().map(|(position, field)| Ok((*position, self.column(field)?)));
        let columns: Arc<[_]> = columns.collect::<Result<_>>()?;
        let wrap = |(file, folder): (_, &usize)| {
            Box::new(WithFolderColumns { file, columns: columns.clone(), folder: *folder }) as _
        };
        Ok(partitions.into_iter().zip(&self.of_file).map(wrap).collect())
    }
}

impl Folder<'_> {
    /// Returns the text of a column's value. Of two folders with one name, the inner one counts.
    fn text(&self, field: &Field) -> Option<&str> {
        let inner_first = || self.values.iter().rev();
        let position = find_name(inner_first().map(|(name, _)| name.as_str()), field.name())?;
        let text = inner_first().nth(position)?.1.as_deref()?;
        (!text.is_empty() || *field.data_type() == DataType::Utf8).then_some(text)
    }
}

/// A file's partition, whose morsels also have the values of the file's folders.
struct WithFolderColumns {
    file: Box<dyn Partition>,
    /// The position of each partition column in a morsel, and its value in every folder.
    columns: Arc<[(usize, ArrayRef)]>,
    folder: usize,
}

impl Partition for WithFolderColumns {
    fn name(&self) -> String {
        self.file.name()
    }

    fn kind(&self) -> PartitionKind {
        self.file.kind()
    }

    fn next(&mut self) -> Result<Next> {
        let mut morsel = match self.file.next()? {
            Next::Morsel(morsel) => morsel,
            other => return Ok(other),
        };
        let columns = self.columns.clone();
        let folder = self.folder;
        Ok(Next::Morsel(Box::new(move |start| {
            let mut decoded = morsel.decode(start)?;
            for (position, values) in columns.iter() {
                let repeated =
                    ScalarValue::try_from_array(values, folder).and_then(|value| value.to_array_of_size(decoded.rows));
                decoded.columns.insert(*position, repeated.map_err(Error::internal)?);
            }
            Ok(decoded)
        })))
    }

    fn start(&self) -> Result<Bookmark> {
        self.file.start()
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.file.seek(bookmark)
    }
}

/// The partition of a file in a folder that the filter leaves out. It ends at once, and never opens the file. It still
/// is a partition, so that the others have the same numbers under any filter, and a checkpoint finds all that it has
/// listed.
pub struct PrunedFile {
    pub name: String,
}

impl Partition for PrunedFile {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        Ok(Next::End)
    }

    fn seek(&mut self, _: &Bookmark) -> Result<()> {
        Ok(())
    }
}
