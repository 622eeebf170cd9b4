//! Serialises values for another process of the same build. Nothing that is stored on disk takes this form.
//!
//! A type that serde does not know implements [`Portable`]. It can then be a field with `#[serde(with = "wire")]`, or
//! be wrapped in a [`Wire`].

use std::ops::Deref;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::ipc::reader::{StreamDecoder, StreamReader};
use arrow::ipc::writer::StreamWriter;
use datafusion_common::ScalarValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::zone::Zone;
use crate::{Error, Result, types};

/// Serialises a value.
pub fn pack(value: &impl Serialize) -> Result<Vec<u8>> {
    // `bincode::serialize` measures the value first, which would convert each portable value twice.
    let mut bytes = vec![];
    bincode::serialize_into(&mut bytes, value).map(|()| bytes).map_err(Error::internal)
}

/// Deserialises a value that [`pack`] wrote.
pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    bincode::deserialize(bytes).map_err(Error::internal)
}

/// Appends a batch as an Arrow IPC stream.
pub fn write_ipc(batch: &RecordBatch, bytes: &mut Vec<u8>) -> Result<()> {
    let mut writer = StreamWriter::try_new(bytes, batch.schema_ref())?;
    writer.write(batch)?;
    Ok(writer.finish()?)
}

/// Reads the batch that [`write_ipc`] wrote, without copying its buffers.
pub fn read_ipc(bytes: Vec<u8>) -> Result<RecordBatch> {
    // Arrow panics on some kinds of damaged input.
    let batch = std::panic::catch_unwind(|| StreamDecoder::new().decode(&mut bytes.into()));
    batch.unwrap_or(Ok(None))?.ok_or_else(|| Error::data("it holds no batch"))
}

/// Bytes that serde copies all at once, and not one by one.
pub type Blob = serde_bytes::ByteBuf;

/// A type that is serialised by way of another type, which serde knows.
pub trait Portable: Sized {
    /// The type that is serialised in its place.
    type Form: Serialize + DeserializeOwned;
    /// Converts the value to its serialisable form.
    fn to_form(&self) -> Result<Self::Form>;
    /// Rebuilds the value from its serialisable form.
    fn from_form(form: Self::Form) -> Result<Self>;
}

/// Serialises a portable field that has `#[serde(with = "wire")]`.
pub fn serialize<T: Portable, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.to_form().map_err(|error| ser::Error::custom(error.message()))?.serialize(serializer)
}

/// Deserialises a portable field that has `#[serde(with = "wire")]`.
pub fn deserialize<'de, T: Portable, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::from_form(T::Form::deserialize(deserializer)?).map_err(|error| de::Error::custom(error.message()))
}

/// Wraps a portable value so that serde can serialise it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "T: Portable")]
pub struct Wire<T>(#[serde(with = "self")] pub T);

impl<T> Deref for Wire<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Serialises an `Arc` field through `#[serde(with)]`. The receiver gets a copy that shares nothing.
pub mod shared {
    use super::*;

    /// Serialises the value behind the `Arc`.
    pub fn serialize<T: Serialize, S: Serializer>(value: &Arc<T>, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(value, serializer)
    }

    /// Deserialises a value into a new `Arc`.
    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<T>, D::Error> {
        T::deserialize(deserializer).map(Arc::new)
    }
}

/// Serialises a field as JSON text through `#[serde(with)]`. A type that skips fields or holds JSON values needs this,
/// since bincode can do neither.
pub mod json {
    use super::*;

    /// Serialises the value as JSON text.
    pub fn serialize<T: Serialize, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(value).map_err(ser::Error::custom)?.serialize(serializer)
    }

    /// Deserialises a value from JSON text.
    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl<T: Portable> Portable for Option<T> {
    type Form = Option<T::Form>;

    fn to_form(&self) -> Result<Self::Form> {
        self.as_ref().map(T::to_form).transpose()
    }

    fn from_form(form: Self::Form) -> Result<Self> {
        form.map(T::from_form).transpose()
    }
}

impl<T: Portable> Portable for Arc<T> {
    type Form = T::Form;

    fn to_form(&self) -> Result<Self::Form> {
        T::to_form(self)
    }

    fn from_form(form: Self::Form) -> Result<Self> {
        T::from_form(form).map(Arc::new)
    }
}

impl<T: Portable> Portable for Vec<T> {
    type Form = Vec<T::Form>;

    fn to_form(&self) -> Result<Self::Form> {
        self.iter().map(T::to_form).collect()
    }

    fn from_form(form: Self::Form) -> Result<Self> {
        form.into_iter().map(T::from_form).collect()
    }
}

impl Portable for RecordBatch {
    type Form = Blob;

    fn to_form(&self) -> Result<Blob> {
        let mut bytes = vec![];
        write_ipc(self, &mut bytes).map(|()| bytes.into())
    }

    fn from_form(form: Blob) -> Result<Self> {
        read_ipc(form.into_vec())
    }
}

impl Portable for ArrayRef {
    type Form = Blob;

    fn to_form(&self) -> Result<Blob> {
        types::batch(vec![self.clone()], self.len())?.to_form()
    }

    fn from_form(form: Blob) -> Result<Self> {
        Ok(RecordBatch::from_form(form)?.column(0).clone())
    }
}

impl Portable for ScalarValue {
    type Form = Blob;

    fn to_form(&self) -> Result<Blob> {
        self.to_array().map_err(Error::internal)?.to_form()
    }

    fn from_form(form: Blob) -> Result<Self> {
        ScalarValue::try_from_array(&ArrayRef::from_form(form)?, 0).map_err(Error::internal)
    }
}

impl Portable for Fields {
    type Form = Blob;

    fn to_form(&self) -> Result<Blob> {
        Ok(StreamWriter::try_new(vec![], &Schema::new(self.clone()))?.into_inner()?.into())
    }

    fn from_form(form: Blob) -> Result<Self> {
        Ok(StreamReader::try_new(&form[..], None)?.schema().fields().clone())
    }
}

impl Portable for DataType {
    type Form = Blob;

    fn to_form(&self) -> Result<Blob> {
        Fields::from(vec![Field::new("", self.clone(), true)]).to_form()
    }

    fn from_form(form: Blob) -> Result<Self> {
        Ok(Fields::from_form(form)?[0].data_type().clone())
    }
}

impl Portable for Zone {
    type Form = String;

    fn to_form(&self) -> Result<String> {
        Ok(self.name())
    }

    fn from_form(name: String) -> Result<Self> {
        Zone::parse(&name)
    }
}
