// One block takes distinct keys in ascending order, a batch at a time, and sorts no more of them than it takes.
#pragma once

#include "common.cuh"

using Key = unsigned long long;

// The threads of a block that ranks: a warp for each lane.
constexpr int RANKERS = WARP * WARP;

// The sum over this thread and those before it. Every thread of the block calls this.
__device__ inline int running_sum(int value) {
    __shared__ int of_warp[WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (int distance = 1; distance < WARP; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    // An earlier call's sums may still be in use.
    __syncthreads();
    if (lane == WARP - 1) of_warp[warp] = value;
    __syncthreads();
    return value + reduce_warp(lane < warp ? of_warp[lane] : 0, Sum{});
}

// A bitonic network in which every exchange ascends, so that the keys missing from a power of 2 can be skipped.
__device__ inline void sort_keys(Key* keys, unsigned count) {
    for (unsigned run = 1; run < count; run *= 2) {
        for (unsigned step = run; step > 0; step /= 2) {
            for (unsigned pair = threadIdx.x; pair < count; pair += RANKERS) {
                unsigned first = 2 * pair - (pair & (step - 1));
                if (first >= count) break;
                unsigned second = first ^ (step == run ? 2 * run - 1 : step);
                if (second >= count) continue;
                Key a = keys[first], b = keys[second];
                if (a > b) keys[first] = b, keys[second] = a;
            }
            __syncthreads();
        }
    }
}

// Every thread of the block holds the same copy, and calls `next` together.
struct Ranking {
    const Key* keys;
    int total, remaining;
    // The keys that are still to come are from `start` up to `end`.
    Key start, end;

    // Sorts the next keys into `batch`, and returns how many: within `slack` of `capacity`, or all that remain.
    __device__ int next(Key* batch, int capacity, int slack) {
        __shared__ int taken;
        Key bound = remaining <= capacity ? end : find_bound(capacity, slack);
        if (threadIdx.x == 0) taken = 0;
        __syncthreads();
        for (unsigned index = threadIdx.x; index < total; index += RANKERS) {
            Key key = keys[index];
            if (key >= start && key < bound) batch[atomicAdd(&taken, 1)] = key;
        }
        __syncthreads();
        int count = taken;
        sort_keys(batch, count);
        start = bound;
        remaining -= count;
        return count;
    }

private:
    // Takes whole bins of a histogram while they fit. If that is too few, it looks inside the next bin.
    __device__ Key find_bound(int capacity, int slack) const {
        __shared__ int bins[RANKERS];
        Key low = start, high = end;
        for (int below = 0; below < capacity - slack;) {
            int shift = 64 - __clzll((high - low - 1) / RANKERS);
            __syncthreads();
            bins[threadIdx.x] = 0;
            __syncthreads();
            for (unsigned index = threadIdx.x; index < total; index += RANKERS) {
                Key key = keys[index];
                if (key >= low && key < high) atomicAdd(&bins[(key - low) >> shift], 1);
            }
            __syncthreads();
            int through_own = below + running_sum(bins[threadIdx.x]);
            bins[threadIdx.x] = through_own;
            int fitting = __syncthreads_count(through_own <= capacity);
            if (fitting > 0) below = bins[fitting - 1];
            low += (Key)fitting << shift;
            high = low + min(high - low, 1ull << shift);
        }
        return low;
    }
};
