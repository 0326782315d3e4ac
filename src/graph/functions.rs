//! Writes local functions out where they are called.

use std::collections::{HashMap, HashSet};

use super::nodes::{for_each_body, with_nested};
use super::onnx::{Attribute, Function, Graph, Model, Node, Opset};

type Key = (String, String, String);

fn key((domain, name): (&str, &str), overload: &str) -> Key {
    (domain.to_owned(), name.to_owned(), overload.to_owned())
}

fn callee(node: &Node) -> Key {
    key(node.callee(), node.overload())
}

/// Removes each function that holds a node that `is_wanted`, or calls such a function, and puts its nodes in place of
/// its calls. Returns whether there was one. The model must be within the limits, which rule out recursion.
pub fn inline(model: &mut Model, is_wanted: &dyn Fn(&Node) -> bool) -> bool {
    let own_key = |function: &Function| key(function.full_name(), function.overload());
    let all: HashSet<_> = model.functions.iter().map(own_key).collect();
    let mut chosen = HashMap::new();
    loop {
        let is_reason = |node: &&Node| match callee(node) {
            key if all.contains(&key) => chosen.contains_key(&key),
            _ => is_wanted(node),
        };
        let holds_one = |function: &mut Function| with_nested(&function.node).iter().any(is_reason);
        let found: Vec<_> = model.functions.extract_if(.., holds_one).collect();
        if found.is_empty() {
            break;
        }
        for opset in found.iter().flat_map(|function| &function.opset_import) {
            let is_same =
                |own: &Opset| own.domain() == opset.domain() || (own.is_standard() && opset.is_standard());
            if !model.opset_import.iter().any(is_same) {
                model.opset_import.push(opset.clone());
            }
        }
        chosen.extend(found.into_iter().map(|function| (own_key(&function), function)));
    }
    if chosen.is_empty() {
        return false;
    }
    let mut inliner = Inliner { functions: &chosen, calls: 0 };
    let _ = for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            inliner.write(node, &mut graph.node);
        }
        Ok(())
    });
    true
}

struct Inliner<'a> {
    functions: &'a HashMap<Key, Function>,
    calls: usize,
}

impl Inliner<'_> {
    /// Appends the node, or the body that it calls.
    fn write(&mut self, call: Node, nodes: &mut Vec<Node>) {
        let Some(function) = self.functions.get(&callee(&call)) else { return nodes.push(call) };
        self.calls += 1;
        let mut names = Names {
            given: HashMap::new(),
            prefix: format!("rustops/call_{}/", self.calls),
            function,
            call: &call,
        };
        let arguments = call.input.iter().map(String::as_str).chain(std::iter::repeat(""));
        names.given.extend(function.input.iter().map(String::as_str).zip(arguments));
        let mut copies = Vec::new();
        for (own, result) in function.output.iter().zip(&call.output).filter(|(_, result)| !result.is_empty())
        {
            match names.given.get(own.as_str()) {
                Some(source) => copies.push(Node::of("", "Identity", &[source], &[result])),
                None => _ = names.given.insert(own, result),
            }
        }
        self.body(function.node.clone(), &names, nodes);
        nodes.extend(copies);
    }

    fn body(&mut self, body: Vec<Node>, names: &Names, nodes: &mut Vec<Node>) {
        for mut node in body {
            node.input.iter_mut().chain(&mut node.output).for_each(|name| *name = names.value(name));
            node.name = node.name.filter(|name| !name.is_empty()).map(|name| names.prefix.clone() + &name);
            node.attribute = node.attribute.into_iter().filter_map(|own| names.attribute(own)).collect();
            for attribute in &mut node.attribute {
                attribute
                    .g
                    .as_mut()
                    .into_iter()
                    .chain(&mut attribute.graphs)
                    .for_each(|graph| self.graph(graph, names));
            }
            self.write(node, nodes);
        }
    }

    fn graph(&mut self, graph: &mut Graph, names: &Names) {
        let infos = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
        let sparse = graph.sparse_initializer.iter_mut().filter_map(|sparse| sparse.values.as_mut());
        let tensors = graph.initializer.iter_mut().chain(sparse).map(|tensor| &mut tensor.name);
        infos.map(|info| &mut info.name).chain(tensors).flatten().for_each(|name| *name = names.value(name));
        self.body(std::mem::take(&mut graph.node), names, &mut graph.node);
    }
}

/// What a function's names mean at one call.
struct Names<'a> {
    given: HashMap<&'a str, &'a str>,
    prefix: String,
    function: &'a Function,
    call: &'a Node,
}

impl Names<'_> {
    fn value(&self, name: &str) -> String {
        match self.given.get(name) {
            Some(&given) => given.to_owned(),
            None if name.is_empty() => String::new(),
            None => self.prefix.clone() + name,
        }
    }

    /// `None` for a reference to an attribute that neither the call nor the function gives.
    fn attribute(&self, own: Attribute) -> Option<Attribute> {
        if !own.has_ref_attr_name() {
            return Some(own);
        }
        let mut known = self.call.attribute.iter().chain(&self.function.attribute_proto);
        let given = known.find(|given| given.name() == own.ref_attr_name())?;
        Some(Attribute { name: own.name, ..given.clone() })
    }
}
