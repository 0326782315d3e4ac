// Deformable convolution's samples, as the columns that cuBLAS multiplies by the weight.
//
// A pixel has one column for each group: its samples by tap and then channel.
#include "bilinear.cuh"

struct Axis {
    int input, output, kernel, stride, padding, dilation;

    __device__ float position(int pixel, int tap) const {
        return (long long)pixel * stride + (long long)tap * dilation - padding;
    }
};

// A map of offsets or of masks, and its strides.
struct Field {
    Floats values;
    int image, channel, pixel;

    __device__ float at(int in_image, int in_channel, int in_pixel) const {
        return values[in_image * image + in_channel * channel + in_pixel * pixel];
    }
};

struct Sample {
    // Each starts at the chunk's first image. The input's channels come last.
    Floats input, columns;
    Field offset, mask;
    Axis y, x;
    int channels, groups, deform_groups;
    // A slice is a run of channels that share their group and their deform group.
    int slice_channels;
    int images, first_pixel, pixels;
    int points_per_block;
    // Whether the mask is the sigmoid of what is stored.
    bool has_logits;
};

// One slice of one tap of one output pixel.
struct Point {
    Bilinear bilinear;
    int source, destination;
};

// Points go in the columns' order. A pixel's taps mostly share their neighbours in the input, too.
__device__ Point locate(const Sample& p, int index) {
    int taps = p.y.kernel * p.x.kernel, slices = p.channels / p.slice_channels;
    int channel = index % slices * p.slice_channels, tap = index / slices % taps, place = index / slices / taps;
    int image = place / p.pixels, pixel = p.first_pixel + place % p.pixels;

    int field = channel / (p.channels / p.deform_groups) * taps + tap;
    float y = p.y.position(pixel / p.x.output, tap / p.x.kernel) + p.offset.at(image, 2 * field, pixel);
    float x = p.x.position(pixel % p.x.output, tap % p.x.kernel) + p.offset.at(image, 2 * field + 1, pixel);
    float mask = p.mask.values ? p.mask.at(image, field, pixel) : 1;
    if (p.has_logits) mask = 1 / (1 + expf(-mask));

    int group_channels = p.channels / p.groups, column = place * p.groups + channel / group_channels;
    return {
        Bilinear::with_zeros(y, x, p.y.input, p.x.input).scaled(mask),
        image * p.y.input * p.x.input * p.channels + channel,
        (column * taps + tap) * group_channels + channel % group_channels,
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
        store_wide(p.columns.as<T>() + point.destination + channel, sums);
    }
}

KERNEL(deform_conv_sample, Sample) { p.input.is_half ? sample<Half, 1>(p) : sample<float, 1>(p); }

KERNEL(deform_conv_sample_wide, Sample) { p.input.is_half ? sample<Half, 8>(p) : sample<float, 4>(p); }

// The output is [images, channels, pixels], and the mask [images, pixels].
struct Masking {
    Floats mask, output;
    int count, channels, pixels;
};

KERNEL(deform_conv_clear_masked, Masking) {
    if (thread_index() >= p.count) return;
    int index = thread_index();
    if (!(p.mask[index / p.pixels / p.channels * p.pixels + index % p.pixels] > 0)) p.output.set(index, 0);
}
