// The part of CUDA C++ that our kernels use, for g++. It is included ahead of each .cu file.
#pragma once

#include <limits.h>
#include <math.h>

#include <type_traits>

#include "thread.h"

#define __device__
#define __host__
#define __forceinline__ inline
// A block's threads are fibers of one host thread, so a module's thread-local storage is its shared memory.
#define __shared__ static thread_local

[[gnu::no_sanitize_address]] static void touch_shared_memory() {
    __shared__ volatile char byte;
    byte = 0;
}

#define KERNEL_OF(threads, name, Parameters)                                    \
    static void name##_body(const Parameters& p);                               \
    extern "C" const simulator::Kernel name = {                                 \
        [](const void* p) { name##_body(*static_cast<const Parameters*>(p)); }, \
        touch_shared_memory, sizeof(Parameters), threads};                      \
    static void name##_body(const Parameters& p)

#define KERNEL_OF_64_REGISTERS KERNEL

#define threadIdx simulator::place.thread
#define blockIdx simulator::place.block
#define blockDim simulator::place.threads
#define gridDim simulator::place.blocks

template <typename To, typename From>
To same_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

inline float half_bits_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half_bits(float value) { return same_bits<unsigned short>((_Float16)value); }
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }

// These saturate, where a plain cast is reported.
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? INT_MAX : x < -0x1p31f ? INT_MIN : (int)x; }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

// These are never fused into a multiply-add.
inline float rounded(volatile float value) { return value; }
inline float __fadd_rn(float a, float b) { return rounded(rounded(a) + rounded(b)); }
inline float __fsub_rn(float a, float b) { return __fadd_rn(a, -b); }
inline float __fmul_rn(float a, float b) { return rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf
#define __logf logf
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

// A NaN loses, as on the GPU.
template <typename A, typename B, typename T = std::common_type_t<A, B>>
T min(A a, B b) {
    return (T)b < (T)a || a != a ? b : a;
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
T max(A a, B b) {
    return (T)b > (T)a || a != a ? b : a;
}

template <typename T>
T __ldg(const T* address) {
    return *address;
}

// Only one thread runs at a time, so any update is atomic.
template <typename T, typename V>
T atomicExch(T* address, V value) {
    T old = *address;
    *address = value;
    return old;
}
template <typename T, typename V> T atomicAdd(T* at, V value) { return atomicExch(at, *at + (T)value); }
template <typename T, typename V> T atomicSub(T* at, V value) { return atomicExch(at, *at - (T)value); }
template <typename T, typename V> T atomicMin(T* at, V value) { return atomicExch(at, min(*at, (T)value)); }
template <typename T, typename V> T atomicMax(T* at, V value) { return atomicExch(at, max(*at, (T)value)); }
template <typename T, typename V> T atomicOr(T* at, V value) { return atomicExch(at, *at | (T)value); }
template <typename T, typename V> T atomicAnd(T* at, V value) { return atomicExch(at, *at & (T)value); }
template <typename T, typename E, typename V>
T atomicCAS(T* at, E expected, V value) {
    return atomicExch(at, *at == (T)expected ? (T)value : *at);
}
inline void __threadfence() {}

inline void __syncthreads() { simulator::meet_block(false); }
inline int __syncthreads_count(int vote) { return simulator::meet_block(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }

inline int own_lane() { return threadIdx.x % 32; }
inline unsigned __ballot_sync(unsigned mask, int vote) { return simulator::meet_warp(mask, vote != 0, own_lane()).ballot; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    int source = own_lane() / width * width + (lane & (width - 1));
    return same_bits<T>(simulator::meet_warp(mask, same_bits<uint64_t>(value), source).value);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    int source = own_lane() ^ bits;
    return __shfl_sync(mask, value, source / width > own_lane() / width ? own_lane() : source);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
    return __shfl_sync(mask, value, own_lane() - (own_lane() % width >= distance ? distance : 0));
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
    return __shfl_sync(mask, value, own_lane() + (own_lane() % width + distance < width ? distance : 0));
}
