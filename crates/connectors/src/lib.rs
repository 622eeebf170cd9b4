//! Sources and sinks: files, S3, Kafka, sockets, PostgreSQL and more.
//!
//! The modules form layers. `api` says what a connector is. `runtime`, `s3`, `io` and `formats` are what connectors
//! share. Each connector has a folder, and `registry` lists them all.

mod api;
mod filesystem;
mod formats;
mod generator;
mod io;
mod kafka;
mod network;
mod postgres;
mod registry;
mod runtime;
mod s3;
mod webhook;

pub use self::api::{
    Declaration, Destination, Metadata, Moment, Offer, Options, Prepared, Resumable, Roles, Saved, Sink, WriteMode,
    Writing,
};
pub use self::filesystem::open_part_writer;
pub use self::formats::text::CopyReader;
pub use self::formats::write::print::{Format, Printer};
pub use self::io::stdin::IS_SIGNALLED;
pub use self::kafka::await_kafka_clients;
pub use self::registry::{Connection, connect, connect_again, open_sink};
pub use self::s3::locate_state;
