/* For Kitten VMs: what would need a shared library fails as its manual page says, and MPI works all the same. */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <netdb.h>
#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    struct addrinfo *addresses;
    struct passwd entry, *user = &entry;
    char buffer[1024];

    MPI_Init(&argc, &argv);
    assert(getaddrinfo("localhost", NULL, NULL, &addresses) == EAI_NONAME);
    assert(gethostbyname("localhost") == NULL && h_errno == HOST_NOT_FOUND);
    assert(getpwuid_r(getuid(), &entry, buffer, sizeof(buffer), &user) == 0 && user == NULL);
    assert(dlopen("libm.so.6", RTLD_NOW) == NULL);
    puts(dlerror());
    assert(dlerror() == NULL);
    return MPI_Finalize();
}
