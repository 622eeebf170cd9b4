//! Makes all of a process's links. Each node dials the nodes before it until they answer, so they may start in any
//! order.

use std::collections::{HashMap, VecDeque};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Once};
use std::time::Duration;

use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::handshake::{HandshakeError, Hello, NodeSettings, Purpose, handshake};
use crate::link::{EncryptedStream, Link};
use crate::monitor::{LinkMonitor, SILENCE};

/// How often a node that does not answer is dialled again.
const REDIAL: Duration = Duration::from_millis(50);
/// How long nodes are missing before the user is told.
const NOTICE_DELAY: Duration = Duration::from_secs(5);
/// The most handshakes under way at once. One more ends the oldest, so silent strangers cannot keep a node out.
const MOST_CALLERS: usize = 128;

/// A process's links.
pub struct Mesh {
    /// The link to each other node, for timely's exchange.
    pub exchange: Vec<Option<Link>>,
    /// The links between leader and followers: on node 0 a pair for each other node, and on those one pair.
    pub leader_links: Vec<LeaderLinks>,
    /// The number of workers on every node, which is the least that any node offers.
    pub threads: usize,
}

/// The links between node 0 and another.
pub struct LeaderLinks {
    /// Carries what all workers must do in the same order. A sender may block.
    pub commands: Link,
    /// Carries all other messages. It is always being read.
    pub control: Link,
}

type Connected = Result<(EncryptedStream, Hello, Purpose)>;

fn purposes(a: usize, b: usize) -> &'static [Purpose] {
    &[Purpose::Exchange, Purpose::Commands, Purpose::Control][..if a.min(b) == 0 { 3 } else { 1 }]
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("tailrace-join".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}

impl Mesh {
    /// Connects to every other node, and waits for them without a time limit.
    pub fn join(settings: &NodeSettings, monitor: &Arc<LinkMonitor>, notify: &Notify) -> Result<Mesh> {
        let this_node = monitor.node;
        let nodes = monitor.addresses.len();
        let (made, arrivals) = sync_channel::<Connected>(0);
        let listener = TcpListener::bind(&monitor.addresses[this_node]).map_err(|error| {
            Error::io(format!("listen on {}", monitor.addresses[this_node]), error)
                .hint("the address in --cluster that --node picks must be one of this machine's, and free")
        })?;
        let shared = || (settings.clone(), monitor.clone(), made.clone());
        let (listener_settings, listener_monitor, sender) = shared();
        let warn = notify.clone();
        spawn(move || accept(&listener, &listener_settings.into(), &listener_monitor, &sender, &warn))?;
        for (node, purpose) in
            (0..this_node).flat_map(|node| purposes(node, this_node).iter().map(move |purpose| (node, *purpose)))
        {
            let (settings, monitor, made) = shared();
            spawn(move || _ = made.send(dial(node, purpose, &settings, &monitor)))?;
        }
        let mut links = HashMap::new();
        let mut threads = settings.threads;
        let mut has_told = false;
        loop {
            let lacks =
                |node: &usize| purposes(*node, this_node).iter().any(|purpose| !links.contains_key(&(*node, *purpose)));
            let missing = Vec::from_iter((0..nodes).filter(|node| *node != this_node).filter(lacks));
            if missing.is_empty() {
                break;
            }
            let Ok(arrival) = arrivals.recv_timeout(NOTICE_DELAY) else {
                let names = Vec::from_iter(missing.into_iter().map(|node| monitor.name(node)));
                if !std::mem::replace(&mut has_told, true) {
                    notify(format!("still waiting for {}", names.join(", ")));
                }
                continue;
            };
            let (sealed, hello, purpose) = arrival?;
            let link = Link::new(sealed, hello.node, monitor).map_err(|error| Error::io("start a thread", error))?;
            links.insert((hello.node, purpose), link);
            threads = threads.min(hello.threads);
        }
        monitor.is_complete.store(true, Relaxed);
        if threads < settings.threads {
            notify(format!("every node runs as many threads as the one with the fewest, which has {threads}"));
        }
        let mut take = |node, purpose| links.remove(&(node, purpose));
        let line = |node| {
            Some(LeaderLinks { commands: take(node, Purpose::Commands)?, control: take(node, Purpose::Control)? })
        };
        let leader_links = (0..nodes).filter_map(line).collect();
        Ok(Mesh { exchange: (0..nodes).map(|node| take(node, Purpose::Exchange)).collect(), leader_links, threads })
    }
}

fn dial(node: usize, purpose: Purpose, settings: &NodeSettings, monitor: &LinkMonitor) -> Connected {
    loop {
        let mut addresses = monitor.addresses[node].to_socket_addrs().into_iter().flatten();
        let socket = addresses.find_map(|address| TcpStream::connect_timeout(&address, SILENCE).ok());
        match socket.map(|socket| handshake(socket, Some(purpose), settings, monitor)) {
            Some(Ok((sealed, hello))) if hello.node == node => return Ok((sealed, hello, purpose)),
            Some(Ok((_, hello))) => {
                let message = format!("node {} answers at the address of {}", hello.node, monitor.name(node));
                return Err(Error::query(message).hint("give each node an address of its own"));
            }
            Some(Err(HandshakeError::Mismatch(error))) => return Err(error),
            Some(Err(HandshakeError::Secret)) => {
                return Err(Error::query(format!("{} has a different secret", monitor.name(node)))
                    .hint("set TAILRACE_CLUSTER_SECRET to the same value for every process"));
            }
            Some(Err(HandshakeError::Broken)) | None => std::thread::sleep(REDIAL),
        }
    }
}

/// Accepts connections for as long as the process lasts. Once every node has joined, new ones are dropped.
fn accept(
    listener: &TcpListener,
    settings: &Arc<NodeSettings>,
    monitor: &Arc<LinkMonitor>,
    made: &SyncSender<Connected>,
    notify: &Notify,
) {
    let mut callers = VecDeque::<std::sync::Weak<TcpStream>>::new();
    let told = Arc::new(Once::new());
    for socket in listener.incoming() {
        let Ok((same, socket)) = socket.and_then(|socket| Ok((Arc::new(socket.try_clone()?), socket))) else {
            std::thread::sleep(REDIAL);
            continue;
        };
        callers.retain(|caller| caller.strong_count() > 0);
        if callers.len() >= MOST_CALLERS {
            callers.pop_front().and_then(|oldest| oldest.upgrade()?.shutdown(Shutdown::Both).ok());
        }
        if monitor.is_complete.load(Relaxed) {
            continue;
        }
        callers.push_back(Arc::downgrade(&same));
        let (settings, monitor, made, notify, told) =
            (settings.clone(), monitor.clone(), made.clone(), notify.clone(), told.clone());
        let _ = spawn(move || {
            let outcome = handshake(socket, None, &settings, &monitor);
            drop(same);
            match outcome {
                Ok((sealed, hello)) => _ = hello.purpose.map(|purpose| made.send(Ok((sealed, hello, purpose))).is_ok()),
                Err(HandshakeError::Mismatch(error)) => _ = made.send(Err(error)),
                Err(HandshakeError::Secret) => {
                    told.call_once(|| notify("a process with a different secret has called, and was dropped".into()))
                }
                Err(HandshakeError::Broken) => {}
            }
        });
    }
}
