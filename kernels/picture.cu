// Turns a picture's 8-bit pixels into a network's input.
#include "common.cuh"

struct NormalizePicture {
    const unsigned char* pixels;
    Floats planes;
    int size[2], corner[2], canvas[2];
    int channels, is_bgr;
    float mean[3], deviation[3], fill[3];
};

// A thread for each pixel of the canvas.
KERNEL(normalize_picture, NormalizePicture) {
    long long at = thread_index(), area = (long long)p.canvas[0] * p.canvas[1];
    if (at >= area) return;
    int x = at % p.canvas[0] - p.corner[0], y = at / p.canvas[0] - p.corner[1];
    bool is_inside = x >= 0 && x < p.size[0] && y >= 0 && y < p.size[1];
    long long pixel = ((long long)y * p.size[0] + x) * p.channels;
#pragma unroll
    for (int plane = 0; plane < 3; plane++) {
        if (plane >= p.channels) break;
        int channel = p.is_bgr ? p.channels - 1 - plane : plane;
        float value = p.fill[plane];
        if (is_inside) value = (p.pixels[pixel + channel] - p.mean[plane]) / p.deviation[plane];
        p.planes.set(plane * area + at, value);
    }
}
