//! Times Nexmark's queries in dbsp, over events that are in memory.
//!
//! The arguments are a folder of tables as `bench/rivals.py` writes them, the workers, and the number of transactions.
//! Each line of standard input names a query. The answer is its seconds, and its number of rows less those retracted.

mod queries;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Instant;

use dbsp::Runtime;
use dbsp::mimalloc::MiMalloc;
use dbsp::utils::{Tup2, Tup7, Tup8, Tup10};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// The columns are those of `workloads/nexmark.sql`, with times in microseconds.
type Person = Tup8<i64, String, String, String, String, String, i64, String>;
type Auction = Tup10<i64, String, String, i64, i64, i64, i64, i64, i64, String>;
type Bid = Tup7<i64, i64, i64, String, String, i64, String>;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each column's numbers, and its text.
struct Table(Vec<(Vec<i64>, String)>);

impl Table {
    fn load(folder: &Path, name: &str) -> Result<Table> {
        let mut columns = vec![];
        for line in std::fs::read_to_string(folder.join("columns.txt"))?.lines() {
            let Some(column) = line.strip_prefix(&format!("{name} ")).and_then(|rest| rest.split(' ').next()) else {
                continue;
            };
            let numbers = std::fs::read(folder.join(format!("{name}.{column}")))?;
            let text = std::fs::read_to_string(folder.join(format!("{name}.{column}.text"))).unwrap_or_default();
            columns.push((numbers.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(), text));
        }
        Ok(Table(columns))
    }

    /// The rows in so many equal parts, each made of its numbers and its texts by column.
    fn parts<T>(
        &self,
        count: usize,
        row: impl Fn(&dyn Fn(usize) -> i64, &dyn Fn(usize) -> String) -> T,
    ) -> Vec<Vec<Tup2<T, i64>>> {
        let one = |at: usize| {
            let text = |column: usize| {
                let (ends, text) = &self.0[column];
                text[at.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[at] as usize].to_owned()
            };
            Tup2(row(&|column| self.0[column].0[at], &text), 1)
        };
        let rows = self.0[0].0.len();
        (0..count).map(|part| (rows * part / count..rows * (part + 1) / count).map(one).collect()).collect()
    }
}

fn main() -> Result<()> {
    let [_, folder, workers, count] =
        <[String; 4]>::try_from(Vec::from_iter(std::env::args())).or(Err("three arguments"))?;
    let (workers, count): (usize, usize) = (workers.parse()?, count.parse()?);
    let load = |name| Table::load(Path::new(&folder), name);
    let (people, auctions, bids) = (load("person")?, load("auction")?, load("bid")?);
    for name in std::io::stdin().lines() {
        let (name, rows) = (name?, Arc::new(AtomicI64::new(0)));
        // A stream that the query does not read is not fed.
        let parts = |is_read: bool| if is_read { count } else { 0 };
        let [reads_people, reads_auctions, reads_bids] = queries::inputs(&name);
        let mut people = people.parts(parts(reads_people), |n, t| Tup8(n(0), t(1), t(2), t(3), t(4), t(5), n(6), t(7)));
        let mut auctions = auctions
            .parts(parts(reads_auctions), |n, t| Tup10(n(0), t(1), t(2), n(3), n(4), n(5), n(6), n(7), n(8), t(9)));
        let mut bids = bids.parts(parts(reads_bids), |n, t| Tup7(n(0), n(1), n(2), t(3), t(4), n(5), t(6)));
        let counted = rows.clone();
        let (mut circuit, inputs) = Runtime::init_circuit(workers, move |circuit| {
            let (people, auctions, bids) =
                (circuit.add_input_zset(), circuit.add_input_zset(), circuit.add_input_zset());
            queries::Query { people: people.0, auctions: auctions.0, bids: bids.0, rows: counted }.build(&name);
            Ok((people.1, auctions.1, bids.1))
        })?;
        let began = Instant::now();
        for part in 0..count {
            people.get_mut(part).into_iter().for_each(|rows| inputs.0.append(rows));
            auctions.get_mut(part).into_iter().for_each(|rows| inputs.1.append(rows));
            bids.get_mut(part).into_iter().for_each(|rows| inputs.2.append(rows));
            circuit.transaction()?;
        }
        println!("{} {} 0", began.elapsed().as_secs_f64(), rows.load(Relaxed));
    }
    Ok(())
}
