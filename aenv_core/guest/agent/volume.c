// The file operations of a volume's content API. They run inside the volume, so that no symlink
// leads out. The host discards the whole disk after a failure, so none has to be undone.
#include "agent.h"

enum operation { STAT, LIST, READ, WRITE, MAKE_DIR, SET_ATTRIBUTES, REMOVE };
enum { DEFAULT_OWNER = 1000, DEFAULT_FILE_MODE = 0666, DEFAULT_FOLDER_MODE = 0777 };
#define NOT_GIVEN UINT32_MAX

struct attributes { uint32_t uid, gid, mode; };
static uint32_t levels_left;

static struct stat describe(const char *path) {
    static struct buffer record;
    struct stat status;
    char target[PATH_MAX] = "";
    if (lstat(path, &status) || (S_ISLNK(status.st_mode) && readlink(path, target, sizeof target - 1) < 0)) fail(path);
    put_text(&record, path);
    put_u32(&record, status.st_mode);
    put_u64(&record, status.st_size);
    put_u32(&record, status.st_uid);
    put_u32(&record, status.st_gid);
    put_u64(&record, nanoseconds(status.st_atim));
    put_u64(&record, nanoseconds(status.st_mtim));
    put_u64(&record, nanoseconds(status.st_ctim));
    put_text(&record, target);
    emit(&record);
    return status;
}

static void list_entry(const char *path, const char *name) {
    if (!S_ISDIR(describe(path).st_mode) || levels_left <= 1) return;
    levels_left--;
    if (!for_each_entry(path, name, list_entry)) fail(path);
    levels_left++;
}

// The owner comes first, since a change of it clears the setuid bits.
static void set_attributes(const char *path, struct attributes given) {
    if ((given.uid & given.gid) != NOT_GIVEN && chown(path, given.uid, given.gid)) fail(path);
    if (given.mode != NOT_GIVEN && chmod(path, given.mode)) fail(path);
}

static struct attributes with_defaults(struct attributes given, uint32_t mode) {
    return (struct attributes){
        given.uid == NOT_GIVEN ? DEFAULT_OWNER : given.uid,
        given.gid == NOT_GIVEN ? DEFAULT_OWNER : given.gid,
        given.mode == NOT_GIVEN ? mode : given.mode,
    };
}

static void make_folder(const char *path, struct attributes given, bool may_exist) {
    struct stat status;
    if (!mkdir(path, 0700)) return set_attributes(path, with_defaults(given, DEFAULT_FOLDER_MODE));
    if (errno != EEXIST || !may_exist || stat(path, &status) || !S_ISDIR(status.st_mode)) fail(path);
}

static void make_folders_above(char *path, struct attributes given) {
    given.mode = NOT_GIVEN;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        make_folder(path, given, true);
    }
}

// Opening a pipe could block for ever.
static int open_regular(const char *path, int flags) {
    struct stat status;
    if (!stat(path, &status)) require_regular(&status, path);
    int fd = open(path, flags | O_NOCTTY, 0600);
    if (fd < 0) fail(path);
    return fd;
}

static void write_content(const char *path, struct attributes given, bool replaces) {
    bool is_new = access(path, F_OK);
    int fd = open_regular(path, O_WRONLY | O_CREAT | (replaces ? O_TRUNC : O_EXCL));
    copy_bytes(0, fd, UINT64_MAX, path);
    if (close(fd)) fail(path);
    set_attributes(path, is_new ? with_defaults(given, DEFAULT_FILE_MODE) : given);
}

// Takes the volume's folder, the operation, a path that starts with a slash, three attributes,
// and a number: the depth of a listing, or else whether to force.
void helper_volume(const struct user *user, struct cursor *fields) {
    (void)user;
    char *root = take_text(fields);
    enum operation operation = take_u32(fields);
    char *path = take_text(fields);
    struct attributes given;
    given.uid = take_u32(fields), given.gid = take_u32(fields), given.mode = take_u32(fields);
    bool force = (levels_left = take_u32(fields));
    struct stat status;
    if (chroot(root) || chdir("/")) fail(root);
    if (force && (operation == WRITE || operation == MAKE_DIR)) make_folders_above(path, given);
    switch (operation) {
    case LIST:
        if (!for_each_entry(path, "", list_entry)) fail(path);
        return;
    case READ: {
        int fd = open_regular(path, O_RDONLY);
        describe(path);
        emit_flush();
        return copy_bytes(fd, 1, UINT64_MAX, path);
    }
    case REMOVE:
        if (lstat(path, &status) || !remove_tree(AT_FDCWD, path)) fail(path);
        return;
    case WRITE: write_content(path, given, force); break;
    case MAKE_DIR: make_folder(path, given, force); break;
    case SET_ATTRIBUTES: set_attributes(path, given); break;
    case STAT:
        if (!lstat(path, &status)) break;
        if (errno == ENOTDIR) errno = ENOENT;  // the SDK's `exists` takes only that for a no
        fail(path);
    }
    describe(path);
}
