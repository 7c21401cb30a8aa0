// Joins the disks at ./root. They are mounted nowhere else, so they go when the sandbox does.
#include "launcher.h"

#include <linux/securebits.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

enum { ATTR_IDMAP = 0x100000, MOVE_FROM_FD = 4, FOLLOW_TARGET = 0x10 };

int map_ids(int tree, int user_namespace) {
    struct { uint64_t set, clear, propagation, user_namespace; } change = {ATTR_IDMAP, 0, 0, user_namespace};
    return syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH, &change, sizeof change);
}

void attach(int tree, const char *target) {
    check(syscall(SYS_move_mount, tree, "", AT_FDCWD, target, MOVE_FROM_FD | FOLLOW_TARGET), "attach a mount at %s", target);
    close(tree);
}

// Files keep the guest's own ids on disk, whatever range of the host's the sandbox runs in.
static void mount_mapped(const char *name, int flags, const char *data, int user_namespace) {
    check(mkdir(name, 0700), "mkdir %s", name);
    check(mount(required(name), name, "ext4", flags | MS_NODEV, data), "mount the %s disk", name);
    int tree = check(syscall(SYS_open_tree, AT_FDCWD, name, TREE_CLONE | O_CLOEXEC), "clone the %s mount", name);
    check(map_ids(tree, user_namespace), "map the ids of the %s disk", name);
    attach(tree, name);
}

// The overlay's root has the owner and mode of its upper folder.
static void prepare_upper(const char *top_layer) {
    const char *upper = "private/upper";
    struct stat own, below;
    check(stat(upper, &own) | stat(top_layer, &below), "find the disks' upper folders");
    if (own.st_mtime == 0)
        check(chown(upper, below.st_uid, below.st_gid) | chmod(upper, below.st_mode & 07777) |
                  utimensat(AT_FDCWD, upper, NULL, 0),
              "prepare the upper folder");
    // `volatile` leaves this mark, to warn of a crash. A disk is reused only after a clean stop.
    unlink("private/work/work/incompat/volatile/dirty");
    rmdir("private/work/work/incompat/volatile");
}

void mount_private(int user_namespace) {
    mount_mapped("private", MS_NOATIME, required("private_options"), user_namespace);
    check(mkdir("root", 0700), "mkdir root");
}

void mount_overlay(int user_namespace) {
    bool building = !option("template", 0);
    mount_mapped("image", MS_RDONLY, NULL, user_namespace);
    const char *images = "image";
    for (int depth = 1; option(text("image%d", depth), 0); depth++) {
        mount_mapped(text("image%d", depth), MS_RDONLY, NULL, user_namespace);
        images = text("%s:image%d", images, depth);
    }
    if (!building) mount_mapped("template", MS_RDONLY, NULL, user_namespace);
    prepare_upper(building ? "image" : "template/upper");
    // A build's upper folder must be a valid lower one. A running sandbox keeps hard links whole,
    // renames any folder, and has the file handles that CRIU needs to dump inotify watches.
    const char *layers = building ? text("lowerdir=%s,index=off,redirect_dir=off", images)
                                  : text("lowerdir=template/upper:%s,index=on,redirect_dir=on,nfs_export=on", images);
    // xino gives all files one device, which `du -x` and `find -xdev` rely on.
    char *options = text("%s,xino=on,metacopy=off,volatile,upperdir=private/upper,workdir=private/work", layers);
    check(mount("overlay", "root", "overlay", MS_NODEV, options), "mount the overlay");
}

// overlayfs writes as whoever mounted it, and the mapped disks know only the guest's ids.
void as_guest(void mount_them(int), int user_namespace) {
    uid_t root = strtoul(required("root_id"), NULL, 10);
    check(prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP), "keep capabilities");
    setfsgid(root);
    setfsuid(root);
    mount_them(user_namespace);
    setfsuid(0);
    setfsgid(0);
    check(prctl(PR_SET_SECUREBITS, 0), "restore the securebits");
}
