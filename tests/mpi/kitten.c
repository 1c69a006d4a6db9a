/* For Kitten VMs: ping-pong and allreduce with every value checked, and the ways in which a rank can end. */
#define _DEFAULT_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MARKER "secmpi marker in an Arm job "
enum { LONGEST = 300000, TERMS = 1000 };

static int rank, size;

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "rank %d: %s gave wrong data\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 99);
    }
}

/* Rank 0 pings each other rank, which sends the same bytes back. */
static void ping_pong(int length)
{
    static char sent[LONGEST], got[LONGEST];

    for (int i = 0; i < length; i++)
        sent[i] = MARKER[(i + length) % strlen(MARKER)];
    for (int peer = 1; peer < size; peer++) {
        if (rank != 0 && rank != peer)
            continue;
        memset(got, 0, length);
        if (rank == 0)
            MPI_Send(sent, length, MPI_CHAR, peer, 0, MPI_COMM_WORLD);
        MPI_Recv(got, length, MPI_CHAR, peer - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(memcmp(sent, got, length) == 0, "ping-pong");
        if (rank == peer)
            MPI_Send(got, length, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
    }
}

static void allreduce(void)
{
    double sums[TERMS];

    for (int i = 0; i < TERMS; i++)
        sums[i] = i * (rank + 1);
    MPI_Allreduce(MPI_IN_PLACE, sums, TERMS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < TERMS; i++)
        require(sums[i] == i * size * (size + 1) / 2, "allreduce");
}

/* `secmpi cc` leaves out MPICH's special code for nested types, so this checks that its general code takes over. */
static void nested_type(void)
{
    MPI_Datatype inner, outer;
    int cells[64];

    for (int i = 0; i < 64; i++)
        cells[i] = rank == 0 ? i : -1;
    MPI_Type_vector(2, 1, 2, MPI_INT, &inner);
    MPI_Type_create_hvector(4, 1, 16 * sizeof(int), inner, &outer);
    MPI_Type_commit(&outer);
    MPI_Bcast(cells, 1, outer, 0, MPI_COMM_WORLD);
    for (int i = 0; i < 64; i++)
        require(cells[i] == (rank == 0 || i % 16 == 0 || i % 16 == 2 ? i : -1), "a nested type");
    MPI_Type_free(&outer);
    MPI_Type_free(&inner);
}

static void end_as(const char *how)
{
    volatile int *volatile nowhere = NULL;

    if (strcmp(how, "crash") == 0)
        *nowhere = 1;
    if (strcmp(how, "abort") == 0)
        abort();
    if (strcmp(how, "status") == 0)
        MPI_Abort(MPI_COMM_WORLD, 7);
    if (strcmp(how, "desert") == 0)
        exit(0);
    if (strcmp(how, "compute") == 0)
        for (puts("computing");;)
            ;
}

int main(int argc, char **argv)
{
    const char *word = getenv("WORD");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int length = 3; length <= LONGEST; length *= 10)
        ping_pong(length);
    allreduce();
    nested_type();
    require(fopen(MARKER, "r") == NULL && getchar() == EOF, "input");
    usleep(1000);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1 && argc > 1)
        end_as(argv[1]);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf(MARKER "is correct on %d ranks, %s\n", size, word ? word : "no word");
    return MPI_Finalize();
}
