//! Changes to a model's structure, which may leave it valid or not.

use arbitrary::{Result, Unstructured};
use rustops::graph::Extent;
use rustops::graph::nodes::{all_nodes, for_each_body};
use rustops::graph::onnx::{Graph, Model, Node, Tensor, ValueInfo};
use rustops::graph::values::{count_elements, from_host};
use rustops::ops;
use rustops::tensor::{DType, HostTensor};

const OPS: &str = "Add BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv ConvTranspose DeformConv Div \
    Einsum Gather GatherND GridSample Identity If LSTM LeakyRelu Loop MaxPool Mod Mul OneHot ReduceMean ReduceSum \
    Relu Reshape Resize RoiAlign Scan Shape Sigmoid Slice Split Sub TopK Transpose Unsqueeze outer square";
const ATTRIBUTES: &str = "align_corners alpha auto_pad axes axis batch_dims coordinate_transformation_mode \
    deform_groups dilation dilations epsilon group groups keep_topk keepdims kernel_shape mask max min mode \
    output_height output_padding output_width padding padding_mode pads perm sampling_ratio scale_factor slope split \
    stride strides to training_mode value value_int";
const WORDS: [&str; 7] = ["", "NOTSET", "avg", "half_pixel", "linear", "logits", "max"];
const EXTREMES: [i64; 7] = [i64::MIN, i64::MAX, i32::MAX as i64, 1 << 32, 1 << 62, -(1 << 62), 65];

pub fn mutate(model: &mut Model, source: &mut Unstructured) -> Result<()> {
    let ports = all_nodes(model).into_iter().flat_map(|node| node.input.iter().chain(&node.output));
    let names: Vec<_> = ports.cloned().chain([String::new()]).collect();
    match source.int_in_range(0..=15)? {
        0..=11 => mutate_graph(model.graph.mut_or_insert_default(), &names, source)?,
        12 => model.set_ir_version(source.int_in_range(3..=4)?),
        13 => model.opset_import[0].set_version(source.int_in_range(9..=21)?),
        _ => {
            let _ = for_each_body(model, &mut |graph| {
                if source.ratio(1, 3) == Ok(true) {
                    let _ = mutate_graph(graph, &names, source);
                }
                Ok(())
            });
        }
    }
    Ok(())
}

fn mutate_graph(graph: &mut Graph, names: &[String], source: &mut Unstructured) -> Result<()> {
    let (at, name) = (source.choose_index(graph.node.len())?, source.choose(names)?);
    match source.int_in_range(0..=15)? {
        0..=5 => mutate_node(&mut graph.node[at], name, source)?,
        6..=8 if !graph.initializer.is_empty() => {
            let at = source.choose_index(graph.initializer.len())?;
            mutate_tensor(&mut graph.initializer[at], source)?;
        }
        9 if graph.node.len() > 1 => {
            let node = graph.node.remove(at);
            if source.arbitrary()? {
                graph.node.insert(source.choose_index(graph.node.len() + 1)?, node);
            }
        }
        10 => {
            let output = graph.node[at].output.iter().map(|name| format!("{name}'")).collect();
            graph.node.insert(at, Node { output, ..graph.node[at].clone() });
        }
        11 => {
            // A new node between one and its readers.
            let moved = format!("{}\"", graph.node.len());
            if let Some(output) = graph.node[at].output.first_mut() {
                let output = std::mem::replace(output, moved.clone());
                let inputs = &[&*moved, name][..source.int_in_range(1..=2)?];
                graph.node.insert(at + 1, Node::of("", word(OPS, source)?, inputs, &[&output]));
            }
        }
        12 if !graph.initializer.is_empty() => {
            let tensor = graph.initializer.remove(source.choose_index(graph.initializer.len())?);
            graph.node.insert(0, Node::constant(tensor.name(), tensor.clone()));
        }
        _ => {
            let extent = |size| match size {
                -1 => Extent::Unknown,
                ..0 => Extent::Named("batch".to_owned()),
                _ => Extent::Fixed(size as usize),
            };
            let dims: Vec<_> = numbers(source)?.into_iter().map(extent).collect();
            let info =
                ValueInfo::of(name, *source.choose(&DType::ALL)?, source.ratio(3, 4)?.then_some(&dims));
            let lists = [&mut graph.value_info, &mut graph.input, &mut graph.output];
            source.choose_iter(lists)?.push(info);
        }
    }
    Ok(())
}

fn mutate_node(node: &mut Node, name: &str, source: &mut Unstructured) -> Result<()> {
    let ports = if source.ratio(3, 4)? { &mut node.input } else { &mut node.output };
    let at = source.choose_index(ports.len() + 1)?;
    match source.int_in_range(0..=8)? {
        0 | 1 if at < ports.len() => ports[at] = name.to_owned(),
        2 => ports.insert(at, name.to_owned()),
        3 => ports.truncate(at),
        4 => node.set_op_type(word(OPS, source)?.to_owned()),
        5 => {
            let ours: Vec<_> = ops::registry().flat_map(|op| op.names()).collect();
            node.set_op_type((*source.choose(&ours)?).to_owned());
            node.set_domain((*source.choose(&["mmdeploy", "rustops", "", "local"])?).to_owned());
        }
        _ => {
            let own = node.attribute.get(source.choose_index(node.attribute.len() + 1)?);
            let name = own.map_or(word(ATTRIBUTES, source)?, |own| own.name()).to_owned();
            let plain = std::mem::take(node);
            *node = match source.int_in_range(0..=4).unwrap_or(0) {
                0 => plain.with(&name, number(source)?),
                1 => plain.with(&name, numbers(source)?),
                2 => plain.with(&name, source.arbitrary::<f32>()?),
                3 => plain.with(&name, *source.choose(&WORDS)?),
                _ => Node { attribute: plain.attribute.iter().skip(1).cloned().collect(), ..plain },
            };
        }
    }
    Ok(())
}

fn mutate_tensor(tensor: &mut Tensor, source: &mut Unstructured) -> Result<()> {
    let values = numbers(source)?;
    match source.int_in_range(0..=6)? {
        0 => *tensor = from_host(tensor.name(), &HostTensor::new(&[values.len()], &values)),
        1 if tensor.raw_data().len() >= 8 => {
            let mut bytes = tensor.raw_data().to_vec();
            let at = 8 * source.choose_index(bytes.len() / 8)?;
            bytes[at..at + 8].copy_from_slice(&number(source)?.to_le_bytes());
            tensor.set_raw_data(bytes.into());
        }
        2 => tensor.set_data_type(source.int_in_range(0..=17)?),
        3 => tensor.float_data = bytemuck::pod_collect_to_vec(&tensor.take_raw_data()),
        change => {
            match tensor.dims.len().checked_sub(1).filter(|_| change == 4) {
                Some(last) => tensor.dims[source.int_in_range(0..=last)?] = number(source)?,
                None => tensor.dims = values,
            }
            let size = DType::from_onnx(tensor.data_type()).map_or(1, DType::size);
            if let Some(len) = count_elements(&tensor.dims).filter(|&len| len < 1000 && change < 6) {
                tensor.set_raw_data(vec![source.arbitrary()?; len * size].into());
            }
        }
    }
    Ok(())
}

fn word(words: &'static str, source: &mut Unstructured) -> Result<&'static str> {
    source.choose(&words.split_whitespace().collect::<Vec<_>>()).copied()
}

fn number(source: &mut Unstructured) -> Result<i64> {
    if source.ratio(4, 5)? { source.int_in_range(-3..=6) } else { source.choose(&EXTREMES).copied() }
}

fn numbers(source: &mut Unstructured) -> Result<Vec<i64>> {
    (0..source.int_in_range(0..=6)?).map(|_| number(source)).collect()
}
