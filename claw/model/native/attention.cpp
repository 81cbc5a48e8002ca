// Flash attention over a token tree. It needs no mask: a tile of queries finds its keys by walking up the tree.
//
// The heads that share a key head become extra rows of queries. Scores are [keys, rows], so that a vector holds many
// rows, and softmax never sums within a vector.
#include "attention.h"

#include <cmath>
#include <vector>

#include "multiply.h"

constexpr int ROWS = 48, KEYS = 48;  // of a tile, and in a block

struct Gradients {
    Heads queries, outputs;
    float* keys_and_values;  // [parts, kv_heads, first + count, both widths]
    Int parts;
};

// Up to ROWS rows of one key head's queries, and the block of keys that they have reached.
struct Tile {
    struct Key {
        Int node;
        uint64_t rows;  // a bit for each that sees it
    };
    const Problem& p;
    const Int width = p.keys.width, value_width = p.values.width;
    Int kv_head, first_row, rows, key_count;
    Key block[KEYS];
    std::vector<Key> frontier;  // where each path has got to, sorted by node
    Buffer queries{ROWS, width}, query_columns{width, ROWS}, keys{KEYS, width}, values{KEYS, value_width};
    Buffer scores{KEYS, ROWS}, slopes{KEYS, ROWS};

    explicit Tile(const Problem& problem) : p(problem) {}
    static uint64_t bit(Int row) { return uint64_t(1) << row; }
    Int node_of(Int row) const { return (first_row + row) / p.sharing; }
    Int head_of(Int row) const { return kv_head * p.sharing + (first_row + row) % p.sharing; }
    Number* row_in(const Heads& heads, Int row) const { return heads.at(head_of(row), node_of(row)); }
    float& log_sum(Int row) const { return p.log_sums[kv_head * p.count * p.sharing + first_row + row]; }

    void start(Int head, Int row) {
        kv_head = head, first_row = row, rows = std::min<Int>(ROWS, p.count * p.sharing - row);
        for (Int row = 0; row < rows; row++) reach({p.first + node_of(row), bit(row)});
        load(p.queries, queries, query_columns);
    }

    void load(const Heads& heads, Matrix as_rows, Matrix as_columns) const {
        for (Int row = 0; row < rows; row++) copy(&as_rows(row, 0), row_in(heads, row), heads.width);
        std::fill(&as_rows(rows, 0), &as_rows(ROWS, 0), 0.f);
        for (Int i = 0; i < heads.width; i++)
#pragma omp simd
            for (int row = 0; row < ROWS; row++) as_columns.data[i * ROWS + row] = as_rows.data[row * heads.width + i];
    }

    void reach(Key key) {
        auto place = frontier.end();
        while (place != frontier.begin() && place[-1].node > key.node) place--;
        if (place != frontier.begin() && place[-1].node == key.node) place[-1].rows |= key.rows;
        else frontier.insert(place, key);
    }

    // A parent comes before its children, so the last node of the frontier has met all the paths that lead to it.
    bool next_block() {
        for (key_count = 0; key_count < KEYS && !frontier.empty();) {
            Key key = frontier.back();
            frontier.pop_back();
            for (Int row = 0; p.window && row < rows; row++)
                if (p.depths[p.first + node_of(row)] - p.depths[key.node] >= p.window) key.rows &= ~bit(row);
            if (!key.rows) continue;
            if (p.parents[key.node] >= 0) reach({p.parents[key.node], key.rows});
            block[key_count++] = key;
            prefetch(p.keys.at(kv_head, key.node), width);
            prefetch(p.values.at(kv_head, key.node), value_width);
        }
        for (Int k = 0; k < key_count; k++) copy(&keys(k, 0), p.keys.at(kv_head, block[k].node), width);
        score();
        for (Int k = 0; k < key_count; k++) copy(&values(k, 0), p.values.at(kv_head, block[k].node), value_width);
        return key_count;
    }

    void score() {
        multiply(scores, keys, query_columns, key_count, width, ROWS, false);
        const float scale = p.scale, cap = p.cap;
        for (Int k = 0; k < key_count; k++) {
            float *score = &scores(k, 0), *slope = &slopes(k, 0);
            if (cap)
#pragma omp simd
                for (int row = 0; row < ROWS; row++) {
                    float tanh = 2 * sigmoid(score[row] * (2 * scale / cap)) - 1;
                    score[row] = tanh * (cap / scale), slope[row] = 1 - tanh * tanh;
                }
            for (int first = 0; first < ROWS; first += 16) {
                uint32_t seen = block[k].rows >> first;
#pragma omp simd
                for (int i = 0; i < 16; i++) score[first + i] = seen >> i & 1 ? score[first + i] * scale : UNSEEN;
            }
        }
    }
};

static void forward(const Problem& p) {
    Tile tile(p);
    Buffer sums(ROWS, p.values.width);
    const Int tiles = (p.count * p.sharing + ROWS - 1) / ROWS, width = p.values.width;
#pragma omp for schedule(dynamic) nowait
    for (Int job = 0; job < p.kv_heads * tiles; job++) {
        tile.start(job / tiles, job % tiles * ROWS);
        sums.clear();
        float highest[ROWS], totals[ROWS], fading[ROWS];
        for (int row = 0; row < ROWS; row++)
            highest[row] = p.sinks ? p.sinks[tile.head_of(row)] : UNSEEN / 2, totals[row] = p.sinks ? 1 : 0;
        while (tile.next_block()) {
            float* scores = tile.scores.data;
            copy(fading, highest, ROWS);
            for (Int k = 0; k < tile.key_count; k++)
#pragma omp simd
                for (int row = 0; row < ROWS; row++) highest[row] = larger(highest[row], scores[k * ROWS + row]);
#pragma omp simd
            for (int row = 0; row < ROWS; row++)
                totals[row] *= fading[row] = exp_of_negative(fading[row] - highest[row]);
            for (Int k = 0; k < tile.key_count; k++)
#pragma omp simd
                for (int row = 0; row < ROWS; row++)
                    totals[row] += scores[k * ROWS + row] = exp_of_negative(scores[k * ROWS + row] - highest[row]);
            for (Int row = 0; row < tile.rows; row++)
                if (fading[row] != 1)
#pragma omp simd
                    for (Int i = 0; i < width; i++) sums.data[row * width + i] *= fading[row];
            multiply(sums, tile.scores.transposed(), tile.values, tile.rows, tile.key_count, width, true);
        }
        for (Int row = 0; row < tile.rows; row++) {
            Number* output = tile.row_in(p.outputs, row);
            float share = 1 / totals[row];
#pragma omp simd
            for (Int i = 0; i < width; i++) write(output[i], sums.data[row * width + i] * share);
            tile.log_sum(row) = highest[row] + std::log(totals[row]);
        }
    }
}

static void backward(const Problem& p, const Gradients& grads) {
    const Int width = p.keys.width, value_width = p.values.width, both = width + value_width;
    Tile tile(p);
    Buffer output_grads(ROWS, value_width), output_columns(value_width, ROWS), query_grads(ROWS, width);
    Buffer score_grads(KEYS, ROWS), block_grads(KEYS, both);
    // Tiles share keys. So each job takes every n-th tile of a head, and has its own sums, whose order is then fixed.
#pragma omp for schedule(dynamic) nowait
    for (Int job = 0; job < grads.parts * p.kv_heads; job++)
        for (Int first = job / p.kv_heads * ROWS; first < p.count * p.sharing; first += grads.parts * ROWS) {
            tile.start(job % p.kv_heads, first);
            tile.load(grads.outputs, output_grads, output_columns);
            query_grads.clear();
            float log_sums[ROWS] = {}, means[ROWS] = {};  // of the weights' gradients, by those weights
            for (Int row = 0; row < tile.rows; row++) {
                const Number* output = tile.row_in(p.outputs, row);
                float mean = 0;
#pragma omp simd reduction(+ : mean)
                for (Int i = 0; i < value_width; i++)
                    mean += read(output[i]) * output_grads.data[row * value_width + i];
                log_sums[row] = tile.log_sum(row), means[row] = mean;
            }
            while (tile.next_block()) {
                const Int keys = tile.key_count;
                const float scale = p.scale;
                multiply(score_grads, tile.values, output_columns, keys, value_width, ROWS, false);
                for (Int k = 0; k < keys; k++) {
                    float *weight = &tile.scores(k, 0), *grad = &score_grads(k, 0), *slope = &tile.slopes(k, 0);
#pragma omp simd
                    for (int row = 0; row < ROWS; row++) {
                        weight[row] = exp_of_negative(weight[row] - log_sums[row]);
                        grad[row] = (grad[row] - means[row]) * weight[row] * scale;
                    }
                    for (int row = 0; p.cap && row < ROWS; row++) grad[row] *= slope[row];
                }
                multiply(query_grads, score_grads.transposed(), tile.keys, tile.rows, keys, width, true);
                multiply(block_grads, score_grads, tile.queries, keys, tile.rows, width, false);
                multiply(block_grads.from(0, width), tile.scores, output_grads, keys, tile.rows, value_width, false);
                for (Int k = 0; k < keys; k++) {
                    float* sum = grads.keys_and_values + (job * (p.first + p.count) + tile.block[k].node) * both;
#pragma omp simd
                    for (Int i = 0; i < both; i++) sum[i] += block_grads.data[k * both + i];
                }
            }
            for (Int row = 0; row < tile.rows; row++)
                copy(tile.row_in(grads.queries, row), &query_grads(row, 0), width);
        }
}

// Every row of a tile is scored against every key of it. That is wasteful if most nodes are on different branches.
static bool is_scattered(const Problem& p) {
    Int branches = 0;
    for (Int node = p.first; node < p.first + p.count; node++) branches += p.parents[node] != node - 1;
    return 8 * branches > p.count || p.count * p.sharing <= 32;
}

extern "C" void attention(int threads, const Problem* p) {
#pragma omp parallel num_threads(threads)
    is_scattered(*p) ? attend_by_node(*p) : forward(*p);
}

extern "C" void attention_backward(int threads, const Problem* p, const Gradients* grads) {
#pragma omp parallel num_threads(threads)
    backward(*p, *grads);
}
