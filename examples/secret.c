/* An ordinary MPI program with something to hide: rank 0 reads a line from a file, and sends it to rank 1, which saves it. */
#include <mpi.h>
#include <stdio.h>

static FILE *open_or_abort(const char *name, const char *mode)
{
    FILE *file = fopen(name, mode);

    if (!file) {
        perror(name);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return file;
}

int main(int argc, char **argv)
{
    char line[256] = "";
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    if (rank == 0) {
        FILE *input = open_or_abort("input.txt", "r");

        if (!fgets(line, sizeof line, input))
            MPI_Abort(MPI_COMM_WORLD, 1);
        fclose(input);
        MPI_Send(line, sizeof line, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    } else if (rank == 1) {
        FILE *output = open_or_abort("output.txt", "w");

        MPI_Recv(line, sizeof line, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        fputs(line, output);
        if (fclose(output))
            MPI_Abort(MPI_COMM_WORLD, 1);
        puts("rank 1 has saved the line");
    }
    return MPI_Finalize();
}
