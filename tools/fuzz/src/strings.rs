//! BYTES tensors, as clients send them.

use rustops::backend::strings::{decode, encode};

pub fn check(data: &[u8]) {
    let Some((&[count, scale, padded], bytes)) = data.split_first_chunk() else { return };
    let (count, padded) = (usize::from(count) << (scale % 64).saturating_sub(8), padded & 1 == 1);
    let decoded = decode(bytes, count, padded);
    assert_eq!(decoded.is_ok(), is_well_formed(bytes, count, padded));
    let Ok(elements) = decoded else { return };
    assert_eq!(elements.len(), count);

    let ends = elements.iter().scan(0, |end, element| {
        *end += element.len();
        Some(*end)
    });
    let bounds: Vec<_> = std::iter::once(0).chain(ends).collect();
    // Two requests' shares of a batch, end to end, are the batch.
    let shares = [&bounds[..=count / 2], &bounds[count / 2..]];
    let encoded = shares.map(|bounds| encode(&elements.concat(), bounds).unwrap()).concat();
    assert!(if padded { bytes.starts_with(&encoded) } else { bytes == encoded });
}

fn is_well_formed(bytes: &[u8], count: usize, padded: bool) -> bool {
    let mut end = 0;
    for _ in 0..count {
        let Some(prefix) = bytes.get(end..end + 4) else { return false };
        end += 4 + prefix.iter().rev().fold(0, |len, &byte| len * 256 + usize::from(byte));
    }
    end == bytes.len() || (padded && end < bytes.len())
}
