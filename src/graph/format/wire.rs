//! A look over a file's protobuf before it is parsed, since two bytes of it can become a hundred times that in memory.

use protobuf::CodedInputStream;
use protobuf::rt::WireType;

use super::limits::{MOST_PARSED_BYTES, check_nesting, check_nodes};
use crate::{Error, Result, bail, ensure};

/// About what a field takes once it is parsed.
const MESSAGE_BYTES: u64 = 256;
const STRING_BYTES: u64 = 48;
const NUMBER_BYTES: u64 = 16;

/// The messages of `onnx.proto`.
#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    ValueInfo,
    ValueType,
    TensorType,
    Shape,
    /// Any that holds no other.
    Leaf,
}

impl Message {
    fn within(self, field: u32) -> Option<Self> {
        use Message::*;
        Some(match (self, field) {
            (Model, 25) => Function,
            (Model, 7) | (Attribute, 6 | 11) => Graph,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => Sparse,
            (Graph, 5) | (Attribute, 5 | 10) | (Sparse, 1 | 2) => Tensor,
            (Graph, 11..=13) => ValueInfo,
            (ValueInfo, 2) => ValueType,
            (ValueType, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8) | (Function, 9) | (Tensor, 13) | (Shape, 1) => Leaf,
            _ => return None,
        })
    }

    /// For a packed list of integers, by how much it may grow: each can be one byte in the file.
    fn growth(self, field: u32) -> u64 {
        match (self, field) {
            (Self::Tensor, 1 | 7 | 11) | (Self::Attribute, 8) | (Self::Sparse, 3) => 7,
            // Half-precision weights lie here, in three bytes each.
            (Self::Tensor, 5) => 1,
            _ => 0,
        }
    }
}

pub fn check(bytes: &[u8]) -> Result<()> {
    Tally::default().add(&mut CodedInputStream::from_bytes(bytes), Message::Model, 0)
}

pub fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("it is not an ONNX model, or is cut short: {cause}"))
}

#[derive(Default)]
struct Tally {
    nodes: usize,
    bytes: u64,
}

impl Tally {
    fn add(&mut self, stream: &mut CodedInputStream, message: Message, depth: usize) -> Result<()> {
        while let Some(tag) = stream.read_raw_tag_or_eof().map_err(malformed)? {
            match WireType::new(tag & 7) {
                Some(WireType::LengthDelimited) => self.add_delimited(stream, message, tag >> 3, depth)?,
                Some(number @ (WireType::Varint | WireType::Fixed32 | WireType::Fixed64)) => {
                    stream.skip_field(number).map_err(malformed)?;
                    self.bytes += NUMBER_BYTES;
                }
                _ => bail!("{}", malformed("it has a kind of field that ONNX does not use")),
            }
            ensure!(
                self.bytes <= MOST_PARSED_BYTES,
                "its graph, without the weights, is over the limit of {} GiB in memory",
                MOST_PARSED_BYTES >> 30
            );
        }
        Ok(())
    }

    fn add_delimited(
        &mut self,
        stream: &mut CodedInputStream,
        message: Message,
        field: u32,
        depth: usize,
    ) -> Result<()> {
        let len = stream.read_raw_varint32().map_err(malformed)?;
        let Some(inner) = message.within(field) else {
            self.bytes += STRING_BYTES + u64::from(len) * message.growth(field);
            return stream.skip_raw_bytes(len).map_err(malformed);
        };
        let depth = depth + usize::from(matches!((message, inner), (Message::Attribute, Message::Graph)));
        self.nodes += usize::from(matches!(inner, Message::Node));
        self.bytes += MESSAGE_BYTES;
        check_nesting(depth)?;
        check_nodes(self.nodes)?;
        let outer_limit = stream.push_limit(len.into()).map_err(malformed)?;
        self.add(stream, inner, depth)?;
        stream.pop_limit(outer_limit);
        Ok(())
    }
}
