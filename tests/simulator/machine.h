// What the parts of the simulator share. One lock guards all of it.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "thread.h"

namespace simulator {

constexpr int DEVICES = 2;
constexpr size_t DEVICE_BYTES = size_t{1} << 30;
// In place of a device: pinned host memory, and no current context.
constexpr int HOST = -1;

extern std::mutex lock;
extern thread_local int current_device;

struct Range {
    uintptr_t start = 0;
    size_t bytes = 0;

    Range() = default;
    Range(const void* start, size_t bytes) : start((uintptr_t)start), bytes(bytes) {}

    bool holds(Range part) const { return part.start - start <= bytes && part.bytes <= bytes - (part.start - start); }
};

// memory.cpp
struct Allocation {
    Range range;
    int device;
};
void* allocate(size_t bytes, int device);
bool release(void* address);
size_t bytes_in_use(int device);
// The allocation that `address` is in, or just past the end of. Pageable memory has none.
const Allocation* find_allocation(uintptr_t address);
// The allocation that holds all of `range`, if work on `device` may touch it.
const Allocation* reachable(Range range, int device);
void poison(Range range);

// Device memory can be touched only while one of these lives. At other times the host gets a SIGSEGV.
struct DeviceAccess {
    DeviceAccess();
    ~DeviceAccess();
};

// Queued work returns what went wrong, or nothing.
using Work = std::function<std::string()>;

// Work that was captured. A copy keeps its addresses instead, and reads them at each launch.
struct Node {
    Work work;
    void* to = nullptr;
    const char* from = nullptr;
    size_t bytes = 0;
};

struct Graph {
    std::vector<Node> nodes;
    // Whether its capture lets any thread allocate and free.
    bool is_relaxed;
    bool is_invalidated = false;
};

struct Stream {
    int device;
    std::vector<Work> queue;
    // How much work has left the queue.
    size_t finished = 0;
    std::string failure;
    std::thread::id last_user;
    // While there is one, work goes there instead, and does not run.
    Graph* capture = nullptr;

    void push(Work work) {
        last_user = std::this_thread::get_id();
        capture ? capture->nodes.push_back({std::move(work)}) : queue.push_back(std::move(work));
    }
};

// blocks.cpp
struct Launch {
    const Kernel* kernel;
    unsigned blocks, threads;
    int device;
    std::vector<char> parameters;
};
std::string run_grid(const Launch& launch);

}  // namespace simulator
