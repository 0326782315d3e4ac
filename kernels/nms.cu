// Greedy suppression. A problem is a set of scores that compete: an image, or one class of an image.
//
// The whole GPU lists the scores that pass. Then a block for each problem walks them from the best down, as the
// CPU does, and stops when the output is full.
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

struct Candidates {
    Floats scores;
    Keying keying;
    // Negative for none.
    int background;
    int blocks_per_problem;
    // [problems, boxes * classes] in any order, and their counts, which start at 0.
    Key* keys;
    int* counts;
};

KERNEL(nms_candidates, Candidates) {
    int problem = blockIdx.x / p.blocks_per_problem, pairs = p.keying.boxes * p.keying.classes;
    unsigned pair = blockIdx.x % p.blocks_per_problem * BLOCK + threadIdx.x, lane = threadIdx.x % WARP;
    Key key = p.keying.end;
    if (pair < pairs) {
        float score = p.scores[problem * pairs + pair];
        if (score == score && (int)pair % p.keying.classes != p.background) key = p.keying.key(pair, score);
    }
    unsigned passing = __ballot_sync(ALL_LANES, key < p.keying.end);
    if (passing == 0) return;
    int first = __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(&p.counts[problem], __popc(passing)) : 0, 0);
    if (key < p.keying.end) p.keys[problem * pairs + first + __popc(passing & ((1u << lane) - 1))] = key;
}

struct Comparisons {
    const int* counts;
    unsigned long long* total;
    int problems;
};

// One block adds up the work of problems that may keep every candidate.
KERNEL(nms_count_comparisons, Comparisons) {
    unsigned long long total = 0;
    for (long long problem = threadIdx.x; problem < p.problems; problem += BLOCK) {
        total += (unsigned long long)p.counts[problem] * p.counts[problem];
    }
    total = reduce_block(total, Sum{});
    if (threadIdx.x == 0) *p.total = total;
}

enum class Coding { AsGiven, Corners, CentreAndSize };

struct Boxes {
    // [images, count, classes, width], and null or [anchor_images, count, 4].
    Floats values, anchors;
    int count, classes, width, anchor_images;
    int problems_per_image;
    Coding coding;

    __device__ Coordinates decode(int problem, Pick pick) const {
        int image = problem / problems_per_image;
        int row = (image * count + pick.index) * classes + min(pick.label, classes - 1);
        Coordinates box = Coordinates::read(values, width, row), anchor = {};
        if (anchors) anchor = Coordinates::read(anchors, 4, min(image, anchor_images - 1) * count + pick.index);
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

struct Suppress {
    Keying keying;
    Boxes boxes;
    Upright upright;
    // An IoU above this suppresses.
    float bar;
    bool is_class_agnostic;
    int per_class, per_problem;
    const Key* keys;
    const int* key_counts;
    // As large as `keys`, for a batch that does not fit shared memory.
    Key* batches;
    // [problems, classes] zeros, or null if `per_class` cannot be reached.
    int* seen;
    // Laid out like the picks.
    Contender* kept;
    Picks picks;
};

// What the warps found out about a heat: one candidate for each lane. Bit l is about the candidate of lane l.
struct Heat {
    // Those that a box kept earlier suppresses, among the boxes that warp w looked at.
    unsigned beaten[WARP];
    // Those that candidate w would suppress, and those of its class.
    unsigned rivals[WARP], classmates[WARP];
    int kept;
};

// The first warp settles the heat in order, and appends its survivors.
__device__ void settle(const Suppress& p, Heat& heat, const Contender& own, const Key* keys, int count, int kept) {
    int lane = threadIdx.x;
    unsigned earlier = (1u << lane) - 1;
    bool is_running = lane < count;
    if (p.seen) {
        int* seen = p.seen + blockIdx.x * p.keying.classes + own.label;
        int rank = *seen + __popc(heat.classmates[lane] & earlier);
        __syncwarp();
        if (heat.classmates[lane] >> lane == 1) *seen = rank + 1;
        is_running &= rank < p.per_class;
    }
    unsigned beaten = reduce_warp(heat.beaten[lane], [](unsigned a, unsigned b) { return a | b; });
    unsigned alive = __ballot_sync(ALL_LANES, is_running) & ~beaten;
    for (int leader = 0; leader < WARP; leader++) {
        if (alive >> leader & 1) alive &= ~heat.rivals[leader];
    }
    int place = kept + __popc(alive & earlier);
    if (alive >> lane & 1 && place < p.picks.capacity) {
        p.kept[blockIdx.x * p.picks.capacity + place] = own;
        p.picks.values[blockIdx.x * p.picks.capacity + place] = p.keying.pick(keys[lane]);
    }
    if (lane == 0) heat.kept = min(kept + __popc(alive), p.picks.capacity);
}

// Runs sorted keys against the `kept` boxes and each other, and returns the new number kept.
template <typename Overlap>
__device__ int walk(const Suppress& p, Overlap overlap, const Key* keys, int count, int kept) {
    // Boxes are fetched for several heats at once, to share the wait for memory.
    constexpr int STAGED = 8 * WARP;
    __shared__ Contender staged[STAGED];
    __shared__ Heat heat;
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (int first = 0; first < count && kept < p.picks.capacity; first += WARP) {
        if (first % STAGED == 0) {
            if (threadIdx.x < STAGED) {
                Pick pick = p.keying.pick(keys[min(first + (int)threadIdx.x, count - 1)]);
                staged[threadIdx.x] = {overlap.outline(p.boxes.decode(blockIdx.x, pick)), pick.label};
            }
            __syncthreads();
        }
        Contender own = staged[first % STAGED + lane];
        auto loses_to = [&](Contender other) {
            return (p.is_class_agnostic || other.label == own.label) && overlap.iou(own.outline, other.outline) > p.bar;
        };
        bool is_beaten = false;
        for (int place = warp; place < kept; place += WARP) {
            is_beaten |= loses_to(p.kept[blockIdx.x * p.picks.capacity + place]);
        }
        Contender mate = staged[first % STAGED + warp];
        unsigned beaten = __ballot_sync(ALL_LANES, is_beaten);
        unsigned rivals = __ballot_sync(ALL_LANES, lane > warp && loses_to(mate));
        unsigned classmates = __ballot_sync(ALL_LANES, first + lane < count && mate.label == own.label);
        if (lane == 0) heat.beaten[warp] = beaten, heat.rivals[warp] = rivals, heat.classmates[warp] = classmates;
        __syncthreads();
        if (warp == 0) settle(p, heat, own, keys + first, count - first, kept);
        __syncthreads();
        kept = heat.kept;
    }
    return kept;
}

template <typename Overlap>
__device__ void suppress(const Suppress& p, Overlap overlap) {
    // As many keys as shared memory has room for.
    constexpr int SHARED_KEYS = 4096;
    // Detectors put a handful of candidates on each object, so the first batch usually fills the output.
    constexpr int CANDIDATES_PER_PICK = 16, GROWTH = 4;
    __shared__ Key small_batch[SHARED_KEYS];
    int start = blockIdx.x * p.keying.boxes * p.keying.classes, total = p.key_counts[blockIdx.x];
    Ranking ranking = {p.keys + start, total, total, 0, p.keying.end};
    int room = min(p.picks.capacity, SHARED_KEYS / CANDIDATES_PER_PICK) * CANDIDATES_PER_PICK;
    int kept = 0, allowed = min(total, p.per_problem);
    while (allowed > 0 && kept < p.picks.capacity) {
        Key* batch = min(room, ranking.remaining) <= SHARED_KEYS ? small_batch : p.batches + start;
        int count = min(ranking.next(batch, room), allowed);
        kept = walk(p, overlap, batch, count, kept);
        allowed -= count;
        room = min(room, INT_MAX / GROWTH) * GROWTH;
    }
    if (threadIdx.x == 0) p.picks.counts[blockIdx.x] = kept;
}

KERNEL_OF(RANKERS, nms_upright, Suppress) { suppress(p, p.upright); }

KERNEL_OF(RANKERS, nms_rotated, Suppress) { suppress(p, Rotated{}); }

// The outputs that a plugin does not have are null.
struct Pad {
    Picks picks;
    Boxes boxes;
    Floats out_boxes, out_scores, float_labels;
    Ints labels, indices, counts;
    // Between the places of `out_boxes`, and of `out_scores`.
    int box_stride, score_stride;
    int images, keep, no_label;
    bool clips, scores_are_logits;
};

// A thread for each place of each image.
KERNEL(nms_pad, Pad) {
    if (thread_index() >= p.images * p.keep) return;
    int row = thread_index(), image = row / p.keep, place = row % p.keep, count = p.picks.counts[image];
    Pick pick = {-1, p.no_label, 0};
    Coordinates box = {};
    if (place < count) {
        pick = p.picks.values[image * p.picks.capacity + place];
        box = p.boxes.decode(image, pick);
        if (p.scores_are_logits) pick.score = 1 / (1 + expf(-pick.score));
    }
    for (int field = 0; field < 5; field++) {
        float value = box.values[field];
        if (p.clips) value = value < 0 ? 0 : value > 1 ? 1 : value;
        if (field < p.boxes.width) p.out_boxes.set(row * p.box_stride + field, value);
    }
    p.out_scores.set(row * p.score_stride, pick.score);
    if (p.float_labels) p.float_labels.set(row, pick.label);
    if (p.labels) p.labels.set(row, pick.label);
    if (p.indices) p.indices.set(row, pick.index);
    if (p.counts && place == 0) p.counts.set(image, count);
}

struct List {
    Picks picks;
    int problems, problems_per_image;
    // The row at which each problem starts, and then the total.
    int* starts;
    long long* rows;
};

// One block.
KERNEL_OF(RANKERS, nms_count_rows, List) {
    int share = p.problems / RANKERS + 1;
    long long first = (long long)threadIdx.x * share, end = min(first + share, (long long)p.problems);
    int own = 0;
    for (long long problem = first; problem < end; problem++) own += p.picks.counts[problem];
    int start = running_sum(own) - own;
    for (long long problem = first; problem < end; problem++) {
        p.starts[problem] = start;
        start += p.picks.counts[problem];
    }
    if (threadIdx.x == RANKERS - 1) p.starts[p.problems] = start;
}

// A block for each problem writes its rows: image, class, box.
KERNEL(nms_list_rows, List) {
    for (int place = threadIdx.x; place < p.picks.counts[blockIdx.x]; place += BLOCK) {
        long long* row = p.rows + 3 * (p.starts[blockIdx.x] + place);
        row[0] = blockIdx.x / p.problems_per_image;
        row[1] = blockIdx.x % p.problems_per_image;
        row[2] = p.picks.values[blockIdx.x * p.picks.capacity + place].index;
    }
}
