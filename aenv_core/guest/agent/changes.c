// `aenv-agent changes UPPER LOWER...` reads an overlay's layers, from outside the guest's processes.
// It follows no symlink. host/changes.py describes what it reads on stdin and writes.
#include "agent.h"

#include <sys/resource.h>
#include <sys/xattr.h>

enum { MAX_LOWER = 32, MAX_DEPTH = 200, MAX_ENTRIES = 2000000, MAX_ORIGINAL = 1 << 20 };
enum { MAX_WRITE = 30 << 10 };  // Firecracker before 1.14 can repeat bytes of a larger write to a vsock

// The folders of one path in the lower layers, the top one first. -1 where a layer has none.
struct lower { int folders[MAX_LOWER]; };

static const struct lower NO_LOWER = {{[0 ... MAX_LOWER - 1] = -1}};
static int lower_count;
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

static void add_entry(char kind, const struct stat *status) {
    char head[80];
    if (nanoseconds(status->st_ctim) <= since) return;
    if (++entries > MAX_ENTRIES) _exit(EOVERFLOW);
    unsigned long long size = S_ISREG(status->st_mode) ? status->st_size : 0, changed = nanoseconds(status->st_ctim);
    buffer_add(&output, head, snprintf(head, sizeof head, "%c %u %llu %llu ", kind, status->st_mode, size, changed));
    buffer_add(&output, path, strlen(path) + 1);
    flush_output(MAX_WRITE);
}

static int open_in(int folder, const char *name, int flags) {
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

// A change of owner or mode leaves size and time as they were. Only then are the bytes compared.
static bool has_same_content(int folder, int below, const char *name, const struct stat *own, const struct stat *old) {
    static char first[64 << 10], second[sizeof first];
    if (!S_ISREG(own->st_mode) || !S_ISREG(old->st_mode) || own->st_size != old->st_size) return false;
    if (nanoseconds(own->st_mtim) != nanoseconds(old->st_mtim) || nanoseconds(own->st_ctim) <= since) return false;
    int one = open_in(folder, name, 0), other = open_in(below, name, 0);
    ssize_t count;
    while ((count = read(one, first, sizeof first)) > 0 && read(other, second, count) == count && !memcmp(first, second, count)) continue;
    close(one);
    close(other);
    return count == 0;
}

static bool enter_path(size_t length, const char *name) {
    return snprintf(path + length, sizeof path - length, "/%s", name) < (int)(sizeof path - length);
}

// An opaque folder took the place of a removed one, so what it lacks has been deleted.
static void list_hidden(int folder, const struct stat *own, const struct lower *lower) {
    size_t length = strlen(path);
    for (int nth = 0; nth < lower_count; nth++) {
        DIR *names = fdopendir(open_in(lower->folders[nth], ".", O_DIRECTORY));
        for (struct dirent *entry; names && (entry = readdir(names));) {
            struct stat old, unused;
            if (!is_real_entry(entry) || !fstatat(folder, entry->d_name, &unused, AT_SYMLINK_NOFOLLOW)) continue;
            if (find_below(lower, entry->d_name, &old) != lower->folders[nth] || !enter_path(length, entry->d_name)) continue;
            old.st_ctim = own->st_ctim;
            add_entry('D', &old);
        }
        if (names) closedir(names);
    }
    path[length] = 0;
}

static void list_folder(int folder, const struct lower *lower, bool hides_lower, int depth) {
    size_t length = strlen(path);
    DIR *names = fdopendir(folder);
    if (!names) _exit(errno);
    for (struct dirent *entry; (entry = readdir(names));) {
        const char *name = entry->d_name;
        struct stat own, old;
        if (!is_real_entry(entry) || !enter_path(length, name) || !strcmp(path, "/" SEALED_STORE)) continue;
        if (fstatat(folder, name, &own, AT_SYMLINK_NOFOLLOW)) continue;  // it has just been removed
        int below = find_below(lower, name, &old);
        if (is_whiteout(&own)) {
            old.st_ctim = own.st_ctim;
            if (below >= 0) add_entry('D', &old);
        } else if (!S_ISDIR(own.st_mode)) {
            add_entry(below < 0 ? 'A' : has_same_content(folder, below, name, &own, &old) ? 'T' : 'M', &own);
        } else {
            int inside = open_in(folder, name, O_DIRECTORY);
            if (inside < 0) continue;
            bool is_moved_here = fgetxattr(inside, "trusted.overlay.redirect", NULL, 0) > 0;
            bool is_same = below >= 0 && own.st_mode == old.st_mode && own.st_uid == old.st_uid && own.st_gid == old.st_gid;
            add_entry(below < 0 ? 'A' : is_moved_here || !S_ISDIR(old.st_mode) ? 'M' : is_same ? 'F' : 'T', &own);
            struct lower lower_inside = is_moved_here ? NO_LOWER : descend(lower, name);
            bool hides = hides_lower || is_opaque(inside);
            if (hides) list_hidden(inside, &own, &lower_inside);
            if (depth < MAX_DEPTH) list_folder(inside, &lower_inside, hides, depth + 1);
            else close(inside);
            close_lower(&lower_inside);
        }
    }
    closedir(names);
}

// Writes the file's size, or -1 if the lower layers have no plain file there, and its first bytes.
static void write_original(struct lower lower, char *rest) {
    static char content[MAX_ORIGINAL];
    char *name = strsep(&rest, "/");
    for (int nth = 0; nth < lower_count; nth++) lower.folders[nth] = dup(lower.folders[nth]);
    for (; rest; name = strsep(&rest, "/")) {
        if (!*name) continue;
        struct lower inside = strcmp(name, "..") ? descend(&lower, name) : NO_LOWER;
        close_lower(&lower);
        lower = inside;
    }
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
    struct lower lower = NO_LOWER;
    while (*++layers) {
        if (lower_count == MAX_LOWER) return E2BIG;
        if ((lower.folders[lower_count++] = open(*layers, O_RDONLY | O_DIRECTORY | O_NOFOLLOW)) < 0) return errno;
    }
    uint64_t size;
    read_request(&since, sizeof since);
    read_request(&size, sizeof size);
    char *paths = size < MAX_REQUEST ? calloc(size + 1, 1) : NULL;
    if (!paths) return EMSGSIZE;
    read_request(paths, size);
    if (!size) list_folder(upper, &lower, false, 1);
    for (char *at = paths, *next; at < paths + size; at = next) {
        next = at + strlen(at) + 1;
        write_original(lower, at);
    }
    flush_output(1);
    return 0;
}
