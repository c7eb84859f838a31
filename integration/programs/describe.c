/* Prints all that can be known of each file below its arguments, one line for each. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

static void print_escaped(const char *bytes, ssize_t len)
{
    for (ssize_t at = 0; at < len; at++)
        printf(bytes[at] > ' ' ? "%c" : "\\x%02x", (unsigned char)bytes[at]);
}

static void print_content(const char *path)
{
    unsigned char block[4096];
    unsigned long hash = 0;
    ssize_t len = -1;
    int file = open(path, O_RDONLY);

    while (file >= 0 && (len = read(file, block, sizeof block)) > 0)
        for (ssize_t at = 0; at < len; at++)
            hash = hash * 31 + block[at];
    if (len < 0)
        printf(" unreadable=%d", errno);
    else
        printf(" hash=%lx", hash);
    close(file);
}

/* File systems list them in different orders, so each has a line of its own. */
static void print_attributes(const char *path)
{
    char names[4096], value[4096];
    ssize_t len = llistxattr(path, names, sizeof names);

    for (char *name = names; name < names + len; name += strlen(name) + 1) {
        print_escaped(path, (ssize_t)strlen(path));
        printf(" %s=", name);
        print_escaped(value, lgetxattr(path, name, value, sizeof value));
        putchar('\n');
    }
}

static int describe(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    char target[4096];

    (void)kind, (void)place;
    print_escaped(path, (ssize_t)strlen(path));
    printf(" mode=%o owner=%u:%u modified=%ld", about->st_mode, about->st_uid, about->st_gid,
           about->st_mtime);
    if (!S_ISDIR(about->st_mode))
        printf(" size=%ld links=%lu device=%u:%u ", about->st_size, about->st_nlink,
               major(about->st_rdev), minor(about->st_rdev));
    if (S_ISLNK(about->st_mode))
        print_escaped(target, readlink(path, target, sizeof target));
    if (S_ISREG(about->st_mode))
        print_content(path);
    putchar('\n');
    print_attributes(path);
    return 0;
}

int main(int count, char **arguments)
{
    for (int at = 1; at < count; at++)
        if (nftw(arguments[at], describe, 16, FTW_PHYS) != 0)
            return 1;
    return 0;
}
