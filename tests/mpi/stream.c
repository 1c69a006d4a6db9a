/* stream LENGTH STOP_FILE: rank 0 sends numbered messages to every other rank until the file exists. */
#include "common.h"

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    int length = atoi(argv[1]), tag = 1;
    unsigned char *message = malloc(length);
    MPI_Status status;

    printf("rank %d started\n", rank);
    for (uint32_t number = 0; tag != 0; number++) {
        if (rank == 0) {
            tag = access(argv[2], F_OK) != 0;
            fill(message, length, number);
            for (int peer = 1; peer < size; peer++)
                MPI_Send(message, length, MPI_BYTE, peer, tag, WORLD);
            usleep(2000);
        } else {
            MPI_Recv(message, length, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
            CHECK(is_filled(message, length, number));
            tag = status.MPI_TAG;
        }
        if (number == 0)
            printf("rank %d streams on %s as process %d\n", rank, host, (int)getpid());
    }
    return end("stream");
}
