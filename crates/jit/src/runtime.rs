//! The context that a compiled loop is called with, and the Rust functions that the loop calls.
//!
//! Every function here is called only by code from `codegen`, with a [`LoopContext`] that
//! `BoundLoop::run` filled, and with pointers and lengths that the code read from live arrays.

use std::ptr::{null, null_mut};

use arrow::datatypes::i256;
use tailrace_common::text::number;
use tailrace_expr::functions::order::float_ordinal;
use tailrace_kernels::{HashTable, Room};

use crate::column::Addresses;
use crate::range::{RangeCursor, RangeIndex, decimal_bytes};

/// The most key columns that a dense array of groups can have.
pub const MAX_AXES: usize = 4;

/// A table that is larger than this makes a loop wait for memory.
pub const CACHED_BYTES: usize = 1 << 20;

/// One key's range in a dense array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Axis {
    /// The least value of the key.
    pub base: i64,
    /// The number of consecutive values, starting at `base`.
    pub extent: u64,
}

/// A hash table, and the text that its accumulators point to.
pub struct EntryStore {
    pub table: HashTable,
    /// The texts that `MIN` and `MAX` keep. Accumulators point to the boxes.
    #[allow(clippy::vec_box)]
    extremes: Vec<Box<Vec<u8>>>,
    /// The texts of first rows, in blocks that are never reallocated.
    arena: Vec<Vec<u8>>,
}

impl EntryStore {
    pub fn new(table: HashTable) -> EntryStore {
        EntryStore { table, extremes: vec![], arena: vec![] }
    }

    pub fn size_bytes(&self) -> usize {
        let extremes = self.extremes.iter().map(|text| 32 + text.capacity());
        self.table.size_bytes() + extremes.chain(self.arena.iter().map(Vec::capacity)).sum::<usize>()
    }

    /// Returns the address of some bytes that stay in place for as long as the store lives.
    fn allocate(&mut self, bytes: usize) -> *mut u8 {
        const MAX_BLOCK_BYTES: usize = 1 << 20;
        let (used, capacity) = self.arena.last().map_or((0, 0), |block| (block.len(), block.capacity()));
        if used + bytes > capacity {
            self.arena.push(Vec::with_capacity((2 * capacity).min(MAX_BLOCK_BYTES).max(bytes)));
        }
        let Some(block) = self.arena.last_mut() else { return null_mut() };
        let start = block.len();
        block.resize(start + bytes, 0);
        block.as_mut_ptr().wrapping_add(start)
    }
}

/// The one argument of a compiled loop.
#[repr(C)]
pub struct LoopContext {
    pub columns: *const Addresses,
    /// The loop takes the rows `base + selection[i]`, for `i` below `count`.
    pub selection: *const u32,
    pub count: usize,
    pub base: usize,
    /// For each row of the chunk, zero if it has not failed, or else the number of its error, counted from 1.
    pub failures: *mut u32,
    pub failed: usize,
    /// Scratch space of one word for each selected row, in which one loop leaves data for the next.
    pub scratch: *mut u64,
    /// For each row of the chunk, the hash of its key, if a loop before the search has computed that.
    pub hashes: *mut u64,
    /// The cursor with which each lookup table's range index is searched.
    pub range_cursors: *mut RangeCursor,
    /// Where the next output row goes, and the end of the room for it in `buffer`.
    pub out: *mut u64,
    pub out_end: *mut u64,
    pub buffer: *mut Vec<u64>,
    /// The addresses and size of `store`'s buffers, and the room in them, which [`make_room`] keeps up to date.
    pub index: *mut u64,
    pub index_mask: usize,
    pub entries: *mut u64,
    pub room: Room,
    pub store: *mut EntryStore,
    /// The words that a new entry starts with.
    pub blank: *const [u64],
    /// The number of rows whose key failed the finder's guard.
    pub missed_rows: usize,
    /// The dense array or table of slots, the mask of a position in such a table, and whether it exceeds the cache.
    pub dense: *mut u64,
    pub dense_mask: usize,
    pub exceeds_cache: usize,
    pub axes: [Axis; MAX_AXES],
    /// For each dictionary-encoded key, the position of each dictionary code on the key's axis.
    pub positions: [*const u32; MAX_AXES],
}

impl LoopContext {
    pub fn new() -> LoopContext {
        LoopContext {
            columns: null(),
            selection: null(),
            count: 0,
            base: 0,
            failures: null_mut(),
            failed: 0,
            scratch: null_mut(),
            hashes: null_mut(),
            range_cursors: null_mut(),
            out: null_mut(),
            out_end: null_mut(),
            buffer: null_mut(),
            index: null_mut(),
            index_mask: 0,
            entries: null_mut(),
            room: Room::NONE,
            store: null_mut(),
            blank: &[],
            missed_rows: 0,
            dense: null_mut(),
            dense_mask: 0,
            exceeds_cache: 0,
            axes: Default::default(),
            positions: [null(); MAX_AXES],
        }
    }

    /// Lets a loop search a store and add to it. `blank` is the entry that a new key starts with.
    #[inline]
    pub fn point_at_store(&mut self, store: &mut EntryStore, blank: &[u64]) {
        (self.index, self.index_mask) = (store.table.index_mut().as_mut_ptr(), store.table.index().len() - 1);
        (self.entries, self.room) = (store.table.entries_address(), store.table.room(blank.len()));
        (self.store, self.blank) = (store, blank);
    }

    /// Makes what a loop has added part of its store, if it has one.
    ///
    /// # Safety
    /// The store is live, and nothing but the loop has changed its table since the context was pointed at it.
    pub unsafe fn commit_store(&mut self) {
        // SAFETY: a loop writes whole entries and texts, within its room.
        unsafe { self.store.as_mut().into_iter().for_each(|store| store.table.commit(&self.room, self.blank.len())) }
    }

    pub fn point_at_buffer(&mut self, buffer: &mut Vec<u64>) {
        let room = buffer.spare_capacity_mut().as_mut_ptr_range();
        (self.out, self.out_end, self.buffer) = (room.start.cast(), room.end.cast(), buffer);
    }

    /// Makes the words that were written part of the buffer.
    ///
    /// # Safety
    /// The context points at a live buffer, and every word before `out` is written.
    pub unsafe fn commit_buffer(&mut self) {
        // SAFETY: `out` is within the buffer's capacity, by the conditions above.
        unsafe { (*self.buffer).set_len(self.out.offset_from_unsigned((*self.buffer).as_ptr())) }
    }
}

/// Returns the text at an address.
///
/// # Safety
/// `length` bytes at `address` are live for `'a`. If there are none, the address may be anything.
pub unsafe fn text<'a>(address: u64, length: u64) -> &'a [u8] {
    // SAFETY: by the conditions above.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, length as usize) } }
}

/// Makes room for `words` more words of output.
pub unsafe extern "C" fn grow(context: &mut LoopContext, words: usize) -> u64 {
    // SAFETY: a loop that writes rows has a buffer, and writes whole rows.
    let buffer = unsafe {
        context.commit_buffer();
        &mut *context.buffer
    };
    buffer.reserve(words);
    context.point_at_buffer(buffer);
    0
}

/// Makes room in the store for an entry, and for `text_bytes` of text.
pub unsafe extern "C" fn make_room(context: &mut LoopContext, text_bytes: usize) -> u64 {
    // SAFETY: a loop that groups has a store and a blank entry, and calls this between insertions.
    let (store, blank) = unsafe {
        context.commit_store();
        (&mut *context.store, &*context.blank)
    };
    store.table.make_room(blank.len(), text_bytes);
    context.point_at_store(store, blank);
    0
}

/// Copies the blank entry to `entry`.
pub unsafe extern "C" fn clear_entry(context: &mut LoopContext, entry: *mut u64) -> u64 {
    // SAFETY: a loop that groups has a blank entry, and has room for one at that address.
    unsafe { entry.copy_from_nonoverlapping(context.blank.cast(), context.blank.len()) };
    0
}

/// Calls [`HashTable::warm`] with the hashes of the selected rows. `text` is the word of an entry at which its last
/// text starts, or 0 if it has none.
pub unsafe extern "C" fn warm(context: &mut LoopContext, store: &EntryStore, width: usize, text: usize) -> u64 {
    // SAFETY: the selection is live, and there is a hash for each row of its chunk.
    let hashes = unsafe {
        let rows = std::slice::from_raw_parts(context.selection, context.count);
        rows.iter().map(|row| *context.hashes.add(*row as usize))
    };
    store.table.warm(hashes, width, Some(text).filter(|at| *at > 0));
    0
}

/// Replaces the text in `accumulator` if there is none yet, or if comparing the new text with it gives `wanted`.
pub unsafe extern "C" fn extreme(
    context: &mut LoopContext,
    accumulator: *mut Vec<u8>,
    address: u64,
    length: u64,
    wanted: i64,
) -> *mut Vec<u8> {
    // SAFETY: a loop that groups has a store, the text is a live value, and an accumulator is null or was returned
    // here.
    let (store, value, kept) = unsafe { (&mut *context.store, text(address, length), accumulator.as_mut()) };
    let Some(kept) = kept else { return &mut **store.extremes.push_mut(Box::new(value.to_vec())) };
    if value.cmp(kept) as i64 == wanted {
        value.clone_into(kept);
    }
    accumulator
}

/// Replaces the text that a first row keeps, given its length, its address and the room there. The room at least doubles
/// when it is too small, so the copies that are left behind take less memory than the latest.
pub unsafe extern "C" fn replace(context: &mut LoopContext, kept: &mut [u64; 3], address: u64, length: u64) -> u64 {
    let [kept_length, kept_address, room] = kept;
    // SAFETY: a loop that groups has a store, and the text is a live value. The room is zero, or was allocated here.
    unsafe {
        if length > *room {
            *room = length.max(2 * *room).next_multiple_of(16);
            *kept_address = (*context.store).allocate(*room as usize) as u64;
        }
        if length > 0 {
            (*kept_address as *mut u8).copy_from_nonoverlapping(address as *const u8, length as usize);
        }
    }
    *kept_length = length;
    0
}

/// Returns -1, 0 or 1 as text `a` is less than, equal to or greater than text `b`.
pub unsafe extern "C" fn compare(a: u64, a_length: u64, b: u64, b_length: u64) -> i64 {
    // SAFETY: both texts are live values.
    unsafe { text(a, a_length).cmp(text(b, b_length)) as i64 }
}

/// Returns the limit for a probe's value in bound number `which` of an index.
pub extern "C" fn range_limit_of_integer(index: &RangeIndex, which: usize, value: i64) -> i64 {
    index.encoders[which].limit_of_integer(value)
}

pub extern "C" fn range_limit_of_float(index: &RangeIndex, which: usize, bits: u64) -> i64 {
    index.encoders[which].limit_of_integer(float_ordinal(f64::from_bits(bits)))
}

pub extern "C" fn range_limit_of_decimal(index: &RangeIndex, which: usize, lower: u64, upper: i64) -> i64 {
    index.encoders[which].limit_of_bytes(&decimal_bytes(i128::from(upper) << 64 | i128::from(lower)))
}

pub unsafe extern "C" fn range_limit_of_text(index: &RangeIndex, which: usize, address: u64, length: u64) -> i64 {
    // SAFETY: the text is a live value.
    index.encoders[which].limit_of_bytes(unsafe { text(address, length) })
}

/// Calls [`RangeCursor::start`] for the rows `start..end`.
pub extern "C" fn range_start(
    cursor: &mut RangeCursor,
    index: &RangeIndex,
    start: usize,
    end: usize,
    first_limit: i64,
    second_limit: i64,
    in_row_order: u64,
) -> u64 {
    cursor.start(index, start..end, [first_limit, second_limit], in_row_order != 0);
    0
}

/// Returns the start of a search's next run of rows in the upper half and its end in the lower, or 0 if there is none.
pub extern "C" fn range_next(cursor: &mut RangeCursor, index: &RangeIndex) -> u64 {
    cursor.next_run(index).map_or(0, |rows| (rows.start as u64) << 32 | rows.end as u64)
}

pub extern "C" fn float_remainder(a: u64, b: u64) -> u64 {
    (f64::from_bits(a) % f64::from_bits(b)).to_bits()
}

/// A function on decimals. It leaves its result in the first operand, and returns 0 if there is none.
pub type DecimalFunction = extern "C" fn(&mut [i128; 2], i64) -> u64;

fn ten_to(power: i64) -> Option<i256> {
    i256::from_i128(10).checked_pow(power as u32)
}

fn answer(operands: &mut [i128; 2], result: impl FnOnce(i256, i256) -> Option<i256>) -> u64 {
    let result = result(i256::from_i128(operands[0]), i256::from_i128(operands[1])).and_then(i256::to_i128);
    result.map(|result| operands[0] = result).is_some().into()
}

/// Divides `a` by `b`, rounding half away from zero.
fn divide(a: i256, b: i256) -> Option<i256> {
    let (quotient, remainder) = (a.checked_div(b)?, a.checked_rem(b)?.checked_abs()?);
    let away = remainder >= b.checked_abs()? - remainder;
    Some(if away { quotient + a.signum() * b.signum() } else { quotient })
}

/// Computes `a * b / 10^shift`.
pub extern "C" fn decimal_multiply(operands: &mut [i128; 2], shift: i64) -> u64 {
    if shift == 0 {
        return operands[0].checked_mul(operands[1]).map(|product| operands[0] = product).is_some().into();
    }
    answer(operands, |a, b| divide(a.checked_mul(b)?, ten_to(shift)?))
}

/// Computes `a * 10^shift / b`.
pub extern "C" fn decimal_divide(operands: &mut [i128; 2], shift: i64) -> u64 {
    answer(operands, |a, b| divide(a.checked_mul(ten_to(shift.max(0))?)?, b.checked_mul(ten_to((-shift).max(0))?)?))
}

pub extern "C" fn decimal_remainder(operands: &mut [i128; 2], _: i64) -> u64 {
    answer(operands, i256::checked_rem)
}

/// Converts a float to a decimal through its shortest digits. The first operand holds the bits of a double, and the
/// second is 1 if that double was a FLOAT.
pub extern "C" fn decimal_from_float(operands: &mut [i128; 2], scale: i64) -> u64 {
    let (value, mut digits) = (f64::from_bits(operands[0] as u64), ryu::Buffer::new());
    // A decimal of at most 15 digits that reads back as the double is its shortest spelling, but for zeros at its end.
    let unit = 10u64.pow(scale.min(15) as u32) as f64;
    let units = (value * unit + 0.5f64.copysign(value)) as i64;
    if operands[1] == 0 && scale <= 15 && units.unsigned_abs() < 10u64.pow(15) && units as f64 / unit == value {
        operands[0] = units.into();
        return 1;
    }
    let digits = if operands[1] == 1 { digits.format(value as f32) } else { digits.format(value) };
    answer(operands, |_, _| Some(i256::from_i128(number::scaled(digits.as_bytes(), scale as u8)?.0)))
}

pub extern "C" fn wide_to_float(lower: u64, upper: i64) -> u64 {
    ((i128::from(upper) << 64 | i128::from(lower)) as f64).to_bits()
}
