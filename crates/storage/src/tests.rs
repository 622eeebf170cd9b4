//! Seeded commits against a plain model, across restarts, compactions, torn tails and damage.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use rand::prelude::*;
use tailrace_common::{Result, types};

use crate::contents::FrameHead;
use crate::{Edit, Store, frame};

#[derive(Clone, Debug, Default, PartialEq)]
struct Model {
    values: BTreeMap<String, u64>,
    multiset: BTreeMap<i64, i64>,
    /// The numbers of the sequence's rows that are not trimmed. Each row holds its own number.
    sequence: std::ops::Range<i64>,
}

fn batch(columns: &[Vec<i64>]) -> RecordBatch {
    let arrays = columns.iter().map(|values| Arc::new(Int64Array::from(values.clone())) as _);
    types::batch(arrays.collect(), columns[0].len()).unwrap()
}

fn column(batch: &RecordBatch, index: usize) -> Vec<i64> {
    batch.column(index).as_primitive::<Int64Type>().values().to_vec()
}

impl Model {
    fn edit(&mut self, random: &mut StdRng) -> Edit {
        let (key, row) = (format!("key/{}", random.random_range(0..4)), random.random_range(0..6));
        match random.random_range(0..20) {
            0..3 => {
                Edit::put(&key, self.values.entry(key.clone()).and_modify(|n| *n += 1).or_default(), vec![]).unwrap()
            }
            3 => Edit::remove(&self.values.remove_entry(&key).map_or(key, |(key, _)| key)),
            4..14 => {
                let count = random.random_range(-self.multiset.get(&row).unwrap_or(&0)..4);
                *self.multiset.entry(row).or_default() += count;
                self.multiset.retain(|_, count| *count != 0);
                Edit::change("multiset", batch(&[vec![row], vec![count]]))
            }
            14..17 => {
                let first = self.sequence.end;
                self.sequence.end += row + 1;
                Edit::append("sequence", first as u64, batch(&[Vec::from_iter(first..self.sequence.end)]))
            }
            17..19 => {
                self.sequence.start = random.random_range(self.sequence.start..=self.sequence.end);
                Edit::trim("sequence", self.sequence.start as u64)
            }
            _ => {
                self.multiset.clear();
                Edit::clear("multiset")
            }
        }
    }

    /// Returns true if a store that has just been opened matches the model. Its sequence may still have trimmed rows.
    fn is_in(&self, store: &Store) -> bool {
        let mut multiset = BTreeMap::new();
        for batch in store.take("multiset").batches {
            std::iter::zip(column(&batch, 0), column(&batch, 1))
                .for_each(|(row, n)| *multiset.entry(row).or_default() += n);
        }
        multiset.retain(|_, count| *count != 0);
        let (values, rows) = (store.list("").unwrap().into_iter().collect(), store.take("sequence"));
        let kept = rows.batches.iter().flat_map(|batch| column(batch, 0));
        let has_sequence = rows.first as i64 <= self.sequence.start && kept.eq(rows.first as i64..self.sequence.end);
        has_sequence && *self == Model { values, multiset, ..self.clone() }
    }
}

fn open(path: &Path) -> Result<Store> {
    Store::open(path, Arc::new(|_| {}))
}

/// Makes random commits, and returns the model after each.
fn fill(store: &Store, mut model: Model, commits: usize, random: &mut StdRng) -> Vec<Model> {
    let commit = |_| {
        store.commit((0..random.random_range(1..4)).map(|_| model.edit(random)).collect()).unwrap();
        model.clone()
    };
    (0..commits).map(commit).collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    path.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("lock")).collect()
}

#[test]
fn commits_survive_restarts_and_compaction() {
    let (folder, mut random, mut model) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1), Model::default());
    for _ in 0..25 {
        let mut store = open(folder.path()).unwrap();
        assert!(model.is_in(&store));
        store.least_compacted_bytes = 4000;
        model = fill(&store, model, 30, &mut random).pop().unwrap();
    }
    assert!(files(folder.path()).iter().any(|path| path.to_string_lossy().contains("base-")));
    assert!(!folder.path().join("log-000001").exists());
}

#[test]
fn a_log_cut_anywhere_is_some_whole_commits_and_takes_more() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(2));
    let mut models = fill(&open(folder.path()).unwrap(), Model::default(), 12, &mut random);
    models.insert(0, Model::default());
    let log = folder.path().join("log-000001");
    let (whole, mut reached) = (std::fs::read(&log).unwrap(), 0);
    for length in (12..whole.len()).step_by(97).chain([whole.len()]) {
        let junk = Vec::from_iter((0..random.random_range(0..40)).map(|_| random.random::<u8>()));
        std::fs::write(&log, [&whole[..length], &junk].concat()).unwrap();
        reached += models[reached..].iter().position(|model| model.is_in(&open(folder.path()).unwrap())).unwrap();
        open(folder.path()).unwrap().commit(vec![Edit::put("later", &1, vec![]).unwrap()]).unwrap();
        assert_eq!(open(folder.path()).unwrap().get("later").unwrap(), Some(1));
    }
    assert_eq!(models[reached], models[12]);
}

#[test]
fn a_changed_byte_is_an_error_or_loses_nothing() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(3));
    let mut store = open(folder.path()).unwrap();
    store.least_compacted_bytes = 8000;
    let model = fill(&store, Model::default(), 60, &mut random).pop().unwrap();
    drop(store);
    let mut refused = 0;
    for _ in 0..600 {
        let path = files(folder.path()).choose(&mut random).unwrap().clone();
        let (whole, mut changed) = (std::fs::read(&path).unwrap(), std::fs::read(&path).unwrap());
        *changed.choose_mut(&mut random).unwrap() ^= random.random_range(1..=255);
        std::fs::write(&path, changed).unwrap();
        match open(folder.path()) {
            Ok(store) => assert!(model.is_in(&store)),
            Err(error) => refused += usize::from(error.message().contains(&*path.to_string_lossy())),
        }
        std::fs::write(&path, whole).unwrap();
    }
    assert!(refused > 200);
}

/// The frame's checksums are recomputed, so that the damage reaches the JSON and Arrow readers.
#[test]
fn a_mangled_frame_never_panics() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(4));
    let (mut model, mut refused) = (Model::default(), 0);
    for _ in 0..3000 {
        let (Edit(head, batch), mut bytes) = (model.edit(&mut random), vec![]);
        frame::put(&head, batch.as_ref(), &mut bytes).unwrap();
        *bytes[frame::HEADER_BYTES..].choose_mut(&mut random).unwrap() = random.random();
        let sum = crc32fast::hash(&bytes[frame::HEADER_BYTES..]);
        bytes[12..16].copy_from_slice(&sum.to_le_bytes());
        let sum = crc32fast::hash(&bytes[..16]);
        bytes[16..20].copy_from_slice(&sum.to_le_bytes());
        frame::put(&FrameHead::Commit, None, &mut bytes).unwrap();
        std::fs::write(folder.path().join("log-000001"), [frame::preamble(), bytes].concat()).unwrap();
        refused += usize::from(open(folder.path()).is_err());
    }
    assert!(refused > 500);
}

#[test]
fn a_segment_lasts_while_a_value_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path()).unwrap();
    let write = || {
        let mut segment = store.segments.write(store.number_segments(1).unwrap()).unwrap();
        segment.push(&"head", &batch(&[vec![7, 8]])).unwrap();
        segment.finish().unwrap().0
    };
    let (first, second) = (write(), write());
    store.commit(vec![Edit::put("key", &1, vec![first, second]).unwrap()]).unwrap();
    store.commit(vec![Edit::put("key", &2, vec![second]).unwrap()]).unwrap();
    assert!(store.segments.read(first).is_err());
    let mut segment = store.segments.read(second).unwrap();
    assert_eq!(segment.read().unwrap(), Some((String::from("head"), batch(&[vec![7, 8]]))));
    assert_eq!(segment.read::<String>().unwrap(), None);
}

#[test]
fn a_folder_is_made_with_those_above_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("above/state");
    open(&path).unwrap().commit(vec![Edit::put("key", &1, vec![]).unwrap()]).unwrap();
    assert_eq!(open(&path).unwrap().get("key").unwrap(), Some(1));
}
