// The file operations of the API.
#include "drafts.h"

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
static void require_regular(int fd, const char *path) {
    struct stat status;
    if (fd < 0 || fstat(fd, &status)) fail(path);
    errno = S_ISDIR(status.st_mode) ? EISDIR : ENXIO;
    if (!S_ISREG(status.st_mode)) fail(path);
}

void help_read(const struct user *user, struct cursor *fields) {
    static char chunk[64 << 10];
    char *path = take_path(user, fields), real[PATH_MAX];
    uint64_t offset = take_u64(fields), left = take_u64(fields);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    require_regular(fd, path);
    wait_for_writer(fd);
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
