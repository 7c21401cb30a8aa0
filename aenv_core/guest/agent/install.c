// Puts files in place for builds and at boot, without help from the image's own programs.
#include "agent.h"

enum { MAX_ENTRY = 4 * PATH_MAX };

static bool read_exactly(void *into, size_t size) {
    for (char *at = into; size;) {
        ssize_t count = read(0, at, size);
        if (count <= 0) return false;
        at += count;
        size -= count;
    }
    return true;
}

// A mode with no file type makes a hard link.
static void unpack_entry(const struct user *user, struct cursor *entry) {
    char *path = take_text(entry), *target = take_text(entry);
    mode_t mode = take_u32(entry);
    struct timespec modified = {.tv_sec = take_u64(entry)};
    uint64_t size = take_u64(entry);
    make_parents(user, path);
    struct stat existing;
    if (S_ISDIR(mode) && !stat(path, &existing) && S_ISDIR(existing.st_mode)) return;
    if (unlink(path) && errno != ENOENT) fail(path);
    if (S_ISREG(mode)) {
        int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
        if (fd < 0) fail(path);
        copy_input(fd, size, path);
        if (close(fd)) fail(path);
    } else if (S_ISDIR(mode) ? mkdir(path, 0700) : S_ISLNK(mode) ? symlink(target, path) : link(target, path)) {
        fail(path);
    }
    if (!(mode & S_IFMT)) return;
    if (lchown(path, user->uid, user->gid) || (!S_ISLNK(mode) && chmod(path, mode & 07777))) fail(path);
    utimensat(AT_FDCWD, path, (struct timespec[]){modified, modified}, AT_SYMLINK_NOFOLLOW);
}

void help_unpack(const struct user *user, struct cursor *fields) {
    static char entry[MAX_ENTRY];
    (void)fields;
    for (uint32_t size; read_exactly(&size, sizeof size);) {
        errno = ENAMETOOLONG;
        if (size > sizeof entry || !read_exactly(entry, size)) fail("archive");
        unpack_entry(user, &(struct cursor){entry, entry + size});
    }
}

static void read_file(const char *path, struct buffer *content) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW);
    for (ssize_t count; content->end < MAX_REQUEST && (count = read(fd, buffer_room(content, MAX_CHUNK), MAX_CHUNK)) > 0;)
        content->end += count;
    close(fd);
}

// Makes each file hold the given text, alone or before what it has. Tells of those that it changed.
void help_settle(const struct user *user, struct cursor *fields) {
    struct buffer old = {0};
    while (fields->at < fields->end) {
        size_t size;
        char *path = take_text(fields), *text = take_bytes(fields, &size);
        bool keep_rest = take_u32(fields);
        old.end = 0;
        read_file(path, &old);
        if ((keep_rest || old.end == size) && memmem(old.data, old.end, text, size)) continue;
        make_parents(user, path);
        unlink(path);
        int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0644);
        if (fd < 0 || !write_all(fd, text, size) || !write_all(fd, old.data, keep_rest ? old.end : 0) || close(fd))
            fail(path);
        emit_info(path);
    }
}
