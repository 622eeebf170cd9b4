//! A followed file as one partition, through all its generations. Each has a header, and lines, of its own.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, Request};
use tailrace_plan::{Error, Result};

use super::partition::{Input, TextPartition};
use super::{Columns, Table};
use crate::follow::{Generation, Growing, Identity};
use crate::listing::File;

pub struct Followed {
    path: PathBuf,
    table: Arc<Table>,
    columns: Option<Arc<Columns>>,
    request: Arc<Request>,
    current: Option<(TextPartition, Arc<Mutex<Generation>>)>,
    /// Where its first read starts, and whether the current generation is yet to give a morsel.
    first_position: u64,
    is_new: bool,
}

impl Followed {
    pub(super) fn open(
        file: &File,
        table: &Arc<Table>,
        columns: &Option<Arc<Columns>>,
        request: &Arc<Request>,
    ) -> Result<Followed> {
        // What appears later has no end to start from.
        let first_position = if table.settings.starts_at_end && request.known.is_none() { file.size_bytes } else { 0 };
        let (path, table, columns, request) = (file.path.clone(), table.clone(), columns.clone(), request.clone());
        let mut followed = Followed { path, table, columns, request, current: None, first_position, is_new: true };
        followed.begin(&file.path)?.skip(first_position, true);
        Ok(followed)
    }

    fn begin(&mut self, name: &Path) -> Result<&mut TextPartition> {
        let growing = Growing::open(&self.path, name, Some(self.request.notify.clone()));
        let growing = growing.map_err(|error| Error::io(format!("read {}", name.display()), error))?;
        let (generation, input) =
            (growing.state.clone(), Input::new(self.name(), None, Box::new(growing), &self.table));
        let partition = TextPartition::new(input, self.table.clone(), self.columns.clone(), self.request.clone());
        Ok(&mut self.current.insert((partition, generation)).0)
    }
}

impl Partition for Followed {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn next(&mut self) -> Result<Next> {
        while let Some((partition, generation)) = &mut self.current {
            let mut morsel = match partition.next()? {
                Next::Morsel(morsel) => morsel,
                Next::End => {
                    let name = generation.lock().successor(&self.path);
                    if !name.exists() {
                        break;
                    }
                    self.begin(&name)?;
                    self.is_new = true;
                    continue;
                }
                _ => break,
            };
            let detail = self.request.is_durable.then(|| json!(generation.lock().identity));
            let lines_before = std::mem::take(&mut self.is_new).then_some(0);
            return Ok(Next::Morsel(Box::new(move |start| {
                Ok(Decoded { detail: detail.clone(), lines_before, ..morsel.decode(start)? })
            })));
        }
        Ok(Next::Pending)
    }

    fn start(&self) -> Result<Bookmark> {
        let identity = self.current.as_ref().map(|(_, own)| Identity::of(&own.lock().file, self.first_position));
        let identity = identity.transpose().map_err(|error| Error::io(format!("read {}", self.name()), error))?;
        Ok(Bookmark { position: self.first_position, detail: json!(identity) })
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        let name = Identity::deserialize(&bookmark.detail).ok().and_then(|identity| identity.find(&self.path));
        let name = name.ok_or_else(|| {
            let message = "has been replaced or truncated since it was last read, and no rotated file has its rows";
            Error::data(format!("{} {message}", self.name()))
        })?;
        self.begin(&name)?.skip(bookmark.position, bookmark.position == 0);
        self.is_new = false;
        Ok(())
    }
}
