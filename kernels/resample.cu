// Bicubic resizing and CARAFE. A thread writes one output pixel of a run of channels.
#include "sampling.cuh"

// Output pixel `p` reads the input at `(p + centre) * step - centre`.
struct Axis {
    int input, output;
    float step, centre;
};

struct CubicTaps {
    int pixels[4];
    float weights[4];

    __device__ CubicTaps(Axis axis, int position) {
        float coordinate = (position + axis.centre) * axis.step - axis.centre, whole = floorf(coordinate);
        for (int tap = 0; tap < 4; tap++) {
            pixels[tap] = min(max(__float2int_rz(whole + (tap - 1)), 0), axis.input - 1);
            weights[tap] = cubic_weight(tap, coordinate - whole);
        }
    }
};

struct Bicubic {
    Floats input, output;
    Axis y, x;
    int planes;
};

KERNEL(resample_bicubic, Bicubic) {
    int area = p.y.output * p.x.output;
    ChannelRun run = ChannelRun::of_thread(1, p.planes, area);
    CubicTaps rows(p.y, run.point / p.x.output), columns(p.x, run.point % p.x.output);
    for (int plane = run.channel; plane < run.channel + run.channels; plane++) {
        float sum = 0;
        for (int i = 0; i < 4; i++) {
            Floats row = p.input + (plane * p.y.input + rows.pixels[i]) * p.x.input;
            float resized = 0;
            for (int j = 0; j < 4; j++) resized += columns.weights[j] * row[columns.pixels[j]];
            sum += rows.weights[i] * resized;
        }
        p.output.set(plane * area + run.point, sum);
    }
}

struct Carafe {
    Floats input, masks, output;
    // Of all images, and the channels in each.
    int groups, channels;
    int height, width, kernel, scale;
};

KERNEL(resample_carafe, Carafe) {
    int columns = p.width * p.scale, area = p.height * p.scale * columns;
    ChannelRun run = ChannelRun::of_thread(p.groups, p.channels, area);
    if (run.channels == 0) return;
    int top = run.point / columns / p.scale - p.kernel / 2, left = run.point % columns / p.scale - p.kernel / 2;
    int first_plane = run.entry * p.channels + run.channel;
    float sums[RUN] = {};
    for (int i = 0; i < p.kernel; i++) {
        for (int j = 0; j < p.kernel; j++) {
            float mask = p.masks[((run.entry * p.kernel + i) * p.kernel + j) * area + run.point];
            int y = top + i, x = left + j;
            bool is_inside = y >= 0 && y < p.height && x >= 0 && x < p.width;
#pragma unroll
            for (int channel = 0; channel < RUN; channel++) {
                bool is_read = is_inside && channel < run.channels;
                sums[channel] += mask * (is_read ? p.input[((first_plane + channel) * p.height + y) * p.width + x] : 0);
            }
        }
    }
#pragma unroll
    for (int channel = 0; channel < RUN; channel++) {
        if (channel < run.channels) p.output.set((first_plane + channel) * area + run.point, sums[channel]);
    }
}
