//! One file. It is written in place if its rows must show as they come, and else under a hidden name.
//!
//! A checkpoint notes its length, and a later run cuts it back to that. Parquet and Arrow cannot be cut,
//! so a job that may be resumed spools their batches, and converts them at its end.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tailrace_plan::{Error, Result};

use super::encoder::{Encoder, Style};
use super::shelf::{append_to, cut_back, sync_folder};
use super::{Moment, Prepared, Saved, Sink, WriteMode, Writing, unwritable};
use crate::listing::folder_of;
use crate::s3::{self, Bucket};

#[derive(Serialize, Deserialize)]
struct State {
    bytes: u64,
    is_in_place: bool,
    is_finished: bool,
}

pub struct Single {
    path: PathBuf,
    style: Style,
    /// What is written to: the path itself, a hidden file or a spool.
    target: PathBuf,
    /// The hidden file that is to take the path, and the spool for that.
    hidden: [PathBuf; 2],
    remote: Option<(Bucket, String)>,
    encoder: Option<Encoder>,
    /// Whether what is hidden stays when this is dropped.
    is_kept: bool,
}

/// Gives a finished file its name, unless that has been done.
fn publish([hidden, spool]: &[PathBuf; 2], path: &Path) -> io::Result<()> {
    if hidden.exists() {
        fs::rename(hidden, path).and_then(|()| sync_folder(folder_of(path)))?;
    }
    if spool.exists() { fs::remove_file(spool) } else { Ok(()) }
}

impl Single {
    pub fn open(written: &str, writing: Writing) -> Result<Single> {
        let (path, style) = (PathBuf::from(written), Style::new(&writing, written, false, writing.schema.clone())?);
        let remote = writing.options.is_remote().then(|| s3::open(writing.options, written)).transpose()?;
        let is_kept = writing.resumable.is_some();
        if is_kept && writing.is_endless && !(style.is_text() && remote.is_none()) {
            return Err(Error::query(format!("{written} is whole only at its end, and the query has none"))
                .hint("with --state, end the path with / to write a part at each checkpoint"));
        }
        let folder = if remote.is_some() { std::env::temp_dir() } else { folder_of(&path).into() };
        let hidden = ["", "-spool"].map(|ending| folder.join(format!(".part-{}{ending}", writing.id())));
        let target = hidden[usize::from(is_kept && !style.is_text() && remote.is_none())].clone();
        let is_kept = is_kept && remote.is_none();
        let mut single = Single { path, style, target, hidden, remote, encoder: None, is_kept };
        match writing.saved()? {
            Some(state) => single.resume(state).map_err(|error| unwritable(written, error))?,
            None => single.begin(&writing).map_err(|error| unwritable(written, error))??,
        }
        Ok(single)
    }

    fn resume(&mut self, state: State) -> io::Result<()> {
        self.target = if state.is_in_place { self.path.clone() } else { self.target.clone() };
        match state.is_finished {
            true if self.remote.is_none() => publish(&self.hidden, &self.path),
            _ if self.target.metadata().is_ok_and(|own| !own.is_file()) => Ok(()),
            _ => cut_back(&self.target, if self.remote.is_some() { 0 } else { state.bytes }),
        }
    }

    fn begin(&mut self, writing: &Writing) -> io::Result<Result<()>> {
        let (existing, adds) = (fs::metadata(&self.path).ok(), writing.mode == WriteMode::Append);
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
        fs::create_dir_all(folder_of(&self.target))?;
        let is_live = writing.is_endless && self.style.is_text() && self.remote.is_none();
        if let Some(existing) = existing.as_ref().filter(|_| adds && is_there) {
            let (mut file, mut last) = (File::options().read(true).append(true).open(&self.path)?, [0]);
            file.read_exact_at(&mut last, existing.len() - 1)?;
            file.write_all(if last == *b"\n" || self.style.compression.is_some() { b"" } else { b"\n" })?;
        } else if is_live || existing.is_some_and(|file| !file.is_file()) {
            self.encoder = Some(Encoder::new(&self.style, File::create(&self.path)?)?);
        } else {
            return tempfile::tempfile_in(folder_of(&self.target)).map(|_| Ok(()));
        }
        self.target = self.path.clone();
        Ok(Ok(()))
    }

    fn encoder(&mut self) -> io::Result<&mut Encoder> {
        let encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None if self.target == self.hidden[1] => Encoder::spool(&self.style, append_to(&self.target)?)?,
            None => Encoder::new(&self.style, append_to(&self.target)?)?,
        };
        Ok(self.encoder.insert(encoder))
    }

    fn convert_spool(&self) -> io::Result<File> {
        let mut encoder = Encoder::new(&self.style, File::create(&self.hidden[0])?)?;
        let mut spool = BufReader::new(File::open(&self.hidden[1])?);
        while !spool.fill_buf()?.is_empty() {
            for batch in StreamReader::try_new(&mut spool, None).map_err(io::Error::other)? {
                encoder.write(&batch.map_err(io::Error::other)?)?;
            }
        }
        encoder.finish()
    }

    /// Ends what has been written, and gives the file if it has had any of it.
    fn pause(&mut self, is_end: bool) -> io::Result<Option<File>> {
        if is_end {
            self.encoder()?;
        }
        let is_plain = self.target.metadata().is_ok_and(|own| own.is_file());
        let file = self.encoder.take_if(|_| is_end || is_plain).map(Encoder::finish).transpose()?.filter(|_| is_plain);
        if is_end && self.target == self.hidden[1] { self.convert_spool().map(Some) } else { Ok(file) }
    }
}

impl Sink for Single {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let is_in_place = self.target == self.path;
        let written = self
            .encoder()
            .and_then(|own| own.write(batch).and_then(|()| if is_in_place { own.flush() } else { Ok(()) }));
        written.map_err(|error| unwritable(self.path.display(), error))
    }

    fn can_pause(&self) -> bool {
        self.remote.is_none()
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        let (is_finished, is_in_place) = (moment == Moment::End, self.target == self.path);
        let file = if is_finished || self.is_kept { self.pause(is_finished) } else { Ok(None) };
        let file = file.map_err(|error| unwritable(self.path.display(), error))?;
        let state = State { bytes: self.target.metadata().map_or(0, |own| own.len()), is_in_place, is_finished };
        let (path, hidden, remote, is_kept) =
            (self.path.clone(), self.hidden.clone(), self.remote.clone(), self.is_kept);
        let secure = move || {
            let secured = file.map_or(Ok(()), |file| match remote {
                // Doing this twice does no harm, so it needs no second phase.
                Some((bucket, key)) => File::open(&hidden[0]).and_then(|file| bucket.upload(&file, &key)),
                None if is_in_place && !is_kept => Ok(()),
                None => file.sync_data().and_then(|()| sync_folder(folder_of(&path))),
            });
            secured.map_err(|error| unwritable(path.display(), error))
        };
        let (path, hidden, publishes) = (self.path.clone(), self.hidden.clone(), is_finished && self.remote.is_none());
        let commit = move || match publishes {
            true => publish(&hidden, &path).map_err(|error| unwritable(path.display(), error)),
            false => Ok(()),
        };
        Ok(Prepared {
            saved: Saved { value: json!(state), rows: vec![] },
            secure: Box::new(secure),
            commit: Box::new(commit),
        })
    }
}

impl Drop for Single {
    fn drop(&mut self) {
        self.hidden.iter().filter(|_| !self.is_kept).for_each(|hidden| _ = fs::remove_file(hidden));
    }
}
