// Ops that move values onto a larger map of zeros. Each output value looks up its source.
#include "sampling.cuh"

struct Pillars {
    Floats features, output;
    // Either these two are null, or the next two are.
    Ints coords, counts;
    Floats float_coords, params;
    Fault bad_count, bad_cell;
    // -1 at first. For each cell of each image, the last pillar that names it.
    int* owners;
    int images, pillars, channels, height, width;

    // Negative if it is no whole number.
    __device__ long long count(int image) const {
        if (counts) return counts[image];
        float count = params[4];
        if (__float_as_uint(count) <= pillars) return __float_as_uint(count);
        return count == floorf(count) ? __float2int_rz(count) : -1;
    }

    __device__ long long coordinate(int index) const {
        if (coords) return coords[index];
        return float_coords[index] > -1 ? __float2int_rz(float_coords[index]) : -1;
    }
};

// A thread for each pillar, or for each image if there are none, so that every count is checked.
KERNEL(scatter_claim_cells, Pillars) {
    int threads = max(p.pillars, 1);
    if (thread_index() >= p.images * threads) return;
    int pillar = thread_index(), image = pillar / threads;
    long long count = p.count(image);
    if (count < 0 || count > p.pillars) return p.bad_count.raise(image);
    if (pillar % threads >= count) return;
    long long y = p.coordinate(4 * pillar + 2), x = p.coordinate(4 * pillar + 3);
    if (y < 0 || y >= p.height || x < 0 || x >= p.width) return p.bad_cell.raise(pillar);
    atomicMax(p.owners + (image * p.height + y) * p.width + x, pillar);
}

KERNEL(scatter_pillars, Pillars) {
    int cells = p.height * p.width;
    ChannelRun run = ChannelRun::of_thread(p.images, p.channels, cells);
    if (run.channels == 0) return;
    int owner = p.owners[run.entry * cells + run.point];
    for (int channel = run.channel; channel < run.channel + run.channels; channel++) {
        float value = owner < 0 ? 0 : p.features[owner * p.channels + channel];
        p.output.set((run.entry * p.channels + channel) * cells + run.point, value);
    }
}

// Pairs are (height, width).
struct PsaMask {
    Floats input, output;
    int count;
    int map[2], window[2];
    bool distributes;
};

KERNEL(scatter_psa_mask, PsaMask) {
    if (thread_index() >= p.count) return;
    int index = thread_index(), width = p.map[1], area = p.map[0] * width;
    int image = index / area / area, plane = index / area % area, pixel = index % area;
    int own = p.distributes ? plane : pixel, seen = p.distributes ? pixel : plane;
    int row = seen / width - own / width + (p.window[0] - 1) / 2;
    int column = seen % width - own % width + (p.window[1] - 1) / 2;
    bool is_inside = row >= 0 && row < p.window[0] && column >= 0 && column < p.window[1];
    p.output.set(index, is_inside ? p.input[((image * p.window[0] + row) * p.window[1] + column) * area + own] : 0);
}
