//! The sink that writes one file. The file is written in place if its rows must show as they come, and under a hidden
//! name otherwise.
//!
//! A checkpoint notes the file's length, and a later run cuts the file back to that. Parquet and Arrow cannot be cut,
//! so a job that may be resumed spools their batches, and converts them at its end.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tailrace_common::{Error, Result};
use tailrace_storage::sync_folder;

use super::disk::{append_to, create_folders, create_private, cut_back, follow_links, replace, unwritable};
use super::{check_style, spool};
use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::formats::write::encoder::{Encoder, Style};
use crate::io::listing::folder_of;
use crate::s3::{self, Bucket};

#[derive(Serialize, Deserialize)]
struct FileCheckpoint {
    bytes: u64,
    is_in_place: bool,
    is_finished: bool,
    /// True if the job stopped at this checkpoint, and so wrote nothing after it.
    #[serde(default)]
    is_stopped: bool,
}

impl FileCheckpoint {
    /// Returns true if a file has got rows from some other run since the job stopped. No restart may cut those off.
    fn is_outgrown(&self, path: &Path) -> bool {
        self.is_stopped
            && self.is_in_place
            && path.metadata().is_ok_and(|file| file.is_file() && file.len() > self.bytes)
    }
}

pub struct SingleFileSink {
    path: PathBuf,
    /// Where the path's links lead, unless that is to an open descriptor.
    real: Option<PathBuf>,
    style: Style,
    /// The file that is written: the path itself, a hidden file or a spool.
    target: PathBuf,
    /// The hidden file that is to take the path, and the spool for that.
    hidden: [PathBuf; 2],
    remote: Option<(Bucket, String)>,
    encoder: Option<Encoder>,
    /// The length at which the file last ended with a whole row, if it is a regular file that is written in place.
    whole_bytes: Option<u64>,
    /// True if the hidden files stay when the sink is dropped.
    is_kept: bool,
}

/// Gives a finished file its name, unless that has been done.
fn publish([hidden, spool]: &[PathBuf; 2], path: &Path) -> io::Result<()> {
    if hidden.exists() {
        replace(hidden, path)?;
    }
    if spool.exists() { fs::remove_file(spool) } else { Ok(()) }
}

impl SingleFileSink {
    pub fn open(written: &str, writing: Writing, adds: bool) -> Result<SingleFileSink> {
        let path = PathBuf::from(written);
        let style = Style::new(&writing, written, false, writing.schema.clone())?;
        check_style(&writing, &style)?;
        let remote = writing.options.is_remote().then(|| s3::open(writing.options, written)).transpose()?;
        let is_kept = writing.resumable.is_some();
        if is_kept && writing.is_unbounded && !(style.is_text() && remote.is_none()) {
            return Err(Error::query(format!("{written} is whole only at its end, and the query has none"))
                .hint("with --state, end the path with / to write a part at each checkpoint"));
        }
        let real = follow_links(&path).map_err(|error| unwritable(written, error))?;
        let hidden_in =
            |folder: &Path| ["", "-spool"].map(|ending| folder.join(format!(".part-{}{ending}", writing.id())));
        let hidden = match (hidden_in(folder_of(&path)), &real) {
            _ if remote.is_some() => hidden_in(&std::env::temp_dir()),
            // A checkpoint may have been taken with its hidden files beside the link.
            (beside, Some(real)) if !beside.iter().any(|file| file.exists()) => hidden_in(folder_of(real)),
            (beside, _) => beside,
        };
        let target = hidden[usize::from(is_kept && !style.is_text() && remote.is_none())].clone();
        let is_kept = is_kept && remote.is_none();
        let mut single =
            SingleFileSink { path, real, style, target, hidden, remote, encoder: None, whole_bytes: None, is_kept };
        match writing.saved::<FileCheckpoint>()? {
            Some(state) if state.is_outgrown(&single.path) && !single.is_device() => {
                writing.allow_repeats(written)?;
                single.begin(&writing, true).map_err(|error| unwritable(written, error))??
            }
            Some(state) => single.resume(state).map_err(|error| unwritable(written, error))?,
            None => single.begin(&writing, adds).map_err(|error| unwritable(written, error))??,
        }
        Ok(single)
    }

    fn resume(&mut self, state: FileCheckpoint) -> io::Result<()> {
        self.target = if state.is_in_place { self.path.clone() } else { self.target.clone() };
        match state.is_finished {
            true if self.remote.is_none() => publish(&self.hidden, self.real.as_ref().unwrap_or(&self.path)),
            _ if self.is_device() => Ok(()),
            _ => cut_back(&self.target, if self.remote.is_some() { 0 } else { state.bytes }),
        }
    }

    /// Returns true if the path is not a regular file, but a pipe, a terminal or an open descriptor.
    fn is_device(&self) -> bool {
        self.real.is_none() || self.path.metadata().is_ok_and(|metadata| !metadata.is_file())
    }

    fn begin(&mut self, writing: &Writing, adds: bool) -> io::Result<Result<()>> {
        let existing = fs::metadata(&self.path).ok().filter(|_| !self.is_device());
        let is_there = match &self.remote {
            Some((bucket, key)) => adds && bucket.find(key)?.is_some(),
            None => existing.as_ref().is_some_and(|file| file.len() > 0),
        };
        if adds && is_there && !(self.remote.is_none() && self.style.continues(&self.path)?) {
            let message =
                format!("{} is already there, in a format or layout that cannot be added to", self.path.display());
            let hint = "end the path with / to write a new part each time, or use COPY to replace the file";
            return Ok(Err(Error::query(message).hint(hint)));
        }
        create_folders(folder_of(&self.target))?;
        let is_live = writing.is_unbounded && self.style.is_text() && self.remote.is_none();
        if let Some(existing) = existing.as_ref().filter(|_| adds && is_there) {
            let mut file = File::options().read(true).append(true).open(&self.path)?;
            let mut last = [0];
            file.read_exact_at(&mut last, existing.len() - 1)?;
            file.write_all(if last == *b"\n" || self.style.compression.is_some() { b"" } else { b"\n" })?;
        } else if is_live || self.is_device() {
            if !self.is_device() {
                File::create(&self.path)?;
            }
            self.target = self.path.clone();
            self.encoder()?;
        } else {
            return tempfile::tempfile_in(folder_of(&self.target)).map(|_| Ok(()));
        }
        self.target = self.path.clone();
        Ok(Ok(()))
    }

    fn encoder(&mut self) -> io::Result<&mut Encoder> {
        if let Some(encoder) = self.encoder.take() {
            return Ok(self.encoder.insert(encoder));
        }
        let is_in_place = self.target == self.path;
        if !is_in_place {
            self.hide(&self.target)?;
        }
        let file = append_to(&self.target)?;
        self.whole_bytes = (is_in_place && !self.is_device()).then_some(file.metadata()?.len());
        let encoder = if self.target == self.hidden[1] {
            Encoder::spool(&self.style, file)
        } else {
            Encoder::new(&self.style, file)
        };
        Ok(self.encoder.insert(encoder?))
    }

    /// Keeps other users out of a hidden file, unless it is to be a new file with the usual mode.
    fn hide(&self, file: &Path) -> io::Result<()> {
        if self.remote.is_some() || self.path.exists() { create_private(file) } else { Ok(()) }
    }

    fn add(&mut self, batch: &RecordBatch) -> io::Result<()> {
        self.encoder()?;
        if self.whole_bytes.is_some() {
            self.whole_bytes = Some(self.path.metadata().map_or(u64::MAX, |metadata| metadata.len()));
        }
        let shows_rows = self.target == self.path && self.style.is_text();
        let encoder = self.encoder()?;
        encoder.write(batch)?;
        if shows_rows { encoder.flush() } else { Ok(()) }
    }

    /// Takes away the half of a row that a failed write may have left in a file that others read.
    fn failure(&mut self, cause: io::Error) -> Error {
        // An encoder writes what it holds when it is dropped, so it is dropped before the file is cut.
        self.encoder = None;
        if let Some(bytes) = self.whole_bytes.take() {
            let _ = cut_back(&self.path, bytes);
        }
        unwritable(self.path.display(), cause)
    }

    /// Finishes the encoder, and returns the file if anything has been written to it.
    fn pause(&mut self, is_end: bool) -> io::Result<Option<File>> {
        if is_end {
            self.encoder()?;
        }
        let is_device = self.is_device();
        let file = self.encoder.take_if(|_| is_end || !is_device).map(Encoder::finish).transpose()?;
        self.whole_bytes = None;
        if is_end && self.target == self.hidden[1] {
            self.hide(&self.hidden[0])?;
            return spool::convert(&self.hidden[1], &self.hidden[0], &self.style).map(Some);
        }
        Ok(file.filter(|_| !is_device))
    }
}

impl Sink for SingleFileSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.add(batch).map_err(|error| self.failure(error))
    }

    fn can_pause(&self) -> bool {
        self.remote.is_none()
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        let is_finished = moment == Moment::End;
        let is_in_place = self.target == self.path;
        let pauses = is_finished || self.is_kept || (is_in_place && self.style.compression.is_some());
        let file = if pauses { self.pause(is_finished).map_err(|error| self.failure(error))? } else { None };
        let bytes = self.target.metadata().map_or(0, |file| file.len());
        let state = FileCheckpoint { bytes, is_in_place, is_finished, is_stopped: moment == Moment::Stop };
        let real = self.real.clone().unwrap_or_else(|| self.path.clone());
        let path = self.path.clone();
        let hidden = self.hidden.clone();
        let remote = self.remote.clone();
        let folder = folder_of(if is_in_place { &real } else { &self.target }).to_owned();
        let secure = move || {
            let secured = file.map_or(Ok(()), |file| match remote {
                // Uploading twice does no harm, so an upload needs no second phase.
                Some((bucket, key)) => File::open(&hidden[0]).and_then(|file| bucket.upload(&file, &key)),
                None => file.sync_data().and_then(|()| sync_folder(&folder)),
            });
            secured.map_err(|error| unwritable(path.display(), error))
        };
        let path = self.path.clone();
        let hidden = self.hidden.clone();
        let publishes = is_finished && self.remote.is_none();
        let commit = move || match publishes {
            true => publish(&hidden, &real).map_err(|error| unwritable(path.display(), error)),
            false => Ok(()),
        };
        Ok(Prepared {
            saved: Saved { value: json!(state), rows: vec![] },
            secure: Box::new(secure),
            commit: Box::new(commit),
        })
    }
}

impl Drop for SingleFileSink {
    fn drop(&mut self) {
        self.hidden.iter().filter(|_| !self.is_kept).for_each(|hidden| _ = fs::remove_file(hidden));
    }
}
