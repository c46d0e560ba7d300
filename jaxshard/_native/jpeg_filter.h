/* How one axis is resized: each output is a weighted sum of consecutive inputs.
 *
 * The weights are integers that add up to ONE, so that every processor gets the same sums. They come in pairs, since a
 * vector instruction multiplies and adds two at once.
 */

#pragma once

#include "jpeg.h"

enum { BITS = 14, ONE = 1 << BITS, HALF = ONE / 2 };

struct pair {
    int16_t first;
    int16_t second;
};

struct filter {
    int outputs;
    int pairs;            /* For each output. Those that reach past the last input have weights of 0 there. */
    int *starts;          /* By output: its first input. */
    struct pair *weights; /* By pair, and then by output. */
};

static inline struct pair *weights_of(const struct filter *filter, int pair, int output) {
    return &filter->weights[(size_t)pair * (size_t)filter->outputs + (size_t)output];
}

#ifdef __x86_64__
/* Each does as much as fills whole vectors, and says how far it got. jpeg_resize.c has their plain forms. */
int blend_lines_avx2(const uint8_t *const *lines, const struct filter *filter, int y, int bytes, uint8_t *blended);
int blend_columns_avx2(const uint8_t *line, const struct filter *filter, uint8_t *out);
#else /* Other processors leave it all to the plain forms. */
#define blend_lines_avx2(...) 0
#define blend_columns_avx2(...) 0
#endif
