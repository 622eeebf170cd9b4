//! Where connections come from: a port that is listened on, or an address that is called.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tailrace_common::{Error, Result};
use tailrace_plan::settings::bad_value;
use tailrace_plan::source::Notify;

use super::Line;
use crate::api::Options;
use crate::runtime::cancellation::{Cancellation, POLL_INTERVAL, backoff};

/// An earlier query on the port has let go of it by then, and a peer that is starting has started.
const A_MOMENT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Endpoint {
    /// A host and a port.
    pub address: String,
    pub listens: bool,
    /// For how long it calls.
    patience: Duration,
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
        let patience = options.duration("timeout")?.unwrap_or(Duration::from_secs(60));
        Ok(Endpoint { address: format!("{host}:{port}"), listens: name == "listen", patience })
    }
}

pub struct Door {
    pub endpoint: Endpoint,
    listener: Option<TcpListener>,
    cancellation: Cancellation,
    notify: Notify,
}

impl Door {
    pub fn open(endpoint: &Endpoint, cancellation: &Cancellation, notify: &Notify) -> Result<Door> {
        let (mut endpoint, began) = (endpoint.clone(), Instant::now());
        let failure = |error| Error::io(format!("listen on {}", endpoint.address), error);
        let listener = loop {
            match endpoint.listens.then(|| TcpListener::bind(&endpoint.address)).transpose() {
                Err(error) if error.kind() == ErrorKind::AddrInUse && began.elapsed() < A_MOMENT => {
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
        Ok(Door { endpoint, listener, cancellation: cancellation.clone(), notify: notify.clone() })
    }

    /// Waits for the next connection.
    pub fn next(&self) -> Result<Line> {
        let (action, line) = match &self.listener {
            Some(listener) => ("get a connection on", self.accept(listener)),
            None => ("connect to", self.call()),
        };
        line.map_err(|error| Error::io(format!("{action} {}", self.endpoint.address), error))
    }

    fn accept(&self, listener: &TcpListener) -> io::Result<Line> {
        loop {
            self.cancellation.check()?;
            match listener.accept().and_then(|(stream, _)| Line::new(stream, &self.cancellation)) {
                Ok(line) => return Ok(line),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let timeout = PollTimeout::from(POLL_INTERVAL.as_millis() as u16);
                    let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], timeout);
                }
                // The caller has left already, or there are no descriptors for now.
                Err(_) => std::thread::sleep(POLL_INTERVAL / 10),
            }
        }
    }

    fn call(&self) -> io::Result<Line> {
        let (Endpoint { address, patience, .. }, began, mut has_told) = (&self.endpoint, Instant::now(), false);
        let mut pauses = backoff(A_MOMENT / 4);
        loop {
            let mut failure = io::Error::other("the name has no address");
            for own in address.to_socket_addrs()? {
                match TcpStream::connect_timeout(&own, 3 * A_MOMENT).and_then(|own| Line::new(own, &self.cancellation))
                {
                    Ok(line) => return Ok(line),
                    Err(error) => failure = error,
                }
            }
            if began.elapsed() >= *patience || !self.cancellation.sleep(pauses.next().unwrap_or_default()) {
                return Err(failure);
            }
            if began.elapsed() > A_MOMENT && !std::mem::replace(&mut has_told, true) {
                (self.notify)(format!("{address} does not answer ({failure}); it is called for up to {patience:?}"));
            }
        }
    }
}
