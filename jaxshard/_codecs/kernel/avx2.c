/* The two inner loops of resize.c, with AVX2. They make the very same sums.
 *
 * Both rest on `madd`, which turns 16-bit values (a, b) and a pair of weights into the 32-bit a * first + b * second.
 * A vector has two halves of 16 bytes, and most instructions work within each.
 */

#include "filter.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))

AVX2 static __m256i add_products(__m256i sums, __m256i values, __m256i weights) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(values, weights));
}

/* Two vectors of 32-bit sums as one of 16-bit values. Each half has four of `low`, and then four of `high`. */
AVX2 static __m256i narrowed(__m256i low, __m256i high) {
    return _mm256_packs_epi32(_mm256_srai_epi32(low, BITS), _mm256_srai_epi32(high, BITS));
}

AVX2 int blend_lines_avx2(const uint8_t *const *lines, const struct filter *filter, int y, int bytes,
                          uint8_t *restrict blended) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i half = _mm256_set1_epi32(HALF);
    int at = 0;
    for (; at + 32 <= bytes; at += 32) {
        __m256i sums[4] = {half, half, half, half};
        for (int pair = 0; pair < filter->pairs; pair++) {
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

/* The two pixels from `start` on. */
static long long two_pixels(const uint8_t *line, int start) {
    long long pixels;
    memcpy(&pixels, line + start * PIXEL, sizeof pixels);
    return pixels;
}

/* Four outputs at a time: a and b in the lower half of each vector, and c and d in the upper. */
AVX2 int blend_columns_avx2(const uint8_t *line, const struct filter *filter, uint8_t *restrict out) {
    enum { O = -1 }; /* In a shuffle, it gives a byte of 0. */
    /* Each turns two pixels into 16-bit values in the order red, red, green, green, blue, blue. */
    const __m256i colours_of_a_c =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, O, 4, O, 1, O, 5, O, 2, O, 6, O, O, O, O, O));
    const __m256i colours_of_b_d =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(8, O, 12, O, 9, O, 13, O, 10, O, 14, O, O, O, O, O));
    const __m256i weights_of_a_c = _mm256_setr_epi32(0, 0, 0, 0, 2, 2, 2, 2);
    const __m256i weights_of_b_d = _mm256_setr_epi32(1, 1, 1, 1, 3, 3, 3, 3);
    const __m128i without_unused = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, O, O, O, O);
    int x = 0;
    for (; x + 4 <= filter->outputs; x += 4) {
        const int *starts = filter->starts + x;
        __m256i a_c = _mm256_set1_epi32(HALF);
        __m256i b_d = a_c;
        for (int pair = 0; pair < filter->pairs; pair++) {
            const uint8_t *shifted = line + 2 * pair * PIXEL;
            __m256i pixels = _mm256_setr_epi64x(two_pixels(shifted, starts[0]), two_pixels(shifted, starts[1]),
                                                two_pixels(shifted, starts[2]), two_pixels(shifted, starts[3]));
            __m256i weights = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)weights_of(filter, pair, x)));
            a_c = add_products(a_c, _mm256_shuffle_epi8(pixels, colours_of_a_c),
                               _mm256_permutevar8x32_epi32(weights, weights_of_a_c));
            b_d = add_products(b_d, _mm256_shuffle_epi8(pixels, colours_of_b_d),
                               _mm256_permutevar8x32_epi32(weights, weights_of_b_d));
        }
        __m256i a_b_c_d = narrowed(a_c, b_d);
        __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(a_b_c_d), _mm256_extracti128_si256(a_b_c_d, 1));
        __m128i rgb = _mm_shuffle_epi8(bytes, without_unused);
        memcpy(out + 3 * x, &rgb, 4 * 3);
    }
    return x;
}

#else /* Other processors leave it all to the plain forms. */

int blend_lines_avx2(const uint8_t *const *lines, const struct filter *filter, int y, int bytes, uint8_t *blended) {
    return 0;
}

int blend_columns_avx2(const uint8_t *line, const struct filter *filter, uint8_t *out) {
    return 0;
}

#endif
