//! Runs the SQL tests on a cluster. Each follower is another process of this test binary.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tailrace::frontend::cluster::{Member, NodeSettings, part};

use crate::{MODES, check_files, run_file};

const TEST: &str = "cluster::sql_files_give_their_answers_on_three_processes";
/// The environment variable that makes a process a follower. It has the node, its threads, and every node's address.
const ROLE: &str = "SQL_TEST_FOLLOWER";

fn join(node: usize, threads: usize, addresses: Vec<String>) -> Member {
    let terms =
        NodeSettings { secret: b"sesame".into(), version: "1".into(), script: "".into(), has_state: false, threads };
    let on_loss = move |error| {
        std::io::Write::write_all(&mut std::io::stderr(), format!("node {node}: {error}\n").as_bytes()).unwrap();
        std::process::exit(1)
    };
    Member::join(addresses, node, &terms, Arc::new(drop), on_loss).unwrap()
}

/// Returns a free address on loopback. Its port is below the ephemeral range, so that no outgoing connection can take
/// it before its node listens.
fn free_address() -> String {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || format!("127.0.0.1:{}", 10_000 + (std::process::id() * 500 + TRIED.fetch_add(1, Relaxed)) % 10_000);
    std::iter::repeat_with(next).find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

struct Follower(Child);

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn sql_files_give_their_answers_on_three_processes() {
    if let Ok(role) = std::env::var(ROLE) {
        let mut words = role.split(' ').map(String::from);
        let [node, threads] = [(); 2].map(|()| words.next().unwrap().parse().unwrap());
        return assert_eq!(join(node, threads, words.collect()).follow(None, drop).unwrap(), None);
    }
    check_files(|file| {
        MODES[..2].iter().find_map(|&mode| {
            let addresses = [(); 3].map(|()| free_address());
            let _followers = [1, 2].map(|node| {
                let mut command = Command::new(std::env::current_exe().unwrap());
                command.args(["--exact", TEST]).env(ROLE, format!("{node} {} {}", mode.0, addresses.join(" ")));
                Follower(command.stdout(Stdio::null()).spawn().unwrap())
            });
            let engine = join(0, mode.0, addresses.into()).lead().unwrap();
            let fault = run_file(file, &engine, mode);
            part(&engine, None);
            fault
        })
    });
}
