//! Reads the nodes that tools/harness/recorded.py saves, each with an oracle's outputs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::{DType, HostTensor};
use serde_json::Value;
use zip::ZipArchive;

use crate::common::Expected;
use crate::common::simulator::root;

pub struct Recording {
    /// As the node has it.
    pub op: String,
    pub domain: String,
    pub case: Case,
    pub outputs: Vec<Expected>,
}

type Node = (String, Vec<String>, Vec<String>, BTreeMap<String, Value>, String);

pub fn load(file: &str) -> BTreeMap<String, Recording> {
    let archive = &mut ZipArchive::new(File::open(root().join("tests/oracles").join(file)).unwrap()).unwrap();
    let text = array(archive, "nodes").2;
    let text: String =
        text.as_chunks().0.iter().filter_map(|&code| char::from_u32(u32::from_le_bytes(code))).collect();
    let nodes: BTreeMap<String, Node> = serde_json::from_str(&text).unwrap();
    let read = |(name, (op, inputs, outputs, attributes, domain)): (String, Node)| {
        let mut tensor = |port: &String| tensor(archive, &format!("{name}.{port}"));
        let inputs = inputs.iter().map(&mut tensor).map(Some).collect();
        let outputs = outputs.iter().map(|port| Expected::from(&tensor(port))).collect();
        let attributes =
            attributes.into_iter().map(|(name, value)| (&*name.leak(), attribute(value))).collect();
        (name, Recording { op, domain, case: Case { attributes, inputs }, outputs })
    };
    nodes.into_iter().map(read).collect()
}

fn attribute(value: Value) -> Attribute {
    match value {
        Value::String(text) => Attribute::Text(text),
        Value::Array(list) => Attribute::Ints(list.iter().map(|item| item.as_i64().unwrap()).collect()),
        number => match number.as_i64() {
            Some(int) => Attribute::Ints(vec![int]),
            None => Attribute::Floats(vec![number.as_f64().unwrap() as f32]),
        },
    }
}

fn tensor(archive: &mut ZipArchive<File>, name: &str) -> HostTensor {
    let (code, shape, bytes) = array(archive, name);
    let types = [("<f4", DType::F32), ("<i4", DType::I32), ("<i8", DType::I64), ("|b1", DType::Bool)];
    let (_, dtype) = types.into_iter().find(|(own, _)| code.contains(own)).expect(&code);
    HostTensor::from_bytes(dtype, &shape, &bytes)
}

/// NumPy's name for its type, its shape and its bytes.
fn array(archive: &mut ZipArchive<File>, name: &str) -> (String, Vec<usize>, Vec<u8>) {
    let (mut file, mut bytes) = (archive.by_name(&format!("{name}.npy")).unwrap(), Vec::new());
    let header = npyz::NpyHeader::from_reader(&mut file).unwrap();
    assert_eq!(header.order(), npyz::Order::C, "{name}");
    file.read_to_end(&mut bytes).unwrap();
    (header.dtype().descr(), header.shape().iter().map(|&size| size as usize).collect(), bytes)
}
