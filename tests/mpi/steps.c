/* steps COUNT: goes on from the step in ck/RANK for COUNT more, then writes that file and results/RANK anew.
 * SIGTERM makes it write its checkpoint and end. */
#include "common.h"
#include <signal.h>
#include <sys/stat.h>

enum { MESSAGE = 1 << 16, RESULT = 1 << 20 };

static volatile sig_atomic_t is_terminated;
static unsigned char out[RESULT], in[MESSAGE];

static void terminate(int number)
{
    is_terminated = number != 0;
}

static FILE *open_own(const char *directory, const char *mode)
{
    char path[64];
    snprintf(path, sizeof path, "%s/%d", directory, rank);
    return fopen(path, mode);
}

static int save(const char *directory, const void *bytes, size_t length)
{
    mkdir(directory, 0777);
    FILE *file = open_own(directory, "w");
    return file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    signal(SIGTERM, terminate);
    int step = 0, must_end = 0;
    FILE *checkpoint = open_own("ck", "r");
    if (!checkpoint || fscanf(checkpoint, "%d", &step) != 1)
        return 2;

    for (int last = step + atoi(argv[1]); step < last && !must_end; step++) {
        int next = (rank + 1) % size, previous = (rank + size - 1) % size, is_asked = is_terminated;
        fill(out, MESSAGE, step + rank);
        MPI_Sendrecv(out, MESSAGE, MPI_BYTE, next, 0, in, MESSAGE, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(in, MESSAGE, step + previous));
        MPI_Allreduce(&is_asked, &must_end, 1, MPI_INT, MPI_LOR, WORLD);
        printf("rank %d did step %d\n", rank, step + 1);
        usleep(20000);
    }

    char text[32];
    int is_saved = save("ck", text, snprintf(text, sizeof text, "%d of rank %d\n", step, rank));
    fill(out, RESULT, step + rank);
    is_saved = is_saved && (must_end || save("results", out, RESULT));
    printf("rank %d %s step %d\n", rank, is_saved ? "saved" : "could not save", step);
    MPI_Finalize();
    return !is_saved;
}
