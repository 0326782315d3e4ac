// Bird's-eye-view pooling: each interval claims its cell of the output, and each cell then sums its interval.
#include "common.cuh"

// A list of indices, each of which must be below `limit`.
struct Ranks {
    Ints values;
    Fault out_of_range;
    int limit;

    // Negative once the fault is raised.
    __device__ int operator[](int point) const {
        long long rank = values[point];
        if (rank >= 0 && rank < limit) return rank;
        out_of_range.raise(point);
        return -1;
    }
};

struct Pooling {
    Floats depth, feat, output;
    Ranks depth_ranks, feat_ranks, bev_ranks;
    Ints starts, lengths;
    Fault bad_interval, shared_cell;
    // The interval of each cell, or -1, as they all start.
    int* owners;
    int points, intervals, channels;
};

KERNEL(bev_pool_claim, Pooling) {
    if (thread_index() >= p.intervals) return;
    int interval = thread_index();
    long long start = p.starts[interval], length = p.lengths[interval];
    if (length == 0) return;
    if (start < 0 || length < 0 || length > p.points - start) return p.bad_interval.raise(interval);
    int cell = p.bev_ranks[start];
    if (cell >= 0 && atomicExch(p.owners + cell, interval) >= 0) p.shared_cell.raise(cell);
}

KERNEL(bev_pool_sum, Pooling) {
    if (thread_index() >= p.bev_ranks.limit * p.channels) return;
    int element = thread_index(), interval = p.owners[element / p.channels];
    float sum = 0;
    if (interval >= 0) {
        int start = p.starts[interval], end = start + p.lengths[interval];
        for (int point = start; point < end; point++) {
            int depth = p.depth_ranks[point], pixel = p.feat_ranks[point];
            if (depth < 0 || pixel < 0) break;
            sum += p.depth[depth] * p.feat[pixel * p.channels + element % p.channels];
        }
    }
    p.output.set(element, sum);
}
