// Kernels for testing the simulator and src/cuda. Their names borrow the stem of a real file, whose module is loaded.
#include "common.cuh"

struct Probe {
    float* values;
    int index;
};

KERNEL(transpose_probe_read, Probe) { p.values[0] = p.values[p.index]; }

KERNEL(transpose_probe_write, Probe) { p.values[p.index] = 1; }

KERNEL(transpose_probe_wide, Probe) {
    Wide<float> wide = *reinterpret_cast<Wide<float>*>(p.values + p.index);
    p.values[0] = wide.values[3];
}

KERNEL(transpose_probe_shared, Probe) {
    __shared__ float cells[4];
    p.values[0] = cells[p.index];
}

KERNEL(transpose_probe_overflow, Probe) { p.values[0] = p.index * p.index; }

// Reverses the values, with a barrier unless the index is 0.
KERNEL(transpose_probe_reverse, Probe) {
    __shared__ float cells[BLOCK];
    cells[threadIdx.x] = p.values[threadIdx.x];
    if (p.index) __syncthreads();
    p.values[threadIdx.x] = cells[blockDim.x - 1 - threadIdx.x];
}

KERNEL(transpose_probe_deadlock, Probe) { threadIdx.x == 0 ? __syncthreads() : __syncwarp(); }

// Gives each thread one result of a collective, which the index picks.
KERNEL(transpose_probe_collective, Probe) {
    float value = p.values[threadIdx.x];
    float results[] = {
        reduce_block(value, Sum{}),
        reduce_warp(value, Max{}),
        __shfl_up_sync(ALL_LANES, value, 2),
        __shfl_down_sync(ALL_LANES, value, 2, 8),
        (float)__popc(__ballot_sync(ALL_LANES, value < 40)),
        (float)__syncthreads_count(value < 40),
    };
    p.values[threadIdx.x] = results[p.index];
}

struct Raise {
    Fault fault;
    int value;
};

KERNEL(transpose_probe_raise, Raise) {
    if (p.value) p.fault.raise(p.value);
}
