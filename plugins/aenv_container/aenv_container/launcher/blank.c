// A *blank* is a sandbox whose agent runs on an empty root, with /proc, /sys and /dev in place.
// The launcher stays beside it until the server names an image and a template, on the socket `blank`.
#include "launcher.h"

enum { MAX_VOLUMES = 16 };
static const char *const KEPT[] = {"proc", "sys", "dev"};

// Answers with "ok", or with the cause of a failure. Ends without a word if the server closes the socket.
void wait_for_disks(pid_t guest, int user_namespace) {
    int server = given_descriptor("blank");
    int mounts = check(open(text("/proc/%d/ns/mnt", guest), O_RDONLY), "open the guest's mounts");
    dup2(server, 1);
    dup2(server, 2);
    static char request[8 * PATH_MAX];
    if (read(server, request, sizeof request - 1) <= 0) _exit(0);
    for (char *rest = request; rest;) add_option(strsep(&rest, "\n"));
    as_guest(mount_overlay, user_namespace);
    int volumes[MAX_VOLUMES], count = 0;  // all on read-only disks, and each with a `path`
    for (; count < MAX_VOLUMES && option("volume", count); count++)
        volumes[count] = open_volume(option("volume", count), text("holder%d", count), user_namespace);

    // Held open, so that the stage is cleared away only after the answer.
    check(open("/proc/self/ns/mnt", O_RDONLY), "open the stage");
    check(setns(user_namespace, CLONE_NEWUSER), "enter the user namespace");
    become_root();
    // As at a boot, the copy into a namespace of the guest's locks the overlay's flags, such as `nodev`.
    check(unshare(CLONE_NEWNS), "copy the stage");
    int root = check(syscall(SYS_open_tree, AT_FDCWD, "root", TREE_CLONE), "clone the root");
    check(setns(mounts, CLONE_NEWNS), "enter the guest's mounts");
    check(mkdir("/root", 0755), "mkdir /root");
    attach(root, "/root");
    check(chdir("/root"), "enter the root");
    for (size_t i = 0; i < sizeof KEPT / sizeof *KEPT; i++) {
        make_real_folder(KEPT[i]);
        check(mount(text("/%s", KEPT[i]), KEPT[i], NULL, MS_MOVE, NULL), "move /%s", KEPT[i]);
    }
    make_root_of_here();
    for (int nth = 0; nth < count; nth++) attach_at(volumes[nth], option("path", nth));
    _exit(write(server, "ok", 2) != 2);
}
