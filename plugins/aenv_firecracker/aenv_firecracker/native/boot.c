// The guest's init. It joins the disks, and runs the agent as PID 1 of a namespace and a cgroup of
// its own. So the sandbox can be frozen while init still serves the host.
#include "vm.h"

#include <glob.h>
#include <linux/vm_sockets.h>
#include <sys/resource.h>

enum { AGENT_LISTENER = 3, MAX_OPEN_FILES = 1 << 20, INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC };

const char *private_device;
static char image_folders[256];  // as overlayfs's `lowerdir` takes them

static void mount_on(const char *folder, const char *source, const char *type, int flags, const char *data) {
    struct stat existing;
    if (!lstat(folder, &existing) && !S_ISDIR(existing.st_mode)) unlink(folder);
    mkdir(folder, 0755);
    must(mount(source, folder, type, flags, data), "mount %s", folder);
}

// The modules' names sort in the order in which they depend on each other.
static void load_modules(void) {
    glob_t found = {0};
    glob("/modules/*.ko", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY);
        if (syscall(SYS_finit_module, fd, "", 0) && errno != EEXIST) must(-1, "load %s", found.gl_pathv[i]);
        close(fd);
        unlink(found.gl_pathv[i]);
    }
}

// The image's top disk is the first drive, and its other disks follow the private one.
static void mount_image(void) {
    char folder[32], device[] = "/dev/vda";
    for (int depth = 0, length = 0; depth <= atoi(required("below_image")); depth++) {
        snprintf(folder, sizeof folder, "/image%d", depth);
        if (depth) device[7] = private_device[7] + depth;
        mount_on(folder, device, "ext4", MS_RDONLY, NULL);
        length += snprintf(image_folders + length, sizeof image_folders - length, "%s%s", depth ? ":" : "", folder);
    }
}

static void mount_disks(bool building) {
    private_device = building ? "/dev/vdb" : "/dev/vdc";
    mount_image();
    if (!building) mount_on("/template", "/dev/vdb", "ext4", MS_RDONLY, NULL);
    // A crash loses the disk anyway, so it is never flushed. Its inode tables stay holes.
    mount_on("/private", private_device, "ext4", MS_NOATIME, "nobarrier,noinit_itable,noauto_da_alloc,no_prefetch_block_bitmaps");
    struct stat upper, below;
    must(stat("/private/upper", &upper) | stat(building ? "/image0" : "/template/upper", &below), "find the upper folders");
    if (!upper.st_mtime) {  // the disk is new
        must(chown("/private/upper", below.st_uid, below.st_gid) | chmod("/private/upper", below.st_mode & 07777), "adopt the root's mode");
        utimensat(AT_FDCWD, "/private/upper", NULL, 0);
    }
    // Overlayfs's `volatile` option leaves this mark to warn of a crash, and then refuses to mount.
    unlink("/private/work/work/incompat/volatile/dirty");
    rmdir("/private/work/work/incompat/volatile");
}

#define OVERLAY "xino=on,metacopy=off,volatile,upperdir=/private/upper,workdir=/private/work,"

static void enter_overlay(bool building) {
    // A build's upper folder must be a valid lower one.
    char options[512];
    snprintf(options, sizeof options,
             building ? OVERLAY "lowerdir=%s,index=off,redirect_dir=off"
                      : OVERLAY "lowerdir=/template/upper:%s,index=on,redirect_dir=on",
             image_folders);
    mount_on("/sandbox", "overlay", "overlay", 0, options);
    must(chdir("/sandbox") | mount(".", "/", NULL, MS_MOVE, NULL) | chroot("."), "enter the overlay");
    mount_on("/dev", "devtmpfs", "devtmpfs", MS_NOSUID, NULL);
    mount_on("/dev/pts", "devpts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=0666,mode=0620,gid=5");
    mount_on("/dev/shm", "tmpfs", "tmpfs", MS_NOSUID | MS_NODEV, NULL);
    mount_on("/proc", "proc", "proc", INERT, NULL);
    mount_on("/sys", "sysfs", "sysfs", INERT, NULL);
    mount_on("/sys/fs/cgroup", "cgroup2", "cgroup2", INERT, NULL);
    symlink("/proc/self/fd", "/dev/fd");
    symlink("/proc/self/fd/0", "/dev/stdin");
    symlink("/proc/self/fd/1", "/dev/stdout");
    symlink("/proc/self/fd/2", "/dev/stderr");
    chmod("/dev/fuse", 0666);
    chmod("/dev/net/tun", 0666);
}

int listen_on(unsigned port) {
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = port};
    int fd = must(socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a vsock");
    must(bind(fd, (struct sockaddr *)&address, sizeof address) | listen(fd, 128), "listen on a vsock");
    return fd;
}

// Returns once the agent runs.
static pid_t start_agent(bool building) {
    int listener = listen_on(AGENT_PORT), started[2];
    must(pipe2(started, O_CLOEXEC), "make a pipe");
    pid_t agent = fork_into(SANDBOX_CGROUP, CLONE_NEWPID | CLONE_NEWNS);
    if (!agent) {
        int program = must(open("/agent", O_RDONLY | O_CLOEXEC), "open the agent");
        must(unshare(CLONE_NEWCGROUP) | setsid(), "detach the sandbox");
        enter_overlay(building);
        int null = must(open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null");
        must(dup2(null, 0) | dup2(null, 1) | dup2(listener, AGENT_LISTENER), "give the agent its descriptors");
        must(fexecve(program, (char *[]){"aenv-agent", NULL}, (char *[]){NULL}), "run the agent");
    }
    close(listener);
    close(started[1]);
    read(started[0], &(char){0}, 1);
    close(started[0]);
    return agent;
}

static void tune_kernel(void) {
    // As under Docker on a large host: any user may ping, listen on any port, and reserve any amount.
    write_file("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
    write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    write_file("/proc/sys/vm/overcommit_memory", "1");
    write_file("/proc/sys/net/ipv6/conf/" GUEST_LINK "/disable_ipv6", "1");
    write_file("/proc/self/oom_score_adj", "-1000");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){MAX_OPEN_FILES, MAX_OPEN_FILES});
    must(sethostname(required("name"), strlen(required("name"))), "set the host name");
    mount_on("/cgroup", "cgroup2", "cgroup2", INERT, NULL);
    must(write_file("/cgroup/cgroup.subtree_control", "+pids") | mkdir(SANDBOX_CGROUP, 0755), "make the sandbox's cgroup");
    write_file("/cgroup/cgroup.subtree_control", "+memory");  // only for its peak
    must(write_file(SANDBOX_CGROUP "/pids.max", required("processes")), "limit the processes");
}

_Noreturn void init_main(void) {
    mount_on("/dev", "devtmpfs", "devtmpfs", MS_NOSUID, NULL);
    mount_on("/proc", "proc", "proc", INERT, NULL);
    mount_on("/sys", "sysfs", "sysfs", INERT, NULL);
    load_modules();
    int control = listen_on(CONTROL_PORT);  // takes descriptor 3, so that no other is the agent's listener
    tune_kernel();
    bring_up("lo");
    configure_link(GUEST_LINK);
    add_default_route();
    bool building = argument("building", 0);
    mount_disks(building);
    setpriority(PRIO_PROCESS, 0, -20);  // so that init and the agent answer under any load
    pid_t agent = start_agent(building);
    serve_host(control, agent);
}
