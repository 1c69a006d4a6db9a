/* Rank 0 posts bursts of short sends, and makes no MPI call until rank 1 has made a file to say that all arrived. */
#include "common.h"

enum { MOST = 1000, PATIENCE_SECONDS = 60 };

static void burst(int count)
{
    static long values[MOST];
    MPI_Request requests[MOST];
    char arrived[32];

    snprintf(arrived, sizeof arrived, "arrived-%d", count);
    MPI_Barrier(WORLD);
    for (int i = 0; i < count; i++) {
        if (rank == 0) {
            values[i] = count + i;
            MPI_Isend(&values[i], 1, MPI_LONG, 1, 0, WORLD, &requests[i]);
        } else {
            MPI_Recv(&values[i], 1, MPI_LONG, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(values[i] == count + i);
        }
    }
    if (rank == 1) {
        CHECK(fclose(fopen(arrived, "w")) == 0);
        return;
    }
    for (double start = MPI_Wtime(); access(arrived, F_OK) != 0;)
        CHECK(MPI_Wtime() - start < PATIENCE_SECONDS);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    CHECK(size == 2);
    /* UCX's own wiring of the two ranks needs both to make progress. */
    for (int i = 0; i < 10; i++)
        MPI_Barrier(WORLD);
    burst(17);
    burst(100);
    burst(MOST);
    return end("burst");
}
