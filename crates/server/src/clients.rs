//! The registry of connections, through which other threads cancel a client's statement or end its connection.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tailrace::Engine;

use crate::error::{ClientError, Result, code};

const MAX_SESSIONS: usize = 256;
/// The most connections that have not logged in yet. Cancel requests count here, so they work on a full server.
const MAX_LOGINS: usize = 256;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The reason for which a statement is being stopped.
#[derive(Clone, Copy, PartialEq)]
enum StopReason {
    Request,
    Timeout,
    Gone,
    Shutdown,
}

/// A connection as other threads see it.
pub struct Client {
    pub id: i32,
    /// The secret key that a cancel request must have.
    pub secret: i32,
    pub socket: Arc<TcpStream>,
    arrived: Instant,
    activity: Mutex<Activity>,
}

#[derive(Default)]
struct Activity {
    /// The session's engine, once the client has logged in.
    engine: Option<Engine>,
    is_busy: bool,
    deadline: Option<Instant>,
    stop: Option<StopReason>,
}

impl Client {
    /// Sets the session that a cancellation interrupts.
    pub fn use_engine(&self, engine: &Engine) {
        self.activity.lock().engine = Some(engine.clone());
    }

    /// Marks the client as busy, so that it can be cancelled, and starts the statement's timeout afresh.
    pub fn begin_work(&self, timeout: Option<Duration>) {
        let mut activity = self.activity.lock();
        activity.is_busy = true;
        activity.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// Marks the client as idle. If its work was stopped, this returns the reason as an error.
    pub fn end_work(&self) -> Result<()> {
        let mut activity = self.activity.lock();
        activity.is_busy = false;
        let stop = activity.stop;
        activity.stop.take_if(|stop| matches!(stop, StopReason::Request | StopReason::Timeout));
        stop_error(stop)
    }

    /// Fails if the work is being stopped.
    pub fn check(&self) -> Result<()> {
        stop_error(self.activity.lock().stop)
    }

    fn watch(&self) {
        let mut activity = self.activity.lock();
        if activity.engine.is_none() && self.arrived.elapsed() > LOGIN_TIMEOUT {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        if !activity.is_busy {
            return;
        }
        let is_late = activity.deadline.is_some_and(|deadline| deadline < Instant::now());
        let stop = activity
            .stop
            .or(is_late.then_some(StopReason::Timeout))
            .or_else(|| self.has_hung_up().then_some(StopReason::Gone));
        // The engine forgets an interruption as a statement starts, so it is repeated until the work ends.
        if let Some(stop) = stop {
            activity.interrupt(stop);
        }
    }

    /// Returns true if the client has closed its socket, even if it sent messages before that which are still unread.
    fn has_hung_up(&self) -> bool {
        #[cfg(target_os = "linux")]
        const HUNG_UP: PollFlags = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
        #[cfg(not(target_os = "linux"))]
        const HUNG_UP: PollFlags = PollFlags::POLLHUP;
        poll(&mut [PollFd::new(self.socket.as_fd(), HUNG_UP)], PollTimeout::ZERO) == Ok(1)
    }
}

impl Activity {
    fn interrupt(&mut self, stop: StopReason) {
        self.stop = Some(stop);
        self.engine.iter().for_each(Engine::interrupt);
    }
}

fn stop_error(stop: Option<StopReason>) -> Result<()> {
    Err(match stop {
        None => return Ok(()),
        Some(StopReason::Request) => ClientError::new(code::CANCELLED, "canceling statement due to user request"),
        Some(StopReason::Timeout) => ClientError::new(code::CANCELLED, "canceling statement due to statement timeout"),
        Some(StopReason::Gone) => ClientError::fatal(code::CONNECTION_FAILURE, "the client closed the connection"),
        Some(StopReason::Shutdown) => ClientError::fatal(code::SHUTDOWN, "the server is shutting down"),
    })
}

/// The open connections.
#[derive(Default)]
pub struct Clients {
    by_id: Mutex<HashMap<i32, Arc<Client>>>,
    accepted: AtomicU32,
}

impl Clients {
    /// Registers a new connection, unless too many others are still logging in.
    pub fn add(&self, socket: TcpStream) -> Option<Arc<Client>> {
        let mut clients = self.by_id.lock();
        let id = (self.accepted.fetch_add(1, Relaxed) % i32::MAX as u32) as i32 + 1;
        if clients.len() - sessions(&clients) >= MAX_LOGINS || clients.contains_key(&id) {
            return None;
        }
        let client = Client {
            id,
            secret: rand::random(),
            socket: socket.into(),
            arrived: Instant::now(),
            activity: Mutex::default(),
        };
        Some(clients.entry(id).or_insert(client.into()).clone())
    }

    /// Counts a connection that has logged in as a session.
    pub fn admit(&self, client: &Client, engine: &Engine) -> Result<()> {
        let clients = self.by_id.lock();
        if sessions(&clients) >= MAX_SESSIONS {
            let message = format!("the server has {MAX_SESSIONS} clients, which is the limit");
            return Err(ClientError::fatal(code::TOO_MANY_CONNECTIONS, message));
        }
        client.use_engine(engine);
        Ok(())
    }

    pub fn remove(&self, id: i32) {
        self.by_id.lock().remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.lock().is_empty()
    }

    /// Cancels a connection's statement. Nothing happens if the secret is wrong or the connection is idle.
    pub fn cancel(&self, id: i32, secret: i32) {
        if let Some(client) = self.by_id.lock().get(&id).filter(|client| client.secret == secret) {
            let mut activity = client.activity.lock();
            if activity.is_busy && activity.stop.is_none() {
                activity.interrupt(StopReason::Request);
            }
        }
    }

    /// Stops the statements whose time is up or whose client has gone, and ends logins that take too long.
    pub fn watch(&self) {
        self.by_id.lock().values().for_each(|client| client.watch());
    }

    /// Interrupts every connection, so that it sends its client a last error and ends.
    pub fn shut_down(&self) {
        for client in self.by_id.lock().values() {
            client.activity.lock().interrupt(StopReason::Shutdown);
            let _ = client.socket.shutdown(Shutdown::Read);
        }
    }
}

fn sessions(clients: &HashMap<i32, Arc<Client>>) -> usize {
    clients.values().filter(|client| client.activity.lock().engine.is_some()).count()
}
