/* Reads many ranges of local files. If anything is amiss it only says so, and Python finds the error. */

#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64

#include "native.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum {
    MOST_AT_ONCE = 1 << 30, /* macOS refuses a read of 2 GiB. */
    UNIT = 512,             /* Of a tar. */
    CHECKED_WORDS = 20,     /* At the start of a tar's header. */
    WINDOW = 128 << 10,     /* Small members that adjoin are read together, into so many bytes. */
    LARGE = 32 << 10,       /* A larger member is read straight to its place. */
};

/* Goes through some files, with one open at a time. */
struct files {
    const char *next; /* For each, its path and then its stamp. Each of those ends with a NUL. */
    const char *stamp;
    int64_t number;
    int descriptor; /* Negative if none is open. */
};

/* Closes the open file, and tells whether it is still the version that was listed. */
static bool leave(struct files *files) {
    if (files->descriptor < 0) {
        return true;
    }
    struct stat status;
    bool known = !fstat(files->descriptor, &status);
    close(files->descriptor);
    files->descriptor = -1;
    if (!known) {
        return false;
    }
    char stamp[48];
    unsigned long long time = 1000000000ull * status.st_mtim.tv_sec + status.st_mtim.tv_nsec;
    snprintf(stamp, sizeof stamp, "%lld %lld", (long long)status.st_size, (long long)time);
    return !strcmp(stamp, files->stamp);
}

/* Moves on to the next file, unless the open one has this number. */
static bool enter(struct files *files, int64_t number) {
    if (files->descriptor >= 0 && number == files->number) {
        return true;
    }
    const char *path = files->next;
    if (!leave(files) || !*path) {
        return false;
    }
    files->number = number;
    files->stamp = path + strlen(path) + 1;
    files->next = files->stamp + strlen(files->stamp) + 1;
    files->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    return files->descriptor >= 0;
}

static bool read_range(const struct files *files, int64_t offset, int64_t size, char *out) {
    for (int64_t done = 0; done < size;) {
        int64_t wanted = size - done < MOST_AT_ONCE ? size - done : MOST_AT_ONCE;
        ssize_t got = pread(files->descriptor, out + done, wanted, offset + done);
        if (got > 0) {
            done += got;
        } else if (!got || errno != EINTR) {
            return false;
        }
    }
    return true;
}

/* Reads the ranges end to end, into the `room` bytes of `out`. Wherever `numbers` changes, the next file begins. */
EXPORTED bool jaxshard_read_ranges(const char *paths, int64_t count, const int64_t *numbers, const int64_t *offsets,
                                   const int64_t *sizes, char *out, int64_t room) {
    struct files files = {.next = paths, .descriptor = -1};
    bool fine = true;
    for (int64_t i = 0, done = 0; fine && i < count; i++) {
        fine = 0 <= sizes[i] && sizes[i] <= room - done && enter(&files, numbers[i]) &&
               read_range(&files, offsets[i], sizes[i], out + done);
        done += fine ? sizes[i] : 0;
    }
    return leave(&files) && fine;
}

/* A tar's member, as its index has it. `at` is its header's offset, and `lead` the headers before that, in units. */
struct member {
    uint32_t at, size;
    uint16_t check, lead;
};

static int64_t start_of(struct member member) { return ((int64_t)member.at - member.lead) * UNIT; }

static int64_t stop_of(struct member member) { return ((int64_t)member.at + 1) * UNIT + member.size; }

static int64_t padded(int64_t offset) { return (offset + UNIT - 1) / UNIT * UNIT; }

static uint16_t check_of(const char *header, const uint64_t *multipliers) {
    uint64_t sum = 0;
    for (int i = 0; i < CHECKED_WORDS; i++) {
        uint64_t word;
        memcpy(&word, header + 8 * i, 8);
        sum += word * multipliers[i];
    }
    return sum >> 48;
}

/* Has the processor fetch the place of a member's data while the system reads that. */
static void prefetch(struct member member, const char *address) {
    for (uint32_t line = 0; line < member.size && line < 2048; line += 64) {
        __builtin_prefetch(address + line, 1);
    }
}

/* Checks each member's header, and writes its data to its address. They are sorted by file and offset.

   Adds to `totals` the bytes of the distinct members, with their headers, and the runs of them that adjoin. */
EXPORTED bool jaxshard_read_members(const char *paths, int64_t count, const int64_t *numbers,
                                    const struct member *members, const uint64_t *multipliers, char *const *addresses,
                                    int64_t *totals) {
    struct files files = {.next = paths, .descriptor = -1};
    char *window = malloc(WINDOW);
    bool fine = window;
    int64_t reached = 0; /* The end of what was read last. */
    for (int64_t i = 0, after; fine && i < count; i = after) {
        struct member first = members[i];
        int64_t start = (int64_t)first.at * UNIT, stop = stop_of(first);
        bool is_large = first.size > LARGE;
        prefetch(first, addresses[i]);
        for (after = i + 1; !is_large && after < count && numbers[after] == numbers[i]; after++) {
            struct member next = members[after];
            if (next.size > LARGE || start_of(next) > padded(stop) || stop_of(next) - start > WINDOW) {
                break;
            }
            stop = stop_of(next) > stop ? stop_of(next) : stop;
            prefetch(next, addresses[after]);
        }
        if (!i || numbers[i] != numbers[i - 1] || start_of(first) > reached) {
            reached = start_of(first);
            totals[1]++;
        }
        totals[0] += padded(stop) - reached;
        reached = padded(stop);

        fine = enter(&files, numbers[i]) && read_range(&files, start, is_large ? UNIT : stop - start, window);
        for (int64_t j = i; fine && j < after; j++) {
            struct member member = members[j];
            const char *header = window + (int64_t)(member.at - first.at) * UNIT;
            fine = check_of(header, multipliers) == member.check;
            if (is_large) {
                fine = fine && read_range(&files, start + UNIT, member.size, addresses[j]);
            } else {
                memcpy(addresses[j], header + UNIT, member.size);
            }
        }
    }
    free(window);
    return leave(&files) && fine;
}
