/* Makes seeded, random calls that change its memory, and prints each one's error and what the memory
 * then holds. It has no model: two runs are compared. The most pages that the kernel has seen
 * resident go to stderr.
 * Usage: transcript SEED STEPS
 */
#include "check.h"
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>

/* The field has real holes, so it lies where the kernel puts nothing. Only a second thread uses the
 * borders, and only the end of the field is ever sealed. */
enum { PAGES = 1200, SEALABLE = 100, BORDER = 48, BLOCKS = 6 };
#define FIELD ((char *)0x200000000000)
#define AT(page) (FIELD + (long)(page) * (long)PAGE)

/* Neighbours with one label are sure to lie in one of the kernel's mappings. Whether others do
 * depends on when they were first touched, and so may an error of mremap. */
static unsigned labels[PAGES], last_label;
static int file, moves_several;
static size_t most_resident;
static atomic_int is_watching;

static size_t below(size_t bound) { return (size_t)random() % bound; }

static void relabel(size_t first, size_t count, int is_one) {
    for (size_t page = first, before = 0; page < first + count; page++) {
        last_label += page == first || (!is_one && labels[page] != before);
        before = labels[page];
        labels[page] = last_label;
    }
}

static void say(const char *call, size_t first, size_t count, long has_failed) {
    printf("%s %zu+%zu: %d\n", call, first, count, has_failed ? errno : 0);
}

static void show(size_t first, size_t count) {
    uint64_t hash = 0;
    for (char *page = AT(first); page < AT(first + count); page += PAGE) {
        /* The kernel reads the mask before it refuses the operation. */
        int is_readable = syscall(SYS_rt_sigprocmask, -1, page, NULL, 8) && errno == EINVAL;
        int is_mapped = is_readable || msync(page, PAGE, MS_ASYNC) == 0;
        hash = hash * 1000003 + (is_readable ? *(uint64_t *)page + (uint8_t)page[PAGE - 1] + 2 : (uint64_t)is_mapped);
    }
    printf("holds %zu+%zu: %lx\n", first, count, hash);
}

static void fill(size_t first, size_t count) {
    size_t written = 0;
    for (char *page = AT(first); page < AT(first + count); page += PAGE) {
        long value = random();
        if (pread(file, page + PAGE - 1, 1, value % 256) == 1) {
            *(long *)page = value;
            written++;
        }
    }
    printf("wrote %zu\n", written);
}

/* Those of the field's anonymous pages, and of all others that are paged. */
static void count_resident(void) {
    char line[512];
    unsigned long start = 0, inode = 0, next_start, next_inode;
    size_t kib = 0, total = 0;
    FILE *smaps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, smaps)) {
        if (sscanf(line, "%lx-%*x %*s %*x %*s %lu", &next_start, &next_inode) == 2) {
            start = next_start;
            inode = next_inode;
        } else if (!strncmp(line, "Rss:", 4)) {
            kib = (size_t)atol(line + 4);
        } else if (!strncmp(line, "VmFlags:", 8)) {
            int is_in_field = (char *)start >= AT(-BORDER) && (char *)start < AT(PAGES + BORDER);
            total += (is_in_field && inode == 0) || strstr(line, " um") ? kib / 4 : 0;
        }
    }
    fclose(smaps);
    most_resident = total > most_resident ? total : most_resident;
}

static void move(size_t first, size_t count) {
    size_t old = 1, new = below(2) ? count : 1 + below(120);
    while (old < count && labels[first + old] == labels[first]) {
        old++;
    }
    new = new == count ? old : new;
    /* Often right beside where it was, or against a border. */
    size_t choices[] = {first + old, first - new, 0, PAGES - new, below(PAGES - new), below(PAGES - new)};
    size_t to = choices[below(6)];
    to = to > PAGES - new ? 0 : to;
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    char *result;
    /* Kernels differ in which they find first: an overlap, or a fault of the source. */
    size_t longer = old > new ? old : new;
    int overlaps = first < to + longer && to < first + old;
    switch (overlaps && (first > to ? first : to) + longer > PAGES - SEALABLE ? below(2) : below(5)) {
    case 0:
        new = first + new > PAGES ? PAGES - first : new;
        say("resize", first, new, mremap(AT(first), old * PAGE, new * PAGE, 0) == MAP_FAILED);
        relabel(first, old > new ? old : new, 0);
        return;
    case 1:
        /* It cannot grow in place beyond the border. */
        result = mremap(AT(first), old * PAGE, (old + PAGES + BORDER) * PAGE, MREMAP_MAYMOVE);
        say("grow", first, old, result == MAP_FAILED);
        if (result != MAP_FAILED) {
            int has_failed = mremap(result, (old + PAGES + BORDER) * PAGE, new * PAGE, flags, AT(to)) == MAP_FAILED;
            say("come back", to, new, has_failed);
            CHECK(!has_failed || munmap(result, (old + PAGES + BORDER) * PAGE) == 0);
        }
        break;
    case 2:
        if (to + old <= PAGES) {
            new = old;
            flags |= MREMAP_DONTUNMAP;
        }
        /* fall through */
    default:
        say("move", to, new, mremap(AT(first), old * PAGE, new * PAGE, flags, AT(to)) == MAP_FAILED);
    }
    relabel(first, old, 0);
    /* If it has failed, the old mappings are still there. */
    relabel(to, new, 0);
    show(to, new);
}

/* From Linux 6.17. */
static void move_several(size_t count) {
    size_t first = below(PAGES - SEALABLE - count), to = below(PAGES - SEALABLE - count);
    char *result = mremap(AT(first), count * PAGE, count * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, AT(to));
    say("move several", to, count, result == MAP_FAILED);
    relabel(first, count, 0);
    for (size_t page = to; page < to + count; page++) {
        relabel(page, 1, 1);
    }
    show(to, count);
}

static void use_the_heap(void) {
    static struct { unsigned char *start; size_t length; } blocks[BLOCKS];
    size_t nth = below(BLOCKS), length = below(4) ? 2 * blocks[nth].length + 40000 : 1 + below(1 << 19), sum = 0;
    if (length > 3 << 20) {
        free(blocks[nth].start);
        blocks[nth].start = NULL;
        blocks[nth].length = 0;
        length = 200000;
    }
    CHECK((blocks[nth].start = realloc(blocks[nth].start, length)));
    if (length > blocks[nth].length) {
        memset(blocks[nth].start + blocks[nth].length, (int)below(255) + 1, length - blocks[nth].length);
    }
    blocks[nth].length = length;
    nth = below(BLOCKS);
    for (size_t at = 0; at < blocks[nth].length; at += PAGE) {
        sum = sum * 31 + blocks[nth].start[at];
    }
    printf("heap: %zx\n", sum);
}

static void use_the_break(size_t count) {
    size_t cut = below(count), zeros = 0;
    CHECK(sbrk(-(intptr_t)sbrk(0) & (intptr_t)(PAGE - 1)) != (void *)-1);
    char *start = memset(sbrk((intptr_t)(count * PAGE)), 1, count * PAGE);
    CHECK(brk(start + cut * PAGE) == 0 && brk(start + count * PAGE) == 0);
    for (size_t page = 0; page < count; page++) {
        zeros += start[page * PAGE] == 0;
    }
    printf("break: %zu\n", zeros);
    say("break too far", 0, 0, brk((char *)(1UL << 47)));
    CHECK(brk(start) == 0);
}

static void step(void) {
    static const int protections[] = {PROT_NONE, PROT_READ, RW, RW, RW, PROT_READ | PROT_EXEC, RW | PROT_EXEC};
    static const int advice[] = {MADV_DONTNEED, MADV_DONTNEED, MADV_DONTFORK, MADV_DOFORK, MADV_WIPEONFORK,
                                 MADV_KEEPONFORK, MADV_POPULATE_WRITE, MADV_REMOVE, 9999};
    size_t count = 1 + below(below(3) ? 30 : 200), first = below(PAGES - count), choice = below(24);
    int protection = protections[below(7)];
    if (choice < 4) {
        int is_file = below(6) == 0, flags = is_file ? MAP_PRIVATE : ANONYMOUS;
        flags |= below(6) ? MAP_FIXED : MAP_FIXED_NOREPLACE;
        int has_failed = mmap(AT(first), count * PAGE, RW, flags, is_file ? file : -1, 0) == MAP_FAILED;
        say("mmap", first, count, has_failed);
        relabel(first, count, !has_failed);
        fill(first, below(count));
    } else if (choice < 5) {
        say("munmap", first, count, munmap(AT(first), count * PAGE));
    } else if (choice < 11) {
        move(first, count);
    } else if (choice < 12 && moves_several) {
        move_several(count);
    } else if (choice < 15) {
        say("mprotect", first, count, mprotect(AT(first), count * PAGE, protection));
    } else if (choice < 17) {
        say("madvise", first, count, madvise(AT(first), count * PAGE, advice[below(9)]));
    } else if (choice < 18 && below(6) == 0) {
        count = 1 + below(6);
        first = PAGES - SEALABLE + below(SEALABLE - count);
        say("mprotect", first, count, mprotect(AT(first), count * PAGE, below(2) ? RW : PROT_READ));
        say("mseal", first, count, syscall(MSEAL, AT(first), count * PAGE, 0));
    } else if (choice < 19) {
        use_the_heap();
    } else if (choice < 20) {
        use_the_break(count);
    } else {
        fill(first, count);
    }
    if (choice >= 4 && choice < 18) {
        relabel(first, count, 0);
    }
    show(first, count);
}

static void *watch_the_borders(void *argument) {
    do {
        for (int page = 0; page < BORDER; page++) {
            CHECK(*(volatile char *)AT(-1 - page) == 1 && *(volatile char *)AT(PAGES + page) == 2);
        }
        sched_yield();
    } while (is_watching);
    return argument;
}

static void run(int steps, int generations) {
    for (int round = 1; round <= steps / 50; round++) {
        pthread_t thread;
        int has_thread = is_watching = round % 3 == 0;
        CHECK(!has_thread || pthread_create(&thread, NULL, watch_the_borders, NULL) == 0);
        for (int done = 0; done < 50; done++) {
            step();
        }
        is_watching = 0;
        CHECK(!has_thread || pthread_join(thread, NULL) == 0);
        show(0, PAGES);
        watch_the_borders(NULL);
        count_resident();
        if (generations > 0 && round % 4 == 0) {
            fflush(stdout);
            pid_t child = fork();
            if (child == 0) {
                srandom((unsigned)random());
                run(200 / (3 - generations) / (3 - generations), generations - 1);
                exit(0);
            }
            CHECK(outcome(child) == 0);
        }
    }
    fprintf(stderr, "%zu\n", most_resident);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    srandom((unsigned)atoi(arguments[1]));
    file = fileno(tmpfile());
    for (int byte = 0; byte < 256; byte++) {
        CHECK(write(file, &byte, 1) == 1);
    }
    CHECK(ftruncate(file, 150 * PAGE) == 0);
    char *pair = map(4);
    CHECK(mprotect(pair, PAGE, PROT_READ) == 0);
    moves_several = mremap(pair, 2 * PAGE, 2 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pair + 2 * PAGE) != MAP_FAILED;
    printf("moves several: %d\n", moves_several);

    size_t all = (PAGES + 2 * BORDER) * PAGE;
    CHECK(mmap(AT(-BORDER), all, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == AT(-BORDER));
    memset(AT(-BORDER), 1, BORDER * PAGE);
    memset(AT(PAGES), 2, BORDER * PAGE);
    fill(0, PAGES);
    run(atoi(arguments[2]), 2);
    return 0;
}
