/* Moves numbers between columns and row-major rows. A tile of rows at a time stays in the processor's first cache. */

#include "native.h"

#include <string.h>

#define TILE 128
#define CACHE_LINE 64
#define MOST_PREFETCHED 256 /* Bytes of a row. The processor follows longer ones by itself. */

/* Asks for some bytes to be brought into the processor's second cache. They need not exist. */
static inline void prefetch(uintptr_t address, int64_t size) {
    for (uintptr_t line = address & -(uintptr_t)CACHE_LINE; line < address + (uintptr_t)size; line += CACHE_LINE) {
        __builtin_prefetch((const void *)line, 0, 2);
    }
}

/* A contiguous column, and the bytes that one of its values has in a row. */
struct column {
    int64_t address, offset, size;
};

static inline uint8_t *at(int64_t address) { return (uint8_t *)(intptr_t)address; }

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Calls `move` with a size that the compiler knows, for the common ones, so that each memcpy is one instruction. */
#define BY_SIZE(move, size, ...)               \
    switch (size) {                            \
        case 1: move(1, __VA_ARGS__); break;   \
        case 2: move(2, __VA_ARGS__); break;   \
        case 4: move(4, __VA_ARGS__); break;   \
        case 8: move(8, __VA_ARGS__); break;   \
        default: move(size, __VA_ARGS__);      \
    }

static inline void into_rows(int64_t size, const uint8_t *values, uint8_t *rows, int64_t width, int64_t count) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < count; row++) {
        memcpy(rows + row * width, values + row * size, (size_t)size);
    }
}

static inline void out_of_rows(int64_t size, uint8_t *values, const uint8_t *const *rows, int64_t offset,
                               int64_t count) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < count; row++) {
        memcpy(values + row * size, rows[row] + offset, (size_t)size);
    }
}

/* Four columns of 4 bytes move together, as squares of 4 by 4. The compiler picks the processor's own vectors. */
typedef uint32_t Four __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Four){__VA_ARGS__})
#endif

static inline Four load(const uint8_t *bytes) {
    Four four;
    memcpy(&four, bytes, sizeof four);
    return four;
}

static inline void store(uint8_t *bytes, Four four) { memcpy(bytes, &four, sizeof four); }

static inline void transpose(Four a, Four b, Four c, Four d, uint8_t *w, uint8_t *x, uint8_t *y, uint8_t *z) {
    Four ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    Four cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    store(w, SHUFFLE(ab_low, cd_low, 0, 1, 4, 5));
    store(x, SHUFFLE(ab_low, cd_low, 2, 3, 6, 7));
    store(y, SHUFFLE(ab_high, cd_high, 0, 1, 4, 5));
    store(z, SHUFFLE(ab_high, cd_high, 2, 3, 6, 7));
}

/* Tells whether the next four of `count` columns have 4 bytes each, and are neighbours in a row. */
static inline bool are_four(const struct column *columns, int64_t count) {
    if (count < 4) {
        return false;
    }
    for (int n = 0; n < 4; n++) {
        if (columns[n].size != 4 || columns[n].offset != columns[0].offset + 4 * n) {
            return false;
        }
    }
    return true;
}

static inline uint8_t *value(const struct column *column, int64_t row) {
    return at(column->address) + row * column->size;
}

/* Prefetches the tile after the one at `row`, in some columns. The processor follows only a few columns by itself. */
static inline void look_ahead(const struct column *columns, int count, int64_t row) {
    for (const struct column *column = columns; column < columns + count; column++) {
        if (column->size <= 8) {
            prefetch((uintptr_t)(column->address + (row + TILE) * column->size), TILE * column->size);
        }
    }
}

/* Fills `count` rows of `width` bytes from the columns. */
EXPORTED void jaxshard_interleave(const struct column *columns, int64_t column_count, uint8_t *rows, int64_t width,
                                  int64_t count) {
    for (int64_t first = 0; first < count; first += TILE) {
        int64_t size = least(TILE, count - first);
        for (const struct column *column = columns, *end = columns + column_count; column < end;) {
            uint8_t *out = rows + first * width + column->offset;
            int step = size == TILE && are_four(column, end - column) ? 4 : 1;
            look_ahead(column, step, first);
            /* These columns' share of the next tile of rows. */
            prefetch((uintptr_t)rows + (uintptr_t)((first + TILE) * width + TILE * column->offset),
                     TILE * step * column->size);
            if (step == 4) {
                const uint8_t *a = value(column, first), *b = value(column + 1, first);
                const uint8_t *c = value(column + 2, first), *d = value(column + 3, first);
                for (int byte = 0; byte < 4 * TILE; byte += 16, out += 4 * width) {
                    transpose(load(a + byte), load(b + byte), load(c + byte), load(d + byte), out, out + width,
                              out + 2 * width, out + 3 * width);
                }
            } else {
                BY_SIZE(into_rows, column->size, value(column, first), out, width, size)
            }
            column += step;
        }
    }
}

/* Matrices of one width. Each has the rows with `sizes[n]` ids from `starts[n]` on, and those ascend. */
struct matrices {
    const int64_t *starts, *sizes, *addresses;
    int64_t count, width;
};

/* Finds the rows with some ids. The searches go in step and have no branches, so that they overlap. */
static bool find(const struct matrices *from, const int64_t *ids, int64_t count, const uint8_t **rows) {
    int64_t found[TILE] = {0};
    for (int64_t left = from->count; left > 1; left -= left / 2) {
        for (int64_t row = 0; row < count; row++) {
            found[row] += -(int64_t)(from->starts[found[row] + left / 2] <= ids[row]) & left / 2;
        }
    }
    for (int64_t row = 0; row < count; row++) {
        int64_t place = ids[row] - from->starts[found[row]];
        if (place < 0 || place >= from->sizes[found[row]]) {
            return false;
        }
        rows[row] = at(from->addresses[found[row]]) + place * from->width;
    }
    return true;
}

/* Fills the columns from the rows with these ids. Returns false if no matrix has one of them. */
EXPORTED bool jaxshard_gather(const int64_t *starts, const int64_t *sizes, const int64_t *addresses,
                              int64_t matrix_count, int64_t width, const int64_t *ids, int64_t count,
                              const struct column *columns, int64_t column_count) {
    const struct matrices from = {starts, sizes, addresses, matrix_count, width};
    const uint8_t *tiles[2][TILE];
    if (!find(&from, ids, least(TILE, count), tiles[0])) {
        return false;
    }
    for (int64_t first = 0; first < count; first += TILE) {
        const uint8_t **rows = tiles[first / TILE % 2], **next = tiles[1 - first / TILE % 2];
        int64_t size = least(TILE, count - first), next_size = least(TILE, count - first - size);
        if (!find(&from, ids + first + size, next_size, next)) {
            return false;
        }
        /* The next tile is prefetched bit by bit, since the processor has room for only a few loads at once. */
        int64_t fetched = 0;
        for (const struct column *column = columns, *end = columns + column_count; column < end;) {
            int64_t offset = column->offset;
            int step = size == TILE && are_four(column, end - column) ? 4 : 1;
            look_ahead(column, step, first);
            for (; fetched * column_count < (column + step - columns) * next_size; fetched++) {
                prefetch((uintptr_t)next[fetched], least(width, MOST_PREFETCHED));
            }
            if (step == 4) {
                uint8_t *a = value(column, first), *b = value(column + 1, first);
                uint8_t *c = value(column + 2, first), *d = value(column + 3, first);
                for (int row = 0; row < TILE; row += 4) {
                    transpose(load(rows[row] + offset), load(rows[row + 1] + offset), load(rows[row + 2] + offset),
                              load(rows[row + 3] + offset), a + 4 * row, b + 4 * row, c + 4 * row, d + 4 * row);
                }
            } else {
                BY_SIZE(out_of_rows, column->size, value(column, first), rows, offset, size)
            }
            column += step;
        }
    }
    return true;
}
