// Runs a grid: one block at a time, with a fiber for each thread, and a check on every access.
#include <dlfcn.h>
#include <link.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

#include "machine.h"

namespace simulator {

Place place;

namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 64 << 10;

enum class State { Ready, AtWarp, AtBlock, Done };

struct Thread {
    // _longjmp switches stacks without the system call that swapcontext makes.
    jmp_buf resume_point;
    // Whether the fiber is between kernels or at a meeting. A failure abandons it elsewhere.
    bool can_resume;
    State state;
    unsigned mask;
    int source;
    uint64_t brought;
    Exchange received;
};

Thread threads[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
const Launch* launch;
std::string failure;
int yes_votes;
Range code, shared_memory;
// The allocations that the launch has touched.
std::vector<Range> touched;

Thread& self() { return threads[place.thread.x]; }

void pause_as(State state) {
    self().state = state;
    if (!_setjmp(self().resume_point)) _longjmp(scheduler, 1);
}

void run_kernels() {
    for (;;) {
        launch->kernel->body(launch->parameters.data());
        pause_as(State::Done);
    }
}

void resume(unsigned index) {
    place.thread.x = index;
    if (_setjmp(scheduler)) return;
    if (self().can_resume) _longjmp(self().resume_point, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[index], 0, STACK_BYTES};
    makecontext(&start, run_kernels, 0);
    self().can_resume = true;
    setcontext(&start);
}

[[noreturn]] void fail(const std::string& what) {
    failure = "thread " + std::to_string(place.thread.x) + ": " + what;
    _longjmp(scheduler, 1);
}

// Lets go each set of lanes that has fully met. Lanes that have returned are not waited for.
bool release_lanes(Thread* lanes, unsigned count) {
    bool has_released = false;
    for (unsigned first = 0; first < count; first++) {
        if (lanes[first].state != State::AtWarp) continue;
        unsigned mask = lanes[first].mask, met = 0, ballot = 0, absent = 0;
        for (unsigned lane = 0; lane < count; lane++) {
            if (!(mask >> lane & 1) || lanes[lane].state == State::Done) continue;
            (lanes[lane].state == State::AtWarp && lanes[lane].mask == mask ? met : absent) |= 1u << lane;
            ballot |= unsigned{lanes[lane].brought != 0} << lane;
        }
        for (unsigned lane = 0; lane < count && !absent; lane++) {
            if (!(met >> lane & 1)) continue;
            int source = lanes[lane].source;
            lanes[lane].received = {met >> source & 1 ? lanes[source].brought : 0x7fff7fff7fff7fff, ballot};
            lanes[lane].state = State::Ready;
            has_released = true;
        }
    }
    return has_released;
}

// A warp runs as far ahead as it can, so that a missing barrier shows.
void run_warp(unsigned first, bool is_backwards) {
    unsigned count = std::min(WARP, launch->threads - first);
    do {
        for (unsigned step = 0; step < count && failure.empty(); step++) {
            unsigned index = first + (is_backwards ? count - 1 - step : step);
            if (threads[index].state == State::Ready) resume(index);
        }
    } while (failure.empty() && release_lanes(threads + first, count));
}

void run_block(bool is_backwards) {
    poison(shared_memory);
    for (unsigned index = 0; index < launch->threads; index++) threads[index].state = State::Ready;
    unsigned warps = (launch->threads + WARP - 1) / WARP;
    for (bool is_running = true; is_running && failure.empty();) {
        for (unsigned step = 0; step < warps; step++) {
            run_warp((is_backwards ? warps - 1 - step : step) * WARP, is_backwards);
        }
        is_running = false;
        yes_votes = 0;
        for (unsigned index = 0; index < launch->threads && failure.empty(); index++) {
            Thread& thread = threads[index];
            if (thread.state == State::AtWarp) failure = "a warp waits for a lane that never comes";
            if (thread.state != State::AtBlock) continue;
            yes_votes += thread.brought;
            thread.state = State::Ready;
            is_running = true;
        }
    }
}

// Finds the kernel's constants, and this host thread's copy of its shared memory.
void find_module() {
    Dl_info symbol;
    dladdr(launch->kernel, &symbol);
    code = {symbol.dli_fbase, 0};
    shared_memory = {};
    auto visit = [](dl_phdr_info* module, size_t, void*) {
        if (module->dlpi_addr != code.start) return 0;
        for (auto* segment = module->dlpi_phdr; segment < module->dlpi_phdr + module->dlpi_phnum; segment++) {
            if (segment->p_type == PT_LOAD) code.bytes = segment->p_vaddr + segment->p_memsz;
            if (segment->p_type == PT_TLS) shared_memory = {module->dlpi_tls_data, segment->p_memsz};
        }
        return 1;
    };
    launch->kernel->touch_shared_memory();
    dl_iterate_phdr(visit, nullptr);
}

void check_access(const void* address, size_t bytes, bool is_write) {
    Range range{address, bytes};
    if (Range{stacks[place.thread.x], STACK_BYTES}.holds(range) || shared_memory.holds(range)) return;
    Range parameters{launch->parameters.data(), launch->parameters.size()};
    if (!is_write && (parameters.holds(range) || Range{&place, sizeof place}.holds(range) || code.holds(range))) return;
    for (Range known : touched) {
        if (known.holds(range)) return;
    }
    if (const Allocation* allocation = reachable(range, launch->device)) return touched.push_back(allocation->range);
    std::string what = (is_write ? "a write of " : "a read of ") + std::to_string(bytes) + " bytes is out of bounds";
    if (const Allocation* near = find_allocation(range.start)) {
        what += ", at byte " + std::to_string(range.start - near->range.start) + " of " +
                std::to_string(near->range.bytes) + " on device " + std::to_string(near->device);
    }
    fail(what);
}

// How the sanitizer's description of a check begins.
struct SourceLine {
    const char* file;
    unsigned line;
};

[[noreturn]] void fail_at(const SourceLine* source, const char* what) {
    fail(std::string(what) + " at " + (source->file ? source->file : "?") + ":" + std::to_string(source->line));
}

}  // namespace

int meet_block(bool vote) {
    self().brought = vote;
    pause_as(State::AtBlock);
    return yes_votes;
}

Exchange meet_warp(unsigned mask, uint64_t value, int source) {
    if (!(mask >> place.thread.x % WARP & 1)) fail("a lane is missing from its own mask");
    self().mask = mask;
    self().brought = value;
    self().source = source;
    pause_as(State::AtWarp);
    return self().received;
}

std::string run_grid(const Launch& grid) {
    launch = &grid;
    failure.clear();
    touched.clear();
    find_module();
    place.threads.x = grid.threads;
    place.blocks.x = grid.blocks;
    // Hardware promises no order, so blocks run last to first, and every other one runs its threads so too.
    for (unsigned block = grid.blocks; block-- > 0;) {
        place.block.x = block;
        run_block(block % 2);
        if (failure.empty()) continue;
        for (Thread& thread : threads) thread.can_resume = false;
        return "block " + std::to_string(block) + ": " + failure;
    }
    return "";
}

// The calls that g++'s sanitizers put into the kernels.
extern "C" {
#define CHECK_ACCESSES_OF(bytes)                                                         \
    void __asan_load##bytes##_noabort(void* address) { check_access(address, bytes, false); } \
    void __asan_store##bytes##_noabort(void* address) { check_access(address, bytes, true); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(void* address, size_t bytes) { check_access(address, bytes, false); }
void __asan_storeN_noabort(void* address, size_t bytes) { check_access(address, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_type_mismatch_v1(SourceLine* at) { fail_at(at, "a misaligned access"); }
void __ubsan_handle_out_of_bounds(SourceLine* at) { fail_at(at, "an array index is out of bounds"); }
void __ubsan_handle_add_overflow(SourceLine* at) { fail_at(at, "an integer overflows"); }
void __ubsan_handle_sub_overflow(SourceLine* at) { fail_at(at, "an integer overflows"); }
void __ubsan_handle_mul_overflow(SourceLine* at) { fail_at(at, "an integer overflows"); }
void __ubsan_handle_negate_overflow(SourceLine* at) { fail_at(at, "an integer overflows"); }
void __ubsan_handle_divrem_overflow(SourceLine* at) { fail_at(at, "an integer division has no result"); }
void __ubsan_handle_float_cast_overflow(SourceLine* at) { fail_at(at, "a float does not fit its integer"); }
}

}  // namespace simulator
