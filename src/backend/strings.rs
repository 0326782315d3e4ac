//! Triton's BYTES layout: each element is a 4-byte little-endian length, and that many bytes.

use crate::memory::host;
use crate::{Error, Result, bail, ensure};

/// Splits `bytes` into `count` elements. Only `padded` data may go on after them.
pub fn decode(mut bytes: &[u8], count: usize, padded: bool) -> Result<Vec<&[u8]>> {
    ensure!(count <= bytes.len() / 4, "{} bytes are too few for {count} strings", bytes.len());
    let mut elements = host::with_capacity(count)?;
    for index in 0..count {
        let split = bytes
            .split_first_chunk()
            .and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
        let Some((element, rest)) = split else { bail!("string {index} runs past the end of the data") };
        elements.push(element);
        bytes = rest;
    }
    ensure!(padded || bytes.is_empty(), "{} bytes follow the last of {count} strings", bytes.len());
    Ok(elements)
}

/// Joins the elements of `bytes` that lie between consecutive `bounds`.
pub fn encode(bytes: &[u8], bounds: &[usize]) -> Result<Vec<u8>> {
    let (&[first, .., last] | &[first @ last]) = bounds else { return Ok(Vec::new()) };
    let mut encoded = host::with_capacity(last - first + 4 * (bounds.len() - 1))?;
    for element in bounds.windows(2).map(|pair| &bytes[pair[0]..pair[1]]) {
        let len = u32::try_from(element.len()).map_err(|_| Error::invalid("a string is over 4 GB"))?;
        encoded.extend_from_slice(&len.to_le_bytes());
        encoded.extend_from_slice(element);
    }
    Ok(encoded)
}
