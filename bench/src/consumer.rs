//! Consumers that only count, as the baselines for reading a topic or a connection.

use std::io::Read;
use std::net::TcpListener;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::Result;

pub fn count(broker: &str, topic: &str, partitions: i32, messages: u64) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", broker).set("group.id", "counter").set("enable.auto.commit", "false");
    // With the default, a full queue stops the fetching for a second.
    config.set("enable.auto.offset.store", "false").set("fetch.queue.backoff.ms", "5");
    let consumer = config.create::<BaseConsumer>()?;
    let mut places = TopicPartitionList::new();
    consumer.fetch_metadata(Some(topic), Duration::from_secs(30))?;
    (0..partitions).try_for_each(|partition| places.add_partition_offset(topic, partition, Offset::Offset(0)))?;
    consumer.assign(&places)?;
    for _ in 0..messages {
        consumer.poll(Duration::from_secs(30)).ok_or("the topic has too few messages")??;
    }
    // The time to close the consumer is not measured.
    std::process::exit(0)
}

pub fn receive(port: u16) -> Result<()> {
    let (mut stream, _) = TcpListener::bind(("127.0.0.1", port))?.accept()?;
    let mut buffer = vec![0; 1 << 20];
    while stream.read(&mut buffer)? > 0 {}
    Ok(())
}
