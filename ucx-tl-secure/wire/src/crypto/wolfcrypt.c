/* The size of wolfCrypt's context depends on how the library was built. The room is CONTEXT in wolfcrypt.rs. */
#include <wolfssl/options.h>
#include <wolfssl/wolfcrypt/aes.h>

_Static_assert(sizeof(Aes) <= 1920 && _Alignof(Aes) <= 64, "build wolfSSL with --enable-aesgcm=4bit");
