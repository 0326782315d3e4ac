// What the kernels that sample channels-first maps share.
#pragma once

#include "common.cuh"

// Channels for each thread, which share the work of locating a point. `RUN` in src/cuda/sampling.rs.
constexpr int RUN = 8;

// A thread's share of an output of shape [entries, channels, points]. Neighbours take neighbouring points.
struct ChannelRun {
    int entry, channel, channels, point;

    // A thread past the last entry gets no channels.
    __device__ static ChannelRun of_thread(int entries, int channels, int points) {
        int runs = (channels - 1) / RUN + 1;
        if (thread_index() >= (long long)entries * runs * points) return {};
        int index = thread_index(), channel = index / points % runs * RUN;
        return {index / points / runs, channel, min(RUN, channels - channel), index % points};
    }
};

// The weight of pixel `tap`, of the four around a point that lies `fraction` past the second.
__device__ inline float cubic_weight(int tap, float fraction) {
    // PyTorch's choice of Keys' parameter.
    constexpr float A = -0.75f;
    float t = tap < 2 ? fraction : 1 - fraction;
    return tap == 0 || tap == 3 ? A * t * (1 - t) * (1 - t) : ((A + 2) * t - (A + 3)) * t * t + 1;
}
