//! The interface through which a state folder is kept on an object store.

use std::fs::File;
use std::io;

/// The objects under one prefix of an object store. Each object appears whole or not at all.
pub trait Objects: Send + Sync {
    /// Returns the names of all the objects.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Returns the length of an object, or `None` if it does not exist.
    fn length(&self, name: &str) -> io::Result<Option<u64>>;
    /// Copies an object into `file`.
    fn download(&self, name: &str, file: &File) -> io::Result<()>;
    /// Returns true if the object exists and has exactly these bytes.
    fn has_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<bool>;
    /// Writes an object from the rest of `file`.
    fn upload(&self, name: &str, file: &File) -> io::Result<()>;
    /// Creates an object, or fails with [`io::ErrorKind::AlreadyExists`]. It may also fail so after a retry whose first
    /// attempt succeeded.
    fn create(&self, name: &str, bytes: Vec<u8>) -> io::Result<()>;
    /// Removes an object.
    fn remove(&self, name: &str) -> io::Result<()>;
}
