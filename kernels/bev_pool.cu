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
    Fault bad_interval, shared_cell, overlapping;
    // Zeros at first. For each cell, the end of its interval above the start; and then the sum of all lengths.
    // The lists are not read again, because a client that shares their memory may have changed them.
    unsigned long long* spans;
    int points, intervals, channels;
    bool has_channels_first;
};

KERNEL(bev_pool_claim, Pooling) {
    if (thread_index() >= p.intervals) return;
    int interval = thread_index();
    long long start = p.starts[interval], length = p.lengths[interval];
    if (length == 0) return;
    if (start < 0 || length < 0 || length > p.points - start) return p.bad_interval.raise(interval);
    unsigned long long span = (start + length) << 32 | start, count = length;
    if (atomicAdd(p.spans + p.bev_ranks.limit, count) + count > p.points) return p.overlapping.raise();
    int cell = p.bev_ranks[start];
    if (cell >= 0 && atomicExch(p.spans + cell, span) != 0) p.shared_cell.raise(cell);
}

KERNEL(bev_pool_sum, Pooling) {
    if (thread_index() >= p.bev_ranks.limit * p.channels) return;
    int element = thread_index(), cells = p.bev_ranks.limit;
    int channel = p.has_channels_first ? element / cells : element % p.channels;
    unsigned long long span = p.spans[p.has_channels_first ? element % cells : element / p.channels];
    float sum = 0;
    for (int point = (unsigned)span, end = span >> 32; point < end; point++) {
        int depth = p.depth_ranks[point], pixel = p.feat_ranks[point];
        if (depth < 0 || pixel < 0) break;
        sum += p.depth[depth] * p.feat[pixel * p.channels + channel];
    }
    p.output.set(element, sum);
}
