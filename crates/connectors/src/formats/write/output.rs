//! A file that is being written, whose bytes go to the disk while later ones are still being made.

use std::fs::File;
use std::io::{self, Write};

/// The disk is set to work each time that this many bytes have been written.
const WRITEBACK_BYTES: usize = 4 << 20;

/// A file whose final sync has little left to wait for.
pub struct OutputFile {
    pub file: File,
    dirty_bytes: usize,
}

impl OutputFile {
    pub fn new(file: File) -> OutputFile {
        OutputFile { file, dirty_bytes: 0 }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.dirty_bytes += written;
        if self.dirty_bytes >= WRITEBACK_BYTES {
            self.dirty_bytes = 0;
            tailrace_kernels::start_writeback(&self.file);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
