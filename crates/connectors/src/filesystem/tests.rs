//! Checks the statistics of tables of files against the rows that were written.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use tailrace_common::zone::Zone;
use tailrace_plan::source::Statistics;

use super::source::connect;
use crate::api::{Declaration, Options};
use crate::formats::write::print::{Format, Printer};

const FILE_ROWS: i64 = 20_000;

/// Writes a file in which `id` counts on from `first`, `kind` has 7 values, and a quarter of `maybe` is NULL.
fn write(path: &Path, first: i64) {
    let ids = first..first + FILE_ROWS;
    let columns: [(&str, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
        ("kind", Arc::new(StringArray::from_iter_values(ids.clone().map(|id| format!("kind {}", id % 7))))),
        ("maybe", Arc::new(Int64Array::from_iter(ids.map(|id| (id % 4 > 0).then_some(1))))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = File::create(path).unwrap();
    match path.extension().unwrap().to_str().unwrap() {
        "parquet" => {
            let mut writer = parquet::arrow::ArrowWriter::try_new(file, batch.schema(), None).unwrap();
            writer.write(&batch).and_then(|()| writer.close()).unwrap();
        }
        "arrow" => {
            let mut writer = arrow::ipc::writer::FileWriter::try_new(file, &batch.schema()).unwrap();
            writer.write(&batch).and_then(|()| writer.finish()).unwrap();
        }
        text => {
            let mut printer =
                Printer::new(if text == "csv" { Format::Csv } else { Format::Json }, batch.schema(), file);
            printer.write(&batch).and_then(|()| printer.finish()).unwrap();
        }
    }
}

fn statistics(path: &Path) -> Arc<Statistics> {
    let declaration = Declaration {
        fields: None,
        options: Options::path(path.to_str().unwrap()),
        zone: Zone::UTC,
        interrupt: Arc::default(),
        notify: Arc::new(drop),
        allows: Arc::new(|_| true),
    };
    let (_, source) = connect(declaration, None).unwrap();
    source.statistics().unwrap()
}

#[test]
fn statistics_are_near_the_truth() {
    const FIRST_ID: i64 = 1_000_000;
    for (format, files) in
        ["parquet", "arrow", "csv", "json"].into_iter().flat_map(|format| [(format, 1), (format, 10)])
    {
        let folder = tempfile::tempdir().unwrap();
        for file in 0..files {
            write(&folder.path().join(format!("part={file}/rows.{format}")), FIRST_ID + file * FILE_ROWS);
        }
        let found = statistics(folder.path());
        let rows = files * FILE_ROWS;
        let is_near = |estimate: u64, truth: i64| estimate.abs_diff(truth as u64) <= truth as u64 / 10;
        let [id, kind, maybe, part] = &found.columns[..] else { panic!("{found:?}") };
        assert!(is_near(found.rows, rows), "{format}: {found:?}");
        assert_eq!(found.is_exact, files == 1 && matches!(format, "parquet" | "arrow"), "{format}");
        assert_eq!((&id.min, &id.max), (&Some(FIRST_ID.into()), &Some((FIRST_ID + rows - 1).into())), "{format}");
        assert!(format == "parquet" || is_near(id.distinct_count.unwrap(), rows), "{format}: {id:?}");
        assert_eq!(kind.distinct_count, Some(7), "{format}");
        assert!(is_near(maybe.null_count.unwrap(), rows / 4), "{format}: {maybe:?}");
        assert_eq!(part.distinct_count, Some(files as u64), "{format}");
    }
}
