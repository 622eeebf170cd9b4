//! Lets the followers of a cluster write parts into the folder of the leader's sink.
//!
//! The leader stages an empty *marker* under a random name. A follower that finds the marker has the same folder, and
//! stages its own parts there. The leader's sink *adopts* them: it numbers them after its own, and commits them as its
//! own. A checkpoint therefore says nothing of processes, and any number of them can resume from it.
//!
//! A follower's hidden names start as the leader's do, so the leader clears those that no checkpoint has. They go on
//! with a random number, so a follower that is left over from an earlier run cannot touch the parts of this one.

use std::io;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema};
use serde::{Deserialize, Serialize};
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Result, wire};
use tailrace_plan::sink::{Handover, PartWriter, Secure};

use super::Existing;
use super::disk::unwritable;
use super::parts::PartsSink;
use super::staging::StagingDirectory;
use crate::api::{Moment, Offer, Options, Prepared, Sink, WriteMode, Writing, random_number};

/// What a follower needs to write parts. It includes the table's secrets.
#[derive(Serialize, Deserialize)]
struct Description {
    options: Options,
    #[serde(with = "wire")]
    fields: Fields,
    /// The id of the leader's sink.
    id: String,
    /// The hidden name of the marker.
    marker: String,
}

/// The parts of a [`Handover`], each as its hidden name and its partition folder.
type PartList = Vec<(String, String)>;

/// The sink of a folder, which commits the parts of followers together with its own.
pub struct SharedPartsSink {
    parts: PartsSink,
    description: Description,
    /// The hidden names of the parts that have been adopted since the last commit, and the steps that secure them.
    adopted: Vec<String>,
    unsecured: Vec<Secure>,
    /// True while followers may have staged parts that this sink has not heard of.
    is_shared: bool,
}

impl SharedPartsSink {
    pub fn open(path: &str, writing: Writing, existing: Existing) -> Result<SharedPartsSink> {
        let options = writing.options.clone();
        let fields = writing.schema.fields().clone();
        let id = writing.id();
        let parts = PartsSink::open(path, &writing, &id, existing)?;
        let marker = parts.staging.hidden(format!("marker-{:016x}", random_number()));
        let description = Description { options, fields, id, marker };
        Ok(SharedPartsSink { parts, description, adopted: vec![], unsecured: vec![], is_shared: false })
    }
}

impl Sink for SharedPartsSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.parts.write(batch)
    }

    fn is_due(&self) -> bool {
        self.parts.is_due()
    }

    fn can_pause(&self) -> bool {
        self.parts.can_pause()
    }

    fn offer(&mut self) -> Result<Option<Offer>> {
        // A follower finishes its parts at each commit, since a later run might have no such follower to go on.
        if self.parts.keeps_parts_open() {
            return Ok(None);
        }
        self.is_shared = true;
        let staging = self.parts.staging.clone();
        let marker = self.description.marker.clone();
        staging.touch(&marker).map_err(|error| unwritable(&staging.path, error))?;
        let withdraw = move || staging.remove(&marker).map_err(|error| unwritable(&staging.path, error));
        Ok(Some(Offer { description: wire::pack(&self.description)?, withdraw: Box::new(withdraw) }))
    }

    fn adopt(&mut self, handover: Handover) -> Result<()> {
        for (name, folder) in wire::unpack::<PartList>(&handover.parts)? {
            self.adopted.push(name.clone());
            self.parts.add_staged(name, folder);
        }
        self.unsecured.push(handover.secure);
        Ok(())
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        let Prepared { saved, secure, commit } = self.parts.prepare(moment)?;
        self.is_shared &= moment != Moment::End;
        let staging = self.parts.staging.clone();
        let adopted = std::mem::take(&mut self.adopted);
        let unsecured = std::mem::take(&mut self.unsecured);
        let secure_all = move || -> Result<()> {
            secure()?;
            unsecured.into_iter().try_for_each(|secure| secure())?;
            // A commit takes a part that it does not find to be visible already, which would lose these rows.
            let checked = adopted.iter().try_for_each(|name| require(&staging, name, "another node's part is missing"));
            checked.map_err(|error| unwritable(&staging.path, error))
        };
        Ok(Prepared { saved, secure: Box::new(secure_all), commit })
    }
}

impl Drop for SharedPartsSink {
    fn drop(&mut self) {
        if self.is_shared && !self.parts.is_kept {
            let _ = self.parts.staging.clear(&[]);
        }
    }
}

/// Fails with `problem` unless a file is staged under `name`.
fn require(staging: &StagingDirectory, name: &str, problem: &str) -> io::Result<()> {
    if staging.has(name)? { Ok(()) } else { Err(io::Error::other(problem)) }
}

/// A follower's parts, which it never commits itself.
struct FollowerParts(PartsSink);

/// Starts to write a follower's parts into the folder that the leader has described. Fails, and leaves nothing behind,
/// if this process finds another folder at that path, or may not write to it.
pub fn open_part_writer(description: &[u8], pool: &TaskPool) -> Result<Box<dyn PartWriter>> {
    let Description { options, fields, id, marker } = wire::unpack(description)?;
    let writing = Writing {
        options: &options,
        schema: Arc::new(Schema::new(fields)),
        mode: WriteMode::Append,
        is_unbounded: false,
        resumable: None,
        notify: Arc::new(|_: String| {}),
        pool: pool.clone(),
        interrupt: Arc::default(),
    };
    let path = options.required("path")?;
    let parts = PartsSink::new(path, &writing, &format!("{id}-{:016x}", random_number()), Existing::Append)?;
    let probe = parts.staging.hidden("probe");
    require(&parts.staging, &marker, "node 0 has another folder at that path")
        .and_then(|()| parts.staging.touch(&probe))
        .and_then(|()| parts.staging.remove(&probe))
        .map_err(|error| unwritable(path, error))?;
    Ok(Box::new(FollowerParts(parts)))
}

impl PartWriter for FollowerParts {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.0.write(batch)
    }

    fn hand_over(&mut self) -> Result<Handover> {
        let staging = self.0.staging.clone();
        let finished = self.0.finish_all().map_err(|error| unwritable(&staging.path, error))?;
        let list = PartList::from_iter(finished.iter().map(|part| (staging.name_of(part), part.folder.clone())));
        let numbers = Vec::from_iter(finished.iter().map(|part| part.number));
        let secure = move || staging.secure(&numbers).map_err(|error| unwritable(&staging.path, error));
        Ok(Handover { parts: wire::pack(&list)?, secure: Box::new(secure) })
    }
}
