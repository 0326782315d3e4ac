// Normalises rows. A warp holds a piece of a row in registers, so a short row is read once.
// A long row's pieces are spread over the GPU, and read twice: for their moments, and to be written.
#include "common.cuh"

constexpr int PIECE = 32 * WARP;

struct Moments {
    float mean, variance;
};

struct Normalize {
    // A null scale is 1, and a null bias is 0.
    Floats input, scale, bias, output;
    // Null if each row is one piece.
    Moments *of_pieces, *of_rows;
    int rows, len, pieces;
    // Row r takes scale and bias number r % channels. With 0, each column has its own.
    int channels;
    float epsilon;
};

__device__ int piece_len(const Normalize& p, int piece) { return min(PIECE, p.len - piece * PIECE); }

// This warp's piece, of up to N values for each lane.
template <int N>
struct Piece {
    int row, column, len;
    float values[N];

    __device__ Piece(const Normalize& p, int index)
        : row(index / p.pieces), column(index % p.pieces * PIECE), len(piece_len(p, index % p.pieces)) {
        Floats input = p.input + (row * p.len + column);
        input.is_half ? read(input.as<Half>()) : read(input.as<float>());
    }

    __device__ static int offset(int i) { return i * WARP + threadIdx.x % WARP; }

    template <typename T>
    __device__ void read(const T* input) {
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = offset(i) < len ? to_float(input[offset(i)]) : 0;
    }

    __device__ Moments moments() const {
        // Summing about the first value keeps the mean of a constant row exact.
        float centre = __shfl_sync(ALL_LANES, values[0], 0), sum = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < N; i++) sum += offset(i) < len ? values[i] - centre : 0;
        float mean = centre + reduce_warp(sum, Sum{}) / len;
#pragma unroll
        for (int i = 0; i < N; i++) squares += offset(i) < len ? (values[i] - mean) * (values[i] - mean) : 0;
        return {mean, reduce_warp(squares, Sum{}) / len};
    }
};

// A warp for each piece.
KERNEL(normalize_measure_pieces, Normalize) {
    long long index = thread_index() / WARP;
    if (index >= p.rows * p.pieces) return;
    Moments moments = Piece<PIECE / WARP>(p, index).moments();
    if (threadIdx.x % WARP == 0) p.of_pieces[index] = moments;
}

// A warp for each row.
KERNEL(normalize_measure_rows, Normalize) {
    long long row = thread_index() / WARP;
    if (row >= p.rows) return;
    const Moments* pieces = p.of_pieces + row * p.pieces;
    float centre = pieces[0].mean, sum = 0, squares = 0;
    for (int i = threadIdx.x % WARP; i < p.pieces; i += WARP) sum += (pieces[i].mean - centre) * piece_len(p, i);
    float mean = centre + reduce_warp(sum, Sum{}) / p.len;
    for (int i = threadIdx.x % WARP; i < p.pieces; i += WARP) {
        squares += (pieces[i].variance + (pieces[i].mean - mean) * (pieces[i].mean - mean)) * piece_len(p, i);
    }
    squares = reduce_warp(squares, Sum{});
    if (threadIdx.x % WARP == 0) p.of_rows[row] = {mean, squares / p.len};
}

// A warp for each piece.
template <int N>
__device__ void write(const Normalize& p) {
    long long index = thread_index() / WARP;
    if (index >= p.rows * p.pieces) return;
    Piece<N> piece(p, index);
    Moments moments = p.of_rows ? p.of_rows[piece.row] : piece.moments();
    float factor = rsqrtf(moments.variance + p.epsilon);
    int first = p.channels ? piece.row % p.channels : piece.column, step = p.channels ? 0 : 1;
    Floats output = p.output + (piece.row * p.len + piece.column);
    // No store comes between the loads of scale and bias, so they are all in flight together.
#pragma unroll
    for (int i = 0; i < N; i++) {
        int entry = first + step * min(piece.offset(i), piece.len - 1);
        float normal = (piece.values[i] - moments.mean) * factor;
        piece.values[i] = normal * (p.scale ? p.scale[entry] : 1) + (p.bias ? p.bias[entry] : 0);
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (piece.offset(i) < piece.len) output.set(piece.offset(i), piece.values[i]);
    }
}

KERNEL(normalize_write, Normalize) { write<PIECE / WARP>(p); }

// For rows of at most 8 * WARP values.
KERNEL(normalize_write_short, Normalize) { write<8>(p); }
