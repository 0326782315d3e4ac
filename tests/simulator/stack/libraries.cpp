// cuBLAS, cuDNN and the rest. Our calls go on to the simulator. ONNX Runtime's succeed, and compute nothing.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "stack.h"

namespace simulator {
namespace {

bool has_any(std::string_view name, std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(), [&](auto part) { return name.find(part) != name.npos; });
}

bool is_from_onnxruntime(const Call& call) {
    Dl_info caller;
    return dladdr(call.caller, &caller) && strstr(caller.dli_fname, "libonnxruntime_providers");
}

template <size_t... index>
Word forward(const Call& call, std::index_sequence<index...>) {
    auto function = (Word(*)(decltype(Word{index})..., double, double))dlsym(RTLD_NEXT, call.name);
    return function ? function(call.words[index]..., call.reals[0], call.reals[1]) : unsupported(call.name);
}

// Every graph has one engine, with no notes, knobs, shared memory or workspace.
void get_backend_attribute(int attribute, int type, int64_t room, int64_t* count, void* values) {
    constexpr int INT64 = 3, HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, SHARED_MEMORY = 304, ENGINE_COUNT = 802;
    if (attribute == SHARED_MEMORY) *(int32_t*)values = 0;
    if (count) *count = type == INT64 || attribute == HEURISTIC_RESULTS || attribute == CONFIG_ENGINE;
    if (type == INT64 && room > 0 && values) *(int64_t*)values = attribute == ENGINE_COUNT;
}

Word pretend(std::string_view name, const Word* words) {
    constexpr Word CUDNN_VERSION = 91000;
    constexpr int HEURISTIC_MODE = 200;
    static char anything;
    if (name == "cudnnGetVersion") return CUDNN_VERSION;
    if (has_any(name, {"GetErrorString", "GetStatus"})) return (Word) "a stand-in's error";
    if (name == "cudnnBackendGetAttribute") {
        get_backend_attribute(words[1], words[2], words[3], (int64_t*)words[4], (void*)words[5]);
    } else if (name == "cudnnBackendSetAttribute" && (int)words[1] == HEURISTIC_MODE) {
        note("search", std::to_string(*(int*)words[4]));
    } else if (name == "cudnnBackendCreateDescriptor") {
        *(void**)words[1] = &anything;
    } else if (has_any(name, {"cudnnGetReduction"})) {
        *(size_t*)words[4] = 0;
    } else if (name == "cudnnGetConvolutionForwardWorkspaceSize") {
        *(size_t*)words[6] = 0;
    } else if (name == "cublasGetMathMode") {
        *(int*)words[1] = 0;
    } else if (has_any(name, {"cudnn", "cublas"}) && has_any(name, {"Create"})) {
        *(void**)words[0] = &anything;
    }
    return OK;
}

}  // namespace

Word pass_on(const Call& call) {
    std::string_view name = call.name;
    bool is_library = has_any(name, {"cublas", "cudnn", "cufft", "curand"});
    if (is_library) {
        bool is_set_up = has_any(name, {"Create", "Destroy", "Set", "Get", "Init", "Finalize", "Derive", "Make"});
        bool is_ours = !is_from_onnxruntime(call);
        if (!is_set_up) note(is_ours ? "call" : "skipped", call.name);
        if (!is_ours) return pretend(name, call.words.data());
        if (!is_set_up && is_only_counting()) return OK;
    } else if (has_any(name, {"cuGraphLaunch"})) {
        note("replay", call.name);
    } else if (has_any(name, {"cuMemset"})) {
        note("fill", call.name);
    } else if (has_any(name, {"cuMemcpy"})) {
        note("copy", call.name);
    } else if (has_any(name, {"Synchronize"})) {
        note("wait", call.name);
    }
    // The runtime that Triton brings is behind us too, and must not be reached.
    if (has_any(name, {"cuda"})) return unsupported(call.name);
    return forward(call, std::make_index_sequence<std::tuple_size_v<decltype(call.words)>>());
}

}  // namespace simulator
