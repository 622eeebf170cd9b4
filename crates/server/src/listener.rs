//! Accepts connections, and gives each a thread.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::SockRef;
use tailrace::frontend::{Access, Session};
use tailrace::{Error, Result};

use crate::clients::{Client, Clients};
use crate::context::{KEEPALIVE, ServerContext, session_thread};
use crate::http::Http;
use crate::security::Security;
use crate::{connection, settings};

/// How often the connections are checked for timeouts and for clients that have gone.
const TICK_MILLIS: u16 = 25;
/// How long connections may take to end when the server shuts down.
const GRACE: Duration = Duration::from_secs(3);

/// The operator's configuration of a server.
pub struct Config {
    /// The host and the port to listen on.
    pub listen: String,
    /// The password that every client must give. Only a server on a loopback address may have none.
    pub password: Option<String>,
    /// The PEM files of a certificate chain and its key. With them, every client must use TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The folders under which clients may read and write files.
    pub folders: Vec<PathBuf>,
    /// The hosts, each perhaps with a port, that clients' connectors may reach.
    pub hosts: Vec<String>,
}

/// A server that is bound to its address. Clients wait until it [runs](Server::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    http: Option<TcpListener>,
    security: Security,
    access: Access,
}

impl Server {
    /// Checks the configuration, and binds the address.
    pub fn bind(config: &Config) -> Result<Server> {
        let folder = |path: &PathBuf| {
            let found = std::fs::read_dir(path).and_then(|_| path.canonicalize());
            found.map_err(|error| Error::io(format!("open the folder {path:?}"), error))
        };
        let folders = config.folders.iter().map(folder).collect::<Result<_>>()?;
        let security = Security::new(config.password.clone(), config.tls.as_ref())?;
        let (listener, address) = listen(&config.listen, &security)?;
        Ok(Server {
            listener,
            address,
            http: None,
            security,
            access: Access::Client { folders, hosts: config.hosts.clone() },
        })
    }

    /// Binds an address for HTTP as well, and returns its URL.
    pub fn bind_http(&mut self, address: &str) -> Result<String> {
        let (listener, address) = listen(address, &self.security)?;
        self.http = Some(listener);
        Ok(format!("http{}://{address}/", if self.security.tls.is_some() { "s" } else { "" }))
    }

    /// Returns the files and hosts that the server's clients may reach.
    pub fn access(&self) -> Access {
        self.access.clone()
    }

    /// Returns the server's address. If port 0 was asked for, it has the port that the system chose.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves the tables that `operator` sees, starting each client with its settings, until `stop` is set.
    pub fn run(self, operator: &Session, stop: &AtomicBool) -> Result<()> {
        let Server { listener, http, security, access, .. } = self;
        let engine = operator.engine().clone();
        let time_zone = settings::time_zone_of(operator)?;
        let context = Arc::new(ServerContext { engine, time_zone, security, access, clients: Clients::default() });
        let http = http.map(|listener| Http::start(listener, &context)).transpose()?;
        let tick = Duration::from_millis(TICK_MILLIS.into());
        let mut watched = Instant::now();
        while !stop.load(Relaxed) {
            if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], TICK_MILLIS) == Ok(1) {
                match listener.accept() {
                    Ok((socket, _)) => spawn_connection(socket, &context),
                    // Most likely there is no file descriptor to spare until a connection ends.
                    Err(_) => std::thread::sleep(tick),
                }
            }
            if watched.elapsed() >= tick {
                context.clients.watch();
                watched = Instant::now();
            }
        }
        drop((listener, http));
        let deadline = Instant::now() + GRACE;
        while !context.clients.is_empty() && Instant::now() < deadline {
            context.clients.shut_down();
            std::thread::sleep(tick / 10);
        }
        Ok(())
    }
}

fn listen(address: &str, security: &Security) -> Result<(TcpListener, SocketAddr)> {
    let cannot_listen = |error| Error::io(format!("listen on {address}"), error);
    let addresses: Vec<SocketAddr> = address.to_socket_addrs().map_err(cannot_listen)?.collect();
    if !security.has_password() && !addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
        return Err(Error::query(format!("{address} is no loopback address, so it needs a password"))
            .hint("put one in the environment variable TAILRACE_PASSWORD"));
    }
    let listener = TcpListener::bind(&addresses[..]).map_err(cannot_listen)?;
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(cannot_listen)?;
    Ok((listener, address))
}

/// A connection's entry in the registry of clients, which is removed however its thread ends.
struct Registration(Arc<ServerContext>, i32);

impl Registration {
    fn serve(self, client: &Client) {
        connection::serve(&self.0, client);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.clients.remove(self.1);
    }
}

/// Starts a connection's thread. If that cannot be done, the socket is closed.
fn spawn_connection(socket: TcpStream, context: &Arc<ServerContext>) {
    let tuned = socket
        .set_nonblocking(false)
        .and_then(|()| socket.set_nodelay(true))
        .and_then(|()| SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE));
    let Some(client) = tuned.ok().and_then(|()| context.clients.add(socket)) else { return };
    let registration = Registration(context.clone(), client.id);
    let _ = session_thread("client").spawn(move || registration.serve(&client));
}
