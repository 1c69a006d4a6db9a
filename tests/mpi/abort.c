/* The last rank aborts, and the others wait. It makes the file `terminated` if its daemon ends it. */
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <unistd.h>

static void note_termination(int number)
{
    close(open("terminated", O_CREAT | O_WRONLY, 0600));
    _exit(128 + number);
}

int main(int argc, char **argv)
{
    int rank, size;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == size - 1) {
        signal(SIGTERM, note_termination);
        MPI_Abort(MPI_COMM_WORLD, 98);
    }
    pause();
    return 0;
}
