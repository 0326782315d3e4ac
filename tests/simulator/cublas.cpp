// Stands in for the calls that we make to libcublas.
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "machine.h"
#include "tf32.h"

namespace simulator {
namespace {

// cublasStatus_t, cudaDataType and cublasComputeType_t.
enum Status { SUCCESS, NOT_INITIALIZED, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F16 = 2 };
enum Compute { COMPUTE_F32 = 68, COMPUTE_TF32 = 77 };

struct Handle {
    int device;
    Stream* stream;
};

// A batch of column-major matrices, as they are stored.
struct Matrices {
    void* start;
    Type type;
    long long rows, columns, leading, stride;

    bool is_valid() const { return rows >= 0 && columns >= 0 && leading >= std::max(rows, 1LL); }

    bool is_reachable(int batch, int device) const {
        size_t size = type == F16 ? 2 : 4, span = (batch - 1) * stride + (columns - 1) * leading + rows;
        return rows * columns == 0 || ((uintptr_t)start % size == 0 && reachable({start, span * size}, device));
    }

    void set(long long index, float value) const {
        type == F16 ? (void)(((_Float16*)start)[index] = value) : (void)(((float*)start)[index] = value);
    }

    float get(long long index) const { return type == F16 ? (float)((_Float16*)start)[index] : ((float*)start)[index]; }

    // One matrix as f32, with each of its columns contiguous, or else each of its rows.
    std::vector<float> pack(int matrix, bool by_column, Compute compute) const {
        std::vector<float> packed(rows * columns);
        for (long long column = 0; column < columns; column++) {
            for (long long row = 0; row < rows; row++) {
                float value = get(matrix * stride + column * leading + row);
                packed[by_column ? column * rows + row : row * columns + column] =
                    compute == COMPUTE_TF32 ? to_tf32(value) : value;
            }
        }
        return packed;
    }
};

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle** handle) {
    if (current_device == HOST) return NOT_INITIALIZED;
    *handle = new Handle{current_device, nullptr};
    return SUCCESS;
}

Status cublasDestroy_v2(Handle* handle) { return delete handle, SUCCESS; }
Status cublasSetMathMode(Handle*, int) { return SUCCESS; }
Status cublasSetStream_v2(Handle* handle, Stream* stream) { return handle->stream = stream, SUCCESS; }

Status cublasGemmStridedBatchedEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k,
                                  const float* alpha, void* a_start, Type a_type, int a_leading, long long a_stride,
                                  void* b_start, Type b_type, int b_leading, long long b_stride, const float* beta,
                                  void* c_start, Type c_type, int c_leading, long long c_stride, int batch,
                                  Compute compute, int) {
    std::lock_guard guard(lock);
    int device = handle->device;
    if (device != current_device || !handle->stream || handle->stream->device != device) return NOT_INITIALIZED;
    Matrices a{a_start, a_type, transposes_a ? k : m, transposes_a ? m : k, a_leading, a_stride};
    Matrices b{b_start, b_type, transposes_b ? n : k, transposes_b ? k : n, b_leading, b_stride};
    Matrices c{c_start, c_type, m, n, c_leading, c_stride};
    if (!a.is_valid() || !b.is_valid() || !c.is_valid() || batch < 1) return INVALID_VALUE;
    bool is_computable = compute == COMPUTE_F32 || (compute == COMPUTE_TF32 && a_type == F32);
    if (a_type != b_type || (c_type != a_type && c_type != F32) || !is_computable || *beta != 0) return NOT_SUPPORTED;
    if (strcmp(getenv("NVIDIA_TF32_OVERRIDE") ?: "", "0") == 0) compute = COMPUTE_F32;

    handle->stream->push([=, scale = *alpha] {
        for (const Matrices& matrices : {a, b, c}) {
            if (!matrices.is_reachable(batch, device)) return "a cuBLAS matrix is out of bounds";
        }
        for (int matrix = 0; matrix < batch; matrix++) {
            std::vector<float> left = a.pack(matrix, transposes_a, compute), right = b.pack(matrix, !transposes_b, compute);
            for (long long column = 0; column < n; column++) {
                for (long long row = 0; row < m; row++) {
                    const float* factors = left.data() + row * k;
                    float sum = std::inner_product(factors, factors + k, right.data() + column * k, 0.0f);
                    c.set(matrix * c_stride + column * c_leading + row, scale * sum);
                }
            }
        }
        return "";
    });
    return SUCCESS;
}

}  // extern "C"
}  // namespace simulator
