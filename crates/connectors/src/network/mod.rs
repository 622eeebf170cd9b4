//! The connectors that listen or connect: `socket`, `zeromq` and `rdma`. Each is a [`Protocol`] over a TCP connection.

mod endpoint;
mod rdma;
mod sink;
mod socket;
mod source;
mod stream;
mod zeromq;

use arrow::buffer::Buffer;
use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};

use self::endpoint::Endpoint;
pub use self::rdma::Rdma;
pub use self::socket::Socket;
use self::stream::CancellableStream;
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

/// A way to send rows over a TCP connection.
pub trait Protocol: Copy + Send + Sync + 'static {
    /// The name of the connector.
    const NAME: &str;
    /// The largest message that the sink sends, or `None` if the protocol is a plain stream of bytes.
    const MESSAGE_BYTES: Option<usize>;

    /// Returns a table's format, given the one that its options ask for. Fails if the protocol cannot carry it.
    fn format(asked: Option<FileFormat>) -> Result<Option<FileFormat>> {
        Ok(asked)
    }

    /// Opens the receiving end. Returns `None` if the peer disconnects before it sends a byte.
    fn inbound(stream: CancellableStream, is_arrow: bool) -> Result<Option<Box<dyn Inbound>>>;

    /// Opens the sending end.
    fn outbound(stream: CancellableStream) -> Result<Box<dyn Outbound>>;
}

/// The receiving end of a connection.
pub trait Inbound {
    /// Waits for some text, or for whole Arrow messages. Returns `None` once the peer has finished.
    fn receive(&mut self) -> Result<Option<Buffer>>;
}

/// The sending end of a connection.
pub trait Outbound: Send {
    /// Sends a message, or any bytes if the protocol has no messages. It may buffer them.
    fn send(&mut self, message: &[u8]) -> Result<()>;

    /// Sends the buffered messages.
    fn flush(&mut self) -> Result<()>;

    /// Closes the connection. The caller must flush it first.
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
