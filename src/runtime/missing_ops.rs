//! Which ops ORT has, learnt by asking it, so that no list here can go stale.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ort::logging::LogLevel;
use protobuf::Message;

use super::{Runtime, SessionOptions};
use crate::graph::nodes::{all_nodes, count_ops, import_domains};
use crate::graph::onnx::{Model, Node, Opset, ValueInfo};
use crate::graph::{DOMAIN, Extent, OnnxFile, has_aten_operator};
use crate::ops::Declaration;
use crate::tensor::DType;
use crate::workarounds::ort::messages;
use crate::{Error, Result, ops};

/// Distinct ops to ask about. ONNX has some 200.
const MOST_PROBES: usize = 1000;

/// An op, and the number of nodes that use it.
pub struct OpUse {
    pub domain: String,
    pub name: String,
    /// For a type that many ops share, such as `ATen`: the one that the nodes name.
    pub variant: Option<String>,
    pub nodes: usize,
    /// What runs them, if we do.
    pub declaration: Option<&'static Declaration>,
}

impl OpUse {
    /// Each op of the model, but for its local functions.
    pub fn all(model: &Model) -> Vec<Self> {
        let mut uses = Vec::new();
        for ((domain, name), nodes) in count_ops(model) {
            let declaration = ops::find(domain, name);
            let of = |variant, nodes, declaration| Self {
                domain: domain.to_owned(),
                name: name.to_owned(),
                variant,
                nodes,
                declaration,
            };
            let Some((attribute, ours)) = declaration.and_then(|op| op.selector) else {
                uses.push(of(None, nodes, declaration));
                continue;
            };
            let mut variants = BTreeMap::new();
            for node in
                all_nodes(model).into_iter().filter(|node| (node.domain(), node.op_type()) == (domain, name))
            {
                let given = node.attribute.iter().find(|own| own.name() == attribute);
                *variants
                    .entry(given.map(|own| String::from_utf8_lossy(own.s()).into_owned()))
                    .or_default() += 1;
            }
            uses.extend(variants.into_iter().map(|(variant, nodes)| {
                let is_ours = |own: &str| ours.contains(&own) || name == "ATen" && has_aten_operator(own);
                let declaration = declaration.filter(|_| variant.as_deref().is_some_and(is_ours));
                of(variant, nodes, declaration)
            }));
        }
        uses
    }

    /// Its name, and its variant in brackets.
    pub fn full_name(&self) -> String {
        self.variant.as_ref().map_or_else(|| self.name.clone(), |variant| format!("{}[{variant}]", self.name))
    }
}

impl std::fmt::Display for OpUse {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let domain = if self.domain.is_empty() { "ai.onnx" } else { &self.domain };
        write!(
            f,
            "{domain}::{} ({} node{})",
            self.full_name(),
            self.nodes,
            if self.nodes == 1 { "" } else { "s" }
        )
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
        for op in OpUse::all(&file.model).into_iter().take(MOST_PROBES) {
            let is_ours = op.domain == DOMAIN || op.declaration.is_some();
            let node = || Node::of(&op.domain, &op.name, &[], &["y"]);
            if select(is_ours, &|| self.is_registered(&file.model, node(), libraries))? {
                selected.push(op);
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
        let is_only_described = messages::has_schema_without_kernel(node.domain(), node.op_type());
        graph.node.push(node);

        let complaint = |libraries| {
            Ok::<_, Error>(self.complaint(&probe, libraries)?.map(|own| own.message().to_owned()))
        };
        let with_libraries = complaint(libraries)?;
        if is_only_described {
            // A library's own schema would be complained of in other words.
            return Ok(with_libraries != complaint(&[])?);
        }
        Ok(!with_libraries.is_some_and(|message| messages::is_unknown_op(&message)))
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
