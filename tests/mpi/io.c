/* Usage: io FILE [read]
 * MPI-IO on one file: interleaved parts, collectively and independently, and then through the shared file pointer.
 * Byte N of the first two parts is pattern(N, 1). With "read", it only opens the file for reading. */
#include "common.h"

/* Parts are no multiple of a page, so that ranks write into the same pages. */
enum { PART = 10001, PARTS = 60, RECORDS = 20 };

static void pick(unsigned char *mine, MPI_Offset base, int owner)
{
    for (size_t at = 0; at < (size_t)PART * PARTS; at++)
        mine[at] = pattern(base + (at / PART * size + owner) * PART + at % PART, 1);
}

static void view(MPI_File file, MPI_Offset base, int owner)
{
    MPI_Datatype strided;
    MPI_Type_vector(PARTS, PART, PART * size, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    CHECK(!MPI_File_set_view(file, base + owner * PART, MPI_BYTE, strided, "native", MPI_INFO_NULL));
    MPI_Type_free(&strided);
}

static void settle(MPI_File file)
{
    CHECK(!MPI_File_sync(file));
    MPI_Barrier(WORLD);
    CHECK(!MPI_File_sync(file));
}

int main(int argc, char **argv)
{
    static unsigned char mine[PART * PARTS], got[PART * PARTS];
    MPI_File file;
    MPI_Offset length;

    MPI_Init(&argc, &argv);
    begin();
    if (argc > 2) {
        printf("opened: %d\n", !MPI_File_open(WORLD, argv[1], MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
        return end("io");
    }
    const MPI_Offset half = (MPI_Offset)sizeof mine * size;
    const int next = (rank + 1) % size;
    CHECK(!MPI_File_open(WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    for (int is_independent = 0; is_independent < 2; is_independent++) {
        const MPI_Offset base = half * is_independent;
        view(file, base, rank);
        pick(mine, base, rank);
        CHECK(!(is_independent ? MPI_File_write : MPI_File_write_all)(file, mine, sizeof mine, MPI_BYTE, MPI_STATUS_IGNORE));
        settle(file);
        view(file, base, next);
        pick(mine, base, next);
        CHECK(!(is_independent ? MPI_File_read : MPI_File_read_all)(file, got, sizeof got, MPI_BYTE, MPI_STATUS_IGNORE));
        CHECK(!memcmp(mine, got, sizeof got));
    }

    CHECK(!MPI_File_set_view(file, 2 * half, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL));
    MPI_Barrier(WORLD);
    for (int record = 0; record < RECORDS; record++)
        CHECK(!MPI_File_write_shared(file, &(char){'a' + rank}, 1, MPI_BYTE, MPI_STATUS_IGNORE));
    settle(file);
    CHECK(!MPI_File_get_size(file, &length) && length == 2 * half + RECORDS * size);
    CHECK(!MPI_File_close(&file));
    return end("io");
}
