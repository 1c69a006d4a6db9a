/* For Kitten VMs: what a program expects of its operating system. Each rank sums `input`, and writes `sum-RANK`. */
#define _DEFAULT_SOURCE
#include <dirent.h>
#include <errno.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) (void)((condition) || fail(#condition))
enum { BLOCK = 1 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int counter;

static int fail(const char *what)
{
    fprintf(stderr, "failed: %s (%s)\n", what, strerror(errno));
    exit(9);
}

static void *count(void *unused)
{
    for (int i = 0; i < 100000; i++)
        pthread_mutex_lock(&lock), counter++, pthread_mutex_unlock(&lock);
    return unused;
}

/* Takes most of the VM's memory. It must be all zeros, and is left full of a marker for the next job to miss. */
static void fill_memory(void)
{
    static const char zeros[BLOCK];

    for (int i = 0; i < 24; i++) {
        char *block = calloc(1, BLOCK);
        CHECK(block && !memcmp(block, zeros, BLOCK));
        memset(block, 'M', BLOCK);
    }
}

int main(int argc, char **argv)
{
    char name[MPI_MAX_PROCESSOR_NAME], path[32], line[64] = "nothing\n";
    int rank, length, term, sum = 0, entries = 0;
    pthread_t thread;
    MPI_File shared;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Get_processor_name(name, &length);
    if (argc > 1)
        MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &shared);

    FILE *file = fopen("input", "r");
    CHECK(file);
    while (fscanf(file, "%d", &term) == 1)
        sum += term;
    CHECK(!fclose(file) && !fopen("absent", "r") && errno == ENOENT && !fopen("/etc", "w") && errno == EROFS);
    CHECK(socket(AF_INET, SOCK_STREAM, 0) < 0 && errno == EAFNOSUPPORT && fork() < 0 && errno == ENOSYS);
    DIR *directory = opendir(".");
    while (readdir(directory))
        entries++;
    /* The program and its input, and nothing of an earlier job. */
    CHECK(entries == 2 && !closedir(directory));
    fill_memory();

    CHECK(!pthread_create(&thread, NULL, count, NULL) && !count(NULL) && !pthread_join(thread, NULL));
    CHECK(counter == 200000 && !mkdir("out", 0777) && (file = fopen("new", "w")));
    CHECK(fgets(line, sizeof line, stdin) || rank > 0);
    fprintf(file, "%d on %s after %s", sum, name, line);
    snprintf(path, sizeof path, "out/sum-%d", rank);
    CHECK(!fclose(file) && !rename("new", path));
    printf("time %lld\n", (long long)time(NULL));
    return MPI_Finalize();
}
