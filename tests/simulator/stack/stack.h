// What the parts of the stand-ins share. They are preloaded in front of the simulator, and call on to it.
#pragma once

#include <dlfcn.h>

#include <array>
#include <string>

#include "../machine.h"

namespace simulator {

// The runtime's errors have the same numbers as the driver's.
constexpr int OK = 0, INVALID_ARGUMENT = 1, INVALID_DEVICE = 101, FOREIGN_STREAM = 201, UNSUPPORTED = 801;

// Calls the simulator's own function, which leaves no trace.
#define UNTRACED(name, ...) call_behind(#name, __VA_ARGS__)

// trace.cpp
void note(const char* kind, const std::string& what);
int unsupported(const char* name);
// Runs the stream's work, on whichever device, and then the host functions that it reached.
int finish(Stream* stream);
// The current device's streams: all, or those that the default stream waits for.
std::vector<Stream*> streams_of_device(bool only_blocking);
void queue_host_function(Stream* stream, std::function<void()> function);
// The device whose memory this is, HOST for pinned memory, or else PAGEABLE.
constexpr int PAGEABLE = -2;
int place_of(const void* address);
// Whether our own kernels and library calls are skipped too, because their inputs would be arbitrary.
bool is_only_counting();
// Leaves a node in a graph that is being captured, as the kernel would have.
void skip_kernel(Stream* stream);
// Comes before each copy, with the stream's device current.
void before_copy(const void* to, const char* from, size_t bytes, Stream* stream);

template <typename... Values>
int call_behind(const char* name, Values... values) {
    auto function = (int (*)(Values...))dlsym(RTLD_NEXT, name);
    return function ? function(values...) : unsupported(name);
}

extern "C" {
int cuStreamCreate(Stream** stream, unsigned flags);
int cuStreamDestroy_v2(Stream* stream);
int cuMemAlloc_v2(void** address, size_t bytes);
int cuMemFree_v2(void* address);
int cuMemHostAlloc(void** address, size_t bytes, unsigned flags);
int cuMemFreeHost(void* address);
}

// libraries.cpp. No function has more arguments than these, and a callee ignores those that it does not have.
using Word = uintptr_t;
struct Call {
    const char* name;
    const void* caller;
    std::array<Word, 24> words;
    std::array<double, 2> reals;
};
Word pass_on(const Call& call);

#define ANY_PARAMETERS                                                                                      \
    Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l, Word m, \
        Word n, Word o, Word p, Word q, Word r, Word s, Word t, Word u, Word v, Word w, Word x, double y, double z

// Defines a function, whatever its type, unless a source here does. harness/nvidia.py lists them.
#define STAND_IN(name)                                                                                      \
    __attribute__((weak)) Word any_##name(ANY_PARAMETERS) asm(#name);                                       \
    Word any_##name(ANY_PARAMETERS) {                                                                       \
        return pass_on({#name, __builtin_return_address(0),                                                 \
                        {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x}, {y, z}}); \
    }

}  // namespace simulator
