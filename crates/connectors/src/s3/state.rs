//! A state folder on S3.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use tailrace_common::Result;
use tailrace_storage::{Location, Objects};

use crate::api::{Options, is_s3_url};
use crate::s3::{self, Bucket};

/// How much of an object is fetched at a time.
const RANGE_BYTES: u64 = 16 << 20;

/// Returns the location of a state folder, given its path or its URL. S3's endpoint and keys come from the environment.
pub fn locate_state(path: &Path) -> Result<Location> {
    let Some(url) = path.to_str().filter(|url| is_s3_url(url)) else { return Ok(path.into()) };
    let (bucket, key) = s3::open(&Options::default(), url)?;
    let folder = key.split_terminator('/').map(|name| format!("{name}/")).collect();
    Ok(Location { path: path.into(), objects: Some(Box::new(StateFolder { bucket, folder })) })
}

struct StateFolder {
    bucket: Bucket,
    /// The prefix of the folder's keys. It is empty, or ends with a slash.
    folder: String,
}

impl StateFolder {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }
}

impl Objects for StateFolder {
    fn list(&self) -> io::Result<Vec<String>> {
        let objects = self.bucket.list(&self.folder)?;
        Ok(objects.iter().filter_map(|object| Some(object.key.strip_prefix(&self.folder)?.into())).collect())
    }

    fn length(&self, name: &str) -> io::Result<Option<u64>> {
        Ok(self.bucket.find(&self.key(name))?.map(|object| object.size))
    }

    fn download(&self, name: &str, mut file: &File) -> io::Result<()> {
        let object = self.bucket.find(&self.key(name))?.ok_or(io::ErrorKind::NotFound)?;
        for start in (0..object.size).step_by(RANGE_BYTES as usize) {
            let mut bytes = vec![];
            self.bucket.read(&object, start..start + RANGE_BYTES, &mut bytes)?;
            file.write_all(&bytes)?;
        }
        Ok(())
    }

    fn has_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let found = self.bucket.find(&self.key(name))?;
        let mut stored = vec![];
        let Some(object) = found.filter(|object| object.size == bytes.len() as u64) else { return Ok(false) };
        self.bucket.read(&object, 0..object.size, &mut stored).map(|()| stored == bytes)
    }

    fn upload(&self, name: &str, file: &File) -> io::Result<()> {
        self.bucket.upload(file, &self.key(name))
    }

    fn create(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.bucket.create(&self.key(name), bytes)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.bucket.remove(&self.key(name))
    }
}
