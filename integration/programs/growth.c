/* Does a job N times, and prints the KiB that are then resident, the KiB that are mapped, and the
 * number of its mappings.
 * Usage: growth threads|libraries|children|generations|mappings|places N
 * The libraries are ./0.so, ./1.so and so on.
 */
#include "check.h"
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>

static pthread_barrier_t barrier;

static void *meet(void *argument) {
    pthread_barrier_wait(&barrier);
    return argument;
}

static void threads(long count) {
    pthread_t *all = calloc((size_t)count, sizeof *all);
    pthread_barrier_init(&barrier, NULL, (unsigned)count);
    for (long nth = 0; nth < count; nth++) {
        CHECK(pthread_create(&all[nth], NULL, meet, NULL) == 0);
    }
    for (long nth = 0; nth < count; nth++) {
        CHECK(pthread_join(all[nth], NULL) == 0);
    }
}

static void libraries(long count) {
    char name[32];
    for (long nth = 0; nth < count; nth++) {
        snprintf(name, sizeof name, "./%ld.so", nth);
        CHECK(dlopen(name, RTLD_NOW));
    }
}

/* With an environment that does not fit on the stack of a child of vfork. */
static void children(long count) {
    static char *arguments[] = {"true", NULL}, *variables[3000];
    for (int nth = 0; nth < 2999; nth++) {
        variables[nth] = "A=1";
    }
    for (pid_t child; count > 0; count--) {
        CHECK(posix_spawn(&child, "/bin/true", NULL, NULL, arguments, variables) == 0 && outcome(child) == 0);
    }
}

/* Each adds a page, and leaves the rest to its child. The last checks them all. */
static void generations(long count) {
    char *pages = map((size_t)count);
    for (long nth = 0; nth < count; nth++) {
        memset(pages + (size_t)nth * PAGE, 1, PAGE);
        if (fork() != 0) {
            _exit(0);
        }
    }
    CHECK(all_are(pages, (size_t)count * PAGE, 1));
}

static void mappings(long count) {
    while (count-- > 0) {
        char *pair = map(2);
        *pair = 1;
        CHECK(mprotect(pair + PAGE, PAGE, PROT_NONE) == 0);
    }
}

/* One page at a time, each far from the last. */
static void places(long count) {
    for (char *place = (char *)0x200000000000; count-- > 0; place += 1 << 25) {
        CHECK(mmap(place, PAGE, RW, ANONYMOUS, -1, 0) == place);
        *(volatile char *)place = 1;
        CHECK(munmap(place, PAGE) == 0);
    }
}

int main(int count, char **arguments) {
    static const char *const names[] = {"threads", "libraries", "children", "generations", "mappings", "places"};
    static void (*const jobs[])(long) = {threads, libraries, children, generations, mappings, places};
    size_t nth = 0;
    long lines = 0;
    while (count == 3 && nth < 6 && strcmp(names[nth], arguments[1]) != 0) {
        nth++;
    }
    CHECK(count == 3 && nth < 6);
    jobs[nth](atol(arguments[2]));
    long resident = own_status("VmRSS:"), size = own_status("VmSize:");
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int byte; (byte = getc(maps)) != EOF;) {
        lines += byte == '\n';
    }
    printf("%ld %ld %ld\n", resident, size, lines);
    return 0;
}
