// RoIAlign: upright or rotated, on one feature map or a pyramid, and with bins that move.
//
// A thread pools one bin of a run of channels. Pairs are (down, across). The geometry mirrors
// src/ops/roi_align/region.rs, and the counting cost.rs.
#include "bilinear.cuh"
#include "sampling.cuh"

constexpr int MAX_LEVELS = 8;
// With more samples than this along a bin, those that miss the map are skipped.
constexpr float FEW_SAMPLES = 8;
// With more samples than this for each pixel of the map, a bin's average is lost in f32's rounding.
constexpr float MOST_SAMPLES_PER_PIXEL = 1 << 28;
constexpr float MAX_BIN_POINTS = 1 << 24;
constexpr float LOWEST = -0x1.fffffep127f;

struct Level {
    Floats map;
    int height, width;
    float scale;
};

struct Pooling {
    Floats rois, offset, output;
    // Each RoI's image and level, where they are inputs of their own.
    Ints image_indices, routes;
    Level levels[MAX_LEVELS];
    Fault bad_image, crowded_bin, too_many_points;
    // What roi_align_count found. Null if the sampling ratio is fixed, since then the host has counted.
    int* is_refused;
    double most_points;
    int level_count, roi_count, roi_len, images, channels;
    int bins[2];
    int sampling_ratio;
    // `turn` multiplies the angles, and is 0 for upright RoIs.
    float turn, finest_scale, growth, gamma, least_samples;
    bool aligned, widens, takes_max, compares_corners;
};

// Here and below, a RoI comes without its image index.
__device__ Floats roi_at(const Pooling& p, long long index) {
    return p.rois + index * p.roi_len + !p.image_indices;
}

// Negative for NaN.
__device__ long long image_of(const Pooling& p, int index) {
    if (p.image_indices) return p.image_indices[index];
    float image = p.rois[index * p.roi_len];
    return image > -1 ? __float2int_rz(image) : -1;
}

__device__ float side(const Pooling& p, Floats roi, int axis) {
    return p.turn != 0 ? roi[3 - axis] : roi[3 - axis] - roi[1 - axis];
}

// Negative for a RoI that has no map.
__device__ int level_of(const Pooling& p, long long index) {
    if (p.routes) return p.routes[index] >= 0 && p.routes[index] < p.level_count ? p.routes[index] : -1;
    if (p.level_count == 1) return 0;
    Floats roi = roi_at(p, index);
    float level = log2f(sqrtf(side(p, roi, 0) * side(p, roi, 1)) / p.finest_scale + 1e-6f);
    return (int)fminf(fmaxf(level, 0), p.level_count - 1);
}

// One axis of a RoI, in the pixels of its level. The RoI turns about `pivot`, from which `start` counts.
struct Span {
    float pivot, start, size;
};

__device__ Span span_of(const Pooling& p, Floats roi, float scale, int axis) {
    // Rounded as on the CPU, because the number of samples is a step function of the size.
    auto place = [&](float coordinate) { return __fmul_rn(coordinate, scale) - (p.aligned ? 0.5f : 0); };
    auto widen = [&](float size) { return p.widens ? fmaxf(size, 1) : size; };
    float grown = __fmul_rn(side(p, roi, axis), p.growth);
    if (p.turn != 0) {
        float size = widen(grown * scale);
        return {place(roi[1 - axis]), -size / 2, size};
    }
    float low = roi[1 - axis], high = roi[3 - axis], centre = (low + high) / 2;
    if (p.growth != 1) low = centre - grown / 2, high = centre + grown / 2;
    return {0, place(low), widen(place(high) - place(low))};
}

// How far the map's shadow on one of the RoI's axes reaches from its centre.
__device__ float shadow_reach(const Level& level, float sine, float cosine, int axis) {
    float height = (level.height + 1.0f) / 2, width = (level.width + 1.0f) / 2;
    return height * fabsf(axis ? sine : cosine) + width * fabsf(axis ? cosine : sine);
}

// How many of a bin's samples the shadow can hold, with a margin.
__device__ float most_steps(float reach) { return ceilf(fmaxf(reach, 0) * (2 + 2 / FEW_SAMPLES)) + 4; }

// One bin's samples along one axis. Only `count` of them, from `first` on, need to be taken.
struct Steps {
    float origin, step, samples, first;
    int count;

    __device__ float operator[](int index) const { return origin + (first + (index + 0.5f)) * step; }

    __device__ static Steps of(const Pooling& p, Span span, int axis, int bin, float offset) {
        float size = span.size / p.bins[axis], origin = span.start + bin * size;
        float samples = p.sampling_ratio > 0 ? p.sampling_ratio : fmaxf(ceilf(size), p.least_samples);
        if (p.offset) origin += offset * (p.gamma * span.size);
        return {origin, size / samples, samples, 0, __float2int_rz(samples)};
    }

    // One sample beyond each end is kept, because its zero counts towards a maximum.
    __device__ void skip_beyond(float centre, float reach) {
        if (samples <= FEW_SAMPLES) return;
        first = fminf(fmaxf(floorf((centre - reach - origin) / step) - 1, 0), samples - 1);
        float end = fminf(fmaxf(ceilf((centre + reach - origin) / step) + 1, 0), samples);
        // This bound holds even where rounding has made nonsense of the ends.
        count = __float2int_rz(fminf(fmaxf(end - first, 1), fminf(most_steps(reach), samples)));
    }
};

// One block adds up the points that RoIs take when their sizes decide that.
KERNEL(roi_align_count, Pooling) {
    double points = 0;
    bool is_crowded = false;
    for (long long index = threadIdx.x; index < p.roi_count; index += BLOCK) {
        int number = level_of(p, index);
        if (number < 0) continue;
        Floats roi = roi_at(p, index);
        const Level& level = p.levels[number];
        float sine = 0, cosine = 1, in_bin = 1, in_roi = 1;
        if (p.turn != 0) sincosf(roi[4] * p.turn, &sine, &cosine);
        for (int axis = 0; axis < 2; axis++) {
            float bins = p.bins[axis], samples = fmaxf(ceilf(span_of(p, roi, level.scale, axis).size / bins), 1);
            float most = most_steps(shadow_reach(level, sine, cosine, axis));
            if (samples > FEW_SAMPLES) samples = fminf(samples, most);
            in_bin *= samples;
            in_roi *= p.offset ? samples * bins : fminf(samples * bins, most + FEW_SAMPLES * bins);
        }
        if (in_bin > MAX_BIN_POINTS) p.crowded_bin.raise(index);
        is_crowded |= in_bin > MAX_BIN_POINTS;
        points += in_roi;
    }
    points = reduce_block(points, Sum{});
    is_crowded = __syncthreads_or(is_crowded);
    if (threadIdx.x > 0) return;
    if (!is_crowded && points > p.most_points) p.too_many_points.raise(points);
    *p.is_refused = is_crowded || points > p.most_points;
}

KERNEL(roi_align_pool, Pooling) {
    int bins = p.bins[0] * p.bins[1];
    ChannelRun run = ChannelRun::of_thread(p.roi_count, p.channels, bins);
    if (run.channels == 0) return;
    Floats roi = roi_at(p, run.entry);
    Floats output = p.output + (run.entry * p.channels + run.channel) * bins + run.point;
    long long image = image_of(p, run.entry);
    int number = level_of(p, run.entry);
    if (number < 0 || image < 0 || image >= p.images) {
        for (int channel = 0; channel < run.channels; channel++) output.set(channel * bins, 0);
        if (number >= 0) p.bad_image.raise(run.entry);
        return;
    }

    const Level& level = p.levels[number];
    Span tall = span_of(p, roi, level.scale, 0), wide = span_of(p, roi, level.scale, 1);
    float sine = 0, cosine = 1;
    if (p.turn != 0) sincosf(roi[4] * p.turn, &sine, &cosine);
    // Offsets come as x, then y.
    auto offset = [&](int axis) { return p.offset ? p.offset[(2 * run.entry + 1 - axis) * bins + run.point] : 0; };
    Steps down = Steps::of(p, tall, 0, run.point / p.bins[1], offset(0));
    Steps across = Steps::of(p, wide, 1, run.point % p.bins[1], offset(1));
    if (p.sampling_ratio == 0) {
        // The map's shadow on each of the RoI's axes.
        float y = (level.height - 1) / 2.0f - tall.pivot, x = (level.width - 1) / 2.0f - wide.pivot;
        down.skip_beyond(y * cosine + x * sine, shadow_reach(level, sine, cosine, 0));
        across.skip_beyond(x * cosine - y * sine, shadow_reach(level, sine, cosine, 1));
        if (*p.is_refused) down.count = 0;
    }

    int area = level.height * level.width;
    if (!p.takes_max && down.samples * across.samples > MOST_SAMPLES_PER_PIXEL * area) down.count = 0;
    Floats planes = level.map + ((int)image * p.channels + run.channel) * area;
    float pooled[RUN];
    bool is_zero = !p.takes_max || (p.compares_corners && (down.samples == 0 || across.samples == 0));
    for (float& value : pooled) value = is_zero ? 0 : LOWEST;
    for (int i = 0; i < down.count; i++) {
        for (int j = 0; j < across.count; j++) {
            float y = down[i] * cosine - across[j] * sine + tall.pivot;
            float x = down[i] * sine + across[j] * cosine + wide.pivot;
            bool is_near = y >= -1 && y <= level.height && x >= -1 && x <= level.width;
            Bilinear point = is_near ? Bilinear::clamped(y, x, level.height, level.width) : Bilinear::nothing();
#pragma unroll
            for (int channel = 0; channel < RUN; channel++) {
                if (channel >= run.channels) break;
                Floats plane = planes + channel * area;
                float sample = p.compares_corners ? point.largest_term(plane) : point.sample(plane);
                pooled[channel] = p.takes_max ? fmaxf(pooled[channel], sample) : pooled[channel] + sample;
            }
        }
    }
    float scale = p.takes_max ? 1 : 1 / fmaxf(down.samples * across.samples, 1);
#pragma unroll
    for (int channel = 0; channel < RUN; channel++) {
        if (channel < run.channels) output.set(channel * bins, pooled[channel] * scale);
    }
}

// src/ops/roi_align/pyramid_plugin.rs explains the fields, and has the same steps.
struct Placement {
    float image[2];
    float first_area, bins, sampling_ratio;
    int transform;
    bool is_absolute, has_y_first, counts_ends;
};

struct Placing {
    Placement placement;
    Floats rois;
    float* corners;
    int *image_indices, *levels;
    float maps[4][2];
    int count, per_image;
};

// A thread for each RoI of PyramidROIAlign_TRT.
KERNEL(roi_align_place, Placing) {
    if (thread_index() >= p.count) return;
    const Placement& rule = p.placement;
    int index = thread_index(), level = 0;
    float low[2], high[2], area = 1;
    for (int axis = 0; axis < 2; axis++) {
        Floats ends = p.rois + (4 * index + (rule.has_y_first ? axis : 1 - axis));
        float unit = rule.is_absolute ? rule.image[axis] : 1;
        low[axis] = fmaxf(fminf(fminf(ends[0], ends[2]), unit), 0) / unit;
        high[axis] = fmaxf(fminf(fmaxf(ends[0], ends[2]), unit), 0) / unit;
        area *= high[axis] - low[axis] + (rule.counts_ends ? 1 / rule.image[axis] : 0);
    }
    for (float bound = rule.first_area; level < 3 && area > bound; bound *= 4) level++;
    for (int axis = 0; axis < 2; axis++) {
        float scale = p.maps[level][axis] - (rule.transform < 0);
        float start = __fmul_rn(low[axis], scale), end = __fmul_rn(high[axis], scale);
        if (rule.transform < 0) {
            float half_bin = rule.bins > 1 ? (end - start) / (rule.bins - 1) / 2 : 0;
            end = rule.bins > 1 ? end + half_bin : start;
            start -= half_bin;
        } else if (rule.transform == 0) {
            float bin = (end - start) / rule.bins;
            float half_step = bin / (rule.sampling_ratio > 0 ? rule.sampling_ratio : fmaxf(ceilf(bin), 1)) / 2;
            start -= half_step, end -= half_step;
        }
        p.corners[4 * index + 1 - axis] = start, p.corners[4 * index + 3 - axis] = end;
    }
    p.image_indices[index] = index / p.per_image, p.levels[index] = level;
}
