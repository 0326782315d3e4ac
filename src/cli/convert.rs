//! `rustops convert`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use rustops::graph::nodes::qualified;
use rustops::graph::{self, OnnxFile, to_standard};
use rustops::{Result, ensure};
use serde::Serialize;

use super::installation::RuntimeChoice;
use super::output::{Format, Report, counted, table, unwritable, write_file};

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

pub fn run(Arguments { model, out, format, runtime }: Arguments) -> Result<ExitCode> {
    let file = OnnxFile::read(&model)?;
    ensure!(
        out.canonicalize().ok() != file.path.canonicalize().ok(),
        "{} is the model itself",
        out.display()
    );
    let (mut graph, repairs) = graph::open(file)?;
    let repairs = repairs.rewrites.iter().map(|repair| repair.description).collect();
    let mut counts = to_standard(&mut graph, &|_| true)?;
    let file = OnnxFile::from(graph.write());
    for unknown in runtime.start()?.missing_ops(&file, &[])? {
        let reason = Some("rustops does not know it".to_owned());
        counts.insert((qualified(&unknown.domain, &unknown.name), reason), unknown.nodes);
    }
    ensure!(file.fits_protobuf(), "with its weights, the model is over ONNX's limit of 2 GB");
    write_file(&out, |written| written.write_all(&file.to_bytes()?).map_err(unwritable(&out)))?;

    let tallies = counts.into_iter().map(|((op, reason), nodes)| Tally { op, nodes, reason });
    let (converted, left) = tallies.partition(|tally| tally.reason.is_none());
    format.show(&Conversion { opset: graph.opset(), repairs, converted, left })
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
