//! Arrow arrays as compiled code sees them.

use std::collections::BTreeMap;
use std::ptr::null;

use arrow::array::{Array, ArrayRef, AsArray, downcast_primitive_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{DataType, Int32Type};
use tailrace_plan::job::Slot;

/// The arrays in a batch's slots, all of one length.
pub type Columns = BTreeMap<Slot, ArrayRef>;

/// The properties of a column that machine code is specialised for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ColumnLayout {
    /// The column's physical type: its SQL type, a narrower integer, or dictionary-encoded text.
    pub stored: DataType,
    pub nullable: bool,
}

impl ColumnLayout {
    pub fn of(array: &dyn Array) -> ColumnLayout {
        ColumnLayout { stored: array.data_type().clone(), nullable: array.logical_null_count() > 0 }
    }
}

/// The addresses of a column's buffers. They are valid while the array and the `Pinned` live.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Addresses {
    /// Fixed-width values, bits, or dictionary codes.
    pub values: *const u8,
    /// The first row's bit, in a column of booleans.
    pub first_value_bit: usize,
    pub validity: *const u8,
    pub first_validity_bit: usize,
    /// The offsets and bytes of text, or of its dictionary.
    pub offsets: *const i32,
    pub bytes: *const u8,
}

/// An array whose buffers compiled code may read.
pub(crate) struct Pinned {
    pub addresses: Addresses,
    /// The buffer of values, if they have a fixed width. It is used for prefetching.
    pub fixed: Option<Buffer>,
    pub array: ArrayRef,
    _nulls: Option<NullBuffer>,
}

// SAFETY: the addresses point into immutable buffers that the same value keeps alive.
unsafe impl Send for Pinned {}
// SAFETY: nothing is written through the addresses.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Pins an array. If `nullable`, the array gets a validity bitmap even if it has no NULLs, since the code reads
    /// one.
    pub fn new(array: ArrayRef, nullable: bool) -> Pinned {
        let nulls = nullable.then(|| array.logical_nulls().unwrap_or_else(|| NullBuffer::new_valid(array.len())));
        let (rows, texts): (&dyn Array, &dyn Array) = match array.as_dictionary_opt::<Int32Type>() {
            Some(coded) => (coded.keys(), coded.values()),
            None => (&array, &array),
        };
        let fixed = downcast_primitive_array!(rows => Some(rows.values().inner().clone()), _ => None);
        let bits = rows.as_boolean_opt().map(|booleans| booleans.values());
        let (offsets, bytes) = match (texts.as_string_opt::<i32>(), texts.as_binary_opt::<i32>()) {
            (Some(texts), _) => (texts.offsets().as_ptr(), texts.values().as_ptr()),
            (_, Some(texts)) => (texts.offsets().as_ptr(), texts.values().as_ptr()),
            _ => (null(), null()),
        };
        let addresses = Addresses {
            values: fixed.as_ref().or(bits.map(|bits| bits.inner())).map_or(null(), Buffer::as_ptr),
            first_value_bit: bits.map_or(0, |bits| bits.offset()),
            validity: nulls.as_ref().map_or(null(), |nulls| nulls.buffer().as_ptr()),
            first_validity_bit: nulls.as_ref().map_or(0, NullBuffer::offset),
            offsets,
            bytes,
        };
        Pinned { addresses, fixed, array, _nulls: nulls }
    }
}
