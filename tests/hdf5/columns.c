/* Parallel HDF5: each rank writes its columns of two datasets, one collectively and one independently. The number in
 * row R and column C is 1000 R + C. */
#include "../mpi/common.h"

#include <hdf5.h>

enum { ROWS = 300, COLUMNS = 50 };

int main(int argc, char **argv)
{
    static int numbers[ROWS][COLUMNS];

    MPI_Init(&argc, &argv);
    begin();
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            numbers[row][column] = 1000 * row + rank * COLUMNS + column;

    hid_t access = H5Pcreate(H5P_FILE_ACCESS), transfer = H5Pcreate(H5P_DATASET_XFER);
    CHECK(H5Pset_fapl_mpio(access, WORLD, MPI_INFO_NULL) >= 0);
    hid_t file = H5Fcreate(argv[1], H5F_ACC_TRUNC, H5P_DEFAULT, access);
    hsize_t whole[] = {ROWS, COLUMNS * size}, part[] = {ROWS, COLUMNS}, start[] = {0, COLUMNS * rank};
    hid_t on_disk = H5Screate_simple(2, whole, NULL), in_memory = H5Screate_simple(2, part, NULL);
    CHECK(file >= 0 && H5Sselect_hyperslab(on_disk, H5S_SELECT_SET, start, NULL, part, NULL) >= 0);
    for (int is_collective = 0; is_collective < 2; is_collective++) {
        const char *name = is_collective ? "collective" : "independent";
        hid_t set = H5Dcreate(file, name, H5T_NATIVE_INT, on_disk, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
        H5Pset_dxpl_mpio(transfer, is_collective ? H5FD_MPIO_COLLECTIVE : H5FD_MPIO_INDEPENDENT);
        CHECK(H5Dwrite(set, H5T_NATIVE_INT, in_memory, on_disk, transfer, numbers) >= 0 && H5Dclose(set) >= 0);
    }
    CHECK(H5Fclose(file) >= 0 && H5Pclose(access) >= 0);
    return end("hdf5");
}
