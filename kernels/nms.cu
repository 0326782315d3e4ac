// Greedy suppression. A problem is a set of scores that compete: an image, or one class of an image.
//
// The whole GPU lists the scores that pass. Then a block for each problem walks them from the best down, as the
// CPU does, and stops when the output is full.
//
// A few problems that keep many boxes would leave most of the GPU idle, so they start with rounds: the block
// ranks the next few thousand candidates, the whole GPU compares them, and the block settles which survive.
// The host cannot know how many rounds are needed, so the block walks whatever the last one leaves.
#include "picks.cuh"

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

// What the host reads, in one wait.
struct Totals {
    unsigned long long rows, comparisons;
};

struct Comparisons {
    int* counts;
    Totals* totals;
    unsigned long long most;
    int problems, capacity;
};

// One block adds up the problems' work, and takes their candidates away if it is too much.
KERNEL(nms_count_comparisons, Comparisons) {
    unsigned long long total = 0;
    for (long long problem = threadIdx.x; problem < p.problems; problem += BLOCK) {
        total += (unsigned long long)p.counts[problem] * min(p.counts[problem], p.capacity);
    }
    total = reduce_block(total, Sum{});
    if (threadIdx.x == 0) p.totals->comparisons = total;
    if (total <= p.most) return;
    for (long long problem = threadIdx.x; problem < p.problems; problem += BLOCK) p.counts[problem] = 0;
}

// As many keys as shared memory has space for.
constexpr int SHARED_KEYS = 4096;

// How far a problem has come. `pending` candidates are in the current round.
struct Progress {
    Key start;
    int remaining, allowed, kept, pending;
};

struct Standing {
    Pick pick;
    // Counted only if there is a `seen`.
    int classmates_ahead;
    // By a box that an earlier round kept.
    bool is_beaten;
};

struct Rounds {
    Progress* progress;
    // Both [problems, capacity], best first.
    Contender* contenders;
    Standing* standings;
    // [problems, capacity / WARP, capacity]: for each candidate, those ahead in each heat that suppress it.
    unsigned* rivals;
    int capacity, blocks_per_problem;
    bool is_first, is_last;
};

struct Suppress {
    Keying keying;
    Boxes boxes;
    Upright upright;
    // An IoU above this suppresses.
    float iou_limit;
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
    Rounds rounds;

    template <typename Overlap>
    __device__ bool loses(Overlap overlap, const Contender& own, const Contender& leader) const {
        bool competes = is_class_agnostic || leader.label == own.label;
        return competes && overlap.iou(own.outline, leader.outline) > iou_limit;
    }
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
        auto loses_to = [&](Contender other) { return p.loses(overlap, own, other); };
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

// Enters sorted keys for the next round.
template <typename Overlap>
__device__ void enter_round(const Suppress& p, Overlap overlap, const Key* keys, int count) {
    for (int index = threadIdx.x; index < count; index += RANKERS) {
        Pick pick = p.keying.pick(keys[index]);
        int entry = blockIdx.x * p.rounds.capacity + index;
        p.rounds.contenders[entry] = {overlap.outline(p.boxes.decode(blockIdx.x, pick)), pick.label};
        int classmates = p.seen ? p.seen[blockIdx.x * p.keying.classes + pick.label] : 0;
        p.rounds.standings[entry] = {pick, classmates, false};
    }
}

// A warp at a time compares one heat of the round with a heat's worth of the boxes ahead of it.
template <typename Overlap>
__device__ void compare_round(const Suppress& p, Overlap overlap) {
    const Rounds& rounds = p.rounds;
    int problem = blockIdx.x / rounds.blocks_per_problem, threads = rounds.blocks_per_problem * BLOCK;
    int count = rounds.progress[problem].pending, kept = rounds.progress[problem].kept;
    int heats = (count + WARP - 1) / WARP, kept_heats = (kept + WARP - 1) / WARP;
    const Contender* contenders = rounds.contenders + problem * rounds.capacity;
    int tiles = heats * (kept_heats + heats);
    for (int tile = thread_index() % threads / WARP; tile < tiles; tile += threads / WARP) {
        bool are_kept = tile / heats < kept_heats;
        int index = tile % heats * WARP + threadIdx.x % WARP;
        int heat = tile / heats - (are_kept ? 0 : kept_heats);
        if (index >= count || (!are_kept && heat * WARP > index)) continue;
        const Contender* leaders = are_kept ? p.kept + problem * p.picks.capacity : contenders;
        Contender own = contenders[index];
        unsigned rivals = 0;
        int classmates = 0, ahead = min((are_kept ? kept : index) - heat * WARP, WARP);
        for (int place = 0; place < ahead; place++) {
            Contender leader = leaders[heat * WARP + place];
            rivals |= (unsigned)p.loses(overlap, own, leader) << place;
            classmates += leader.label == own.label;
        }
        Standing& standing = rounds.standings[problem * rounds.capacity + index];
        if (are_kept) {
            if (rivals) standing.is_beaten = true;
            continue;
        }
        rounds.rivals[(problem * (rounds.capacity / WARP) + heat) * rounds.capacity + index] = rivals;
        if (p.seen && classmates) atomicAdd(&standing.classmates_ahead, classmates);
    }
}

// Whether each thread's candidate survives those of the threads before it. `rivals` has its word for warp w
// at w * stride, and `alive` gets a word for each warp.
//
// All candidates answer to a guess at who survives, until it stops changing. Each pass puts at least one
// more warp right, and chains of suppression are short, so a few passes do.
__device__ bool survives(bool is_running, const unsigned* rivals, int stride, unsigned* alive) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    unsigned of_warp[WARP], mates = is_running ? rivals[warp * stride] : 0, guess = 0;
#pragma unroll
    for (int other = 0; other < WARP; other++) {
        of_warp[other] = is_running && other < warp ? rivals[other * stride] : 0;
    }
    for (bool has_changed = true; has_changed;) {
        if (lane == 0) alive[warp] = guess;
        __syncthreads();
        unsigned beaten = 0, before = guess, last;
#pragma unroll
        for (int other = 0; other < WARP; other++) beaten |= of_warp[other] & alive[other];
        do {
            last = guess;
            guess = __ballot_sync(ALL_LANES, is_running && !beaten && !(mates & last));
        } while (guess != last);
        has_changed = __syncthreads_or(guess != before);
    }
    return guess >> lane & 1;
}

// Appends the survivors of a round of `count` to the `kept` boxes, and returns the new number kept.
__device__ int settle_round(const Suppress& p, int count, int kept) {
    __shared__ unsigned alive[SHARED_KEYS / WARP];
    int capacity = p.rounds.capacity;
    for (int first = 0; first < count && kept < p.picks.capacity; first += RANKERS) {
        int index = first + threadIdx.x, entry = blockIdx.x * capacity + index, settled = first / WARP;
        const unsigned* rivals = p.rounds.rivals + blockIdx.x * (capacity / WARP) * capacity + index;
        unsigned beaten = index >= count;
        if (!beaten) {
            Standing standing = p.rounds.standings[entry];
            if (p.seen) atomicAdd(&p.seen[blockIdx.x * p.keying.classes + standing.pick.label], 1);
            beaten = standing.is_beaten || standing.classmates_ahead >= p.per_class;
        }
        if (!beaten) {
#pragma unroll 16
            for (int heat = 0; heat < settled; heat++) beaten |= rivals[heat * capacity] & alive[heat];
        }
        bool is_alive = survives(!beaten, rivals + settled * capacity, capacity, alive + settled);
        int place = kept + running_sum(is_alive) - 1;
        if (is_alive && place < p.picks.capacity) {
            p.kept[blockIdx.x * p.picks.capacity + place] = p.rounds.contenders[entry];
            p.picks.values[blockIdx.x * p.picks.capacity + place] = p.rounds.standings[entry].pick;
        }
        kept = min(kept + __syncthreads_count(is_alive), p.picks.capacity);
    }
    return kept;
}

// Settles the round before, if there was one. Then it starts the next, or walks to the end.
template <typename Overlap>
__device__ void suppress(const Suppress& p, Overlap overlap) {
    // Detectors put a handful of candidates on each object, so the first batch usually fills the output.
    constexpr int CANDIDATES_PER_PICK = 16, GROWTH = 4;
    __shared__ Key small_batch[SHARED_KEYS];
    const Rounds& rounds = p.rounds;
    int kept = 0;
    if (!rounds.is_first) {
        kept = settle_round(p, rounds.progress[blockIdx.x].pending, rounds.progress[blockIdx.x].kept);
    }
    int start = blockIdx.x * p.keying.boxes * p.keying.classes, total = p.key_counts[blockIdx.x];
    Progress progress =
        rounds.is_first ? Progress{0, total, min(total, p.per_problem)} : rounds.progress[blockIdx.x];
    Ranking ranking = {p.keys + start, total, progress.remaining, progress.start, p.keying.end};
    int allowed = progress.allowed;
    if (!rounds.is_last) {
        bool goes_on = allowed > 0 && kept < p.picks.capacity;
        int slack = rounds.capacity / 8;
        int count = goes_on ? min(ranking.next(small_batch, rounds.capacity, slack), allowed) : 0;
        enter_round(p, overlap, small_batch, count);
        // Others may still be reading the progress.
        __syncthreads();
        if (threadIdx.x == 0) {
            rounds.progress[blockIdx.x] = {ranking.start, ranking.remaining, allowed - count, kept, count};
        }
        return;
    }
    int capacity = min(p.picks.capacity, SHARED_KEYS / CANDIDATES_PER_PICK) * CANDIDATES_PER_PICK;
    while (allowed > 0 && kept < p.picks.capacity) {
        Key* batch = min(capacity, ranking.remaining) <= SHARED_KEYS ? small_batch : p.batches + start;
        int count = min(ranking.next(batch, capacity, capacity / 2), allowed);
        kept = walk(p, overlap, batch, count, kept);
        allowed -= count;
        capacity = min(capacity, INT_MAX / GROWTH) * GROWTH;
    }
    if (threadIdx.x == 0) p.picks.counts[blockIdx.x] = kept;
}

KERNEL_OF(RANKERS, nms_upright, Suppress) { suppress(p, p.upright); }

KERNEL_OF(RANKERS, nms_rotated, Suppress) { suppress(p, Rotated{}); }

KERNEL_OF(RANKERS, nms_gaussian, Suppress) { suppress(p, Gaussian{}); }

KERNEL(nms_compare_upright, Suppress) { compare_round(p, p.upright); }

KERNEL(nms_compare_rotated, Suppress) { compare_round(p, Rotated{}); }

KERNEL(nms_compare_gaussian, Suppress) { compare_round(p, Gaussian{}); }

// The outputs that a plugin does not have are null.
struct Pad {
    Picks picks;
    Boxes boxes;
    Floats out_boxes, out_scores, float_labels;
    Ints labels, indices, counts;
    // Between the places of `out_boxes`, and of `out_scores`.
    int box_stride, score_stride;
    int images, keep;
    // Of the labels and the indices.
    int padding;
    bool clips, scores_are_logits;
};

// A thread for each place of each image.
KERNEL(nms_pad, Pad) {
    if (thread_index() >= p.images * p.keep) return;
    int row = thread_index(), image = row / p.keep, place = row % p.keep, count = p.picks.counts[image];
    Pick pick = {p.padding, p.padding, 0};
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
    // The row at which each problem starts.
    int* starts;
    Totals* totals;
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
    if (threadIdx.x == RANKERS - 1) p.totals->rows = start;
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
