//! Shows that a graph gives each row of a batch what it gives that row alone, or says what stands in the way.
//!
//! The batch axis is followed through every node by symbolic sizes. Of the file's declarations only the inputs' are
//! believed, since ORT enforces no others. A stacked run may still fail where single ones do not.

use super::facts::{Axis, Inference, Origin, Premise, Size};
use super::model::Source;
use super::{Declared, Extent, Graph, Id, Node, OnnxFile};
use crate::Result;

/// What becomes of a batch, where every input holds one along its first axis.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    outputs: Vec<Output>,
    /// Sizes for each row that may not be whole numbers, and the nodes that make them.
    assumptions: Vec<(Size, String)>,
    /// An input that cannot hold a batch.
    unfit_input: Option<String>,
    /// A node that may give one image the rows of another.
    suspect_gather: Option<String>,
}

#[derive(Clone, Debug)]
struct Output {
    name: String,
    origin: Origin,
    /// `None` if it is not known, or there is none.
    first_axis: Option<Axis>,
}

impl Rows {
    /// Of a file as it is, without reading its weights.
    pub fn of(file: &OnnxFile) -> Result<Self> {
        Ok(Self::follow_and_mend(&mut Graph::read(file.with_small_tensors()?)?))
    }

    /// Also drops each declared size that is fixed where a value grows with the batch, as after an input was made
    /// dynamic. ORT would fold it into the graph.
    pub fn follow_and_mend(graph: &mut Graph) -> Self {
        let facts = Inference::run(graph, Premise::Batch);
        let output = |&output: &Id| Output {
            name: graph.name(output).to_owned(),
            origin: facts[output].origin.clone(),
            first_axis: facts[output].shape.iter().flatten().next().cloned(),
        };
        let mut required =
            graph.inputs().iter().filter(|&&own| matches!(graph.value(own).source, Source::Input));
        let unfit_input = required.find(|&&input| facts[input].origin != Origin::Rows).map(|&input| {
            let shape = Extent::text(graph.declared(input).dims.as_deref());
            format!("input '{}' {shape} has no dynamic first axis", graph.name(input))
        });
        let mended = graph.all_nodes().flat_map(Node::writes).filter_map(|value| {
            let (declared, shape) = (graph.declared(value), facts[value].shape.as_ref()?);
            let mut dims = declared.dims.clone()?;
            let stale = dims
                .iter_mut()
                .zip(shape)
                .filter(|(own, axis)| matches!(own, Extent::Fixed(_)) && axis.holds_batch());
            (stale.map(|(own, _)| *own = Extent::Unknown).count() > 0)
                .then_some((value, Declared { dims: Some(dims), ..*declared }))
        });
        let (mended, outputs): (Vec<_>, _) = (mended.collect(), graph.outputs().iter().map(output).collect());
        let suspect_gather =
            graph.nodes().find(|node| has_fixed_stride(graph, node)).map(|node| graph.describe(node));
        let rows = Self { outputs, assumptions: facts.assumptions, unfit_input, suspect_gather };
        mended.into_iter().for_each(|(value, declared)| graph.declare(value, declared));
        rows
    }

    /// Why rows must run singly, if the outputs that `is_fetched` are to be each row's own.
    pub fn stacking_obstacle(&self, is_fetched: impl Fn(&str) -> bool) -> Option<String> {
        let suspect = |node: &str| format!("{node} may let the rows of a batch affect each other");
        let obstacle = |Output { name, origin, first_axis }: &Output| {
            let leading = first_axis.as_ref().filter(|axis| axis.laps.is_one());
            match (origin, leading.and_then(|axis| axis.size.per_row())) {
                (Origin::Mixed(node), _) => Some(suspect(node)),
                (Origin::Numbers | Origin::Addresses, _) => {
                    Some(format!("output '{name}' numbers the rows of a batch"))
                }
                // Each run checks that this size is 1, which is a whole number.
                (Origin::Rows, Some(each)) if each.number().is_none_or(|each| each == 1) => {
                    self.assumptions.iter().find(|(size, _)| *size != each).map(|(_, node)| suspect(node))
                }
                _ => Some(format!("output '{name}' does not begin with the batch")),
            }
        };
        let mut fetched = self.outputs.iter().filter(|output| is_fetched(&output.name));
        self.unfit_input.clone().or_else(|| fetched.find_map(obstacle))
    }

    /// Why the model cannot be served with a batch axis, even one row at a time.
    pub fn batching_obstacle(&self) -> Option<String> {
        self.outputs.iter().find_map(|Output { name, first_axis, .. }| {
            let size = &first_axis.as_ref()?.size;
            let for_one_row = size.per_row().as_ref().unwrap_or(size).number();
            (size.is_count() || for_one_row.is_some_and(|size| size != 1))
                .then(|| format!("the first axis of output '{name}' is not the batch"))
        })
    }

    /// Why the names of its axes are not enough to serve it with a batch axis.
    pub fn stride_obstacle(&self) -> Option<String> {
        let node = self.suspect_gather.as_ref()?;
        Some(format!("{node} picks across the batch by a fixed number of rows an image"))
    }
}

/// Whether the node is a Gather at `Range * constant + something`, as in mmdeploy's DETR heads. The graph does not
/// show whether the constant is right.
fn has_fixed_stride(graph: &Graph, node: &Node) -> bool {
    let behind = |value| graph.behind(value, "Cast Expand Flatten Identity Reshape Unsqueeze");
    let is_stride = |factors: [Id; 2]| {
        factors.iter().any(|&factor| graph.made_by(behind(factor), "Range").is_some())
            && factors.iter().any(|&factor| graph.constant(behind(factor)).is_some())
    };
    let terms =
        node.input(1).filter(|_| node.is("Gather")).and_then(|own| graph.operands::<2>(behind(own), "Add"));
    terms.into_iter().flatten().filter_map(|term| graph.operands(behind(term), "Mul")).any(is_stride)
}
