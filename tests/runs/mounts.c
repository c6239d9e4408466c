/* Preloaded into a process, this makes calls fail as they do on a pod's disks.
 *
 * FOLDER_RENAME_ERRNO: renaming a folder fails with it.
 * LOCK_ERRNO: flock and fcntl's locks fail with it.
 * LOCAL_LOCKS: flock succeeds whoever holds it, as it does for another host under gcsfuse.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fails(const char *variable) {
  const char *number = getenv(variable);
  if (number) errno = atoi(number);
  return number != NULL;
}

static int refuses_to_rename(int base, const char *path) {
  struct stat found;
  return !fstatat(base, path, &found, AT_SYMLINK_NOFOLLOW) && S_ISDIR(found.st_mode) &&
         fails("FOLDER_RENAME_ERRNO");
}

int rename(const char *old, const char *new) {
  return refuses_to_rename(AT_FDCWD, old) ? -1 : REAL(rename)(old, new);
}

int renameat(int old_base, const char *old, int new_base, const char *new) {
  return refuses_to_rename(old_base, old) ? -1 : REAL(renameat)(old_base, old, new_base, new);
}

int flock(int file, int operation) {
  if (getenv("LOCAL_LOCKS")) return 0;
  return fails("LOCK_ERRNO") ? -1 : REAL(flock)(file, operation);
}

#define FCNTL(name)                                                                   \
  int name(int file, int command, ...) {                                              \
    va_list rest;                                                                     \
    va_start(rest, command);                                                          \
    void *argument = va_arg(rest, void *);                                            \
    va_end(rest);                                                                     \
    int is_lock = command == F_GETLK || command == F_SETLK || command == F_SETLKW ||  \
                  command == F_OFD_GETLK || command == F_OFD_SETLK ||                 \
                  command == F_OFD_SETLKW;                                            \
    return is_lock && fails("LOCK_ERRNO") ? -1 : REAL(name)(file, command, argument); \
  }
FCNTL(fcntl)
FCNTL(fcntl64)
