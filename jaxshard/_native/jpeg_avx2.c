/* The two inner loops of jpeg_resize.c, with AVX2. They make the very same sums.
 *
 * Both rest on `madd`, which turns 16-bit values (a, b) and a pair of weights into the 32-bit a * first + b * second.
 * A vector has two halves of 16 bytes, and most instructions work within each.
 */

#include "jpeg_filter.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINED inline __attribute__((always_inline))

AVX2 static __m256i add_products(__m256i sums, __m256i values, __m256i weights) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(values, weights));
}

/* Two vectors of 32-bit sums as one of 16-bit values. Each half has four of `low`, and then four of `high`. */
AVX2 static __m256i narrowed(__m256i low, __m256i high) {
    return _mm256_packs_epi32(_mm256_srai_epi32(low, BITS), _mm256_srai_epi32(high, BITS));
}

AVX2 static INLINED int blend_lines(const uint8_t *const *lines, const struct filter *filter, int pairs, int y,
                                    int bytes, uint8_t *restrict blended) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i half = _mm256_set1_epi32(HALF);
    int at = 0;
    for (; at + 32 <= bytes; at += 32) {
        __m256i sums[4] = {half, half, half, half};
        for (int pair = 0; pair < pairs; pair++) {
            int32_t both;
            memcpy(&both, weights_of(filter, pair, y), sizeof both);
            __m256i weights = _mm256_set1_epi32(both);
            __m256i first = _mm256_loadu_si256((const __m256i *)(lines[2 * pair] + at));
            __m256i second = _mm256_loadu_si256((const __m256i *)(lines[2 * pair + 1] + at));
            /* Put each byte beside the one below it, and then widen both. Packing undoes this order. */
            __m256i low = _mm256_unpacklo_epi8(first, second);
            __m256i high = _mm256_unpackhi_epi8(first, second);
            sums[0] = add_products(sums[0], _mm256_unpacklo_epi8(low, zero), weights);
            sums[1] = add_products(sums[1], _mm256_unpackhi_epi8(low, zero), weights);
            sums[2] = add_products(sums[2], _mm256_unpacklo_epi8(high, zero), weights);
            sums[3] = add_products(sums[3], _mm256_unpackhi_epi8(high, zero), weights);
        }
        __m256i result = _mm256_packus_epi16(narrowed(sums[0], sums[1]), narrowed(sums[2], sums[3]));
        _mm256_storeu_si256((__m256i *)(blended + at), result);
    }
    return at;
}

enum { O = -1 }; /* In a shuffle, it gives a byte of 0. */

AVX2 static __m256i in_both_halves(__m128i half) {
    return _mm256_broadcastsi128_si256(half);
}

/* In each half, the two pixels from its start on, as 16-bit red, red, green, green, blue and blue. */
AVX2 static __m256i colours(const uint8_t *line, int lower_start, int upper_start) {
    __m256i by_colour = in_both_halves(_mm_setr_epi8(0, O, 4, O, 1, O, 5, O, 2, O, 6, O, O, O, O, O));
    __m256i lower = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(line + lower_start * PIXEL)));
    __m256i upper = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(line + upper_start * PIXEL)));
    return _mm256_shuffle_epi8(_mm256_blend_epi32(lower, upper, 0xF0), by_colour);
}

/* Four outputs at a time: a and b in the lower half of each vector, and c and d in the upper. */
AVX2 static INLINED int blend_columns(const uint8_t *line, const struct filter *filter, int pairs,
                                      uint8_t *restrict out) {
    /* Of the weights of all four, these repeat bytes 0 to 3 and 8 to 11, and bytes 4 to 7 and 12 to 15. */
    const __m256i of_a_c = _mm256_setr_m128i(_mm_set1_epi32(0x03020100), _mm_set1_epi32(0x0B0A0908));
    const __m256i of_b_d = _mm256_setr_m128i(_mm_set1_epi32(0x07060504), _mm_set1_epi32(0x0F0E0D0C));
    const __m128i without_unused = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, O, O, O, O);
    int x = 0;
    for (; x + 4 <= filter->outputs; x += 4) {
        const int *starts = filter->starts + x;
        __m256i a_c = _mm256_set1_epi32(HALF);
        __m256i b_d = a_c;
        for (int pair = 0; pair < pairs; pair++) {
            const uint8_t *shifted = line + 2 * pair * PIXEL;
            __m256i weights = in_both_halves(_mm_loadu_si128((const __m128i *)weights_of(filter, pair, x)));
            a_c = add_products(a_c, colours(shifted, starts[0], starts[2]), _mm256_shuffle_epi8(weights, of_a_c));
            b_d = add_products(b_d, colours(shifted, starts[1], starts[3]), _mm256_shuffle_epi8(weights, of_b_d));
        }
        __m256i a_b_c_d = narrowed(a_c, b_d);
        __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(a_b_c_d), _mm256_extracti128_si256(a_b_c_d, 1));
        __m128i rgb = _mm_shuffle_epi8(bytes, without_unused);
        memcpy(out + 3 * x, &rgb, 4 * 3);
    }
    return x;
}

/* Most filters have one or two pairs. Where the compiler knows the number, it unrolls the loop over them. */

AVX2 int blend_lines_avx2(const uint8_t *const *lines, const struct filter *filter, int y, int bytes,
                          uint8_t *restrict blended) {
    return filter->pairs == 1   ? blend_lines(lines, filter, 1, y, bytes, blended)
           : filter->pairs == 2 ? blend_lines(lines, filter, 2, y, bytes, blended)
                                : blend_lines(lines, filter, filter->pairs, y, bytes, blended);
}

AVX2 int blend_columns_avx2(const uint8_t *line, const struct filter *filter, uint8_t *restrict out) {
    return filter->pairs == 1   ? blend_columns(line, filter, 1, out)
           : filter->pairs == 2 ? blend_columns(line, filter, 2, out)
                                : blend_columns(line, filter, filter->pairs, out);
}

#endif
