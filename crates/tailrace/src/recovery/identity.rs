//! Tells the scripts that share a state folder apart.
//!
//! A script in a file is known by where that is. One that is given as text, with `-c` or on standard input, is known by
//! the names that it creates, or if it creates none by its words.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_plan::source::Notify;
use tailrace_storage::Edit;

use super::StateFolder;
use super::location::Location;

const PREFIX: &str = "script/";
const PROGRAM: &str = "program";
const TEXT: &str = "text-";

#[derive(PartialEq, Serialize, Deserialize)]
enum ScriptRecord {
    /// A script in a file. `words` is a hash of its statements, by which it is recognised after it has been renamed.
    File {
        #[serde(rename = "site")]
        location: Location,
        words: u64,
    },
    Text {
        creates: BTreeSet<String>,
    },
}

pub struct Identity {
    /// The key that the script's definitions, jobs and finished statements are stored under.
    pub key: String,
    record: ScriptRecord,
    /// Whether the folder has no record of the script yet.
    pub is_new: bool,
    /// Whether the script is a file that was somewhere else before.
    pub has_moved: bool,
}

/// How a script relates to the script that stored an entry or a job.
#[derive(Clone, Copy, PartialEq)]
pub enum Relationship {
    /// Both are the same file.
    Same,
    /// Both are text, or both are programs. Nothing but their statements says whether one is an edit of the other.
    Unnamed,
    /// A client stored the entry or job, or a release that kept no record of scripts did.
    Unknown,
    Other,
}

impl Identity {
    pub fn of_program() -> Identity {
        let record = ScriptRecord::Text { creates: BTreeSet::new() };
        Identity { key: PROGRAM.into(), record, is_new: false, has_moved: false }
    }

    pub fn of_file(state: &StateFolder, path: &Path, words: u64, notify: &Notify) -> Result<Identity> {
        let location = Location::new(path, state.store.path());
        let records = state.store.list::<ScriptRecord>(PREFIX)?;
        let find = |fits: &dyn Fn(&Location, u64) -> bool| {
            records.iter().find_map(|(key, record)| match record {
                ScriptRecord::File { location, words } if fits(location, *words) => Some((key, location)),
                _ => None,
            })
        };
        let is_namesake = |other: &Location| other.has_name_of(&location.path);
        let found = find(&|other, _| other.path == location.path)
            .or_else(|| find(&|other, _| other.is_same(&location)))
            .or_else(|| find(&|other, other_words| other.is_gone() && (other_words == words || is_namesake(other))));
        if let Some((_, namesake)) = find(&|other, _| found.is_none() && is_namesake(other)) {
            notify(format!(
                "{} starts afresh: the state folder knows {} as another script. A script that has moved carries on only if its old file is gone",
                location.path, namesake.path
            ));
        }
        Ok(Identity {
            key: found.map_or_else(|| format!("file-{}", records.len() + 1), |(key, _)| key.clone()),
            is_new: found.is_none(),
            has_moved: found.is_some_and(|(_, earlier)| *earlier != location),
            record: ScriptRecord::File { location, words },
        })
    }

    pub fn of_text(state: &StateFolder, creates: BTreeSet<String>, words: u64) -> Result<Identity> {
        let records = state.store.list::<ScriptRecord>(PREFIX)?;
        let by_words = format!("{TEXT}{words:016x}");
        let shared = |(key, record): &(String, ScriptRecord)| match record {
            _ if *key == by_words => usize::MAX,
            ScriptRecord::Text { creates: earlier } => earlier.intersection(&creates).count(),
            ScriptRecord::File { .. } => 0,
        };
        let found = records.iter().filter(|record| shared(record) > 0).max_by_key(|record| shared(record));
        let key = found.map_or_else(|| by_words.clone(), |(key, _)| key.clone());
        Ok(Identity { key, record: ScriptRecord::Text { creates }, is_new: found.is_none(), has_moved: false })
    }

    /// Returns true for text that creates nothing. It runs anew each time that it is given, once it has run to its end.
    pub fn is_command(&self) -> bool {
        matches!(&self.record, ScriptRecord::Text { creates } if creates.is_empty())
    }

    /// Returns the edit that stores the script's record.
    pub fn edit(&self) -> Result<Edit> {
        Edit::put(&format!("{PREFIX}{}", self.key), &self.record, vec![])
    }

    pub fn relationship(&self, key: Option<&str>) -> Relationship {
        match key {
            None => Relationship::Unknown,
            Some(key) if [key, &self.key].iter().all(|key| key.starts_with(TEXT)) => Relationship::Unnamed,
            Some(key) if key != self.key => Relationship::Other,
            Some(PROGRAM) => Relationship::Unnamed,
            Some(_) => Relationship::Same,
        }
    }

    /// Returns true if the first release would have called it so. That knew a script by its path as it was typed.
    pub fn was_called(&self, name: &str) -> bool {
        match &self.record {
            ScriptRecord::File { location, .. } => location.has_name_of(name),
            ScriptRecord::Text { .. } => is_text(name),
        }
    }
}

/// Returns true for the first release's names for scripts that were no files.
pub fn is_text(name: &str) -> bool {
    ["-c", "stdin"].contains(&name)
}
