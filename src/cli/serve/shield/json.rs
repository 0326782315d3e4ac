//! What parsing some JSON would cost Triton, whose parser recurses and keeps every value.

use super::refusal::{Reason, Refusal};

/// As later releases of Triton.
const DEEPEST: usize = 100;

/// An upper bound on the number of values. Whether the text is valid is left to Triton.
pub fn count_values(text: &[u8]) -> Result<usize, Refusal> {
    let (mut bytes, mut depth, mut values) = (text.iter(), 0_usize, 1);
    while let Some(byte) = bytes.next() {
        match byte {
            b',' | b':' => values += 1,
            b'[' | b'{' if depth == DEEPEST => {
                return Err(Reason::Malformed.saying(format!("the JSON is nested more than {DEEPEST} deep")));
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            _ => {}
        }
    }
    Ok(values)
}
