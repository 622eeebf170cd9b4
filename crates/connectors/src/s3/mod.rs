//! Objects on S3, with calls that wait.

mod access;
mod keys;
mod profile;
mod state;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::{
    BackoffConfig, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig, WriteMultipart,
};
use tailrace_common::{Error, Result};

use self::keys::path;
pub use self::state::locate_state;
use crate::api::Options;
use crate::runtime::cancellation::backoff;
use crate::runtime::net;

/// A larger file goes up, and a larger range comes down, in parts of this size. S3 takes 10,000 parts of a file.
const PART_BYTES: u64 = 16 << 20;
/// How long a request that fails is tried again, and the longest wait between two tries.
const RETRY_TIME: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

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

/// An object, as it was when it was listed.
#[derive(Debug)]
pub struct Object {
    pub key: String,
    pub size: u64,
    pub tag: Option<String>,
}

/// The bucket of a table's path, and the rest of that.
pub fn open(options: &Options, path: &str) -> Result<(Bucket, String)> {
    let (scheme, rest) = path.split_once("://").unwrap_or_default();
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
        return Err(Error::query(format!("'{path}' names no bucket")).hint("write s3://bucket/key").near(path));
    }
    // The library stops at whichever limit comes first, so the count must be out of reach.
    let backoff = BackoffConfig { max_backoff: LONGEST_WAIT, ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 1000, retry_timeout: RETRY_TIME };
    let builder = access::builder(options)?.with_bucket_name(name).with_http_connector(keys::Connector);
    let store = builder.with_allow_http(true).with_retry(retry).build();
    let store = store.map_err(|error| Error::io(format!("use {path}"), error).near(path))?;
    Ok((Bucket { url: format!("{scheme}://{name}/").into(), store }, key.strip_prefix('/').unwrap_or(key).into()))
}

/// Whether a request was sent and got no answer, so that it may or may not have been carried out.
fn is_unanswered(error: &object_store::Error) -> bool {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.filter_map(|cause| cause.downcast_ref::<HttpError>()).any(|cause| cause.kind() != HttpErrorKind::Connect)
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
            other @ object_store::Error::PermissionDenied { .. } => {
                io::Error::new(io::ErrorKind::PermissionDenied, other)
            }
            other if is_unanswered(&other) => io::Error::new(io::ErrorKind::TimedOut, other),
            other => io::Error::other(other),
        })
    }

    /// The objects in a folder, and in those inside it.
    pub fn list(&self, folder: &str) -> io::Result<Vec<Object>> {
        let folder = path(folder.strip_suffix('/').unwrap_or(folder))?;
        let object = |listed: object_store::ObjectMeta| Object {
            key: keys::listed(&listed.location),
            size: listed.size,
            tag: listed.e_tag,
        };
        self.ask(|store| store.list(Some(&folder)).map_ok(object).try_collect())
    }

    /// An object, if it is there.
    pub fn find(&self, key: &str) -> io::Result<Option<Object>> {
        let path = path(key)?;
        match self.ask(|store| async move { store.head(&path).await }) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(|found| Some(Object { key: key.into(), size: found.size, tag: found.e_tag })),
        }
    }

    /// Appends some bytes of an object, if it is still as it was.
    pub fn read(&self, object: &Object, range: Range<u64>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let end = range.end.min(object.size);
        bytes.reserve(end.saturating_sub(range.start) as usize);
        for start in (range.start..end).step_by(PART_BYTES as usize) {
            let (key, range) = (path(&object.key)?, start..end.min(start + PART_BYTES));
            let options =
                GetOptions { if_match: object.tag.clone(), range: Some(range.into()), ..GetOptions::default() };
            bytes.extend_from_slice(
                &self.ask(|store| async move { store.get_opts(&key, options).await?.bytes().await })?,
            );
        }
        Ok(())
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

    /// Makes an object, unless there is one. That one may be this very object, from a try whose answer was lost.
    pub fn create(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let (payload, began) = (PutPayload::from(bytes), Instant::now());
        // A first try that hangs may use up all the time, and is still repeated.
        let mut waits =
            backoff(LONGEST_WAIT).enumerate().take_while(|(tries, _)| *tries == 0 || began.elapsed() < RETRY_TIME);
        loop {
            let (path, payload) = (path(key)?, payload.clone());
            // The library does not repeat a conditional request that got no answer, or that conflicted with another.
            let failure =
                match self.ask(|store| async move { store.put_opts(&path, payload, PutMode::Create.into()).await }) {
                    Err(error) if error.kind() == io::ErrorKind::TimedOut => error,
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists && self.find(key)?.is_none() => {
                        io::Error::other("it keeps conflicting with another request")
                    }
                    outcome => return outcome.map(drop),
                };
            std::thread::sleep(waits.next().ok_or(failure)?.1);
        }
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
