/* Mappings that move, grow, fail to change or use up a limit. Each case must work the same with
 * `cryptvmm exec` as without.
 * Usage: mappings [NAME]
 */
#include "check.h"

#include "cases.h"
#include <sys/resource.h>
#include <fcntl.h>
#include <sys/shm.h>
#include <sys/uio.h>
#include <sys/syscall.h>

#define MOVE (MREMAP_MAYMOVE | MREMAP_FIXED)

static char *filled(size_t pages, char value) { return memset(map(pages), value, pages * PAGE); }

static void check_in_a_child(const char *start, size_t pages, char value) {
    pid_t child = fork();
    if (child == 0) {
        _exit(!all_are(start, pages * PAGE, value));
    }
    CHECK(outcome(child) == 0);
}

static void a_mapping_comes_back_beside_its_old_neighbour(void) {
    char *stays = filled(600, 1), *moves = stays + 300 * PAGE, *away = map(300);
    CHECK(mremap(moves, 300 * PAGE, 300 * PAGE, MOVE, away) == away);
    CHECK(mremap(away, 300 * PAGE, 300 * PAGE, MOVE, moves) == moves);
    CHECK(all_are(stays, 600 * PAGE, 1));
}

static void a_mapping_that_has_moved_and_changed_its_protection_moves_again(void) {
    char *start = mremap(filled(400, 2), 400 * PAGE, 400 * PAGE, MOVE, map(400));
    for (size_t first = 0; first < 390; first += 13) {
        CHECK(mprotect(start + first * PAGE, 9 * PAGE, PROT_READ) == 0);
        CHECK(all_are(start + first * PAGE, 9 * PAGE, 2));
        churn();
        CHECK(mprotect(start + first * PAGE, 9 * PAGE, RW) == 0);
    }
    CHECK((start = mremap(start, 400 * PAGE, 4000 * PAGE, MREMAP_MAYMOVE)) != MAP_FAILED);
    CHECK(all_are(start, 400 * PAGE, 2));
}

static void mseal_refuses_changes_and_loses_nothing(void) {
    char *writable = filled(300, 3), *fixed = filled(300, 4);
    CHECK(mprotect(fixed, 300 * PAGE, PROT_READ) == 0);
    if (syscall(MSEAL, fixed, 300 * PAGE, 0) == 0) {
        CHECK(munmap(fixed, PAGE) && errno == EPERM && mprotect(fixed, PAGE, RW) && errno == EPERM);
        CHECK(madvise(fixed, PAGE, MADV_DONTNEED) && errno == EPERM);
        CHECK(mremap(fixed, PAGE, PAGE, MOVE, map(1)) == MAP_FAILED && errno == EPERM);
        /* The pager hears of this one only by the failure. */
        CHECK(raw_call(MSEAL, (long)writable, 300 * PAGE, 0, 0, 0, 0) == 0);
        CHECK(all_are(writable, 300 * PAGE, 3) && munmap(writable, 300 * PAGE) && errno == EPERM);
        CHECK(mmap(writable, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EPERM);
    } else {
        CHECK(errno == ENOSYS);
    }
    CHECK(all_are(writable, 300 * PAGE, 3) && all_are(fixed, 300 * PAGE, 4));
    check_in_a_child(fixed, 300, 4);
}

static void a_hole_stays_the_programs_while_the_arena_grows(void) {
    char *hole = map(1 << 16), *data = map(5000);
    CHECK(munmap(hole, PAGE << 16) == 0);
    memset(data, 5, 5000 * PAGE);
    CHECK(mmap(hole, PAGE << 16, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == hole);
}

static void a_mapping_grows_down(void) {
    char *top = mmap((char *)0x300000000000, PAGE, RW, ANONYMOUS | MAP_GROWSDOWN, -1, 0);
    for (char *page = top; page > top - 300 * PAGE; page -= PAGE) {
        memset(page, 6, PAGE);
    }
    check_in_a_child(top - 299 * PAGE, 300, 6);
}

static void shared_memory_replaces_private_memory(void) {
    char *start = filled(100, 7);
    int segment = shmget(IPC_PRIVATE, 100 * PAGE, 0600);
    CHECK(shmat(segment, start, SHM_REMAP) == start && shmctl(segment, IPC_RMID, NULL) == 0);
    CHECK(all_are(start, 100 * PAGE, 0));
    memset(start, 8, 100 * PAGE);
    churn();
    check_in_a_child(start, 100, 8);
}

static void pages_that_are_lent_to_a_pipe_arrive_whole(void) {
    int ends[2];
    char *lent = filled(40, 11), *got = map(40);
    struct iovec parts[] = {{lent + 5, 3 * PAGE}, {lent, 0}, {lent + 4 * PAGE, 36 * PAGE}};
    CHECK(pipe(ends) == 0 && vmsplice(ends[1], &(struct iovec){NULL, 1}, 1, 0) < 0 && errno == EFAULT);
    /* It returns when the pipe is full. */
    ssize_t len = vmsplice(ends[1], parts, 3, 0);
    CHECK(len > 4 * (ssize_t)PAGE && len <= 16 * (ssize_t)PAGE);
    CHECK(vmsplice(ends[1], parts, 1, SPLICE_F_NONBLOCK) < 0 && errno == EAGAIN);
    for (int round = 0; round < 3; round++) {
        churn();
    }
    CHECK(vmsplice(ends[0], &(struct iovec){got, 40 * PAGE}, 1, 0) == len && all_are(got, (size_t)len, 11));
}

static void a_child_does_without_what_a_raw_call_has_unmapped(void) {
    char *start = filled(30, 9);
    churn();
    CHECK(raw_call(SYS_munmap, (long)start, 10 * PAGE, 0, 0, 0, 0) == 0);
    check_in_a_child(start + 10 * PAGE, 20, 9);
}

static void paging_goes_on_with_no_mappings_left(void) {
    char *fixed = filled(200, 10), *later = map(5000);
    CHECK(mprotect(fixed, 200 * PAGE, PROT_READ) == 0 && all_are(fixed, 200 * PAGE, 10));
    size_t pages = 1 << 22, page = 0;
    char *vast = mmap(NULL, pages * PAGE, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0);
    while (page < pages && mprotect(vast + page * PAGE, PAGE, PROT_READ) == 0) {
        page += 2;
    }
    CHECK(page < pages && errno == ENOMEM);
    memset(later, 11, 5000 * PAGE);
    CHECK(all_are(fixed, 200 * PAGE, 10) && all_are(later + 10 * PAGE, 200 * PAGE, 11));
}

/* Nearly all of the limit can be used, and then malloc fails. */
static void use_up(int resource) {
    size_t limit = 100 << 20, got = 0;
    struct rlimit given;
    CHECK(setrlimit(resource, &(struct rlimit){limit, limit}) == 0);
    CHECK(getrlimit(resource, &given) == 0 && given.rlim_cur == limit);
    for (char *block; (block = malloc(1 << 20)); got += 1 << 20) {
        memset(block, 12, 1 << 20);
        __asm__ volatile("" ::"r"(block) : "memory");
    }
    CHECK(got > limit * 9 / 10 && got < limit * 3 / 2);
}

static void the_limit_on_address_space_is_the_programs_own(void) { use_up(RLIMIT_AS); }

static void the_limit_on_data_is_the_programs_own(void) { use_up(RLIMIT_DATA); }

RUN_CASES(CASE(a_mapping_comes_back_beside_its_old_neighbour),
          CASE(a_mapping_that_has_moved_and_changed_its_protection_moves_again),
          CASE(mseal_refuses_changes_and_loses_nothing),
          CASE(a_hole_stays_the_programs_while_the_arena_grows),
          CASE(a_mapping_grows_down),
          CASE(shared_memory_replaces_private_memory), CASE(pages_that_are_lent_to_a_pipe_arrive_whole),
         
          CASE(a_child_does_without_what_a_raw_call_has_unmapped),
          CASE(paging_goes_on_with_no_mappings_left),
          CASE(the_limit_on_address_space_is_the_programs_own),
          CASE(the_limit_on_data_is_the_programs_own))
