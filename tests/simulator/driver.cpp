// Stands in for the calls that we make to libcuda. Queued work runs only once somebody waits for it.
#include <dlfcn.h>

#include <climits>
#include <cstring>
#include <memory>
#include <set>
#include <utility>

#include "machine.h"

namespace simulator {

std::mutex lock;
thread_local int current_device = HOST;

namespace {

// CUresult, CUdevice_attribute and CUmemorytype.
enum Status {
    SUCCESS,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    INVALID_CONTEXT = 201,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED,
};
enum Attribute { L2_CACHE_SIZE = 38, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum MemoryType { UNKNOWN, IN_HOST, IN_DEVICE };

// What the calling thread has asked for. `Activity` in mod.rs.
struct Activity {
    size_t copies, copied_bytes, stream_waits, device_waits, allocations, launches;
};
thread_local Activity activity;
thread_local std::string last_error;

// A context and a pool are both a pointer to their device's number.
int ordinals[DEVICES] = {0, 1};
std::set<Stream*> streams;
std::vector<void*> modules;

constexpr char INVALIDATED[] = "operation failed due to a previous error during capture";

Status refuse(Status status, const std::string& why) {
    last_error = why;
    return status;
}

// Runs `body` under the lock, if the calling thread has a context.
template <typename Body>
Status in_context(Body body) {
    std::lock_guard guard(lock);
    return current_device == HOST ? refuse(INVALID_CONTEXT, "no context is current") : body();
}

template <typename Body>
Status on_stream(Stream* stream, Body body) {
    return in_context([&] {
        bool is_usable = streams.count(stream) && stream->device == current_device;
        return is_usable ? body() : refuse(INVALID_CONTEXT, "the stream is not of the current context");
    });
}

Status queue(Stream* stream, Work work) {
    if (stream->capture && stream->capture->is_invalidated) return refuse(CAPTURE_INVALIDATED, INVALIDATED);
    stream->push(std::move(work));
    return SUCCESS;
}

// Runs the queue, until so much of all the stream's work has finished.
void drain(Stream* stream, size_t until = SIZE_MAX) {
    if (stream->queue.empty() || until <= stream->finished) return;
    DeviceAccess access;
    auto end = stream->queue.begin() + std::min(until - stream->finished, stream->queue.size());
    for (auto work = stream->queue.begin(); work != end; work++, stream->finished++) {
        std::string failure = (*work)();
        if (stream->failure.empty()) stream->failure = failure;
    }
    stream->queue.erase(stream->queue.begin(), end);
}

Status invalidate(Graph* capture) {
    capture->is_invalidated = true;
    return refuse(CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing");
}

Status wait(Stream* stream, size_t until = SIZE_MAX) {
    if (stream->capture) return invalidate(stream->capture);
    activity.stream_waits++;
    drain(stream, until);
    return stream->failure.empty() ? SUCCESS : refuse(LAUNCH_FAILED, std::exchange(stream->failure, ""));
}

// For allocating and freeing, which only a relaxed capture allows meanwhile.
template <typename Body>
Status outside_strict_captures(Body body) {
    return in_context([&] {
        for (Stream* stream : streams) {
            if (stream->capture && !stream->capture->is_relaxed) return invalidate(stream->capture);
        }
        return body();
    });
}

Status allocate_into(void** address, size_t bytes, int device) {
    if (bytes == 0) return refuse(INVALID_VALUE, "an allocation is empty");
    *address = allocate(bytes, device);
    return *address ? SUCCESS : refuse(OUT_OF_MEMORY, "out of memory");
}

// Other threads' streams are other tests', whose missing waits must not be made up for.
Status release_after_wait(void* address) {
    activity.device_waits++;
    for (Stream* stream : streams) {
        if (stream->device == current_device && stream->last_user == std::this_thread::get_id()) drain(stream);
    }
    return release(address) ? SUCCESS : refuse(INVALID_VALUE, "no allocation starts there");
}

bool is_inside(const void* address, size_t bytes) {
    const Allocation* allocation = find_allocation((uintptr_t)address);
    return allocation && allocation->range.holds({address, bytes});
}

MemoryType type_of(const void* address) {
    const Allocation* allocation = find_allocation((uintptr_t)address);
    return !allocation ? UNKNOWN : allocation->device == HOST ? IN_HOST : IN_DEVICE;
}

// The copy reads `from` only when its turn comes.
Work later_copy(void* to, const char* from, size_t bytes) {
    return [=, is_to_pageable = !type_of(to), is_from_pageable = !type_of(from)] {
        bool fits = (is_to_pageable || is_inside(to, bytes)) && (is_from_pageable || is_inside(from, bytes));
        return fits ? (memcpy(to, from, bytes), "") : "a copy is out of bounds";
    };
}

struct Event {
    Stream* stream;
    // How much work the stream had been given.
    size_t position;
};

// CUDA_MEMCPY3D.
struct CopyParameters {
    struct Side {
        size_t x, y, z, level;
        MemoryType type;
        const void *host, *device, *array, *reserved;
        size_t pitch, height;

        static Side at(const void* address) {
            if (type_of(address) == IN_DEVICE) return {0, 0, 0, 0, IN_DEVICE, nullptr, address};
            return {0, 0, 0, 0, IN_HOST, address};
        }

        char* address() const { return (char*)(type == IN_HOST ? host : device) + x; }
    } from, to;
    size_t bytes, height, depth;
};

}  // namespace

extern "C" {

bool simulator_add_module(const char* path) {
    std::lock_guard guard(lock);
    void* module = dlopen(path, RTLD_NOW);
    module ? modules.push_back(module) : (void)fprintf(stderr, "%s\n", dlerror());
    return module;
}

Activity simulator_take_activity() { return std::exchange(activity, {}); }

Status cuInit(unsigned) { return SUCCESS; }

Status cuGetErrorString(Status, const char** text) {
    *text = last_error.c_str();
    return SUCCESS;
}

Status cuDeviceGetCount(int* count) { return *count = DEVICES, SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Status cuDeviceGetName(char* name, int size, int) { return strncpy(name, "Simulator", size), SUCCESS; }
Status cuDevicePrimaryCtxRetain(int** context, int device) { return *context = &ordinals[device], SUCCESS; }
Status cuCtxSetCurrent(int* context) { return current_device = context ? *context : HOST, SUCCESS; }
Status cuCtxGetDevice(int* device) { return in_context([&] { return *device = current_device, SUCCESS; }); }

Status cuDeviceGetAttribute(int* value, Attribute attribute, int) {
    switch (attribute) {
        // Small, so that small tests are cut into chunks.
        case L2_CACHE_SIZE: return *value = 64 << 10, SUCCESS;
        case CAPABILITY_MAJOR: return *value = 8, SUCCESS;
        case CAPABILITY_MINOR: return *value = 0, SUCCESS;
    }
    return refuse(INVALID_VALUE, "the attribute is not simulated");
}

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    *total = DEVICE_BYTES;
    return in_context([&] { return *free = DEVICE_BYTES - bytes_in_use(current_device), SUCCESS; });
}

Status cuStreamCreate(Stream** stream, unsigned) {
    return in_context([&] { return streams.insert(*stream = new Stream{current_device}), SUCCESS; });
}

Status cuStreamGetCtx(Stream* stream, int** context) { return cuDevicePrimaryCtxRetain(context, stream->device); }

Status cuStreamSynchronize(Stream* stream) {
    return on_stream(stream, [&] { return wait(stream); });
}

Status cuStreamDestroy_v2(Stream* stream) {
    return on_stream(stream, [&] {
        drain(stream);
        streams.erase(stream);
        delete stream;
        return SUCCESS;
    });
}

Status cuMemAlloc_v2(void** address, size_t bytes) {
    activity.allocations++;
    return outside_strict_captures([&] { return allocate_into(address, bytes, current_device); });
}

Status cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    return outside_strict_captures([&] { return allocate_into(address, bytes, HOST); });
}

Status cuMemFree_v2(void* address) { return outside_strict_captures([&] { return release_after_wait(address); }); }
Status cuMemFreeHost(void* address) { return cuMemFree_v2(address); }

Status cuPointerGetAttributes(unsigned count, const int* attributes, MemoryType** results, const void* address) {
    constexpr int MEMORY_TYPE = 2;
    if (count != 1 || *attributes != MEMORY_TYPE) return refuse(INVALID_VALUE, "the attribute is not simulated");
    return in_context([&] { return **results = type_of(address), SUCCESS; });
}

Status cuMemPoolCreate(int** pool, const int* properties) {
    constexpr int PINNED = 1, ON_DEVICE = 1;
    // As on a sliced GPU.
    if (getenv("SIMULATOR_NO_POOLS")) return refuse(NOT_SUPPORTED, "operation not supported");
    if (properties[0] != PINNED || properties[2] != ON_DEVICE) return refuse(INVALID_VALUE, "a pool's properties");
    return cuDevicePrimaryCtxRetain(pool, properties[3]);
}

Status cuMemPoolSetAttribute(int*, int, void*) { return SUCCESS; }

Status cuMemAllocFromPoolAsync(void** address, size_t bytes, int* pool, Stream* stream) {
    return on_stream(stream, [&] { return allocate_into(address, bytes, *pool); });
}

Status cuMemFreeAsync(void* address, Stream* stream) {
    return on_stream(stream, [&] { return queue(stream, [=] { return release(address) ? "" : "a double free"; }); });
}

Status cuMemsetD8Async(void* to, unsigned char byte, size_t bytes, Stream* stream) {
    return on_stream(stream, [&] {
        return queue(stream, [=] {
            return reachable({to, bytes}, stream->device) ? (memset(to, byte, bytes), "") : "a fill is out of bounds";
        });
    });
}

Status cuMemcpyAsync(void* to, const char* from, size_t bytes, Stream* stream) {
    return on_stream(stream, [&] {
        activity.copies++;
        activity.copied_bytes += bytes;
        // The driver captures a copy of pageable memory like any other, by its address.
        if (stream->capture) return stream->capture->nodes.push_back({nullptr, to, from, bytes}), SUCCESS;
        if (type_of(from)) return queue(stream, later_copy(to, from, bytes));
        // Otherwise it reads such memory at once.
        auto staged = std::make_shared<std::string>(from, bytes);
        return queue(stream, [staged, copy = later_copy(to, staged->data(), bytes)] { return copy(); });
    });
}

Status cuEventCreate(Event** event, unsigned) { return in_context([&] { return *event = new Event{}, SUCCESS; }); }
Status cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

Status cuEventRecord(Event* event, Stream* stream) {
    return on_stream(stream, [&] { return *event = {stream, stream->finished + stream->queue.size()}, SUCCESS; });
}

Status cuEventSynchronize(Event* event) {
    return in_context([&] { return event->stream ? wait(event->stream, event->position) : SUCCESS; });
}

Status cuStreamBeginCapture_v2(Stream* stream, int mode) {
    constexpr int RELAXED = 2;
    return on_stream(stream, [&] {
        if (stream->capture) return refuse(ILLEGAL_STATE, "the stream is capturing already");
        return stream->capture = new Graph{{}, mode == RELAXED}, SUCCESS;
    });
}

Status cuStreamIsCapturing(Stream* stream, int* status) {
    return on_stream(stream, [&] { return *status = stream->capture ? 1 + stream->capture->is_invalidated : 0, SUCCESS; });
}

Status cuStreamEndCapture(Stream* stream, Graph** graph) {
    return on_stream(stream, [&] {
        *graph = std::exchange(stream->capture, nullptr);
        if (!*graph) return refuse(ILLEGAL_STATE, "the stream is not capturing");
        if (!(*graph)->is_invalidated) return SUCCESS;
        delete std::exchange(*graph, nullptr);
        return refuse(CAPTURE_INVALIDATED, INVALIDATED);
    });
}

Status cuGraphGetNodes(Graph* graph, Node** nodes, size_t* count) {
    *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
    for (size_t index = 0; nodes && index < *count; index++) nodes[index] = &graph->nodes[index];
    return SUCCESS;
}

// All work but a copy passes for a kernel.
Status cuGraphNodeGetType(Node* node, int* type) { return *type = !node->work, SUCCESS; }

Status cuGraphMemcpyNodeGetParams(Node* node, CopyParameters* copy) {
    using Side = CopyParameters::Side;
    return in_context([&] { return *copy = {Side::at(node->from), Side::at(node->to), node->bytes, 1, 1}, SUCCESS; });
}

Status cuGraphMemcpyNodeSetParams(Node* node, const CopyParameters* copy) {
    return *node = {nullptr, copy->to.address(), copy->from.address(), copy->bytes}, SUCCESS;
}

// A graph that can be launched is one piece of work.
Status cuGraphInstantiateWithFlags(Work** launchable, Graph* graph, unsigned long long) {
    return in_context([&] {
        auto steps = std::make_shared<std::vector<Work>>();
        for (Node& node : graph->nodes) steps->push_back(node.work ? node.work : later_copy(node.to, node.from, node.bytes));
        *launchable = new Work([steps] {
            std::string failure;
            for (auto step = steps->begin(); step != steps->end() && failure.empty(); step++) failure = (*step)();
            return failure;
        });
        return SUCCESS;
    });
}

Status cuGraphLaunch(Work* launchable, Stream* stream) {
    return on_stream(stream, [&] { return activity.launches++, queue(stream, *launchable); });
}

Status cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Status cuGraphExecDestroy(Work* launchable) { return delete launchable, SUCCESS; }

Status cuModuleLoadData(const void** module, const uint32_t* image) {
    constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;
    return in_context([&] {
        *module = &ordinals[current_device];
        return (uintptr_t)image % 8 == 0 && *image == FATBIN_MAGIC ? SUCCESS : refuse(INVALID_VALUE, "not a fatbin");
    });
}

// A function belongs to the context that loaded its module.
struct Function {
    const Kernel* kernel;
    std::string name;
    int device;
};

Status cuModuleGetFunction(Function** function, int* module, const char* name) {
    return in_context([&] {
        for (void* library : modules) {
            if (void* kernel = dlsym(library, name)) return *function = new Function{(Kernel*)kernel, name, *module}, SUCCESS;
        }
        return refuse(NOT_FOUND, "named symbol not found");
    });
}

Status cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                      unsigned, Stream* stream, void**, void** extra) {
    return on_stream(stream, [&] {
        const Kernel* kernel = function->kernel;
        auto* parameters = (const char*)extra[1];
        size_t bytes = *(size_t*)extra[3];
        if (extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4]) return refuse(INVALID_VALUE, "bad options");
        if (function->device != current_device) return refuse(INVALID_CONTEXT, "the kernel is another context's");
        if (blocks == 0 || blocks > INT_MAX) return refuse(INVALID_VALUE, "the grid is empty or oversized");
        if (threads == 0 || threads > kernel->most_threads) return refuse(INVALID_VALUE, "the block is empty or oversized");
        if (bytes != kernel->parameter_bytes) {
            return refuse(INVALID_VALUE, "the parameters have " + std::to_string(bytes) + " bytes in Rust and " +
                                             std::to_string(kernel->parameter_bytes) + " in C++");
        }
        activity.launches++;
        Launch launch{kernel, blocks, threads, current_device, {parameters, parameters + bytes}};
        return queue(stream, [=] {
            std::string failure = run_grid(launch);
            return failure.empty() ? failure : function->name + ": " + failure;
        });
    });
}

}  // extern "C"
}  // namespace simulator
