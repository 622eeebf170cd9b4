//! Takes connections, and gives each a thread.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{SockRef, TcpKeepalive};
use tailrace::door::{self, Access, Session};
use tailrace::{Engine, Error, Result};

use crate::http::Http;
use crate::peers::{Peer, Peers};
use crate::security::Security;
use crate::{settings, startup};

/// How often the connections are looked over.
const TICK_MILLIS: u16 = 100;
/// How long connections have to end when the server does.
const GRACE: Duration = Duration::from_secs(3);
/// A client whose machine has gone is noticed after about two minutes.
pub(crate) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// What the operator chooses.
pub struct Config {
    /// A host and a port.
    pub listen: String,
    /// What every client must know. Only a loopback address may go without.
    pub password: Option<String>,
    /// The PEM files of a certificate chain and its key. With them, every client must use TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The folders under which clients may read and write files.
    pub folders: Vec<PathBuf>,
    /// The hosts, each perhaps with a port, that they may connect to.
    pub hosts: Vec<String>,
}

/// A server that has its address. Clients wait until it [runs](Server::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    http: Option<TcpListener>,
    security: Security,
    access: Access,
}

/// What all connections share.
pub(crate) struct Shared {
    /// Each session starts with its settings.
    pub engine: Engine,
    pub time_zone: String,
    pub security: Security,
    pub access: Access,
    pub peers: Peers,
}

impl Server {
    /// Checks the configuration, and takes the address.
    pub fn bind(config: &Config) -> Result<Server> {
        let folder = |path: &PathBuf| {
            let found = std::fs::read_dir(path).and_then(|_| path.canonicalize());
            found.map_err(|error| Error::io(format!("open the folder {path:?}"), error))
        };
        let folders = config.folders.iter().map(folder).collect::<Result<_>>()?;
        let security = Security::new(config)?;
        let (listener, address) = listen(&config.listen, &security)?;
        Ok(Server {
            listener,
            address,
            http: None,
            security,
            access: Access::Client { folders, hosts: config.hosts.clone() },
        })
    }

    /// Takes an address for HTTP as well, and gives its URL.
    pub fn bind_http(&mut self, address: &str) -> Result<String> {
        let (listener, address) = listen(address, &self.security)?;
        self.http = Some(listener);
        Ok(format!("http{}://{address}/", if self.security.tls.is_some() { "s" } else { "" }))
    }

    /// What its clients may reach.
    pub fn access(&self) -> Access {
        self.access.clone()
    }

    /// The address, with the port that the system chose if it was given as 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves the tables that `operator` sees, starting each client with its settings, until `stop` is set.
    pub fn run(self, operator: &Session, stop: &AtomicBool) -> Result<()> {
        let Server { listener, http, security, access, .. } = self;
        let (engine, time_zone) = (operator.engine().clone(), settings::time_zone_of(operator)?);
        let shared = Arc::new(Shared { engine, time_zone, security, access, peers: Peers::default() });
        let http = http.map(|listener| Http::start(listener, &shared)).transpose()?;
        let (tick, mut watched) = (Duration::from_millis(TICK_MILLIS.into()), Instant::now());
        while !stop.load(Relaxed) {
            if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], TICK_MILLIS) == Ok(1) {
                match listener.accept() {
                    Ok((socket, _)) => welcome(socket, &shared),
                    // Most likely there is no file descriptor to spare until a connection ends.
                    Err(_) => std::thread::sleep(tick),
                }
            }
            if watched.elapsed() >= tick {
                shared.peers.watch();
                watched = Instant::now();
            }
        }
        drop((listener, http));
        let deadline = Instant::now() + GRACE;
        while !shared.peers.is_empty() && Instant::now() < deadline {
            shared.peers.shut_down();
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
    let own = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(cannot_listen)?;
    Ok((listener, own))
}

/// A connection's place among the peers, which it gives up however its thread ends.
struct Place(Arc<Shared>, i32);

impl Place {
    fn serve(self, peer: &Peer) {
        startup::serve(&self.0, peer);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.peers.remove(self.1);
    }
}

/// Starts a connection's thread. If that cannot be done, the socket is closed.
fn welcome(socket: TcpStream, shared: &Arc<Shared>) {
    let tuned = socket
        .set_nonblocking(false)
        .and_then(|()| socket.set_nodelay(true))
        .and_then(|()| SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE));
    let Some(peer) = tuned.ok().and_then(|()| shared.peers.add(socket)) else { return };
    let place = Place(shared.clone(), peer.id);
    let _ = session_thread("client").spawn(move || place.serve(&peer));
}

/// A thread that runs statements. The extra megabyte is for the server's own frames, under the engine's.
pub(crate) fn session_thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(door::STACK_BYTES + (1 << 20))
}
