// Starts CRIU's worker on the socket that is our stdin, prints its pid, and leaves it detached.
// The worker sees the stage at /tmp, where the guest's ids can reach all that a restore needs.
// A holder (see ../criu/additions/aenv-holder.c) starts in the same way, but without the stage.
#include "launcher.h"

#include <sys/time.h>

enum { WORKER_SOCKET = 3, TRACKERS = 4, MAX_DESCRIPTORS = 32 };

static void make_file(const char *path) { check(mknod(path, S_IFREG | 0600, 0), "make %s", path); }

// Each `pages` option is `name:path`. A mount shares the file's page cache. Unlike a symlink,
// a mount cannot come to mean one of the guest's files once the guest's disk is the root.
static void bind_pages(int user_namespace) {
    for (int nth = 0; option("pages", nth); nth++) {
        char *source = strdup(option("pages", nth)), *name = strsep(&source, ":");
        struct stat status;
        check(stat(source, &status), "find %s", source);
        if (S_ISBLK(status.st_mode)) check(mknod(source = name, S_IFBLK | 0444, status.st_rdev), "make %s", name);
        int tree = check(syscall(SYS_open_tree, AT_FDCWD, source, TREE_CLONE | O_CLOEXEC), "bind %s", source);
        if (!S_ISBLK(status.st_mode) && !(status.st_mode & S_IROTH))
            check(map_ids(tree, user_namespace), "map the owner of %s", source);
        attach(tree, text("images/%s", name));
    }
}

// CRIU spends long on probing the kernel, unless it finds the results in a tmpfs at /run.
static void mount_kernel_facts(void) {
    check(mkdir("run", 0700), "mkdir run");
    if (!access(required("kernel_facts"), F_OK)) {
        make_file("run/criu.kdat");
        check(mount(required("kernel_facts"), "run/criu.kdat", NULL, MS_BIND, NULL), "bind the kernel's facts");
    }
    check(mount("run", "/run", NULL, MS_BIND | MS_REC, NULL), "mount /run");
}

static _Noreturn void run_criu(int criu, uint64_t namespaces) {
    pid_t worker = clone_into("cgroup2", namespaces);
    if (worker) {
        printf("%d\n", worker);
        exit(0);
    }
    criu = check(fcntl(criu, F_DUPFD_CLOEXEC, TRACKERS + 1), "move a descriptor");
    dup2(0, WORKER_SOCKET);
    dup2(check(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"), 0);
    dup2(option("trackers", 0) ? given_descriptor("trackers") : 0, TRACKERS);
    dup2(2, 1);
    // CRIU gets none of the host's plugins or settings files.
    char *command[] = {"criu", "--no-default-config", "swrk", text("%d", WORKER_SOCKET), NULL};
    char *environment[] = {"PATH=/tmp/bin:/usr/sbin:/usr/bin:/sbin:/bin", "CRIU_LIBS_DIR=/run", (char *)required("criu_variable"), NULL};
    check(syscall(SYS_execveat, criu, "", command, environment, AT_EMPTY_PATH), "run %s", required("criu"));
    _exit(1);
}

static int open_criu(void) { return check(open(required("criu"), O_PATH | O_CLOEXEC), "open %s", required("criu")); }

void start_holder(void) {
    check(chdir("/"), "enter /");
    run_criu(open_criu(), 0);
}

// Has the holder fork a worker into our mounts and the guest's cgroups. Returns its pid, or 0 if the holder has ended.
static pid_t fork_holder(void) {
    int reply[2], count = 0, given[MAX_DESCRIPTORS];
    check(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, reply), "socketpair");
    given[count++] = reply[1];
    given[count++] = 0;
    given[count++] = 2;
    given[count++] = given_descriptor("trackers");
    given[count++] = check(open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC), "open the mount namespace");
    for (int nth = 0; option("join", nth); nth++)
        given[count++] = check(open(option("join", nth), O_WRONLY | O_CLOEXEC), "open %s", option("join", nth));
    char has_cgroup2 = !!option("cgroup2", 0);
    if (has_cgroup2) given[count++] = check(open(required("cgroup2"), O_RDONLY | O_CLOEXEC), "open the cgroup");

    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof given)]; } control = {
        .header = {.cmsg_len = CMSG_LEN(count * sizeof *given), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS},
    };
    memcpy(CMSG_DATA(&control.header), given, count * sizeof *given);
    struct msghdr request = {
        .msg_iov = &(struct iovec){&has_cgroup2, 1}, .msg_iovlen = 1,
        .msg_control = &control, .msg_controllen = CMSG_SPACE(count * sizeof *given),
    };
    sendmsg(given_descriptor("holder"), &request, MSG_NOSIGNAL | MSG_DONTWAIT);
    close(reply[1]);
    pid_t worker = 0;
    struct timeval limit = {atoi(required("holder_seconds")), 0};
    check(setsockopt(reply[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit), "setsockopt");
    check(read(reply[0], &worker, sizeof worker), "wait for the saved memory to be read");
    return worker;
}

void start_criu(int user_namespace) {
    int criu = open_criu();
    check(mkdir("images", 0755), "mkdir images");
    if (option("images_mount", 0)) attach(given_descriptor("images_mount"), "images");
    else check(mount(required("images"), "images", NULL, MS_BIND, NULL), "bind the images");
    if (option("ids", 0)) copy_program(given_descriptor("ids"), "ids.img", 0444);
    bind_pages(user_namespace);
    mount_kernel_facts();
    check(mkdir("bin", 0755), "mkdir bin");
    copy_program(check(open("/proc/self/exe", O_RDONLY | O_CLOEXEC), "open the launcher"), "bin/tar", 0555);
    check(mount(".", "/tmp", NULL, MS_MOVE, NULL), "move the stage");

    pid_t worker = option("holder", 0) ? fork_holder() : 0;
    if (!worker) run_criu(criu, user_namespace < 0 ? 0 : CLONE_NEWCGROUP);
    printf("%d\n", worker);
    exit(0);
}
