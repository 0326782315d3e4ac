//! The standard form of each custom op that has one. Every form is valid from its opset on.

use std::collections::HashMap;

use crate::graph::Extent;
use crate::graph::onnx::Node;
use crate::ops::Attributes;
use crate::tensor::DType;
use crate::{Result, bail, ensure};

use super::builder::{Builder, op};

/// What the file says of each value's type and shape.
pub type Known = HashMap<String, (Option<DType>, Option<Vec<Extent>>)>;

/// A node whose attributes and number of inputs suit its op.
pub struct Site<'a> {
    pub node: &'a Node,
    pub attributes: Attributes<'a>,
    pub known: &'a Known,
    /// The converted model's.
    pub opset: i64,
}

impl Site<'_> {
    fn dims(&self, name: &str) -> Option<&[Extent]> {
        self.known.get(name)?.1.as_deref()
    }

    /// `""` for one that is absent, or that an old exporter wrote as an empty tensor.
    fn optional_input(&self, index: usize) -> &str {
        let is_empty = |name: &str| self.dims(name).is_some_and(|dims| dims.contains(&Extent::Fixed(0)));
        self.node.input.get(index).filter(|name| !is_empty(name)).map_or("", String::as_str)
    }

    fn inputs<const N: usize>(&self) -> [&str; N] {
        std::array::from_fn(|index| self.node.input[index].as_str())
    }
}

/// Writes the form, and returns the first opset that has all of it. An error says why the node has none.
pub fn write(name: &str, site: &Site, builder: &mut Builder) -> Result<i64> {
    let (last, opset) = match name {
        "MMCVModulatedDeformConv2d" => (deform_conv(site, true)?, 19),
        "MMCVDeformConv2d" => (deform_conv(site, false)?, 19),
        "grid_sampler" => grid_sample(site, builder)?,
        "MMCVRoiAlign" => (roi_align(site, builder)?, 16),
        "GatherTopk" => (gather_topk(site, builder), 14),
        "ScaledDotProductAttentionTRT" => (attention(site, builder), 15),
        "TRTBicubicInterpolate" => (bicubic(site, builder)?, 11),
        "TRTInstanceNormalization" => {
            (with_epsilon(site, op("InstanceNormalization", &site.inputs::<3>()))?, 6)
        }
        "LayerNorm" | "TRTLayerNormalizationv2" => (layer_norm(site, builder)?, 17),
        "NonMaxSuppression" => (nms(site, builder)?, 14),
        "Mark" => (op("Identity", &site.inputs::<1>()), 1),
        _ => bail!("it has no standard form"),
    };
    builder.finish(site.node, last);
    Ok(opset)
}

fn with_epsilon(site: &Site, node: Node) -> Result<Node> {
    Ok(node.with_float("epsilon", site.attributes.float("epsilon", Some(1e-5))?))
}

fn deform_conv(site: &Site, modulated: bool) -> Result<Node> {
    let node = if modulated {
        let [input, offset, mask, weight] = site.inputs();
        op("DeformConv", &[input, weight, offset, site.optional_input(4), mask])
    } else {
        let [input, offset, weight] = site.inputs();
        op("DeformConv", &[input, weight, offset])
    };
    let attributes = &site.attributes;
    // In each spelling, the height's value comes first and the width's last.
    let pair = |name, default| {
        attributes.ints(name).map(|values| values.map_or([default; 2], |all| [all[0], all[all.len() - 1]]))
    };
    let count = |names| attributes.int(attributes.spelling(names), Some(1));
    Ok(node
        .with_ints("strides", &pair("stride", 1)?)
        .with_ints("pads", &pair("padding", 0)?.repeat(2))
        .with_ints("dilations", &pair("dilation", 1)?)
        .with_int("group", count(&["groups", "group"])?)
        .with_int("offset_group", count(&["deform_groups", "deformable_groups", "deformable_group"])?))
}

fn grid_sample(site: &Site, builder: &mut Builder) -> Result<(Node, i64)> {
    /// A coordinate this far out has all of its taps beyond the edge, however small the image.
    const OUTSIDE: f32 = 8.0;
    let [input, grid] = site.inputs();
    let choice = |name| site.attributes.size(name, 0, Some(0));
    let modes =
        if site.opset < 20 { ["bilinear", "nearest", "bicubic"] } else { ["linear", "nearest", "cubic"] };
    let (mode, padding) =
        (modes[choice("interpolation_mode")?], ["zeros", "border", "reflection"][choice("padding_mode")?]);
    let mut grid = grid.to_owned();
    if padding != "reflection" {
        // A box with no area gives infinite coordinates, for which runtimes' GridSample reads the wrong pixels.
        let [low, high] = [-OUTSIDE, OUTSIDE].map(|bound| builder.scalar_like(bound, &grid));
        let (is_nan, clipped) =
            (builder.add(op("IsNaN", &[&grid])), builder.add(op("Clip", &[&grid, &low, &high])));
        grid = builder.add(op("Where", &[&is_nan, &low, &clipped]));
    }
    let node = op("GridSample", &[input, &grid]).with_text("mode", mode).with_text("padding_mode", padding);
    let mut ports = site.node.input.iter().chain(&site.node.output);
    let is_image = ports.any(|name| site.dims(name).is_some_and(|dims| dims.len() == 4));
    let align_corners = site.attributes.flag("align_corners", false)?;
    Ok((node.with_int("align_corners", align_corners.into()), if is_image { 16 } else { 20 }))
}

fn roi_align(site: &Site, builder: &mut Builder) -> Result<Node> {
    let ([input, rois], attributes) = (site.inputs(), &site.attributes);
    ensure!(
        attributes.text("mode", Some("avg"))? == "avg",
        "the standard op's \"max\" mode gives other values"
    );
    let (first, rest) = (builder.constant(&[], &[0i64]), builder.ints(&[1, 2, 3, 4]));
    let [images, boxes] =
        [first, rest].map(|columns| builder.add(op("Gather", &[rois, &columns]).with_int("axis", 1)));
    let images = builder.add(op("Cast", &[&images]).with_int("to", DType::I64 as i64));
    let boxes = builder.add(op("CastLike", &[&boxes, input]));
    let mode = if attributes.flag("aligned", true)? { "half_pixel" } else { "output_half_pixel" };
    Ok(op("RoiAlign", &[input, &boxes, &images])
        .with_text("coordinate_transformation_mode", mode)
        .with_int("output_height", attributes.int("output_height", Some(7))?)
        .with_int("output_width", attributes.int("output_width", Some(7))?)
        .with_int("sampling_ratio", attributes.int("sampling_ratio", Some(0))?.max(0))
        .with_float("spatial_scale", attributes.float("spatial_scale", Some(1.0))?))
}

/// GatherND must be told how many axes the images have, which files seldom say. So they are merged into one.
fn gather_topk(site: &Site, builder: &mut Builder) -> Node {
    let [data, indices] = site.inputs();
    let [zero, one, last, end] = [0, 1, -1, i64::MAX].map(|value| builder.ints(&[value]));
    let mut add = |node| builder.add(node);
    let [data_shape, index_shape] = [data, indices].map(|value| add(op("Shape", &[value])));
    let rank = add(op("Shape", &[&index_shape]));
    let row_axis = add(op("Sub", &[&rank, &one]));
    let [image, row] = [&row_axis, &rank].map(|start| add(op("Slice", &[&data_shape, start, &end])));

    let indices = add(op("Cast", &[indices]).with_int("to", DType::I64 as i64));
    let indices = add(op("Flatten", &[&indices]).with_int("axis", -1));
    let images = add(op("Shape", &[&indices]));
    let images = add(op("Slice", &[&images, &zero, &one]));
    let merged = add(op("Concat", &[&images, &image]).with_int("axis", 0));
    let data = add(op("Reshape", &[data, &merged]).with_int("allowzero", 1));
    let indices = add(op("Unsqueeze", &[&indices, &last]));
    let taken = add(op("GatherND", &[&data, &indices]).with_int("batch_dims", 1));
    let shape = add(op("Concat", &[&index_shape, &row]).with_int("axis", 0));
    op("Reshape", &[&taken, &shape]).with_int("allowzero", 1)
}

fn attention(site: &Site, builder: &mut Builder) -> Node {
    let [query, key, value] = site.inputs();
    let mut add = |node| builder.add(node);
    let depth = add(op("Shape", &[query]).with_int("start", -1));
    let depth = add(op("CastLike", &[&depth, query]));
    let root = add(op("Sqrt", &[&depth]));
    let query = add(op("Div", &[query, &root]));
    let key = add(op("Transpose", &[key]).with_ints("perm", &[0, 2, 1]));
    let mut scores = add(op("MatMul", &[&query, &key]));
    if !site.optional_input(3).is_empty() {
        let mask = add(op("CastLike", &[site.optional_input(3), &query]));
        scores = add(op("Add", &[&scores, &mask]));
    }
    let weights = add(op("Softmax", &[&scores]).with_int("axis", -1));
    if let Some(output) = site.node.output.get(1).filter(|name| !name.is_empty()) {
        builder.nodes.push(Node::of("", "Identity", &[&weights], &[output]));
    }
    op("MatMul", &[&weights, value])
}

fn bicubic(site: &Site, builder: &mut Builder) -> Result<Node> {
    // A scale that the exporter rounded down would lose a pixel. The kernel allows for it in the same way.
    let nudge = |scale: f32| if (scale * 1024.0).fract() == 0.0 { scale } else { scale * (1.0 + 1e-6) };
    let scales = site.attributes.floats("scale_factor")?.unwrap_or_default();
    let scales = builder.constant(&[4], &[1.0, 1.0, nudge(scales[0]), nudge(scales[1])]);
    let region = builder.constant::<f32>(&[0], &[]);
    let mode = if site.attributes.flag("align_corners", false)? { "align_corners" } else { "half_pixel" };
    let node = op("Resize", &[&site.node.input[0], &region, &scales]).with_text("mode", "cubic");
    Ok(node.with_text("coordinate_transformation_mode", mode))
}

fn layer_norm(site: &Site, builder: &mut Builder) -> Result<Node> {
    let ([input], attributes) = (site.inputs(), &site.attributes);
    let scale_rank = match site.optional_input(1) {
        "" => Some(1),
        scale => {
            site.dims(scale).map(|dims| dims.iter().skip_while(|&n| *n == Extent::Fixed(1)).count().max(1))
        }
    };
    let has_axis = attributes.ints("axis")?.is_some();
    ensure!(has_axis || scale_rank.is_some(), "the file gives neither its axis nor the shape of its scale");
    let axis = attributes.int("axis", scale_rank.map(|rank| -(rank as i64)))?;
    let shape = builder.add(op("Shape", &[input]).with_int("start", axis));
    let mut node = op("LayerNormalization", &[input]).with_int("axis", axis);
    for (index, names, default) in [(1, ["gamma", "weight"], 1.0), (2, ["beta", "bias"], 0.0)] {
        let (values, fit) =
            match (site.optional_input(index), attributes.floats(attributes.spelling(&names))?) {
                ("", None) => (builder.constant::<f32>(&[], &[default]), "Expand"),
                ("", Some(stored)) => (builder.constant(&[stored.len()], &stored), "Reshape"),
                (given, _) => (given.to_owned(), "Reshape"),
            };
        let values = builder.add(op("CastLike", &[&values, input]));
        node.input.push(builder.add(op(fit, &[&values, &shape])));
    }
    with_epsilon(site, node)
}

fn nms(site: &Site, builder: &mut Builder) -> Result<Node> {
    ensure!(site.attributes.int("offset", Some(0))? == 0, "the standard op has no offset of 1");
    let [boxes, scores] = site.inputs();
    let [boxes, scores] = [(boxes, &[0][..]), (scores, &[0, 1])].map(|(value, axes)| {
        let (floats, axes) =
            (builder.add(op("Cast", &[value]).with_int("to", DType::F32 as i64)), builder.ints(axes));
        builder.add(op("Unsqueeze", &[&floats, &axes]))
    });
    let (all, column) = (builder.ints(&[i32::MAX.into()]), builder.constant(&[], &[2i64]));
    let threshold = builder.constant(&[1], &[site.attributes.float("iou_threshold", None)?]);
    let rows = builder.add(op("NonMaxSuppression", &[&boxes, &scores, &all, &threshold]));
    let indices = builder.add(op("Gather", &[&rows, &column]).with_int("axis", 1));
    let declared = site.known.get(&site.node.output[0]).and_then(|(dtype, _)| *dtype);
    Ok(op("Cast", &[&indices]).with_int("to", declared.unwrap_or(DType::I64) as i64))
}
