//! From config.pbtxt to the keys and values that reach ORT's GPU providers.
//!
//! The ORT is real, and has no GPU providers. Its table is given recording ones, so a session still loads.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use ort::sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtSessionOptions, OrtStatusPtr};
use rustops::Result;
use rustops::backend::{accelerators, config::Config, parameters::Parameters};
use rustops::cuda::Stream;
use rustops::graph::OnnxFile;
use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::memory::{Place, Region};
use rustops::runtime::{Destination, Gpu, Pools, Runner, Runtime, Session, SessionOptions};
use rustops::tensor::{DType, HostTensor};
use serde_json::{Value, json};

use crate::common::simulator::{root, simulator};

pub type Options = BTreeMap<String, String>;
const SUCCESS: OrtStatusPtr = OrtStatusPtr(std::ptr::null_mut());

thread_local! {
    static APPENDED: RefCell<Vec<Options>> = const { RefCell::new(Vec::new()) };
    /// Where ORT is to write the next model, once it has inferred its shapes and optimised it.
    pub static RESOLVED: RefCell<Option<CString>> = const { RefCell::new(None) };
    static CANNOT_START: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "system" fn create<T>(options: *mut *mut T) -> OrtStatusPtr {
    // SAFETY: the pointer is for the result.
    unsafe { *options = Box::into_raw(Box::new(Options::new())).cast() };
    SUCCESS
}

/// As ORT's does, it forgets all that was set before, the stream too.
unsafe extern "system" fn update<T>(
    options: *mut T,
    keys: *const *const c_char,
    values: *const *const c_char,
    len: usize,
) -> OrtStatusPtr {
    // SAFETY: `create` made the options, and both lists hold `len` strings.
    unsafe {
        let text =
            |list: *const *const c_char, index| CStr::from_ptr(*list.add(index)).to_str().unwrap().to_owned();
        *options.cast::<Options>() = (0..len).map(|index| (text(keys, index), text(values, index))).collect();
    }
    SUCCESS
}

unsafe extern "system" fn set_pointer<T>(
    options: *mut T,
    key: *const c_char,
    value: *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `create` made the options.
    unsafe {
        (*options.cast::<Options>())
            .insert(CStr::from_ptr(key).to_str().unwrap().to_owned(), format!("{value:?}"))
    };
    SUCCESS
}

unsafe extern "system" fn append<T>(session: *mut OrtSessionOptions, options: *const T) -> OrtStatusPtr {
    // SAFETY: `create` made the options.
    unsafe {
        if CANNOT_START.get() {
            return (ort::api().CreateStatus)(OrtErrorCode::ORT_FAIL, c"libcudnn.so.9 is missing".as_ptr());
        }
        APPENDED.with_borrow_mut(|appended| appended.push((*options.cast::<Options>()).clone()));
        RESOLVED.take().map_or(SUCCESS, |path| (ort::api().SetOptimizedModelFilePath)(session, path.as_ptr()))
    }
}

unsafe extern "system" fn release<T>(options: *mut T) {
    // SAFETY: `create` boxed them.
    drop(unsafe { Box::from_raw(options.cast::<Options>()) });
}

pub static RUNTIME: LazyLock<&Runtime> = LazyLock::new(|| {
    simulator();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
    let (library, provider) =
        (folder.join("libonnxruntime.so"), folder.join("libonnxruntime_providers_tensorrt.so"));
    std::os::unix::fs::symlink(root().join("dist/backends/rustops/libonnxruntime.so"), &library).unwrap();
    std::fs::write(folder.join("version.c"), "int getInferLibVersion(void) { return 100300; }").unwrap();
    let compiled =
        Command::new("cc").args(["-shared", "version.c", "-o"]).arg(&provider).current_dir(&folder).status();
    assert!(compiled.unwrap().success());
    // SAFETY: this is ORT's entry point, and both libraries stay loaded.
    let real = unsafe {
        std::mem::forget(libloading::Library::new(provider).unwrap());
        let library = Box::leak(Box::new(libloading::Library::new(&library).expect("`make dist` has run")));
        let base = library.get::<extern "system" fn() -> &'static OrtApiBase>("OrtGetApiBase").unwrap()();
        (*(base.GetApi)(ort::MINOR_VERSION)).clone()
    };
    ort::set_api(OrtApi {
        CreateCUDAProviderOptions: create,
        CreateTensorRTProviderOptions: create,
        UpdateCUDAProviderOptions: update,
        UpdateTensorRTProviderOptions: update,
        UpdateCUDAProviderOptionsWithValue: set_pointer,
        UpdateTensorRTProviderOptionsWithValue: set_pointer,
        SessionOptionsAppendExecutionProvider_CUDA_V2: append,
        SessionOptionsAppendExecutionProvider_TensorRT_V2: append,
        ReleaseCUDAProviderOptions: release,
        ReleaseTensorRTProviderOptions: release,
        ..real
    });
    Runtime::start(&[library], Pools::default()).unwrap()
});

fn one_node(node: Node) -> OnnxFile {
    let mut model = Model { ir_version: Some(8), ..Model::default() };
    model.opset_import.push(Opset { version: Some(13), ..Opset::default() });
    let graph = model.graph.mut_or_insert_default();
    graph.input.push(ValueInfo::of("x", DType::F32, None));
    graph.output.push(ValueInfo::of("y", DType::F32, None));
    graph.node.push(node);
    OnnxFile { path: "model.onnx".into(), model }
}

fn load(node: Node, config: &Value) -> Result<Vec<Options>> {
    load_file(one_node(node), config)
}

/// Loads a model on GPU 1, and returns each provider's options in order, once it has checked their device and stream.
pub fn load_file(file: OnnxFile, config: &Value) -> Result<Vec<Options>> {
    let (runtime, config) = (*RUNTIME, Config::parse(config)?);
    let Parameters { session, cuda, .. } =
        Parameters::parse(&config, &mut config.settings(), None, Default::default())?;
    let stream = Arc::new(Stream::new(1)?);
    let gpu = Some(accelerators::gpu(&config, cuda, stream.clone())?);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, file.to_bytes()?).unwrap();
    Session::load(runtime, OnnxFile { path, ..file }, SessionOptions { gpu, ..session })?;
    let mut appended = APPENDED.take();
    for options in &mut appended {
        assert_eq!(options.remove("device_id").as_deref(), Some("1"));
        assert_eq!(options.remove("user_compute_stream"), Some(format!("{:?}", stream.raw())));
    }
    Ok(appended)
}

fn runner_on_gpu(file: OnnxFile) -> Runner {
    let runtime = *RUNTIME;
    let gpu = Gpu { stream: Arc::new(Stream::new(0).unwrap()), cuda: Options::new(), tensorrt: None };
    let session = Session::load(runtime, file, SessionOptions { gpu: Some(gpu), ..Default::default() });
    Runner::new(Arc::new(session.unwrap())).unwrap()
}

pub fn logged<T>(act: impl FnOnce() -> T) -> (T, String) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let result = tracing::subscriber::with_default(subscriber, act);
    (result, std::fs::read_to_string(log.path()).unwrap())
}

fn standard(op: &str) -> Node {
    Node::of("", op, &["x"], &["y"])
}

pub fn accelerator(name: &str, parameters: Value) -> Value {
    json!({"optimization": {"execution_accelerators": {"gpu_execution_accelerator": [{"name": name, "parameters": parameters}]}}})
}

#[test]
fn cuda_gets_parameters_and_the_accelerators_own_values_win() {
    assert_eq!(json!(load(standard("Neg"), &json!({})).unwrap()), json!([{}]));
    let own = json!({"cudnn_conv_algo_search": "DEFAULT", "use_tf32": "0", "use_ep_level_unified_stream": "ON",
        "device_id": "7", "user_compute_stream": "5", "prefer_nhwc": ""});
    let mut config = accelerator("cuda", own);
    for (key, value) in [
        ("cudnn_conv_algo_search", "1"),
        ("arena_extend_strategy", "1"),
        ("gpu_mem_limit", "8589934592"),
        ("do_copy_in_default_stream", "false"),
    ] {
        config["parameters"][key] = json!({"string_value": value});
    }
    let expected = json!([{"cudnn_conv_algo_search": "DEFAULT", "use_tf32": "0", "use_ep_level_unified_stream": "1",
        "arena_extend_strategy": "kSameAsRequested", "gpu_mem_limit": "8589934592", "do_copy_in_default_stream": "0"}]);
    assert_eq!(json!(load(standard("Neg"), &config).unwrap()), expected);
}

#[test]
fn tensorrt_comes_first_on_the_same_stream() {
    let config = accelerator(
        "tensorrt",
        json!({"precision_mode": "FP16", "max_workspace_size_bytes": "4294967296",
        "int8_calibration_table_name": "table", "int8_use_native_calibration_table": "true", "trt_min_subgraph_size": "3",
        "trt_sparsity_enable": "off", "trt_extra_plugin_lib_paths": "/a.so;/b.so"}),
    );
    let expected = json!([{"trt_fp16_enable": "1", "trt_max_workspace_size": "4294967296",
        "trt_int8_calibration_table_name": "table", "trt_int8_use_native_calibration_table": "1",
        "trt_min_subgraph_size": "3", "trt_sparsity_enable": "0", "trt_extra_plugin_lib_paths": "/a.so;/b.so"}, {}]);
    assert_eq!(json!(load(standard("Neg"), &config).unwrap()), expected);
    let full_precision = accelerator("tensorrt", json!({"precision_mode": "FP32"}));
    assert_eq!(json!(load(standard("Neg"), &full_precision).unwrap()), json!([{}, {}]));
}

#[test]
fn engine_caches_are_kept_apart_by_model_gpu_and_tensorrt() {
    let cache = tempfile::tempdir().unwrap();
    let config = accelerator(
        "tensorrt",
        json!({"trt_engine_cache_enable": "true", "trt_engine_cache_path": cache.path()}),
    );
    let [first, again, other] = ["Neg", "Neg", "Abs"]
        .map(|op| PathBuf::from(&load(standard(op), &config).unwrap()[0]["trt_engine_cache_path"]));
    assert!(first == again && first != other && first.is_dir() && first.parent() == Some(cache.path()));
    let name = Path::new(&first).file_name().unwrap().to_str().unwrap();
    let gpu = rustops::cuda::device_info(1).unwrap().name;
    assert!(name.starts_with(gpu.split(' ').next().unwrap()) && name.contains("-trt100300."), "{name}");
}

#[test]
fn the_timing_cache_goes_with_the_engines_unless_it_has_a_path() {
    let [engines, timings] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut parameters = json!({"trt_engine_cache_enable": "true", "trt_timing_cache_enable": "true",
        "trt_engine_cache_path": engines.path()});
    let folders = |parameters: &Value| {
        let config = accelerator("tensorrt", parameters.clone());
        ["Neg", "Abs"]
            .map(|op| PathBuf::from(&load(standard(op), &config).unwrap()[0]["trt_timing_cache_path"]))
    };
    let [first, other] = folders(&parameters);
    assert!(first == other && first.is_dir() && first.parent() == Some(engines.path()));
    parameters["trt_timing_cache_path"] = json!(timings.path());
    assert_eq!(folders(&parameters)[0].parent(), Some(timings.path()));
}

#[test]
fn tensorrts_cuda_graphs_are_left_off_with_a_warning() {
    let mut config = accelerator("tensorrt", json!({"trt_cuda_graph_enable": "true"}));
    config["name"] = json!("m");
    let (options, log) = logged(|| load(standard("Neg"), &config).unwrap());
    assert_eq!(options[0], Options::new());
    assert!(log.contains("m: trt_cuda_graph_enable is ignored"), "{log}");
}

#[test]
fn wrong_accelerators_are_named() {
    for (config, part) in [
        (accelerator("rocm", json!({})), "'rocm' is unknown"),
        (accelerator("tensorrt", json!({"precision_mode": "FP8"})), "'precision_mode' must be"),
        (accelerator("tensorrt", json!({"trt_dla_core": "one"})), "'trt_dla_core' must be"),
        (
            accelerator("tensorrt", json!({"trt_engine_cache": "1"})),
            "nearest known one is 'trt_engine_cache_path'",
        ),
        (
            accelerator("cuda", json!({"do_copy_in_default_stream": "2"})),
            "'do_copy_in_default_stream' must be",
        ),
    ] {
        let error = load(standard("Neg"), &config).unwrap_err();
        assert!(error.message.contains(part), "{error}");
    }
}

#[test]
fn a_provider_that_cannot_start_fails_the_load() {
    CANNOT_START.set(true);
    let message = load(standard("Neg"), &json!({})).unwrap_err().message;
    assert!(
        message.contains("the CUDA provider") && message.contains("libcudnn.so.9 is missing"),
        "{message}"
    );
}

#[test]
fn loading_checks_each_cuda_kernel_once_and_logs_ops_that_have_none() {
    let launches = || {
        load(Node::of("mmdeploy", "LayerNorm", &["x"], &["y"]), &json!({})).unwrap();
        simulator().take_activity().launches
    };
    assert!(launches() > 0);
    assert_eq!(launches(), 0);

    let pool = Node::of("mmcv", "MMCVCornerPool", &["x"], &["y"]).with("mode", 0);
    let (_, log) = logged(|| load(pool, &json!({"name": "m"})).unwrap());
    assert!(
        log.contains("m: MMCVCornerPool has no CUDA kernel, so its 1 node(s) will run on the CPU"),
        "{log}"
    );
}

#[test]
fn loading_checks_the_kernels_that_the_passes_bring_in() {
    let mut file = one_node(Node::of("", "NonMaxSuppression", &["x", "scores", "most"], &["y"]));
    let graph = file.model.graph.mut_or_insert_default();
    graph.input.push(ValueInfo::of("scores", DType::F32, None));
    graph.initializer.push(from_host("most", &HostTensor::new(&[1], &[5i64])));
    graph.output[0] = ValueInfo::of("y", DType::I64, None);
    let launches = |rewriting: &str| {
        load_file(file.clone(), &json!({"parameters": {"rewriting": {"string_value": rewriting}}})).unwrap();
        simulator().take_activity().launches
    };
    assert_eq!(launches("off"), 0);
    assert!(launches("on") > 0);
}

/// A GPU's Gather reads 0 at a wrong index, which here would be the divisor on the CPU.
#[test]
fn a_guard_before_a_cpu_kernel_fails_on_the_cpu() {
    let mut file = one_node(Node::of("", "Mod", &["x", "x"], &["y"]));
    let graph = file.model.graph.mut_or_insert_default();
    graph.input[0] = ValueInfo::of("x", DType::U8, None);
    graph.output[0] = ValueInfo::of("y", DType::U8, None);
    let mut runner = runner_on_gpu(file);
    let mut remainders = |numbers: &[u8]| -> Result<Vec<u8>> {
        // SAFETY: the numbers outlive the run.
        let x = unsafe { runner.borrow(DType::U8, vec![numbers.len()], Region::of(numbers))? };
        let results = runner.run(&[(c"x", x)], &[(c"y", Destination::Anywhere(Place::Host))])?;
        Ok(results[0].to_host()?.bytes().to_vec())
    };
    assert_eq!(remainders(&[3, 200]).unwrap(), [0, 0]);
    assert!(remainders(&[]).unwrap().is_empty());
    let message = remainders(&[3, 0]).unwrap_err().message;
    assert!(message.contains("ArrayFeatureExtractor") && message.contains("division by zero"), "{message}");
}

/// A GPU session runs through an IoBinding, which host memory can exercise too.
#[test]
fn a_gpu_session_binds_new_and_given_outputs() {
    let mut runner = runner_on_gpu(one_node(Node::of("mmdeploy", "Mark", &["x"], &["y"])));
    let (input, mut output) = ([1f32, 2.0], [0f32; 2]);
    let writable = Region { address: output.as_mut_ptr().cast(), len: 8, place: Place::Host };
    // SAFETY: both arrays outlive the runs.
    let [x, y] = [Region::of(bytemuck::cast_slice(&input)), writable]
        .map(|region| unsafe { runner.borrow(DType::F32, vec![2], region).unwrap() });
    let inputs = [(c"x", x)];
    let results = runner.run(&inputs, &[(c"y", Destination::Anywhere(Place::Host))]).unwrap();
    assert_eq!(results[0].to_host().unwrap().values::<f32>(), input);
    runner.run(&inputs, &[(c"y", Destination::Into(&y))]).unwrap();
    assert_eq!(output, input);

    // The result would outlive the memory that it points into.
    let refused = runner.run(&inputs, &[(c"y", Destination::Into(&results[0]))]).err().unwrap();
    assert!(refused.message.contains("only into borrowed memory"), "{refused}");
}
