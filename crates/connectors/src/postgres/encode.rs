//! Encodes rows in the text format of `COPY`.

use arrow::array::{Array, ArrayRef, AsArray};
use tailrace_common::text::{Show, show};

/// Replaces each byte from `start` on for which `escape` returns a letter with a backslash and that letter.
fn escape(out: &mut Vec<u8>, start: usize, escape: impl Fn(u8) -> Option<u8>) {
    if out[start..].iter().any(|byte| escape(*byte).is_some()) {
        for byte in out.split_off(start) {
            match escape(byte) {
                Some(letter) => out.extend([b'\\', letter]),
                None => out.push(byte),
            }
        }
    }
}

/// Returns a writer of lists in PostgreSQL's syntax for arrays.
fn array(lists: &arrow::array::ListArray) -> Show<'_> {
    let values = lists.values();
    let nulls = lists.values().logical_nulls();
    let inner = values.as_list_opt().map(array);
    let plain = show(values);
    Box::new(move |row, out| {
        out.push(b'{');
        for index in lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize {
            match &inner {
                _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(index)) => out.extend(b"NULL"),
                Some(inner) => inner(index, out),
                None => {
                    out.push(b'"');
                    let start = out.len();
                    plain(index, out);
                    escape(out, start, |byte| matches!(byte, b'"' | b'\\').then_some(byte));
                    out.push(b'"');
                }
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b'}');
    })
}

/// Returns a writer of a row's line. Each column comes with whether its target is an array; other lists become JSON.
pub fn line<'a>(columns: impl Iterator<Item = (&'a ArrayRef, bool)>) -> impl Fn(usize, &mut Vec<u8>) + 'a {
    let cell = |(column, is_array): (&'a ArrayRef, bool)| {
        let is_plain = column.data_type().is_numeric() || column.data_type().is_temporal();
        (
            column.as_list_opt().filter(|_| is_array).map_or_else(|| show(column), array),
            column.logical_nulls(),
            is_plain,
        )
    };
    let cells = Vec::from_iter(columns.map(cell));
    let letter = |byte| b"\\\t\n\r".iter().position(|special| *special == byte).map(|at| b"\\tnr"[at]);
    move |row, out| {
        for (show, nulls, is_plain) in &cells {
            let start = out.len();
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                out.extend(b"\\N");
            } else {
                show(row, out);
                (!is_plain).then(|| escape(out, start, letter));
            }
            out.push(b'\t');
        }
        out.pop();
        out.push(b'\n');
    }
}
