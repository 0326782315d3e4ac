// The layers between convolutions, on maps whose channels come last. A thread takes 16 bytes of channels where
// their count allows, and otherwise one value.
#include "bilinear.cuh"

// Calls `body<T, N>(p)` for the output's type and width.
#define BY_WIDTH(body, is_half, is_wide) \
    ((is_half) ? ((is_wide) ? body<Half, 8>(p) : body<Half, 1>(p)) \
               : ((is_wide) ? body<float, 4>(p) : body<float, 1>(p)))

template <int N, typename T>
__device__ Wide<float, N> load_wide(const T* from) {
    Wide<T, N> stored = *reinterpret_cast<const Wide<T, N>*>(from);
    Wide<float, N> read;
    for (int i = 0; i < N; i++) read.values[i] = to_float(stored.values[i]);
    return read;
}

struct Output {
    Floats values;
    int shape[4];
    bool is_wide;
};

// This thread's N values of the output.
template <typename T, int N>
struct Place {
    int index, image, row, column, channel;

    __device__ static bool exists(const Output& output) {
        return thread_index() * N < (long long)output.shape[0] * output.shape[1] * output.shape[2] * output.shape[3];
    }

    __device__ explicit Place(const Output& output) : index(thread_index() * N) {
        unsigned pixel = (unsigned)index / output.shape[3], line = pixel / output.shape[2];
        channel = index - pixel * output.shape[3];
        column = pixel - line * output.shape[2];
        image = line / output.shape[1];
        row = line - image * output.shape[1];
    }

    __device__ void write(const Output& output, const Wide<float, N>& values) const {
        store_wide(output.values.as<T>() + index, values);
    }
};

struct Operand {
    Floats values;
    int strides[4];
    // Later ones read as 0.
    int channels;
    bool is_wide;

    template <typename T, int N>
    __device__ Wide<float, N> at(const Place<T, N>& place) const {
        int pixel = place.image * strides[0] + place.row * strides[1] + place.column * strides[2];
        if (is_wide && values.is_half) return load_wide<N>(values.as<Half>() + pixel + place.channel);
        if (is_wide) return load_wide<N>(values.as<float>() + pixel + place.channel);
        Wide<float, N> read;
        for (int i = 0; i < N; i++) {
            read.values[i] = place.channel + i < channels ? values[pixel + (place.channel + i) * strides[3]] : 0;
        }
        return read;
    }
};

struct Combine {
    Output output;
    // Only the first is always there.
    Operand operands[3];
    float slope, low, high;
    bool multiplies;
};

template <typename T, int N>
__device__ void combine(const Combine& p) {
    if (!Place<T, N>::exists(p.output)) return;
    Place<T, N> place(p.output);
    Wide<float, N> result = p.operands[0].at(place), second = {}, third = {};
    if (p.operands[1].values) second = p.operands[1].at(place);
    if (p.operands[2].values) third = p.operands[2].at(place);
    for (int i = 0; i < N; i++) {
        float value = p.multiplies ? result.values[i] * second.values[i] : result.values[i] + second.values[i];
        value += third.values[i];
        value = value < 0 ? value * p.slope : value;
        value = value < p.low ? p.low : value;
        result.values[i] = value > p.high ? p.high : value;
    }
    place.write(p.output, result);
}

KERNEL(channels_last_combine, Combine) { BY_WIDTH(combine, p.output.values.is_half, p.output.is_wide); }

constexpr int MOST_PARTS = 8;

struct Join {
    Output output;
    const void* parts[MOST_PARTS];
    // Each part's first channel in the output, and then the count of them all.
    int starts[MOST_PARTS + 1];
};

template <typename T, int N>
__device__ void join(const Join& p) {
    if (!Place<T, N>::exists(p.output)) return;
    int index = thread_index() * N, pixel = (unsigned)index / p.output.shape[3];
    int channel = index - pixel * p.output.shape[3], part = 0;
    while (channel >= p.starts[part + 1]) part++;
    int source = pixel * (p.starts[part + 1] - p.starts[part]) + channel - p.starts[part];
    using Bits = Wide<T, N>;
    *reinterpret_cast<Bits*>(p.output.values.as<T>() + index) =
        *reinterpret_cast<const Bits*>(static_cast<const T*>(p.parts[part]) + source);
}

KERNEL(channels_last_join, Join) { BY_WIDTH(join, p.output.values.is_half, p.output.is_wide); }

struct Window {
    int input, kernel, stride, padding;

    __device__ int first(int place) const { return max((long long)place * stride - padding, 0LL); }
    __device__ int end(int place) const { return min((long long)place * stride - padding + kernel, (long long)input); }
};

constexpr unsigned MINUS_INFINITY = 0xff800000;

struct Pool {
    Output output;
    Floats input;
    Window y, x;
    bool averages, counts_padding;
};

template <typename T, int N>
__device__ void pool(const Pool& p) {
    if (!Place<T, N>::exists(p.output)) return;
    Place<T, N> place(p.output);
    int top = p.y.first(place.row), bottom = p.y.end(place.row);
    int left = p.x.first(place.column), right = p.x.end(place.column);
    Wide<float, N> result;
    for (float& value : result.values) value = p.averages ? 0 : __uint_as_float(MINUS_INFINITY);
    for (int row = top; row < bottom; row++) {
        int first_pixel = (place.image * p.y.input + row) * p.x.input;
        const T* line = p.input.as<T>() + (first_pixel * p.output.shape[3] + place.channel);
#pragma unroll 3
        for (int column = left; column < right; column++) {
            Wide<float, N> pixel = load_wide<N>(line + column * p.output.shape[3]);
            for (int i = 0; i < N; i++) {
                float& value = result.values[i];
                value = p.averages ? value + pixel.values[i] : fmaxf(value, pixel.values[i]);
            }
        }
    }
    if (p.averages) {
        float count = p.counts_padding ? (float)p.y.kernel * p.x.kernel : (bottom - top) * (right - left);
        for (float& value : result.values) value /= count;
    }
    place.write(p.output, result);
}

KERNEL(channels_last_pool, Pool) { BY_WIDTH(pool, p.input.is_half, p.output.is_wide); }

// Sums each run of pixels. A block takes `lanes` vectors of one run's channels.
struct SumPixels {
    // [images, pixels, channels] and [images, runs, channels].
    Floats input, output;
    int pixels, channels, runs, run_pixels, lanes;
    float scale;
    bool is_wide;
};

template <typename T, int N>
__device__ void sum_pixels(const SumPixels& p) {
    __shared__ float partial[BLOCK * N];
    int columns = (p.channels / N - 1) / p.lanes + 1, rows = BLOCK / p.lanes;
    int first_channel = blockIdx.x % columns * p.lanes * N, run = blockIdx.x / columns % p.runs;
    int image = blockIdx.x / columns / p.runs, channel = first_channel + threadIdx.x % p.lanes * N;
    int start = run * p.run_pixels, count = channel < p.channels ? min(p.run_pixels, p.pixels - start) : 0;
    Wide<float, N> sums = {};
#pragma unroll 4
    for (int pixel = threadIdx.x / p.lanes; pixel < count; pixel += rows) {
        int source = (image * p.pixels + start + pixel) * p.channels + channel;
        Wide<float, N> read = load_wide<N>(p.input.as<T>() + source);
        for (int i = 0; i < N; i++) sums.values[i] += read.values[i];
    }
    for (int i = 0; i < N; i++) partial[threadIdx.x * N + i] = sums.values[i];
    __syncthreads();
    if (threadIdx.x >= min(p.lanes * N, p.channels - first_channel)) return;
    float total = 0;
    for (int row = 0; row < rows; row++) total += partial[row * p.lanes * N + threadIdx.x];
    p.output.set((image * p.runs + run) * p.channels + first_channel + threadIdx.x, total * p.scale);
}

KERNEL(channels_last_sum_pixels, SumPixels) { BY_WIDTH(sum_pixels, p.input.is_half, p.is_wide); }

// Where an output's index lies in the input, rounded as ONNX Runtime rounds it.
struct Mapping {
    int input;
    float shift, factor, divisor;

    __device__ float position(int index) const { return __fdiv_rn(__fmul_rn(index + shift, factor), divisor) - shift; }
    __device__ int nearest(int index) const { return min(__float2int_rd(position(index)), input - 1); }
};

struct Resize {
    Output output;
    Floats input;
    Mapping images, y, x, channels;
    bool is_linear;
};

template <typename T, int N>
__device__ void resize(const Resize& p) {
    if (!Place<T, N>::exists(p.output)) return;
    Place<T, N> place(p.output);
    int channels = p.channels.input, channel = N > 1 ? place.channel : p.channels.nearest(place.channel);
    const T* image = p.input.as<T>() + (p.images.nearest(place.image) * p.y.input * p.x.input * channels + channel);
    if (p.is_linear) {
        Bilinear point = Bilinear::clamped(p.y.position(place.row), p.x.position(place.column), p.y.input, p.x.input);
        place.write(p.output, point.sample_wide<T, N>(image, channels));
    } else {
        int pixel = p.y.nearest(place.row) * p.x.input + p.x.nearest(place.column);
        place.write(p.output, load_wide<N>(image + pixel * channels));
    }
}

KERNEL(channels_last_resize, Resize) { BY_WIDTH(resize, p.input.is_half, p.output.is_wide); }
