/* Checks TFRecords, and parses the features of Examples that are laid out as protobuf itself writes them.

   Anything else is refused, and left to protobuf. */

#include "native.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define ADD_WORD(state, word) __asm__("crc32q %1, %q0" : "+r"(state) : "r"(word))
#define ADD_BYTE(state, byte) __asm__("crc32b %1, %k0" : "+r"(state) : "r"(byte))
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HAS_CRC true
#define ADD_WORD(state, word) state = __crc32cd(state, word)
#define ADD_BYTE(state, byte) state = __crc32cb(state, byte)
#else
#define HAS_CRC false
#define ADD_WORD(state, word) (void)(word)
#define ADD_BYTE(state, byte) (void)(byte)
#endif

#define TOP_BITS 0x8080808080808080ull /* In a varint, each says that another byte follows. */

enum kind { BYTES = 1, FLOATS, INTEGERS }; /* The numbers of a Feature's fields. */

struct span {
    const uint8_t *at, *end;
};

/* A feature that is wanted. */
struct feature {
    const uint8_t *name;
    int64_t name_size, kind;
};

/* One record's values of one feature. */
struct list {
    int32_t start, stop; /* In the data, which has less than 2 GiB. */
    int32_t count;       /* Negative if the record lacks the feature. */
};

static uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
}

/* Returns the CRC-32C, rotated and shifted as TFRecord stores it. */
static uint32_t checksum_of(const uint8_t *at, int64_t size) {
    uint64_t state = UINT32_MAX;
    for (; size >= 8; at += 8, size -= 8) {
        ADD_WORD(state, word_at(at));
    }
    for (; size > 0; at++, size--) {
        ADD_BYTE(state, *at);
    }
    uint32_t crc = ~state;
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

/* Tells whether every record has its checksum. Without an instruction for CRC-32C, it always says no. */
EXPORTED bool jaxshard_check_records(const uint8_t *data, int64_t count, const int64_t *starts, const int64_t *sizes,
                                     const uint32_t *checksums) {
    bool fine = HAS_CRC;
    for (int64_t i = 0; fine && i < count; i++) {
        fine = checksum_of(data + starts[i], sizes[i]) == checksums[i];
    }
    return fine;
}

static bool is_empty(struct span span) { return span.at == span.end; }

static bool take_varint(struct span *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; !is_empty(*from); shift += 7) {
        uint64_t byte = *from->at++;
        if (shift == 63 && byte > 1) {
            return false;
        }
        *value |= (byte & 127) << shift;
        if (byte < 128) {
            return true;
        }
    }
    return false;
}

/* Takes the content of a field that has this number and a length, if one comes next. */
static bool take_field(struct span *from, int number, struct span *content) {
    if (is_empty(*from) || *from->at != (number << 3 | 2)) {
        return false;
    }
    struct span rest = {from->at + 1, from->end};
    uint64_t size;
    if (!take_varint(&rest, &size) || rest.at - from->at > 1 + 5 || size > (uint64_t)(rest.end - rest.at)) {
        return false;
    }
    *content = (struct span){rest.at, rest.at + size};
    from->at = content->end;
    return true;
}

/* Counts the values in a BytesList, FloatList or Int64List, or returns -1. Of numbers, it leaves only the packed. */
static int64_t count_values(struct span *list, int kind) {
    struct span rest = *list, value;
    int64_t count = 0;
    if (kind == BYTES) {
        while (take_field(&rest, 1, &value)) {
            count++;
        }
    } else if (take_field(&rest, 1, list)) {
        uint32_t size = list->end - list->at, ends = 0;
        for (uint32_t i = 0; kind == INTEGERS && i < size; i++) {
            ends += list->at[i] < 128;
        }
        count = kind == INTEGERS ? ends : size / 4;
    }
    return is_empty(rest) ? count : -1;
}

static int by_name(const void *first, const void *second) {
    const struct feature *a = first, *b = second;
    if (a->name_size != b->name_size) {
        return a->name_size < b->name_size ? -1 : 1;
    }
    return memcmp(a->name, b->name, a->name_size);
}

/* Notes where one record has each feature. Its lists lie `stride` apart. */
static bool find(const uint8_t *data, struct span record, const struct feature *features, int64_t wanted,
                 struct list *lists, int64_t stride) {
    struct span entries = {record.at, record.at}, feature_lists, entry, name, value, list;
    take_field(&record, 1, &entries);
    take_field(&record, 2, &feature_lists);
    while (take_field(&entries, 1, &entry)) {
        if (!take_field(&entry, 1, &name) || !take_field(&entry, 2, &value) || !is_empty(entry)) {
            return false;
        }
        struct feature key = {name.at, name.end - name.at, 0};
        const struct feature *feature = bsearch(&key, features, wanted, sizeof key, by_name);
        if (!feature) {
            continue;
        }
        struct list *found = &lists[(feature - features) * stride];
        if (found->count >= 0) {
            return false;
        }
        if (is_empty(value)) { /* A Feature of no kind counts as absent. */
            continue;
        }
        int kind = *value.at >> 3;
        if (kind < BYTES || kind > INTEGERS || !take_field(&value, kind, &list) || !is_empty(value)) {
            return false;
        }
        int64_t count = count_values(&list, kind);
        if (count < 0 || (kind != feature->kind && !is_empty(list))) {
            return false;
        }
        *found = (struct list){list.at - data, list.end - data, count};
    }
    return is_empty(entries) && is_empty(record);
}

/* Fills `lists`, which has a row for each feature and a column for each record. `features` is sorted `by_name`.

   `totals` gets four numbers for each feature: its values, its records, and the least and most values in one. */
EXPORTED bool jaxshard_find_features(const uint8_t *data, int64_t count, const int64_t *starts, const int64_t *sizes,
                                     const struct feature *features, int64_t wanted, struct list *lists,
                                     int64_t *totals) {
    for (int64_t i = 0; i < wanted * count; i++) {
        lists[i] = (struct list){0, 0, -1};
    }
    for (int64_t i = 0; i < count; i++) {
        struct span record = {data + starts[i], data + starts[i] + sizes[i]};
        if (!find(data, record, features, wanted, lists + i, count)) {
            return false;
        }
    }
    for (int64_t i = 0; i < wanted; i++) {
        int64_t *total = totals + 4 * i;
        total[0] = total[1] = total[3] = 0;
        total[2] = INT64_MAX;
        for (const struct list *list = lists + i * count; list < lists + (i + 1) * count; list++) {
            if (list->count >= 0) {
                total[0] += list->count;
                total[1]++;
                total[2] = list->count < total[2] ? list->count : total[2];
                total[3] = list->count > total[3] ? list->count : total[3];
            }
        }
    }
    return true;
}

/* Returns the varint in the low `size` bytes of a word. */
static uint64_t squeezed(uint64_t word, int size) {
    word &= ~TOP_BITS >> (64 - 8 * size);
    word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1;
    word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2;
    return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4;
}

static bool decode_integers(struct span from, uint64_t *out) {
    while (!is_empty(from)) {
        /* The ends of all the varints in 64 bytes are found first, so that no branch depends on one's length. */
        uint64_t ends = 0;
        const uint8_t *base = from.at;
        for (int i = 0; i < 64 && from.end - base >= i + 16; i += 8) {
            ends |= ((~word_at(base + i) & TOP_BITS) * 0x0002040810204081 >> 56) << i;
        }
        for (; ends; ends &= ends - 1) {
            int size = base + __builtin_ctzll(ends) + 1 - from.at;
            if (size > 8) {
                break;
            }
            *out++ = squeezed(word_at(from.at), size);
            from.at += size;
        }
        uint64_t value;
        if (!take_varint(&from, &value)) { /* A long one, or one of the last. */
            return false;
        }
        *out++ = value;
    }
    return true;
}

static bool decode_floats(struct span from, uint32_t *out) {
    int64_t count = (from.end - from.at) / 4;
    memcpy(out, from.at, 4 * count);
    int signalling = 0; /* Some versions of protobuf change such a NaN. */
    for (int64_t i = 0; i < count; i++) {
        signalling |= (out[i] & 0x7FFFFFFF) - 0x7F800001 < 0x3FFFFF;
    }
    return !signalling && from.at + 4 * count == from.end;
}

/* Gives each value's start in the data, and its size. */
static void decode_bytes(const uint8_t *data, struct span from, int64_t *out) {
    for (struct span value; take_field(&from, 1, &value);) {
        *out++ = value.at - data;
        *out++ = value.end - value.at;
    }
}

/* Writes the values in the `lists` that were found to each feature's address, end to end. */
EXPORTED bool jaxshard_decode_features(const uint8_t *data, int64_t count, const struct feature *features,
                                       int64_t wanted, const struct list *lists, void *const *addresses) {
    bool fine = true;
    for (int64_t i = 0; i < wanted; i++) {
        int64_t done = 0;
        for (const struct list *list = lists + i * count; fine && list < lists + (i + 1) * count; list++) {
            struct span from = {data + list->start, data + list->stop};
            if (features[i].kind == INTEGERS) {
                fine = decode_integers(from, (uint64_t *)addresses[i] + done);
            } else if (features[i].kind == FLOATS) {
                fine = decode_floats(from, (uint32_t *)addresses[i] + done);
            } else {
                decode_bytes(data, from, (int64_t *)addresses[i] + 2 * done);
            }
            done += list->count > 0 ? list->count : 0;
        }
    }
    return fine;
}
