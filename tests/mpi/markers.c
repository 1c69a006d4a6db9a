/* Sends a marker by each way that leaves a host. Rank 1 also echoes its argument, $SECRET and its input. */
#include "common.h"

enum { LARGE = 4 << 20 };

static char buffer[LARGE], window_memory[LARGE];

static void plant(char *bytes, int length, const char *way)
{
    char marker[32];
    int marker_length = snprintf(marker, sizeof marker, "MARKER-%s.", way);

    for (int i = 0; i < length; i++)
        bytes[i] = marker[i % marker_length];
}

static void send(int length, const char *way)
{
    if (rank == 0) {
        plant(buffer, length, way);
        MPI_Send(buffer, length, MPI_CHAR, 1, 0, WORLD);
    } else if (rank == 1) {
        MPI_Recv(buffer, length, MPI_CHAR, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(strncmp(buffer + 7, way, strlen(way)) == 0);
    }
}

static void one_sided(void)
{
    MPI_Win window;

    plant(window_memory, LARGE, "get");
    MPI_Win_create(window_memory, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    if (rank == 0)
        MPI_Get(buffer, LARGE, MPI_CHAR, 1, 0, LARGE, MPI_CHAR, window);
    MPI_Win_fence(0, window);
    plant(buffer, LARGE, "put");
    if (rank == 0)
        MPI_Put(buffer, LARGE, MPI_CHAR, 1, 0, LARGE, MPI_CHAR, window);
    MPI_Win_fence(0, window);
    CHECK(rank != 1 || memcmp(buffer, window_memory, LARGE) == 0);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    char line[100] = "";

    MPI_Init(&argc, &argv);
    begin();
    send(32, "small");
    send(LARGE, "large");
    plant(buffer, 1000, "collective");
    MPI_Bcast(buffer, 1000, MPI_CHAR, 0, WORLD);
    one_sided();
    if (rank == 1) {
        CHECK(argc == 2 && getenv("SECRET") && fgets(line, sizeof line, stdin));
        /* Without their prefixes, so that each marker has one way only. */
        printf("MARKER-%s. got %s %s %s", "stdout", argv[1] + 7, getenv("SECRET") + 7, line + 7);
        fprintf(stderr, "MARKER-%s.\n", "stderr");
    }
    return end("markers");
}
