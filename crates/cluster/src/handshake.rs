//! How two processes prove the secret to each other, and find that they belong together.

use std::io::{self, Write};
use std::net::TcpStream;

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result};

use crate::link::{SILENCE, Sealed, read_frame};
use crate::watch::Watch;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PROLOGUE: &[u8] = b"tailrace cluster";
/// A key and a tag.
const MESSAGE_BYTES: usize = 48;

/// What a process comes to a cluster with.
#[derive(Clone)]
pub struct Terms {
    /// What every process must know.
    pub secret: Vec<u8>,
    /// What must be the same in all: the build, the statements, and whether state is kept.
    pub version: String,
    #[allow(missing_docs)]
    pub script: String,
    #[allow(missing_docs)]
    pub has_state: bool,
    /// The most workers that it runs.
    pub threads: usize,
}

/// What a connection is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Exchange,
    Orders,
    Talk,
}

/// The first thing that each says once the secret is proved. It is JSON, so that every version can read its `version`.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    version: String,
    script: [u8; 32],
    cluster: [u8; 32],
    has_state: bool,
    pub threads: usize,
    pub node: usize,
    /// From the one that has called.
    pub purpose: Option<Purpose>,
}

/// Why there is no link.
pub enum Refusal {
    /// The secrets differ.
    Secret,
    /// The peer knows the secret, but cannot be in this cluster.
    Terms(Error),
    /// It is no Tailrace, or it has gone.
    Broken,
}

impl From<io::Error> for Refusal {
    fn from(_: io::Error) -> Refusal {
        Refusal::Broken
    }
}

impl From<snow::Error> for Refusal {
    fn from(_: snow::Error) -> Refusal {
        Refusal::Broken
    }
}

/// SHA-256.
fn digest(bytes: &[u8]) -> [u8; 32] {
    std::array::from_fn({
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        move |at| digest.as_ref()[at]
    })
}

/// Shakes hands, as the one that has called if it has a `purpose`.
pub fn shake(
    mut socket: TcpStream,
    purpose: Option<Purpose>,
    terms: &Terms,
    watch: &Watch,
) -> Result<(Sealed, Hello), Refusal> {
    socket.set_nodelay(true).and(socket.set_read_timeout(Some(SILENCE)))?;
    let key = digest(&terms.secret);
    let builder = snow::Builder::new(PROTOCOL.parse()?).prologue(PROLOGUE)?.psk(0, &key)?;
    let mut state = if purpose.is_some() { builder.build_initiator() } else { builder.build_responder() }?;
    while !state.is_handshake_finished() {
        let mut room = [0; 2 * MESSAGE_BYTES];
        if state.is_my_turn() {
            let length = state.write_message(&[], &mut room[2..])?;
            room[..2].copy_from_slice(&(length as u16).to_be_bytes());
            socket.write_all(&room[..2 + length])?;
            continue;
        }
        match read_frame(&mut socket, &mut room[..MESSAGE_BYTES])? {
            [] if purpose.is_some() => return Err(Refusal::Secret),
            message if message.len() != MESSAGE_BYTES => return Err(Refusal::Broken),
            message if state.read_message(message, &mut [0; MESSAGE_BYTES]).is_ok() => {}
            // An empty frame says so.
            _ => return Err(socket.write_all(&[0, 0]).map_or(Refusal::Broken, |()| Refusal::Secret)),
        }
    }
    // The first message may be a copy of an old one. Only the greeting proves that the caller has the keys.
    let (sealed, own) = (Sealed::new(socket, state.into_stateless_transport_mode()?)?, hello(terms, watch, purpose));
    let theirs = sealed.swap(&serde_json::to_vec(&own).map_err(io::Error::other)?)?;
    agree(&own, &theirs, watch).map(|theirs| (sealed, theirs)).map_err(Refusal::Terms)
}

fn hello(terms: &Terms, watch: &Watch, purpose: Option<Purpose>) -> Hello {
    Hello {
        version: terms.version.clone(),
        script: digest(terms.script.as_bytes()),
        cluster: digest(watch.addresses.join(",").as_bytes()),
        has_state: terms.has_state,
        threads: terms.threads,
        node: watch.node,
        purpose,
    }
}

fn agree(own: &Hello, theirs: &[u8], watch: &Watch) -> Result<Hello> {
    let said: serde_json::Value = serde_json::from_slice(theirs).unwrap_or_default();
    let refuse = |what: String, cure: &str| Error::query(format!("node {} {what}", said["node"])).hint(cure);
    let Some(theirs) = Hello::deserialize(&said).ok().filter(|theirs| theirs.version == own.version) else {
        let what = format!("runs version {} of Tailrace, and this node \"{}\"", said["version"], own.version);
        return Err(refuse(what, "install the same version on every node"));
    };
    let (what, cure) = match () {
        _ if theirs.cluster != own.cluster || theirs.node >= watch.addresses.len() => {
            ("has a different cluster list", "give every process the same --cluster")
        }
        _ if theirs.script != own.script => {
            ("has a different command or script", "give every process the same command, but for --node")
        }
        _ if theirs.has_state != own.has_state => ("differs in having --state", "give it to every process, or to none"),
        _ if theirs.node == own.node => ("is there twice", "give each process a --node of its own"),
        _ => return Ok(theirs),
    };
    Err(refuse(what.into(), cure))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// What the caller and the called each make of the other.
    fn meet(change: fn(&mut Terms)) -> [String; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, script) = (listener.local_addr().unwrap(), "SELECT 1".into());
        let terms = Terms { secret: b"sesame".into(), version: "1".into(), script, has_state: false, threads: 1 };
        let outcome = |socket, purpose, terms: &Terms, node| match shake(
            socket,
            purpose,
            terms,
            &Watch::new(vec!["a".into(), "b".into()], node, drop),
        ) {
            Ok((_, hello)) => format!("node {}", hello.node),
            Err(Refusal::Terms(error)) => error.message().into(),
            Err(Refusal::Secret) => "secret".into(),
            Err(Refusal::Broken) => "broken".into(),
        };
        let mut changed = terms.clone();
        change(&mut changed);
        std::thread::scope(|scope| {
            let called = scope.spawn(|| outcome(listener.accept().unwrap().0, None, &terms, 0));
            [outcome(TcpStream::connect(address).unwrap(), Some(Purpose::Talk), &changed, 1), called.join().unwrap()]
        })
    }

    #[test]
    fn both_sides_say_what_differs() {
        assert_eq!(meet(|terms| terms.threads = 4), ["node 0", "node 1"]);
        assert_eq!(meet(|terms| terms.secret.push(0)), ["secret", "secret"]);
        assert_eq!(
            meet(|terms| terms.version = "2".into()),
            [
                "node 0 runs version \"1\" of Tailrace, and this node \"2\"",
                "node 1 runs version \"2\" of Tailrace, and this node \"1\""
            ]
        );
    }
}
