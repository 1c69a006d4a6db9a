/* The communication patterns that secmpi-bench-mpi times, between each even rank and the next, or among all. */
#ifndef SECMPI_BENCH_PATTERNS_H
#define SECMPI_BENCH_PATTERNS_H

#include <stdbool.h>
#include <stddef.h>

/* One rank's buffers for one message size. Each holds ranks * size bytes, as alltoall needs. */
struct exchange {
    int rank, ranks;
    size_t size;
    unsigned char *out, *in;
};

enum unit { MICROSECONDS, MEGABYTES_PER_SECOND, MESSAGES_PER_SECOND };

struct pattern {
    const char *name;
    enum unit unit;
    /* Sizes must be a multiple of this. */
    size_t granule;
    void (*step)(const struct exchange *);
    /* How many messages of `size` bytes one step moves between the nodes, at the least. */
    long (*messages)(const struct exchange *);
    /* How many of the operations whose time is reported one step holds. */
    int operations;
    /* Whether `in` holds what the steps since exchange_fill(seed) must have left there. */
    bool (*check)(const struct exchange *, unsigned seed);
};

const struct pattern *pattern_named(const char *name);

/* Gives `out` contents that depend on rank, offset and seed, and clears `in`. */
void exchange_fill(const struct exchange *, unsigned seed);

#endif
