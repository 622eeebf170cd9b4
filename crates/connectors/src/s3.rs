//! Objects on S3, with calls that wait.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, WriteMultipart};
use tailrace_plan::{Error, Result};

use crate::{Options, net};

/// A larger file goes up in parts of this size. S3 takes 10,000 of them.
const PART_BYTES: u64 = 16 << 20;

/// Whether a path is on S3.
pub fn is_url(path: &str) -> bool {
    path.starts_with("s3://") || path.starts_with("s3a://")
}

/// A bucket, with what it takes to reach it.
#[derive(Clone, Debug)]
pub struct Bucket {
    /// `s3://name/`.
    pub url: Arc<str>,
    store: AmazonS3,
}

/// The bucket of a table's path, and the rest of that.
pub fn open(options: &Options, path: &str) -> Result<(Bucket, String)> {
    let (scheme, rest) = path.split_once("://").unwrap_or_default();
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
        return Err(Error::query(format!("'{path}' names no bucket")).hint("write s3://bucket/key").near(path));
    }
    let mut builder = if options.is_clients { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
    let keys =
        [("s3.access-key", Key::AccessKeyId), ("s3.secret-key", Key::SecretAccessKey), ("s3.region", Key::Region)];
    for (key, value) in keys.into_iter().filter_map(|(name, key)| Some((key, options.get(name)?))) {
        builder = builder.with_config(key, value);
    }
    if let Some(endpoint) = options.get("s3.endpoint") {
        let endpoint = net::url("s3.endpoint", endpoint)?.as_str().trim_end_matches('/').to_owned();
        builder = builder.with_endpoint(&endpoint).with_config(Key::S3Endpoint, endpoint);
    }
    // With no keys, the library would ask the machine for its own.
    if options.is_clients && options.get("s3.access-key").zip(options.get("s3.secret-key")).is_none() {
        builder = builder.with_access_key_id("").with_secret_access_key("").with_skip_signature(true);
    }
    let retry = RetryConfig { max_retries: 8, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
    let store = builder.with_bucket_name(name).with_allow_http(true).with_retry(retry).build();
    let store = store.map_err(|error| Error::io(format!("use {path}"), error).near(path))?;
    Ok((Bucket { url: format!("{scheme}://{name}/").into(), store }, key.into()))
}

fn path(key: &str) -> io::Result<Path> {
    Path::parse(key).map_err(io::Error::other)
}

impl Bucket {
    fn ask<T: Send + 'static, F>(&self, request: impl FnOnce(AmazonS3) -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        net::wait(request(self.store.clone()))?.map_err(|error| match error {
            object_store::Error::NotFound { .. } => io::Error::new(io::ErrorKind::NotFound, "there is no such object"),
            object_store::Error::Precondition { .. } => io::Error::other("it changed while it was read"),
            object_store::Error::AlreadyExists { .. } => io::ErrorKind::AlreadyExists.into(),
            other => io::Error::other(other),
        })
    }

    /// The objects in a folder, and in those inside it.
    pub fn list(&self, folder: &str) -> io::Result<Vec<ObjectMeta>> {
        let folder = path(folder)?;
        self.ask(|store| store.list(Some(&folder)).try_collect())
    }

    /// An object, if it is there.
    pub fn find(&self, key: &str) -> io::Result<Option<ObjectMeta>> {
        let key = path(key)?;
        match self.ask(|store| async move { store.head(&key).await }) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// Some bytes of an object, if it is still as it was.
    pub fn read(&self, object: &ObjectMeta, range: Range<u64>) -> io::Result<bytes::Bytes> {
        let (key, range) = (object.location.clone(), range.start..range.end.min(object.size));
        if range.is_empty() {
            return Ok(bytes::Bytes::new());
        }
        let options = GetOptions { if_match: object.e_tag.clone(), range: Some(range.into()), ..GetOptions::default() };
        self.ask(|store| async move { store.get_opts(&key, options).await?.bytes().await })
    }

    /// Makes an object of a file. It appears whole or not at all.
    pub fn upload(&self, mut file: &std::fs::File, key: &str) -> io::Result<()> {
        let key = path(key)?;
        let mut next = || {
            let mut bytes = vec![];
            Read::by_ref(&mut file).take(PART_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        let mut bytes = next()?;
        if (bytes.len() as u64) < PART_BYTES {
            return self.ask(|store| async move { store.put(&key, bytes.into()).await.map(drop) });
        }
        let upload = self.ask(|store| async move { store.put_multipart(&key).await })?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, PART_BYTES as usize);
        while !bytes.is_empty() {
            upload = self.ask(|_| async move {
                upload.put(bytes.into());
                upload.wait_for_capacity(2).await.map(|()| upload)
            })?;
            bytes = next()?;
        }
        self.ask(|_| upload.finish()).map(drop)
    }

    /// Makes an object, unless there is one.
    pub fn create(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let key = path(key)?;
        self.ask(|store| async move { store.put_opts(&key, bytes.into(), PutMode::Create.into()).await.map(drop) })
    }

    /// Copies an object, and removes the first.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (path(from)?, path(to)?);
        self.ask(|store| async move { store.rename(&from, &to).await })
    }

    /// Removes an object.
    pub fn remove(&self, key: &str) -> io::Result<()> {
        let key = path(key)?;
        self.ask(|store| async move { store.delete(&key).await })
    }
}
