// Stands in for the calls that we make to libcuda. Queued work runs only once somebody waits for it.
#include <dlfcn.h>

#include <climits>
#include <cstring>
#include <set>
#include <utility>

#include "machine.h"

namespace simulator {

std::mutex lock;
thread_local int current_device = HOST;

namespace {

// CUresult, and CUdevice_attribute.
enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
enum Attribute { L2_CACHE_SIZE = 38, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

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
    stream->push(std::move(work));
    return SUCCESS;
}

void drain(Stream* stream) {
    if (stream->queue.empty()) return;
    DeviceAccess access;
    for (Work& work : std::exchange(stream->queue, {})) {
        std::string failure = work();
        if (stream->failure.empty()) stream->failure = failure;
    }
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
    return on_stream(stream, [&] {
        activity.stream_waits++;
        drain(stream);
        return stream->failure.empty() ? SUCCESS : refuse(LAUNCH_FAILED, std::exchange(stream->failure, ""));
    });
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
    return in_context([&] { return allocate_into(address, bytes, current_device); });
}

Status cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    return in_context([&] { return allocate_into(address, bytes, HOST); });
}

Status cuMemFree_v2(void* address) { return in_context([&] { return release_after_wait(address); }); }
Status cuMemFreeHost(void* address) { return cuMemFree_v2(address); }

Status cuMemPoolCreate(int** pool, const int* properties) {
    constexpr int PINNED = 1, ON_DEVICE = 1;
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
        bool is_to_pageable = !find_allocation((uintptr_t)to), is_from_pageable = !find_allocation((uintptr_t)from);
        // Like the driver, this reads pageable memory at once, and any other only when the copy's turn comes.
        std::string staged = is_from_pageable ? std::string(from, bytes) : "";
        return queue(stream, [=] {
            bool fits = (is_to_pageable || is_inside(to, bytes)) && (is_from_pageable || is_inside(from, bytes));
            return fits ? (memcpy(to, is_from_pageable ? staged.data() : from, bytes), "") : "a copy is out of bounds";
        });
    });
}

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
