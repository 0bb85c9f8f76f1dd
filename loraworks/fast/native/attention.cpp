// Flash attention over examples laid end to end, whose keys may be other examples' rows.
//
// A tile is TILE queries of one example that use the same key head, with each query in a lane of its own.
// So the softmax needs no sum across lanes, and keys and values are read where they lie.
#include "basics.h"

#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, VECTORS = 2;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int TILE = LANES * VECTORS;  // six rows of this width fill most of the registers
constexpr int KEYS = 48, WIDEST = 256;

using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// The fields of `_Pass` in attention.py, in order.
struct Pass {
    Size threads, parts, segments, tokens, heads, key_heads, width, padded_width, window;
    float scale;
    const int *query_starts, *key_starts;
    const Size* key_rows;  // null if none is shared
    const Stored* q;       // [tokens, heads, width], as are `out`, `grad` and `grad_q`
    const float *k, *v;    // [key heads, tokens, width]
    Stored* out;
    float* log_sums;  // [tokens, heads]
    const Stored* grad;
    Stored* grad_q;
    float *grad_k, *grad_v;  // [parts, key heads, tokens, padded width], zeroed
};

namespace {

struct Matrix {
    const float* at;
    Size down, across;
};

template <int ROWS> INLINE void multiply_rows(float* c, Size c_down, Matrix a, const float* b, Size b_down,
                                              Size inner, bool add) {
    Vector sums[ROWS][VECTORS];
#define EACH_SUM _Pragma("GCC unroll 8") for (int m = 0; m < ROWS; m++) \
                 _Pragma("GCC unroll 8") for (int n = 0; n < VECTORS; n++)
    EACH_SUM sums[m][n] = add ? reinterpret_cast<Vector*>(c + m * c_down)[n] : Vector{};
    for (Size i = 0; i < inner; i++, a.at += a.across, b += b_down)
        EACH_SUM sums[m][n] += a.at[m * a.down] * reinterpret_cast<const Vector*>(b)[n];
    EACH_SUM reinterpret_cast<Vector*>(c + m * c_down)[n] = sums[m][n];
}

// c[rows, TILE] is, or has added to it, a[rows, inner] times b[inner, TILE].
__attribute__((noinline)) void multiply(float* c, Size c_down, Matrix a, const float* b, Size b_down, Size rows,
                                        Size inner, bool add) {
    auto advance = [&](int done) { rows -= done, c += done * c_down, a.at += done * a.down; };
    for (; rows >= 6; advance(6)) multiply_rows<6>(c, c_down, a, b, b_down, inner, add);
    for (; rows >= 2; advance(2)) multiply_rows<2>(c, c_down, a, b, b_down, inner, add);
    if (rows) multiply_rows<1>(c, c_down, a, b, b_down, inner, add);
}

struct alignas(64) Block {
    float at[WIDEST * TILE];
    float* operator[](Size row) { return at + row * TILE; }
};

struct Tile {
    Size count, first_key;
    Size rows[TILE];      // of [tokens * heads]
    int positions[TILE];  // in the example

    // As [width, TILE]; or, given `by_row`, also as [TILE, padded width].
    void read(const Pass& p, const Stored* from, float factor, Block& by_lane, float* by_row = nullptr) const {
        for (Size i = 0; i < p.width && count < TILE; i++)
            EACH_LANE for (int n = 0; n < TILE; n++) by_lane[i][n] = 0;
        alignas(64) float spare[WIDEST];
        for (Size n = 0, width = p.width; n < count; n++) {
            const Stored* own = from + rows[n] * width;
            float* row = by_row ? by_row + n * p.padded_width : spare;
            EACH_LANE for (Size i = 0; i < width; i++) row[i] = widened(own[i]) * factor;
            for (Size i = width; i < p.padded_width; i++) row[i] = 0;
            for (Size i = 0; i < width; i++) by_lane[i][n] = row[i];
        }
    }

    void write(const Pass& p, Block& by_lane, Size n, float factor, Stored* to) const {
        Stored* own = to + rows[n] * p.width;
        for (Size i = 0, width = p.width; i < width; i++) own[i] = stored(by_lane[i][n] * factor);
    }

    // Calls work(the first's row, how many) for runs of the keys that it sees, with their masked scores ready.
    template <class Work> void each_run(const Pass& p, const float* k, Block& q, Block& scores, Work work) const {
        int window = p.window, end = positions[count - 1] + 1;
        for (int first = most(0, positions[0] - window + 1), keys; first < end; first += keys) {
            Size row = p.key_rows ? p.key_rows[first_key + first] : first_key + first;
            for (keys = 1; keys < least(KEYS, end - first); keys++)
                if (p.key_rows && p.key_rows[first_key + first + keys] != row + keys) break;
            multiply(scores.at, TILE, {k + row * p.width, p.width, 1}, q.at, TILE, keys, p.width, false);
            bool all_seen = first + keys - 1 <= positions[0] && end - 1 - first < window;
            for (int key = 0; key < keys && !all_seen; key++)
                EACH_LANE for (int n = 0; n < TILE; n++) {
                    unsigned back = positions[n] - first - key;  // a later key is very far back
                    scores[key][n] = back < unsigned(window) ? scores[key][n] : -__builtin_inff();
                }
            work(row, keys);
        }
    }
};

// A key head's tiles are dealt into `parts`, each with gradients of its own, so no two tasks write to one place.
template <class Work> void each_tile(const Pass& p, Work work) {
    in_parallel(p.threads, p.parts * p.key_heads, 1, [&](Size task) {
        Size head = task % p.key_heads, group = p.heads / p.key_heads, dealt = 0;
        for (Size segment = 0; segment < p.segments; segment++) {
            Size start = p.query_starts[segment], own = p.query_starts[segment + 1] - start;
            Size shared = p.key_starts[segment + 1] - p.key_starts[segment] - own;
            for (Size first = 0; first < own * group; first += TILE) {
                if (dealt++ % p.parts != task / p.key_heads) continue;
                Tile tile{least<Size>(TILE, own * group - first), p.key_starts[segment], {}, {}};
                for (Size n = 0; n < TILE; n++) {
                    unsigned query = first + least(n, tile.count - 1), token = query / unsigned(group);
                    tile.rows[n] = (start + token) * p.heads + head * group + query - token * group;
                    tile.positions[n] = shared + token;
                }
                work(tile, head * p.tokens * p.width, task * p.tokens * p.padded_width);
            }
        }
    });
}

}  // namespace

extern "C" void attend(const Pass& p) {
    each_tile(p, [&](const Tile& tile, Size head, Size) {
        Block q, scores, out;
        alignas(64) float top[TILE], sum[TILE], shrink[TILE];
        tile.read(p, p.q, p.scale, q);
        for (int n = 0; n < TILE; n++) top[n] = -1e30f, sum[n] = 0;
        bool begun = false;
        tile.each_run(p, p.k + head, q, scores, [&](Size row, int keys) {
            EACH_LANE for (int n = 0; n < TILE; n++) shrink[n] = top[n];
            for (int key = 0; key < keys; key++)
                EACH_LANE for (int n = 0; n < TILE; n++) top[n] = most(top[n], scores[key][n]);
            EACH_LANE for (int n = 0; n < TILE; n++) sum[n] *= shrink[n] = exponential(shrink[n] - top[n]);
            for (int key = 0; key < keys; key++)
                EACH_LANE for (int n = 0; n < TILE; n++)
                    sum[n] += scores[key][n] = exponential(scores[key][n] - top[n]);
            for (Size i = 0; i < p.width && begun; i++)
                EACH_LANE for (int n = 0; n < TILE; n++) out[i][n] *= shrink[n];
            multiply(out.at, TILE, {p.v + head + row * p.width, 1, p.width}, scores.at, TILE, p.width, keys, begun);
            begun = true;
        });
        for (Size n = 0; n < tile.count; n++) {
            tile.write(p, out, n, 1 / sum[n], p.out);
            p.log_sums[tile.rows[n]] = top[n] + __builtin_logf(sum[n]);
        }
    });
}

extern "C" void attend_backward(const Pass& p) {
    each_tile(p, [&](const Tile& tile, Size head, Size part) {
        Block q, q_rows, grad, grad_rows, weights, grad_scores, grad_q;
        alignas(64) float log_sum[TILE] = {}, mean[TILE] = {};  // of the weights' gradients, by the weights
        const Size width = p.width, padded = p.padded_width;
        tile.read(p, p.q, p.scale, q, q_rows.at);
        tile.read(p, p.grad, 1, grad, grad_rows.at);
        for (Size n = 0; n < tile.count; n++) {
            const Stored* out = p.out + tile.rows[n] * width;
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (Size i = 0; i < width; i++) sum += widened(out[i]) * grad_rows.at[n * padded + i];
            mean[n] = sum, log_sum[n] = p.log_sums[tile.rows[n]];
        }
        bool begun = false;
        tile.each_run(p, p.k + head, q, weights, [&](Size row, int keys) {
            const float *k = p.k + head + row * width, *v = p.v + head + row * width;
            multiply(grad_scores.at, TILE, {v, width, 1}, grad.at, TILE, keys, width, false);
            for (int key = 0; key < keys; key++)
                EACH_LANE for (int n = 0; n < TILE; n++) {
                    float weight = weights[key][n] = exponential(weights[key][n] - log_sum[n]);
                    grad_scores[key][n] = weight * (grad_scores[key][n] - mean[n]);
                }
            multiply(grad_q.at, TILE, {k, 1, width}, grad_scores.at, TILE, width, keys, begun);
            begun = true;
            for (Size i = 0, at = part + row * padded; i < width; i += TILE) {
                Matrix of_k{grad_scores.at, TILE, 1}, of_v{weights.at, TILE, 1};
                multiply(p.grad_k + at + i, padded, of_k, q_rows.at + i, padded, keys, tile.count, true);
                multiply(p.grad_v + at + i, padded, of_v, grad_rows.at + i, padded, keys, tile.count, true);
            }
        });
        for (Size n = 0; n < tile.count; n++) tile.write(p, grad_q, n, p.scale, p.grad_q);
    });
}
