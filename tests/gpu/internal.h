/* What the two sources of the stand-in for libcuda share. */
#ifndef INTERNAL_H
#define INTERNAL_H

#include "driver.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801,
};

/* There is one device, and it has only its primary context. Callers never look behind a handle. */
#define THE_CONTEXT ((CUcontext)1)

#endif
