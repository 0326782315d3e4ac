//! The findings of a comparison.

use std::collections::BTreeMap;

use serde::Serialize;

use super::difference::Difference;
use crate::cli::output::{Report, counted, one_line, table};

#[derive(Default, Serialize)]
pub struct Comparison {
    pub model: String,
    pub device: String,
    pub against: String,
    pub isolated: bool,
    pub first_divergence: Option<String>,
    pub divergent_nodes: Vec<String>,
    /// For each op, the nodes that a run of the whole model fuses into others or removes.
    pub fusions_off: BTreeMap<String, usize>,
    /// Tensors that the reference lacks.
    pub unmatched: usize,
    pub layers: Vec<LayerRow>,
    /// From a run of the whole model.
    pub outputs: Vec<OutputRow>,
}

#[derive(Serialize)]
pub struct LayerRow {
    pub node: String,
    pub op: String,
    pub tensor: String,
    #[serde(flatten)]
    pub difference: Difference,
}

#[derive(Serialize)]
pub struct OutputRow {
    pub tensor: String,
    #[serde(flatten)]
    pub difference: Difference,
}

pub const LAYERS: &str = "Layers";
pub const OUTPUTS: &str = "Outputs of the whole model";
pub const LAYER_COLUMNS: [&str; 6] = ["max error", "relative", "result", "op", "node", "tensor"];
pub const OUTPUT_COLUMNS: [&str; 4] = ["max error", "relative", "result", "tensor"];

fn number(error: Option<f64>) -> String {
    match error {
        None => "-".to_owned(),
        Some(0.0) => "0".to_owned(),
        Some(error) => format!("{error:.2e}"),
    }
}

impl LayerRow {
    pub fn cells(&self) -> [String; 6] {
        let Self { node, op, tensor, difference } = self;
        let [largest, relative] = [difference.max_error, difference.relative_error].map(number);
        [largest, relative, difference.verdict(), op.clone(), node.clone(), tensor.clone()]
    }
}

impl OutputRow {
    pub fn cells(&self) -> [String; 4] {
        let [largest, relative] = [self.difference.max_error, self.difference.relative_error].map(number);
        [largest, relative, self.difference.verdict(), self.tensor.clone()]
    }
}

impl Comparison {
    pub fn add_layers(&mut self, layers: Vec<LayerRow>) {
        self.divergent_nodes =
            layers.iter().filter(|row| row.difference.diverges).map(|row| row.node.clone()).collect();
        self.divergent_nodes.dedup();
        self.first_divergence = self.divergent_nodes.first().cloned();
        self.layers = layers;
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.fusions_off.is_empty() {
            let ops: Vec<_> = self.fusions_off.iter().map(|(op, count)| format!("{count} {op}")).collect();
            notes.push(format!(
                "Exposing the layers turned fusions off. The whole model runs with these fused or folded away: {}.",
                ops.join(", ")
            ));
        }
        if self.layers.iter().any(|row| row.difference.is_near_tie) {
            notes.push(
                "After a near tie, the layers go on from the reference's choice. The outputs agree."
                    .to_owned(),
            );
        }
        if self.unmatched > 0 {
            notes.push(format!("The reference lacks {} of the model.", counted(self.unmatched, "tensor")));
        }
        if !self.isolated && self.divergent_nodes.len() > 1 {
            notes.push(
                "Later nodes inherit earlier errors. With --isolate, each shows only its own.".to_owned(),
            );
        }
        notes
    }

    pub fn conclusion(&self) -> String {
        match self.layers.iter().find(|row| row.difference.diverges) {
            Some(LayerRow { node, op, difference, .. }) => format!(
                "First divergence: {node} ({op}): {}. In all, {} diverged.",
                difference.verdict(),
                counted(self.divergent_nodes.len(), "node")
            ),
            None if self.found_problem() && self.isolated => {
                "Each layer agrees alone, but the outputs diverge: errors add up, or a fusion causes them."
                    .to_owned()
            }
            None if self.found_problem() => {
                "The layers agree, but the outputs diverge once fusions are on.".to_owned()
            }
            None => format!("No divergence in {}.", counted(self.layers.len(), "tensor")),
        }
    }
}

impl Report for Comparison {
    fn print(&self) {
        table(
            LAYERS,
            [LAYER_COLUMNS.map(String::from)].into_iter().chain(self.layers.iter().map(LayerRow::cells)),
        );
        let heading = (!self.outputs.is_empty()).then(|| OUTPUT_COLUMNS.map(String::from));
        table(OUTPUTS, heading.into_iter().chain(self.outputs.iter().map(OutputRow::cells)));
        for line in self.notes().into_iter().chain([self.conclusion()]) {
            println!("{}", one_line(line));
        }
    }

    fn found_problem(&self) -> bool {
        self.first_divergence.is_some() || self.outputs.iter().any(|row| row.difference.diverges)
    }
}
