// The inverses of a batch of matrices, by Gauss-Jordan elimination with partial pivoting.
#include "common.cuh"

struct Inversion {
    Floats input, output;
    // For each matrix, its rows, each followed by one of the identity.
    float* rows;
    int side;
};

// A block for each matrix.
KERNEL(inverse_matrices, Inversion) {
    __shared__ int best;
    __shared__ float pivot;
    int len = 2 * p.side, first = blockIdx.x * p.side * p.side;
    float* rows = p.rows + 2LL * first;
    for (int index = threadIdx.x; index < p.side * len; index += blockDim.x) {
        int row = index / len, column = index % len;
        rows[index] = column < p.side ? p.input[first + row * p.side + column] : column - p.side == row;
    }
    __syncthreads();
    for (int step = 0; step < p.side; step++) {
        if (threadIdx.x == 0) {
            best = step;
            for (int row = step + 1; row < p.side; row++) {
                if (fabsf(rows[row * len + step]) > fabsf(rows[best * len + step])) best = row;
            }
            pivot = rows[best * len + step];
        }
        __syncthreads();
        for (int column = step + threadIdx.x; column < len; column += blockDim.x) {
            float scaled = rows[best * len + column] / pivot;
            rows[best * len + column] = rows[step * len + column];
            rows[step * len + column] = scaled;
        }
        __syncthreads();
        // This step's column holds the factors, and is never read again.
        for (int index = threadIdx.x; index < p.side * len; index += blockDim.x) {
            int row = index / len, column = index % len;
            if (row != step && column > step) rows[index] -= rows[row * len + step] * rows[step * len + column];
        }
        __syncthreads();
    }
    for (int index = threadIdx.x; index < p.side * p.side; index += blockDim.x) {
        p.output.set(first + index, rows[index / p.side * len + p.side + index % p.side]);
    }
}
