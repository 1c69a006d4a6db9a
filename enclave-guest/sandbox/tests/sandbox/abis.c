/* Prints the error of each call that could make an Internet socket under x86's other ABIs, or through io_uring. */
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static int i386(long number, long first, long second)
{
    long result;

    __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(first), "c"(second), "d"(0) : "memory");
    return result < 0 ? -result : 0;
}

int main(void)
{
    int x32 = syscall(0x40000000 | 41, AF_INET, SOCK_STREAM, 0) < 0 ? errno : 0;
    int ring = syscall(425, 1, NULL) < 0 ? errno : 0;

    printf("%d %d %d %d %d\n", i386(359, AF_UNIX, SOCK_STREAM), i386(359, AF_INET, SOCK_STREAM), i386(102, 1, 0), x32,
           ring);
}
