/*
 * Every rank connects to every other at once.
 *   alltoall             also prints the time of that, and the largest rank's memory and descriptors
 *   alltoall stagger     ranks leave at different times
 *   alltoall compute N   the last rank is away from MPI for N seconds, before its first message and again later
 */
#include "common.h"

#include <dirent.h>
#include <sys/resource.h>

static void exchange(int length)
{
    unsigned char *out = malloc((size_t)size * length), *in = malloc((size_t)size * length);
    MPI_Request *requests = malloc(2 * size * sizeof(MPI_Request));

    for (int peer = 0; peer < size; peer++) {
        size_t at = (size_t)peer * length;
        fill(out + at, length, rank * size + peer);
        MPI_Irecv(in + at, length, MPI_BYTE, peer, 0, WORLD, &requests[2 * peer]);
        MPI_Isend(out + at, length, MPI_BYTE, peer, 0, WORLD, &requests[2 * peer + 1]);
    }
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < size; peer++)
        CHECK(is_filled(in + (size_t)peer * length, length, peer * size + rank));
    free(out);
    free(in);
    free(requests);
}

static long descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    long count = -3;

    while (directory && readdir(directory))
        count++;
    if (directory)
        closedir(directory);
    return count;
}

static void measure(void)
{
    struct rusage before, after;

    getrusage(RUSAGE_SELF, &before);
    double start = MPI_Wtime();
    exchange(1024);
    getrusage(RUSAGE_SELF, &after);
    long own[] = {(MPI_Wtime() - start) * 1000, after.ru_maxrss, after.ru_maxrss - before.ru_maxrss, descriptors()}, most[4];
    MPI_Reduce(own, most, 4, MPI_LONG, MPI_MAX, 0, WORLD);
    if (rank == 0)
        printf("milliseconds=%ld resident_kib=%ld grown_kib=%ld descriptors=%ld\n", most[0], most[1], most[2], most[3]);
}

/* Two sends: one that is complete before it is received, and one that fills the socket while nobody reads it. */
static void compute(int seconds)
{
    const int lengths[] = {8, 16 << 20};

    for (int round = 0; round < 2; round++) {
        if (rank == size - 1)
            sleep(seconds);
        exchange(lengths[round]);
    }
}

static int stagger(void)
{
    int value = rank;

    exchange(1024);
    /* Rank 0 is in MPI_Finalize long before its last messages are received. */
    for (int peer = 1; rank == 0 && peer < size; peer++)
        MPI_Send(&peer, 1, MPI_INT, peer, 1, WORLD);
    usleep(rank * 700000);
    if (rank != 0)
        MPI_Recv(&value, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(value == rank);
    MPI_Finalize();
    usleep((size - rank) * 200000);
    printf("rank %d left\n", rank);
    return 0;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    if (argc == 2)
        return stagger();
    if (argc == 3)
        compute(atoi(argv[2]));
    else
        measure();
    return end("alltoall");
}
