//! Checks a message against its type before `arrow-avro` sees it.
//!
//! The library cannot take back a row that fails halfway, and finds bad UTF-8 and bad enum symbols only when it
//! finishes a batch, so one damaged message would spoil all the others. It also takes any number for the branch of an
//! optional value, and believes any count of array items that take no bytes.

use super::schema::{AvroType, Kind};

/// The most Arrow values that one message may become, which is about 64 MB.
const MAX_VALUES: usize = 8 << 20;
/// The most items of arrays and maps for each byte of a message. Only items that take no bytes can exceed one.
const MAX_ITEMS_PER_BYTE: usize = 16;

/// Why a message cannot be decoded with a type.
pub enum Invalid {
    Broken(&'static str),
    /// The message needs a type that is unrolled further.
    TooDeep,
}

const CUT_SHORT: Invalid = Invalid::Broken("a value is cut short");

/// Returns the number of Arrow values that a valid message will take.
pub fn validate(message: &[u8], ty: &AvroType) -> Result<usize, Invalid> {
    let items_left = MAX_ITEMS_PER_BYTE * (message.len() + 1);
    let mut validator = Validator { rest: message, items_left, values: 0 };
    validator.count_values(1, ty)?;
    validator.value(ty)?;
    if validator.rest.is_empty() { Ok(validator.values) } else { Err(Invalid::Broken("bytes are left over")) }
}

/// Takes a `long` off the front of some bytes.
#[inline]
pub fn read_long(rest: &mut &[u8]) -> Result<i64, Invalid> {
    let mut zigzag = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first().ok_or(CUT_SHORT)?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < if shift == 63 { 2 } else { 0x80 } {
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err(Invalid::Broken("a number is too long"))
}

/// Takes a length, and that many bytes, off the front of some bytes.
#[inline]
pub fn read_bytes<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Invalid> {
    let length = usize::try_from(read_long(rest)?).map_err(|_| Invalid::Broken("a length is negative"))?;
    rest.split_off(..length).ok_or(CUT_SHORT)
}

/// Takes the position of a union's branch or an enum's symbol, of which there are `count`.
#[inline]
pub fn read_index(rest: &mut &[u8], count: usize) -> Result<usize, Invalid> {
    let index = usize::try_from(read_long(rest)?).ok().filter(|index| *index < count);
    index.ok_or(Invalid::Broken("it names a branch or a symbol that its schema lacks"))
}

struct Validator<'a> {
    rest: &'a [u8],
    items_left: usize,
    values: usize,
}

impl Validator<'_> {
    fn value(&mut self, ty: &AvroType) -> Result<(), Invalid> {
        if let Some(null) = ty.null_branch
            && read_index(&mut self.rest, 2)? == null as usize
        {
            return Ok(());
        }
        match &ty.kind {
            Kind::Null => {}
            Kind::Boolean if self.skip(1)?[0] > 1 => return Err(Invalid::Broken("a boolean is neither 0 nor 1")),
            Kind::Boolean => {}
            Kind::Int => {
                _ = i32::try_from(read_long(&mut self.rest)?).map_err(|_| Invalid::Broken("an int is too large"))?
            }
            Kind::Long => _ = read_long(&mut self.rest)?,
            Kind::Float => _ = self.skip(4)?,
            Kind::Double => _ = self.skip(8)?,
            Kind::Bytes => _ = read_bytes(&mut self.rest)?,
            Kind::String => self.string()?,
            Kind::Fixed(size) => _ = self.skip(*size)?,
            Kind::Enum(symbols) => _ = read_index(&mut self.rest, symbols.iter().len())?,
            Kind::Array(items) => self.blocks(items, false)?,
            Kind::Map(values) => self.blocks(values, true)?,
            Kind::Record(fields) => fields.iter().try_for_each(|(_, field)| self.value(field))?,
            Kind::Union(branches) => {
                let branch = read_index(&mut self.rest, branches.len())?;
                self.value(&branches[branch])?
            }
            Kind::TooDeep => return Err(Invalid::TooDeep),
        }
        Ok(())
    }

    fn skip(&mut self, count: usize) -> Result<&[u8], Invalid> {
        self.rest.split_off(..count).ok_or(CUT_SHORT)
    }

    fn string(&mut self) -> Result<(), Invalid> {
        let text = simdutf8::basic::from_utf8(read_bytes(&mut self.rest)?);
        text.map(drop).map_err(|_| Invalid::Broken("a string is not valid UTF-8"))
    }

    fn count_values(&mut self, count: usize, ty: &AvroType) -> Result<(), Invalid> {
        self.values = self.values.saturating_add(count.saturating_mul(ty.width));
        if self.values > MAX_VALUES { Err(Invalid::Broken("it has more than 8 million values")) } else { Ok(()) }
    }

    /// Checks the blocks of an array or a map. A negative count of items is followed by the block's size.
    fn blocks(&mut self, item: &AvroType, has_keys: bool) -> Result<(), Invalid> {
        loop {
            let count = match read_long(&mut self.rest)? {
                0 => return Ok(()),
                ..0 if read_long(&mut self.rest)? < 0 => return Err(Invalid::Broken("a length is negative")),
                count => count.unsigned_abs() as usize,
            };
            let items_left = self.items_left.checked_sub(count);
            self.items_left =
                items_left.ok_or(Invalid::Broken("an array has far more items than the message has bytes"))?;
            self.count_values(count, item)?;
            for _ in 0..count {
                if has_keys {
                    self.string()?;
                }
                self.value(item)?;
            }
        }
    }
}
