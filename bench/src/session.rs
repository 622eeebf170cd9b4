//! An engine that the suite drives through the public API, with a line of JSON for each request and reply.
//!
//! `{"register": name, "path": file}` makes an Arrow file's batches a table. `{"sql": [texts]}` runs each
//! text to its last row, and with a `"path"` writes the last result there. The reply is the seconds
//! that each text took, or the message of an error.

use std::path::Path;
use std::time::Instant;

use serde_json::{Value, json};
use tailrace::Engine;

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
    let (mut seconds, mut last) = (vec![], None);
    for sql in request["sql"].as_array().ok_or("a request needs a table to register, or SQL")? {
        let sql = sql.as_str().ok_or("SQL must be text")?;
        let began = Instant::now();
        let rows = engine.sql(sql)?;
        let result = (rows.schema(), rows.collect::<tailrace::Result<Vec<_>>>()?);
        seconds.push(began.elapsed().as_secs_f64());
        last = Some(result);
    }
    if let Some((path, (schema, batches))) = path.zip(last) {
        files::write(path, &schema, &batches)?;
    }
    Ok(seconds)
}
