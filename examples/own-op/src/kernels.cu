#include "common.cuh"

// As in cuda.rs.
struct Shrink {
    Floats input, output;
    float threshold;
    int count;
};

KERNEL(soft_shrink, Shrink) {
    if (thread_index() >= p.count) return;
    float x = p.input[thread_index()];
    p.output.set(thread_index(), x - fminf(fmaxf(x, -p.threshold), p.threshold));
}
