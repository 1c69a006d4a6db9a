// Mbed TLS's SHA-256, from edk2's tree. edk2's own wrapper would compile the whole library for this one function.

#include "boot.h"

#include <string.h>

// It has no configuration but this one algorithm, and no C library.
#define MBEDTLS_CONFIG_FILE <stddef.h>
#define MBEDTLS_SHA224_C
#define MBEDTLS_SHA256_C
#define memcpy CopyMem
#define memset(start, value, size) SetMem(start, size, value)
#include <library/sha256.c>

void mbedtls_platform_zeroize(void *start, size_t size)
{
    ZeroMem(start, size);
}

void sha256(const void *data, UINTN size, UINT8 hash[HASH_SIZE])
{
    require(mbedtls_sha256(data, size, hash, FALSE) == 0, "SHA-256 failed");
}
