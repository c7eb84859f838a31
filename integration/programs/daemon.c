/* Closes every descriptor, gives up something that a new pager needs, and starts a child. Its exit
 * status is the child's.
 * Usage: daemon descriptors|filter|exec
 */
#include "check.h"

#include "confine.h"

int main(int count, char **arguments) {
    static const int forbidden[] = {SYS_userfaultfd, SYS_openat, SYS_open, SYS_faccessat, SYS_access, -1};
    CHECK(count == 2 && close_range(0, ~0U, 0) == 0);
    if (strcmp(arguments[1], "descriptors") == 0) {
        limit(RLIMIT_NOFILE, 0, 0);
    } else if (strcmp(arguments[1], "filter") == 0) {
        filter(forbidden, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW, 0);
    } else {
        execl("/sbin/ldconfig", "ldconfig", "--version", NULL);
        return 1;
    }
    return try_a_child();
}
