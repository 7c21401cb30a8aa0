// The file operations of the API.
#include "agent.h"

#include <sys/xattr.h>

static char *take_path(const struct user *user, struct cursor *fields) {
    return user_path(user, take_text(fields));
}

void help_stat(const struct user *user, struct cursor *fields) { emit_info(take_path(user, fields)); }

static bool is_folder(const char *path) {
    struct stat status;
    return !lstat(path, &status) && S_ISDIR(status.st_mode);
}

// What vanishes or may not be read below the top is left out.
static bool list(const char *folder, uint32_t depth) {
    static struct buffer record;
    struct dirent **entries;
    int count = scandir(folder, &entries, is_named, alphasort);
    if (count < 0) return false;
    for (int i = 0; i < count; i++) {
        char *path = join(folder, entries[i]->d_name);
        if (put_info(&record, path)) emit(&record);
        if (depth > 1 && is_folder(path)) list(path, depth - 1);
        free(path);
        free(entries[i]);
    }
    free(entries);
    return true;
}

void help_list(const struct user *user, struct cursor *fields) {
    char *path = take_path(user, fields);
    if (!list(path, take_u32(fields))) fail(path);
}

void help_mkdir(const struct user *user, struct cursor *fields) {
    char *path = take_path(user, fields);
    struct stat status;
    if (!stat(path, &status)) {
        errno = S_ISDIR(status.st_mode) ? EEXIST : ENOTDIR;
        fail(path);
    }
    make_parents(user, join(path, ""));
    emit_info(path);
}

void help_move(const struct user *user, struct cursor *fields) {
    char *source = take_path(user, fields), *destination = take_path(user, fields);
    struct stat status;
    if (lstat(source, &status)) fail(source);
    make_parents(user, destination);
    if (rename(source, destination)) fail(destination);
    emit_info(destination);
}

static bool remove_tree(int parent, const char *name) {
    if (!unlinkat(parent, name, 0) || errno == ENOENT) return true;
    if (errno != EISDIR) return false;
    DIR *folder = fdopendir(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
    if (!folder) return false;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (is_named(entry) && !remove_tree(dirfd(folder), entry->d_name)) return false;
    closedir(folder);
    return !unlinkat(parent, name, AT_REMOVEDIR);
}

void help_remove(const struct user *user, struct cursor *fields) {
    char *path = take_path(user, fields);
    errno = EINVAL;
    if (!strcmp(path, "/") || !remove_tree(AT_FDCWD, path)) fail(path);
}

// A pipe or a device could block for ever, or never end.
static struct stat require_regular(int fd, const char *path) {
    struct stat status;
    if (fd < 0 || fstat(fd, &status)) fail(path);
    errno = S_ISDIR(status.st_mode) ? EISDIR : ENXIO;
    if (!S_ISREG(status.st_mode)) fail(path);
    return status;
}

void help_read(const struct user *user, struct cursor *fields) {
    static char chunk[64 << 10];
    char *path = take_path(user, fields), real[PATH_MAX];
    uint64_t offset = take_u64(fields), left = take_u64(fields);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    require_regular(fd, path);
    if (offset && lseek(fd, offset, SEEK_SET) < 0) fail(path);
    emit_info(realpath(path, real) ? real : path);
    emit_flush();
    while (left) {
        ssize_t count = splice(fd, NULL, 1, NULL, left < WINDOW ? left : WINDOW, 0);
        if (count < 0 && (errno == EINVAL || errno == EAGAIN)) {  // as for most of /proc
            count = read(fd, chunk, left < sizeof chunk ? left : sizeof chunk);
            if (count > 0 && !write_all(1, chunk, count)) fail(path);
        }
        if (count < 0) fail(path);
        if (count == 0) return;
        left -= count;
    }
}

static void remove_xattrs(int fd, const char *prefix) {
    static char names[XATTR_LIST_MAX];
    ssize_t total = *prefix ? flistxattr(fd, names, sizeof names) : 0;
    for (ssize_t at = 0; at < total; at += strlen(names + at) + 1)
        if (!strncmp(names + at, prefix, strlen(prefix))) fremovexattr(fd, names + at);
}

// In place, so that a watcher of a new file sees create, chmod and write, and nothing else.
void help_write(const struct user *user, struct cursor *fields) {
    char *path = take_path(user, fields);
    make_parents(user, path);
    // O_CREAT on another user's file in /tmp is refused even to root (fs.protected_regular).
    int flags = O_WRONLY | O_NONBLOCK | O_NOCTTY, fd = open(path, flags | O_TRUNC);
    bool is_new = fd < 0 && errno == ENOENT;
    if (is_new) fd = open(path, flags | O_CREAT, 0644);
    struct stat status = require_regular(fd, path);
    bool is_theirs = status.st_uid == user->uid && status.st_gid == user->gid;
    if ((is_new || !is_theirs) && fchown(fd, user->uid, user->gid)) fail(path);
    remove_xattrs(fd, take_text(fields));
    while (fields->at < fields->end) {
        size_t size;
        char *name = take_text(fields), *value = take_bytes(fields, &size);
        if (fsetxattr(fd, name, value, size, 0)) fail(path);
    }
    copy_input(fd, UINT64_MAX, path);
    if (close(fd)) fail(path);
    emit_info(path);
}
