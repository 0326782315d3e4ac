//! How large and how deep a model may be, with its local functions written out as ORT will write them.

use std::collections::HashMap;

use protobuf::Message;

use super::nodes::FunctionName;
use super::onnx::{Function, Model, Node};
use crate::memory::host;
use crate::{Result, bail, ensure};

/// Where protobuf ends.
pub const MOST_FILE_BYTES: u64 = i32::MAX as u64;
pub const MOST_PARSED_BYTES: u64 = 2 << 30;
/// ORT's time to load grows with the square of the nodes.
const MOST_NODES: usize = 200_000;
/// ORT 1.19 takes twice as long for each level.
const DEEPEST_NESTING: usize = 12;
const DEEPEST_CALLS: usize = 32;
const MOST_CALLS: usize = 20_000;
/// As in NumPy.
const MOST_AXES: usize = 64;
/// Shape inference copies the names of a value's axes to every value that is made from it.
const LONGEST_SHAPE_NAMES: usize = 16 << 10;

pub fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MOST_AXES, "it is over the limit of {MOST_AXES} axes");
    Ok(())
}

pub fn check_shape_names(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= LONGEST_SHAPE_NAMES,
        "its axes' names are over the limit of {LONGEST_SHAPE_NAMES} bytes"
    );
    Ok(())
}

pub fn check_nodes(nodes: usize) -> Result<()> {
    ensure!(nodes <= MOST_NODES, "it is over the limit of {MOST_NODES} nodes");
    Ok(())
}

pub fn check_nesting(depth: usize) -> Result<()> {
    ensure!(
        depth <= DEEPEST_NESTING,
        "its branches and loop bodies nest past the limit of {DEEPEST_NESTING} levels"
    );
    Ok(())
}

/// For tensors that take memory which the model file does not. While it loads, ORT makes two more copies.
pub fn check_weight_bytes(bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    let limit = host::total()? as u64 / 3;
    ensure!(
        bytes <= limit,
        "the model's weights take {} MiB, which is over the limit of a third of the memory ({} MiB)",
        bytes >> 20,
        limit >> 20
    );
    Ok(())
}

/// Once this has passed, following every call ends soon and takes little stack.
pub fn check_expansion(model: &Model) -> Result<()> {
    let mut expander = Expander::default();
    for function in &model.functions {
        expander.functions.entry(function.full_name()).or_default().push(function);
    }
    expander.nodes(&model.graph.node)?;
    // ORT also looks into functions that nothing calls.
    model.functions.iter().try_for_each(|function| expander.function(function.full_name()).map(drop))
}

#[derive(Clone, Copy, Default)]
struct Expansion {
    nodes: usize,
    calls: usize,
    nesting: usize,
    call_depth: usize,
    /// Of the functions' bodies and the attributes that they are given, once for each use.
    bytes: u64,
    /// Attributes that stand for one of the caller's.
    references: u64,
}

impl Expansion {
    fn add(&mut self, other: Self) -> Result<()> {
        self.nodes += other.nodes;
        self.calls += other.calls;
        self.nesting = self.nesting.max(other.nesting);
        self.call_depth = self.call_depth.max(other.call_depth);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.references = self.references.saturating_add(other.references);
        ensure!(self.calls <= MOST_CALLS, "it is over the limit of {MOST_CALLS} calls of local functions");
        ensure!(
            self.bytes <= MOST_FILE_BYTES,
            "its local functions, written out at each call, are over the limit of 2 GiB"
        );
        check_call_depth(self.call_depth)?;
        check_nesting(self.nesting)?;
        check_nodes(self.nodes)
    }
}

fn check_call_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= DEEPEST_CALLS,
        "its local functions call each other past the limit of {DEEPEST_CALLS} levels"
    );
    Ok(())
}

#[derive(Default)]
struct Expander<'a> {
    /// Each name's overloads.
    functions: HashMap<FunctionName<'a>, Vec<&'a Function>>,
    sizes: HashMap<FunctionName<'a>, Expansion>,
    /// The functions that are being written out.
    path: Vec<FunctionName<'a>>,
}

impl<'a> Expander<'a> {
    fn nodes(&mut self, nodes: &'a [Node]) -> Result<Expansion> {
        let mut total = Expansion::default();
        for node in nodes {
            total.add(self.node(node)?)?;
            for graph in node.subgraphs() {
                let inner = self.nodes(&graph.node)?;
                total.add(Expansion { nesting: inner.nesting + 1, ..inner })?;
            }
        }
        Ok(total)
    }

    fn node(&mut self, node: &'a Node) -> Result<Expansion> {
        let references =
            node.attribute.iter().filter(|attribute| attribute.has_ref_attr_name()).count() as u64;
        if !self.functions.contains_key(&node.callee()) {
            return Ok(Expansion { nodes: 1, references, ..Expansion::default() });
        }
        ensure!(node.subgraphs().next().is_none(), "local function '{}' is given a graph", node.op_type());
        let body = self.function(node.callee())?;
        let given: u64 = node.attribute.iter().map(Message::compute_size).sum();
        Ok(Expansion {
            calls: body.calls + 1,
            call_depth: body.call_depth + 1,
            bytes: body.bytes.saturating_add(given.saturating_mul(body.references)),
            references: if references > 0 { body.references } else { 0 },
            ..body
        })
    }

    /// The largest of the overloads, which old releases of ORT do not tell apart.
    fn function(&mut self, name: FunctionName<'a>) -> Result<Expansion> {
        if let Some(&size) = self.sizes.get(&name) {
            return Ok(size);
        }
        ensure!(!self.path.contains(&name), "local function '{}' calls itself", name.1);
        self.path.push(name);
        check_call_depth(self.path.len())?;
        let mut largest = Expansion::default();
        for function in self.functions[&name].clone() {
            if function
                .attribute_proto
                .iter()
                .any(|default| default.g.is_some() || !default.graphs.is_empty())
            {
                bail!("local function '{}' is given a graph", name.1);
            }
            let own = self.nodes(&function.node)?;
            let defaults: u64 = function.attribute_proto.iter().map(Message::compute_size).sum();
            let bytes = defaults.saturating_mul(own.references).saturating_add(own.bytes);
            largest = Expansion {
                nodes: largest.nodes.max(own.nodes),
                calls: largest.calls.max(own.calls),
                nesting: largest.nesting.max(own.nesting),
                call_depth: largest.call_depth.max(own.call_depth),
                bytes: largest.bytes.max(bytes.saturating_add(function.compute_size())),
                references: largest.references.max(own.references),
            };
        }
        self.path.pop();
        self.sizes.insert(name, largest);
        Ok(largest)
    }
}
