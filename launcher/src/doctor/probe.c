/* The MPI program of `secmpi doctor`: each rank describes its node, then exchanges messages with both neighbours. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>

/* Larger than any MTU, so that a path that drops full-sized packets shows. */
enum { LENGTH = 1 << 20 };

static unsigned long long limit(int resource, int hard)
{
    struct rlimit found = {0, 0};

    getrlimit(resource, &found);
    return hard ? found.rlim_max : found.rlim_cur;
}

static const char *ucx_version(void)
{
    void *ucp = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
    const char *(*version)(void) = ucp ? (const char *(*)(void))dlsym(ucp, "ucp_get_version_string") : NULL;

    return version ? version() : "unknown";
}

/* Prints the kernel and the processor of this rank's node. */
static void describe_machine(int rank)
{
    char line[256], processor[256] = "an unknown processor";
    struct utsname system;
    FILE *cpuinfo = fopen("/proc/cpuinfo", "r");

    while (cpuinfo && fgets(line, sizeof line, cpuinfo))
        if (sscanf(line, "model name : %255[^\n]", processor) == 1)
            break;
    if (cpuinfo)
        fclose(cpuinfo);
    if (uname(&system) == 0)
        printf("machine\t%d\tLinux %s on %s\n", rank, system.release, processor);
}

/* The seconds that a message takes between ranks 0 and 1, which must both call this. */
static double one_way_seconds(int rank, char *buffer, int length, int rounds)
{
    double start = MPI_Wtime();

    for (int round = 0; round < rounds; round++) {
        if (rank == 0)
            MPI_Send(buffer, length, MPI_CHAR, 1, 1, MPI_COMM_WORLD);
        MPI_Recv(buffer, length, MPI_CHAR, 1 - rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(buffer, length, MPI_CHAR, 0, 1, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - start) / rounds / 2;
}

/* The first argument is the agent's version. A second one asks for a description of the node and a benchmark. */
int main(int argc, char **argv)
{
    static char out[LENGTH], in[LENGTH];
    char mpi[MPI_MAX_LIBRARY_VERSION_STRING];
    int rank, size, length;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_library_version(mpi, &length);
    mpi[strcspn(mpi, ",\n")] = '\0';
    printf("probe\t%d\t%llu\t%llu\t%s, %s, UCX %s\n", rank, limit(RLIMIT_NOFILE, 1), limit(RLIMIT_MEMLOCK, 0),
           argc > 1 ? argv[1] : "", mpi, ucx_version());
    fflush(stdout);

    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    MPI_Sendrecv(out, LENGTH, MPI_CHAR, right, 0, in, LENGTH, MPI_CHAR, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(out, LENGTH, MPI_CHAR, left, 0, in, LENGTH, MPI_CHAR, right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    /* This opens a further worker, and so a further port. */
    MPI_Win window;
    MPI_Win_create(in, LENGTH, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, 8, MPI_CHAR, right, 0, 8, MPI_CHAR, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);

    if (argc > 2)
        describe_machine(rank);
    if (argc > 2 && size > 1 && rank < 2) {
        double small = one_way_seconds(rank, in, 8, 100), large = one_way_seconds(rank, in, LENGTH, 10);
        if (rank == 0)
            printf("benchmark\t8 bytes take %.1f us, and messages of 1 MiB move %.0f MB/s, between ranks 0 and 1\n",
                   small * 1e6, LENGTH / large / 1e6);
    }
    return MPI_Finalize();
}
