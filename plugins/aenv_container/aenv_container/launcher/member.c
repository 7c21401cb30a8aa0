// What a member of a group needs: its host name, and its volumes and tmpfs mounts.
#include "launcher.h"

#include <linux/openat2.h>
#include <sys/ioctl.h>

enum { ATTR_READ_ONLY = 1 };

static void make_mount_point(const char *path, bool is_folder) {
    char *part = strdup(path);
    for (char *slash = part; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(part, 0755);
    }
    if ((is_folder ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0)) && errno != EEXIST) check(-1, "make %s", path);
}

// A detached mount of `DEVICE:NAME/SUBPATH`. The volume's files are a guest's, so no symlink is followed.
int open_volume(const char *description, const char *holder, int user_namespace) {
    char *path = strdup(description), *device = strsep(&path, ":");
    check(mkdir(holder, 0700), "mkdir holder");
    int disk = check(open(device, O_RDONLY | O_CLOEXEC), "open %s", device), is_shared;
    check(ioctl(disk, BLKROGET, &is_shared) | close(disk), "look at %s", device);
    check(mount(device, holder, "ext4", MS_NOATIME | MS_NODEV | (is_shared ? MS_RDONLY : 0), is_shared ? NULL : required("private_options")),
          "mount the holder's disk");
    mkdir(text("%s/volumes", holder), 0755);
    mkdir(text("%s/volumes/%.*s", holder, (int)strcspn(path, "/"), path), 0755);
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_NO_SYMLINKS | RESOLVE_BENEATH};
    int source = check(syscall(SYS_openat2, AT_FDCWD, text("%s/volumes/%s", holder, path), &how, sizeof how), "open %s", path);
    int tree = check(syscall(SYS_open_tree, source, "", TREE_CLONE | AT_EMPTY_PATH | O_CLOEXEC), "clone %s", path);
    check(map_ids(tree, user_namespace), "map the ids of %s", path);
    close(source);
    return tree;
}

static int open_volume_alone(const char *description, int user_namespace) {
    int tree = open_volume(description, "holder", user_namespace);
    check(umount2("holder", MNT_DETACH) | rmdir("holder"), "unmount the holder's disk");
    return tree;
}

void attach_at(int tree, const char *path) {
    struct stat status;
    check(fstat(tree, &status), "look at a volume");
    make_mount_point(path, S_ISDIR(status.st_mode));
    attach(tree, path);
}

void stage_volumes(int user_namespace) {
    for (int nth = 0; option("volume", nth); nth++)
        attach_at(open_volume_alone(option("volume", nth), user_namespace), text("volumes/%d", nth));
}

// Paths are followed only from within the guest's namespaces, and with no more rights than its root's.
int change_guest(void) {
    int guest = STDIN_FILENO, tree = -1;
    if (option("volume", 0)) {
        tree = open_volume_alone(required("volume"), check(open(required("user_namespace"), O_RDONLY), "open the user namespace"));
        struct { uint64_t set, clear, propagation, user_namespace; } change = {ATTR_READ_ONLY, 0, 0, 0};
        if (option("read_only", 0)) check(syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH, &change, sizeof change), "protect the volume");
    }
    check(setns(guest, CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWUTS), "enter the sandbox");
    check(setresgid(0, 0, 0) | setresuid(0, 0, 0), "become the guest's root");
    const char *name = option("hostname", 0), *path = option("path", 0), *tmpfs = option("tmpfs", 0);
    if (name) {
        check(sethostname(name, strlen(name)), "sethostname");
    } else if (tree >= 0) {
        attach_at(tree, path);
    } else if (tmpfs) {
        make_mount_point(path, true);
        int flags = MS_NOSUID | MS_NODEV | (option("read_only", 0) ? MS_RDONLY : 0) | (strcmp(path, "/dev/shm") ? 0 : MS_REMOUNT);
        check(mount("tmpfs", path, "tmpfs", flags, tmpfs), "mount %s", path);
    } else {
        check(umount2(path, MNT_DETACH) | rmdir(path), "unmount %s", path);
    }
    printf("0\n");
    return 0;
}
