//! Records the pages that fault, one decimal number to a line, and nothing else.

use std::io::{BufWriter, Write};

use parking_lot::Mutex;

type Sink = Box<dyn Write + Send>;

/// While it records, faults do share a lock across a system call.
pub(super) struct Trace(Option<Mutex<BufWriter<Sink>>>);

impl Trace {
    pub(super) fn new(sink: Option<Sink>) -> Self {
        Self(sink.map(|sink| Mutex::new(BufWriter::new(sink))))
    }

    /// Errors are for the sink to report: the memory goes on without its trace.
    pub(super) fn record(&self, page: usize) {
        if let Some(sink) = &self.0 {
            let _ = writeln!(sink.lock(), "{page}");
        }
    }

    /// Does not wait for a pager that is stuck on the sink.
    pub(super) fn flush(&self) {
        if let Some(mut sink) = self.0.as_ref().and_then(Mutex::try_lock) {
            let _ = sink.flush();
        }
    }
}
