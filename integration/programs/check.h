/* What the test programs share. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096UL
#define RW (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            _exit(99);                                                                    \
        }                                                                                 \
    } while (0)

static inline char *map(size_t pages) {
    char *start = mmap(NULL, pages * PAGE, RW, ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static inline int all_are(const volatile char *bytes, size_t length, char value) {
    while (length > 0 && bytes[length - 1] == value) {
        length--;
    }
    return length == 0;
}

/* The exit status, or minus the signal. */
static inline int outcome(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

/* Touches enough other pages, often enough, to push everything out of a Clear of 128. */
static inline void churn(void) {
    volatile char *other = map(512);
    for (size_t step = 0; step < 3 * 512; step++) {
        other[step % 3 ? step * 37 % 110 * PAGE : step / 3 * PAGE]++;
    }
    CHECK(munmap((char *)other, 512 * PAGE) == 0);
}

/* A system call that libc never sees. Returns the result, or the negated error. */
static inline long raw_call(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

#define MSEAL 462

/* A value of /proc/self/status, in KiB. */
static inline long own_status(const char *key) {
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) {
        value = strncmp(line, key, strlen(key)) ? value : atol(line + strlen(key));
    }
    CHECK(fclose(status) == 0 && value >= 0);
    return value;
}
