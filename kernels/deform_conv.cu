// Deformable convolution's samples, as the columns that cuBLAS multiplies by the weight.
//
// A pixel has one column for each group: its samples by tap and then channel, a 1 for the bias, and zeros.
#include "bilinear.cuh"

struct Axis {
    int input, output, kernel, stride, padding, dilation;

    __device__ float position(int pixel, int tap) const {
        return (long long)pixel * stride + (long long)tap * dilation - padding;
    }
};

struct Sample {
    // Each starts at the chunk's first image. The input's channels come last.
    Floats input, offset, mask, columns;
    Axis y, x;
    int channels, groups, deform_groups;
    // A slice is a run of channels that share their group and their deform group.
    int slice_channels;
    int depth;
    int images, first_pixel, pixels;
    int points_per_block;
};

// One slice of one tap of one output pixel.
struct Point {
    Bilinear bilinear;
    int source, destination;
};

// Pixels vary fastest, so that neighbouring threads read neighbouring offsets.
__device__ Point locate(const Sample& p, int index) {
    int taps = p.y.kernel * p.x.kernel, slices = p.channels / p.slice_channels;
    int local_pixel = index % p.pixels, tap = index / p.pixels % taps;
    int channel = index / p.pixels / taps % slices * p.slice_channels, image = index / p.pixels / taps / slices;

    int plane = p.y.output * p.x.output, pixel = p.first_pixel + local_pixel;
    int field = (image * p.deform_groups + channel / (p.channels / p.deform_groups)) * taps + tap;
    float y = p.y.position(pixel / p.x.output, tap / p.x.kernel) + p.offset[2 * field * plane + pixel];
    float x = p.x.position(pixel % p.x.output, tap % p.x.kernel) + p.offset[(2 * field + 1) * plane + pixel];
    float mask = p.mask ? p.mask[field * plane + pixel] : 1;

    int group_channels = p.channels / p.groups;
    int column = (image * p.pixels + local_pixel) * p.groups + channel / group_channels;
    return {
        Bilinear::with_zeros(y, x, p.y.input, p.x.input).scaled(mask),
        image * p.y.input * p.x.input * p.channels + channel,
        column * p.depth + tap * group_channels + channel % group_channels,
    };
}

// The block locates its points once, and then spreads their channels over its threads, N at a time.
template <typename T, int N>
__device__ void sample(const Sample& p) {
    __shared__ Point points[BLOCK];
    int total = p.images * p.pixels * p.y.kernel * p.x.kernel * (p.channels / p.slice_channels);
    int first = blockIdx.x * p.points_per_block, count = min(p.points_per_block, total - first);
    if (threadIdx.x < count) points[threadIdx.x] = locate(p, first + threadIdx.x);
    __syncthreads();

    int vectors = p.slice_channels / N;
    for (int item = threadIdx.x; item < count * vectors; item += BLOCK) {
        const Point& point = points[item / vectors];
        int channel = item % vectors * N;
        Wide<float, N> sums = point.bilinear.sample_wide<T, N>(p.input.as<T>() + point.source + channel, p.channels);
        Wide<T, N> rounded;
        for (int i = 0; i < N; i++) store(rounded.values[i], sums.values[i]);
        *reinterpret_cast<Wide<T, N>*>(p.columns.as<T>() + point.destination + channel) = rounded;
    }
}

KERNEL(deform_conv_sample, Sample) { p.input.is_half ? sample<Half, 1>(p) : sample<float, 1>(p); }

KERNEL(deform_conv_sample_wide, Sample) { p.input.is_half ? sample<Half, 8>(p) : sample<float, 4>(p); }

struct Tails {
    Floats matrix;
    // What comes first in each row's tail, or null for `constant`.
    Floats leading;
    float constant;
    int rows, start, depth;
};

// Fills each row from `start` on. With the bias in the weight's rows and 1 in the columns, cuBLAS adds it.
KERNEL(deform_conv_tails, Tails) {
    if (thread_index() >= p.rows) return;
    Floats row = p.matrix + thread_index() * p.depth;
    row.set(p.start, p.leading ? p.leading[thread_index()] : p.constant);
    for (int i = p.start + 1; i < p.depth; i++) row.set(i, 0);
}
