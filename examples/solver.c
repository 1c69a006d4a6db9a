/* A stand-in for a long job, to watch and to profile: `solver STEPS` computes and communicates in turn. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank;

/* Takes Newton's steps towards the square root of 2, far more often than it needs to. */
static double relax(double value)
{
    for (long round = 0; round < 10000000; round++)
        value = (value + 2 / value) / 2;
    return value;
}

int main(int argc, char **argv)
{
    const int steps = argc > 1 ? atoi(argv[1]) : 10000;
    double value = 1;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("solving in %d steps\n", steps);
        fflush(stdout);
    }

    for (int step = 0; step < steps; step++) {
        value = relax(value);
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("the solution is %.6f\n", value);
    return MPI_Finalize();
}
