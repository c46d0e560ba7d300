/* XXH64 with seed 0, as xxHash's specification defines it, of each of many byte strings. */

#include "native.h"

#define PRIME_1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME_2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME_3 UINT64_C(0x165667B19E3779F9)
#define PRIME_4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME_5 UINT64_C(0x27D4EB2F165667C5)

static inline uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

/* These are little-endian on any processor. The compiler makes one load of each. */
static inline uint64_t four_bytes(const uint8_t *at) {
    return (uint32_t)at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline uint64_t eight_bytes(const uint8_t *at) { return four_bytes(at) | four_bytes(at + 4) << 32; }

static inline uint64_t mixed(uint64_t sum, uint64_t word) { return rotated(sum + word * PRIME_2, 31) * PRIME_1; }

static uint64_t hash_of(const uint8_t *at, int64_t size) {
    const uint8_t *end = at + size;
    uint64_t hash = PRIME_5;
    if (size >= 32) {
        uint64_t sums[4] = {PRIME_1 + PRIME_2, PRIME_2, 0, -PRIME_1};
        while (end - at >= 32) {
            for (int n = 0; n < 4; n++, at += 8) {
                sums[n] = mixed(sums[n], eight_bytes(at));
            }
        }
        hash = rotated(sums[0], 1) + rotated(sums[1], 7) + rotated(sums[2], 12) + rotated(sums[3], 18);
        for (int n = 0; n < 4; n++) {
            hash = (hash ^ mixed(0, sums[n])) * PRIME_1 + PRIME_4;
        }
    }
    hash += (uint64_t)size;
    for (; end - at >= 8; at += 8) {
        hash = rotated(hash ^ mixed(0, eight_bytes(at)), 27) * PRIME_1 + PRIME_4;
    }
    for (; end - at >= 4; at += 4) {
        hash = rotated(hash ^ four_bytes(at) * PRIME_1, 23) * PRIME_2 + PRIME_3;
    }
    for (; at < end; at++) {
        hash = rotated(hash ^ *at * PRIME_5, 11) * PRIME_1;
    }
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}

/* String `n` lies between `offsets[n]` and the next. Returns false if one is not inside the `size` bytes of `data`. */
EXPORTED bool jaxshard_hashes(const uint8_t *data, int64_t size, const int64_t *offsets, int64_t count, uint64_t *out) {
    for (int64_t n = 0; n < count; n++) {
        if (offsets[n] < 0 || offsets[n + 1] < offsets[n] || offsets[n + 1] > size) {
            return false;
        }
        out[n] = hash_of(data + offsets[n], offsets[n + 1] - offsets[n]);
    }
    return true;
}
