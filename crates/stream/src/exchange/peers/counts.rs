//! What a follower has counted, on its way to the leader's report and gauges.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Word;
use crate::execution::Execution;
use crate::report::{Kind, Tally};

/// What has been counted since the last.
#[derive(Serialize, Deserialize)]
pub struct Counts {
    rows_read: u64,
    bytes_read: u64,
    gauges: Vec<(usize, [u64; 5])>,
    tallies: BTreeMap<(u64, Kind), Tally>,
    /// The operators whose input since the last checkpoint has grown too long to keep.
    overlong: Vec<usize>,
}

#[derive(Default)]
pub struct Unsent {
    /// By epoch.
    pub tallies: BTreeMap<(u64, Kind), Tally>,
    /// What the counts were when they were last sent.
    rows_read: u64,
    bytes_read: u64,
    gauges: Vec<[u64; 5]>,
}

impl Execution {
    /// The leader must have these before it knows that an epoch has ended here.
    pub(crate) fn send_counts(&self) {
        let since = |sent: &mut u64, now: u64| now.wrapping_sub(std::mem::replace(sent, now));
        let unsent = &mut *self.unsent.lock();
        unsent.gauges.resize(self.gauges.len(), [0; 5]);
        let moved = unsent.gauges.iter_mut().zip(self.gauges.iter().map(|metrics| metrics.counts()));
        let moved = moved.map(|(sent, now)| std::array::from_fn(|at| since(&mut sent[at], now[at])));
        self.crew.tell(&Word::Counts(Counts {
            gauges: moved.enumerate().filter(|(_, counts)| *counts != [0; 5]).collect(),
            rows_read: since(&mut unsent.rows_read, self.report.rows_read.load(Relaxed)),
            bytes_read: since(&mut unsent.bytes_read, self.report.bytes_read.load(Relaxed)),
            tallies: std::mem::take(&mut unsent.tallies),
            overlong: (0..self.stations.len()).filter(|at| self.stations[*at].ledger.is_overlong()).collect(),
        }));
    }

    pub(super) fn add_counts(&self, Counts { rows_read, bytes_read, gauges, tallies, overlong }: Counts) {
        self.report.rows_read.fetch_add(rows_read, Relaxed);
        self.report.bytes_read.fetch_add(bytes_read, Relaxed);
        gauges.into_iter().for_each(|(at, counts)| self.gauges[at].add(counts));
        overlong.into_iter().for_each(|at| self.stations[at].ledger.give_up());
        for ((epoch, kind), tally) in tallies {
            self.tally(kind, epoch, tally.rows, |own| own.merge(tally));
        }
    }
}
