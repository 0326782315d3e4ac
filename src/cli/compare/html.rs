//! A comparison as one HTML file, with no script and nothing to fetch.

use super::report::{Comparison, LAYER_COLUMNS, LAYERS, LayerRow, OUTPUT_COLUMNS, OUTPUTS};
use crate::cli::output::Report;

/// The plot's area, inside a picture of 1000 by 330.
const LEFT: f64 = 70.0;
const WIDTH: f64 = 910.0;
const TOP: f64 = 30.0;
const HEIGHT: f64 = 250.0;
/// The powers of ten below 1 that the plot spans. Exact agreement has a line of its own under them.
const DECADES: i32 = 8;
const DEPTH_TICKS: usize = 10;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn class(diverges: bool) -> &'static str {
    if diverges { "bad" } else { "good" }
}

pub fn page(comparison: &Comparison) -> String {
    let [model, device, against] =
        [&comparison.model, &comparison.device, &comparison.against].map(|t| escape(t));
    let mode = if comparison.isolated { ", each node on the reference's inputs" } else { "" };
    let (style, verdict) = (include_str!("report.css"), class(comparison.found_problem()));
    let first = comparison.layers.iter().position(|row| row.difference.diverges);
    let link =
        first.map(|depth| format!(r##" <a href="#layer{depth}">Go to its row</a>"##)).unwrap_or_default();
    let conclusion = escape(&comparison.conclusion());
    let notes: String = comparison.notes().iter().map(|note| format!("<p>{}</p>\n", escape(note))).collect();
    let plot = plot(&comparison.layers, first);
    let outputs = comparison.outputs.iter().map(|row| (row.difference.diverges, row.cells()));
    let outputs = table(OUTPUTS, "output", OUTPUT_COLUMNS, outputs);
    let layers = comparison.layers.iter().map(|row| (row.difference.diverges, row.cells()));
    let layers = table(LAYERS, "layer", LAYER_COLUMNS, layers);
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{model} against {against}</title>
<style>{style}</style>
<h1>Layer comparison</h1>
<p><code>{model}</code> on {device}, against <code>{against}</code>{mode}</p>
<p class="verdict {verdict}">{conclusion}{link}</p>
{notes}<h2>Relative error by depth</h2>
{plot}
<label><input type="checkbox"> Show only the rows that diverge</label>
{outputs}{layers}</html>
"#
    )
}

fn table<const N: usize>(
    title: &str,
    id: &str,
    columns: [&str; N],
    rows: impl Iterator<Item = (bool, [String; N])>,
) -> String {
    let row = |(index, (diverges, cells)): (usize, (bool, [String; N]))| {
        let cells = cells.map(|cell| format!("<td>{}</td>", escape(&cell))).concat();
        format!("<tr id=\"{id}{index}\" class=\"{}\"><td>{index}</td>{cells}</tr>\n", class(diverges))
    };
    let (heading, rows) =
        (columns.map(|name| format!("<th>{name}</th>")).concat(), rows.enumerate().map(row));
    match rows.collect::<String>() {
        rows if rows.is_empty() => rows,
        rows => format!("<h2>{title}</h2>\n<table>\n<tr><th>#</th>{heading}</tr>\n{rows}</table>\n"),
    }
}

fn plot(layers: &[LayerRow], first: Option<usize>) -> String {
    let x = |depth: usize| LEFT + WIDTH * (depth as f64 + 0.5) / layers.len() as f64;
    let y = |decades_down: f64| TOP + HEIGHT * decades_down / f64::from(DECADES + 1);
    let mut parts = Vec::new();
    for decade in 0..=DECADES + 1 {
        let label = match decade {
            0 => "1".to_owned(),
            1..=DECADES => format!("1e-{decade}"),
            _ => "exact".to_owned(),
        };
        let (y, label_x) = (y(decade.into()), LEFT - 8.0);
        parts.push(format!(
            r#"<path d="M{LEFT} {y:.1}h{WIDTH}"/><text class="end" x="{label_x}" y="{y:.1}">{label}</text>"#
        ));
    }
    for depth in (0..layers.len()).step_by(layers.len().div_ceil(DEPTH_TICKS).max(1)) {
        parts.push(format!(r#"<text x="{:.1}" y="{}">{depth}</text>"#, x(depth), TOP + HEIGHT + 18.0));
    }
    parts.push(format!(r#"<text x="{}" y="{}">layer</text>"#, LEFT + WIDTH / 2.0, TOP + HEIGHT + 38.0));
    if let Some(x) = first.map(x) {
        let (label_x, label_y) = (x.clamp(LEFT, LEFT + WIDTH - 40.0), TOP - 16.0);
        parts.push(format!(r#"<path class="bad" d="M{x:.1} {TOP}v{HEIGHT}"/>"#));
        parts.push(format!(r#"<text class="bad" x="{label_x:.1}" y="{label_y}">first divergence</text>"#));
    }
    for (depth, LayerRow { node, op, difference, .. }) in layers.iter().enumerate() {
        let decades_down = match difference.relative_error.filter(|_| difference.non_finite == 0) {
            None => 0.0,
            Some(0.0) => (DECADES + 1).into(),
            Some(error) => (-error.log10()).clamp(0.0, DECADES.into()),
        };
        let (x, y, class) = (x(depth), y(decades_down), class(difference.diverges));
        let title = escape(&format!("{node} ({op}): {}", difference.verdict()));
        parts.push(format!(
            r##"<a href="#layer{depth}"><circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="3"><title>{title}</title></circle></a>"##
        ));
    }
    format!(
        "<svg viewBox=\"0 0 1000 330\" aria-label=\"Relative error by depth\">\n{}\n</svg>",
        parts.join("\n")
    )
}
