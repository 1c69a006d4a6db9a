/* The communication patterns, and the check of what each delivers. */
#include "patterns.h"

#include <mpi.h>
#include <stdint.h>
#include <string.h>

enum {
    MAX_WINDOW = 64,
    /* Keeps one step under a second on the slowest tunnel. */
    MAX_WINDOW_BYTES = 32 << 20,
};

static unsigned char byte_at(int rank, size_t offset, unsigned seed)
{
    return (unsigned char)(((offset + 1) * 0x9e3779b97f4a7c15u >> 56) + 101u * (unsigned)rank + seed);
}

void exchange_fill(const struct exchange *x, unsigned seed)
{
    for (size_t i = 0; i < (size_t)x->ranks * x->size; i++)
        x->out[i] = byte_at(x->rank, i, seed);
    memset(x->in, 0, (size_t)x->ranks * x->size);
}

static bool holds(const unsigned char *data, size_t size, int rank, size_t offset, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        if (data[i] != byte_at(rank, offset + i, seed))
            return false;
    return true;
}

static long one_each_way(const struct exchange *x)
{
    (void)x;
    return 2;
}

static long one_from_each_rank(const struct exchange *x)
{
    return x->ranks;
}

static void ping_pong(const struct exchange *x)
{
    int peer = x->rank ^ 1, size = (int)x->size;
    if (x->rank % 2 == 0)
        MPI_Send(x->out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    MPI_Recv(x->in, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (x->rank % 2 == 1)
        MPI_Send(x->out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
}

static bool check_ping_pong(const struct exchange *x, unsigned seed)
{
    return holds(x->in, x->size, x->rank ^ 1, 0, seed);
}

static long window(size_t size)
{
    size_t fit = MAX_WINDOW_BYTES / size;
    return fit > MAX_WINDOW ? MAX_WINDOW : fit < 1 ? 1 : (long)fit;
}

static long a_window_for_each_pair(const struct exchange *x)
{
    return window(x->size) * x->ranks / 2;
}

/* A window of messages shares one buffer, as in osu_bw, so that the figures can stand side by side. */
static void stream(const struct exchange *x)
{
    MPI_Request requests[MAX_WINDOW];
    int count = (int)window(x->size), size = (int)x->size, peer = x->rank ^ 1;
    for (int i = 0; i < count; i++) {
        if (x->rank % 2 == 0)
            MPI_Isend(x->out, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(x->in, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    if (x->rank % 2 == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, peer, 1, MPI_COMM_WORLD);
}

static bool check_stream(const struct exchange *x, unsigned seed)
{
    return x->rank % 2 == 0 || holds(x->in, x->size, x->rank - 1, 0, seed);
}

static void allreduce(const struct exchange *x)
{
    MPI_Allreduce(x->out, x->in, (int)(x->size / sizeof(uint32_t)), MPI_UINT32_T, MPI_SUM, MPI_COMM_WORLD);
}

static uint32_t word_at(int rank, size_t offset, unsigned seed)
{
    unsigned char bytes[sizeof(uint32_t)];
    uint32_t word;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = byte_at(rank, offset + i, seed);
    memcpy(&word, bytes, sizeof word);
    return word;
}

static bool check_allreduce(const struct exchange *x, unsigned seed)
{
    for (size_t offset = 0; offset < x->size; offset += sizeof(uint32_t)) {
        uint32_t sum = 0;
        for (int rank = 0; rank < x->ranks; rank++)
            sum += word_at(rank, offset, seed);
        if (memcmp(x->in + offset, &sum, sizeof sum) != 0)
            return false;
    }
    return true;
}

static void alltoall(const struct exchange *x)
{
    MPI_Alltoall(x->out, (int)x->size, MPI_BYTE, x->in, (int)x->size, MPI_BYTE, MPI_COMM_WORLD);
}

static bool check_alltoall(const struct exchange *x, unsigned seed)
{
    for (int rank = 0; rank < x->ranks; rank++)
        if (!holds(x->in + (size_t)rank * x->size, x->size, rank, (size_t)x->rank * x->size, seed))
            return false;
    return true;
}

static const struct pattern patterns[] = {
    {"latency", MICROSECONDS, 1, ping_pong, one_from_each_rank, 2, check_ping_pong},
    {"bandwidth", MEGABYTES_PER_SECOND, 1, stream, a_window_for_each_pair, 1, check_stream},
    {"rate", MESSAGES_PER_SECOND, 1, stream, a_window_for_each_pair, 1, check_stream},
    {"allreduce", MICROSECONDS, sizeof(uint32_t), allreduce, one_each_way, 1, check_allreduce},
    {"alltoall", MICROSECONDS, 1, alltoall, one_from_each_rank, 1, check_alltoall},
};

const struct pattern *pattern_named(const char *name)
{
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
        if (strcmp(patterns[i].name, name) == 0)
            return &patterns[i];
    return NULL;
}
