//! Arrow batches by RDMA. A TCP connection introduces the two ends, and then carries only offers and receipts.

#[cfg(feature = "rdma")]
mod transfer;

use tailrace_common::{Error, Result};

use super::{CancellableStream, Inbound, Outbound, Protocol};
use crate::formats::FileFormat;

/// The size of a registered buffer, which is the most that one RDMA read fetches.
const BUFFER_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Rdma;

impl Protocol for Rdma {
    const NAME: &str = "rdma";
    const MESSAGE_BYTES: Option<usize> = Some(BUFFER_BYTES);

    fn format(asked: Option<FileFormat>) -> Result<Option<FileFormat>> {
        if asked.is_some_and(|format| format != FileFormat::Arrow) {
            return Err(Error::unsupported("a format other than arrow, over RDMA,").near("format"));
        }
        transfer::check().map(|()| Some(FileFormat::Arrow))
    }

    fn inbound(stream: CancellableStream, _: bool) -> Result<Option<Box<dyn Inbound>>> {
        transfer::inbound(stream)
    }

    fn outbound(stream: CancellableStream) -> Result<Box<dyn Outbound>> {
        transfer::outbound(stream)
    }
}

#[cfg(not(feature = "rdma"))]
mod transfer {
    use super::*;

    fn absent<T>() -> Result<T> {
        Err(Error::unsupported("RDMA, in this build,")
            .hint("build it with --features rdma, which takes CMake and libclang"))
    }

    pub fn check() -> Result<()> {
        absent()
    }

    pub fn inbound(_: CancellableStream) -> Result<Option<Box<dyn Inbound>>> {
        absent()
    }

    pub fn outbound(_: CancellableStream) -> Result<Box<dyn Outbound>> {
        absent()
    }
}
