//! Which ops ORT has, learnt by asking it, so that no list here can go stale.

use std::path::PathBuf;

use ort::logging::LogLevel;
use protobuf::Message;

use super::{Runtime, SessionOptions};
use crate::graph::nodes::{count_ops, import_domains};
use crate::graph::onnx::{Model, Node, Opset, ValueInfo};
use crate::graph::{DOMAIN, Extent, OnnxFile};
use crate::tensor::DType;
use crate::workarounds::ort::messages;
use crate::{Error, Result, ops};

/// Distinct ops to ask about. ONNX has some 200.
const MOST_PROBES: usize = 1000;

/// An op, and the number of nodes that use it.
pub struct OpUse {
    pub domain: String,
    pub name: String,
    pub nodes: usize,
}

impl std::fmt::Display for OpUse {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let domain = if self.domain.is_empty() { "ai.onnx" } else { &self.domain };
        write!(f, "{domain}::{} ({} node{})", self.name, self.nodes, if self.nodes == 1 { "" } else { "s" })
    }
}

impl Runtime {
    /// The file's ops that neither we, ORT nor `libraries` define.
    pub fn missing_ops(&self, file: &OnnxFile, libraries: &[PathBuf]) -> Result<Vec<OpUse>> {
        self.select_ops(file, libraries, |is_ours, is_registered| Ok(!is_ours && !is_registered()?))
    }

    /// The file's ops that both we and `libraries` define.
    pub(super) fn contested_ops(&self, file: &OnnxFile, libraries: &[PathBuf]) -> Result<Vec<OpUse>> {
        self.select_ops(file, libraries, |is_ours, is_registered| Ok(is_ours && is_registered()?))
    }

    fn select_ops(
        &self,
        file: &OnnxFile,
        libraries: &[PathBuf],
        select: impl Fn(bool, &dyn Fn() -> Result<bool>) -> Result<bool>,
    ) -> Result<Vec<OpUse>> {
        let mut selected = Vec::new();
        for ((domain, name), nodes) in count_ops(&file.model).into_iter().take(MOST_PROBES) {
            let is_ours = domain == DOMAIN || ops::find(domain, name).is_some();
            if select(is_ours, &|| {
                self.is_registered(&file.model, Node::of(domain, name, &[], &["y"]), libraries)
            })? {
                selected.push(OpUse { domain: domain.to_owned(), name: name.to_owned(), nodes });
            }
        }
        Ok(selected)
    }

    /// Loads a graph of the bare node. That always fails, but for an unknown op in words of its own.
    fn is_registered(&self, model: &Model, node: Node, libraries: &[PathBuf]) -> Result<bool> {
        let is_needed = |opset: &&Opset| ["", "ai.onnx", node.domain()].contains(&opset.domain());
        let opset_import = model.opset_import.iter().filter(is_needed).cloned().collect();
        let mut probe = Model { ir_version: Some(8), opset_import, ..Model::default() };
        import_domains(&mut probe.opset_import, &[&node]);
        let graph = probe.graph.mut_or_insert_default();
        graph.set_name("probe".to_owned());
        graph.node.push(node);

        let complaint = self.complaint(&probe, libraries)?;
        Ok(!complaint.is_some_and(|error| messages::is_unknown_op(error.message())))
    }

    /// Whether a standard op on so many four-axis inputs fails to load.
    pub(super) fn lacks_kernel(&self, op: &str, inputs: usize, opset: i64) -> bool {
        let mut probe = Model { ir_version: Some(8), ..Model::default() };
        probe.opset_import.push(Opset { version: Some(opset), ..Opset::default() });
        let graph = probe.graph.mut_or_insert_default();
        graph.set_name("probe".to_owned());
        graph.input.push(ValueInfo::of("x", DType::F32, Some(&vec![Extent::Unknown; 4])));
        graph.output.push(ValueInfo::of("y", DType::F32, None));
        graph.node.push(Node::of("", op, &vec!["x"; inputs], &["y"]));
        !matches!(self.complaint(&probe, &[]), Ok(None))
    }

    fn complaint(&self, probe: &Model, libraries: &[PathBuf]) -> Result<Option<ort::Error>> {
        let options =
            SessionOptions { own_threads: true, intra_threads: Some(1), ..SessionOptions::default() };
        let mut builder = options.builder(self)?.with_log_level(LogLevel::Fatal)?;
        for library in libraries {
            builder = builder.with_operator_library(library)?;
        }
        Ok(builder.commit_from_memory(&probe.write_to_bytes().map_err(Error::internal)?).err())
    }
}
