// Stands in for the tar with which CRIU saves and restores each tmpfs. Real tar would compress, take
// milliseconds to start, and round file times. This runs with the guest's ids, while the guest is stopped.
#include "launcher.h"

#include <ftw.h>
#include <search.h>
#include <sys/xattr.h>

enum { ARCHIVE_IN = 0, ARCHIVE_OUT = 1, PAGE = 4096, ATTRIBUTE_MAX = 1 << 16 };

// A member's header. The path and the link's target follow, then a file's extents. Hard links have no mode.
// An extended attribute is a member too: its name is the target, and its value of `size` follows.
struct member { uint32_t mode, uid, gid, path_size, target_size, is_attribute; int64_t size; struct timespec times[2]; };
// A run of a file's data, which follows this header. An empty extent is the last.
struct extent { int64_t offset, size; };
struct named_inode { ino_t inode; char *path; };

static void write_archive(const void *data, size_t size) {
    errno = ENOSPC;
    check(write(ARCHIVE_OUT, data, size) == (ssize_t)size ? 0 : -1, "write the archive");
}

static void read_archive(void *data, size_t size) {
    errno = EBADMSG;
    check(read(ARCHIVE_IN, data, size) == (ssize_t)size ? 0 : -1, "read the archive");
}

// Whole pages lie on page boundaries, where the store can tell that it has them already.
static void copy_extent(int archive, int file, struct extent extent) {
    if (extent.size >= PAGE) lseek(archive, -lseek(archive, 0, SEEK_CUR) & (PAGE - 1), SEEK_CUR);
    lseek(file, extent.offset, SEEK_SET);
    archive == ARCHIVE_OUT ? copy_bytes(file, archive, extent.size) : copy_bytes(archive, file, extent.size);
}

static void save_content(const char *path) {
    int file = check(open(path, O_RDONLY | O_NOFOLLOW | O_NOATIME), "open %s", path);
    for (struct extent extent = {0}; (extent.offset = lseek(file, extent.offset + extent.size, SEEK_DATA)) >= 0;) {
        extent.size = lseek(file, extent.offset, SEEK_HOLE) - extent.offset;
        write_archive(&extent, sizeof extent);
        copy_extent(ARCHIVE_OUT, file, extent);
    }
    write_archive(&(struct extent){0}, sizeof(struct extent));
    close(file);
}

static void restore_content(const char *path, off_t size) {
    int file = check(open(path, O_WRONLY | O_CREAT | O_EXCL, 0600), "make %s", path);
    check(ftruncate(file, size), "grow %s", path);
    for (struct extent extent; read_archive(&extent, sizeof extent), extent.size;) copy_extent(ARCHIVE_IN, file, extent);
    close(file);
}

static int by_inode(const void *first, const void *second) { return memcmp(first, second, sizeof(ino_t)); }

static const char *first_name(const char *path, ino_t inode) {
    static void *seen;
    struct named_inode *own = malloc(sizeof *own);
    *own = (struct named_inode){inode, strdup(path)};
    struct named_inode *first = *(struct named_inode **)tsearch(own, &seen, by_inode);
    return first == own ? NULL : first->path;
}

// Leaves out the labels that the host's security modules give.
static void save_attributes(const char *path) {
    static char names[ATTRIBUTE_MAX], value[ATTRIBUTE_MAX];
    ssize_t length = llistxattr(path, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        if (!strncmp(name, "security.", 9) && strcmp(name, "security.capability")) continue;
        struct member entry = {.path_size = strlen(path), .target_size = strlen(name), .is_attribute = 1};
        entry.size = check(lgetxattr(path, name, value, sizeof value), "read an attribute of %s", path);
        write_archive(&entry, sizeof entry);
        write_archive(path, entry.path_size);
        write_archive(name, entry.target_size);
        write_archive(value, entry.size);
    }
}

static void restore_attribute(const char *path, const char *name, size_t size) {
    static char value[ATTRIBUTE_MAX + 1];
    read_archive(value, size %= sizeof value);
    check(lsetxattr(path, name, value, size, 0), "set an attribute of %s", path);
}

static int save_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)kind, (void)place;
    char buffer[PATH_MAX] = "";
    const char *earlier = !S_ISDIR(status->st_mode) && status->st_nlink > 1 ? first_name(path, status->st_ino) : NULL;
    if (S_ISLNK(status->st_mode)) check(readlink(path, buffer, sizeof buffer - 1), "read %s", path);
    const char *target = earlier ? earlier : buffer;
    struct member entry = {earlier ? 0 : status->st_mode, status->st_uid, status->st_gid, strlen(path), strlen(target),
                          0, status->st_size, {status->st_atim, status->st_mtim}};
    write_archive(&entry, sizeof entry);
    write_archive(path, entry.path_size);
    write_archive(target, entry.target_size);
    if (S_ISREG(entry.mode)) save_content(path);
    if (entry.mode && !S_ISDIR(entry.mode)) save_attributes(path);
    return 0;
}

static int save_folder(const char *path, const struct stat *status, int kind, struct FTW *place) {
    if (!S_ISDIR(status->st_mode)) return 0;
    save_attributes(path);  // only now, or its files would inherit a default ACL
    return save_entry(path, status, kind, place);
}

static void restore_entry(const struct member *entry) {
    char path[PATH_MAX + 1] = "", target[PATH_MAX + 1] = "";
    read_archive(path, entry->path_size % sizeof path);
    read_archive(target, entry->target_size % sizeof target);
    if (entry->is_attribute) return restore_attribute(path, target, entry->size);
    if (!entry->mode) return (void)check(link(target, path), "link %s", path);
    if (S_ISREG(entry->mode)) restore_content(path, entry->size);
    else if (S_ISLNK(entry->mode)) check(symlink(target, path), "make %s", path);
    else if (S_ISDIR(entry->mode)) mkdir(path, 0700);
    else check(mknod(path, entry->mode, 0), "make %s", path);
    check(lchown(path, entry->uid, entry->gid), "set the owner of %s", path);
    if (!S_ISLNK(entry->mode)) check(chmod(path, entry->mode & 07777), "set the mode of %s", path);
    check(utimensat(AT_FDCWD, path, entry->times, AT_SYMLINK_NOFOLLOW), "set the times of %s", path);
}

int tar_main(char **words) {
    bool creating = !strcmp(words[1], "--create");
    while (strcmp(*words, "--directory")) words++;
    check(chdir(words[1]), "enter %s", words[1]);
    if (creating) {
        check(nftw(".", save_entry, PATH_MAX, FTW_PHYS | FTW_MOUNT), "read a tmpfs");
        // Filling a folder changes its time.
        check(nftw(".", save_folder, PATH_MAX, FTW_PHYS | FTW_MOUNT), "read a tmpfs");
        write_archive(&(struct member){0}, sizeof(struct member));
    } else {
        for (struct member entry; read_archive(&entry, sizeof entry), entry.path_size;) restore_entry(&entry);
    }
    return 0;
}
