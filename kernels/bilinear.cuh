// Bilinear sampling of a row-major plane. Any coordinate is safe, NaN included.
#pragma once

#include "common.cuh"

// Where a point lies and what its corners weigh: worked out once, and used for every channel.
struct Bilinear {
    static constexpr int OUTSIDE = -1;

    // Top left, top right, bottom left, bottom right: `row * width + column`, or OUTSIDE.
    int corners[4];
    float weights[4];

    // Samples as zero.
    __device__ static Bilinear nothing() { return {{OUTSIDE, OUTSIDE, OUTSIDE, OUTSIDE}, {0, 0, 0, 0}}; }

    // The plane is zero outside.
    __device__ static Bilinear with_zeros(float y, float x, int height, int width) {
        if (!(y > -1 && y < height && x > -1 && x < width)) return nothing();
        int top = (int)floorf(y), left = (int)floorf(x);
        Bilinear point = weighted(y - top, x - left);
        for (int corner = 0; corner < 4; corner++) {
            int row = top + corner / 2, column = left + corner % 2;
            bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
            point.corners[corner] = is_inside ? row * width + column : OUTSIDE;
        }
        return point;
    }

    // The plane's edge goes on for ever. NaN counts as 0.
    __device__ static Bilinear clamped(float y, float x, int height, int width) {
        if (height == 0 || width == 0) return nothing();
        y = fminf(fmaxf(y, 0), height - 1);
        x = fminf(fmaxf(x, 0), width - 1);
        // A side over 2^24 may have been rounded up.
        int top = min(__float2int_rd(y), height - 1), left = min(__float2int_rd(x), width - 1);
        Bilinear point = weighted(y - top, x - left);
        for (int corner = 0; corner < 4; corner++) {
            point.corners[corner] = min(top + corner / 2, height - 1) * width + min(left + corner % 2, width - 1);
        }
        return point;
    }

    __device__ Bilinear scaled(float scale) const {
        Bilinear point = *this;
        for (float& weight : point.weights) weight *= scale;
        return point;
    }

    // `stride` is the distance between neighbouring pixels: 1, or the channel count if channels come last.
    __device__ float sample(Floats plane, int stride = 1) const {
        float sum = 0;
        for (int corner = 0; corner < 4; corner++) {
            sum += weights[corner] * (corners[corner] == OUTSIDE ? 0 : plane[corners[corner] * stride]);
        }
        return sum;
    }

    // The largest of the four terms that `sample` adds.
    __device__ float largest_term(Floats plane) const {
        float largest = 0;
        for (int corner = 0; corner < 4; corner++) {
            float term = weights[corner] * (corners[corner] == OUTSIDE ? 0 : plane[corners[corner]]);
            largest = corner == 0 ? term : fmaxf(largest, term);
        }
        return largest;
    }

    // N neighbouring channels of a channels-last image. `image` and `stride` keep each load aligned.
    template <typename T, int N>
    __device__ Wide<float, N> sample_wide(const T* image, int stride) const {
        Wide<float, N> sums = {};
        for (int corner = 0; corner < 4; corner++) {
            Wide<T, N> pixel = {};
            if (corners[corner] != OUTSIDE) {
                pixel = *reinterpret_cast<const Wide<T, N>*>(image + corners[corner] * stride);
            }
            for (int i = 0; i < N; i++) sums.values[i] += weights[corner] * to_float(pixel.values[i]);
        }
        return sums;
    }

private:
    __device__ static Bilinear weighted(float lower, float right) {
        return {{}, {(1 - lower) * (1 - right), (1 - lower) * right, lower * (1 - right), lower * right}};
    }
};
