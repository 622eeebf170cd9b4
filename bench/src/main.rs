//! The parts of the benchmarks that are in Rust. `bench/suite.py` runs them and checks their answers.

mod by_hand;
mod consumer;
mod differential;
mod files;
mod generate;
mod latency;
mod query;
mod session;

use std::path::PathBuf;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
enum Command {
    /// Time one query over generated tables
    Query(query::Options),
    /// Run and time the requests on standard input, in one engine
    Session { threads: usize },
    /// Time a program that is written by hand in differential dataflow
    Differential(differential::Options),
    /// Count so many messages of a Kafka topic, and do nothing else
    Consume { broker: String, topic: String, partitions: i32, messages: u64 },
    /// Read one connection to a port on loopback, and do nothing else
    Receive { port: u16 },
    /// Feed a command's standard input at a steady rate, and time its windows
    PipeLatency(latency::pipe::Options),
    /// Feed batches to an engine in this process at a steady rate, and time its windows
    MemoryLatency(latency::memory::Options),
    /// Write TPC-H's tables at a scale factor
    Tpch { scale: f64, folder: PathBuf },
    /// Write so many of Nexmark's events
    Nexmark { events: usize, folder: PathBuf },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Query(options) => query::run(options),
        Command::Session { threads } => session::run(threads),
        Command::Differential(options) => differential::run(options),
        Command::Consume { broker, topic, partitions, messages } => {
            consumer::count(&broker, &topic, partitions, messages)
        }
        Command::Receive { port } => consumer::receive(port),
        Command::PipeLatency(options) => latency::pipe::run(options),
        Command::MemoryLatency(options) => latency::memory::run(options),
        Command::Tpch { scale, folder } => generate::tpch(scale, &folder),
        Command::Nexmark { events, folder } => generate::nexmark(events, &folder),
    }
}
