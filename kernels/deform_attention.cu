// Multi-scale deformable attention and DCNv3. A thread sums the points of one head, for one load's channels.
#include "bilinear.cuh"

// The value is [images, pixels, heads, channels], and the weights are [images, queries, heads, points].
struct Sums {
    Floats value, locations, weights, output;
    int pixels, heads, channels, queries, points;
    // Of the output.
    int elements;
    // Whether 16-byte loads fit the channels.
    bool is_wide;
};

template <typename T, int N>
struct Head {
    const Sums& p;
    // `index` counts the heads of all queries and images.
    int index, channel;
    Wide<float, N> sums = {};

    __device__ Head(const Sums& p, int element) : p(p), index(element / p.channels), channel(element % p.channels) {}

    __device__ int query() const { return index / p.heads % p.queries; }

    // Axis 0 is y, which a location holds second.
    __device__ float location(int point, int axis) const { return p.locations[2 * (index * p.points + point) + 1 - axis]; }

    __device__ float weight(int point) const { return p.weights[index * p.points + point]; }

    // The point's map starts at pixel `first`.
    __device__ void add(float weight, int first, Bilinear corners) {
        int pixel = index / p.heads / p.queries * p.pixels + first;
        const T* map = p.value.as<T>() + (pixel * p.heads + index % p.heads) * p.channels + channel;
        Wide<float, N> sample = corners.sample_wide<T, N>(map, p.heads * p.channels);
        for (int i = 0; i < N; i++) sums.values[i] += weight * sample.values[i];
    }

    // Adds one level's share of the points, whose locations span its map from 0 to 1.
    __device__ void add_level(int level, int levels, int height, int width, int first) {
        int points = p.points / levels;
        for (int point = level * points; point < (level + 1) * points; point++) {
            float y = location(point, 0) * height - 0.5f, x = location(point, 1) * width - 0.5f;
            add(weight(point), first, Bilinear::with_zeros(y, x, height, width));
        }
    }
};

template <typename T, int N, typename Op>
__device__ void sum_head(const Op& op) {
    if (thread_index() * N >= op.sums.elements) return;
    int element = thread_index() * N;
    Head<T, N> head(op.sums, element);
    op.add_points(head);
    Wide<T, N> rounded;
    for (int i = 0; i < N; i++) store(rounded.values[i], head.sums.values[i]);
    *reinterpret_cast<Wide<T, N>*>(op.sums.output.template as<T>() + element) = rounded;
}

template <typename Op>
__device__ void sum_heads(const Op& op) {
    if (op.sums.value.is_half) {
        op.sums.is_wide ? sum_head<Half, 8>(op) : sum_head<Half, 1>(op);
    } else {
        op.sums.is_wide ? sum_head<float, 4>(op) : sum_head<float, 1>(op);
    }
}

struct Attention {
    Sums sums;
    Ints shapes, starts;
    Fault bad_level;
    int levels;

    template <typename Head>
    __device__ void add_points(Head& head) const {
        for (int level = 0; level < levels; level++) {
            long long height = shapes[2 * level], width = shapes[2 * level + 1], start = starts[level];
            // Each is from 0 to 2^31 - 1 if no higher bit is set.
            if ((height | width | start) >> 31 || start + height * width > sums.pixels) return bad_level.raise(level);
            head.add_level(level, levels, height, width, start);
        }
    }
};

KERNEL(deform_attention_levels, Attention) { sum_heads(p); }

// The locations are offsets in pixels from reference points, and the weights are logits.
struct Relative {
    Sums sums;
    Ints shapes;
    Floats references;
    Fault bad_level;
    int levels, reference_count;

    template <typename Head>
    __device__ void add_points(Head& head) const {
        float most = head.weight(0), total = 0;
        for (int point = 1; point < sums.points; point++) most = fmaxf(most, head.weight(point));
        Floats own = references + 2LL * (head.index / sums.heads) * reference_count;
        int points = sums.points / levels, start = 0;
        for (int level = 0; level < levels; level++) {
            long long height = shapes[2 * level], width = shapes[2 * level + 1];
            // Each is from 0 to 2^31 - 1 if no higher bit is set.
            if ((height | width) >> 31 || start + height * width > sums.pixels) return bad_level.raise(level);
            for (int point = level * points; point < (level + 1) * points; point++) {
                Floats reference = own + 2 * (point % reference_count);
                float y = reference[1] * height + head.location(point, 0) - 0.5f;
                float x = reference[0] * width + head.location(point, 1) - 0.5f;
                float weight = expf(head.weight(point) - most);
                head.add(weight, start, Bilinear::with_zeros(y, x, height, width));
                total += weight;
            }
            start += height * width;
        }
        for (float& sum : head.sums.values) sum /= total;
    }
};

KERNEL(deform_attention_relative, Relative) { sum_heads(p); }

constexpr int MOST_LEVELS = 16;

// The host has checked the levels.
struct Traced {
    Sums sums;
    struct Level {
        int height, width, first;
    } table[MOST_LEVELS];
    int levels;

    template <typename Head>
    __device__ void add_points(Head& head) const {
        for (int level = 0; level < levels; level++) {
            head.add_level(level, levels, table[level].height, table[level].width, table[level].first);
        }
    }
};

KERNEL_OF_64_REGISTERS(deform_attention_traced, Traced) { sum_heads(p); }

// Pairs are (height, width).
struct Dcnv3 {
    Sums sums;
    int map[2], kernel[2], stride[2], dilation[2];
    // Where the first tap lies, with no offset, for the first output pixel.
    float shift[2];
    float offset_scale;
    // Of the output.
    int columns;
    // The tap that is left out, or a number beyond them all.
    int skipped;

    template <typename Head>
    __device__ void add_points(Head& head) const {
        int pixel[2] = {head.query() / columns, head.query() % columns};
        for (int point = 0; point < sums.points; point++) {
            // Taps run down each column.
            int index = point + (point >= skipped), tap[2] = {index % kernel[0], index / kernel[0]};
            auto position = [&](int axis) {
                float origin = (float)pixel[axis] * stride[axis] + shift[axis];
                return origin + offset_scale * ((float)tap[axis] * dilation[axis] + head.location(point, axis));
            };
            head.add(head.weight(point), 0, Bilinear::with_zeros(position(0), position(1), map[0], map[1]));
        }
    }
};

KERNEL(deform_attention_dcnv3, Dcnv3) { sum_heads(p); }
