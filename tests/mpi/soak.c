/* soak SECONDS: two ranks swap messages and puts of random lengths, and report what they hold early and at the end. */
#include "common.h"

#include <dirent.h>

enum { LONGEST = 1 << 20 };

static void report(const char *when, uint32_t round)
{
    long pages, descriptors = 0;
    FILE *memory = fopen("/proc/self/statm", "r");
    DIR *open_files = opendir("/proc/self/fd");

    CHECK(fscanf(memory, "%*d %ld", &pages) == 1);
    while (readdir(open_files))
        descriptors++;
    fclose(memory);
    closedir(open_files);
    printf("rank %d %s: round %u, KiB %ld, descriptors %ld\n", rank, when, round, pages * getpagesize() / 1024, descriptors);
}

/* Sleeps between polls, so that a soak leaves the machine to others. */
static void await(int count, MPI_Request *requests)
{
    for (int done = 0; MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE), !done;)
        usleep(200);
}

int main(int argc, char **argv)
{
    static unsigned char out[LONGEST], in[LONGEST], window[LONGEST];
    MPI_Request requests[2];
    MPI_Win win;

    MPI_Init(&argc, &argv);
    begin();
    fill(out, LONGEST, 0), fill(in, LONGEST, 0), fill(window, LONGEST, 0);
    MPI_Win_create(window, LONGEST, 1, MPI_INFO_NULL, WORLD, &win);
    double start = MPI_Wtime(), seconds = atof(argv[1]);
    int peer = 1 - rank, third = 0, reported = 0;
    uint32_t round = 0;

    for (; third < 3; round++) {
        int length = rand() % (1 << rand() % 21);
        fill(out, length, 2 * round + rank);
        MPI_Irecv(in, length, MPI_BYTE, peer, 0, WORLD, &requests[0]);
        MPI_Isend(out, length, MPI_BYTE, peer, 0, WORLD, &requests[1]);
        await(2, requests);
        CHECK(is_filled(in, length, 2 * round + peer));
        if (round % 16 == 0) {
            MPI_Win_fence(0, win);
            MPI_Put(out, length, MPI_BYTE, peer, 0, length, MPI_BYTE, win);
            MPI_Win_fence(0, win);
            CHECK(is_filled(window, length, 2 * round + peer));
        }
        third = (int)(3 * (MPI_Wtime() - start) / seconds);
        MPI_Ibcast(&third, 1, MPI_INT, 0, WORLD, requests);
        await(1, requests);
        if (third > 0 && !reported++)
            report("early", round);
    }
    report("late", round);
    MPI_Win_free(&win);
    return end("soak");
}
