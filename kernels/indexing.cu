// Kernels that only move or lay out values.
#include "common.cuh"

struct Gather {
    const char* data;
    char* output;
    Ints indices;
    Fault out_of_range;
    // Each image has `rows`, and takes `taken`. All of them together take `count`.
    int rows, taken, count;
    // A row is moved as words of 1, 2, 4, 8 or 16 bytes.
    int row_words, word_bytes;
};

template <typename Word>
__device__ void move(const Gather& p, unsigned from, unsigned to) {
    reinterpret_cast<Word*>(p.output)[to] = reinterpret_cast<const Word*>(p.data)[from];
}

// A thread for each word of the output. An empty row still has one, to check its index.
KERNEL(indexing_gather, Gather) {
    int threads_per_row = max(p.row_words, 1);
    if (thread_index() >= p.count * threads_per_row) return;
    int to = thread_index(), place = to / threads_per_row;
    long long index = p.indices[place];
    if (index < -p.rows || index >= p.rows) return p.out_of_range.raise(index);
    int row = place / p.taken * p.rows + (index < 0 ? index + p.rows : index);
    int from = row * p.row_words + to % threads_per_row;
    switch (p.row_words ? p.word_bytes : 0) {
        case 1: return move<char>(p, from, to);
        case 2: return move<short>(p, from, to);
        case 4: return move<int>(p, from, to);
        case 8: return move<long long>(p, from, to);
        case 16: return move<Wide<int>>(p, from, to);
    }
}

struct Priors {
    Floats base, output;
    int count, columns, base_values;
    // Down, and across.
    int stride[2];
};

// A thread for each value of the output.
KERNEL(indexing_priors, Priors) {
    if (thread_index() >= p.count) return;
    int index = thread_index(), cell = index / p.base_values;
    long long steps = index % 2 ? cell / p.columns : cell % p.columns;
    p.output.set(index, p.base[index % p.base_values] + steps * p.stride[1 - index % 2]);
}
