//! Where a script or a working directory is, in a form that still fits when it is moved together with the state folder.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// The absolute path. Links are not followed, since a deployment may point them at each new release.
    pub path: String,
    /// The path relative to the state folder.
    from_folder: String,
}

fn absolute(path: &Path) -> PathBuf {
    let mut absolute = PathBuf::new();
    for component in std::path::absolute(path).unwrap_or_else(|_| path.into()).components() {
        match component {
            Component::ParentDir => _ = absolute.pop(),
            other => absolute.push(other),
        }
    }
    absolute
}

impl Location {
    pub fn new(path: &Path, state_folder: &Path) -> Location {
        let path = absolute(path);
        // A folder on S3 does not move with anything.
        let folder = if state_folder.is_dir() { absolute(state_folder) } else { "/".into() };
        let shared = path.components().zip(folder.components()).take_while(|(a, b)| a == b).count();
        let up = folder.components().skip(shared).map(|_| Component::ParentDir);
        let from_folder = PathBuf::from_iter(up.chain(path.components().skip(shared)));
        Location { path: path.display().to_string(), from_folder: from_folder.display().to_string() }
    }

    /// Returns true if both are one place, or if one is a copy that came with a copy of the state folder.
    pub fn is_same(&self, other: &Location) -> bool {
        let real = |location: &Location| Path::new(&location.path).canonicalize().ok();
        self.path == other.path
            || self.from_folder == other.from_folder
            || real(self).is_some_and(|path| Some(path) == real(other))
    }

    pub fn is_gone(&self) -> bool {
        !Path::new(&self.path).exists()
    }

    pub fn has_name_of(&self, other: &str) -> bool {
        Path::new(&self.path).file_name() == Path::new(other).file_name()
    }
}
