/* An ordinary MPI program that knows nothing of secmpi: each rank integrates a share of 4 / (1 + x^2). */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    const long steps = 10000000;
    char host[MPI_MAX_PROCESSOR_NAME];
    int rank, size, length;
    double share = 0, pi;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);

    for (long step = rank; step < steps; step += size) {
        double x = (step + 0.5) / steps;
        share += 4 / (1 + x * x) / steps;
    }
    printf("rank %d of %d on %s computed %.6f\n", rank, size, host, share);
    fflush(stdout);

    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("pi is about %.10f\n", pi);
    return MPI_Finalize();
}
