//! Serves the routes on a thread of their own.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::oneshot;

use crate::connections::Connections;
use crate::service::Routes;
use crate::socket::Socket;

/// How long the end waits for replies, such as that to the wipe which brought it.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// A running server. Dropping it closes every connection.
pub struct Server {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves `routes` on `socket`.
    pub fn serve(socket: &Socket, routes: Arc<dyn Routes>) -> io::Result<Self> {
        Self::serve_all([socket], routes)
    }

    /// The same on any number of `sockets`.
    pub fn serve_all<'socket>(
        sockets: impl IntoIterator<Item = &'socket Socket>,
        routes: Arc<dyn Routes>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("action")
            .build()?;
        let (stop, stopped) = oneshot::channel();
        let connections = Arc::new(Connections::new(routes));
        let accept = |socket: &Socket| {
            let listener = socket.listener()?;
            let listener = runtime.block_on(async { UnixListener::from_std(listener) })?;
            Ok(runtime.spawn(Arc::clone(&connections).accept_from(listener)))
        };
        let accepting: Vec<_> = sockets.into_iter().map(accept).collect::<io::Result<_>>()?;
        let thread = thread::Builder::new().name("api".into()).spawn(move || {
            runtime.block_on(async {
                let _ = stopped.await;
                accepting.iter().for_each(|task| task.abort());
                let _ = tokio::time::timeout(LAST_REPLIES, connections.finish_replies()).await;
            });
            runtime.shutdown_timeout(LAST_REPLIES);
        })?;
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
