// What every kernel file starts with. Each struct that crosses to Rust has its twin in src/cuda.
#pragma once

constexpr int BLOCK = 256;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

// f16 is only a way to store, so cuda_fp16.h, which is slow to compile, is not needed.
struct Half {
    unsigned short bits;
};

// tests/simulator/cuda.h has its own version of this part.
#ifdef __CUDACC__
// Starts a kernel for blocks of up to `threads` threads. Its body sees its parameters as `p`.
#define KERNEL_OF(threads, name, Parameters) \
    extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ Parameters p)
// For one that the compiler would otherwise spill from, to fit one more block on each multiprocessor.
#define KERNEL_OF_64_REGISTERS(name, Parameters) \
    extern "C" __global__ void __launch_bounds__(BLOCK, 4) name(const __grid_constant__ Parameters p)

__device__ inline float half_bits_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short float_to_half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

#define KERNEL(name, Parameters) KERNEL_OF(BLOCK, name, Parameters)

__device__ inline long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(Half value) { return half_bits_to_float(value.bits); }
__device__ inline void store(float& to, float value) { to = value; }
__device__ inline void store(Half& to, float value) { to.bits = float_to_half_bits(value); }

// N values that move in one instruction. Their address must be a multiple of their size.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Wide {
    T values[N];
};

template <typename T, int N>
__device__ void store_wide(T* to, const Wide<float, N>& values) {
    Wide<T, N> rounded;
    for (int i = 0; i < N; i++) store(rounded.values[i], values.values[i]);
    *reinterpret_cast<Wide<T, N>*>(to) = rounded;
}

// f32 or f16 values, read and written as f32. The branch is the same for every thread, so it costs little.
struct Floats {
    void* start;
    bool is_half;

    __device__ explicit operator bool() const { return start != nullptr; }

    template <typename T>
    __device__ T* as() const {
        return static_cast<T*>(start);
    }

    __device__ float operator[](long long index) const {
        return is_half ? to_float(as<Half>()[index]) : as<float>()[index];
    }

    __device__ void set(long long index, float value) const {
        is_half ? store(as<Half>()[index], value) : store(as<float>()[index], value);
    }

    __device__ Floats operator+(long long count) const {
        return {as<char>() + count * (is_half ? 2 : 4), is_half};
    }
};

// i32 or i64 values, read and written as i64.
struct Ints {
    void* start;
    bool is_64;

    __device__ explicit operator bool() const { return start != nullptr; }

    __device__ long long operator[](long long index) const {
        return is_64 ? static_cast<long long*>(start)[index] : static_cast<int*>(start)[index];
    }

    __device__ void set(long long index, long long value) const {
        if (is_64) {
            static_cast<long long*>(start)[index] = value;
        } else {
            static_cast<int*>(start)[index] = (int)value;
        }
    }
};

// Fails the request. Later nodes still run, so the kernel must go on, and stay inside its memory.
struct Fault {
    struct Report {
        long long value;
        unsigned ticket;
    };
    volatile Report* report;
    unsigned ticket;

    __device__ void raise(long long value = 0) const {
        // The first node to fail is the cause. If several of its threads race here, any one's value will do.
        if (report->ticket == 0) {
            report->value = value;
            report->ticket = ticket;
        }
    }
};

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Every lane of the warp calls this, and gets the result.
template <typename T, typename Combine>
__device__ T reduce_warp(T value, Combine combine) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread of a block of whole warps calls this, and gets the result.
template <typename T, typename Combine>
__device__ T reduce_block(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = reduce_warp(value, combine);
    // An earlier call's results may still be in use.
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
    return value;
}
