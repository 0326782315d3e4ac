// mmcv's poolings over boxes that are not RoIAlign. A thread takes one value of a run of channels.
#include "bilinear.cuh"
#include "sampling.cuh"

constexpr int SIDES = 4;
constexpr float LOWEST = -0x1.fffffep127f;

struct Borders {
    Floats input, boxes, output;
    // The channels are those of each side.
    int images, channels, height, width, box_count, steps;
};

// The sides are top, left, bottom and right.
KERNEL(pooling_borders, Borders) {
    ChannelRun run = ChannelRun::of_thread(p.images, p.channels, p.box_count * SIDES);
    if (run.channels == 0) return;
    int side = run.point % SIDES, area = p.height * p.width;
    Floats box = p.boxes + 4 * (run.entry * p.box_count + run.point / SIDES);
    Floats planes = p.input + ((run.entry * SIDES + side) * p.channels + run.channel) * area;
    float x = box[side & 2], y = box[(side & 2) + 1];
    float step = (box[2 + side % 2] - box[side % 2]) / p.steps * (side < 2 ? 1 : -1);
    float maxima[RUN];
    for (float& most : maxima) most = LOWEST;
    for (int index = 0; index <= p.steps; index++) {
        bool is_near = y >= -1 && y <= p.height && x >= -1 && x <= p.width;
        Bilinear point = is_near ? Bilinear::clamped(y, x, p.height, p.width) : Bilinear::nothing();
#pragma unroll
        for (int channel = 0; channel < RUN; channel++) {
            if (channel < run.channels) maxima[channel] = fmaxf(maxima[channel], point.sample(planes + channel * area));
        }
        x = __fadd_rn(x, side % 2 ? 0 : step), y = __fadd_rn(y, side % 2 ? step : 0);
    }
    Floats output = p.output + (run.entry * p.channels + run.channel) * p.box_count * SIDES + run.point;
#pragma unroll
    for (int channel = 0; channel < RUN; channel++) {
        if (channel < run.channels) output.set(channel * p.box_count * SIDES, maxima[channel]);
    }
}

// Pairs are (height, width).
struct Integrals {
    Floats input, rois, output;
    Fault bad_image;
    int images, channels, roi_count;
    int map[2], bins[2];
    float scale;
};

// One axis of a bin. src/ops/pooling/precise.rs has the same steps.
struct Stretch {
    float start, end;
    // The pixels that it reads.
    int first, beyond;

    __device__ static Stretch of(const Integrals& p, Floats roi, int axis, int bin) {
        float low = __fmul_rn(roi[2 - axis], p.scale), size = (__fmul_rn(roi[4 - axis], p.scale) - low) / p.bins[axis];
        float start = low + __fmul_rn(size, bin), end = low + __fmul_rn(size, bin + 1);
        int beyond = end > start ? min(__float2int_rz(ceilf(end) + 1), p.map[axis]) : 0;
        return {start, end, max(__float2int_rd(start), 0), beyond};
    }

    __device__ float weight(int pixel) const {
        auto slope = [](float low, float high) { return high > low ? (high - low) * (1 - fabsf(low + high) / 2) : 0; };
        float from = start - pixel, to = end - pixel;
        return (slope(fmaxf(from, -1), fminf(to, 0)) + slope(fmaxf(from, 0), fminf(to, 1))) / (end - start);
    }
};

KERNEL(pooling_integrals, Integrals) {
    int bins = p.bins[0] * p.bins[1], area = p.map[0] * p.map[1];
    ChannelRun run = ChannelRun::of_thread(p.roi_count, p.channels, bins);
    if (run.channels == 0) return;
    Floats roi = p.rois + 5 * run.entry;
    Stretch down = Stretch::of(p, roi, 0, run.point / p.bins[1]);
    Stretch across = Stretch::of(p, roi, 1, run.point % p.bins[1]);
    int image = __float2int_rz(roi[0]);
    if (!(roi[0] > -1) || image >= p.images) {
        p.bad_image.raise(run.entry);
        image = 0, down.beyond = 0;
    }
    Floats planes = p.input + ((long long)image * p.channels + run.channel) * area;
    float means[RUN] = {};
    for (int y = down.first; y < down.beyond; y++) {
        for (int x = across.first; x < across.beyond; x++) {
            float weight = down.weight(y) * across.weight(x);
#pragma unroll
            for (int channel = 0; channel < RUN; channel++) {
                if (channel < run.channels) means[channel] += weight * planes[channel * area + y * p.map[1] + x];
            }
        }
    }
    Floats output = p.output + (run.entry * p.channels + run.channel) * bins + run.point;
#pragma unroll
    for (int channel = 0; channel < RUN; channel++) {
        if (channel < run.channels) output.set(channel * bins, means[channel]);
    }
}
