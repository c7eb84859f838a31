/* Makes seeded, random changes to its mappings, and checks every page against a model.
 * Usage: model SEED STEPS
 */
#include "check.h"
#include <fcntl.h>

enum { PAGES = 1500, FILE_BYTE = 0x77 };

static struct {
    int is_mapped, is_file, protection;
    char value;
} model[PAGES];
static char *base;
static int file;

static size_t below(size_t bound) { return (size_t)random() % bound; }

static void verify(size_t first, size_t count) {
    for (size_t page = first; page < first + count; page++) {
        if (model[page].is_mapped && (model[page].protection & PROT_READ)) {
            CHECK(all_are(base + page * PAGE + 4000, 96, model[page].value));
        }
    }
}

/* What is not mapped stays reserved, so that nothing else lands there. */
static void replace(size_t first, size_t count, int is_mapped, int is_file) {
    int protection = is_mapped ? RW : PROT_NONE;
    int flags = MAP_FIXED | (is_file ? MAP_PRIVATE : ANONYMOUS | (below(4) ? 0 : MAP_POPULATE));
    char *start = base + first * PAGE;
    CHECK(mmap(start, count * PAGE, protection, flags, is_file ? file : -1, 0) == start);
    for (size_t page = first; page < first + count; page++) {
        model[page] = (typeof(model[0])){is_mapped, is_file, protection, is_file ? FILE_BYTE : 0};
    }
}

/* Moves a fresh mapping, with its contents, while it shrinks or grows. */
static void remap(size_t first, size_t count) {
    size_t old = 1 + below(200), kept = old < count ? old : count;
    char *source = map(old), value = (char)(1 + below(100));
    memset(source, value, old * PAGE);
    source = mremap(source, old * PAGE, (old + 300) * PAGE, MREMAP_MAYMOVE);
    CHECK(source != MAP_FAILED && all_are(source + old * PAGE, PAGE, 0));
    CHECK(mremap(source, (old + 300) * PAGE, old * PAGE, 0) == source);
    char *target = base + first * PAGE;
    CHECK(mremap(source, old * PAGE, count * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    for (size_t page = 0; page < count; page++) {
        model[first + page] = (typeof(model[0])){1, 0, RW, page < kept ? value : 0};
    }
}

static void step(void) {
    static const int protections[] = {PROT_NONE, PROT_READ, RW, RW, PROT_READ | PROT_EXEC, RW | PROT_EXEC};
    size_t count = 1 + below(below(3) ? 20 : 200), first = below(PAGES - count);
    int protection = protections[below(6)];
    switch (below(12)) {
    case 0:
        replace(first, count, 1, below(4) == 0);
        break;
    case 1:
        CHECK(munmap(base + first * PAGE, count * PAGE) == 0);
        replace(first, count, 0, 0);
        break;
    case 2:
        remap(first, count);
        break;
    case 3:
    case 4:
        CHECK(mprotect(base + first * PAGE, count * PAGE, protection) == 0);
        for (size_t page = first; page < first + count; page++) {
            model[page].is_mapped = 1;
            model[page].protection = protection;
        }
        break;
    case 5:
        CHECK(madvise(base + first * PAGE, count * PAGE, MADV_DONTNEED) == 0);
        for (size_t page = first; page < first + count; page++) {
            model[page].value = model[page].is_file ? FILE_BYTE : 0;
        }
        break;
    case 6:
    case 7:
    case 8:
        for (size_t page = first; page < first + count; page++) {
            if (model[page].is_mapped && (model[page].protection & PROT_WRITE)) {
                memset(base + page * PAGE, model[page].value = (char)below(100), PAGE);
            }
        }
        break;
    default:
        verify(first, count);
    }
}

static void run(int steps, int generations) {
    for (int done = 1; done <= steps; done++) {
        step();
        if (generations > 0 && done % (steps / 3) == 0) {
            pid_t child = fork();
            if (child == 0) {
                srandom((unsigned)random());
                run(steps / 8, generations - 1);
                _exit(0);
            }
            /* Both change the same pages at the same time. */
            run(steps / 8, 0);
            CHECK(outcome(child) == 0);
        }
    }
    verify(0, PAGES);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    srandom((unsigned)atoi(arguments[1]));
    char *contents = memset(map(200), FILE_BYTE, 200 * PAGE);
    file = fileno(tmpfile());
    CHECK(write(file, contents, 200 * PAGE) == 200 * PAGE);
    base = map(PAGES);
    replace(0, PAGES, 1, 0);
    run(atoi(arguments[2]), 2);
    puts("the model holds");
    return 0;
}
