//! The leader's end of delegation, which runs on the reader's thread.

use std::sync::Arc;

use tailrace_common::Result;
use tailrace_plan::sink::Handover;

use super::{DelegationRequest, Request, SinkOffer, Written};
use crate::exchange::peers::{Peers, PendingResponse};
use crate::sink::finisher::OutputFinisher;
use crate::sink::queue::ResultQueue;

/// The parts that followers have written since they last handed any over.
#[derive(Default)]
pub struct Handovers {
    /// The number of rows in all the parts.
    pub rows: u64,
    /// The parts, each list with the name of the sink that must commit it.
    pub parts: Vec<(String, Handover)>,
}

/// The followers that write some of their own rows.
pub struct Delegates {
    peers: Arc<Peers>,
    processes: Vec<usize>,
}

impl Delegates {
    /// Returns an empty list.
    pub fn new(peers: Arc<Peers>) -> Delegates {
        Delegates { peers, processes: vec![] }
    }

    fn ask(&self, process: usize, request: Request) -> PendingResponse {
        self.peers.request(process, |number| DelegationRequest(number, request))
    }

    /// Offers sinks to every follower, and tells the queue which lanes will bring it no rows.
    pub fn offer(&mut self, offers: &[SinkOffer], results: &ResultQueue) -> Result<()> {
        let ask = |process: usize| (process, self.ask(process, Request::Offer(offers.to_vec())));
        let responses = Vec::from_iter((1..self.peers.processes).map(ask));
        for (process, response) in responses {
            let outputs: Vec<usize> = response.wait()?;
            if !outputs.is_empty() {
                results.delegate(process, &outputs);
                self.processes.push(process);
            }
        }
        Ok(())
    }

    /// Has the delegates finish their parts and begin to secure them, and counts their rows in `finishers`. The reader
    /// must be at a barrier, or must read no more.
    pub fn collect(&self, finishers: &mut [OutputFinisher]) -> Result<Handovers> {
        let ask = |process: &usize| (*process, self.ask(*process, Request::HandOver));
        let responses = Vec::from_iter(self.processes.iter().map(ask));
        let mut handovers = Handovers::default();
        for (process, response) in responses {
            let written: Written = response.wait()?;
            for (finisher, rows) in finishers.iter_mut().zip(written.rows) {
                finisher.passed += rows;
                handovers.rows += rows as u64;
            }
            for (name, parts) in written.parts {
                let secured = self.ask(process, Request::Secure(name.clone()));
                handovers.parts.push((name, Handover { parts, secure: Box::new(move || secured.wait::<()>()) }));
            }
        }
        Ok(handovers)
    }

    /// Waits until the delegates have stopped writing. The job must have ended, or have been cancelled.
    pub fn close(&self) {
        let responses = Vec::from_iter(self.processes.iter().map(|process| self.ask(*process, Request::Close)));
        for response in responses {
            let _ = response.wait::<()>();
        }
    }
}
