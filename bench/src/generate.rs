//! Writes the rows of `tpchgen` and `nexmark` as text: a file for each table, with `|` between values.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::{Auction, Bid, Event, Person};
use tailrace::arrow::temporal_conversions::timestamp_us_to_datetime;
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator, PartSuppGenerator,
    RegionGenerator, SupplierGenerator,
};

use crate::Result;

/// The time of the first event, which is 2026-01-01.
const NEXMARK_START_MS: u64 = 1_767_225_600_000;
/// The event time that Nexmark's events span, however many they are.
const NEXMARK_SECONDS: usize = 100;

fn create(folder: &Path, table: &str) -> Result<BufWriter<File>> {
    Ok(BufWriter::new(File::create(folder.join(format!("{table}.txt")))?))
}

pub fn tpch(scale: f64, folder: &Path) -> Result<()> {
    fn write(folder: &Path, table: &str, rows: impl IntoIterator<Item: Display>) -> Result<()> {
        let mut file = create(folder, table)?;
        rows.into_iter().try_for_each(|row| writeln!(file, "{}", row.to_string().trim_end_matches('|')))?;
        Ok(file.flush()?)
    }
    write(folder, "region", RegionGenerator::new(scale, 1, 1).iter())?;
    write(folder, "nation", NationGenerator::new(scale, 1, 1).iter())?;
    write(folder, "supplier", SupplierGenerator::new(scale, 1, 1).iter())?;
    write(folder, "customer", CustomerGenerator::new(scale, 1, 1).iter())?;
    write(folder, "part", PartGenerator::new(scale, 1, 1).iter())?;
    write(folder, "partsupp", PartSuppGenerator::new(scale, 1, 1).iter())?;
    write(folder, "orders", OrderGenerator::new(scale, 1, 1).iter())?;
    write(folder, "lineitem", LineItemGenerator::new(scale, 1, 1).iter())
}

/// Events of one millisecond are set a microsecond apart, so that no answer depends on how ties in time are broken.
pub fn nexmark(events: usize, folder: &Path) -> Result<()> {
    let rate = events.div_ceil(NEXMARK_SECONDS);
    let config = NexmarkConfig { base_time: NEXMARK_START_MS, first_rate: rate, next_rate: rate, ..Default::default() };
    let mut people = create(folder, "person")?;
    let mut auctions = create(folder, "auction")?;
    let mut bids = create(folder, "bid")?;
    let show = |micros: u64| timestamp_us_to_datetime(micros as i64).ok_or("a time is out of range");
    let mut micros = 0;
    for event in EventGenerator::new(config).take(events) {
        micros = (event.timestamp() * 1000).max(micros + 1);
        let time = show(micros)?;
        match event {
            Event::Person(Person { id, name, email_address, credit_card, city, state, extra, .. }) => {
                writeln!(people, "{id}|{name}|{email_address}|{credit_card}|{city}|{state}|{time}|{extra}")?
            }
            Event::Auction(auction) => {
                let Auction { id, item_name, description, initial_bid, reserve, seller, category, extra, .. } = auction;
                let expires = show(auction.expires * 1000)?;
                write!(auctions, "{id}|{item_name}|{description}|{initial_bid}|{reserve}|")?;
                writeln!(auctions, "{time}|{expires}|{seller}|{category}|{extra}")?
            }
            Event::Bid(Bid { auction, bidder, price, channel, url, extra, .. }) => {
                writeln!(bids, "{auction}|{bidder}|{price}|{channel}|{url}|{time}|{extra}")?
            }
        }
    }
    Ok([people, auctions, bids].iter_mut().try_for_each(Write::flush)?)
}
