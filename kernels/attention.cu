// The softmax between attention's two matrix products.
#include "common.cuh"

struct Softmax {
    // [heads, queries, keys]. The weights may be the scores' own memory.
    float* scores;
    Floats mask, weights;
    int heads, queries, keys;
    int mask_strides[3];
};

// A warp for each row, which stays in the cache between the passes.
KERNEL(attention_softmax, Softmax) {
    long long row = thread_index() / WARP;
    if (row >= p.heads * p.queries) return;
    float* scores = p.scores + row * p.keys;
    long long mask_start = row / p.queries * p.mask_strides[0] + row % p.queries * p.mask_strides[1];
    auto masked = [&](unsigned key) { return scores[key] + (p.mask ? p.mask[mask_start + key * p.mask_strides[2]] : 0); };

    unsigned lane = threadIdx.x % WARP;
    float highest = masked(0), total = 0;
    for (unsigned key = lane; key < p.keys; key += WARP) highest = fmaxf(highest, masked(key));
    highest = reduce_warp(highest, Max{});
    for (unsigned key = lane; key < p.keys; key += WARP) total += __expf(masked(key) - highest);
    float factor = 1 / reduce_warp(total, Sum{});
    for (unsigned key = lane; key < p.keys; key += WARP) {
        p.weights.set(row * p.keys + key, __expf(masked(key) - highest) * factor);
    }
}

struct Convert {
    Floats from, to;
    int count;
};

// cuBLAS needs both factors in one type.
KERNEL(attention_convert, Convert) {
    if (thread_index() < p.count) p.to.set(thread_index(), p.from[thread_index()]);
}
