// Intersection over union, for upright and rotated boxes. src/ops/nms/overlap.rs explains the method.
#pragma once

#include "common.cuh"

// A box as a tensor holds it. An upright box leaves the last value 0.
struct Coordinates {
    float values[5];

    __device__ static Coordinates read(Floats boxes, int width, int index) {
        Floats box = boxes + (long long)index * width;
        return {{box[0], box[1], box[2], box[3], width == 5 ? box[4] : 0}};
    }

    // Puts the smaller value of each axis first. NaN stays where it is.
    __device__ Coordinates ordered() const {
        auto [x1, y1, x2, y2, unused] = values;
        return {{x1 > x2 ? x2 : x1, y1 > y2 ? y2 : y1, x1 > x2 ? x1 : x2, y1 > y2 ? y1 : y2, unused}};
    }
};

// What is worked out once for each box.
struct Outline {
    float values[7];
};

__device__ inline float clamp_to(float value, float bound) { return fminf(fmaxf(value, -bound), bound); }

// Never NaN: a box that is not finite overlaps nothing.
__device__ inline float over_union(float intersection, float areas) {
    return fmaxf(intersection / __fsub_rn(areas, intersection), 0);
}

// Nothing is fused, so that an IoU at the threshold falls on the same side as on the CPU.
struct Upright {
    bool orders_corners;
    float area_offset, intersection_offset, widest_gap;

    __device__ Outline outline(Coordinates corners) const {
        auto [x1, y1, x2, y2, unused] = (orders_corners ? corners.ordered() : corners).values;
        return {{x1, y1, x2, y2, __fmul_rn(x2 - x1 + area_offset, y2 - y1 + area_offset), unused}};
    }

    __device__ float iou(const Outline& one, const Outline& other) const {
        const float *a = one.values, *b = other.values;
        float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
        if (fminf(width, height) < -widest_gap) return 0;
        return over_union(__fmul_rn(width + intersection_offset, height + intersection_offset), a[4] + b[4]);
    }
};

struct Rotated {
    __device__ Outline outline(Coordinates box) const {
        constexpr float LEAST_AREA = 1e-14f;
        auto [x, y, width, height, angle] = box.values;
        float half_width = fabsf(width) / 2, half_height = fabsf(height) / 2;
        // A radius of minus infinity reaches nothing.
        float radius = width * height >= LEAST_AREA ? hypotf(half_width, half_height) : -__int_as_float(0x7f800000);
        return {{x, y, radius, half_width, half_height, cosf(angle), sinf(angle)}};
    }

    __device__ float iou(const Outline& one, const Outline& other) const {
        auto [own_x, own_y, own_radius, right, top, own_cos, own_sin] = one.values;
        auto [other_x, other_y, other_radius, half_width, half_height, other_cos, other_sin] = other.values;
        float dx = other_x - own_x, dy = other_y - own_y, reach = own_radius + other_radius;
        if (!(reach > 0 && dx * dx + dy * dy < reach * reach)) return 0;

        // From here on the frame is that of `one`, in which it is upright and centred.
        float x = dx * own_cos + dy * own_sin, y = dy * own_cos - dx * own_sin;
        float cos = other_cos * own_cos + other_sin * own_sin, sin = other_sin * own_cos - other_cos * own_sin;
        float along = fabsf(cos), across = fabsf(sin);
        bool touch = fabsf(x) < half_width * along + half_height * across + right &&
                     fabsf(y) < half_width * across + half_height * along + top &&
                     fabsf(x * cos + y * sin) < along * right + across * top + half_width &&
                     fabsf(y * cos - x * sin) < across * right + along * top + half_height;
        if (!touch) return 0;

        float ux = half_width * cos, uy = half_width * sin, vx = -half_height * sin, vy = half_height * cos;
        Point corners[4] = {
            {x + ux + vx, y + uy + vy}, {x - ux + vx, y - uy + vy}, {x - ux - vx, y - uy - vy}, {x + ux - vx, y + uy - vy},
        };
        float intersection = 0;
        for (int side = 0; side < 4; side++) {
            intersection += swept_area(corners[side], corners[(side + 1) % 4], {right, top});
        }
        float area = __fmul_rn(4 * right, top), other_area = __fmul_rn(4 * half_width, half_height);
        return over_union(fminf(intersection, fminf(area, other_area)), area + other_area);
    }

private:
    struct Point {
        float x, y;
    };

    // The integral of x dy along an edge whose points are clamped into the centred rectangle that has `corner`.
    __device__ static float swept_area(Point from, Point to, Point corner) {
        float y0 = clamp_to(from.y, corner.y), y1 = clamp_to(to.y, corner.y);
        if (y0 == y1) return 0;
        float slope = (to.x - from.x) / (to.y - from.y);
        float x0 = (y0 - from.y) * slope + from.x, x1 = (y1 - from.y) * slope + from.x;
        float low = fminf(x0, x1), high = fmaxf(x0, x1);
        float first = clamp_to(low, corner.x), last = clamp_to(high, corner.x);
        float before = fmaxf(fminf(high, -corner.x) - low, 0), after = fmaxf(high - fmaxf(low, corner.x), 0);
        float length = before + (last - first) + after;
        float sum = (after - before) * corner.x + (last - first) * (last + first) / 2;
        return (length > 0 ? sum / length : first) * (y1 - y0);
    }
};

struct Gaussian {
    __device__ Outline outline(Coordinates box) const {
        auto [x1, y1, x2, y2, angle] = box.values;
        float width = x2 - x1, height = y2 - y1, cos = cosf(angle), sin = sinf(angle);
        float along = width * width / 12, across = height * height / 12;
        float xx = along * cos * cos + across * sin * sin, yy = along * sin * sin + across * cos * cos;
        return {{x1 + width / 2, y1 + height / 2, xx, yy, (along - across) * cos * sin, fabsf(width * height) / 12, 0}};
    }

    __device__ float iou(const Outline& one, const Outline& other) const {
        const float *a = one.values, *b = other.values;
        float dx = b[0] - a[0], dy = b[1] - a[1], xx = a[2] + b[2], yy = a[3] + b[3], xy = a[4] + b[4];
        float determinant = xx * yy - xy * xy, inverse = 1 / determinant;
        float distance = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) * inverse / 4;
        float shared = expf(-distance) * sqrtf(4 * a[5] * b[5] * inverse);
        return determinant > 0 && shared > 0 ? 1 - sqrtf(fmaxf(1 - shared, 0)) : 0;
    }
};
