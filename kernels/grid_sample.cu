// PyTorch's grid_sample, for images and volumes.
#include "sampling.cuh"

enum Padding { ZEROS, BORDER, REFLECTION };

// Stands in for any coordinate further out, so that border and reflection padding never see an infinity.
constexpr float FARTHEST = 1 << 30;
// The value of a planar grid that means 1.
constexpr float PLANAR_UNIT = 10;

struct GridSample {
    Floats input, grid, output;
    int images, channels, points;
    // Width, height and depth.
    int extent[3];
    int padding;
    bool align_corners, has_planar_grid;
};

__device__ float pad(const GridSample& p, float coordinate, float size) {
    if (p.padding == ZEROS) return coordinate;
    if (p.padding == REFLECTION) {
        // Any period will do for a single pixel, which the clamp below finds.
        float edge = p.align_corners ? 0 : -0.5f, period = 2 * fmaxf(p.align_corners ? size - 1 : size, 1);
        float distance = fabsf(coordinate - edge), phase = fmaf(floorf(distance / period), -period, distance);
        coordinate = edge + fminf(phase, period - phase);
    }
    return fminf(fmaxf(coordinate, 0), size - 1);
}

// The pixels that a point reads along one axis. One that is off the input is negative.
template <int SPAN>
struct Taps {
    int pixels[SPAN];
    float weights[SPAN];

    __device__ static Taps at(const GridSample& p, int axis, float value) {
        float size = p.extent[axis];
        // Rounded as on the CPU, so that both find the same nearest pixel.
        float coordinate = p.align_corners ? __fmul_rn(value + 1, (size - 1) / 2) : __fmul_rn(value + 1, size / 2) - 0.5f;
        if (p.padding != ZEROS) coordinate = isnan(coordinate) ? 0 : fminf(fmaxf(coordinate, -FARTHEST), FARTHEST);
        if (SPAN < 4) coordinate = pad(p, coordinate, size);
        float whole = SPAN == 1 ? rintf(coordinate) : floorf(coordinate), fraction = coordinate - whole;
        Taps taps;
        for (int tap = 0; tap < SPAN; tap++) {
            float position = SPAN == 4 ? pad(p, whole + (tap - 1), size) : whole + tap;
            taps.pixels[tap] = position >= 0 && position < size ? (int)position : -1;
            taps.weights[tap] = SPAN == 1 ? 1 : SPAN == 4 ? cubic_weight(tap, fraction) : tap ? fraction : 1 - fraction;
        }
        return taps;
    }
};

template <int SPAN, int AXES>
__device__ void sample(const GridSample& p) {
    ChannelRun run = ChannelRun::of_thread(p.images, p.channels, p.points);
    if (run.channels == 0) return;
    auto point = [&](int axis) {
        if (p.has_planar_grid) return p.grid[(run.entry * AXES + axis) * p.points + run.point] / PLANAR_UNIT;
        return p.grid[(run.entry * p.points + run.point) * AXES + axis];
    };
    Taps<SPAN> columns = Taps<SPAN>::at(p, 0, point(0)), rows = Taps<SPAN>::at(p, 1, point(1)), slices = {{0}, {1}};
    if (AXES == 3) slices = Taps<SPAN>::at(p, 2, point(2));

    int first_plane = run.entry * p.channels + run.channel;
    for (int plane = first_plane; plane < first_plane + run.channels; plane++) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < SPAN * SPAN * (AXES == 3 ? SPAN : 1); tap++) {
            int k = tap / SPAN / SPAN, i = tap / SPAN % SPAN, j = tap % SPAN;
            int z = slices.pixels[k], y = rows.pixels[i], x = columns.pixels[j];
            if ((z | y | x) < 0) continue;
            float value = p.input[((plane * p.extent[2] + z) * p.extent[1] + y) * p.extent[0] + x];
            sum += slices.weights[k] * rows.weights[i] * columns.weights[j] * value;
        }
        p.output.set(plane * p.points + run.point, sum);
    }
}

KERNEL(grid_sample_nearest, GridSample) { sample<1, 2>(p); }
KERNEL(grid_sample_linear, GridSample) { sample<2, 2>(p); }
KERNEL(grid_sample_cubic, GridSample) { sample<4, 2>(p); }
KERNEL(grid_sample_nearest_volume, GridSample) { sample<1, 3>(p); }
KERNEL(grid_sample_linear_volume, GridSample) { sample<2, 3>(p); }

struct Rotation {
    Floats angle, center;
    float* grid;
    int height, width;
};

// A thread for each pixel writes where it comes from. src/ops/grid_sample/rotate.rs has the same steps.
KERNEL(grid_sample_rotation, Rotation) {
    if (thread_index() >= p.height * p.width) return;
    int pixel = thread_index();
    float radians = p.angle[0] * (3.14159265f / 180), sin = sinf(radians), cos = cosf(radians);
    float x = pixel % p.width + 0.5f - p.center[0], y = pixel / p.width + 0.5f - p.center[1];
    p.grid[2LL * pixel] = (x * cos - y * sin + p.center[0]) * 2 / p.width - 1;
    p.grid[2LL * pixel + 1] = (x * sin + y * cos + p.center[1]) * 2 / p.height - 1;
}
