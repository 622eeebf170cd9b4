//! What other threads know of a connection: enough to cancel its statement, or to end it.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tailrace::Engine;

use crate::failure::{Failure, Result, code};

const MAX_SESSIONS: usize = 256;
/// Connections that have not logged in. Requests to cancel are among them, so they work on a full server.
const MAX_ARRIVALS: usize = 256;
const LOGIN_TIME: Duration = Duration::from_secs(10);

/// Why a statement is being stopped.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Request,
    Timeout,
    Gone,
    Shutdown,
}

pub struct Peer {
    pub id: i32,
    /// What a request to cancel must know.
    pub secret: i32,
    pub socket: Arc<TcpStream>,
    arrived: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The session's engine, once the client has logged in.
    engine: Option<Engine>,
    is_busy: bool,
    deadline: Option<Instant>,
    stop: Option<Stop>,
}

impl Peer {
    /// Names the engine that a cancellation interrupts.
    pub fn use_engine(&self, engine: &Engine) {
        self.state.lock().engine = Some(engine.clone());
    }

    /// Starts work that can be cancelled, or starts its clock again.
    pub fn begin_work(&self, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        state.is_busy = true;
        state.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// Ends the work, and says why it was stopped if it was.
    pub fn end_work(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.is_busy = false;
        let stop = state.stop;
        state.stop.take_if(|stop| matches!(stop, Stop::Request | Stop::Timeout));
        explain(stop)
    }

    /// Fails if the work is being stopped.
    pub fn check(&self) -> Result<()> {
        explain(self.state.lock().stop)
    }

    fn watch(&self) {
        let mut state = self.state.lock();
        if state.engine.is_none() && self.arrived.elapsed() > LOGIN_TIME {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        if !state.is_busy {
            return;
        }
        let is_late = state.deadline.is_some_and(|deadline| deadline < Instant::now());
        let stop = state.stop.or(is_late.then_some(Stop::Timeout)).or_else(|| self.has_hung_up().then_some(Stop::Gone));
        // The engine forgets an interruption as a statement starts, so it is repeated until the work ends.
        if let Some(stop) = stop {
            state.interrupt(stop);
        }
    }

    /// Whether the client has closed its end, even behind messages that are not yet read.
    fn has_hung_up(&self) -> bool {
        #[cfg(target_os = "linux")]
        const HUNG_UP: PollFlags = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
        #[cfg(not(target_os = "linux"))]
        const HUNG_UP: PollFlags = PollFlags::POLLHUP;
        poll(&mut [PollFd::new(self.socket.as_fd(), HUNG_UP)], PollTimeout::ZERO) == Ok(1)
    }
}

impl State {
    fn interrupt(&mut self, stop: Stop) {
        self.stop = Some(stop);
        self.engine.iter().for_each(Engine::interrupt);
    }
}

fn explain(stop: Option<Stop>) -> Result<()> {
    Err(match stop {
        None => return Ok(()),
        Some(Stop::Request) => Failure::new(code::CANCELLED, "canceling statement due to user request"),
        Some(Stop::Timeout) => Failure::new(code::CANCELLED, "canceling statement due to statement timeout"),
        Some(Stop::Gone) => Failure::fatal(code::CONNECTION_FAILURE, "the client closed the connection"),
        Some(Stop::Shutdown) => Failure::fatal(code::SHUTDOWN, "the server is shutting down"),
    })
}

/// The open connections.
#[derive(Default)]
pub struct Peers {
    by_id: Mutex<HashMap<i32, Arc<Peer>>>,
    arrivals: AtomicU32,
}

impl Peers {
    /// Takes a connection, unless too many are still logging in.
    pub fn add(&self, socket: TcpStream) -> Option<Arc<Peer>> {
        let mut peers = self.by_id.lock();
        let id = (self.arrivals.fetch_add(1, Relaxed) % i32::MAX as u32) as i32 + 1;
        if peers.len() - sessions(&peers) >= MAX_ARRIVALS || peers.contains_key(&id) {
            return None;
        }
        let peer = Peer {
            id,
            secret: rand::random(),
            socket: socket.into(),
            arrived: Instant::now(),
            state: Mutex::default(),
        };
        Some(peers.entry(id).or_insert(peer.into()).clone())
    }

    /// Counts a connection that has logged in as a session.
    pub fn admit(&self, peer: &Peer, engine: &Engine) -> Result<()> {
        let peers = self.by_id.lock();
        if sessions(&peers) >= MAX_SESSIONS {
            let message = format!("the server has {MAX_SESSIONS} clients, which is the limit");
            return Err(Failure::fatal(code::TOO_MANY_CONNECTIONS, message));
        }
        peer.use_engine(engine);
        Ok(())
    }

    pub fn remove(&self, id: i32) {
        self.by_id.lock().remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.lock().is_empty()
    }

    /// Cancels a connection's statement. A wrong secret, or a connection that is idle, is passed over.
    pub fn cancel(&self, id: i32, secret: i32) {
        if let Some(peer) = self.by_id.lock().get(&id).filter(|peer| peer.secret == secret) {
            let mut state = peer.state.lock();
            if state.is_busy && state.stop.is_none() {
                state.interrupt(Stop::Request);
            }
        }
    }

    /// Stops the statements whose time is up or whose client has gone, and ends logins that take too long.
    pub fn watch(&self) {
        self.by_id.lock().values().for_each(|peer| peer.watch());
    }

    /// Has every connection say farewell and end.
    pub fn shut_down(&self) {
        for peer in self.by_id.lock().values() {
            peer.state.lock().interrupt(Stop::Shutdown);
            let _ = peer.socket.shutdown(Shutdown::Read);
        }
    }
}

fn sessions(peers: &HashMap<i32, Arc<Peer>>) -> usize {
    peers.values().filter(|peer| peer.state.lock().engine.is_some()).count()
}
