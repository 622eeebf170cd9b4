//! Arrow batches by RDMA. A TCP connection introduces the two ends, and then carries only offers and receipts.

#[cfg(feature = "rdma")]
mod ends;

use tailrace_common::{Error, Result};

use super::{Inlet, Line, Outlet, Protocol};
use crate::formats::FileFormat;

/// The most that one read fetches.
const BUFFER_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Rdma;

impl Protocol for Rdma {
    const NAME: &str = "rdma";
    const MESSAGE_BYTES: Option<usize> = Some(BUFFER_BYTES);

    fn format(asked: Option<FileFormat>) -> Result<Option<FileFormat>> {
        if asked.is_some_and(|own| own != FileFormat::Arrow) {
            return Err(Error::unsupported("a format other than arrow, over RDMA,").near("format"));
        }
        ends::check().map(|()| Some(FileFormat::Arrow))
    }

    fn inlet(line: Line, _: bool) -> Result<Option<Box<dyn Inlet>>> {
        ends::inlet(line)
    }

    fn outlet(line: Line) -> Result<Box<dyn Outlet>> {
        ends::outlet(line)
    }
}

#[cfg(not(feature = "rdma"))]
mod ends {
    use super::*;

    fn absent<T>() -> Result<T> {
        Err(Error::unsupported("RDMA, in this build,")
            .hint("build it with --features rdma, which takes CMake and libclang"))
    }

    pub fn check() -> Result<()> {
        absent()
    }

    pub fn inlet(_: Line) -> Result<Option<Box<dyn Inlet>>> {
        absent()
    }

    pub fn outlet(_: Line) -> Result<Box<dyn Outlet>> {
        absent()
    }
}
