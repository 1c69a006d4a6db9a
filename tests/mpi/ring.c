/* Each rank passes markers to the next: 4 MiB, or $RING_BYTES if that is less. */
#include "common.h"

enum { LENGTH = 4 << 20 };

static char sent[LENGTH], received[LENGTH];

int main(int argc, char **argv)
{
    static const char marker[] = "MARKER-ring.";
    int length = getenv("RING_BYTES") ? atoi(getenv("RING_BYTES")) : LENGTH;

    MPI_Init(&argc, &argv);
    begin();
    CHECK(length <= LENGTH);
    for (int i = 0; i < length; i++)
        sent[i] = marker[i % strlen(marker)];
    MPI_Sendrecv(sent, length, MPI_CHAR, (rank + 1) % size, 0, received, length, MPI_CHAR, (rank + size - 1) % size, 0,
                 WORLD, MPI_STATUS_IGNORE);
    CHECK(memcmp(sent, received, length) == 0);
    return end("ring");
}
