// Preloaded by faults.py. It stands between a process and the C library's calls on files, and makes one fail.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <regex.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// In place of an errno. A SHORT transfer moves one page, and an EMPTY one nothing.
enum { KILL = -1, SHORT = -2, EMPTY = -3 };
enum { PAGE = 4096 };

static const char *root;
static regex_t pattern;
static int due, outcome, lasts, trace;
static atomic_int matches, is_full;

// Each operation under `folder` is a line "NAME PATH" in the file `descriptor`. The nth to match gets the outcome,
// and so do the later ones if it is lasting.
void arm(const char *folder, const char *expression, int nth, int what, int is_lasting, int descriptor) {
    regcomp(&pattern, expression, REG_EXTENDED | REG_NOSUB);
    due = nth;
    outcome = what;
    lasts = is_lasting;
    trace = descriptor;
    root = strdup(folder);
}

static void locate(int descriptor, const char *name, char *path) {
    char link[64], folder[PATH_MAX] = "";
    if (name && name[0] == '/') {
        snprintf(path, 2 * PATH_MAX, "%s", name);
        return;
    }
    if (descriptor == AT_FDCWD) snprintf(link, sizeof link, "/proc/self/cwd");
    else snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, folder, sizeof folder - 1) < 0) folder[0] = 0;
    snprintf(path, 2 * PATH_MAX, "%s%s%s", folder, name ? "/" : "", name ? name : "");
}

// What is to become of an operation: 0, an errno or KILL. A disk that has filled up stays full.
static int judge(const char *operation, int descriptor, const char *name, int needs_room) {
    char path[2 * PATH_MAX], line[2 * PATH_MAX + 32];
    if (!root) return 0;
    locate(descriptor, name, path);
    if (strncmp(path, root, strlen(root))) return 0;
    int length = snprintf(line, sizeof line - 1, "%s %s", operation, path + strlen(root));
    int number = regexec(&pattern, line, 0, NULL, 0) ? -1 : ++matches;
    int is_due = lasts ? number >= due : number == due;
    line[length] = '\n';
    syscall(SYS_write, trace, line, length + 1);
    if (!is_due) return is_full && needs_room ? ENOSPC : 0;
    syscall(SYS_write, trace, "FAULT\n", 6);
    is_full = outcome == ENOSPC;
    return outcome;
}

static int fail(int verdict) {
    if (verdict == KILL) kill(getpid(), SIGKILL);
    errno = verdict;
    return -1;
}

#define INTERCEPT(name, parameters, arguments, operation, descriptor, path, needs_room) \
    int name parameters {                                                               \
        int verdict = judge(operation, descriptor, path, needs_room);                   \
        return verdict ? fail(verdict) : REAL(name) arguments;                          \
    }

INTERCEPT(fsync, (int file), (file), "fsync", file, NULL, 0)
INTERCEPT(fdatasync, (int file), (file), "fsync", file, NULL, 0)
INTERCEPT(rename, (const char *from, const char *to), (from, to), "rename", AT_FDCWD, from, 0)
INTERCEPT(link, (const char *from, const char *to), (from, to), "link", AT_FDCWD, to, 1)
INTERCEPT(linkat, (int a, const char *from, int b, const char *to, int flags), (a, from, b, to, flags), "link", b, to, 1)
INTERCEPT(unlink, (const char *path), (path), "unlink", AT_FDCWD, path, 0)
INTERCEPT(unlinkat, (int folder, const char *path, int flags), (folder, path, flags), "unlink", folder, path, 0)
INTERCEPT(rmdir, (const char *path), (path), "unlink", AT_FDCWD, path, 0)
INTERCEPT(mkdir, (const char *path, mode_t mode), (path, mode), "mkdir", AT_FDCWD, path, access(path, F_OK))

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    int verdict = (flags & O_ACCMODE) == O_RDONLY ? 0 : judge("open", AT_FDCWD, path, access(path, F_OK));
    return verdict ? fail(verdict) : REAL(open64)(path, flags, mode);
}

// The file of the state on disk has no name, so its line has its folder and its inode.
static int judge_unnamed(const char *operation, int file, int needs_room) {
    struct stat status;
    return fstat(file, &status) || status.st_nlink ? 0 : judge(operation, file, NULL, needs_room);
}

int posix_fallocate64(int file, off64_t start, off64_t size) {
    int verdict = judge_unnamed("fallocate", file, 1);
    if (!verdict) return REAL(posix_fallocate64)(file, start, size);
    // It may have taken some of the space by then.
    REAL(posix_fallocate64)(file, start, size / 2);
    fail(verdict);
    return verdict;
}

#define INTERCEPT_TRANSFER(name, operation)                                                   \
    ssize_t name(int file, const struct iovec *parts, int count, off64_t start, int flags) {  \
        int verdict = judge_unnamed(operation, file, 0);                                      \
        if (!verdict) return REAL(name)(file, parts, count, start, flags);                    \
        if (verdict != SHORT) return verdict == EMPTY ? 0 : fail(verdict);                    \
        struct iovec page = {parts->iov_base, parts->iov_len < PAGE ? parts->iov_len : PAGE}; \
        return REAL(name)(file, &page, 1, start, flags);                                      \
    }

INTERCEPT_TRANSFER(preadv64v2, "pread")
INTERCEPT_TRANSFER(pwritev64v2, "pwrite")

// For work that touches no file, which Python announces as "NAME worker". It is to fail unless this returns 0.
int announce(const char *operation) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%sworker", root);
    int verdict = judge(operation, AT_FDCWD, path, 0);
    return verdict ? fail(verdict) : 0;
}

ssize_t write(int file, const void *bytes, size_t count) {
    int was_full = is_full;
    int verdict = judge("write", file, NULL, 1);
    if (!verdict) return syscall(SYS_write, file, bytes, count);
    if (was_full || verdict == EIO) return fail(verdict);
    // A kill, or the last free block, tears the write.
    ssize_t written = syscall(SYS_write, file, bytes, count / 2);
    return verdict == ENOSPC && written > 0 ? written : fail(verdict);
}
