/* What all of the library's files share. None uses Python's headers, and none keeps state between calls. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor, since it takes numbers from files as they lie."
#endif

#define EXPORTED __attribute__((visibility("default")))
