// What helpers share. A helper writes records to stdout. It fails by writing the path at fault
// to stderr and exiting with errno.
#include "agent.h"

#include <sys/xattr.h>

enum { FLUSH_AT = 64 << 10 };

static struct buffer pending;

static void helper_processes(const struct user *user, struct cursor *fields) {
    (void)user, (void)fields;
    jobs_describe();
}

static const struct { const char *name; helper_fn *run; } helpers[] = {
    {"stat", helper_stat},       {"list", helper_list},       {"mkdir", helper_mkdir},
    {"move", helper_move},       {"remove", helper_remove},   {"read", helper_read},
    {"write", helper_write},     {"unpack", helper_unpack},   {"settle", helper_ensure_files},
    {"watch", helper_watch},     {"forward", helper_forward}, {"processes", helper_processes},
    {"match", helper_match},     {"pack", helper_pack},       {"tree", helper_tree},
    {"guard", helper_guard},     {"seal", helper_seal},       {"unseal", helper_unseal},
    {"examine", helper_examine}, {"unlink", helper_unlink},   {"count", helper_count},
    {"hold", helper_hold},       {"share-ports", helper_share_ports},
    {"volume", helper_volume},
};

_Noreturn void helper_run(const struct user *user, struct cursor *fields) {
    const char *name = take_text(fields);
    for (size_t i = 0; i < sizeof helpers / sizeof *helpers; i++) {
        if (strcmp(helpers[i].name, name)) continue;
        helpers[i].run(user, fields);
        emit_flush();
        _exit(0);
    }
    errno = ENOSYS;
    fail(name);
}

_Noreturn void fail(const char *path) {
    int error = errno;
    remove_temp_file();
    write_all(2, path, strnlen(path, PATH_MAX));
    _exit(error ? error : EIO);
}

void emit_flush(void) {
    if (!write_all(1, pending.data, pending.end)) fail("stdout");
    pending.end = 0;
}

// Queues `record` for stdout, and empties the buffer for the next record.
void emit(struct buffer *record) {
    put_u32(&pending, record->end);
    buffer_add(&pending, record->data, record->end);
    record->end = 0;
    if (pending.end >= FLUSH_AT) emit_flush();
}

char *join(const char *folder, const char *name) {
    char *path;
    if (asprintf(&path, "%s/%s", strcmp(folder, "/") ? folder : "", name) < 0) fail(name);
    return path;
}

int is_real_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

// Adds `all` of the path's own extended attributes, or only the readable `user.` ones of its target.
void put_xattrs(struct buffer *record, const char *path, bool all) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t total = (all ? llistxattr : listxattr)(path, names, sizeof names);
    for (ssize_t at = 0; at < total; at += strlen(names + at) + 1) {
        if (!all && strncmp(names + at, "user.", 5)) continue;
        ssize_t size = (all ? lgetxattr : getxattr)(path, names + at, value, sizeof value);
        if (size < 0 && all) fail(path);
        if (size < 0) continue;
        put_text(record, names + at);
        put_bytes(record, value, size);
    }
}

bool put_info(struct buffer *record, const char *path) {
    struct stat own, followed;
    if (lstat(path, &own)) return false;
    char target[PATH_MAX] = "";
    if (S_ISLNK(own.st_mode)) {
        if (!stat(path, &followed) && realpath(path, target)) own.st_mode = followed.st_mode;
        else readlink(path, memset(target, 0, sizeof target), sizeof target - 1);
    }
    put_text(record, path);
    put_u32(record, own.st_mode);
    put_u64(record, own.st_size);
    put_text(record, user_name(own.st_uid));
    put_text(record, group_name(own.st_gid));
    put_u64(record, nanoseconds(own.st_mtim));
    put_text(record, target);
    put_xattrs(record, path, false);
    return true;
}

void emit_info(const char *path) {
    static struct buffer record;
    if (!put_info(&record, path)) fail(path);
    emit(&record);
}

void make_parents(const struct user *user, const char *path) {
    char *parent = strdup(path);
    if (!parent) fail(path);
    for (char *slash = parent; *parent && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        if (mkdir(parent, 0755) ? errno != EEXIST : chown(parent, user->uid, user->gid)) fail(parent);
    }
    free(parent);
}

// Calls `visit` for each entry in order, with the entry's name joined to `folder` and to
// `folder_name`. Returns false if the folder cannot be read.
bool for_each_entry(const char *folder, const char *folder_name, entry_fn *visit) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_real_entry, alphasort);
    if (count < 0) return false;
    for (int i = 0; i < count; i++) {
        char *path = join(folder, entries[i]->d_name), *name = join(folder_name, entries[i]->d_name);
        visit(path, name);
        free(path);
        free(name);
        free(entries[i]);
    }
    free(entries);
    return true;
}

// A pipe or a device could block for ever, or never end.
void require_regular(const struct stat *status, const char *path) {
    errno = S_ISDIR(status->st_mode) ? EISDIR : ENXIO;
    if (!S_ISREG(status->st_mode)) fail(path);
}

// Copies `length` bytes, or all that `from` has if `length` is UINT64_MAX.
void copy_bytes(int from, int to, uint64_t length, const char *path) {
    static char chunk[MAX_CHUNK];
    for (uint64_t left = length; left;) {
        ssize_t count = read(from, chunk, left < sizeof chunk ? left : sizeof chunk);
        if (count == 0 && length == UINT64_MAX) return;
        if (count == 0) errno = from == STDIN_FILENO ? EPIPE : EIO;
        if (count <= 0 || !write_all(to, chunk, count)) fail(path);
        left -= count;
    }
}
