/* What ranks on two nodes must see of each other in a shared directory. Only barriers order them: no step waits or
 * tries again. */
#include "common.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* Runs the next statement on one rank, while the others wait. */
#define ON(which) for (int once = (barrier(), 1); once; once = (barrier(), 0)) if (rank == (which))

enum { ROUNDS = 48, BIG = 5 << 20 };

static unsigned char big[BIG];

/* It does not spin, which on a small machine would starve the agents. */
static void barrier(void)
{
    MPI_Request request;
    int is_done = 0;
    for (MPI_Ibarrier(WORLD, &request); !MPI_Test(&request, &is_done, MPI_STATUS_IGNORE) && !is_done;)
        usleep(200);
}

static void put(const char *path, const char *text)
{
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    CHECK(write(file, text, strlen(text)) == (ssize_t)strlen(text) && !close(file));
}

static int has(int file, const char *text)
{
    char got[64] = {0};
    return pread(file, got, sizeof got - 1, 0) >= 0 && !strcmp(got, text);
}

static int holds(const char *path, const char *text)
{
    int file = open(path, O_RDONLY), does = has(file, text);
    return !close(file) && does;
}

static struct stat about(const char *path)
{
    struct stat found;
    CHECK(!lstat(path, &found));
    return found;
}

static int lock(int file, int command, short type, off_t start)
{
    return fcntl(file, command, &(struct flock){.l_type = type, .l_start = start, .l_len = 8});
}

static void names(void)
{
    ON(0) CHECK(!mkdir("d", 0755) && !mkdir("d/e", 0755));
    /* Only what has been left alone for a while is cached. */
    usleep(400000);
    ON(1) CHECK(access("d/new", F_OK));
    ON(0) put("d/new", "one");
    ON(1) CHECK(holds("d/new", "one"));
    usleep(400000);
    ON(1) CHECK(about("d/new").st_size == 3);
    ON(0) put("d/new", "longer");
    ON(1) CHECK(about("d/new").st_size == 6 && holds("d/new", "longer"));

    int old = open("d/new", O_RDONLY);
    ON(0) { put("next", "two"); CHECK(!rename("next", "d/new")); }
    CHECK(holds("d/new", "two") && has(old, "longer") && access("next", F_OK) && !close(old));
    ON(1) CHECK(!link("d/new", "hard") && !symlink("d/new", "soft") && !chmod("hard", 0600));
    CHECK(about("d/new").st_nlink == 2 && (about("d/new").st_mode & 0777) == 0600 && holds("soft", "two"));
    ON(0) CHECK(rmdir("d") && errno == ENOTEMPTY && rename("d", "d/e/f") && errno == EINVAL);

    int winners, wins = 0;
    for (int round = 0; round < ROUNDS / 4; round++) {
        char name[32];
        sprintf(name, "d/e/%d", round);
        barrier();
        int file = open(name, O_WRONLY | O_CREAT | (round % 2 ? O_EXCL : 0), 0644);
        CHECK(file >= 0 ? !close(file) : round % 2 && errno == EEXIST);
        wins += round % 2 && file >= 0;
    }
    MPI_Allreduce(&wins, &winners, 1, MPI_INT, MPI_SUM, WORLD);
    DIR *directory = opendir("d/e");
    int entries = 0;
    while (readdir(directory))
        entries++;
    CHECK(winners == ROUNDS / 8 && entries == ROUNDS / 4 + 2 && !closedir(directory));
}

static void contents(void)
{
    int file = -1;
    /* The first opener is alone at first, and then is not. */
    ON(0) {
        fill(big, BIG, 3);
        CHECK(write(file = open("big", O_RDWR | O_CREAT, 0644), big, BIG) == BIG);
    }
    ON(1) CHECK(read(file = open("big", O_RDWR), big, BIG) == BIG && is_filled(big, BIG, 3));
    ON(1) CHECK(!ftruncate(file, 10) && pwrite(file, "x", 1, 3 << 20) == 1 && !unlink("big"));
    ON(0) {
        CHECK(pread(file, big, BIG, 0) == (3 << 20) + 1 && is_filled(big, 10, 3) && big[3 << 20] == 'x');
        for (int at = 10; at < 3 << 20; at++)
            CHECK(!big[at]);
    }
    close(file);

    ON(0) put("map", "aaaa");
    int reader = open("map", O_RDONLY);
    char *seen = mmap(NULL, 4, PROT_READ, MAP_SHARED, reader, 0);
    CHECK(seen != MAP_FAILED && seen[0] == 'a' && has(reader, "aaaa"));
    ON(1) {
        char *map = mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED, file = open("map", O_RDWR), 0);
        CHECK(map != MAP_FAILED);
        map[0] = 'b';
        CHECK(!msync(map, 4, MS_SYNC) && !munmap(map, 4) && !close(file));
    }
    ON(0) CHECK(has(reader, "baaa") && !fsync(reader) && seen[0] == 'b');
    CHECK(!munmap(seen, 4) && !close(reader));

    file = open("records", O_WRONLY | O_CREAT | O_APPEND, 0644);
    for (int round = 0; round < 5 * ROUNDS; round++)
        CHECK(dprintf(file, "MARKER-record. %d %d\n", rank, round) > 0);
    CHECK(!close(file));
}

static void ring(int number)
{
    (void)number;
}

static void locks(void)
{
    int file = open("counter", O_RDWR | O_CREAT, 0644);
    long count;
    for (int round = 0; round < 2 * ROUNDS; round++) {
        /* The two kinds do not see each other, so each guards its own count. */
        const off_t at = round % 2 * 8;
        count = 0;
        CHECK(!(at ? flock(file, LOCK_EX) : lock(file, F_SETLKW, F_WRLCK, 0)) && pread(file, &count, 8, at) >= 0);
        count++;
        CHECK(pwrite(file, &count, 8, at) == 8 && !(at ? flock(file, LOCK_UN) : lock(file, F_SETLK, F_UNLCK, 0)));
    }
    barrier();
    for (int at = 0; at <= 8; at += 8)
        CHECK(pread(file, &count, 8, at) == 8 && count == ROUNDS * size);

    ON(0) CHECK(!lock(file, F_SETLK, F_WRLCK, 0) && !flock(file, LOCK_EX));
    ON(1) {
        struct flock asked = {.l_type = F_RDLCK};
        CHECK(lock(file, F_SETLK, F_RDLCK, 4) && errno == EAGAIN && !lock(file, F_SETLK, F_WRLCK, 8));
        CHECK(!fcntl(file, F_GETLK, &asked) && asked.l_type == F_WRLCK && asked.l_len == 8);
        CHECK(flock(file, LOCK_SH | LOCK_NB) && errno == EAGAIN);
        CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ring}, NULL));
        ualarm(100000, 100000);
        CHECK(lock(file, F_SETLKW, F_WRLCK, 0) && errno == EINTR);
        ualarm(0, 0);
    }
    ON(0) CHECK(!close(file));
    ON(1) CHECK(!lock(file, F_SETLK, F_WRLCK, 0) && !flock(file, LOCK_EX | LOCK_NB));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    names();
    contents();
    locks();
    return end("posix");
}
