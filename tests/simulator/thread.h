// What a simulated kernel and the simulator know of each other.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

// What KERNEL exports under the kernel's name.
struct Kernel {
    void (*body)(const void* parameters);
    // A host thread gets its copy of a module's storage on first use.
    void (*touch_shared_memory)();
    size_t parameter_bytes;
    unsigned most_threads;
};

struct Index {
    unsigned x;
};

// The running thread's place in its grid.
struct Place {
    Index thread, block, threads, blocks;
};
extern Place place;

// Waits for the block's other threads, and returns how many voted yes.
int meet_block(bool vote);

// Waits for the lanes in `mask`, and returns what lane `source` brought, and which lanes brought other than 0.
struct Exchange {
    uint64_t value;
    unsigned ballot;
};
Exchange meet_warp(unsigned mask, uint64_t value, int source);

}  // namespace simulator
