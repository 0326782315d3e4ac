// What suppression works on: scores as keys, the boxes that they name, and those that it keeps.
#pragma once

#include "overlap.cuh"
#include "ranking.cuh"

// Turns a float's bits into a number that falls as the float rises, and back.
__device__ unsigned flip(unsigned bits) { return bits >> 31 ? bits : bits ^ INT_MAX; }

struct Pick {
    int index, label;
    float score;
};

// A problem's scores are [boxes, classes]. A key is a flipped score above a position that breaks ties.
struct Keying {
    int boxes, classes;
    bool ties_by_class;
    // The keys of the scores that pass are below this.
    Key end;

    __device__ Key key(int pair, float score) const {
        unsigned position = ties_by_class ? pair % classes * boxes + pair / classes : pair;
        // Adding 0 makes -0 tie with 0.
        return (Key)flip(__float_as_uint(__fadd_rn(score, 0))) << 32 | position;
    }

    __device__ Pick pick(Key key) const {
        int position = (unsigned)key;
        float score = __uint_as_float(flip(key >> 32));
        if (ties_by_class) return {position % boxes, position / boxes, score};
        return {position / classes, position % classes, score};
    }
};

enum class Coding { AsGiven, Corners, CentreAndSize };

struct Boxes {
    // [images, count, classes, width], and null or [anchor_images, count, width].
    Floats values, anchors;
    int count, classes, width, anchor_images;
    int problems_per_image;
    Coding coding;

    __device__ Coordinates decode(int problem, Pick pick) const {
        int image = problem / problems_per_image;
        int row = (image * count + pick.index) * classes + min(pick.label, classes - 1);
        Coordinates box = Coordinates::read(values, width, row), anchor = {};
        if (anchors) anchor = Coordinates::read(anchors, width, min(image, anchor_images - 1) * count + pick.index);
        if (coding == Coding::Corners && anchors) {
            box = box.ordered(), anchor = anchor.ordered();
            for (int field = 0; field < 4; field++) box.values[field] += anchor.values[field];
        }
        for (int axis = 0; axis < 2 && coding == Coding::CentreAndSize; axis++) {
            float centre = box.values[axis], size = box.values[axis + 2], scale = anchor.values[axis + 2];
            if (anchors) centre = centre * scale + anchor.values[axis], size = scale * expf(size);
            box.values[axis] = centre - size / 2, box.values[axis + 2] = centre + size / 2;
        }
        return box;
    }
};

struct alignas(16) Contender {
    Outline outline;
    int label;
};

// What each problem keeps: [problems, capacity], best first, and their counts.
struct Picks {
    Pick* values;
    int* counts;
    int capacity;
};
