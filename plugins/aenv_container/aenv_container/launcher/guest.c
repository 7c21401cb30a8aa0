// Runs in the new namespaces, as their root, before the agent.
#include "launcher.h"

#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>

enum { INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC };

// Two that the agent keeps from its commands (see its capabilities.c), and Docker's default set.
static const uint64_t KEPT_CAPABILITIES = 1 << CAP_SYS_ADMIN | 1ULL << CAP_BLOCK_SUSPEND |
    1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_FSETID | 1 << CAP_KILL |
    1 << CAP_SETGID | 1 << CAP_SETUID | 1 << CAP_SETPCAP | 1 << CAP_NET_BIND_SERVICE |
    1 << CAP_NET_RAW | 1 << CAP_SYS_CHROOT | 1 << CAP_MKNOD | 1 << CAP_AUDIT_WRITE | 1U << CAP_SETFCAP;

// An abstract name lives in the sandbox's network namespace, and no guest can unlink it.
int open_listener(void) {
    struct sockaddr_un address = {AF_UNIX, ""};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", required("socket"));
    int fd = check(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    check(bind(fd, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length), "bind");
    check(listen(fd, 128), "listen");
    return fd;
}

// An image could have a symlink here that leads to the host's files, which are still in view.
void make_real_folder(const char *folder) {
    struct stat existing;
    if (!lstat(folder, &existing) && !S_ISDIR(existing.st_mode)) check(unlink(folder), "remove /%s", folder);
    if (mkdir(folder, 0755) && errno != EEXIST) check(-1, "mkdir /%s", folder);
}

static void mount_at(const char *folder, const char *type, int flags, const char *data) {
    make_real_folder(folder);
    check(mount(type, folder, type, flags, data), "mount /%s", folder);
}

static void bind_read_only(const char *source, const char *target) {
    struct { uint64_t set, clear, propagation, user_namespace; } read_only = {1, 0, 0, 0};
    check(mount(source, target, NULL, MS_BIND, NULL), "bind %s", source);
    check(syscall(SYS_mount_setattr, AT_FDCWD, target, 0, &read_only, sizeof read_only), "protect /%s", target);
}

static void mount_dev(void) {
    static const char *links[][2] = {
        {"pts/ptmx", "dev/ptmx"},          {"/proc/self/fd", "dev/fd"},
        {"/proc/self/fd/0", "dev/stdin"},  {"/proc/self/fd/1", "dev/stdout"},
        {"/proc/self/fd/2", "dev/stderr"},
    };
    mount_at("dev", "tmpfs", MS_NOSUID, "mode=0755,size=16m,nr_inodes=4096");
    const char *device;
    for (int nth = 0; (device = option("device", nth)); nth++) {
        check(mknod(device + 1, S_IFREG | 0666, 0), "make %s", device);
        check(mount(device, device + 1, NULL, MS_BIND, NULL), "bind %s", device);
    }
    for (size_t i = 0; i < sizeof links / sizeof *links; i++) check(symlink(links[i][0], links[i][1]), "link /%s", links[i][1]);
    mount_at("dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620,gid=5,max=256");
    mount_at("dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, required("shm_options"));
}

// Programs detect a reboot by the boot id. The file is in /dev, so that a restore brings it back.
static void mount_boot_id(void) {
    char id[38] = "";
    int fresh = check(open("proc/sys/kernel/random/uuid", O_RDONLY), "open the source of ids");
    check(read(fresh, id, sizeof id - 1), "read an id");
    close(fresh);
    check(mknod("dev/.boot_id", S_IFREG | 0444, 0), "make /dev/.boot_id");
    write_file("dev/.boot_id", id);
    bind_read_only("dev/.boot_id", "dev/.boot_id");  // so that it cannot be removed
    bind_read_only("dev/.boot_id", "proc/sys/kernel/random/boot_id");
}

// Runtimes read their limits from here. Each view is `name:folder`, or `:folder` on cgroup v2.
static void mount_cgroups(void) {
    if (required("view")[0] == ':') return bind_read_only(required("view") + 1, "sys/fs/cgroup");
    mount_at("sys/fs/cgroup", "tmpfs", INERT, "mode=0755,size=4k");
    for (int nth = 0; option("view", nth); nth++) {
        char *folder = strdup(option("view", nth)), *target = text("sys/fs/cgroup/%s", strsep(&folder, ":"));
        check(mkdir(target, 0755), "mkdir /%s", target);
        bind_read_only(folder, target);
    }
}

// Each `size_file` option is `name:place`, for one of the sizer's files.
static void mount_size_files(void) {
    for (int nth = 0; option("size_file", nth); nth++) {
        char *place = strdup(option("size_file", nth)), *source = text("../size/%s", strsep(&place, ":"));
        check(mount(source, place + 1, NULL, MS_BIND, NULL), "mount %s", place);
    }
}

void become_root(void) { check(setgroups(0, NULL) | setresgid(0, 0, 0) | setresuid(0, 0, 0), "become the guest's root"); }

// For all processes of the mount namespace. The old root goes, with all that is mounted below it.
void make_root_of_here(void) {
    check(syscall(SYS_pivot_root, ".", "."), "pivot_root");
    check(umount2(".", MNT_DETACH), "detach the old root");
    check(chdir("/"), "enter /");
}

void enter_root(void) {
    check(sethostname(required("hostname"), strlen(required("hostname"))), "sethostname");
    check(unshare(CLONE_NEWNS), "make the guest's mount namespace");
    // An inherited mount is locked, and pivot_root refuses those.
    if (option("blank", 0)) check(mount("tmpfs", "root", "tmpfs", INERT, "mode=0755"), "mount an empty root");
    else check(mount("root", "root", NULL, MS_BIND, NULL), "bind the root");
    check(chdir("root"), "enter the root");
    mount_at("proc", "proc", INERT, NULL);
    // As under Docker: any user may ping, and listen on any port.
    write_file("proc/sys/net/ipv4/ping_group_range", "0 65535");
    write_file("proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    bind_read_only("proc/sys", "proc/sys");
    mount_at("sys", "sysfs", INERT | MS_RDONLY, NULL);
    mount_cgroups();
    mount_size_files();
    mount_dev();
    mount_boot_id();
    make_root_of_here();
    check(setsid(), "setsid");
}

// No `no_new_privs`, which would break sudo: the filter loads on our CAP_SYS_ADMIN.
void confine(int filter_fd) {
    static struct sock_filter code[BPF_MAXINSNS];
    ssize_t size = check(read(filter_fd, code, sizeof code), "read the seccomp filter");
    struct sock_fprog program = {size / sizeof *code, code};
    check(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program), "load the seccomp filter");
    for (int capability = 0; capability < 64; capability++)
        if (!(KEPT_CAPABILITIES >> capability & 1) && prctl(PR_CAPBSET_DROP, capability) && errno != EINVAL)
            check(-1, "drop capability %d", capability);
}
