// Swaps the last two axes of a batch of matrices, such as to put an image's channels last.
#include "common.cuh"

constexpr int TILE = 32;

struct Transpose {
    Floats from, to;
    int rows, columns;
};

// A block for each tile, which goes through shared memory so that both reads and writes are contiguous.
KERNEL(transpose_tiles, Transpose) {
    // The odd width puts a column's values in different banks.
    __shared__ float tile[TILE][TILE + 1];
    int across = (p.columns - 1) / TILE + 1, down = (p.rows - 1) / TILE + 1;
    int left = blockIdx.x % across * TILE, top = blockIdx.x / across % down * TILE;
    long long matrix = blockIdx.x / across / down;
    Floats from = p.from + matrix * p.rows * p.columns, to = p.to + matrix * p.rows * p.columns;
    int height = min(TILE, p.rows - top), width = min(TILE, p.columns - left);

    int lane = threadIdx.x % TILE;
    for (int row = threadIdx.x / TILE; row < height && lane < width; row += BLOCK / TILE) {
        tile[row][lane] = from[(top + row) * p.columns + left + lane];
    }
    __syncthreads();
    for (int column = threadIdx.x / TILE; column < width && lane < height; column += BLOCK / TILE) {
        to.set((left + column) * p.rows + top + lane, tile[lane][column]);
    }
}
