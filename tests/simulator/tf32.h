// How tensor cores round the factors of an f32 product.
#pragma once

#include <cstdint>
#include <cstring>

inline float to_tf32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    bits = value == value ? (bits + 0x1000) & ~0x1fffu : bits;
    memcpy(&value, &bits, 4);
    return value;
}
