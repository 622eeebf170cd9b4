//! A state folder on S3.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use tailrace_plan::Result;
use tailrace_storage::{Location, Objects};

use crate::Options;
use crate::s3::{self, Bucket};

/// How much of an object is fetched at a time.
const RANGE_BYTES: u64 = 16 << 20;

/// Where a state folder is, given its path or its URL. S3's endpoint and keys come from the environment.
pub fn locate_state(path: &Path) -> Result<Location> {
    let Some(url) = path.to_str().filter(|url| s3::is_url(url)) else { return Ok(path.into()) };
    let (bucket, key) = s3::open(&Options::default(), url)?;
    let folder = key.split_terminator('/').map(|name| format!("{name}/")).collect();
    Ok(Location { path: path.into(), objects: Some(Box::new(Prefix { bucket, folder })) })
}

struct Prefix {
    bucket: Bucket,
    /// Empty, or with a slash at its end.
    folder: String,
}

impl Prefix {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }
}

impl Objects for Prefix {
    fn list(&self) -> io::Result<Vec<String>> {
        let objects = self.bucket.list(&self.folder)?;
        Ok(objects.iter().filter_map(|own| Some(own.location.as_ref().strip_prefix(&self.folder)?.into())).collect())
    }

    fn length(&self, name: &str) -> io::Result<Option<u64>> {
        Ok(self.bucket.find(&self.key(name))?.map(|object| object.size))
    }

    fn download(&self, name: &str, mut file: &File) -> io::Result<()> {
        let object = self.bucket.find(&self.key(name))?.ok_or(io::ErrorKind::NotFound)?;
        let mut starts = (0..object.size).step_by(RANGE_BYTES as usize);
        starts.try_for_each(|start| file.write_all(&self.bucket.read(&object, start..start + RANGE_BYTES)?))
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
