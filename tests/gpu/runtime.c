/* A stand-in for libcudart. The module with which UCX watches allocations does not load without this call. */

enum { NOT_SUPPORTED = 801 };

int cudaGetSymbolSize(void)
{
    return NOT_SUPPORTED;
}
