//! `rustops compare`.

mod difference;
mod html;
mod reference;
mod report;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use difference::{Difference, Tolerance, is_half};
use reference::{Against, Reference};
use report::{Comparison, LayerRow, OutputRow};
use rustops::graph::{OnnxFile, Signature};
use rustops::tensor::HostTensor;
use rustops::{Result, ensure};

use super::engine::EngineChoice;
use super::inputs::InputChoice;
use super::layers::Layers;
use super::output::{Format, one_line, progress, unwritable, write_file};
use super::profile::{self, Profile};
use super::tensors;

/// Compares a model with a reference layer by layer, and names the first node that diverges.
///
/// Tensors are matched by name. The outputs are also compared after a run of the whole model, with its fusions.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, or a folder that holds model.onnx
    model: PathBuf,
    /// The reference: a device (cpu, cuda, tensorrt), another .onnx file, or saved tensors (.npz, .npy,
    /// Polygraphy's .json, a test-data folder)
    #[arg(long, value_name = "OTHER")]
    against: PathBuf,
    /// Feed each node the reference's inputs, so that an error shows only where it arises
    #[arg(long)]
    isolate: bool,
    /// Stop at the first node that diverges
    #[arg(long)]
    fail_fast: bool,
    #[command(flatten)]
    tolerance: Tolerance,
    /// Also write a self-contained report, with a plot of error by depth
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    inputs: InputChoice,
    #[command(flatten)]
    engine: EngineChoice,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let comparison = match &arguments.html {
        None => compare(&arguments)?,
        Some(path) => write_file(path, |file| {
            let comparison = compare(&arguments)?;
            file.write_all(html::page(&comparison).as_bytes()).map_err(unwritable(path))?;
            Ok(comparison)
        })?,
    };
    arguments.format.show(&comparison)
}

fn compare(arguments: &Arguments) -> Result<Comparison> {
    let file = OnnxFile::read(&arguments.model)?;
    let (signature, shown) = (Signature::of(&file.model), arguments.against.display());
    let engine = arguments.engine.start(arguments.engine.device)?;
    let against = Against::open(&arguments.against, &file, &arguments.engine)?;
    let mut given = arguments.inputs.read(&signature)?;
    against.lend_inputs(&signature, &mut given)?;
    let inputs = arguments.inputs.complete(&signature, given)?;
    let mut tolerance = arguments.tolerance;
    tolerance.after_half =
        engine.computes_in_half || matches!(&against, Against::Model(other) if other.0.computes_in_half);

    let (outputs, profile) = profile::measure(&engine, file.clone(), &inputs, [0, 1])?;
    let mut comparison = Comparison {
        model: file.path.display().to_string(),
        device: arguments.engine.device.to_string(),
        against: shown.to_string(),
        isolated: arguments.isolate,
        ..Comparison::default()
    };
    let mut layers = Layers::new(&engine, file, inputs.clone())?;
    comparison.fusions_off = fused_away(&layers, &profile);
    let names = layers.tensor_names();
    let (mut reference, expected) =
        against.start(&signature, &inputs, &names).map_err(|e| e.within(&shown))?;
    comparison.unmatched = names.iter().filter(|name| !reference.has(name)).count();
    ensure!(comparison.unmatched < names.len(), "{shown} has no tensor with the name of one of the model's");

    let output_rows = |tolerance: Tolerance| {
        let row = |(tensor, own): &(String, Rc<HostTensor>)| {
            let difference = Difference::between(own, expected.get(tensor)?, tolerance);
            Some(OutputRow { tensor: tensor.clone(), difference })
        };
        outputs.iter().filter_map(row).collect::<Vec<_>>()
    };
    let outputs_agree = |tolerance| {
        let rows = output_rows(tolerance);
        rows.len() == outputs.len() && rows.iter().all(|row| !row.difference.diverges)
    };
    comparison.add_layers(walk(&mut layers, &mut reference, arguments, &mut tolerance, &outputs_agree)?);
    comparison.outputs = output_rows(tolerance);
    Ok(comparison)
}

/// Whether the least change of an input can change the op's output altogether.
fn decides(op: &str) -> bool {
    const OPS: &str = "ArgMax ArgMin Cast Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Hardmax Less \
        LessOrEqual MaxPool NonZero QuantizeLinear Round Sign TopK Unique";
    OPS.split_whitespace().any(|own| own == op) || op.contains("NMS") || op.contains("NonMaxSuppression")
}

fn walk(
    layers: &mut Layers,
    reference: &mut Reference,
    arguments: &Arguments,
    tolerance: &mut Tolerance,
    outputs_agree: &dyn Fn(Tolerance) -> bool,
) -> Result<Vec<LayerRow>> {
    let bar = progress(layers.nodes().len(), "Comparing layers");
    let (mut rows, mut has_diverged) = (Vec::new(), false);
    while !(has_diverged && arguments.fail_fast) {
        let layer = match layers.advance() {
            Ok(Some(layer)) => layer,
            Ok(None) => break,
            // It may be a consequence, and the divergence is what the user came for.
            Err(error) if has_diverged => {
                bar.suspend(|| eprintln!("note: stopped at {}", one_line(error)));
                break;
            }
            Err(error) => return Err(error),
        };
        for (tensor, own) in layer.outputs {
            tolerance.after_half |= is_half(&own);
            let Some(expected) = reference.take(&tensor)? else { continue };
            tolerance.after_half |= is_half(&expected);
            let mut difference = Difference::between(&own, &expected, *tolerance);
            // All that it read agrees, and so does all that comes of it. Later layers follow the reference's choice.
            if difference.diverges && !has_diverged && decides(&layer.op) && outputs_agree(*tolerance) {
                (difference.diverges, difference.is_near_tie) = (false, true);
            }
            has_diverged |= difference.diverges;
            if arguments.isolate || difference.is_near_tie {
                layers.replace(&tensor, tensors::cast(&expected, own.dtype()));
            }
            rows.push(LayerRow { node: layer.node.clone(), op: layer.op.clone(), tensor, difference });
        }
        bar.inc(1);
    }
    Ok(rows)
}

/// For each op, how many of its layers had no kernel of their own when the whole model ran.
fn fused_away(layers: &Layers, whole: &Profile) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    for node in layers.nodes() {
        let op = node.declaration().map_or(&*node.op, |op| op.name);
        // Rewriting renames each kind of convolution, so they are counted together.
        *counts.entry(if op.contains("Conv") { "Conv" } else { op }.to_owned()).or_default() += 1;
    }
    for kernel in &whole.by_op {
        // A kernel such as FusedGemm stands for the op that it is named after.
        let op = counts.keys().filter(|&op| kernel.op.contains(op)).max_by_key(|op| op.len()).cloned();
        if let Some(count) = op.and_then(|op| counts.get_mut(&op)) {
            *count = count.saturating_sub(kernel.calls);
        }
    }
    counts.retain(|_, count| *count > 0);
    counts
}
