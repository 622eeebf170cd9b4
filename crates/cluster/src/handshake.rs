//! The handshake, in which two processes prove the secret to each other and check that their settings agree.

use std::io::{self, Write};
use std::net::TcpStream;

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result};

use crate::link::{EncryptedStream, read_frame};
use crate::monitor::{LinkMonitor, SILENCE};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PROLOGUE: &[u8] = b"tailrace cluster";
/// The length of a handshake message: a public key and an authentication tag.
const MESSAGE_BYTES: usize = 48;

/// The settings with which a process joins a cluster.
#[derive(Clone)]
pub struct NodeSettings {
    /// The cluster's shared secret.
    pub secret: Vec<u8>,
    /// The version of Tailrace, which must be the same on every node.
    pub version: String,
    /// The statements to run, which must be the same on every node.
    pub script: String,
    /// True if state is kept, which must be the same on every node.
    pub has_state: bool,
    /// The most worker threads that this process can run.
    pub threads: usize,
}

/// What a connection is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Exchange,
    Commands,
    Control,
}

/// The first message that each side sends once the secret is proved. It is JSON, so that every version can read its
/// `version`.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    version: String,
    script: [u8; 32],
    cluster: [u8; 32],
    has_state: bool,
    pub threads: usize,
    pub node: usize,
    /// What the connection is for. Only the side that connected sets it.
    pub purpose: Option<Purpose>,
}

/// Why a handshake failed.
pub enum HandshakeError {
    /// The secrets differ.
    Secret,
    /// The peer knows the secret, but cannot be in this cluster.
    Mismatch(Error),
    /// The peer is not Tailrace, or the connection was lost.
    Broken,
}

impl From<io::Error> for HandshakeError {
    fn from(_: io::Error) -> HandshakeError {
        HandshakeError::Broken
    }
}

impl From<snow::Error> for HandshakeError {
    fn from(_: snow::Error) -> HandshakeError {
        HandshakeError::Broken
    }
}

/// Returns the SHA-256 digest of `bytes`.
fn digest(bytes: &[u8]) -> [u8; 32] {
    std::array::from_fn({
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        move |at| digest.as_ref()[at]
    })
}

/// Runs the handshake, as the initiator if there is a `purpose` and as the responder if not.
pub fn handshake(
    mut socket: TcpStream,
    purpose: Option<Purpose>,
    settings: &NodeSettings,
    monitor: &LinkMonitor,
) -> Result<(EncryptedStream, Hello), HandshakeError> {
    socket.set_nodelay(true).and(socket.set_read_timeout(Some(SILENCE)))?;
    let key = digest(&settings.secret);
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
            [] if purpose.is_some() => return Err(HandshakeError::Secret),
            message if message.len() != MESSAGE_BYTES => return Err(HandshakeError::Broken),
            message if state.read_message(message, &mut [0; MESSAGE_BYTES]).is_ok() => {}
            // An empty frame tells the initiator that the secrets differ.
            _ => return Err(socket.write_all(&[0, 0]).map_or(HandshakeError::Broken, |()| HandshakeError::Secret)),
        }
    }
    // The first message may be a replay of an old one. Only the `Hello` proves that the initiator has the keys.
    let sealed = EncryptedStream::new(socket, state.into_stateless_transport_mode()?)?;
    let ours = hello(settings, monitor, purpose);
    let theirs = sealed.exchange(&serde_json::to_vec(&ours).map_err(io::Error::other)?)?;
    agree(&ours, &theirs, monitor).map(|theirs| (sealed, theirs)).map_err(HandshakeError::Mismatch)
}

fn hello(settings: &NodeSettings, monitor: &LinkMonitor, purpose: Option<Purpose>) -> Hello {
    Hello {
        version: settings.version.clone(),
        script: digest(settings.script.as_bytes()),
        cluster: digest(monitor.addresses.join(",").as_bytes()),
        has_state: settings.has_state,
        threads: settings.threads,
        node: monitor.node,
        purpose,
    }
}

fn agree(ours: &Hello, theirs: &[u8], monitor: &LinkMonitor) -> Result<Hello> {
    let said: serde_json::Value = serde_json::from_slice(theirs).unwrap_or_default();
    let refuse = |what: String, cure: &str| Error::query(format!("node {} {what}", said["node"])).hint(cure);
    let Some(theirs) = Hello::deserialize(&said).ok().filter(|theirs| theirs.version == ours.version) else {
        let what = format!("runs version {} of Tailrace, and this node \"{}\"", said["version"], ours.version);
        return Err(refuse(what, "install the same version on every node"));
    };
    let (what, cure) = match () {
        _ if theirs.cluster != ours.cluster || theirs.node >= monitor.addresses.len() => {
            ("has a different cluster list", "give every process the same --cluster")
        }
        _ if theirs.script != ours.script => {
            ("has a different command or script", "give every process the same command, but for --node")
        }
        _ if theirs.has_state != ours.has_state => {
            ("differs in having --state", "give it to every process, or to none")
        }
        _ if theirs.node == ours.node => ("is there twice", "give each process a --node of its own"),
        _ => return Ok(theirs),
    };
    Err(refuse(what.into(), cure))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// Returns the outcome of a handshake for the initiator, whose settings `change` alters, and for the responder.
    fn meet(change: fn(&mut NodeSettings)) -> [String; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, script) = (listener.local_addr().unwrap(), "SELECT 1".into());
        let settings =
            NodeSettings { secret: b"sesame".into(), version: "1".into(), script, has_state: false, threads: 1 };
        let outcome = |socket, purpose, settings: &NodeSettings, node| match handshake(
            socket,
            purpose,
            settings,
            &LinkMonitor::new(vec!["a".into(), "b".into()], node, drop),
        ) {
            Ok((_, hello)) => format!("node {}", hello.node),
            Err(HandshakeError::Mismatch(error)) => error.message().into(),
            Err(HandshakeError::Secret) => "secret".into(),
            Err(HandshakeError::Broken) => "broken".into(),
        };
        let mut changed = settings.clone();
        change(&mut changed);
        std::thread::scope(|scope| {
            let called = scope.spawn(|| outcome(listener.accept().unwrap().0, None, &settings, 0));
            [outcome(TcpStream::connect(address).unwrap(), Some(Purpose::Control), &changed, 1), called.join().unwrap()]
        })
    }

    #[test]
    fn both_sides_say_what_differs() {
        assert_eq!(meet(|settings| settings.threads = 4), ["node 0", "node 1"]);
        assert_eq!(meet(|settings| settings.secret.push(0)), ["secret", "secret"]);
        assert_eq!(
            meet(|settings| settings.version = "2".into()),
            [
                "node 0 runs version \"1\" of Tailrace, and this node \"2\"",
                "node 1 runs version \"2\" of Tailrace, and this node \"1\""
            ]
        );
    }
}
