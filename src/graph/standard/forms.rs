//! The standard form of each custom op that has one. Every form is valid from its opset on.

use crate::graph::{Extent, Id, Node, Patch};
use crate::ops::Declaration;
use crate::ops::parameters::{
    Bicubic, DeformConvParameters, GridSample, InstanceNorm, LayerNorm, Padding, PlainNms, RoiAlign,
};
use crate::tensor::{DType, HostTensor};
use crate::{Result, bail, ensure};

/// Finishes the patch, and returns the first opset that has all of it. An error says why the node has no form.
pub fn write(patch: &Patch, op: &Declaration) -> Result<i64> {
    let (node, required) = (patch.node, op.inputs.iter().filter(|port| !port.optional).count());
    ensure!(node.inputs.len() >= required && !node.outputs.is_empty(), "it lacks an input or an output");
    node.parse(op.build)?;
    let (last, opset) = match op.name {
        "MMCVModulatedDeformConv2d" => {
            (deform_conv(patch, node.parse(DeformConvParameters::parse)?, true), 19)
        }
        "MMCVDeformConv2d" => (deform_conv(patch, node.parse(DeformConvParameters::parse)?, false), 19),
        "grid_sampler" => grid_sample(patch, node.parse(GridSample::parse)?),
        "MMCVRoiAlign" => (roi_align(patch, node.parse(RoiAlign::parse)?)?, 16),
        "GatherTopk" => (gather_topk(patch), 14),
        "ScaledDotProductAttentionTRT" => (attention(patch), 15),
        "TRTBicubicInterpolate" => (bicubic(patch, node.parse(Bicubic::parse)?), 11),
        "TRTInstanceNormalization" => {
            let epsilon = node.parse(InstanceNorm::parse)?.epsilon;
            (Node::standard("InstanceNormalization", &node.inputs[..3]).with("epsilon", epsilon), 6)
        }
        "LayerNorm" | "TRTLayerNormalizationv2" => (layer_norm(patch, node.parse(LayerNorm::parse)?)?, 17),
        "NonMaxSuppression" => (nms(patch, node.parse(PlainNms::parse)?)?, 14),
        "Mark" => (Node::standard("Identity", &node.inputs[..1]), 1),
        _ => bail!("it has no standard form"),
    };
    patch.push(Node { name: node.name.clone(), outputs: vec![node.outputs[0]], ..last });
    Ok(opset)
}

fn inputs<const COUNT: usize>(patch: &Patch) -> [Id; COUNT] {
    std::array::from_fn(|at| patch.node.inputs[at])
}

fn dims(patch: &Patch, value: Id) -> Option<Vec<Extent>> {
    patch.extents(value).or_else(|| patch.declared(value).dims.clone())
}

/// `None` also for one that an old exporter wrote as an empty tensor.
fn optional_input(patch: &Patch, at: usize) -> Option<Id> {
    patch
        .node
        .input(at)
        .filter(|&input| !dims(patch, input).is_some_and(|dims| dims.contains(&Extent::Fixed(0))))
}

fn deform_conv(patch: &Patch, own: DeformConvParameters, modulated: bool) -> Node {
    let node = if modulated {
        let [input, offset, mask, weight] = inputs(patch);
        Node::standard(
            "DeformConv",
            &[input, weight, offset, optional_input(patch, 4).unwrap_or(Id::ABSENT), mask],
        )
    } else {
        let [input, offset, weight] = inputs(patch);
        Node::standard("DeformConv", &[input, weight, offset])
    };
    let pair = |sizes: [usize; 2]| sizes.map(|size| size as i64);
    node.with("strides", pair(own.stride))
        .with("pads", pair(own.padding).repeat(2))
        .with("dilations", pair(own.dilation))
        .with("group", own.groups as i64)
        .with("offset_group", own.deform_groups as i64)
}

fn grid_sample(patch: &Patch, own: GridSample) -> (Node, i64) {
    /// A coordinate this far out has all of its taps beyond the edge, however small the image.
    const OUTSIDE: f32 = 8.0;
    let [input, mut grid] = inputs(patch);
    let is_image = [input, grid, patch.node.outputs[0]].iter().any(|&own| patch.likely_rank(own) == Some(4));
    let modes =
        if patch.opset() < 20 { ["bilinear", "nearest", "bicubic"] } else { ["linear", "nearest", "cubic"] };
    let (mode, padding) =
        (modes[own.interpolation as usize], ["zeros", "border", "reflection"][own.padding as usize]);
    if own.padding != Padding::Reflection {
        // A box with no area gives infinite coordinates, for which runtimes' GridSample reads the wrong pixels.
        let [low, high] = [-OUTSIDE, OUTSIDE].map(|bound| patch.op("CastLike", &[patch.scalar(bound), grid]));
        grid = patch.op("Where", &[patch.op("IsNaN", &[grid]), low, patch.op("Clip", &[grid, low, high])]);
    }
    let node = Node::standard("GridSample", &[input, grid]).with("mode", mode).with("padding_mode", padding);
    (node.with("align_corners", own.align_corners), if is_image { 16 } else { 20 })
}

fn roi_align(patch: &Patch, own: RoiAlign) -> Result<Node> {
    let [input, rois] = inputs(patch);
    ensure!(!own.takes_max, "the standard op's \"max\" mode gives other values");
    let columns = |which| patch.add(Node::standard("Gather", &[rois, which]).with("axis", 1));
    let images = patch.cast(columns(patch.scalar(0i64)), DType::I64);
    let boxes = patch.op("CastLike", &[columns(patch.list(&[1, 2, 3, 4])), input]);
    let mode = if own.aligned { "half_pixel" } else { "output_half_pixel" };
    Ok(Node::standard("RoiAlign", &[input, boxes, images])
        .with("coordinate_transformation_mode", mode)
        .with("output_height", own.bins[0] as i64)
        .with("output_width", own.bins[1] as i64)
        .with("sampling_ratio", own.sampling_ratio as i64)
        .with("spatial_scale", own.scales[0]))
}

/// GatherND must be told how many axes the images have, which files seldom say. So they are merged into one.
fn gather_topk(patch: &Patch) -> Node {
    let [data, indices] = inputs(patch);
    let [zero, one, last, end] = [0, 1, -1, i64::MAX].map(|value| patch.list(&[value]));
    let [data_shape, index_shape] = [data, indices].map(|value| patch.op("Shape", &[value]));
    let rank = patch.op("Shape", &[index_shape]);
    let [image, row] =
        [patch.op("Sub", &[rank, one]), rank].map(|start| patch.op("Slice", &[data_shape, start, end]));
    let reshaped = |value, sizes: [Id; 2]| {
        Node::standard("Reshape", &[value, patch.add(Node::standard("Concat", &sizes).with("axis", 0))])
            .with("allowzero", 1)
    };

    let indices = patch.add(Node::standard("Flatten", &[patch.cast(indices, DType::I64)]).with("axis", -1));
    let images = patch.op("Slice", &[patch.op("Shape", &[indices]), zero, one]);
    let operands = [patch.add(reshaped(data, [images, image])), patch.op("Unsqueeze", &[indices, last])];
    reshaped(patch.add(Node::standard("GatherND", &operands).with("batch_dims", 1)), [index_shape, row])
}

fn attention(patch: &Patch) -> Node {
    let [query, key, value] = inputs(patch);
    let depth =
        patch.op("CastLike", &[patch.add(Node::standard("Shape", &[query]).with("start", -1)), query]);
    let query = patch.op("Div", &[query, patch.op("Sqrt", &[depth])]);
    let mut scores =
        patch.op("MatMul", &[query, patch.add(Node::standard("Transpose", &[key]).with("perm", [0, 2, 1]))]);
    if let Some(mask) = optional_input(patch, 3) {
        scores = patch.op("Add", &[scores, patch.op("CastLike", &[mask, query])]);
    }
    let weights = patch.node.writes().nth(1).unwrap_or_else(|| patch.output_for("Softmax"));
    patch.push(Node { outputs: vec![weights], ..Node::standard("Softmax", &[scores]).with("axis", -1) });
    Node::standard("MatMul", &[weights, value])
}

fn bicubic(patch: &Patch, own: Bicubic) -> Node {
    // A scale that the exporter rounded down would lose a pixel. The kernel allows for it in the same way.
    let nudge = |scale: f32| if (scale * 1024.0).fract() == 0.0 { scale } else { scale * (1.0 + 1e-6) };
    let scales = patch.tensor(&HostTensor::new(&[4], &[1.0, 1.0, nudge(own.scale[0]), nudge(own.scale[1])]));
    let region = patch.tensor(&HostTensor::new::<f32>(&[0], &[]));
    let mode = if own.align_corners { "align_corners" } else { "half_pixel" };
    let node = Node::standard("Resize", &[patch.node.inputs[0], region, scales]).with("mode", "cubic");
    node.with("coordinate_transformation_mode", mode)
}

fn layer_norm(patch: &Patch, own: LayerNorm) -> Result<Node> {
    let [input] = inputs(patch);
    let scale_rank = optional_input(patch, 1).map_or(Some(1), |scale| {
        Some(dims(patch, scale)?.iter().skip_while(|&size| *size == Extent::Fixed(1)).count().max(1))
    });
    let Some(axis) = own.axis.or(scale_rank.map(|rank| -(rank as i64))) else {
        bail!("the file gives neither its axis nor the shape of its scale")
    };
    let shape = patch.add(Node::standard("Shape", &[input]).with("start", axis));
    let mut node = Node::standard("LayerNormalization", &[input]).with("axis", axis);
    for (at, (stored, default)) in (1..).zip(own.stored.into_iter().zip([1f32, 0.0])) {
        let (values, fit) = match (optional_input(patch, at), stored) {
            (None, None) => (patch.scalar(default), "Expand"),
            (None, Some(stored)) => (patch.tensor(&HostTensor::new(&[stored.len()], &stored)), "Reshape"),
            (Some(given), _) => (given, "Reshape"),
        };
        node.inputs.push(patch.op(fit, &[patch.op("CastLike", &[values, input]), shape]));
    }
    Ok(node.with("epsilon", own.epsilon))
}

fn nms(patch: &Patch, own: PlainNms) -> Result<Node> {
    ensure!(own.offset == 0, "the standard op has no offset of 1");
    let [boxes, scores] = inputs(patch);
    let [boxes, scores] = [(boxes, &[0][..]), (scores, &[0, 1])]
        .map(|(value, axes)| patch.op("Unsqueeze", &[patch.cast(value, DType::F32), patch.list(axes)]));
    let threshold = patch.tensor(&HostTensor::new(&[1], &[own.iou_threshold]));
    let rows = patch.op("NonMaxSuppression", &[boxes, scores, patch.list(&[i32::MAX.into()]), threshold]);
    let indices = patch.add(Node::standard("Gather", &[rows, patch.scalar(2i64)]).with("axis", 1));
    Ok(Node::standard("Cast", &[indices])
        .with("to", patch[patch.node.outputs[0]].dtype.unwrap_or(DType::I64) as i64))
}
