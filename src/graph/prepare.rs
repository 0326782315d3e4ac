//! From a model file to the graph that ORT gets, for the backend and for every command.

use super::format::limits::check_nodes;
use super::passes::{Report, Stage, lower_opset, refuse_foreign_forms};
use super::{Graph, OnnxFile, Rows, facts, tensorrt, validate};
use crate::Result;

/// What will run the standard ops of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda,
    TensorRt,
}

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub target: Target,
    /// The target whose passes for speed apply. It differs from `target` only in a rehearsal.
    pub speed_for: Option<Target>,
    /// Whether a GPU's tensor cores take f32.
    pub has_tf32: bool,
    /// Leaves deformable convolutions to TensorRT.
    pub standard_deform_conv: bool,
    /// ORT's minor version.
    pub release: u32,
    /// Whether ORT has no kernel for a standard op, on so many four-axis inputs, at an opset.
    pub lacks_kernel: &'a dyn Fn(&str, usize, i64) -> bool,
}

impl Settings<'_> {
    /// The defaults, on an ORT that has every kernel.
    pub fn new(target: Target) -> Self {
        let (speed_for, release, lacks_kernel) = (Some(target), u32::MAX, &|_: &str, _, _| false);
        Self { target, speed_for, has_tf32: true, standard_deform_conv: false, release, lacks_kernel }
    }
}

pub struct Prepared {
    pub graph: Graph,
    pub rows: Rows,
    pub repairs: Report,
    pub speed: Report,
    /// Whether ORT must not read the file itself, even if the graph is unchanged.
    pub has_external_data: bool,
}

/// The first steps of [`prepare`], after which the graph is still one that any runtime may take.
pub fn open(mut file: OnnxFile) -> Result<(Graph, Report)> {
    file.read_external_data()?;
    validate(&mut file.model)?;
    let mut graph = Graph::read(file.model)?;
    refuse_foreign_forms(&graph)?;
    let repairs = Stage::Repair.run(&mut graph, &Settings::new(Target::Cpu));
    Ok((graph, repairs))
}

pub fn prepare(mut file: OnnxFile, settings: &Settings) -> Result<Prepared> {
    let has_external_data = file.read_external_data()?;
    file.ensure_memory_to_load(settings.speed_for.is_some())?;
    let (mut graph, repairs) = open(file)?;
    let rows = Rows::follow_and_mend(&mut graph);
    if settings.standard_deform_conv {
        tensorrt::use_standard_deform_conv(&mut graph)?;
    }
    Stage::Claim.run(&mut graph, settings);
    let speed = Stage::Speed.run(&mut graph, settings);
    Stage::StandIn.run(&mut graph, settings);
    lower_opset(&mut graph, settings);
    Stage::Guard.run(&mut graph, settings);
    let nodes = graph.all_nodes().count();
    check_nodes(nodes).map_err(|error| error.within("the model, with the nodes that guard it"))?;
    if settings.target == Target::TensorRt {
        facts::refresh(&mut graph);
        tensorrt::name_dimensions(&mut graph);
        tensorrt::name_nodes(&mut graph);
    }
    Ok(Prepared { graph, rows, repairs, speed, has_external_data })
}
