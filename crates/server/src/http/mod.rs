//! The HTTP API and the web console.
//!
//! One thread speaks HTTP for all connections. A request that needs the engine gets a thread and a session
//! of its own, and hands its answer over through a short queue, so a slow client holds up only itself.

mod access;
mod assets;
mod console;
mod metrics;
mod queries;
mod reply;
mod response;
mod routes;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use openssl::ssl::Ssl;
use socket2::SockRef;
use tailrace::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;

use crate::context::{KEEPALIVE, ServerContext};

/// The most HTTP connections at a time. Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The most uploads at a time. Further ones wait to be read.
const MAX_UPLOADS: usize = 8;
/// How long a client has for a handshake, and for a request's head.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long requests may take to end when the server shuts down.
const GRACE: Duration = Duration::from_secs(3);

/// The HTTP server. It serves until it is dropped.
pub struct Http(Option<Runtime>, Arc<Site>);

/// The state that all HTTP requests share.
struct Site {
    context: Arc<ServerContext>,
    uploads: Arc<Semaphore>,
    began: Instant,
}

impl Http {
    pub fn start(listener: std::net::TcpListener, context: &Arc<ServerContext>) -> Result<Http> {
        let failure = |error| Error::io("serve HTTP", error);
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("http").enable_all().build().map_err(failure)?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) }).map_err(failure)?;
        let site = Arc::new(Site {
            context: context.clone(),
            uploads: Semaphore::new(MAX_UPLOADS).into(),
            began: Instant::now(),
        });
        runtime.spawn(accept(listener, site.clone()));
        Ok(Http(Some(runtime), site))
    }
}

impl Drop for Http {
    /// Closing the connections interrupts their requests, each of which holds the site until its thread ends.
    fn drop(&mut self) {
        let deadline = Instant::now() + GRACE;
        drop(self.0.take());
        while Arc::strong_count(&self.1) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

async fn accept(listener: TcpListener, site: Arc<Site>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely there is no file descriptor to spare until a connection ends.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = socket.set_nodelay(true).and_then(|()| SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE));
        let site = site.clone();
        tokio::spawn(async move {
            match site.context.security.tls.as_ref().map(|tls| Ssl::new(&tls.http)) {
                None => serve_connection(socket, site).await,
                Some(ssl) => {
                    if let Ok(mut stream) = ssl.and_then(|ssl| SslStream::new(ssl, socket))
                        && let Ok(Ok(())) = timeout(HEADER_TIMEOUT, Pin::new(&mut stream).accept()).await
                    {
                        serve_connection(stream, site).await
                    }
                }
            }
            drop(permit);
        });
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, site: Arc<Site>) {
    let service = service_fn(move |request| {
        let site = site.clone();
        async move { Ok::<_, Infallible>(routes::answer(request, site).await) }
    });
    let mut builder = http1::Builder::new();
    let _ = builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
