// `aenv-agent changes UPPER LOWER...` reads an overlay's layers, from outside the guest's processes.
// It follows no symlink. host/changes.py describes what it reads on stdin and writes.
#include "agent.h"

#include <ctype.h>
#include <sys/resource.h>
#include <sys/xattr.h>

enum { MAX_LOWER = 32, MAX_DEPTH = 200, MAX_ENTRIES = 2000000, MAX_ORIGINAL = 1 << 20 };
enum { MAX_WRITE = 30 << 10 };  // Firecracker before 1.14 can repeat bytes of a larger write to a vsock

// The folders of one path in the lower layers, the top one first. -1 where a layer has none.
struct lower { int folders[MAX_LOWER]; };

// One folder of the sandbox.
struct place {
    int upper;                    // -1 if it is only in lower layers
    const struct lower *shown;    // what overlayfs shows below it
    const struct lower *before;   // what the template has at its path: `shown` itself, unless it was replaced
    uint64_t changed;             // when it last gained or lost a name
    uint64_t moved;               // when it or a folder above it was moved here, or 0
};

static const struct lower NO_LOWER = {{[0 ... MAX_LOWER - 1] = -1}};
static struct lower roots;
static int lower_count, index_folder;
static bool has_changed_links;
static struct buffer output;
static char path[PATH_MAX];
static uint64_t since;
static size_t entries;

static void flush_output(size_t keep_below) {
    while (buffer_size(&output) >= keep_below) {
        size_t size = buffer_size(&output) < MAX_WRITE ? buffer_size(&output) : MAX_WRITE;
        if (!write_all(1, buffer_front(&output), size)) _exit(errno);
        buffer_drop(&output, size);
    }
}

static uint64_t later(uint64_t one, uint64_t other) { return one > other ? one : other; }

// What has only come along with its folder has a lower-case kind, and the time of that move.
static void add_entry(char kind, const struct stat *status, uint64_t changed, uint64_t moved) {
    char head[80];
    if (later(changed, moved) <= since) return;
    if (++entries > MAX_ENTRIES) _exit(EOVERFLOW);
    if (changed <= since) kind = tolower(kind);
    unsigned long long size = S_ISREG(status->st_mode) ? status->st_size : 0, time = changed > since ? changed : moved;
    buffer_add(&output, head, snprintf(head, sizeof head, "%c %u %llu %llu ", kind, status->st_mode, size, time));
    buffer_add(&output, path, strlen(path) + 1);
    flush_output(MAX_WRITE);
}

int open_in(int folder, const char *name, int flags) {
    return folder < 0 ? -1 : openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | flags);
}

static bool is_whiteout(const struct stat *status) { return S_ISCHR(status->st_mode) && !status->st_rdev; }

static bool is_opaque(int folder) {
    char value;
    return fgetxattr(folder, "trusted.overlay.opaque", &value, 1) == 1 && value == 'y';
}

// Returns the lower folder that has the name, or -1.
static int find_below(const struct lower *lower, const char *name, struct stat *status) {
    for (int nth = 0; nth < lower_count; nth++)
        if (lower->folders[nth] >= 0 && !fstatat(lower->folders[nth], name, status, AT_SYMLINK_NOFOLLOW))
            return is_whiteout(status) ? -1 : lower->folders[nth];
    return -1;
}

static struct lower descend(const struct lower *lower, const char *name) {
    struct lower inside = NO_LOWER;
    for (int nth = 0; nth < lower_count; nth++) {
        if (lower->folders[nth] < 0) continue;
        int folder = inside.folders[nth] = open_in(lower->folders[nth], name, O_DIRECTORY);
        if (folder < 0 ? errno != ENOENT : is_opaque(folder)) break;
    }
    return inside;
}

static void close_lower(const struct lower *lower) {
    for (int nth = 0; nth < lower_count; nth++) close(lower->folders[nth]);
}

// The lower folders of the path's parent. `*rest` becomes the path's last name.
static struct lower descend_to_parent(char **rest) {
    struct lower lower = roots;
    for (int nth = 0; nth < lower_count; nth++) lower.folders[nth] = dup(lower.folders[nth]);
    while (strchr(*rest, '/')) {
        char *name = strsep(rest, "/");
        if (!*name) continue;
        struct lower inside = strcmp(name, "..") ? descend(&lower, name) : NO_LOWER;
        close_lower(&lower);
        lower = inside;
    }
    return lower;
}

// A moved folder of the template names its old place: by a path, or by a name in the same parent.
static struct lower follow_redirect(const struct lower *beside, char *target) {
    if (*target != '/') return descend(beside, target);
    struct lower parent = descend_to_parent(&target), inside = descend(&parent, target);
    close_lower(&parent);
    return inside;
}

bool has_same_rights(const struct stat *own, const struct stat *old) {
    return own->st_mode == old->st_mode && own->st_uid == old->st_uid && own->st_gid == old->st_gid;
}

// A change of owner or mode leaves size and time as they were. Only then are the bytes compared.
bool may_have_same_content(const struct stat *own, const struct stat *old) {
    return S_ISREG(own->st_mode) && S_ISREG(old->st_mode) && own->st_size == old->st_size && nanoseconds(own->st_mtim) == nanoseconds(old->st_mtim);
}

bool has_same_bytes(int one, int other) {
    static char first[64 << 10], second[sizeof first];
    ssize_t count;
    while ((count = read(one, first, sizeof first)) > 0 && read(other, second, count) == count && !memcmp(first, second, count)) continue;
    return count == 0;
}

static bool is_same_file(const struct stat *own, const struct stat *old) { return own->st_dev == old->st_dev && own->st_ino == old->st_ino; }

static bool enter_path(size_t length, const char *name) {
    return snprintf(path + length, sizeof path - length, "/%s", name) < (int)(sizeof path - length);
}

static bool is_in_upper(const struct place *here, const char *name) {
    struct stat unused;
    return here->upper >= 0 && !fstatat(here->upper, name, &unused, AT_SYMLINK_NOFOLLOW);
}

// The kernel notes no time of a move, but these two bound it without blaming a later write in the folder.
// The move of a template's folder makes its upper one, and any move changes a folder but not its `mtime`.
static uint64_t time_of_move(const struct place *parent, int folder, const struct stat *own, bool is_templates) {
    struct statx made;
    bool is_known = is_templates && !statx(folder, "", AT_EMPTY_PATH, STATX_BTIME, &made) && made.stx_mask & STATX_BTIME;
    uint64_t changed = nanoseconds(own->st_ctim);
    if (parent->changed > since && changed != nanoseconds(own->st_mtim)) return changed;
    return is_known ? nanoseconds((struct timespec){made.stx_btime.tv_sec, made.stx_btime.tv_nsec}) : 0;
}

static void list_place(const struct place *here, int depth);

// `old` is NULL if the template has nothing at the path.
static void list_folder(const struct place *parent, int upper, const char *name, const struct stat *own, const struct stat *old, int depth) {
    char target[PATH_MAX] = "";
    bool is_redirected = fgetxattr(upper, "trusted.overlay.redirect", target, sizeof target - 1) > 0, hides = is_opaque(upper);
    bool is_replaced = is_redirected || hides || parent->shown != parent->before;
    struct lower before = descend(parent->before, name), shown = NO_LOWER;
    if (is_replaced && !hides) shown = is_redirected ? follow_redirect(parent->shown, target) : descend(parent->shown, name);
    struct place here = {upper, is_replaced ? &shown : &before, &before, upper < 0 ? 0 : nanoseconds(own->st_ctim), parent->moved};
    if (upper >= 0 && (is_redirected || hides || !old)) here.moved = later(here.moved, time_of_move(parent, upper, own, is_redirected));
    if (!old || !is_same_file(own, old))
        add_entry(!old ? 'A' : is_redirected || !S_ISDIR(old->st_mode) ? 'M' : has_same_rights(own, old) ? 'F' : 'T', own, here.changed, here.moved);
    if (depth < MAX_DEPTH) list_place(&here, depth + 1);
    close_lower(&before);
    close_lower(&shown);
}

// The file that shows as `name` is `own_name` in `folder`, which is of the upper layer, the index or a lower layer.
static void list_name(const struct place *here, const char *name, int folder, const char *own_name, int depth) {
    struct stat own, old;
    if (!strcmp(path, "/" SEALED_STORE)) return;
    if (fstatat(folder, own_name, &own, AT_SYMLINK_NOFOLLOW)) return;  // it has just been removed
    int below = find_below(here->before, name, &old);
    uint64_t changed = folder == here->upper || folder == index_folder ? nanoseconds(own.st_ctim) : 0;
    if (S_ISDIR(own.st_mode)) {
        int upper = folder == here->upper ? open_in(folder, name, O_DIRECTORY) : -1;
        if (upper >= 0 || folder != here->upper) list_folder(here, upper, name, &own, below < 0 ? NULL : &old, depth);
        close(upper);
    } else if (is_whiteout(&own)) {
        if (below >= 0) add_entry('D', &old, changed, here->moved);
    } else if (later(changed, here->moved) > since && (below < 0 || !is_same_file(&own, &old))) {
        char kind = below < 0 ? 'A' : 'M';
        if (below >= 0 && may_have_same_content(&own, &old)) {
            int one = open_in(folder, own_name, 0), other = open_in(below, name, 0);
            if (has_same_bytes(one, other)) kind = 'T';
            close(one);
            close(other);
        }
        add_entry(kind, &own, changed, here->moved);
    }
}

enum listing { OF_UPPER, OF_SHOWN, OF_BEFORE };

static void list_names(const struct place *here, enum listing listing, int layer, int folder, int depth) {
    if (folder < 0) return;
    size_t length = strlen(path);
    DIR *names = fdopendir(open_in(folder, ".", O_DIRECTORY));
    if (!names && errno != ENOENT) _exit(errno);
    for (struct dirent *entry; names && (entry = readdir(names));) {
        const char *name = entry->d_name, *link = listing == OF_SHOWN ? changed_link(layer, entry->d_ino) : NULL;
        bool is_as_before = listing == OF_SHOWN && !link && entry->d_type != DT_DIR && here->shown == here->before;
        struct stat old, unused;
        if (is_as_before || !is_real_entry(entry) || !enter_path(length, name)) continue;
        if (listing == OF_UPPER) {
            list_name(here, name, folder, name, depth);
        } else if (is_in_upper(here, name)) {
            continue;
        } else if (listing == OF_SHOWN) {
            if (find_below(here->shown, name, &unused) == folder) list_name(here, name, link ? index_folder : folder, link ? link : name, depth);
        } else if (find_below(here->before, name, &old) == folder && find_below(here->shown, name, &unused) < 0) {
            add_entry('D', &old, here->changed, here->moved);
        }
    }
    if (names) closedir(names);
    path[length] = 0;
}

// Where a folder took the place of another, what it lacks has been deleted.
static void list_place(const struct place *here, int depth) {
    bool is_replaced = here->shown != here->before;
    list_names(here, OF_UPPER, 0, here->upper, depth);
    for (int nth = 0; nth < lower_count; nth++) {
        if (is_replaced) list_names(here, OF_BEFORE, nth, here->before->folders[nth], depth);
        if (has_changed_links || (is_replaced && here->moved > since)) list_names(here, OF_SHOWN, nth, here->shown->folders[nth], depth);
    }
}

static void list_changes(int upper) {
    struct stat root;
    if (fstat(upper, &root)) _exit(errno);
    index_folder = open_in(upper, "../work/index", O_DIRECTORY);
    has_changed_links = find_changed_links(index_folder, roots.folders, lower_count, since);
    list_place(&(struct place){upper, &roots, &roots, nanoseconds(root.st_ctim), 0}, 1);
}

// Writes the file's size, or -1 if the lower layers have no plain file there, and its first bytes.
static void write_original(char *name) {
    static char content[MAX_ORIGINAL];
    struct lower lower = descend_to_parent(&name);
    struct stat status;
    int below = find_below(&lower, name, &status), fd = below >= 0 && S_ISREG(status.st_mode) ? open_in(below, name, 0) : -1;
    ssize_t count = read(fd, content, sizeof content);
    put_u64(&output, count < 0 ? -1 : status.st_size);
    put_u64(&output, count < 0 ? 0 : count);
    if (count > 0) buffer_add(&output, content, count);
    flush_output(MAX_WRITE);
    close(fd);
    close_lower(&lower);
}

static void read_request(void *into, size_t size) {
    for (ssize_t count; size; into = (char *)into + count, size -= count)
        if ((count = read(0, into, size)) <= 0) _exit(EPIPE);
}

int changes_main(char **layers) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int upper = *layers ? open(*layers, O_RDONLY | O_DIRECTORY | O_NOFOLLOW) : -1;
    if (upper < 0) return ENOENT;
    while (*++layers) {
        if (lower_count == MAX_LOWER) return E2BIG;
        if ((roots.folders[lower_count++] = open(*layers, O_RDONLY | O_DIRECTORY | O_NOFOLLOW)) < 0) return errno;
    }
    uint64_t size;
    read_request(&since, sizeof since);
    read_request(&size, sizeof size);
    char *paths = size < MAX_REQUEST ? calloc(size + 1, 1) : NULL;
    if (!paths) return EMSGSIZE;
    read_request(paths, size);
    if (!size) list_changes(upper);
    for (char *at = paths, *next; at < paths + size; at = next) {
        next = at + strlen(at) + 1;
        write_original(at);
    }
    flush_output(1);
    return 0;
}
