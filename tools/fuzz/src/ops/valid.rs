//! A case that the op accepts, for every op.

use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use super::draw::Draw;

/// The sizes that the caller decides.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub images: usize,
    /// Boxes, RoIs, queries or points, for an op that has them.
    pub items: usize,
}

pub fn valid_case(op: &str, load: Load, draw: &mut Draw) -> Case {
    let build = match op {
        "SeparableConv" => separable,
        "ChannelsLastConv" => conv_with_channels_last,
        _ if op.contains("ChannelsLast") || matches!(op, "CombineMaps" | "MoveChannels") => gpu_layer,
        "Linear" | "MultiHeadAttention" => transformer_layer,
        _ if op.contains("DeformConv") => deform_conv,
        "ResizedArgMax" | "ResizePlanes" | "ResizedMask" => tail,
        "DCNv2_TRT" | "Plugin" => deform_conv,
        "MMCVMaskedConv2d" | "MMCVPSAMask" | "MMCVBorderAlign" | "RotateTRT" | "InverseTRT" => on_one_map,
        "PPScatterPlugin" | "ScatterBEV" => pillars,
        "PyramidROIAlign_TRT" => pyramid_plugin,
        "MultiScaleDeformableAttnTRT" => deform_attention,
        "LstmSteps" => lstm,
        "TRTDCNv3" => dcnv3,
        "grid_sampler" | "GridSampler2DTRT" | "ATen" => grid_sample,
        _ if op.to_lowercase().contains("roi") => roi_align,
        _ if op.contains("DeformableAtt") => deform_attention,
        "TRTBicubicInterpolate" | "MMCVCARAFE" | "MMCVRotatedFeatureAlign" => resample,
        "bev_pool_v2" => bev_pool,
        _ if op.contains("NMS") || op.contains("NonMax") => nms,
        _ if op.contains("Norm") => normalize,
        "ScaledDotProductAttentionTRT" => attention,
        "GatherTopk" | "GridPriorsTRT" => indexing,
        "Mark" | "cummax" | "cummin" | "MMCVCornerPool" => scan,
        _ => panic!("there is no case for {op}"),
    };
    build(op, load, draw)
}

fn with_sizes(case: Case, sizes: &[(&'static str, usize)]) -> Case {
    sizes.iter().fold(case, |case, &(name, size)| case.int(name, size as i64))
}

fn with_flags(case: Case, names: &[&'static str], draw: &mut Draw) -> Case {
    names.iter().fold(case, |case, name| case.int(name, draw.flag()))
}

fn text(text: &str) -> Attribute {
    Attribute::Text(text.into())
}

/// How a kernel slides along one axis.
#[derive(Clone, Copy)]
struct Slide {
    input: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Slide {
    fn new(draw: &mut Draw) -> Self {
        let (kernel, input) = (draw.pick(&[3, 1, 2, 3, 5]), draw.side(24));
        // The last kind reaches as far as the attributes allow.
        let far = i32::MAX as usize / kernel;
        let (stride, dilation) =
            draw.pick(&[(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (3, 2), (far, 1), (far, far)]);
        Self {
            input,
            kernel,
            stride,
            padding: (dilation * (kernel - 1)).div_ceil(2) + draw.size(0..=1),
            dilation,
        }
    }

    fn output(self) -> usize {
        (self.input + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) / self.stride + 1
    }
}

fn with_slides(case: Case, names: [&'static str; 3], slides: [Slide; 2], draw: &mut Draw) -> Case {
    let case = case.ints(names[0], &slides.map(|slide| slide.stride as i64));
    let case = case.ints(names[1], &slides.map(|slide| slide.dilation as i64));
    let pads = slides.map(|slide| slide.padding as i64).repeat(if names[2] == "pads" { 2 } else { 1 });
    let (slope, low, high) =
        draw.pick(&[(1.0, f32::MIN, f32::INFINITY), (1.0, 0.0, f32::INFINITY), (0.1, -0.5, 0.5)]);
    case.ints(names[2], &pads).float("slope", slope).float("low", low).float("high", high)
}

fn conv_with_channels_last(_: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let (slides @ [down, across], groups) = ([Slide::new(draw), Slide::new(draw)], draw.size(1..=2));
    let (mut channels, mut outputs) = (draw.side(9), groups * draw.side(9));
    // Wide enough for Winograd, and narrow enough for the depthwise kernel.
    let groups = if draw.one_in(5) { 20 } else { groups };
    if groups == 20 {
        (channels, outputs) = (1, groups);
    } else if draw.one_in(4) {
        (channels, outputs) = (17, groups * 19);
    }
    let case = with_slides(
        Case::default().int("group", groups as i64),
        ["strides", "dilations", "padding"],
        slides,
        draw,
    )
    .ints("pads", &slides.map(|slide| slide.padding as i64))
    .input(draw.floats(&[images, down.input, across.input, groups * channels], 1.0))
    .input(draw.floats(&[outputs, down.kernel, across.kernel, channels], 1.0))
    .input(draw.floats(&[outputs], 1.0));
    let [h, w, c] =
        [down.output(), across.output(), outputs].map(|size| if draw.one_in(6) { 1 } else { size });
    if draw.one_in(2) { case.input(draw.floats(&[images, h, w, c], 1.0)) } else { case }
}

fn separable(_: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let (slides @ [down, across], channels, wide) =
        ([Slide::new(draw), Slide::new(draw)], draw.side(9), draw.side(40));
    let case = with_sizes(Case::default(), &[("layers", 2), ("group", wide)]);
    let case = with_slides(case, ["strides", "dilations", "pads"], slides, draw);
    let shapes: [&[usize]; 5] = [
        &[images, down.input, across.input, channels],
        &[wide, down.kernel, across.kernel, 1],
        &[wide],
        &[wide, 1, 1, channels],
        &[wide],
    ];
    shapes.iter().fold(case, |case, shape| case.input(draw.floats(shape, 1.0)))
}

fn gpu_layer(op: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let shape @ [_, height, width, channels] = [images, draw.side(9), draw.side(9), 4 * draw.side(5)];
    let case = Case::default().input(draw.floats(&shape, 1.0));
    match op {
        "CombineMaps" => {
            with_flags(case, &["multiplies"], draw).input(draw.floats(&[1, 1, width, channels], 1.0))
        }
        "ChannelsLastShuffle" => with_sizes(case, &[("groups", draw.pick(&[1, 2, 4]))]),
        "PadChannelsLast" => with_sizes(case, &[("channels", height), ("padded", 16)]),
        "ChannelsLastConcat" => case.input(draw.floats(&[images, height, width, width], 1.0)),
        "ChannelsLastPool" => {
            let case = with_flags(case, &["averages", "count_include_pad"], draw);
            case.ints("kernel_shape", &[3, 2]).ints("pads", &[1; 4]).ints("strides", &[2, 1])
        }
        "ChannelsLastResize" => {
            let sizes = [images, channels, draw.side(20), draw.side(20)].map(|size| size as i64);
            case.attribute("mode", text("linear")).input(HostTensor::new(&[4], &sizes))
        }
        "ChannelsLastResizedSum" => {
            let addend = [images, 2 * height, draw.pick(&[3 * width, 1]), channels];
            let case = case.attribute("scales", Attribute::Floats(vec![2.0, 3.0]));
            case.attribute("mode", text("linear")).input(draw.floats(&addend, 1.0))
        }
        _ => case,
    }
}

fn tail(_: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let case = with_flags(Case::default(), &["softmax", "select_last_index", "keepdims", "inclusive"], draw);
    let shape @ [_, channels, ..] = [images, draw.side(9), draw.side(9), draw.side(20)];
    let sizes = [images, channels, draw.side(20), draw.side(40)].map(|size| size as i64);
    let case = case.text("mode", "linear").float("threshold", 0.25);
    case.input(draw.floats(&shape, 1.0)).input(HostTensor::new(&[4], &sizes))
}

fn transformer_layer(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let (heads, keys, outputs) = (draw.size(1..=3), draw.side(40), draw.side(40));
    let channels = heads * draw.side(20);
    let tokens = [images, items, channels];
    let (case, shapes): (_, &[&[usize]]) = match op {
        "Linear" => (
            Case::default().attribute("precision", text(draw.pick(&["exact", "fast"]))),
            &[&tokens, &[outputs, channels], &[outputs], &[draw.pick(&[images, 1]), items, outputs]],
        ),
        _ => (
            Case::default().int("heads", heads as i64),
            &[&tokens, &[images, keys, channels], &[images, keys, channels], &[heads, items, keys]],
        ),
    };
    shapes.iter().fold(case, |case, shape| case.input(draw.floats(shape, 1.0)))
}

fn lstm(_: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let ((direction, count), hidden) = (draw.pick(&[("reverse", 1), ("bidirectional", 2)]), draw.side(20));
    Case::default()
        .text("direction", direction)
        .input(draw.floats(&[items, images, count * 4 * hidden], 1.0))
        .input(draw.floats(&[count, 4 * hidden, hidden], 1.0))
        .input(draw.one_in(2).then(|| draw.floats(&[count, images, hidden], 1.0)))
}

fn deform_conv(op: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let slides @ [down, across] = [Slide::new(draw), Slide::new(draw)];
    let (groups, deform_groups) = draw.pick(&[(1, 1), (1, 2), (2, 1), (2, 3), (9, 1)]);
    let (group_channels, outputs) = (deform_groups * draw.side(20 / groups), groups * draw.side(14 / groups));
    let form = match op {
        "FusedDeformConv" => draw.pick(&["given", "logits", "none"]),
        "DCNv2_TRT" => draw.pick(&["logits", "given"]),
        "Plugin" => "logits",
        _ => "given",
    };
    let points = deform_groups * down.kernel * across.kernel;
    let planes = |count| [images, count * points, down.output(), across.output()];
    let case = with_sizes(Case::default(), &[("groups", groups), ("deform_groups", deform_groups)]);
    let case = with_slides(case, ["stride", "dilation", "padding"], slides, draw)
        .attribute("mask", text(form))
        .input(draw.floats(&[images, groups * group_channels, down.input, across.input], 1.0))
        .input(draw.floats(&planes(if form == "logits" { 3 } else { 2 }), 3.0));
    let weight = draw.floats(&[outputs, group_channels, down.kernel, across.kernel], 1.0);
    if op == "MMCVDeformConv2d" {
        return case.input(weight);
    }
    let is_joined = form == "logits" && op != "FusedDeformConv";
    let case = if is_joined { case } else { case.input(draw.floats(&planes(1), 1.0)) };
    case.attribute("name", text("DCNv2"))
        .input(weight)
        .input(draw.one_in(2).then(|| draw.floats(&[outputs], 1.0)))
}

fn dcnv3(_: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let ([h, w], groups, channels) = ([Slide::new(draw), Slide::new(draw)], draw.size(1..=3), draw.side(20));
    let removed = usize::from(h.kernel == w.kernel && h.kernel % 2 == 1 && draw.one_in(2));
    let points = groups * (h.kernel * w.kernel - removed);
    let sizes = [
        [("kernel_h", h.kernel), ("stride_h", h.stride), ("pad_h", h.padding), ("dilation_h", h.dilation)],
        [("kernel_w", w.kernel), ("stride_w", w.stride), ("pad_w", w.padding), ("dilation_w", w.dilation)],
    ];
    let case = with_sizes(Case::default(), sizes.as_flattened()).float("offset_scale", 1.5);
    with_sizes(case, &[("group", groups), ("group_channels", channels), ("remove_center", removed)])
        .input(draw.floats(&[images, h.input, w.input, groups * channels], 1.0))
        .input(draw.floats(&[images, h.output(), w.output(), 2 * points], 2.0))
        .input(draw.floats(&[images, h.output(), w.output(), points], 1.0))
}

fn grid_sample(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let (mode, padding) = (draw.size(0..=2), draw.size(0..=2));
    let mut input = vec![images, draw.side(20), draw.side(20), draw.side(40)];
    let mut grid = vec![images, items, draw.side(40), 2];
    if mode < 2 && draw.one_in(3) {
        input.insert(2, draw.size(1..=3));
        grid.splice(3.., [1, 3]);
    }
    let case = with_sizes(Case::default(), &[("interpolation_mode", mode), ("padding_mode", padding)]);
    let reach = draw.pick(&[1.2, 0.1, 30.0]);
    if op == "GridSampler2DTRT" {
        grid[1..].rotate_right(1);
    }
    let aligns = draw.flag();
    let case =
        case.int("align_corners", aligns).input(draw.floats(&input, 1.0)).input(draw.floats(&grid, reach));
    let settings = if op == "ATen" { &[mode as i64, padding as i64, aligns][..] } else { &[] };
    let case = case.attribute("operator", text("grid_sampler"));
    settings.iter().fold(case, |case, &setting| case.input(HostTensor::new(&[], &[setting])))
}

/// Corners if `width` is 4, and rotated boxes if it is 5.
fn boxes(count: usize, width: usize, draw: &mut Draw) -> Vec<f32> {
    let (spread, size) = draw.pick(&[(40.0, 30.0), (4.0, 20.0), (60.0, 3.0), (40.0, 900.0)]);
    let one = |_| {
        let [x, y, w, h, angle] = [spread, spread, size, size, 7.0].map(|scale| draw.rng.f32() * scale);
        if width == 4 { vec![x, y, x + w, y + h] } else { vec![x, y, w, h, angle] }
    };
    (0..count).flat_map(one).collect()
}

fn roi_align(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let (width, rois) =
        (4 + usize::from(op.contains("Rotated")), if images == 0 { 0 } else { items.div_ceil(5) });
    let ([channels, rows, columns], bins) =
        ([20, 30, 40].map(|most| draw.side(most)), [draw.side(7), draw.side(7)]);
    let boxes = boxes(rois, width, draw);
    let with_image = |one: &[f32]| [&[draw.rng.usize(..images) as f32], one].concat();
    let values: Vec<_> = boxes.chunks(width).flat_map(with_image).collect();
    let sizes = [
        [("output_height", bins[0]), ("output_width", bins[1])],
        [("pooled_height", bins[0]), ("pooled_width", bins[1])],
        [("sampling_ratio", draw.pick(&[0, 0, 1, 2])), ("finest_scale", 6)],
    ];
    let case = with_flags(
        with_sizes(Case::default(), sizes.as_flattened()),
        &["aligned", "clockwise", "pool_mode"],
        draw,
    )
    .attribute("mode", text(draw.pick(&["avg", "max"])))
    .float("spatial_scale", 0.5)
    .float("roi_scale_factor", draw.pick(&[-1.0, 1.5]))
    .float("gamma", 0.1);
    let levels = draw.size(1..=3);
    let (table, has_offset) = (HostTensor::new(&[rois, 1 + width], &values), !draw.one_in(4));
    let mut map = |level: usize| {
        draw.floats(&[images, channels, rows.div_ceil(1 << level), columns.div_ceil(1 << level)], 1.0)
    };
    if op == "RoutedRoiAlign" {
        let maps: Vec<_> = (0..levels).map(map).collect();
        // Some have no map.
        let routes: Vec<_> = (0..rois).map(|_| draw.rng.usize(..=levels)).collect();
        let case = with_flags(case, &["always_widens"], draw)
            .attribute("spatial_scales", Attribute::Floats([0.5, 0.25, 0.125][..levels].to_vec()))
            .input(table)
            .input(draw.ints(&[rois], &routes));
        return maps.into_iter().fold(case, Case::input);
    }
    if op == "StandardRoiAlign" || op == "ROIAlign_TRT" {
        let indices: Vec<_> = values.iter().step_by(1 + width).map(|&image| image as usize).collect();
        let case = case.input(map(0)).input(HostTensor::new(&[rois, width], &boxes));
        let case = if op == "ROIAlign_TRT" { with_flags(case, &["mode"], draw) } else { case };
        return case.input(draw.ints(&[rois], &indices));
    }
    if op.contains("MultiLevel") {
        let strides = Attribute::Floats([2.0, 4.0, 8.0][..levels].to_vec());
        let case = case.attribute("featmap_strides", strides).input(table);
        return (0..levels).fold(case, |case, level| case.input(map(level)));
    }
    let case = case.input(map(0)).input(table);
    if op == "MMCVDeformRoIPool" && has_offset {
        case.input(draw.floats(&[rois, 2, bins[0], bins[1]], 2.0))
    } else {
        case
    }
}

fn deform_attention(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let [heads, levels, points] = [3, 3, 5].map(|most| draw.size(1..=most));
    let (mut shapes, mut starts, mut pixels) = (Vec::new(), Vec::new(), 0);
    for _ in 0..levels {
        let map = [draw.side(9), draw.side(9)];
        shapes.extend(map);
        starts.push(pixels);
        pixels += map[0] * map[1];
    }
    let value = [images, pixels, heads, draw.side(70)];
    let mut case = Case::default()
        .input(draw.floats(&value, 1.0))
        .input(draw.ints(&[levels, 2], &shapes))
        .input(draw.ints(&[levels], &starts))
        .input(HostTensor::random(&[images, items, heads, levels, points, 2], -0.2..1.2, &mut draw.rng))
        .input(draw.floats(&[images, items, heads, levels, points], 1.0));
    if op == "MultiScaleDeformableAttnTRT" {
        case.inputs.truncate(2);
        return (case.input(draw.floats(&[images, items, 1, 2 * (2 - points % 2)], 1.0)))
            .input(draw.floats(&[images, items, heads, 2 * levels * points], 2.0))
            .input(draw.floats(&[images, items, heads, levels * points], 9.0));
    }
    if op != "TracedDeformableAttention" {
        return case;
    }
    case.inputs.drain(1..3);
    let maps = shapes.chunks(2).flat_map(|map| [images * heads, value[3], map[0], map[1]]);
    let maps: Vec<_> = maps.map(|size| size as i64).collect();
    case.int("levels", levels as i64).input(HostTensor::new(&[maps.len()], &maps))
}

fn resample(op: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let (groups, height, width) = (draw.size(1..=2), draw.side(36), draw.side(20));
    let input = [images, groups * draw.side(10), height, width];
    let case = Case::default().input(draw.floats(&input, 1.0));
    match op {
        "TRTBicubicInterpolate" => {
            let scales = [(); 2].map(|()| draw.pick(&[2.0, 1.0, 0.4, 1.5, 3.3]));
            case.attribute("scale_factor", Attribute::Floats(scales.to_vec()))
                .int("align_corners", draw.flag())
        }
        "MMCVCARAFE" => {
            let (kernel, scale) = (draw.pick(&[3, 1, 5]), draw.pick(&[2, 1, 3]));
            with_sizes(case, &[("kernel_size", kernel), ("group_size", groups), ("scale_factor", scale)])
                .input(draw.floats(&[images, groups * kernel * kernel, height * scale, width * scale], 1.0))
        }
        _ => {
            let boxes =
                HostTensor::new(&[images, height, width, 5], &boxes(images * height * width, 5, draw));
            case.int("points", draw.pick(&[5, 1])).float("spatial_scale", 0.25).input(boxes)
        }
    }
}

fn bev_pool(_: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let ([height, width, channels], pixels) = ([20, 20, 70].map(|most| draw.side(most)), images * 6);
    let layers = draw.pick(&[1, 1, 3]);
    let mut cells: Vec<_> = (0..layers * height * width).collect();
    draw.rng.shuffle(&mut cells);
    let mut lists: [Vec<usize>; 5] = Default::default();
    let [depth, feat, bev, starts, lengths] = &mut lists;
    for &cell in cells.iter().take(if images == 0 { 0 } else { items }) {
        let length = draw.rng.usize(1..5);
        starts.push(bev.len());
        lengths.push(length);
        depth.extend((0..length).map(|_| draw.rng.usize(..2 * pixels)));
        feat.extend((0..length).map(|_| draw.rng.usize(..pixels)));
        bev.extend(vec![cell; length]);
    }
    let case =
        with_sizes(Case::default(), &[("out_height", height), ("out_width", width), ("output_z", layers)])
            .input(draw.floats(&[images, 2, 2, 3], 1.0))
            .input(draw.floats(&[images, 2, 3, channels], 1.0));
    lists.iter().fold(case, |case, list| case.input(draw.ints(&[list.len()], list)))
}

fn nms(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let width = 4 + usize::from(op.contains("Rotated") || op.contains("BEV"));
    let (classes, keep, top) = (draw.size(1..=4), draw.side(90), draw.pick(&[1000, 0, 7]));
    let (iou, score) = (draw.pick(&[0.4, 0.0, 1.0]), draw.pick(&[0.1, -1.0, 0.8]));
    let (box_shape, scores) = match op {
        "NMSRotated" | "NMSMatch" | "StandardNMS" => {
            (vec![images, items, width], vec![images, classes, items])
        }
        _ if op.contains("NonMax") => (vec![items, width], vec![items]),
        _ => (vec![images, items, draw.pick(&[1, classes]), width], vec![images, items, classes]),
    };
    let count = box_shape.iter().product::<usize>() / width;
    let sizes = [
        [("num_classes", classes), ("keep_topk", keep), ("topk", top), ("max_output_boxes", keep)],
        [("numClasses", classes), ("keepTopK", keep), ("topK", top), ("method", draw.size(0..=2))],
    ];
    let flags = [
        ["offset", "clip_boxes", "clipBoxes", "isNormalized"],
        ["caffeSemantics", "score_activation", "class_agnostic", "box_coding"],
    ];
    let mut case = with_flags(with_sizes(Case::default(), sizes.as_flattened()), flags.as_flattened(), draw);
    for name in ["background_label_id", "backgroundLabelId", "background_class"] {
        case = case.int(name, draw.pick(&[-1, -1, 1]));
    }
    let thresholds = [
        ("iou_threshold", iou),
        ("iouThreshold", iou),
        ("score_threshold", score),
        ("scoreThreshold", score),
    ];
    let case = thresholds.into_iter().fold(case, |case, (name, value)| case.float(name, value));
    let case = (case.float("sigma", 0.5).float("min_score", score))
        .input(HostTensor::new(&box_shape, &boxes(count, width, draw)))
        .input(HostTensor::random(&scores, 0.0..1.0, &mut draw.rng));
    match op {
        "NMSMatch" => case.input(HostTensor::new(&[1], &[iou])).input(HostTensor::new(&[], &[score])),
        "StandardNMS" => (case.int("center_point_box", draw.flag()))
            .input(HostTensor::new(&[], &[keep as i64]))
            .input(HostTensor::new(&[1], &[iou]))
            .input(draw.one_in(2).then(|| HostTensor::new(&[], &[score]))),
        _ if op.starts_with("Efficient") && draw.one_in(2) => {
            case.input(draw.floats(&[images, items, width], 2.0))
        }
        _ => case,
    }
}

fn normalize(op: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let shape = [images, draw.side(9), draw.side(70) * draw.pick(&[1, 1, 1, 40])];
    let case = Case::default().float("epsilon", 1e-5).input(draw.floats(&shape, 2.0));
    if op.contains("Instance") {
        return case.input(draw.floats(&shape[1..2], 1.0)).input(draw.floats(&shape[1..2], 1.0));
    }
    match draw.size(0..=2) {
        0 => case.input(draw.floats(&shape[2..], 1.0)).input(draw.floats(&shape[2..], 1.0)),
        1 => case.attribute("gamma", draw.floats(&shape[2..], 1.0).into()),
        _ => case.int("axis", 1),
    }
}

fn attention(_: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let [keys, depth, value_depth] = [80, 20, 70].map(|most| draw.side(most));
    let [rows, columns] = [items, keys].map(|size| if draw.one_in(3) { 1 } else { size });
    Case::default()
        .input(draw.floats(&[images, items, depth], 2.0))
        .input(draw.floats(&[images, keys, depth], 2.0))
        .input(draw.floats(&[images, keys, value_depth], 2.0))
        .input(draw.one_in(2).then(|| draw.floats(&[images, rows, columns], 2.0)))
}

fn indexing(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let (rows, width) = (draw.side(30), draw.side(9));
    if op == "GatherTopk" {
        let indices: Vec<_> = (0..images * items).map(|_| draw.rng.usize(..rows)).collect();
        return Case::default()
            .input(draw.floats(&[images, rows, width], 1.0))
            .input(draw.ints(&[images, items], &indices));
    }
    with_sizes(Case::default(), &[("stride_h", 8), ("stride_w", 4)])
        .input(draw.floats(&[width, 4], 9.0))
        .input(draw.floats(&[items], 1.0))
        .input(draw.floats(&[rows], 1.0))
}

fn scan(_: &str, Load { images, .. }: Load, draw: &mut Draw) -> Case {
    let shape = [images, draw.side(5), draw.side(40), draw.side(40)];
    with_sizes(Case::default(), &[("dim", draw.size(1..=3)), ("mode", draw.size(0..=3))])
        .input(draw.floats(&shape, 1.0))
}

fn on_one_map(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let ([channels, height, width], window) =
        ([20, 9, 20].map(|most| draw.side(most)), [draw.side(7), draw.side(7)]);
    let (case, pair) = (Case::default(), window.map(|side| side as i64));
    match op {
        "MMCVMaskedConv2d" => (case.ints("padding", &pair.map(|side| side / 2)))
            .input(draw.floats(&[images, channels, height, width], 1.0))
            .input(draw.floats(&[images, height, width], 1.0))
            .input(draw.floats(&[7, channels, window[0] | 1, window[1] | 1], 1.0))
            .input(draw.one_in(2).then(|| draw.floats(&[7], 1.0))),
        "MMCVPSAMask" => with_flags(case.ints("mask_size", &pair), &["psa_type"], draw)
            .input(draw.floats(&[images, window[0] * window[1], height, width], 1.0)),
        "MMCVBorderAlign" => (case.int("pool_size", pair[0]))
            .input(draw.floats(&[images, 4 * channels, height, width], 1.0))
            .input(draw.floats(&[images, items, 4], 9.0)),
        "RotateTRT" => with_flags(case, &["interpolation"], draw)
            .input(draw.floats(&[images * channels, height, width], 1.0))
            .input(draw.floats(&[], 400.0))
            .input(draw.floats(&[2], 9.0)),
        _ => case.input(draw.floats(&[images, channels, channels], 1.0)),
    }
}

fn pillars(op: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let [height, width, channels] = [70, 70, 20].map(|most| draw.side(most));
    let (case, rng) = (Case::default().ints("dense_shape", &[height as i64, width as i64]), &mut draw.rng);
    let images = if op == "ScatterBEV" { 1 } else { images };
    let coords: Vec<_> =
        (0..images * items).flat_map(|_| [0, 0, rng.usize(..height), rng.usize(..width)]).collect();
    let counts: Vec<_> = (0..images).map(|_| rng.usize(..=items)).collect();
    if op == "ScatterBEV" {
        let coords: Vec<_> = coords.iter().map(|&coordinate| coordinate as f32).collect();
        return (case.input(draw.floats(&[items, channels], 1.0)))
            .input(HostTensor::new(&[1, 1, items, 4], &coords))
            .input(HostTensor::new(&[1, 1, 1, 5], &[counts[0] as f32; 5]));
    }
    case.input(draw.floats(&[images, items, channels], 1.0))
        .input(draw.ints(&[images, items, 4], &coords))
        .input(draw.ints(&[images], &counts))
}

fn pyramid_plugin(_: &str, Load { images, items }: Load, draw: &mut Draw) -> Case {
    let [channels, rows, columns] = [20, 30, 40].map(|most| draw.side(most));
    let sizes = [
        [("pooled_size", draw.side(7)), ("sampling_ratio", draw.pick(&[0, 0, 2]))],
        [("fpn_scale", 9), ("roi_coords_transform", draw.size(0..=2))],
    ];
    let flags = ["roi_coords_absolute", "roi_coords_swap", "roi_coords_plusone", "legacy"];
    let case = with_flags(with_sizes(Case::default(), sizes.as_flattened()), &flags, draw);
    let case = case.ints("image_size", &[20, 30]).input(draw.floats(&[images, items.div_ceil(5), 4], 25.0));
    let map = |level: usize| {
        draw.floats(&[images, channels, rows.div_ceil(1 << level), columns.div_ceil(1 << level)], 1.0)
    };
    (0..4).map(map).fold(case, Case::input)
}
