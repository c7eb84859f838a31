/* Fills an array of 512 MB and copies it, and prints the seconds that the copy alone took. */
#include "check.h"
#include <time.h>

#define BYTES (512UL << 20)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(void) {
    long *from = malloc(BYTES);
    volatile long *to = malloc(BYTES);
    CHECK(from && to);
    for (size_t nth = 0; nth < BYTES / sizeof(long); nth++) {
        from[nth] = (long)nth;
    }
    double start = now();
    for (size_t nth = 0; nth < BYTES / sizeof(long); nth++) {
        to[nth] = from[nth];
    }
    printf("%f\n", now() - start);
    CHECK(to[12345] == 12345);
    return 0;
}
