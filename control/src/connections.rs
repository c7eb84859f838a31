//! Accepts clients, and keeps their number and their memory bounded.
//!
//! No client is timed out, since launchers wait for the VM's end on an idle connection. When a
//! newcomer finds no room, the quietest is cut off.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use memory_backend::scrubbed_deeply;
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::routes::router;
use crate::service::Routes;
use crate::threads::{Activity, Groups, MAX_CLIENTS, Threads, groups};

/// The most bytes in a request's line and headers.
pub const MAX_HEAD: usize = 16 << 10;
/// The time that a newcomer has for its request, before it can be cut off.
const GRACE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(2);

struct Client {
    activity: Arc<Activity>,
    task: JoinHandle<()>,
}

/// The clients of one server. All of its tasks run on one thread.
pub(crate) struct Connections {
    routes: Arc<dyn Routes>,
    router: Router,
    groups: Groups,
    clients: Mutex<Vec<Client>>,
}

impl Connections {
    pub(crate) fn new(routes: Arc<dyn Routes>) -> Self {
        Self {
            router: router(Arc::clone(&routes)),
            routes,
            groups: groups(),
            clients: Mutex::default(),
        }
    }

    pub(crate) async fn accept_from(self: Arc<Self>, listener: UnixListener) {
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                while self.count() >= MAX_CLIENTS {
                    self.cut_off_the_quietest().await;
                }
                self.start(stream);
            } else {
                // The process is out of descriptors, or the kernel out of memory.
                self.cut_off_the_quietest().await;
            }
        }
    }

    /// Returns once no thread works for a client. Their replies have then been written.
    pub(crate) async fn finish_replies(&self) {
        let is_working = |client: &Client| client.activity.is_working.load(Relaxed);
        while self.clients.lock().iter().any(is_working) {
            sleep(RETRY).await;
        }
    }

    fn count(&self) -> usize {
        let mut clients = self.clients.lock();
        clients.retain(|client| !client.task.is_finished());
        clients.len()
    }

    /// If each is new or being answered, it only waits a moment.
    async fn cut_off_the_quietest(&self) {
        let quietest = {
            let mut clients = self.clients.lock();
            let candidates = clients.iter().map(|client| &client.activity).enumerate();
            let found = candidates
                .filter(|(_, it)| !it.is_working.load(Relaxed) && it.connected.elapsed() >= GRACE)
                .min_by_key(|(_, it)| *it.last_request.lock());
            let index = found.map(|(index, _)| index);
            index.map(|index| clients.swap_remove(index))
        };
        match quietest {
            Some(Client { task, .. }) => {
                task.abort();
                // Its descriptor is free after this.
                let _ = task.await;
            }
            None => sleep(RETRY).await,
        }
    }

    fn start(&self, stream: UnixStream) {
        let activity = Arc::new(Activity {
            connected: Instant::now(),
            is_root: stream.peer_cred().is_ok_and(|peer| peer.uid() == 0),
            last_request: Instant::now().into(),
            is_working: false.into(),
            has_had_secrets: false.into(),
        });
        let threads = Threads {
            groups: self.groups.clone(),
            client: Arc::clone(&activity),
        };
        let task = tokio::spawn(serve(
            stream,
            self.router.clone(),
            self.routes.clone(),
            threads,
        ));
        self.clients.lock().push(Client { activity, task });
    }
}

async fn serve(stream: UnixStream, router: Router, routes: Arc<dyn Routes>, threads: Threads) {
    let (client, router) = (
        Arc::clone(&threads.client),
        TowerToHyperService::new(router),
    );
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        let holds_secrets = routes.holds_secrets(request.uri().path());
        threads
            .client
            .has_had_secrets
            .fetch_or(holds_secrets, Relaxed);
        *threads.client.last_request.lock() = Instant::now();
        request.extensions_mut().insert(threads.clone());
        let reply = router.call(request);
        async move {
            reply.await.map(|mut reply| {
                if holds_secrets {
                    let close = HeaderValue::from_static("close");
                    reply.headers_mut().insert(CONNECTION, close);
                }
                reply
            })
        }
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD);
    // An error is the client's own, and ends only its connection.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
    if client.has_had_secrets.load(Relaxed) {
        // Copying them has left pieces on this thread's stack, and in its registers.
        scrubbed_deeply(|| ());
    }
}
