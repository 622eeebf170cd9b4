//! Makes all of a process's links. Each calls those before it until they answer, so they may start in any order.

use std::collections::{HashMap, VecDeque};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Once};
use std::time::Duration;

use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::handshake::{Hello, Purpose, Refusal, Terms, shake};
use crate::link::{Link, SILENCE, Sealed};
use crate::watch::Watch;

/// How often a node that does not answer is called.
const REDIAL: Duration = Duration::from_millis(50);
/// How long nodes are missing before the user is told.
const PATIENCE: Duration = Duration::from_secs(5);
/// The handshakes that may be under way. One more ends the oldest, so strangers who say nothing keep no node out.
const MOST_CALLERS: usize = 128;

/// A process's links.
pub struct Mesh {
    /// For timely, one to each node but itself.
    pub exchange: Vec<Option<Link>>,
    /// On node 0, one for each other node. On those, one.
    pub lines: Vec<Line>,
    /// The workers of each node: as many as the least has.
    pub threads: usize,
}

/// The links between node 0 and another.
pub struct Line {
    /// For what all workers must do in the same order. Whoever sends may have to wait.
    pub orders: Link,
    /// For all else. It is always read.
    pub talk: Link,
}

type Made = Result<(Sealed, Hello, Purpose)>;

fn purposes(a: usize, b: usize) -> &'static [Purpose] {
    &[Purpose::Exchange, Purpose::Orders, Purpose::Talk][..if a.min(b) == 0 { 3 } else { 1 }]
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("tailrace-join".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}

impl Mesh {
    /// Waits for every other node, however long.
    pub fn join(terms: &Terms, watch: &Arc<Watch>, notify: &Notify) -> Result<Mesh> {
        let (own, nodes, (made, arrivals)) = (watch.node, watch.addresses.len(), sync_channel::<Made>(0));
        let listener = TcpListener::bind(&watch.addresses[own]).map_err(|error| {
            Error::io(format!("listen on {}", watch.addresses[own]), error)
                .hint("the address in --cluster that --node picks must be one of this machine's, and free")
        })?;
        let shared = || (terms.clone(), watch.clone(), made.clone());
        let ((own_terms, own_watch, sender), warn) = (shared(), notify.clone());
        spawn(move || answer(&listener, &own_terms.into(), &own_watch, &sender, &warn))?;
        for (node, purpose) in (0..own).flat_map(|node| purposes(node, own).iter().map(move |purpose| (node, *purpose)))
        {
            let (terms, watch, made) = shared();
            spawn(move || _ = made.send(call(node, purpose, &terms, &watch)))?;
        }
        let (mut links, mut threads, mut has_told) = (HashMap::new(), terms.threads, false);
        loop {
            let lacks = |node: &usize| purposes(*node, own).iter().any(|own| !links.contains_key(&(*node, *own)));
            let missing = Vec::from_iter((0..nodes).filter(|node| *node != own).filter(lacks));
            if missing.is_empty() {
                break;
            }
            let Ok(arrival) = arrivals.recv_timeout(PATIENCE) else {
                let names = Vec::from_iter(missing.into_iter().map(|node| watch.name(node)));
                if !std::mem::replace(&mut has_told, true) {
                    notify(format!("still waiting for {}", names.join(", ")));
                }
                continue;
            };
            let (sealed, hello, purpose) = arrival?;
            let link = Link::new(sealed, hello.node, watch).map_err(|error| Error::io("start a thread", error))?;
            links.insert((hello.node, purpose), link);
            threads = threads.min(hello.threads);
        }
        watch.is_whole.store(true, Relaxed);
        if threads < terms.threads {
            notify(format!("every node runs as many threads as the one with the fewest, which has {threads}"));
        }
        let mut take = |node, purpose| links.remove(&(node, purpose));
        let line = |node| Some(Line { orders: take(node, Purpose::Orders)?, talk: take(node, Purpose::Talk)? });
        let lines = (0..nodes).filter_map(line).collect();
        Ok(Mesh { exchange: (0..nodes).map(|node| take(node, Purpose::Exchange)).collect(), lines, threads })
    }
}

fn call(node: usize, purpose: Purpose, terms: &Terms, watch: &Watch) -> Made {
    loop {
        let mut places = watch.addresses[node].to_socket_addrs().into_iter().flatten();
        let socket = places.find_map(|place| TcpStream::connect_timeout(&place, SILENCE).ok());
        match socket.map(|socket| shake(socket, Some(purpose), terms, watch)) {
            Some(Ok((sealed, hello))) if hello.node == node => return Ok((sealed, hello, purpose)),
            Some(Ok((_, hello))) => {
                let message = format!("node {} answers at the address of {}", hello.node, watch.name(node));
                return Err(Error::query(message).hint("give each node an address of its own"));
            }
            Some(Err(Refusal::Terms(error))) => return Err(error),
            Some(Err(Refusal::Secret)) => {
                return Err(Error::query(format!("{} has a different secret", watch.name(node)))
                    .hint("set TAILRACE_CLUSTER_SECRET to the same value for every process"));
            }
            Some(Err(Refusal::Broken)) | None => std::thread::sleep(REDIAL),
        }
    }
}

/// Takes calls for as long as the process lasts. Once the cluster is whole, it drops them all.
fn answer(listener: &TcpListener, terms: &Arc<Terms>, watch: &Arc<Watch>, made: &SyncSender<Made>, notify: &Notify) {
    let (mut callers, told) = (VecDeque::<std::sync::Weak<TcpStream>>::new(), Arc::new(Once::new()));
    for socket in listener.incoming() {
        let Ok((same, socket)) = socket.and_then(|socket| Ok((Arc::new(socket.try_clone()?), socket))) else {
            std::thread::sleep(REDIAL);
            continue;
        };
        callers.retain(|caller| caller.strong_count() > 0);
        if callers.len() >= MOST_CALLERS {
            callers.pop_front().and_then(|oldest| oldest.upgrade()?.shutdown(Shutdown::Both).ok());
        }
        if watch.is_whole.load(Relaxed) {
            continue;
        }
        callers.push_back(Arc::downgrade(&same));
        let (terms, watch, made, notify, told) =
            (terms.clone(), watch.clone(), made.clone(), notify.clone(), told.clone());
        let _ = spawn(move || {
            let outcome = shake(socket, None, &terms, &watch);
            drop(same);
            match outcome {
                Ok((sealed, hello)) => _ = hello.purpose.map(|purpose| made.send(Ok((sealed, hello, purpose))).is_ok()),
                Err(Refusal::Terms(error)) => _ = made.send(Err(error)),
                Err(Refusal::Secret) => {
                    told.call_once(|| notify("a process with a different secret has called, and was dropped".into()))
                }
                Err(Refusal::Broken) => {}
            }
        });
    }
}
