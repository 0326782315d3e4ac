// Writes down what is asked of the driver, a line for each event. harness/gpu_stack.py reads them.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <sstream>
#include <utility>

#include "stack.h"

namespace simulator {
namespace {

// These are guarded by the simulator's lock.
std::map<Stream*, bool> is_blocking;
std::map<void*, std::string> kernel_names;
// The work of a stream runs under that lock, on the thread that waits, and a host function may want the lock.
thread_local std::vector<std::function<void()>> due;

void note_pinned() {
    std::lock_guard guard(lock);
    note("pinned", std::to_string(bytes_in_use(HOST)));
}

int run_due(int status) {
    for (auto& function : std::exchange(due, {})) function();
    return status;
}

__attribute__((constructor)) void add_kernels() {
    std::istringstream paths(getenv("RUSTOPS_STACK_KERNELS") ?: "");
    auto add = (bool (*)(const char*))dlsym(RTLD_NEXT, "simulator_add_module");
    for (std::string path; getline(paths, path, ':');) {
        if (!add(path.c_str())) abort();
    }
}

}  // namespace

void note(const char* kind, const std::string& what) {
    static int file = open(getenv("RUSTOPS_STACK_TRACE") ?: "/dev/null", O_WRONLY | O_APPEND | O_CLOEXEC);
    std::string line = kind + (" " + what) + "\n";
    if (write(file, line.data(), line.size()) < 0) abort();
}

int unsupported(const char* name) {
    fprintf(stderr, "%s has no stand-in\n", name);
    return UNSUPPORTED;
}

int finish(Stream* stream) {
    int own = current_device;
    {
        std::lock_guard guard(lock);
        if (!is_blocking.count(stream)) return INVALID_ARGUMENT;
        current_device = stream->device;
    }
    int status = UNTRACED(cuStreamSynchronize, stream);
    current_device = own;
    return run_due(status);
}

std::vector<Stream*> streams_of_device(bool only_blocking) {
    std::lock_guard guard(lock);
    std::vector<Stream*> streams;
    for (auto [stream, blocks] : is_blocking) {
        if (stream->device == current_device && (blocks || !only_blocking)) streams.push_back(stream);
    }
    return streams;
}

void queue_host_function(Stream* stream, std::function<void()> function) {
    std::lock_guard guard(lock);
    stream->push([=] { return due.push_back(function), ""; });
}

int place_of(const void* address) {
    std::lock_guard guard(lock);
    const Allocation* allocation = find_allocation((uintptr_t)address);
    return allocation ? allocation->device : PAGEABLE;
}

bool is_only_counting() {
    static const char* sign = getenv("RUSTOPS_STACK_ONLY_COUNTING");
    return sign && access(sign, F_OK) == 0;
}

void skip_kernel(Stream* stream) {
    std::lock_guard guard(lock);
    if (is_blocking.count(stream) && stream->capture) stream->push([] { return ""; });
}

void before_copy(const void* to, const char* from, size_t bytes, Stream* stream) {
    constexpr size_t MOST_SIZES = 8;
    int source = place_of(from), target = place_of(to);
    auto name = [](int place) { return place == PAGEABLE ? "pageable" : place == HOST ? "pinned" : "device"; };
    note("copy", std::string(name(source)) + " to " + name(target));
    if (source < 0 || target >= 0 || bytes > MOST_SIZES * sizeof(int64_t) || !is_only_counting()) return;
    // This may be sizes that a skipped kernel would have written. With 1 for each, all that follows has work to do.
    UNTRACED(cuMemsetD8Async, from, 0, bytes, stream);
    for (size_t at = 0; at < bytes; at += sizeof(int64_t)) UNTRACED(cuMemsetD8Async, from + at, 1, size_t{1}, stream);
}

extern "C" {

int cuStreamCreate(Stream** stream, unsigned flags) {
    constexpr unsigned NON_BLOCKING = 1;
    int status = UNTRACED(cuStreamCreate, stream, flags);
    std::lock_guard guard(lock);
    if (status == OK) is_blocking[*stream] = !(flags & NON_BLOCKING);
    return status;
}

int cuStreamDestroy_v2(Stream* stream) {
    {
        std::lock_guard guard(lock);
        is_blocking.erase(stream);
    }
    return run_due(UNTRACED(cuStreamDestroy_v2, stream));
}

int cuStreamSynchronize(Stream* stream) {
    note("wait", __func__);
    return run_due(UNTRACED(cuStreamSynchronize, stream));
}

int cuMemAlloc_v2(void** address, size_t bytes) { return UNTRACED(cuMemAlloc_v2, address, bytes); }

int cuMemFree_v2(void* address) {
    note("wait", __func__);
    return run_due(UNTRACED(cuMemFree_v2, address));
}

int cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    int status = UNTRACED(cuMemHostAlloc, address, bytes, flags);
    return note_pinned(), status;
}

int cuMemFreeHost(void* address) {
    note("wait", __func__);
    int status = run_due(UNTRACED(cuMemFreeHost, address));
    return note_pinned(), status;
}

int cuMemcpyAsync(void* to, const char* from, size_t bytes, Stream* stream) {
    before_copy(to, from, bytes, stream);
    return UNTRACED(cuMemcpyAsync, to, from, bytes, stream);
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
    int status = UNTRACED(cuModuleGetFunction, function, module, name);
    std::lock_guard guard(lock);
    if (status == OK) kernel_names[*function] = name;
    return status;
}

int cuLaunchKernel(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream,
                   void** parameters, void** extra) {
    {
        std::lock_guard guard(lock);
        note("launch", kernel_names[function]);
    }
    if (is_only_counting()) return skip_kernel(stream), OK;
    return UNTRACED(cuLaunchKernel, function, blocks_x, blocks_y, blocks_z, threads_x, threads_y, threads_z,
                    shared_bytes, stream, parameters, extra);
}

}  // extern "C"
}  // namespace simulator
