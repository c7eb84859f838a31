/* Says "ready" while a child runs in its memory. The child goes on at a byte, and says "done".
 * Usage: spawner vfork      the byte comes from stdin
 *        spawner spawn      the child of posix_spawn waits to open the FIFO "fifo"
 *        spawner pins       no such child: a worker has 50 pinned pages, until this process is killed
 */
#include "check.h"
#include <fcntl.h>
#include <linux/io_uring.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static char *const DONE[] = {"/bin/echo", "done", NULL};

static void say(const char *line) { CHECK(write(STDOUT_FILENO, line, strlen(line)) > 0); }

static void wait_for_a_byte(void) { CHECK(read(STDIN_FILENO, &(char){0}, 1) >= 0); }

static void pins(void) {
    long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    if (fork() == 0) {
        struct iovec buffer = {memset(map(50), 'p', 50 * PAGE), 50 * PAGE};
        CHECK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1) == 0);
        CHECK(close((int)ring) == 0);
        say("ready\n");
        wait_for_a_byte();
        CHECK(all_are(buffer.iov_base, buffer.iov_len, 'p'));
        say("done\n");
    }
    wait(NULL);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    pid_t child;
    if (strcmp(arguments[1], "pins") == 0) {
        pins();
        return 0;
    } else if (strcmp(arguments[1], "spawn") == 0) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_addopen(&actions, 0, "fifo", O_RDONLY, 0);
        say("ready\n");
        CHECK(posix_spawn(&child, DONE[0], &actions, NULL, DONE, environ) == 0);
    } else if ((child = vfork()) == 0) {
        say("ready\n");
        wait_for_a_byte();
        execv(DONE[0], DONE);
        _exit(1);
    }
    return outcome(child);
}
