// Device and pinned memory. Each allocation has pages of its own.
#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "machine.h"

namespace simulator {
namespace {

// Keeps allocations apart, so that an overrun does not land in a neighbour.
constexpr size_t GAP = 1 << 16;

std::map<uintptr_t, Allocation> allocations;

void protect(const Allocation& allocation, int protection) {
    if (allocation.device != HOST) mprotect((void*)allocation.range.start, allocation.range.bytes, protection);
}

}  // namespace

void* allocate(size_t bytes, int device) {
    if (bytes > DEVICE_BYTES - bytes_in_use(device)) return nullptr;
    void* start = mmap(nullptr, bytes + GAP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    Allocation allocation{{start, bytes}, device};
    poison(allocation.range);
    protect(allocation, PROT_NONE);
    allocations[allocation.range.start] = allocation;
    return start;
}

bool release(void* address) {
    auto allocation = allocations.extract((uintptr_t)address);
    return allocation && munmap(address, allocation.mapped().range.bytes + GAP) == 0;
}

size_t bytes_in_use(int device) {
    size_t bytes = 0;
    for (auto& [_, allocation] : allocations) bytes += allocation.device == device ? allocation.range.bytes : 0;
    return bytes;
}

const Allocation* find_allocation(uintptr_t address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation& allocation = std::prev(after)->second;
    return address - allocation.range.start < allocation.range.bytes + GAP ? &allocation : nullptr;
}

const Allocation* reachable(Range range, int device) {
    const Allocation* allocation = find_allocation(range.start);
    bool is_near = allocation && (allocation->device == device || allocation->device == HOST);
    return is_near && allocation->range.holds(range) ? allocation : nullptr;
}

// NaN as f16 or f32, and far out of range as an index.
void poison(Range range) {
    std::fill_n((uint16_t*)range.start, range.bytes / 2, 0x7fff);
    if (range.bytes % 2) ((char*)range.start)[range.bytes - 1] = 0x7f;
}

DeviceAccess::DeviceAccess() {
    for (auto& [_, allocation] : allocations) protect(allocation, PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() {
    for (auto& [_, allocation] : allocations) protect(allocation, PROT_NONE);
}

}  // namespace simulator
