// Matrix products. They work on 32-bit words: one float, or two bf16 values that are neighbours
// along the summed axis. The right operand is first packed into panels of [depth][PANEL] words.
#pragma once
#include "threads.h"

using word = float;
constexpr int PER_WORD = sizeof(word) / sizeof(real);
constexpr int PANEL = 32;
constexpr int TILE_ROWS = LANES == 8 ? 6 : 8;  // AVX has half as many registers as the others.

INLINE vec multiply_add(vec total, vec a, vec b) {
#if !BF16
    return total + a * b;
#elif defined(__AVX512BF16__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
#else
    total += (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
    return total + (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
#endif
}

// Interleave PER_WORD consecutive rows into words.
INLINE vec join(const vec (&rows)[PER_WORD]) {
    if (!BF16) return rows[0];
    return (vec)(widen(narrow(rows[0])) | widen(narrow(rows[PER_WORD - 1])) << 16);
}

INLINE vec join(const float* first, const float* last) {
    vec rows[PER_WORD] = {load(first)};
    rows[PER_WORD - 1] = load(last);
    return join(rows);
}

INLINE vec join(const bf16* first, const bf16* last) {
    if (!BF16) return load(first);
    return (vec)(widen(read<halves>(first)) | widen(read<halves>(last)) << 16);
}

// Pack a matrix that is summed over its rows, with zeros after them up to `depth` words.
template <class T>
static void pack_rows(word* panels, const T* from, i64 stride, i64 rows, i64 columns, i64 depth) {
    static const T zeros[PANEL] = {};
    for (i64 k = 0, row = 0; k < depth; k++, row += PER_WORD)
        for (i64 column = 0; column < columns; column += PANEL) {
            const T* first = row < rows ? from + row * stride + column : zeros;
            const T* last = row + PER_WORD <= rows ? first + (PER_WORD - 1) * stride : zeros;
            __builtin_prefetch(first + 8 * stride);
            __builtin_prefetch(last + 8 * stride);
            UNROLLED for (int i = 0; i < PANEL; i += LANES)
                store(panels + column * depth + k * PANEL + i, join(first + i, last + i));
        }
}

// Read a vector of words, from values of the type `real` or from bf16 ones.
template <class T> INLINE vec words_at(const T* from) { return BF16 ? read<vec>(from) : load(from); }

// Pack PANEL rows that are summed over their columns. Without a stride, they follow one another.
template <class T>
static void pack_columns(word* panel, const T* from, i64 columns, i64 stride = 0) {
    stride = stride ? stride : columns;
    for (i64 row = 0; row < PANEL; row += LANES)
        for (i64 k = 0; k < columns / PER_WORD; k += LANES) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = words_at(from + (row + i) * stride + k * PER_WORD);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                store(panel + (k + i) * PANEL + row, square[i]);
        }
}

// The left operand, which is read a word at a time and so may have any layout.
struct Left {
    const word* words;
    i64 row_step, depth_step;
};
INLINE Left by_rows(const real* x, i64 columns) { return {(const word*)x, columns / PER_WORD, 1}; }
INLINE Left transposed(const word* panel) { return {panel, 1, PANEL}; }

// This is the only inner loop. It keeps ROWS rows by two vectors of sums in registers.
template <int ROWS, class T>
INLINE void tile(T* out, i64 stride, Left a, const word* b, i64 depth, bool add) {
    vec sums[ROWS][2];
    UNROLLED for (int i = 0; i < ROWS; i++) {
        sums[i][0] = sums[i][1] = vec{};
        __builtin_prefetch(out + i * stride, 1);
    }
    _Pragma("GCC unroll 4")
    for (const word* end = b + depth * PANEL; b < end; b += PANEL, a.words += a.depth_step) {
        vec first = load(b), second = load(b + LANES);
#if defined(__AVX__)
        asm("" : "+v"(first), "+v"(second));  // Or GCC, tuning for Zen, loads them for every row.
#endif
        UNROLLED for (int i = 0; i < ROWS; i++) {
            vec factor = (vec)(read<u32>(a.words + i * a.row_step) + uvec{});
            sums[i][0] = multiply_add(sums[i][0], factor, first);
            sums[i][1] = multiply_add(sums[i][1], factor, second);
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++, out += stride) {
        if (add) sums[i][0] += load(out), sums[i][1] += load(out + LANES);
        store(out, sums[i][0]), store(out + LANES, sums[i][1]);
    }
}

struct Right {
    const word* panels;
    i64 columns, depth;
    i64 packed_depth = depth;
};

// out[rows][b.columns] = a × b, or += if `add`.
template <class T> __attribute__((noinline))
static void product(T* out, i64 stride, i64 rows, Left a, Right b, bool add = false) {
    while (rows > 0) {
        // Single rows are slow, so a full tile is not taken if it would leave two of them.
        i64 done = rows >= TILE_ROWS && rows != TILE_ROWS + 2 ? TILE_ROWS : rows >= 4 ? 4 : 1;
        for (i64 column = 0; column < b.columns; column += 2 * LANES) {
            i64 inside = column & (PANEL - 1);
            const word* right = b.panels + (column - inside) * b.packed_depth + inside;
            if (done == TILE_ROWS) tile<TILE_ROWS>(out + column, stride, a, right, b.depth, add);
            else if (done == 4) tile<4>(out + column, stride, a, right, b.depth, add);
            else tile<1>(out + column, stride, a, right, b.depth, add);
        }
        rows -= done, out += done * stride, a.words += done * a.row_step;
    }
}

// On a CPU with matrix units, which these loops do not use, torch's own matmul is faster.
extern "C" int multiplies_fast() {
#if defined(__AMX_BF16__)
    return !BF16;
#elif defined(__AVX2__)
    return true;
#else
    return false;
#endif
}

// Pack weights[depth][columns], or their transpose if they are stored as [columns][depth].
KERNEL pack(word* panels, const float* weights, i64 depth, i64 columns, i64 stored_transposed) {
    each_task(columns / PANEL, [=](i64 task) {
        i64 column = task * PANEL, words = depth / PER_WORD;
        word* panel = panels + column * words;
        if (!stored_transposed)
            return pack_rows(panel, weights + column, columns, depth, PANEL, words);
        Scratch<real> rounded(PANEL * depth);
        copy<real>(rounded, weights + column * depth, PANEL * depth);
        pack_columns<real>(panel, rounded, depth);
    });
}

// out[rows][columns] = x[rows][depth] × panels + bias, which may be null.
KERNEL multiply(real* out, const real* x, const word* panels, i64 rows, i64 depth, i64 columns,
                const float* bias = nullptr) {
    // A task's panels stay in the second-level cache while its rows pass by. To that end, deep
    // products are summed a slice at a time.
    constexpr i64 TASK_ROWS = 128, TASK_WORDS = 1 << 16, SLICE_WORDS = 512;
    i64 words = depth / PER_WORD, row_tasks = ceil_div(rows, TASK_ROWS);
    i64 slice = words > 2 * SLICE_WORDS ? SLICE_WORDS : words;
    i64 column_tasks = ceil_div(columns * slice, TASK_WORDS);
    column_tasks = most(column_tasks, free_threads() / most(row_tasks, 1));
    i64 task_columns = ceil_div(columns / PANEL, column_tasks) * PANEL;
    column_tasks = ceil_div(columns, task_columns);
    each_task(row_tasks * column_tasks, [=](i64 task) {
        i64 row = task / column_tasks * TASK_ROWS, column = task % column_tasks * task_columns;
        i64 height = least(TASK_ROWS, rows - row), width = least(task_columns, columns - column);
        auto sum_into = [&](auto* sums, i64 stride) {
            for (i64 i = 0; bias && i < height; i++) copy(sums + i * stride, bias + column, width);
            for (i64 at = 0; at < words; at += slice) {
                Left left{(const word*)(x + row * depth) + at, words, 1};
                const word* right = panels + column * words + at * PANEL;
                product(sums, stride, height, left, {right, width, least(slice, words - at), words},
                        bias || at);
            }
        };
        real* own = out + row * columns + column;
        if (slice == words) return sum_into(own, columns);
        Scratch<float> sums(height * width);
        sum_into((float*)sums, width);
        for (i64 i = 0; i < height; i++) copy(own + i * columns, sums + i * width, width);
    });
}

// out[rows][columns] = (or +=) the transpose of a[tokens][rows] × b[tokens][columns].
KERNEL multiply_transposed(float* out, const real* a, const real* b, i64 tokens, i64 rows,
                           i64 columns, i64 add) {
    // Each task packs its own operands, so tasks are as large and as square as they can be.
    constexpr i64 DEPTH = 128, TOKENS = DEPTH * PER_WORD, TASK_SIDE = 384;
    if (tokens == 0 && !add) clear(out, rows * columns);
    i64 down = ceil_div(rows, TASK_SIDE), across = ceil_div(columns, TASK_SIDE);
    while (down * across % threads && down * across < 4 * threads)
        (rows / down >= columns / across ? down : across)++;
    share_tasks(down * across, [=](Queue& queue) {
        Scratch<word> left(TASK_SIDE * DEPTH), right(TASK_SIDE * DEPTH);
        EACH_TAKEN(task, queue) {
            auto edge = [](i64 size, i64 part, i64 parts) {
                return size / PANEL * part / parts * PANEL;
            };
            i64 top = edge(rows, task / across, down), start = edge(columns, task % across, across);
            i64 height = edge(rows, task / across + 1, down) - top;
            i64 width = edge(columns, task % across + 1, across) - start;
            for (i64 token = 0; token < tokens; token += TOKENS) {
                i64 count = least(TOKENS, tokens - token), depth = ceil_div(count, PER_WORD);
                pack_rows(left, a + token * rows + top, rows, count, height, depth);
                pack_rows(right, b + token * columns + start, columns, count, width, depth);
                for (i64 row = 0; row < height; row += PANEL)
                    product(out + (top + row) * columns + start, columns, PANEL,
                            transposed(left + row * depth), {right, width, depth}, add || token);
            }
        }
    });
}
