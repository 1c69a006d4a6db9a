/* What the MPI test programs share. */
#ifndef COMMON_H
#define COMMON_H

#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

/* Tests look for the word CORRUPT. */
#define CHECK(condition)                                                              \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "CORRUPT: rank %d, line %d: %s\n", rank, __LINE__, #condition); \
            MPI_Abort(WORLD, 99);                                                     \
        }                                                                             \
    } while (0)

static int rank, size;
static char host[256];

/* Call it after MPI_Init. */
static inline void begin(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    gethostname(host, sizeof host - 1);
}

/* Prints the program's verdict, with the number of hosts as MPI sees them, so that no test passes on one by mistake. */
static inline int end(const char *name)
{
    MPI_Comm local;
    int local_rank, is_first, hosts;

    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
    MPI_Comm_rank(local, &local_rank);
    is_first = local_rank == 0;
    MPI_Reduce(&is_first, &hosts, 1, MPI_INT, MPI_SUM, 0, WORLD);
    if (rank == 0)
        printf("%s ok: %d ranks on %d hosts\n", name, size, hosts);
    MPI_Comm_free(&local);
    return MPI_Finalize();
}

/* Depends on every bit of the offset, so that a misplaced block shows. */
static inline unsigned char pattern(size_t offset, uint32_t seed)
{
    return (uint32_t)((offset + seed * 7919u) * 2654435761u) >> 24;
}

static inline void fill(unsigned char *bytes, size_t length, uint32_t seed)
{
    for (size_t offset = 0; offset < length; offset++)
        bytes[offset] = pattern(offset, seed);
}

static inline int is_filled(const unsigned char *bytes, size_t length, uint32_t seed)
{
    for (size_t offset = 0; offset < length; offset++)
        if (bytes[offset] != pattern(offset, seed))
            return 0;
    return 1;
}

#endif
