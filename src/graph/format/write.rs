//! From the typed graph back to protobuf.

use std::collections::HashSet;

use super::nodes::{all_nodes, import_domains};
use super::onnx::attribute::Kind;
use super::{BodyFrame, Verbatim, onnx};
use crate::graph::model::Source;
use crate::graph::{Attribute, BodyId, Declared, Graph, Id, Node};

impl Graph {
    /// Without the constants, the declarations and the imports that nothing needs any more.
    pub fn write(&self) -> onnx::Model {
        let mut values = vec![Vec::new(); self.bodies.len()];
        self.values.iter().enumerate().skip(1).for_each(|(at, value)| values[value.body.0].push(Id(at)));
        self.model_of(Writer { graph: self, values }.body(BodyId::MAIN))
    }

    /// A model of some of the main body's nodes, in running order. What they read and is not among `inputs` must be
    /// a constant.
    pub fn write_part(&self, nodes: &[&Node], [inputs, outputs]: [&[(Id, Declared)]; 2]) -> onnx::Model {
        let mut values = vec![Vec::new(); self.bodies.len()];
        if nodes.iter().any(|node| node.bodies().next().is_some()) {
            self.values.iter().enumerate().skip(1).for_each(|(at, value)| values[value.body.0].push(Id(at)));
        }
        let (writer, mut part) = (Writer { graph: self, values }, onnx::Graph::default());
        let mut read: HashSet<_> = nodes.iter().flat_map(|node| self.reads(node)).collect();
        inputs.iter().for_each(|(input, _)| _ = read.remove(input));
        let BodyFrame { rest, sparse, .. } = &self.bodies[0].frame;
        let sparse = rest.sparse_initializer.iter().zip(sparse).filter(|(_, id)| read.contains(id));
        part.set_name("part".to_owned());
        part.sparse_initializer = sparse.map(|(tensor, _)| tensor.clone()).collect();
        part.initializer = read.iter().filter_map(|&value| writer.initializer(value)).collect();
        part.node = nodes.iter().map(|node| writer.node(node)).collect();
        [part.input, part.output] = [inputs, outputs]
            .map(|ports| ports.iter().map(|(value, declared)| declared.to_info(self.name(*value))).collect());
        self.model_of(part)
    }

    fn model_of(&self, main: onnx::Graph) -> onnx::Model {
        let mut model = onnx::Model { graph: Some(main).into(), ..self.frame.0.clone() };
        // From version 4 on, an initializer need not be an input.
        let mut least_version = 4;
        if self.opset != model.opset() {
            let standard = model.opset_import.iter_mut().filter(|opset| opset.is_standard());
            standard.for_each(|opset| opset.set_version(self.opset));
            least_version = 7 + i64::from(self.opset >= 15) + i64::from(self.opset >= 19);
        }
        model.set_ir_version(model.ir_version().max(least_version));
        let (mut imports, nodes) = (model.opset_import.clone(), all_nodes(&model));
        let used: HashSet<_> = nodes.iter().map(|node| node.domain()).collect();
        imports.retain(|opset| opset.is_standard() || used.contains(opset.domain()));
        import_domains(&mut imports, &nodes);
        onnx::Model { opset_import: imports, ..model }
    }
}

struct Writer<'a> {
    graph: &'a Graph,
    /// Those of each body.
    values: Vec<Vec<Id>>,
}

impl Writer<'_> {
    fn body(&self, id: BodyId) -> onnx::Graph {
        let (graph, body) = (self.graph, &self.graph.bodies[id.0]);
        let BodyFrame { rest, described, sparse } = &body.frame;
        let info = |(original, &value): (&onnx::ValueInfo, &Id)| {
            let own = graph.value(value);
            let mut info = onnx::ValueInfo { name: Some(own.name.clone()), ..original.clone() };
            if own.is_redeclared
                && own.declared.dtype.is_some_and(|dtype| original.dtype().is_none_or(|own| own == dtype))
            {
                info.value_type = own.declared.to_info("").value_type;
            }
            info
        };
        let mut written = rest.clone();
        written.input = rest.input.iter().zip(&body.inputs).map(info).collect();
        written.output = rest.output.iter().zip(&body.outputs).map(info).collect();
        for (tensor, &value) in written.sparse_initializer.iter_mut().zip(sparse) {
            tensor.values.mut_or_insert_default().set_name(graph.name(value).to_owned());
        }
        let is_live = |value: &Id| !matches!(graph.value(*value).source, Source::Nothing);
        let is_redeclared = |value: &Id| graph.value(*value).is_redeclared;
        let kept =
            rest.value_info.iter().zip(described).filter(|(_, own)| is_live(own) && !is_redeclared(own));
        let ports: HashSet<_> = body.inputs.iter().chain(&body.outputs).collect();
        let new =
            self.values[id.0].iter().filter(|own| is_live(own) && is_redeclared(own) && !ports.contains(own));
        written.value_info = kept.map(info).collect();
        written.value_info.extend(new.map(|&value| graph.declared(value).to_info(graph.name(value))));
        let needed = self.values[id.0].iter().filter(|value| graph.is_read(**value) || ports.contains(value));
        written.initializer = needed.filter_map(|&value| self.initializer(value)).collect();
        written.node = graph.nodes_in(id).map(|(_, node)| self.node(node)).collect();
        written
    }

    fn initializer(&self, value: Id) -> Option<onnx::Tensor> {
        let value = self.graph.value(value);
        let (Source::Constant(tensor) | Source::OptionalInput(tensor)) = &value.source else { return None };
        Some(onnx::Tensor { name: Some(value.name.clone()), ..tensor.to_proto() })
    }

    fn node(&self, node: &Node) -> onnx::Node {
        let names = |values: &[Id]| values.iter().map(|&value| self.graph.name(value).to_owned()).collect();
        let attribute =
            |(name, own): &(String, Attribute)| write_attribute(name, own, &|body| self.body(body));
        onnx::Node {
            name: Some(node.name.clone()).filter(|name| !name.is_empty()),
            domain: Some(node.domain.clone()).filter(|domain| !domain.is_empty()),
            op_type: Some(node.op.clone()),
            input: names(&node.inputs),
            output: names(&node.outputs),
            attribute: node.attributes.iter().map(attribute).collect(),
            overload: None,
            special_fields: node.rest.1.clone(),
        }
    }
}

pub(super) fn write_attribute(
    name: &str,
    attribute: &Attribute,
    write_body: &dyn Fn(BodyId) -> onnx::Graph,
) -> onnx::Attribute {
    let of = |kind: Kind| onnx::Attribute { kind: Some(kind.into()), ..onnx::Attribute::default() };
    let written = match attribute {
        Attribute::Int(value) => onnx::Attribute { i: Some(*value), ..of(Kind::INT) },
        Attribute::Ints(values) => onnx::Attribute { ints: values.clone(), ..of(Kind::INTS) },
        Attribute::Float(value) => onnx::Attribute { f: Some(*value), ..of(Kind::FLOAT) },
        Attribute::Floats(values) => onnx::Attribute { floats: values.clone(), ..of(Kind::FLOATS) },
        Attribute::Text(text) => onnx::Attribute { s: Some(text.clone().into()), ..of(Kind::STRING) },
        Attribute::Tensor(tensor) => {
            onnx::Attribute { t: Some(tensor.to_proto()).into(), ..of(Kind::TENSOR) }
        }
        Attribute::Other(Verbatim(original, _), bodies) => {
            let mut written = original.as_deref().cloned().unwrap_or_default();
            let places = written.g.as_mut().into_iter().chain(&mut written.graphs);
            places.zip(bodies).for_each(|(place, &body)| *place = write_body(body));
            written
        }
    };
    onnx::Attribute { name: Some(name.to_owned()), ..written }
}
