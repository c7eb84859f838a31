/* Starts another kernel at once. Usage: kexec KERNEL INITRD CMDLINE */
#include "check.h"
#include <fcntl.h>
#include <sys/reboot.h>
#include <sys/syscall.h>

int main(int count, char **arguments) {
    CHECK(count == 4);
    int kernel = open(arguments[1], O_RDONLY), initrd = open(arguments[2], O_RDONLY);
    CHECK(syscall(SYS_kexec_file_load, kernel, initrd, strlen(arguments[3]) + 1, arguments[3], 0) == 0);
    return reboot(RB_KEXEC);
}
