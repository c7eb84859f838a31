//! Serves the routes on a thread of their own.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use memory_backend::EncryptedMemory;
use tokio::net::UnixListener;
use tokio::sync::oneshot;

use crate::{Socket, routes};

/// A running server. Dropping it closes every connection.
pub struct Server {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves `memory` on `socket`. With `None`, requests are told that encryption is off.
    pub fn start(socket: &Socket, memory: Option<Arc<EncryptedMemory>>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            // Resizes run one at a time anyway.
            .max_blocking_threads(1)
            .thread_name("resize")
            .build()?;
        let listener = socket.listener.try_clone()?;
        let listener = runtime.block_on(async { UnixListener::from_std(listener) })?;
        runtime.spawn(axum::serve(listener, routes::router(memory)).into_future());
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("api".into())
            .spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self {
            stop: Some(stop),
            thread: Some(thread),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.stop.take());
        drop(self.thread.take().map(JoinHandle::join));
    }
}
