//! The folder that parts are put in, on this machine or on S3. A part is staged there under a hidden name, and then
//! renamed.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_storage::sync_folder;
use tempfile::{TempDir, TempPath};

use super::disk::{create_folders, unwritable};
use crate::api::Options;
use crate::io::listing::is_data;
use crate::s3::{self, Bucket};

/// Returns true if a path below a folder of parts is that of a part.
pub fn is_part(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with("part-"))
}

/// A part file, with its number among its sink's parts and the partition folder that it belongs in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub number: u64,
    pub folder: String,
    /// The part's hidden name, if a follower has written it. The sink's own parts are named by their numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged_as: Option<String>,
}

pub struct StagingDirectory {
    pub path: String,
    /// The start of the names of the sink's hidden parts.
    prefix: String,
    extension: &'static str,
    /// On S3, this has the bucket, the start of the keys, and the local folder in which parts wait to be uploaded.
    remote: Option<(Bucket, String, TempDir)>,
    /// For each local folder, a number before which no part's name is free.
    taken: Mutex<HashMap<String, u64>>,
}

impl StagingDirectory {
    /// Returns the staging directory of a path, and does not touch that.
    pub fn locate(options: &Options, path: &str, id: &str, extension: &'static str) -> Result<StagingDirectory> {
        let failure = |error| unwritable(path, error);
        let path = format!("{}/", path.trim_end_matches('/'));
        let remote = match options.is_remote().then(|| s3::open(options, &path)).transpose()? {
            Some((bucket, key)) => Some((bucket, key, TempDir::new().map_err(failure)?)),
            None => None,
        };
        Ok(StagingDirectory { path, prefix: format!(".part-{id}-"), extension, remote, taken: Mutex::default() })
    }

    /// Makes a local folder unless it is there, and fails if no file can be made in it.
    pub fn create(&self) -> io::Result<()> {
        if self.is_remote() {
            return Ok(());
        }
        create_folders(Path::new(&self.path))?;
        tempfile::tempfile_in(&self.path).map(drop)
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Returns one of the sink's hidden names. That of a part ends in its number.
    pub fn hidden(&self, ending: impl Display) -> String {
        format!("{}{ending}", self.prefix)
    }

    /// Returns the hidden name of a part, whichever process has written it.
    pub fn name_of(&self, part: &Part) -> String {
        part.staged_as.clone().unwrap_or_else(|| self.hidden(part.number))
    }

    /// Returns the file that a part is written to.
    pub fn file(&self, number: u64) -> PathBuf {
        self.local(&self.hidden(number))
    }

    fn local(&self, name: &str) -> PathBuf {
        self.remote.as_ref().map_or(Path::new(&self.path), |(.., local)| local.path()).join(name)
    }

    /// Returns true if the folder has a file with a hidden name.
    pub fn has(&self, name: &str) -> io::Result<bool> {
        match &self.remote {
            Some((bucket, key, _)) => Ok(bucket.find(&format!("{key}{name}"))?.is_some()),
            None => self.local(name).try_exists(),
        }
    }

    /// Puts an empty file in the folder, under a hidden name.
    pub fn touch(&self, name: &str) -> io::Result<()> {
        match &self.remote {
            Some((bucket, key, _)) => bucket.upload(&tempfile::tempfile()?, &format!("{key}{name}")),
            None => File::create(self.local(name)).map(drop),
        }
    }

    /// Removes the file with a hidden name from the folder.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        match &self.remote {
            Some((bucket, key, _)) => bucket.remove(&format!("{key}{name}")),
            None => fs::remove_file(self.local(name)),
        }
    }

    /// Makes sure that hidden parts will be there after a crash.
    pub fn secure(&self, numbers: &[u64]) -> io::Result<()> {
        for number in numbers {
            let file = self.file(*number);
            match &self.remote {
                Some((bucket, key, _)) => bucket
                    .upload(&File::open(&file)?, &format!("{key}{}", self.hidden(*number)))
                    .and_then(|()| fs::remove_file(file))?,
                None => File::open(file)?.sync_data()?,
            }
        }
        if self.is_remote() || numbers.is_empty() { Ok(()) } else { sync_folder(Path::new(&self.path)) }
    }

    /// Returns the relative paths of the visible files in the folder and in its partition folders.
    pub fn visible_files(&self) -> io::Result<Vec<String>> {
        let is_partition = |name: &str| is_data(name) && name.contains('=');
        if let Some((bucket, key, _)) = &self.remote {
            let objects = bucket.list(key)?.into_iter();
            let mut paths = Vec::from_iter(objects.filter_map(|object| Some(object.key.strip_prefix(key)?.to_owned())));
            paths.retain(|path| {
                path.rsplit('/').enumerate().all(|(up, name)| if up == 0 { is_data(name) } else { is_partition(name) })
            });
            return Ok(paths);
        }
        let mut paths = vec![];
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(format!("{}{folder}", self.path))? {
                let entry = entry?;
                match (entry.file_name().into_string(), entry.file_type()?.is_dir()) {
                    (Ok(name), true) if is_partition(&name) => folders.push(format!("{folder}{name}/")),
                    (Ok(name), false) if is_data(&name) => paths.push(format!("{folder}{name}")),
                    _ => {}
                }
            }
        }
        Ok(paths)
    }

    /// Returns the greatest number among the sink's visible parts on S3. A new part with such a number would replace
    /// one.
    pub fn last_uploaded(&self) -> io::Result<Option<u64>> {
        let number =
            |path: &String| path.rsplit('/').next()?.strip_prefix(&self.prefix[1..])?.split('.').next()?.parse().ok();
        Ok(if self.is_remote() { self.visible_files()?.iter().filter_map(number).max() } else { None })
    }

    /// Removes the parts that the folder has, and perhaps those of its partitions, to make room for `successors`.
    /// Once the first of those has its name, this has been done, and is not done again.
    pub fn remove_parts(&self, successors: &[Part], in_partitions: bool) -> io::Result<()> {
        if !successors.first().map_or(Ok(true), |part| self.has(&self.name_of(part)))? {
            return Ok(());
        }
        let mut folders = BTreeSet::new();
        for path in self.visible_files()?.iter().filter(|path| is_part(path) && (in_partitions || !path.contains('/')))
        {
            match &self.remote {
                Some((bucket, key, _)) => bucket.remove(&format!("{key}{path}"))?,
                None => {
                    let file = Path::new(&self.path).join(path);
                    fs::remove_file(&file)?;
                    folders.extend(file.parent().map(PathBuf::from));
                }
            }
        }
        folders.iter().try_for_each(|folder| sync_folder(folder))
    }

    /// Gives parts their visible names. Those that have them already are passed over.
    pub fn publish(&self, parts: &[Part]) -> io::Result<()> {
        let mut folders = BTreeSet::new();
        for part in parts {
            let Some((bucket, key, _)) = &self.remote else {
                let folder = Path::new(&self.path).join(&part.folder);
                folders.extend(folder.ancestors().take_while(|above| above.starts_with(&self.path)).map(PathBuf::from));
                self.rename(part, &folder)?;
                continue;
            };
            let name = format!("{key}{}{}{:06}.{}", part.folder, &self.prefix[1..], part.number, self.extension);
            let hidden = self.name_of(part);
            match bucket.rename(&format!("{key}{hidden}"), &name) {
                Err(_) if !self.has(&hidden)? => {}
                renamed => renamed?,
            }
        }
        folders.iter().filter(|folder| folder.exists()).try_for_each(|folder| sync_folder(folder))
    }

    fn rename(&self, part: &Part, folder: &Path) -> io::Result<()> {
        const MOST_FOLDERS: usize = 1 << 12;
        let file = self.local(&self.name_of(part));
        if !file.exists() {
            return Ok(());
        }
        fs::create_dir_all(folder)?;
        let mut hidden = TempPath::try_from_path(file)?;
        let mut taken = self.taken.lock();
        hidden.disable_cleanup(true);
        if taken.len() > MOST_FOLDERS {
            taken.clear();
        }
        let number = taken.entry(part.folder.clone()).or_default();
        loop {
            let name = folder.join(format!("part-{number:05}.{}", self.extension));
            *number += 1;
            match hidden.persist_noclobber(name) {
                Err(refused) if refused.error.kind() == io::ErrorKind::AlreadyExists => hidden = refused.path,
                renamed => return Ok(renamed?),
            }
        }
    }

    /// Removes the hidden files of the sink and of its followers, except for its own parts that are `kept`.
    pub fn clear(&self, kept: &[u64]) -> io::Result<()> {
        let is_stale = |name: &str| {
            let ending = name.strip_prefix(&self.prefix);
            ending.is_some_and(|ending| !ending.parse::<u64>().is_ok_and(|number| kept.contains(&number)))
        };
        if let Some((bucket, key, _)) = &self.remote {
            let mut stale =
                bucket.list(key)?.into_iter().filter(|object| object.key.strip_prefix(key).is_some_and(is_stale));
            return stale.try_for_each(|object| bucket.remove(&object.key));
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            entry
                .file_name()
                .to_str()
                .filter(|name| is_stale(name))
                .map_or(Ok(()), |_| fs::remove_file(entry.path()))?;
        }
        Ok(())
    }
}
