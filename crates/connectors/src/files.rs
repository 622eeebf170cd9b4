//! The `filesystem` connector: which files a table is, in which format, with its folders' columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{Field, Fields};
use parking_lot::Mutex;
use tailrace_plan::expr::ScalarValue;
use tailrace_plan::functions::cast;
use tailrace_plan::source::{Next, Partition, Request, Sampled, Source};
use tailrace_plan::text::Spelling;
use tailrace_plan::{Error, Result, types};

use crate::format::FileFormat;
use crate::infer::{Evidence, Hints};
use crate::listing::{self, File};
use crate::{Declaration, columnar, find_name, same_name, text};

/// The most files of a table that are sampled.
const SAMPLE_FILES: usize = 20;

/// Files of one format that have been looked into.
pub trait Survey: Send + Sync {
    /// The columns that the files hold.
    fn fields(&self) -> &Fields;
    fn sampled(&self, column: usize) -> Sampled;
    /// A partition for each file.
    fn open(&self, request: &Request) -> Result<Vec<Box<dyn Partition>>>;
}

/// Some files from across a table, the first and the last among them.
pub fn spread(files: &[File]) -> impl Iterator<Item = &File> {
    let count = files.len().min(SAMPLE_FILES);
    (0..count).map(move |index| &files[index * (files.len() - 1) / (count - 1).max(1)])
}

struct Files {
    path: String,
    declaration: Declaration,
    /// The table's columns, once they are declared or inferred.
    fields: Fields,
    follows: bool,
    is_pipe: bool,
    /// The latest listing, and what was found in it.
    surveyed: Mutex<Option<Arc<Surveyed>>>,
}

struct Surveyed {
    files: Vec<File>,
    is_text: bool,
    survey: Box<dyn Survey>,
    folders: Fields,
}

pub fn connect(declaration: Declaration) -> Result<(Fields, Arc<dyn Source>)> {
    let options = &declaration.options;
    let path = options
        .get("path")
        .ok_or_else(|| Error::query("the table has no path").hint("add WITH ('path' = 'file.csv')"))?;
    FileFormat::asked(options)?;
    text::Settings::new(&declaration)?;
    let (fields, is_pipe) = (declaration.fields.clone().unwrap_or_default(), listing::is_pipe(path));
    let follows = options.flag("follow")?.unwrap_or(false);
    let mut files = Files { path: path.into(), fields, follows, is_pipe, declaration, surveyed: Mutex::default() };
    if files.fields.is_empty() {
        let surveyed = files.survey()?;
        files.fields = surveyed.survey.fields().iter().chain(&surveyed.folders).cloned().collect();
        if files.fields.is_empty() {
            let error = Error::data(format!("{} is empty, so its columns are unknown", files.name()));
            return Err(error.hint("declare them: CREATE TABLE name (column TYPE, ...) WITH ('path' = ...)"));
        }
    }
    if files.fields.len() > types::MAX_COLUMNS {
        return Err(Error::data(format!("{} has more than {} columns", files.name(), types::MAX_COLUMNS)));
    }
    Ok((files.fields.clone(), Arc::new(files)))
}

impl Files {
    fn name(&self) -> &str {
        if self.path == "-" { "stdin" } else { &self.path }
    }

    /// Looks into the files, unless they are as they were the last time.
    fn survey(&self) -> Result<Arc<Surveyed>> {
        let files = if self.is_pipe { vec![] } else { listing::list(&self.path)? };
        if !files.iter().all(|file| (self.declaration.allows)(&file.path)) {
            let message = format!("a link in '{}' leads out of the folders that clients may use", self.path);
            return Err(Error::query(message).coded("42501").near(&self.path));
        }
        let mut surveyed = self.surveyed.lock();
        if let Some(same) = surveyed.as_ref().filter(|surveyed| surveyed.files == files) {
            return Ok(same.clone());
        }
        let folders = self.folder_fields(&files)?;
        let in_files = |field: &&Arc<Field>| !folders.iter().any(|folder| folder.name() == field.name());
        let fields = (!self.fields.is_empty()).then(|| self.fields.iter().filter(in_files).cloned().collect());
        let declaration = Declaration { fields, ..self.declaration.clone() };
        let format = FileFormat::of_input(&declaration.options, &files)?;
        let is_text = !matches!(format, Some(FileFormat::Parquet | FileFormat::Arrow));
        let survey = match format {
            _ if is_text => {
                text::survey(&self.path, &files, format, &declaration, &folders, self.declaration.fields.is_none())?
            }
            _ if self.follows || self.is_pipe => {
                return Err(Error::unsupported("following Parquet or Arrow, or reading it from a pipe"));
            }
            _ => columnar::survey(&files, format == Some(FileFormat::Parquet), &declaration, &folders)?,
        };
        Ok(surveyed.insert(Arc::new(Surveyed { files, is_text, survey, folders })).clone())
    }

    fn folder_fields(&self, files: &[File]) -> Result<Fields> {
        let hints = Hints::new(&self.declaration.options, self.declaration.zone)?;
        let mut found: Vec<(String, Evidence)> = vec![];
        for (name, value) in files.iter().flat_map(File::folder_values) {
            let index = found.iter().position(|(known, _)| same_name(known, &name)).unwrap_or(found.len());
            if index == found.len() {
                found.push((name, Evidence::default()));
            }
            found[index].1.observe(value.unwrap_or_default().as_bytes(), None, &hints);
        }
        let field = |(name, evidence): (String, Evidence)| match self.fields.is_empty() {
            true => Some(Arc::new(Field::new(name, evidence.data_type(hints.zone), true))),
            false => {
                Some(self.fields[find_name(self.fields.iter().map(|field| field.name().as_str()), &name)?].clone())
            }
        };
        Ok(found.into_iter().filter_map(field).collect())
    }
}

impl Source for Files {
    fn open(&self, request: &Request) -> Result<Vec<Box<dyn Partition>>> {
        let surveyed = self.survey()?;
        let wanted = request.columns.iter().map(|column| &self.fields[*column]);
        let in_files = |field: &Arc<Field>| surveyed.survey.fields().find(field.name()).map(|(index, _)| index);
        let partitions = surveyed
            .survey
            .open(&Request { columns: wanted.clone().filter_map(in_files).collect(), ..request.clone() })?;
        let from_folders: Vec<_> = wanted.enumerate().filter(|(_, field)| in_files(field).is_none()).collect();
        if from_folders.is_empty() {
            return Ok(partitions);
        }
        let with_folders = |(inner, file): (Box<dyn Partition>, &File)| {
            let values = from_folders.iter().map(|(position, field)| Ok((*position, folder_value(file, field)?)));
            Ok(Box::new(WithFolders { inner, values: values.collect::<Result<_>>()? }) as Box<dyn Partition>)
        };
        partitions.into_iter().zip(&surveyed.files).map(with_folders).collect()
    }

    fn is_endless(&self) -> bool {
        self.follows
    }

    fn is_repeatable(&self) -> bool {
        !self.is_pipe
    }

    fn is_text(&self) -> bool {
        self.is_pipe || self.survey().is_ok_and(|surveyed| surveyed.is_text)
    }

    fn size_bytes(&self) -> Option<u64> {
        let files = (!self.follows && !self.is_pipe).then(|| listing::list(&self.path).ok())??;
        Some(files.iter().map(|file| file.size_bytes).sum())
    }

    fn sampled(&self, column: usize) -> Sampled {
        let known = self.surveyed.lock().clone();
        let known = known.or_else(|| self.survey().ok());
        let find = |surveyed: Arc<Surveyed>| {
            Some(surveyed.survey.sampled(surveyed.survey.fields().find(self.fields[column].name())?.0))
        };
        known.and_then(find).unwrap_or_default()
    }
}

fn folder_value(file: &File, field: &Field) -> Result<ScalarValue> {
    let value =
        file.folder_values().into_iter().rfind(|(name, _)| same_name(name, field.name())).and_then(|(_, value)| value);
    let text: ArrayRef = Arc::new(StringArray::from(vec![value]));
    let value =
        cast::parse(&text, field.data_type(), Spelling::default(), false).map_err(|error| Error::data(error.message()));
    ScalarValue::try_from_array(&value.map_err(|error| error.at(file.name()))?, 0).map_err(Error::internal)
}

/// A file's partition, with the values of its folders put among its columns.
struct WithFolders {
    inner: Box<dyn Partition>,
    values: Arc<[(usize, ScalarValue)]>,
}

impl Partition for WithFolders {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn next(&mut self) -> Result<Next> {
        let (mut morsel, values) = match self.inner.next()? {
            Next::Morsel(morsel) => (morsel, self.values.clone()),
            other => return Ok(other),
        };
        Ok(Next::Morsel(Box::new(move |start| {
            let mut decoded = morsel.decode(start)?;
            for (position, value) in values.iter() {
                decoded.columns.insert(*position, value.to_array_of_size(decoded.rows).map_err(Error::internal)?);
            }
            Ok(decoded)
        })))
    }

    fn seek(&mut self, position: u64) -> Result<()> {
        self.inner.seek(position)
    }
}
