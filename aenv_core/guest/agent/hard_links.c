// Finds the template's files that were changed through one hard link, and still have others.
// Overlayfs shows the change under every name, but its upper layer has only the name that was used.
// Its index has the changed file, named by the lower file's handle in hex.
#include "agent.h"

#include <sys/vfs.h>
#include <sys/xattr.h>

struct __attribute__((packed)) origin {
    uint8_t version, magic, length, flags, type;
    uint64_t uuid[2];
    uint32_t inode, generation;  // as ext4 makes a handle
};
struct changed_link { uint64_t key; char name[2 * sizeof(struct origin) + 1]; };

static struct buffer found;

static uint64_t key_of(int layer, uint32_t inode) { return (uint64_t)layer << 32 | inode; }

static int compare_keys(const void *one, const void *other) {
    return (*(const uint64_t *)one > *(const uint64_t *)other) - (*(const uint64_t *)one < *(const uint64_t *)other);
}

// `U-1` says that the file has no names but those in the upper layer.
static bool has_lower_names(int file) {
    char count[16] = "";
    return fgetxattr(file, "trusted.overlay.nlink", count, sizeof count - 1) > 0 && strcmp(count, "U-1");
}

static int layer_of(const struct origin *origin, const int *layers, int count) {
    uint64_t id = origin->uuid[0] ^ origin->uuid[1];  // as ext4 makes its `f_fsid`
    struct statfs disk;
    for (int nth = 0; nth < count; nth++)
        if (!fstatfs(layers[nth], &disk) && !memcmp(&disk.f_fsid, &id, sizeof id)) return nth;
    return -1;
}

// Making or removing a link also puts a file in the index, as conda does with thousands.
static bool is_as_before(int file, const struct stat *own, const struct origin *origin, int layer) {
    struct { unsigned bytes; int type; uint32_t inode, generation; } handle = {8, origin->type, origin->inode, origin->generation};
    int original = open_by_handle_at(layer, (struct file_handle *)&handle, O_RDONLY);
    struct stat old;
    bool is_same = !fstat(original, &old) && has_same_rights(own, &old) && may_have_same_content(own, &old) && has_same_bytes(file, original);
    close(original);
    return is_same;
}

static void consider(int index, const char *name, const int *layers, int count, uint64_t since) {
    struct changed_link link;
    struct origin origin;
    struct stat own;
    if (strlen(name) != 2 * sizeof origin || fstatat(index, name, &own, AT_SYMLINK_NOFOLLOW)) return;
    if (!S_ISREG(own.st_mode) || nanoseconds(own.st_ctim) <= since) return;
    for (size_t at = 0; at < sizeof origin; at++) sscanf(name + 2 * at, "%2hhx", (uint8_t *)&origin + at);
    int file = open_in(index, name, 0), layer = has_lower_names(file) ? layer_of(&origin, layers, count) : -1;
    if (layer >= 0 && !is_as_before(file, &own, &origin, layers[layer])) {
        link.key = key_of(layer, origin.inode);
        strcpy(link.name, name);
        buffer_add(&found, &link, sizeof link);
    }
    close(file);
}

static size_t found_count(void) { return buffer_size(&found) / sizeof(struct changed_link); }

bool find_changed_links(int index, const int *layers, int count, uint64_t since) {
    DIR *names = fdopendir(open_in(index, ".", O_DIRECTORY));
    if (!names) return false;  // a build's overlay has no index, and breaks a link that it writes to
    for (struct dirent *entry; (entry = readdir(names));) consider(index, entry->d_name, layers, count, since);
    closedir(names);
    if (found_count()) qsort(buffer_front(&found), found_count(), sizeof(struct changed_link), compare_keys);
    return found_count();
}

const char *changed_link(int layer, uint32_t inode) {
    uint64_t key = key_of(layer, inode);
    struct changed_link *link = found_count() ? bsearch(&key, buffer_front(&found), found_count(), sizeof *link, compare_keys) : NULL;
    return link ? link->name : NULL;
}
