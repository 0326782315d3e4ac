//! From protobuf to the typed graph. Local functions are written out where they are called, as ORT would.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::mem::take;

use protobuf::Message;

use super::nodes::{FunctionName, all_nodes, with_nested};
use super::onnx::attribute::Kind;
use super::{BodyFrame, Frame, Verbatim, onnx};
use crate::graph::model::{Body, Source, Value};
use crate::graph::{Attribute, BodyId, Declared, Graph, Id, Node, NodeId, facts};
use crate::{Result, bail, ensure};

/// Passes may write this many times the model's size in new weights, and some more for a small model.
const WEIGHT_COPIES: u64 = 8;
const SPARE_BYTES: u64 = 64 << 20;

impl Graph {
    /// The model must be within the limits that [`parse`](super::parse) checks.
    pub fn read(mut model: onnx::Model) -> Result<Self> {
        let weight_allowance = Cell::new(WEIGHT_COPIES * model.compute_size() + SPARE_BYTES);
        let (name_prefix, functions) = (unused_prefix(&model), take(&mut model.functions));
        let mut imported: HashSet<_> =
            model.opset_import.iter().map(|own| own.full_domain().to_owned()).collect();
        let imports = functions.iter().flat_map(|function| &function.opset_import);
        model
            .opset_import
            .extend(imports.filter(|own| imported.insert(own.full_domain().to_owned())).cloned());
        let mut main = model.graph.take().unwrap_or_default();
        if model.ir_version() < 4 {
            // Such files must list every initializer as an input, and ORT lets none be overridden.
            let constants: HashSet<_> = main.initializer.iter().map(|tensor| tensor.name()).collect();
            main.input.retain(|input| !constants.contains(input.name()));
        }
        let (opset, values, frame) = (model.opset(), vec![Value::default()], Frame(model));
        let (nodes, facts, bodies, is_changed) = Default::default();
        let graph =
            Self { opset, nodes, values, facts, bodies, name_prefix, weight_allowance, is_changed, frame };
        let functions = functions.iter().map(|own| ((own.full_name(), own.overload()), own)).collect();
        let mut reader = Reader { graph, functions: &functions, calls: 0 };
        reader.body(main, &mut Scope::default())?;

        let mut graph = reader.graph;
        let lacks_import =
            graph.all_nodes().any(|node| !node.is_standard() && !imported.contains(&node.domain));
        graph.is_changed |= lacks_import;
        facts::refresh(&mut graph);
        Ok(graph)
    }
}

/// `convert` writes files that hold our names.
fn unused_prefix(model: &onnx::Model) -> String {
    let bodies = all_nodes(model).into_iter().flat_map(onnx::Node::subgraphs).chain(model.graph.as_ref());
    let given = bodies.flat_map(|body| {
        body.input.iter().map(|input| input.name()).chain(body.initializer.iter().map(|tensor| tensor.name()))
    });
    let nodes = with_nested(&model.graph.node).into_iter();
    let names =
        nodes.flat_map(|node| node.input.iter().chain(&node.output).chain(&node.name)).map(|own| &**own);
    let taken: HashSet<_> = given.chain(names).filter_map(|name| Some(name.split_once('/')?.0)).collect();
    let mut candidates =
        std::iter::once("rustops".to_owned()).chain((2..).map(|count| format!("rustops{count}")));
    candidates.find(|own| !taken.contains(&**own)).expect("the numbers do not end") + "/"
}

/// What names mean in the main graph, or at one call of a function.
#[derive(Default)]
struct Scope<'a> {
    /// For each body that is being read, from the outermost on.
    values: Vec<HashMap<String, Id>>,
    prefix: String,
    /// The call's attributes, and then the function's defaults.
    arguments: Vec<&'a onnx::Attribute>,
}

struct Reader<'a> {
    graph: Graph,
    functions: &'a HashMap<(FunctionName<'a>, &'a str), &'a onnx::Function>,
    calls: usize,
}

impl Reader<'_> {
    fn body(&mut self, mut rest: onnx::Graph, scope: &mut Scope) -> Result<BodyId> {
        let body = BodyId(self.graph.bodies.len());
        self.graph.bodies.push(Body::default());
        scope.values.push(HashMap::new());
        let mut given = |name: &str, source: Source| {
            let id = self.local(name, body, scope);
            let own = &mut self.graph.values[id.0].source;
            *own = match (take(own), source) {
                (Source::Constant(default) | Source::OptionalInput(default), Source::Input) => {
                    Source::OptionalInput(default)
                }
                (_, source) => source,
            };
            id
        };
        for mut tensor in take(&mut rest.initializer) {
            given(&tensor.take_name(), Source::Constant(tensor.into()));
        }
        let sparse =
            rest.sparse_initializer.iter().map(|own| given(own.values.name(), Source::SparseConstant));
        let sparse = sparse.collect();
        let inputs: Vec<_> = rest.input.iter().map(|input| given(input.name(), Source::Input)).collect();
        self.nodes(take(&mut rest.node), body, scope, HashMap::new())?;

        let [described, outputs] = [&rest.value_info, &rest.output]
            .map(|infos| infos.iter().map(|info| self.find(info.name(), body, scope)).collect::<Vec<_>>());
        outputs.iter().for_each(|output| self.graph.values[output.0].readers += 1);
        // The last one counts, and an input's is never filled in from the others.
        let lists = [(&rest.value_info, &described), (&rest.output, &outputs), (&rest.input, &inputs)];
        for (info, id) in lists.into_iter().flat_map(|(infos, ids)| infos.iter().zip(ids)) {
            let value = &mut self.graph.values[id.0];
            if value.body == body && *id != Id::ABSENT {
                value.declared = Declared { dtype: info.dtype().or(value.declared.dtype), dims: info.dims() };
            }
        }
        scope.values.pop();
        let nodes = running_order(&self.graph, body)?;
        self.graph.bodies[body.0] =
            Body { inputs, outputs, nodes, frame: BodyFrame { rest, described, sparse } };
        Ok(body)
    }

    fn new_value(&mut self, name: String, body: BodyId) -> Id {
        self.graph.values.push(Value { name, body, ..Value::default() });
        Id(self.graph.values.len() - 1)
    }

    /// The innermost body's value of that name, which is made if there is none.
    fn local(&mut self, name: &str, body: BodyId, scope: &mut Scope) -> Id {
        let values = scope.values.last_mut().expect("a body is being read");
        *values.entry(name.to_owned()).or_insert_with(|| self.new_value(scope.prefix.clone() + name, body))
    }

    /// A name that nothing defines gets a value with no source.
    fn find(&mut self, name: &str, body: BodyId, scope: &mut Scope) -> Id {
        let known = scope.values.iter().rev().find_map(|values| values.get(name).copied());
        if name.is_empty() { Id::ABSENT } else { known.unwrap_or_else(|| self.local(name, body, scope)) }
    }

    /// `results` has the values that a function's caller gave its outputs.
    fn nodes(
        &mut self,
        mut nodes: Vec<onnx::Node>,
        body: BodyId,
        scope: &mut Scope,
        mut results: HashMap<&str, Id>,
    ) -> Result<()> {
        // To ORT these are initializers, of which the last one with a name counts.
        let mut later = HashSet::new();
        nodes.reverse();
        nodes.retain(|node| !node.is("Constant") || later.insert(node.output.clone()));
        nodes.reverse();
        // ORT takes nodes in any order, so every output is known before any input is looked up.
        let values = scope.values.last_mut().expect("a body is being read");
        for (node, name) in nodes.iter().flat_map(|node| node.output.iter().map(move |name| (node, name))) {
            let id =
                results.remove(&**name).unwrap_or_else(|| self.new_value(scope.prefix.clone() + name, body));
            let Some(earlier) = values.insert(name.clone(), id).filter(|_| !name.is_empty()) else {
                continue;
            };
            let source = take(&mut self.graph.values[earlier.0].source);
            match source {
                Source::Constant(_) if node.is("Constant") && self.graph.values[earlier.0].readers == 0 => {}
                Source::Nothing => bail!("tensor '{name}' is the output of two nodes"),
                _ => bail!("tensor '{name}' is given to the graph, and is also a node's output"),
            }
        }
        nodes.into_iter().try_for_each(|node| self.node(node, body, scope))
    }

    fn node(&mut self, mut node: onnx::Node, body: BodyId, scope: &mut Scope) -> Result<()> {
        let [mut inputs, outputs] = [&node.input, &node.output]
            .map(|names| names.iter().map(|name| self.find(name, body, scope)).collect::<Vec<_>>());
        let resolve = |own: onnx::Attribute| match own.has_ref_attr_name() && !scope.prefix.is_empty() {
            false => Some(own),
            true => {
                let given = scope.arguments.iter().find(|given| given.name() == own.ref_attr_name())?;
                Some(onnx::Attribute { name: own.name, ..(*given).clone() })
            }
        };
        let attributes: Vec<_> = take(&mut node.attribute).into_iter().filter_map(resolve).collect();
        if let Some(function) = self.functions.get(&(node.callee(), node.overload())) {
            return self.call(function, &attributes, [inputs, outputs], body);
        }
        // These are valid, but crash some kernels.
        while node.is_standard() && !node.is("Loop") && inputs.pop_if(|last| *last == Id::ABSENT).is_some() {
            self.graph.is_changed = true;
        }
        let attributes =
            attributes.into_iter().map(|own| self.attribute(own, scope)).collect::<Result<_>>()?;
        let name = if node.name().is_empty() { String::new() } else { scope.prefix.clone() + node.name() };
        let (domain, op) = (node.callee().0.to_owned(), node.take_op_type());
        let rest = Verbatim(None, node.special_fields);
        self.append(Node { name, domain, op, inputs, outputs, attributes, rest }, body);
        Ok(())
    }

    fn append(&mut self, node: Node, body: BodyId) {
        let id = self.graph.link(node);
        self.graph.bodies[body.0].nodes.push(id);
    }

    fn call(
        &mut self,
        function: &onnx::Function,
        attributes: &[onnx::Attribute],
        [inputs, outputs]: [Vec<Id>; 2],
        body: BodyId,
    ) -> Result<()> {
        self.calls += 1;
        let given = inputs.into_iter().chain(std::iter::repeat(Id::ABSENT));
        let mut scope = Scope {
            values: vec![function.input.iter().cloned().zip(given).collect()],
            prefix: format!("{}call_{}/", self.graph.name_prefix, self.calls),
            arguments: attributes.iter().chain(&function.attribute_proto).collect(),
        };
        let results =
            function.output.iter().map(String::as_str).zip(outputs).filter(|(_, id)| *id != Id::ABSENT);
        self.nodes(function.node.clone(), body, &mut scope, results.clone().collect())?;
        for (name, result) in results {
            let own = self.find(name, body, &mut scope);
            if own != result {
                self.append(Node { outputs: vec![result], ..Node::standard("Identity", &[own]) }, body);
            }
        }
        Ok(())
    }

    fn attribute(&mut self, mut own: onnx::Attribute, scope: &mut Scope) -> Result<(String, Attribute)> {
        let name = own.take_name();
        let mut bodies = Vec::new();
        for inner in own.g.as_mut().into_iter().chain(&mut own.graphs) {
            bodies.push(self.body(take(inner), scope)?);
        }
        let attribute = match (own.kind(), str::from_utf8(own.s())) {
            _ if own.has_ref_attr_name() || !bodies.is_empty() => None,
            (Kind::INT, _) => Some(Attribute::Int(own.i())),
            (Kind::FLOAT, _) => Some(Attribute::Float(own.f())),
            (Kind::STRING, Ok(text)) => Some(Attribute::Text(text.to_owned())),
            (Kind::INTS, _) => Some(Attribute::Ints(take(&mut own.ints))),
            (Kind::FLOATS, _) => Some(Attribute::Floats(take(&mut own.floats))),
            (Kind::TENSOR, _) => own.t.take().map(|tensor| Attribute::Tensor(tensor.into())),
            _ => None,
        };
        let verbatim = || Attribute::Other(Verbatim(Some(own.into()), Default::default()), bodies);
        Ok((name, attribute.unwrap_or_else(verbatim)))
    }
}

/// A body's nodes, each after those that it reads from, and otherwise in the file's order.
fn running_order(graph: &Graph, body: BodyId) -> Result<Vec<NodeId>> {
    let (mut waits, mut readers) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    let is_own = |value: &Value| value.body == body;
    for (id, node) in graph.nodes_in(body) {
        let count = waits.entry(id).or_insert(0);
        for value in graph.reads(node).into_iter().map(|value| graph.value(value)).filter(|own| is_own(own)) {
            if let Source::Node(producer) = value.source {
                *count += 1;
                readers.entry(producer).or_default().push(id);
            }
        }
    }
    let mut ready: BinaryHeap<_> =
        waits.extract_if(|_, count| *count == 0).map(|(id, _)| Reverse(id)).collect();
    let mut order = Vec::new();
    while let Some(Reverse(id)) = ready.pop() {
        order.push(id);
        for reader in readers.remove(&id).unwrap_or_default() {
            let count = waits.entry(reader).or_default();
            *count -= 1;
            ready.extend((*count == 0).then_some(Reverse(reader)));
        }
    }
    let stuck = graph.nodes_in(body).find(|(id, _)| waits.get(id).is_some_and(|&count| count > 0));
    let stuck = stuck.map(|(_, node)| graph.label(node));
    ensure!(stuck.is_none(), "the graph has a cycle, which node '{}' depends on", stuck.unwrap_or_default());
    Ok(order)
}
