/* features threads|io|spawn: the parts of MPI that need more than a transport. */
#include "common.h"

#include <pthread.h>

enum { THREADS = 4, BLOCK = 200000 };

static void *converse(void *argument)
{
    int tag = (int)(intptr_t)argument, left = (rank + size - 1) % size;
    unsigned char *out = malloc(BLOCK), *in = malloc(BLOCK);

    for (int round = 0; round < 20; round++) {
        int length = round % 2 ? BLOCK : 100;
        fill(out, length, rank + tag + round);
        MPI_Sendrecv(out, length, MPI_BYTE, (rank + 1) % size, tag, in, length, MPI_BYTE, left, tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(is_filled(in, length, left + tag + round));
    }
    free(out);
    free(in);
    return NULL;
}

static void threads(void)
{
    pthread_t threads[THREADS];

    for (intptr_t tag = 0; tag < THREADS; tag++)
        CHECK(pthread_create(&threads[tag], NULL, converse, (void *)tag) == 0);
    for (int tag = 0; tag < THREADS; tag++)
        pthread_join(threads[tag], NULL);
}

/* Each rank writes one block of a shared file, and reads its neighbour's. */
static void io(void)
{
    static unsigned char block[BLOCK];
    int next = (rank + 1) % size;
    MPI_File file;

    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, "blocks", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    fill(block, BLOCK, rank);
    MPI_File_write_at_all(file, (MPI_Offset)rank * BLOCK, block, BLOCK, MPI_BYTE, MPI_STATUS_IGNORE);
    MPI_File_sync(file);
    MPI_Barrier(WORLD);
    MPI_File_read_at_all(file, (MPI_Offset)next * BLOCK, block, BLOCK, MPI_BYTE, MPI_STATUS_IGNORE);
    CHECK(is_filled(block, BLOCK, next));
    MPI_File_close(&file);
}

/* Rank 0 sends a block to two children, which print where they run. */
static void spawn(char *program, MPI_Comm parent)
{
    static unsigned char block[BLOCK];
    char *arguments[] = {"spawn", NULL};
    MPI_Comm other = parent;

    if (parent == MPI_COMM_NULL) {
        MPI_Comm_spawn(program, arguments, 2, MPI_INFO_NULL, 0, WORLD, &other, MPI_ERRCODES_IGNORE);
        fill(block, BLOCK, 42);
        MPI_Bcast(block, BLOCK, MPI_BYTE, rank == 0 ? MPI_ROOT : MPI_PROC_NULL, other);
    } else {
        MPI_Bcast(block, BLOCK, MPI_BYTE, 0, other);
        CHECK(is_filled(block, BLOCK, 42));
        printf("a child on %s got its block\n", host);
    }
    MPI_Barrier(other);
    MPI_Comm_disconnect(&other);
}

int main(int argc, char **argv)
{
    int wanted = strcmp(argv[1], "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Comm parent;

    MPI_Init_thread(&argc, &argv, wanted, &provided);
    begin();
    CHECK(provided >= wanted);
    MPI_Comm_get_parent(&parent);
    if (wanted == MPI_THREAD_MULTIPLE)
        threads();
    else if (strcmp(argv[1], "io") == 0)
        io();
    else
        spawn(argv[0], parent);
    return parent == MPI_COMM_NULL ? end(argv[1]) : MPI_Finalize();
}
