//! Records the pages that fault, one decimal number to a line, and nothing else.

use std::io::{BufWriter, Write};

use parking_lot::Mutex;

/// While it records, faults do share a lock across a system call.
pub(crate) struct Trace(Mutex<BufWriter<Box<dyn Write + Send>>>);

impl Trace {
    pub(crate) fn new(sink: Box<dyn Write + Send>) -> Self {
        Self(Mutex::new(BufWriter::new(sink)))
    }

    /// Errors are for the sink to report: the memory goes on without its trace.
    pub(crate) fn record(&self, page: usize) {
        let _ = writeln!(self.0.lock(), "{page}");
    }

    /// Does not wait for a pager that is stuck on the sink.
    pub(crate) fn flush(&self) {
        if let Some(mut sink) = self.0.try_lock() {
            let _ = sink.flush();
        }
    }
}
