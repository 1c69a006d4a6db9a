/* secmpi-bench-mpi: the built-in workloads of `secmpi bench`. Ranks alternate between two nodes; one JSON object a line. */
#define _GNU_SOURCE
#include "patterns.h"

#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SIZE = 256 << 20, ALIGNMENT = 4096, MEMORY_STEPS = 16, BOOT_ID = 40, MAX_RANKS = 128 };

static const char usage[] =
    "usage: mpirun -np 2N --map-by node secmpi-bench-mpi [--seconds S] [TEST:BYTES]...\n"
    "TEST is latency, bandwidth, rate, allreduce, alltoall or memory; BYTES may end in k or m, up to 256m.\n"
    "Each test takes about S seconds (default 0.3).\n";

static int rank, ranks;

/* For faults that both ranks find at the same point. */
static _Noreturn void fail(const char *what, const char *detail)
{
    if (rank == 0)
        fprintf(stderr, "secmpi-bench-mpi: %s: %s\n%s", what, detail, usage);
    MPI_Finalize();
    exit(2);
}

static _Noreturn void abort_job(const char *what, const char *detail)
{
    fprintf(stderr, "secmpi-bench-mpi: rank %d: %s: %s\n", rank, what, detail);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void read_line(const char *path, char *line, int size)
{
    FILE *file = fopen(path, "r");
    if (!file || !fgets(line, size, file))
        abort_job("cannot read", path);
    fclose(file);
}

/* The whole machine's, since a tunnel's work is done outside the ranks, some of it in the kernel. */
static double busy_seconds(void)
{
    char line[256];
    double user, nice, system, irq, softirq;
    read_line("/proc/stat", line, sizeof line);
    if (sscanf(line, "cpu %lf %lf %lf %*f %*f %lf %lf", &user, &nice, &system, &irq, &softirq) != 5)
        abort_job("cannot parse", "/proc/stat");
    return (user + nice + system + irq + softirq) / (double)sysconf(_SC_CLK_TCK);
}

static bool share_a_machine(void)
{
    char mine[BOOT_ID] = {0}, both[MAX_RANKS][BOOT_ID];
    read_line("/proc/sys/kernel/random/boot_id", mine, sizeof mine);
    MPI_Allgather(mine, BOOT_ID, MPI_CHAR, both, BOOT_ID, MPI_CHAR, MPI_COMM_WORLD);
    return strcmp(both[0], both[1]) == 0;
}

static double combine(double mine, MPI_Op op)
{
    double result;
    MPI_Allreduce(&mine, &result, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
    return result;
}

static double resident_kib(void)
{
    char line[256];
    double pages;
    read_line("/proc/self/statm", line, sizeof line);
    if (sscanf(line, "%*f %lf", &pages) != 1)
        abort_job("cannot parse", "/proc/self/statm");
    return combine(pages * (double)sysconf(_SC_PAGESIZE) / 1024, MPI_MAX);
}

static double time_steps(const struct pattern *p, const struct exchange *x, long steps)
{
    double start = MPI_Wtime();
    for (long i = 0; i < steps; i++)
        p->step(x);
    return MPI_Wtime() - start;
}

/* Warms the path up, and returns the number of steps that fill `seconds` on this link. */
static long calibrate(const struct pattern *p, const struct exchange *x, double seconds)
{
    if (combine(time_steps(p, x, 1), MPI_MAX) >= 0.25 + seconds)
        return 1;
    for (long steps = 1;; steps *= 2) {
        double taken = combine(time_steps(p, x, steps), MPI_MAX);
        if (taken >= seconds / 10)
            return (long)((double)steps * seconds / taken) + 1;
    }
}

static double figure(const struct pattern *p, const struct exchange *x, long steps, double seconds)
{
    double messages = (double)steps * (double)p->messages(x);
    if (p->unit == MICROSECONDS)
        return seconds * 1e6 / (double)(steps * p->operations);
    return p->unit == MESSAGES_PER_SECOND ? messages / seconds : messages * (double)x->size / 1e6 / seconds;
}

static void verify(const struct pattern *p, const struct exchange *x, unsigned seed)
{
    if (!p->check(x, seed))
        abort_job("wrong data arrived", p->name);
}

static void measure(const struct pattern *p, const struct exchange *x, double seconds)
{
    static const char *const units[] = {"us", "MB/s", "msg/s"};
    bool shared = share_a_machine();
    exchange_fill(x, 1);
    long steps = calibrate(p, x, seconds);
    verify(p, x, 1);

    exchange_fill(x, 2);
    MPI_Barrier(MPI_COMM_WORLD);
    double busy = busy_seconds(), total = time_steps(p, x, steps);
    busy = busy_seconds() - busy;
    busy = shared ? combine(busy, MPI_MAX) : combine(busy, MPI_SUM) / (ranks / 2);
    /* With several pairs, the slowest sets the time. */
    total = combine(rank % 2 == 0 ? total : 0, MPI_MAX);
    verify(p, x, 2);
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == 0)
        printf("{\"test\":\"%s\",\"size\":%zu,\"value\":%.6g,\"unit\":\"%s\",\"bytes\":%ld,\"cpu_seconds\":%.2f}\n",
               p->name, x->size, figure(p, x, steps, total), units[p->unit],
               steps * p->messages(x) * (long)x->size, busy);
}

/* The largest rank's resident memory after some messages, and after ten times as many. */
static void measure_memory(const struct exchange *x)
{
    const struct pattern *p = pattern_named("bandwidth");
    exchange_fill(x, 1);
    time_steps(p, x, MEMORY_STEPS);
    double before = resident_kib();
    time_steps(p, x, 9 * MEMORY_STEPS);
    double after = resident_kib();
    verify(p, x, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("{\"test\":\"memory\",\"size\":%zu,\"value\":%.0f,\"before\":%.0f,\"unit\":\"KiB\",\"bytes\":%ld}\n",
               x->size, after, before, 10 * MEMORY_STEPS * p->messages(x) * (long)x->size);
}

/* Returns 0 for anything but a size within the limit. */
static size_t parse_size(const char *text)
{
    char *end;
    unsigned long long number = strtoull(text, &end, 10);
    int shift = strcmp(end, "k") == 0 ? 10 : strcmp(end, "m") == 0 ? 20 : 0;
    if ((*end && !shift) || number > (unsigned long long)MAX_SIZE >> shift)
        return 0;
    return (size_t)number << shift;
}

static void run_test(const char *spec, double seconds)
{
    char name[16];
    int used = 0;
    if (sscanf(spec, "%15[a-z]:%n", name, &used) != 1 || !used)
        fail("not TEST:BYTES", spec);
    const struct pattern *p = pattern_named(name);
    if (!p && strcmp(name, "memory") != 0)
        fail("unknown test", spec);
    struct exchange x = {.rank = rank, .ranks = ranks, .size = parse_size(spec + used)};
    if (x.size == 0 || (p && x.size % p->granule))
        fail("bad size (allreduce needs a multiple of 4)", spec);
    size_t room = (size_t)ranks * x.size;
    if (posix_memalign((void **)&x.out, ALIGNMENT, room) || posix_memalign((void **)&x.in, ALIGNMENT, room))
        abort_job("out of memory", spec);
    if (p)
        measure(p, &x, seconds);
    else
        measure_memory(&x);
    fflush(stdout);
    free(x.out);
    free(x.in);
}

/* Lets the driver confirm which library ran, and on which core each rank is pinned (-1: on none). */
static void describe(void)
{
    char library[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, cores[MAX_RANKS];
    cpu_set_t allowed;
    int core = sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) == 1 ? sched_getcpu() : -1;
    MPI_Allgather(&core, 1, MPI_INT, cores, 1, MPI_INT, MPI_COMM_WORLD);
    MPI_Get_library_version(library, &length);
    library[strcspn(library, ",\"\\\t\n")] = '\0';
    if (rank != 0)
        return;
    printf("{\"library\":\"%s\",\"cores\":[", library);
    for (int i = 0; i < ranks; i++)
        printf("%d%s", cores[i], i + 1 < ranks ? "," : "]}\n");
}

int main(int argc, char **argv)
{
    int next = 1;
    double seconds = 0.3;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks % 2 || ranks > MAX_RANKS)
        fail("wrong number of ranks", "an even number up to 128 is needed");
    if (argc > 2 && strcmp(argv[1], "--seconds") == 0) {
        char *end;
        seconds = strtod(argv[2], &end);
        if (*end || !(seconds > 0 && seconds <= 3600))
            fail("--seconds takes a number above 0, up to 3600", argv[2]);
        next = 3;
    }
    describe();
    for (; next < argc; next++)
        run_test(argv[next], seconds);
    MPI_Finalize();
    return 0;
}
