//! A blocking client for objects on S3.

mod credentials;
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

/// Larger uploads and downloads are split into parts of this size. S3 takes 10,000 parts for one object.
const PART_BYTES: u64 = 16 << 20;
/// How long a failing request is retried.
const RETRY_TIME: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// A bucket, with its endpoint and credentials.
#[derive(Clone, Debug)]
pub struct Bucket {
    /// The bucket's URL, as `s3://name/`.
    pub url: Arc<str>,
    store: AmazonS3,
}

/// An object, as it was when it was listed.
#[derive(Debug)]
pub struct Object {
    pub key: String,
    pub size: u64,
    /// The ETag, which changes when the object is replaced.
    pub tag: Option<String>,
}

/// Splits a table's path into a bucket and a key.
pub fn open(options: &Options, path: &str) -> Result<(Bucket, String)> {
    let (scheme, rest) = path.split_once("://").unwrap_or_default();
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
        return Err(Error::query(format!("'{path}' names no bucket")).hint("write s3://bucket/key").near(path));
    }
    // The library stops at whichever limit comes first, so the count must be out of reach.
    let backoff = BackoffConfig { max_backoff: MAX_BACKOFF, ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 1000, retry_timeout: RETRY_TIME };
    let builder = credentials::builder(options)?.with_bucket_name(name).with_http_connector(keys::EscapingConnector);
    let store = builder.with_allow_http(true).with_retry(retry).build();
    let store = store.map_err(|error| Error::io(format!("use {path}"), error).near(path))?;
    Ok((Bucket { url: format!("{scheme}://{name}/").into(), store }, key.strip_prefix('/').unwrap_or(key).into()))
}

/// Returns true if a request was sent and got no answer, so that it may or may not have been carried out.
fn is_unanswered(error: &object_store::Error) -> bool {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.filter_map(|cause| cause.downcast_ref::<HttpError>()).any(|cause| cause.kind() != HttpErrorKind::Connect)
}

impl Bucket {
    /// Waits for a request, and turns its error into the nearest kind of I/O error.
    fn request<T: Send + 'static, F>(&self, request: impl FnOnce(AmazonS3) -> F) -> io::Result<T>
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

    /// Lists the objects in a folder and its subfolders.
    pub fn list(&self, folder: &str) -> io::Result<Vec<Object>> {
        let folder = path(folder.strip_suffix('/').unwrap_or(folder))?;
        let object = |listed: object_store::ObjectMeta| Object {
            key: keys::listed(&listed.location),
            size: listed.size,
            tag: listed.e_tag,
        };
        self.request(|store| store.list(Some(&folder)).map_ok(object).try_collect())
    }

    /// Returns the object with a key, if it exists.
    pub fn find(&self, key: &str) -> io::Result<Option<Object>> {
        let path = path(key)?;
        match self.request(|store| async move { store.head(&path).await }) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(|found| Some(Object { key: key.into(), size: found.size, tag: found.e_tag })),
        }
    }

    /// Appends a range of an object's bytes. Fails if the object has changed since it was listed.
    pub fn read(&self, object: &Object, range: Range<u64>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let end = range.end.min(object.size);
        bytes.reserve(end.saturating_sub(range.start) as usize);
        for start in (range.start..end).step_by(PART_BYTES as usize) {
            let key = path(&object.key)?;
            let range = start..end.min(start + PART_BYTES);
            let options =
                GetOptions { if_match: object.tag.clone(), range: Some(range.into()), ..GetOptions::default() };
            bytes.extend_from_slice(
                &self.request(|store| async move { store.get_opts(&key, options).await?.bytes().await })?,
            );
        }
        Ok(())
    }

    /// Uploads a file. The object appears whole or not at all.
    pub fn upload(&self, mut file: &std::fs::File, key: &str) -> io::Result<()> {
        let key = path(key)?;
        let mut next = || {
            let mut bytes = vec![];
            Read::by_ref(&mut file).take(PART_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        let mut bytes = next()?;
        if (bytes.len() as u64) < PART_BYTES {
            return self.request(|store| async move { store.put(&key, bytes.into()).await.map(drop) });
        }
        let upload = self.request(|store| async move { store.put_multipart(&key).await })?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, PART_BYTES as usize);
        while !bytes.is_empty() {
            upload = self.request(|_| async move {
                upload.put(bytes.into());
                upload.wait_for_capacity(2).await.map(|()| upload)
            })?;
            bytes = next()?;
        }
        self.request(|_| upload.finish()).map(drop)
    }

    /// Creates an object, and fails if the key exists. The existing object may be this very one, from an attempt whose
    /// answer was lost.
    pub fn create(&self, key: &str, bytes: Vec<u8>) -> io::Result<()> {
        let payload = PutPayload::from(bytes);
        let began = Instant::now();
        // A first attempt that hangs may use up all the time, and is still retried once.
        let mut waits =
            backoff(MAX_BACKOFF).enumerate().take_while(|(tries, _)| *tries == 0 || began.elapsed() < RETRY_TIME);
        loop {
            let path = path(key)?;
            let payload = payload.clone();
            // The library does not repeat a conditional request that got no answer, or that conflicted with another.
            let failure = match self
                .request(|store| async move { store.put_opts(&path, payload, PutMode::Create.into()).await })
            {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => error,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists && self.find(key)?.is_none() => {
                    io::Error::other("it keeps conflicting with another request")
                }
                outcome => return outcome.map(drop),
            };
            std::thread::sleep(waits.next().ok_or(failure)?.1);
        }
    }

    /// Copies an object to another key, and removes the original.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (path(from)?, path(to)?);
        self.request(|store| async move { store.rename(&from, &to).await })
    }

    /// Removes an object.
    pub fn remove(&self, key: &str) -> io::Result<()> {
        let key = path(key)?;
        self.request(|store| async move { store.delete(&key).await })
    }
}
