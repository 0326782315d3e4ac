// Stands in for the CUDA runtime, 12 and 13, as Triton and ONNX Runtime use it. Their kernels are skipped.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "stack.h"

namespace simulator {
namespace {

// An A100's, but for the memory.
constexpr int MAJOR = 8, PROCESSORS = 108, BLOCK_THREADS = 1024, PROCESSOR_THREADS = 2048, WARP = 32;
constexpr int SHARED_BYTES = 48 << 10, MOST_BLOCKS = 0x7fffffff, MOST_BLOCKS_YZ = 65535, VERSION = 13000;

struct Dim3 {
    unsigned x, y, z;
};

struct Configuration {
    Dim3 blocks, threads;
    size_t shared_bytes;
    Stream* stream;
};
thread_local Configuration configuration;

// Guarded by the simulator's lock.
std::map<const void*, const char*> kernel_names;

struct Event {
    Stream* stream;
};

// What a cudaIpcMemHandle_t holds: a file, which the client maps too.
struct SharedFile {
    char path[64];
};

// The runtime gives a thread device 0 until it chooses another.
int device() { return current_device == HOST ? current_device = 0 : current_device; }

// The handles 0, 1 and 2 stand for the device's default stream.
bool is_default(Stream* stream) { return (uintptr_t)stream <= 2; }

Stream* resolve(Stream* stream) {
    static Stream* defaults[DEVICES];
    static std::once_flag made[DEVICES];
    std::call_once(made[device()], [] { cuStreamCreate(&defaults[device()], 0); });
    return is_default(stream) ? defaults[device()] : stream;
}

int finish_device(bool only_blocking) {
    device();
    int failure = OK;
    for (Stream* stream : streams_of_device(only_blocking)) {
        int status = finish(stream);
        // Its owner may have destroyed it meanwhile, before or after `finish` looked it up.
        if (status != OK && status != INVALID_ARGUMENT && status != FOREIGN_STREAM) failure = status;
    }
    return failure;
}

// Queues work. The default stream's comes after that of all blocking streams, and before any more of theirs.
template <typename Queue>
int on(Stream* stream, Queue queue) {
    if (!is_default(stream)) {
        int own = device();
        current_device = stream->device;
        int status = queue(stream);
        return current_device = own, status;
    }
    return finish_device(true) ?: queue(resolve(stream)) ?: finish(resolve(stream));
}

int copy_rows(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t bytes, size_t rows,
              Stream* stream) {
    if (bytes * rows == 0) return OK;
    return on(stream, [=](Stream* stream) {
        before_copy(to, from, bytes, stream);
        for (size_t row = 0; row < rows; row++) {
            int status = UNTRACED(cuMemcpyAsync, to + row * to_pitch, from + row * from_pitch, bytes, stream);
            if (status != OK) return status;
        }
        return place_of(to) == PAGEABLE ? finish(stream) : OK;
    });
}

int skip_launch(const void* kernel, Stream* stream) {
    skip_kernel(stream);
    std::lock_guard guard(lock);
    auto found = kernel_names.find(kernel);
    return note("skipped", found == kernel_names.end() ? "unnamed" : found->second), OK;
}

// cudaDeviceProp, by offsets. CUDA 13 dropped some fields, which moved the last two of these.
int describe_device(char* properties, int ordinal, size_t bytes, size_t processors, size_t processor_threads) {
    if (ordinal < 0 || ordinal >= DEVICES) return INVALID_DEVICE;
    auto set = [&](size_t offset, auto value) { memcpy(properties + offset, &value, sizeof value); };
    memset(properties, 0, bytes);
    strcpy(properties, "Simulator");
    set(288, std::array<size_t, 2>{DEVICE_BYTES, SHARED_BYTES});
    set(308, WARP);
    set(320, std::array{BLOCK_THREADS, BLOCK_THREADS, BLOCK_THREADS, 64});
    set(336, std::array{MOST_BLOCKS, MOST_BLOCKS_YZ, MOST_BLOCKS_YZ});
    set(360, MAJOR);
    set(processors, PROCESSORS);
    set(processor_threads, PROCESSOR_THREADS);
    return OK;
}

int get_address_range(uintptr_t* start, size_t* bytes, uintptr_t address) {
    std::lock_guard guard(lock);
    const Allocation* allocation = find_allocation(address);
    if (!allocation) return INVALID_ARGUMENT;
    if (start) *start = allocation->range.start;
    if (bytes) *bytes = allocation->range.bytes;
    return OK;
}

}  // namespace

extern "C" {

// Devices.
int cudaDriverGetVersion(int* version) { return *version = VERSION, OK; }
int cudaRuntimeGetVersion(int* version) { return *version = VERSION, OK; }
int cudaGetDeviceCount(int* count) { return *count = DEVICES, OK; }
int cudaGetDevice(int* ordinal) { return *ordinal = device(), OK; }

int cudaSetDevice(int ordinal) {
    return ordinal < 0 || ordinal >= DEVICES ? INVALID_DEVICE : (current_device = ordinal, OK);
}

int cudaGetDeviceProperties_v2(char* properties, int ordinal) {
    return describe_device(properties, ordinal, 1032, 388, 624);
}

int cudaGetDeviceProperties(char* properties, int ordinal) {
    return describe_device(properties, ordinal, 1008, 384, 604);
}

int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 1, OK; }
int cudaDeviceEnablePeerAccess(int, unsigned) { return OK; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = *greatest = 0, OK; }
int cudaDeviceSynchronize() { return note("wait", __func__), finish_device(false); }

int cudaDeviceGetAttribute(int* value, int attribute, int) {
    // cudaDeviceAttr. A feature that is not here is absent.
    static const std::map<int, int> values{
        {1, BLOCK_THREADS},  {2, BLOCK_THREADS}, {5, MOST_BLOCKS}, {6, MOST_BLOCKS_YZ},
        {7, MOST_BLOCKS_YZ}, {8, SHARED_BYTES},  {10, WARP},       {16, PROCESSORS},
        {39, PROCESSOR_THREADS}, {75, MAJOR},    {81, SHARED_BYTES}, {97, SHARED_BYTES},
    };
    return *value = values.count(attribute) ? values.at(attribute) : 0, OK;
}

// Errors are returned, and not kept.
int cudaGetLastError() { return OK; }
int cudaPeekAtLastError() { return OK; }
const char* cudaGetErrorName(int) { return "a stand-in's error"; }

const char* cudaGetErrorString(int status) {
    const char* text = "";
    return UNTRACED(cuGetErrorString, status, &text), text;
}

int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long, int* outcome) {
    *function = strcmp(name, "cuMemGetAddressRange") ? dlsym(RTLD_DEFAULT, name) : (void*)get_address_range;
    if (outcome) *outcome = !*function;
    return OK;
}

// Memory.
int cudaMemGetInfo(size_t* free, size_t* total) { return device(), UNTRACED(cuMemGetInfo_v2, free, total); }

int cudaMalloc(void** address, size_t bytes) {
    return device(), *address = nullptr, bytes ? cuMemAlloc_v2(address, bytes) : OK;
}

int cudaFree(void* address) { return device(), address ? cuMemFree_v2(address) : OK; }

int cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
    return device(), *address = nullptr, bytes ? cuMemHostAlloc(address, bytes, flags) : OK;
}

int cudaMallocHost(void** address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }
int cudaFreeHost(void* address) { return device(), address ? cuMemFreeHost(address) : OK; }
int cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) { return *on_device = on_host, OK; }

int cudaPointerGetAttributes(void* result, void* address) {
    enum Type { UNREGISTERED, PINNED, DEVICE };
    struct Attributes {
        Type type;
        int device;
        void *on_device, *on_host;
    };
    int place = place_of(address);
    Type type = place == PAGEABLE ? UNREGISTERED : place == HOST ? PINNED : DEVICE;
    *(Attributes*)result = {type, place == HOST ? device() : place, type == UNREGISTERED ? nullptr : address,
                            type == DEVICE ? nullptr : address};
    return OK;
}

int cudaIpcOpenMemHandle(void** address, SharedFile handle, unsigned) {
    handle.path[sizeof handle.path - 1] = 0;
    int file = open(handle.path, O_RDWR);
    if (file < 0) return INVALID_ARGUMENT;
    size_t bytes = lseek(file, 0, SEEK_END);
    int status = cudaMalloc(address, bytes);
    std::lock_guard guard(lock);
    if (status == OK && mmap(*address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) abort();
    return close(file), status;
}

int cudaIpcCloseMemHandle(void* address) { return cudaFree(address); }

// Copies and fills. The direction follows from the addresses.
int cudaMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t bytes, size_t rows,
                      int, Stream* stream) {
    return copy_rows(to, to_pitch, from, from_pitch, bytes, rows, stream);
}

int cudaMemcpyAsync(char* to, const char* from, size_t bytes, int, Stream* stream) {
    return copy_rows(to, 0, from, 0, bytes, 1, stream);
}

int cudaMemcpy(char* to, const char* from, size_t bytes, int) {
    int status = copy_rows(to, 0, from, 0, bytes, 1, nullptr);
    return note("wait", __func__), status;
}

int cudaMemsetAsync(void* to, int byte, size_t bytes, Stream* stream) {
    if (bytes == 0) return OK;
    note("fill", __func__);
    return on(stream, [=](Stream* stream) { return UNTRACED(cuMemsetD8Async, to, byte, bytes, stream); });
}

int cudaMemset(void* to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes, nullptr); }

// Streams and graphs.
int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
    return device(), cuStreamCreate(stream, flags);
}

int cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamGetFlags(Stream*, unsigned* flags) { return *flags = 0, OK; }
int cudaStreamDestroy(Stream* stream) { return on(stream, cuStreamDestroy_v2); }
int cudaStreamQuery(Stream* stream) { return is_default(stream) ? finish_device(true) : finish(stream); }
int cudaStreamSynchronize(Stream* stream) { return note("wait", __func__), cudaStreamQuery(stream); }

int cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
    return on(stream, [=](Stream* stream) { return queue_host_function(stream, [=] { function(data); }), OK; });
}

int cudaStreamIsCapturing(Stream* stream, int* status) {
    return UNTRACED(cuStreamIsCapturing, resolve(stream), status);
}

int cudaStreamBeginCapture(Stream* stream, int mode) {
    return UNTRACED(cuStreamBeginCapture_v2, stream, mode);
}

int cudaStreamEndCapture(Stream* stream, void** graph) { return UNTRACED(cuStreamEndCapture, stream, graph); }
int cudaGraphDestroy(void* graph) { return UNTRACED(cuGraphDestroy, graph); }
int cudaGraphExecDestroy(void* replay) { return UNTRACED(cuGraphExecDestroy, replay); }

int cudaGraphLaunch(void* replay, Stream* stream) {
    return note("replay", __func__), UNTRACED(cuGraphLaunch, replay, stream);
}

int cudaGraphInstantiate(void** replay, void* graph, unsigned long long flags) {
    return UNTRACED(cuGraphInstantiateWithFlags, replay, graph, flags);
}

// An event is reached by running all that its stream has queued.
int cudaEventCreateWithFlags(Event** event, unsigned) { return *event = new Event{}, OK; }
int cudaEventCreate(Event** event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventDestroy(Event* event) { return delete event, OK; }
int cudaEventRecord(Event* event, Stream* stream) { return event->stream = resolve(stream), OK; }

int cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
    return cudaEventRecord(event, stream);
}

int cudaEventQuery(Event* event) { return event->stream ? finish(event->stream) : OK; }
int cudaEventSynchronize(Event* event) { return note("wait", __func__), cudaEventQuery(event); }
int cudaEventElapsedTime(float* milliseconds, Event*, Event*) { return *milliseconds = 0, OK; }

int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    return event->stream == stream ? OK : cudaEventQuery(event);
}

// What nvcc's host code calls. A kernel is known by the address of its host function.
void** __cudaRegisterFatBinary(void* code) { return (void**)code; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
    std::lock_guard guard(lock);
    kernel_names[kernel] = name;
}

int __cudaPushCallConfiguration(Dim3 blocks, Dim3 threads, size_t shared_bytes, Stream* stream) {
    return configuration = {blocks, threads, shared_bytes, stream}, OK;
}

int __cudaPopCallConfiguration(Dim3* blocks, Dim3* threads, size_t* shared_bytes, Stream** stream) {
    *blocks = configuration.blocks, *threads = configuration.threads;
    return *shared_bytes = configuration.shared_bytes, *stream = configuration.stream, OK;
}

int __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, OK; }

int __cudaLaunchKernel(const void* kernel, Dim3, Dim3, void**, size_t, Stream* stream) {
    return skip_launch(kernel, stream);
}

int cudaLaunchKernel(const void* kernel, Dim3, Dim3, void**, size_t, Stream* stream) {
    return skip_launch(kernel, stream);
}

int cudaLaunchCooperativeKernel(const void* kernel) { return skip_launch(kernel, nullptr); }

int cudaLaunchKernelExC(const Configuration* launch, const void* kernel) {
    return skip_launch(kernel, launch->stream);
}

int cudaFuncSetAttribute() { return OK; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 1, OK; }

int cudaFuncGetAttributes(void* result) {
    struct Attributes {
        size_t shared_bytes, constant_bytes, local_bytes;
        int most_threads, registers, ptx_version, binary_version;
    };
    return *(Attributes*)result = {0, 0, 0, BLOCK_THREADS, 32, MAJOR * 10, MAJOR * 10}, OK;
}

}  // extern "C"
}  // namespace simulator
