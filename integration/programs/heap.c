/* The contract of cryptvmm.h. With "control", it uses libc's heap, and counts the same pages. */
#include "check.h"
#include <cryptvmm.h>
#include <signal.h>

enum { PAGES = 2000 };

static size_t frames(char *start) {
    static unsigned char present[PAGES];
    size_t count = 0;
    CHECK(mincore(start - (uintptr_t)start % PAGE, PAGES * PAGE, present) == 0);
    for (size_t page = 0; page < PAGES; page++) {
        count += present[page] & 1;
    }
    return count;
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "control") == 0) {
        printf("%zu\n", frames(memset(malloc(PAGES * PAGE), 1, PAGES * PAGE)));
        return 0;
    }
    CHECK(cryptvmm_seal() == 0);
    CHECK(cryptvmm_init(32 << 20, 5) == -1 && strstr(cryptvmm_error(), "at least 128"));
    CHECK(cryptvmm_init(32 << 20, 128) == 0 && cryptvmm_init(1, 128) == -1 && errno == EBUSY);
    char *block = cryptvmm_calloc(PAGES, PAGE);
    CHECK(block && all_are(block, PAGES * PAGE, 0));
    printf("%zu\n", frames(memset(block, 1, PAGES * PAGE)));
    fflush(stdout);
    CHECK(cryptvmm_seal() == 0 && frames(block) == 0);

    CHECK(!cryptvmm_calloc(SIZE_MAX / 2, 4) && errno == ENOMEM);
    CHECK(!cryptvmm_realloc(block, 1 << 30) && strstr(cryptvmm_error(), "no room"));
    CHECK((block = cryptvmm_realloc(block, (PAGES + 9) * PAGE)));
    CHECK(all_are(block, PAGES * PAGE, 1) && all_are(block + PAGES * PAGE, 9 * PAGE, 0));

    pid_t child = fork();
    if (child == 0) {
        char *own = cryptvmm_realloc(NULL, 10);
        CHECK(own && all_are(memset(own, 2, 10), 10, 2));
        exit(0);
    }
    CHECK(outcome(child) == 0);
    cryptvmm_free(block);
    cryptvmm_free(NULL);
    CHECK(all_are(block, PAGES * PAGE, 0));
    if ((child = fork()) == 0) {
        cryptvmm_free(&child);
        _exit(0);
    }
    CHECK(outcome(child) == -SIGABRT);
    return 0;
}
