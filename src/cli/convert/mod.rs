//! `rustops convert`.

mod builder;
mod forms;
mod upgrade;

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use builder::Builder;
use forms::{Known, Site};
use protobuf::Message;
use rustops::graph::nodes::{all_nodes, for_each_body};
use rustops::graph::onnx::{Model, Node, Tensor};
use rustops::graph::values::shape_of;
use rustops::graph::{Extent, OnnxFile, inline_where_needed, repair};
use rustops::ops::{self, Attributes, Declaration};
use rustops::tensor::DType;
use rustops::{Error, Result, bail, ensure};
use serde::Serialize;

use super::graphs::{is_default_domain, opset, qualified, sort_nodes, writes};
use super::installation::RuntimeChoice;
use super::output::{Format, Report, counted, table, unwritable, write_file};

/// Protobuf's limit.
const MOST_BYTES: u64 = i32::MAX as u64;

/// Rewrites to standard ONNX each custom op that has an exact standard form, and lists the others.
///
/// The opset is raised as far as those forms need. Exits with 1 if a custom op is left.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, or a folder that holds model.onnx
    model: PathBuf,
    /// The ONNX file to write
    out: PathBuf,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    runtime: RuntimeChoice,
}

#[derive(Serialize)]
struct Conversion {
    opset: i64,
    repairs: Vec<&'static str>,
    converted: Vec<Tally>,
    left: Vec<Tally>,
}

#[derive(Serialize)]
struct Tally {
    op: String,
    nodes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

/// The number of nodes, by op and by the reason that they were left.
type Counts = BTreeMap<(String, Option<String>), usize>;

pub fn run(Arguments { model, out, format, runtime }: Arguments) -> Result<ExitCode> {
    let mut file = OnnxFile::read(&model)?;
    ensure!(
        out.canonicalize().ok() != file.path.canonicalize().ok(),
        "{} is the model itself",
        out.display()
    );
    file.read_external_data()?;
    inline_where_needed(&mut file.model);
    let repairs = repair(&mut file.model).map(|repair| repair.description).into_iter().collect();
    let mut counts = convert(&mut file.model)?;
    for unknown in runtime.start()?.missing_ops(&file, &[])? {
        let reason = Some("rustops does not know it".to_owned());
        counts.insert((qualified(&unknown.domain, &unknown.name), reason), unknown.nodes);
    }
    ensure!(
        file.model.compute_size() <= MOST_BYTES,
        "with its weights, the model is over ONNX's limit of 2 GB"
    );
    write_file(&out, |written| written.write_all(&file.to_bytes()?).map_err(unwritable(&out)))?;

    let tallies = counts.into_iter().map(|((op, reason), nodes)| Tally { op, nodes, reason });
    let (converted, left) = tallies.partition(|tally| tally.reason.is_none());
    format.show(&Conversion { opset: opset(&file.model).unwrap_or_default(), repairs, converted, left })
}

fn convert(model: &mut Model) -> Result<Counts> {
    let from =
        opset(model).ok_or_else(|| Error::invalid("the model imports no opset of the standard ops"))?;
    let (known, taken) = survey(model)?;
    let functions =
        model.functions.iter().map(|function| qualified(function.domain(), function.name())).collect();
    let mut converter =
        Converter { known, taken, functions, opset: from, obstacle: upgrade::obstacle(model, from) };

    let needs = all_nodes(model).into_iter().filter_map(|node| converter.replacement(node)?.ok());
    converter.opset = needs.map(|(_, opset)| opset).fold(from, i64::max);
    if converter.opset > from {
        upgrade::raise(model, [from, converter.opset], &mut converter.taken)?;
    }
    let mut counts = Counts::new();
    for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            let replacement = converter.replacement(&node);
            if let Some(result) = &replacement {
                let reason = result.as_ref().err().map(|error| error.message.clone());
                *counts.entry((qualified(node.domain(), node.op_type()), reason)).or_default() += 1;
            }
            graph.node.extend(replacement.and_then(Result::ok).map_or(vec![node], |(nodes, _)| nodes));
        }
        sort_nodes(graph)
    })?;
    let domains: HashSet<_> = all_nodes(model).iter().map(|node| node.domain().to_owned()).collect();
    model.opset_import.retain(|opset| is_default_domain(opset.domain()) || domains.contains(opset.domain()));
    Ok(counts)
}

/// What the file says of its values, and all of their names.
fn survey(model: &mut Model) -> Result<(Known, HashSet<String>)> {
    let (mut known, mut names) = (Known::new(), HashSet::new());
    let describe = |tensor: &Tensor| {
        let dims = shape_of(tensor).map(|shape| shape.into_iter().map(Extent::Fixed).collect());
        (DType::from_onnx(tensor.data_type()), dims)
    };
    for_each_body(model, &mut |graph| {
        let declared = graph.value_info.iter().chain(&graph.input).chain(&graph.output);
        known.extend(declared.map(|info| (info.name().to_owned(), (info.dtype(), info.dims()))));
        known.extend(graph.initializer.iter().map(|tensor| (tensor.name().to_owned(), describe(tensor))));
        for node in &graph.node {
            let constant = node.attribute.iter().find_map(|a| a.t.as_ref()).filter(|_| node.is("Constant"));
            known.extend(node.output.first().cloned().zip(constant.map(describe)));
            names.extend(writes(node).map(str::to_owned));
        }
        Ok(())
    })?;
    names.extend(known.keys().cloned());
    Ok((known, names))
}

struct Converter {
    known: Known,
    taken: HashSet<String>,
    functions: HashSet<String>,
    opset: i64,
    /// Why the opset cannot be raised.
    obstacle: Option<String>,
}

impl Converter {
    /// For a node of ours: its standard form and the opset that this needs, or why there is none.
    fn replacement(&mut self, node: &Node) -> Option<Result<(Vec<Node>, i64)>> {
        let op = ops::find(node.domain(), node.op_type())?;
        (!self.functions.contains(&qualified(node.domain(), node.op_type()))).then(|| self.write(node, op))
    }

    fn write(&mut self, node: &Node, op: &Declaration) -> Result<(Vec<Node>, i64)> {
        let required = op.inputs.iter().filter(|port| !port.optional).count();
        ensure!(node.input.len() >= required && !node.output.is_empty(), "it lacks an input or an output");
        let site = Site {
            node,
            attributes: Attributes(&|name| node.get(name)),
            known: &self.known,
            opset: self.opset,
        };
        (op.build)(&site.attributes)?;
        let mut builder = Builder::new(node, &mut self.taken);
        let needed = forms::write(op.name, &site, &mut builder)?;
        if let Some(obstacle) = self.obstacle.as_ref().filter(|_| needed > self.opset) {
            bail!("it needs opset {needed}, and {obstacle}");
        }
        Ok((builder.nodes, needed))
    }
}

impl Report for Conversion {
    fn print(&self) {
        let row = |tally: &Tally| {
            [tally.op.clone(), counted(tally.nodes, "node"), tally.reason.clone().unwrap_or_default()]
        };
        table("Repairs", self.repairs.iter().map(|&repair| [repair.to_owned()]));
        table("Converted", self.converted.iter().map(row));
        table("Left as they are", self.left.iter().map(row));
        let kind = if self.left.is_empty() { "is standard ONNX" } else { "still has custom ops" };
        println!("The new model {kind}, at opset {}.", self.opset);
    }

    fn found_problem(&self) -> bool {
        !self.left.is_empty()
    }
}
