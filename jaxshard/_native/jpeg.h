/* From many JPEGs to their crops, resized and flipped. jpeg.py calls these routines, and mirrors the structs.
 *
 * Any number of threads may call them. They report no errors: a row that they cannot take is left for Python, which has
 * the last word.
 */

#pragma once

#include "native.h"

struct file {
    const uint8_t *bytes;
    size_t length;
};

struct size {
    int height;
    int width;
};

/* Edges, in decoded pixels. Pixel i reaches from i to i + 1. */
struct window {
    int factor; /* The stored pixels along the side of a decoded one: 1, 2, 4 or 8. */
    double top;
    double left;
    double bottom;
    double right;
};

/* The steps, in their order, that turn the stored pixels into the result. */
struct orientation {
    bool transposes;
    bool flips_rows; /* Top and bottom. */
    bool flips_columns;
};

struct row {
    struct file file;
    struct window window;
    struct size size; /* Of the result, once it is turned. */
    bool antialias;
    struct orientation turn;
    uint8_t *out; /* Height by width by 3. */
};

enum { RANDOM, CENTRE, WHOLE }; /* RandomResizedCrop, CenterCrop and Resize. */

/* A crop, and the flip that follows it. A place is a transform's number in the loader's list. */
struct recipe {
    int kind;
    int place;
    struct size size;
    int shorter_side; /* What it is first brought to, or 0. With WHOLE, that decides the size. */
    bool antialias;
    bool upright;
    double scale[2];
    double ratio[2];
    int flip_place;
    double flip_probability;
    int64_t most_pixels;
};

/* What a record's draws depend on. */
struct record {
    uint64_t key;
    uint64_t epoch;
    uint64_t number;
};

/* Fills in the zeroed `rows`, but for their `out`. Those whose header the kernel does not take stay zero. */
EXPORTED void jaxshard_plan_crops(const struct recipe *recipe, const uint8_t *const *files, const size_t *lengths,
                                  uint64_t key, const uint64_t *epochs, const uint64_t *numbers, int count,
                                  struct row *rows);

/* Writes each row's `out`, if it has one, and says in `done` whether it could. `portable` forgoes AVX2. */
EXPORTED void jaxshard_crop(const struct row *rows, int count, bool portable, bool *done);

/* Whether this processor has the vector instructions. They give the same pixels, sooner. */
EXPORTED bool jaxshard_has_avx2(void);

/* What the files for JPEGs share. */

enum { PIXEL = 4 }; /* Bytes of a decoded pixel: red, green, blue, and one that is unused and suits the vectors. */

/* The whole pixels that a window touches. */
struct pixels {
    void *memory; /* For `free`. */
    const uint8_t *corner;
    size_t stride; /* Bytes from one line to the next. */
    struct size size;
};

struct size read_size(struct file file);
struct orientation read_orientation(struct file file);
void plan_row(const struct recipe *recipe, struct file file, struct record record, struct row *row);
bool decode(struct file file, struct window window, struct pixels *pixels);
bool resize(const struct pixels *pixels, const struct row *row, bool avx2);
