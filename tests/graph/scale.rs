//! Loading does work in step with a graph's size, also where many nodes share one value.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashSet;

use protobuf::Message;
use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{self, Extent, Signature};
use rustops::tensor::{DType, HostTensor};

/// The nodes that lead from one value to the next.
type Link = fn(&str, &str) -> Vec<Node>;

fn op(name: &str, inputs: &[&str], output: &str) -> Node {
    Node::of("", name, inputs, &[output])
}

/// A chain of links, loaded as a CPU session loads it.
fn load(link: Link, links: usize) -> Model {
    let mut model = Model { ir_version: Some(9), ..Model::default() };
    model.opset_import.push(Opset { version: Some(19), ..Opset::default() });
    let graph = model.graph.mut_or_insert_default();
    let declare = |name: &str| ValueInfo::of(name, DType::F32, Some(&vec![Extent::Fixed(32); 4]));
    graph.input = vec![declare("0"), declare("x")];
    for (name, shape) in [("weight", &[128, 128, 3, 3][..]), ("scale", &[])] {
        graph.initializer.push(from_host(name, &HostTensor::filled(DType::F32, shape, 0x3f)));
    }
    graph.node = (0..links).flat_map(|at| link(&at.to_string(), &(at + 1).to_string())).collect();
    graph.value_info = (1..links).map(|at| ValueInfo::of(&at.to_string(), DType::F32, None)).collect();
    graph.output.push(ValueInfo::of(&links.to_string(), DType::F32, None));

    let model = graph::parse(&model.write_to_bytes().unwrap().into()).unwrap();
    Signature::of(&model);
    let settings = graph::Settings { release: 19, ..graph::Settings::new(graph::Target::Cpu) };
    let graph = graph::prepare(model.into(), &settings).unwrap().graph;
    graph::has_static_output_shapes(&graph);
    graph.write()
}

#[test]
fn a_shared_weight_stays_shared() {
    let model = load(|from, to| vec![op("Conv", &[from, "weight"], to)], 100);
    assert_eq!(model.graph.node.iter().map(|node| &node.input[1]).collect::<HashSet<_>>().len(), 1);
}

#[test]
fn folding_makes_only_so_many_copies_of_a_shared_weight() {
    let link = |from: &str, to: &str| {
        let between = format!("{to}'");
        vec![op("DeformConv", &[from, "weight", "x"], &between), op("Mul", &[&between, "scale"], to)]
    };
    let model = load(link, 1000);
    // A copy for each would be 590 MB.
    assert!(model.compute_size() < 100 << 20);
    let unfolded = model.graph.node.iter().filter(|node| node.is("Mul")).count();
    assert!((1..1000).contains(&unfolded), "{unfolded}");
}

/// Counts the bytes that each thread asks for. Unlike its time, they are the same in every run.
struct Counting;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn eight_times_the_nodes_allocate_about_eight_times_as_much() {
    let links: [(&str, Link); 6] = [
        ("our ops", |from, to| vec![Node::of("mmcv", "grid_sampler", &[from, "x"], &[to])]),
        ("domains", |from, to| vec![Node::of(to, "Op", &[from], &[to])]),
        ("samplers", |from, to| vec![op("GridSample", &[from, "x"], to)]),
        ("convolutions", |from, to| vec![op("Conv", &[from, "weight"], to)]),
        ("residuals", |from, to| {
            vec![op("Conv", &["x", "weight"], &format!("{to}'")), op("Add", &[&format!("{to}'"), from], to)]
        }),
        ("scales", |from, to| {
            vec![op(
                if from == "0" { "Conv" } else { "Mul" },
                &[from, if from == "0" { "weight" } else { "scale" }],
                to,
            )]
        }),
    ];
    for (name, link) in links {
        let [few, many] = [1000, 8000].map(|count| {
            let before = ALLOCATED.get();
            load(link, count / link("0", "1").len());
            ALLOCATED.get() - before
        });
        assert!(many < 10 * few, "{name}: {few} and {many} bytes");
    }
}
