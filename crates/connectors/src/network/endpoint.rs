//! Makes TCP connections, by listening on a port or by dialling an address.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tailrace_common::{Error, Result};
use tailrace_plan::settings::bad_value;
use tailrace_plan::source::Notify;

use super::CancellableStream;
use crate::api::Options;
use crate::runtime::cancellation::{Cancellation, POLL_INTERVAL, backoff};

/// The time that an earlier query has to release the port, and that a peer has to start up.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The value of a table's option `listen` or `connect`.
#[derive(Clone)]
pub struct Endpoint {
    /// The address, as `host:port`.
    pub address: String,
    pub listens: bool,
    /// How long a peer that does not answer is dialled again.
    timeout: Duration,
}

impl Endpoint {
    pub fn new(options: &Options) -> Result<Endpoint> {
        let (name, value) = match (options.get("listen"), options.get("connect")) {
            (Some(value), None) => ("listen", value),
            (None, Some(value)) => ("connect", value),
            _ => {
                return Err(Error::query("the table needs either the option listen or the option connect")
                    .hint("as in listen = 9000, or connect = 'host:9000'")
                    .near("connector"));
            }
        };
        let bare = value.strip_prefix("tcp://").unwrap_or(value);
        let (host, port) = bare.rsplit_once(':').unwrap_or(("", bare));
        if port.parse::<u16>().is_err() || host.contains(['/', ' ']) {
            return Err(bad_value(name, value).hint("give a port, or 'host:port'"));
        }
        let host = match host {
            "" => "127.0.0.1",
            "*" => "0.0.0.0",
            host => host,
        };
        let timeout = options.duration("timeout")?.unwrap_or(Duration::from_secs(60));
        Ok(Endpoint { address: format!("{host}:{port}"), listens: name == "listen", timeout })
    }
}

/// The successive connections of an endpoint.
pub struct Connections {
    pub endpoint: Endpoint,
    listener: Option<TcpListener>,
    cancellation: Cancellation,
    notify: Notify,
}

impl Connections {
    pub fn open(endpoint: &Endpoint, cancellation: &Cancellation, notify: &Notify) -> Result<Connections> {
        let mut endpoint = endpoint.clone();
        let began = Instant::now();
        let failure = |error| Error::io(format!("listen on {}", endpoint.address), error);
        let listener = loop {
            match endpoint.listens.then(|| TcpListener::bind(&endpoint.address)).transpose() {
                Err(error) if error.kind() == ErrorKind::AddrInUse && began.elapsed() < GRACE_PERIOD => {
                    std::thread::sleep(POLL_INTERVAL / 4)
                }
                bound => break bound.map_err(failure)?,
            }
        };
        if let Some(listener) = &listener {
            let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(failure)?;
            if endpoint.address.ends_with(":0") {
                notify(format!("listening on {address}"));
            }
            endpoint.address = address.to_string();
        }
        Ok(Connections { endpoint, listener, cancellation: cancellation.clone(), notify: notify.clone() })
    }

    /// Waits for the next connection.
    pub fn next(&self) -> Result<CancellableStream> {
        let (action, stream) = match &self.listener {
            Some(listener) => ("get a connection on", self.accept(listener)),
            None => ("connect to", self.dial()),
        };
        stream.map_err(|error| Error::io(format!("{action} {}", self.endpoint.address), error))
    }

    fn accept(&self, listener: &TcpListener) -> io::Result<CancellableStream> {
        loop {
            self.cancellation.check()?;
            match listener.accept().and_then(|(stream, _)| CancellableStream::new(stream, &self.cancellation)) {
                Ok(stream) => return Ok(stream),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let timeout = PollTimeout::from(POLL_INTERVAL.as_millis() as u16);
                    let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], timeout);
                }
                // The peer has disconnected already, or the process has no free file descriptors for now.
                Err(_) => std::thread::sleep(POLL_INTERVAL / 10),
            }
        }
    }

    fn dial(&self) -> io::Result<CancellableStream> {
        let Endpoint { address, timeout, .. } = &self.endpoint;
        let began = Instant::now();
        let mut has_warned = false;
        let mut pauses = backoff(GRACE_PERIOD / 4);
        loop {
            let mut failure = io::Error::other("the name has no address");
            for resolved in address.to_socket_addrs()? {
                match TcpStream::connect_timeout(&resolved, 3 * GRACE_PERIOD)
                    .and_then(|stream| CancellableStream::new(stream, &self.cancellation))
                {
                    Ok(stream) => return Ok(stream),
                    Err(error) => failure = error,
                }
            }
            if began.elapsed() >= *timeout || !self.cancellation.sleep(pauses.next().unwrap_or_default()) {
                return Err(failure);
            }
            if began.elapsed() > GRACE_PERIOD && !std::mem::replace(&mut has_warned, true) {
                (self.notify)(format!("{address} does not answer ({failure}); it is called for up to {timeout:?}"));
            }
        }
    }
}
