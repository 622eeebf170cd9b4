//! The connectors that listen or connect: `socket`, `zeromq` and `rdma`. Each is a [`Protocol`] over a TCP connection.

mod door;
mod line;
mod rdma;
mod sink;
mod socket;
mod source;
mod zeromq;

use arrow::buffer::Buffer;
use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};

use self::door::Endpoint;
use self::line::Line;
pub use self::rdma::Rdma;
pub use self::socket::Socket;
pub use self::zeromq::ZeroMq;
use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing};
use crate::formats::FileFormat;

const OPTIONS: [&str; 11] = [
    "listen",
    "connect",
    "connections",
    "timeout",
    "format",
    "encoding",
    "header",
    "skip_lines",
    "decimal_separator",
    "timestamp_format",
    "timestamp_unit",
];

/// How bytes travel on a connection.
pub trait Protocol: Copy + Send + Sync + 'static {
    const NAME: &str;
    /// If it keeps messages apart, the most bytes that its sink puts in one.
    const MESSAGE_BYTES: Option<usize>;

    /// The format that a table has, given the one that it asks for. Fails if the protocol cannot work.
    fn format(asked: Option<FileFormat>) -> Result<Option<FileFormat>> {
        Ok(asked)
    }

    /// Waits for a sender to speak, and gives nothing if it leaves without a word.
    fn inlet(line: Line, is_arrow: bool) -> Result<Option<Box<dyn Inlet>>>;

    fn outlet(line: Line) -> Result<Box<dyn Outlet>>;
}

/// The receiving end.
pub trait Inlet {
    /// Some text, or whole Arrow messages. Nothing is the sender's end.
    fn receive(&mut self) -> Result<Option<Buffer>>;
}

/// The sending end.
pub trait Outlet: Send {
    /// Takes a message, or any bytes if the protocol has no messages.
    fn send(&mut self, message: &[u8]) -> Result<()>;

    /// Sends what it has held back.
    fn flush(&mut self) -> Result<()>;

    /// Ends the connection, after all that has been flushed.
    fn close(&mut self) -> Result<()>;
}

fn format<P: Protocol>(options: &Options) -> Result<Option<FileFormat>> {
    match FileFormat::asked(options)? {
        Some(FileFormat::Parquet) => Err(Error::unsupported("Parquet over a connection").hint("use the format arrow")),
        asked => P::format(asked),
    }
}

impl<P: Protocol> Connector for P {
    fn options(&self) -> Vec<&'static str> {
        OPTIONS.into()
    }

    fn format_prefixes(&self) -> &'static [&'static str] {
        &[""]
    }

    fn source(&self, declaration: Declaration, _: Option<Fields>) -> Result<Readable> {
        source::connect::<P>(declaration)
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        Ok(vec![Endpoint::new(options)?.address])
    }

    fn target<'a>(&self, _: &'a Options) -> Option<Destination<'a>> {
        Destination::appended(P::NAME, "a connection")
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        sink::open::<P>(writing)
    }
}
