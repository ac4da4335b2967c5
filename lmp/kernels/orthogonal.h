// Muon's Newton-Schulz iteration. Two of its three products are symmetric, so half of each is
// mirrored instead of computed.
#pragma once
#include "matmul.h"

// Transposing takes long to compile, so the callers below share one copy.
__attribute__((noinline)) static void flip(vec (&square)[LANES]) { transpose(square); }

// to = scale × from[rows][columns], or its transpose.
template <class To, class From>
static void convert(To* to, const From* from, i64 rows, i64 columns, float scale, bool flipped) {
    each_task(rows / LANES, [=](i64 task) {
        for (i64 row = task * LANES, column = 0; column < columns; column += LANES) {
            vec square[LANES];
            for (i64 i = 0; i < LANES; i++)
                square[i] = load(from + (row + i) * columns + column) * scale;
            if (flipped) flip(square);
            To* corner = to + (flipped ? column * rows + row : row * columns + column);
            for (i64 i = 0; i < LANES; i++)
                store(corner + i * (flipped ? rows : columns), square[i]);
        }
    });
}

struct Polynomial { float constant, linear, quadratic; };

// out[rows][rows] = constant I + linear x + quadratic x xᵀ. Only a square x has a linear term.
static void gram(real* out, const real* x, i64 rows, i64 columns, Polynomial terms) {
    i64 depth = columns / PER_WORD, bands = rows / PANEL;
    Scratch<word> panels(rows * depth);
    each_task(bands, [&](i64 band) {
        pack_columns(panels + band * PANEL * depth, x + band * PANEL * columns, columns);
    });
    each_task(bands, [&, terms](i64 task) {
        // Long and short bands of the triangle alternate, which evens out the threads' shares.
        i64 top = (task % 2 ? task / 2 : bands - 1 - task / 2) * PANEL, width = top + PANEL;
        Scratch<float> sums(PANEL * width);
        product<float>(sums, width, PANEL, by_rows(x + top * columns, columns),
                       {panels, width, depth});
        for (i64 row = top; row < width; row += LANES)
            for (i64 column = 0; column <= row; column += LANES) {
                vec square[LANES];
                for (i64 i = 0; i < LANES; i++) {
                    i64 at = (row + i) * rows + column;
                    vec value = terms.quadratic * load(sums + (row + i - top) * width + column);
                    if (terms.linear) value += terms.linear * load(x + at);
                    if (column == row) value += lane_numbers() == u32(i) ? terms.constant : 0.f;
                    store(out + at, square[i] = value);
                }
                flip(square);
                for (i64 i = 0; i < LANES; i++) store(out + (column + i) * rows + row, square[i]);
            }
    });
}

// x[rows][columns] = factor[rows][rows] × x.
static void multiply_in_place(real* x, const real* factor, i64 rows, i64 columns) {
    i64 depth = rows / PER_WORD, width = columns % (2 * PANEL) ? PANEL : 2 * PANEL;
    each_task(columns / width, [=](i64 task) {
        Scratch<word> panels(width * depth);
        pack_rows<real>(panels, x + task * width, columns, rows, width, depth);
        product(x + task * width, columns, rows, by_rows(factor, rows), {panels, width, depth});
    });
}

static void orthogonalize_one(float* out, const float* matrix, i64 rows, i64 columns,
                              Polynomial step, i64 iterations) {
    i64 side = least(rows, columns), length = most(rows, columns);
    Scratch<real> x(side * length), square(side * side), factor(side * side);
    float squares = 0;
    for (i64 row = 0; row < rows; row++)
        squares += dot(matrix + row * columns, matrix + row * columns, columns);
    convert<real>(x, matrix, rows, columns, 1 / (__builtin_sqrtf(squares) + 1e-7f), rows > columns);
    for (i64 i = 0; i < iterations; i++) {
        gram(square, x, side, length, {0, 0, 1});
        gram(factor, square, side, side, step);
        multiply_in_place(x, factor, side, length);
    }
    convert<float, real>(out, x, side, length, 1, rows > columns);
}

KERNEL orthogonalize(float* out, const float* stack, i64 count, i64 rows, i64 columns, float a,
                     float b, float c, i64 iterations) {
    auto one = [=](i64 index) {
        i64 at = index * rows * columns;
        orthogonalize_one(out + at, stack + at, rows, columns, {a, b, c}, iterations);
    };
    // Threads take whole matrices while there is one for each, and then share those left over.
    i64 whole = count - count % threads;
    each_task(whole, one);
    for (i64 index = whole; index < count; index++) one(index);
}
