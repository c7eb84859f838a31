/* Fills 600 pages of each of ten kinds of memory with a pattern that is in no file, and then obeys
 * letters from stdin, answering each with "ready": v verifies, f forks, e executes, q quits.
 * Usage: pattern LETTER    The pattern is 16 bytes, rising from the letter in steps of 7.
 */
#include "check.h"
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#define BYTES (600 * PAGE)

static char data[BYTES] = {1}, zeros[BYTES], letter, *all[11];
static size_t lengths[11], kinds;

static void fill(char *start, size_t length) {
    CHECK(start);
    all[kinds] = start;
    lengths[kinds++] = length;
    for (size_t at = 0; at < length; at++) {
        ((volatile char *)start)[at] = (char)(letter + at % 16 * 7);
    }
}

static void verify(void) {
    for (size_t kind = 0; kind < kinds; kind++) {
        for (size_t at = 0; at < lengths[kind]; at += 1001) {
            CHECK(all[kind][at] == (char)(letter + at % 16 * 7));
        }
    }
}

static void *on_a_thread(void *barrier) {
    char on_stack[BYTES];
    fill(on_stack, BYTES);
    fill(malloc(BYTES), BYTES);
    pthread_barrier_wait(barrier);
    pause();
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    letter = arguments[1][0];
    char on_stack[BYTES];
    void *plugin = dlopen("./plugin", RTLD_NOW);
    CHECK(plugin);
    fill(data, BYTES);
    fill(zeros, BYTES);
    fill(on_stack, BYTES);
    fill(sbrk(BYTES), BYTES);
    fill(map(600), BYTES);
    fill(map(600), BYTES);
    CHECK(mprotect(all[kinds - 1], BYTES, PROT_READ) == 0);
    fill(mmap(NULL, BYTES, RW | PROT_EXEC, ANONYMOUS, -1, 0), BYTES);
    fill(dlsym(plugin, "plugin_data"), BYTES / 2);
    fill(dlsym(plugin, "plugin_zeros"), BYTES / 2);
    pthread_t thread;
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, 2);
    CHECK(pthread_create(&thread, NULL, on_a_thread, &barrier) == 0);
    pthread_barrier_wait(&barrier);

    for (char order = 'v'; order != 'q';) {
        if (order == 'f' && fork() != 0) {
            /* The child takes the orders. */
            wait(NULL);
            return 0;
        } else if (order == 'e') {
            execlp("sh", "sh", "-c", "echo ready; read -r line", NULL);
        }
        verify();
        puts("ready");
        fflush(stdout);
        CHECK(read(STDIN_FILENO, &order, 1) == 1);
    }
    return 0;
}
