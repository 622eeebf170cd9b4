//! Decodes batches of messages into the columns that a query reads.

mod avro;
mod json;

use std::ops::Range;
use std::sync::Arc;

use rdkafka::ClientConfig;
use tailrace_common::Result;
use tailrace_expr::functions::cast;
use tailrace_plan::source::{Coverage, Decoded, ScanRequest};

use self::avro::AvroDecoder;
use self::json::JsonDecoder;
use super::batch::MessageBatch;
use super::debezium::{AvroEvents, Truncations};
use super::layout::{MessageLayout, MetadataKey};
use super::offsets::PartitionId;
use super::rows::extents;
use crate::api::Options;
use crate::formats::infer::Hints;

pub struct MessageDecoder {
    layout: Arc<MessageLayout>,
    /// The requested columns, ascending, and how much else is wanted.
    columns: Vec<usize>,
    coverage: Coverage,
    contents: Contents,
    /// Each requested column of metadata: its position in the request and in the table, and what it holds.
    metadata: Vec<(usize, usize, MetadataKey)>,
    wants_keys: bool,
}

/// The decoder of the columns in keys and values.
enum Contents {
    Json(Box<JsonDecoder>),
    Avro(AvroDecoder),
    AvroEvents(Box<AvroEvents>),
}

impl MessageDecoder {
    pub fn new(
        layout: &Arc<MessageLayout>,
        hints: &Hints,
        options: &Options,
        config: &ClientConfig,
        request: &ScanRequest,
    ) -> Result<MessageDecoder> {
        let (requested, coverage) = (request.columns.clone(), request.coverage);
        let mut metadata = vec![];
        let mut columns = vec![];
        for (position, column) in request.columns.iter().copied().enumerate() {
            match layout.metadata_columns.iter().find(|(other, _)| *other == column) {
                Some((_, key)) => metadata.push((position, column, *key)),
                None => columns.push(column),
            }
        }
        let key =
            layout.key.as_ref().filter(|(_, keys)| layout.is_changelog || keys.iter().any(|key| columns.contains(key)));
        let wants_keys = layout.is_changelog || key.is_some();
        let request = &ScanRequest { columns, ..request.clone() };
        let format = &layout.value.0;
        let debezium = format.is_debezium.then(|| options.roles.key_columns(&format.fields)).transpose()?;
        let debezium = debezium.map(|key| (key, Truncations::new(config, options, &request.notify)));
        let has_avro = format.avro().is_some() || key.is_some_and(|(format, _)| format.avro().is_some());
        let keeps_texts = options.get("rejects").is_some();
        let contents = match debezium {
            Some((key, truncations)) if has_avro => {
                Contents::AvroEvents(AvroEvents::new(layout, hints, request, key, truncations, keeps_texts).into())
            }
            None if has_avro => Contents::Avro(AvroDecoder::new(layout, hints, request, keeps_texts)),
            debezium => Contents::Json(JsonDecoder::new(layout, hints, request, debezium).into()),
        };
        Ok(MessageDecoder { layout: layout.clone(), columns: requested, coverage, contents, metadata, wants_keys })
    }

    /// Returns an empty batch that keeps what this decoder needs of each message.
    pub fn new_batch(&self, partition_id: &Arc<PartitionId>, origin: i64) -> MessageBatch {
        let metadata = Vec::from_iter(self.metadata.iter().map(|(.., key)| *key));
        MessageBatch::new(partition_id, origin, self.wants_keys, &metadata)
    }

    /// Returns true if this decoder gives and checks all that another does.
    pub fn covers(&self, other: &MessageDecoder) -> bool {
        self.coverage >= other.coverage && other.columns.iter().all(|column| self.columns.binary_search(column).is_ok())
    }

    /// Copies a batch that was made for a decoder that covers this one.
    pub fn copy(&self, batch: &MessageBatch) -> MessageBatch {
        let mut copy = batch.clone();
        if !self.wants_keys {
            copy.hide_keys();
        }
        copy
    }

    /// Returns what a decoder that this one covers would have given for a batch with no bad row.
    pub fn narrow(&self, decoded: &Decoded, other: &MessageDecoder) -> Decoded {
        let wanted =
            self.columns.iter().zip(&decoded.columns).filter(|(at, _)| other.columns.binary_search(at).is_ok());
        let (span, text, detail) = (decoded.span.clone(), decoded.text.clone(), decoded.detail.clone());
        Decoded {
            columns: wanted.map(|(_, column)| column.clone()).collect(),
            span,
            text,
            detail,
            bad: vec![],
            ..*decoded
        }
    }

    /// Decodes a batch that covers the offsets `span`.
    pub fn decode(&self, batch: &mut MessageBatch, span: Range<u64>) -> Result<Decoded> {
        let mut decoded = match &self.contents {
            Contents::Json(decoder) => decoder.decode(batch)?,
            Contents::Avro(decoder) => decoder.decode(batch)?,
            Contents::AvroEvents(events) => events.decode(batch)?,
        };
        if !self.metadata.is_empty() {
            let good = decoded.text.iter().flat_map(|text| &text.rows);
            let messages = Vec::from_iter(good.map(|extent| extent.line as usize));
            for (position, column, key) in &self.metadata {
                let values =
                    cast::convert(&batch.metadata(*key, &messages)?, self.layout.fields[*column].data_type(), false)?;
                decoded.columns.insert(*position, values);
            }
        }
        let first = if batch.len() > 0 { batch.offset(0) } else { span.end as i64 };
        for extent in extents(&mut decoded) {
            extent.line = (batch.offset(extent.line as usize) - first) as u32;
        }
        Ok(Decoded { span, lines_before: Some(first as u64), ..decoded })
    }
}
