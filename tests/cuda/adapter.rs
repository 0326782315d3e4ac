//! The adapter's CUDA variants, inside a real ONNX Runtime.
//!
//! ORT's CUDA provider cannot run on the simulator. So a few entries of ORT's API table are replaced, to make its
//! CPU provider take the CUDA variants, and give them a simulated stream and device copies of their tensors.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use ort::AsPointer;
use ort::environment::Environment;
use ort::session::Session;
use ort::sys::{
    OrtApi, OrtApiBase, OrtCustomOp, OrtCustomOpDomain, OrtKernelContext, OrtStatusPtr, OrtValue,
};
use ort::value::Tensor;
use protobuf::CodedOutputStream;
use rustops::cuda::{Buffer, Stream};

use crate::common::simulator::root;

const SUCCESS: OrtStatusPtr = OrtStatusPtr(ptr::null_mut());

static REAL: LazyLock<(&OrtApiBase, &OrtApi)> = LazyLock::new(|| {
    // SAFETY: this is ORT's entry point, and the library stays loaded.
    unsafe {
        let library = libloading::Library::new(root().join("dist/backends/rustops/libonnxruntime.so"));
        let library = Box::leak(Box::new(library.expect("`make dist` has run")));
        let base = library.get::<extern "system" fn() -> &'static OrtApiBase>("OrtGetApiBase").unwrap()();
        (base, &*(base.GetApi)(ort::MINOR_VERSION))
    }
});

static REPLACED: LazyLock<OrtApi> = LazyLock::new(|| OrtApi {
    CustomOpDomain_Add: add_only_cuda_variants,
    KernelContext_GetGPUComputeStream: get_stream,
    KernelContext_GetResource: get_resource,
    GetTensorMutableData: get_data,
    ..REAL.1.clone()
});

type Compute = unsafe extern "system" fn(*mut c_void, *mut OrtKernelContext) -> OrtStatusPtr;
static COMPUTE: OnceLock<Compute> = OnceLock::new();

// ORT runs a graph on the thread that asked.
thread_local! {
    /// Present while a kernel computes. Each run has a new one.
    static STREAM: RefCell<Option<Stream>> = const { RefCell::new(None) };
    static COPIES: RefCell<Vec<(*mut u8, Buffer)>> = const { RefCell::new(Vec::new()) };
    static USE_TF32: Cell<usize> = const { Cell::new(0) };
}

extern "system" fn get_api(_: u32) -> *const OrtApi {
    &*REPLACED
}

unsafe extern "system" fn add_only_cuda_variants(
    domain: *mut OrtCustomOpDomain,
    op: *const OrtCustomOp,
) -> OrtStatusPtr {
    extern "system" fn cpu_provider(_: *const OrtCustomOp) -> *const c_char {
        c"CPUExecutionProvider".as_ptr()
    }
    // SAFETY: the table is on the heap, and nothing else uses it yet.
    unsafe {
        let op = op.cast_mut();
        if CStr::from_ptr((*op).GetExecutionProviderType.unwrap()(op)) != c"CUDAExecutionProvider" {
            return SUCCESS;
        }
        (*op).GetExecutionProviderType = Some(cpu_provider);
        let _ = COMPUTE.set((*op).KernelComputeV2.replace(compute).unwrap());
        (REAL.1.CustomOpDomain_Add)(domain, op)
    }
}

unsafe extern "system" fn compute(kernel: *mut c_void, context: *mut OrtKernelContext) -> OrtStatusPtr {
    STREAM.set(Some(crate::common::stream()));
    // SAFETY: the arguments are ORT's, and each buffer is as long as the tensor that it copies.
    unsafe {
        let status = COMPUTE.get().unwrap()(kernel, context);
        let stream = STREAM.take().unwrap();
        for (host, buffer) in COPIES.take() {
            stream.copy(host, buffer.address(), buffer.len()).and(stream.synchronize()).unwrap();
        }
        status
    }
}

unsafe extern "system" fn get_stream(_: *const OrtKernelContext, out: *mut *mut c_void) -> OrtStatusPtr {
    // SAFETY: `out` is the caller's place for the result.
    unsafe { *out = STREAM.with_borrow(|stream| stream.as_ref().unwrap().raw()) };
    SUCCESS
}

unsafe extern "system" fn get_resource(
    _: *const OrtKernelContext,
    version: c_int,
    id: c_int,
    out: *mut *mut c_void,
) -> OrtStatusPtr {
    assert_eq!((version, id), (3, 10011));
    // SAFETY: `out` is the caller's place for the result.
    unsafe { *out = ptr::without_provenance_mut(USE_TF32.get()) };
    SUCCESS
}

unsafe extern "system" fn get_data(value: *mut OrtValue, out: *mut *mut c_void) -> OrtStatusPtr {
    // SAFETY: the value is a live tensor of f32.
    STREAM.with_borrow(|stream| unsafe {
        let status = (REAL.1.GetTensorMutableData)(value, out);
        let Some(stream) = stream else { return status };
        let (mut shape, mut count) = (ptr::null_mut(), 0);
        let _ = (REAL.1.GetTensorTypeAndShape)(value, &mut shape);
        let _ = (REAL.1.GetTensorShapeElementCount)(shape, &mut count);
        (REAL.1.ReleaseTensorTypeAndShapeInfo)(shape);
        let buffer = Buffer::new(stream, count * size_of::<f32>()).unwrap();
        let host = out.replace(buffer.address().cast()).cast();
        stream.copy(buffer.address(), host, buffer.len()).unwrap();
        COPIES.with_borrow_mut(|copies| copies.push((host, buffer)));
        status
    })
}

/// A protobuf message of the given numbers, and then of the given strings and messages.
fn message(numbers: &[(u32, i64)], parts: &[(u32, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = CodedOutputStream::vec(&mut bytes);
    numbers.iter().for_each(|&(field, number)| writer.write_int64(field, number).unwrap());
    parts.iter().for_each(|&(field, part)| writer.write_bytes(field, part).unwrap());
    drop(writer);
    bytes
}

/// One DCNv1 node, from the f32 tensors x, o and w to y.
fn session() -> Session {
    let floats = message(&[], &[(1, &message(&[(1, 1)], &[]))]);
    let [x, o, w, y] = [b"x", b"o", b"w", b"y"].map(|name| message(&[], &[(1, name), (2, &floats)]));
    let node =
        message(&[], &[(1, b"x"), (1, b"o"), (1, b"w"), (2, b"y"), (3, b"dcn"), (4, b"MMCVDeformConv2d")]);
    let graph = message(&[], &[(1, &node), (2, b"graph"), (11, &x), (11, &o), (11, &w), (12, &y)]);
    let model = message(&[(1, 8)], &[(7, &graph), (8, &message(&[(2, 13)], &[]))]);

    ort::set_api(REPLACED.clone());
    static ENVIRONMENT: LazyLock<Environment> =
        LazyLock::new(|| ort::init().with_telemetry(false).build().unwrap());
    let mut builder = Session::builder(&ENVIRONMENT).unwrap();
    let base = OrtApiBase { GetApi: get_api, GetVersionString: REAL.0.GetVersionString };
    let ops = || rustops::ops::registry().collect();
    // SAFETY: the options are live, and the table is ORT's but for the entries above.
    assert!(unsafe { rustops::runtime::export::register(builder.ptr_mut(), &base, ops) }.0.is_null());
    builder.commit_from_memory(&model).unwrap()
}

/// Takes a row of two pixels, shifts it left by half a pixel, and doubles it.
fn run(session: &mut Session, row: Vec<f32>) -> ort::Result<Vec<f32>> {
    let outputs = session.run(ort::inputs![
        Tensor::from_array(([1, 1, 1, row.len()], row))?,
        Tensor::from_array(([1, 2, 1, 2], vec![0f32, 0.0, 0.5, 0.5]))?,
        Tensor::from_array(([1, 1, 1, 1], vec![2f32]))?,
    ])?;
    Ok(outputs[0].try_extract_tensor::<f32>()?.1.to_vec())
}

#[test]
fn a_cuda_variant_follows_the_stream_and_the_tf32_setting_of_each_run() {
    let mut session = session();
    // TF32 has 10 bits of fraction.
    let fine = 1.0 + 2f32.powi(-15);
    assert_eq!(run(&mut session, vec![3.0, fine]).unwrap(), [3.0 + fine, fine]);
    USE_TF32.set(1);
    assert_eq!(run(&mut session, vec![3.0, fine]).unwrap(), [4.0, 1.0]);
}

#[test]
fn a_refusal_names_the_node() {
    let error = run(&mut session(), vec![1.0; 3]).unwrap_err();
    assert!(
        error.message().contains("MMCVDeformConv2d node 'dcn': offset [1, 2, 1, 2] does not fit"),
        "{error}"
    );
}
