/* Passes GPU buffers to MPI, and prints a checksum of what each call delivered.
 *
 * Usage: buffers device|host|touch [OPERATION...]
 * With `host` the buffers are ordinary memory, so the checksums must be the same. With `touch` the processor reads a
 * device buffer, which must fault. Without an operation, it runs all.
 */
#include "../mpi/common.h"

#include <mpi.h>

#include "driver.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MARKER_SPACING 256

/* Over sectcp, UCX 1.22 sends these in one eager fragment, in several, and by rendezvous. */
static const struct {
    size_t bytes;
    const char *marker;
} LENGTHS[] = {
    {128, "MARKER-short."},
    {256 << 10, "MARKER-medium."},
    {(3 << 20) + 128, "MARKER-long."},
};

static int is_on_device;
/* The neighbours in a ring of all ranks. */
static int next, previous;

static void *allocate(size_t bytes)
{
    CUdeviceptr address;

    if (!is_on_device)
        return malloc(bytes);
    CHECK(cuMemAlloc_v2(&address, bytes) == 0);
    return (void *)address;
}

static void release(void *buffer)
{
    if (is_on_device)
        CHECK(cuMemFree_v2((CUdeviceptr)buffer) == 0);
    else
        free(buffer);
}

static void upload(void *buffer, const void *from, size_t bytes)
{
    if (is_on_device)
        CHECK(cuMemcpyHtoD_v2((CUdeviceptr)buffer, from, bytes) == 0);
    else
        memcpy(buffer, from, bytes);
}

static void download(void *to, const void *buffer, size_t bytes)
{
    if (is_on_device)
        CHECK(cuMemcpyDtoH_v2(to, (CUdeviceptr)buffer, bytes) == 0);
    else
        memcpy(to, buffer, bytes);
}

/* Each operation gets two buffers of `count` unsigned numbers. */

static void send_receive(void *in, void *out, int count)
{
    MPI_Sendrecv(in, count, MPI_UNSIGNED, next, 0, out, count, MPI_UNSIGNED, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

/* The message, or its announcement, arrives before the receiver has named a buffer. */
static void unexpected(void *in, void *out, int count)
{
    MPI_Request request;

    MPI_Issend(in, count, MPI_UNSIGNED, next, 0, WORLD, &request);
    MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Recv(out, count, MPI_UNSIGNED, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* From the device to a neighbour's host memory, and from there to the next neighbour's device. */
static void through_host(void *in, void *out, int count)
{
    void *ordinary = malloc(count * sizeof(unsigned));

    send_receive(in, ordinary, count);
    send_receive(ordinary, out, count);
    free(ordinary);
}

static void strided(void *in, void *out, int count)
{
    MPI_Datatype stripes;

    MPI_Type_vector(4, count / 8, count / 4, MPI_UNSIGNED, &stripes);
    MPI_Type_commit(&stripes);
    MPI_Sendrecv(in, 1, stripes, next, 0, out, 1, stripes, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&stripes);
}

static void broadcast(void *in, void *out, int count)
{
    MPI_Bcast(rank == 0 ? in : out, count, MPI_UNSIGNED, 0, WORLD);
}

static void allgather(void *in, void *out, int count)
{
    MPI_Allgather(in, count / size, MPI_UNSIGNED, out, count / size, MPI_UNSIGNED, WORLD);
}

static void alltoall(void *in, void *out, int count)
{
    MPI_Alltoall(in, count / size, MPI_UNSIGNED, out, count / size, MPI_UNSIGNED, WORLD);
}

static void reduce(void *in, void *out, int count)
{
    MPI_Reduce(in, out, count, MPI_UNSIGNED, MPI_SUM, size - 1, WORLD);
}

static void allreduce(void *in, void *out, int count)
{
    MPI_Allreduce(in, out, count, MPI_UNSIGNED, MPI_SUM, WORLD);
}

static void reduce_scatter(void *in, void *out, int count)
{
    MPI_Reduce_scatter_block(in, out, count / size, MPI_UNSIGNED, MPI_SUM, WORLD);
}

static MPI_Win open_window(void *buffer, int count)
{
    MPI_Win window;

    MPI_Win_create(buffer, count * sizeof(unsigned), sizeof(unsigned), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    return window;
}

static void close_window(MPI_Win window)
{
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

static void put(void *in, void *out, int count)
{
    MPI_Win window = open_window(out, count);

    MPI_Put(in, count, MPI_UNSIGNED, next, 0, count, MPI_UNSIGNED, window);
    close_window(window);
}

static void get(void *in, void *out, int count)
{
    MPI_Win window = open_window(in, count);

    MPI_Get(out, count, MPI_UNSIGNED, next, 0, count, MPI_UNSIGNED, window);
    close_window(window);
}

/* MPI_Accumulate and MPI_Iallreduce are missing, since stock Open MPI 5.0 computes them in device memory. */
static const struct operation {
    const char *name;
    void (*run)(void *in, void *out, int count);
} OPERATIONS[] = {
    {"sendrecv", send_receive},
    {"unexpected", unexpected},
    {"through-host", through_host},
    {"strided", strided},
    {"bcast", broadcast},
    {"allgather", allgather},
    {"alltoall", alltoall},
    {"reduce", reduce},
    {"allreduce", allreduce},
    {"reduce-scatter", reduce_scatter},
    {"put", put},
    {"get", get},
};

/* Depends on the order of the words, and on the rank that holds them. */
static uint64_t checksum(const uint64_t *words, size_t count)
{
    uint64_t sum = rank + 1;

    for (size_t index = 0; index < count; index++)
        sum = (sum ^ sum >> 29 ^ words[index]) * 0x9e3779b97f4a7c15u;
    return sum;
}

/* Runs the operation at each length, and prints one line. */
static void run(const struct operation *operation)
{
    uint64_t own_sum = 0, sum;

    for (size_t index = 0; index < COUNT_OF(LENGTHS); index++) {
        size_t bytes = LENGTHS[index].bytes;
        const char *marker = LENGTHS[index].marker;
        unsigned char *contents = calloc(bytes, 1);
        void *in = allocate(bytes);
        void *out = allocate(bytes);

        upload(out, contents, bytes);
        fill(contents, bytes, rank);
        for (size_t offset = 0; offset < bytes; offset += MARKER_SPACING)
            memcpy(contents + offset, marker, strlen(marker));
        upload(in, contents, bytes);

        operation->run(in, out, bytes / sizeof(unsigned));

        download(contents, out, bytes);
        own_sum += checksum((const uint64_t *)contents, bytes / sizeof(uint64_t));
        /* No rank frees a buffer that another still has to map. */
        MPI_Barrier(WORLD);
        release(in);
        release(out);
        free(contents);
    }
    MPI_Reduce(&own_sum, &sum, 1, MPI_UINT64_T, MPI_SUM, 0, WORLD);
    if (rank == 0)
        printf("%-14s %016llx\n", operation->name, (unsigned long long)sum);
}

static void report_copies(void)
{
    unsigned long bytes[ROUTES];

    MPI_Reduce(stand_in_bytes_copied_for_ucx, bytes, ROUTES, MPI_UNSIGNED_LONG, MPI_SUM, 0, WORLD);
    if (rank == 0)
        fprintf(stderr, "UCX copied %lu bytes to the host, %lu to the GPU, %lu within a node, %lu between nodes\n",
                bytes[TO_HOST], bytes[TO_DEVICE], bytes[WITHIN_NODE], bytes[BETWEEN_NODES]);
}

int main(int argc, char **argv)
{
    CUcontext context;

    if (argc < 2 || cuInit(0) != 0 || cuDevicePrimaryCtxRetain(&context, 0) != 0 || cuCtxSetCurrent(context) != 0)
        return 2;
    is_on_device = strcmp(argv[1], "host") != 0;
    if (strcmp(argv[1], "touch") == 0)
        return *(volatile char *)allocate(1);

    MPI_Init(&argc, &argv);
    begin();
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
    for (const struct operation *operation = OPERATIONS; operation < OPERATIONS + COUNT_OF(OPERATIONS); operation++) {
        int is_wanted = argc == 2;

        for (int index = 2; index < argc; index++)
            is_wanted |= strcmp(argv[index], operation->name) == 0;
        if (is_wanted)
            run(operation);
    }
    report_copies();
    return end("buffers");
}
