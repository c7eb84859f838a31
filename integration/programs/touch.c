/* Touches pages, and prints the seconds that it took.
 * Usage: touch random N   N pages of 64 MiB, at random
 *        touch streams N  N threads, each of which writes and reads its own MiB five times
 *        touch loop N     N pages, scattered, until SIGUSR1 makes it rest. It prints a dot for each pass
 */
#include "check.h"
#include <pthread.h>
#include <signal.h>
#include <time.h>

enum { PAGES = 16384, WORDS = (1 << 20) / sizeof(long) };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double at_random(long count) {
    volatile char *pages = malloc(PAGES * 4096L);
    for (long page = 0; page < PAGES; page++) {
        pages[page * 4096] = 1;
    }
    double start = now();
    while (count-- > 0) {
        CHECK(pages[random() % PAGES * 4096] == 1);
    }
    return now() - start;
}

static void *stream(void *own) {
    volatile long *words = malloc(WORDS * sizeof *words);
    for (long pass = 0; pass < 5; pass++) {
        for (long nth = 0; nth < WORDS; nth++) {
            words[nth] = nth + pass + (long)own;
        }
        for (long nth = 0; nth < WORDS; nth++) {
            CHECK(words[nth] == nth + pass + (long)own);
        }
    }
    return NULL;
}

static double streams(long count) {
    pthread_t *all = calloc((size_t)count, sizeof *all);
    double start = now();
    for (long nth = 0; nth < count; nth++) {
        CHECK(pthread_create(&all[nth], NULL, stream, (void *)nth) == 0);
    }
    for (long nth = 0; nth < count; nth++) {
        CHECK(pthread_join(all[nth], NULL) == 0);
    }
    return now() - start;
}

static void rest(int signal) {
    (void)signal;
    for (;;) {
        pause();
    }
}

static void loop(long count) {
    signal(SIGUSR1, rest);
    volatile char *pages = malloc(PAGES * 4096L);
    for (;;) {
        for (long step = 0; step < count; step++) {
            pages[step * 7919 % PAGES * 4096] = 1;
        }
        CHECK(write(1, ".", 1) == 1);
        usleep(1000);
    }
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    if (strcmp(arguments[1], "loop") == 0) {
        loop(atol(arguments[2]));
    }
    printf("%f\n", (strcmp(arguments[1], "random") == 0 ? at_random : streams)(atol(arguments[2])));
    return 0;
}
