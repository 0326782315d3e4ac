// Stands in for the convolutions that we ask of libcudnn. Descriptors of other layouts are taken, but not run.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "machine.h"
#include "tf32.h"

namespace simulator {
namespace {

// cudnnStatus_t, cudnnDataType_t, cudnnTensorFormat_t, cudnnMathType_t and cudnnActivationMode_t.
enum Status { SUCCESS, NOT_INITIALIZED = 1001, BAD_PARAM = 2000, NOT_SUPPORTED = 3000 };
enum Type { F32 = 0, F16 = 2 };
enum Format { CHANNELS_LAST = 1 };
enum Math { FMA = 3 };
enum Mode { RELU = 1, IDENTITY = 5 };
constexpr int CROSS_CORRELATION = 1, PRECOMPUTED_GEMM = 1;
constexpr size_t WORKSPACE_BYTES = 48;

struct Handle {
    int device;
    Stream* stream;
};

// Of a tensor or a filter.
struct Shape {
    int format, type;
    long long count, channels, height, width;

    long long len() const { return count * channels * height * width; }
    bool operator==(const Shape& other) const { return memcmp(this, &other, sizeof other) == 0; }
};

struct Window {
    std::array<long long, 2> padding, stride, dilation;
    int groups = 1, math = 0;

    long long output(int axis, long long input, long long kernel) const {
        return (input + 2 * padding[axis] - dilation[axis] * (kernel - 1) - 1) / stride[axis] + 1;
    }
};

struct Tensor {
    Shape shape;
    void* start;

    bool is_reachable(int device) const { return reachable({start, shape.len() * (shape.type == F16 ? 2ul : 4)}, device); }
    float get(long long index) const { return shape.type == F16 ? (float)((_Float16*)start)[index] : ((float*)start)[index]; }

    void set(long long index, float value) const {
        shape.type == F16 ? (void)(((_Float16*)start)[index] = value) : (void)(((float*)start)[index] = value);
    }

    std::vector<float> factors(bool is_tf32) const {
        std::vector<float> values(shape.len());
        for (size_t index = 0; index < values.size(); index++) values[index] = is_tf32 ? to_tf32(get(index)) : get(index);
        return values;
    }
};

// An absent bias or residual is null.
struct Convolution {
    Tensor input, weight, output, bias, residual;
    Window window;
    bool rectifies;

    bool fits() const {
        const Shape &x = input.shape, &w = weight.shape, &y = output.shape;
        return x.type == w.type && x.type == y.type && x.count == y.count && x.channels == w.channels * window.groups &&
               y.channels == w.count && w.count % window.groups == 0 && y.height == window.output(0, x.height, w.height) &&
               y.width == window.output(1, x.width, w.width) && (!residual.start || residual.shape == y) &&
               (!bias.start || bias.shape == Shape{y.format, y.type, 1, y.channels, 1, 1});
    }

    void run() const {
        const Shape &x = input.shape, &w = weight.shape, &y = output.shape;
        bool is_tf32 = x.type == F32 && window.math != FMA;
        std::vector<float> values = input.factors(is_tf32), weights = weight.factors(is_tf32);
        for (long long index = 0; index < y.len(); index++) {
            long long channel = index % y.channels, pixel = index / y.channels, image = pixel / y.width / y.height;
            float sum = 0;
            for (long long tap = 0; tap < w.height * w.width; tap++) {
                long long row = pixel / y.width % y.height * window.stride[0] + tap / w.width * window.dilation[0] - window.padding[0];
                long long column = pixel % y.width * window.stride[1] + tap % w.width * window.dilation[1] - window.padding[1];
                if (row < 0 || row >= x.height || column < 0 || column >= x.width) continue;
                const float* source = &values[((image * x.height + row) * x.width + column) * x.channels];
                source += channel / (w.count / window.groups) * w.channels;
                const float* factors = &weights[(channel * w.height * w.width + tap) * w.channels];
                for (long long i = 0; i < w.channels; i++) sum += source[i] * factors[i];
            }
            sum += (bias.start ? bias.get(channel) : 0) + (residual.start ? residual.get(index) : 0);
            output.set(index, rectifies && sum < 0 ? 0 : sum);
        }
    }

    Status queue(Handle* handle, Range workspace) const {
        std::lock_guard guard(lock);
        int device = handle->device;
        if (device != current_device || !handle->stream || handle->stream->device != device) return NOT_INITIALIZED;
        if (input.shape.format != CHANNELS_LAST || weight.shape.format != CHANNELS_LAST) return NOT_SUPPORTED;
        if (!fits() || workspace.bytes < WORKSPACE_BYTES) return BAD_PARAM;
        handle->stream->push([*this, device, workspace] {
            for (const Tensor& tensor : {input, weight, output, bias, residual}) {
                if (tensor.start && !tensor.is_reachable(device)) return "a cuDNN tensor is out of bounds";
            }
            if (!reachable(workspace, device)) return "cuDNN's workspace is out of bounds";
            poison(workspace);
            run();
            return "";
        });
        return SUCCESS;
    }
};

Status describe(Shape* shape, Shape given) {
    return std::min({given.count, given.channels, given.height, given.width}) < 1 ? BAD_PARAM : (*shape = given, SUCCESS);
}

}  // namespace

extern "C" {

Status cudnnCreate(Handle** handle) {
    if (current_device == HOST) return NOT_INITIALIZED;
    return *handle = new Handle{current_device, nullptr}, SUCCESS;
}

Status cudnnDestroy(Handle* handle) { return delete handle, SUCCESS; }
Status cudnnSetStream(Handle* handle, Stream* stream) { return handle->stream = stream, SUCCESS; }

Status cudnnCreateTensorDescriptor(Shape** shape) { return *shape = new Shape{}, SUCCESS; }
Status cudnnCreateFilterDescriptor(Shape** shape) { return *shape = new Shape{}, SUCCESS; }
Status cudnnCreateConvolutionDescriptor(Window** window) { return *window = new Window{}, SUCCESS; }
Status cudnnCreateActivationDescriptor(int** mode) { return *mode = new int{}, SUCCESS; }
Status cudnnDestroyTensorDescriptor(Shape* shape) { return delete shape, SUCCESS; }
Status cudnnDestroyFilterDescriptor(Shape* shape) { return delete shape, SUCCESS; }
Status cudnnDestroyConvolutionDescriptor(Window* window) { return delete window, SUCCESS; }
Status cudnnDestroyActivationDescriptor(int* mode) { return delete mode, SUCCESS; }

Status cudnnSetTensor4dDescriptor(Shape* shape, int format, int type, int count, int channels, int height, int width) {
    return describe(shape, {format, type, count, channels, height, width});
}

Status cudnnSetFilter4dDescriptor(Shape* shape, int type, int format, int count, int channels, int height, int width) {
    return describe(shape, {format, type, count, channels, height, width});
}

Status cudnnSetConvolution2dDescriptor(Window* window, int pad_y, int pad_x, int step_y, int step_x, int gap_y, int gap_x,
                                       int mode, int) {
    if (std::min(pad_y, pad_x) < 0 || std::min({step_y, step_x, gap_y, gap_x}) < 1) return BAD_PARAM;
    *window = {{pad_y, pad_x}, {step_y, step_x}, {gap_y, gap_x}, window->groups, window->math};
    return mode == CROSS_CORRELATION ? SUCCESS : NOT_SUPPORTED;
}

Status cudnnSetConvolutionGroupCount(Window* window, int groups) { return window->groups = groups, SUCCESS; }
Status cudnnSetConvolutionMathType(Window* window, int math) { return window->math = math, SUCCESS; }
Status cudnnSetActivationDescriptor(int* mode, int given, int, double) { return *mode = given, SUCCESS; }

Status cudnnGetConvolutionForwardWorkspaceSize(Handle*, Shape*, Shape*, Window*, Shape*, int, size_t* bytes) {
    return *bytes = WORKSPACE_BYTES, SUCCESS;
}

Status cudnnConvolutionForward(Handle* handle, const float* alpha, Shape* x, void* input, Shape* w, void* weight,
                               Window* window, int, void* workspace, size_t bytes, const float* beta, Shape* y, void* output) {
    if (*alpha != 1 || *beta != 0) return NOT_SUPPORTED;
    return Convolution{{*x, input}, {*w, weight}, {*y, output}, {}, {}, *window, false}.queue(handle, {workspace, bytes});
}

Status cudnnConvolutionBiasActivationForward(Handle* handle, const float* alpha, Shape* x, void* input, Shape* w, void* weight,
                                             Window* window, int algorithm, void* workspace, size_t bytes,
                                             const float* residual_factor, Shape* z, void* residual, Shape* b, void* bias,
                                             const int* mode, Shape* y, void* output) {
    if (!residual || !bias) return BAD_PARAM;
    // It declines dilation, as some releases do for some shapes, so that the way round is tested too.
    bool is_known = (*mode == RELU || (*mode == IDENTITY && algorithm == PRECOMPUTED_GEMM)) && window->dilation[0] == 1;
    if (!is_known || *alpha != 1 || (*residual_factor != 0 && *residual_factor != 1)) return NOT_SUPPORTED;
    Tensor added{*z, *residual_factor == 0 ? nullptr : residual};
    bool rectifies = *mode == RELU || getenv("SIMULATOR_CUDNN_ALWAYS_RECTIFIES");
    Convolution convolution{{*x, input}, {*w, weight}, {*y, output}, {*b, bias}, added, *window, rectifies};
    return convolution.queue(handle, {workspace, bytes});
}

}  // extern "C"
}  // namespace simulator
