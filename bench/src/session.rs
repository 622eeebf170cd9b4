//! An engine that the suite drives through the public API, with a line of JSON for each request and reply.
//!
//! `{"register": name, "path": file}` makes an Arrow file's batches a table. `{"sql": [texts]}` runs each
//! text to its last row and until all views have its writes, and with a `"path"` writes the last result there. The reply is the seconds
//! that each text took, or the message of an error. With `"follow": query` and `"rows": count`, the reply is the
//! seconds of all the texts, and until that query has given so many rows, less those that it has taken back.

use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tailrace::Engine;
use tailrace::arrow::array::{AsArray, StringArray};

use crate::{Result, files};

pub fn run(threads: usize) -> Result<()> {
    let engine = Engine::with_threads(threads)?;
    for line in std::io::stdin().lines() {
        match answer(&engine, &serde_json::from_str(&line?)?) {
            Ok(seconds) => println!("{}", json!({"seconds": seconds})),
            Err(error) => println!("{}", json!({"error": error.to_string()})),
        }
    }
    Ok(())
}

fn answer(engine: &Engine, request: &Value) -> Result<Vec<f64>> {
    let path = request["path"].as_str().map(Path::new);
    if let Some((name, path)) = request["register"].as_str().zip(path) {
        let (schema, batches) = files::read(path)?;
        engine.register(name, schema, batches)?;
        return Ok(vec![]);
    }
    let texts = request["sql"].as_array().ok_or("a request needs a table to register, or SQL")?;
    let texts = texts.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or("SQL must be text")?;
    if let Some((query, rows)) = request["follow"].as_str().zip(request["rows"].as_i64()) {
        return Ok(vec![follow(engine, query, &texts, rows)?]);
    }
    let mut seconds = vec![];
    let mut last = None;
    for sql in texts {
        let began = Instant::now();
        let rows = engine.sql(sql)?;
        let result = (rows.schema(), rows.collect::<tailrace::Result<Vec<_>>>()?);
        engine.wait_for_views();
        seconds.push(began.elapsed().as_secs_f64());
        last = Some(result);
    }
    if let Some((path, (schema, batches))) = path.zip(last) {
        files::write(path, &schema, &batches)?;
    }
    Ok(seconds)
}

fn follow(engine: &Engine, query: &str, texts: &[&str], wanted: i64) -> Result<f64> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let mut rows = engine.sql(query)?;
    let count = AtomicI64::new(0);
    let updates = rows.updates();
    let began = Instant::now();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            rows.try_for_each(|batch| {
                let batch = batch?;
                let gone = |ops: &StringArray| ops.iter().filter(|op| *op != Some("+")).count();
                let gone = if updates { gone(batch.column(0).as_string()) } else { 0 };
                count.fetch_add(batch.num_rows() as i64 - 2 * gone as i64, Relaxed);
                tailrace::Result::Ok(())
            })
        });
        let pushed = texts.iter().try_for_each(|sql| engine.sql(sql).map(drop));
        while count.load(Relaxed) < wanted && began.elapsed() < PATIENCE && !reader.is_finished() {
            std::thread::sleep(Duration::from_micros(100));
        }
        let seconds = began.elapsed().as_secs_f64();
        let got = count.load(Relaxed);
        engine.interrupt();
        reader.join().map_err(|_| "the reader panicked")?.and(pushed)?;
        if got < wanted { Err(format!("it has {got} rows, and should have {wanted}").into()) } else { Ok(seconds) }
    })
}
